"""The size and the work of a Cholesky factor, estimated from the sparsity pattern of the precision's root."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from concept_bayes.linalg.null_space import label_column_components
from concept_bayes.linalg.operators import find_nonzero_columns

_MAX_LEAF_SIZE = 16  # a subdomain of this size is counted as one dense front
_MAX_DISSECTION_DEPTH = 48  # reached only by very unbalanced separators; the remainder is counted as dense


class Fill(NamedTuple):
    """The entries of a factor, the flops that compute it, and the size of its largest dense front."""

    entry_count: float
    flop_count: float
    front_size: float


def compute_front_fill(size: float, boundary_size: float = 0) -> Fill:
    """For ``size`` unknowns that are all adjacent to each other and to ``boundary_size`` later ones."""
    flop_count = size**3 / 3 + size * boundary_size * (size + boundary_size)
    return Fill(size * (size / 2 + boundary_size), flop_count, size + boundary_size)


def sum_fills(*fills: Fill) -> Fill:
    entry_counts, flop_counts, front_sizes = zip(*fills, strict=True)
    return Fill(sum(entry_counts), sum(flop_counts), max(front_sizes))


def estimate_lattice_fill(shape: tuple[int, ...], radius: float) -> Fill:
    """For a lattice whose nodes are adjacent within ``radius`` along each axis (George, 1973)."""
    size, sides = math.prod(shape), sorted(shape)
    separator, slab = min(size, radius * math.prod(sides[:-1])), math.prod(sides[:-2])
    level_count = max(1.0, math.log2(sides[0] / radius)) if len(shape) == 2 else 2.5
    return Fill(
        min(size * separator, 3 * size * level_count * radius**2 * slab, size**2 / 2),
        min(size * separator**2, 10 * size * separator * radius**2 * slab, size**3 / 3),
        separator,
    )


def estimate_pattern_fill(root: sparse.csr_array) -> Fill:
    """For the precision ``root.T @ root``, which is never formed. The time is linear in the entries of ``root``.

    This is nested dissection by level structures (George and Liu, 1978). At each depth it dissects only the
    largest subdomain, which stands for all of them.
    """
    fills, subdomain_count, interior = [Fill(0, 0, 0)], 1.0, np.arange(root.shape[1])
    root = root[np.diff(root.indptr) > 1]
    for depth in range(_MAX_DISSECTION_DEPTH + 1):
        if not len(interior):
            break
        block = root[:, interior]
        labels = label_column_components(block)
        is_largest = labels == np.bincount(labels).argmax()
        subdomain_count *= len(interior) / is_largest.sum()
        is_adjacent = np.diff(block.indptr) > 0
        is_adjacent[is_adjacent] = is_largest[block.indices[block.indptr[:-1][is_adjacent]]]
        columns = np.union1d(find_nonzero_columns(root := root[is_adjacent]), interior[is_largest])
        root, interior = root[:, columns], np.searchsorted(columns, interior[is_largest])
        is_separator = np.ones(len(interior), bool)
        if len(interior) > _MAX_LEAF_SIZE and depth < _MAX_DISSECTION_DEPTH:
            is_separator = _find_separator(root[:, interior])
        entry_count, flop_count, front_size = compute_front_fill(
            float(is_separator.sum()), len(columns) - len(interior)
        )
        fills.append(Fill(subdomain_count * entry_count, subdomain_count * flop_count, front_size))
        interior = interior[~is_separator]
    return sum_fills(*fills)


def _find_separator(root: sparse.csr_array) -> np.ndarray:
    """A mask of the breadth-first level that is smallest relative to the smaller side, or of all columns."""
    size, transpose = root.shape[1], root.T.tocsr()
    node_count = size + root.shape[0]
    indices = np.concatenate([transpose.indices + size, root.indices])
    indptr = np.concatenate([transpose.indptr, root.nnz + root.indptr[1:]])
    bipartite = sparse.csr_array((np.ones(len(indices)), indices, indptr), shape=(node_count, node_count))
    order = breadth_first_order(bipartite, 0, return_predecessors=False)
    start = order[order < size][-1]  # a pseudo-peripheral node
    ancestors = breadth_first_order(bipartite, start)[1]
    ancestors[start], distances = start, (np.arange(node_count) != start).astype(np.int32)
    while (ancestors != start).any():  # pointer jumping
        distances, ancestors = distances + distances[ancestors], ancestors[ancestors]
    levels = distances[:size] // 2
    level_sizes = np.bincount(levels)
    if len(level_sizes) < 3:
        return np.ones(size, bool)
    ends = np.cumsum(level_sizes)
    smaller_sides = np.minimum(ends - level_sizes, size - ends)
    return levels == 1 + np.argmin(level_sizes[1:-1] / smaller_sides[1:-1])

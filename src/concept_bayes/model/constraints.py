"""Linear constraints on fields: zero sums, and the reduction of a system to independent equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from concept_bayes.domains import Domain
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.values import copy_read_only, format_items
from concept_bayes.linalg.null_space import split_column_components
from concept_bayes.linalg.operators import build_identity
from concept_bayes.model.outline import format_count
from concept_bayes.model.types import TableInput
from concept_bayes.registry import register

type ZeroSumInput = bool | str | Sequence[str] | TableInput | pd.Series
"""The argument ``sum_to_zero`` of a field."""

type ZeroSums = bool | tuple[str, ...] | TableSum
"""Its validated form: a flag, the names of dimensions, or a sum over a table. Only False is false."""

_RANK_TOLERANCE = 1e-10  # the distance of a unit row from the span of the others
_CONSISTENCY_TOLERANCE = 1e-6  # relative; it admits targets that were computed in float32
_MAX_BLOCK_ENTRIES = 2**25  # of the dense rank test of overlapping equations: 256 MB


@register("TableSum")
@dataclass(frozen=True, eq=False)
class TableSum:
    """The sum of a field over the ``row_count`` rows of a table, as the weight of each node."""

    weights: np.ndarray
    row_count: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableSum) and np.array_equal(self.weights, other.weights)

    def __hash__(self) -> int:
        return hash(self.weights.tobytes())


def validate_zero_sums(value: object, domain: Domain) -> ZeroSums:
    """Convert the argument ``sum_to_zero`` of a field on ``domain``, or return its validated form unchanged."""
    if isinstance(value, TableSum):
        return value
    if isinstance(value, pd.DataFrame | pd.Series | Mapping):
        return _build_table_sum(value, domain)
    array = np.asarray(value, object)
    names = array.ravel().tolist()
    if not array.ndim and isinstance(names[0], int | float | np.number | np.bool_ | None):
        return bool(value)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"sum_to_zero must be True, False, the names of axes or a table, but is {type(value).__name__}. "
            "For other constraints, use equal()."
        )
    dims_by_name = {dim: dim for dim in domain.dims} | {name: dim for name, (dim, _) in domain.coords.items()}
    if unknown := [name for name in names if name not in dims_by_name]:
        raise ValueError(
            f"sum_to_zero names the axis {format_items(unknown)}, but the domain has {format_items(domain.dims)}."
        )
    return tuple(dim for dim in domain.dims if dim in map(dims_by_name.get, names)) or False


def _build_table_sum(table: object, domain: Domain) -> TableSum:
    location = domain.locate(table)
    if len(location.shape) > 1:
        raise ValueError(
            f"The table of sum_to_zero needs one column for each of {format_items(domain.coordinate_names)}. For "
            "a zero sum at each node of an omitted axis, use equal(h.at(table).sum(by=axis))."
        )
    if not len(location.frame):
        raise ValueError("The table of sum_to_zero has no rows.")
    if not location.is_known.all():
        raise ValueError(
            f"The rows {format_items(np.flatnonzero(~location.is_known))} of the table of sum_to_zero are at none "
            f"of the points of {domain!r}. Add them to the domain, or drop them."
        )
    return TableSum(copy_read_only(location.matrix.sum(0)), len(location.frame))


def describe_zero_sums(zero_sums: ZeroSums) -> str:
    """Complete the phrase "summing to zero"."""
    if isinstance(zero_sums, TableSum):
        return f" over {format_count(zero_sums.row_count, 'row')} of a table"
    return "" if isinstance(zero_sums, bool) else " along " + " and along ".join(zero_sums)


def build_zero_sum_matrix(zero_sums: ZeroSums, domain: Domain) -> sparse.csr_array:
    """Build linearly independent rows C, with a column for each node, such that Ch = 0 states ``zero_sums``."""
    if not zero_sums:
        return sparse.csr_array((0, domain.size))
    if isinstance(zero_sums, TableSum):
        return sparse.csr_array(zero_sums.weights[None] / np.abs(zero_sums.weights).max())
    if isinstance(zero_sums, bool):
        return _build_group_sums(domain.find_components())
    blocks, factors = [], [build_identity(size) for size in domain.shape]
    for axis in map(domain.dims.index, zero_sums):
        factors[axis] = sums = _build_group_sums(find_axis_groups(domain, axis))
        blocks.append(reduce(lambda left, right: sparse.kron(left, right, "csr"), factors))
        # These sums determine one node of each group from the others, so later sums through it are redundant.
        free_nodes = np.setdiff1d(np.arange(domain.shape[axis]), sums.indices[sums.indptr[:-1]])
        factors[axis] = build_selection_matrix(free_nodes, domain.shape[axis])
    matrix = sparse.vstack(blocks, format="csr")
    matrix.eliminate_zeros()
    return matrix


def find_axis_groups(domain: Domain, axis: int) -> np.ndarray:
    """Number the groups in which a zero sum along ``axis`` holds: its components, or one if it has no edges."""
    line = np.moveaxis(domain.find_components().reshape(domain.shape), axis, 0).reshape(
        domain.shape[axis], -1
    )
    components, groups = np.unique(line[:, 0], return_inverse=True)
    return groups if len(components) < len(groups) else np.zeros(len(groups), int)


def _build_group_sums(groups: np.ndarray) -> sparse.csr_array:
    """Build a row of ones for each group of two or more nodes."""
    sums = sparse.csr_array(build_selection_matrix(groups, groups.max() + 1).T)
    return sums[np.diff(sums.indptr) > 1]


def select_independent_rows(matrix: sparse.csr_array, targets: np.ndarray | None = None) -> np.ndarray:
    """Select a maximal set of linearly independent rows, by pivoted QR of each group of overlapping rows.

    Parameters
    ----------
    matrix : scipy.sparse.csr_array
        The matrix C of the equations Cx = d.
    targets : numpy.ndarray, optional
        Right-hand sides d, as columns.

    Returns
    -------
    numpy.ndarray
        The sorted indices of the rows.

    Raises
    ------
    ValueError
        If the equations have no solution for one of ``targets``.

    Examples
    --------
    >>> len(select_independent_rows(sparse.csr_array([[1.0, 1, 0], [0, 1, 1], [1, 2, 1]])))
    2
    """
    matrix, targets = matrix.copy(), np.zeros((matrix.shape[0], 0)) if targets is None else targets
    matrix.eliminate_zeros()
    norms = np.sqrt((matrix**2).sum(1))
    is_selected = norms > 0
    if targets[~is_selected].any():
        raise _build_contradiction(int(np.argmax(targets.any(1) & ~is_selected)))
    for rows in split_column_components(sparse.csr_array(matrix.T)):
        if len(rows) > 1:
            block = extract_dense_rows(matrix, rows)[1] / norms[rows, None]
            upper, order = linalg.qr(block.T, mode="r", pivoting=True)
            rank = int((np.abs(upper.diagonal()) > _RANK_TOLERANCE).sum())
            is_selected[rows[order[rank:]]] = False
            combinations = linalg.solve_triangular(upper[:rank, :rank], upper[:rank, rank:]).T
            values = (targets[rows] / norms[rows, None])[order]
            errors = np.abs(values[rank:] - combinations @ values[:rank])
            if (is_violated := (errors > _CONSISTENCY_TOLERANCE * np.abs(values).max(0)).any(1)).any():
                raise _build_contradiction(int(rows[order[rank + is_violated.argmax()]]))
    return np.flatnonzero(is_selected)


def extract_dense_rows(matrix: sparse.csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns in which ``rows`` have entries, and their dense block on those columns."""
    block = matrix[rows]
    columns = np.unique(block.indices)
    if len(rows) * len(columns) > _MAX_BLOCK_ENTRIES:
        raise ValueError(
            f"{len(rows):,} overlapping constraints on {len(columns):,} values exceed the limit of "
            f"{_MAX_BLOCK_ENTRIES:,} for their product. Use fewer constraints, or near() with a small sd."
        )
    return columns, block[:, columns].toarray()


class ContradictionError(ValueError):
    """Linear equations have no solution."""


def _build_contradiction(row: int) -> ContradictionError:
    return ContradictionError(
        f"The constraints of equal() have no solution: the value at index {row} of the expression is determined "
        "by the other values, and differs from its template. Correct the template, or remove that value."
    )

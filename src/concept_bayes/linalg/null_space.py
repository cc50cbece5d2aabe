"""Sparse bases of null spaces, which are intersected one operator at a time."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.linalg.operators import (
    LinearMap,
    build_diagonal,
    build_identity,
    find_nonzero_columns,
    find_selected_indices,
)

_RANK_TOLERANCE = 1e-9  # on singular values, after column equilibration
_ZERO_ENTRY_TOLERANCE = 1e-14  # smaller equilibrated entries are rounding error
_GRAM_TOLERANCE = 1e-7  # on eigenvalues of the Gram matrix, far above their rounding error
_MAX_ELIMINATION_PASSES = 8  # of singleton rows; the SVD resolves what is left
# The number of columns in one connected block decides between the O(N³) methods and inverse iteration.
_GRAM_MIN_COLUMNS, _GRAM_MAX_COLUMNS, _SVD_MAX_COLUMNS = 32, 4500, 1500
_MIN_TIE_ENTRY = 1e-6  # equilibrated; a smaller difference is left to the rank test
_BLOCK_OVERHEAD_FLOPS = (
    1e6  # the equivalent of the calls for one block, or of one column of a sparse LU factor
)
_MAX_NULLITY = 512  # the widest block of inverse iteration
# A matrix-free map is expanded if it is this small, or if its dense product with the basis is this large.
_MAX_EXPANDED_ENTRIES, _MAX_PRODUCT_ENTRIES = 2**20, 2**25


class NullSpaceSizeError(ValueError):
    """A null space is too large, or too costly, to compute."""


def intersect_null_space(
    basis: sparse.csr_array,
    matrix: sparse.csr_array | LinearMap,
    declared_null_basis: sparse.csr_array | None,
    max_flops: float = np.inf,
) -> sparse.csr_array:
    """A basis of the x in the span of ``basis`` for which ``matrix @ x`` is in that of ``declared_null_basis``.

    A concept declares its null space, so the rank of a high-order difference is never determined numerically.
    Raises `NullSpaceSizeError` if the rank tests would take more than about ``max_flops``.
    """
    product, scales = multiply_basis(LinearMap.from_operator(matrix), basis, max_flops)
    if not product.nnz:
        return basis
    declared = sparse.csr_array((product.shape[0], 0) if declared_null_basis is None else declared_null_basis)
    columns = find_nonzero_columns(product)
    unaffected = basis[:, np.setdiff1d(np.arange(basis.shape[1]), columns, assume_unique=True)]
    if (selected_indices := find_selected_indices(product)) is not None:
        return sparse.hstack([unaffected, basis[:, selected_indices] @ declared], format="csr")
    null_basis = _compute_null_basis(
        sparse.hstack([product[:, columns], declared], format="csr"),
        np.concatenate([scales[columns], compute_column_norms(declared)]),
        max_flops,
    )
    return sparse.hstack([unaffected, basis[:, columns] @ null_basis[: len(columns)]], format="csr")


def multiply_basis(
    linear_map: LinearMap, basis: sparse.csr_array, max_flops: float = np.inf
) -> tuple[sparse.csr_array, np.ndarray]:
    """The product, and its column norms before cancellation, which tell rounding error from a small column.

    A large matrix-free map is applied to the basis, and not expanded.
    """
    is_small = linear_map.is_explicit or linear_map.entry_count <= _MAX_EXPANDED_ENTRIES
    if is_small or basis.shape[1] * max(linear_map.shape) > _MAX_PRODUCT_ENTRIES:
        if not is_small and max_flops < np.inf:
            raise NullSpaceSizeError(
                f"A matrix-free map is too large to apply to {basis.shape[1]:,} directions."
            )
        magnitudes = sparse.csr_array(abs(linear_map.matrix) @ abs(basis))
        return sparse.csr_array(linear_map.matrix @ basis), compute_column_norms(magnitudes)
    if not basis.shape[1]:
        return sparse.csr_array((linear_map.shape[0], 0)), np.zeros(0)
    vectors, vector_norms = basis.toarray(), compute_column_norms(basis)
    product = linear_map.apply(vectors)
    # Random signs prevent cancellation. An FFT's rounding error is global, so each gain has a lower bound.
    randomized = linear_map.apply(vectors * np.random.default_rng(0).choice([-1, 1], (len(vectors), 1)))
    gains = np.hypot(np.linalg.norm(product, axis=0), np.linalg.norm(randomized, axis=0)) / vector_norms
    return sparse.csr_array(product), np.maximum(gains, 1e-4 * gains.max()) * vector_norms


def contains_span(basis: sparse.csr_array, vectors: sparse.csr_array) -> bool:
    """Whether the span of ``basis`` contains every column of ``vectors``."""
    return intersect_null_space(vectors, build_identity(vectors.shape[0]), basis).shape[1] == vectors.shape[1]


def compute_column_norms(matrix: sparse.csr_array) -> np.ndarray:
    return np.sqrt(np.bincount(matrix.indices, matrix.data**2, matrix.shape[1]))


def label_column_components(matrix: sparse.csr_array) -> np.ndarray:
    """The connected component of each column, where two columns are adjacent if they share a row."""
    row_count, column_count = matrix.shape
    indptr = np.append(np.zeros(column_count, int), matrix.indptr)
    node_count = column_count + row_count
    bipartite = sparse.csr_array(
        (np.ones(matrix.nnz), matrix.indices, indptr), shape=(node_count, node_count)
    )
    return connected_components(bipartite, directed=False)[1][:column_count]


def split_column_components(matrix: sparse.csr_array) -> list[np.ndarray]:
    """The column indices of each component of `label_column_components`."""
    if not matrix.shape[1]:
        return []
    labels = label_column_components(matrix)
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _extract_block(matrix: sparse.csc_array, columns: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """The indices of the rows that have an entry in ``columns``, and the block on those rows and columns."""
    block = matrix[:, columns]
    rows, block_rows = np.unique(block.indices, return_inverse=True)
    return rows, sparse.csc_array(
        (block.data, block_rows, block.indptr), shape=(len(rows), len(columns))
    ).tocsr()


def _find_ties(matrix: sparse.csr_array, column_scales: np.ndarray) -> np.ndarray:
    """A mask of the rows (a, −a), such as first differences, which force two unknowns to be equal."""
    is_tie = np.diff(matrix.indptr) == 2
    entries = matrix.indptr[:-1][is_tie, None] + np.arange(2)
    values, scales = matrix.data[entries], column_scales[matrix.indices[entries]]
    is_tie[is_tie] = (values.sum(1) == 0) & (np.abs(values[:, 0]) > _MIN_TIE_ENTRY * scales.max(1, initial=0))
    return is_tie


def _estimate_rank_test_flops(column_count: int, row_width: float) -> float:
    if column_count <= _SVD_MAX_COLUMNS:
        return 5.0 * column_count**3 + _BLOCK_OVERHEAD_FLOPS * (column_count > 1)
    return _BLOCK_OVERHEAD_FLOPS * column_count * max(1, row_width / 8) ** 2


def _compute_null_basis(
    matrix: sparse.csr_array, column_scales: np.ndarray, max_flops: float
) -> sparse.csr_array:
    """The null space of ``matrix``, whose rank is determined after dividing the columns by ``column_scales``."""
    if (is_tie := _find_ties(matrix, column_scales)).any():
        labels = np.unique(label_column_components(matrix[is_tie]), return_inverse=True)[1]
        merging = build_selection_matrix(labels, int(labels.max()) + 1)
        merged_scales = np.sqrt(np.bincount(labels, column_scales**2))
        merged = _compute_untied_null_basis(
            sparse.csr_array(matrix[~is_tie] @ merging), merged_scales, max_flops
        )
        return sparse.csr_array(merging @ merged)
    return _compute_untied_null_basis(matrix, column_scales, max_flops)


def _compute_untied_null_basis(
    matrix: sparse.csr_array, column_scales: np.ndarray, max_flops: float
) -> sparse.csr_array:
    column_count, equilibration = (
        len(column_scales),
        build_diagonal(1 / np.where(column_scales > 0, column_scales, 1)),
    )
    matrix = sparse.csr_array(matrix @ equilibration)
    matrix.data[np.abs(matrix.data) < _ZERO_ENTRY_TOLERANCE] = 0
    matrix.eliminate_zeros()
    free_columns = np.arange(column_count)
    for _ in range(_MAX_ELIMINATION_PASSES):  # a row with one entry forces its unknown to zero
        singleton_rows = matrix[np.diff(matrix.indptr) == 1]
        remaining = np.flatnonzero(compute_column_norms(singleton_rows) < _RANK_TOLERANCE)
        if len(remaining) == len(free_columns):
            break
        matrix, free_columns = matrix[:, remaining], free_columns[remaining]
    components, by_column = split_column_components(matrix), matrix.tocsc()
    row_width = matrix.nnz / max(np.count_nonzero(np.diff(matrix.indptr)), 1)
    if sum(_estimate_rank_test_flops(len(columns), row_width) for columns in components) > max_flops:
        raise NullSpaceSizeError(
            f"The rank test of {len(free_columns):,} directions exceeds {max_flops:.0e} flops."
        )
    is_zero = compute_column_norms(matrix) < _RANK_TOLERANCE
    zero_columns = np.array(
        [columns[0] for columns in components if len(columns) == 1 and is_zero[columns[0]]], int
    )
    blocks = [build_selection_matrix(free_columns[zero_columns], column_count).T]
    for columns in components:
        if len(columns) > 1:
            block = sparse.csr_array(_compute_connected_null_basis(_extract_block(by_column, columns)[1]))
            blocks.append(build_selection_matrix(free_columns[columns], column_count).T @ block)
    return sparse.csr_array(equilibration @ sparse.hstack(blocks))


def _compute_dense_null_basis(matrix: np.ndarray) -> np.ndarray:
    _, singular_values, right_vectors = linalg.svd(np.linalg.qr(matrix, mode="r"))
    return right_vectors[int((singular_values > _RANK_TOLERANCE).sum()) :].T


def _compute_connected_null_basis(matrix: sparse.csr_array) -> np.ndarray:
    row_count, size = matrix.shape
    if _GRAM_MIN_COLUMNS < size <= _GRAM_MAX_COLUMNS and row_count > 2 * size:
        # The Gram matrix cannot resolve the rank tolerance, but it excludes most directions cheaply.
        candidates = linalg.eigh((matrix.T @ matrix).toarray(), subset_by_value=(-np.inf, _GRAM_TOLERANCE))[1]
        return candidates @ _compute_dense_null_basis(matrix @ candidates) if candidates.size else candidates
    if size <= _SVD_MAX_COLUMNS:
        return _compute_dense_null_basis(matrix.toarray())
    block_width = max(4, size - row_count + 4)
    if block_width <= _MAX_NULLITY:
        # Block inverse iteration on the augmented system, which does not square the condition number.
        shift = _RANK_TOLERANCE / 10
        augmented = sparse.block_array(
            [[shift * build_identity(row_count), matrix], [matrix.T, -shift * build_identity(size)]]
        )
        factor, rng = splu(augmented.tocsc()), np.random.default_rng(0)
        while block_width <= _MAX_NULLITY:
            block = rng.standard_normal((size, block_width))
            for _ in range(4):
                solution = factor.solve(np.vstack([np.zeros((row_count, block_width)), block]))
                block = np.linalg.qr(solution[row_count:])[0]
            null_basis = _compute_dense_null_basis(matrix @ block)
            if null_basis.shape[1] < block_width:
                return block @ null_basis
            block_width *= 4
    raise NullSpaceSizeError(
        f"The null space of the precision has dimension above {_MAX_NULLITY} in one connected block of {size:,} "
        "unknowns. Add a concept that covers the whole field, such as smooth() or near()."
    )


def _orthonormalize_blocks(
    basis: sparse.csr_array,
) -> tuple[sparse.csc_array, list[tuple[np.ndarray, np.ndarray]]]:
    """The normalized columns that share no row; and the rows and orthonormal basis of each other component."""
    is_overlapping = np.zeros(basis.shape[1], bool)
    is_overlapping[basis[np.diff(basis.indptr) > 1].indices] = True
    isolated, overlapping = (
        basis[:, np.flatnonzero(~is_overlapping)],
        basis[:, np.flatnonzero(is_overlapping)],
    )
    by_column = overlapping.tocsc()
    blocks = (_extract_block(by_column, columns) for columns in split_column_components(overlapping))
    return (
        sparse.csc_array(isolated @ build_diagonal(1 / compute_column_norms(isolated))),
        [(rows, np.linalg.qr(block.toarray())[0]) for rows, block in blocks],
    )


def orthonormalize_columns(basis: sparse.csr_array) -> sparse.csr_array:
    """An orthonormal basis of the same span."""
    isolated, blocks = _orthonormalize_blocks(basis)
    if not blocks:
        return isolated.tocsr()
    embedding = build_selection_matrix(np.concatenate([rows for rows, _ in blocks]), basis.shape[0]).T
    overlapping = embedding @ sparse.block_diag([sparse.coo_array(block) for _, block in blocks])
    return sparse.hstack([isolated, overlapping], format="csr")


def select_pivots(null_basis: sparse.csr_array) -> tuple[np.ndarray, float]:
    """Select one unknown per column of ``null_basis``, such that only the zero null vector vanishes on them.

    Returns
    -------
    pivot_indices : numpy.ndarray
        The unknowns, sorted.
    log_determinant_correction : float
        log det⁺O − log det O′, for any O with this null space, and O′ without the pivots' rows and columns.
    """
    if not null_basis.shape[1]:
        return np.zeros(0, int), 0.0
    isolated, blocks = _orthonormalize_blocks(null_basis)
    isolated.sort_indices()
    entry_columns = np.repeat(np.arange(isolated.shape[1]), np.diff(isolated.indptr))
    largest_entries = np.lexsort([-np.abs(isolated.data), entry_columns])[isolated.indptr[:-1]]
    pivots = [isolated.indices[largest_entries]]
    correction = -2 * np.log(np.abs(isolated.data[largest_entries])).sum()
    for rows, block in blocks:
        upper, order = linalg.qr(block.T, mode="r", pivoting=True)
        pivots.append(rows[order[: block.shape[1]]])
        correction -= 2 * np.log(np.abs(np.diagonal(upper))).sum()
    return np.sort(np.concatenate(pivots)).astype(int), float(correction)

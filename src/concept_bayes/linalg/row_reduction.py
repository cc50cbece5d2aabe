"""Sufficient statistics in square-root form: few rows with the same ‖Wx − b‖² as many, at every x."""

import numpy as np
from scipy import linalg, sparse

from concept_bayes.linalg.operators import build_diagonal, find_nonzero_columns, multiply_matrices, to_dense

_MAX_PASS_COUNT = 3  # the triangles of one pass end in rows on shared columns, which the next pass merges
_MAX_DENSE_COLUMNS = 2500  # an eigendecomposition of this size takes a few seconds
_MIN_RESOLVED_EIGENVALUE = 1e-5  # relative to the largest; the Gram matrix gives larger ones to 11 digits
_MAX_UNRESOLVED_ENTRIES = 2**27  # 1 GiB for the product of the rows with the other eigenvectors


def reduce_rows(matrix: sparse.csr_array, targets: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """W′ and b′ with ‖W′x − b′‖ = ‖``matrix`` x − ``targets``‖ for all x, in time linear in the rows.

    Rows with the same sparsity pattern are replaced by the triangle of their QR factorization, which leaves the
    pattern of WᵀW unchanged. If a dense triangle on all columns is smaller still, it replaces the result. The last
    row of W′ is zero, and its target is the norm of the residuals that no x changes.
    """
    # With the most shared columns last, the lower rows of different triangles have equal patterns.
    order = np.argsort(np.bincount(matrix.indices, minlength=matrix.shape[1]), kind="stable")
    matrix, squared_residual = matrix[:, order], 0.0
    for _ in range(_MAX_PASS_COUNT):
        matrix, targets, pass_residual = _merge_equal_patterns(matrix, targets)
        squared_residual += pass_residual
    columns = find_nonzero_columns(matrix)
    is_dense_smaller = len(columns) <= _MAX_DENSE_COLUMNS and len(columns) ** 2 < matrix.nnz
    if is_dense_smaller and (triangle := _compute_dense_triangle(matrix[:, columns], targets)) is not None:
        dense = sparse.csr_array(triangle[:-1, :-1])
        matrix = sparse.csr_array(
            (dense.data, columns[dense.indices], dense.indptr), (len(columns), len(order))
        )
        targets, squared_residual = triangle[:-1, -1], squared_residual + triangle[-1, -1] ** 2
    matrix = sparse.vstack([matrix, sparse.csr_array((1, len(order)))], format="csr")[:, np.argsort(order)]
    matrix.sort_indices()
    return matrix, np.append(targets, np.sqrt(squared_residual))


def _merge_equal_patterns(
    matrix: sparse.csr_array, targets: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray, float]:
    """Reduce each set of rows that outnumber their common columns. Also returns the sum of squared residuals."""
    matrix.sum_duplicates()
    widths, rng = np.diff(matrix.indptr), np.random.default_rng(0)
    column_hashes = rng.integers(2**64, size=matrix.shape[1], dtype=np.uint64)
    hash_sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(column_hashes[matrix.indices])])
    row_hashes = np.diff(hash_sums[matrix.indptr])  # modulo 2⁶⁴
    order = np.argsort(row_hashes, kind="stable")
    starts = np.flatnonzero(np.append(True, row_hashes[order][1:] != row_hashes[order][:-1]))
    counts, group_widths = np.diff(starts, append=len(order)), widths[order[starts]]
    is_reduced, padded_counts = counts > group_widths, 2 ** np.ceil(np.log2(counts)).astype(int)
    unchanged = np.sort(order[np.repeat(~is_reduced, counts)])
    matrices, all_targets, squared_residual = [matrix[unchanged]], [targets[unchanged]], 0.0
    # Groups of one width and of similar heights form one batch, padded with zero rows.
    for width, padded_count in np.unique(np.column_stack([group_widths, padded_counts])[is_reduced], axis=0):
        groups = np.flatnonzero(is_reduced & (group_widths == width) & (padded_counts == padded_count))
        is_row = np.arange(counts[groups].max()) < counts[groups, None]
        rows = order[(starts[groups, None] + np.arange(is_row.shape[1]))[is_row]]
        batch = np.zeros((*is_row.shape, width + 1))
        batch[is_row] = np.column_stack([matrix[rows].data.reshape(len(rows), width), targets[rows]])
        triangles = np.linalg.qr(batch, mode="r")
        columns = matrix[order[starts[groups]]].indices.reshape(len(groups), width)
        reduced = sparse.csr_array(
            (
                triangles[:, :-1, :-1].ravel(),
                np.repeat(columns, width, axis=0).ravel(),
                width * np.arange(len(groups) * width + 1),
            ),
            shape=(len(groups) * width, matrix.shape[1]),
        )
        reduced.eliminate_zeros()
        matrices.append(reduced)
        all_targets.append(triangles[:, :-1, -1].ravel())
        squared_residual += float((triangles[:, -1, -1] ** 2).sum())
    return sparse.vstack(matrices, format="csr"), np.concatenate(all_targets), squared_residual


def _compute_dense_triangle(matrix: sparse.csr_array, targets: np.ndarray) -> np.ndarray | None:
    """The R of the QR factorization of [``matrix``, ``targets``] by sparse products; None if memory would not allow.

    The Gram matrix gives only the well-conditioned directions. The others and the targets are orthogonalized against
    those on the rows themselves, by block Gram-Schmidt with reorthogonalization, so no condition number is squared.
    """
    norms = np.sqrt(np.bincount(matrix.indices, matrix.data**2, matrix.shape[1]))
    matrix = sparse.csr_array(matrix @ build_diagonal(1 / np.where(norms > 0, norms, 1)))
    eigenvalues, vectors = linalg.eigh(to_dense(multiply_matrices(sparse.csr_array(matrix.T), matrix)))
    is_resolved = eigenvalues > _MIN_RESOLVED_EIGENVALUE * eigenvalues[-1]
    if (1 + (~is_resolved).sum()) * len(targets) > _MAX_UNRESOLVED_ENTRIES:
        return None
    singular_values = np.sqrt(eigenvalues[is_resolved])
    whitening = vectors[:, is_resolved] / singular_values
    remainder = np.column_stack([matrix @ vectors[:, ~is_resolved], targets])
    coefficients = np.zeros((len(singular_values), remainder.shape[1]))
    for _ in range(2):
        projection = whitening.T @ (matrix.T @ remainder)
        coefficients += projection
        remainder -= matrix @ (whitening @ projection)
    stacked = np.vstack([coefficients, np.linalg.qr(remainder, mode="r")])
    rows = stacked[:, :-1] @ vectors[:, ~is_resolved].T
    rows[: len(singular_values)] += singular_values[:, None] * vectors[:, is_resolved].T
    return np.linalg.qr(np.column_stack([rows * norms, stacked[:, -1]]), mode="r")

"""The matrices of the intrinsic priors, and the constant that turns their sd into a weight."""

import itertools
from functools import reduce

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

_MIN_BLOCK_SIZE = 64  # smaller blocks cost more in Python than in LAPACK


def build_difference_matrix(shape, order):
    """W, with |Wh|² the sum of all squared partial differences of this order that fit in the grid."""
    blocks = []
    for axes in itertools.product(range(len(shape)), repeat=order):
        factors = [sparse.eye_array(size, format="csr") for size in shape]
        for axis in axes:
            factors[axis] = factors[axis][1:] - factors[axis][:-1]
        blocks.append(reduce(sparse.kron, factors))
    return sparse.vstack(blocks, format="csr")


def build_incidence_matrix(edges):
    identity = sparse.eye_array(edges.max() + 1, format="csr")
    return identity[edges[:, 0]] - identity[edges[:, 1]]


def build_null_basis(shape, order):
    """An orthonormal basis of the constants and, for order 2, the slopes."""
    coordinates = np.indices(shape).reshape(len(shape), -1)
    return linalg.qr(
        np.column_stack([np.ones(coordinates.shape[1]), *coordinates[: 3 * (order - 1)]]), mode="economic"
    )[0]


def factorize_precision(root, null_basis):
    """WᵀW, made definite at as many nodes as it has null vectors, and its LU factor: a generalized inverse."""
    pivots = linalg.qr(null_basis.T, mode="r", pivoting=True)[1][: null_basis.shape[1]]
    precision = root.T @ root + sparse.diags_array(np.isin(np.arange(len(null_basis)), pivots).astype(float))
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return precision.tocsr(), splu(precision.tocsc(), **options)


def compute_unit_sd(root, null_basis):
    """The geometric mean of the marginal sds at weight 1, from the pseudo-inverse of WᵀW."""
    precision, factor = factorize_precision(root, null_basis)
    solved = factor.solve(null_basis)
    corrections = (null_basis @ (null_basis.T @ solved) - 2 * solved) * null_basis
    return float(np.exp(0.5 * np.log(_compute_inverse_diagonal(precision) + corrections.sum(1)).mean()))


def _compute_inverse_diagonal(matrix):
    """The recursion for a block-tridiagonal matrix, in the reverse Cuthill-McKee order."""
    order = csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)
    matrix = matrix[order][:, order]
    rows, columns = matrix.nonzero()
    width = max(_MIN_BLOCK_SIZE, np.abs(rows - columns).max())
    blocks = [slice(start, start + width) for start in range(0, len(order), width)]
    inverses, gains = [np.linalg.inv(matrix[blocks[0], blocks[0]].toarray())], []
    for previous, block in itertools.pairwise(blocks):
        coupling = matrix[block, previous]
        gains.append(coupling @ inverses[-1])
        inverses.append(np.linalg.inv(matrix[block, block].toarray() - coupling @ gains[-1].T))
    for index in reversed(range(len(gains))):
        inverses[index] += gains[index].T @ inverses[index + 1] @ gains[index]
    return np.concatenate([inverse.diagonal() for inverse in inverses])[np.argsort(order)]

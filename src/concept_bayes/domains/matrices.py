"""Matrices that several domains build: selections, polynomial bases and graph Laplacians."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from concept_bayes.domains.values import convert_to_floats, format_items

DIRECTION_TOLERANCE = 1e-6  # for describing a direction whose largest entry is 1
_SYMMETRY_TOLERANCE = 1e-10  # relative to the largest edge weight


def build_selection_matrix(indices: ArrayLike, size: int) -> sparse.csr_array:
    """Return S with Sx = x[indices] for a vector of length ``size``. A negative index gives an empty row."""
    columns = np.asarray(indices, int)
    is_present = columns >= 0
    row_starts = np.append(0, np.cumsum(is_present))
    return sparse.csr_array(
        (np.ones(row_starts[-1]), columns[is_present], row_starts), shape=(len(columns), size)
    )


def build_polynomial_basis(points: np.ndarray, count: int) -> np.ndarray:
    """Return the first ``count`` orthonormal polynomials on ``points``, as columns."""
    scaled = 2 * (points - points.min()) / (np.ptp(points) or 1.0) - 1
    basis, r_factor = np.linalg.qr(np.polynomial.legendre.legvander(scaled, count - 1))
    basis[:, 0] = np.sign(r_factor[0, 0]) / math.sqrt(len(points))
    return basis * np.where(np.diag(r_factor) < 0, -1, 1)


def find_polynomial_degree(points: np.ndarray, values: np.ndarray, max_degree: int) -> int | None:
    """Return the degree of ``values`` along their first axis, or None if it is too high for so few ``points``."""
    lines = values.reshape(len(points), -1)
    for degree in range(1, min(max_degree, max(1, len(points) - 2)) + 1):
        basis = build_polynomial_basis(points, degree + 1)
        if np.abs(lines - basis @ (basis.T @ lines)).max() < DIRECTION_TOLERANCE:
            return degree
    return None


def convert_adjacency(source: object, labels: pd.Index) -> sparse.csr_array:
    """Validate the dense or sparse adjacency matrix of the nodes ``labels``, and drop its diagonal."""
    weights = source if sparse.issparse(source) else convert_to_floats(source, "Edge weights")
    matrix = sparse.csr_array(weights, dtype=float, copy=True)
    if matrix.shape != (len(labels),) * 2:
        raise ValueError(
            f"An adjacency matrix for {len(labels)} nodes must be square of that size, not {matrix.shape}."
        )
    check_edge_weights(matrix.data)
    asymmetry = abs(matrix - matrix.T).tocoo()
    if asymmetry.nnz and asymmetry.data.max() > _SYMMETRY_TOLERANCE * matrix.data.max():
        pair = labels[[endpoints[asymmetry.data.argmax()] for endpoints in asymmetry.coords]]
        raise ValueError(
            f"The graph is not symmetric: nodes {format_items(pair)} differ on the edge between them. Use "
            "weights that are not row-standardised, or W.maximum(W.T)."
        )
    upper = sparse.triu(matrix, k=1, format="csr")
    matrix = sparse.csr_array(upper + upper.T)
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return matrix


def check_edge_weights(weights: np.ndarray) -> None:
    """Reject negative and non-finite weights."""
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            "Edge weights must be finite and not negative. Give the adjacency, not the Laplacian."
        )


def build_incidence_matrix(adjacency: sparse.csr_array, signed: bool = True) -> sparse.csr_array:
    """Return B, with one row per edge, such that BᵀB = D − W, or D + W if not ``signed``."""
    edges = sparse.triu(adjacency, format="coo")
    first, second = (build_selection_matrix(endpoints, adjacency.shape[0]) for endpoints in edges.coords)
    return sparse.csr_array((first - second if signed else first + second) * np.sqrt(edges.data)[:, None])


def build_laplacian_root(adjacency: sparse.csr_array, order: int) -> sparse.csr_array:
    """Return R such that RᵀR is the power ``order`` of the graph Laplacian D − W."""
    incidence = build_incidence_matrix(adjacency)
    root = incidence if order % 2 else sparse.eye_array(adjacency.shape[0], format="csr")
    for _ in range(order // 2):
        root = root @ (incidence.T @ incidence)
    return sparse.csr_array(root)

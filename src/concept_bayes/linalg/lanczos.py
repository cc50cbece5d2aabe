"""The Lanczos method (Lanczos, 1950) with full reorthogonalization, for a symmetric, possibly indefinite operator."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from concept_bayes.linalg.operators import MatVec

_MAX_STEPS = 80  # bounds the stored basis; callers precondition the operator
_BREAKDOWN_TOLERANCE = 1e-12  # relative to the largest Ritz value; the Krylov space is then invariant


class _LanczosStep(NamedTuple):
    basis: np.ndarray  # of the Krylov space, as rows
    ritz_values: np.ndarray
    ritz_vectors: np.ndarray  # as columns, in the coordinates of the basis
    residual_norm: float


def _iterate_lanczos(apply_operator: MatVec, start: np.ndarray) -> Iterator[_LanczosStep]:
    storage = np.empty((min(_MAX_STEPS, len(start)), len(start)))
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    vector = start / np.linalg.norm(start)
    for step in range(len(storage)):
        storage[step], basis = vector, storage[: step + 1]
        residual = apply_operator(vector)
        if not np.isfinite(residual).all():
            return
        diagonal.append(vector @ residual)
        for _ in range(2):  # classical Gram-Schmidt needs two passes
            residual = residual - (basis @ residual) @ basis
        residual_norm = float(np.linalg.norm(residual))
        ritz_values, ritz_vectors = linalg.eigh_tridiagonal(diagonal, off_diagonal)
        yield _LanczosStep(basis, ritz_values, ritz_vectors, residual_norm)
        if residual_norm <= _BREAKDOWN_TOLERANCE * max(1, np.abs(ritz_values).max()):
            return
        off_diagonal.append(residual_norm)
        vector = residual / residual_norm


def solve_if_positive_definite(
    apply_operator: MatVec, rhs: np.ndarray, tolerance: float = 1e-8
) -> np.ndarray | None:
    """A⁻¹ · ``rhs`` to a relative residual of ``tolerance``, or None if a Ritz value of A is not positive."""
    if not (rhs_norm := np.linalg.norm(rhs)):
        return rhs
    solution = None
    for basis, ritz_values, ritz_vectors, residual_norm in _iterate_lanczos(apply_operator, rhs):
        if ritz_values[0] <= 0:
            return None
        coefficients = ritz_vectors @ (ritz_vectors[0] / ritz_values)
        solution = coefficients, basis
        if residual_norm * abs(coefficients[-1]) < tolerance:
            break
    return None if solution is None else rhs_norm * (solution[0] @ solution[1])


def compute_ritz_pairs(
    apply_operator: MatVec, start: np.ndarray, is_sufficient: Callable[[np.ndarray], bool] = lambda _: False
) -> tuple[np.ndarray, np.ndarray]:
    """The ascending Ritz values from ``start``, and their vectors as rows; none if the operator is not finite.

    The iteration ends early once ``is_sufficient`` holds for the values.
    """
    values, vectors, basis = np.zeros(0), np.eye(0), np.zeros((0, len(start)))
    for basis, values, vectors, _ in _iterate_lanczos(apply_operator, start):  # noqa: B007  the last step is used
        if is_sufficient(values):
            break
    return values, vectors.T @ basis


def compute_min_eigenpair(apply_operator: MatVec, start: np.ndarray) -> tuple[float, np.ndarray]:
    """The least Ritz value from ``start``, and its vector. The value is NaN if the operator is not finite."""
    values, vectors = compute_ritz_pairs(apply_operator, start)
    return (float(values[0]), vectors[0]) if len(values) else (np.nan, start)

"""A Cholesky factor whose rounding error is removed by a low-rank correction.

Forming and factoring Q = WᵀW perturbs it by about ε·diag(Q). Relative to Q, that matters only along its lowest
eigenvectors, such as the smoothest functions under a stiff prior on a long grid. There W itself gives Q accurately.
"""

import jax
import numpy as np
from jax.tree_util import Partial

from concept_bayes.linalg.factor import CholeskyFactor, FactorError, Factorizer, PrecisionRoot

_RANK = 12  # under a second-order prior, the error along the k-th eigenvector falls as k⁻⁴
_MAX_UNCORRECTED_ERROR = 1e-5  # a tenth of the tolerance of `solve_least_squares`
_MAX_CORRECTED_ERROR = 0.5  # beyond this, the factor's lowest eigenvectors are not those of Q


class CorrectedFactor(CholeskyFactor):
    """The root L(I + U(Λ^½ − I)Uᵀ), where UᵀL⁻¹QL⁻ᵀU = Λ for orthonormal ``vectors`` U and ``eigenvalues`` Λ."""

    def __init__(self, factor: CholeskyFactor, vectors: np.ndarray, eigenvalues: np.ndarray) -> None:
        self._factor, self._vectors, self._scaled_vectors = factor, vectors, vectors * (eigenvalues**-0.5 - 1)
        self.log_determinant = factor.log_determinant + float(np.log(eigenvalues).sum())

    def _correct(self, z: np.ndarray) -> np.ndarray:
        return z + self._scaled_vectors @ (self._vectors.T @ z)

    def solve_upper(self, z: np.ndarray) -> np.ndarray:
        return self._factor.solve_upper(self._correct(z))

    def solve_lower(self, x: np.ndarray) -> np.ndarray:
        return self._correct(self._factor.solve_lower(x))

    def to_jax_function(self) -> Partial:
        return Partial(_solve_upper, self._factor.to_jax_function(), self._vectors, self._scaled_vectors)


def _solve_upper(solve: Partial, vectors: jax.Array, scaled_vectors: jax.Array, z: jax.Array) -> jax.Array:
    return solve(z + scaled_vectors @ (z @ vectors))


def factorize_corrected(root: PrecisionRoot, factorize: Factorizer, weights: np.ndarray) -> CorrectedFactor:
    """``factorize(weights)``, corrected on a subspace from block inverse iteration.

    Raises `FactorError` unless the error is negligible in a third of that subspace, which shows that it is low-rank.
    """
    factor, diagonal = factorize(weights), (root.gram_diagonals @ weights)[:, None]
    probes = np.random.default_rng(0).standard_normal((root.size, min(_RANK, root.size)))
    basis = np.linalg.qr(factor.solve_lower(diagonal * factor.solve(np.sqrt(diagonal) * probes)))[0]
    rows = np.sqrt(weights)[root.groups, None] * (root.matrix @ factor.solve_upper(basis))
    if not np.isfinite(gram := rows.T @ rows).all():
        raise FactorError("the precision matrix is singular")
    eigenvalues, rotation = np.linalg.eigh(gram)
    errors = np.sort(np.abs(eigenvalues - 1))
    if errors[len(errors) // 3] > _MAX_UNCORRECTED_ERROR or errors[-1] > _MAX_CORRECTED_ERROR:
        raise FactorError(
            f"the Cholesky factor has relative error {errors[-1]:.2g}, which is not of low rank"
        )
    return CorrectedFactor(factor, basis @ rotation, eigenvalues)

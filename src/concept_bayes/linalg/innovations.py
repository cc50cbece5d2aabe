"""The banded root W of the precision of a Markov chain: (Wx)ₜ = √pₜ (xₜ − Σₖ aₜₖ xₜ₋ₖ₋₁).

The ``coefficients`` a have a row for each step t and a column for each lag, and p are the ``precisions``.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.linalg import lapack


def apply_filter[Array: (np.ndarray, jax.Array)](coefficients: Array, precisions: Array, x: Array) -> Array:
    """Wx for a matrix ``x`` with a row for each step, in NumPy or JAX."""
    xp, innovations = x.__array_namespace__(), x
    for lag in range(1, min(coefficients.shape[1] + 1, len(x))):
        innovations = innovations - coefficients[:, lag - 1 : lag] * xp.pad(x[:-lag], ((lag, 0), (0, 0)))
    return xp.sqrt(precisions)[:, None] * innovations


def build_filter_band(coefficients: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """W in LAPACK's lower band storage."""
    step_count, order = coefficients.shape
    band, scales = np.zeros((min(order + 1, step_count), step_count)), np.sqrt(precisions)
    band[0] = scales
    for lag in range(1, len(band)):
        band[lag, :-lag] = -(scales * coefficients[:, lag - 1])[lag:]
    return band


def build_filter_root(coefficients: np.ndarray, precisions: np.ndarray) -> sparse.csr_array:
    """W as a sparse matrix."""
    band = build_filter_band(coefficients, precisions)
    return sparse.csr_array(sparse.dia_array((band, -np.arange(len(band))), (len(precisions),) * 2))


def solve_filter(coefficients: np.ndarray, precisions: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """W⁻¹ · ``noise``, whose columns are draws of the chain if ``noise`` is standard normal."""
    return lapack.dtbtrs(build_filter_band(coefficients, precisions), noise, uplo="L")[0]


def compute_axis_covariance(coefficients: jax.Array, precisions: jax.Array) -> jax.Array:
    """(WᵀW)⁻¹, in JAX."""
    identity = jnp.eye(len(precisions))
    root = jax.scipy.linalg.solve_triangular(
        apply_filter(coefficients, precisions, identity), identity, lower=True
    )
    return root @ root.T

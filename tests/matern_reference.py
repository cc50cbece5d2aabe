"""Exact stationary kernels on grids and their posteriors, by dense algebra that shares no code with the package."""

from functools import reduce

import numpy as np
from scipy import linalg, special

NOISE_SDS = (1e-3, 0.03, 0.5)


def compute_kernel_matrix(
    shape: tuple[int, ...], lengths: float | tuple[float, ...], nu: float, periodic_axes: tuple[int, ...] = ()
) -> np.ndarray:
    """The Matérn correlations of the nodes, or the squared exponential's if ``nu`` is infinite."""
    lags = [
        np.sin(np.pi * np.arange(size) / size) * size / np.pi if axis in periodic_axes else np.arange(size)
        for axis, size in enumerate(shape)
    ]
    squares = [
        (lag / length) ** 2 for lag, length in zip(lags, np.broadcast_to(lengths, len(shape)), strict=True)
    ]
    distances = np.sqrt(reduce(np.add.outer, squares))
    if np.isinf(nu):
        correlations = np.exp(-(distances**2) / 2)
    else:
        z = np.sqrt(2 * nu) * np.where(distances > 0, distances, 1)
        correlations = np.where(
            distances > 0, 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z), 1
        )
    return correlations[
        tuple(abs(index[:, None] - index) for index in np.indices(shape).reshape(len(shape), -1))
    ]


def compare_posteriors(covariance: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """Return the largest relative error of a posterior sd, and of the expected log evidence per observation.

    The maxima are over nodes, `NOISE_SDS`, and sparse data, dense data and data on one half of the grid.
    """
    size, rng = len(expected), np.random.default_rng(0)
    designs = [
        rng.choice(size, count, replace=False) for count in (max(3, size // 40), size // 5, 4 * size // 5)
    ]
    sd_errors, divergences = [], []
    for nodes in (*designs, np.arange(size // 2)):
        for noise_sd in NOISE_SDS:
            sds, roots = [], []
            for matrix in (covariance, expected):
                root = linalg.cholesky(
                    matrix[np.ix_(nodes, nodes)] + noise_sd**2 * np.eye(len(nodes)), lower=True
                )
                explained = (linalg.solve_triangular(root, matrix[nodes], lower=True) ** 2).sum(0)
                sds.append(np.sqrt(matrix.diagonal() - explained))
                roots.append(root)
            ratio = linalg.solve_triangular(*roots, lower=True)
            sd_errors.append(abs(sds[0] / sds[1] - 1).max())
            divergences.append(((ratio**2).sum() / 2 - np.log(ratio.diagonal()).sum()) / len(nodes) - 0.5)
    return max(sd_errors), max(divergences)

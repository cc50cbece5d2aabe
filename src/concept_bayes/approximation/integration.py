"""Integration over θ with few evaluations: weighted quasi-random points, and a continuous distribution from them."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist
from scipy.stats import qmc

from concept_bayes.approximation.laplace import LogDensity
from concept_bayes.approximation.student_mixture import DEGREES_OF_FREEDOM, StudentMixture

_MAX_ROUNDS = 6
_MAX_BANDWIDTH = 0.4  # in sds; smoothing then keeps three quarters of the skewness
_MEDOID_ITERATIONS = 5
_UNIFORM_MARGIN = 1e-9  # a Sobol' point may be exactly zero


def draw_integration_points(
    density: LogDensity, mixture: StudentMixture, rng: np.random.Generator, round_size: int, min_ess: float
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of θ and their log weights, whose exponentials sum to an estimate of the integral of ``density``.

    This is adaptive multiple importance sampling (Cornuet et al., 2012) on scrambled Sobol' points. It adds rounds
    of ``round_size`` points, a power of two, until their effective sample size reaches ``min_ess``. It evaluates
    ``density`` once at each point, in the order of the result.
    """
    thetas, log_densities, proposals = np.zeros((0, mixture.dimension)), np.zeros(0), [mixture]
    if not mixture.dimension:
        return np.zeros((1, 0)), density(np.zeros((1, 0)))
    for _ in range(_MAX_ROUNDS):
        draws = _draw_quasi_random(proposals[-1], rng, round_size)
        thetas, log_densities = np.vstack([thetas, draws]), np.append(log_densities, density(draws))
        log_proposals = np.logaddexp.reduce([proposal.compute_log_density(thetas) for proposal in proposals])
        log_weights = log_densities - log_proposals - np.log(round_size)
        if log_weights.max() > -np.inf:
            if compute_kish_ess(weights := special.softmax(log_weights)) >= min_ess:
                break
            mixture = mixture.refit(thetas, weights)
        proposals.append(mixture.add_defensive_components())
    return thetas, log_weights


def compute_kish_ess(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def _draw_quasi_random(mixture: StudentMixture, rng: np.random.Generator, count: int) -> np.ndarray:
    """Antithetic pairs, which leave no error in the mean of a symmetric density."""
    uniforms = qmc.Sobol(mixture.dimension + 2, rng=rng).random(count // 2).clip(min=_UNIFORM_MARGIN)
    chi_squares = special.chdtri(DEGREES_OF_FREEDOM, uniforms[:, -2:-1])
    standard_draws = special.ndtri(uniforms[:, :-2]) / np.sqrt(chi_squares / DEGREES_OF_FREEDOM)
    components = np.cumsum(mixture.weights[:-1]).searchsorted(uniforms[:, -1])
    offsets = np.einsum("nij,nj->ni", mixture.scales[components], standard_draws)
    pairs: np.ndarray = mixture.centers[components, None] + np.stack([offsets, -offsets], axis=1)
    return pairs.reshape(count, -1)


def _whiten_points(thetas: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points with weighted mean 0 and covariance I, and the matrix that maps them back to deviations."""
    centered = thetas - weights @ thetas
    _, sds, axes = np.linalg.svd(np.sqrt(weights)[:, None] * centered, full_matrices=False)
    root = sds[:, None] * axes
    return centered @ np.linalg.pinv(root), root


def assign_medoids(thetas: np.ndarray, weights: np.ndarray, max_count: int) -> np.ndarray:
    """For each point, the index of the nearest of at most ``max_count`` medoids. ``weights`` sum to one."""
    if len(thetas) <= max_count:
        return np.arange(len(thetas))
    whitened = _whiten_points(thetas, weights)[0]
    distances = cdist(whitened, whitened, "sqeuclidean")
    medoids = [int(np.argmin(distances @ weights))]
    while len(medoids) < max_count:
        medoids.append(int(np.argmin(np.minimum(distances, distances[medoids].min(0)) @ weights)))
    indices = np.array(medoids)
    for _ in range(_MEDOID_ITERATIONS):
        is_member = distances[indices].argmin(0)[:, None] == np.arange(len(indices))
        indices = np.argmin(distances @ (weights[:, None] * is_member), axis=0)
    assignments: np.ndarray = indices[distances[indices].argmin(0)]
    return assignments


@dataclass(frozen=True, eq=False)
class ShrinkageKernel:
    """Smooths weighted points of one mode of θ, with shrinkage that keeps their covariance (Liu and West, 2001).

    A draw is a point plus ``offsets[index] + noise @ noise_root``.
    """

    offsets: np.ndarray
    noise_root: np.ndarray

    @classmethod
    def from_points(cls, thetas: np.ndarray, weights: np.ndarray) -> ShrinkageKernel:
        """The bandwidth is about the spacing of the points, whose ``weights`` sum to one."""
        bandwidth = min(_MAX_BANDWIDTH, compute_kish_ess(weights) ** (-1 / (thetas.shape[1] + 1)))
        offsets = (np.sqrt(1 - bandwidth**2) - 1) * (thetas - weights @ thetas)
        return cls(offsets, bandwidth * _whiten_points(thetas, weights)[1])

    def draw_displacements(self, rng: np.random.Generator, indices: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal((len(indices), len(self.noise_root)))
        displacements: np.ndarray = self.offsets[indices] + noise @ self.noise_root
        return displacements


def fit_slopes(thetas: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The weighted least-squares slopes of the rows of ``values``, with one row for each coordinate of θ."""
    roots = np.sqrt(weights)[:, None]
    slopes: np.ndarray = np.linalg.pinv(roots * (thetas - weights @ thetas)) @ (
        roots * (values - weights @ values)
    )
    return slopes

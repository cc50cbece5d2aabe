"""Laplace approximations at the modes of a low-dimensional log density that has no gradient."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from concept_bayes.approximation.budget import can_afford
from concept_bayes.approximation.multistart import MultistartSearch

type LogDensity = Callable[[np.ndarray], np.ndarray]
"""Maps rows of θ to their log densities, which are −inf where they cannot be computed."""

# The tuning constants are empirical, unless a comment gives their source.

# Newton's method. Lengths and curvatures are in units of the current Laplace approximation.
_MAX_ITERATIONS = 60
_MAX_FULL_HESSIAN_DIMENSION = 24  # a full Hessian costs d(d + 1) evaluations, and its diagonal 2d
_MIN_CURVATURE, _MAX_CURVATURE = (
    1 / 9,
    1e4,
)  # one iteration widens an sd at most 3×, and narrows it at most 100×
_NONFINITE_SHRINK_FACTOR = 3  # divides the scale when a difference leaves the support
_MAX_STEP = 2  # in units of ``max_sds``
_STEP_LENGTHS = (1, 0.4, 0.1, 0.02)  # of the backtracking line search
_LOG_DENSITY_TOLERANCE = 0.05  # the loss at 0.3 sd from the mode of a Gaussian
_LOG_SCALE_TOLERANCE = 0.3  # importance sampling corrects the remaining error of the sds
_MAX_STALLED_ITERATIONS = 7  # at a kink the scale never converges

# The multistart search. Distances are Mahalanobis distances.
_INITIAL_SD_FRACTION = 1 / 8  # of ``max_sds``
_DUPLICATE_DISTANCE = 1.5  # two equal Gaussians less than 2 sds apart have one mode
_BASIN_DISTANCE = 2
_HILL_VALLEY_FRACTIONS = np.array([[0.25], [0.5], [0.75]])
_MIN_VALLEY_DEPTH = 0.5  # in nats; shallower valleys do not trap a chain
_CANDIDATES_PER_OPTIMIZATION = 8  # bounds the cost of the hill-valley tests
_NEGLIGIBLE_LOG_MASS_RATIO = 16.0  # a mass ratio of 1e-7


@dataclass(frozen=True, eq=False)
class LaplaceApproximation:
    """The Gaussian that matches a log density at a mode and at a distance of one sd from it.

    Attributes
    ----------
    center : numpy.ndarray
        The mode.
    scale : numpy.ndarray
        A square root of the covariance, which is ``scale @ scale.T``.
    log_density : float
        The unnormalized log density at ``center``.
    """

    center: np.ndarray
    scale: np.ndarray
    log_density: float

    @property
    def log_normalizer(self) -> float:
        """Laplace's estimate of the log integral of the density around the mode."""
        log_determinant = np.linalg.slogdet(self.scale)[1]
        return float(self.log_density + log_determinant + 0.5 * len(self.center) * np.log(2 * np.pi))

    def compute_distance(self, theta: np.ndarray) -> float:
        """The Mahalanobis distance of ``theta`` from the mode."""
        return float(np.linalg.norm(np.linalg.solve(self.scale, theta - self.center)))


def build_initial_scale(max_sds: np.ndarray) -> np.ndarray:
    """The scale with which `maximize_log_density` starts where nothing is known of the mode."""
    return np.diag(max_sds * _INITIAL_SD_FRACTION)


def _estimate_derivatives(
    density: LogDensity, laplace: LaplaceApproximation
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the negative Hessian in whitened coordinates, by central differences of length one."""
    dimension, steps = len(laplace.center), laplace.scale.T
    pairs = list(combinations(range(dimension), 2)) if dimension <= _MAX_FULL_HESSIAN_DIMENSION else []
    i, j = np.array(pairs, int).reshape(-1, 2).T
    pair_steps = steps[i] + steps[j]
    changes = (
        density(laplace.center + np.vstack([steps, -steps, pair_steps, -pair_steps])) - laplace.log_density
    )
    forward, backward, pair_forward, pair_backward = np.split(
        changes, np.cumsum([dimension, dimension, len(i)])
    )
    curvature = np.diag(-forward - backward)
    curvature[i, j] = curvature[j, i] = (
        forward[i] + backward[i] + forward[j] + backward[j] - pair_forward - pair_backward
    ) / 2
    return (forward - backward) / 2, curvature


def _search_line(
    density: LogDensity, laplace: LaplaceApproximation, step: np.ndarray
) -> tuple[np.ndarray, float]:
    """The first multiple of ``step`` that raises the log density, or else the current center; and its value."""
    for length in _STEP_LENGTHS:
        center = laplace.center + length * step
        if (log_density := density(center[None])[0]) > laplace.log_density:
            return center, log_density
    return laplace.center, laplace.log_density


def maximize_log_density(
    density: LogDensity,
    laplace: LaplaceApproximation,
    max_sds: np.ndarray,
    should_stop: Callable[[LaplaceApproximation], bool] = lambda _: False,
) -> LaplaceApproximation:
    """Saddle-free Newton ascent (Dauphin et al., 2014), with finite differences one sd wide.

    Differences of that width smooth over kinks and small discontinuities.

    Parameters
    ----------
    density : LogDensity
        The objective.
    laplace : LaplaceApproximation
        The starting point, with its log density and the initial widths of the differences.
    max_sds : numpy.ndarray
        An upper bound on the sd of each coordinate.
    should_stop : callable, optional
        Ends the iteration early at the first iterate for which it is true.
    """
    stalled_count = 0
    for _ in range(_MAX_ITERATIONS):
        if should_stop(laplace):
            break
        gradient, curvature = _estimate_derivatives(density, laplace)
        if not np.isfinite(curvature).all():
            laplace = replace(laplace, scale=laplace.scale / _NONFINITE_SHRINK_FACTOR)
            continue
        eigenvalues, eigenvectors = np.linalg.eigh(curvature)
        curvatures = np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)
        step = laplace.scale @ eigenvectors @ (eigenvectors.T @ gradient / curvatures)
        step /= max(1, np.abs(step / max_sds).max() / _MAX_STEP)
        scale = laplace.scale @ eigenvectors / np.sqrt(np.minimum(curvatures, _MAX_CURVATURE))
        scale /= np.maximum(1, np.linalg.norm(scale / max_sds[:, None], axis=0))
        scale_ratios = np.linalg.svd(np.linalg.solve(laplace.scale, scale), compute_uv=False)
        is_scale_converged = np.abs(np.log(scale_ratios)).max() < _LOG_SCALE_TOLERANCE
        center, log_density = _search_line(density, laplace, step)
        is_stalled = log_density - laplace.log_density < _LOG_DENSITY_TOLERANCE
        stalled_count += is_stalled
        laplace = LaplaceApproximation(center, scale, log_density)
        if (is_scale_converged and is_stalled) or stalled_count > _MAX_STALLED_ITERATIONS:
            break
    return laplace


def _is_duplicate_mode(new: LaplaceApproximation, known: LaplaceApproximation) -> bool:
    return known.compute_distance(new.center) < _DUPLICATE_DISTANCE


def build_mode_search(
    density: LogDensity, max_sds: np.ndarray, known_modes: Iterable[LaplaceApproximation] = ()
) -> MultistartSearch[LaplaceApproximation, LaplaceApproximation]:
    """A multistart search by `maximize_log_density`, which abandons a path as soon as it reaches a known mode."""
    search: MultistartSearch[LaplaceApproximation, LaplaceApproximation] = MultistartSearch(
        lambda start: maximize_log_density(density, start, max_sds, search.is_known),
        _is_duplicate_mode,
        known_modes,
    )
    return search


def _is_in_known_basin(
    density: LogDensity, theta: np.ndarray, log_density: float, modes: Sequence[LaplaceApproximation]
) -> bool:
    """The hill-valley test (Ursem, 1999) between ``theta`` and the nearest of ``modes``."""
    if not modes:
        return False
    nearest = min(modes, key=lambda mode: mode.compute_distance(theta))
    if nearest.compute_distance(theta) < _BASIN_DISTANCE:
        return True
    interior_points = theta + _HILL_VALLEY_FRACTIONS * (nearest.center - theta)
    return bool(
        log_density <= nearest.log_density
        and (density(interior_points) > log_density - _MIN_VALLEY_DEPTH).all()
    )


def find_modes(
    density: LogDensity,
    starts: np.ndarray,
    max_sds: np.ndarray,
    max_optimizations: int,
    known_modes: Sequence[LaplaceApproximation] = (),
    initial_scale: np.ndarray | None = None,
) -> list[LaplaceApproximation]:
    """Maximize from the best ``starts`` that lie in no known basin.

    Parameters
    ----------
    density : LogDensity
        The objective.
    starts : numpy.ndarray
        Candidate starting points, as rows.
    max_sds : numpy.ndarray
        An upper bound on the sd of each coordinate.
    max_optimizations : int
        The largest number of local optimizations. All but the first are optional work of the active budget.
    known_modes : sequence of LaplaceApproximation, optional
        The modes of earlier searches.
    initial_scale : numpy.ndarray, optional
        The initial widths of the finite differences.

    Returns
    -------
    list of LaplaceApproximation
        The known and the new modes, as ordered and pruned by `select_dominant_modes`.
    """
    search, log_densities = build_mode_search(density, max_sds, known_modes), density(starts)
    scale = build_initial_scale(max_sds) if initial_scale is None else initial_scale
    remaining_count = max_optimizations
    for index in np.argsort(-log_densities)[: _CANDIDATES_PER_OPTIMIZATION * max_optimizations]:
        if not (remaining_count and log_densities[index] > -np.inf) or (search.optima and not can_afford()):
            break
        if not _is_in_known_basin(density, starts[index], log_densities[index], search.optima):
            remaining_count -= 1
            search.run_from(LaplaceApproximation(starts[index], scale, log_densities[index]))
    return select_dominant_modes(search.optima)


def select_dominant_modes(modes: Sequence[LaplaceApproximation]) -> list[LaplaceApproximation]:
    """The modes whose mass is not negligible, in order of decreasing mass."""
    ranked = sorted(modes, key=lambda mode: -mode.log_normalizer)
    return [
        mode
        for mode in ranked
        if mode.log_normalizer >= ranked[0].log_normalizer - _NEGLIGIBLE_LOG_MASS_RATIO
    ]

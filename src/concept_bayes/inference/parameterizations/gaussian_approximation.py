"""Independent draws from Gaussian approximations of the fields, integrated over θ and the configurations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from concept_bayes.approximation.conditional_gaussian import ConditionalGaussian, FactoredConditional
from concept_bayes.approximation.importance_ratios import (
    MeanRatioEstimator,
    NonquadraticEnergyBatch,
    compute_site_log_ratios,
)
from concept_bayes.approximation.integration import (
    ShrinkageKernel,
    assign_medoids,
    compute_kish_ess,
    draw_integration_points,
    fit_slopes,
)
from concept_bayes.approximation.laplace import maximize_log_density
from concept_bayes.approximation.mode_approximation import ModeApproximation
from concept_bayes.approximation.student_mixture import StudentMixture
from concept_bayes.approximation.target import ParameterPoint, Target
from concept_bayes.inference.parameterizations.independent import Stateless
from concept_bayes.inference.sampler import Draws, compute_branch_indicators
from concept_bayes.linalg.factor import FactorError
from concept_bayes.model.expression import Values
from concept_bayes.progress import report_progress

_MIN_PILOT_PROBABILITY = 1e-9  # conservative, because the pilot fit estimates the mass of a mode roughly
_MIN_PROBABILITY = 1e-7  # of a point; less than one draw of the longest run
_MIN_ROUND_SIZE = 8
_MIN_REFIT_DISTANCE = 1.25  # in sds of θ, from the nearest sites
_MAX_REFIT_LOG_DENSITY_DROP = 4  # below that of a typical θ
_MAX_GIL_BOUND_UNKNOWNS = 1000
_MAX_SD_GROWTH = 1.5  # in the Newton step that corrects the pilot fit
_RANDOM_STREAM = 6


class IntegrationEffort(NamedTuple):
    """The points in a round, their least effective number, the fits of sites and the stored factors, over all modes."""

    round_size: int
    min_ess: float
    max_refit_count: int
    max_factor_count: int


@dataclass(frozen=True, eq=False)
class _WeightedPoints:
    """Values of θ in one mode of the fields, with the Gaussian, its mean and log E[importance ratio] at each."""

    mode: ModeApproximation
    thetas: np.ndarray
    log_weights: np.ndarray
    conditionals: np.ndarray
    means: np.ndarray
    log_mean_ratios: np.ndarray

    def select_rows(self, rows: np.ndarray) -> _WeightedPoints:
        arrays = self.thetas, self.log_weights, self.conditionals, self.means, self.log_mean_ratios
        return _WeightedPoints(self.mode, *(array[rows] for array in arrays))

    def split_by_parameter_mode(self) -> list[_WeightedPoints]:
        log_densities = [
            [laplace.log_density - laplace.compute_distance(theta) ** 2 / 2 for theta in self.thetas]
            for laplace in self.mode.laplace_approximations
        ]
        nearest = np.argmax(log_densities, axis=0)
        return [self.select_rows(nearest == index) for index in np.unique(nearest)]


class _ModeIntegrator:
    """Evaluates the marginal density of θ in one mode of the fields, and records what `_WeightedPoints` holds.

    Each point uses the nearest sites. New sites are fitted at a point of high density that is far from all others.
    """

    def __init__(
        self, mode: ModeApproximation, energies: NonquadraticEnergyBatch | None, max_refits: int
    ) -> None:
        self._mode, self._max_refits, self._max_log_density = mode, max_refits, -np.inf
        self._records: list[tuple[ConditionalGaussian, np.ndarray, float]] = []
        self._estimator = None
        self._sites_by_region = [(mode.laplace_approximations[0], mode.conditional)]
        if energies is not None:
            self._estimator = MeanRatioEstimator(energies, reference := mode.factorize_at_mode())
            self._sites_by_region = [
                (mode.laplace_approximations[0], self._estimator.refit_sites(reference).conditional)
            ]
            self._max_log_density = reference.compute_log_density(None) + self._estimator(reference)

    def integrate(self, round_size: int, min_ess: float) -> _WeightedPoints:
        mixture, rng = self._fit_proposal(), self._mode.conditional.target.create_rng(_RANDOM_STREAM)
        self._records.clear()
        thetas, log_weights = draw_integration_points(
            self._evaluate_density, mixture, rng, round_size, min_ess
        )
        return _WeightedPoints(
            self._mode, thetas, log_weights, *map(np.array, zip(*self._records, strict=True))
        )

    def _fit_proposal(self) -> StudentMixture:
        """The pilot fit used a rougher density, whose mode can be an sd from that of this one."""
        (laplace, *others), target = self._mode.laplace_approximations, self._mode.conditional.target
        if self._estimator is None or others or not self._max_refits or not target.parameter_count:
            return self._mode.mixture
        start = replace(laplace, log_density=self._evaluate_density(laplace.center[None])[0])
        max_sds = _MAX_SD_GROWTH * np.linalg.norm(laplace.scale, axis=1)
        laplace = maximize_log_density(self._evaluate_density, start, max_sds, lambda each: each is not start)
        return StudentMixture.from_laplace_approximations([laplace])

    def _evaluate_density(self, thetas: np.ndarray) -> np.ndarray:
        target, log_densities = self._mode.conditional.target, np.full(len(thetas), -np.inf)
        for row, parameters in enumerate(target.iterate_parameters(thetas)):
            report_progress()
            try:
                point, log_mean_ratio = self._evaluate_point(parameters)
            except FactorError:
                self._records.append((self._mode.conditional, np.zeros(target.ir.layout.size), 0.0))
            else:
                self._records.append((point.conditional, point.gaussian.mean, log_mean_ratio))
                log_densities[row] = point.compute_log_density(None) + log_mean_ratio
        return np.where(np.isfinite(log_densities), log_densities, -np.inf)

    def _evaluate_point(self, parameters: ParameterPoint) -> tuple[FactoredConditional, float]:
        distances = [region.compute_distance(parameters.theta) for region, _ in self._sites_by_region]
        region, conditional = self._sites_by_region[int(np.argmin(distances))]
        point = conditional.factorize(parameters)
        if self._estimator is None:
            return point, 0.0
        log_mean_ratio = self._estimator(point)
        log_density = point.compute_log_density(None) + log_mean_ratio
        is_significant = (
            log_density > self._max_log_density - _MAX_REFIT_LOG_DENSITY_DROP - len(point.theta) / 2
        )
        if is_significant and min(distances) > _MIN_REFIT_DISTANCE and len(distances) <= self._max_refits:
            point = self._estimator.refit_sites(point)
            self._sites_by_region.append((replace(region, center=point.theta), point.conditional))
            log_mean_ratio = self._estimator(point)
        return point, log_mean_ratio


def _find_unsmoothed_coordinates(target: Target) -> np.ndarray:
    """The coordinates of θ that are discrete, or that set a covariance matrix and so the support of the fields."""
    space = target.ir.parameter_space
    terms = [term for term in target.ir.covariance_terms if term.source_term.matrix.params]
    names = {name for term in terms for name in (*term.source_term.matrix.params, *term.residual.params)}
    return np.repeat(
        [param.is_discrete or param.name in names for param in space.params], space.sizes
    ).astype(bool)


class _Component:
    """One mode of θ and the fields, in one configuration.

    A draw selects one of the points by its weight and adds a small displacement to its θ. The fields are the mean at
    that point, moved linearly with the displacement, plus noise from the nearest of ``factor_count`` factors.
    """

    def __init__(self, points: _WeightedPoints, factor_count: int) -> None:
        self.points, conditional = points, points.mode.conditional
        self.weights = softmax(points.log_weights)
        self._medoids = assign_medoids(points.thetas, self.weights, factor_count)
        indices = np.unique(self._medoids)
        parameters = conditional.target.iterate_parameters(points.thetas[indices])
        self.factors: dict[int, FactoredConditional] = {
            index: points.conditionals[index].factorize(values)
            for index, values in zip(indices.tolist(), parameters, strict=True)
        }
        is_unsmoothed = _find_unsmoothed_coordinates(conditional.target)
        self._smoothed = np.flatnonzero(~is_unsmoothed)
        self._is_mean_moved = not is_unsmoothed.any()
        if is_unsmoothed.any():
            self.weights = np.bincount(self._medoids, self.weights, len(self.weights))
        self._kernel = ShrinkageKernel.from_points(points.thetas[:, self._smoothed], self.weights)

    @cached_property
    def _slopes(self) -> np.ndarray:
        return fit_slopes(self.points.thetas, self.weights, self.points.means)

    def draw_samples(
        self, rng: np.random.Generator, count: int, energies: NonquadraticEnergyBatch | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """θ, the fields, and the log importance ratio of each draw at the θ of its factor."""
        points = self.points
        indices = rng.choice(len(self.weights), count, p=self.weights)
        medoids, displacements = self._medoids[indices], self._kernel.draw_displacements(rng, indices)
        fields, log_ratios = np.empty((count, points.means.shape[1])), -points.log_mean_ratios[medoids]
        for medoid in np.unique(medoids).tolist():
            rows, point = np.flatnonzero(medoids == medoid), self.factors[medoid]
            columns = point.gaussian.draw_sample(rng.standard_normal((point.gaussian.noise_size, len(rows))))
            fields[rows] = columns.T
            if energies is not None:
                log_ratios[rows] += compute_site_log_ratios(point, columns)
        if energies is not None:
            params: list[Values] = [self.factors[medoid].parameters.term_values.params for medoid in medoids]
            log_ratios -= points.mode.conditional.target.beta * energies(fields, params)
        thetas = points.thetas[indices]
        thetas[:, self._smoothed] += displacements
        if self._is_mean_moved and thetas.size:
            for row, index, medoid, displacement in zip(fields, indices, medoids, displacements, strict=True):
                row += points.means[index] - points.means[medoid] + displacement @ self._slopes
        return thetas, fields, log_ratios


class IntegratedGaussianApproximation(Stateless):
    """The distribution that ``method="laplace"`` draws from.

    Parameters
    ----------
    modes : sequence of ModeApproximation
        The pilot fit, over all configurations.
    energies : NonquadraticEnergyBatch or None
        None if the model is Gaussian.
    effort : IntegrationEffort
        Each mode gets a part in proportion to its probability.

    Attributes
    ----------
    factors : list of FactoredConditional
        The stored Gaussians.
    point_count : int
        The number of values of θ at which the density was evaluated.
    effective_point_count : float
        The effective sample size of their weights.
    """

    def __init__(
        self,
        modes: Sequence[ModeApproximation],
        energies: NonquadraticEnergyBatch | None,
        effort: IntegrationEffort,
    ) -> None:
        self._energies, self._ir = energies, modes[0].conditional.target.ir
        point_sets = []
        for mode, probability in zip(modes, softmax([mode.log_normalizer for mode in modes]), strict=True):
            if probability > _MIN_PILOT_PROBABILITY:
                round_size = max(_MIN_ROUND_SIZE, 2 ** int(np.ceil(np.log2(probability * effort.round_size))))
                integrator = _ModeIntegrator(mode, energies, round(probability * effort.max_refit_count))
                point_sets.append(integrator.integrate(round_size, probability * effort.min_ess))
        log_total = np.logaddexp.reduce(np.concatenate([points.log_weights for points in point_sets]))
        if not np.isfinite(log_total):
            raise FactorError("the posterior density is not finite at any of the integration points")
        self.point_count = sum(len(points.thetas) for points in point_sets)

        self._components: list[_Component] = []
        probabilities = []
        for points in point_sets:
            significant = points.select_rows(points.log_weights > log_total + np.log(_MIN_PROBABILITY))
            for subset in significant.split_by_parameter_mode() if len(significant.thetas) else ():
                probabilities.append(np.exp(subset.log_weights - log_total).sum())
                factor_count = max(1, round(probabilities[-1] * effort.max_factor_count))
                self._components.append(_Component(subset, factor_count))
        self._probabilities = np.array(probabilities) / sum(probabilities)
        self._configurations = np.array([each.points.mode.configuration for each in self._components])
        indicators = [compute_branch_indicators(self._ir.logic, labels) for labels in self._configurations]
        self._branch_probabilities = self._probabilities @ np.array(indicators)

        self.factors = [point for each in self._components for point in each.factors.values()]
        weights = [p * each.weights for p, each in zip(self._probabilities, self._components, strict=True)]
        self.effective_point_count = compute_kish_ess(np.concatenate(weights))
        self.algebra = ", ".join(sorted({point.gaussian.method for point in self.factors}))
        self.is_gil_bound = self._ir.layout.size <= _MAX_GIL_BOUND_UNKNOWNS

    def build_draws(self, rng: np.random.Generator, states: Iterator[None], count: int) -> Draws:
        ir, indices = self._ir, rng.choice(len(self._components), count, p=self._probabilities)
        thetas, fields = np.empty((count, ir.parameter_space.size)), np.empty((count, ir.layout.size))
        log_ratios = np.empty(count)
        for index in np.unique(indices):
            rows = np.flatnonzero(indices == index)
            thetas[rows], fields[rows], log_ratios[rows] = self._components[index].draw_samples(
                rng, len(rows), self._energies
            )
        stats = {} if self._energies is None else {"log_importance_ratio": log_ratios}
        draws = Draws.from_configurations(ir.logic, thetas, fields, self._configurations[indices], stats)
        return draws._replace(branch_probabilities=np.tile(self._branch_probabilities, (count, 1)))

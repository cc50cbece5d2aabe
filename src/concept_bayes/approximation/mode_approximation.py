"""The pilot approximation of one mode: a Gaussian for the fields given θ, and the marginal density of θ under it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import jax
import numpy as np
from jax.tree_util import Partial

from concept_bayes.approximation.conditional_gaussian import (
    ConditionalGaussian,
    FactoredConditional,
    PotentialArguments,
)
from concept_bayes.approximation.laplace import LaplaceApproximation, LogDensity
from concept_bayes.approximation.student_mixture import StudentMixture
from concept_bayes.approximation.surrogate import SurrogateDensity
from concept_bayes.approximation.target import MAX_BATCH_SIZE, ParameterPoint
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.factor import FactorError

_Z_SHRINK_FACTORS = (1, 0.3, 0)  # tried in turn, until the likelihood is finite at ±z


class DesignPoints:
    """One conditional Gaussian, factorized at a few values of θ, whose log densities at any z take one call."""

    def __init__(self, points: Sequence[FactoredConditional]) -> None:
        arguments = jax.tree.map(
            lambda *leaves: np.stack(leaves), *(point.potential_arguments for point in points)
        )
        potential = points[0].conditional.target.potential.function
        self._compute_potentials = CompiledFunction(Partial(_map_potential, potential, arguments))
        self._noise_size = points[0].gaussian.noise_size
        origin = np.zeros(self._noise_size)
        self._offsets = np.array(
            [
                point.compute_log_density_from_potential(origin, 0.0) - estimate_log_marginal(point)
                for point in points
            ]
        )

    def compute_log_density_changes(self, z: np.ndarray) -> np.ndarray:
        """For each point, the log density at ``z`` minus `estimate_log_marginal`, up to a common constant."""
        return self._offsets - self._compute_potentials(z[: self._noise_size])


def _map_potential(potential: Partial, stacked_arguments: PotentialArguments, z: jax.Array) -> jax.Array:
    return jax.lax.map(lambda arguments: potential(*arguments, z), stacked_arguments)


@dataclass(frozen=True, eq=False)
class ModeApproximation:
    """The pilot approximation of the posterior in one configuration, around one mode of the fields.

    Attributes
    ----------
    conditional : ConditionalGaussian
        The Gaussian for the fields given θ.
    configuration : numpy.ndarray
        The label of each OR.
    laplace_approximations : sequence of LaplaceApproximation
        The modes of the marginal density of θ, in order of decreasing mass.
    log_normalizer : float
        An estimate of the log of the unnormalized posterior mass.
    mixture : StudentMixture
        An approximation of the marginal density of θ.
    surrogate_density : SurrogateDensity or None
        A closer, differentiable approximation, if the mass is large enough to repay fitting one.
    design_points : DesignPoints or None
        For a model that is not Gaussian, ``conditional`` at the surrogate's ``design_thetas``.
    """

    conditional: ConditionalGaussian
    configuration: np.ndarray
    laplace_approximations: Sequence[LaplaceApproximation]
    log_normalizer: float
    mixture: StudentMixture
    surrogate_density: SurrogateDensity | None = None
    design_points: DesignPoints | None = None

    @classmethod
    def from_laplace_approximations(
        cls,
        conditional: ConditionalGaussian,
        configuration: np.ndarray,
        modes: Sequence[LaplaceApproximation],
    ) -> ModeApproximation:
        log_normalizer = float(np.logaddexp.reduce([mode.log_normalizer for mode in modes]))
        return cls(
            conditional,
            configuration,
            modes,
            log_normalizer,
            StudentMixture.from_laplace_approximations(modes),
        )

    def factorize_at_mode(self) -> FactoredConditional:
        """The conditional Gaussian at the dominant mode of θ."""
        parameters = self.conditional.target.evaluate_parameters(self.laplace_approximations[0].center)
        return self.conditional.factorize(parameters, self.configuration)


def select_dominant_approximation(approximations: Sequence[ModeApproximation]) -> ModeApproximation:
    """The approximation with the largest posterior mass."""
    return max(approximations, key=lambda approximation: approximation.log_normalizer)


def estimate_log_marginal(point: FactoredConditional) -> float:
    """The log marginal posterior of θ if the model is Gaussian; else the mean log density at a fixed antithetic ±z."""
    if point.conditional.target.ir.is_gaussian:
        return point.compute_log_density(None)
    z = np.random.default_rng(0).standard_normal(point.gaussian.noise_size)
    for factor in _Z_SHRINK_FACTORS:
        log_density = (point.compute_log_density(factor * z) + point.compute_log_density(-factor * z)) / 2
        if np.isfinite(log_density):
            break
    return log_density


def build_marginal_density(conditional: ConditionalGaussian, configuration: np.ndarray) -> LogDensity:
    """`estimate_log_marginal` as a function of rows of θ, with −inf wherever it fails."""

    def evaluate_point(parameters: ParameterPoint) -> float:
        try:
            log_density = estimate_log_marginal(conditional.factorize(parameters, configuration))
        except FactorError:
            return -np.inf
        return log_density if np.isfinite(log_density) else -np.inf

    def evaluate_batch(thetas: np.ndarray) -> np.ndarray:
        if conditional.supports_batching:
            with suppress(FactorError):
                log_densities = conditional.evaluate_batch(thetas)[0]
                return np.where(np.isfinite(log_densities), log_densities, -np.inf)
        return np.array(
            [evaluate_point(parameters) for parameters in conditional.target.iterate_parameters(thetas)]
        )

    def evaluate_density(thetas: np.ndarray) -> np.ndarray:
        batches = (thetas[start : start + MAX_BATCH_SIZE] for start in range(0, len(thetas), MAX_BATCH_SIZE))
        return np.concatenate([np.zeros(0), *map(evaluate_batch, batches)])

    return evaluate_density

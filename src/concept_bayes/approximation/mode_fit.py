"""The search for the modes of θ and of the fields in each configuration, and the refinement of the dominant ones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from concept_bayes.approximation.budget import FactorizationBudget, can_afford, limit_optional_work
from concept_bayes.approximation.conditional_gaussian import ConditionalGaussian
from concept_bayes.approximation.field_modes import (
    RANDOM_START_COUNT,
    FieldMode,
    find_field_modes,
    fit_gaussian_approximation,
    fit_mode_partition,
)
from concept_bayes.approximation.laplace import (
    LaplaceApproximation,
    LogDensity,
    build_initial_scale,
    build_mode_search,
    find_modes,
    select_dominant_modes,
)
from concept_bayes.approximation.mode_approximation import (
    DesignPoints,
    ModeApproximation,
    build_marginal_density,
    estimate_log_marginal,
    select_dominant_approximation,
)
from concept_bayes.approximation.narrow_modes import NarrowModeSearch
from concept_bayes.approximation.nonquadratic import NonquadraticEnergy
from concept_bayes.approximation.scale_scan import find_flexible_start, scan_scales
from concept_bayes.approximation.student_mixture import fit_importance_mixture
from concept_bayes.approximation.surrogate import SurrogateDensity, fit_surrogate
from concept_bayes.approximation.target import MAX_BATCH_SIZE, Target
from concept_bayes.linalg.factor import FactorError

# The tuning constants are empirical. They affect the efficiency of the proposals and which modes are found.


@dataclass(frozen=True)
class _SearchEffort:
    starts_per_parameter: int
    max_optimizations: int
    starts_per_mean_parameter: int
    importance_draws_per_parameter: int
    max_scan_evaluations: int  # in all configurations together


_SMALL_MODEL_EFFORT = _SearchEffort(24, 4, 400, 30, 2**17)
_LARGE_MODEL_EFFORT = _SearchEffort(6, 2, 100, 15, 2**12)

# Starting points for θ. Lengths are in units of the prior's scale.
_MAX_START_DISTANCE = 4  # heavy-tailed priors have draws at which the density cannot be computed
_OVERDISPERSION = 2.5  # of every second start, because data can put a strength far in the tail of its prior
_MAX_STARTS = 256
_INIT_SHRINK_FACTORS = (
    1,
    1e-2,
    1e-4,
)  # of the differences at a user's start, whose mode has an unknown width

# The search in the mean parameters, whose modes are many and narrow.
_MEAN_SEARCH_ROUNDS = 2
_MAX_MEAN_STARTS = 1024  # the number of prior draws that the target holds
_MAX_MEAN_OPTIMIZATIONS = 16
_MIN_REDRAW_PROBABILITY = 0.75

# The alternation between θ and the sites. Distances are in posterior sds of θ, and mass ratios in nats.
_MAX_ALTERNATIONS = 8
_ALTERNATION_TOLERANCE = 0.5
_NEW_MODE_DISTANCE = 5.0
_NEGLIGIBLE_LOG_MASS_RATIO = 40  # conservative, because Gaussian sites estimate the mass of a mode poorly
_SIGNIFICANT_LOG_MASS_RATIO = 5

_THOROUGH_CONFIGURATION_COUNT = 8  # the other configurations start only from the best modes so far

# Refinement by importance sampling.
_MAX_REFINED_COUNT = 24
_MIN_REFINED_PROBABILITY = 1e-4  # less than one of the default 4,000 draws
_MAJOR_PROBABILITY = 0.02  # above it, diagonalization and a surrogate repay their cost
_MAJOR_ROUNDS, _MINOR_ROUNDS = 6, 2
_DRAWS_PER_EXTRA_MODE = 20
_PRIOR_COMPONENT_WEIGHT = 0.04


class _JointMode(NamedTuple):
    """A mode of the fields, and the modes of θ given its sites in order of decreasing mass."""

    field_mode: FieldMode
    parameter_modes: list[LaplaceApproximation]


class ModeFitter:
    """Fits the `ModeApproximation` objects of one target.

    Parameters
    ----------
    target : Target
        The posterior.
    is_whitened : bool
        Whether the conditional Gaussians must define coordinates z.
    is_small_model : bool
        Whether a factorization is cheap enough for a search with thousands of them.
    max_factorizations : int, optional
        The limit on the factorizations of `fit_pilot` and `fit_parameter_proposals` together. Once half are spent,
        the search omits further starting points for θ. The refinement uses only what remains. If the fit still
        cannot finish, `fit_pilot` raises `PilotBudgetError`; `fit_parameter_proposals` never does.
    """

    def __init__(
        self, target: Target, is_whitened: bool, is_small_model: bool, max_factorizations: int | None = None
    ) -> None:
        self.target, self.is_whitened, self.is_small_model = target, is_whitened, is_small_model
        self.budget = FactorizationBudget(max_factorizations)
        self._effort = _SMALL_MODEL_EFFORT if is_small_model else _LARGE_MODEL_EFFORT
        self._rng = target.create_rng(2)
        self._remaining_scan_count = self._effort.max_scan_evaluations

    @cached_property
    def _nonquadratic_energy(self) -> NonquadraticEnergy:
        return NonquadraticEnergy(self.target.ir, self.target.reference_parameters.term_values.params)

    @property
    def _has_mean_parameters(self) -> bool:
        return bool(self.target.is_mean_parameter.any())

    @property
    def _needs_thorough_search(self) -> bool:
        target = self.target
        return bool(target.may_be_multimodal.any() or len(target.initial_thetas))

    def _draw_starts(self, count: int) -> np.ndarray:
        location, scale = self.target.prior_location_scale
        draws = self._rng.choice(self.target.prior_thetas, count, replace=False)
        return np.clip(draws, location - _MAX_START_DISTANCE * scale, location + _MAX_START_DISTANCE * scale)

    def _find_parameter_modes(
        self,
        conditional: ConditionalGaussian,
        configuration: np.ndarray,
        warm_starts: Sequence[LaplaceApproximation],
        is_thorough: bool,
    ) -> list[LaplaceApproximation]:
        """The modes of θ that are reached from ``warm_starts`` and, if ``is_thorough``, from prior draws."""
        target = self.target
        if not target.parameter_count:
            log_density = estimate_log_marginal(
                conditional.factorize(target.reference_parameters, configuration)
            )
            return [LaplaceApproximation(np.zeros(0), np.zeros((0, 0)), log_density)]
        density = build_marginal_density(conditional, configuration)
        search = build_mode_search(density, self.target.max_sds)
        for start in warm_starts:
            if (log_density := density(start.center[None])[0]) > -np.inf:
                search.run_from(replace(start, log_density=log_density))
        modes = search.optima
        if is_thorough or not modes:
            modes = self._search_from_init(density, self._search_from_prior(density, modes))
        if not modes:
            # If the factorization fails at the reference, its error is more specific.
            estimate_log_marginal(conditional.factorize(target.reference_parameters, configuration))
            raise FactorError("the posterior density is not finite at any of the parameter values tried")
        if is_thorough and self._has_mean_parameters:
            modes = self._search_mean_parameters(density, modes)
        if is_thorough and target.may_have_narrow_modes.any():
            scan = NarrowModeSearch(density, target, modes, self._rng)
            scan.run_scans(self._remaining_scan_count // 2)
            modes, self._remaining_scan_count = scan.modes, self._remaining_scan_count - scan.evaluation_count
        return select_dominant_modes(modes)

    def _search_from_init(
        self, density: LogDensity, modes: list[LaplaceApproximation]
    ) -> list[LaplaceApproximation]:
        """Add the modes that are reached from the user's starting points."""
        search, starts = build_mode_search(density, self.target.max_sds, modes), self.target.initial_thetas
        for start, log_density in zip(starts, density(starts), strict=True):
            for factor in _INIT_SHRINK_FACTORS if log_density > -np.inf else ():
                scale = factor * build_initial_scale(self.target.max_sds)
                search.run_from(LaplaceApproximation(start, scale, log_density))
        return select_dominant_modes(search.optima)

    def _search_from_prior(
        self, density: LogDensity, modes: list[LaplaceApproximation]
    ) -> list[LaplaceApproximation]:
        """Add the modes that are reached from prior draws, and then from a scan of the scale parameters."""
        location = self.target.prior_location_scale[0]
        count = min(self._effort.starts_per_parameter * len(location), _MAX_STARTS)
        starts = self._draw_starts(limit_optional_work(2 * count) // 2)
        starts[::2] = location + _OVERDISPERSION * (starts[::2] - location)
        modes = find_modes(
            density, np.vstack([location, starts]), self.target.max_sds, self._effort.max_optimizations, modes
        )
        if modes and len(starts := scan_scales(density, self.target, modes[0].center)):
            modes = find_modes(density, starts, self.target.max_sds, len(starts), modes)
        return modes

    def _search_mean_parameters(
        self, density: LogDensity, modes: list[LaplaceApproximation]
    ) -> list[LaplaceApproximation]:
        """Add the modes that are reached by redrawing mean parameters of the dominant mode from their prior."""
        is_mean_parameter = self.target.is_mean_parameter
        count = int(is_mean_parameter.sum())
        redraw_probability = max(_MIN_REDRAW_PROBABILITY, 1 - (count - 2) / 4)  # up to two are always redrawn
        for _ in range(_MEAN_SEARCH_ROUNDS):
            best = select_dominant_modes(modes)[0]
            draw_count = min(self._effort.starts_per_mean_parameter * count, _MAX_MEAN_STARTS)
            draws = self._draw_starts(limit_optional_work(draw_count))
            is_redrawn = is_mean_parameter & (self._rng.random(draws.shape) < redraw_probability)
            starts = np.where(is_redrawn, draws, best.center)
            modes = find_modes(
                density, starts, self.target.max_sds, _MAX_MEAN_OPTIMIZATIONS, modes, best.scale
            )
            if modes[0] is best:
                break
        return modes

    def fit_configuration(
        self,
        conditional: ConditionalGaussian,
        configuration: np.ndarray,
        warm_starts: Sequence[LaplaceApproximation] = (),
        is_thorough: bool = True,
    ) -> list[ModeApproximation]:
        """One approximation for each mode of the fields in ``configuration``.

        The search for θ starts from ``warm_starts`` and, if ``is_thorough``, also from prior draws.
        """
        if self.target.ir.is_gaussian:
            modes = self._find_parameter_modes(conditional, configuration, warm_starts, is_thorough)
            return [ModeApproximation.from_laplace_approximations(conditional, configuration, modes)]
        joint_modes = self._find_joint_modes(conditional, configuration, warm_starts, is_thorough)
        log_normalizers = np.array([mode.parameter_modes[0].log_normalizer for mode in joint_modes])
        self._check_mode_count(
            int((log_normalizers > max(log_normalizers) - _SIGNIFICANT_LOG_MASS_RATIO).sum())
        )
        is_negligible = log_normalizers < max(log_normalizers) - _NEGLIGIBLE_LOG_MASS_RATIO
        joint_modes = [joint_modes[index] for index in np.flatnonzero(~is_negligible)]
        fit_mode_partition([mode.field_mode for mode in joint_modes])
        return [
            ModeApproximation.from_laplace_approximations(
                field_mode.conditional, configuration, parameter_modes
            )
            for field_mode, parameter_modes in joint_modes
        ]

    def _check_mode_count(self, mode_count: int) -> None:
        """Refuse a model in which most random starts reached different modes."""
        has_random_starts = self._nonquadratic_energy.nonconvex_terms and not self.target.ir.fuzzy_ors
        if has_random_starts and mode_count > RANDOM_START_COUNT // 2:
            raise ValueError(
                f"A search from {RANDOM_START_COUNT} starting points found {mode_count} separate modes of the "
                "fields, so there are likely more than the sampler can enumerate. Remove the symmetry of the forward "
                "model or the distance (for example, replace a square by an exponential), or couple the values with "
                "a stronger prior."
            )

    def _find_joint_modes(
        self,
        conditional: ConditionalGaussian,
        configuration: np.ndarray,
        warm_starts: Sequence[LaplaceApproximation],
        is_thorough: bool,
    ) -> list[_JointMode]:
        target = self.target
        parameters = (
            target.evaluate_parameters(warm_starts[0].center) if warm_starts else target.reference_parameters
        )
        joint_modes: list[_JointMode] = []
        for field_mode in find_field_modes(self._nonquadratic_energy, conditional, parameters, configuration):
            joint_mode = self._alternate_fits(field_mode, warm_starts, is_thorough)
            if not any(joint_mode.field_mode.is_near(known.field_mode) for known in joint_modes):
                joint_modes.append(joint_mode)
        if is_thorough and target.parameter_count and can_afford():
            joint_modes += self._find_flexible_mode(conditional, configuration, joint_modes)
        return joint_modes

    def _find_flexible_mode(
        self, conditional: ConditionalGaussian, configuration: np.ndarray, known_modes: Sequence[_JointMode]
    ) -> list[_JointMode]:
        """The mode that is reached from `find_flexible_start`, unless it is among ``known_modes``."""
        parameter_modes = select_dominant_modes(
            [mode for known in known_modes for mode in known.parameter_modes]
        )
        if (
            not parameter_modes
            or (theta := find_flexible_start(self.target, parameter_modes[0].center)) is None
        ):
            return []
        with suppress(FactorError):
            parameters = self.target.evaluate_parameters(theta)
            field_mode = find_field_modes(self._nonquadratic_energy, conditional, parameters, configuration)[
                0
            ]
            start = LaplaceApproximation(theta, build_initial_scale(self.target.max_sds), 0.0)
            new = self._alternate_fits(field_mode, [start], is_thorough=False)
            distance = min(mode.compute_distance(new.parameter_modes[0].center) for mode in parameter_modes)
            if distance > _NEW_MODE_DISTANCE and not any(
                new.field_mode.is_near(known.field_mode) for known in known_modes
            ):
                return [new]
        return []

    def _alternate_fits(
        self, field_mode: FieldMode, warm_starts: Sequence[LaplaceApproximation], is_thorough: bool
    ) -> _JointMode:
        """Fit θ given the sites and the sites given θ, until θ converges."""
        configuration = field_mode.point.configuration
        is_thorough = is_thorough and (self.is_small_model or self._needs_thorough_search)
        modes = self._find_parameter_modes(field_mode.conditional, configuration, warm_starts, is_thorough)
        for _ in range(_MAX_ALTERNATIONS):
            if modes[0].compute_distance(field_mode.point.theta) < _ALTERNATION_TOLERANCE:
                break
            point = field_mode.conditional.factorize(
                self.target.evaluate_parameters(modes[0].center), configuration
            )
            field_mode = fit_gaussian_approximation(
                self._nonquadratic_energy, point, field_mode.centered_draws
            )
            modes = self._find_parameter_modes(
                field_mode.conditional, configuration, modes, is_thorough=False
            )
        return _JointMode(field_mode, modes)

    def fit_all_configurations(self) -> list[ModeApproximation]:
        """The approximations of every enumerated configuration, each started from the dominant one so far.

        With mean parameters, every search is thorough. Otherwise only those of the most probable configurations are.
        """
        target, configurations = self.target, self.target.configurations
        assert configurations is not None

        def fit(
            index: int, warm_starts: Sequence[LaplaceApproximation], is_thorough: bool
        ) -> list[ModeApproximation]:
            conditional = ConditionalGaussian(target, configurations[index], self.is_whitened)
            return self.fit_configuration(conditional, configurations[index], warm_starts, is_thorough)

        is_thorough = (
            len(configurations) <= _THOROUGH_CONFIGURATION_COUNT
            or not target.parameter_count
            or self._needs_thorough_search
        )
        groups = [fit(0, (), True)]
        for index in range(1, len(configurations)):
            dominant = select_dominant_approximation([member for group in groups for member in group])
            groups.append(
                fit(index, dominant.laplace_approximations if target.parameter_count else (), is_thorough)
            )
        if not is_thorough:
            ranking = np.argsort([-select_dominant_approximation(group).log_normalizer for group in groups])
            for index in map(int, ranking[:_THOROUGH_CONFIGURATION_COUNT]):
                groups[index] = fit(index, groups[index][0].laplace_approximations, True)
        return [member for group in groups for member in group]

    def fit_parameter_proposals(self, approximations: list[ModeApproximation]) -> list[ModeApproximation]:
        """Refit the density of θ by importance sampling, in the approximations that hold most of the posterior."""
        if not self.target.parameter_count:
            return approximations
        probabilities = softmax([approximation.log_normalizer for approximation in approximations])
        refined = list(approximations)
        with self.budget.activate():
            for index in np.argsort(-probabilities)[:_MAX_REFINED_COUNT]:
                if probabilities[index] > _MIN_REFINED_PROBABILITY:
                    refined[index] = self._refine_approximation(
                        refined[index], probabilities[index] > _MAJOR_PROBABILITY
                    )
        return refined

    def _refine_approximation(self, approximation: ModeApproximation, is_major: bool) -> ModeApproximation:
        target, conditional, modes = (
            self.target,
            approximation.conditional,
            approximation.laplace_approximations,
        )
        draw_count = self._effort.importance_draws_per_parameter * (1 + target.parameter_count)
        draw_count += _DRAWS_PER_EXTRA_MODE * (len(modes) - 1)
        draw_count *= 2 if self._has_mean_parameters else 1
        # A failed batch is repeated row by row, and the design points need one factorization for each vertex.
        round_cost, design_cost = draw_count + draw_count // MAX_BATCH_SIZE + 1, target.parameter_count + 1
        max_cost = (_MAJOR_ROUNDS if is_major else _MINOR_ROUNDS) * round_cost + design_cost
        round_count = (limit_optional_work(max_cost, fraction=1) - design_cost) // round_cost
        if round_count < 1:
            return approximation
        if is_major:
            conditional.prepare_diagonalization(target.evaluate_parameters(modes[0].center))
        density = build_marginal_density(conditional, approximation.configuration)
        sample = fit_importance_mixture(density, approximation.mixture, self._rng, draw_count, round_count)
        mixture = sample.mixture
        # With a component for the prior, chains can reach a mode that the search missed, and diagnostics show it.
        if (is_multimodal := target.may_be_multimodal).any():
            location, scale = target.prior_location_scale
            center = np.where(is_multimodal, location, modes[0].center)
            sds = np.where(is_multimodal, scale, 2 * np.linalg.norm(modes[0].scale, axis=1))
            mixture = mixture.add_component(_PRIOR_COMPONENT_WEIGHT, center, np.diag(sds))
        is_continuous = not any(param.is_discrete for param in target.ir.parameter_space.params)
        surrogate = fit_surrogate(sample) if is_major and is_continuous else None
        return replace(
            approximation,
            log_normalizer=sample.log_normalizer,
            mixture=mixture,
            surrogate_density=surrogate,
            design_points=None if surrogate is None else _build_design_points(conditional, surrogate),
        )


def _build_design_points(
    conditional: ConditionalGaussian, surrogate: SurrogateDensity
) -> DesignPoints | None:
    """None if the density of θ does not depend on z, or if the factors fail or differ in structure."""
    target = conditional.target
    if target.ir.is_gaussian or target.configurations is None:
        return None
    try:
        points = [
            conditional.factorize(parameters)
            for parameters in target.iterate_parameters(surrogate.design_thetas)
        ]
    except FactorError:
        return None
    structures = {jax.tree.structure(point.potential_arguments) for point in points}
    return DesignPoints(points) if len(structures) == 1 else None

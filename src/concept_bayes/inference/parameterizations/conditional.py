"""Chains on θ and the labels, in which a factorized Gaussian whitens the fields or integrates them out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched

import numpy as np
from scipy.special import softmax

from concept_bayes.approximation.mode_approximation import build_marginal_density, estimate_log_marginal
from concept_bayes.approximation.narrow_modes import NarrowModeSearch
from concept_bayes.approximation.target import MAX_BATCH_SIZE
from concept_bayes.inference.sampler import Draws, Parameterization
from concept_bayes.linalg.factor import FactorError
from concept_bayes.lowering.logic import OrGraph
from concept_bayes.mcmc.state import ChainState, PosteriorDensity

_MAX_GIL_BOUND_DENSE_UNKNOWNS, _MAX_GIL_BOUND_UNKNOWNS = (
    150,
    1000,
)  # Smaller factors take less than Python's share.
_MAX_LOG_IMPORTANCE_RATIO = 7  # A chain stays about e⁷ ≈ 1,000 iterations at such a point.
_START_ATTEMPTS = 100
_START_SHRINKAGE = 0.9  # Each failed attempt moves the next one towards the mode.
_START_TEMPERATURE = 4  # Chains also start in light modes, so that a failure to mix shows in R-hat.


class ConditionalParameterization(Parameterization[ChainState]):
    """If ``is_whitened``, the state holds the whitened fields z. If not, the fields are drawn exactly at each θ."""

    def __init__(self, density: PosteriorDensity, is_whitened: bool) -> None:
        self._density, ir = density, density.target.ir
        modes = density.modes if is_whitened else [density.dominant_mode]
        factored = [mode.factorize_at_mode() for mode in modes]
        gaussians = [each.gaussian for each in factored]
        self._z_size = max(gaussian.noise_size for gaussian in gaussians) if is_whitened else None
        if self._z_size is not None and density.target.configurations is None:
            # Other labels may switch on more covariance terms, each of which has latent coordinates.
            self._z_size += sum(term.affine.size for term in ir.covariance_terms)
        self.algebra = ", ".join(sorted({gaussian.method for gaussian in gaussians}))
        is_dense = any(each.solver.name in ("dense", "covariance") for each in factored)
        max_size = _MAX_GIL_BOUND_DENSE_UNKNOWNS if is_dense else _MAX_GIL_BOUND_UNKNOWNS
        self.is_gil_bound = not is_whitened and ir.layout.size <= max_size
        is_single_mode = len(density.modes) == 1 and density.target.configurations is not None
        self._draws_in_batches = is_single_mode and not is_whitened and modes[0].conditional.supports_batching

    def draw_initial_state(self, rng: np.random.Generator) -> ChainState:
        density, target = self._density, self._density.target
        probabilities = softmax([mode.log_normalizer / _START_TEMPERATURE for mode in density.modes])
        missed_theta = self._find_missed_mode(rng)
        for attempt in range(_START_ATTEMPTS):
            index, shrinkage = int(rng.choice(len(probabilities), p=probabilities)), _START_SHRINKAGE**attempt
            mode = density.modes[index]
            theta = mode.laplace_approximations[0].center
            if missed_theta is not None and attempt < _START_ATTEMPTS // 2:
                index, mode, theta = density.dominant_index, density.dominant_mode, missed_theta
            elif len(theta):
                theta = theta + shrinkage * (mode.mixture.draw_samples(rng, 1)[0] - theta)
            is_enumerated = target.configurations is not None
            configuration = mode.configuration if is_enumerated else target.ir.logic.sample_configuration(rng)
            z = None if self._z_size is None else shrinkage * rng.standard_normal(self._z_size)
            start = ChainState(index, theta, configuration, z, -np.inf)
            state = density.propose(start, target.evaluate_parameters(theta)).state
            if state is not None and state.log_density > -np.inf:
                return state
        raise FactorError("the posterior density is not finite at any starting point")

    def _find_missed_mode(self, rng: np.random.Generator) -> np.ndarray | None:
        """The center of a mode of θ that outweighs the pilot's, from a search with the chain's own generator."""
        target, mode = self._density.target, self._density.dominant_mode
        if not target.may_have_narrow_modes.any():
            return None
        density = build_marginal_density(mode.conditional, mode.configuration)
        missed = NarrowModeSearch(density, target, mode.laplace_approximations, rng).find_missed_mode()
        return None if missed is None else missed.center

    def _is_in_missed_mode(self, state: ChainState) -> bool:
        """Whether the density at ``state`` is so far above the pilot's mixture that its proposals cannot leave."""
        mode = self._density.modes[state.mode_index]
        log_density = (
            state.log_density
            if state.z is None
            else estimate_log_marginal(self._density.get_or_factorize(state))
        )
        log_ratio = log_density - mode.log_normalizer - mode.mixture.compute_log_density(state.theta)
        return bool(log_ratio > _MAX_LOG_IMPORTANCE_RATIO)

    def strip_state(self, state: ChainState) -> ChainState:
        return state._replace(factored=None)

    def build_draws(self, rng: np.random.Generator, states: Iterator[ChainState], count: int) -> Draws:
        ir = self._density.target.ir
        fields, stripped = np.empty((count, ir.layout.size)), list[ChainState]()
        # The mixture approximates the density of θ at one configuration, so unlisted labels rule out the test.
        target, missed_flags = self._density.target, list[bool]()
        tests_modes = target.configurations is not None and target.may_have_narrow_modes.any()
        for batch in batched(states, MAX_BATCH_SIZE if self._draws_in_batches else 1, strict=False):
            fields[len(stripped) : len(stripped) + len(batch)] = self._draw_fields(rng, batch)
            stripped += map(self.strip_state, batch)
            missed_flags += map(self._is_in_missed_mode, batch if tests_modes else ())
        draws = build_chain_draws(ir.logic, stripped, fields)
        if tests_modes:
            draws.stats["missed_mode"] = np.array(missed_flags)
        return draws

    def _draw_fields(self, rng: np.random.Generator, states: tuple[ChainState, ...]) -> np.ndarray:
        if self._draws_in_batches:
            # A short last batch is padded, so that its rounding is that of a longer run.
            thetas = np.resize([state.theta for state in states], (MAX_BATCH_SIZE, len(states[0].theta)))
            with suppress(FactorError):
                gaussians = self._density.modes[0].conditional.build_batch_gaussian(thetas)
                noise = rng.standard_normal((MAX_BATCH_SIZE, gaussians.noise_size))
                return gaussians.draw_sample(noise.T).T[: len(states)]
        rows = []
        for state in states:
            gaussian = self._density.get_or_factorize(state).gaussian
            size = gaussian.noise_size
            rows.append(
                gaussian.draw_sample(rng.standard_normal(size) if state.z is None else state.z[:size])
            )
        return np.array(rows)


def build_chain_draws(logic: OrGraph, states: Sequence[ChainState], fields: np.ndarray) -> Draws:
    log_densities = [
        state.log_density - (0 if state.z is None else 0.5 * state.z @ state.z) for state in states
    ]
    thetas, configurations = np.array([s.theta for s in states]), np.array([s.configuration for s in states])
    return Draws.from_configurations(logic, thetas, fields, configurations, {"lp": np.array(log_densities)})

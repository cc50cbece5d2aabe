"""HMC on the whitened fields z, given θ and the configuration."""

from collections.abc import Iterator

import numpy as np

from concept_bayes.approximation.conditional_gaussian import FactoredConditional
from concept_bayes.mcmc.hmc import Trajectory
from concept_bayes.mcmc.kernel import LoopKernel, StepInfo, WarmupProgress
from concept_bayes.mcmc.split_hmc import TrajectorySampler
from concept_bayes.mcmc.state import ChainState, PosteriorDensity


class FieldHmcKernel[Tuning](LoopKernel[ChainState, Tuning]):
    """Runs ``hmc``, whose potential takes `FactoredConditional.potential_arguments`.

    The chain's z is as long as the largest Gaussian needs. Its unused entries are standard normal, and are redrawn.
    """

    def __init__(self, density: PosteriorDensity, hmc: TrajectorySampler[Tuning]) -> None:
        self._density, self._hmc = density, hmc

    def initialize(self, rng: np.random.Generator, state: ChainState) -> tuple[ChainState, Tuning]:
        assert state.z is not None
        return state, self._hmc.initialize_tuning(len(state.z))

    def run_warmup_step(
        self, rng: np.random.Generator, state: ChainState, tuning: Tuning, progress: WarmupProgress
    ) -> tuple[ChainState, Tuning]:
        factored, position = self._get_position(state)
        trajectory, tuning = self._hmc.run_warmup_trajectory(
            rng, factored.potential_arguments, position, tuning, progress
        )
        return _move_state(rng, state, factored, trajectory), tuning

    def run_steps(
        self, rng: np.random.Generator, state: ChainState, tuning: Tuning
    ) -> Iterator[tuple[ChainState, StepInfo]]:
        factored, position = self._get_position(state)
        for trajectory in self._hmc.iterate_trajectories(rng, factored.potential_arguments, position, tuning):
            yield _move_state(rng, state, factored, trajectory), self._hmc.build_step_info(trajectory)

    def _get_position(self, state: ChainState) -> tuple[FactoredConditional, np.ndarray]:
        assert state.z is not None
        factored = self._density.get_or_factorize(state)
        return factored, state.z[: factored.gaussian.noise_size]


def _move_state(
    rng: np.random.Generator, state: ChainState, factored: FactoredConditional, trajectory: Trajectory
) -> ChainState:
    assert state.z is not None
    position = np.asarray(trajectory.position)
    return state._replace(
        z=np.append(position, rng.standard_normal(len(state.z) - len(position))),
        log_density=float(factored.compute_log_density_from_potential(position, float(trajectory.potential))),
        factored=factored,
    )

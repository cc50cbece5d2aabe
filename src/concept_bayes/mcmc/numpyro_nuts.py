"""NumPyro's own NUTS with its windowed warm-up, which shares no integrator or adaptation with the other kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.linalg.compilation import CompiledFunction, Static
from concept_bayes.linalg.random_keys import draw_key_data
from concept_bayes.mcmc.hmc import MAX_TREE_DEPTH, Trajectory
from concept_bayes.mcmc.kernel import LoopKernel, StepInfo, WarmupProgress
from concept_bayes.mcmc.numpyro_api import HMCAdaptState, hmc, warmup_adapter
from concept_bayes.mcmc.split_hmc import PotentialArguments, TrajectorySampler

NUMPYRO_WARMUP = 300
"""NumPyro's buffers of 75 and 50 iterations, around windows of 25, 50 and 100 that estimate the mass matrix."""


class NumPyroTuning(NamedTuple):
    """NumPyro's adaptation state, without a random key, and the length of the warm-up that it follows."""

    adaptation: HMCAdaptState
    warmup_count: int = 0


class NumPyroNuts(TrajectorySampler[NumPyroTuning]):
    """Runs the trajectories of ``numpyro.infer.hmc.hmc``, with its default settings.

    The parameters are those of `SplitHmc`. A position that is shorter than the mass matrix is padded with
    independent standard normal variables.
    """

    def __init__(self, potential: Partial, may_be_nan: bool, loop_length: int = 1) -> None:
        super().__init__(may_be_nan, loop_length)
        self._loop = CompiledFunction(Partial(_run_transitions, potential, Static(may_be_nan)))

    def initialize_tuning(self, size: int) -> NumPyroTuning:
        return NumPyroTuning(CompiledFunction(Partial(_initialize_adaptation), 0)(np.zeros(size)))

    def run_warmup_trajectory(
        self,
        rng: np.random.Generator,
        arguments: PotentialArguments,
        position: np.ndarray,
        tuning: NumPyroTuning,
        progress: WarmupProgress,
    ) -> tuple[Trajectory, NumPyroTuning]:
        tuning = tuning._replace(warmup_count=progress.total)
        (trajectory,), adaptation = self._run_loop(rng, arguments, position, tuning, progress.iteration, 1)
        return trajectory, tuning._replace(adaptation=adaptation)

    def iterate_trajectories(
        self,
        rng: np.random.Generator,
        arguments: PotentialArguments,
        position: np.ndarray,
        tuning: NumPyroTuning,
    ) -> Iterator[Trajectory]:
        while True:
            trajectories, _ = self._run_loop(
                rng, arguments, position, tuning, tuning.warmup_count, self.loop_length
            )
            yield from trajectories
            position = np.asarray(trajectories[-1].position)

    def _run_loop(
        self,
        rng: np.random.Generator,
        arguments: PotentialArguments,
        position: np.ndarray,
        tuning: NumPyroTuning,
        iteration: int,
        count: int,
    ) -> tuple[list[Trajectory], HMCAdaptState]:
        # A snapshot restores Python scalars, whose weak types would cause another compilation.
        adaptation = jax.tree.map(np.asarray, tuning.adaptation)
        padding = rng.standard_normal(len(adaptation.inverse_mass_matrix) - len(position))
        key_data, warmup_count = draw_key_data(rng, self.loop_length), Static(tuning.warmup_count)
        positions, statistics, adaptation = self._loop(
            warmup_count, arguments, position, padding, adaptation, key_data, iteration, count
        )
        return list(Trajectory(positions[:count], *statistics[:count].T).split_rows()), adaptation


class NumPyroNutsKernel(LoopKernel[np.ndarray, NumPyroTuning]):
    """`NumPyroNuts` on ``potential(position)``, for a chain whose state is the position."""

    def __init__(self, potential: Partial, may_be_nan: bool, loop_length: int = 1) -> None:
        self._nuts = NumPyroNuts(potential, may_be_nan, loop_length)

    def initialize(self, rng: np.random.Generator, state: np.ndarray) -> tuple[np.ndarray, NumPyroTuning]:
        return state, self._nuts.initialize_tuning(len(state))

    def run_warmup_step(
        self, rng: np.random.Generator, state: np.ndarray, tuning: NumPyroTuning, progress: WarmupProgress
    ) -> tuple[np.ndarray, NumPyroTuning]:
        trajectory, tuning = self._nuts.run_warmup_trajectory(rng, (), state, tuning, progress)
        return np.asarray(trajectory.position), tuning

    def run_steps(
        self, rng: np.random.Generator, state: np.ndarray, tuning: NumPyroTuning
    ) -> Iterator[tuple[np.ndarray, StepInfo]]:
        for trajectory in self._nuts.iterate_trajectories(rng, (), state, tuning):
            yield np.asarray(trajectory.position), self._nuts.build_step_info(trajectory)


def _initialize_adaptation(position: jax.Array) -> HMCAdaptState:
    return warmup_adapter(0)[0]((position,), jax.random.key(0), jnp.ones(()))._replace(rng_key=None)


def _run_transitions(
    potential: Partial,
    may_be_nan: Static,
    warmup_count: Static,
    arguments: PotentialArguments,
    position: jax.Array,
    padding: jax.Array,
    adaptation: HMCAdaptState,
    key_data: jax.Array,
    iteration: jax.Array,
    count: jax.Array,
) -> tuple[jax.Array, jax.Array, HMCAdaptState]:
    """The positions and the other statistics of ``count`` transitions, and the adaptation state after them."""
    size = len(position)
    # NumPyro reports a NaN as a divergence and discards it, so the potential records whether its last value was one.
    is_nan = jax.new_ref(jnp.array(False))

    def compute_padded_potential(z: jax.Array) -> jax.Array:
        value = potential(*arguments, z[:size]) + 0.5 * z[size:] @ z[size:]
        if may_be_nan.value:
            is_nan[...] = jnp.isnan(value)
        return value

    initialize, run_transition = hmc(compute_padded_potential)
    start = initialize(jnp.append(position, padding), warmup_count.value, max_tree_depth=MAX_TREE_DEPTH)

    def run_trajectory(index: jax.Array, carry: tuple) -> tuple:
        previous, positions, statistics = carry
        key = jax.random.wrap_key_data(key_data[index], impl="threefry2x32")
        state = run_transition(previous._replace(rng_key=key))._replace(rng_key=None)
        end, *values = Trajectory(
            position=state.z[:size],
            potential=state.potential_energy - 0.5 * state.z[size:] @ state.z[size:],
            energy=state.energy,
            acceptance_rate=state.accept_prob,
            n_steps=state.num_steps,
            tree_depth=jnp.frexp(state.num_steps)[1],
            diverging=state.diverging,
            hit_nan=is_nan[...],
            step_size=previous.adapt_state.step_size,
            is_irreversible=jnp.array(False),
        )
        return state, positions.at[index].set(end), statistics.at[index].set(jnp.array(values, float))

    start = start._replace(i=jnp.asarray(iteration, int), adapt_state=adaptation, rng_key=None)
    outputs = jnp.zeros((len(key_data), size)), jnp.zeros((len(key_data), len(Trajectory._fields) - 1))
    state, positions, statistics = jax.lax.fori_loop(0, count, run_trajectory, (start, *outputs))
    return positions, statistics, state.adapt_state

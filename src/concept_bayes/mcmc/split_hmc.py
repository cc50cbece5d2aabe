"""Split HMC on a potential that is close to ½‖z‖²: its compiled loop, and its step sizes and trajectory lengths."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.random_keys import draw_key_data
from concept_bayes.mcmc.adaptation import StepSizeState
from concept_bayes.mcmc.hmc import MAX_TREE_DEPTH, Trajectory, run_nuts, run_static_hmc
from concept_bayes.mcmc.integrators import build_split_integrator
from concept_bayes.mcmc.kernel import StepInfo, WarmupProgress

type PotentialArguments = tuple[object, ...]
"""The pytrees that a potential takes before the position."""


@dataclass(frozen=True)
class _Settings:
    """Times are in units in which the orbits of a standard normal have period 2π."""

    initial_step_size: float = 0.5
    target_acceptance: float = 0.85
    max_step_size: float = 0.8  # about π/4, so that a trajectory has several points to select from
    step_size_jitter: float = 0.15  # breaks resonances between the step size and the period
    min_near_gaussian_step_size: float = 0.08  # A smaller adapted step size shows that the period is not 2π.
    warmup_time: float = 2.0  # past the quarter period at which the position decorrelates
    nuts_times: tuple[float, float] = (3.0, 4.2)  # NUTS selects a point about half a trajectory away.
    static_times: tuple[float, float] = (1.7, 2.7)  # Static HMC selects the end point.
    static_fraction: float = 0.9  # NUTS makes the other trajectories, and adapts to the tails.
    min_static_step_size: float = 0.2
    max_loop_length: int = 10  # Longer loops waste the trajectories past the end of a block.
    max_loop_entries: int = 2**14  # With more positions than this in a loop, that overhead is negligible.


_SETTINGS = _Settings()


def compute_loop_length(size: int) -> int:
    """How many trajectories of dimension ``size`` one compiled loop should run."""
    return max(1, min(_SETTINGS.max_loop_entries // size, _SETTINGS.max_loop_length))


class TrajectorySampler[Tuning](ABC):
    """Hamiltonian transitions on a potential whose `PotentialArguments` may change between calls."""

    def __init__(self, may_be_nan: bool, loop_length: int) -> None:
        self._may_be_nan, self.loop_length = may_be_nan, loop_length

    @abstractmethod
    def initialize_tuning(self, size: int) -> Tuning:
        """The tuning before adaptation, for positions of up to ``size`` entries."""

    @abstractmethod
    def run_warmup_trajectory(
        self,
        rng: np.random.Generator,
        arguments: PotentialArguments,
        position: np.ndarray,
        tuning: Tuning,
        progress: WarmupProgress,
    ) -> tuple[Trajectory, Tuning]:
        """One trajectory from ``position``, and the tuning adapted to it."""

    @abstractmethod
    def iterate_trajectories(
        self, rng: np.random.Generator, arguments: PotentialArguments, position: np.ndarray, tuning: Tuning
    ) -> Iterator[Trajectory]:
        """Consecutive trajectories from ``position``, without end."""

    def build_step_info(self, trajectory: Trajectory) -> StepInfo:
        if self._may_be_nan and trajectory.hit_nan:
            return StepInfo(trajectory=trajectory._replace(diverging=np.array(False)), nonfinite_count=1)
        return StepInfo(
            trajectory=trajectory,
            divergence_count=int(trajectory.diverging),
            max_depth_count=int(trajectory.tree_depth >= MAX_TREE_DEPTH),
            irreversible_count=int(trajectory.is_irreversible),
        )


class SplitHmc(TrajectorySampler[StepSizeState]):
    """Runs trajectories with the split integrator.

    Parameters
    ----------
    potential : jax.tree_util.Partial
        A function of some `PotentialArguments` and then the position.
    may_be_nan : bool
        Whether the potential contains a user's function. A NaN then rejects the proposal and is not a divergence.
    loop_length : int
        How many trajectories of `iterate_trajectories` run in one compiled loop.
    uses_static_hmc : bool
        Whether trajectories of fixed length, at half the cost, replace most of NUTS's if the step size is large.
    """

    def __init__(
        self, potential: Partial, may_be_nan: bool, loop_length: int = 1, uses_static_hmc: bool = False
    ) -> None:
        super().__init__(may_be_nan, loop_length)
        self.uses_static_hmc = uses_static_hmc
        self._nuts_loop = CompiledFunction(Partial(_run_nuts_loop, potential))
        self._static_hmc = CompiledFunction(Partial(_run_static_hmc, potential)) if uses_static_hmc else None

    def initialize_tuning(self, size: int) -> StepSizeState:
        return StepSizeState.start_at(_SETTINGS.initial_step_size)

    def precompile(self, arguments: PotentialArguments, size: int) -> None:
        """Compile for arguments with the structure of ``arguments``, ahead of the first trajectory."""
        position = np.zeros(size)
        self._run_nuts(np.random.default_rng(0), arguments, position, 0.1, 1, count=0)
        if self._static_hmc:
            self._static_hmc(arguments, position, position, 0.5, 0.1, 0)

    def run_warmup_trajectory(
        self,
        rng: np.random.Generator,
        arguments: PotentialArguments,
        position: np.ndarray,
        tuning: StepSizeState,
        progress: WarmupProgress,
    ) -> tuple[Trajectory, StepSizeState]:
        step_size = min(tuning.current, _SETTINGS.max_step_size)
        # The first step sizes are unreliable, so the depth limit starts at 5 and rises slowly.
        depth = min(_compute_tree_depth(step_size, _SETTINGS.warmup_time), 5 + progress.iteration // 8)
        (trajectory,) = self._run_nuts(rng, arguments, position, step_size, depth, count=1)
        return trajectory, tuning.update(float(trajectory.acceptance_rate), _SETTINGS.target_acceptance)

    def iterate_trajectories(
        self,
        rng: np.random.Generator,
        arguments: PotentialArguments,
        position: np.ndarray,
        tuning: StepSizeState,
    ) -> Iterator[Trajectory]:
        step_size = min(tuning.average, _SETTINGS.max_step_size)
        static_hmc = self._static_hmc if step_size > _SETTINGS.min_static_step_size else None
        nuts_step_size, depth = _fit_step_size_to_tree(step_size)
        while True:
            if static_hmc and rng.random() < _SETTINGS.static_fraction:
                time, momentum = rng.uniform(*_SETTINGS.static_times), rng.standard_normal(len(position))
                step_count = math.ceil(time / step_size)
                trajectories = [
                    static_hmc(arguments, position, momentum, rng.random(), time / step_count, step_count)
                ]
            else:
                trajectories = self._run_nuts(
                    rng, arguments, position, nuts_step_size, depth, self.loop_length
                )
            yield from trajectories
            position = trajectories[-1].position

    def _run_nuts(
        self,
        rng: np.random.Generator,
        arguments: PotentialArguments,
        position: np.ndarray,
        step_size: float,
        depth: int,
        count: int,
    ) -> list[Trajectory]:
        length, jitter = self.loop_length, _SETTINGS.step_size_jitter
        momenta, key_data = rng.standard_normal((length, len(position))), draw_key_data(rng, length)
        step_sizes = step_size * rng.uniform(1 - jitter, 1 + jitter, length)
        positions, statistics = self._nuts_loop(
            arguments, position, momenta, key_data, step_sizes, depth, count
        )
        return list(Trajectory(positions[:count], *statistics[:count].T).split_rows())


def _compute_tree_depth(step_size: float, time: float) -> int:
    """The depth that integrates for ``time``. On a near-Gaussian target, doubling can skip over a U-turn.

    A tree that stops at this depth has run long enough, so only `MAX_TREE_DEPTH` is reported as a truncation.
    """
    if step_size < _SETTINGS.min_near_gaussian_step_size:
        return MAX_TREE_DEPTH
    return math.ceil(math.log2(time / step_size + 1))


def _fit_step_size_to_tree(step_size: float) -> tuple[float, int]:
    """A step size of at most ``step_size``, and a depth, whose full tree integrates for a time in `nuts_times`."""
    min_time, max_time = _SETTINGS.nuts_times
    depth = _compute_tree_depth(step_size, min_time)
    return step_size if depth == MAX_TREE_DEPTH else min(step_size, max_time / (2**depth - 1)), depth


def _run_nuts_loop(
    potential: Partial,
    arguments: PotentialArguments,
    position: jax.Array,
    momenta: jax.Array,
    key_data: jax.Array,
    step_sizes: jax.Array,
    depth: jax.Array,
    count: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The positions and the other statistics of ``count`` trajectories, in the first rows of two arrays."""
    integrator = build_split_integrator(partial(potential, *arguments))

    def run_trajectory(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        start, positions, statistics = carry
        end, *values = run_nuts(integrator, start, momenta[index], key_data[index], step_sizes[index], depth)
        return (
            jnp.asarray(end),
            positions.at[index].set(end),
            statistics.at[index].set(jnp.array(values, float)),
        )

    outputs = jnp.zeros_like(momenta), jnp.zeros((len(momenta), len(Trajectory._fields) - 1))
    return jax.lax.fori_loop(0, count, run_trajectory, (position, *outputs))[1:]


def _run_static_hmc(potential: Partial, arguments: PotentialArguments, *controls: jax.Array) -> Trajectory:
    return run_static_hmc(build_split_integrator(partial(potential, *arguments)), *controls)

"""HMC on θ and the fields together, for chains whose state is a position in a transport."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from concept_bayes.mcmc.adaptation import StepSizeState
from concept_bayes.mcmc.batched_hmc import BatchedHmc, HmcRecord
from concept_bayes.mcmc.hmc import Trajectory
from concept_bayes.mcmc.kernel import Kernel, StepInfo


class JointTuning(NamedTuple):
    """A chain's step size. The transport and the integration time are the pilot's, and all chains share them."""

    step_size: StepSizeState


class JointHmcKernel(Kernel[np.ndarray, JointTuning]):
    """One draw is ``thinning_factor`` iterations of ``hmc``, on its potential at ``arguments``."""

    def __init__(
        self, hmc: BatchedHmc, arguments: object, step_size: float, time_factor: float, thinning_factor: int
    ) -> None:
        self._hmc, self._arguments, self.batch_size = hmc, hmc.placement.transfer(arguments), hmc.batch_size
        self._step_size, self._time_factor, self._thinning_factor = step_size, time_factor, thinning_factor

    def initialize(self, rng: np.random.Generator, state: np.ndarray) -> tuple[np.ndarray, JointTuning]:
        return state, JointTuning(StepSizeState.start_at(self._step_size))

    def run_step(
        self, rng: np.random.Generator, state: np.ndarray, tuning: JointTuning
    ) -> tuple[np.ndarray, StepInfo]:
        iteration = int(rng.integers(2**16))  # selects the integration time
        return next(self.run_batch_steps([rng], [state], [tuning], range(iteration, iteration + 1))[0])

    def _run_iterations(
        self,
        rngs: Sequence[np.random.Generator],
        states: Sequence[np.ndarray],
        tunings: Sequence[JointTuning],
        draws: range,
        is_adapting: bool,
    ) -> tuple[HmcRecord, list[StepSizeState]]:
        iterations = range(draws.start * self._thinning_factor, draws.stop * self._thinning_factor)
        step_sizes = [tuning.step_size for tuning in tunings]
        return self._hmc.run_iterations(
            self._arguments, rngs, states, step_sizes, iterations, self._time_factor, is_adapting
        )

    def run_batch_warmup(
        self,
        rngs: Sequence[np.random.Generator],
        states: Sequence[np.ndarray],
        tunings: Sequence[JointTuning],
        iterations: range,
        warmup_count: int,
    ) -> list[tuple[np.ndarray, JointTuning]]:
        records, step_sizes = self._run_iterations(rngs, states, tunings, iterations, is_adapting=True)
        return list(zip(np.asarray(records.position[-1]), map(JointTuning, step_sizes), strict=True))

    def run_batch_steps(
        self,
        rngs: Sequence[np.random.Generator],
        states: Sequence[np.ndarray],
        tunings: Sequence[JointTuning],
        iterations: range,
    ) -> list[Iterator[tuple[np.ndarray, StepInfo]]]:
        records = self._run_iterations(rngs, states, tunings, iterations, is_adapting=False)[0]
        return [
            self._iterate_draws(HmcRecord(*(array[1:, i] for array in records))) for i in range(len(rngs))
        ]

    def _iterate_draws(self, records: HmcRecord) -> Iterator[tuple[np.ndarray, StepInfo]]:
        factor = self._thinning_factor
        divergences, truncations, nans = (
            flags.reshape(-1, factor).sum(1).tolist()
            for flags in (records.is_divergent, records.is_truncated, records.hit_nan)
        )
        last, depths = (
            HmcRecord(*(array[factor - 1 :: factor] for array in records)),
            np.zeros(len(nans), int),
        )
        trajectories = Trajectory(
            last.position,
            last.potential + 0.5 * np.einsum("ij,ij->i", last.position, last.position),
            last.energy,
            last.acceptance_rate,
            last.step_count,
            depths,
            last.is_divergent,
            last.hit_nan,
            last.step_size,
            depths > 0,
        )
        for index, trajectory in enumerate(trajectories.split_rows()):
            info = StepInfo(
                trajectory=trajectory,
                divergence_count=divergences[index],
                max_depth_count=truncations[index],
                nonfinite_count=nans[index],
                thinning_factor=factor,
            )
            yield np.asarray(trajectory.position), info

"""Kernels that are composed of other kernels."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from concept_bayes.mcmc.kernel import Kernel, LoopKernel, StepInfo, WarmupProgress
from concept_bayes.mcmc.state import ChainState

_MAX_THINNING = 5  # Beyond this, the diagnosis should ask for more draws.
_MIN_TRACE_LENGTH = 30  # The autocorrelation of a shorter trace is noise.


def thin_steps[State](
    steps: Iterator[tuple[State, StepInfo]], factor: int
) -> Iterator[tuple[State, StepInfo]]:
    """Every ``factor``-th state, with the merged statistics of the steps that led to it."""
    for state, info in steps:
        for state, later in islice(steps, factor - 1):  # noqa: B007  the last state is the one yielded
            info = info.merge(later)
        yield state, info


class CycleKernel[State](Kernel[State, tuple[object, ...]]):
    """Applies each of ``kernels`` in turn. With none, it is the identity."""

    def __init__(self, kernels: Sequence[Kernel[State, Any]]) -> None:
        self._kernels = kernels
        self.is_adaptive = any(kernel.is_adaptive for kernel in kernels)

    def initialize(self, rng: np.random.Generator, state: State) -> tuple[State, tuple[object, ...]]:
        tunings = []
        for kernel in self._kernels:
            state, tuning = kernel.initialize(rng, state)
            tunings.append(tuning)
        return state, tuple(tunings)

    def run_step(
        self, rng: np.random.Generator, state: State, tuning: tuple[object, ...]
    ) -> tuple[State, StepInfo]:
        infos = []
        for kernel, kernel_tuning in zip(self._kernels, tuning, strict=True):
            state, info = kernel.run_step(rng, state, kernel_tuning)
            infos.append(info)
        return state, reduce(StepInfo.merge, infos, StepInfo())

    def run_warmup_step(
        self, rng: np.random.Generator, state: State, tuning: tuple[object, ...], progress: WarmupProgress
    ) -> tuple[State, tuple[object, ...]]:
        tunings = list(tuning)
        for index, kernel in enumerate(self._kernels):
            state, tunings[index] = kernel.run_warmup_step(rng, state, tunings[index], progress)
        return state, tuple(tunings)

    def run_steps(
        self, rng: np.random.Generator, state: State, tuning: tuple[object, ...]
    ) -> Iterator[tuple[State, StepInfo]]:
        if len(self._kernels) == 1:
            return self._kernels[0].run_steps(rng, state, tuning[0])
        return super().run_steps(rng, state, tuning)


class ThinningTuning[Tuning](NamedTuple):
    inner: Tuning
    factor: int
    theta_trace: np.ndarray


class ThinningKernel[Tuning](LoopKernel[ChainState, ThinningTuning[Tuning]]):
    """Repeats ``kernel`` until the lag-1 autocorrelation of θ is about 0.5.

    The factor comes from the trace of θ after the fraction ``trace_start`` of the warm-up; see
    `compute_thinning_factor`.
    """

    def __init__(self, kernel: Kernel[ChainState, Tuning], trace_start: float) -> None:
        self._kernel, self._trace_start = kernel, trace_start

    def initialize(
        self, rng: np.random.Generator, state: ChainState
    ) -> tuple[ChainState, ThinningTuning[Tuning]]:
        state, inner = self._kernel.initialize(rng, state)
        return state, ThinningTuning(inner, 1, np.zeros((0, len(state.theta))))

    def run_warmup_step(
        self,
        rng: np.random.Generator,
        state: ChainState,
        tuning: ThinningTuning[Tuning],
        progress: WarmupProgress,
    ) -> tuple[ChainState, ThinningTuning[Tuning]]:
        state, inner = self._kernel.run_warmup_step(rng, state, tuning.inner, progress)
        trace = tuning.theta_trace
        if progress.iteration >= progress.get_iteration_at(self._trace_start):
            trace = np.vstack([trace, state.theta])
        if progress.is_last:
            return state, ThinningTuning(inner, compute_thinning_factor(trace), trace[:0])
        return state, ThinningTuning(inner, 1, trace)

    def run_steps(
        self, rng: np.random.Generator, state: ChainState, tuning: ThinningTuning[Tuning]
    ) -> Iterator[tuple[ChainState, StepInfo]]:
        steps = thin_steps(self._kernel.run_steps(rng, state, tuning.inner), tuning.factor)
        return ((state, info._replace(thinning_factor=tuning.factor)) for state, info in steps)


def compute_thinning_factor(trace: np.ndarray) -> int:
    """The lag at which an AR(1) fit to the ranks of the slowest column has autocorrelation 0.5."""
    if len(trace) < _MIN_TRACE_LENGTH:
        return 1
    ranks = rankdata(trace, axis=0) - (len(trace) + 1) / 2
    autocorrelation = ((ranks[1:] * ranks[:-1]).sum(0) / np.maximum((ranks**2).sum(0), 1)).max()
    return min(math.ceil(math.log(0.5) / math.log(np.clip(autocorrelation, 0.01, 0.99))), _MAX_THINNING)

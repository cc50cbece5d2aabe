"""The interface of a Markov kernel, and the statistics of its steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from concept_bayes.mcmc.hmc import Trajectory


class SolveInfo(NamedTuple):
    iteration_count: int
    is_converged: bool


class StepInfo(NamedTuple):
    """The statistics of one step. Each is None, zero or empty where no kernel reports it.

    Attributes
    ----------
    parameter_acceptance, label_acceptance : float or None
        The acceptance probabilities that the last kernel for θ, and the last for the labels, reported.
    trajectory : Trajectory or None
        The last Hamiltonian trajectory.
    divergence_count, max_depth_count : int
        Trajectories on the exact density that diverged, and that reached `MAX_TREE_DEPTH`.
    failed_factorization_count, nonfinite_count : int
        Proposals that were rejected because a factorization failed, or the density was NaN or +inf.
    branch_probabilities : tuple of numpy.ndarray
        Unbiased estimates of the probability of each branch.
    solve : SolveInfo or None
        The last iterative solve.
    irreversible_count : int
        Trajectories that ended at a step that failed the reversibility check.
    thinning_factor : int or None
        The number of iterations that `ThinningKernel` merged into this step.
    """

    parameter_acceptance: float | None = None
    label_acceptance: float | None = None
    trajectory: Trajectory | None = None
    divergence_count: int = 0
    max_depth_count: int = 0
    failed_factorization_count: int = 0
    nonfinite_count: int = 0
    branch_probabilities: tuple[np.ndarray, ...] = ()
    solve: SolveInfo | None = None
    irreversible_count: int = 0
    thinning_factor: int | None = None

    def merge(self, later: StepInfo) -> StepInfo:
        """The statistics of this step followed by ``later``."""
        return StepInfo(
            self.parameter_acceptance if later.parameter_acceptance is None else later.parameter_acceptance,
            self.label_acceptance if later.label_acceptance is None else later.label_acceptance,
            later.trajectory or self.trajectory,
            self.divergence_count + later.divergence_count,
            self.max_depth_count + later.max_depth_count,
            self.failed_factorization_count + later.failed_factorization_count,
            self.nonfinite_count + later.nonfinite_count,
            self.branch_probabilities + later.branch_probabilities,
            later.solve or self.solve,
            self.irreversible_count + later.irreversible_count,
            later.thinning_factor or self.thinning_factor,
        )


class WarmupProgress(NamedTuple):
    """The index of a warm-up iteration, and the number of iterations in the warm-up."""

    iteration: int
    total: int

    @property
    def is_last(self) -> bool:
        return self.iteration == self.total - 1

    def get_iteration_at(self, fraction: float) -> int:
        return int(fraction * self.total)


class Kernel[State, Tuning](ABC):
    """A Markov transition that leaves the posterior invariant.

    A kernel is immutable and its methods are pure: the result depends only on the arguments, and only the
    generator ``rng`` is advanced. All chains and threads therefore share one instance. ``State`` and ``Tuning``
    are pytrees of arrays and scalars, which is what lets a checkpoint store them.
    """

    is_adaptive: bool = True
    """Whether `run_warmup_step` changes the tuning. If not, the driver warms up with `run_steps`."""

    batch_size: int = 1
    """The most chains that the driver passes to `run_batch_warmup` and `run_batch_steps` at once."""

    @abstractmethod
    def initialize(self, rng: np.random.Generator, state: State) -> tuple[State, Tuning]:
        """Prepare a chain.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        state : State
            The chain's initial state.

        Returns
        -------
        state, tuning
            The state with any auxiliary variables of this kernel, and the tuning before adaptation.
        """

    @abstractmethod
    def run_step(self, rng: np.random.Generator, state: State, tuning: Tuning) -> tuple[State, StepInfo]:
        """Make one transition with fixed tuning.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        state : State
            The current state.
        tuning : Tuning
            The result of `initialize` or of the last `run_warmup_step`.

        Returns
        -------
        state, info
            The next state, and the statistics of the transition.
        """

    def run_warmup_step(
        self, rng: np.random.Generator, state: State, tuning: Tuning, progress: WarmupProgress
    ) -> tuple[State, Tuning]:
        """Make one transition and adapt the tuning to it.

        Parameters
        ----------
        rng, state, tuning
            As for `run_step`.
        progress : WarmupProgress
            The position of this step in the warm-up.

        Returns
        -------
        state, tuning
            The next state, and the adapted tuning.
        """
        return self.run_step(rng, state, tuning)[0], tuning

    def run_steps(
        self, rng: np.random.Generator, state: State, tuning: Tuning
    ) -> Iterator[tuple[State, StepInfo]]:
        """Yield consecutive transitions without end.

        A kernel overrides this to compute several transitions in one call, as a compiled loop or a batch.

        Parameters
        ----------
        rng, state, tuning
            As for `run_step`.
        """
        while True:
            state, info = self.run_step(rng, state, tuning)
            yield state, info

    def run_batch_warmup(
        self,
        rngs: Sequence[np.random.Generator],
        states: Sequence[State],
        tunings: Sequence[Tuning],
        iterations: range,
        warmup_count: int,
    ) -> list[tuple[State, Tuning]]:
        """Advance each of several chains by some iterations of the warm-up.

        A kernel overrides this and `run_batch_steps` to advance them together. No chain may depend on the others.

        Parameters
        ----------
        rngs, states, tunings : sequence
            One entry for each chain.
        iterations : range
            The indices of the iterations.
        warmup_count : int
            The length of the whole warm-up.
        """
        results = []
        for rng, state, tuning in zip(rngs, states, tunings, strict=True):
            if not self.is_adaptive:
                state = next(islice(self.run_steps(rng, state, tuning), len(iterations) - 1, None))[0]
            for iteration in iterations if self.is_adaptive else ():
                state, tuning = self.run_warmup_step(
                    rng, state, tuning, WarmupProgress(iteration, warmup_count)
                )
            results.append((state, tuning))
        return results

    def run_batch_steps(
        self,
        rngs: Sequence[np.random.Generator],
        states: Sequence[State],
        tunings: Sequence[Tuning],
        iterations: range,
    ) -> list[Iterator[tuple[State, StepInfo]]]:
        """For each of several chains, an iterator of one transition for each of ``iterations``.

        Parameters
        ----------
        rngs, states, tunings, iterations
            As for `run_batch_warmup`.
        """
        return [
            islice(self.run_steps(*chain), len(iterations))
            for chain in zip(rngs, states, tunings, strict=True)
        ]


class LoopKernel[State, Tuning](Kernel[State, Tuning]):
    """A kernel that defines `run_steps`, of which a single step is the first."""

    def run_step(self, rng: np.random.Generator, state: State, tuning: Tuning) -> tuple[State, StepInfo]:
        return next(self.run_steps(rng, state, tuning))

"""What the planner hands to the driver: a parameterization, and a kernel on its states."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from concept_bayes.inference.plan import Plan
from concept_bayes.lowering.logic import OrGraph
from concept_bayes.mcmc.kernel import Kernel


class Draws(NamedTuple):
    """Consecutive draws of one chain, with one row per draw in each array.

    ``labels`` is −1 for an OR that is not reached. ``branch_probabilities`` has a column for each branch of each OR.
    """

    thetas: np.ndarray
    fields: np.ndarray
    labels: np.ndarray
    branch_probabilities: np.ndarray
    stats: dict[str, np.ndarray]

    @classmethod
    def from_configurations(
        cls,
        logic: OrGraph,
        thetas: np.ndarray,
        fields: np.ndarray,
        configurations: np.ndarray,
        stats: dict[str, np.ndarray],
    ) -> Draws:
        """Draws whose branch probabilities are the indicators of their ``configurations``."""
        labels = (
            np.array([logic.mask_unreached_ors(row) for row in configurations])
            if logic.or_nodes
            else configurations
        )
        return cls(thetas, fields, labels, _indicate_labels(logic, labels), stats)


def compute_branch_indicators(logic: OrGraph, configuration: np.ndarray) -> np.ndarray:
    """1 for each branch that ``configuration`` reaches and takes, and 0 for the others."""
    return _indicate_labels(logic, logic.mask_unreached_ors(configuration)[None])[0]


def _indicate_labels(logic: OrGraph, labels: np.ndarray) -> np.ndarray:
    indicators = np.zeros((len(labels), logic.branch_offsets[-1]))
    rows, columns = np.nonzero(labels >= 0)
    indicators[rows, logic.branch_offsets[columns] + labels[rows, columns]] = 1
    return indicators


class Parameterization[State](ABC):
    """Says what a chain's state holds, and draws the rest exactly given that state.

    It is immutable, so all chains and threads share one instance.

    Attributes
    ----------
    algebra : str
        The linear algebra in use, for ``post.info["algebra"]``.
    is_gil_bound : bool
        Whether a draw is so quick that threads would only contend for the interpreter.
    """

    algebra: str
    is_gil_bound: bool = False

    @abstractmethod
    def draw_initial_state(self, rng: np.random.Generator) -> State:
        """Draw a state from a distribution that is wider than the posterior.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        """

    @abstractmethod
    def build_draws(self, rng: np.random.Generator, states: Iterator[State], count: int) -> Draws:
        """Complete each state to a draw of the parameters, the labels and the fields.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness for what the states leave out.
        states : iterator of State
            The chain's next states. Each may hold a factorization, so they are consumed one at a time.
        count : int
            The number of states.
        """

    def strip_state(self, state: State) -> State:
        """Remove what can be computed again, before a state is stored or sent to another process.

        Parameters
        ----------
        state : State
            The state at the end of a block.
        """
        return state


@dataclass(frozen=True, eq=False)
class Sampler[State]:
    """A plan, built, with its default number of warm-up iterations and its JSON values for ``post.info``."""

    plan: Plan
    parameterization: Parameterization[State]
    kernel: Kernel[State, Any]
    warmup_count: int = 0
    info: Mapping[str, object] = field(default_factory=dict)

    @property
    def is_independent(self) -> bool:
        return not self.plan.kernels

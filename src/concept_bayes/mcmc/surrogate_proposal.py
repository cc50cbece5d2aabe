"""Proposals by HMC on a surrogate density: the surrogate transition method (Liu, 2001, section 9.4.3).

A NUTS transition is reversible for the surrogate, so the proposal ratio of any number of them is the ratio of the
surrogate's densities. The caller accepts or rejects against the exact density.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.approximation.surrogate import SurrogateDensity, build_placeholder_surrogate
from concept_bayes.approximation.target import MAX_BATCH_SIZE
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.random_keys import draw_key_data
from concept_bayes.mcmc import hmc
from concept_bayes.mcmc.integrators import build_leapfrog_integrator

# The tuning constants are empirical, unless a comment gives their source.
_MAX_TRANSITIONS_PER_CALL = 96  # fixes the shapes of the compiled function
_MIN_PROPOSALS_PER_CALL = 8  # amortizes the dispatch overhead
_MIN_REJECTION_RATE = 0.01  # added to the surrogate's error, which estimates the rejection rate

_OVERRELAXED_STEP_COUNT = 10
_OVERRELAXED_TIME_RANGE = (
    0.75,
    0.95,
)  # in units of π, the time at which a standard normal's flow maps u to −u

# Tuning. The candidates are 0.9 · dimension^(−1/4) · 0.75^k; the exponent is from Beskos et al. (2013).
_STEP_SIZE_COEFFICIENT, _STEP_SIZE_DECAY, _STEP_SIZE_COUNT = 0.9, 0.75, 5
_TUNING_CALL_COUNT = 5
_MIN_ACCEPTANCE_RATE = 0.88  # above the usual 0.8, because steps on the surrogate are cheap
_TARGET_AUTOCORRELATION = 0.15  # of the potential, between the start and the end of a proposal
_COSTLY_TARGET_AUTOCORRELATION = 0.05  # where a further transition costs nothing beside the exact test
_AUTOCORRELATION_RANGE = (0.1, 0.9)
_MAX_TRANSITIONS_PER_PROPOSAL = 8


def _run_transitions(
    surrogate_potential: Partial, inputs: jax.Array, momenta: jax.Array, keys: jax.Array
) -> jax.Array:
    """Consecutive NUTS transitions. Inputs and outputs are packed, because dispatch costs time for each array.

    An output row holds the final position, the initial potential, and the other fields of the transition.
    """
    step_size, count, initial_position, linear_correction = *inputs[:2], *jnp.split(inputs[2:], 2)
    potential = partial(surrogate_potential, linear_correction)

    def run_transition(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        position, rows = carry
        transition = hmc.run_nuts(
            build_leapfrog_integrator(potential),
            position,
            momenta[index],
            keys[index],
            step_size,
            hmc.MAX_TREE_DEPTH,
        )
        row = jnp.concatenate([transition.position, jnp.array([potential(position), *transition[1:]], float)])
        return jnp.asarray(transition.position), rows.at[index].set(row)

    rows = jnp.zeros((_MAX_TRANSITIONS_PER_CALL, len(initial_position) + len(hmc.Trajectory._fields)))
    _, rows = jax.lax.fori_loop(0, count.astype(int), run_transition, (initial_position, rows))
    return rows


def _run_overrelaxed_trajectory(surrogate_potential: Partial, inputs: jax.Array) -> jax.Array:
    """The final position of a leapfrog trajectory of fixed length, followed by its decrease in kinetic energy."""
    step_size, position, linear_correction, momentum = inputs[0], *jnp.split(inputs[1:], 3)
    initialize, update = build_leapfrog_integrator(partial(surrogate_potential, linear_correction))
    inverse_mass = jnp.ones_like(position)
    end = jax.lax.fori_loop(
        0,
        _OVERRELAXED_STEP_COUNT,
        lambda _, state: update(step_size, inverse_mass, state),
        initialize(position, momentum),
    )
    return jnp.append(end.z, 0.5 * (momentum @ momentum - end.r @ end.r))


@dataclass(frozen=True, eq=False)
class SurrogateProposal:
    """HMC proposals on a surrogate density.

    Attributes
    ----------
    density : SurrogateDensity
        The surrogate.
    step_size : float
        The leapfrog step, in the surrogate's whitened coordinates.
    transitions_per_proposal : int
        The number of NUTS transitions in one proposal. They are cheap, and decorrelate it from its start.
    """

    density: SurrogateDensity
    step_size: float
    transitions_per_proposal: int = 1

    @property
    def proposals_per_call(self) -> int:
        """How many proposals to compute ahead: about half the expected number of consecutive acceptances."""
        count = max(_MIN_PROPOSALS_PER_CALL, int(1 / (self.density.error + _MIN_REJECTION_RATE)))
        return min(MAX_BATCH_SIZE, _MAX_TRANSITIONS_PER_CALL // self.transitions_per_proposal, count)

    @cached_property
    def _run_transitions(self) -> CompiledFunction:
        return CompiledFunction(Partial(_run_transitions, self.density.potential))

    @cached_property
    def _run_overrelaxed_trajectory(self) -> CompiledFunction:
        return CompiledFunction(
            Partial(_run_overrelaxed_trajectory, self.density.potential), optimization_level=0
        )

    def _whiten(self, theta: np.ndarray) -> np.ndarray:
        whitened: np.ndarray = self.density.inverse_scale @ (theta - self.density.center)
        return whitened

    def propose(
        self,
        theta: np.ndarray,
        rng: np.random.Generator,
        count: int,
        linear_correction: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, hmc.Trajectory]:
        """A sequence of proposals from ``theta``, each of which starts at the end of the previous one.

        Parameters
        ----------
        theta : numpy.ndarray
            The current state.
        rng : numpy.random.Generator
            The source of the momenta and keys.
        count : int
            The number of proposals. Their transitions must fit in one call, as those of `proposals_per_call` do.
        linear_correction : numpy.ndarray, optional
            See `SurrogateDensity.potential`.

        Returns
        -------
        thetas, log_proposal_ratios : numpy.ndarray
            Each proposal, and log q(start | end) − log q(end | start) for it.
        transitions : hmc.Trajectory
            The last transition of each proposal, stacked.
        """
        dimension, stride, position = len(theta), self.transitions_per_proposal, self._whiten(theta)
        correction = np.zeros(dimension) if linear_correction is None else linear_correction
        inputs = np.concatenate([[self.step_size, count * stride], position, correction])
        momenta = rng.standard_normal((_MAX_TRANSITIONS_PER_CALL, dimension))
        rows = self._run_transitions(inputs, momenta, draw_key_data(rng, _MAX_TRANSITIONS_PER_CALL))[
            : count * stride
        ]
        first_rows, last_rows = rows[::stride], rows[stride - 1 :: stride]
        thetas = self.density.center + (last_rows[:, None, :dimension] * self.density.scale).sum(-1)
        transitions = hmc.Trajectory(last_rows[:, :dimension], *last_rows[:, dimension + 1 :].T)
        return thetas, transitions.potential - first_rows[:, dimension], transitions

    def propose_overrelaxed(
        self, theta: np.ndarray, linear_correction: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """A proposal that is negatively correlated with ``theta``, and its log proposal ratio."""
        step_size = rng.uniform(*_OVERRELAXED_TIME_RANGE) * np.pi / _OVERRELAXED_STEP_COUNT
        inputs = np.concatenate(
            [[step_size], self._whiten(theta), linear_correction, rng.standard_normal(len(theta))]
        )
        end = self._run_overrelaxed_trajectory(inputs)
        return self.density.center + self.density.scale @ end[:-1], float(np.nan_to_num(end[-1], nan=-np.inf))


def precompile_surrogate_proposal(dimension: int) -> None:
    """Compile `SurrogateProposal.propose` for all surrogates of this ``dimension``."""
    proposal = SurrogateProposal(build_placeholder_surrogate(dimension), step_size=1.0)
    proposal.propose(np.zeros(dimension), np.random.default_rng(0), count=0)


def tune_surrogate_proposal(
    density: SurrogateDensity, rng: np.random.Generator, is_test_costly: bool = False
) -> SurrogateProposal | None:
    """Reduce the step size until a pilot run has a high acceptance rate and no divergence; None if none does."""
    dimension, theta = len(density.center), density.center
    for step_size in (
        _STEP_SIZE_COEFFICIENT * dimension**-0.25 * _STEP_SIZE_DECAY ** np.arange(_STEP_SIZE_COUNT)
    ):
        proposal = SurrogateProposal(density, float(step_size))
        acceptance_rates, potentials = np.zeros(0), np.zeros(0)
        for _ in range(_TUNING_CALL_COUNT):
            thetas, _, transitions = proposal.propose(theta, rng, _MAX_TRANSITIONS_PER_CALL)
            theta, potentials = thetas[-1], np.append(potentials, transitions.potential)
            new_rates = np.where(transitions.diverging, -np.inf, transitions.acceptance_rate)
            acceptance_rates = np.append(acceptance_rates, new_rates)
            if acceptance_rates.mean() < _MIN_ACCEPTANCE_RATE:
                break
        else:
            autocorrelation = np.clip(
                np.corrcoef(potentials[1:], potentials[:-1])[0, 1], *_AUTOCORRELATION_RANGE
            )
            target = _COSTLY_TARGET_AUTOCORRELATION if is_test_costly else _TARGET_AUTOCORRELATION
            count = int(np.ceil(np.log(target) / np.log(autocorrelation)))
            return replace(proposal, transitions_per_proposal=min(count, _MAX_TRANSITIONS_PER_PROPOSAL))
    return None

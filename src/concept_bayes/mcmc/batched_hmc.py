"""Blocks of split HMC iterations for a batch of chains, as one compiled loop.

The target is a standard normal times exp(−R). The integrator rotates exactly under the normal and kicks by the
gradient of R (Shahbaba et al., 2014), so a quarter turn gives nearly independent draws where R is small. All chains
have the same integration time, which turns their products into matrix products.

A trajectory with a large energy error is repeated with smaller steps. Its end point is accepted only if the coarse
trajectory back from it fails too, which keeps the chain reversible (Modi, Barnett and Carpenter, 2024).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.linalg.compilation import CompiledFunction, Placement
from concept_bayes.mcmc.adaptation import StepSizeState, update_dual_averaging

MAX_STEP_COUNT = 512
"""The most steps of a coarse trajectory. A longer one is truncated, and reported as NUTS reports its depth."""

MAX_STEP_SIZE = 0.5
"""A larger step can suit the bulk of a posterior, but not its tails, and leaves too few lengths of a trajectory."""

_TARGET_ACCEPTANCE = 0.8
_REFINEMENT = 5
_MAX_COARSE_ERROR = 5.0  # Beyond it, under 1% of the proposals are accepted.
_MAX_ENERGY_ERROR = 1000.0  # NumPyro's threshold for a divergence
_TIME_RANGE = (1.1, 2.1)  # around a quarter turn; a random time avoids resonances
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples cover the range evenly (Weyl, 1916).
_COARSE, _FINE, _REVERSE, _DONE = range(4)

type _Array = jax.Array | np.ndarray
type _ValueAndGradient = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


class HmcRecord(NamedTuple):
    """The state after an iteration, and the iteration's statistics. ``gradient`` has only the leading coordinates."""

    position: _Array
    potential: _Array
    gradient: _Array
    energy: _Array
    acceptance_rate: _Array
    step_count: _Array
    step_size: _Array
    is_divergent: _Array
    hit_nan: _Array
    is_truncated: _Array


class _Point(NamedTuple):
    position: jax.Array
    momentum: jax.Array
    potential: jax.Array
    gradient: jax.Array


class _Attempt(NamedTuple):
    """The progress of each chain within an iteration. ``origin`` is where its next trajectory starts."""

    phase: jax.Array
    origin: _Point
    is_accepted: jax.Array
    coarse_error: jax.Array
    fine_error: jax.Array
    step_count: jax.Array


class BatchedHmc:
    """Runs up to ``batch_size`` chains for up to ``block_length`` iterations in one call.

    Parameters
    ----------
    potential : Partial
        R, as a function of ``(arguments, position)``.
    batch_size, block_length : int
        They fix the shapes, so all calls share one compilation. A chain's draws do not depend on the other chains.
    recorded_size : int
        The number of leading coordinates whose gradient is recorded.
    placement : Placement
        The device and the precision.
    """

    def __init__(
        self, potential: Partial, batch_size: int, block_length: int, recorded_size: int, placement: Placement
    ) -> None:
        self.batch_size, self.block_length, self.placement = batch_size, block_length, placement
        self._run = CompiledFunction(
            Partial(_run_block, potential, np.zeros(recorded_size)), placement=placement
        )

    def run_iterations(
        self,
        arguments: object,
        rngs: Sequence[np.random.Generator],
        positions: Sequence[np.ndarray],
        step_sizes: Sequence[StepSizeState],
        iterations: range,
        time_factor: float,
        is_adapting: bool,
    ) -> tuple[HmcRecord, list[StepSizeState]]:
        """The records, with the axes (iteration, chain), of the start and of each of ``iterations``."""
        blocks, states = list[HmcRecord](), list(step_sizes)
        for start in range(0, max(len(iterations), 1), self.block_length):
            block_iterations = iterations[start : start + self.block_length]
            block, states = self._run_block(
                arguments, rngs, positions, states, block_iterations, time_factor, is_adapting
            )
            blocks.append(HmcRecord(*(array[bool(start) :] for array in block)))
            positions = list(np.asarray(block.position[-1]))
        return blocks[0] if len(blocks) == 1 else HmcRecord(
            *map(np.concatenate, zip(*blocks, strict=True))
        ), states

    def _run_block(
        self,
        arguments: object,
        rngs: Sequence[np.random.Generator],
        positions: Sequence[np.ndarray],
        step_sizes: Sequence[StepSizeState],
        iterations: range,
        time_factor: float,
        is_adapting: bool,
    ) -> tuple[HmcRecord, list[StepSizeState]]:
        dtype, count, chain_count = self.placement.dtype, len(iterations), len(rngs)
        momenta: np.ndarray = np.zeros((self.batch_size, self.block_length + 1, len(positions[0])), dtype)
        thresholds = np.zeros((self.block_length + 1, self.batch_size), dtype)
        for index, rng in enumerate(rngs):
            # A stream for each, so that a short block is the start of a longer one.
            momentum_rng, threshold_rng = rng.spawn(2)
            momentum_rng.standard_normal(dtype=momenta.dtype, out=momenta[index, 1 : count + 1])
            thresholds[1 : count + 1, index] = threshold_rng.standard_exponential(count)
        fractions = _GOLDEN_RATIO * np.arange(iterations.start, iterations.start + self.block_length) % 1
        # A longer mean comes with a wider range, because half a turn only negates a well-whitened direction.
        time_range = _TIME_RANGE[0], time_factor * sum(_TIME_RANGE) - _TIME_RANGE[0]
        times = np.append(0, np.interp(fractions, (0, 1), time_range))
        is_used = np.arange(self.batch_size) < chain_count
        rows = np.arange(self.batch_size) * is_used
        records, states = self._run(
            arguments,
            np.array(positions, dtype)[rows],
            np.array(step_sizes, dtype)[rows].T,
            momenta,
            thresholds,
            np.outer(times, is_used).astype(dtype),
            count,
            is_adapting,
        )
        new_step_sizes = [StepSizeState(*row) for row in states.T.tolist()[:chain_count]]
        return HmcRecord(*(array[: count + 1, :chain_count] for array in records)), new_step_sizes


def _select[Tree](condition: jax.Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(
        lambda a, b: jnp.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b), first, second
    )


def _integrate(
    evaluate: _ValueAndGradient, start: _Point, step_sizes: jax.Array, step_counts: jax.Array
) -> tuple[_Point, jax.Array]:
    """The end of each chain's trajectory, and its energy error. Every chain gets at least one evaluation."""

    def run_step(index: jax.Array, carry: tuple[_Point, jax.Array]) -> tuple[_Point, jax.Array]:
        (position, momentum, _, gradient), kinetic_change = carry
        step = jnp.where(index < step_counts, step_sizes, 0)[:, None]
        cosine, sine, kick = jnp.cos(step), jnp.sin(step), -0.5 * step * gradient
        kicked = momentum + kick
        new_position, rotated = cosine * position + sine * kicked, cosine * kicked - sine * position
        potential, gradient = evaluate(new_position)
        second_kick = -0.5 * step * gradient
        # The rotation conserves its energy exactly, so only the kicks are summed: rounding would bias the total.
        change = (kick * (momentum + 0.5 * kick) + second_kick * (rotated + 0.5 * second_kick)).sum(1)
        return _Point(new_position, rotated + second_kick, potential, gradient), kinetic_change + change

    end, kinetic_change = jax.lax.fori_loop(
        0, jnp.maximum(step_counts.max(), 1), run_step, (start, jnp.zeros_like(start.potential))
    )
    return end, kinetic_change + (end.potential - start.potential)


def _run_iteration(
    evaluate: _ValueAndGradient,
    start: _Point,
    step_sizes: jax.Array,
    step_counts: jax.Array,
    thresholds: jax.Array,
) -> _Attempt:
    """One transition, in a loop over its phases so that the gradient is compiled once. No steps means an evaluation."""

    def run_phase(attempt: _Attempt) -> _Attempt:
        phase = attempt.phase
        factors = jnp.where(phase == _FINE, _REFINEMENT, 1)
        counts = step_counts * factors * (phase != _DONE)
        end, error = _integrate(evaluate, attempt.origin, step_sizes / factors, counts)
        error = jnp.where(step_counts > 0, error, 0)
        has_failed, passes_test = (
            ~(jnp.abs(error) < _MAX_COARSE_ERROR),
            (error <= thresholds) & jnp.isfinite(error),
        )
        is_accepted = ((phase == _COARSE) & ~has_failed & passes_test) | ((phase == _REVERSE) & has_failed)
        needs_reverse = (phase == _FINE) & passes_test
        continues = ((phase == _COARSE) & has_failed) | needs_reverse
        has_moved = needs_reverse | (is_accepted & (phase == _COARSE))
        return _Attempt(
            jnp.where(continues, phase + 1, _DONE),
            _select(has_moved, end._replace(momentum=-end.momentum), attempt.origin),
            attempt.is_accepted | is_accepted,
            jnp.where(phase == _COARSE, error, attempt.coarse_error),
            jnp.where(phase == _FINE, error, attempt.fine_error),
            attempt.step_count + counts,
        )

    zeros, integer_zeros = jnp.zeros_like(start.potential), jnp.zeros_like(step_counts)
    attempt = _Attempt(integer_zeros + _COARSE, start, zeros > 0, zeros, zeros, integer_zeros)
    return jax.lax.while_loop(lambda attempt: (attempt.phase != _DONE).any(), run_phase, attempt)


def _run_block(
    compute_potential: Partial,
    recorded_gradient: jax.Array,
    arguments: object,
    positions: jax.Array,
    step_size_states: jax.Array,
    momenta: jax.Array,
    thresholds: jax.Array,
    times: jax.Array,
    count: jax.Array,
    is_adapting: jax.Array,
) -> tuple[HmcRecord, jax.Array]:
    evaluate = jax.vmap(jax.value_and_grad(partial(compute_potential, arguments)))

    def run_iteration(
        index: jax.Array, carry: tuple[_Point, jax.Array, HmcRecord]
    ) -> tuple[_Point, jax.Array, HmcRecord]:
        point, states, records = carry
        point = point._replace(momentum=momenta[:, index])
        step_sizes = jnp.minimum(jnp.exp(jnp.where(is_adapting, states[0], states[1])), MAX_STEP_SIZE)
        required_counts = jnp.where(times[index] > 0, jnp.maximum(jnp.round(times[index] / step_sizes), 1), 0)
        step_counts = jnp.minimum(required_counts, MAX_STEP_COUNT).astype(np.int32)
        attempt = _run_iteration(evaluate, point, step_sizes, step_counts, thresholds[index])
        acceptance = jnp.exp(-jnp.maximum(jnp.nan_to_num(attempt.coarse_error, nan=jnp.inf), 0))
        # A repeated trajectory costs several others, so it counts as several rejections.
        shortfall = _TARGET_ACCEPTANCE - acceptance + (attempt.step_count > step_counts)
        adapted = update_dual_averaging(jnp.vstack([shortfall, states]))
        states = jnp.where(is_adapting & (index > 0), adapted, states)
        energy = point.potential + 0.5 * (point.position**2 + point.momentum**2).sum(1)
        point = _select(attempt.is_accepted, attempt.origin, point)
        record = HmcRecord(
            point.position,
            point.potential,
            point.gradient[:, : len(recorded_gradient)],
            energy,
            acceptance,
            attempt.step_count,
            step_sizes,
            attempt.fine_error > _MAX_ENERGY_ERROR,
            jnp.isnan(attempt.fine_error),
            required_counts > MAX_STEP_COUNT,
        )
        return point, states, jax.tree.map(lambda rows, row: rows.at[index].set(row), records, record)

    numbers, flags = jnp.zeros_like(times), jnp.zeros(times.shape, bool)
    vectors = (jnp.zeros((*times.shape, size)) for size in (positions.shape[1], len(recorded_gradient)))
    records = HmcRecord(
        next(vectors),
        numbers,
        next(vectors),
        numbers,
        numbers,
        flags.astype(np.int32),
        numbers,
        flags,
        flags,
        flags,
    )
    start = _Point(positions, positions, numbers[0], jnp.zeros_like(positions))
    _, states, records = jax.lax.fori_loop(0, count + 1, run_iteration, (start, step_size_states, records))
    return records, states

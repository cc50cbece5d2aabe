"""NumPyro's NUTS in compiled chunks, so that a run can stop at a wall-clock cap and still give a rate."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import NUTS, init_to_median, init_to_uniform

WARMUP_COUNT = 300
MIN_DRAW_COUNT = 50  # in each chain, for an estimate of the ESS
ASSUMED_MAX_STEPS = 127  # leapfrog steps of each remaining iteration, in a run with too few draws
_MAX_TREE_DEPTHS = (8, 10)  # in and after warm-up, whose first iterations would each take 1,023 steps
_MAX_CHUNK_SIZE = 100
_CHUNK_SECONDS = 0.5
_RECENT_ITERATION_COUNT = 20


class ChainRun(NamedTuple):
    """The draws after warm-up by name, of shape (chain, draw, element), and the cost of the run.

    ``remaining_seconds`` estimates the time that the iterations beyond the cap would have taken.
    """

    draws: dict[str, np.ndarray]
    remaining_seconds: float
    mean_step_count: float


def _initialize_site(site=None, parameter_names=()):
    """Parameters start near their prior medians, and the standardized coefficients near zero."""
    return init_to_median(site) if site["name"] in parameter_names else init_to_uniform(site, radius=0.5)


def run_capped_nuts(
    model, select_outputs, parameter_names, seed, chain_count, draw_count, deadline, is_vectorized
):
    """Run each chain on a thread, or all under ``vmap``, until ``time.perf_counter()`` passes ``deadline``."""
    numpyro.enable_validation(False)
    kernel = NUTS(
        model,
        init_strategy=partial(_initialize_site, parameter_names=parameter_names),
        max_tree_depth=_MAX_TREE_DEPTHS,
        regularize_mass_matrix=False,  # its floor is above the posterior variances under strong data
    )

    def compute_outputs(state):
        constrained = kernel.postprocess_fn((), {})(state.z)
        values = numpyro.handlers.substitute(model, constrained)()(jax.random.fold_in(state.rng_key, 1))
        return select_outputs(values), state.num_steps

    def advance_state(state, iteration_count):
        get_outputs = (
            jax.vmap(compute_outputs)
            if is_vectorized
            else lambda state: jax.tree.map(lambda value: value[None], compute_outputs(state))
        )

        def run_iteration(index, carry):
            state = kernel.sample(carry[0], (), {})
            return state, jax.tree.map(
                lambda rows, row: rows.at[index].set(row), carry[1], get_outputs(state)
            )

        shapes = jax.eval_shape(get_outputs, state)
        buffers = jax.tree.map(lambda each: jnp.zeros((_MAX_CHUNK_SIZE, *each.shape), each.dtype), shapes)
        return jax.lax.fori_loop(0, iteration_count, run_iteration, (state, buffers))

    keys = jax.random.split(jax.random.key(seed), chain_count)
    initialize = jax.jit(lambda key: kernel.init(key, WARMUP_COUNT))
    states = [initialize(keys)] if is_vectorized else [initialize(key) for key in keys]
    advance = jax.jit(advance_state).lower(states[0], 1).compile()
    with ThreadPoolExecutor(len(states)) as executor:
        runs = list(executor.map(partial(_run_chunks, advance, WARMUP_COUNT + draw_count, deadline), states))
    stop = min(len(step_counts) for _, step_counts, _ in runs)
    draws = {
        name: np.concatenate([outputs[name][WARMUP_COUNT:stop] for outputs, _, _ in runs], 1).swapaxes(0, 1)
        for name in runs[0][0]
    }
    remaining_seconds, mean_step_counts = [], []
    for _, step_counts, seconds in runs:
        has_draws = stop >= WARMUP_COUNT + MIN_DRAW_COUNT
        mean_step_counts.append(step_counts[WARMUP_COUNT if has_draws else -_RECENT_ITERATION_COUNT :].mean())
        steps = mean_step_counts[-1] if has_draws else min(mean_step_counts[-1], ASSUMED_MAX_STEPS)
        remaining_seconds.append(
            (WARMUP_COUNT + draw_count - len(step_counts)) * steps * seconds / step_counts.sum()
        )
    return ChainRun(draws, float(np.mean(remaining_seconds)), float(np.mean(mean_step_counts)))


def _run_chunks(advance, iteration_count, deadline, state):
    """The outputs and the leapfrog steps of each iteration, and the seconds that they took."""
    chunks, done_count, chunk_size, start_time = [], 0, 1, time.perf_counter()
    while done_count < iteration_count and (not chunks or time.perf_counter() < deadline):
        chunk_size, chunk_start_time = min(chunk_size, iteration_count - done_count), time.perf_counter()
        state, buffers = advance(state, chunk_size)
        chunks.append(jax.tree.map(lambda rows, size=chunk_size: np.asarray(rows)[:size], buffers))
        done_count += chunk_size
        affordable_size = int(chunk_size * _CHUNK_SECONDS / (time.perf_counter() - chunk_start_time))
        chunk_size = max(1, min(affordable_size, 2 * chunk_size, _MAX_CHUNK_SIZE))
    outputs, step_counts = jax.tree.map(lambda *rows: np.concatenate(rows), *chunks)
    return outputs, step_counts.max(1), time.perf_counter() - start_time

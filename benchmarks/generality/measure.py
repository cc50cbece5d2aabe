"""Measures one side of one model in this process: python -m benchmarks.generality.measure SEED SIDE CAP."""

import json
import os
import sys
import time
from importlib import import_module

import numpy as np

from benchmarks.common import get_device_options, get_peak_gigabytes
from benchmarks.generality import build_model, generate_model
from benchmarks.internals import import_internal

OURS, PEER, FLIPPED_PEER = SIDES = ("ours", "peer", "flipped")
MAX_R_HAT = 1.05  # above it, a run counts as unconverged
_ELEMENT_COUNT = 64  # of each field, at which both sides are compared
_DEFAULT_CHAIN_COUNT, _DRAWS_PER_CHAIN = 4, 1000  # the defaults of cb.sample


def select_elements(size):
    return np.sort(np.random.default_rng(size).permutation(size)[:_ELEMENT_COUNT])


def measure_ours(problem, seed):
    import concept_bayes as cb

    import_module("concept_bayes.sampling")
    start_time = time.perf_counter()
    posterior = cb.sample(build_model(problem), seed=seed, progress=False, **get_device_options())
    record = {
        "status": "finished",
        "seconds": time.perf_counter() - start_time,
        "gigabytes": get_peak_gigabytes(),
    }
    draws = {}
    for name in problem.variable_names:
        values = posterior.draws(name).to_numpy()
        values = values.reshape(*values.shape[:2], -1)
        draws[name] = values[..., select_elements(values.shape[2])]
    diagnosis = posterior.diagnose()
    return (record | summarize_draws(draws)) | {
        "ok": bool(diagnosis.ok),
        "problems": [f"{finding.what} ({finding.where})" for finding in diagnosis.problems],
        "plan": posterior.info["plan"],
    }


def measure_peer(problem, seed, cap_seconds, flips_centering):
    """As many draws in all as ours. On the CPU there is one chain for each core, which minimizes warm-up."""
    import jax.numpy as jnp

    from benchmarks.generality.capped_nuts import MIN_DRAW_COUNT, run_capped_nuts
    from benchmarks.generality.peer import build_peer

    def select_outputs(values):
        flat = {name: jnp.ravel(values[name]) for name in problem.variable_names}
        return {name: each[select_elements(each.size)] for name, each in flat.items()}

    options = get_device_options()
    chain_count = options.get("num_chains", _DEFAULT_CHAIN_COUNT)
    total_count, is_vectorized = (
        chain_count * options.get("num_samples", _DRAWS_PER_CHAIN),
        options.get("device") == "gpu",
    )
    if not is_vectorized:
        chain_count = min(chain_count, max(2, os.cpu_count()))
    draw_count, start_time = total_count // chain_count, time.perf_counter()
    run = run_capped_nuts(
        build_peer(problem, flips_centering),
        select_outputs,
        tuple(problem.parameters),
        seed,
        chain_count,
        draw_count,
        start_time + cap_seconds,
        is_vectorized,
    )
    record = {
        "seconds": time.perf_counter() - start_time + run.remaining_seconds,
        "gigabytes": get_peak_gigabytes(),
        "steps": run.mean_step_count,
    }
    actual_count = next(iter(run.draws.values())).shape[1]
    if actual_count < MIN_DRAW_COUNT:
        return record | {"status": "assumed", "ess": total_count}
    is_capped = actual_count < draw_count
    record |= summarize_draws(
        {name: run.draws[name] for name in problem.variable_names}, is_capped, is_peer=True
    )
    record["ess"] *= draw_count / actual_count
    return record | {"status": "extrapolated" if is_capped else "finished"}


def summarize_draws(draws, is_capped=False, is_peer=False):
    """The least bulk ESS, the largest R-hat, and each element's mean, sd and Monte Carlo error.

    A capped run has noisy estimates, so each variable counts with its lowest decile and not its minimum. An
    unconverged peer is not penalized for the disagreement between its chains.
    """
    compute_convergence = import_internal("compute_convergence")
    stacked = np.concatenate(list(draws.values()), axis=2).astype(float)
    convergence, sds = compute_convergence(stacked), stacked.std((0, 1))
    r_hat, ess = float(np.nan_to_num(convergence.r_hat, nan=np.inf).max()), convergence.ess_bulk
    if is_peer and r_hat > MAX_R_HAT:
        ess = np.fmax(ess, sum(compute_convergence(chain[None]).ess_bulk for chain in stacked))
    ends = np.cumsum([values.shape[2] for values in draws.values()])
    by_variable = {
        name: float(np.quantile(values, 0.1 if is_capped else 0))
        for name, values in zip(draws, np.split(ess, ends[:-1]), strict=True)
    }
    return {
        "ess": min(by_variable.values()),
        "slowest": min(by_variable, key=by_variable.get),
        "r_hat": r_hat,
        "means": stacked.mean((0, 1)).tolist(),
        "sds": sds.tolist(),
        "errors": (sds / np.sqrt(convergence.ess_bulk)).tolist(),
    }


def main(seed, side, cap_seconds):
    problem = generate_model(seed)
    if side == OURS:
        return measure_ours(problem, seed)
    return measure_peer(problem, seed, cap_seconds, side == FLIPPED_PEER)


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))))

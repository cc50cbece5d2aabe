"""Measures one implementation in this process: python -m benchmarks.measure WORKLOAD IMPLEMENTATION SEED."""

import json
import sys
import time
from importlib import import_module

import numpy as np

from benchmarks.common import get_peak_gigabytes
from benchmarks.internals import import_internal
from benchmarks.workloads import WORKLOADS

PRELOADED_MODULES = {
    "concept-bayes": ["concept_bayes.sampling"],
    "NumPyro": ["numpyro.infer"],
    "nutpie": ["pymc", "nutpie"],
    "CUQIpy": ["cuqi"],
    "SciPy": ["scipy.fft", "scipy.sparse.linalg"],
    "sparsax": ["sparsax"],
    "TMB": [],
}
COMPARED_ELEMENT_COUNT = 40  # of each variable, whose means are compared between implementations


def measure_run(workload, implementation, seed):
    """Model construction, compilation and warm-up are timed. Imports and loading the data are not."""
    for module in PRELOADED_MODULES[implementation.split()[0]]:
        import_module(module)
    data = workload.load_data()
    start_time = time.perf_counter()
    result = workload.implementations[implementation](data, seed)
    seconds = time.perf_counter() - start_time
    gigabytes = get_peak_gigabytes()
    metrics = result.compute_metrics()
    if workload.exact_reference:
        statistics = compute_moments(result.get_draws())
    else:
        statistics = summarize_draws(result.get_draws(), workload.has_independent_draws)
    return {"seconds": seconds, "gigabytes": gigabytes} | statistics | metrics


def compute_moments(draws):
    """The mean and the sd of every element."""
    if not draws:
        return {}
    stacked = np.concatenate([values.reshape(*values.shape[:2], -1) for values in draws.values()], axis=2)
    return {"means": stacked.mean((0, 1)).tolist(), "sds": stacked.std((0, 1)).tolist()}


def summarize_draws(draws, are_independent):
    """The least bulk ESS, the largest R-hat, and the means and Monte Carlo errors of a subset of elements."""
    if not draws:
        return {}
    variables = [values.reshape(*values.shape[:2], -1) for values in draws.values()]
    subsets = [values[..., :: max(1, values.shape[2] // COMPARED_ELEMENT_COUNT)] for values in variables]
    compared = np.concatenate(subsets, axis=2).astype(float)
    if are_independent:
        ess = compared_ess = compared.shape[0] * compared.shape[1]
        r_hat = None
    else:
        compute_convergence = import_internal("compute_convergence")
        diagnostics = [compute_convergence(values.astype(float, copy=False)) for values in variables]
        ess = min(np.nanmin(diagnostic.ess_bulk) for diagnostic in diagnostics)
        r_hat = max(np.nanmax(diagnostic.r_hat) for diagnostic in diagnostics)
        compared_ess = compute_convergence(compared).ess_bulk
    errors = compared.std((0, 1)) / np.sqrt(compared_ess)
    return {
        "ess": float(ess),
        "r_hat": r_hat,
        "means": compared.mean((0, 1)).tolist(),
        "errors": errors.tolist(),
    }


if __name__ == "__main__":
    print(json.dumps(measure_run(WORKLOADS[sys.argv[1]], sys.argv[2], int(sys.argv[3]))))

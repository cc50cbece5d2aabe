"""A spline on 50 nodes through up to a million Gaussian rows, with its sd and the noise learned."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.common import CONCEPT_BAYES, Workload, run_concept_bayes

ROW_COUNTS = (100_000, 300_000, 1_000_000)
CHAIN_COUNT, SHORT_DRAW_COUNT, LONG_DRAW_COUNT = 4, 250, 5250


def load_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, max(ROW_COUNTS))
    return x, rng.normal(np.sin(x), 0.3)


def sample_concept_bayes(data, seed, row_count):
    """After the first run has compiled, a short and a long run separate the set-up from the draws."""
    import concept_bayes as cb

    def build_model():
        h = cb.Field("h", cb.Grid(x=(0, 10, 50)))
        return cb.smooth(h) & cb.observe(h.at(x=data[0][:row_count]), data[1][:row_count])

    def time_run(draw_count):
        start_time = time.perf_counter()
        cb.sample(build_model(), num_samples=draw_count, num_chains=CHAIN_COUNT, seed=seed, progress=False)
        return time.perf_counter() - start_time

    def split_time():
        short_seconds, long_seconds = time_run(SHORT_DRAW_COUNT), time_run(LONG_DRAW_COUNT)
        iteration_seconds = (long_seconds - short_seconds) / (LONG_DRAW_COUNT - SHORT_DRAW_COUNT)
        return {
            "setup_seconds": short_seconds - SHORT_DRAW_COUNT * iteration_seconds,
            "ms_a_draw": 1e3 * iteration_seconds / CHAIN_COUNT,
        }

    result = run_concept_bayes(build_model(), seed, ["h_smooth_sd", "obs_sd", "h"])
    return replace(result, compute_metrics=lambda: split_time() | result.compute_metrics())


WORKLOADS = {
    "rows": Workload(
        load_data,
        {f"{CONCEPT_BAYES} {count}": partial(sample_concept_bayes, row_count=count) for count in ROW_COUNTS},
        "a set-up that is linear in the rows, and a cost for each draw that does not depend on them",
    )
}

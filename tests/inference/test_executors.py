import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from runs import (
    X,
    Y,
    assert_identical,
    build_count_model,
    build_dense_model,
    build_exact_model,
    build_learned_noise_model,
    run_python,
    sample,
)
from threadpoolctl import threadpool_info

import concept_bayes as cb
from concept_bayes.inference.executors import WorkerPool
from concept_bayes.inference.runner import DrawCollector
from concept_bayes.inference.threads import limit_blas_threads


def build_model_with_lambda():
    h = cb.Field("h", cb.Grid(x=(0, 1, 12)))
    return cb.near(h, 0, sd=1) & cb.observe(cb.apply(lambda h: h + 0.1 * h**3, h.at(x=X)), Y, sd=0.3)


@pytest.mark.parametrize("build", [build_exact_model, build_learned_noise_model, build_count_model])
def test_thread_pool_gives_local_draws_and_stays_open(build):
    with ThreadPoolExecutor(3) as pool:
        assert_identical(sample(build(), num_samples=120, executor=pool), sample(build(), num_samples=120))
        assert pool.submit(abs, -1).result() == 1


@pytest.mark.slow
def test_spawned_process_gives_local_draws_and_ranks(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = sample(build_model_with_lambda(), num_samples=60, executor=pool, checkpoint=tmp_path)
        ranks = cb.calibrate(build_dense_model(), 20, num_samples=20, progress=False, executor=pool).ranks
    assert_identical(remote, sample(build_model_with_lambda(), num_samples=60))
    pd.testing.assert_frame_equal(
        ranks, cb.calibrate(build_dense_model(), 20, num_samples=20, progress=False).ranks
    )


@pytest.mark.slow
def test_default_start_method_works_after_jax_has_started():
    code = """
from concurrent.futures import ProcessPoolExecutor
local = runs.sample(runs.build_learned_noise_model())
with ProcessPoolExecutor(1) as pool:
    runs.assert_identical(runs.sample(runs.build_learned_noise_model(), executor=pool), local)
"""
    process = run_python(code)
    assert (process.returncode, process.stderr) == (0, "")


def test_worker_builds_job_once():
    def build():
        token = os.urandom(8)
        return lambda task: token

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        WorkerPool(pool, build) as worker_pool,
    ):
        assert len(set(worker_pool.map(range(5))) - {worker_pool.job(0)}) == 1


@pytest.mark.slow
def test_dask_cluster_gives_local_draws_after_losing_worker(monkeypatch):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    settings = {"num_samples": 1500, "num_chains": 4}
    local, add, block_numbers = (
        sample(build_learned_noise_model(), **settings),
        DrawCollector.add_block,
        iter(range(1000)),
    )
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        before = set(client.run(os.getpid).values())

        def add_and_kill(*arguments):
            if next(block_numbers) == 6:
                busiest = max(client.processing().items(), key=lambda item: len(item[1]))[0]
                os.kill(client.run(os.getpid)[busiest], 9)
            add(*arguments)

        monkeypatch.setattr(DrawCollector, "add_block", add_and_kill)
        remote = sample(build_learned_noise_model(), executor=client.get_executor(), **settings)
        assert len(before - set(client.run(os.getpid).values())) == 1
    assert_identical(remote, local)


def test_sample_rejects_invalid_executor_and_unpicklable_model():
    with pytest.raises(TypeError, match="get_executor"):
        sample(build_exact_model(), executor="tcp://127.0.0.1:8786")
    h, lock = cb.Field("h", cb.Grid(x=2)), threading.Lock()
    model = cb.near(h, 0, sd=1) & cb.observe(cb.apply(lambda h: h + lock.locked(), h), [0, 1], sd=1)
    with ProcessPoolExecutor(1) as pool, pytest.raises(TypeError, match="cannot be sent"):
        sample(model, executor=pool)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_draws_are_independent_of_core_count(tmp_path):
    code = """
for name in ("build_dense_model", "build_count_model"):
    np.savez(f"{sys.argv[1]}/{name}", **runs.get_arrays(runs.sample(getattr(runs, name)(), num_samples=60)))
"""
    process = run_python(code, tmp_path, before="os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})")
    assert not process.returncode, process.stderr
    for build in (build_dense_model, build_count_model):
        with np.load(tmp_path / f"{build.__name__}.npz") as single_core:
            assert_identical(dict(single_core), sample(build(), num_samples=60))


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_concurrent_runs_give_draws_of_separate_runs():
    models, before = (
        [build_dense_model(), build_learned_noise_model(), build_count_model(), build_dense_model()],
        get_blas_thread_counts(),
    )
    with ThreadPoolExecutor(len(models)) as pool:
        together = list(pool.map(lambda model: sample(model, num_samples=100), models))
    assert get_blas_thread_counts() == before
    for model, post in zip(models, together, strict=True):
        assert_identical(post, sample(model, num_samples=100))


def test_blas_limit_lasts_until_last_thread_exits():
    before, first, second = get_blas_thread_counts(), limit_blas_threads(), limit_blas_threads()
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert get_blas_thread_counts() <= {1}
        other.submit(second.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == before
        with limit_blas_threads():
            assert get_blas_thread_counts() <= {1}

"""Runs the chains side by side, and collects their blocks into a `Run`."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import reduce

import jax
import numpy as np
from jax.tree_util import Partial

from concept_bayes.inference.driver import BlockRunner, ChainSnapshot, DrawRecords, Moments
from concept_bayes.inference.executors import WorkerPool
from concept_bayes.inference.options import SamplingOptions, merge_kept_indices
from concept_bayes.inference.run import Run
from concept_bayes.inference.threads import get_core_count
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.progress import report_draws, report_progress

# An ESS is noisy, so each extension aims above the target. A small one is noisier, so the factor is bounded.
_ESS_MARGIN, _MIN_GROWTH, _MAX_GROWTH = 1.15, 1.25, 5


class CheckpointStore:
    """Where a run reads the blocks of an earlier call and writes its own. This base class stores nothing."""

    def read_snapshots(self, chain_count: int) -> list[ChainSnapshot]:
        """The latest snapshot of each chain."""
        return [ChainSnapshot(index) for index in range(chain_count)]

    def validate_signature(self, signature: str) -> None:
        """Refuse to continue chains that a `BlockRunner` with another signature began."""

    def get_planned_length(self) -> int:
        """The draws in each chain that the stored run was to reach."""
        return 0

    def select_kept_indices(self, requested: np.ndarray, draw_count: int) -> np.ndarray:
        """The draws whose fields to keep: ``requested``, as far as the ``draw_count`` stored draws allow."""
        return requested

    def read_blocks(self) -> Iterator[tuple[int, DrawRecords]]:
        """The chain index and the records of each stored block."""
        return iter(())

    def write_block(self, snapshot: ChainSnapshot, records: DrawRecords) -> None:
        """Store a block that has just ended."""


def run_chains(
    ir: ModelIR,
    options: SamplingOptions,
    store: CheckpointStore | None = None,
    executor: Executor | None = None,
    compute_min_ess: Callable[[Run], float] | None = None,
) -> Run:
    """Plan and sample, on ``executor`` or with one thread per core, continuing from what ``store`` holds.

    With ``options.target_ess``, the run grows by whole blocks until ``compute_min_ess`` of it reaches that value.
    """
    start_time, store = time.perf_counter(), store or CheckpointStore()
    options.select_kept_indices(ir)  # refuses a run that needs too much memory
    snapshots, max_length = store.read_snapshots(options.num_chains), options.compute_max_length(ir)
    with WorkerPool(executor, BlockRunner, ir, replace(options, num_samples=max_length)) as pool:
        runner = pool.job
        store.validate_signature(runner.signature)
        is_gil_bound = runner.sampler.parameterization.is_gil_bound
        pool.thread_count = 1 if is_gil_bound else min(get_core_count(), options.num_chains)
        options = _round_length(runner, max(options.num_samples, store.get_planned_length()))
        stored_count = max(snapshot.iteration for snapshot in snapshots) - runner.warmup_count
        kept_indices = store.select_kept_indices(options.select_kept_indices(ir), stored_count)
        collector = DrawCollector(runner, options, kept_indices)
        for chain_index, records in store.read_blocks():
            collector.add_block(chain_index, records)
        report_progress("compiling")
        while True:
            _run_blocks(pool, snapshots, collector, store)
            run = collector.build_run(snapshots, time.perf_counter() - start_time)
            if options.target_ess is None or compute_min_ess is None:
                return run
            report_progress("estimating the ESS")
            if (ess := compute_min_ess(run)) >= options.target_ess:
                return run
            if (length := options.num_samples) == max_length:
                problem = (
                    f"The least effective sample size is {ess:,.0f}, below target_ess={options.target_ess:g}, at the "
                    f"limit of {length:,} draws in each chain. Raise num_samples= and num_warmup=."
                )
                return replace(run, info=run.info | {"problems": [*run.info.get("problems", ()), problem]})
            del run  # so that each array is freed as soon as it has been copied
            growth = np.clip(_ESS_MARGIN * options.target_ess / max(ess, 1), _MIN_GROWTH, _MAX_GROWTH)
            options = _round_length(runner, math.ceil(growth * length))
            requested = merge_kept_indices(collector.kept_indices, options.select_kept_indices(ir), length)
            collector.extend(options, store.select_kept_indices(requested, length))


def _round_length(runner: BlockRunner, length: int) -> SamplingOptions:
    """The options of a run that ends at the first block boundary from ``length`` on, or at the runner's limit."""
    while length < runner.options.num_samples and not runner.is_block_boundary(
        ChainSnapshot(0, runner.warmup_count + length)
    ):
        length += 1
    return replace(runner.options, num_samples=min(length, runner.options.num_samples))


def _run_blocks(
    pool: WorkerPool[BlockRunner],
    snapshots: list[ChainSnapshot],
    collector: DrawCollector,
    store: CheckpointStore,
) -> None:
    """Advance ``snapshots`` in place, until ``collector`` is full."""
    runner = pool.job
    stop = runner.warmup_count + collector.options.num_samples

    batch_size = runner.sampler.kernel.batch_size

    def submit_next_block(batch_index: int) -> None:
        """After an interruption, some chains of a batch may be a block behind the others."""
        batch = snapshots[batch_index * batch_size : (batch_index + 1) * batch_size]
        if (iteration := min(snapshot.iteration for snapshot in batch)) < stop:
            due = [snapshot for snapshot in batch if snapshot.iteration == iteration]
            pool.submit(
                batch_index, [runner.build_task(snapshot, collector.kept_indices) for snapshot in due]
            )

    report_draws(sum(snapshot.iteration for snapshot in snapshots), stop * len(snapshots))
    for batch_index in range(math.ceil(len(snapshots) / batch_size)):
        submit_next_block(batch_index)
    for batch_index, results in pool.iterate_results():
        for snapshot, _ in results:
            snapshots[snapshot.chain_index] = snapshot
        submit_next_block(batch_index)
        for snapshot, records in results:
            if runner.is_block_boundary(snapshot):
                store.write_block(snapshot, records)
            collector.add_block(snapshot.chain_index, records)
        iterations = [each.iteration for each in snapshots]
        report_progress("warming up" if max(iterations) < runner.warmup_count else "sampling")
        report_draws(sum(iterations), stop * len(snapshots))


class DrawCollector:
    """Copies each block of draws into arrays of the size that ``options`` asks for."""

    def __init__(self, runner: BlockRunner, options: SamplingOptions, kept_indices: np.ndarray) -> None:
        self._runner, self.options, self.kept_indices = runner, options, kept_indices
        self._arrays: DrawRecords = {}

    def extend(self, options: SamplingOptions, kept_indices: np.ndarray) -> None:
        """Make room for a longer run, and drop the fields that are not among its ``kept_indices``."""
        kept_rows = np.flatnonzero(np.isin(self.kept_indices, kept_indices))
        for key, values in self._arrays.items():
            is_field = key.startswith("fields/")
            length = len(kept_indices) if is_field else options.num_samples
            self._arrays[key] = np.empty((len(values), length, *values.shape[2:]), values.dtype)
            for source, destination in zip(values, self._arrays[key], strict=True):
                rows = source[kept_rows] if is_field else source
                destination[: len(rows)] = rows
        self.options, self.kept_indices = options, kept_indices

    def add_block(self, chain_index: int, records: DrawRecords) -> None:
        if not records:
            return
        options, kept_indices = self.options, self.kept_indices
        # A stored block may hold fields that this run does not keep.
        positions = kept_indices.searchsorted(records["kept_indices"]).clip(max=len(kept_indices) - 1)
        is_kept = kept_indices[positions] == records["kept_indices"]
        kept_rows = slice(None) if is_kept.all() else is_kept
        for key, values in records.items():
            if key in ("draw_indices", "kept_indices"):
                continue
            is_field = key.startswith("fields/")
            if key not in self._arrays:
                length = len(kept_indices) if is_field else options.num_samples
                self._arrays[key] = np.empty((options.num_chains, length, *values.shape[1:]), values.dtype)
            if is_field:
                self._arrays[key][chain_index, positions[kept_rows]] = values[kept_rows]
            else:
                self._arrays[key][chain_index, records["draw_indices"]] = values

    def build_run(self, snapshots: list[ChainSnapshot], seconds: float) -> Run:
        ir, space = self._runner.ir, self._runner.ir.parameter_space
        moments = reduce(Moments.merge, (snapshot.moments for snapshot in snapshots))
        means = ir.layout.unstack_fields(moments.mean)
        sds = ir.layout.unstack_fields(np.sqrt(moments.squared_deviations / max(moments.draw_count - 1, 1)))
        constrain = CompiledFunction(Partial(_constrain_thetas, space.to_jax_function()))
        params = constrain(self._arrays["thetas"]) if space.size else {}
        return Run(
            params={param.name: params[param.name] for param in space.params},
            fields=self._get_group("fields/"),
            kept_indices=self.kept_indices,
            moments={name: (means[name], sds[name]) for name in ir.output_fields},
            labels=self._get_group("labels/"),
            branch_probabilities=self._get_group("branch_probabilities/"),
            stats=self._get_group("stats/"),
            info=self._build_info(seconds),
        )

    def _get_group(self, prefix: str) -> DrawRecords:
        return {
            key.removeprefix(prefix): values for key, values in self._arrays.items() if key.startswith(prefix)
        }

    def _build_info(self, seconds: float) -> dict[str, object]:
        sampler, options, kept_count = self._runner.sampler, self.options, len(self.kept_indices)
        is_prior = options.method == "prior"
        note = (
            f"The fields of {kept_count} of each chain's {options.num_samples} draws are kept; "
            "means and sds use all."
        )
        return options.to_json() | {
            "num_warmup": self._runner.warmup_count,
            "keep": kept_count,
            "plan": sampler.plan.to_json(),
            "moves": sampler.plan.describe_moves() + " from the prior" * is_prior,
            "algebra": sampler.parameterization.algebra,
            "seconds": seconds,
            "independent": sampler.is_independent,
            "exact_probabilities": sampler.is_independent and not is_prior,
            "prior": is_prior,
            "notes": [note] * (kept_count < options.num_samples),
            **sampler.info,
        }


def _constrain_thetas(constrain: Partial, thetas: jax.Array) -> dict[str, jax.Array]:
    return jax.vmap(jax.vmap(constrain))(thetas)[0]

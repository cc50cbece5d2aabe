"""The driver: advances a batch of chains by one block, as a pure function of their snapshots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from concept_bayes.approximation.errors import translate_numerical_errors
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.planner import build_sampler
from concept_bayes.inference.sampler import Draws
from concept_bayes.inference.statistics import stack_step_statistics
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.mcmc.kernel import StepInfo
from concept_bayes.model.evaluation import evaluate_expression

type DrawRecords = dict[str, np.ndarray]
"""The draws of one block, under keys such as "fields/h", "labels/object" and "stats/lp".

"draw_indices" holds the indices of the draws, and "kept_indices" those of the draws whose fields are present.
"""

_MAX_BLOCK_ENTRIES = 2**21  # 16 MB of fields
_SLOW_BLOCK_LENGTH, _FAST_BLOCK_LENGTH = 50, 250  # Either takes about a second, which a crash may lose.
_CHAIN_STREAM = 100  # The pilot fit and the evidence use smaller stream numbers.


class Moments(NamedTuple):
    """The mean of each stacked field value over ``draw_count`` draws, and the sum of squared deviations from it."""

    draw_count: int = 0
    mean: np.ndarray = np.zeros(1)
    squared_deviations: np.ndarray = np.zeros(1)

    @classmethod
    def from_draws(cls, fields: np.ndarray) -> Moments:
        mean = fields.mean(0)
        deviations = fields - mean
        return cls(len(fields), mean, np.einsum("ij,ij->j", deviations, deviations))

    def merge(self, other: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque (1979)."""
        count, difference = self.draw_count + other.draw_count, other.mean - self.mean
        fraction = other.draw_count / count
        between = self.draw_count * fraction * difference**2
        return Moments(
            count,
            self.mean + fraction * difference,
            self.squared_deviations + other.squared_deviations + between,
        )


@dataclass(frozen=True, eq=False)
class ChainSnapshot:
    """A chain after ``iteration`` iterations, warm-up included. ``leaves`` are those of its state and tuning."""

    chain_index: int
    iteration: int = 0
    leaves: tuple[np.ndarray, ...] = ()
    moments: Moments = Moments()  # noqa: RUF009  an immutable tuple


class BlockTask(NamedTuple):
    """``kept_indices`` are the draws of the next block whose fields are stored."""

    snapshot: ChainSnapshot
    kept_indices: np.ndarray


class BlockRunner:
    """Plans a run, and then runs its blocks. Equal arguments give an equal instance in any process.

    Blocks end at fixed iterations, and each has random streams of its own, so no draw depends on the executor,
    on an interruption, or on the length of the run.
    """

    def __init__(self, ir: ModelIR, options: SamplingOptions) -> None:
        self.ir, self.options, self.sampler = ir, options, build_sampler(ir, options)
        sampler = self.sampler
        is_default = options.num_warmup is None or sampler.is_independent
        self.warmup_count = sampler.warmup_count if is_default else options.num_warmup or 0
        self.iteration_count = self.warmup_count + options.num_samples
        is_fast = sampler.is_independent or sampler.parameterization.is_gil_bound
        max_length = _FAST_BLOCK_LENGTH if is_fast else _SLOW_BLOCK_LENGTH
        self._block_length = max(1, min(_MAX_BLOCK_ENTRIES // ir.layout.size, max_length))
        self._tree_structure: jax.tree_util.PyTreeDef | None = None

    @property
    def signature(self) -> str:
        """Two runners with the same options and signature can continue each other's chains."""
        plan = self.sampler.plan
        return (
            f"{plan.solver}, {plan.parameterization}, [{', '.join(plan.kernels)}], "
            f"{self.warmup_count} warm-up iterations, blocks of {self._block_length}"
        )

    def build_task(self, snapshot: ChainSnapshot, kept_indices: np.ndarray) -> BlockTask:
        first = snapshot.iteration - self.warmup_count
        return BlockTask(
            snapshot, kept_indices[slice(*kept_indices.searchsorted([first, first + self._block_length]))]
        )

    def is_block_boundary(self, snapshot: ChainSnapshot) -> bool:
        """Whether a longer run would also end a block at ``snapshot``."""
        return max(snapshot.iteration - self.warmup_count, 0) % self._block_length == 0

    def __call__(self, tasks: Sequence[BlockTask]) -> list[tuple[ChainSnapshot, DrawRecords]]:
        """Run the next block of up to ``kernel.batch_size`` chains, which are all at one iteration."""
        kernel, first = self.sampler.kernel, tasks[0].snapshot.iteration
        kernel_rngs, draw_rngs = zip(*(self._create_generators(task.snapshot) for task in tasks), strict=True)
        with translate_numerical_errors(self.ir):
            chains = (
                self._restore_chain(task.snapshot) if first else self._initialize_chain(rng)
                for task, rng in zip(tasks, kernel_rngs, strict=True)
            )
            states, tunings = zip(*chains, strict=True)
            if first < self.warmup_count:
                stop = min(first + self._block_length, self.warmup_count)
                ends = kernel.run_batch_warmup(
                    kernel_rngs, states, tunings, range(first, stop), self.warmup_count
                )
                return [
                    (self._advance_snapshot(task.snapshot, stop, *end), {})
                    for task, end in zip(tasks, ends, strict=True)
                ]
            iterations, results = range(first, min(first + self._block_length, self.iteration_count)), []
            batch = kernel.run_batch_steps(kernel_rngs, states, tunings, iterations)
            for task, rng, state, tuning, steps in zip(tasks, draw_rngs, states, tunings, batch, strict=True):
                state, draws = self._complete_draws(rng, state, steps, len(iterations))
                self.ir.clear_absent_fields(draws.fields, draws.labels)
                snapshot = self._advance_snapshot(task.snapshot, iterations.stop, state, tuning)
                snapshot = replace(snapshot, moments=snapshot.moments.merge(Moments.from_draws(draws.fields)))
                results.append(
                    (snapshot, self._build_records(draws, first - self.warmup_count, task.kept_indices))
                )
        return results

    def _advance_snapshot(
        self, snapshot: ChainSnapshot, iteration: int, state: object, tuning: object
    ) -> ChainSnapshot:
        leaves = jax.tree.leaves((self.sampler.parameterization.strip_state(state), tuning))
        return replace(snapshot, iteration=iteration, leaves=tuple(map(np.array, leaves)))

    def _create_generators(self, snapshot: ChainSnapshot) -> list[np.random.Generator]:
        key = _CHAIN_STREAM, snapshot.chain_index, snapshot.iteration
        return np.random.default_rng(np.random.SeedSequence(self.options.seed, spawn_key=key)).spawn(2)

    def _initialize_chain(self, rng: np.random.Generator) -> tuple[object, object]:
        parameterization = self.sampler.parameterization
        state, tuning = self.sampler.kernel.initialize(rng, parameterization.draw_initial_state(rng))
        self._tree_structure = jax.tree.structure((parameterization.strip_state(state), tuning))
        return state, tuning

    def _restore_chain(self, snapshot: ChainSnapshot) -> tuple[object, object]:
        if self._tree_structure is None:  # This process resumes a run, and has started no chain.
            self._initialize_chain(self._create_generators(ChainSnapshot(snapshot.chain_index))[0])
        leaves = [leaf if leaf.ndim else leaf.item() for leaf in snapshot.leaves]
        return jax.tree.unflatten(self._tree_structure, leaves)

    def _complete_draws(
        self,
        draw_rng: np.random.Generator,
        state: object,
        steps: Iterator[tuple[object, StepInfo]],
        count: int,
    ) -> tuple[object, Draws]:
        """Consume the kernel's ``steps``, and return the last state with the draws."""
        parameterization, infos = self.sampler.parameterization, list[StepInfo]()
        if self.sampler.is_independent:
            # A whole block is drawn and then cut, so that a short run is the start of a longer one.
            length = count if self.options.method == "prior" else self._block_length
            *arrays, stats = parameterization.build_draws(draw_rng, iter(()), length)
            thetas, fields, labels, probabilities = (array[:count] for array in arrays)
            return state, Draws(
                thetas, fields, labels, probabilities, {k: v[:count] for k, v in stats.items()}
            )

        def iterate_states() -> Iterator[object]:
            nonlocal state
            for state, info in steps:
                infos.append(info)
                yield state

        draws = parameterization.build_draws(draw_rng, iterate_states(), count)
        for row, info in zip(draws.branch_probabilities, infos, strict=True):
            if info.branch_probabilities:
                row[:] = np.mean(info.branch_probabilities, 0)
        stats = draws.stats | stack_step_statistics(infos)
        if "lp" not in stats:  # The state is a bare position, so only its trajectory has the density.
            stats["lp"] = -np.array([info.trajectory.potential for info in infos if info.trajectory], float)
        return state, draws._replace(stats=stats)

    def _build_records(self, draws: Draws, first_index: int, kept_indices: np.ndarray) -> DrawRecords:
        ir, count = self.ir, len(draws.fields)
        fields = ir.layout.unstack_fields(draws.fields)
        kept_rows = slice(None) if len(kept_indices) == count else kept_indices - first_index
        records = {
            "thetas": draws.thetas,
            "draw_indices": first_index + np.arange(count),
            "kept_indices": kept_indices,
        }
        records |= {f"fields/{name}": fields[name][kept_rows] for name in ir.output_fields}
        records |= {f"stats/{name}": values for name, values in draws.stats.items()}
        probabilities = np.split(draws.branch_probabilities, ir.logic.branch_offsets[1:-1], axis=1)
        for index, node in enumerate(ir.logic.or_nodes):
            records[f"labels/{node.name}"] = draws.labels[:, index]
            records[f"branch_probabilities/{node.name}"] = probabilities[index]
        for name, fuzzy_or in ir.fuzzy_ors.items():
            distances = [
                evaluate_expression(distance, fields, count) for distance in fuzzy_or.square_distances
            ]
            records[f"labels/{name}"] = nearest = np.argmin(distances, axis=0)
            records[f"branch_probabilities/{name}"] = np.eye(len(distances))[nearest]
        return records

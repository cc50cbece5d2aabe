"""Kriging: draws of a field on Points at new points, under the kernel of each draw's configuration."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from concept_bayes.lowering.logic import OrGraph
from concept_bayes.model.concepts.kernels import KernelConcept
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.field import FieldExtension
from concept_bayes.results.conditional import KernelConditional, estimate_conditioning_flops

MAX_JOINT_POINTS = 10_000  # their covariance takes 800 MB
_MAX_ALWAYS_JOINT_POINTS = 64  # joint draws are cheap up to here, and make tables agree with draws()

# The budgets of a pointwise table, in floating-point operations and in stored values, and the minimum of draws.
_TABLE_FLOP_BUDGET = 4e10
_TABLE_VALUE_BUDGET = 2**26
_MIN_TABLE_DRAWS = 400

type DrawReader = Callable[[str], np.ndarray]
"""Maps the name of a field, parameter or OR to its values, with one row for each draw."""


def derive_rng(seed: object, *purpose: str) -> np.random.Generator:
    """Create a generator that depends only on a run's seed and on the strings that name its purpose."""
    return np.random.default_rng(list(hashlib.sha256(repr((seed, purpose)).encode()).digest()))


def count_leaves(
    logic: OrGraph, leaf_indices: list[int], read_draws: DrawReader, draw_count: int
) -> np.ndarray:
    """Count the occurrences of some leaves in the configuration of each draw."""
    labels = [np.zeros((draw_count, 0), int), *(read_draws(node.name) for node in logic.or_nodes)]
    configurations, inverse = np.unique(np.column_stack(labels), axis=0, return_inverse=True)
    return np.array([logic.count_leaves(row)[leaf_indices] for row in configurations])[inverse]


class Kriging:
    """Draws several extensions of one field together.

    Unless ``is_joint``, each point has its exact marginal distribution, but their dependence is not the posterior's.
    """

    def __init__(self, logic: OrGraph, extensions: Sequence[FieldExtension], is_joint: bool = True) -> None:
        self.logic, self.base = logic, extensions[0].base
        self.extensions = sorted(extensions, key=lambda extension: extension.name)
        self.kernels = {
            leaf_index: leaf
            for leaf_index, leaf in enumerate(logic.leaves)
            if isinstance(leaf, KernelConcept) and self.base.name in leaf.fields
        }
        if not self.kernels:
            raise self._build_kernel_error("no kernel concept")
        for kernel in self.kernels.values():
            check_extendable(kernel, self.base.name)
        positions = np.vstack([extension.domain.get_positions() for extension in self.extensions])
        self.points, self._point_indices = np.unique(positions, axis=0, return_inverse=True)
        self.is_joint = is_joint or len(self.points) <= _MAX_ALWAYS_JOINT_POINTS
        if self.is_joint and len(self.points) > MAX_JOINT_POINTS:
            raise ValueError(
                f"Joint draws are limited to {MAX_JOINT_POINTS:,} new points, not {len(self.points):,}. "
                "Use table() with pointwise intervals, or put the field on a Grid."
            )

    def select_table_draws(self, draw_count: int) -> np.ndarray:
        """Select the draws for a table: all, or evenly spaced ones, which repeat to reuse their factors."""
        row_count = distinct_count = min(
            draw_count, max(_MIN_TABLE_DRAWS, _TABLE_VALUE_BUDGET // len(self.points))
        )
        point = self.points[:1]
        if not self.is_joint and any(
            kernel.build_correlation(point, point).params for kernel in self.kernels.values()
        ):
            flops = estimate_conditioning_flops(self.base.size, len(self.points))
            distinct_count = min(row_count, max(_MIN_TABLE_DRAWS, int(_TABLE_FLOP_BUDGET / flops)))
        return np.repeat(
            np.arange(distinct_count) * draw_count // distinct_count, row_count // distinct_count
        )

    def draw_extensions(self, read_draws: DrawReader, beta: float, seed: object) -> dict[str, np.ndarray]:
        """Draw the values of each extension, with one row for each draw of the base field."""
        base_values, base_positions = read_draws(self.base.name), self.base.domain.get_positions()
        rng = derive_rng(seed, *(extension.name for extension in self.extensions))
        values = np.empty((len(base_values), len(self.points)))
        all_multiplicities = self._count_kernels(read_draws, len(base_values))
        for kernel, multiplicities in zip(self.kernels.values(), all_multiplicities.T, strict=True):
            if not len(rows := np.flatnonzero(multiplicities)):
                continue
            params = {name: read_draws(name)[rows] for name in kernel.params}
            mean = (
                0.0
                if kernel.template is None
                else evaluate_expression(kernel.template, params, len(rows))[:, None]
            )
            sds = (
                beta * multiplicities[rows] * evaluate_expression(kernel.precision, params, len(rows))
            ) ** -0.5
            conditional = KernelConditional(kernel, base_positions, self.points, params, len(rows))
            values[rows] = mean + conditional.draw_values(base_values[rows] - mean, sds, self.is_joint, rng)
        offsets = np.cumsum([extension.size for extension in self.extensions])[:-1]
        pairs = zip(self.extensions, np.split(self._point_indices, offsets), strict=True)
        return {extension.name: values[:, indices] for extension, indices in pairs}

    def _count_kernels(self, read_draws: DrawReader, draw_count: int) -> np.ndarray:
        """Return the multiplicity of each kernel in each draw's configuration, which must have exactly one."""
        multiplicities = count_leaves(self.logic, list(self.kernels), read_draws, draw_count)
        kernel_counts = (multiplicities > 0).sum(1)
        if kernel_counts.min() == 0:
            raise self._build_kernel_error("no kernel concept in some branch")
        if kernel_counts.max() > 1:
            raise self._build_kernel_error(
                "several kernel concepts joined by AND (to add kernels, add fields)"
            )
        return multiplicities

    def _build_kernel_error(self, problem: str) -> ValueError:
        return ValueError(
            f"The field {self.base.name!r} has {problem}, so it has no values at new points. Give it one rbf(), "
            "matern() or kernel() in every branch, or include the new points in its Points."
        )


def check_extendable(kernel: QuadraticConcept, field_name: str) -> None:
    """Refuse a concept that does not define a Gaussian process for the field at all positions."""
    selection = kernel.e.node_selection
    if selection is None or kernel.e.offset is not None or len(selection[1]) < selection[0].size:
        raise ValueError(
            f"{kernel.kind}() acts on {kernel.e!r}, so it does not determine {field_name!r} at new points. "
            "Apply it to the whole field, and add other terms where the field is observed."
        )
    if kernel.template is not None and (kernel.template.shape or kernel.template.fields):
        raise ValueError(
            f"The template of {kernel.kind}() on {field_name!r} is not one number, so it is unknown at new points. "
            "Use a scalar template, and add the trend where the field is observed, such as by linear()."
        )

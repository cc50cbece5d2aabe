"""The check that a grid or a mesh is fine enough for a kernel, where the field is evaluated between its nodes.

At the nodes a kernel is exact at any length. Between them the field is interpolated linearly, which retains a
fraction (1 + ρ)/2 of the variance at a midpoint, for a correlation ρ between neighboring nodes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from concept_bayes.domains import Axis, get_lattice
from concept_bayes.domains.mesh import Mesh
from concept_bayes.lowering.logic import OrGraph
from concept_bayes.model.concept import DataConcept
from concept_bayes.model.concepts.kernels import KernelConcept
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.field import find_linear_subexpressions
from concept_bayes.model.likelihoods.point_process import PointProcessData

MIN_CORRELATION = 0.6
"""The lowest accepted correlation between neighboring nodes: a midpoint then retains 80% of the variance."""

_ADVISED_CORRELATION = 0.9  # the advised step retains 95% of the variance
_STEP_DIVISORS = np.array([1, 2, 4, 5, 10, 20, 50, 100, 1000, 10_000, 100_000])  # these give round steps
_DRAW_COUNT = 200  # evenly spaced draws at which a learned kernel is checked

type Interpolations = set[tuple[str, str]]
"""The (field name, axis name) pairs along which a field is evaluated between nodes."""

type DrawReader = Callable[[str], np.ndarray]
"""Maps the name of a parameter or an OR to its draws, one in each row."""


class UnresolvedKernel(NamedTuple):
    """A kernel that a grid cannot represent: the description of the failure, the field's name, and the advice."""

    cause: str
    field_name: str
    cure: str


def get_data_interpolations(data_sets: Iterable[DataConcept]) -> Interpolations:
    """The axes along which ``data_sets`` evaluate each field between its nodes."""
    interpolations: Interpolations = set()
    for data in data_sets:
        interpolations.update(*(expression.interpolations for expression in data.expressions))
        if isinstance(data, PointProcessData) and (data.matrix.data % 1).any():
            interpolations |= {
                (name, axis) for name, field in data.e.fields.items() for axis in field.domain.dims
            }
    return interpolations


def check_resolution(
    logic: OrGraph, interpolations: Interpolations, read_draws: DrawReader | None = None
) -> None:
    """Raise ValueError for the first result of `find_unresolved_kernels`."""
    for cause, field_name, cure in find_unresolved_kernels(logic, interpolations, read_draws):
        raise ValueError(f"Field {field_name!r}: {cause} {cure}")


def find_unresolved_kernels(
    logic: OrGraph, interpolations: Interpolations, read_draws: DrawReader | None = None
) -> Iterator[UnresolvedKernel]:
    """Yield the kernels whose correlation between neighboring nodes is below `MIN_CORRELATION`.

    Parameters
    ----------
    logic : OrGraph
        Its leaves are checked.
    interpolations : set of tuple
        Only these axes are checked.
    read_draws : callable, optional
        A learned kernel fails if it is active and unresolved in more than half of the draws. Without
        ``read_draws``, learned kernels are skipped.
    """
    for leaf_index, leaf in enumerate(logic.leaves):
        kernel = leaf.slice_concept if isinstance(leaf, QuadraticConcept) else None
        if isinstance(kernel, KernelConcept) and isinstance(mesh := kernel.e.coordinates.full_domain, Mesh):
            yield from _find_coarse_mesh(logic, leaf_index, kernel, mesh, read_draws)
        if (
            not isinstance(kernel, KernelConcept)
            or (grid := get_lattice(kernel.e.coordinates.domain)) is None
        ):
            continue
        axes = [axis for axis in grid.axes if not axis.is_label]
        for axis_index, axis in enumerate(axes):
            field_names = [name for name in kernel.e.fields if (name, axis.name) in interpolations]
            if not field_names or axis.size == 1:
                continue
            center = np.array(
                [[float(other.compute_positions(np.array(other.size // 2))[0]) for other in axes]]
            )
            lags = np.append(0, axis.step / _STEP_DIVISORS)[:, None] * np.eye(len(axes))[axis_index]
            covariance = kernel.build_correlation(center, center - lags)
            params: Mapping[str, np.ndarray] = {}
            is_active = np.ones(1, bool)
            if covariance.params:
                if read_draws is None:
                    continue
                params, is_active = _select_draws(logic, leaf_index, covariance.params, read_draws)
            covariances = evaluate_expression(covariance, params, len(is_active))[:, 0]
            with np.errstate(all="ignore"):
                # Dividing by the covariance at the smallest lag excludes a nugget, which no step resolves.
                min_variances: np.ndarray = 1e-3 * covariances[:, :1]
                correlations: np.ndarray = covariances[:, 1:] / covariances[:, -1:].clip(min=min_variances)
            is_unresolved = is_active & (correlations[:, 0] < MIN_CORRELATION)
            if is_unresolved.mean() > 0.5:
                medians = np.median(correlations[is_unresolved], axis=0)
                yield _describe_failure(
                    kernel, field_names[0], axis, medians, is_learned=bool(covariance.params)
                )


def _measure_edge_at_data(logic: OrGraph, field_name: str, mesh: Mesh) -> float | None:
    """The median edge length at the nodes that data depend on; None if there are no data on the field."""
    counts = np.zeros(mesh.size)
    for data in (leaf for leaf in logic.leaves if isinstance(leaf, DataConcept)):
        for linear in find_linear_subexpressions(data.expressions[0]):
            for term in (term for term in linear.terms if term.field.name == field_name):
                domain = term.field.domain
                if "node" in domain.dims and term.inner_map.is_explicit:
                    rows = data.counts.ravel() if isinstance(data, PointProcessData) else np.ones(linear.size)
                    weights = (rows @ (term.inner_map.matrix != 0)).reshape(domain.shape)
                    counts += (
                        np.moveaxis(weights, domain.dims.index("node"), -1).reshape(-1, mesh.size).sum(0)
                    )
    if not counts.any():
        return None
    return float(np.quantile(mesh.elements.node_spacings, 0.5, weights=counts, method="inverted_cdf"))


def _find_coarse_mesh(
    logic: OrGraph, leaf_index: int, kernel: KernelConcept, mesh: Mesh, read_draws: DrawReader | None
) -> Iterator[UnresolvedKernel]:
    """Finite elements are inexact at the nodes too, so a mesh is checked wherever it has data."""
    field_name = next(iter(kernel.e.fields))
    if (edge := _measure_edge_at_data(logic, field_name, mesh)) is None:
        return
    origin = mesh.embedding[:1]
    lags = np.append(0, edge / _STEP_DIVISORS)[:, None] * np.eye(origin.shape[1])[0]
    covariance = kernel.build_correlation(origin, origin + lags)
    params: Mapping[str, np.ndarray] = {}
    is_active = np.ones(1, bool)
    if covariance.params:
        if read_draws is None:
            return
        params, is_active = _select_draws(logic, leaf_index, covariance.params, read_draws)
    covariances = evaluate_expression(covariance, params, len(is_active))[:, 0]
    correlations = covariances[:, 1:] / covariances[:, -1:].clip(min=1e-3 * covariances[:, :1])
    if (is_unresolved := is_active & (correlations[:, 0] < MIN_CORRELATION)).mean() > 0.5:
        medians = np.median(correlations[is_unresolved], axis=0)
        divisor = _STEP_DIVISORS[np.argmax(np.append(medians[:-1] >= _ADVISED_CORRELATION, True))]
        yield UnresolvedKernel(
            f"The mesh is too coarse for the {'learned' if params else 'fixed'} length of {kernel.kind}(). Over "
            f"its typical edge of {edge:.4g} at the data, the correlation is {medians[0]:.2f}, below the limit "
            f"{MIN_CORRELATION}.",
            field_name,
            f"Use Mesh.from_points with max_edge={edge / divisor:.3g} or less, or put the field on Points.",
        )


def _select_draws(
    logic: OrGraph, leaf_index: int, parameter_names: Iterable[str], read_draws: DrawReader
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Evenly spaced draws of the parameters, and whether the configuration of each contains the leaf."""
    params = {name: read_draws(name) for name in parameter_names}
    rows = np.linspace(0, len(next(iter(params.values()))) - 1, _DRAW_COUNT).astype(int)
    configurations = np.column_stack(
        [np.zeros((len(rows), 0), int), *(read_draws(node.name)[rows] for node in logic.or_nodes)]
    )
    is_active = np.array([logic.count_leaves(row)[leaf_index] > 0 for row in configurations])
    return {name: draws[rows] for name, draws in params.items()}, is_active


def _describe_failure(
    kernel: KernelConcept, field_name: str, axis: Axis, correlations: np.ndarray, is_learned: bool
) -> UnresolvedKernel:
    divisor = _STEP_DIVISORS[np.argmax(np.append(correlations[:-1] >= _ADVISED_CORRELATION, True))]
    unit = " days" if axis.is_date else ""
    node_count = (axis.size - (not axis.is_periodic)) * divisor + (not axis.is_periodic)
    return UnresolvedKernel(
        f"The grid is too coarse for the {'learned' if is_learned else 'fixed'} length of {kernel.kind}(). At the "
        f"step {axis.step:.4g}{unit} along {axis.name!r}, neighbouring nodes have a correlation of "
        f"{correlations[0]:.2f}, below the limit {MIN_CORRELATION}, so values between nodes would be wrong.",
        field_name,
        f"Use a step of {axis.step / divisor:.4g}{unit} ({node_count:,} nodes) or less, or put the field on Points.",
    )

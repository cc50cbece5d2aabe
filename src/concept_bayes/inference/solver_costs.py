"""The planner's model of the costs of a direct solver, and of products with a model's linear maps.

Costs are in approximate seconds on one CPU core, and depend on the structure of the maps only. No clock is read,
so the plan is reproducible. The coefficients, and the thresholds that name no other source, are empirical;
``python -m benchmarks`` measures the effect of changing one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from jax.extend.core import Jaxpr, subjaxprs
from scipy import sparse

from concept_bayes.linalg import select
from concept_bayes.linalg.convolution import Convolution
from concept_bayes.linalg.fill import (
    Fill,
    compute_front_fill,
    estimate_lattice_fill,
    estimate_pattern_fill,
    sum_fills,
)
from concept_bayes.linalg.operators import (
    MAX_MATRIX_ENTRIES,
    ElementaryOperator,
    LinearMap,
    estimate_entry_count,
)
from concept_bayes.lowering.affine import build_generic_map
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.terms import LoweredTerm, select_covariance_terms
from concept_bayes.model.expression import Expr, FunctionCall, MappedExpr
from concept_bayes.model.field import LinearExpr, find_linear_subexpressions
from concept_bayes.model.function import build_jaxpr

MAX_FACTOR_ENTRIES = 3e8
"""The most entries that a factor may be expected to have: 2.4 GB, before its workspace."""

_MAX_JACOBIAN_ENTRIES = MAX_MATRIX_ENTRIES // 4  # a nonlinear forward model's Jacobian is stored dense
_MAX_UNPROBED_ROW_WIDTH = 32  # narrower rows are always analyzed by their pattern
_DENSITY_PROBE_COUNT = 4
_NEGLIGIBLE_ENTRY = (
    1e-12  # relative to the largest entry of a product; the rounding error of an FFT is below it
)
_DIAGONALIZATION_FLOPS = 40  # times N³: a QR factorization, two SVDs and their products

_FLOP_SECONDS = 5e-11  # in a dense factorization
_SPARSE_ENTRY_SECONDS = 1.25e-9  # a product and its adjoint, per entry of a sparse matrix
_DENSE_ENTRY_SECONDS = 3e-10  # the same, per entry of a dense matrix
_CONVOLUTION_NODE_SECONDS = 6e-8  # the same, per node of a padded FFT convolution

_COUPLING_PRIMITIVE_MARKERS = (
    *("dot_general", "conv_general", "fft", "cum", "reduce_", "sort", "rev", "gather", "scatter", "slice"),
    *("pad", "concatenate", "transpose", "scan", "while", "solve", "callback"),
)


@dataclass(frozen=True)
class SolverCosts:
    """The estimated costs of the direct solver for one model.

    Attributes
    ----------
    assembly : float
        The seconds to form and analyze the precision. A Gaussian model with constant rows pays them once; any
        other model pays them for each linearization, or for each value of the parameters that changes its rows.
    factorization : float
        The seconds of a factorization at new weights.
    draw : float
        The seconds of a triangular solve with the factor, as one of a batch.
    factor_entry_count : float
        The number of entries in the factor.
    exceeded_limit : str or None
        A clause that describes a limit that rules out the direct solver.
    """

    assembly: float
    factorization: float
    draw: float
    factor_entry_count: float
    exceeded_limit: str | None


@dataclass
class _RootStructure:
    """The rows of the precision's root, sorted by the kind of fill that they cause."""

    size: int
    patterns: list[sparse.csr_array] = field(default_factory=list)
    convolution_fills: list[Fill] = field(default_factory=list)
    dense_row_count: int = 0
    is_dense: bool = False
    assembly: float = 0.0
    exceeded_limit: str | None = None

    def add_map(self, linear_map: LinearMap) -> None:
        row_count, width = linear_map.shape[0], estimate_row_width(linear_map)
        is_too_large = not linear_map.is_explicit and linear_map.entry_count > MAX_MATRIX_ENTRIES
        if is_too_large:
            self.exceeded_limit = (
                f"its forward model has {linear_map.entry_count:,} entries as a matrix, and the limit is "
                f"{MAX_MATRIX_ENTRIES:,}"
            )
        if width > max(select.SMALL_SYSTEM_MAX_UNKNOWNS, select.DENSE_ROW_MIN_FRACTION * self.size):
            self.add_dense_rows(row_count)
            return
        self.assembly += row_count * width * (3e-8 + 5e-9 * width)
        if is_too_large or self.size <= select.SMALL_SYSTEM_MAX_UNKNOWNS:
            return
        if convolutions := _find_convolutions(linear_map):
            # Rows that do not cover the grid leave separators between their footprints.
            grid_shape = convolutions[0].grid_shape
            radii = np.sum([np.array(c.psf.shape) - 1 for c in convolutions if c.grid_shape == grid_shape], 0)
            shape, is_blurred = np.array(grid_shape), radii > 0
            if is_blurred.any() and row_count * width >= shape.prod():
                radius = float(radii[is_blurred].mean())
                fill = estimate_lattice_fill(tuple(shape[is_blurred].tolist()), radius)
                self.convolution_fills += [fill] * int(shape[~is_blurred].prod())
                self.assembly += 2e-7 * shape.prod() * (2 * radius + 1) ** is_blurred.sum()
                return
        if (
            width > _MAX_UNPROBED_ROW_WIDTH
            and row_count > select.MAX_BORDER_SIZE
            and _has_dense_gram(linear_map)
        ):
            self.is_dense = True
            return
        matrix = linear_map.matrix
        is_dense_row = select.find_dense_rows(matrix)
        self.add_dense_rows(int(is_dense_row.sum()))
        self.patterns.append(matrix[~is_dense_row] if is_dense_row.any() else matrix)

    def add_dense_rows(self, row_count: int) -> None:
        self.dense_row_count += row_count
        self.is_dense |= self.dense_row_count > select.MAX_BORDER_SIZE
        self.assembly += row_count * self.size * (3e-8 + self.is_dense * _FLOP_SECONDS * self.size)

    def estimate_fill(self, border_size: int) -> Fill:
        if self.is_dense or self.size <= select.SMALL_SYSTEM_MAX_UNKNOWNS:
            return compute_front_fill(self.size)
        root = sparse.vstack([sparse.csr_array((0, self.size)), *self.patterns], format="csr")
        if len(dense_columns := select.find_dense_columns(root)):
            root = root[:, np.setdiff1d(np.arange(self.size), dense_columns)]
        core = sum_fills(estimate_pattern_fill(root), *self.convolution_fills)
        border_size += len(dense_columns) + self.dense_row_count
        # Each border column takes a solve with the core, whose flops run about ten times slower.
        border_flops = border_size * (40 * core.entry_count + 2 * self.size * border_size)
        return Fill(
            core.entry_count + border_size * self.size, core.flop_count + border_flops, core.front_size
        )


def estimate_solver_costs(ir: ModelIR) -> SolverCosts:
    """The costs of the direct solver, from the sparsity of all terms. It factors nothing."""
    if (kronecker_costs := _estimate_kronecker_costs(ir)) is not None:
        return kronecker_costs
    size, structure = ir.layout.size, _RootStructure(ir.layout.size)
    for term in ir.quadratic_terms:
        for linear_map in _iterate_root_maps(term, ir):
            structure.add_map(linear_map)
    for energy_term in ir.nonquadratic_terms:
        for expression in find_linear_subexpressions(energy_term.energy):
            structure.add_map(build_generic_map(expression, ir.layout))
    for predictor in _find_coupling_predictors(ir):
        structure.add_dense_rows(predictor.size)
        structure.assembly += predictor.size * _estimate_expression_cost(predictor)
        if predictor.size * size > _MAX_JACOBIAN_ENTRIES:
            structure.exceeded_limit = (
                f"the Jacobian of its nonlinear forward model has {predictor.size * size:,} entries, and the "
                f"limit is {_MAX_JACOBIAN_ENTRIES:,}"
            )
    fill = structure.estimate_fill(ir.constraints.shape[0])
    is_banded = fill.front_size <= select.MAX_BANDWIDTH
    assembly = structure.assembly + 1e-6 * size + (6e-8 * size**2 if structure.is_dense else 0)
    factorization = 1e-4 + _FLOP_SECONDS * fill.flop_count + 1e-8 * fill.entry_count
    factorization += (1e-7 if is_banded else 1e-6) * size
    entry_count = fill.entry_count
    if covariance_size := sum(term.affine.size for term in ir.covariance_terms):
        factorization += covariance_size**2 * (2e-8 + 2 * _FLOP_SECONDS * covariance_size)
        entry_count += covariance_size**2
    elif size <= (
        select.SPECTRAL_MAX_UNKNOWNS_IF_DENSE if structure.is_dense else select.SPECTRAL_MAX_UNKNOWNS
    ):
        scalar_indices = {index for term in ir.gaussian_terms for index in term.scalar_indices}
        has_constant_rows = all(term.has_constant_rows for term in ir.gaussian_terms)
        if ir.is_gaussian and has_constant_rows and len(scalar_indices) == 2 and not ir.logic.or_nodes:
            assembly += _DIAGONALIZATION_FLOPS * _FLOP_SECONDS * size**3
            factorization, entry_count = 2e-5 + 2e-8 * size, size**2
    limit = structure.exceeded_limit
    if limit is None and structure.is_dense and size > select.MAX_DENSE_UNKNOWNS:
        limit = f"it needs dense algebra on {size:,} unknowns, and the limit is {select.MAX_DENSE_UNKNOWNS:,}"
    limit = limit or _describe_large_factor(entry_count)
    return SolverCosts(assembly, factorization, 1.5e-10 * entry_count + 3.5e-8 * size, entry_count, limit)


def _estimate_kronecker_costs(ir: ModelIR) -> SolverCosts | None:
    """The costs of the solver of a Kronecker product, if that is the one which would run."""
    terms = [term for term in ir.prior_terms if term.factors is not None]
    if not (terms if ir.is_gaussian else select_covariance_terms(terms)):
        return None
    assembly = Assembly(ir.layout, ir.gaussian_terms, ir.fixed_multiplicities, ir.constraints)
    if (product := assembly.separate_product(ir.compute_generic_values())) is None:
        return None
    structure, size = product.solver.structure, ir.layout.size
    (step_count, slice_size), stations = structure.shape, structure.stations
    chain_count = stations.count if ir.is_gaussian else slice_size
    band = compute_front_fill(chain_count, chain_count * stations.lag_count + len(structure.coupled_columns))
    # A slice and the other unknowns count as dense if a kernel makes them so, and otherwise as planar.
    fills = [
        compute_front_fill(count)
        if ir.covariance_terms
        else estimate_lattice_fill((math.isqrt(count) + 1,) * 2, 2)
        for count in (slice_size, structure.other_size)
    ]
    fill = sum_fills(*[band] * step_count, *fills)
    factorization = 2e-3 + 3 * _FLOP_SECONDS * fill.flop_count + 2e-8 * fill.entry_count + 1e-7 * size
    draw = 1.5e-10 * (fill.entry_count + step_count * fills[0].entry_count) + 3.5e-8 * size
    return SolverCosts(
        1e-6 * size, factorization, draw, fill.entry_count, _describe_large_factor(fill.entry_count)
    )


def _describe_large_factor(entry_count: float) -> str | None:
    if entry_count <= MAX_FACTOR_ENTRIES:
        return None
    return (
        f"its factor would have about {entry_count:,.0f} entries, and the limit is {MAX_FACTOR_ENTRIES:,.0f}"
    )


def estimate_product_cost(ir: ModelIR) -> float:
    """The seconds to apply every map of the data terms and the non-quadratic terms once, and its adjoint."""
    expressions = [*(term.residual for term in ir.conjugate_terms), ir.nonquadratic_energy]
    return sum(map(_estimate_expression_cost, expressions))


def estimate_operator_cost(operator: ElementaryOperator) -> float:
    """The seconds of a product with ``operator`` and one with its transpose."""
    row_count, column_count = operator.shape
    if isinstance(operator, Convolution):
        return _CONVOLUTION_NODE_SECONDS * row_count
    sparse_cost = _SPARSE_ENTRY_SECONDS * estimate_entry_count(operator)
    return min(sparse_cost, _DENSE_ENTRY_SECONDS * row_count * column_count)


def _estimate_expression_cost(expression: Expr) -> float:
    maps: list[LinearMap | None] = []
    for node in _find_field_nodes(expression):
        if isinstance(node, LinearExpr):
            maps += [linear_map for term in node.terms for linear_map in (term.inner_map, term.outer_map)]
        elif isinstance(node, MappedExpr):
            maps.append(node.matrix)
    chains = (chain for linear_map in maps if linear_map is not None for chain in linear_map.chains)
    return sum(estimate_operator_cost(operator) for chain in chains for operator in chain)


def _find_field_nodes(expression: Expr) -> list[Expr]:
    """The distinct subexpressions that depend on a field, down to the maximal linear ones."""
    children = () if isinstance(expression, LinearExpr) else expression.children
    nodes = [expression, *(node for child in children if child.fields for node in _find_field_nodes(child))]
    return list({id(node): node for node in nodes}.values())


def _iterate_root_maps(term: LoweredTerm, ir: ModelIR) -> Iterator[LinearMap]:
    affine = term.affine
    residual_map = (
        build_generic_map(term.residual, ir.layout) if affine.parametric_parts else affine.constant_map
    )
    for block in term.blocks:
        yield LinearMap.from_operator(block.root) @ residual_map


def _find_coupling_predictors(ir: ModelIR) -> Iterator[Expr]:
    """The nonlinear predictors that are not elementwise functions of one linear expression."""
    for data in ir.nonconjugate_data:
        for predictor in getattr(data, "predictors", ()):
            nodes = _find_field_nodes(predictor)
            if sum(isinstance(node, LinearExpr) for node in nodes) > 1 or any(map(_couples_values, nodes)):
                yield predictor


def _couples_values(node: Expr) -> bool:
    if isinstance(node, MappedExpr):
        return estimate_row_width(node.matrix) > 1
    if not isinstance(node, FunctionCall):
        return False
    return _has_coupling_primitive(build_jaxpr(node.function.call, [arg.shape for arg in node.args])[0])


def _has_coupling_primitive(jaxpr: Jaxpr) -> bool:
    names = {equation.primitive.name for equation in jaxpr.eqns}
    has_marker = any(marker in name for name in names for marker in _COUPLING_PRIMITIVE_MARKERS)
    return has_marker or any(map(_has_coupling_primitive, subjaxprs(jaxpr)))


def estimate_row_width(linear_map: LinearMap) -> float:
    """The typical number of entries in a row."""
    widths = (
        math.prod(max(1, estimate_entry_count(operator) / max(operator.shape[0], 1)) for operator in chain)
        for chain in linear_map.chains
    )
    return min(linear_map.shape[1], sum(widths))


def _find_convolutions(linear_map: LinearMap) -> list[Convolution]:
    """Those of the chain with the most."""
    chains = (
        [operator for operator in chain if isinstance(operator, Convolution)] for chain in linear_map.chains
    )
    return max(chains, key=len)


def _has_dense_gram(linear_map: LinearMap) -> bool:
    """Whether random columns of AᵀA have too many entries for a sparse factor."""
    size, entry_counts = linear_map.shape[1], []
    for column in np.random.default_rng(0).integers(size, size=_DENSITY_PROBE_COUNT):
        try:
            magnitudes = np.abs(linear_map.apply_adjoint(linear_map.apply(1.0 * (np.arange(size) == column))))
        except ValueError:  # an operator without a transpose can only be expanded
            return False
        entry_counts.append((magnitudes > _NEGLIGIBLE_ENTRY * magnitudes.max()).sum())
    return bool(np.mean(entry_counts) > 2 * select.MAX_SPARSE_DENSITY * size)

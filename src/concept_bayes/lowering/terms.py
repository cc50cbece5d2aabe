"""The Gaussian terms of the intermediate representation: weighted squares and covariances.

Every consumer takes rows, weights, targets and spectra from the methods here. A new kind of Gaussian term is a
subclass of `LoweredTerm`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import linalg, sparse

from concept_bayes.domains import Grid
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.covariance_roots import UnitCovariance, compute_pivoted_root
from concept_bayes.linalg.factor import FactorError
from concept_bayes.linalg.gaussian import LOG_2PI
from concept_bayes.linalg.innovations import solve_filter
from concept_bayes.linalg.null_space import intersect_null_space, split_column_components
from concept_bayes.linalg.operators import (
    LinearMap,
    find_selected_indices,
    matrix_to_jax_function,
    multiply_matrices,
)
from concept_bayes.linalg.select import MAX_DENSE_UNKNOWNS
from concept_bayes.linalg.solver import CovarianceCondition
from concept_bayes.lowering.affine import AffineMap
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.term_values import UNIT_SCALAR_INDEX, TermValueIndex, TermValues
from concept_bayes.model.expression import Constant, Expr, Values, lift_function
from concept_bayes.model.field import Field, LinearExpr
from concept_bayes.model.term import (
    CovarianceTerm,
    Innovations,
    KroneckerFactors,
    QuadraticTerm,
    Term,
    split_constant_factor,
)

_SINGLE_PRECISION_TOLERANCE = 1e-6  # relative error of a value that was computed or stored in float32
_MAX_LOCAL_ROWS, _MAX_SEPARATE_LOCAL_TERMS = 16, 8


@dataclass(frozen=True, eq=False)
class RootBlock:
    """The rows W(Ax − b) of one root of a quadratic term, which contribute w‖W(Ax − b)‖² to its d².

    Attributes
    ----------
    affine : AffineMap
        The term's residual Ax − b.
    multiplicity_index : int
        As in `LoweredTerm`.
    root : scipy.sparse.csr_array
        W, already multiplied by the square root of ``constant_weight``.
    constant_weight : float
        The factor of the root's weight that depends on no parameter.
    weight : Expr
        The remaining factor w: a scalar, or one value for each row.
    scalar_index : int
        The index of w in `TermValues.scalars`; that of the constant 1 if w varies by row.
    row_weight_index : int or None
        The index of w in `TermValues.arrays`, if it varies by row.
    """

    affine: AffineMap
    multiplicity_index: int
    root: sparse.csr_array
    constant_weight: float
    weight: Expr
    scalar_index: int
    row_weight_index: int | None

    @property
    def row_count(self) -> int:
        return self.root.shape[0]

    @property
    def has_constant_targets(self) -> bool:
        return self.affine.has_constant_target and self.row_weight_index is None

    def evaluate_row_weights(self, term_values: TermValues) -> np.ndarray:
        """The part of w that varies by row; a single 1 if none does."""
        if self.row_weight_index is None:
            return np.ones(1)
        return term_values.arrays[self.row_weight_index].ravel()

    def _compute_row_scales(self, term_values: TermValues, multiplicity: float) -> np.ndarray:
        return np.sqrt(multiplicity) * np.sqrt(self.evaluate_row_weights(term_values))

    def build_rows(self, term_values: TermValues, multiplicity: float) -> sparse.csr_array:
        """WA, scaled by the square roots of ``multiplicity`` and of the row weights, but not of the scalar."""
        rows = multiply_matrices(self.root, self.affine.evaluate_matrix(term_values))
        scales = np.broadcast_to(self._compute_row_scales(term_values, multiplicity), self.row_count)
        rows.data = rows.data * np.repeat(scales, np.diff(rows.indptr))
        return rows

    def build_dense_rows(self, term_values: TermValues, multiplicity: float) -> np.ndarray:
        """`build_rows`, as an array."""
        scales = self._compute_row_scales(term_values, multiplicity)
        return scales[:, None] * (self.root @ self.affine.evaluate_dense_matrix(term_values))

    def compute_targets(self, term_values: TermValues, multiplicity: float) -> np.ndarray:
        """Wb, scaled as `build_rows` is."""
        scales = self._compute_row_scales(term_values, multiplicity)
        return scales * (self.root @ self.affine.evaluate_target(term_values))


class LoweredTerm(ABC):
    """A Gaussian term on the vector x of unknowns, with the energy ½ · multiplicity · d²(Ax − b).

    Parameters
    ----------
    source_term : QuadraticTerm or CovarianceTerm
        The term as its concept states it.
    multiplicity_index : int
        The index of its multiplicity in the result of `ModelIR.compute_multiplicities`.
    layout : FieldLayout
        The position of its fields in x.
    value_index : TermValueIndex
        Its functions of the parameters are registered here.

    Attributes
    ----------
    affine : AffineMap
        The residual Ax − b.
    blocks : tuple of RootBlock
        Its rows in square-root form. A covariance has none, because it is never inverted.
    factors : LoweredFactors or None
        Its factors, if it is a Kronecker product.
    unreduced : LoweredTerm
        If the rows are the sufficient statistics of data, the term with one row for each observation; else itself.
    """

    blocks: tuple[RootBlock, ...] = ()
    factors: LoweredFactors | None

    def __init__(
        self, source_term: Term, multiplicity_index: int, layout: FieldLayout, value_index: TermValueIndex
    ) -> None:
        self.source_term, self.multiplicity_index = source_term, multiplicity_index
        self.affine = AffineMap(source_term.residual, layout, value_index)
        self.unreduced: LoweredTerm = self
        self.factors = None
        if source_term.factors is not None:
            self.factors = LoweredFactors(source_term.factors, multiplicity_index, layout, value_index)

    @property
    def residual(self) -> LinearExpr:
        """The residual as an expression of the fields and parameters."""
        return self.source_term.residual

    @property
    def is_node_selection(self) -> bool:
        """Whether each row of A copies a different unknown."""
        return self.residual.node_selection is not None

    @property
    def has_constant_rows(self) -> bool:
        """Whether the parameters change its rows only through one scalar weight for each root."""
        has_row_weights = any(block.row_weight_index is not None for block in self.blocks)
        return not (self.affine.parametric_parts or has_row_weights)

    @property
    @abstractmethod
    def scalar_indices(self) -> list[int]:
        """The entries of `TermValues.scalars` that it reads."""

    @property
    @abstractmethod
    def array_indices(self) -> list[int]:
        """The entries of `TermValues.arrays` that it reads."""

    @property
    def has_spectrum(self) -> bool:
        """Whether the source term declares a basis that diagonalizes it."""
        return False

    def compute_spectrum(self) -> Spectrum | None:
        """The declared basis that diagonalizes the root of every block, if there is one."""
        return None

    def compute_block_eigenvalues(self, spectrum: Spectrum, multiplicity: float) -> list[np.ndarray]:
        """The eigenvalues of each block in ``spectrum``, scaled by its constant weight and ``multiplicity``."""
        return [
            np.broadcast_to(np.ravel(eigenvalues), self.affine.size) * block.constant_weight * multiplicity
            for eigenvalues, block in zip(spectrum.eigenvalues, self.blocks, strict=True)
        ]


class LoweredFactors:
    """The `KroneckerFactors` of a term. The parameters after the first are those of `LoweredTerm`.

    Attributes
    ----------
    affine : AffineMap
        The residual on which the product acts, step by step.
    shape : tuple of int
        The numbers of steps, and of values in a slice.
    slice_layout, slice_term : FieldLayout, LoweredTerm
        One slice as the only unknowns, and the second factor as a term on them.
    axis : Innovations or scipy.sparse.csr_array
        As in `KroneckerFactors`.
    axis_rank : int
        The rank of the first factor.
    axis_scale_index : int
        The index in `TermValues.scalars` of the geometric mean of its non-zero eigenvalues, up to a constant factor.
    """

    def __init__(
        self,
        factors: KroneckerFactors,
        multiplicity_index: int,
        layout: FieldLayout,
        value_index: TermValueIndex,
    ) -> None:
        self.affine, self.shape = AffineMap(factors.residual, layout, value_index), factors.residual.shape
        slice_field = Field("slice", Grid(node=self.shape[1]))
        self.slice_layout = FieldLayout({"slice": slice_field}, {})
        self.slice_term = lower_term(
            replace(factors.slice_term, residual=slice_field),
            multiplicity_index,
            self.slice_layout,
            value_index,
        )
        self.axis = axis = factors.axis
        self.axis_rank, self.axis_scale_index = self.shape[0], UNIT_SCALAR_INDEX
        self._innovations: list[np.ndarray | int] = []
        if not isinstance(axis, Innovations):
            self.axis_rank = axis.shape[0]
            return
        self._innovations = [
            e.value if isinstance(e, Constant) else value_index.register_array(e) for e in axis
        ]
        if not isinstance(axis.precisions, Constant):
            scale = lift_function(_compute_geometric_mean, axis.precisions)
            self.axis_scale_index = value_index.register_scalar(scale)

    @property
    def scalar_indices(self) -> list[int]:
        """The entries of `TermValues.scalars` that the factors read."""
        slice_factors = self.slice_term.factors
        nested = [] if slice_factors is None else slice_factors.scalar_indices
        return [self.axis_scale_index, *self.slice_term.scalar_indices, *nested]

    @property
    def array_indices(self) -> list[int]:
        """The entries of `TermValues.arrays` that the factors read."""
        slice_factors = self.slice_term.factors
        nested = [] if slice_factors is None else slice_factors.array_indices
        indices = [index for index in self._innovations if isinstance(index, int)]
        return [*indices, *self.slice_term.array_indices, *nested]

    @cached_property
    def nodes(self) -> np.ndarray | None:
        """The unknowns that the residual selects, with a row for each step; None if it is no selection."""
        if self.affine.parametric_parts or not self.affine.constant_map.is_explicit:
            return None
        indices = find_selected_indices(self.affine.constant_map.matrix)
        return None if indices is None else indices.reshape(self.shape)

    def evaluate_innovations(self, term_values: TermValues) -> list[np.ndarray]:
        """The coefficients and the precisions of an axis that has no null space."""
        return [term_values.arrays[item] if isinstance(item, int) else item for item in self._innovations]


def _compute_geometric_mean(values: jax.Array) -> jax.Array:
    return jnp.exp(jnp.log(values).mean())


class LoweredQuadraticTerm(LoweredTerm):
    """d² = Σ w‖W(Ax − b)‖² over `blocks`. Roots whose constant weight is zero have no block."""

    source_term: QuadraticTerm

    def __init__(
        self,
        source_term: QuadraticTerm,
        multiplicity_index: int,
        layout: FieldLayout,
        value_index: TermValueIndex,
    ) -> None:
        super().__init__(source_term, multiplicity_index, layout, value_index)
        row_weight_index: int | None
        for root, full_weight in zip(source_term.roots, source_term.weights, strict=True):
            constant_factor, weight = split_constant_factor(full_weight)
            if weight.size > 1:
                scalar_index, row_weight_index = UNIT_SCALAR_INDEX, value_index.register_array(weight)
            else:
                scalar_index, row_weight_index = value_index.register_scalar(weight), None
            if (constant_weight := constant_factor.item()) > 0:
                block = RootBlock(
                    self.affine,
                    multiplicity_index,
                    root * np.sqrt(constant_weight),
                    constant_weight,
                    weight,
                    scalar_index,
                    row_weight_index,
                )
                self.blocks += (block,)

    @property
    def rank(self) -> int:
        """The declared rank of the operator, on the space of residuals."""
        return self.source_term.rank

    @property
    def scalar_indices(self) -> list[int]:
        return [block.scalar_index for block in self.blocks]

    @property
    def array_indices(self) -> list[int]:
        row_indices = [block.row_weight_index for block in self.blocks if block.row_weight_index is not None]
        return [*self.affine.array_indices, *row_indices]

    @property
    def has_spectrum(self) -> bool:
        return self.source_term.compute_spectrum is not None

    def compute_spectrum(self) -> Spectrum | None:
        term = self.source_term
        if term.compute_spectrum is None or len(self.blocks) < len(term.roots):
            return None
        return term.compute_spectrum()

    def build_distance_function(self) -> Partial:
        """The JAX function (fields and parameters by name, `TermValues`) ↦ d². It expands no operator."""
        return Partial(
            _compute_square_distance,
            Static(tuple((block.scalar_index, block.row_weight_index) for block in self.blocks)),
            self.residual.to_jax_function(),
            [matrix_to_jax_function(block.root) for block in self.blocks],
        )


def _compute_square_distance(
    weight_indices: Static,
    residual_function: Partial,
    roots: list[Partial],
    variables: Values,
    term_values: TermValues[jax.Array],
) -> jax.Array:
    residual, total = residual_function(variables).ravel(), jnp.zeros(())
    for root, (scalar_index, row_weight_index) in zip(roots, weight_indices.value, strict=True):
        row_weights = 1 if row_weight_index is None else term_values.arrays[row_weight_index].ravel()
        total += (term_values.scalars[scalar_index] * row_weights * root(residual) ** 2).sum()
    return total


class WhitenedCovariance(NamedTuple):
    """A covariance term with the root R, at one value of the parameters, as d² = ‖R⁺(Ax − b)‖².

    Attributes
    ----------
    matrix, targets
        R⁺A and R⁺b, with as many rows as the covariance has rank.
    log_offset : float
        The solvers normalize the density ``exp(log_offset) * beta ** (rank / 2) * exp(-beta * d² / 2)``.
    support_basis : numpy.ndarray
        An orthonormal basis of the range of R.
    is_outside_support : Partial or None
        For a singular covariance, the JAX function x ↦ whether Ax − b lies outside that range.
    """

    matrix: sparse.csr_array
    targets: np.ndarray
    log_offset: float
    support_basis: np.ndarray
    is_outside_support: Partial | None


class LoweredCovarianceTerm(LoweredTerm):
    """Ax − b = Ru, with RRᵀ = K/w and u standard normal, so that d² = ‖u‖²."""

    source_term: CovarianceTerm

    def __init__(
        self,
        source_term: CovarianceTerm,
        multiplicity_index: int,
        layout: FieldLayout,
        value_index: TermValueIndex,
    ) -> None:
        super().__init__(source_term, multiplicity_index, layout, value_index)
        self.weight = source_term.weight
        self._weight_index = value_index.register_scalar(self.weight)
        self._is_validated = source_term.is_well_conditioned  # only built-in kernels declare this
        # A constant matrix keeps one object, which caches its roots. Any other has an index in the arrays.
        self._covariance_or_index: UnitCovariance | LoweredFactors | int
        if isinstance(matrix := source_term.matrix, Constant):
            self._covariance_or_index = UnitCovariance(matrix.value, source_term.is_well_conditioned)
        else:
            self._covariance_or_index = self.factors or value_index.register_array(matrix)

    @property
    def scalar_indices(self) -> list[int]:
        return [self._weight_index]

    @property
    def array_indices(self) -> list[int]:
        if isinstance(index := self._covariance_or_index, LoweredFactors):
            return [*self.affine.array_indices, *index.array_indices]
        return [*self.affine.array_indices, *([index] if isinstance(index, int) else [])]

    def evaluate_covariance(self, term_values: TermValues) -> UnitCovariance:
        """K, the covariance at weight 1. A user's kernel is validated at its first evaluation."""
        if isinstance(self._covariance_or_index, LoweredFactors):
            return self._expand_product(self._covariance_or_index, term_values)
        if not isinstance(self._covariance_or_index, int):
            return self._covariance_or_index
        matrix = term_values.arrays[self._covariance_or_index]
        if not self._is_validated:
            _validate_covariance(matrix, is_constant=not self.source_term.matrix.params)
            self._is_validated = True
        return UnitCovariance(matrix, self.source_term.is_well_conditioned)

    def _expand_product(self, factors: LoweredFactors, term_values: TermValues) -> UnitCovariance:
        if self.affine.size > MAX_DENSE_UNKNOWNS // 2:
            raise ValueError(
                f"The kernel with kronecker= on {min(self.residual.fields)!r} needs a dense covariance of all its "
                f"{self.affine.size:,} values here, and the limit is {MAX_DENSE_UNKNOWNS // 2:,}. To sample it in "
                "linear time, use AR1 or Independent, with no constraint and no second kernel on the field. Or use "
                "matern() on a Mesh, which is sparse."
            )
        assert isinstance(factors.slice_term, LoweredCovarianceTerm)
        coefficients, precisions = factors.evaluate_innovations(term_values)
        root = solve_filter(coefficients, precisions, np.eye(len(precisions)))
        covariance = factors.slice_term.evaluate_covariance(term_values)
        return UnitCovariance(np.kron(root @ root.T, covariance.matrix), covariance.is_well_conditioned)

    def build_condition(self, term_values: TermValues, exponent: float) -> CovarianceCondition:
        """The right-hand side of Ax = b + Ru, for the term's density raised to the power ``exponent``."""
        variance = 1 / (exponent * term_values.scalars[self._weight_index])
        return CovarianceCondition(
            self.affine.evaluate_target(term_values), self.evaluate_covariance(term_values), variance
        )

    def whiten_residual(self, term_values: TermValues) -> WhitenedCovariance:
        """The term as rows, through the pseudo-inverse of a rank-revealing root of its covariance."""
        unit_root = self.evaluate_covariance(term_values).low_rank_root
        root = unit_root / np.sqrt(term_values.scalars[self._weight_index])
        (size, rank), (basis, upper) = root.shape, np.linalg.qr(root)
        root_inverse = linalg.solve_triangular(upper, basis.T)
        matrix, target = self.affine.evaluate_matrix(term_values), self.affine.evaluate_target(term_values)
        support_test = None
        if rank < size:
            # The root omits variances below size · ε, so an exact draw can lie this far from its range.
            tolerance = 10 * np.sqrt(size * np.finfo(float).eps) * np.linalg.norm(root)
            support_test = Partial(
                _is_outside_range, matrix_to_jax_function(matrix), target, basis, tolerance
            )
        return WhitenedCovariance(
            multiply_matrices(sparse.csr_array(root_inverse), matrix),
            root_inverse @ target,
            0.5 * (size - rank) * LOG_2PI - np.log(np.abs(upper.diagonal())).sum(),
            basis,
            support_test,
        )


def _is_outside_range(
    matrix: Partial, target: jax.Array, basis: jax.Array, tolerance: jax.Array, x: jax.Array
) -> jax.Array:
    value = matrix(jax.lax.stop_gradient(x))
    orthogonal_part = value - target - basis @ ((value - target) @ basis)
    return jnp.linalg.norm(orthogonal_part) > tolerance + _SINGLE_PRECISION_TOLERANCE * jnp.linalg.norm(value)


def _validate_covariance(covariance: np.ndarray, is_constant: bool) -> None:
    """Check symmetry, since factorizations read one triangle, and the definiteness of a constant matrix.

    A matrix that depends on parameters may be indefinite at some values only, which samplers reject.
    """
    if np.isfinite(covariance).all():
        asymmetry = abs(covariance - covariance.T).max()
        if asymmetry > _SINGLE_PRECISION_TOLERANCE * abs(covariance).max():
            raise ValueError(
                f"A kernel or covariance of the model is not symmetric: K − Kᵀ has an entry of {asymmetry:.3g}. "
                "Define it so that k(a, b) equals k(b, a).T."
            )
    if is_constant:
        try:
            compute_pivoted_root(covariance)
        except FactorError as error:
            raise ValueError(
                f"A kernel of the model is not valid: {error}. Check its formula, or use matern() or rbf()."
            ) from None


def lower_term(
    term: Term, multiplicity_index: int, layout: FieldLayout, value_index: TermValueIndex
) -> LoweredTerm:
    """Lower a term of either kind. The parameters are those of `LoweredTerm`."""
    if isinstance(term, QuadraticTerm):
        return LoweredQuadraticTerm(term, multiplicity_index, layout, value_index)
    return LoweredCovarianceTerm(term, multiplicity_index, layout, value_index)


def select_quadratic_terms(terms: Iterable[LoweredTerm]) -> list[LoweredQuadraticTerm]:
    return [term for term in terms if isinstance(term, LoweredQuadraticTerm)]


def select_covariance_terms(terms: Iterable[LoweredTerm]) -> list[LoweredCovarianceTerm]:
    return [term for term in terms if isinstance(term, LoweredCovarianceTerm)]


def select_active_terms(terms: Iterable[LoweredTerm], multiplicities: np.ndarray) -> list[LoweredTerm]:
    """The terms whose multiplicity is not zero. NaN, which marks one that varies, counts as active."""
    return [term for term in terms if multiplicities[term.multiplicity_index] != 0]


def intersect_term_null_spaces(
    basis: sparse.csr_array, terms: Iterable[LoweredTerm], term_values: TermValues
) -> sparse.csr_array:
    """A basis of the directions in the span of ``basis`` along which every one of ``terms`` is constant."""
    # Large node selections come first: they remove the most directions, and need no rank test.
    ordered = sorted(terms, key=lambda term: (not term.is_node_selection, -term.affine.size))
    # The innovations of a product vanish only where its residual does.
    affines = [term.affine if term.factors is None else term.factors.affine for term in ordered]
    pairs = [
        (affine.evaluate_map(term_values), term.source_term.null_basis)
        for term, affine in zip(ordered, affines, strict=True)
    ]
    # Many terms of a few rows each, as local ORs have, are tested as one matrix.
    is_local = [m.is_explicit and null is None and m.shape[0] <= _MAX_LOCAL_ROWS for m, null in pairs]
    if sum(is_local) > _MAX_SEPARATE_LOCAL_TERMS:
        matrices = [linear_map.matrix for linear_map, _ in compress(pairs, is_local)]
        stacked = sparse.vstack([m / (np.abs(m.data).max(initial=0) or 1) for m in matrices], format="csr")
        pairs = [*compress(pairs, np.logical_not(is_local)), (LinearMap.from_operator(stacked), None)]
    for linear_map, null_basis in pairs:
        if basis.shape[1]:
            basis = intersect_null_space(basis, linear_map, null_basis)
    return basis


class TermComponent(NamedTuple):
    """Terms that share no unknown and no constraint with any other term, and the indices of their unknowns."""

    terms: list[LoweredTerm]
    columns: np.ndarray


def split_independent_terms(
    terms: Sequence[LoweredTerm], constraints: sparse.csr_array
) -> list[TermComponent]:
    """The connected components of ``terms``, where a shared unknown or a constraint connects two terms.

    A constraint on unknowns that no term reads forms a component without terms.
    """
    if not terms:
        return []
    columns = [term.affine.columns for term in terms]
    offsets = np.cumsum([0, *map(len, columns)])
    term_pattern = sparse.csr_array(
        (np.ones(offsets[-1]), np.concatenate(columns), offsets), shape=(len(terms), constraints.shape[1])
    )
    pattern = sparse.vstack([term_pattern, constraints], format="csr")
    return [
        TermComponent([terms[row] for row in rows if row < len(terms)], np.unique(pattern[rows].indices))
        for rows in split_column_components(sparse.csr_array(pattern.T))
    ]

"""The terms of a Kronecker product, from the operator of one axis and the terms of a concept on one slice."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from concept_bayes.linalg.innovations import build_filter_root, compute_axis_covariance
from concept_bayes.linalg.null_space import select_pivots
from concept_bayes.linalg.operators import build_identity
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, FunctionCall
from concept_bayes.model.field import LinearExpr, as_linear
from concept_bayes.model.function import Function
from concept_bayes.model.term import ONE, CovarianceTerm, Innovations, KroneckerFactors, QuadraticTerm, Term


class AxisOperator(NamedTuple):
    """The operator Σ wₖ WₖᵀWₖ of the steps of an axis.

    Attributes
    ----------
    roots, weights, null_basis
        As in `QuadraticTerm`.
    innovations : Innovations or None
        The same operator as a Markov model; None if it has a null space, and then it has one root of weight 1.
    acts_on_innovations : bool
        Whether the roots apply to the innovations and not to the steps, as they must if no fixed roots span the
        operator at all values of its parameters.
    """

    roots: tuple[sparse.csr_array, ...]
    weights: tuple[Expr, ...]
    null_basis: sparse.csr_array | None = None
    innovations: Innovations | None = None
    acts_on_innovations: bool = False

    @classmethod
    def from_innovations(cls, innovations: Innovations) -> AxisOperator:
        coefficients, precisions = innovations
        if isinstance(coefficients, Constant) and isinstance(precisions, Constant):
            return cls((build_filter_root(coefficients.value, precisions.value),), (ONE,), None, innovations)
        return cls((build_identity(precisions.size),), (precisions,), None, innovations, True)

    @property
    def factor(self) -> Innovations | sparse.csr_array:
        """The value of `KroneckerFactors.axis`."""
        return self.innovations or self.roots[0]


def build_product_term(axis: AxisOperator, slice_term: Term, series: Mapping[str, LinearExpr]) -> Term:
    """Build ``axis`` ⊗ ``slice_term``. ``series`` has the values of each field of that term, with a row per step."""
    residual = _repeat_residual(slice_term.residual, series)
    factors = KroneckerFactors(residual, slice_term, axis.factor)
    if isinstance(slice_term, CovarianceTerm):
        return _build_covariance_product(slice_term, factors)
    if axis.acts_on_innovations:
        assert axis.innovations is not None
        residual = _filter_residual(residual, axis.innovations.coefficients)
    pairs = [
        (_multiply_kronecker(axis_root, root), _multiply_weights(axis_weight, axis_root, weight, root))
        for axis_root, axis_weight in zip(axis.roots, axis.weights, strict=True)
        for root, weight in zip(slice_term.roots, slice_term.weights, strict=True)
    ]
    roots, weights = zip(*pairs, strict=True)
    null_basis = _build_null_basis(axis.null_basis, slice_term.null_basis, residual.shape)
    return QuadraticTerm(residual, roots, weights, null_basis, factors=factors)


def _multiply_kronecker(left: sparse.sparray, right: sparse.sparray) -> sparse.csr_array:
    return sparse.csr_array(sparse.kron(left, right, format="csr"))


def _map_rows(rows: Expr, matrix: sparse.csr_array) -> Expr:
    """Apply ``matrix`` to each row."""
    step_count = rows.shape[0]
    repeated = _multiply_kronecker(build_identity(step_count), matrix)
    return rows.transform(repeated, Coordinates((step_count, matrix.shape[0])))


def _map_columns(rows: Expr, matrix: sparse.sparray) -> Expr:
    """Apply ``matrix`` to each column."""
    size = rows.shape[1]
    return rows.transform(
        _multiply_kronecker(matrix, build_identity(size)), Coordinates((matrix.shape[0], size))
    )


def _repeat_residual(residual: LinearExpr, series: Mapping[str, LinearExpr]) -> LinearExpr:
    summands = []
    for term in residual.terms:
        summand = _map_rows(series[term.field.name], term.inner_map.matrix)
        summand = summand if term.multiplier is None else summand * term.multiplier
        summands.append(summand if term.outer_map is None else _map_rows(summand, term.outer_map.matrix))
    if residual.offset is not None:
        summands.append(residual.offset.broadcast(Coordinates((residual.size,))))
    return as_linear(reduce(operator.add, summands), "kronecker=")


def _filter_residual(residual: LinearExpr, coefficients: Expr) -> LinearExpr:
    """The innovations of each column."""
    (step_count, order), filtered = coefficients.shape, as_linear(residual, "kronecker=")
    for lag in range(1, min(order + 1, step_count)):
        lagged = _map_columns(residual, sparse.eye_array(step_count, k=-lag))
        filtered = as_linear(filtered - lagged * coefficients[:, lag - 1 : lag], "A learned autoregression")
    return filtered


def _multiply_weights(
    axis_weight: Expr, axis_root: sparse.csr_array, weight: Expr, root: sparse.csr_array
) -> Expr:
    if axis_weight.size == weight.size == 1:
        return weight if axis_weight is ONE else axis_weight * weight
    column = axis_weight.broadcast(Coordinates((axis_root.shape[0], 1)))
    return column * weight.broadcast(Coordinates((root.shape[0],)))


def _build_null_basis(
    axis_basis: sparse.csr_array | None, slice_basis: sparse.csr_array | None, shape: tuple[int, ...]
) -> sparse.csr_array | None:
    """The null space of A ⊗ B is the direct sum of null(A) ⊗ everything, and a complement of null(A) ⊗ null(B)."""
    steps, blocks = build_identity(shape[0]), []
    if axis_basis is not None:
        blocks.append(_multiply_kronecker(axis_basis, build_identity(shape[1])))
        steps = steps[:, np.setdiff1d(np.arange(shape[0]), select_pivots(axis_basis)[0])]
    if slice_basis is not None:
        blocks.append(_multiply_kronecker(steps, slice_basis))
    return sparse.hstack(blocks, format="csr") if blocks else None


def _build_covariance_product(slice_term: CovarianceTerm, factors: KroneckerFactors) -> CovarianceTerm:
    """Under an axis with a null space, the covariance is that of the differences along it, which are independent."""
    residual, axis = factors.residual, factors.axis
    if not isinstance(axis, Innovations):
        residual = as_linear(_map_columns(residual, axis), "kronecker=")
        axis = build_independent_innovations(axis.shape[0])
    # Unlike lift_function, this does not evaluate a product of constants.
    matrix = FunctionCall(
        Function(_compute_product_covariance), (*axis, slice_term.matrix), Coordinates((residual.size,) * 2)
    )
    factors = KroneckerFactors(residual, slice_term, axis)
    return CovarianceTerm(residual, matrix, slice_term.weight, slice_term.is_well_conditioned, factors)


def build_independent_innovations(step_count: int) -> Innovations:
    """Build the model of standard normal steps."""
    return Innovations(Constant(np.zeros((step_count, 0))), Constant(np.ones(step_count)))


def _compute_product_covariance(
    coefficients: jax.Array, precisions: jax.Array, matrix: jax.Array
) -> jax.Array:
    return jnp.kron(compute_axis_covariance(coefficients, precisions), matrix)

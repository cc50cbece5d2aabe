"""The terms of the energy that concepts produce: quadratic forms, covariances, and products of distances."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from concept_bayes.domains.spectral import Spectrum
from concept_bayes.linalg.axis_maps import AxisBasis
from concept_bayes.linalg.operators import build_diagonal
from concept_bayes.model.expression import Constant, Expr, FunctionCall, lift_function
from concept_bayes.model.field import LinearExpr
from concept_bayes.registry import register_function

ONE = Constant(np.ones(()))


class Innovations(NamedTuple):
    """A Markov model of an axis: xₜ − Σₖ ``coefficients[t, k]`` · xₜ₋ₖ₋₁ has the precision ``precisions[t]``.

    The coefficient of a lag before the first step is zero.
    """

    coefficients: Expr
    precisions: Expr


class KroneckerFactors(NamedTuple):
    """The factors of a term that is the Kronecker product of a model of one axis, and a term on one slice.

    Attributes
    ----------
    residual : LinearExpr
        What the product acts on, with a row for each step of the axis.
    slice_term : QuadraticTerm or CovarianceTerm
        The second factor. Its residual is a placeholder for one row.
    axis : Innovations or scipy.sparse.csr_array
        The first factor or, if that has a null space, its fixed root, of full row rank.
    """

    residual: LinearExpr
    slice_term: Term
    axis: Innovations | sparse.csr_array


@dataclass(frozen=True, eq=False)
class QuadraticTerm:
    """The square distance d² = Σₖ wₖ ‖Wₖ r‖², whose operator is Σₖ wₖ WₖᵀWₖ.

    Attributes
    ----------
    residual : LinearExpr
        r = e − t.
    roots : tuple of scipy.sparse.csr_array
        The fixed square roots Wₖ.
    weights : tuple of Expr
        The wₖ, as functions of the parameters: each is a scalar, or has one entry for each row of its root.
    null_basis : scipy.sparse.csr_array or None
        A basis of the operator's null space, as columns; None if the operator has full rank.
    compute_spectrum : callable or None
        Computes a basis that diagonalizes every WₖᵀWₖ, with the eigenvalues, or returns None.
    factors : KroneckerFactors or None
        The same square distance as a Kronecker product, if it is one.
    """

    residual: LinearExpr
    roots: tuple[sparse.csr_array, ...]
    weights: tuple[Expr, ...]
    null_basis: sparse.csr_array | None = None
    compute_spectrum: Callable[[], Spectrum | None] | None = None
    factors: KroneckerFactors | None = None

    @property
    def rank(self) -> int:
        return self.residual.size - (0 if self.null_basis is None else self.null_basis.shape[1])


@dataclass(frozen=True, eq=False)
class CovarianceTerm:
    """The statement r = Ru, with RRᵀ = K / w and u standard normal, so that d² = ‖u‖². K is never inverted.

    Attributes
    ----------
    residual : LinearExpr
        r = e − t.
    matrix : Expr
        The covariance K, which may be singular.
    weight : Expr
        The scalar w.
    is_well_conditioned : bool
        Whether K has a Cholesky factor without pivoting.
    factors : KroneckerFactors or None
        The same statement as a Kronecker product, if it is one. Samplers then never evaluate ``matrix``.
    """

    residual: LinearExpr
    matrix: Expr
    weight: Expr
    is_well_conditioned: bool = False
    factors: KroneckerFactors | None = None
    null_basis = None


type Term = QuadraticTerm | CovarianceTerm


@dataclass(frozen=True, eq=False)
class SpectralCovariance:
    """The statement r = (X₁ ⊗ X₂ ⊗ ...) c for independent normal c: an alternative to a concept's terms.

    Attributes
    ----------
    residual : LinearExpr
        r = e − t, without auxiliary fields.
    axis_bases : tuple of AxisBasis
        The Xᵢ, each with a row for each node of its axis and at least as many columns. XᵢXᵢᵀ = I.
    log_variances : Expr
        The finite log variance of each entry of c at β = 1, as a vector in C order.
    description : str
        The approximation that this form makes, for the plan.
    """

    residual: LinearExpr
    axis_bases: tuple[AxisBasis, ...]
    log_variances: Expr
    description: str


@dataclass(frozen=True, eq=False)
class ProductTerm:
    """The energy ½ β_F^(n−1) Π dⱼ² of n factors. Each dⱼ² is the sum of the scalar expressions ``factors[j]``."""

    factors: tuple[tuple[Expr, ...], ...]
    beta_f: float = 1.0
    labels: tuple[Hashable, ...] = ()

    @property
    def square_distances(self) -> list[Expr]:
        return [reduce(operator.add, factor) for factor in self.factors]

    @property
    def energy(self) -> Expr:
        return reduce(operator.mul, self.square_distances) * (0.5 * self.beta_f ** (len(self.factors) - 1))


def build_quadratic_term(
    residual: LinearExpr,
    root: sparse.csr_array,
    weight: Expr = ONE,
    null_basis: sparse.csr_array | None = None,
    compute_spectrum: Callable[[], Spectrum | None] | None = None,
) -> QuadraticTerm:
    """Build a term with one root. A constant array factor of ``weight`` is absorbed into the root."""
    constant, remainder = split_constant_factor(weight)
    if constant.size == 1:
        return QuadraticTerm(residual, (root,), (weight,), null_basis, compute_spectrum)
    remainder = remainder.broadcast(residual.coordinates) if remainder.size > 1 else remainder
    scales = np.sqrt(np.broadcast_to(constant, residual.shape)).ravel()
    return QuadraticTerm(
        residual, (sparse.csr_array(root @ build_diagonal(scales)),), (remainder,), null_basis
    )


def split_constant_factor(e: Expr) -> tuple[np.ndarray, Expr]:
    """Factor ``e`` as a constant array times a remainder, which is `ONE` if ``e`` is constant."""
    if isinstance(e, Constant):
        return e.value, ONE
    if isinstance(e, FunctionCall) and e.function.call is operator.mul:
        (left_constant, left), (right_constant, right) = map(split_constant_factor, e.args)
        return (
            left_constant * right_constant,
            right if left is ONE else left if right is ONE else left * right,
        )
    return np.ones(()), e


def convert_sd_to_precision(sd: Expr) -> Expr:
    """Build 1/sd² in a form from which `split_constant_factor` recovers the constant factor."""
    constant, remainder = split_constant_factor(sd)
    if remainder is ONE:
        return Constant(constant**-2.0)
    precision = lift_function(compute_inverse_square, remainder, coordinates=remainder.coordinates)
    return precision if (constant == 1).all() and not constant.shape else precision * constant**-2.0


@register_function("inverse_square")
def compute_inverse_square(values: jax.Array) -> jax.Array:
    return 1 / (values * values)

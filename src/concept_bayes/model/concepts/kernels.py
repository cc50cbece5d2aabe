"""Concepts whose covariance is a function of position."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from concept_bayes.model.concepts.quadratic import (
    AxisModel,
    QuadraticConcept,
    support_kronecker,
    validate_arguments,
)
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, FunctionCall, Operand, as_expression, lift_function
from concept_bayes.model.function import Function, make_hashable, trace_function
from concept_bayes.model.term import CovarianceTerm, Term
from concept_bayes.registry import register

type CovarianceFunction = Callable[[jax.Array, jax.Array], jax.Array]

MAX_KERNEL_NODES = 6000  # a dense covariance of 288 MB
_VARIANCE_SAMPLE_SIZE = 16  # the positions from which the largest variance is estimated


class KernelConcept(QuadraticConcept):
    """A concept with a covariance between any two positions, which lets results predict at new points.

    A subclass implements `build_correlation`.
    """

    is_covariance_function = True

    @property
    def is_well_conditioned(self) -> bool:
        """Whether the covariance matrix has a Cholesky factor without pivoting."""
        return False

    def build_correlation(self, first: np.ndarray, second: np.ndarray) -> Expr:
        """Build the covariance matrix at weight 1 between two sets of positions, of shapes (m, d) and (n, d)."""
        raise NotImplementedError(f"{type(self).__name__} must define build_correlation().")

    def _build_node_correlation(self) -> Expr:
        positions = self.e.coordinates.get_positions()
        return self.build_correlation(positions, positions)

    def build_terms(self, prefix: str) -> list[Term]:
        if self.e.size > MAX_KERNEL_NODES:
            raise ValueError(
                f"{self.kind}() holds a dense covariance, for up to {MAX_KERNEL_NODES:,} nodes, but has "
                f"{self.e.size:,}. On a Grid, smooth() is sparse, and so is matern(). "
                "Or use a coarser grid, by its n or step. For scattered points, use matern() on a Mesh."
            )
        coordinates = self.e.coordinates
        matrix = self._build_node_correlation()
        if (domain := coordinates.domain) is not None and any(axis.is_label for axis in domain.axes):
            components = domain.find_components()
            if coordinates.nodes is not None:
                components = components[coordinates.nodes]
            matrix = matrix * (components[:, None] == components).astype(float)  # labels are independent
        return [CovarianceTerm(self.residual, matrix, self.precision, self.is_well_conditioned)]


@support_kronecker
def kernel(
    e: Expr,
    fn: CovarianceFunction | Callable[..., CovarianceFunction],
    *args: Operand,
    template: Operand | None = None,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State a Gaussian process with the mean t and your own covariance k(x, x′) / w, such as a tinygp kernel.

    Parameters
    ----------
    e : Expr
        A field on Points or on a Grid.
    fn : callable
        k, a JAX function from two arrays of positions, of shape (n,) in one dimension and (n, d) in more, to the
        matrix of their covariances. If ``args`` are given, ``fn(*args)`` returns k.
    *args : number or Param
        The hyperparameters of k.
    template, weight, sd, name
        t, w, the geometric mean sd and the name, as in `concept`.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the others.

    Returns
    -------
    Concept
        The prior.

    Examples
    --------
    >>> import concept_bayes as cb, numpyro.distributions as dist
    >>> from tinygp import kernels
    >>> f = cb.Field("f", cb.Points([0.0, 0.3]))
    >>> period = cb.Param("period", dist.LogNormal())
    >>> list(kernel(f, lambda period: kernels.ExpSineSquared(period, gamma=1.0), period).params)
    ['period']
    """
    common = validate_arguments("kernel", e, template, weight, sd, name)
    if not callable(fn):
        raise TypeError(
            f"kernel() takes a function, not {type(fn).__name__}. For a matrix, use concept(covariance=)."
        )
    operands = tuple(as_expression(arg, "An argument of the kernel") for arg in args)
    if any(operand.fields for operand in operands):
        raise TypeError("The arguments of a kernel may depend on parameters, but not on a field.")
    dimension = common["e"].coordinates.get_positions().shape[1]
    shapes = [(3, dimension), (2, dimension), *(operand.shape for operand in operands)]
    digest, shape = trace_function(_KernelMatrixFunction(fn), shapes)
    if shape != (3, 2):
        raise ValueError(
            f"For 3 and 2 positions the kernel must return a matrix of shape (3, 2), but returns {shape}."
        )
    return CustomKernel(**common, function=Function(make_hashable(fn), digest), args=operands)


@register("GivenKernel", factory=kernel)
class CustomKernel(KernelConcept):
    function: Function
    args: tuple[Expr, ...]

    kind, meaning, formula = "kernel", "a Gaussian process with your own kernel", "covariance k(x, x′)"
    learns_sd = False

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return super().expressions + self.args

    @cached_property
    def _variance_scale(self) -> Expr | float:
        """The geometric mean of the kernel's variances if ``sd`` replaces it, and otherwise 1."""
        if self.sd is None:
            return 1.0
        positions = self.e.coordinates.get_positions()
        return lift_function(_compute_geometric_mean_variance, self._build_matrix(positions, positions))

    def _build_matrix(self, first: np.ndarray, second: np.ndarray) -> Expr:
        function = Function(_KernelMatrixFunction(self.function.call), self.function.digest)
        operands = (Constant(first), Constant(second), *self.args)
        return FunctionCall(function, operands, Coordinates((len(first), len(second))))

    def build_correlation(self, first: np.ndarray, second: np.ndarray) -> Expr:
        return self._build_matrix(first, second) / self._variance_scale

    def build_marginal_variance(self) -> Expr:
        if self.sd is not None:
            return super().build_marginal_variance()
        positions = self.e.coordinates.get_positions()
        sample = positions[np.linspace(0, len(positions) - 1, _VARIANCE_SAMPLE_SIZE).astype(int)]
        return super().build_marginal_variance() * lift_function(jnp.max, self._build_matrix(sample, sample))


def _compute_geometric_mean_variance(covariance: jax.Array) -> jax.Array:
    return jnp.exp(jnp.log(jnp.diagonal(covariance)).mean())


@dataclass(frozen=True)
class _KernelMatrixFunction:
    """Adapts the ``fn`` of `kernel` to the signature (positions, positions, *args)."""

    call: Callable[..., Any]
    __name__ = "kernel"

    def __call__(self, first: jax.Array, second: jax.Array, *args: jax.Array) -> jax.Array:
        if first.shape[1] == 1:
            first, second = first[:, 0], second[:, 0]
        return (self.call(*args) if args else self.call)(first, second)

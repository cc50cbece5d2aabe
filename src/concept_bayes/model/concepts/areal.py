"""Concepts for areas on a map: conditional autoregressions and the BYM2 model."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import interpolate, linalg, sparse

from concept_bayes.domains import Graph
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.linalg.factor import PrecisionRoot
from concept_bayes.linalg.marginals import compute_geometric_mean_sds, compute_marginal_variances
from concept_bayes.linalg.null_space import split_column_components
from concept_bayes.linalg.operators import build_diagonal, build_identity
from concept_bayes.linalg.sparse import compute_inverse_diagonal
from concept_bayes.model.concepts.basic import Smooth
from concept_bayes.model.concepts.quadratic import (
    AxisModel,
    Learn,
    QuadraticConcept,
    RootAndNullBasis,
    scale_root_by_component,
    support_kronecker,
    validate_arguments,
)
from concept_bayes.model.expression import Constant, Expr, Operand, get_constant_value, lift_function
from concept_bayes.model.field import Field, as_linear
from concept_bayes.model.numeric_arguments import as_bounded_scalar, compute_bounds
from concept_bayes.model.term import QuadraticTerm, Term, build_quadratic_term
from concept_bayes.registry import register

_MAX_DENSE_NODES = 1000  # above it, marginal variances come from a sparse factor


@support_kronecker
def car(
    e: Expr,
    alpha: Operand | None = None,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State the conditional autoregression on a graph (Besag 1974): d² = w (e − t)ᵀ(D − αW)(e − t).

    Parameters
    ----------
    e : Expr
        A field on a Graph with the adjacency matrix W and the diagonal matrix of degrees D.
    alpha : number or Param, optional
        α, above −1 and at most 1, which is the intrinsic CAR. If omitted it is learned, uniform on (0, 1).
    template, weight, sd, name
        t, w, the geometric mean sd and the prefix of default parameters, as in `smooth`. Under ``sd`` an
        isolated node is N(t, sd²); under ``weight`` its row of the operator is zero, so its prior is flat.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the graph.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Graph([("a", "b")], nodes=["a", "b"]))
    >>> round(car(h, 0.5, weight=1).energy({"h": [1, 1]}), 6)
    0.5
    """
    common = validate_arguments("car", e, template, weight, sd, name)
    alpha = as_bounded_scalar(alpha, -1, 1, "alpha")
    if not common["e"].coordinates.require_graph("car()").adjacency.nnz:
        raise ValueError("car() needs a graph with at least one edge. Use near() for unlinked areas.")
    if isinstance(alpha, Constant) and alpha.value == -1:
        raise ValueError("alpha must be above -1.")
    if isinstance(alpha, Constant) and alpha.value == 1:
        return Smooth(**common, order=1, axes=None)
    return Car(**common, alpha=alpha)


class ConditionalAutoregression(QuadraticConcept):
    """A concept with the operator (1 − α)M + α(D − W) on a graph, for a diagonal M and α ≥ ``min_alpha``."""

    min_alpha: ClassVar[float] = 0

    @property
    def graph(self) -> Graph:
        return self.e.coordinates.require_graph(f"{self.kind}()")

    def build_terms(self, prefix: str) -> list[Term]:
        """Under ``sd``, each connected component is scaled separately."""
        if self.sd is None:
            return [self._build_subgraph_term(np.flatnonzero(self._compute_diagonal(self.graph.adjacency)))]
        components = split_column_components(self.graph.build_incidence_matrix())
        terms: list[Term] = [self._build_subgraph_term(nodes) for nodes in components if len(nodes) > 1]
        if len(isolated := np.flatnonzero(self.graph.adjacency.sum(1) == 0)):
            residual = as_linear(self.residual[isolated], self.kind)
            terms.append(build_quadratic_term(residual, build_identity(len(isolated)), self.precision))
        return terms

    @abstractmethod
    def _get_alpha(self) -> Expr:
        """α, once the defaults are filled in."""

    @abstractmethod
    def _compute_diagonal(self, adjacency: sparse.csr_array) -> np.ndarray:
        """The diagonal of M."""

    def _bind_spectrum(self, subgraph: Graph) -> Callable[[], Spectrum] | None:
        """The function that diagonalizes M and D − W, if they share an affordable orthonormal eigenbasis."""
        return None

    def _build_subgraph_term(self, nodes: np.ndarray) -> QuadraticTerm:
        """Write the operator as (1 − |α|) M + α⁺(D − W) + α⁻(D + W), where each matrix has a sparse root.

        α may be negative only if M = D.
        """
        alpha, adjacency = self._get_alpha(), self.graph.adjacency[nodes][:, nodes]
        subgraph = Graph(adjacency)
        roots = [
            build_diagonal(np.sqrt(self._compute_diagonal(adjacency))),
            subgraph.build_incidence_matrix(),
        ]
        coefficients = [1 - alpha, alpha]
        if compute_bounds(alpha, (self.min_alpha, 1))[0] < 0:
            roots.append(subgraph.build_incidence_matrix(signed=False))
            coefficients = [
                1 - lift_function(jnp.abs, alpha),
                lift_function(jnp.maximum, alpha, 0),
                lift_function(jnp.maximum, -alpha, 0),
            ]
        weight = self.precision
        if self.sd is not None and isinstance(alpha, Constant):
            values = [float(get_constant_value(coefficient)) for coefficient in coefficients]
            weight = weight * np.exp(_compute_mean_log_variance(roots, values))
        elif self.sd is not None:
            weight = weight * lift_function(_interpolate_variance, alpha, *_tabulate_variance(roots))
        return QuadraticTerm(
            as_linear(self.residual[nodes], self.kind),
            tuple(roots),
            tuple(weight * coefficient for coefficient in coefficients),
            compute_spectrum=self._bind_spectrum(subgraph),
        )


@register("Car", factory=car)
class Car(ConditionalAutoregression):
    alpha: Expr | None

    kind, meaning = "car", "neighbours are alike, with adjacency W and degrees D"
    formula = "d² = weight · (e − t)ᵀ (D − αW) (e − t)"
    min_alpha = -1

    def fill_parameters(self, learn: Learn) -> Self:
        return replace(self, alpha=self.alpha or learn("alpha", dist.Beta(1.0, 1.0, validate_args=False)))

    def build_marginal_variance(self) -> Expr:
        """Under ``weight``, this is the bound that follows from D − αW ≥ (1 − |α|) D."""
        variance, degrees = super().build_marginal_variance(), self.graph.adjacency.sum(1)
        if self.sd is not None:
            return variance
        return variance / (1 - lift_function(jnp.abs, self._get_alpha())) / degrees[degrees > 0].min()

    def _get_alpha(self) -> Expr:
        assert self.alpha is not None
        return self.alpha

    def _compute_diagonal(self, adjacency: sparse.csr_array) -> np.ndarray:
        return np.asarray(adjacency.sum(1))


@support_kronecker
def leroux(
    e: Expr,
    rho: Operand | None = None,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State the autoregression of Leroux, Lei and Breslow (2000): d² = w (e − t)ᵀ(ρ(D − W) + (1 − ρ)I)(e − t).

    Parameters
    ----------
    e : Expr
        A field on a Graph with the adjacency matrix W and the diagonal matrix of degrees D.
    rho : number or Param, optional
        ρ, from 0 for independent areas to 1 for the intrinsic CAR. If omitted it is learned, uniform on (0, 1).
    template, weight, sd, name
        t, w, the geometric mean sd and the prefix of default parameters, as in `car`. The precision τ of the
        literature is ``weight``.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the graph.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Graph([("a", "b")], nodes=["a", "b"]))
    >>> round(leroux(h, 0.75, weight=1).energy({"h": [0, 2]}), 6)
    2.0
    """
    common = validate_arguments("leroux", e, template, weight, sd, name)
    rho = as_bounded_scalar(rho, 0, 1, "rho")
    if not common["e"].coordinates.require_graph("leroux()").adjacency.nnz:
        raise ValueError("leroux() needs a graph with at least one edge. Use near() for unlinked areas.")
    if isinstance(rho, Constant) and rho.value == 1:
        return Smooth(**common, order=1, axes=None)
    return Leroux(**common, rho=rho)


@register("Leroux", factory=leroux)
class Leroux(ConditionalAutoregression):
    rho: Expr | None

    kind, meaning = (
        "leroux",
        "between independent areas and the intrinsic CAR, with adjacency W and degrees D",
    )
    formula = "d² = weight · (e − t)ᵀ (ρ(D − W) + (1 − ρ)I) (e − t)"

    def fill_parameters(self, learn: Learn) -> Self:
        return replace(self, rho=self.rho or learn("rho", dist.Beta(1.0, 1.0, validate_args=False)))

    def build_marginal_variance(self) -> Expr:
        """Under ``weight``, this is the bound that follows from O ≥ (1 − ρ)I."""
        variance = super().build_marginal_variance()
        return variance if self.sd is not None else variance / (1 - self._get_alpha())

    def _get_alpha(self) -> Expr:
        assert self.rho is not None
        return self.rho

    def _compute_diagonal(self, adjacency: sparse.csr_array) -> np.ndarray:
        return np.ones(adjacency.shape[0])

    def _bind_spectrum(self, subgraph: Graph) -> Callable[[], Spectrum] | None:
        return cache(partial(_diagonalize_laplacian, subgraph)) if subgraph.size <= _MAX_DENSE_NODES else None


def _diagonalize_laplacian(graph: Graph) -> Spectrum:
    """The eigenvalues of I and of D − W, in the eigenbasis of the latter."""
    incidence = graph.build_incidence_matrix()
    eigenvalues, eigenvectors = linalg.eigh((incidence.T @ incidence).toarray(), driver="evd")
    eigenvalues[: graph.find_components().max() + 1] = 0
    return Spectrum((np.ones(graph.size), eigenvalues), partial(list, [eigenvectors]), ("laplacian", graph))


def _compute_mean_log_variance(roots: Sequence[sparse.csr_array], coefficients: Sequence[float]) -> float:
    """Compute the mean log diagonal of (Σ cₖ WₖᵀWₖ)⁻¹. Coefficients beyond the last root are ignored."""
    root = sparse.vstack(
        [root * np.sqrt(coefficient) for root, coefficient in zip(roots, coefficients, strict=False)],
        format="csr",
    )
    if root.shape[1] <= _MAX_DENSE_NODES:
        return float(np.log(compute_marginal_variances(root, None)).mean())
    return float(
        np.log(compute_inverse_diagonal(PrecisionRoot(root, np.zeros(root.shape[0], int), 1))).mean()
    )


def _tabulate_variance(roots: Sequence[sparse.csr_array]) -> tuple[np.ndarray, np.ndarray]:
    """Return a fine grid of atanh α, and the mean log diagonal of the inverse operator of a connected graph on it."""
    grid = np.linspace(-14, 14, 2801)[0 if len(roots) == 3 else 1400 :]
    knots = np.arange(-9 if len(roots) == 3 else 0, 9.1, 0.5)
    # Where the degrees exceed M by this ratio, the variance changes at α near its inverse.
    if (ratio := ((roots[1] ** 2).sum(0) / roots[0].diagonal() ** 2).max()) > 1.001:
        grid = np.union1d(grid, np.geomspace(0.01 / ratio, 0.995, 500))
        knots = np.union1d(knots, 0.75 * 0.5 ** np.arange(np.log2(10 * ratio)))
    if roots[0].shape[1] > _MAX_DENSE_NODES:
        log_variances = [
            _compute_mean_log_variance(roots, [1 - abs(alpha), max(alpha, 0), max(-alpha, 0)])
            for alpha in np.tanh(knots)
        ]
        spline, clipped = interpolate.CubicSpline(knots, log_variances), grid.clip(knots[0], knots[-1])
        return grid, spline(clipped) + spline(clipped, 1) * (grid - clipped)  # linear beyond the knots
    scales, laplacian = 1 / roots[0].diagonal(), (roots[1].T @ roots[1]).toarray()
    eigenvalues, eigenvectors = linalg.eigh(laplacian * np.outer(scales, scales))
    eigenvalues[0] = 0
    correlations = (1 - eigenvalues).clip(-1 if len(roots) == 3 else -np.inf, 1)
    variances = (eigenvectors * scales[:, None]) ** 2 @ (1 / (1 - np.outer(correlations, np.tanh(grid))))
    return grid, np.log(variances).mean(0)


def _interpolate_variance(alpha: jax.Array, grid: jax.Array, log_variances: jax.Array) -> jax.Array:
    return jnp.exp(jnp.interp(jnp.arctanh(alpha), grid, log_variances))


@support_kronecker
def bym2(
    e: Expr,
    sd: Operand | None = None,
    rho: Operand | None = None,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State the BYM2 model of Riebler et al. (2016): e − t = σ (√ρ φ + √(1 − ρ) v).

    v is standard normal. φ is an intrinsic CAR that has a geometric mean sd of 1 and sums to zero in each
    connected component, and is standard normal at an isolated node (Freni-Sterrantino, Ventrucci and Rue 2018).
    Results hold σ √ρ φ as the field ``<name>_spatial``, which is zero in the draws of another branch of an OR.

    Parameters
    ----------
    e : Expr
        A field on a Graph.
    sd : number or Param, optional
        σ. It is learned if neither it nor ``weight`` is given.
    rho : number or Param, optional
        ρ, the spatial fraction of the variance, strictly between 0 and 1. If omitted it is learned under
        Beta(½, ½).
    template : number, array or Expr, optional
        t, as in `near`.
    weight : number or Param, optional
        1/σ², instead of ``sd``.
    name : str, optional
        The prefix of the default parameters and of the spatial field.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the graph.

    Returns
    -------
    Concept
        The prior.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Graph([(0, 1), (1, 2)], nodes=[0, 1, 2]))
    >>> bym2(h, sd=1, rho=0.5).energy({"h": [0, 0, 0]})
    0.0
    """
    common = validate_arguments("bym2", e, template, weight, sd, name)
    rho = as_bounded_scalar(rho, 0, 1, "rho")
    common["e"].coordinates.require_graph("bym2()")
    if isinstance(rho, Constant) and rho.value in (0, 1):
        raise ValueError(
            "rho must be strictly between 0 and 1. Use near() for 0, and smooth() on a sum_to_zero field for 1."
        )
    return Bym2(**common, rho=rho)


@register("Bym2", factory=bym2)
class Bym2(QuadraticConcept):
    rho: Expr | None

    kind, meaning = "bym2", "a fraction ρ of the variance is spatial"
    formula = "e − t = sd (√ρ φ + √(1 − ρ) v), φ a scaled zero-sum intrinsic CAR, v standard normal"

    @property
    def graph(self) -> Graph:
        return self.e.coordinates.require_graph("bym2()")

    def fill_parameters(self, learn: Learn) -> Self:
        return replace(self, rho=self.rho or learn("rho", dist.Beta(0.5, 0.5, validate_args=False)))

    def bound_sum_variance(self, weights: np.ndarray) -> float:
        """φ sums to zero, so it contributes only through the deviations of the weights from their mean."""
        deviation = np.abs(weights - weights.mean()).sum()
        return min(super().bound_sum_variance(weights), float(weights @ weights + deviation**2))

    @cached_property
    def _spatial_root_and_null_basis(self) -> RootAndNullBasis:
        root, null_basis = self.graph.build_roughness_root(1)
        sds = compute_geometric_mean_sds(
            compute_marginal_variances(root, null_basis), self.graph.find_components()
        )
        return scale_root_by_component(root, null_basis, sds)

    def build_terms(self, prefix: str) -> list[Term]:
        assert self.rho is not None
        root, null_basis = self._spatial_root_and_null_basis
        spatial = Field(f"{prefix}_spatial", self.graph, sum_to_zero=True)
        unstructured = as_linear(self.residual - spatial, "bym2()")
        return [
            build_quadratic_term(spatial, root, self.precision / self.rho, null_basis),
            build_quadratic_term(unstructured, build_identity(self.e.size), self.precision / (1 - self.rho)),
        ]

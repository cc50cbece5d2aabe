"""Data that are positions: a sample from a density, or a Poisson point pattern."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import gammaln

from concept_bayes.domains import Domain
from concept_bayes.model.checks import check_name
from concept_bayes.model.concept import Concept, DataConcept
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, apply_elementwise, lift_function
from concept_bayes.model.field import LinearExpr, as_linear
from concept_bayes.model.likelihoods.families import compute_poisson_kernel
from concept_bayes.model.outline import GlossaryEntry, format_count, format_value
from concept_bayes.model.types import ArrayInput
from concept_bayes.registry import Added, register


@register("Pattern", attributes={"places": "positions", "window_weights": Added("window_weights")})
@dataclass(frozen=True, eq=False, repr=False)
class PointProcessData(DataConcept):
    """Points with the intensity exp e or, if ``is_density``, with a density proportional to it.

    ``positions`` holds the points in the user's coordinates, and ``matrix`` interpolates from the nodes to them.
    ``window_weights`` replaces the domain's quadrature weights, if the points were recorded in a window.
    """

    name: str
    e: LinearExpr
    matrix: sparse.csr_array
    positions: pd.DataFrame
    is_density: bool
    window_weights: np.ndarray | None = None

    link = "log"

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.e,)

    @property
    def domain(self) -> Domain:
        return self.e.coordinates.require_domain("These data")

    @property
    def quadrature(self) -> np.ndarray:
        """The quadrature weight of each node."""
        weights = self.window_weights
        return (self.domain.compute_quadrature_weights() if weights is None else weights).reshape(
            self.e.shape
        )

    @cached_property
    def counts(self) -> np.ndarray:
        """The fractional count at each node: the sum of the points' interpolation weights."""
        return self.matrix.sum(0).reshape(self.e.shape)

    @cached_property
    def log_density(self) -> Expr:
        """e − log ∫ exp e."""
        return self.e - lift_function(_compute_log_integral, self.e, self.quadrature)

    @cached_property
    def log_likelihood(self) -> Expr:
        """For a density, one term for each point. For a pattern, each node's term of Σ e(xᵢ) − ∫ exp e."""
        if self.is_density:
            return self.log_density.transform(self.matrix, Coordinates((len(self.positions),)))
        return self.build_count_log_likelihood(self.e)

    def build_count_log_likelihood(self, log_intensity: Expr) -> Expr:
        """Build the Poisson log likelihood of `counts`, with the quadrature weights as exposures."""
        counts, exposure = Constant(self.counts), Constant(self.quadrature)
        return apply_elementwise(compute_poisson_kernel, log_intensity, counts, exposure)

    def compute_level_log_normalizer(self, beta: float) -> float:
        """Compute log ∫ exp β(na − eᵃ) da for n points.

        It is the constant that a free level a adds when it replaces a density's normalizer, in the
        multinomial–Poisson transformation (Baker 1994).
        """
        tempered_count = beta * len(self.positions)
        return float(gammaln(tempered_count) - tempered_count * np.log(beta))

    @property
    def glossary_entry(self) -> GlossaryEntry:
        if self.is_density:
            return GlossaryEntry("density", "a sample from an unknown density", "p(x) = exp e(x) / ∫ exp e")
        return GlossaryEntry("point pattern", "a Poisson process", "intensity exp e(x)")

    def format_heading(self) -> str:
        kind = "sample of a density" if self.is_density else "point pattern"
        return f"data {self.name!r}: {kind} exp({format_value(self.e)}), {format_count(len(self.positions), 'point')}"


def _compute_log_integral(values: jax.Array, quadrature_weights: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(values, b=quadrature_weights)


def _build_point_data(
    e: Expr,
    points: Sequence[ArrayInput],
    coords: Mapping[str, ArrayInput],
    name: str,
    is_density: bool,
    window: object = None,
) -> PointProcessData:
    check_name(name, "data")
    caller = "observe_density()" if is_density else "observe_points()"
    linear = as_linear(e, caller)
    domain = linear.coordinates.require_domain(caller)
    location = domain.locate(*points, **coords)
    if not location.is_known.all() or len(location.shape) > 1:
        raise ValueError(f"{caller} needs a list of positions, each with every coordinate of the domain.")
    if not len(location.frame):
        raise ValueError(f"There are no data in {name!r}: it has no points. Give it at least one.")
    weights = domain.compute_window_weights(window, location)  # also checks that the points are inside
    window_weights = None if window is None else weights
    return PointProcessData(name, linear, location.matrix, location.frame, is_density, window_weights)


def observe_density(h: Expr, /, *x: ArrayInput, name: str = "obs", **coords: ArrayInput) -> Concept:
    """Observe a sample from the density p(x) = exp h(x) / ∫ exp h.

    This is logistic Gaussian process density estimation (Leonard 1978). The data do not identify the level of
    h; if its prior does not either, h is constrained to mean zero.

    Parameters
    ----------
    h : Expr
        The unnormalized log density: a field on a Grid that covers the sample.
    *x : array or DataFrame
        The sample, as for ``h.at``.
    name : str
        The name of the data set in results.
    **coords : array
        The sample by axis name, instead of ``x``.

    Returns
    -------
    Concept
        The data set, whose energy is −Σ log p(xᵢ).

    Examples
    --------
    >>> import concept_bayes as cb
    >>> data = observe_density(cb.Field("h", cb.Grid(x=(0, 2, 5))), [0.3, 1.1])
    >>> round(data.energy({"h": np.zeros(5)}) / np.log(2).item(), 6)
    2.0
    """
    return _build_point_data(h, x, coords, name, is_density=True)


def observe_points(
    e: Expr, /, *points: ArrayInput, name: str = "obs", window: object = None, **coords: ArrayInput
) -> Concept:
    """Observe a Poisson point pattern with the intensity exp e(x).

    With a Gaussian prior on ``e`` this is the log Gaussian Cox process (Møller, Syversveen and Waagepetersen 1998).

    Parameters
    ----------
    e : Expr
        The log intensity, per unit volume of the grid's axes.
    *points : array or DataFrame
        The positions xᵢ, as for ``e.at``.
    name : str
        The name of the data set in results.
    window : polygon, optional
        On a Mesh, the region in which points were recorded, given as its ``boundary`` is. The default is that
        boundary, or else the whole domain.
    **coords : array
        The positions by axis name, instead of ``points``.

    Returns
    -------
    Concept
        The data set, whose energy is ∫ exp e − Σ e(xᵢ).

    Examples
    --------
    >>> import concept_bayes as cb
    >>> observe_points(cb.Field("h", cb.Grid(x=(0, 2, 5))), [0.3, 1.1]).energy({"h": np.zeros(5)})
    2.0
    """
    return _build_point_data(e, points, coords, name, is_density=False, window=window)

"""Nearness to a template, smoothness and periodicity."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from concept_bayes.domains import Domain, Grid, get_lattice
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.linalg.bases import apply_kronecker_product
from concept_bayes.linalg.marginals import compute_marginal_variances
from concept_bayes.linalg.operators import build_diagonal
from concept_bayes.model.axis_units import group_by_units, list_axis_scales
from concept_bayes.model.concepts.quadratic import (
    AxisModel,
    PositiveInt,
    QuadraticConcept,
    RootAndNullBasis,
    SquareRootConcept,
    support_kronecker,
    validate_arguments,
)
from concept_bayes.model.expression import Expr, Operand
from concept_bayes.model.types import Duration
from concept_bayes.registry import register

# Cost limits for the marginal variances of `smooth`: by a dense factor, and by a dense basis along each axis.
_MAX_DENSE_VARIANCE_NODES = 1700
_MAX_SPECTRAL_AXIS_SIZE = 4096


@support_kronecker
def near(
    e: Expr,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State that ``e`` is near a template: d² = w ∫(e − t)².

    Parameters
    ----------
    e : Expr
        A field, or an expression that is linear in fields.
    template : number, array or Expr, optional
        t, at the coordinates of ``e``. If omitted it is zero or, with the strength omitted too, the level of
        the data.
    weight : number, array or Param, optional
        w. On a grid the integral includes the cell volume, so that w means the same at any resolution.
    sd : number, array or Param, optional
        The sd of each value of e − t, instead of ``weight``. With neither, ``sd`` is learned.
    name : str, optional
        The prefix of the parameters that the concept learns by default.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the others.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> near(cb.Field("h", cb.Grid(x=3)), [1, 2, 3], sd=0.5).energy({"h": [1, 2, 4]})
    2.0
    """
    return Near(**validate_arguments("near", e, template, weight, sd, name, allows_strength_array=True))


@register("Near", factory=near)
class Near(SquareRootConcept):
    kind, meaning, formula = "near", "e is near the template t", "d² = weight · ∫ (e − t)²"

    def build_root_and_null_basis(self) -> RootAndNullBasis:
        return build_diagonal(np.broadcast_to(np.sqrt(self.e.coordinates.volume), self.e.shape).ravel()), None

    @cached_property
    def penalizes_constant(self) -> bool:
        return True

    @cached_property
    def unit_sds(self) -> np.ndarray:
        volume = self.e.coordinates.volume
        return np.ravel(volume**-0.5) if np.ndim(volume) else np.array(volume**-0.5)

    def compute_spectrum(self) -> Spectrum | None:
        volume = self.e.coordinates.volume
        return None if np.ndim(volume) else Spectrum((np.array(volume),))

    def bound_sum_variance(self, weights: np.ndarray) -> float:
        return float(weights @ weights)


@support_kronecker
def smooth(
    e: Expr,
    order: PositiveInt | None = None,
    axis: str | Sequence[str] | None = None,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State that ``e`` is smooth: d² = w ∫|∇ᵏ(e − t)|², over the differences that fit inside the domain.

    This is an intrinsic Gaussian Markov random field (Rue and Held 2005). On a grid, polynomials of a degree
    below k are in its null space.

    Parameters
    ----------
    e : Expr
        A field on a Grid, a Mesh, a Graph or one-dimensional Points, or a block of one.
    order : int, optional
        k. On a grid the default is 2, the cubic or thin-plate spline. On a graph with the Laplacian L the
        operator is Lᵏ, and the default is 1, the intrinsic CAR.
    axis : str or list of str, optional
        The axes to differentiate along; by default all but label axes.
    template : number, array or Expr, optional
        t; zero by default.
    weight : number or Param, optional
        w.
    sd : number or Param, optional
        The geometric mean of the marginal sds of e − t (Sørbye and Rue 2014), instead of ``weight``. With
        neither, ``sd`` is learned.
    name : str, optional
        The prefix of the parameters that the concept learns by default.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the others.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> smooth(cb.Field("h", cb.Grid(x=3)), order=1, weight=1).energy({"h": [0, 1, 3]})
    2.5
    """
    common = validate_arguments("smooth", e, template, weight, sd, name)
    default_order = common["e"].coordinates.require_domain("smooth()").default_order
    axes = None if axis is None else tuple(np.atleast_1d(axis).tolist())
    concept = Smooth(**common, order=default_order if order is None else order, axes=axes)
    _ = concept.root_and_null_basis  # validates the order and the axes
    return concept


@register("Smooth", factory=smooth)
class Smooth(SquareRootConcept):
    order: int
    axes: tuple[str, ...] | None

    kind, meaning, formula = "smooth", "e is smooth, of order k", "d² = weight · ∫ |∇ᵏ(e − t)|²"

    @property
    def domain(self) -> Domain:
        return self.e.coordinates.require_domain("smooth()")

    @property
    def _plain_grid(self) -> Grid | None:
        """The domain, if it has the difference operators of `Grid`, which are separable by axis."""
        grid = get_lattice(self.domain)
        return grid if grid is self.domain else None

    def build_root_and_null_basis(self) -> RootAndNullBasis:
        return self.domain.build_roughness_root(self.order, self.axes)

    @cached_property
    def penalizes_constant(self) -> bool:
        """Under ``sd``, an isolated node of a graph is N(t, sd²)."""
        return self.weight is None and self.domain.has_isolated_nodes

    def split_by_units(self) -> dict[str, QuadraticConcept]:
        """Use one penalty for each group of axes in one unit, as in a tensor-product spline (Wood 2006)."""
        if (grid := self._plain_grid) is None:
            return super().split_by_units()
        scales = list_axis_scales(self.e.coordinates)
        groups = group_by_units([scale for scale in scales if self.axes is None or scale.name in self.axes])
        if len(groups) == 1:
            return super().split_by_units()
        grids = [_select_axes(grid, [scale.name for scale in group]) for group in groups]
        return {
            "_".join(grid.dims).replace("/", "_"): replace(
                self, axes=grid.dims, order=min(self.order, max(grid.shape) - 1)
            )
            for grid in grids
        }

    def compute_spectrum(self) -> Spectrum | None:
        return self.domain.compute_roughness_spectrum(self.order, self.axes)

    @cached_property
    def unit_sds(self) -> np.ndarray:
        if (grid := self._plain_grid) is None:
            return super().unit_sds
        subgrid = _select_axes(grid, self.axes)
        sd = np.exp(_estimate_mean_log_sd(subgrid, self.order))
        return np.array(sd * np.sqrt(subgrid.cell_volume / grid.cell_volume))


def _select_axes(grid: Grid, names: Sequence[str] | None) -> Grid:
    """Return the grid of the named numeric axes, or of all of them."""
    return Grid.from_axes(
        axis for axis in grid.axes if not axis.is_label and (names is None or axis.name in names)
    )


def _compute_mean_log_sd(variances: np.ndarray) -> float:
    """Variances that are zero to rounding are excluded."""
    return 0.5 * float(np.log(variances[variances > 1e-24 * variances.max()]).mean())


@lru_cache(maxsize=32)
def _estimate_mean_log_sd(grid: Grid, order: int) -> float:
    """Return the mean log sd of `smooth` at weight 1; on a large grid, by extrapolation from three coarser ones."""
    spectrum = grid.compute_roughness_spectrum(order)
    if (
        spectrum.is_exact
        and spectrum.build_axis_bases is not None
        and max(grid.shape) <= _MAX_SPECTRAL_AXIS_SIZE
    ):
        pseudo_inverse = np.append(0, 1 / spectrum.eigenvalues[0].ravel()[1:])
        squared_bases = [basis**2 for basis in spectrum.build_axis_bases()]
        return _compute_mean_log_sd(apply_kronecker_product(squared_bases, pseudo_inverse))

    def compute_exactly(grid: Grid) -> float:
        return _compute_mean_log_sd(compute_marginal_variances(*grid.build_roughness_root(order)))

    dimension = len(grid.shape)
    node_count = min(_MAX_DENSE_VARIANCE_NODES, 256 * 6 ** (dimension - 1))
    coarse_grids = [_coarsen_grid(grid, order, node_count, 1.5**-level) for level in range(3)]
    spacings = np.array([each.size ** (-1 / dimension) for each in (grid, *coarse_grids)])
    if grid.size <= _MAX_DENSE_VARIANCE_NODES or len(set(spacings)) < 4:
        return compute_exactly(grid)
    polynomial = np.polynomial.Polynomial.fit(spacings[1:], list(map(compute_exactly, coarse_grids)), 2)
    return float(polynomial(spacings[0]))


def _coarsen_grid(grid: Grid, order: int, node_count: int, factor: float) -> Grid:
    """Return the same extent in about ``node_count`` cells, with each axis's count multiplied by ``factor``."""
    ratio = factor * (node_count / grid.size) ** (1 / len(grid.shape))
    axes = {}
    for axis in grid.axes:
        count = min(axis.size, max(2 * order + 1, round(axis.size * ratio)))
        step = axis.step * axis.size / count
        axes[axis.name] = (0.0, step * (count - (not axis.is_periodic)), count) if count > 1 else 1
    return Grid(**axes, periodic=[axis.name for axis in grid.axes if axis.is_periodic])


@support_kronecker
def periodic(
    e: Expr,
    period: float | Duration,
    axis: str | None = None,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State that ``e`` repeats: d² = w ∫(r(x) − r(x − P))², with r = e − t.

    Parameters
    ----------
    e : Expr
        A field on a Grid.
    period : number or duration
        P, in the units of the axis; on a date axis, a duration such as "1 year". It need not be a whole number
        of steps.
    axis : str, optional
        The axis of x, which is required if the grid has several.
    template, weight, sd, name
        t, w, the geometric mean sd and the prefix of default parameters, as in `smooth`.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the others.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2. Its null space holds every r that repeats exactly.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> periodic(cb.Field("h", cb.Grid(x=6)), 3, weight=1).energy({"h": [1, 5, 2, 1, 5, 2]})
    0.0
    """
    common = validate_arguments("periodic", e, template, weight, sd, name)
    if isinstance(period, Expr):
        raise TypeError(
            "The period must be fixed, because the null space depends on it. Use kernel() to learn one."
        )
    grid = common["e"].coordinates.require_lattice("periodic()")
    concept = Periodic(**common, period=grid.convert_length(axis, period), axis=axis)
    _ = concept.root_and_null_basis  # validates the period
    return concept


@register("Periodic", factory=periodic)
class Periodic(SquareRootConcept):
    period: float
    axis: str | None

    kind, meaning = "periodic", "e repeats itself after one period"
    formula = "d² = weight · ∫ (r(x) − r(x − period))², r = e − t"

    @property
    def grid(self) -> Grid:
        return self.e.coordinates.require_lattice("periodic()")

    def build_root_and_null_basis(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        return self.grid.build_periodicity_root(self.axis, self.period)

    @cached_property
    def penalizes_constant(self) -> bool:
        return False

    @cached_property
    def unit_sds(self) -> np.ndarray:
        line = _select_axes(self.grid, None if self.axis is None else [self.axis])
        log_sd = _compute_mean_log_sd(
            compute_marginal_variances(*line.build_periodicity_root(None, self.period))
        )
        return np.array(np.exp(log_sd) * np.sqrt(line.cell_volume / self.grid.cell_volume))

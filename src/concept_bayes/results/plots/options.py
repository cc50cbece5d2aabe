"""The options of a plot, and the rejection of any that have no effect on the figure."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from concept_bayes.domains import Domain, Points
from concept_bayes.domains.mesh import Mesh
from concept_bayes.domains.sphere import select_horizontal_names
from concept_bayes.domains.values import format_items, is_number
from concept_bayes.model.field import Field
from concept_bayes.results.plots.basemap import Lines, read_lines
from concept_bayes.results.plots.figure import FigureBlock
from concept_bayes.results.plots.geometry import Geometry, list_factors
from concept_bayes.results.tables import DEFAULT_PROB, check_prob

INTERVAL_OPTIONS = frozenset({"prob", "center"})
"""The options that affect every plot of means with intervals."""

type Center = float | Literal["auto"] | None

_UNUSED_REASONS = {
    "prob": "branch probabilities have no interval",
    "center": "colour images and branch probabilities have no colour scale",
}


@dataclass(frozen=True, eq=False)
class PlotOptions:
    """The arguments of `Posterior.plot` that select and style a plot.

    Attributes
    ----------
    requested_prob : float or None
        None unless the caller passed ``prob``.
    geometry, x, y, center, panels, mask, outline
        As in `Posterior.plot`.
    index_axes : frozenset of str
        The axes of the model's grids whose values are the array indices 0, 1, 2, ...
    panel_axes : frozenset of str
        The coordinates that a `Product` of the model has besides a map, such as its years.
    meshes : tuple of Mesh
        Those of the model.
    spherical_names : frozenset of tuple
        The names of the longitude and the latitude of each domain on the sphere.
    """

    requested_prob: float | None = None
    geometry: Geometry | None = None
    x: str | None = None
    y: str | None = None
    center: Center = "auto"
    index_axes: frozenset[str] = frozenset()
    panels: str | None = None
    mask: Lines = ()
    outline: Lines = ()
    panel_axes: frozenset[str] = frozenset()
    meshes: tuple[Mesh, ...] = ()
    spherical_names: frozenset[tuple[str, str]] = frozenset()

    @property
    def prob(self) -> float:
        return DEFAULT_PROB if self.requested_prob is None else self.requested_prob

    @property
    def shape_names(self) -> set[str]:
        """Which of ``geometry``, ``mask`` and ``outline`` are given."""
        return {name for name in ("geometry", "mask", "outline") if getattr(self, name)}

    def select_center(self, is_relative_risk: bool) -> float | None:
        """The center of a diverging scale, or None for a sequential one."""
        if isinstance(self.center, str):
            return 1.0 if is_relative_risk else None
        return self.center

    def find_used_axes(self, x: str, y: str | None = None) -> frozenset[str]:
        """Which of the options ``x`` and ``y`` a plot with these coordinates satisfies."""
        return frozenset(["x"] * (self.x == x) + ["y"] * (y is not None and self.y == y))

    def check_shapes_used(self, used: Collection[str]) -> None:
        """Reject a ``geometry``, a ``mask`` or an ``outline`` that is not among the ``used`` options."""
        if self.geometry is not None and "geometry" not in used:
            raise ValueError(self.geometry.describe_mismatch())
        for option, lines in (("mask", self.mask), ("outline", self.outline)):
            if lines and option not in used:
                vertices = np.vstack(lines)
                raise ValueError(
                    f"{option}= has no effect: no map overlaps its bounds, {vertices.min(0).tolist()} to "
                    f"{vertices.max(0).tolist()}. Give it in the coordinates and the units of the field, or omit it."
                )

    def check_used(self, blocks: Iterable[FigureBlock], list_coordinates: Callable[[], list[str]]) -> None:
        """Reject an option that has no effect on any of ``blocks``."""
        used = {name for block in blocks for name in block.used_options}
        self.check_shapes_used(used)
        if self.panels is not None and "panels" not in used:
            raise ValueError(
                f"panels={self.panels!r} has no effect: it must name a third coordinate of a map, and the "
                f"coordinates are {format_items(list(dict.fromkeys(list_coordinates()))) or 'none'}."
            )
        for option, direction, name in (("x", "horizontal", self.x), ("y", "vertical", self.y)):
            if name is not None and option not in used:
                raise ValueError(
                    f"{option}={name!r} has no effect: no plot in this figure can have that {direction} "
                    "coordinate. x= applies to curves, x= and y= to maps of grids and points, and the "
                    f"coordinates are {format_items(list(dict.fromkeys(list_coordinates()))) or 'none'}. "
                    f"Name one that has numbers or dates, or omit {option}=."
                )
        for option, value in (("prob", self.requested_prob), ("center", self.select_center(False))):
            if value is not None and option not in used:
                raise ValueError(
                    f"{option}={value:g} has no effect: {_UNUSED_REASONS[option]}. Omit {option}=."
                )


def build_options(
    fields: Mapping[str, Field],
    geometry: object = None,
    prob: float | None = None,
    x: str | None = None,
    y: str | None = None,
    center: Center = "auto",
    panels: str | None = None,
    mask: object = None,
    outline: object = None,
) -> PlotOptions:
    """Validate the arguments, and bind them to the domains of a model's ``fields``."""
    if prob is not None:
        check_prob(prob)
    for option, name in (("x", x), ("y", y), ("panels", panels)):
        if not isinstance(name, str | None):
            raise TypeError(f"{option}= takes the name of a coordinate, but got {type(name).__name__}.")
    if x is not None and x == y:
        raise ValueError(f"x= and y= both name {x!r}. Name two different coordinates.")
    if not (center is None or is_number(center) or (isinstance(center, str) and center == "auto")):
        raise ValueError(f"center must be a finite number, None or 'auto', but is {center!r}.")
    domains = [field.domain for field in fields.values()]
    factors = [factor for domain in domains for factor in list_factors(domain)]
    axes = [axis for factor in factors for axis in factor.axes]
    index_axes = frozenset(
        axis.name
        for axis in axes
        if axis.values.dtype.kind in "iu" and np.array_equal(axis.values, np.arange(axis.size))
    )
    return PlotOptions(
        prob,
        None if geometry is None else Geometry(geometry, domains),
        x,
        y,
        center,
        index_axes,
        panels,
        mask=() if mask is None else read_lines(mask, "mask"),
        outline=() if outline is None else read_lines(outline, "outline"),
        panel_axes=frozenset(name for domain in domains for name in _list_panel_axes(domain)),
        meshes=tuple(factor for factor in factors if isinstance(factor, Mesh)),
        spherical_names=frozenset(
            select_horizontal_names(factor.coordinate_names)
            for factor in factors
            if isinstance(factor, Mesh | Points) and factor.sphere
        ),
    )


def _list_panel_axes(domain: Domain) -> list[str]:
    """The coordinates outside the first factor that has two or more of numbers."""
    for factor in list_factors(domain):
        if sum(factor.coords[name][1].dtype.kind in "iuf" for name in factor.coordinate_names) > 1:
            return [name for name in domain.coordinate_names if name not in factor.coordinate_names]
    return []

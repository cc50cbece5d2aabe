"""What a map has besides its values: a mask, an outline and a projection."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.path import Path

from concept_bayes.results.plots.figure import BLACK, GRAY
from concept_bayes.results.plots.geometry import iterate_rings
from concept_bayes.results.plots.projection import Projection, subdivide_line

type Lines = Sequence[np.ndarray]
"""Arrays of vertices. Those of a mask are closed rings: counterclockwise, or clockwise around a hole."""

_CONTAINER_KEYS = {"FeatureCollection": "features", "GeometryCollection": "geometries"}
_MARGIN = 0.01  # of the extent, which keeps the edge of a map visible


def read_lines(source: object, option: str) -> Lines:
    """Convert the argument ``option``, which is "mask" or "outline", to its rings and lines."""
    try:
        lines = [line for line in _iterate_lines(source, option) if len(line) > 1]
    except KeyError, IndexError:
        raise ValueError(f"{option}= is not valid GeoJSON: a shape lacks its coordinates.") from None
    if not lines or not all(np.isfinite(line).all() for line in lines):
        raise ValueError(f"{option}= has no shapes, or has coordinates that are not finite.")
    return lines


def _iterate_lines(source: object, option: str) -> Iterator[np.ndarray]:
    if isinstance(source, pd.DataFrame) and hasattr(source, "__geo_interface__"):
        source = source.geometry
    shape = getattr(source, "__geo_interface__", source)
    if isinstance(shape, list | tuple):
        for part in shape:
            yield from _iterate_lines(part, option)
        return
    if shape is None:  # a feature with no geometry
        return
    if not isinstance(shape, Mapping):
        raise TypeError(
            f"{option}= takes a shapely geometry, a GeoDataFrame, GeoJSON as a dict, or a list of these, but got "
            f"{type(source).__name__}."
        )
    kind = str(shape.get("type"))
    if kind == "Feature" or kind in _CONTAINER_KEYS:
        yield from _iterate_lines(shape[_CONTAINER_KEYS.get(kind, "geometry")], option)
    elif kind in ("Polygon", "MultiPolygon"):
        yield from iterate_rings(shape)
    elif option == "outline" and kind in ("LineString", "LinearRing", "MultiLineString"):
        lines = shape["coordinates"] if kind == "MultiLineString" else [shape["coordinates"]]
        yield from (np.array(line, float)[:, :2] for line in lines if len(line))
    else:
        raise ValueError(f"{option}= needs polygons{' or lines' * (option == 'outline')}, but has a {kind}.")


@dataclass(frozen=True, eq=False)
class Basemap:
    """The mask and the outline in the horizontal and the vertical coordinate, before ``projection``."""

    mask: Lines = ()
    outline: Lines = ()
    projection: Projection | None = None
    used_options: frozenset[str] = frozenset()

    @classmethod
    def from_points(
        cls, points: np.ndarray, mask: Lines, outline: Lines, boundary: Lines = (), is_spherical: bool = False
    ) -> Basemap:
        """Build the basemap of values at ``points``. It omits a mask or an outline that lies elsewhere.

        ``boundary`` is the mask if there is no other.
        """

        def build_masked(rings: Lines) -> Basemap:
            if not is_spherical:
                return cls(rings)
            projection = Projection.from_points(np.vstack([*map(subdivide_line, rings)] or [points]))
            return cls([part for ring in rings for part in projection.split_line(ring)], (), projection)

        basemap = build_masked(mask)
        if mask and basemap.has_overlap(basemap.mask, points):
            basemap = replace(basemap, used_options=frozenset({"mask"}))
        else:
            basemap = build_masked(boundary)
        if basemap.projection is not None:
            outline = [part for line in outline for part in basemap.projection.split_line(line)]
        if outline and basemap.has_overlap(outline, points):
            return replace(basemap, outline=outline, used_options=basemap.used_options | {"outline"})
        return basemap

    def _wrap_points(self, points: np.ndarray) -> np.ndarray:
        return points if self.projection is None else self.projection.wrap_points(points)

    def _project_lines(self, lines: Lines) -> Lines:
        return lines if self.projection is None else list(map(self.projection.project_points, lines))

    def has_overlap(self, lines: Lines, points: np.ndarray) -> bool:
        """Whether the bounding boxes intersect."""
        if not lines:
            return False
        vertices, points = np.vstack(lines), self._wrap_points(points)
        return bool((vertices.min(0) <= points.max(0)).all() and (points.min(0) <= vertices.max(0)).all())

    @property
    def is_world_map(self) -> bool:
        return self.projection is not None and self.projection.is_global

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """The positions of the rows of ``points`` on the axes."""
        return self._project_lines([self._wrap_points(points)])[0]

    def transform_cells(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The index and the positions of each cell on the axes. See `Projection.split_cells`."""
        if self.projection is None:
            return np.arange(len(corners)), corners
        indices, corners = self.projection.split_cells(corners)
        return indices, self.projection.project_points(corners)

    def find_visible(self, points: np.ndarray) -> np.ndarray:
        """Whether each row of ``points`` is inside the mask, by its winding number."""
        if not self.mask:
            return np.ones(len(points), bool)
        points, winding_numbers = self._wrap_points(points), np.zeros(len(points))
        for ring in self.mask:
            rows = np.flatnonzero(((points >= ring.min(0)) & (points <= ring.max(0))).all(1))
            x, y = (ring - ring[0]).T
            winding_numbers[rows] += np.sign(x[:-1] @ y[1:] - x[1:] @ y[:-1]) * Path(ring).contains_points(
                points[rows]
            )
        return winding_numbers > 0

    @cached_property
    def _clip_rings(self) -> Lines:
        if self.mask or self.projection is None or not self.projection.is_global:
            return self._project_lines(self.mask)
        return self._project_lines([self.projection.build_edge()])

    @cached_property
    def bounds(self) -> np.ndarray | None:
        """The lower and the upper limits of the axes, if the mask or the world determines them."""
        if self.projection is not None and self.projection.is_global:
            vertices = self.projection.project_points(self.projection.build_edge())
        elif self.mask:
            vertices = np.vstack(self._clip_rings)
        else:
            return None
        margin = _MARGIN * np.ptp(vertices, axis=0)
        return np.array([vertices.min(0) - margin, vertices.max(0) + margin])

    def clip_artist(self, ax: Axes, artist: Artist) -> None:
        """Restrict ``artist`` to the mask, or to the world."""
        if rings := self._clip_rings:
            path = Path.make_compound_path(*(Path(ring, closed=True) for ring in rings))
            artist.set_clip_path(path, ax.transData)

    def draw_lines(self, ax: Axes) -> None:
        """Draw the graticule and the outline, and set the limits."""

        def add_lines(lines: Lines, color: str, width: float, alpha: float = 1.0) -> None:
            collection = LineCollection(
                self._project_lines(lines), colors=color, linewidths=width, alpha=alpha
            )
            ax.add_collection(collection, autolim=False)

        if self.projection is not None and self.projection.is_global:
            add_lines(self.projection.build_graticule(), GRAY, 0.4, alpha=0.6)
            add_lines([self.projection.build_edge()], GRAY, 0.8)
        if self.outline:
            add_lines(self.outline, BLACK, 0.6)
        if self.bounds is not None:
            ax.set(xlim=self.bounds[:, 0], ylim=self.bounds[:, 1])

"""Polygons in the plane or on the sphere, and integrals over them. Importing this module requires shapely."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from concept_bayes.domains.mesh_elements import Triangulation
from concept_bayes.domains.sphere import (
    EARTH_RADIUS,
    convert_to_cartesian,
    convert_to_degrees,
    select_horizontal_names,
)
from concept_bayes.domains.values import convert_to_floats, format_items

try:
    import shapely
except ImportError as error:
    raise ImportError(
        "Building a mesh and using polygons need shapely. Install it with: pip install 'concept-bayes[mesh]'"
    ) from error

RING_COLUMN = "ring"

_OUTLINE_POINT_COUNT = 4000  # distances to the outline are then accurate to 1/8000 of its length
_SUBDIVISION_COUNT = 24  # on the sphere, a triangle that the outline cuts is sampled at 24² points
_MAX_SURROUNDING_GAP = 120.0  # points whose longitudes leave no wider gap surround the polar axis
_RELATIVE_TOLERANCE = 1e-9
_KM_PER_DEGREE = np.radians(EARTH_RADIUS)


@dataclass(frozen=True, eq=False)
class Region:
    """A valid polygon or multipolygon. On the sphere, its edges are straight in longitude and latitude.

    The methods take *positions*, as `Triangulation` does.
    """

    geometry: shapely.Geometry
    is_spherical: bool

    @classmethod
    def from_input(cls, source: object, names: Sequence[str], is_spherical: bool, subject: str) -> Region:
        """Convert a geometry, a GeoDataFrame, a table of vertices in the columns ``names``, or a list of these."""
        parts = _list_polygons(source, names, subject)
        geometry = shapely.union_all(parts)
        if not geometry.area > 0:
            raise ValueError(f"{subject} has no area. Give a polygon with at least three vertices.")
        if is_spherical and (np.abs(geometry.bounds) > [360, 90, 360, 90]).any():
            raise ValueError(
                f"On the sphere, {subject} must be in degrees of (longitude, latitude), but its bounds are "
                f"{geometry.bounds}. Swap its coordinates, or convert it with .to_crs(4326)."
            )
        return cls(geometry, is_spherical)

    @classmethod
    def from_hull(cls, points: np.ndarray, is_spherical: bool) -> Region:
        """Build the convex hull of (x, y) or (longitude, latitude); around collinear points, a strip."""
        if is_spherical:
            longitudes = np.sort(points[:, 0] % 360)
            gaps = np.diff(longitudes, prepend=longitudes[-1] - 360)
            if gaps.max() <= _MAX_SURROUNDING_GAP or np.abs(points[:, 1]).max() == 90:
                south, north = points[:, 1].min(), points[:, 1].max()
                band = shapely.box(-180, -90 if south <= 0 else south, 180, 90 if north >= 0 else north)
                return cls(band, True)
            west = (longitudes[gaps.argmax()] - gaps.max() / 2 + 360) % 360 - 360
            west -= 360 * (west + 360 - gaps.max() / 2 > 360)
            points = np.column_stack([west + (points[:, 0] - west) % 360, points[:, 1]])
        hull = shapely.multipoints(points).convex_hull
        if hull.area < 1e-4 * hull.length**2:
            hull = hull.buffer(hull.length / 100, quad_segs=1)
        return cls(hull & shapely.box(-720, -90, 720, 90) if is_spherical else hull, is_spherical)

    def to_frame(self, names: Sequence[str]) -> pd.DataFrame:
        """List the vertices of each closed ring. Outer rings are counterclockwise, and holes clockwise."""
        rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(self.geometry)))
        vertices, ring_numbers = shapely.get_coordinates(rings, return_index=True)
        columns = dict(zip(select_horizontal_names(names), vertices.T, strict=True))
        return pd.DataFrame({**{name: columns[name] for name in names}, RING_COLUMN: ring_numbers})

    @cached_property
    def area(self) -> float:
        if not self.is_spherical:
            return float(self.geometry.area)
        # Lambert's cylindrical projection preserves areas.
        projected = shapely.transform(
            self.geometry.segmentize(1), lambda xy: np.column_stack([xy[:, 0], np.sin(np.radians(xy[:, 1]))])
        )
        return float(projected.area * _KM_PER_DEGREE * EARTH_RADIUS)

    def sample_outline(self, spacing: float) -> tuple[np.ndarray, np.ndarray]:
        """Return positions along the rings, at most ``spacing`` apart, and the number of the ring of each."""
        geometry = self.geometry.segmentize(spacing / (_KM_PER_DEGREE if self.is_spherical else 1))
        rings = shapely.get_rings(shapely.get_parts(geometry))
        vertices, ring_numbers = shapely.get_coordinates(rings, return_index=True)
        return convert_to_cartesian(vertices) if self.is_spherical else vertices, ring_numbers

    @property
    def _outline_spacing(self) -> float:
        return self.geometry.length * (_KM_PER_DEGREE if self.is_spherical else 1) / _OUTLINE_POINT_COUNT

    @cached_property
    def outline(self) -> KDTree:
        """Closely spaced positions along the rings."""
        return KDTree(self.sample_outline(self._outline_spacing)[0])

    @cached_property
    def _closure(self) -> shapely.Geometry:
        """The polygon with a margin for rounding errors, prepared for many queries."""
        closure = self.geometry.buffer(_RELATIVE_TOLERANCE * self.geometry.length, join_style="mitre")
        shapely.prepare(closure)
        return closure

    def contains(self, positions: np.ndarray) -> np.ndarray:
        """Return whether each position is in the polygon or on its outline."""
        points = convert_to_degrees(positions, self._closure.bounds[0]) if self.is_spherical else positions
        return shapely.intersects_xy(self._closure, points)

    def compute_distances(self, positions: np.ndarray) -> np.ndarray:
        """Compute a close lower bound on the distance of each position from the polygon."""
        distances, is_outside = np.zeros(len(positions)), ~self.contains(positions)
        distances[is_outside] = self.outline.query(positions[is_outside])[0] - self._outline_spacing / 2
        return distances.clip(0)

    def integrate_hat_functions(self, elements: Triangulation) -> np.ndarray:
        """Integrate the hat function of each node over the polygon; exactly in the plane."""
        is_cut = self.outline.query(elements.centroids)[0] <= elements.radii + self._outline_spacing
        fractions = np.repeat(self.contains(elements.centroids)[:, None] / 3, 3, axis=1)
        if len(cut := np.flatnonzero(is_cut)):
            integrate = self._sample_triangles if self.is_spherical else self._clip_triangles
            fractions[cut] = integrate(elements, cut)
        return elements.sum_at_nodes(fractions * elements.areas[:, None])

    def _clip_triangles(self, elements: Triangulation, indices: np.ndarray) -> np.ndarray:
        """The integral of a linear function is the area times its value at the centroid."""
        pieces = shapely.intersection(shapely.polygons(elements.corners[indices]), self.geometry)
        fractions = shapely.area(pieces) / elements.areas[indices]
        result, has_area = np.zeros((len(indices), 3)), fractions > _RELATIVE_TOLERANCE
        centroids = shapely.get_coordinates(shapely.centroid(pieces[has_area]))
        weights = elements.compute_barycentric_weights(centroids, indices[has_area])
        result[has_area] = fractions[has_area, None] * weights.clip(0)
        return result

    def _sample_triangles(self, elements: Triangulation, indices: np.ndarray) -> np.ndarray:
        """The midpoint rule on congruent subtriangles."""
        cells = np.indices((_SUBDIVISION_COUNT,) * 2).reshape(2, -1).T
        centers = np.vstack([cells + 1 / 3, cells + 2 / 3]) / _SUBDIVISION_COUNT
        centers = centers[centers.sum(1) < 1]
        weights = np.column_stack([centers, 1 - centers.sum(1)])
        is_inside = self.contains((weights @ elements.corners[indices]).reshape(-1, 3))
        return is_inside.reshape(len(indices), -1) @ weights / len(weights)


def _list_polygons(source: object, names: Sequence[str], subject: str) -> list[shapely.Geometry]:
    if isinstance(source, shapely.Geometry):
        source = [source]
    elif hasattr(source, "geom_type"):  # a GeoDataFrame or a GeoSeries
        source = getattr(source, "geometry")  # noqa: B009
    if isinstance(source, list | tuple | pd.Series | np.ndarray) and len(source):
        items = pd.Series(list(source), getattr(source, "index", None) if hasattr(source, "iloc") else None)
        if items.map(lambda item: isinstance(item, shapely.Geometry)).any():
            for row, item in items.items():
                _check_polygon(item, subject if len(items) == 1 else f"Row {row!r} of {subject}")
            return list(items)
    rings = [_build_ring(table, subject) for table in _split_rings(source, names, subject)]
    return [reduce(shapely.symmetric_difference, rings)]  # a ring inside another is a hole


def _check_polygon(geometry: object, subject: str) -> None:
    if not isinstance(geometry, shapely.Polygon | shapely.MultiPolygon):
        raise TypeError(f"{subject} must be a Polygon or a MultiPolygon, but is {type(geometry).__name__}.")
    if not geometry.is_valid:
        raise ValueError(
            f"{subject} is not a valid polygon: {shapely.is_valid_reason(geometry)}. Correct its vertices, or "
            "repair it with shapely.make_valid(polygon, method='structure')."
        )


def _split_rings(source: object, names: Sequence[str], subject: str) -> list[pd.DataFrame]:
    """Convert vertices to a table of (x, y) for each ring, which keeps the index of their rows."""
    if isinstance(source, list | tuple) and source and np.ndim(source[0]) == 2:
        return [ring for part in source for ring in _split_rings(part, names, subject)]
    if not isinstance(source, pd.DataFrame | dict):
        array = convert_to_floats(source, subject)
        if array.ndim != 2 or array.shape[1] != 2:
            raise ValueError(f"{subject} needs vertices of shape (n, 2), but has shape {array.shape}.")
        source = dict(zip(names, array.T, strict=True))
    table = pd.DataFrame(source)
    columns = list(names if set(names) <= set(table) else table.columns.drop(RING_COLUMN, errors="ignore"))
    if len(columns) != 2:
        raise ValueError(
            f"{subject} needs the columns {format_items(names)}, but has {format_items(columns)}."
        )
    vertices = table[columns].rename(columns=str)
    vertices = vertices[list(select_horizontal_names(list(vertices)))]
    if RING_COLUMN not in table or table.empty:
        return [vertices]
    return [ring for _, ring in vertices.groupby(table[RING_COLUMN].to_numpy(), dropna=False)]


def _build_ring(table: pd.DataFrame, subject: str) -> shapely.Polygon:
    vertices = convert_to_floats(table.to_numpy(), subject)
    if (is_invalid := ~np.isfinite(vertices).all(1)).any():
        raise ValueError(
            f"{subject} is NaN or infinite in rows {format_items(table.index[is_invalid])}. Drop them, and number "
            f"separate rings in a column {RING_COLUMN!r}."
        )
    is_distinct = (vertices != np.roll(vertices, -1, axis=0)).any(1)
    vertices, rows = vertices[is_distinct], table.index[is_distinct]
    if len(vertices) < 3 or not shapely.multipoints(vertices).convex_hull.area:
        raise ValueError(f"Rows {format_items(table.index)} of {subject} are collinear, and enclose no area.")
    polygon = shapely.Polygon(vertices)
    if not polygon.is_valid:
        edges = shapely.linestrings(np.stack([vertices, np.roll(vertices, -1, axis=0)], axis=1))
        first, second = shapely.STRtree(edges).query(edges, "intersects")
        is_crossing = (second - first > 1) & (second - first < len(edges) - 1)
        crossing = np.unique([first[is_crossing], second[is_crossing]])
        raise ValueError(
            f"{subject} intersects itself, at the edges that start in rows {format_items(rows[crossing])}. List "
            f"the vertices in order along the outline, and number separate rings in a column {RING_COLUMN!r}."
        )
    return polygon

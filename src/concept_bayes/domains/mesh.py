"""A triangulation, on which a field is piecewise linear."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from concept_bayes.domains.base import AxisNames, Domain
from concept_bayes.domains.dates import Column
from concept_bayes.domains.location import Location, parse_coordinates
from concept_bayes.domains.mesh_elements import Triangulation
from concept_bayes.domains.points import Points
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.domains.sphere import (
    check_degrees,
    check_planar_span,
    compute_extent,
    convert_to_cartesian,
    convert_to_degrees,
    select_horizontal_names,
)
from concept_bayes.domains.state import DomainState
from concept_bayes.domains.values import (
    convert_to_floats,
    copy_read_only,
    format_items,
    is_number,
    resolve_order,
)
from concept_bayes.registry import register

if TYPE_CHECKING:
    from concept_bayes.domains.mesh_regions import Region

_MAX_UNCOVERED_FRACTION = 0.02  # of a polygon's area; flat triangles on a sphere lack about as much
_MAX_OUTSIDE_FRACTION = 0.02  # of the extent: how far a point may lie outside a simplified boundary


@register("mesh")
class Mesh(Domain):
    """Triangles in the plane or on the sphere, over which a field is linear.

    ``matern`` and ``smooth`` are sparse on a mesh, by finite elements (Lindgren, Rue and Lindström 2011), and their
    cost depends on the number of nodes and not of the data. `from_points` builds one.

    Parameters
    ----------
    nodes : DataFrame or array
        Two coordinates for each node. An array's columns are called x and y, or lon and lat on the sphere.
    triangles : array or DataFrame
        The three nodes of each triangle, as row numbers of ``nodes`` from 0.
    boundary : polygon, optional
        The region that ``integral`` and ``observe_points`` cover; by default all triangles. It is a shapely
        geometry, a GeoDataFrame or a table of vertices. A column "ring" in the table, or a list of tables, gives
        several rings, and a ring inside another is a hole.
    sphere : bool, optional
        Whether the coordinates are longitude and latitude in degrees. Lengths are then chords in km.

    Attributes
    ----------
    triangles : numpy.ndarray
        The nodes of each triangle, with shape (count, 3).
    sphere : bool or None
        As given.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> mesh = cb.Mesh([[0, 0], [1, 0], [0, 1], [1, 1]], [[0, 1, 2], [1, 3, 2]])
    >>> mesh
    Mesh(4 nodes, 2 triangles in x, y)
    >>> mesh.locate(x=0.25, y=0.5).matrix.toarray()
    array([[0.25, 0.25, 0.5 , 0.  ]])
    """

    dims = ("node",)
    triangles: np.ndarray
    sphere: bool | None
    _boundary: pd.DataFrame | None
    _has_inferred_boundary: bool

    def __init__(
        self, nodes: object, triangles: ArrayLike, *, boundary: object = None, sphere: bool | None = None
    ) -> None:
        if isinstance(nodes, pd.DataFrame):
            nodes = nodes.drop(columns="node", errors="ignore")
        points = _convert_points(nodes, sphere, "nodes")
        vars(self).update(
            _columns={name: copy_read_only(column) for name, column in points.to_frame().items()},
            triangles=_convert_triangles(triangles, points.size),
            sphere=points.sphere,
            _boundary=None,
            _has_inferred_boundary=False,
        )
        self.elements.validate()
        if boundary is not None:
            region = self._build_region(boundary, "boundary")
            vars(self).update(_boundary=region.to_frame(self.coordinate_names))
            vars(self).update(_quadrature_weights=self._integrate_over(region, "boundary"))

    @classmethod
    def from_points(
        cls,
        points: object,
        max_edge: float | None = None,
        cutoff: float | None = None,
        boundary: object = None,
        *,
        extension: float | None = None,
        sphere: bool | None = None,
    ) -> Self:
        """Build a mesh that is fine within a boundary, and ever coarser in an extension around it.

        The extension keeps the edge of the mesh, where the prior variance doubles, away from the data. It needs
        ``pip install 'concept-bayes[mesh]'``.

        Parameters
        ----------
        points : DataFrame, array or GeoDataFrame
            The two coordinates of the data. Duplicates are allowed.
        max_edge : float, optional
            The longest edge within the boundary. The default gives at least 2,600 nodes there, and more for more
            points, unless twice ``cutoff`` is longer.
        cutoff : float, optional
            The points become nodes, except those within this distance of an earlier one. The default is
            half of ``max_edge``.
        boundary : polygon, optional
            The region of interest, as in `Mesh`; by default the convex hull of the points.
        extension : float, optional
            The width of the extension; by default that of the region. With 0 the mesh ends at the boundary and
            omits its holes, so that the field is not correlated across them.
        sphere : bool, optional
            Whether the coordinates are longitude and latitude in degrees. All lengths are then in km.

        Returns
        -------
        Mesh
            A mesh with the coordinate names of ``points``.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> mesh = cb.Mesh.from_points([[0, 0], [4, 0], [0, 3]], max_edge=1)
        >>> round(float(mesh.compute_quadrature_weights().sum()), 6)
        6.0
        """
        from concept_bayes.domains.mesh_generation import MeshGenerator
        from concept_bayes.domains.mesh_regions import Region

        for name, value in {"max_edge": max_edge, "cutoff": cutoff, "extension": extension}.items():
            if value is not None and not (is_number(value) and value >= 0 and (value or name != "max_edge")):
                raise ValueError(f"{name} must be one positive number, but is {value!r}.")
        sites = _convert_points(points, sphere, "points")
        names, positions, is_spherical = sites.names, sites.embedding, bool(sites.sphere)
        horizontal_names = select_horizontal_names(names)
        coordinates = sites.to_frame()[list(horizontal_names)].to_numpy()
        point_count = len(np.unique(positions, axis=0))
        if boundary is not None:
            region = Region.from_input(boundary, names, is_spherical, "boundary")
            tolerance = 0 if extension == 0 else _MAX_OUTSIDE_FRACTION * np.sqrt(region.area)
            _check_inside(region, coordinates, sites.row_index, "boundary", tolerance)
        elif point_count > 1:
            region = Region.from_hull(coordinates, is_spherical)
        else:
            raise ValueError("All rows of points are at one position, which spans no region. Give boundary=.")
        elements = MeshGenerator.from_options(region, point_count, max_edge, cutoff, extension).triangulate(
            positions
        )
        nodes = elements.positions
        if is_spherical:
            center = (region.geometry.bounds[0] + region.geometry.bounds[2]) / 2
            nodes = convert_to_degrees(nodes, float(np.clip(center - 180, -360, 0)))
        columns = dict(zip(horizontal_names, nodes.T, strict=True))
        return cls._assemble(
            {name: columns[name] for name in names},
            elements.triangles,
            sites.sphere,
            region.to_frame(names),
            has_inferred_boundary=boundary is None,
        )

    @classmethod
    def _assemble(
        cls,
        columns: Mapping[str, np.ndarray],
        triangles: np.ndarray,
        sphere: bool | None,
        boundary: pd.DataFrame | None,
        has_inferred_boundary: bool,
    ) -> Self:
        """Build a mesh from parts that are known to be valid."""
        mesh = cls.__new__(cls)
        vars(mesh).update(
            _columns={name: copy_read_only(column) for name, column in columns.items()},
            triangles=copy_read_only(triangles),
            sphere=sphere,
            _boundary=boundary,
            _has_inferred_boundary=has_inferred_boundary,
        )
        return mesh

    @property
    def nodes(self) -> pd.DataFrame:
        """The coordinates, with one row for each node."""
        return self.to_frame()

    @property
    def boundary(self) -> pd.DataFrame | None:
        """The vertices of the region of interest, with a column "ring"; None if it is the whole mesh.

        Each ring is closed. Outer rings are counterclockwise, and holes clockwise.
        """
        return None if self._boundary is None else self._boundary.copy()

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self._columns)

    # Geometry

    @cached_property
    def elements(self) -> Triangulation:
        """The finite elements, in the coordinates of ``embedding``."""
        return Triangulation(self._embed(self._stack_horizontal(self._columns)), self.triangles)

    def _embed(self, coordinates: np.ndarray) -> np.ndarray:
        return convert_to_cartesian(coordinates) if self.sphere else coordinates

    def _stack_horizontal(self, columns: Mapping[str, Column] | pd.DataFrame) -> np.ndarray:
        names = select_horizontal_names(self.coordinate_names)
        return np.column_stack([convert_to_floats(columns[name], f"Coordinate {name!r}") for name in names])

    @property
    def embedding(self) -> np.ndarray:
        return self.elements.positions

    @cached_property
    def embedding_extents(self) -> list[tuple[str, float]]:
        """The coordinates share one unit, and the extension does not count."""
        positions = self.embedding
        if self._boundary is not None:
            positions = self._stack_horizontal(self._boundary)
            if self.sphere:
                positions = self.embedding[self._is_within_bounds(positions)]
        names = ["sphere"] * 3 if self.sphere else select_horizontal_names(self.coordinate_names)
        return [(name, compute_extent(positions) / len(names) ** 0.5) for name in names]

    def _is_within_bounds(self, lon_lat: np.ndarray) -> np.ndarray:
        """Whether each node is in the bounding box of ``lon_lat``; true for all if fewer than two are."""
        lower, upper = lon_lat.min(0), lon_lat.max(0)
        nodes = convert_to_degrees(self.embedding, lower[0])
        is_inside = ((nodes >= lower) & (nodes <= upper)).all(1)
        return is_inside if is_inside.sum() > 1 else np.ones(self.size, bool)

    @property
    def cell_volume(self) -> np.ndarray:
        """A third of the area of the triangles at each node: the lumped mass matrix."""
        return self.elements.masses

    def find_components(self) -> np.ndarray:
        return self.elements.components

    # Integrals

    def compute_quadrature_weights(self) -> np.ndarray:
        """Return the integral of each node's basis function over ``boundary``."""
        return self._quadrature_weights.copy()

    @cached_property
    def _quadrature_weights(self) -> np.ndarray:
        if self._boundary is None:
            return self.elements.masses
        return self._build_region(self._boundary, "boundary").integrate_hat_functions(self.elements)

    def compute_window_weights(self, window: object, location: Location | None = None) -> np.ndarray:
        """Return the integral of each node's basis function over a polygon. See `Domain.compute_window_weights`."""
        if window is None and self._has_inferred_boundary and location is not None:
            raise ValueError(
                "The region in which points were recorded is unknown: the mesh covers their convex hull. Give it "
                "as window=, or as boundary= to Mesh.from_points."
            )
        if window is None and self._boundary is None:
            return self.compute_quadrature_weights()
        subject = "boundary" if window is None else "window"
        region = self._build_region(self._boundary if window is None else window, subject)
        if location is not None:
            _check_inside(region, self._stack_horizontal(location.frame), location.row_index, subject)
        return self.compute_quadrature_weights() if window is None else self._integrate_over(region, subject)

    def _build_region(self, polygon: object, subject: str) -> Region:
        from concept_bayes.domains.mesh_regions import Region

        return Region.from_input(polygon, self.coordinate_names, bool(self.sphere), subject)

    def _integrate_over(self, region: Region, subject: str) -> np.ndarray:
        weights = region.integrate_hat_functions(self.elements)
        covered = weights.sum() / region.area
        if covered < 1 - (_MAX_UNCOVERED_FRACTION if self.sphere else 1e-6):
            raise ValueError(
                f"The mesh covers only {covered:.4%} of {subject}, whose bounds are {region.geometry.bounds}. Check "
                "its units and the order of its coordinates, or pass it as boundary= to Mesh.from_points."
            )
        return weights

    # Evaluation

    def locate(self, /, *args: object, **kwargs: object) -> Location:
        """Interpolate linearly in the triangle that contains each location. This implements ``.at``.

        Parameters
        ----------
        *args
            One table with a column for each coordinate, or one array with a row for each location.
        **kwargs
            Instead, the values of each coordinate by name. They broadcast.
        """
        columns, shape, row_index = parse_coordinates(self.coordinate_names, args, kwargs)
        frame = pd.DataFrame(
            {name: convert_to_floats(columns[name], f"Coordinate {name!r}") for name in columns}
        )
        matrix = self.build_interpolation(frame if row_index is None else frame.set_axis(row_index))
        positions = self._embed(self._stack_horizontal(frame))
        interpolated_axes = self.dims if matrix.nnz > len(frame) else ()
        is_known = np.ones(len(frame), bool)
        return Location(matrix, frame, shape, positions, is_known, row_index, interpolated_axes, self.sphere)

    def build_interpolation(self, coordinates: pd.DataFrame) -> sparse.csr_array:
        points, rows = self._stack_horizontal(coordinates), coordinates.index
        if (is_invalid := ~np.isfinite(points).all(1)).any():
            raise ValueError(
                f"The coordinates are NaN, missing or infinite in rows {format_items(rows[is_invalid])}. Drop them."
            )
        if self.sphere:
            check_degrees(points, rows)
        positions = self._embed(points)
        triangle_indices = self.elements.find_triangles(positions)
        if (is_outside := triangle_indices < 0).any():
            if self.sphere is None:
                check_planar_span(
                    self._columns, {name: column.to_numpy() for name, column in coordinates.items()}
                )
            swapped = self._embed(points[:, ::-1])
            raise ValueError(
                f"Rows {format_items(rows[is_outside])} are outside the mesh (the first: "
                f"{coordinates[is_outside].iloc[0].to_dict()}). "
                + _advise_on_outside(
                    bool((self.elements.find_triangles(swapped) >= 0).all()),
                    "Check their units, or build the mesh from all points, or with a boundary= that holds them.",
                )
            )
        return self.elements.build_interpolation(positions, triangle_indices)

    def _find_nodes(self, coordinates: Mapping[str, Column]) -> np.ndarray:
        matrix = Points(self._columns, sphere=bool(self.sphere)).locate(coordinates).matrix
        return (matrix @ np.arange(1, self.size + 1)).astype(int) - 1

    # Difference operators

    def build_roughness_root(
        self, order: int | None = None, axis: AxisNames = None
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return a root of C (C⁻¹G)ᵏ, whose null space is the constants. See `Domain.build_roughness_root`."""
        if axis is not None and set(np.atleast_1d(axis)) not in (set(self.coordinate_names), set(self.dims)):
            raise ValueError(
                f"A mesh is smoothed along both coordinates, but axis is {axis!r}. Leave axis= out."
            )
        return self.elements.build_root(
            resolve_order(order, self.default_order)
        ), self.elements.build_null_basis()

    def compute_roughness_spectrum(self, order: int | None = None, axis: AxisNames = None) -> Spectrum | None:
        power = resolve_order(order, self.default_order)
        return self.elements.compute_spectrum(range(power, power + 1))

    # Saving

    def get_state(self) -> DomainState:
        boundary = self._boundary
        return {
            "names": list(self.coordinate_names),
            "nodes": np.column_stack(list(self._columns.values())),
            "triangles": self.triangles,
            "sphere": bool(self.sphere),
            "boundary": None if boundary is None else boundary.to_numpy(float),
            "has_inferred_boundary": self._has_inferred_boundary,
        }

    @classmethod
    def from_state(cls, state: DomainState) -> Self:
        names, boundary = [str(name) for name in state["names"]], state["boundary"]
        return cls._assemble(
            dict(zip(names, np.transpose(state["nodes"]), strict=True)),
            np.asarray(state["triangles"], int),
            bool(state["sphere"]),
            None
            if boundary is None
            else pd.DataFrame(boundary, columns=[*names, "ring"]).astype({"ring": int}),
            bool(state["has_inferred_boundary"]),
        )

    def __repr__(self) -> str:
        surface = " on the sphere" if self.sphere else ""
        names = ", ".join(self.coordinate_names)
        return f"Mesh({self.size} nodes, {len(self.triangles)} triangles in {names}{surface})"


def _convert_points(source: object, sphere: bool | None, subject: str) -> Points:
    points = Points(source, sphere=sphere)
    if len(points.names) != 2 or not all(column.dtype.kind == "f" for _, column in points.to_frame().items()):
        raise ValueError(
            f"{subject} must have two columns of numbers, but has {format_items(points.names, 12)}. Select the "
            "coordinates, as in df[['x', 'y']]."
        )
    if reserved := {"node", "ring"}.intersection(points.names):
        raise ValueError(f"{reserved.pop()!r} cannot name a coordinate of a mesh. Rename that column.")
    return points


def _convert_triangles(source: ArrayLike, node_count: int) -> np.ndarray:
    indices = convert_to_floats(source, "triangles")
    if indices.ndim != 2 or indices.shape[1] != 3 or not len(indices):
        raise ValueError(f"triangles must have shape (count, 3), but has shape {indices.shape}.")
    is_valid = (indices >= 0) & (indices < node_count) & (indices == np.round(indices))
    if not is_valid.all():
        is_one_based = indices.min() == 1 and indices.max() == node_count
        raise ValueError(
            f"Rows {format_items(np.flatnonzero(~is_valid.all(1)))} of triangles are not whole numbers from 0 to "
            f"{node_count - 1}."
            + (" They count from 1, as in R: pass triangles - 1." if is_one_based else "")
        )
    return copy_read_only(indices.astype(int))


def _check_inside(
    region: Region, coordinates: np.ndarray, row_index: pd.Index | None, subject: str, tolerance: float = 0
) -> None:
    """Reject the rows of (x, y) or (longitude, latitude) that are farther than ``tolerance`` outside ``region``."""

    def find_outside(points: np.ndarray) -> np.ndarray:
        positions = convert_to_cartesian(points) if region.is_spherical else points
        return region.compute_distances(positions) > tolerance if tolerance else ~region.contains(positions)

    if (is_outside := find_outside(coordinates)).any():
        rows = np.flatnonzero(is_outside) if row_index is None else row_index[is_outside]
        raise ValueError(
            f"Rows {format_items(rows)} of the points are outside {subject}, or in one of its holes. "
            + _advise_on_outside(
                not find_outside(coordinates[:, ::-1]).any(),
                f"Check their units, drop them, or enlarge {subject}.",
            )
        )


def _advise_on_outside(is_inside_if_swapped: bool, advice: str) -> str:
    return "The two coordinates appear to be swapped." if is_inside_if_swapped else advice

"""Scattered points."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from concept_bayes.domains.alignment import align_columns, get_row_index
from concept_bayes.domains.base import AxisNames, Domain
from concept_bayes.domains.dates import (
    Column,
    contains_dates,
    from_utc,
    get_timezone,
    parse_dates,
    to_numbers,
)
from concept_bayes.domains.location import (
    Location,
    extract_point_coordinates,
    has_point_geometry,
    parse_coordinates,
)
from concept_bayes.domains.matrices import (
    build_polynomial_basis,
    build_selection_matrix,
    find_polynomial_degree,
)
from concept_bayes.domains.sphere import (
    EARTH_RADIUS,
    check_degrees,
    check_planar_span,
    compute_extent,
    convert_to_cartesian,
    select_horizontal_names,
    validate_sphere_option,
)
from concept_bayes.domains.state import DomainState, decode_column, encode_column
from concept_bayes.domains.values import (
    check_coordinate_name,
    convert_coordinates,
    copy_read_only,
    format_items,
    resolve_order,
    to_column,
)
from concept_bayes.registry import register


@register("points")
class Points(Domain):
    """Scattered points, in any number of dimensions.

    Parameters
    ----------
    coords : array, DataFrame or mapping, optional
        One row per point. An array's columns are called x, y and z (x0, x1, ... if there are more).
        Dates are measured in days. A GeoDataFrame of points gives its geometry.
    sphere : bool, optional
        Whether two coordinates are the longitude and the latitude in degrees: those named lon and lat, or else the
        first two. Distances are then chords in km. It is required if columns with these names span more than 180°.
    **columns : array
        The coordinates by name, instead of `coords`.

    Examples
    --------
    >>> Points(x=[0.0, 1.0, 4.0], y=[2.0, 2.0, 3.0])
    Points(3 points in x, y)
    >>> Points(lon=[179.0, -179.0], lat=[0.0, 0.0], sphere=True)
    Points(2 points in lon, lat on the sphere)
    """

    dims = ("point",)
    sphere: bool | None

    def __init__(self, /, coords: object = None, *, sphere: bool | None = None, **columns: object) -> None:
        sphere = validate_sphere_option(sphere)
        if has_point_geometry(coords):
            coords = extract_point_coordinates(coords, ("lon", "lat") if sphere else ("x", "y"))
        if (coords is None) == (not columns):
            raise TypeError("Give Points one array or table of coordinates, or keywords such as x= and y=.")
        inputs = align_columns(columns or _name_columns(coords, bool(sphere)))
        for name in inputs:
            check_coordinate_name(name)
        if "point" in inputs:
            raise ValueError(
                "'point' numbers the points, so it cannot name a coordinate. Rename that column."
            )
        table = {name: to_column(column) for name, column in inputs.items()}
        shapes = {column.shape for column in table.values()}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or shape == (0,):
            raise ValueError("Points needs at least one point, and 1-D coordinates of the same length.")
        vars(self).update(
            _columns={name: _convert_column(name, column) for name, column in table.items()},
            row_index=get_row_index(
                coords if isinstance(coords, pd.DataFrame) else next(iter(inputs.values()))
            ),
            sphere=sphere,
        )
        self._check_angles(self._columns, self.row_index)

    def _check_angles(self, columns: Mapping[str, Column], row_index: pd.Index | None) -> None:
        if self.sphere:
            check_degrees(self._stack_angles(columns), row_index)
        elif self.sphere is None:
            check_planar_span(self._columns, columns)

    def _stack_angles(self, columns: Mapping[str, Column]) -> np.ndarray:
        return np.column_stack([to_numbers(columns[name]) for name in select_horizontal_names(self.names)])

    @property
    def _euclidean_names(self) -> list[str]:
        angle_names = select_horizontal_names(self.names) if self.sphere else ()
        return [name for name in self.names if name not in angle_names]

    def _stack_positions(self, columns: Mapping[str, Column]) -> np.ndarray:
        """On the sphere, three Cartesian coordinates come first."""
        cartesian = [convert_to_cartesian(self._stack_angles(columns))] if self.sphere else []
        return np.column_stack(cartesian + [to_numbers(columns[name]) for name in self._euclidean_names])

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coordinate."""
        return self.coordinate_names

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self._columns)

    @property
    def embedding(self) -> np.ndarray:
        return self._stack_positions(self._columns)

    @property
    def embedding_extents(self) -> list[tuple[str, float]] | None:
        if not self.sphere:
            return None
        positions = self.embedding
        extents = np.ptp(positions[:, 3:], axis=0).tolist()
        angular = [("sphere", compute_extent(positions[:, :3]) / 3**0.5)] * 3
        return angular + list(zip(self._euclidean_names, extents, strict=True))

    def locate(self, /, *args: object, **kwargs: object) -> Location:
        """Select the first point at each location. This implements ``.at``.

        Where there is no point, ``is_known`` is False, and only a kernel can predict the value.

        Parameters
        ----------
        *args
            One table with a column for each coordinate, or one array with a row for each location.
        **kwargs
            Instead, the values of each coordinate by name. They broadcast.

        Examples
        --------
        >>> Points(x=[0.0, 1.0, 4.0], y=[2.0, 2.0, 3.0]).locate(x=[4.0, 9.0], y=3.0).is_known
        array([ True, False])
        """
        requested, shape, row_index = parse_coordinates(self.names, args, kwargs)
        columns = self._convert_columns(requested)
        self._check_angles(columns, row_index)
        positions = self._stack_positions(columns)
        nodes = self._find_nodes_at(positions)
        matrix = build_selection_matrix(nodes, self.size)
        return Location(
            matrix, pd.DataFrame(columns), shape, positions, nodes >= 0, row_index, sphere=self.sphere
        )

    def _convert_columns(self, coordinates: Mapping[str, Column]) -> dict[str, Column]:
        return {name: _convert_column(name, coordinates[name], self._columns[name]) for name in self.names}

    def _find_nodes(self, coordinates: Mapping[str, Column]) -> np.ndarray:
        return self._find_nodes_at(self._stack_positions(self._convert_columns(coordinates)))

    def _find_nodes_at(self, positions: np.ndarray) -> np.ndarray:
        """Return the first node within rounding error of each position, or -1."""
        tree, tolerances, first_nodes = self._point_index
        _, nearest = tree.query(positions / tolerances, p=np.inf, distance_upper_bound=1.0)
        return np.append(first_nodes, -1)[nearest]

    @cached_property
    def _point_index(self) -> tuple[KDTree, np.ndarray, np.ndarray]:
        """A k-d tree of the distinct points in units of their tolerances, those, and the first node at each point."""
        distinct, first_nodes = np.unique(self.embedding, axis=0, return_index=True)
        tolerances = 1e-12 * np.ptp(distinct, axis=0) + 4 * np.finfo(float).eps * np.abs(distinct).max(axis=0)
        if self.sphere:  # the rounding of a longitude that is given modulo 360
            tolerances[:3] = 1e-13 * EARTH_RADIUS
        tolerances[tolerances == 0] = 1e-100
        return KDTree(distinct / tolerances), tolerances, first_nodes

    def build_roughness_root(
        self, order: int | None = None, axis: AxisNames = None
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return weighted divided differences along the only coordinate. See `Domain.build_roughness_root`."""
        if len(self.names) > 1:
            raise TypeError(
                "smooth needs Points with one coordinate. Use matern or rbf, or a Grid with .at(...)."
            )
        if axis is not None and tuple(np.atleast_1d(axis)) != self.names:
            raise ValueError(f"Unknown axis {axis!r}; the points have {format_items(self.names)}.")
        order, positions = resolve_order(order, self.default_order), self.embedding[:, 0]
        knots = np.sort(positions)
        if len(knots) <= order or (np.diff(knots) == 0).any():
            raise ValueError(
                f"smooth of order {order} needs more than {order} points, with no duplicates. Build the "
                "Points from numpy.unique(x), and observe the field at .at(x)."
            )
        differences = build_selection_matrix(np.argsort(positions), self.size)
        for k in range(1, order + 1):  # k! times the divided differences of order k
            differences = sparse.diags_array(k / (knots[k:] - knots[:-k])) @ (
                differences[1:] - differences[:-1]
            )
        root = sparse.diags_array(np.sqrt((knots[order:] - knots[:-order]) / order)) @ differences
        return sparse.csr_array(root), sparse.csr_array(build_polynomial_basis(positions, order))

    def _describe_trend(self, vector: np.ndarray) -> str | None:
        for name, positions in zip(self.names, self.embedding.T, strict=True) if not self.sphere else ():
            if self.size > 2 and (degree := find_polynomial_degree(positions, vector, max_degree=2)):
                return f"{'slope' if degree == 1 else 'curvature'} along {name}"
        return None

    def get_state(self) -> DomainState:
        columns = [{"name": name, "values": encode_column(values)} for name, values in self._columns.items()]
        return {"columns": columns, "sphere": True} if self.sphere else {"columns": columns}

    @classmethod
    def from_state(cls, state: DomainState) -> Self:
        columns = {column["name"]: decode_column(column["values"]) for column in state["columns"]}
        return cls(columns, sphere=bool(state.get("sphere")))

    def __repr__(self) -> str:
        return (
            f"Points({self.size} points in {', '.join(self.names)}{' on the sphere' if self.sphere else ''})"
        )


def _name_columns(coords: object, is_spherical: bool) -> dict[str, object]:
    if isinstance(coords, pd.Series | pd.Index) and isinstance(coords.name, str):
        return {coords.name: coords}
    if isinstance(coords, Mapping) or (isinstance(coords, pd.DataFrame) and coords.columns.dtype.kind != "i"):
        return dict(coords.items())
    array = np.asanyarray(coords)
    if array.ndim not in (1, 2):
        raise ValueError(f"Points needs an array of shape (n,) or (n, d), but got shape {array.shape}.")
    columns = [array] if array.ndim == 1 else list(array.T)
    names = ["x", "y", "z"] if len(columns) <= 3 else [f"x{index}" for index in range(len(columns))]
    return dict(zip(["lon", "lat", *names[2:]] if is_spherical else names, columns, strict=False))


def _convert_column(name: str, values: Column, reference: Column | None = None) -> Column:
    """Convert to finite coordinates, with the type and the time zone of ``reference`` if it is given."""
    subject = f"Coordinate {name!r}"
    if reference is None:
        reference = parse_dates(values, subject) if contains_dates(values) else np.zeros(0)
    column = convert_coordinates(values, reference, subject)
    if len(invalid_rows := np.flatnonzero(~np.isfinite(column))):
        raise ValueError(
            f"{subject} is NaN, missing or infinite in rows {format_items(invalid_rows)}. Drop them."
        )
    column = column if column.dtype.kind == "M" else column.astype(float)
    return from_utc(copy_read_only(column), get_timezone(reference))

"""Regular grids in any number of dimensions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains import stencils
from concept_bayes.domains.alignment import CoordinateLabels, Dimension, get_row_index
from concept_bayes.domains.axis import Axis, Intersection, broadcast_along_axis
from concept_bayes.domains.axis_spec import parse_axis
from concept_bayes.domains.base import AxisNames, Domain
from concept_bayes.domains.dates import Column, from_utc
from concept_bayes.domains.location import Location, parse_coordinates
from concept_bayes.domains.matrices import DIRECTION_TOLERANCE, find_polynomial_degree
from concept_bayes.domains.spectral import Spectrum, compute_lattice_spectrum
from concept_bayes.domains.state import DomainState
from concept_bayes.domains.values import MAX_NODES, check_size, format_items, resolve_order
from concept_bayes.registry import register

_INTERPOLATION_THRESHOLD = 0.01  # in steps: nearer coordinates count as nodes, since files print few digits
_MAX_TREND_DEGREE = 3  # a direction of a higher degree is described by its nodes


@register("grid")
class Grid(Domain):
    """A regular grid that approximates a continuum.

    Parameters
    ----------
    periodic : str or list of str
        The axes that wrap around. Their `stop` is left out.
    **axes
        Each is ``n`` (for 0..n−1), ``(start, stop, n)``, ``(start, stop, step)`` with a float or a duration
        such as ``"7D"`` or ``"MS"`` as step, a dict of those keys, evenly spaced values, or a list of
        strings. Both ends are included; a step that does not divide the span runs past `stop`. Dates are
        measured in days, and keep their time zone. A grid has at most 2²⁴ nodes.

    Examples
    --------
    >>> Grid(x=(0, 1, 11), colour=["r", "g", "b"]).shape
    (11, 3)
    >>> Grid(time=("2024-01-01", "2024-12-01", "MS"))
    Grid(time=('2024-01-01', '2024-12-01', 12))
    """

    def __init__(self, /, *, periodic: str | Iterable[str] | None = (), **axes: object) -> None:
        if periodic is not None and not np.iterable(periodic):
            raise TypeError(f"periodic= takes the names of axes, such as {list(axes)[:1]}, not {periodic!r}.")
        periodic_names = (
            [periodic] if isinstance(periodic, str) else list(() if periodic is None else periodic)
        )
        if unknown := [name for name in periodic_names if name not in axes]:
            raise ValueError(f"periodic= names {format_items(unknown)}, but the axes are {list(axes)}.")
        deferred = {name: parse_axis(name, spec, name in periodic_names) for name, spec in axes.items()}
        _check_shape(list(deferred), [axis.size for axis in deferred.values()])
        vars(self).update(
            axes=tuple(axis.build_axis(name, name in periodic_names) for name, axis in deferred.items()),
            row_index=get_row_index(*axes.values()) if len(axes) == 1 else None,
        )

    @classmethod
    def from_axes(cls, axes: Iterable[Axis]) -> Self:
        """Build a grid from the axes of other grids.

        Parameters
        ----------
        axes : iterable of Axis
            Axes with distinct names, in the order of the dimensions.

        Examples
        --------
        >>> Grid.from_axes(reversed(Grid(x=2, y=3).axes))
        Grid(y=3, x=2)
        """
        grid = object.__new__(cls)
        vars(grid)["axes"] = tuple(axes)
        _check_shape(grid.dims, grid.shape)
        return grid

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def coordinate_names(self) -> tuple[str, ...]:
        return self.dims

    @property
    def coords(self) -> dict[str, tuple[str, Column]]:
        return {axis.name: (axis.name, axis.coordinates) for axis in self.axes}

    def get_dimensions(self) -> list[Dimension]:
        labels = [
            CoordinateLabels(axis.name, pd.Index(axis.coordinates), axis.match_nodes) for axis in self.axes
        ]
        return [Dimension(len(axis.values), (axis,), axis.name, self.row_index) for axis in labels]

    def to_frame(self) -> pd.DataFrame:
        return self._build_frame(
            {axis.name: broadcast_along_axis(self.axes, axis, axis.values) for axis in self.axes}
        )

    def _build_frame(self, values: Mapping[str, np.ndarray]) -> pd.DataFrame:
        return pd.DataFrame({axis.name: from_utc(values[axis.name], axis.timezone) for axis in self.axes})

    @property
    def cell_volume(self) -> float:
        return math.prod(axis.cell_width for axis in self.axes)

    def compute_quadrature_weights(self) -> np.ndarray:
        return reduce(np.multiply.outer, [axis.compute_quadrature_weights() for axis in self.axes]).ravel()

    def find_components(self) -> np.ndarray:
        label_shape = [axis.size if axis.is_label else 1 for axis in self.axes]
        return np.broadcast_to(np.arange(math.prod(label_shape)).reshape(label_shape), self.shape).flatten()

    def get_axis(self, name: str) -> Axis:
        """Return one axis.

        Parameters
        ----------
        name : str
            One of ``dims``.

        Examples
        --------
        >>> Grid(x=(0, 1, 5)).get_axis("x").step
        0.25
        """
        if name not in self.dims:
            raise ValueError(f"Unknown axis {name!r}; the grid has {format_items(self.dims)}.")
        return self.axes[self.dims.index(name)]

    def _select_numeric_axes(self, names: AxisNames) -> list[Axis]:
        """Return the axes ``names``, which must hold numbers or dates; by default all that do."""
        if names is None:
            axes = [axis for axis in self.axes if not axis.is_label]
        else:
            axes = [self.get_axis(name) for name in dict.fromkeys(np.atleast_1d(names).tolist())]
        if not axes or any(axis.is_label for axis in axes):
            raise ValueError(f"This needs an axis of numbers or dates, not of labels, in {self}.")
        return axes

    def _select_numeric_axis(self, name: str | None) -> Axis:
        axes = self._select_numeric_axes(name)
        if len(axes) > 1:
            raise ValueError(
                f"Specify which axis is meant: one of {format_items([axis.name for axis in axes])}."
            )
        return axes[0]

    def _replace_axes(self, replacements: Mapping[str, Axis]) -> Grid:
        return Grid.from_axes(replacements.get(axis.name, axis) for axis in self.axes)

    def convert_length(self, axis_name: str | None, value: object) -> float:
        """Convert a distance to the units of an axis.

        Parameters
        ----------
        axis_name : str or None
            The axis. None means the only axis of numbers or dates.
        value : number, timedelta or str
            The distance. A date axis takes durations, and its unit is the day.

        Examples
        --------
        >>> Grid(time=("2024-01-01", "2024-12-01", "MS")).convert_length("time", "2 weeks")
        14.0
        """
        return self._select_numeric_axis(axis_name).convert_length(value)

    def locate(self, /, *args: object, **kwargs: object) -> Location:
        """Interpolate multilinearly. This implements ``.at``.

        Parameters
        ----------
        *args
            One table with a column for each axis, or one array with a row for each location.
        **kwargs
            Instead, the coordinates along each axis by name. They broadcast. An axis that is left out of
            either form keeps all its nodes, as a trailing dimension of the result.

        Examples
        --------
        >>> Grid(x=3).locate(x=[0.25, 2]).matrix.toarray()
        array([[0.75, 0.25, 0.  ],
               [0.  , 0.  , 1.  ]])
        """
        columns, shape, row_index = parse_coordinates(self.dims, args, kwargs, allows_subset=True)
        free_axes = [axis for axis in self.axes if axis.name not in columns]
        sizes = [math.prod(shape), *(axis.size for axis in free_axes)]
        check_size(
            math.prod(sizes),
            "The locations",
            f"Give all of {format_items(self.dims)}, or take fewer at a time.",
        )
        rows, *free_nodes = np.indices(sizes).reshape(len(sizes), -1)
        values, indices = {}, {}
        for axis, nodes in zip(free_axes, free_nodes, strict=True):
            values[axis.name], indices[axis.name] = axis.values[nodes], nodes.astype(float)
        for name, column in columns.items():
            values[name] = self.get_axis(name).convert_coordinates(column)[rows]
            indices[name] = self.get_axis(name).find_fractional_indices(column)[rows]
        positions = [axis.compute_positions(indices[axis.name]) for axis in self.axes if not axis.is_label]
        node_distances = {name: np.abs(indices[name] - np.round(indices[name])) for name in columns}
        return Location(
            matrix=stencils.build_multilinear_interpolation(self.axes, [indices[name] for name in self.dims]),
            frame=self._build_frame(values),
            shape=shape + tuple(axis.size for axis in free_axes),
            positions=np.column_stack(positions) if positions else None,
            is_known=np.ones(len(rows), dtype=bool),
            row_index=row_index,
            interpolated_axes=tuple(
                name for name in columns if (node_distances[name] > _INTERPOLATION_THRESHOLD).any()
            ),
        )

    def build_roughness_root(
        self, order: int | None = None, axis: AxisNames = None
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the finite differences that fit inside the grid. See `Domain.build_roughness_root`."""
        order, axes = resolve_order(order, self.default_order), self._select_numeric_axes(axis)
        root = math.sqrt(self.cell_volume) * stencils.build_gradient(self.axes, axes, order)
        return root, stencils.build_gradient_null_basis(self.axes, axes, order)

    def compute_roughness_spectrum(self, order: int | None = None, axis: AxisNames = None) -> Spectrum:
        """Diagonalize `build_roughness_root` by cosines, or by the Hartley basis along a periodic axis."""
        order, axes = resolve_order(order, self.default_order), self._select_numeric_axes(axis)
        return compute_lattice_spectrum(self.axes, axes, order, self.cell_volume)

    def build_periodicity_root(
        self, axis: str | None, period: object
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return W with ‖Wh‖² = ∫(h(t) − h(t − period))², and a basis of its null space as columns.

        Parameters
        ----------
        axis : str or None
            The axis t. None means the only axis of numbers or dates.
        period : number or duration
            At least two steps. It need not be a whole number of them.

        Examples
        --------
        >>> Grid(t=3).build_periodicity_root("t", 2)[0].toarray()
        array([[-1.,  0.,  1.]])
        """
        selected = self._select_numeric_axis(axis)
        difference, null_basis = stencils.build_seasonal_difference(selected, selected.convert_length(period))
        root = math.sqrt(self.cell_volume) * stencils.expand_to_lattice(
            self.axes, {selected.name: difference}
        )
        return root, stencils.expand_to_lattice(self.axes, {selected.name: null_basis})

    def build_derivative(
        self, axis: str | None = None, per: object = None, order: int = 1
    ) -> tuple[sparse.csr_array, Grid]:
        """Return the finite-difference matrix of a derivative, and the grid of its values.

        Parameters
        ----------
        axis : str, optional
            The axis to differentiate along. Required if there are several of numbers or dates.
        per : number or duration, optional
            The unit of length of the derivative; by default that of the axis.
        order : int
            The order of the derivative.

        Examples
        --------
        >>> Grid(x=3).build_derivative()[1]
        Grid(x=(0.5, 1.5, 2))
        """
        selected, order = self._select_numeric_axis(axis), resolve_order(order, 1)
        if selected.size <= order and not selected.is_periodic:
            raise ValueError(f"A derivative of order {order} needs more nodes than {selected} has.")
        unit = 1.0 if per is None else selected.convert_length(per)
        if unit <= 0:
            raise ValueError(f"per= must be a positive length, but is {per!r}.")
        difference = unit**order * stencils.build_difference(selected, order)
        matrix = stencils.expand_to_lattice(self.axes, {selected.name: difference})
        return matrix, self._replace_axes({selected.name: selected.build_difference_axis(order)})

    def build_shift(self, /, **offsets: object) -> tuple[sparse.csr_array, Grid]:
        """Return S with (Sh)(t) = h(t − offset), and the grid of the nodes t at which that exists.

        Parameters
        ----------
        **offsets : number or duration
            The offset along each shifted axis. A fraction of a step is interpolated.

        Examples
        --------
        >>> Grid(t=5).build_shift(t=2)[1]
        Grid(t=(2, 4, 3))
        """
        matrices, axes = {}, {}
        for name, offset in offsets.items():
            axis = self.get_axis(name)
            steps = stencils.convert_to_steps(axis, axis.convert_length(offset))
            matrices[name], node_slice = stencils.build_shift(axis, steps)
            axes[name] = axis.select_slice(node_slice)
        return stencils.expand_to_lattice(self.axes, matrices), self._replace_axes(axes)

    def select_subgrid(self, index: object) -> Grid | None:
        """Return the grid of ``values[index]``, or None if those values are a scalar, empty or reversed.

        Parameters
        ----------
        index : slice, int, Ellipsis or tuple of these
            A basic NumPy index. An integer drops its axis.

        Examples
        --------
        >>> Grid(x=9, y=4).select_subgrid((slice(2, 7, 2), 0))
        Grid(x=(2, 6, 3))
        """
        entries = list(index) if isinstance(index, tuple) else [index]
        ellipsis_index = next((i for i, entry in enumerate(entries) if entry is Ellipsis), len(entries))
        omitted_count = len(self.axes) - len(entries) + (ellipsis_index < len(entries))
        entries[ellipsis_index : ellipsis_index + 1] = [slice(None)] * omitted_count
        if len(entries) > len(self.axes):
            raise ValueError(f"Too many indices for a grid with axes {format_items(self.dims)}.")
        slices = [
            (axis, entry) for axis, entry in zip(self.axes, entries, strict=True) if isinstance(entry, slice)
        ]
        if not slices or any((entry.step or 1) < 0 or not len(axis.values[entry]) for axis, entry in slices):
            return None
        return Grid.from_axes(axis.select_slice(entry) for axis, entry in slices)

    def intersect_nodes(self, other: Domain) -> Intersection[Grid] | None:
        """Return the grid of the common nodes and their flat indices in each domain, or None if there are none.

        Parameters
        ----------
        other : Domain
            It has common nodes only if its axes have the same names, order and steps.

        Examples
        --------
        >>> Grid(x=4).intersect_nodes(Grid(x=(2, 5, 4))).common
        Grid(x=(2, 3, 2))
        """
        if tuple(axis.name for axis in other.axes) != self.dims:
            return None
        intersections = [
            first.intersect_nodes(second) for first, second in zip(self.axes, other.axes, strict=True)
        ]
        if not all(intersections):
            return None
        axes, first_indices, second_indices = zip(*filter(None, intersections), strict=True)
        return Intersection(
            Grid.from_axes(axes),
            np.ravel_multi_index(np.ix_(*first_indices), self.shape).ravel(),
            np.ravel_multi_index(np.ix_(*second_indices), other.shape).ravel(),
        )

    def _describe_trend(self, vector: np.ndarray) -> str | None:
        values = vector.reshape(self.shape)
        degrees = {
            index: find_polynomial_degree(
                np.arange(axis.size), np.moveaxis(values, index, 0), _MAX_TREND_DEGREE
            )
            for index, axis in enumerate(self.axes)
            if not axis.is_label and np.ptp(values, axis=index).max() > DIRECTION_TOLERANCE
        }
        if not degrees or any(degrees[index] is None or self.axes[index].is_periodic for index in degrees):
            return None
        has_interaction = len(degrees) > 1 and any(
            np.ptp(np.diff(values, axis=index)) > 1e-9 for index in degrees
        )
        trend = "slope" if set(degrees.values()) == {1} and not has_interaction else "curvature"
        return f"{trend} along {' and '.join(self.dims[index] for index in degrees)}"

    def _find_table_nodes(self, table: pd.DataFrame, value_column: str, by: AxisNames) -> np.ndarray:
        lacks_column = by is None and len(self.dims) == 1 and self.dims[0] not in table
        if lacks_column and isinstance(table.index, pd.DatetimeIndex):
            table = table.rename_axis(self.dims[0])
        indices = []
        for axis, values in zip(self.axes, self._select_coordinates(table, by).values(), strict=True):
            nodes = axis.match_nodes(values)
            if len(unmatched := np.asarray(values)[nodes < 0]):
                raise ValueError(
                    f"The table has rows off the grid, at {axis.name} = {format_items(unmatched, 3)}; the axis is "
                    f"{axis}. Change the grid, or observe the field at the rows with .at(...)."
                )
            indices.append(nodes)
        return np.ravel_multi_index(indices, self.shape)

    def get_state(self) -> DomainState:
        return {"axes": [axis.get_state() for axis in self.axes]}

    @classmethod
    def from_state(cls, state: DomainState) -> Self:
        return cls.from_axes(Axis.from_state(axis) for axis in state["axes"])

    def __repr__(self) -> str:
        names = [axis.name for axis in self.axes if axis.is_periodic]
        return f"Grid({', '.join(map(repr, self.axes))}{f', periodic={names}' if names else ''})"

    # Released names
    axis = get_axis
    length = convert_length
    periodicity = build_periodicity_root
    derivative = build_derivative
    shift = build_shift
    subgrid = select_subgrid
    overlap = intersect_nodes


def get_lattice(domain: Domain | None) -> Grid | None:
    """Return the grid with the nodes of ``domain``, or None if it declares no ``axes``.

    The result is ``domain`` itself only for a plain `Grid`, whose difference operators are then known too.
    """
    if domain is None or not domain.axes:
        return None
    if type(domain) is Grid:
        return domain
    grid = Grid.from_axes(domain.axes)
    if (grid.dims, grid.shape) != (domain.dims, domain.shape):
        raise ValueError(
            f"The axes of {type(domain).__name__} are those of {grid}, but it has dims {domain.dims} and shape "
            f"{domain.shape}. Make them agree, or leave axes empty."
        )
    return grid


def _check_shape(names: Sequence[str], sizes: Sequence[int]) -> None:
    if not names or len(set(names)) < len(names):
        raise ValueError("A grid needs at least one axis, each with its own name, as in Grid(x=(0, 1, 101)).")
    if math.prod(sizes) > MAX_NODES:
        raise ValueError(
            f"A grid of shape {tuple(sizes)} is above the limit of {MAX_NODES:,} nodes. Use a coarser grid."
        )

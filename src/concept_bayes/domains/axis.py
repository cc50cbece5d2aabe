"""One axis of a grid: its nodes, and the fractional index of any coordinate among them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from concept_bayes.domains.dates import DAY, Column, from_utc, get_timezone, to_numbers, to_utc, to_wall_clock
from concept_bayes.domains.label_matching import find_labels, match_labels
from concept_bayes.domains.state import DomainState, decode_column, encode_column
from concept_bayes.domains.values import (
    check_coordinate_name,
    convert_coordinates,
    copy_read_only,
    format_items,
    is_number,
    parse_duration,
)

# Distances, in steps, within which a coordinate is at a node.
STEP_TOLERANCE = 1e-9  # for computed coordinates
TABLE_TOLERANCE = 1e-3  # for coordinates in files, which are printed with few digits
_INTERSECTION_TOLERANCE = 1e-6  # for the nodes of another axis
_MAX_ROUNDING_ERROR = 1e-2  # the most that is added for the precision of the dtype
_DATE_RESOLUTION = 2e-11  # two microseconds, in days


class Intersection[T](NamedTuple):
    """The nodes that two axes or two grids have in common, and their flat indices in each."""

    common: T
    first_indices: np.ndarray
    second_indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Axis:
    """Evenly spaced numbers or dates, or a list of labels.

    Attributes
    ----------
    name : str
        The name of the dimension and of its coordinate.
    values : numpy.ndarray
        The coordinate of each node.
    step : float
        The distance between nodes; in days for dates, with a calendar month counted as 365.25/12.
    is_periodic : bool
        Whether the first node follows the last.
    months : int
        Calendar months per step, or 0 where the step has a fixed length.
    timezone : str, optional
        The zone of dates. ``values`` then holds UTC instants, and steps of a day or more follow local time.
    """

    name: str
    values: np.ndarray
    step: float = 1.0
    is_periodic: bool = False
    months: int = 0
    timezone: str | None = None

    def __post_init__(self) -> None:
        check_coordinate_name(self.name)
        object.__setattr__(self, "values", copy_read_only(self.values))
        object.__setattr__(self, "step", float(self.step))
        if self.is_periodic and self.is_label:
            raise ValueError(f"Axis {self.name!r} holds labels, so it cannot be periodic. Number its nodes.")

    @property
    def size(self) -> int:
        return len(self.values)

    @cached_property
    def coordinates(self) -> Column:
        """``values`` in the axis's time zone."""
        return from_utc(self.values, self.timezone)

    @property
    def is_label(self) -> bool:
        return self.values.dtype.kind in "OU"

    @property
    def is_date(self) -> bool:
        return self.values.dtype.kind == "M"

    @property
    def cell_width(self) -> float:
        """This axis's factor in the volume of a cell."""
        return 1.0 if self.is_label or self.size == 1 else self.step

    def compute_quadrature_weights(self) -> np.ndarray:
        """Return the weights of the trapezoid rule."""
        weights = np.full(self.size, self.cell_width)
        if not (self.is_label or self.is_periodic or self.size == 1):
            weights[[0, -1]] /= 2
        return weights

    def convert_length(self, value: object) -> float:
        """Convert a distance to this axis's units. On a date axis it may be a duration."""
        if self.is_label:
            raise ValueError(f"Axis {self.name!r} holds labels, and has no distances. Name another axis.")
        if self.is_date:
            return parse_duration(value, f"A length along {self.name!r}")[0]
        is_scalar_array = getattr(value, "shape", None) == () and not isinstance(value, np.timedelta64)
        number = value.item() if is_scalar_array and hasattr(value, "item") else value
        if not is_number(number):
            raise ValueError(f"A length along {self.name!r} must be a finite number, but is {number!r}.")
        return float(number)

    def convert_coordinates(self, coordinates: object) -> np.ndarray:
        """Convert coordinates to a flat array that is comparable with ``values``."""
        if self.is_label:
            return self.values[find_labels(pd.Index(self.values), coordinates, f"{self.name} label")]
        return convert_coordinates(coordinates, self.coordinates, f"Axis {self.name!r}")

    def find_fractional_indices(self, coordinates: object) -> np.ndarray:
        """Return the fractional index of each coordinate. Wrap if periodic, and otherwise reject any outside."""
        values = self.convert_coordinates(coordinates)
        if self.is_label:
            return match_labels(pd.Index(self.values), values).astype(float)
        if pd.isna(values).any():
            raise ValueError(f"Coordinates along {self.name!r} hold NaN or missing values. Drop those rows.")
        indices = self._interpolate_indices(values, self.is_periodic, STEP_TOLERANCE)
        if (is_outside := np.isnan(indices)).any():
            raise ValueError(
                f"{self.name} = {format_items(from_utc(values[is_outside], self.timezone), 3)}: outside the grid, "
                f"which runs from {format_items(self.coordinates[:1])} to {format_items(self.coordinates[-1:])}. "
                "Widen it or drop those points."
            )
        return indices

    def find_indices_past_end(self, coordinates: object) -> np.ndarray:
        """Return the fractional index of each coordinate after the last node, and NaN for any other."""
        values = self.convert_coordinates(coordinates)
        if self.is_label or self.is_periodic:
            return np.full(len(values), np.nan)
        distances = self._to_uniform_scale(values) - self._padded_node_offsets[-2]
        steps = distances / (self.months or self.step)
        is_past_end = np.isnan(self._interpolate_indices(values, False, STEP_TOLERANCE)) & (steps > 0)
        steps = np.where(np.abs(steps - np.round(steps)) <= _INTERSECTION_TOLERANCE, np.round(steps), steps)
        return np.where(is_past_end & np.isfinite(steps), self.size - 1 + steps, np.nan)

    def match_nodes(
        self, coordinates: object, wraps: bool = True, tolerance: float = TABLE_TOLERANCE
    ) -> np.ndarray:
        """Return the node within ``tolerance`` steps of each coordinate, or -1."""
        if self.is_label:
            return match_labels(pd.Index(self.values), coordinates)
        values = self.convert_coordinates(coordinates)
        indices = self._interpolate_indices(values, wraps and self.is_periodic, tolerance)
        return np.where(indices == np.round(indices), indices, -1).astype(int)

    def _interpolate_indices(self, values: np.ndarray, wraps: bool, tolerance: float) -> np.ndarray:
        """Return fractional indices, rounded to nodes within ``tolerance``; NaN where missing or outside."""
        node_offsets, step = self._padded_node_offsets, self.months or self.step
        offsets = self._to_uniform_scale(values)
        offsets[~np.isfinite(offsets)] = np.nan
        precision = np.finfo(values.dtype if values.dtype.kind == "f" else float).eps
        magnitudes: np.ndarray = np.maximum(np.abs(offsets), np.abs(node_offsets).max())
        rounding_error = precision * magnitudes + (_DATE_RESOLUTION if self.is_date else 0)
        if wraps:
            offsets = node_offsets[1] + (offsets - node_offsets[1]) % (self.size * step)
        indices = np.interp(offsets, node_offsets, np.arange(-1, self.size + 1))
        tolerances = tolerance + np.minimum(2 * rounding_error / step, _MAX_ROUNDING_ERROR)
        indices = np.where(np.abs(indices - np.round(indices)) <= tolerances, np.round(indices), indices)
        if wraps:
            return indices % self.size
        return np.where((indices >= 0) & (indices <= self.size - 1), indices, np.nan)

    def _to_uniform_scale(self, values: np.ndarray) -> np.ndarray:
        """Convert coordinates to numbers, days or months, in which the nodes are evenly spaced."""
        if not self.is_date:
            return values.astype(float)
        timezone = self.timezone if self.step >= 1 else None
        dates, start = to_wall_clock(values, timezone), to_wall_clock(self.values[:1], timezone)[0]
        if not self.months:
            return (dates - start) / DAY
        months = dates.astype("datetime64[M]")
        month_lengths = (months + np.timedelta64(1, "M")).astype(dates.dtype) - months.astype(dates.dtype)
        return (months - start.astype(months.dtype)).astype(float) + (dates - months) / month_lengths

    @cached_property
    def _padded_node_offsets(self) -> np.ndarray:
        """The nodes on the uniform scale, with one more past each end."""
        offsets, step = self._to_uniform_scale(self.values), self.months or self.step
        return np.r_[offsets[0] - step, offsets, offsets[0] + self.size * step]

    def compute_positions(self, indices: np.ndarray) -> np.ndarray:
        """Convert fractional indices to floats in the axis's units."""
        return to_numbers(self.values[:1]) + indices * self.step

    def select_slice(self, node_slice: slice) -> Axis:
        """Return the axis of the nodes in a slice with a positive step."""
        values, stride = self.values[node_slice], int(node_slice.step or 1)
        if self.is_label:
            return replace(self, values=values)
        is_periodic = self.is_periodic and len(values) == self.size
        return Axis(self.name, values, self.step * stride, is_periodic, self.months * stride, self.timezone)

    def intersect_nodes(self, other: Axis) -> Intersection[Axis] | None:
        """Return the nodes in common with an axis of the same type and step, or None if there are none."""
        is_same_type = (self.is_label, self.is_date) == (other.is_label, other.is_date)
        if not is_same_type or abs(self.step / other.step - 1) > STEP_TOLERANCE:
            return None
        wraps = self.is_periodic and self.size == other.size
        matches = other.match_nodes(self.coordinates, wraps, _INTERSECTION_TOLERANCE)
        indices = np.flatnonzero(matches >= 0)
        if not len(indices):
            return None
        is_periodic = self.is_periodic and len(indices) == self.size
        common = replace(self, values=self.values[indices], is_periodic=is_periodic)
        return Intersection(common, indices, matches[indices])

    def build_difference_axis(self, order: int) -> Axis:
        """Return the axis of the centers of the finite differences of this order."""
        margin = 0 if self.is_periodic else order // 2
        values = self.values[margin : self.size - margin]
        if order % 2:
            steps = np.diff(values)
            if self.is_periodic:
                steps = np.append(steps, self.step * DAY if self.is_date else self.step)
            values = values[: len(steps)] + steps / 2
        return replace(self, values=values)

    def get_state(self) -> DomainState:
        """Return the axis as plain data, under the stored names."""
        state = {"name": self.name, "step": self.step, "periodic": self.is_periodic, "months": self.months}
        return {**state, "values": encode_column(self.coordinates)}

    @classmethod
    def from_state(cls, state: DomainState) -> Axis:
        """Invert `get_state`."""
        values = decode_column(state["values"])
        is_periodic, months = bool(state["periodic"]), int(state["months"])
        return cls(state["name"], to_utc(values), state["step"], is_periodic, months, get_timezone(values))

    @property
    def _hash_key(self) -> Hashable:
        return self.name, self.size, self.step, self.is_periodic, self.months, self.is_date, self.is_label

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Axis) or self._hash_key != other._hash_key:
            return False
        return bool(np.array_equal(self.values, other.values))

    def __hash__(self) -> int:
        return hash(self._hash_key)

    def __repr__(self) -> str:
        if self.is_label:
            return f"{self.name}=[{format_items(self.values)}]"
        bounds = self.values[[0, -1]]
        if self.is_periodic:
            bounds = np.array([bounds[0], bounds[0] + self.size * self.step * (DAY if self.is_date else 1)])
        if self.is_date:
            bounds = np.datetime_as_string(to_wall_clock(bounds, self.timezone), unit="auto")
        elif bounds[0] == 0 and self.step == 1:
            return f"{self.name}={self.size}"
        zone_suffix = f" in {self.timezone}" if self.timezone else ""
        return f"{self.name}=({format_items(bounds)}, {self.size}){zone_suffix}"


def broadcast_along_axis(axes: Sequence[Axis], axis: Axis, values: np.ndarray) -> np.ndarray:
    """Return one value per node of the lattice ``axes``, given one per node of ``axis``."""
    aligned = values.reshape([-1 if other is axis else 1 for other in axes])
    return np.broadcast_to(aligned, [other.size for other in axes]).flatten()

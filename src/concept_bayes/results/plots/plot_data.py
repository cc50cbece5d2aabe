"""The content of a plot: draws of a quantity, their coordinates, and observed data on the same scale."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd
import xarray as xr

from concept_bayes.domains import Grid
from concept_bayes.domains.axis import Axis
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.results.plots.coordinate import format_coordinate_value, infer_dates

type ArrayIndex = tuple[int | slice | np.ndarray, ...]

MAX_PLOTTED_VALUES = 2**23
"""Draws are thinned to this many values (64 MB), but not below `MIN_PLOTTED_DRAWS` draws."""

MIN_PLOTTED_DRAWS = 100

_COLOR_CHANNELS = {"rgb", "rgba", "redgreenblue", "redgreenbluealpha"}  # the labels of an axis, concatenated
_LABEL_COLUMNS = {"node", "label", "node_2", "label_2"}  # of the labeled factors of a Product


@dataclass(frozen=True, eq=False)
class DataOverlay:
    """Observed data to draw over a quantity.

    Attributes
    ----------
    frame : pandas.DataFrame
        The coordinates of each observation.
    values : numpy.ndarray or None
        None for the points of a point process.
    node_indices : numpy.ndarray or None
        The flat index of the plotted value that each observation measures, if they all lie on nodes.
    class_labels : numpy.ndarray or None
        For categorical data, the class of each observation.
    is_density : bool
        Whether the points are a sample from the plotted density.
    """

    frame: pd.DataFrame
    values: np.ndarray | None = None
    node_indices: np.ndarray | None = None
    class_labels: np.ndarray | None = None
    is_density: bool = False

    def select_rows(self, mask: np.ndarray, node_indices: np.ndarray | None = None) -> DataOverlay:
        """The observations in ``mask``, with new ``node_indices``."""
        return DataOverlay(self.frame[mask], None if self.values is None else self.values[mask], node_indices)


@dataclass(frozen=True, eq=False)
class PlotData:
    """``draws`` has shape (draw, flat value). ``moments`` are the mean and the sd from the unthinned draws."""

    title: str
    coordinates: Coordinates
    draws: np.ndarray
    overlay: DataOverlay | None = None
    moments: tuple[np.ndarray, np.ndarray] | None = None
    is_relative_risk: bool = False

    @classmethod
    def from_array(cls, array: xr.DataArray, title: str | None) -> PlotData:
        """Convert the output of `Posterior.draws` or `Posterior.predict`."""
        if array.dims[:2] != ("chain", "draw"):
            raise ValueError(
                f"A DataArray to plot must start with (chain, draw), but has the dimensions {array.dims}."
            )
        first_draw = array.isel(chain=0, draw=0, drop=True)
        draws = array.to_numpy().reshape(-1, first_draw.size)
        step = max(1, min(len(draws) // MIN_PLOTTED_DRAWS, draws.size // MAX_PLOTTED_VALUES))
        title = title or str(array.name or "Draws")
        return cls(title, _infer_coordinates(first_draw), draws[::step].astype(float))

    @cached_property
    def mean(self) -> np.ndarray:
        return self.draws.mean(0) if self.moments is None else self.moments[0].ravel()

    @cached_property
    def sd(self) -> np.ndarray:
        return self.draws.std(0) if self.moments is None else self.moments[1].ravel()

    @property
    def is_color_image(self) -> bool:
        """Whether the layers are the channels of a color image."""
        labels = [axis.values for axis in get_grid_axes(self.coordinates) if axis.is_label]
        return len(labels) == 1 and "".join(labels[0]).lower() in _COLOR_CHANNELS

    @property
    def _is_layered(self) -> bool:
        """Whether the values fill a grid with both label axes and quantitative axes."""
        return len({axis.is_label for axis in get_grid_axes(self.coordinates)}) == 2

    @property
    def layer_count(self) -> int:
        axes = get_grid_axes(self.coordinates) if self._is_layered else ()
        return math.prod(axis.size for axis in axes if axis.is_label)

    def compute_interval(self, prob: float) -> np.ndarray:
        """The bounds of the equal-tailed intervals, with shape (2, flat value)."""
        return np.quantile(self.draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)

    def select_values(self, index: ArrayIndex, title: str, overlay: DataOverlay | None = None) -> PlotData:
        """The values at a NumPy ``index``, with a new title and overlay."""
        flat, coordinates = self.coordinates.take(index)
        moments = self.mean[flat], self.sd[flat]
        return PlotData(title, coordinates, self.draws[:, flat], overlay, moments, self.is_relative_risk)

    def split_layers(self, max_count: int) -> list[PlotData]:
        """One layer for each of the first ``max_count`` combinations of a grid's labels, titled by them."""
        if not self._is_layered:
            return [self]
        axes, layers = get_grid_axes(self.coordinates), []
        for position in islice(np.ndindex(*(axis.size if axis.is_label else 1 for axis in axes)), max_count):
            pairs = list(zip(axes, position, strict=True))
            labels = {axis.name: axis.values[i] for axis, i in pairs if axis.is_label}
            index = tuple(i if axis.is_label else slice(None) for axis, i in pairs)
            title = ", ".join(map(str, labels.values()))
            layers.append(self.select_values(index, title, self._select_layer_overlay(labels, index)))
        return layers

    def _select_layer_overlay(self, labels: Mapping[str, object], index: ArrayIndex) -> DataOverlay | None:
        overlay = self.overlay
        if overlay is None or overlay.values is None:
            return overlay
        if overlay.class_labels is not None:
            return DataOverlay(
                overlay.frame, (overlay.class_labels == list(labels.values())[-1]).astype(float)
            )
        mask = np.all([overlay.frame[name].to_numpy() == label for name, label in labels.items()], axis=0)
        if overlay.node_indices is None:
            return overlay.select_rows(mask)
        layer_nodes = self.coordinates.take(index)[0]
        return overlay.select_rows(mask, np.searchsorted(layer_nodes, overlay.node_indices[mask]))


def _infer_coordinates(array: xr.DataArray) -> Coordinates:
    if array.ndim > 1 and set(array.coords) == set(array.dims):
        with suppress(ValueError):  # the coordinates may be unevenly spaced
            return Coordinates.from_domain(Grid(**{str(dim): array.get_index(dim) for dim in array.dims}))
    columns = {
        name: coordinate.broadcast_like(array).to_numpy().ravel()
        for name, coordinate in array.coords.items()
        if coordinate.ndim
    }
    if not columns:
        return Coordinates(array.shape)
    frame = pd.DataFrame(
        {name: column for name, column in columns.items() if name not in array.dims} or columns
    )
    return Coordinates(array.shape, point_table=frame, point_positions=np.empty((array.size, 0)))


def get_grid_axes(coordinates: Coordinates) -> tuple[Axis, ...]:
    """The axes of the regular grid that the values fill. Empty if they fill none."""
    return () if coordinates.full_domain is None else coordinates.full_domain.axes


def build_plot_coordinates(coordinates: Coordinates) -> pd.DataFrame:
    """One row per value: the user's coordinates or, if there are none, the array index."""
    if (frame := coordinates.to_frame()) is not None:
        frame = pd.DataFrame({name: infer_dates(column) for name, column in frame.items()}, copy=False)
        label_names = _LABEL_COLUMNS.intersection(frame.select_dtypes("number"))
        is_lattice = bool(get_grid_axes(coordinates))
        return (
            frame if is_lattice or frame.shape[1] == 1 else frame.astype(dict.fromkeys(label_names, object))
        )
    names = ["row", "column"] if len(coordinates.shape) == 2 else ["position"]
    indices = np.indices(coordinates.shape if len(names) == 2 else (coordinates.size,))
    return pd.DataFrame(dict(zip(names, indices.reshape(len(names), -1), strict=True)))


def format_value_names(coordinates: Coordinates) -> list[str]:
    """The coordinates of each value, as a tick label."""
    rows = build_plot_coordinates(coordinates).itertuples(index=False)
    return [", ".join(map(format_coordinate_value, row)) for row in rows]


def is_categorical(coordinates: Coordinates) -> bool:
    """Whether the coordinates are only names, even if they are numbers."""
    if coordinates.domain is not None:
        return coordinates.domain.labels is not None
    return coordinates.point_table is not None and coordinates.point_positions is None

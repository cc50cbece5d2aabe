"""The arrangement of plotted values: as layers on a map, along a line, or in a list."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.path import Path

from concept_bayes.domains import Grid, get_lattice
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.results.chunks import select_spaced_indices
from concept_bayes.results.plots.coordinate import (
    convert_coordinate,
    format_coordinate_value,
    is_quantitative,
)
from concept_bayes.results.plots.geometry import Geometry, list_factors
from concept_bayes.results.plots.options import PlotOptions
from concept_bayes.results.plots.orientation import choose_orientation
from concept_bayes.results.plots.plot_data import (
    DataOverlay,
    PlotData,
    build_plot_coordinates,
    is_categorical,
)
from concept_bayes.results.plots.sites import build_site_surface
from concept_bayes.results.plots.surfaces import ChoroplethSurface, Surface

MAX_LAYERS = 12

_MIN_PANEL_ROWS = 8  # on average; a table with fewer rows at each time is one map


@dataclass(frozen=True, eq=False)
class PlotLayout:
    """``layers`` are some of the ``layer_count`` parts of ``plot_data``. ``surface`` is None unless they are maps."""

    plot_data: PlotData
    layers: list[PlotData]
    layer_count: int
    surface: Surface | None
    used_options: frozenset[str] = frozenset()

    def format_title(self) -> str:
        """The title, with the number of layers that are shown if some are omitted."""
        count = len(self.layers)
        return self.plot_data.title + (
            f" ({count} of {self.layer_count:,})" if count < self.layer_count else ""
        )


class _AreaMatch(NamedTuple):
    """The coordinate that identifies areas, if any; the area index of each value; and each area's outline."""

    coordinate_name: str | None
    area_indices: np.ndarray
    paths: list[Path]


def build_layout(plot_data: PlotData, options: PlotOptions, max_layers: int = MAX_LAYERS) -> PlotLayout:
    for build_maps in (_build_choropleths, _build_panels):
        if layout := build_maps(plot_data, options, max_layers):
            return layout
    plot_data = _slice_grid(plot_data, options)
    layers = plot_data.split_layers(max_layers)
    surface = _build_surface(layers[0].coordinates, options)
    used_options = frozenset[str]() if surface is None else _list_used_options(surface, options)
    return PlotLayout(plot_data, layers, plot_data.layer_count, surface, used_options)


def find_used_options(coordinates: Coordinates, options: PlotOptions) -> frozenset[str]:
    """The options that affect a map of any distinct values with these ``coordinates``."""
    if not coordinates.shape:
        return frozenset()
    plot_data = PlotData("", coordinates, np.arange(coordinates.size, dtype=float)[None])
    return build_layout(plot_data, options, max_layers=1).used_options


def _list_used_options(surface: Surface, options: PlotOptions) -> frozenset[str]:
    names = [coordinate.name for coordinate in surface.coordinates]
    return surface.basemap.used_options | (options.find_used_axes(*names) if names else {"geometry"})


def _build_panels(plot_data: PlotData, options: PlotOptions, max_layers: int) -> PlotLayout | None:
    """One map for each value of the coordinates that are not mapped, such as each year."""
    coordinates, domain = plot_data.coordinates, plot_data.coordinates.full_domain
    panel_names = (options.panel_axes | {options.panels}) - {options.x, options.y, None}
    if not (panel_names and coordinates.shape and coordinates.has_coordinates) or plot_data.is_color_image:
        return None
    frame = build_plot_coordinates(coordinates)
    frame = frame.loc[:, frame.nunique() > 1]
    mappable = frame[[name for name in frame if name not in panel_names and is_quantitative(frame[name])]]
    if mappable.shape[1] < 2 or panel_names.isdisjoint(frame):
        return None
    orientation = choose_orientation(mappable, options)
    names = [name for name in frame if name in (orientation.x, orientation.y)]
    keys = [name for name in frame if name in panel_names or (domain is not None and name not in names)]
    facets = frame.groupby(keys, sort=True).ngroup().to_numpy()
    if domain is None and options.panels not in keys and len(frame) < _MIN_PANEL_ROWS * (facets.max() + 1):
        return None
    site_indices = frame.groupby(names, sort=False).ngroup().to_numpy()
    sites = frame[names].drop_duplicates()
    factors = [] if domain is None else list_factors(domain)
    axes = [axis for factor in factors for axis in factor.axes if axis.name in names]
    surface = build_site_surface(
        sites, orientation, options, Grid.from_axes(axes) if len(axes) == 2 else None
    )
    facet_values = frame[keys].iloc[np.unique(facets, return_index=True)[1]]
    # Data on the sites would cover the values there.
    overlay = plot_data.overlay if plot_data.overlay and plot_data.overlay.node_indices is None else None
    overlay_facets = _assign_facets(overlay, facet_values)
    layers = []
    for facet in select_spaced_indices(len(facet_values), max_layers):
        title = ", ".join(format_coordinate_value(facet_values[key].iloc[facet]) for key in keys)
        layer = _select_areas(plot_data, title, np.flatnonzero(facets == facet), site_indices)
        layer = replace(layer, overlay=None)
        if overlay is not None and overlay_facets is not None:
            layer = replace(layer, overlay=overlay.select_rows(overlay_facets == facet))
        layers.append(layer)
    used_options = _list_used_options(surface, options) | ({"panels"} if options.panels in keys else set())
    return PlotLayout(plot_data, layers, len(facet_values), surface, used_options)


def _assign_facets(overlay: DataOverlay | None, facet_values: pd.DataFrame) -> np.ndarray | None:
    """The row of ``facet_values`` for each observation: the nearest along one axis, or else the equal one."""
    if overlay is None or not set(facet_values) <= set(overlay.frame):
        return None
    name, *other_names = facet_values
    if not other_names and is_quantitative(facet_values[name]):
        steps, times = (
            convert_coordinate(table[name]).to_numbers() for table in (facet_values, overlay.frame)
        )
        return np.searchsorted((steps[1:] + steps[:-1]) / 2, times)
    observed = pd.MultiIndex.from_frame(overlay.frame[list(facet_values)])
    return pd.MultiIndex.from_frame(facet_values).get_indexer(observed)


def _slice_grid(plot_data: PlotData, options: PlotOptions) -> PlotData:
    """Keep at most two quantitative axes of a grid, and take the middle node of the others."""
    if (grid := get_lattice(plot_data.coordinates.full_domain)) is None:
        return plot_data
    axes = grid.axes
    quantitative = [axis for axis in axes if not axis.is_label]
    if len(quantitative) < 2:
        return plot_data
    by_size = [axis.name for axis in sorted(quantitative, key=lambda axis: -axis.size) if axis.size > 1]
    center = grid.select_subgrid(tuple(slice(axis.size // 2, axis.size // 2 + 1) for axis in axes))
    assert center is not None
    frame, plotted = center.to_frame(), by_size or [quantitative[0].name]
    if len(plotted) > 2:
        orientation = choose_orientation(
            frame[[axis.name for axis in axes if axis.name in plotted]], options, by_size
        )
        plotted = [orientation.x, orientation.y]
    if not (sliced := [axis.name for axis in quantitative if axis.name not in plotted]):
        return plot_data
    position = ", ".join(f"{name} = {format_coordinate_value(frame[name].iloc[0])}" for name in sliced)
    index = tuple(axis.size // 2 if axis.name in sliced else slice(None) for axis in axes)
    return plot_data.select_values(index, f"{plot_data.title} at {position}")


def _build_surface(coordinates: Coordinates, options: PlotOptions) -> Surface | None:
    if is_categorical(coordinates):
        return None
    grid, shape = get_lattice(coordinates.full_domain), coordinates.shape
    if not coordinates.has_coordinates and len(shape) == 2 and min(shape) > 1:
        grid = Grid(row=shape[0], column=shape[1])
    frame = build_plot_coordinates(coordinates)
    varying = frame[[name for name in frame if is_quantitative(frame[name]) and frame[name].nunique() > 1]]
    if varying.shape[1] < 2:
        return None
    return build_site_surface(varying, choose_orientation(varying, options), options, grid)


def _match_areas(coordinates: Coordinates, geometry: Geometry) -> _AreaMatch | None:
    if not coordinates.shape:
        return None
    if not coordinates.has_coordinates:
        paths = geometry.find_paths_by_position(coordinates.size) if len(coordinates.shape) == 1 else None
        return None if paths is None else _AreaMatch(None, np.arange(coordinates.size), paths)
    frame = build_plot_coordinates(coordinates)
    has_labeled_domain = coordinates.domain is not None and is_categorical(coordinates)
    names = [
        name
        for name in frame
        if has_labeled_domain
        or not is_quantitative(frame[name])
        or (
            name not in geometry.quantitative_names
            and (frame[name].dtype.kind in "iu" or is_categorical(coordinates))
        )
    ]
    for name in sorted(names, key=lambda name: (is_quantitative(frame[name]), -frame[name].nunique())):
        area_indices, labels = pd.factorize(frame[name])
        if (paths := geometry.find_paths(labels)) is not None:
            return _AreaMatch(name, area_indices, paths)
    return None


def is_choropleth(coordinates: Coordinates, geometry: Geometry) -> bool:
    """Whether any values with these ``coordinates`` can be drawn on the areas of ``geometry``."""
    if (match := _match_areas(coordinates, geometry)) is None:
        return False
    name, area_indices, paths = match
    if len(paths) == len(area_indices):
        return True
    return _find_facets(build_plot_coordinates(coordinates).drop(columns=name), area_indices) is not None


def _build_choropleths(plot_data: PlotData, options: PlotOptions, max_layers: int) -> PlotLayout | None:
    """One map if each area has one value, or else one facet per period or group."""
    if options.geometry is None or (match := _match_areas(plot_data.coordinates, options.geometry)) is None:
        return None
    name, area_indices, paths = match
    surface = ChoroplethSurface(paths, options.mask, options.outline)
    used_options = _list_used_options(surface, options)
    first_rows = np.unique(area_indices, return_index=True)[1]
    if np.allclose(plot_data.draws, plot_data.draws[:, first_rows[area_indices]], 1e-12, 0, equal_nan=True):
        layer = _select_areas(plot_data, plot_data.title, np.arange(len(area_indices)), area_indices)
        return PlotLayout(layer, [layer], 1, surface, used_options)
    frame = build_plot_coordinates(plot_data.coordinates).drop(columns=name)
    if (facets := _find_facets(frame, area_indices)) is None:
        return None
    facet_keys = [key for key in frame if (frame[key].groupby(facets).nunique() == 1).all()]
    layers = []
    for facet in select_spaced_indices(facets.max() + 1, max_layers):
        rows = np.flatnonzero(facets == facet)
        title = ", ".join(format_coordinate_value(frame[key].iloc[rows[0]]) for key in facet_keys)
        layers.append(_select_areas(plot_data, title, rows, area_indices))
    used_options |= {"panels"} if options.panels in facet_keys else set()
    return PlotLayout(plot_data, layers, int(facets.max()) + 1, surface, used_options)


def _find_facets(frame: pd.DataFrame, area_indices: np.ndarray) -> np.ndarray | None:
    """The facet index of each row, for the coarsest grouping by ``frame`` in which no area repeats."""
    names = sorted(frame, key=lambda name: frame[name].nunique())
    for keys in (*([name] for name in names), *(names[:count] for count in range(2, len(names) + 1))):
        facets = frame.groupby(keys, sort=True).ngroup().to_numpy()
        has_repeats = pd.MultiIndex.from_arrays([facets, area_indices]).has_duplicates
        if 2 * facets.max() < len(area_indices) and not has_repeats:
            return np.asarray(facets)
    return None


def _select_areas(plot_data: PlotData, title: str, rows: np.ndarray, area_indices: np.ndarray) -> PlotData:
    """The values in ``rows``, one per area, with NaN for an area that has no row."""
    area_rows = np.full(area_indices.max() + 1, -1)
    area_rows[area_indices[rows]] = rows

    def gather(values: np.ndarray) -> np.ndarray:
        return np.where(area_rows >= 0, values[..., area_rows], np.nan)

    overlay, layer_overlay = plot_data.overlay, None
    if overlay is not None and overlay.node_indices is not None and overlay.values is not None:
        mask = np.isin(overlay.node_indices, rows)
        layer_overlay = overlay.select_rows(mask, area_indices[overlay.node_indices[mask]])
    return replace(
        plot_data,
        title=title,
        coordinates=Coordinates(area_rows.shape),
        draws=gather(plot_data.draws),
        overlay=layer_overlay,
        moments=(gather(plot_data.mean), gather(plot_data.sd)),
    )

"""Plots of a quantity in two dimensions: images, scatter maps and choropleths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LogNorm, Normalize
from matplotlib.figure import FigureBase

from concept_bayes.results.chunks import select_spaced_indices
from concept_bayes.results.plots.coordinate import convert_coordinate
from concept_bayes.results.plots.figure import (
    BLACK,
    FIGURE_WIDTH,
    GRAY,
    FigureBlock,
    count_panel_rows,
    create_panel_axes,
    format_label,
)
from concept_bayes.results.plots.layout import PlotLayout
from concept_bayes.results.plots.options import INTERVAL_OPTIONS, PlotOptions
from concept_bayes.results.plots.plot_data import DataOverlay, PlotData
from concept_bayes.results.plots.surfaces import (
    DIVERGING_CMAP,
    RasterSurface,
    Surface,
    build_norm,
    choose_cmap,
    set_ratio_ticks,
)

# The color of NaN must not occur in the color map.
_MISSING_COLORS = {"gray": "#3b82c4", DIVERGING_CMAP: "#999999"}
_DEFAULT_MISSING_COLOR = "#dddddd"


@dataclass(frozen=True, eq=False)
class MapPanel:
    """One map. Panels with the same ``norm`` share a color scale."""

    title: str
    values: np.ndarray
    norm: Normalize | None = None
    cmap: str = "viridis"
    overlay: DataOverlay | None = None
    has_colorbar: bool = True


def build_map_block(
    title: str,
    caption: str,
    surface: Surface,
    panels: Sequence[MapPanel],
    used_options: frozenset[str] = frozenset(),
) -> FigureBlock:
    """``panels`` in a grid of up to four columns."""
    max_columns = 2 if len(panels) == 4 or surface.aspect < 0.6 else 3 if len(panels) < 10 else 4
    column_count = min(max(len(panels), 2), max_columns)
    margin = 0.6 * any(panel.has_colorbar for panel in panels) + (0.1 if surface.is_image else 0.35)
    map_height = min((FIGURE_WIDTH / column_count - margin) * surface.aspect, 4.2)
    row_height = map_height + (0.85 if surface.has_axes else 0.45)

    def draw(figure: FigureBase) -> None:
        figure.suptitle(format_label(title), x=0.01, ha="left")
        axes = create_panel_axes(figure, len(panels), column_count)
        for index, (ax, panel) in enumerate(zip(axes, panels, strict=True)):
            _draw_panel(ax, surface, panel)
            if index % column_count:
                ax.set_ylabel("")
                ax.tick_params(labelleft=False)
            if index + column_count < len(panels):
                ax.set_xlabel("")

    height = 0.35 + row_height * count_panel_rows(len(panels), column_count)
    return FigureBlock(caption, height, draw, used_options)


def _draw_panel(ax: Axes, surface: Surface, panel: MapPanel) -> None:
    ax.set_title(format_label(panel.title, 30), fontsize=10)
    cmap = mpl.colormaps[panel.cmap].with_extremes(
        bad=_MISSING_COLORS.get(panel.cmap, _DEFAULT_MISSING_COLOR)
    )
    has_channels = panel.values.ndim > 1
    norm = None if has_channels else panel.norm or build_norm(surface.hide_masked(panel.values))
    mappable = surface.draw_values(ax, panel.values, cmap, norm)
    if panel.overlay is not None:
        _draw_overlay(ax, surface, panel.overlay, cmap, panel.norm)
    if panel.has_colorbar and not has_channels:
        colorbar = ax.figure.colorbar(mappable, cax=ax.inset_axes((1.04, 0, 0.05, 1)))
        if isinstance(panel.norm, LogNorm):
            set_ratio_ticks(colorbar)
        colorbar.ax.tick_params(labelsize=8)
        colorbar.ax.spines["outline"].set_visible(False)


def _draw_overlay(
    ax: Axes, surface: Surface, overlay: DataOverlay, cmap: Colormap, norm: Normalize | None
) -> None:
    names = [coordinate.name for coordinate in surface.coordinates]
    if not names or any(name not in overlay.frame for name in names):
        return
    x, y = surface.transform_coordinates(*(convert_coordinate(overlay.frame[name]).values for name in names))
    size, has_edges = float(np.clip(2500 / max(len(x), 1), 1, 20)), len(x) < 1000
    if overlay.values is None:
        ax.scatter(x, y, s=size / 3, color="white", edgecolors=BLACK, linewidths=0.2 * has_edges)
    else:
        edge_color = GRAY if cmap.name == DIVERGING_CMAP else "white"
        width = 0.5 * has_edges
        ax.scatter(x, y, size, overlay.values, cmap=cmap, norm=norm, edgecolors=edge_color, linewidths=width)


def _list_used_options(layout: PlotLayout, is_color: bool) -> frozenset[str]:
    return layout.used_options | ({"prob"} if is_color else INTERVAL_OPTIONS)


def _compute_interval_bounds(layers: Sequence[PlotData], options: PlotOptions) -> dict[str, list[np.ndarray]]:
    """The lower and the upper bound of each layer, by title. Maps show them only if ``prob`` was given."""
    if options.requested_prob is None:
        return {}
    lower, upper = zip(*(layer.compute_interval(options.prob) for layer in layers), strict=True)
    return {f"lower {100 * options.prob:g}%": list(lower), f"upper {100 * options.prob:g}%": list(upper)}


def _build_shared_norm(
    images: Mapping[str, list[np.ndarray]], surface: Surface, center: float | None
) -> Normalize:
    return build_norm(*map(surface.hide_masked, chain.from_iterable(images.values())), center=center)


def build_summary_maps(layout: PlotLayout, options: PlotOptions) -> FigureBlock:
    """Maps of the data, the mean, the sd and some draws."""
    plot_data, surface = layout.plot_data, layout.surface
    assert surface is not None
    is_color = plot_data.is_color_image and isinstance(surface, RasterSurface)
    if layout.layer_count > 1 and not is_color:
        return _build_layer_maps(layout, surface, options)
    layers = layout.layers[:3]
    data_images = [_average_overlay(layer) for layer in layers]
    has_data = not np.isnan(data_images[0]).all()
    draw_count = min(len(plot_data.draws), 3 if has_data else 2) if surface.is_continuous else 0
    draw_indices = select_spaced_indices(len(plot_data.draws), draw_count)
    images = {"mean": [layer.mean for layer in layers]} | _compute_interval_bounds(layers, options)
    extent = list(map(surface.hide_masked, chain.from_iterable(images.values())))
    if draw_count:
        extent.append(np.nanquantile(surface.hide_masked(plot_data.draws[draw_indices]), [0.02, 0.98]))
    elif has_data:
        extent.append(np.nanquantile(data_images[0], [0.02, 0.98]))
    for number, index in enumerate(draw_indices, 1):
        images[f"draw {number}"] = [layer.draws[index] for layer in layers]
    center = None if is_color else options.select_center(plot_data.is_relative_risk)
    norm, cmap = build_norm(*extent, center=center), choose_cmap(center, surface.is_image)
    panels = [
        MapPanel(name, _merge_channels(channels, norm), norm, cmap, has_colorbar=name == "mean")
        for name, channels in images.items()
    ]
    panels.insert(1, MapPanel("sd", np.mean([layer.sd for layer in layers], axis=0), None, "plasma"))
    if has_data:
        panels.insert(0, MapPanel("data", _merge_channels(data_images, norm), norm, cmap, has_colorbar=False))
    elif len(layers) == 1:
        panels[0] = replace(panels[0], overlay=layers[0].overlay)
    caption = f"{plot_data.title}: the mean and the sd"
    caption += ", and single draws on the mean's scale." if draw_count else "."
    if has_data and np.isnan(data_images[0]).any():
        caption += f" {'Blue' if cmap == 'gray' or is_color else 'Grey'} marks nodes without data."
    return build_map_block(plot_data.title, caption, surface, panels, _list_used_options(layout, is_color))


def _average_overlay(plot_data: PlotData) -> np.ndarray:
    """The mean of the observed values at each node, and NaN where there are none."""
    overlay, size = plot_data.overlay, plot_data.coordinates.size
    if overlay is None or overlay.node_indices is None or overlay.values is None:
        return np.full(size, np.nan)
    is_finite = np.isfinite(overlay.values)
    nodes = overlay.node_indices[is_finite]
    counts = np.bincount(nodes, minlength=size)
    return np.bincount(nodes, overlay.values[is_finite], size) / np.where(counts, counts, np.nan)


def _merge_channels(channels: Sequence[np.ndarray], norm: Normalize) -> np.ndarray:
    """A single channel unchanged, or three as red, green and blue on one scale."""
    if len(channels) == 1:
        return channels[0]
    rgb = np.clip(np.asarray(norm(np.column_stack(channels))), 0, 1)
    return np.where(np.isnan(rgb).any(1, keepdims=True), mpl.colors.to_rgb(_MISSING_COLORS["gray"]), rgb)


def _build_layer_maps(layout: PlotLayout, surface: Surface, options: PlotOptions) -> FigureBlock:
    layers, title = layout.layers, layout.format_title()
    images = {"mean": [layer.mean for layer in layers]} | _compute_interval_bounds(layers, options)
    center = options.select_center(layout.plot_data.is_relative_risk)
    norm, cmap = _build_shared_norm(images, surface, center), choose_cmap(center, is_image=False)
    panels = [
        MapPanel(f"{layer.title}: {name}", image, norm, cmap, layer.overlay if name == "mean" else None)
        for name, layer_images in images.items()
        for layer, image in zip(layers, layer_images, strict=True)
    ]
    if len(layers) <= 3:
        sd_norm = build_norm(*(surface.hide_masked(layer.sd) for layer in layers))
        panels += [MapPanel(f"{layer.title}: sd", layer.sd, sd_norm, "plasma") for layer in layers]
    return build_map_block(title, f"{title}.", surface, panels, _list_used_options(layout, is_color=False))


def build_comparison_maps(
    title: str, layout: PlotLayout, layers: Sequence[PlotData], options: PlotOptions
) -> FigureBlock:
    """The mean of each of ``layers`` on one scale, arranged as ``layout``. A color image takes three layers."""
    surface = layout.surface
    assert surface is not None
    is_color = layout.plot_data.is_color_image and isinstance(surface, RasterSurface)
    images = {"": [layer.mean for layer in layers]} | _compute_interval_bounds(layers, options)
    center = None if is_color else options.select_center(layout.plot_data.is_relative_risk)
    norm, cmap = _build_shared_norm(images, surface, center), choose_cmap(center, surface.is_image)
    channel_count, panels = 3 if is_color else 1, []
    for start in range(0, len(layers), channel_count):
        name = layers[start].title.rpartition(": ")[0] if is_color else layers[start].title
        for bound, layer_images in images.items():
            values = _merge_channels(layer_images[start : start + channel_count], norm)
            panels.append(MapPanel(f"{bound}: {name}" if bound else name, values, norm, cmap))
    return build_map_block(title, "", surface, panels, _list_used_options(layout, is_color))

"""Plots of a quantity along one coordinate: curves with bands, and the observed data."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import FigureBase

from concept_bayes.model.coordinates import Coordinates
from concept_bayes.results.chunks import select_spaced_indices
from concept_bayes.results.plots.coordinate import AxisCoordinate, convert_coordinate, is_quantitative
from concept_bayes.results.plots.figure import (
    BLACK,
    BLUE,
    COLORS,
    GRAY,
    FigureBlock,
    LegendEntry,
    add_legend,
    format_label,
)
from concept_bayes.results.plots.options import INTERVAL_OPTIONS, PlotOptions
from concept_bayes.results.plots.plot_data import (
    DataOverlay,
    PlotData,
    build_plot_coordinates,
    get_grid_axes,
    is_categorical,
)

MAX_NAMED_VALUES = 40
"""The maximum number of values that get a tick label each."""

_MAX_UNJOINED_POINTS = 8  # off a grid, so few positions are drawn as dots, not as a line
_MAX_BAND_POINTS = 4000
_PIXEL_COLUMNS = 800  # of a full-width plot
_MAX_OSCILLATIONS = 60  # that a full-width plot resolves
_DETAIL_POINTS = 120
_LABEL_DIMENSIONS = ("label", "node")  # of Labels and of a Graph, whose labels may be numbers


def split_coordinates(coordinates: Coordinates) -> tuple[pd.Series | None, pd.DataFrame]:
    """The only quantitative coordinate that varies, if there is one, and the labels that separate series.

    A label that a regular coordinate determines, such as the weekday of a date, separates no series.
    """
    frame = build_plot_coordinates(coordinates)
    varying = frame.loc[:, frame.nunique() > 1]
    names = [name for name in varying if is_quantitative(varying[name])]
    label_dims = _LABEL_DIMENSIONS if coordinates.domain is None else coordinates.domain.dims
    if len(names) != 1 or (is_categorical(coordinates) and names[0] in label_dims):
        return None, varying
    x, labels = varying[names[0]], varying.drop(columns=names)
    if labels.shape[1] and _is_regular(convert_coordinate(x)):
        labels = labels.loc[:, (labels.groupby(x).nunique() > 1).any()]
    return x, labels


def _is_regular(x: AxisCoordinate) -> bool:
    """Whether most gaps between the distinct values are about equal, as those of days or months are."""
    gaps = np.diff(np.unique(x.to_numbers()))
    return bool(np.isclose(gaps, np.median(gaps), rtol=0.1, atol=0).mean() > 0.6)


def find_abscissa(coordinates: Coordinates) -> AxisCoordinate | None:
    """The single coordinate along which the values lie, if there is one."""
    if not coordinates.has_coordinates and coordinates.size <= MAX_NAMED_VALUES:
        return None
    x, labels = split_coordinates(coordinates)
    return None if x is None or labels.shape[1] else convert_coordinate(x)


def is_curve(coordinates: Coordinates, x: np.ndarray, values: np.ndarray) -> bool:
    """Whether a line may join ``values``: they fill a grid, or are a function of many distinct ``x``."""
    if get_grid_axes(coordinates):
        return True
    distinct, first_indices, inverse = np.unique(x, return_index=True, return_inverse=True)
    return len(distinct) > _MAX_UNJOINED_POINTS and bool(
        np.allclose(values, values[first_indices[inverse]], 0, 1e-9 * np.abs(values).max())
    )


def build_curve_block(
    title: str, layers: Sequence[PlotData], options: PlotOptions, overlay: DataOverlay | None = None
) -> FigureBlock:
    """Curves with pointwise bands, and their data. ``overlay`` has data that belong to no single layer.

    Curves that oscillate too fast to be resolved get a detail panel, which ends at the last observation.
    """
    x, prob = find_abscissa(layers[0].coordinates), options.prob
    assert x is not None
    is_single = len(layers) == 1 and layers[0].title == title
    distinct = np.unique(x.values)
    has_detail = len(distinct) > 2 * _DETAIL_POINTS and any(
        _is_unresolved(x.values, layer) for layer in layers
    )

    def draw_panel(ax: Axes, window: np.ndarray | None) -> list[LegendEntry]:
        x.configure_axis(ax.xaxis)
        rows = None if window is None else np.flatnonzero(np.isin(x.values, window))
        positions = x.values if rows is None else x.values[rows]
        entries: list[LegendEntry] = []
        for index, layer in enumerate(layers):
            color, layer_overlay = COLORS[index % len(COLORS)], _crop_overlay(layer.overlay, x.name, window)
            if rows is not None:
                layer = layer.select_values(np.unravel_index(rows, layer.coordinates.shape), layer.title)
            line, band = draw_curve(ax, positions, layer, prob, color)
            if is_single:
                entries += [(line, "mean"), (band, format_band_label(band, prob))]
                entries += _draw_samples(ax, positions, layer) + draw_overlay(
                    ax, x.name, layer_overlay, BLACK
                )
            else:
                entries.append(((band, line), layer.title))
                draw_overlay(ax, x.name, layer_overlay, color)
        entries += draw_overlay(ax, x.name, _crop_overlay(overlay, x.name, window), BLACK)
        draw_reference_line(ax, options.select_center(layers[0].is_relative_risk))
        ax.margins(x=0.01 if len(positions) > _MAX_UNJOINED_POINTS else 0.05)
        return entries

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots(1 + has_detail, 1, squeeze=False)[:, 0]
        axes[0].set_title(format_label(title))
        entries = draw_panel(axes[0], None)
        if has_detail:
            window = _choose_detail_window(distinct, x.name, overlay or layers[0].overlay)
            entries += draw_panel(axes[1], window)
            entries = list({label: (handle, label) for handle, label in entries}.values())
            axes[0].axvspan(window[0], window[-1], color=GRAY, alpha=0.25, linewidth=0, zorder=0)
            axes[0].set_xlabel("")
            axes[1].set_title("Detail of the shaded range", fontsize=10)
        add_legend(axes[0], entries)

    caption = f"{title}: the mean, with pointwise {100 * prob:g}% intervals."
    used_options = options.find_used_axes(x.name) | INTERVAL_OPTIONS
    return FigureBlock(caption, 5.6 if has_detail else 3.5, draw, used_options)


def _is_unresolved(x: np.ndarray, plot_data: PlotData) -> bool:
    """Whether the mean has more local maxima of a visible size than a plot can separate."""
    steps = np.diff(plot_data.mean[np.argsort(x, kind="stable")])
    visible_steps = steps[np.abs(steps) > 0.01 * np.ptp(plot_data.mean)]
    return bool((np.diff(np.sign(visible_steps)) < 0).sum() > _MAX_OSCILLATIONS)


def _choose_detail_window(positions: np.ndarray, name: str, overlay: DataOverlay | None) -> np.ndarray:
    """The `_DETAIL_POINTS` of the sorted ``positions`` that end at the last observation."""
    stop = len(positions)
    if overlay is not None and name in overlay.frame and len(overlay.frame):
        stop = int(np.searchsorted(positions, convert_coordinate(overlay.frame[name]).values.max(), "right"))
    return positions[max(stop - _DETAIL_POINTS, 0) :][:_DETAIL_POINTS]


def _crop_overlay(overlay: DataOverlay | None, name: str, window: np.ndarray | None) -> DataOverlay | None:
    if overlay is None or window is None or name not in overlay.frame:
        return overlay
    x = convert_coordinate(overlay.frame[name]).values
    return overlay.select_rows((x >= window[0]) & (x <= window[-1]))


def format_band_label(band: Artist, prob: float) -> str:
    return f"{100 * prob:g}% {'interval' if isinstance(band, LineCollection) else 'band'}"


def draw_curve(
    ax: Axes, x: np.ndarray, plot_data: PlotData, prob: float, color: str, width_fraction: float = 1.0
) -> tuple[Artist, Artist]:
    """Draw the mean and its band or intervals. ``ax`` has ``width_fraction`` of the figure's width."""
    order = np.argsort(x, kind="stable")
    sorted_x, mean = x[order], plot_data.mean[order]
    lower, upper = plot_data.compute_interval(prob)[:, order]
    indices = select_spaced_indices(len(x), _MAX_BAND_POINTS)
    if not is_curve(plot_data.coordinates, x, plot_data.mean):
        alpha, marker_size = (0.9, 5) if len(x) <= MAX_NAMED_VALUES else (0.3, 2)
        bars = ax.vlines(
            sorted_x[indices], lower[indices], upper[indices], color=color, linewidth=1.2, alpha=alpha
        )
        return ax.plot(sorted_x, mean, "o", color=color, markersize=marker_size)[0], bars
    # Unlike a subsample, the envelope of each run of points cannot alias.
    lower, upper = np.minimum.reduceat(lower, indices), np.maximum.reduceat(upper, indices)
    band = ax.fill_between(sorted_x[indices], lower, upper, color=color, alpha=0.22, linewidth=0)
    if len(x) > width_fraction * _PIXEL_COLUMNS / 2 and _is_unresolved(x, plot_data):
        return ax.plot(sorted_x, mean, color=color, linewidth=0.4, alpha=0.7, zorder=1.5)[0], band
    return ax.plot(sorted_x, mean, color=color, linewidth=1.6, zorder=3)[0], band


def _draw_samples(ax: Axes, x: np.ndarray, plot_data: PlotData) -> list[LegendEntry]:
    """Draw three posterior draws, unless they are too dense to be distinguished."""
    if len(x) > _PIXEL_COLUMNS or not is_curve(plot_data.coordinates, x, plot_data.mean):
        return []
    order = np.argsort(x, kind="stable")
    draws = plot_data.draws[select_spaced_indices(len(plot_data.draws), 3)]
    lines = ax.plot(x[order], draws[:, order].T, color=BLUE, linewidth=0.5, alpha=0.45)
    return [(lines[0], "draws")]


def draw_reference_line(ax: Axes, center: float | None, is_vertical: bool = False) -> None:
    """Mark ``center`` on the axis of the values."""
    if center is None:
        return
    segment = [(center, 0), (center, 1)] if is_vertical else [(0, center), (1, center)]
    transform = ax.get_xaxis_transform() if is_vertical else ax.get_yaxis_transform()
    line = LineCollection([segment], colors=GRAY, linewidths=1, linestyles="--", transform=transform)
    ax.add_collection(line, autolim=False)
    ax.update_datalim([(center, center)], updatex=is_vertical, updatey=not is_vertical)
    ax.autoscale_view()


def draw_overlay(
    ax: Axes, name: str, overlay: DataOverlay | None, color: str, width_fraction: float = 1.0
) -> list[LegendEntry]:
    """Draw observed values as dots, or the points of a point process as a rug, along the coordinate ``name``."""
    if overlay is None or name not in overlay.frame or not len(overlay.frame):
        return []
    x = convert_coordinate(overlay.frame[name]).values
    if overlay.values is not None:
        spacing = np.sqrt(width_fraction / len(x))
        size, alpha = float(np.clip(54 * spacing, 1.3, 3.6)), float(np.clip(40 * spacing, 0.15, 0.7))
        return [
            (ax.plot(x, overlay.values, "o", color=color, markersize=size, alpha=alpha, mew=0)[0], "data")
        ]
    rug = ax.plot(x, np.full(len(x), 0.015), "|", color=color, alpha=0.4, transform=ax.get_xaxis_transform())
    if overlay.is_density:
        bin_count = int(np.clip(np.sqrt(len(x)) * 1.5, 5, 60))
        ax.hist(x, bins=bin_count, density=True, color=GRAY, alpha=0.3, zorder=0)
    ax.set_ylim(bottom=0)
    return [(rug[0], "data")]

"""Plots of the columns of a table: exceedance probabilities, an excursion set and a simultaneous band."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import FigureBase

from concept_bayes.model.coordinates import Coordinates
from concept_bayes.results.plots.coordinate import AxisCoordinate
from concept_bayes.results.plots.curves import MAX_NAMED_VALUES, find_abscissa, is_curve
from concept_bayes.results.plots.figure import FigureBlock, add_legend, format_label
from concept_bayes.results.plots.layout import MAX_LAYERS, PlotLayout, build_layout
from concept_bayes.results.plots.maps import MapPanel, build_map_block
from concept_bayes.results.plots.options import PlotOptions
from concept_bayes.results.plots.plot_data import PlotData, format_value_names
from concept_bayes.results.plots.surfaces import DIVERGING_CMAP, build_norm, choose_cmap
from concept_bayes.results.tables import Levels


def get_exceedance_columns(table: pd.DataFrame, levels: Levels) -> dict[str, pd.Series]:
    """The exceedance probabilities in ``table``, by a title such as ``P(above 2)``."""
    return {
        f"P({side} {'its level' if np.ndim(level) else f'{np.asarray(level, float):g}'})": table[f"p_{side}"]
        for side, level in levels.items()
    }


def build_band_block(table: pd.DataFrame, plot_data: PlotData, options: PlotOptions) -> FigureBlock:
    band = {name: table[name] for name in ("lower", "mean", "upper")}
    title = f"Simultaneous {100 * options.prob:g}% band"
    center = options.select_center(plot_data.is_relative_risk)
    norm, cmap = build_norm(*band.values(), center=center), choose_cmap(center, is_image=False)
    return _build_column_block(title, band, plot_data.coordinates, options, norm, cmap)


def build_exceedance_block(
    columns: Mapping[str, pd.Series], coordinates: Coordinates, options: PlotOptions
) -> FigureBlock:
    return _build_column_block("Exceedance", columns, coordinates, options, Normalize(0, 1), DIVERGING_CMAP)


def _build_column_block(
    title: str,
    columns: Mapping[str, pd.Series],
    coordinates: Coordinates,
    options: PlotOptions,
    norm: Normalize,
    cmap: str,
) -> FigureBlock:
    """Each of ``columns`` as a map or a line, for each layer."""
    plot_data = PlotData(title, coordinates, np.array(list(columns.values()), float))
    layout = build_layout(plot_data, options, MAX_LAYERS // len(columns))
    curves = {
        name if layout.layer_count == 1 else f"{layer.title}: {name}": values
        for layer in layout.layers
        for name, values in zip(columns, layer.draws, strict=True)
    }
    if layout.surface is None:
        return _build_line_block(layout, curves, is_probability=(norm.vmin, norm.vmax) == (0, 1))
    panels = [MapPanel(name, values, norm, cmap) for name, values in curves.items()]
    return build_map_block(layout.format_title(), layout.format_title(), layout.surface, panels)


def _build_line_block(
    layout: PlotLayout, curves: Mapping[str, np.ndarray], is_probability: bool
) -> FigureBlock:
    """Lines if the values lie along one coordinate, and otherwise dots in the table's order."""
    coordinates, title = layout.layers[0].coordinates, layout.format_title()
    abscissa = find_abscissa(coordinates)
    x = abscissa or AxisCoordinate("row of the table", np.arange(1, coordinates.size + 1))
    order, is_named = np.argsort(x.values, kind="stable"), coordinates.size <= MAX_NAMED_VALUES
    is_joined = abscissa is not None and all(is_curve(coordinates, x.values, y) for y in curves.values())
    style = "-" if is_joined else "o" if is_named else "."

    def draw(figure: FigureBase) -> None:
        ax = figure.subplots()
        x.configure_axis(ax.xaxis)
        width = 1.5 if coordinates.size < 1000 else 0.6
        lines = [ax.plot(x.values[order], y[order], style, linewidth=width)[0] for y in curves.values()]
        if is_probability:
            ax.update_datalim(np.array([(0, 0), (0, 1)]), updatex=False)
        ax.set(title=format_label(title), xmargin=0.01 if is_joined else 0.05)
        if abscissa is None and is_named:
            ax.set_xticks(
                x.values, [format_label(name, 20) for name in format_value_names(coordinates)], rotation=90
            )
            ax.set_xlabel("")
        add_legend(ax, list(zip(lines, curves, strict=True)))

    return FigureBlock(title, 3.0, draw)

"""The implementation of `Posterior.plot`: the choice of a plot for a quantity, and the overview of a result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from concept_bayes.model.expression import Expr
from concept_bayes.results.approximation import APPROXIMATION_LABEL
from concept_bayes.results.branches import (
    MIN_BRANCH_DRAWS,
    BranchCondition,
    build_branch_table,
    compute_branch_probabilities,
)
from concept_bayes.results.catalog import get_by_name
from concept_bayes.results.plots.branch_probabilities import build_branch_block
from concept_bayes.results.plots.curves import build_curve_block, find_abscissa
from concept_bayes.results.plots.exceedance import (
    build_band_block,
    build_exceedance_block,
    get_exceedance_columns,
)
from concept_bayes.results.plots.figure import (
    MAX_TITLE_LENGTH,
    FigureBlock,
    build_text_block,
    check_figure,
    compose_figure,
    truncate_text,
)
from concept_bayes.results.plots.intervals import build_forest_block, build_histogram_block
from concept_bayes.results.plots.layout import MAX_LAYERS, build_layout, is_choropleth
from concept_bayes.results.plots.maps import build_comparison_maps, build_summary_maps
from concept_bayes.results.plots.options import PlotOptions
from concept_bayes.results.plots.plot_data import DataOverlay, PlotData, build_plot_coordinates
from concept_bayes.results.plots.selector import PlotSelector
from concept_bayes.results.plots.series import build_series_block
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.selection import DrawSelection
from concept_bayes.results.tables import Levels, Quantity, build_excursion_table, build_marginal_table

_MAX_OVERVIEW_PLOTS = 8


def plot_posterior(
    posterior: PosteriorData,
    e: Quantity | None,
    given: BranchCondition | None,
    by: str | None,
    options: PlotOptions,
    levels: Levels,
    simultaneous: bool,
    excursion: bool,
    title: str | None,
    figure: Figure | None,
) -> Figure:
    """`Posterior.plot` documents the parameters."""
    check_figure(figure)
    table_options = [*levels, *["simultaneous"] * bool(simultaneous), *["excursion"] * bool(excursion)]
    _check_combination(posterior, e, given, by, table_options)
    if table_options:
        e = posterior.catalog.resolve_expression(None) if e is None else e
        blocks = _build_table_blocks(posterior, e, title, given, options, levels, simultaneous, excursion)
    elif by is not None:
        blocks = [build_branch_comparison(posterior, by, e, given, options)]
    elif e is not None:
        blocks = [build_quantity_block(posterior, e, title, given, options)]
    else:
        builders, omission_note = plan_overview(posterior, given, options)
        blocks = [build() for build in builders.values()]
        if omission_note:
            blocks.append(build_text_block(omission_note))
        if posterior.catalog.or_nodes:
            blocks.append(
                build_branch_block(build_branch_table(posterior.catalog, posterior.run, None, given))
            )
    options.check_used(blocks, partial(_list_coordinate_names, posterior, e))
    if posterior.is_approximate:
        blocks.append(build_text_block(APPROXIMATION_LABEL))
    figure = compose_figure(blocks, figure)
    if title is not None and (e is None or by is not None):
        figure.suptitle(title, parse_math=False)
    return figure


def _check_combination(
    posterior: PosteriorData,
    e: Quantity | None,
    given: BranchCondition | None,
    by: str | None,
    table_options: list[str],
) -> None:
    if by is not None and table_options:
        raise ValueError(f"by= cannot be combined with {table_options[0]}=. Pick one branch with given=.")
    if {"simultaneous", "excursion"} <= set(table_options):
        raise ValueError("Give either excursion=True or simultaneous=True, not both.")
    if isinstance(e, xr.DataArray) and (given or by is not None):
        raise ValueError(
            f"{'given' if given else 'by'}= cannot select from an array, whose draws have no branch labels. "
            "Plot the expression itself, or pass given= to draws() or predict()."
        )
    names = table_options if by is None else ["by"]
    if names and isinstance(e, str) and e in posterior.catalog.or_nodes:
        raise ValueError(
            f"{names[0]}= has no effect on the branch probabilities of {e!r}. Plot a field or an expression, "
            f"or omit {names[0]}=."
        )


def _list_coordinate_names(posterior: PosteriorData, e: Quantity | None) -> list[str]:
    if isinstance(e, xr.DataArray):
        return [str(name) for name in e.coords if name not in ("chain", "draw")]
    expressions = (
        [e]
        if isinstance(e, Expr)
        else [field for name, field in posterior.fields.items() if e in (None, name)]
    )
    frames = (
        build_plot_coordinates(expression.coordinates) for expression in expressions if expression.shape
    )
    return [str(name) for frame in frames for name in frame]


def plan_overview(
    posterior: PosteriorData, given: BranchCondition | None, options: PlotOptions
) -> tuple[dict[str, Callable[[], FigureBlock]], str]:
    """A builder for each plot of the overview, by description; and a note on those that are omitted, if any."""
    builders = PlotSelector(DrawSelection.from_run(posterior.catalog, posterior.run, given)).list_overview()
    choropleths = [
        f"the field {name}"
        for name, field in posterior.fields.items()
        if options.geometry is not None and is_choropleth(field.coordinates, options.geometry)
    ]
    shown = [
        name for index, name in enumerate(builders) if index < _MAX_OVERVIEW_PLOTS or name in choropleths[:1]
    ]
    note = ""
    if omitted := [name for name in builders if name not in shown]:
        note = f"Not shown: {len(omitted)} more, from {omitted[0]} on. Pass each to plot() or show=."

    def build_overview_block(name: str) -> FigureBlock:
        return _build_block(builders[name](), options)

    return {name: partial(build_overview_block, name) for name in shown}, note


def build_quantity_block(
    posterior: PosteriorData,
    e: Quantity,
    title: str | None,
    given: BranchCondition | None,
    options: PlotOptions,
) -> FigureBlock:
    """The plot of a quantity, or of the branch probabilities of the OR named ``e``."""
    if isinstance(e, str) and e in posterior.catalog.or_nodes:
        return build_branch_block(build_branch_table(posterior.catalog, posterior.run, e, given), title)
    return _build_block(build_plot_data(posterior, e, title, given), options)


def build_plot_data(
    posterior: PosteriorData, e: Quantity, title: str | None, given: BranchCondition | None
) -> PlotData:
    if isinstance(e, xr.DataArray):
        return PlotData.from_array(e, title)
    expression = posterior.catalog.resolve_expression(e)
    if not expression.size:
        raise ValueError("This expression has no values. Check its mask or slices.")
    selection = DrawSelection.from_run(posterior.catalog, posterior.run, given, bool(expression.fields))
    return PlotSelector(selection).build_expression_plot(
        expression, title or (e if isinstance(e, str) else None)
    )


def _build_table_blocks(
    posterior: PosteriorData,
    e: Quantity,
    title: str | None,
    given: BranchCondition | None,
    options: PlotOptions,
    levels: Levels,
    simultaneous: bool,
    excursion: bool,
) -> list[FigureBlock]:
    """The plot of ``e``, then of the further columns of its table. For a scalar, those are text."""
    catalog, run, percentage = posterior.catalog, posterior.run, f"{100 * options.prob:g}%"
    if excursion:
        table = build_excursion_table(catalog, run, e, options.prob, levels, given)
    else:
        table = build_marginal_table(catalog, run, e, options.prob, levels, given, simultaneous)
    plot_data, columns = build_plot_data(posterior, e, title, given), get_exceedance_columns(table, levels)
    if plot_data.coordinates.size == 1:
        row, notes = table.iloc[0], []
        if simultaneous:
            notes.append(f"Simultaneous {percentage} band: {row['lower']:.4g} to {row['upper']:.4g}.")
        if excursion:
            notes.append(f"In the joint {percentage} set: {'yes' if row['in_set'] else 'no'}.")
        suffix = "".join(f"; {name} = {column.iloc[0]:.3f}" for name, column in columns.items())
        title = truncate_text(plot_data.title, MAX_TITLE_LENGTH - len(suffix)) + suffix
        return [_build_block(replace(plot_data, title=title), options), *map(build_text_block, notes)]
    blocks = [_build_block(plot_data, options)]
    if simultaneous:
        blocks.append(build_band_block(table, plot_data, options))
    if excursion:
        columns[f"1 in the joint {percentage} set"] = table["in_set"]
    if columns:
        blocks.append(build_exceedance_block(columns, plot_data.coordinates, options))
    return blocks


def _build_block(plot_data: PlotData, options: PlotOptions) -> FigureBlock:
    layout = build_layout(plot_data, options)
    if layout.surface is not None:
        return build_summary_maps(layout, options)
    return build_series_block(layout, options) or _build_1d_block(
        layout.format_title(), layout.layers, options
    )


def _build_1d_block(
    title: str, layers: list[PlotData], options: PlotOptions, overlay: DataOverlay | None = None
) -> FigureBlock:
    if not layers[0].coordinates.shape:
        return build_histogram_block(title, layers, options)
    if find_abscissa(layers[0].coordinates) is None:
        return build_forest_block(title, layers, options)
    return build_curve_block(title, layers, options, overlay)


def build_branch_comparison(
    posterior: PosteriorData,
    name: str,
    e: Quantity | None,
    given: BranchCondition | None,
    options: PlotOptions,
) -> FigureBlock:
    """The posterior of ``e`` conditional on each of the most probable branches of the OR ``name``."""
    catalog, run = posterior.catalog, posterior.run
    or_node, selection = (
        get_by_name(catalog.or_nodes, name, "OR"),
        DrawSelection.from_run(catalog, run, given),
    )
    probabilities = compute_branch_probabilities(catalog, run, name, given).to_numpy()
    labels = selection.read_variable(name)
    counts = np.bincount(labels[labels >= 0], minlength=len(probabilities))
    order = np.argsort(-probabilities, kind="stable")
    branches = order[counts[order] >= MIN_BRANCH_DRAWS][:MAX_LAYERS]
    if not len(branches):
        raise ValueError(
            f"No branch of {name!r} has {MIN_BRANCH_DRAWS} kept draws. Raise num_samples= or keep=."
        )
    layouts = {}
    for index in branches:
        selector = PlotSelector(selection.select_rows(np.flatnonzero(labels == index)))
        if e is None:
            plot_data = next(iter(selector.list_overview().values()))()
        else:
            plot_data = selector.build_expression_plot(catalog.resolve_expression(e))
        max_layers = 3 if plot_data.is_color_image else MAX_LAYERS // len(branches)
        layouts[f"{or_node.labels[index]} ({probabilities[index]:.2f})"] = build_layout(
            plot_data, options, max_layers
        )
    first = next(iter(layouts.values()))
    title = f"{first.plot_data.title if first.plot_data.is_color_image else first.format_title()}, by {name}"
    caption = f"{title}: the posterior conditional on each branch, with the branch's probability."
    if omitted_count := len(probabilities) - len(branches):
        caption += f" {omitted_count} more had too few draws, or too little probability, to be shown."
        title += f" ({len(branches)} of {len(probabilities)} branches)"
    layers = [
        replace(layer, title=branch if layout.layer_count == 1 else f"{branch}: {layer.title}", overlay=None)
        for branch, layout in layouts.items()
        for layer in layout.layers
    ]
    if first.surface is None:
        block = _build_1d_block(title, layers, options, first.plot_data.overlay)
    else:
        block = build_comparison_maps(title, first, layers, options)
    return replace(block, caption=caption)

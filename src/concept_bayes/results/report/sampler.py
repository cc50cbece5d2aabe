"""The section on the sampler: ArviZ's trace, rank and energy plots, and maps of R-hat and ESS."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib import pyplot
from matplotlib.colors import Normalize
from matplotlib.figure import FigureBase

from concept_bayes.inference.statistics import has_surrogate_statistics
from concept_bayes.model.expression import Expr
from concept_bayes.results import arviz_api
from concept_bayes.results.coordinates import format_position
from concept_bayes.results.plots.coordinate import AxisCoordinate
from concept_bayes.results.plots.curves import find_abscissa
from concept_bayes.results.plots.figure import (
    FIGURE_WIDTH,
    RC_PARAMS,
    FigureBlock,
    count_panel_rows,
    format_label,
)
from concept_bayes.results.plots.layout import build_layout
from concept_bayes.results.plots.maps import MapPanel, build_map_block
from concept_bayes.results.plots.options import PlotOptions
from concept_bayes.results.plots.plot_data import PlotData
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.report.elements import (
    Paragraph,
    ReportElement,
    ReportImage,
    build_table,
    render_block,
    render_figure,
)

# These bound the number of panels, and omit plots that would have too few points.
_MAX_TRACES, _MAX_TRACED_FIELDS, _MAX_MAPPED_FIELDS = 6, 2, 4
_MIN_TRACE_DRAWS, _MIN_MAPPED_NODES = 20, 11

_DIAGNOSTIC_LABELS = {
    "r_hat": "Maximum R-hat",
    "ess_bulk": "Minimum bulk effective sample size (ESS)",
    "ess_tail": "Minimum tail effective sample size",
    "divergences": "Divergences",
    "bfmi": "Minimum Bayesian fraction of missing information (BFMI)",
    "pareto_k": "Pareto k of the importance ratios of the exact posterior to the approximation",
    "error_per_unknown": "Sd of the log importance ratios, divided by the square root of the number of unknowns",
    "approximation_error": "Maximum change of a mean or an sd by importance sampling, in sds",
}


def build_sampler_section(
    posterior: PosteriorData, options: PlotOptions, has_field_draws: bool
) -> Iterator[ReportElement]:
    diagnosis, info = posterior.diagnosis, posterior.info
    yield from (Paragraph(note) for note in diagnosis.notes if note not in info.get("warnings", ()))
    rows = [
        (
            _DIAGNOSTIC_LABELS.get(key, key)
            + _format_trajectory_target(posterior) * (key in ("divergences", "bfmi")),
            value,
        )
        for key, value in diagnosis.figures.items()
        if not np.isnan(value)
    ]
    if rows:
        yield build_table(
            "The worst value of each diagnostic, over parameters and fields", ["Diagnostic", "Value"], rows
        )
    if not has_field_draws or info.get("independent") or len(posterior.run.kept_indices) < _MIN_TRACE_DRAWS:
        return
    yield from _render_chain_plots(posterior)
    for name, diagnostics in list(diagnosis.maps.items())[:_MAX_MAPPED_FIELDS]:
        field = posterior.catalog.fields[name]
        if field.size >= _MIN_MAPPED_NODES and np.isfinite(diagnostics["r_hat"]).any():
            yield render_block(_build_convergence_block(name, field, diagnostics, options))


def _format_trajectory_target(posterior: PosteriorData) -> str:
    kernels = posterior.info.get("plan", {}).get("kernels", ())
    return " (of the surrogate)" if has_surrogate_statistics(kernels) else ""


def select_traces(posterior: PosteriorData) -> dict[str, np.ndarray]:
    """A few non-constant series of shape (chain, kept draw), by label.

    They are the parameters, those that failed a check first, and each field's node with the largest R-hat.
    """
    run, diagnosis = posterior.run, posterior.diagnosis
    node_traces = {}
    for name, field in list(posterior.catalog.fields.items())[:_MAX_TRACED_FIELDS]:
        has_r_hat = name in diagnosis.maps
        scores = (
            np.nan_to_num(diagnosis.maps[name]["r_hat"].to_numpy()) if has_r_hat else run.moments[name][1]
        )
        node = int(np.argmax(scores))
        node_traces[_format_element(name, field, node)] = _flatten_elements(run.fields[name])[..., node]
    failed_locations = " ".join(problem.where for problem in diagnosis.problems)
    params = sorted(
        posterior.catalog.model.params.items(), key=lambda item: repr(item[0]) not in failed_locations
    )
    param_traces = {
        _format_element(name, param, index): _flatten_elements(run.params[name])[:, run.kept_indices, index]
        for name, param in params
        for index in range(min(param.size, 2))
    }
    traces = dict(list(param_traces.items())[: _MAX_TRACES - len(node_traces)]) | node_traces
    return {label: values.astype(float) for label, values in traces.items() if np.ptp(values) > 0}


def _flatten_elements(draws: np.ndarray) -> np.ndarray:
    return draws.reshape(*draws.shape[:2], -1)


def _format_element(name: str, expression: Expr, index: int) -> str:
    return f"{name}[{format_position(expression.coordinates, index)}]" if expression.shape else name


def _render_chain_plots(posterior: PosteriorData) -> Iterator[ReportImage]:
    traces = {
        format_label(label, 34).replace("/", "∕"): values
        for label, values in select_traces(posterior).items()
    }
    stats, groups = posterior.run.stats, {"posterior": traces}
    if "diverging" in stats:
        groups["sample_stats"] = {"diverging": stats["diverging"][:, posterior.run.kept_indices].astype(bool)}
    if traces:
        tree, column_count = arviz_api.from_dict(groups), min(len(traces), 2 if len(traces) == 4 else 3)
        height = 2.0 * count_panel_rows(len(traces), column_count) + 0.2
        caption = "Traces of the parameters and of each field's node with the largest R-hat. Converged chains overlap."
        plot = partial(arviz_api.plot_trace, tree, col_wrap=column_count, visuals={"trace": {"width": 0.5}})
        yield _render_arviz_plot(caption, plot, height)
        if len(next(iter(traces.values()))) > 1:
            caption = (
                "Rank plots: the empirical distribution function of each chain's ranks, minus the uniform one. "
                "For converged chains it stays near zero."
            )
            plot = partial(arviz_api.plot_rank, tree, col_wrap=column_count, thin=True)
            yield _render_arviz_plot(caption, plot, height)
    if "energy" in stats and np.isfinite(stats["energy"]).all() and np.ptp(stats["energy"], axis=1).all():
        caption = (
            f"Energy{_format_trajectory_target(posterior)}: the marginal and the transition distribution should "
            "be about equally wide, with each chain's BFMI above 0.3."
        )
        tree = arviz_api.from_dict({"sample_stats": {"energy": stats["energy"]}})
        yield _render_arviz_plot(caption, partial(arviz_api.plot_energy, tree), 2.6)


def _render_arviz_plot(caption: str, plot: Callable[..., Any], height: float) -> ReportImage:
    """ArviZ draws through pyplot, so its figure is closed immediately."""
    figure_kwargs = {"figsize": (FIGURE_WIDTH, height), "figsize_units": "inches", "layout": "constrained"}
    with mpl.rc_context(RC_PARAMS | {"axes.titlelocation": "center", "axes.titlesize": 9}), pyplot.ioff():
        figure = plot(backend="matplotlib", figure_kwargs=figure_kwargs).get_viz("figure")
        pyplot.close(figure)
        return render_figure(caption, figure)


def _build_convergence_block(
    name: str, field: Expr, diagnostics: xr.Dataset, options: PlotOptions
) -> FigureBlock:
    values = np.stack([diagnostics[key].to_numpy().ravel() for key in ("r_hat", "ess_bulk")])
    layout = build_layout(PlotData(name, field.coordinates, values), options, max_layers=field.size)
    layers = layout.layers
    stacked = np.stack([layer.draws for layer in layers])
    r_hat, ess = np.fmax.reduce(stacked[:, 0]), np.fmin.reduce(stacked[:, 1])
    title = f"Convergence of {layout.plot_data.title}"
    caption = f"R-hat and the bulk effective sample size at each node of {name}"
    caption += f", the worst over {len(layers):,} layers." if len(layers) > 1 else "."
    if layout.surface is not None:
        max_r_hat = np.max(r_hat, initial=1.02, where=np.isfinite(r_hat))
        max_ess = np.max(ess, initial=1, where=np.isfinite(ess))
        panels = [
            MapPanel("R-hat", r_hat, Normalize(1, max_r_hat), "YlOrRd"),
            MapPanel("ESS", ess, Normalize(0, max_ess), "YlGnBu"),
        ]
        return build_map_block(title, caption, layout.surface, panels)
    abscissa = find_abscissa(layers[0].coordinates) or AxisCoordinate("node", np.arange(len(r_hat)))

    def draw_panels(figure: FigureBase) -> None:
        figure.suptitle(format_label(title), x=0.01, ha="left")
        curves = [("R-hat", r_hat, 1), ("ESS", ess, 0)]
        for ax, (label, curve, baseline) in zip(figure.subplots(1, 2), curves, strict=True):
            abscissa.configure_axis(ax.xaxis, is_narrow=True)
            ax.plot(abscissa.values, curve, ".", markersize=3)
            ax.axhline(baseline, color="black", linewidth=0.5)
            ax.set_ylabel(label)

    return FigureBlock(caption, 2.6, draw_panels)

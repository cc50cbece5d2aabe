"""Prior sensitivity: prior against posterior, power-scaling (Kallioinen et al., 2024), and rescaled defaults."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from concept_bayes.domains.values import format_items
from concept_bayes.model.expression import Param
from concept_bayes.results import arviz_api
from concept_bayes.results.catalog import get_observed_values
from concept_bayes.results.loo import compute_importance_ess, compute_pareto_k_threshold, smooth_log_weights
from concept_bayes.results.per_draw import compute_log_likelihoods, compute_log_prior, thin_fields
from concept_bayes.results.plots.figure import (
    BLUE,
    ORANGE,
    FigureBlock,
    LegendEntry,
    add_legend,
    count_panel_rows,
    create_panel_axes,
    format_label,
)
from concept_bayes.results.plots.intervals import compute_bin_edges
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.report.elements import (
    Paragraph,
    ReportElement,
    WarningParagraph,
    build_if_available,
    build_table,
    render_if_available,
)
from concept_bayes.results.report.sampler import select_traces
from concept_bayes.results.tree import get_draw_shape
from concept_bayes.storage.missing import MissingFunctionError, MissingPrior

_PRIOR_SCALE_FACTOR = 3.0  # by which the scales of the default priors are divided and multiplied
_SENSITIVITY_THRESHOLD = 0.05  # recommended by Kallioinen et al. (2024)
_MAX_PROBABILITY_SHIFT = 0.1  # a branch probability that changes by more gets a warning
_MIN_EFFECTIVE_DRAWS = 100  # for importance sampling
_MAX_LOG_LIKELIHOOD_VALUES = 2**23  # 67 MB in float64
# These three bound the number of panels and table rows.
_MAX_PLOTTED_PARAMS, _MAX_SEPARATELY_RESCALED_PARAMS, _MAX_TABULATED_ORS = 9, 6, 3
_PARETO_WARNING = "Estimated shape parameter of Pareto"


def build_priors_section(posterior: PosteriorData) -> Iterator[ReportElement]:
    params = posterior.catalog.model.params
    if posterior.is_prior:
        return
    if not params:
        yield Paragraph("The model has no learned parameters: every weight and sd is fixed.")
        return
    plotted = []
    for param in (param for param in params.values() if not param.shape):
        if isinstance(param.prior, MissingPrior):
            error = MissingFunctionError(f"distribution {param.prior.name}")
            yield Paragraph(f"Left out: the prior of {param.name}. {error}")
        else:
            plotted.append(param)
    if plotted:
        build_block = partial(_build_density_block, posterior, plotted[:_MAX_PLOTTED_PARAMS])
        yield from render_if_available("prior against posterior", build_block)
    draw_count = get_draw_shape(posterior.run)[0] * len(posterior.run.kept_indices)
    if posterior.catalog.data and draw_count >= _MIN_EFFECTIVE_DRAWS:
        yield from build_if_available("power-scaling", partial(_build_power_scaling_elements, posterior))


def _build_density_block(posterior: PosteriorData, params: list[Param]) -> FigureBlock:
    column_count = 2 if len(params) in (1, 2, 4) else 3

    def draw_panels(figure: FigureBase) -> None:
        axes = create_panel_axes(figure, len(params), column_count)
        legend_entries = [
            _draw_densities(ax, param, posterior.run.params[param.name].ravel())
            for ax, param in zip(axes, params, strict=True)
        ]
        add_legend(axes[0], legend_entries[0])

    caption = (
        "Prior and posterior densities. Where they are similar, the data only weakly identify the parameter."
    )
    return FigureBlock(caption, 0.4 + 1.8 * count_panel_rows(len(params), column_count), draw_panels)


def _draw_densities(ax: Axes, param: Param, draws: np.ndarray) -> list[LegendEntry]:
    """Draw the histogram of ``draws`` and the prior density, and return the legend entries."""
    edges = compute_bin_edges(draws)
    densities = np.histogram(draws, edges, density=True)[0]
    histogram = ax.stairs(densities, edges, fill=True, color=BLUE, alpha=0.5)
    if param.is_discrete:
        x = np.asarray(param.prior.enumerate_support(), float)
    else:
        margin = 0.4 * np.ptp(edges)
        lower, upper = np.clip([edges[0] - margin, edges[-1] + margin], *param.bounds)
        x = np.linspace(lower, upper, 202)[1:-1]
    (line,) = ax.plot(x, np.exp(compute_log_prior(param, x)), color=ORANGE)
    ax.set(yticks=[], ylim=(0, 1.25 * densities.max()))
    ax.set_title(format_label(param.name, 30), fontsize=10)
    ax.locator_params(axis="x", nbins=4)
    ax.spines["left"].set_visible(False)
    return [(line, "prior"), (histogram, "posterior")]


def _build_power_scaling_elements(posterior: PosteriorData) -> Iterator[ReportElement]:
    """Scaling the prior uses every kept draw; scaling the likelihood uses a subset that fits in memory."""
    catalog, run = posterior.catalog, posterior.run
    if not (traces := select_traces(posterior)):
        return
    row_count = sum(get_observed_values(data).size for data in catalog.data.values())
    thinned = thin_fields(posterior, max(4 * _MIN_EFFECTIVE_DRAWS, _MAX_LOG_LIKELIHOOD_VALUES // row_count))
    is_in_thinned = np.isin(run.kept_indices, thinned.run.kept_indices)
    log_priors = [compute_log_prior(param, run.params[name]) for name, param in catalog.model.params.items()]
    log_prior = np.sum(log_priors, axis=0)[:, run.kept_indices]
    log_likelihood = sum(compute_log_likelihoods(thinned, data).sum(1) for data in catalog.data.values())
    to_prior, is_prior_reliable = _compute_sensitivity(list(traces.values()), log_prior)
    to_likelihood, is_likelihood_reliable = _compute_sensitivity(
        [values[:, is_in_thinned] for values in traces.values()],
        posterior.beta * np.reshape(log_likelihood, (len(log_prior), -1)),
    )
    if np.isnan(to_prior).all() and np.isnan(to_likelihood).all():
        yield Paragraph(
            "Left out: power-scaling, because the log prior and the log likelihood are not finite."
        )
        return
    interpretations = np.select(
        [
            to_prior < _SENSITIVITY_THRESHOLD,
            np.isnan(to_prior + to_likelihood),
            to_likelihood < _SENSITIVITY_THRESHOLD,
        ],
        ["insensitive to the prior", "unknown", "dominated by the prior"],
        "sensitive to both",
    )
    yield build_table(
        "Power-scaling: the sensitivity of each quantity to raising the parameters' prior, or the likelihood, to a "
        f"power near 1. Below {_SENSITIVITY_THRESHOLD} is negligible",
        ["Quantity", "To the priors", "To the likelihood", "Interpretation"],
        zip(traces, to_prior.round(3), to_likelihood.round(3), interpretations, strict=True),
    )
    if not (is_prior_reliable and is_likelihood_reliable):
        yield Paragraph(
            "These sensitivities are unreliable: their importance weights have a high Pareto k. Raise num_samples."
        )
    if sensitive := [
        label for label, value in zip(traces, to_prior, strict=True) if value >= _SENSITIVITY_THRESHOLD
    ]:
        yield WarningParagraph(
            f"The posterior of {format_items(sensitive)} is sensitive to the priors. Check that they express your "
            "prior knowledge."
        )


def _compute_sensitivity(traces: list[np.ndarray], log_density: np.ndarray) -> tuple[np.ndarray, bool]:
    """ArviZ's sensitivity of each trace to a power of the density, and whether the estimate is reliable."""
    if not np.isfinite(log_density).all():
        return np.full(len(traces), np.nan), True
    jittered = log_density + 1e-6 * np.random.default_rng(0).normal(
        size=log_density.shape
    )  # PSIS fails on ties
    dims = ("chain", "draw")
    draws = xr.Dataset({"traces": (("quantity", *dims), np.stack(traces))})
    tree = xr.DataTree.from_dict({"posterior": draws, "log_prior": xr.Dataset({"total": (dims, jittered)})})
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _PARETO_WARNING)
        sensitivities = np.asarray(arviz_api.psense(tree, group="prior")["traces"])
    return sensitivities, not any(str(warning.message).startswith(_PARETO_WARNING) for warning in caught)


class ReweightedBranches(NamedTuple):
    """The branch probabilities of each OR under another prior, and whether the importance weights are reliable."""

    probabilities: dict[str, np.ndarray]
    is_reliable: bool


def reweight_branches(
    posterior: PosteriorData, param_names: list[str], scale_factor: float
) -> ReweightedBranches:
    """Importance-reweight the draws to priors of ``param_names`` whose scales are multiplied by ``scale_factor``."""
    params, run = posterior.catalog.model.params, posterior.run
    log_ratios = np.ravel(
        sum(
            compute_log_prior(params[name], run.params[name] / scale_factor)
            - compute_log_prior(params[name], run.params[name])
            for name in param_names
        )
    )
    log_weights, pareto_k = smooth_log_weights(log_ratios[:, None])
    probabilities = {}
    # Stored probabilities may be averaged over the parameters, so the mean weight of a branch comes from the labels.
    for name, stored in run.branch_probabilities.items():
        labels, bin_count = run.labels[name].ravel() + 1, stored.shape[2] + 1
        weighted_counts = np.bincount(labels, len(labels) * np.exp(log_weights[:, 0]), bin_count)[1:]
        counts = np.bincount(labels, minlength=bin_count)[1:]
        unnormalized = stored.mean((0, 1)) * np.where(counts > 0, weighted_counts / np.maximum(counts, 1), 1)
        probabilities[name] = unnormalized / (unnormalized.sum() or np.nan)
    has_enough_draws = compute_importance_ess(log_weights)[0] >= max(
        _MIN_EFFECTIVE_DRAWS, 0.05 * len(log_ratios)
    )
    is_reliable = pareto_k[0] <= compute_pareto_k_threshold(len(log_ratios)) and has_enough_draws
    return ReweightedBranches(probabilities, bool(is_reliable))


def build_branch_sensitivity(posterior: PosteriorData) -> Iterator[ReportElement]:
    """The most probable branch of the most sensitive ORs, under narrower and wider default priors."""
    params, factor = posterior.catalog.model.params, _PRIOR_SCALE_FACTOR
    names = [
        name for name in params if name in posterior.info["defaults"] and params[name].bounds == (0, np.inf)
    ]
    if not names or posterior.is_prior:
        return
    param_sets = {name: [name] for name in names} if len(names) <= _MAX_SEPARATELY_RESCALED_PARAMS else {}
    if len(names) > 1:
        param_sets["all of them"] = names
    variants = {
        label: [reweight_branches(posterior, param_names, scale) for scale in (1 / factor, factor)]
        for label, param_names in param_sets.items()
    }
    baseline = reweight_branches(posterior, names[:1], 1.0).probabilities
    shifts = {
        name: max(
            np.abs(variant.probabilities[name] - probabilities).max()
            for pair in variants.values()
            for variant in pair
        )
        for name, probabilities in baseline.items()
        if np.isfinite(probabilities).all()
    }
    rows = []
    for name in sorted(shifts, key=lambda name: -shifts[name])[:_MAX_TABULATED_ORS]:
        index = int(baseline[name].argmax())
        branch = f"{name} = {posterior.catalog.or_nodes[name].labels[index]}"
        for label, (narrow, wide) in variants.items():
            values = [
                narrow.probabilities[name][index],
                baseline[name][index],
                wide.probabilities[name][index],
            ]
            rows.append((branch, label, *np.round(values, 3), narrow.is_reliable and wide.is_reliable))
    if not rows:
        return
    yield build_table(
        "The probability of the most probable branch under other default priors, by importance reweighting",
        ["Branch", "Default prior", f"Scale ÷ {factor:g}", "As stated", f"Scale × {factor:g}", "Reliable"],
        rows,
    )
    if not all(row[-1] for row in rows):
        yield Paragraph(
            "In unreliable rows, a few draws dominate the importance weights. Refit with that prior."
        )
    if sensitive := [name for name, shift in shifts.items() if shift > _MAX_PROBABILITY_SHIFT]:
        yield WarningParagraph(
            f"The branch probabilities of {format_items(sensitive)} are sensitive to default priors: one changes by "
            f"{max(shifts.values()):.2f} when their scale changes {factor:g}-fold. Specify these priors explicitly."
        )

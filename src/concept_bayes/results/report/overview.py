"""The sections on the model, the results, the branches of the ORs, and the provenance of the run."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from concept_bayes.domains.values import format_items
from concept_bayes.model import description
from concept_bayes.model.expression import Expr
from concept_bayes.results.approximation import APPROXIMATION_LABEL
from concept_bayes.results.branches import MIN_BRANCH_DRAWS, build_branch_table
from concept_bayes.results.catalog import get_observed_values
from concept_bayes.results.plots import dispatch
from concept_bayes.results.plots.branch_probabilities import build_branch_block
from concept_bayes.results.plots.layout import build_layout, find_used_options
from concept_bayes.results.plots.options import PlotOptions
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.report.elements import (
    CodeListing,
    Paragraph,
    ReportElement,
    WarningParagraph,
    build_if_available,
    build_table,
    render_block,
    render_figure,
    render_if_available,
)
from concept_bayes.results.report.priors import build_branch_sensitivity
from concept_bayes.results.summary import build_summary
from concept_bayes.results.tables import Quantity
from concept_bayes.results.tree import get_draw_shape

type UserFigures = Mapping[str, Quantity | Figure]
"""The argument ``show``: figures, or quantities to plot, by caption."""

_INTERVAL_PROB = 0.95
_MAX_COMPARED_ORS = 3  # with more ORs, one figure of conditional means for each would dominate the report


def build_model_section(posterior: PosteriorData) -> Iterator[ReportElement]:
    model, defaults = posterior.catalog.model, posterior.info["defaults"]
    yield Paragraph(f"Unknown: {'; '.join(description.describe_fields(model))}.")
    yield CodeListing(repr(model))
    yield build_table(
        "Definition of each term", ["Term", "Description", "Formula"], description.list_meanings(model)
    )
    if priors := description.list_priors(model, defaults):
        rows = [(name, prior, "default" if is_default else "the model") for name, prior, is_default in priors]
        yield build_table("The prior of each learned parameter", ["Parameter", "Prior", "Set by"], rows)
    if other_defaults := description.select_other_defaults(model, defaults):
        yield build_table("Other defaults", ["Setting", "Value"], other_defaults.items())
    if posterior.beta != 1:
        yield WarningParagraph(
            f"All energies are multiplied by β = {posterior.beta:g}, so this is a tempered distribution."
        )
    yield from map(WarningParagraph, posterior.info.get("warnings", ()))


def check_shapes_used(posterior: PosteriorData, show: UserFigures, options: PlotOptions) -> None:
    """Raise ValueError for a geometry, a mask or an outline that no figure of the report would use."""
    if not options.shape_names:
        return
    used = {
        name for field in posterior.fields.values() for name in find_used_options(field.coordinates, options)
    }
    for quantity in show.values():
        if isinstance(quantity, Expr | xr.DataArray) and not options.shape_names <= used:
            used |= build_layout(
                dispatch.build_plot_data(posterior, quantity, None, None), options
            ).used_options
    options.check_shapes_used(used)


def build_results_section(
    posterior: PosteriorData, show: UserFigures, options: PlotOptions
) -> Iterator[ReportElement]:
    if posterior.is_approximate:
        yield WarningParagraph(APPROXIMATION_LABEL)
    summary = build_summary(posterior.catalog, posterior.run, posterior.weights, _INTERVAL_PROB)
    summary = summary.loc[
        summary["lower"].notna(), ["mean", "sd", "lower", "upper", "mcse", "ess_bulk", "r_hat"]
    ]
    if len(summary):
        header = [
            "Quantity",
            "Mean",
            "Sd",
            f"{_INTERVAL_PROB:.0%} from",
            "to",
            "Monte Carlo error",
            "ESS",
            "R-hat",
        ]
        rows = [
            (name, *estimates, float(f"{mcse:.2g}"), np.round(ess), round(r_hat, 3))
            for name, *estimates, mcse, ess, r_hat in summary.itertuples()
        ]
        yield build_table("Parameters and coefficients", header, rows)
    for caption, content in show.items():
        if isinstance(content, Figure):
            yield render_figure(str(caption), content)
        else:
            build_block = partial(
                dispatch.build_quantity_block, posterior, content, str(caption), None, options
            )
            yield from render_if_available(f"the figure {str(caption)!r}", build_block)
    if len(posterior.run.kept_indices):
        builders, omission_note = dispatch.plan_overview(posterior, None, options)
        for name, builder in builders.items():
            yield from render_if_available(name, builder)
        if omission_note:
            yield Paragraph(omission_note)


def build_branches_section(posterior: PosteriorData, options: PlotOptions) -> Iterator[ReportElement]:
    or_nodes, run = posterior.catalog.or_nodes, posterior.run
    if not or_nodes:
        return
    branches = build_branch_table(posterior.catalog, run)
    yield render_block(build_branch_block(branches))
    if inactive_ors := list(branches[branches["probability"].isna()].index.unique(0)):
        yield Paragraph(
            f"No draw reaches {format_items(inactive_ors)}, so the table has no probabilities there."
        )
    branches = branches[branches["probability"].notna()]
    priors, probabilities = branches["prior"].to_numpy(), branches["probability"].to_numpy()
    prior_odds = priors / (1 - priors)
    is_resolved = np.minimum(probabilities, 1 - probabilities) > np.maximum(2 * branches["mcse"], 1e-12)
    bayes_factors = np.where(is_resolved, probabilities / (1 - probabilities) / prior_odds, np.nan)
    rows = zip(
        branches.index, priors, prior_odds, probabilities, branches["mcse"], bayes_factors, strict=True
    )
    yield build_table(
        "Odds and Bayes factors compare each branch with all other branches of its OR",
        ["OR", "Branch", "Prior", "Prior odds", "Probability", "Monte Carlo error", "Bayes factor"],
        [
            (name, str(label), prior, odds, probability, float(f"{mcse:.2g}"), float(f"{bayes_factor:.3g}"))
            for (name, label), prior, odds, probability, mcse, bayes_factor in rows
        ],
    )
    if posterior.info.get("exact_probabilities"):
        yield Paragraph("These probabilities are exact.")
    if np.isnan(priors).any():
        yield Paragraph(
            "A fuzzy OR has no prior odds. Each probability is that of a factor having the least distance."
        )
    if len(or_nodes) <= _MAX_COMPARED_ORS:
        for name in or_nodes:
            draw_counts = np.bincount(run.labels[name][:, run.kept_indices].ravel() + 1)[1:]
            if (draw_counts >= MIN_BRANCH_DRAWS).sum() > 1:
                build_block = partial(dispatch.build_branch_comparison, posterior, name, None, None, options)
                yield from render_if_available(f"the reconstruction in each branch of {name}", build_block)
    yield from build_if_available(
        "the effect of other default priors", partial(build_branch_sensitivity, posterior)
    )


def build_provenance_section(posterior: PosteriorData) -> Iterator[ReportElement]:
    info, (chain_count, draw_count) = posterior.info, get_draw_shape(posterior.run)
    rows = [
        (
            name,
            len(getattr(data, "places", get_observed_values(data))),
            info["dropped_rows"].get(name, 0),
            info["data_hashes"][name],
        )
        for name, data in posterior.catalog.data.items()
    ]
    if rows:
        yield build_table("Data", ["Name", "Rows used", "Dropped as missing", "SHA-256 of the values"], rows)
    kept_count = len(posterior.run.kept_indices)
    settings = {
        "Method": info.get("moves"),
        "Linear algebra": info.get("algebra"),
        "Draws": f"{chain_count} chains of {draw_count:,}, with the fields kept at {kept_count:,} of each",
        "Warm-up": info.get("num_warmup"),
        "β": info.get("beta"),
        "Seed": info.get("seed"),
        "Time": f"{info['seconds']:.1f} s" if "seconds" in info else None,
        "Versions": ", ".join(f"{name} {version}" for name, version in info["versions"].items()),
    }
    yield build_table(
        "The run",
        ["Item", "Value"],
        [(key, str(value)) for key, value in settings.items() if value is not None],
    )

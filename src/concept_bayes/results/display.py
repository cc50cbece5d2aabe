"""The representation of a result in a terminal and in a notebook."""

from html import escape

from concept_bayes.results.approximation import APPROXIMATION_LABEL
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.summary import build_summary
from concept_bayes.results.tree import get_draw_shape, is_thinned

_TABLE_FORMAT = {"float_format": "{:.4g}".format, "max_rows": 24, "na_rep": ""}


def format_text(posterior: PosteriorData) -> str:
    summary = build_summary(posterior.catalog, posterior.run, posterior.weights)
    table = [summary.to_string(**_TABLE_FORMAT)] if len(summary) else []
    return "\n".join([*_format_header(posterior), *table])


def format_html(posterior: PosteriorData) -> str:
    summary = build_summary(posterior.catalog, posterior.run, posterior.weights)
    title, *lines = map(escape, _format_header(posterior))
    table = summary.to_html(**_TABLE_FORMAT) if len(summary) else ""
    return f"<div><p><b>{title}</b><br>{'<br>'.join(lines)}</p>{table}</div>"


def _format_header(posterior: PosteriorData) -> list[str]:
    run, info = posterior.run, posterior.info
    chain_count, draw_count = get_draw_shape(run)
    thinning = f", fields kept at {len(run.kept_indices):,}" if is_thinned(run) else ""
    kind = (
        "Prior"
        if posterior.is_prior
        else "Approximate posterior"
        if posterior.is_approximate
        else "Posterior"
    )
    return [
        f"{kind}: {chain_count} chains × {draw_count:,} draws{thinning}",
        *[f"{APPROXIMATION_LABEL} See diagnose()."] * posterior.is_approximate,
        *(f"Field {name} on {field.domain!r}" for name, field in posterior.fields.items()),
        *(f"{key.capitalize()}: {info[key]}" for key in ("moves", "algebra") if key in info),
    ]

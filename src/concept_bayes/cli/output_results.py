"""The table and the figure of each output of a config, and the summary that ``run`` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import typer

from concept_bayes.cli.geometry import MapShapes
from concept_bayes.cli.outputs import OutputRequest
from concept_bayes.cli.run_spec import RunSpec
from concept_bayes.results.posterior import Posterior
from concept_bayes.results.tables import Quantity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PRINTED_ROWS = 12
_MAX_PRINTED_BRANCHES = 5
_APPROXIMATION_NOTICE = 'All results are approximate (method = "laplace"). For exact ones, use --method auto.'
_MIN_PRINTED_MCSE = 0.0005  # a smaller error rounds to 0.000


@dataclass(frozen=True, eq=False)
class OutputResult:
    """An output, computed from a posterior."""

    request: OutputRequest
    table: pd.DataFrame
    figure: Figure


def compute_output_results(post: Posterior, run_spec: RunSpec) -> list[OutputResult]:
    """Compute each output. One that fails, as for a branch with too few draws, is omitted with a warning."""
    results = []
    for request in run_spec.outputs:
        try:
            results.append(_compute_output_result(post, request, run_spec.map_shapes))
        except ValueError as error:
            typer.echo(f"Warning: outputs.{request.name} is omitted. {error}", err=True)
    return results


def _compute_output_result(post: Posterior, request: OutputRequest, shapes: MapShapes) -> OutputResult:
    spec = request.spec
    quantity: Quantity = request.expression
    given = spec.given
    if spec.predict is not None:
        quantity = post.predict(request.expression, spec.predict, spec.given, **request.likelihood_arguments)
        given = None
    options = spec.get_specified("above", "below")
    options["given"] = given
    options |= {"prob": spec.prob} if "prob" in spec.model_fields_set else {}
    table = (
        post.excursion(quantity, **options)
        if spec.excursion
        else post.table(quantity, simultaneous=spec.simultaneous, **options)
    )
    options |= spec.get_specified("simultaneous", "excursion", "x", "y", "panels", "center")
    if shapes:  # [geometry] applies only to the outputs that have its labels, or that it overlaps
        # These import Matplotlib, which neither check nor the start of sampling should wait for.
        from concept_bayes.results.plots.dispatch import build_plot_data
        from concept_bayes.results.plots.layout import build_layout
        from concept_bayes.results.plots.options import build_options

        arguments: dict[str, Any] = {**spec.get_specified("x", "y", "panels"), **shapes}
        plot_options = build_options(post.fields, **arguments)
        layout = build_layout(build_plot_data(post, quantity, None, given), plot_options)
        options |= {name: value for name, value in shapes.items() if name in layout.used_options}
    return OutputResult(request, table, post.plot(quantity, title=request.caption, **options))


def format_run_summary(post: Posterior, run_spec: RunSpec, results: Sequence[OutputResult]) -> str:
    """Format the diagnosis, the branch probabilities, the parameters and the outputs."""
    sections = [
        run_spec.config.title or "",
        _APPROXIMATION_NOTICE if run_spec.config.sampler.method == "laplace" else "",
        repr(post.diagnose()),
        *_format_branch_probabilities(post),
        _format_parameters(post, run_spec),
        *map(_format_output_result, results),
    ]
    return "\n\n".join(filter(None, sections))


def _format_branch_probabilities(post: Posterior) -> list[str]:
    if not post.catalog.or_nodes:
        return []
    groups = list(post.branches().groupby(level=0, sort=False))
    if len(groups) > _MAX_PRINTED_ROWS:
        return [f"The probabilities of the {len(groups):,} ORs are in tables/probabilities.csv."]
    return [_format_or(str(name), branches.droplevel(0)) for name, branches in groups]


def _format_or(name: str, branches: pd.DataFrame) -> str:
    rows = branches.sort_values("probability", ascending=False, kind="stable").head(_MAX_PRINTED_BRANCHES)
    label_width = max(len(str(label)) for label in rows.index)
    lines = [
        f"  {label!s:{label_width}}  probability {row.probability:.3f}"
        + (f" ± {row.mcse:.3f}" if row.mcse >= _MIN_PRINTED_MCSE else "")
        + (f"  (prior {row.prior:.3g})" if pd.notna(row.prior) else "")
        for label, row in rows.iterrows()
    ]
    if omitted_count := len(branches) - len(rows):
        lines.append(f"  and {omitted_count} more, in tables/probabilities.csv")
    return "\n".join([f"{name}: most likely {rows.index[0]!r}", *lines])


def _format_parameters(post: Posterior, run_spec: RunSpec) -> str:
    """Format the parameters and the regression coefficients."""
    regressions = (name for name, spec in run_spec.config.fields.items() if spec.columns is not None)
    summary, names = post.summary(), {*post.run.params, *regressions}
    rows = summary.loc[[label for label in summary.index if label.split("[")[0] in names]]
    table = rows[["mean", "sd", "lower", "upper"]].rename_axis(None)
    return f"Learned parameters, with 95% intervals\n{_format_table(table, index=True)}" if len(rows) else ""


def _format_output_result(result: OutputResult) -> str:
    request, table = result.request, result.table
    if len(table) > _MAX_PRINTED_ROWS:
        return f"{request.caption}\n  {len(table):,} rows in outputs/{request.name}.csv"
    if len(table) > 1:
        return f"{request.caption}\n{_format_table(table, index=False)}"
    row = table.iloc[0]
    interval = f"{100 * request.spec.prob:g}% interval {row['lower']:.5g} to {row['upper']:.5g}"
    tail_probabilities = "".join(
        f"; P({side} {threshold:g}) = {row[f'p_{side}']:.3f}"
        for side, threshold in request.spec.get_specified("above", "below").items()
    )
    return f"{request.caption}\n  {row['mean']:.5g} ({interval}){tail_probabilities}"


def _format_table(table: pd.DataFrame, index: bool) -> str:
    text = table.to_string(index=index, float_format="{:.5g}".format, max_rows=2 * _MAX_PRINTED_ROWS)
    return "\n".join(f"  {line}" for line in text.splitlines())

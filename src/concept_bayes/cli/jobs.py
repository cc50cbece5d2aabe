"""The work of each command, after its options are validated and its config is built."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import typer

import concept_bayes as cb
from concept_bayes.cli.geometry import check_map_shapes, select_used_shapes
from concept_bayes.cli.output_directory import POSTERIOR_FILE, OutputDirectory
from concept_bayes.cli.output_results import OutputResult, compute_output_results, format_run_summary
from concept_bayes.cli.run_spec import RunSpec
from concept_bayes.cli.schema.config import MAX_SWEEP_VALUES
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.threads import join_background_threads, run_in_background
from concept_bayes.model import description
from concept_bayes.results import arviz_api
from concept_bayes.results.catalog import Catalog
from concept_bayes.results.export import write_csv
from concept_bayes.results.posterior import Posterior
from concept_bayes.sampling import preview_run
from concept_bayes.storage.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCHEDULER_TIMEOUT_SECONDS = 10
_FIGURE_DPI = 130
_MAX_PRINTED_SWEEP_ROWS = 60


def _check_map_shapes(run_spec: RunSpec) -> None:
    check_map_shapes(run_spec.map_shapes, run_spec.model, (output.expression for output in run_spec.outputs))


def _select_field_shapes(run_spec: RunSpec) -> dict[str, Any]:
    """The keyword arguments of ``plot`` and ``report`` that apply to the map of a field."""
    return dict(select_used_shapes(run_spec.map_shapes, run_spec.model, run_spec.model.fields.values()))


def print_description(run_spec: RunSpec) -> None:
    """Print the model, the sampling plan and the outputs, after every check that a run would make."""
    _check_map_shapes(run_spec)
    sampler = run_spec.config.sampler
    preview = preview_run(run_spec.ir, SamplingOptions(**dict(sampler)))
    plan = preview.plan
    lines = [
        *([run_spec.config.title, ""] if run_spec.config.title else []),
        description.describe_model(run_spec.ir.model, run_spec.ir.defaults.descriptions),
        "Method (approximate)" if sampler.method == "laplace" else "Method",
        f"  moves: {plan.describe_moves()}",
        f"  algebra: {preview.algebra}, on {run_spec.ir.source_model.num_nodes:,} unknowns",
        f"  solver: {plan.solver}",
        f"  parameterization: {plan.parameterization}",
        "  kernels: " + (", ".join(plan.kernels) or "none"),
        f"  execution: {plan.execution}",
        *(f"  reason: {reason}" for reason in plan.reasons),
        f"  draws: {sampler.num_chains} chains of {sampler.num_samples:,}",
        f"  draws of the fields kept in each chain: {preview.kept_count:,}",
        f"  memory: about {max(preview.megabytes, 1):,.0f} MB for the draws",
        *(["Outputs"] if run_spec.outputs else []),
        *(
            f"  {output.name}: {output.caption}, size {output.expression.size:,}"
            for output in run_spec.outputs
        ),
        "",
        "The config is valid.",
    ]
    typer.echo("\n".join(lines))


@contextmanager
def _connect_to_scheduler(address: str | None) -> Iterator[Executor | None]:
    """Yield the executor of the Dask scheduler at ``address``, or None if there is no address."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise ValueError(
            "--scheduler needs Dask. Install it with: pip install 'concept-bayes[dask]'"
        ) from None
    try:
        client = distributed.Client(address, timeout=_SCHEDULER_TIMEOUT_SECONDS)
    except OSError as error:
        raise ValueError(
            f"cannot connect to a Dask scheduler at {address} ({error}). Check --scheduler."
        ) from None
    with client:
        yield client.get_executor()


def sample_posterior(
    run_spec: RunSpec, checkpoint: Path | None, scheduler: str | None, progress: bool
) -> Posterior:
    _check_map_shapes(run_spec)
    options = dict(run_spec.config.sampler)
    with _connect_to_scheduler(scheduler) as executor:
        # These two settings can import ArviZ during the run, and concurrent imports of one package can fail.
        if options["method"] != "laplace" and options["target_ess"] is None:
            run_in_background(_import_result_modules)
        post = cb.sample(
            run_spec.model, **options, progress=progress, checkpoint=checkpoint, executor=executor
        )
    join_background_threads()
    return post


def _import_result_modules() -> None:
    """Import what the results need. This overlaps with XLA's compilation, which releases the GIL."""
    import concept_bayes.results.report.page  # noqa: F401

    _ = arviz_api.from_dict


def write_results(run_spec: RunSpec, post: Posterior, directory: OutputDirectory, config_path: Path) -> bool:
    """Write every file of a run, and return whether the diagnostics passed and every output was computed."""
    root = directory.path
    directory.begin_results(config_path)
    post.save(root / POSTERIOR_FILE, overwrite=True)  # first, so that a later failure cannot lose the draws
    files = post.export(root / "tables", overwrite=True)
    files[0] = files[0].replace(root / "summary.csv")
    results = compute_output_results(post, run_spec)
    for result in results:
        files.append(_write_table(result.table, root / "outputs" / f"{result.request.name}.csv"))
        files.append(_write_figure(result.figure, root / "outputs" / f"{result.request.name}.png"))
    _write_figure(post.plot(**_select_field_shapes(run_spec)), root / "figure.png")
    _write_report(post, run_spec, results, root / "report.html")
    is_ok = post.diagnose().ok and len(results) == len(run_spec.outputs)
    directory.finish_results(config_path, files, is_ok, run_spec.config.sampler.method == "laplace")
    typer.echo(format_run_summary(post, run_spec, results))
    typer.echo(f"\nThe results are in {root}. Open {root / 'report.html'}")
    return is_ok


def write_saved_report(posterior_path: Path, run_spec: RunSpec | None, report_path: Path) -> bool:
    """Write the report of a saved posterior, and return whether its diagnostics passed."""
    post = cb.load(posterior_path)
    if run_spec is None:
        post.report(report_path)
    elif _has_same_fields_and_data(run_spec, post):
        _write_report(post, run_spec, compute_output_results(post, run_spec), report_path)
    else:
        raise ValueError(
            "the config's fields or data differ from those of these results. Run it again, give the config "
            "that was run with --config, or add --plain."
        )
    typer.echo(f"{post.diagnose()!r}\nWrote {report_path}")
    return bool(post.diagnose().ok)


def _has_same_fields_and_data(run_spec: RunSpec, post: Posterior) -> bool:
    ir, fields = run_spec.ir, post.fields
    data_hashes = Catalog(ir.source_model, ir.model, {}).compute_data_hashes()
    return data_hashes == post.info["data_hashes"] and all(
        name in fields and field.is_same(fields[name]) for name, field in run_spec.model.fields.items()
    )


def _write_report(post: Posterior, run_spec: RunSpec, results: Sequence[OutputResult], path: Path) -> None:
    figures: dict[str, Figure] = {}
    for result in results:
        caption = result.request.caption  # a default caption can equal another output's explicit one
        figures[f"{caption} ({result.request.name})" if caption in figures else caption] = result.figure
    post.report(path, title=run_spec.config.title, show=figures, **_select_field_shapes(run_spec))


def run_sweep(
    run_spec: RunSpec, options: Mapping[str, str | None], directory: Path, scheduler: str | None
) -> None:
    """Sweep ``beta`` or ``beta_f`` over the values in the command's ``options``, or else in the config."""
    spec = run_spec.config.sweep
    overrides = {name: _parse_sweep_values(text) for name, text in options.items() if text}
    values = overrides or spec.get_specified("beta", "beta_f")
    if len(values) != 1:
        raise ValueError(
            "give either --beta or --beta-f, or one of beta and beta_f under [sweep] in the config."
        )
    if unfixed_params := sorted(set(run_spec.ir.model.params) - set(spec.params)):
        example = ", ".join(f"{name} = ..." for name in unfixed_params)
        raise ValueError(
            f"a sweep learns no parameters. Fix them under [sweep], with params = {{ {example} }}."
        )
    arguments = run_spec.config.sampler.get_specified("beta", "num_samples", "seed")
    arguments.update(values)
    with _connect_to_scheduler(scheduler) as executor:
        result = cb.sweep(run_spec.model, **arguments, params=spec.params, executor=executor)
    table_path = _write_table(result.table, directory / "sweep.csv")
    figure_path = _write_figure(result.plot(), directory / "sweep.png")
    typer.echo(
        result.table.to_string(index=False, float_format="{:.4g}".format, max_rows=_MAX_PRINTED_SWEEP_ROWS)
    )
    typer.echo(f"\nWrote {table_path} and {figure_path}")


def _parse_sweep_values(text: str) -> list[float]:
    """Parse ``1,2,4`` or ``START:STOP:COUNT``."""
    try:
        if ":" in text:
            start, stop, count = text.split(":")
            values = np.linspace(float(start), float(stop), min(int(count), MAX_SWEEP_VALUES + 1)).tolist()
        else:
            values = [float(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(
            f"cannot parse {text!r}. Write values as 1,2,4 or a range as START:STOP:COUNT."
        ) from None
    if not 0 < len(values) <= MAX_SWEEP_VALUES:
        raise ValueError(f"a sweep takes from 1 to {MAX_SWEEP_VALUES:,} values.")
    return values


def _write_table(table: pd.DataFrame, path: Path) -> Path:
    with write_atomically(path) as temporary:
        write_csv(table, temporary)
    return path


def _write_figure(figure: Figure, path: Path) -> Path:
    with write_atomically(path) as temporary:
        figure.savefig(temporary, format="png", dpi=_FIGURE_DPI)
    return path

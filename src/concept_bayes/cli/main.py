"""The commands and their options. Modules that import JAX are imported late, so that ``--help`` is quick."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from concept_bayes.cli.compilation_cache import use_compilation_cache
from concept_bayes.cli.errors import prefix_errors
from concept_bayes.cli.output_directory import (
    POSTERIOR_FILE,
    RUN_OUTPUT_NAMES,
    OutputDirectory,
    check_outputs_writable,
)
from concept_bayes.registry import load_extensions

if TYPE_CHECKING:
    from concept_bayes.cli.run_spec import RunSpec

EXIT_FAILURE, EXIT_INVALID_INPUT, EXIT_DIAGNOSTICS_FAILED, EXIT_INTERRUPTED = 1, 2, 3, 130
_OUT_OF_MEMORY_MESSAGE = "out of memory. Use a coarser grid, a smaller image, or fewer draws."

app = typer.Typer(
    help="Infer a curve, a map or an image from few data and prior concepts.\n\n"
    "Start with: concept-bayes init work",
    epilog="Exit codes: 0 success, 2 invalid input, 3 results written but diagnostics failed, 1 other errors.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ConfigArgument = Annotated[Path, typer.Argument(help="The TOML file of the model.", metavar="CONFIG")]
OutOption = Annotated[Path, typer.Option(help="The output directory.", metavar="DIR")]
ForceOption = Annotated[bool, typer.Option("--force", help="Overwrite existing files.")]
SamplesOption = Annotated[int | None, typer.Option(min=1, help="Draws per chain; overrides the config.")]
ChainsOption = Annotated[int | None, typer.Option(min=1, help="Number of chains; overrides the config.")]
MethodOption = Annotated[
    Literal["auto", "nuts", "laplace"] | None,
    typer.Option(help="The method; laplace is quick and approximate. Overrides the config."),
]
TargetEssOption = Annotated[
    float | None, typer.Option(help="The effective sample size to reach; overrides the config.")
]
DeviceOption = Annotated[str | None, typer.Option(help="As cpu, gpu or gpu:1; overrides the config.")]
CacheOption = Annotated[
    bool, typer.Option(envvar="CONCEPT_BAYES_CACHE", help="Reuse compiled code between runs.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(help="Run on the workers of this Dask scheduler.", metavar="ADDRESS")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(version("concept-bayes"))
        raise typer.Exit


@app.callback()
def _apply_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    os.environ.setdefault("MPLBACKEND", "Agg")


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Translate an exception into a message on stderr and an exit code."""
    try:
        yield
    except (ValueError, TypeError, OSError, MemoryError, KeyboardInterrupt) as error:
        if os.environ.get("CONCEPT_BAYES_TRACEBACK"):
            raise
        if isinstance(error, KeyboardInterrupt):
            typer.echo("\nInterrupted. If the run wrote a checkpoint, the same command resumes it.", err=True)
            raise typer.Exit(EXIT_INTERRUPTED) from None
        typer.echo(f"Error: {_OUT_OF_MEMORY_MESSAGE if isinstance(error, MemoryError) else error}", err=True)
        raise typer.Exit(
            EXIT_INVALID_INPUT if isinstance(error, ValueError | TypeError) else EXIT_FAILURE
        ) from None


@contextmanager
def _configure_process(use_cache: bool) -> Iterator[None]:
    """Set up the cache and the garbage collector, unless the caller is a program that already uses JAX."""
    if "jax" in sys.modules:
        yield
        return
    try:
        with use_compilation_cache() if use_cache else nullcontext():
            yield
    finally:
        gc.freeze()  # so that the interpreter exits without traversing every module's objects


def _load_run_spec(config_path: Path, **sampler_overrides: object) -> RunSpec:
    """Read and build a config. Each of ``sampler_overrides`` that is not None replaces a key of [sampler]."""
    from concept_bayes.cli.schema.config import read_config

    load_extensions()
    with prefix_errors(config_path):
        config = read_config(config_path)
        from concept_bayes.cli.run_spec import build_run_spec

        overrides = {key: value for key, value in sampler_overrides.items() if value is not None}
        sampler = config.sampler.model_copy(update=overrides)
        return build_run_spec(config.model_copy(update={"sampler": sampler}))


@app.command("init")
def write_starter(
    directory: Annotated[Path, typer.Argument(metavar="DIR")], force: ForceOption = False
) -> None:
    """Write a commented model.toml and its data, ready to run."""
    with _exit_on_error():
        files = list((resources.files("concept_bayes.cli") / "starter").iterdir())
        check_outputs_writable(directory, [file.name for file in files], force)
        directory.mkdir(parents=True, exist_ok=True)
        for file in files:
            (directory / file.name).write_bytes(file.read_bytes())
    typer.echo(f"Wrote {directory / 'model.toml'} and its data. Next:")
    typer.echo(f"  concept-bayes run {directory / 'model.toml'} --out {directory / 'out'}")


@app.command("check")
def check_config(
    config: ConfigArgument,
    samples: SamplesOption = None,
    chains: ChainsOption = None,
    method: MethodOption = None,
    device: DeviceOption = None,
    cache: CacheOption = True,
) -> None:
    """Validate a config, and print its model, sampling plan and memory estimate."""
    with _exit_on_error(), _configure_process(cache):
        run_spec = _load_run_spec(
            config, num_samples=samples, num_chains=chains, method=method, device=device
        )
        from concept_bayes.cli import jobs

        with prefix_errors(config):
            jobs.print_description(run_spec)


@app.command("run")
def run_config(
    config: ConfigArgument,
    out: OutOption,
    force: ForceOption = False,
    seed: Annotated[int | None, typer.Option(min=0, help="Random seed; overrides the config.")] = None,
    samples: SamplesOption = None,
    chains: ChainsOption = None,
    method: MethodOption = None,
    target_ess: TargetEssOption = None,
    device: DeviceOption = None,
    checkpoint: Annotated[
        bool, typer.Option(help="Write a checkpoint, from which the same command resumes.")
    ] = True,
    keep_checkpoint: Annotated[
        bool, typer.Option("--keep-checkpoint", help="Keep the checkpoint, to extend the run later.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Delete an existing checkpoint first.")] = False,
    scheduler: SchedulerOption = None,
    progress: Annotated[bool, typer.Option(help="Show a progress bar.")] = True,
    cache: CacheOption = True,
) -> None:
    """Sample the posterior, and write the draws, tables, a figure and a report."""
    with _exit_on_error(), _configure_process(cache):
        directory = OutputDirectory(out)
        is_resuming_output = directory.is_interrupted and checkpoint and not restart
        check_outputs_writable(out, RUN_OUTPUT_NAMES, force or is_resuming_output)
        run_spec = _load_run_spec(
            config,
            seed=seed,
            num_samples=samples,
            num_chains=chains,
            method=method,
            target_ess=target_ess,
            device=device,
        )
        from concept_bayes.cli import jobs

        if restart:
            directory.delete_checkpoint()
        checkpoint_path = directory.checkpoint_path if checkpoint else None
        if checkpoint and directory.has_checkpoint:
            typer.echo(
                f"Resuming from {checkpoint_path}. To discard that checkpoint, add --restart.", err=True
            )
        with prefix_errors(config):
            post = jobs.sample_posterior(run_spec, checkpoint_path, scheduler, progress)
        is_ok = jobs.write_results(run_spec, post, directory, config)
        if checkpoint and not keep_checkpoint:
            directory.delete_checkpoint()
    raise typer.Exit(0 if is_ok else EXIT_DIAGNOSTICS_FAILED)


@app.command("report")
def rebuild_report(
    results: Annotated[Path, typer.Argument(help="The output directory of a run, or a saved posterior.")],
    out: Annotated[
        Path | None, typer.Option(help="The file to write; by default, report.html beside the results.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="The config of the title and the figures; by default, the run's.")
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="Use no config.")] = False,
    force: ForceOption = False,
    cache: CacheOption = True,
) -> None:
    """Rebuild the report from saved results, without sampling."""
    with _exit_on_error(), _configure_process(cache):
        posterior_path = results / POSTERIOR_FILE if results.is_dir() else results
        if not posterior_path.is_file():
            raise ValueError(
                f"there is no file {posterior_path}. Give the output directory of a run, or a saved posterior."
            )
        out = out or posterior_path.with_name("report.html")
        check_outputs_writable(out.parent, [out.name], force)
        if config is None and not plain and posterior_path.name == POSTERIOR_FILE:
            config = OutputDirectory(posterior_path.parent).config_path
            if config is not None and not config.is_file():
                raise ValueError(
                    f"the run's config {config} no longer exists. Give its path with --config, or add --plain."
                )
        load_extensions()
        run_spec = None if plain or config is None else _load_run_spec(config)
        from concept_bayes.cli import jobs

        is_ok = jobs.write_saved_report(posterior_path, run_spec, out)
    raise typer.Exit(0 if is_ok else EXIT_DIAGNOSTICS_FAILED)


@app.command("sweep")
def sweep_config(
    config: ConfigArgument,
    out: OutOption,
    beta: Annotated[str | None, typer.Option(help="Values of β, as 1,2,4 or as START:STOP:COUNT.")] = None,
    beta_f: Annotated[
        str | None, typer.Option(help="Values of a fuzzy OR's β_F, in the same format.")
    ] = None,
    force: ForceOption = False,
    scheduler: SchedulerOption = None,
    cache: CacheOption = True,
) -> None:
    """Track the minima of the energy over a range of inverse temperatures."""
    with _exit_on_error(), _configure_process(cache):
        check_outputs_writable(out, ["sweep.csv", "sweep.png"], force)
        run_spec = _load_run_spec(config)
        from concept_bayes.cli import jobs

        jobs.run_sweep(run_spec, {"beta": beta, "beta_f": beta_f}, out, scheduler)

"""Export of a result as CSV files."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path

import pandas as pd

from concept_bayes.results.approximation import label_output
from concept_bayes.results.branches import build_branch_table
from concept_bayes.results.catalog import make_unique_name
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.summary import build_summary
from concept_bayes.results.tables import build_marginal_table
from concept_bayes.storage.files import check_path_unused, write_atomically

_MAX_STEM_LENGTH = 50


def export_tables(
    posterior: PosteriorData, directory: str | PathLike[str], overwrite: bool, prob: float
) -> list[Path]:
    """Write all tables to temporary files, and rename them only when all have been written."""
    catalog, run = posterior.catalog, posterior.run
    builders: dict[str, Callable[[], pd.DataFrame]] = {
        "summary": lambda: (
            build_summary(catalog, run, posterior.weights, prob).rename_axis("name").reset_index()
        )
    }
    if catalog.or_nodes:
        builders["probabilities"] = lambda: build_branch_table(catalog, run).reset_index()
    for name in catalog.fields:
        stem = re.sub(r"[^\w -]", "_", name)[:_MAX_STEM_LENGTH]
        unique = make_unique_name(stem.lower(), set(map(str.lower, builders)))  # file systems may ignore case
        stem += unique.removeprefix(stem.lower())
        builders[stem] = partial(build_marginal_table, catalog, run, name, prob, levels={})
    paths = [Path(directory).expanduser() / f"{stem}.csv" for stem in builders]
    for path in paths:
        check_path_unused(path, overwrite)
    with ExitStack() as stack:
        for path, build_table in zip(paths, builders.values(), strict=True):
            write_csv(label_output(build_table(), run), stack.enter_context(write_atomically(path)))
    return paths


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write the columns of ``table``, escaping any text that a spreadsheet would evaluate as a formula.

    A table that `label_output` marked as approximate gets a last column that says so.
    """
    if "approximation" in table.attrs:
        table = table.assign(**{make_unique_name("approximation", set(map(str, table))): "laplace"})
    escaped = table.apply(
        lambda column: column if column.dtype.kind in "biufM" else column.astype(object).map(_escape_formula)
    )
    escaped.rename(columns=_escape_formula).to_csv(path, index=False, lineterminator="\r\n")


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+@-]", value) else value

"""Assembles the sections of the report, and writes its file."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from concept_bayes.results.plots.options import PlotOptions, build_options
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.report.checks import build_checks_section
from concept_bayes.results.report.elements import (
    Paragraph,
    ReportElement,
    WarningParagraph,
    build_if_available,
)
from concept_bayes.results.report.overview import (
    UserFigures,
    build_branches_section,
    build_model_section,
    build_provenance_section,
    build_results_section,
    check_shapes_used,
)
from concept_bayes.results.report.priors import build_priors_section
from concept_bayes.results.report.sampler import build_sampler_section
from concept_bayes.storage.files import check_path_unused, write_atomically

_GENERATOR_TAG = b'<meta name="generator" content="concept-bayes">'


class ReportSection(NamedTuple):
    anchor: str
    title: str
    elements: Iterable[ReportElement]


def write_report(
    posterior: PosteriorData,
    path: str | PathLike[str],
    title: str | None = None,
    show: UserFigures | None = None,
    geometry: object = None,
    mask: object = None,
    outline: object = None,
) -> Path:
    """Write the report of ``posterior``. `Posterior.report` defines the other parameters.

    Examples
    --------
    >>> import tempfile, concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=5))
    >>> prior = cb.sample_prior(cb.near(h, 0, sd=1), seed=0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     "passed every check" in write_report(prior, f"{directory}/report.html").read_text("utf-8")
    True
    """
    path = Path(path).expanduser()
    _check_replaceable(path)
    if not isinstance(show, Mapping | None):
        raise TypeError(f"show= takes a dict from a caption to an expression, but got {type(show).__name__}.")
    options = build_options(posterior.catalog.fields, geometry, mask=mask, outline=outline)
    check_shapes_used(posterior, show or {}, options)
    sections = [
        section._replace(elements=elements)
        for section in _iterate_sections(posterior, show or {}, options)
        if (elements := _evaluate_elements(section.elements))
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    distribution = "prior" if posterior.is_prior else "approximate " * posterior.is_approximate + "posterior"
    html = environment.get_template("report.html.j2").render(
        title=title or f"The {distribution} of {', '.join(posterior.catalog.source.fields)}",
        distribution=distribution,
        failures=posterior.diagnosis.problems,
        warnings=[
            (section.anchor, element.text)
            for section in sections
            for element in section.elements
            if isinstance(element, WarningParagraph)
        ],
        sections=sections,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
    return path


def _check_replaceable(path: Path) -> None:
    check_path_unused(path, overwrite=True)
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if _GENERATOR_TAG not in file.read(1000):
                raise FileExistsError(
                    f"{path} exists and is not a report. Choose another name, or delete it."
                )


def _iterate_sections(
    posterior: PosteriorData, show: UserFigures, options: PlotOptions
) -> Iterator[ReportSection]:
    """The sections in order, with lazy elements. Non-finite draws get no figures, and the diagnosis says why."""
    is_finite = not any(problem.check == "finite" for problem in posterior.diagnosis.problems)
    has_field_draws = is_finite and len(posterior.run.kept_indices) > 0
    yield ReportSection("model", "Model", build_model_section(posterior))
    if is_finite:
        yield ReportSection("results", "Results", build_results_section(posterior, show, options))
        yield ReportSection("branches", "Branches", build_branches_section(posterior, options))
        yield ReportSection("priors", "Priors and sensitivity", build_priors_section(posterior))
    else:
        omission = Paragraph("Left out: all tables and figures, because some draws are not finite.")
        yield ReportSection("results", "Results", [omission])
    yield ReportSection("sampler", "Sampler", build_sampler_section(posterior, options, has_field_draws))
    if has_field_draws:
        yield ReportSection("checks", "Predictive checks", build_checks_section(posterior))
    yield ReportSection("record", "Provenance", build_provenance_section(posterior))


def _evaluate_elements(elements: Iterable[ReportElement]) -> list[ReportElement]:
    """Run a section's generator without warnings: a failed run may overflow, which the diagnosis reports."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)  # ArviZ calls deprecated xarray
        warnings.filterwarnings("ignore", "At least one parameter has an ESS")
        return list(build_if_available("the rest of this section", lambda: elements))

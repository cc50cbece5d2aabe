"""The convergence checks of `Posterior.diagnose`. docs/results.md gives the reason for each threshold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import chdtri

from concept_bayes.inference.run import Run
from concept_bayes.inference.statistics import SURROGATE_NOTE, has_surrogate_statistics
from concept_bayes.model.expression import Expr
from concept_bayes.results.branches import build_branch_indicators
from concept_bayes.results.catalog import Catalog
from concept_bayes.results.convergence import MIN_DRAWS, Convergence, compute_convergence, compute_mcse
from concept_bayes.results.coordinates import ArrayAxes, format_position
from concept_bayes.results.diagnosis_types import Diagnosis, Finding
from concept_bayes.results.sampler_checks import check_sampler_stats
from concept_bayes.results.tree import get_draw_shape, is_thinned

MIN_ESS = 400
"""The minimum effective sample size that Vehtari et al. (2021) recommend for four chains."""

_FALSE_ALARM_RATE = 0.01  # of the limits for the worst of many values
_MAX_UNCORRECTED_COUNT = 10  # of values that are checked without a correction for multiplicity
_CONSTANT_TOLERANCE = 1e-13  # relative: a smaller range of draws is rounding error
# Differences between chains in a branch probability: the first always fails, the second if R-hat does too.
_MAX_PROBABILITY_GAP, _SUSPECT_PROBABILITY_GAP = 0.5, 0.1

_ESS_ADVICE = "Raise num_samples= and num_warmup=."
_R_HAT_ADVICE = (
    "Raise num_warmup= and num_samples=; if the chains still disagree, look for several modes with modes()."
)


@dataclass(frozen=True)
class ConvergenceLimits:
    """The maximum R-hat and the minimum ESS that pass."""

    r_hat: float
    ess: float


def compute_limits(
    chain_count: int, ess: float = MIN_ESS, value_count: int | None = None
) -> ConvergenceLimits:
    """The limits for one value that should reach ``ess``, or for the worst of ``value_count`` values.

    R-hat − 1 is about chains/ESS times χ²/ν, with ν = 2·chains − 1 degrees of freedom. The worst of many
    values gets a Bonferroni correction.
    """
    dof = 2 * chain_count - 1
    inflation = 1.0 if value_count is None else float(chdtri(dof, _FALSE_ALARM_RATE / value_count)) / dof
    return ConvergenceLimits(1 + max(chain_count, 4) / ess * inflation, ess / inflation**0.5)


def diagnose_run(catalog: Catalog, run: Run, info: Mapping[str, Any]) -> Diagnosis:
    """Run all checks. ``info`` has the failures that the sampler and `find_model_problems` recorded."""
    chain_count, draw_count = get_draw_shape(run)
    diagnosis = Diagnosis([Finding("engine", text, "The sampler", "") for text in info.get("problems", ())])
    diagnosis.problems.extend(Finding(*entry) for entry in info.get("model_problems", ()))
    diagnosis.problems.extend(Finding(*entry) for entry in info.get("search_problems", ()))
    diagnosis.problems.extend(_find_length_problems(chain_count, draw_count))
    diagnosis.problems.extend(_find_nonfinite_draws(catalog, run))
    if info.get("independent"):
        kind = "independent" if info.get("approximate") else "exact and independent"
        diagnosis.notes.append(f"The draws are {kind}, so there is no convergence to check.")
    elif draw_count >= MIN_DRAWS:
        diagnosis.problems.extend(_find_or_problems(catalog, run))
        _check_parameters(catalog, run, diagnosis)
        _check_fields(catalog, run, diagnosis)
    check_sampler_stats(run.stats, diagnosis)
    if has_surrogate_statistics(info.get("plan", {}).get("kernels", ())):
        diagnosis.notes.append(SURROGATE_NOTE)
    diagnosis.notes.extend(dict.fromkeys([*info.get("notes", ()), *info.get("warnings", ())]))
    return diagnosis


def _find_length_problems(chain_count: int, draw_count: int) -> Iterator[Finding]:
    if chain_count < 2:
        message = "A single chain gives no between-chain variance, so R-hat is undefined."
        yield Finding("chains", message, "The run", "Use num_chains=4.")
    if chain_count * draw_count < MIN_ESS or draw_count < MIN_DRAWS:
        message = (
            f"It is too short: {chain_count} × {draw_count} draws cannot give an effective sample size of "
            f"{MIN_ESS}."
        )
        yield Finding("draws", message, "The run", "Raise num_samples=.")


def _format_location(subject: str, variable: Expr, index: int | np.integer) -> str:
    position = format_position(variable.coordinates, int(index))
    return f"{subject} at {position}" if position else subject


def _find_nonfinite_draws(catalog: Catalog, run: Run) -> Iterator[Finding]:
    advice = "Check for overflow in apply() or in a link, and for priors that allow extreme values."
    variables: dict[str, Expr] = {**catalog.model.params, **catalog.fields}
    for kind, draws in (("Parameter", run.params), ("Field", run.fields)):
        for name, values in draws.items():
            with np.errstate(all="ignore"):
                is_nonfinite = ~np.isfinite(values.sum((0, 1)) + sum(run.moments.get(name, ())))
            if is_nonfinite.any():
                location = _format_location(f"{kind} {name!r}", variables[name], is_nonfinite.argmax())
                yield Finding("finite", "Some draws are NaN or infinite.", location, advice)
    for name, probabilities in run.branch_probabilities.items():
        if not np.isfinite(probabilities).all():
            yield Finding("finite", "Some probabilities are NaN.", f"OR {name!r}", advice)


def _check_parameters(catalog: Catalog, run: Run, diagnosis: Diagnosis) -> None:
    params, chain_count = catalog.model.params, get_draw_shape(run)[0]
    value_count = sum(param.size for param in params.values())
    median_limits = compute_limits(chain_count)
    worst_limits = (
        compute_limits(chain_count, MIN_ESS, value_count)
        if value_count > _MAX_UNCORRECTED_COUNT
        else median_limits
    )
    for name, param in params.items():
        subject, convergence = f"Parameter {name!r}", compute_convergence(run.params[name])
        if param.is_discrete and convergence.value_range[0] == 0:
            diagnosis.notes.append(f"Every draw of {name!r} is {run.params[name].flat[0]:g}.")
        elif (convergence.value_range == 0).all():
            diagnosis.problems.append(_build_constant_finding(subject))
        else:
            convergence = _mask_constants(convergence, 0.0)
            _check_limits(subject, param, convergence, worst_limits, median_limits, diagnosis)


def _check_fields(catalog: Catalog, run: Run, diagnosis: Diagnosis) -> None:
    chain_count, kept_count = get_draw_shape(run)[0], len(run.kept_indices)
    if kept_count < MIN_DRAWS:
        message = f"Only {kept_count} draws of each chain were kept, which is too few to check."
        diagnosis.problems.append(Finding("draws", message, "The fields", "Raise keep=."))
        return
    ess = min(MIN_ESS, chain_count * kept_count / 4) if is_thinned(run) else MIN_ESS
    median_limits = compute_limits(chain_count, ess)
    worst_limits = compute_limits(chain_count, ess, sum(field.size for field in catalog.fields.values()))
    for name, field in catalog.fields.items():
        mean, sd = run.moments[name]
        tolerance = _CONSTANT_TOLERANCE * (np.abs(mean).ravel() + np.max(sd))
        convergence = _mask_constants(compute_convergence(run.fields[name]), tolerance)
        axes = ArrayAxes.from_coordinates(field.coordinates)
        diagnosis.maps[name] = xr.Dataset(
            {
                key: axes.build_array(getattr(convergence, key).reshape(field.shape))
                for key in ("r_hat", "ess_bulk", "ess_tail")
            }
        )
        if is_thinned(run) and chain_count * kept_count < MIN_ESS:  # a tail has too few draws for an ESS
            convergence = convergence._replace(ess_tail=convergence.ess_tail * np.nan)
        _check_limits(f"Field {name!r}", field, convergence, worst_limits, median_limits, diagnosis)
    if not (run.params or diagnosis.figures or diagnosis.problems):  # every value of the state is constant
        diagnosis.problems.append(_build_constant_finding("Each field"))


def _build_constant_finding(subject: str) -> Finding:
    advice = "The sampler rejected every proposal. Check that the log density is finite around that value."
    return Finding("stuck", "It has one value in every draw.", subject, advice)


def _mask_constants(convergence: Convergence, tolerance: float | np.ndarray) -> Convergence:
    """Set the diagnostics to NaN for the values whose range is at most ``tolerance``."""
    is_constant = convergence.value_range <= tolerance
    r_hat, ess_bulk, ess_tail = np.where(is_constant, np.nan, convergence[:3])
    return Convergence(r_hat, ess_bulk, ess_tail, np.where(is_constant, 0, convergence.value_range))


def _check_limits(
    subject: str,
    variable: Expr,
    convergence: Convergence,
    worst_limits: ConvergenceLimits,
    median_limits: ConvergenceLimits,
    diagnosis: Diagnosis,
) -> None:
    """Compare the worst and the median value of ``variable`` with their limits."""
    for check, title, sign, worst_limit, median_limit in (
        ("r_hat", "The chains disagree: R-hat", 1, worst_limits.r_hat, median_limits.r_hat),
        ("ess_bulk", "The bulk effective sample size", -1, worst_limits.ess, median_limits.ess),
        ("ess_tail", "The tail effective sample size", -1, worst_limits.ess, median_limits.ess),
    ):
        severity = sign * getattr(convergence, check)  # larger is worse
        if np.isnan(severity).all():
            continue
        index, spec = np.nanargmax(severity), ".3f" if sign > 0 else ".0f"
        worst, median = severity[index], np.nanmedian(severity)
        diagnosis.figures[check] = float(sign * max(worst, sign * diagnosis.figures.get(check, sign * worst)))
        if worst > sign * worst_limit:
            message = f"{title} is {sign * worst:{spec}}, and the limit is {worst_limit:{spec}}."
            if variable.size > 1:
                message += f" {(severity > sign * worst_limit).sum():,} of {variable.size:,} values fail."
        elif median > sign * median_limit and variable.size > _MAX_UNCORRECTED_COUNT:
            message = (
                f"{title} has the median {sign * median:{spec}}, and the limit is {median_limit:{spec}}."
            )
        else:
            continue
        location = _format_location(subject, variable, index)
        diagnosis.problems.append(
            Finding(check, message, location, _R_HAT_ADVICE if sign > 0 else _ESS_ADVICE)
        )


def _find_or_problems(catalog: Catalog, run: Run) -> Iterator[Finding]:
    """Each branch probability must agree between chains, and be as precise as from `MIN_ESS` draws."""
    branch_count = sum(len(or_node.labels) for or_node in catalog.or_nodes.values())
    limits = compute_limits(get_draw_shape(run)[0], MIN_ESS, max(1, branch_count))
    max_mcse = 0.5 / limits.ess**0.5
    advice = (
        "Raise num_samples=; if the chains still disagree, sample each branch alone and compare log_evidence."
    )
    for name, or_node in catalog.or_nodes.items():
        series = np.concatenate([run.branch_probabilities[name], build_branch_indicators(run, name)], 2)
        chain_means, mcse = series.mean(1), compute_mcse(series)
        gaps, labels = np.ptp(chain_means, 0), or_node.labels * 2
        disagrees = gaps > _SUSPECT_PROBABILITY_GAP
        if disagrees.any():
            disagrees &= (gaps > _MAX_PROBABILITY_GAP) | (compute_convergence(series).r_hat > limits.r_hat)
        if disagrees.any():
            index = int(np.argmax(gaps * disagrees))
            estimates = ", ".join(f"{mean:.2f}" for mean in chain_means[:, index])
            message = f"The chains disagree on the probability of {labels[index]!r}: they give {estimates}."
        elif mcse.max() > max_mcse:
            index = int(mcse.argmax())
            message = f"P({labels[index]!r}) has a Monte Carlo error of {mcse[index]:.3f}; the limit is {max_mcse:.3f}."
        else:
            continue
        yield Finding("or", message, f"OR {name!r}", advice)

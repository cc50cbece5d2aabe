"""The label on the outputs of ``method="laplace"``, and the check of its draws against the exact density."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from concept_bayes.inference.run import Run
from concept_bayes.results.arviz_api import compute_psis
from concept_bayes.results.diagnosis_types import Diagnosis, Finding

APPROXIMATION_LABEL = (
    'Approximate: method="laplace" draws from a Gaussian approximation, not the exact posterior.'
)

_MAX_ERROR = 0.15  # of a mean or an sd, in sds: three Monte Carlo errors at the least ESS that passes
_MAX_PROBABILITY_ERROR = 0.05
_MAX_PARETO_K = 0.7  # Vehtari, Simpson, Gelman, Yao and Gabry (2024)
_MIN_PSIS_DRAWS = 50
_MAX_SMOOTHED_EFFICIENCY = 0.9  # At a larger ESS per draw, the fit to the tail is noise.
_MIN_EFFECTIVE_POINTS = (
    20  # Independent points would give a mean of θ to 0.22 sd; quasi-random ones do better.
)
_CONSTANT_TOLERANCE = 1e-12  # relative to the largest value of a variable
_CHUNK_ENTRIES = 2**22
_SUBJECT, _ADVICE = "The approximation", 'Confirm the results with method="auto".'


def label_output[Output: (pd.DataFrame, pd.Series, xr.DataArray, xr.Dataset)](
    output: Output, run: Run
) -> Output:
    """If ``run`` is approximate, say so in the ``attrs`` of ``output`` and where pandas displays it."""
    if run.info.get("approximate"):
        output.attrs["approximation"] = APPROXIMATION_LABEL
        if isinstance(output, pd.DataFrame):
            output.columns = output.columns.rename("approximate")
        elif isinstance(output, pd.Series):
            output.name = f"approximate {output.name or 'probability'}"
    return output


def check_approximation(run: Run, diagnosis: Diagnosis) -> None:
    """Fail unless the integration is precise, and importance sampling shows that the approximation is accurate."""
    details = run.info["approximation"]
    diagnosis.notes.append(APPROXIMATION_LABEL)
    if (point_count := details["effective_points"]) is not None and point_count < _MIN_EFFECTIVE_POINTS:
        message = (
            f"The integration over the parameters has {point_count:.0f} effective points, and the limit is "
            f"{_MIN_EFFECTIVE_POINTS}."
        )
        diagnosis.problems.append(Finding("integration", message, _SUBJECT, _ADVICE))
    if "log_importance_ratio" not in run.stats:
        diagnosis.notes.append(
            "The fields are Gaussian given the parameters, so only their integration is approximate."
        )
        return
    log_ratios = run.stats["log_importance_ratio"]
    if not (is_finite := np.isfinite(log_ratios)).all():
        message = f"The exact density is zero or not finite at {1 - is_finite.mean():.2%} of its draws."
        diagnosis.problems.append(Finding("approximation", message, _SUBJECT, 'Use method="auto".'))
        return
    if log_ratios.size < _MIN_PSIS_DRAWS:  # The run fails as too short.
        return
    weights, pareto_k = softmax(log_ratios), 0.0
    if 1 / (weights**2).sum() < _MAX_SMOOTHED_EFFICIENCY * weights.size:
        log_weights, pareto_ks = compute_psis(log_ratios.reshape(-1, 1))
        weights, pareto_k = np.exp(log_weights).reshape(log_ratios.shape), float(pareto_ks[0])
    limit = min(1 - 1 / np.log10(log_ratios.size), _MAX_PARETO_K)
    error_per_unknown = float(log_ratios.std() / np.sqrt(details["unknowns"]))
    diagnosis.figures.update(pareto_k=pareto_k, error_per_unknown=error_per_unknown)
    if not pareto_k <= limit:
        message = (
            f"The Pareto k of its importance ratios is {pareto_k:.2f}, and the limit is {limit:.2f}, so its error "
            f"cannot be measured. The sd of the log ratios corresponds to {error_per_unknown:.2f} sd in each of "
            f"{details['unknowns']:,} unknowns; small errors in many unknowns also give a large k."
        )
        diagnosis.problems.append(Finding("pareto_k", message, _SUBJECT, _ADVICE))
        return
    errors = dict(_estimate_errors(run, weights))
    subject = max(errors, key=lambda name: errors[name])
    diagnosis.figures["approximation_error"] = errors[subject]
    description = (
        f"Importance sampling (Pareto k {pareto_k:.2f}) changes a mean or an sd "
        f"by up to {errors[subject]:.2f} sd"
    )
    if errors[subject] > _MAX_ERROR:
        message = f"{description}, and the limit is {_MAX_ERROR}."
        diagnosis.problems.append(Finding("approximation", message, subject, 'Use method="auto".'))
    else:
        diagnosis.notes.append(f"{description}.")
    for name, labels in run.labels.items():
        change = np.abs(np.bincount(labels.ravel() + 1, weights.ravel() - 1 / weights.size)).max()
        if change > _MAX_PROBABILITY_ERROR:
            message = (
                f"Importance sampling changes a probability by {change:.2f}, "
                f"and the limit is {_MAX_PROBABILITY_ERROR}."
            )
            diagnosis.problems.append(Finding("approximation", message, f"OR {name!r}", 'Use method="auto".'))


def _estimate_errors(run: Run, weights: np.ndarray) -> Iterator[tuple[str, float]]:
    """For each variable, the largest change in a mean or an sd that ``weights`` make, in sds."""
    for kind, variables, draw_weights in (
        ("Parameter", run.params, weights.ravel()),
        ("Field", run.fields, weights[:, run.kept_indices].ravel()),
    ):
        normalized = draw_weights / draw_weights.sum()
        for name, draws in variables.items():
            rows, error = draws.reshape(len(normalized), -1), 0.0
            min_sd = _CONSTANT_TOLERANCE * np.abs(rows[0]).max()
            for chunk in np.array_split(rows, 1 + rows.size // _CHUNK_ENTRIES, axis=1):
                is_variable = (sds := chunk.std(0)) > min_sd
                scores = (chunk - chunk.mean(0))[:, is_variable] / sds[is_variable]
                means = normalized @ scores
                sd_changes = np.sqrt(normalized @ (scores - means) ** 2) - 1
                error = max(error, float(np.abs([means, sd_changes]).max(initial=0)))
            yield f"{kind} {name!r}", error

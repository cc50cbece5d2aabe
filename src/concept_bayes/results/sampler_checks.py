"""The checks of the sampler's statistics: divergences, tree depth, numerical failures and BFMI."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from concept_bayes.results import arviz_api
from concept_bayes.results.diagnosis_types import Diagnosis, Finding

# docs/results.md gives the reason for each threshold.
_MAX_TREE_DEPTH_FRACTION = 0.05
_MAX_FAILED_FACTORIZATION_FRACTION = 0.01
_MAX_MISSED_MODE_FRACTION = 0.01
_MIN_BFMI = 0.3
_PRIOR_ADVICE = "Give the parameters tighter priors, or fix those that the data do not identify."


class _EventCount(NamedTuple):
    """The number of events, their mean number per draw, and the chains in which they occurred."""

    total: int
    rate: float
    location: str


def check_sampler_stats(stats: Mapping[str, np.ndarray], diagnosis: Diagnosis) -> None:
    """Add the failures to the problems of ``diagnosis``, and tolerable events to its notes."""
    problems, notes = diagnosis.problems, diagnosis.notes

    count, rate, location = _count_events(stats, "diverging")
    if "diverging" in stats:
        diagnosis.figures["divergences"] = count
    if count:
        message = f"There were {count:,} divergences ({rate:.1%} of the draws), so the draws may be biased."
        problems.append(Finding("divergences", message, location, f"Raise num_warmup=. {_PRIOR_ADVICE}"))

    count, rate, location = _count_events(stats, "reached_max_treedepth")
    message = f"{count:,} trajectories ({rate:.1%}) were truncated at the maximum tree depth."
    if rate > _MAX_TREE_DEPTH_FRACTION:
        problems.append(Finding("tree_depth", message, location, _PRIOR_ADVICE))
    elif count:
        notes.append(message)

    count, rate, location = _count_events(stats, "failed_factorisations")
    message = f"{count:,} proposals were rejected because a factorisation failed."
    if rate > _MAX_FAILED_FACTORIZATION_FRACTION:
        advice = "Use a coarser grid, or priors that bound the sds away from zero."
        problems.append(Finding("factorisations", message, location, advice))
    elif count:
        notes.append(message)

    count, _, location = _count_events(stats, "unconverged_solves")
    if count:
        message = f"{count:,} iterative solves did not converge, so those draws are inexact."
        advice = "Use a coarser grid, a stronger prior or a larger noise level."
        problems.append(Finding("solves", message, location, advice))

    count, rate, location = _count_events(stats, "missed_mode")
    if rate > _MAX_MISSED_MODE_FRACTION:
        message = (
            f"{rate:.0%} of the draws are in a mode that the pilot fit missed, so its weight is unknown."
        )
        advice = "Pass the parameters of one of those draws as init=, or narrow the priors."
        problems.append(Finding("search", message, location, advice))

    if count := _count_events(stats, "nonfinite_proposals").total:
        notes.append(f"{count:,} proposals were rejected because the log density was NaN or infinite there.")
    if "energy" in stats and stats["energy"].shape[1] > 2:
        _check_bfmi(stats["energy"], diagnosis)


def _count_events(stats: Mapping[str, np.ndarray], name: str) -> _EventCount:
    counts = stats.get(name, np.zeros((1, 1)))
    chains = np.flatnonzero(counts.sum(1))
    location = f"Chain{'s' * (len(chains) > 1)} {', '.join(map(str, chains))}"
    return _EventCount(int(counts.sum()), float(counts.mean()), location)


def _check_bfmi(energy: np.ndarray, diagnosis: Diagnosis) -> None:
    bfmi = arviz_api.compute_bfmi(energy)
    diagnosis.figures["bfmi"] = float(bfmi.min())
    if not bfmi.min() >= _MIN_BFMI:  # NaN fails too
        message = f"BFMI is {bfmi.min():.2f}, and the limit is {_MIN_BFMI}: the energy mixes too slowly."
        diagnosis.problems.append(Finding("bfmi", message, f"Chain {bfmi.argmin()}", _PRIOR_ADVICE))

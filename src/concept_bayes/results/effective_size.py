"""The least effective sample size of a run, by which ``target_ess`` extends it."""

import numpy as np

from concept_bayes.inference.run import Run
from concept_bayes.results.convergence import MIN_DRAWS, compute_convergence
from concept_bayes.results.tree import get_draw_shape, is_thinned

_CONSTANT_TOLERANCE = 1e-13  # relative: a smaller range of draws is rounding error
_THINNED_FRACTION = 0.25  # of the kept draws: the most that the diagnosis asks of thinned fields


def compute_min_ess(run: Run) -> float:
    """The least bulk or tail ESS of the parameters, the labels and the stored fields, without constant values.

    Thinned fields count only while they are autocorrelated, because more draws cannot raise their number.
    """
    chain_count, draw_count = get_draw_shape(run)
    if run.info["independent"]:
        return float(chain_count * draw_count)
    if draw_count < MIN_DRAWS:
        return 0.0
    indicators = [labels[..., None] == np.unique(labels) for labels in run.labels.values()]
    sizes = [_compute_min_ess(draws, 0.0) for draws in (*run.params.values(), *indicators)]
    max_field_ess = _THINNED_FRACTION * chain_count * len(run.kept_indices) if is_thinned(run) else np.inf
    for name, draws in run.fields.items():
        mean, sd = run.moments[name]
        size = _compute_min_ess(draws, _CONSTANT_TOLERANCE * (np.abs(mean).ravel() + np.max(sd)))
        sizes += [size] * (size < max_field_ess)
    return min([*sizes, float(chain_count * draw_count)])


def _compute_min_ess(draws: np.ndarray, tolerance: float | np.ndarray) -> float:
    convergence = compute_convergence(draws)
    sizes = np.fmin(convergence.ess_bulk, convergence.ess_tail)
    return float(sizes[(convergence.value_range > tolerance) & np.isfinite(sizes)].min(initial=np.inf))

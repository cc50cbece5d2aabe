"""Starting points for modes in which a prior is orders of magnitude weaker than at the dominant mode so far.

Data with a short cycle in a long series have two modes: a constant curve with large noise, and a curve that follows
the cycle. The second lies far in the tail of the strength's prior, where no prior draw reaches it.
"""

from collections.abc import Iterable
from itertools import product

import numpy as np

from concept_bayes.approximation.budget import can_afford
from concept_bayes.approximation.laplace import LogDensity
from concept_bayes.approximation.target import Target
from concept_bayes.model.concept import DataConcept
from concept_bayes.model.likelihoods.observation import Observation

# Empirical offsets on the unconstrained scale, which is the logarithm of a positive parameter.
_SCAN_OFFSETS = 2.0 * np.arange(12)  # spans nearly 10 orders of magnitude
_FLEXIBLE_OFFSET = 12.0  # about the middle of the scan
_NOISE_OFFSET = 2.0

_MAX_SCALE_PARAMETERS = 24  # each costs up to 24 factorizations
_LOWER_NOISE_SIGNS = {"sd": -1.0, "concentration": 1.0}  # by argument of the likelihood


def _find_noise_signs(data_sets: Iterable[DataConcept]) -> dict[str, float]:
    """For each parameter in a noise argument of ``data_sets``, the sign of a change that lowers the noise."""
    return {
        name: sign
        for data in data_sets
        for key, sign in _LOWER_NOISE_SIGNS.items()
        if isinstance(data, Observation) and (argument := data.arguments.get(key)) is not None
        for name in argument.params
    }


def _find_directions(target: Target, center: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As rows, a unit step toward a weaker prior for each of its positive parameters; and one toward lower noise."""
    space, noise_signs = target.ir.parameter_space, _find_noise_signs(target.ir.data)
    data_parameter_names = {name for data in target.ir.data for name in data.params}
    is_positive = np.repeat([param.bounds == (0, np.inf) for param in space.params], space.sizes)
    is_scale = is_positive & ~target.is_mean_parameter
    is_in_prior = np.repeat([param.name not in data_parameter_names for param in space.params], space.sizes)
    noise_step = is_scale * np.repeat(
        [noise_signs.get(param.name, 0.0) for param in space.params], space.sizes
    )
    if not 0 < is_scale.sum() <= _MAX_SCALE_PARAMETERS:
        return np.zeros((0, target.parameter_count)), noise_step
    thetas = np.vstack([center, center + np.eye(target.parameter_count)[is_scale]])
    with np.errstate(all="ignore"):
        log_weight_sums = np.array(
            [np.log(parameters.term_values.scalars).sum() for parameters in target.iterate_parameters(thetas)]
        )
    signs = np.zeros(target.parameter_count)  # toward smaller weights; zero if no weight changes
    signs[is_scale] = np.sign(log_weight_sums[0] - log_weight_sums[1:])
    prior_steps = np.diag(np.where(signs == 0, -1.0, signs))[is_scale & is_in_prior]  # length scales decrease
    return prior_steps, np.where((noise_step != 0) & (signs != 0), -signs, noise_step)


def scan_scales(density: LogDensity, target: Target, center: np.ndarray) -> np.ndarray:
    """The local maxima of ``density`` on lines from ``center`` along each positive parameter of the prior, as rows.

    Each line is scanned at the noise of ``center``, and again at a lower noise.
    """
    prior_steps, noise_step = _find_directions(target, center)
    origins = [center, center + _NOISE_OFFSET * noise_step] if noise_step.any() else [center]
    starts = []
    for step, origin in product(prior_steps, origins):
        if not can_afford(len(_SCAN_OFFSETS)):
            break
        line = origin + _SCAN_OFFSETS[:, None] * step
        values = np.append(density(line), -np.inf)
        starts += list(line[1:][(values[1:-1] > values[:-2]) & (values[1:-1] >= values[2:])])
    return np.reshape(starts, (len(starts), target.parameter_count))


def find_flexible_start(target: Target, center: np.ndarray) -> np.ndarray | None:
    """A θ with weak priors and low noise, if non-Gaussian data have a learned noise parameter; otherwise None.

    The sites of such data at ``center`` treat the cycle as noise, so `scan_scales` cannot detect it.
    """
    if not _find_noise_signs(target.ir.nonconjugate_data):
        return None
    prior_steps, noise_step = _find_directions(target, center)
    if not len(prior_steps):
        return None
    # If any sd can increase, the length scales stay fixed.
    prior_step = np.maximum(prior_steps, 0).sum(0) if prior_steps.max() > 0 else prior_steps.sum(0)
    return center + _FLEXIBLE_OFFSET * prior_step + 2 * _NOISE_OFFSET * noise_step

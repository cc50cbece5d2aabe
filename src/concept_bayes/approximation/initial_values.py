"""Conversion of parameter values in their natural units to the unconstrained vector θ."""

from collections.abc import Mapping
from difflib import get_close_matches

import numpy as np
from numpyro.distributions.transforms import biject_to
from scipy.special import logit

from concept_bayes.linalg.compilation import use_float64
from concept_bayes.model.expression import Param
from concept_bayes.model.parameter_space import ParameterSpace


def build_initial_theta(space: ParameterSpace, values: Mapping[str, object]) -> np.ndarray:
    """θ for one mapping of ``init``, with NaN in the coordinates of the parameters that it omits."""
    names = [param.name for param in space.params]
    if unknown := [name for name in values if name not in names]:
        matches = get_close_matches(unknown[0], names, 1)
        suggestion = f"Did you mean {matches[0]!r}?" if matches else f"Its parameters are {names}."
        raise ValueError(f"init names {unknown[0]!r}, which is not a parameter of the model. {suggestion}")
    parts = [
        _unconstrain_value(param, values[param.name]) if param.name in values else np.full(size, np.nan)
        for param, size in zip(space.params, space.sizes, strict=True)
    ]
    return np.concatenate([np.zeros(0), *parts])


@use_float64
def _unconstrain_value(param: Param, value: object) -> np.ndarray:
    subject, prior = f"init[{param.name!r}]", param.prior
    array = param.coordinates.align(value, subject)
    if param.is_discrete:  # the middle of the value's interval of the logistic variable
        support = prior.enumerate_support()
        masses = np.exp(np.asarray(prior.log_prob(support), float))
        theta = logit((np.cumsum(masses) - masses / 2) / masses.sum())[
            (np.asarray(support) == array) & (masses > 0)
        ]
    else:
        theta = np.ravel(biject_to(prior.support).inv(array))
    is_interior = param.is_discrete or ((param.bounds[0] < array) & (array < param.bounds[1])).all()
    if not (len(theta) and np.isfinite(theta).all() and is_interior and np.all(prior.support(array))):
        raise ValueError(
            f"{subject} is {value!r}, which is not inside the support of its prior, {prior.support}. "
            "Give a value in the interior of the support, or widen the prior."
        )
    return np.asarray(theta, float)

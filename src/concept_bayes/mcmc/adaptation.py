"""Warm-up adaptation, by NumPyro's dual averaging."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.mcmc.numpyro_api import dual_averaging

# Stan's shrinkage is 0.05. Our initial values are already within a factor of two or so, and our warm-up is short,
# so the iterates must fluctuate less: every step that is too small costs a deep tree.
_SHRINKAGE = 0.15


class StepSizeState(NamedTuple):
    """Dual averaging of a log step size (Nesterov 2009; Hoffman and Gelman 2014), in NumPyro's order."""

    log_current: float
    log_average: float
    average_error: float
    update_count: float
    log_center: float

    @classmethod
    def start_at(cls, step_size: float) -> StepSizeState:
        log_step_size = math.log(step_size)
        return cls(log_step_size, log_step_size, 0.0, 0.0, log_step_size)

    @property
    def current(self) -> float:
        """The step size for the next warm-up iteration."""
        return math.exp(self.log_current)

    @property
    def average(self) -> float:
        """The step size for sampling."""
        return math.exp(self.log_average)

    def update(self, acceptance: float, target_acceptance: float) -> StepSizeState:
        values = _compile(update_dual_averaging)(np.array([target_acceptance - acceptance, *self]))
        return StepSizeState(*values.tolist())


def update_dual_averaging(values: jax.Array) -> jax.Array:
    """The next `StepSizeState` as an array, from the shortfall of the acceptance followed by the current state."""
    error, *state = values
    return jnp.array(dual_averaging(gamma=_SHRINKAGE)[1](error, state))


@cache
def _compile(function: Callable[..., object]) -> CompiledFunction:
    return CompiledFunction(Partial(function), optimization_level=0)

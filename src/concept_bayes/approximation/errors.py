"""The errors of a pilot fit, and the translation of numerical failures into their cause in the user's model."""

from collections.abc import Generator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from concept_bayes.linalg.compilation import use_float64
from concept_bayes.linalg.factor import FactorError
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.rounding_checks import describe_largest_values
from concept_bayes.model.expression import Param


class PilotBudgetError(RuntimeError):
    """The pilot fit cannot finish within its limit on factorizations, even without its optional work."""


@contextmanager
def translate_numerical_errors(ir: ModelIR) -> Generator[None]:
    """Silence the overflow of extreme proposals, and report an uncaught `FactorError` as a `ValueError`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except NotImplementedError:
        for param in ir.parameter_space.params:
            check_prior_methods(param)
        raise
    except FactorError as error:
        raise ValueError(
            f"The model cannot be computed accurately: {error}. Use a coarser grid or a lower order of "
            "smoothness, bring extreme weights closer together, or check that a learned operator stays "
            "positive semi-definite and that a forward model is finite and identifies the prior's null space."
            + describe_largest_values(ir)
        ) from error


@use_float64
def check_prior_methods(param: Param) -> None:
    """Refuse a continuous prior that lacks a method that every sampler calls."""
    prior = param.prior
    if param.is_discrete:
        return
    calls = {
        "sample(self, key, sample_shape=())": lambda: prior.sample(jax.random.key(0)),
        "log_prob(self, value)": lambda: prior.log_prob(prior.support.feasible_like(jnp.zeros(param.shape))),
    }
    for signature, call in calls.items():
        try:
            jax.eval_shape(call)
        except NotImplementedError as error:
            raise ValueError(
                f"The prior of {param.name!r}, a {type(prior).__name__}, does not implement {signature}. "
                "Add that method: the sampler draws its initial values from the prior and evaluates its density."
            ) from error

"""The log joint density of a model: the implementation of `Concept.compute_log_density`."""

from functools import cached_property, lru_cache
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.tree_util import Partial

from concept_bayes.approximation.target import Target
from concept_bayes.interop.energy import (
    HashableParams,
    freeze_parameters,
    thaw_parameters,
    validate_field_values,
)
from concept_bayes.interop.prior_density import build_prior_density, find_term_parameters
from concept_bayes.interop.supports import build_equality_test, build_field_support
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.float64 import call_in_float64
from concept_bayes.linalg.tracing import evaluate_eagerly, has_tracer
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.logic import MAX_CONFIGURATIONS
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.mixture import PriorMixture
from concept_bayes.lowering.tracing import require_concrete_values
from concept_bayes.model.checks import as_positive_float
from concept_bayes.model.concept import Concept, NamedArrays
from concept_bayes.model.expression import Values
from concept_bayes.model.parameter_space import validate_parameter_values


class JointDensity:
    """The parts of a model's log joint density at one temperature, which are built at their first use."""

    def __init__(self, ir: ModelIR, beta: float) -> None:
        self.ir, self.beta = ir, beta
        self.prior_parameter_names = sorted(find_term_parameters(ir, ir.prior_terms))

    @cached_property
    @evaluate_eagerly
    def reference_mixture(self) -> PriorMixture:
        """The prior of the fields at the location of the parameters' priors."""
        target = Target(self.ir, self.beta, 0, MAX_CONFIGURATIONS)
        return PriorMixture(self.ir, target.reference_parameters.term_values)

    @cached_property
    @evaluate_eagerly
    def reference_prior_density(self) -> Partial:
        """The result of `build_prior_density` that is valid at all parameters."""
        return build_prior_density(self.reference_mixture, self.beta, bool(self.prior_parameter_names))

    def select_prior_density(self, params: Values) -> Partial:
        """The result of `build_prior_density` for ``params``, by the host's factorizations if they are concrete."""
        prior_params = {name: params[name] for name in self.prior_parameter_names}
        if not prior_params or has_tracer(prior_params):
            return cast(Partial, self.reference_prior_density)
        return _build_fixed_prior_density(self, freeze_parameters(prior_params))


@lru_cache(maxsize=4)
@evaluate_eagerly
def build_joint_density(model: Concept, beta: float) -> JointDensity:
    """Cached, because callers evaluate one model many times, and its normalizers cost factorizations."""
    return JointDensity(lower_model(model), beta)


@lru_cache(maxsize=4)
@evaluate_eagerly
def _build_fixed_prior_density(density: JointDensity, prior_params: HashableParams) -> Partial:
    ir, params = density.ir, thaw_parameters(prior_params)
    if len(params) < len(ir.model.params):  # The prior reads none of the others.
        params = {**density.reference_mixture.term_values.params, **params}
    return build_prior_density(
        PriorMixture(ir, ir.compute_term_values(params)), density.beta, is_traced=False
    )


def compute_log_density(
    model: Concept, values: NamedArrays, params: NamedArrays | None = None, beta: float = 1.0
) -> float | jax.Array:
    """The log joint density. `Concept.compute_log_density` documents the parameters."""
    require_concrete_values("compute_log_density()", model, beta, None)
    density = build_joint_density(model, as_positive_float(beta, "beta"))
    ir = density.ir
    fields = validate_field_values("compute_log_density", model, values)
    arrays = validate_parameter_values(ir.model.params, params)
    for name, param in ir.model.params.items():
        if arrays[name].shape != param.shape:
            raise ValueError(
                f"params[{name!r}] has shape {arrays[name].shape}, but the parameter has shape {param.shape}. "
                "Evaluate a batch with jax.vmap."
            )
    function = Partial(
        _compute_log_density,
        density.select_prior_density(arrays),
        [data.log_likelihood.to_jax_function() for data in ir.data],
        {name: param.prior for name, param in ir.model.params.items()},
        {
            name: build_field_support(ir.layout, name)
            for name, field in model.fields.items()
            if field.sum_to_zero
        },
        build_equality_test(ir.layout),
        density.beta,
    )
    if has_tracer(variables := {**arrays, **fields}):
        return call_in_float64(function, variables)
    return float(evaluate_eagerly(lambda: CompiledFunction(function)(variables))())


def _compute_log_density(
    prior_density: Partial,
    log_likelihoods: list[Partial],
    parameter_priors: dict[str, dist.Distribution],
    field_supports: dict[str, dist.constraints.Constraint],
    test_equalities: Partial,
    beta: float,
    variables: Values,
) -> jax.Array:
    total = prior_density(variables)[0] + beta * sum(
        function(variables).sum() for function in log_likelihoods
    )
    supports = dict(field_supports)
    for name, prior in parameter_priors.items():
        value, supports[name] = jnp.asarray(variables[name]), prior.support
        total += prior.log_prob(value.astype(int) if prior.support.is_discrete else value).sum()
    is_feasible = jnp.array([jnp.all(support(variables[name])) for name, support in supports.items()], bool)
    return jnp.where(is_feasible.all() & test_equalities(variables), total, -np.inf)

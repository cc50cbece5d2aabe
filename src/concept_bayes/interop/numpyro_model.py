"""A whole model as a NumPyro model function: the implementation of `Concept.to_numpyro`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.tree_util import Partial

from concept_bayes.interop.distribution import ImproperPriorError
from concept_bayes.interop.log_density import JointDensity, build_joint_density
from concept_bayes.interop.prior_density import UntraceableDensityError, require_nonsingular_prior
from concept_bayes.interop.supports import build_field_support, has_coupled_constraints
from concept_bayes.interop.whitened import sample_whitened_fields
from concept_bayes.linalg.float64 import call_in_float64
from concept_bayes.linalg.operators import matrix_to_jax_function
from concept_bayes.linalg.tracing import evaluate_eagerly
from concept_bayes.lowering.mixture import PriorMixture
from concept_bayes.lowering.tracing import require_concrete_values
from concept_bayes.model.checks import as_positive_float
from concept_bayes.model.concept import Concept, DataConcept
from concept_bayes.model.expression import Expr, Param, Values
from concept_bayes.model.field import Field
from concept_bayes.model.likelihoods.observation import Observation


class _FieldSite(dist.Distribution):
    """The site of one field, whose density and draws are those of the joint prior of all fields."""

    pytree_aux_fields = ("_field", "_support", "_compute_log_density", "_draw_fields")

    def __init__(
        self,
        field: Field,
        support: dist.constraints.Constraint,
        compute_log_density: Callable[[Values], jax.Array],
        draw_fields: Callable[[jax.Array], Values],
    ) -> None:
        self._field, self._compute_log_density, self._draw_fields = field, compute_log_density, draw_fields
        self._support = support
        super().__init__(event_shape=field.shape)

    @dist.constraints.dependent_property(is_discrete=False)
    def support(self) -> dist.constraints.Constraint:
        return self._support

    def log_prob(self, value: jax.Array) -> jax.Array:  # type: ignore[override]
        return self._compute_log_density({self._field.name: value})

    def sample(self, key: jax.Array | None, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        if sample_shape or key is None:  # NumPyro's initializers then fall back to init_to_uniform.
            raise NotImplementedError(
                "A field's site makes one draw from one key. Use Predictive for several."
            )
        return jnp.asarray(self._draw_fields(key)[self._field.name])


def build_numpyro_model(model: Concept, beta: float = 1.0) -> Callable[..., None]:
    """The NumPyro model function of ``model``. `Concept.to_numpyro` documents the parameters."""
    require_concrete_values("to_numpyro()", model, beta, None)
    density = build_joint_density(model, as_positive_float(beta, "beta"))
    ir, mixture = density.ir, density.reference_mixture
    gauge = evaluate_eagerly(lambda: mixture.null_space.build_gauge_constraints())()
    sample_fields = _sample_centered_fields if _has_centered_form(density) else _sample_noncentered_fields

    def numpyro_model(observed: bool = True) -> None:
        """If ``observed`` is false, the sites of the data are sampled, as for `numpyro.infer.Predictive`."""
        params = {name: _sample_parameter(param) for name, param in ir.model.params.items()}
        variables = {**params, **sample_fields(density, params)}
        if gauge.shape[0]:
            # Neither the prior nor the data depend on these levels, so any proper density leaves the rest unchanged.
            levels = call_in_float64(
                matrix_to_jax_function(gauge), ir.layout.build_stack_function()(variables)
            )
            numpyro.factor("unidentified_levels", dist.Normal().log_prob(levels).sum())
        with numpyro.handlers.scale(scale=density.beta):
            for data in ir.data:
                _observe_data(data, variables, observed)

    return numpyro_model


@evaluate_eagerly
def _has_centered_form(density: JointDensity) -> bool:
    """Whether the fields have a differentiable density. Raises if they have no non-centered form either."""
    try:
        if has_coupled_constraints(density.ir.layout):
            raise UntraceableDensityError(
                "An equal() involves several fields, so they have no density of their own. Write one field in "
                "terms of the others, or use sample()."
            )
        require_nonsingular_prior(density.reference_mixture)
        _ = density.reference_prior_density
    except UntraceableDensityError:
        if density.ir.logic.or_nodes or density.ir.product_terms:
            raise
        return False
    return True


def _sample_parameter(param: Param) -> jax.Array:
    def convert_leaf(leaf: object) -> object:
        """Priors store float64 arrays, which JAX warns about if the caller computes in float32."""
        is_float64 = isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype == np.float64
        return jnp.asarray(np.asarray(leaf), float) if is_float64 else leaf

    value = jnp.asarray(numpyro.sample(param.name, jax.tree.map(convert_leaf, param.prior)), float)
    if value.shape != param.shape:
        raise ValueError(
            f"The parameter {param.name!r} has shape {param.shape}, but its site has shape {value.shape}, so it is "
            "being enumerated or is inside a plate. For a discrete parameter, use DiscreteHMCGibbs(NUTS(model))."
        )
    return value


def _draw_whitened_fields(density: JointDensity, params: Values) -> dict[str, jax.Array]:
    layout = density.ir.layout
    x = sample_whitened_fields(density.ir, "_".join(layout.user_fields), params, np.asarray(density.beta))
    return {name: x[layout.slices[name]].reshape(field.shape) for name, field in layout.user_fields.items()}


def _sample_noncentered_fields(density: JointDensity, params: Values) -> Values:
    return {
        name: numpyro.deterministic(name, value)
        for name, value in _draw_whitened_fields(density, params).items()
    }


def _sample_centered_fields(density: JointDensity, params: Values) -> Values:
    """The last field's site carries the joint prior density, and the first site to be sampled draws all fields."""
    ir, prior_density = density.ir, density.reference_prior_density
    fields: dict[str, jax.Array] = {}
    joint_draw: dict[str, jax.Array] = {}

    def draw_fields(key: jax.Array) -> Values:
        if not joint_draw:
            try:
                density.reference_mixture.null_space.require_proper_prior("Sampling")
            except ValueError as error:
                raise ImproperPriorError(str(error)) from None
            with numpyro.handlers.block(), numpyro.handlers.seed(rng_seed=key):
                joint_draw.update(_draw_whitened_fields(density, params))
        return joint_draw

    def compute_log_density(earlier_fields: Values, field: Values) -> jax.Array:
        if len(earlier_fields) + 1 < len(ir.layout.user_fields):
            return jnp.zeros(())
        return call_in_float64(
            Partial(_get_log_density, prior_density), {**params, **earlier_fields, **field}
        )

    for name, field in ir.layout.user_fields.items():
        support = build_field_support(ir.layout, name)
        site = _FieldSite(field, support, partial(compute_log_density, dict(fields)), draw_fields)
        fields[name] = jnp.asarray(numpyro.sample(name, site))
    for index, node in enumerate(ir.logic.or_nodes):
        is_in_branch = _indicate_branches(density.reference_mixture, index)
        function = Partial(_compute_branch_probabilities, prior_density, is_in_branch)
        numpyro.deterministic(f"{node.name}_probabilities", call_in_float64(function, {**params, **fields}))
    return fields


def _get_log_density(prior_density: Partial, variables: Values) -> jax.Array:
    return prior_density(variables)[0]


def _indicate_branches(mixture: PriorMixture, or_index: int) -> np.ndarray:
    """A row for each branch of an OR, with a 1 for each configuration of the mixture that takes it."""
    labels = np.concatenate([cluster.configurations[:, or_index] for cluster in mixture.clusters])
    return np.equal.outer(np.arange(len(mixture.ir.logic.or_nodes[or_index].labels)), labels).astype(float)


def _compute_branch_probabilities(
    prior_density: Partial, is_in_branch: jax.Array, variables: Values
) -> jax.Array:
    return is_in_branch @ jnp.exp(prior_density(variables)[1])


def _observe_data(data: DataConcept, variables: Values, observed: bool) -> None:
    """An observed site for the values that are not missing, or a factor where they have no distribution."""

    def evaluate(expression: Expr) -> jax.Array:
        return call_in_float64(expression.to_jax_function(), variables)

    # A custom family may mix rows, so its missing ones cannot be dropped from its inputs.
    if not isinstance(data, Observation) or (data.function is not None and np.isnan(data.y).any()):
        numpyro.factor(data.name, evaluate(data.log_likelihood).sum())
        return
    is_custom = data.function is not None
    inputs = data.expressions if is_custom else map(data.select_observed, data.expressions)
    distribution, y = data.build_distribution(*map(evaluate, inputs)), data.y if is_custom else data.values
    if distribution.support is not None and distribution.support.is_discrete:
        y = y.astype(int)
    distribution = distribution.expand(y.shape[: y.ndim - distribution.event_dim])
    numpyro.sample(data.name, distribution, obs=y if observed else None)

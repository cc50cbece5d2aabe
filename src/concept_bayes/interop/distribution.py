"""A prior over one field as a NumPyro distribution: the implementation of `Concept.distribution`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.tree_util import Partial
from jax.typing import ArrayLike
from numpyro.distributions.util import validate_sample

from concept_bayes.interop.supports import build_field_support
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.float64 import call_in_float64
from concept_bayes.linalg.tracing import evaluate_eagerly
from concept_bayes.lowering.distances import LeafDistances
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.mixture import PriorMixture
from concept_bayes.lowering.terms import select_active_terms
from concept_bayes.lowering.tracing import require_concrete_values
from concept_bayes.model.checks import as_positive_float
from concept_bayes.model.concept import Concept, NamedArrays
from concept_bayes.model.field import Field

MAX_VARIANCE_NODES = 4096
"""The variance transforms an identity matrix, which takes 134 MB at this size."""


class ImproperPriorError(ValueError, NotImplementedError):
    """A prior cannot be sampled. NumPyro's initializers recognize that case by NotImplementedError."""


@dataclass(frozen=True, eq=False)
class _ConfigurationPrior:
    """The prior of one configuration. It is static data of the pytree, so that its factors stay in float64."""

    mixture: PriorMixture
    field: Field
    multiplicities: np.ndarray
    beta: float
    log_density: Partial

    @cached_property
    @evaluate_eagerly
    def _noise_transform(self) -> tuple[Partial, int]:
        mixture = self.mixture
        assembly = mixture.ir.build_pinned_assembly(self.multiplicities, mixture.null_space.basis)
        gaussian = assembly.build_whitened_gaussian(mixture.term_values, self.beta)
        return Partial(
            _transform_noise, Static(self.field.size), gaussian.to_jax_function()
        ), gaussian.noise_size

    def get_noise_transform(self, purpose: str) -> tuple[Partial, int]:
        """The map from rows of standard normal noise to flattened fields, and the length of a row of noise."""
        try:
            self.mixture.null_space.require_proper_prior(purpose)
        except ValueError as error:
            raise ImproperPriorError(str(error)) from None
        return self._noise_transform


@evaluate_eagerly
def _build_configuration_prior(
    mixture: PriorMixture, field: Field, configuration: np.ndarray, beta: float
) -> _ConfigurationPrior:
    ir, leaf_counts = mixture.ir, mixture.ir.logic.count_leaves(configuration)
    multiplicities = np.append(leaf_counts, 0 * leaf_counts)
    log_normalizer = 0.0 if ir.product_terms else mixture.compute_log_normalizer(leaf_counts, beta)
    distances = LeafDistances(ir, select_active_terms(ir.prior_terms, multiplicities), mixture.term_values)
    log_density = Partial(
        _compute_log_densities,
        Static(field.name),
        ir.layout.build_stack_function(),
        distances.to_jax_function(),
        leaf_counts,
        [term.energy.to_jax_function() for term in ir.product_terms],
        np.asarray(beta),
        np.asarray(log_normalizer),
    )
    return _ConfigurationPrior(mixture, field, multiplicities, beta, log_density)


def _compute_log_densities(
    field_name: Static,
    stack_fields: Partial,
    distances: Partial,
    leaf_counts: jax.Array,
    product_energies: list[Partial],
    beta: jax.Array,
    log_normalizer: jax.Array,
    batch: jax.Array,
) -> jax.Array:
    def compute_log_density(value: jax.Array) -> jax.Array:
        fields = {field_name.value: value}
        square_distances, violation_counts = distances(stack_fields(fields))
        energy = square_distances @ leaf_counts / 2 + sum(function(fields) for function in product_energies)
        return jnp.where(violation_counts.any(), -jnp.inf, -beta * energy - log_normalizer)

    return jax.vmap(compute_log_density)(batch)


def _transform_noise(field_size: Static, transform: Partial, noise: jax.Array) -> jax.Array:
    return jax.vmap(lambda z: transform(z)[0][: field_size.value])(noise)


def _compute_variance(transform: Partial, noise_size: Static) -> jax.Array:
    fields = transform(jnp.eye(noise_size.value + 1, noise_size.value))  # the last row is zero: the mean
    return ((fields[:-1] - fields[-1]) ** 2).sum(0)


class ConceptDistribution(dist.Distribution):
    """The density exp(−βE)/Z over one field, for a prior with no OR. `Concept.distribution` builds it.

    It has ``log_prob`` always, and ``sample``, ``mean`` and ``variance`` if the prior is proper. With a fuzzy OR
    or a general distance, Z is unknown and taken as 1.
    """

    pytree_aux_fields = ("_prior",)

    def __init__(self, prior: _ConfigurationPrior) -> None:
        self._prior = prior
        super().__init__(event_shape=prior.field.shape)

    @dist.constraints.dependent_property(is_discrete=False)
    def support(self) -> dist.constraints.Constraint:
        return build_field_support(self._prior.mixture.ir.layout, self._prior.field.name)

    @property
    def has_rsample(self) -> bool:
        return True

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:  # type: ignore[override]
        array = value if isinstance(value, jax.Array) else np.asarray(value, float)
        batch_shape = array.shape[: max(0, array.ndim - len(self.event_shape))]
        if array.shape[len(batch_shape) :] != self.event_shape:
            raise ValueError(
                f"The value has shape {array.shape}, which must end in the field's shape, {self.event_shape}."
            )
        return call_in_float64(self._prior.log_density, array.reshape(-1, *self.event_shape)).reshape(
            batch_shape
        )

    def sample(self, key: jax.Array | None, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        transform, noise_size = self._prior.get_noise_transform("Sampling")
        if key is None:
            raise TypeError("sample() needs a random key, such as jax.random.key(0), but got key=None.")
        noise = jax.random.normal(key, (int(np.prod(sample_shape)), noise_size))
        return call_in_float64(transform, noise).reshape(*sample_shape, *self.event_shape)

    @property
    def mean(self) -> jax.Array:
        transform, noise_size = self._prior.get_noise_transform("The mean")
        return call_in_float64(transform, np.zeros((1, noise_size))).reshape(self.event_shape)

    @property
    def variance(self) -> jax.Array:
        transform, noise_size = self._prior.get_noise_transform("The variance")
        if noise_size > MAX_VARIANCE_NODES:
            raise NotImplementedError(
                f"The variance is computed for up to {MAX_VARIANCE_NODES:,} unknowns, but there are "
                f"{noise_size:,}. Estimate it from sample()."
            )
        return call_in_float64(Partial(_compute_variance, transform, Static(noise_size))).reshape(
            self.event_shape
        )

    def _raise_no_closed_form(self, *args: object) -> NoReturn:
        raise NotImplementedError(
            "The distribution of a concept has no cdf, icdf, entropy or mode. Estimate them from sample(), "
            "or use modes() for the minima of the energy."
        )

    cdf = icdf = entropy = _raise_no_closed_form
    mode = property(_raise_no_closed_form)


def lower_prior(caller: str, model: Concept) -> tuple[ModelIR, Field]:
    """Lower a prior over one field, and return it with that field. Error messages name ``caller``."""
    ir = evaluate_eagerly(lower_model)(model)
    if ir.data:
        raise ValueError(
            f"{caller} takes a prior, but the model contains the data {ir.data[0].name!r}. "
            "Remove them, and observe them with numpyro.sample(..., obs=...)."
        )
    if len(model.fields) > 1:
        raise ValueError(
            f"{caller} takes a prior over one field, but the model has {list(model.fields)}. "
            "Call it on each field's own concepts, or use sample() on the whole model."
        )
    return ir, next(iter(model.fields.values()))


def build_distribution(
    model: Concept, beta: float = 1.0, params: NamedArrays | None = None
) -> dist.Distribution:
    """A `ConceptDistribution`, or for an OR a mixture of them. `Concept.distribution` documents the parameters."""
    require_concrete_values("distribution()", model, beta, params)
    beta = as_positive_float(beta, "beta")
    ir, field = lower_prior("distribution()", model)
    mixture = PriorMixture(ir, evaluate_eagerly(ir.compute_term_values)(params))
    configurations = ir.logic.require_configurations(range(len(ir.logic.or_nodes)))
    components = [
        ConceptDistribution(_build_configuration_prior(mixture, field, configuration, beta))
        for configuration in configurations
    ]
    if not ir.logic.or_nodes:
        return components[0]
    logits = jnp.asarray([ir.logic.compute_log_prior(configuration) for configuration in configurations])
    return dist.MixtureGeneral(
        dist.Categorical(logits=logits), list(components), support=components[0].support
    )

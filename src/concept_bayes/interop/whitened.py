"""A prior as non-centered sample sites in the user's NumPyro model: the implementation of `Concept.numpyro_sample`."""

from itertools import pairwise
from typing import NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.tree_util import Partial
from jax.typing import ArrayLike
from scipy import sparse

from concept_bayes.interop.distribution import ImproperPriorError, build_distribution, lower_prior
from concept_bayes.interop.roots import NoiseTransform, PriorComponent
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.float64 import call_in_float64
from concept_bayes.linalg.null_space import orthonormalize_columns, select_pivots
from concept_bayes.linalg.operators import matrix_to_jax_function
from concept_bayes.linalg.tracing import evaluate_eagerly, has_tracer
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.mixture import OrCluster, PriorMixture
from concept_bayes.lowering.terms import select_active_terms, split_independent_terms
from concept_bayes.model.checks import as_positive_float
from concept_bayes.model.concept import Concept, NamedArrays
from concept_bayes.model.expression import Values
from concept_bayes.model.parameter_space import validate_parameter_values

_BETA = " beta"  # its key among the parameters, one of which may be named "beta"


class _NullSpacePrior(dist.ImproperUniform):
    """The improper prior on the coordinates of the null space, whose ``sample`` raises with ``error_message``."""

    pytree_aux_fields = ("error_message",)

    def __init__(self, dimension: int, error_message: str) -> None:
        self.error_message = error_message
        super().__init__(dist.constraints.real, (), (dimension,))

    def sample(self, key: jax.Array | None, sample_shape: tuple[int, ...] = ()) -> NoReturn:
        raise ImproperPriorError(self.error_message)


class _WhitenedPrior(NamedTuple):
    """The field as the sum of one transform for each cluster, plus a vector in the null space.

    Attributes
    ----------
    clusters : list of OrCluster
    transforms : list of list of NoiseTransform
        For each cluster and each of its configurations, the map from noise to its summand of the field.
    null_basis : scipy.sparse.csr_array
        An orthonormal basis of the null space, to which every summand is orthogonal.
    impropriety : str
        Why the prior cannot be sampled; empty if it is proper.
    """

    clusters: list[OrCluster]
    transforms: list[list[NoiseTransform]]
    null_basis: sparse.csr_array
    impropriety: str

    @property
    def noise_sizes(self) -> list[int]:
        return [max(transform.noise_size for transform in transforms) for transforms in self.transforms]


def sample_whitened_prior(
    model: Concept, name: str, beta: float | jax.Array = 1.0, params: NamedArrays | None = None
) -> jax.Array:
    """Sample the field as the deterministic site ``name``. `Concept.numpyro_sample` documents the parameters.

    The latent sites are ``<name>_white``, which is standard normal; ``<name>_flat``, which is improper, if the
    prior has a null space; and ``<name>_<or>``, the branch index of each OR. A fuzzy OR or a general distance has
    no non-centered form, so there the field itself is the latent site.
    """
    if not isinstance(name, str):
        raise TypeError(f"numpyro_sample() takes the name of the site, such as 'h', but got {name!r}.")
    ir, field = lower_prior("numpyro_sample()", model)
    if ir.product_terms:
        distribution = build_distribution(model, beta, params)  # type: ignore[arg-type]  # it rejects a tracer
        return jnp.asarray(numpyro.sample(name, distribution))
    beta_array = beta if has_tracer(beta) or np.ndim(beta) else np.asarray(as_positive_float(beta, "beta"))
    x = sample_whitened_fields(ir, name, params or {}, cast(jax.Array, beta_array))
    return jnp.asarray(numpyro.deterministic(name, x.reshape(*x.shape[:-1], *field.shape)))


def sample_whitened_fields(
    ir: ModelIR, name: str, params: NamedArrays, beta: np.ndarray | jax.Array
) -> jax.Array:
    """Sample the latent sites, and return the stacked user fields, after the batch axes of any enclosing plates.

    Leading axes of ``beta``, and those that a parameter has beyond its shape, are batch axes.
    """
    shapes = {key: param.shape for key, param in ir.model.params.items()} | {_BETA: ()}
    values = {**params, _BETA: beta}
    batched = {
        key: jnp.asarray(value, float)
        for key, value in values.items()
        if key in shapes and np.ndim(value) > len(shapes[key])
    }

    def build_prior(elements: Values) -> _WhitenedPrior:
        arrays = {**values, **elements}
        element_beta = cast(jax.Array, arrays.pop(_BETA))
        return _build_whitened_prior(ir, validate_parameter_values(ir.model.params, arrays), element_beta)

    # The sites depend on the structure alone, so one element of the batch determines them.
    prior = build_prior(
        {key: value[(0,) * (value.ndim - len(shapes[key]))] for key, value in batched.items()}
    )
    branch_indices = [
        jnp.asarray(
            numpyro.sample(f"{name}_{node.name}", dist.Categorical(logits=jnp.asarray(node.log_probs)))
        )
        for node in ir.logic.or_nodes
    ]
    noise = jnp.asarray(
        numpyro.sample(f"{name}_white", dist.Normal().expand([sum(prior.noise_sizes)]).to_event(1))
    )
    batch_shape, dimension = noise.shape[:-1], prior.null_basis.shape[1]
    coordinates = noise[..., :0]
    if dimension:
        coordinates = jnp.asarray(
            numpyro.sample(f"{name}_flat", _NullSpacePrior(dimension, prior.impropriety))
        )
    for node, index in zip(ir.logic.or_nodes, branch_indices, strict=True):
        if index.shape != batch_shape:
            raise ValueError(
                f"The label of the OR {node.name!r} is being enumerated, which would change the field's shape. "
                "Use DiscreteHMCGibbs(NUTS(model)), or sum the label out with distribution()."
            )

    def transform_element(elements: Values, *sites: jax.Array) -> jax.Array:
        return _transform_sites(build_prior(elements) if elements else prior, *sites)

    for _ in batch_shape:
        transform_element = jax.vmap(transform_element)
    elements = {
        key: _broadcast_to_plates(key, value, batch_shape, shapes[key]) for key, value in batched.items()
    }
    return transform_element(elements, noise, coordinates, *branch_indices)


def _broadcast_to_plates(
    name: str, value: jax.Array, batch_shape: tuple[int, ...], shape: tuple[int, ...]
) -> jax.Array:
    try:
        return jnp.broadcast_to(value, batch_shape + shape)
    except ValueError:
        raise ValueError(
            f"{name.strip()} has shape {value.shape}, which does not broadcast to the enclosing plates' shape "
            f"{batch_shape} followed by its own shape {shape}. Call numpyro_sample() inside the plates of that value."
        ) from None


def _transform_sites(
    prior: _WhitenedPrior, noise: jax.Array, coordinates: jax.Array, *branch_indices: jax.Array
) -> jax.Array:
    cluster_noise = jnp.split(noise, np.cumsum(prior.noise_sizes)[:-1])
    value = jnp.zeros(prior.null_basis.shape[0])
    for cluster, transforms, z in zip(prior.clusters, prior.transforms, cluster_noise, strict=True):
        summands = jnp.stack(
            [call_in_float64(cast(Partial, transform.function), z) for transform in transforms]
        )
        value += summands[_find_configuration_index(cluster, list(branch_indices))]
    if len(coordinates):
        value += call_in_float64(matrix_to_jax_function(prior.null_basis), coordinates)
    return value


def _find_configuration_index(cluster: OrCluster, branch_indices: list[jax.Array]) -> int | jax.Array:
    """The row of ``cluster.configurations`` that agrees with ``branch_indices`` at every OR that it reaches."""
    if not cluster.or_indices:
        return 0
    configurations = cluster.configurations[:, cluster.or_indices]
    sampled_branches = jnp.stack([branch_indices[index] for index in cluster.or_indices])
    return jnp.argmax(((sampled_branches == configurations) | (configurations < 0)).all(1))


@evaluate_eagerly
def _build_whitened_prior(ir: ModelIR, params: Values, beta: ArrayLike) -> _WhitenedPrior:
    multipliers = [
        ir.value_index.arrays[part.multiplier_index].to_jax_function()
        for term in ir.prior_terms
        for part in term.affine.parametric_parts
    ]
    if has_tracer(multipliers):
        raise TypeError(
            "A field is multiplied by a traced value inside a concept. Write that factor as a Param, "
            "and give its traced value through params=."
        )
    layout, mixture = ir.layout, PriorMixture(ir, ir.compute_generic_values())
    pivot_indices = select_pivots(mixture.null_space.basis)[0]
    null_basis = orthonormalize_columns(mixture.null_space.user_field_basis[: layout.user_size])
    null_maps = None
    if null_basis.shape[1]:
        null_maps = matrix_to_jax_function(null_basis), matrix_to_jax_function(sparse.csr_array(null_basis.T))

    def build_transform(cluster: OrCluster, leaf_counts: np.ndarray) -> NoiseTransform:
        transforms = [
            PriorComponent(
                ir,
                terms,
                np.setdiff1d(columns, pivot_indices),
                layout.select_constraints(columns),
                leaf_counts,
                params,
                beta,
            ).build_transform()
            for terms, columns in split_independent_terms(
                select_active_terms(cluster.terms, leaf_counts), ir.constraints
            )
            if terms
        ]
        noise_offsets = np.cumsum([0, *(transform.noise_size for transform in transforms)]).tolist()
        sizes = Static((tuple(noise_offsets), layout.size, layout.user_size))
        components = [(transform.function, transform.columns) for transform in transforms]
        function = Partial(_transform_cluster_noise, sizes, components, null_maps)
        return NoiseTransform(function, noise_offsets[-1], np.arange(layout.user_size))

    impropriety = ""
    try:
        mixture.null_space.require_proper_prior("Sampling")
    except ValueError as error:
        impropriety = str(error)
    transforms = [
        [build_transform(cluster, leaf_counts) for leaf_counts in cluster.leaf_counts]
        for cluster in mixture.clusters
    ]
    return _WhitenedPrior(mixture.clusters, transforms, null_basis, impropriety)


def _transform_cluster_noise(
    sizes: Static,
    components: list[tuple[Partial, jax.Array]],
    null_maps: tuple[Partial, Partial] | None,
    z: jax.Array,
) -> jax.Array:
    noise_offsets, unknown_count, field_size = sizes.value
    x = jnp.zeros(unknown_count)
    for (transform, columns), (start, stop) in zip(components, pairwise(noise_offsets), strict=True):
        x = x.at[columns].set(transform(z[start:stop]))
    field = x[:field_size]
    if null_maps is None:
        return field
    apply_basis, apply_transpose = null_maps
    return field - apply_basis(apply_transpose(field))

"""The parameters of a model as one unconstrained vector θ, which samplers update."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.tree_util import Partial
from numpyro.distributions.transforms import biject_to

from concept_bayes.linalg.compilation import CompiledFunction, Static, use_float64
from concept_bayes.model.checks import as_finite_array
from concept_bayes.model.expression import Param
from concept_bayes.model.prior_density import compute_prior_log_density

PRIOR_DRAW_COUNT = 4096  # resolves the 1% quantiles and tail probabilities that the checks use


class ParameterSpace:
    """The concatenation of parameters, each on its unconstrained scale.

    Parameters
    ----------
    params : iterable of Param
        The parameters, in the order in which θ contains them.

    Attributes
    ----------
    sizes : tuple of int
        The number of entries of θ that belong to each parameter.
    size : int
        The length of θ.
    """

    @use_float64
    def __init__(self, params: Iterable[Param]) -> None:
        self.params = tuple(params)
        self._priors: list[_ContinuousPrior | _DiscretePrior] = [
            _DiscretePrior.from_distribution(param.prior)
            if param.is_discrete
            else _ContinuousPrior.from_distribution(param.prior)
            for param in self.params
        ]
        self._shapes = tuple(
            () if param.is_discrete else tuple(biject_to(param.prior.support).inverse_shape(param.shape))
            for param in self.params
        )
        self.sizes = tuple(map(math.prod, self._shapes))
        self.size = sum(self.sizes)

    def to_jax_function(self) -> Partial:
        """Return the function θ ↦ (the parameters by name, the log prior density of θ)."""
        names = tuple(param.name for param in self.params)
        return Partial(_constrain_theta, Static(names), Static(self._shapes), self._priors)

    def build_prior_sampler(self, draw_count: int) -> Partial:
        """Return the function from a random key to ``draw_count`` prior draws of θ, as rows."""
        return Partial(_sample_theta, Static(draw_count), self._priors)


class _ContinuousPrior(NamedTuple):
    """A prior under NumPyro's bijection from the real numbers to its support."""

    distribution: dist.Distribution

    @staticmethod
    def from_distribution(prior: dist.Distribution) -> _ContinuousPrior:
        def convert_leaf(leaf: object) -> object:
            is_float = hasattr(leaf, "dtype") and np.issubdtype(leaf.dtype, np.floating)
            return np.asarray(leaf, float) if is_float or isinstance(leaf, int | float) else leaf

        return _ContinuousPrior(jax.tree.map(convert_leaf, prior))

    def constrain_value(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array]:
        bijection = biject_to(self.distribution.support)
        value = bijection(unconstrained)
        log_density = compute_prior_log_density(self.distribution, value).sum()
        return value, log_density + bijection.log_abs_det_jacobian(unconstrained, value).sum()

    def sample_unconstrained(self, key: jax.Array, draw_count: int) -> jax.Array:
        return biject_to(self.distribution.support).inv(self.distribution.sample(key, (draw_count,)))


class _DiscretePrior(NamedTuple):
    """A prior on finitely many ``values``: a logistic variable, thresholded at the ``cumulative_mass``."""

    values: jax.Array | np.ndarray
    cumulative_mass: jax.Array | np.ndarray

    @staticmethod
    def from_distribution(prior: dist.Distribution) -> _DiscretePrior:
        values = prior.enumerate_support()
        mass = np.exp(np.asarray(prior.log_prob(values), float))
        return _DiscretePrior(np.asarray(values, float), np.cumsum(mass)[:-1] / mass.sum())

    def constrain_value(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array]:
        value = jnp.asarray(self.values)[(jax.nn.sigmoid(unconstrained) >= self.cumulative_mass).sum()]
        return value, jax.nn.log_sigmoid(unconstrained) + jax.nn.log_sigmoid(-unconstrained)

    def sample_unconstrained(self, key: jax.Array, draw_count: int) -> jax.Array:
        return jax.random.logistic(key, (draw_count,))


def _constrain_theta(
    names: Static, shapes: Static, priors: list[_ContinuousPrior | _DiscretePrior], theta: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    values: dict[str, jax.Array] = {}
    log_prior, start = jnp.zeros(()), 0
    for name, shape, prior in zip(names.value, shapes.value, priors, strict=True):
        stop = start + math.prod(shape)
        values[name], log_density = prior.constrain_value(theta[start:stop].reshape(shape))
        log_prior, start = log_prior + log_density, stop
    return values, log_prior


def _sample_theta(
    draw_count: Static, priors: list[_ContinuousPrior | _DiscretePrior], key: jax.Array
) -> jax.Array:
    columns = [
        prior.sample_unconstrained(subkey, draw_count.value).reshape(draw_count.value, -1)
        for prior, subkey in zip(priors, jax.random.split(key, len(priors)), strict=True)
    ]
    return jnp.hstack([jnp.zeros((draw_count.value, 0)), *columns])


def validate_parameter_values(
    params: Mapping[str, Param], values: Mapping[str, object] | None
) -> dict[str, np.ndarray | jax.Array]:
    """Validate the ``params=`` of a call that needs a value for every parameter, and broadcast each to its shape."""
    values = dict(values or {})
    if unknown := [name for name in values if name not in params]:
        raise ValueError(f"The model has no parameter {unknown[0]!r}. Its parameters are {list(params)}.")
    if missing := [name for name in params if name not in values]:
        raise ValueError(
            f"No value was given for {', '.join(map(repr, missing))}. Pass params={{{missing[0]!r}: ...}}."
        )

    def convert_value(name: str, value: object) -> np.ndarray | jax.Array:
        if isinstance(value, jax.core.Tracer):
            return value
        return params[name].coordinates.align(as_finite_array(value, name), name)

    return {name: convert_value(name, value) for name, value in values.items()}


def sample_parameters(params: Iterable[Param]) -> dict[str, np.ndarray]:
    """`PRIOR_DRAW_COUNT` prior draws of each parameter, from a fixed seed."""
    space = ParameterSpace(params)
    if not space.params:
        return {}
    sample = Partial(
        _sample_constrained, space.build_prior_sampler(PRIOR_DRAW_COUNT), space.to_jax_function()
    )
    return dict(CompiledFunction(sample, optimization_level=0)())


def _sample_constrained(sample_theta: Partial, constrain_theta: Partial) -> dict[str, jax.Array]:
    return dict(jax.vmap(constrain_theta)(sample_theta(jax.random.key(0)))[0])

"""The log density of a parameter's prior, in a form that compiles quickly."""

import jax
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlog1py, xlogy


def compute_prior_log_density(prior: dist.Distribution, value: jax.Array) -> jax.Array:
    """``prior.log_prob(value)``. NumPyro's Beta calls JAX's ``betaln``, which adds 0.7 s to each compilation."""
    if type(prior) is not dist.Beta:
        return prior.log_prob(value)
    alpha, beta = prior.concentration1, prior.concentration0
    log_normalizer = gammaln(alpha) + gammaln(beta) - gammaln(alpha + beta)
    return xlogy(alpha - 1, value) + xlog1py(beta - 1, -value) - log_normalizer

"""A generated problem in plain NumPyro, with the same posterior. It imports nothing from concept-bayes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import ndimage

from benchmarks.generality.peer_priors import build_covariance, build_prior
from benchmarks.generality.problem import COEFFICIENT_SD, STUDENT_DF


def build_peer(problem, flips_centering=False):
    """A NumPyro model, which returns a function from a random key to the values of ``problem.variable_names``.

    A field is centered if the data are more precise than the prior in most directions. ``flips_centering``
    reverses that choice.
    """
    design = problem.design
    if (design.domain, design.likelihood) == ("points", "gaussian") and design.forward_map != "asinh":
        return _build_marginal_peer(problem)
    priors = []
    for component in problem.components:
        is_informed = problem.information / math.prod(component.shape) * component.median_variance > 1
        priors.append(build_prior(problem, component, is_informed != flips_centering))

    def model():
        values = _sample_parameters(problem)
        for component, sample_field in zip(problem.components, priors, strict=True):
            values[component.name] = sample_field(values)
        if problem.covariates.size:
            values["coef"] = numpyro.sample(
                "coef", dist.Normal(0, COEFFICIENT_SD).expand(problem.covariates.shape[1:])
            )
        numpyro.factor("y", compute_log_likelihood(problem, values))
        return lambda key: values

    return model


def _sample_parameters(problem):
    return {
        name: numpyro.sample(name, getattr(dist, each.prior[0])(*each.prior[1:]))
        if each.prior
        else each.value
        for name, each in problem.parameters.items()
    }


def compute_log_likelihood(problem, values):
    """Up to a constant, given the parameters and the fields by name."""
    total = sum(
        values[each.name] if each.row_indices is None else values[each.name][each.row_indices]
        for each in problem.components
    )
    predictor, y, count_scale = _apply_forward_map(problem, total), problem.y, problem.count_scale
    if problem.covariates.size:
        predictor += jnp.dot(values["coef"], problem.covariates.T)
    match problem.design.likelihood:
        case "gaussian":
            return dist.Normal(predictor, values["noise"]).log_prob(y).sum()
        case "student_t":
            squares = ((y - predictor) / values["noise"]) ** 2
            return -(STUDENT_DF + 1) / 2 * jnp.log1p(squares / STUDENT_DF).sum() - len(y) * jnp.log(
                values["noise"]
            )
        case "poisson":  # each term is measured from its maximum, so that float32 resolves the sum
            residuals = predictor - np.log(np.maximum(y, 1) / count_scale)
            return (y * (residuals + 1) - np.maximum(y, 1) * jnp.exp(residuals)).sum()
        case "binomial":
            return (y * predictor - count_scale * jax.nn.softplus(predictor)).sum()
    concentration, (counts, multiplicities) = values["concentration"], np.unique(y, return_counts=True)
    logits = predictor + jnp.log(count_scale / concentration)
    gammaln = jax.scipy.special.gammaln
    normalizers = gammaln(counts + concentration) - gammaln(concentration) - gammaln(counts + 1.0)
    softplus = jax.nn.softplus(-logits)
    return normalizers @ multiplicities - ((y + concentration) * softplus + concentration * logits).sum()


def _apply_forward_map(problem, field):
    forward_map = problem.forward_map
    match problem.design.forward_map:
        case "blur":
            return _blur_field(field, forward_map.psf)
        case "exp_blur":
            return jnp.log(_blur_field(jnp.exp(field), forward_map.psf))
        case "asinh":
            return jnp.arcsinh(field).ravel()
    if forward_map.indices is None:
        return field.ravel()
    return (field.ravel()[forward_map.indices] * forward_map.weights).sum(1)


def _blur_field(field, psf):
    if field.ndim == 1:
        padded = jnp.pad(field, len(psf) // 2, "symmetric")
        return sum(weight * padded[shift : shift + len(field)] for shift, weight in enumerate(psf))
    for size in field.shape:  # each product moves its axis to the end
        field = jnp.tensordot(field, ndimage.convolve1d(np.eye(size), psf, 0), (0, 1))
    return field.ravel()


def _build_marginal_peer(problem):
    """Gaussian process regression: NUTS on the marginal likelihood, and the fields by Matheron's rule."""
    covariance_functions = {each.name: build_covariance(problem, each) for each in problem.components}
    indices, covariates = problem.forward_map.indices, problem.covariates
    rows = slice(None) if indices is None else indices[:, 0]

    def model():
        values = _sample_parameters(problem)
        if not problem.design.learns_parameters:
            numpyro.sample("placeholder", dist.Normal())  # NUTS needs a site
        covariances = {name: jnp.asarray(function(values)) for name, function in covariance_functions.items()}
        marginal = sum(each[rows][:, rows] for each in covariances.values())
        marginal += COEFFICIENT_SD**2 * covariates @ covariates.T + values["noise"] ** 2 * jnp.eye(
            len(covariates)
        )
        factor = jnp.linalg.cholesky(marginal)
        numpyro.sample("y", dist.MultivariateNormal(0.0, scale_tril=factor), obs=problem.y)

        def draw_fields(key):
            noise_key, coefficient_key, *keys = jax.random.split(key, 2 + len(covariances))
            fields = {
                name: jnp.linalg.cholesky(each) @ jax.random.normal(key, each.shape[:1])
                for (name, each), key in zip(covariances.items(), keys, strict=True)
            }
            coefficients = COEFFICIENT_SD * jax.random.normal(coefficient_key, covariates.shape[1:])
            noise = values["noise"] * jax.random.normal(noise_key, problem.y.shape)
            residuals = problem.y - sum(fields.values())[rows] - covariates @ coefficients - noise
            weights = jax.scipy.linalg.cho_solve((factor, True), residuals)
            fields = {name: field + covariances[name][:, rows] @ weights for name, field in fields.items()}
            return values | fields | {"coef": coefficients + COEFFICIENT_SD**2 * weights @ covariates}

        return draw_fields

    return model

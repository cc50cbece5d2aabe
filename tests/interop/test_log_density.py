import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracle
import pytest
from numpyro.infer import MCMC, NUTS, SVI, DiscreteHMCGibbs, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import log_density
from scipy import linalg, special, stats

import concept_bayes as cb

slow = pytest.mark.slow
NODE_COUNT = 6
FIELD = cb.Field("h", cb.Grid(x=NODE_COUNT))
X, TEMPLATE, Y = np.random.default_rng(0).normal(size=(3, NODE_COUNT))
COUNTS = np.arange(NODE_COUNT)
IDENTITY, LAPLACIAN = np.eye(NODE_COUNT), oracle.build_smoothness(NODE_COUNT, 1)
COVARIANCE = np.exp(-np.abs(np.subtract.outer(COUNTS, COUNTS)) / 2)
WEIGHT, NOISE_SD = cb.Param("weight", dist.LogNormal(0, 1)), cb.Param("noise_sd", dist.LogNormal(0, 1))


def compute_normal_log_density(x, normal):
    return stats.multivariate_normal(normal.mean, normal.covariance, allow_singular=True).logpdf(x)


@pytest.mark.parametrize(("beta", "sum_to_zero"), [(0.3, True), pytest.param(1.0, False, marks=slow)])
def test_log_density_with_or_and_learned_weight_equals_oracle(beta, sum_to_zero):
    field = cb.Field("h", FIELD.domain, sum_to_zero=sum_to_zero)
    branches = [
        cb.near(field[:3], TEMPLATE[:3], weight=2),
        cb.concept(field, TEMPLATE, covariance=COVARIANCE, weight=WEIGHT),
    ]
    model = (
        cb.smooth(field, 1, weight=WEIGHT)
        & cb.either(branches, probs=[1, 3])
        & cb.observe(field[::2], Y[::2], sd=NOISE_SD)
    )
    x = X - X.mean() * sum_to_zero

    def compute_branch_log_densities(weight):
        concepts = (2 * np.eye(3), TEMPLATE[:3], IDENTITY[:3]), (weight * linalg.inv(COVARIANCE), TEMPLATE)
        constraints = np.ones((1, NODE_COUNT)) if sum_to_zero else None
        posteriors = [
            oracle.compute_posterior(
                [(weight * LAPLACIAN, 0), concept], [(IDENTITY[::2], Y[::2], 0.5)], beta, constraints
            )
            for concept in concepts
        ]
        log_priors = np.log([0.25, 0.75]) + stats.lognorm.logpdf([weight, 0.5], 1).sum()
        return log_priors + [each.log_evidence + compute_normal_log_density(x, each) for each in posteriors]

    def evaluate(weight):
        return model.compute_log_density({"h": x}, {"weight": weight, "noise_sd": 0.5}, beta)

    below, expected, above = (
        special.logsumexp(compute_branch_log_densities(2.5 + step)) for step in (-1e-4, 0, 1e-4)
    )
    assert evaluate(2.5) == pytest.approx(expected, rel=1e-10)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(evaluate)))(jnp.array([2.5, 1.0]))
    assert (values[0], gradients[0]) == pytest.approx((expected, (above - below) / 2e-4), rel=1e-5)

    @jax.jit
    def evaluate_numpyro(sites):
        value, trace = log_density(model.to_numpyro(beta), (), {}, sites)
        return value, trace["choice_probabilities"]["value"]

    value, probabilities = evaluate_numpyro({"h": x, "weight": 2.5, "noise_sd": 0.5})
    assert value == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(probabilities, special.softmax(compute_branch_log_densities(2.5)), rtol=1e-4)


def test_log_density_tempers_likelihood_and_uses_pseudo_determinant():
    model = cb.smooth(FIELD, 1, weight=3) & cb.observe(FIELD, COUNTS, family="poisson")
    log_normalizer = oracle.integrate_concepts([(3 * LAPLACIAN, 0)], beta=2).log_evidence
    expected = 2 * (stats.poisson.logpmf(COUNTS, np.exp(X)).sum() - 1.5 * X @ LAPLACIAN @ X) - log_normalizer
    assert model.compute_log_density({"h": X}, beta=2) == pytest.approx(expected, rel=1e-10)


def test_log_density_of_singular_covariance_is_finite_only_on_its_support():
    root = np.column_stack([X, Y])
    model, x = cb.concept(FIELD, TEMPLATE, covariance=root @ root.T), TEMPLATE + root @ [1, -2]
    expected = compute_normal_log_density(x, oracle.Normal(TEMPLATE, root @ root.T / 2, 0))
    assert model.compute_log_density({"h": x}, beta=2) == pytest.approx(expected, rel=1e-10)
    assert model.compute_log_density({"h": x + COUNTS}) == -np.inf


def test_log_density_lists_missing_default_parameters():
    with pytest.raises(ValueError, match="'h_smooth_sd', 'obs_sd'"):
        (cb.smooth(FIELD) & cb.observe(FIELD, Y)).compute_log_density({"h": X})


@slow
def test_log_density_integrates_auxiliary_field_under_traced_parameters():
    adjacency = np.eye(NODE_COUNT, k=1) + np.eye(NODE_COUNT, k=-1)
    field, rho = cb.Field("h", cb.Graph(adjacency)), cb.Param("rho", dist.Uniform(0, 1))
    model = cb.bym2(field, sd=NOISE_SD, rho=rho)
    covariance = 4 * (0.2 * IDENTITY + 0.8 * oracle.compute_pseudo_inverse(oracle.scale_to_sd(LAPLACIAN)))
    expected = stats.multivariate_normal(cov=covariance).logpdf(X) + stats.lognorm.logpdf(2, 1)
    evaluate = jax.jit(model.compute_log_density)
    assert evaluate({"h": X}, {"noise_sd": 2.0, "rho": 0.8}) == pytest.approx(expected, rel=1e-5)
    assert evaluate({"h": X}, {"noise_sd": 2.0, "rho": 1.5}) == -np.inf


@slow
def test_log_density_of_kernel_with_traced_length_equals_oracle():
    model = cb.matern(FIELD, WEIGHT, nu=1.5, sd=NOISE_SD)
    covariance = 4 * oracle.compute_matern(np.abs(np.subtract.outer(COUNTS, COUNTS)), 3, 1.5)
    expected = stats.multivariate_normal(cov=covariance).logpdf(X) + stats.lognorm.logpdf([2, 3], 1).sum()
    value = jax.jit(model.compute_log_density)({"h": X}, {"noise_sd": 2.0, "weight": 3.0})
    assert value == pytest.approx(expected, rel=1e-5)


@slow
def test_to_numpyro_samples_posterior_of_or_and_converts_to_arviz():
    import arviz_base

    branches = [cb.near(FIELD, sign * 0.3, sd=1) for sign in (1, -1)]
    model = (cb.either(branches) & cb.observe(FIELD, Y, sd=0.7)).to_numpyro()
    probabilities, expected = oracle.compute_mixture(
        [oracle.compute_posterior([(IDENTITY, sign * 0.3)], [(IDENTITY, Y, 0.7)]) for sign in (1, -1)]
    )
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = mcmc.get_samples(group_by_chain=True)
    oracle.assert_moments(draws["h"], expected)
    oracle.assert_mean(draws["choice_probabilities"], probabilities)
    assert list(arviz_base.from_numpyro(mcmc).observed_data) == ["obs"]
    result = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO()).run(
        jax.random.key(0), 100, progress_bar=False
    )
    assert np.isfinite(result.losses).all()


@slow
def test_to_numpyro_predicts_from_joint_prior_of_coupled_fields():
    other = cb.Field("g", FIELD.domain)
    model = cb.near(FIELD, 1, sd=1) & cb.near(other - FIELD, 0, sd=0.5) & cb.observe(other, Y, sd=2)
    draws = Predictive(model.to_numpyro(), num_samples=2000)(jax.random.key(0), observed=False)
    oracle.assert_sd((draws["g"] - draws["h"])[None], 0.5)
    oracle.assert_moments(draws["obs"][None], oracle.Normal(np.ones(NODE_COUNT), 5.25 * IDENTITY, 0))


@slow
def test_to_numpyro_runs_singular_kernel_discrete_parameter_and_density():
    shift = cb.Param("shift", dist.Categorical(np.array([0.5, 0.5])))
    model = (cb.rbf(FIELD, WEIGHT, sd=1) & cb.observe(FIELD + shift, Y, sd=1)).to_numpyro()
    mcmc = MCMC(DiscreteHMCGibbs(NUTS(model)), num_warmup=20, num_samples=20, progress_bar=False)
    mcmc.run(jax.random.key(0))
    assert np.isfinite(mcmc.get_samples()["h"]).all()
    density_model = (cb.smooth(FIELD, 1, weight=1) & cb.observe_density(FIELD, [1.0, 2.5])).to_numpyro()
    centered, shifted = (
        log_density(density_model, (), {}, {"h": X - X.mean() + level})[0] for level in (0, 1)
    )
    assert centered - shifted == pytest.approx(NODE_COUNT / 2, rel=1e-4)


def test_to_numpyro_refuses_singular_kernel_in_or_and_sampling_of_flat_prior():
    with pytest.raises(ValueError, match="singular"):
        (cb.rbf(FIELD, 100.0, sd=1) | cb.near(FIELD, 0, sd=1)).to_numpyro()
    with pytest.raises(ValueError, match="needs a proper prior"):
        numpyro.handlers.seed((cb.smooth(FIELD, 1, weight=1) & cb.observe(FIELD, Y, sd=1)).to_numpyro(), 0)()


def test_numpyro_sample_in_nested_plates_uses_batched_parameter():
    weights = np.array([[1.0], [100.0]])

    def sample_fields():
        with numpyro.plate("group", 2, dim=-2), numpyro.plate("series", 3, dim=-1):
            return cb.near(FIELD, TEMPLATE, weight=WEIGHT).numpyro_sample("h", params={"weight": weights})

    trace = numpyro.handlers.trace(numpyro.handlers.seed(sample_fields, 0)).get_trace()
    expected = TEMPLATE + trace["h_white"]["value"] / np.sqrt(weights)[..., None]
    assert expected.shape == (2, 3, NODE_COUNT)
    np.testing.assert_allclose(trace["h"]["value"], expected, atol=1e-5)


def test_to_numpyro_gives_joint_probabilities_of_nested_or():
    inner = cb.either([cb.near(FIELD, 0.5, sd=1), cb.near(FIELD, -0.5, sd=1)], name="inner")
    model = cb.either([cb.near(FIELD, 0, sd=1), inner], name="outer").to_numpyro()
    logits = np.log([0.5, 0.25, 0.25]) + stats.norm.logpdf(X[:, None], [0, 0.5, -0.5]).sum(0)
    value, trace = log_density(model, (), {}, {"h": X})
    assert value == pytest.approx(special.logsumexp(logits), rel=1e-5)
    np.testing.assert_allclose(trace["inner_probabilities"]["value"], special.softmax(logits)[1:], rtol=1e-4)

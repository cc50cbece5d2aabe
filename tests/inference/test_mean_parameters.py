"""Templates and operators that depend on parameters, against quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from inference.checks import (
    assert_probabilities,
    build_gauss_rule,
    build_product_rule,
    build_weighted_points,
    get_draws,
    sample_converged,
)
from scipy import special, stats

import concept_bayes as cb

slow = pytest.mark.slow

N = 40
X, EYE = np.arange(N, dtype=float), np.eye(N)
NOISE = np.random.default_rng(0).normal(size=N)
h = cb.Field("h", cb.Grid(x=N))


def compute_bump(location, size=1.5, xp=jnp):
    return xp.exp(-((X - location) ** 2) / (2 * size**2))


def compute_kriged(template, y, sd, covariance=0.1**2 * EYE):
    return oracle.compute_kriging(covariance, template, EYE, y, sd)


@pytest.mark.parametrize("method", ["auto", "nuts"])
@pytest.mark.slow
def test_bimodal_template_location_matches_quadrature(method):
    location, y = (
        cb.Param("location", dist.Uniform(0.0, 39.0)),
        compute_bump(8, xp=np) + 0.99 * compute_bump(31, xp=np),
    )
    post = sample_converged(
        cb.near(h, cb.apply(compute_bump, location), sd=0.1) & cb.observe(h, y, sd=0.1), method=method
    )
    nodes, log_weights = build_gauss_rule(stats.uniform(0, 39), 600)
    normals = [compute_kriged(compute_bump(a, xp=np), y, 0.1) for a in nodes]
    exact = build_weighted_points(normals, log_weights)
    assert 0.6 < exact.mean(nodes < 20) < 0.9
    oracle.assert_mean(get_draws(post, location) < 20, exact.mean(nodes < 20))
    exact.assert_moments(get_draws(post, location) % 23, nodes % 23)
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


@slow
@pytest.mark.parametrize("prior", [dist.DiscreteUniform, dist.Uniform], ids=["discrete", "continuous"])
def test_change_point_matches_enumeration(prior):
    last, drop = cb.Param("last", prior(2, 36)), cb.Field("drop", cb.Labels(["drop"]))
    y, covariance = (
        0.4 * NOISE - 0.3 * (X > 9) - 0.3 * (X > 27),
        0.2**2 * oracle.compute_matern(abs(X[:, None] - X), 8, 1.5),
    )
    predictor = h + drop[0] * cb.step(h, x=last)
    post = sample_converged(
        cb.concept(h, covariance=covariance) & cb.near(drop, 0, sd=1) & cb.observe(predictor, y, sd=0.4)
    )
    years = np.arange(2, 36 + (prior is dist.DiscreteUniform))
    joint = np.block([[covariance, np.zeros((N, 1))], [np.zeros(N), 1]])
    normals = [oracle.compute_kriging(joint, 0, np.column_stack([EYE, year < X]), y, 0.4) for year in years]
    exact = build_weighted_points(normals, np.full(len(years), -np.log(len(years))))
    sampled = np.floor(get_draws(post, last))
    exact.assert_moments(sampled, years)
    oracle.assert_mean(sampled[..., None] <= [9, 18, 27], exact.mean(years[:, None] <= [9, 18, 27]))
    exact.assert_field(np.concatenate([get_draws(post, h), get_draws(post, drop)], -1), normals)
    exact.assert_evidence(post)


@slow
def test_change_point_in_template_with_learned_noise_matches_enumeration():
    last, noise = cb.Param("last", dist.DiscreteUniform(2, 36)), cb.Param("noise", dist.Uniform(0.2, 0.9))
    y = 0.4 * NOISE - 0.3 * (X > 9) - 0.3 * (X > 27)
    post = sample_converged(cb.near(h, -0.6 * cb.step(h, x=last), sd=0.1) & cb.observe(h, y, sd=noise))
    nodes, log_weights = build_product_rule(
        (np.arange(2, 37), np.full(35, -np.log(35))), build_gauss_rule(stats.uniform(0.2, 0.7), 24)
    )
    exact = build_weighted_points(
        [compute_kriged(-0.6 * (year < X), y, sd) for year, sd in nodes], log_weights
    )
    exact.assert_moments(np.stack([get_draws(post, last), get_draws(post, noise)], -1), nodes)
    exact.assert_evidence(post)


@slow
def test_learned_amplitude_and_width_match_quadrature():
    amplitude, size = cb.Param("amplitude", dist.Normal(1.0, 1.0)), cb.Param("size", dist.Uniform(1.0, 8.0))
    y = 1.5 * compute_bump(20, 3, np) + 0.3 * NOISE
    post = sample_converged(
        cb.near(h, amplitude * cb.apply(compute_bump, 20.0, size), sd=0.1) & cb.observe(h, y, sd=0.3)
    )
    nodes, log_weights = build_product_rule(
        build_gauss_rule(stats.norm(1, 1), 30, 0.3, 2.7), build_gauss_rule(stats.uniform(1, 7), 40)
    )
    normals = [compute_kriged(a * compute_bump(20, b, np), y, 0.3) for a, b in nodes]
    exact = build_weighted_points(normals, log_weights)
    exact.assert_moments(np.stack([get_draws(post, amplitude), get_draws(post, size)], -1), nodes)
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


def build_autoregression_root(a, xp=jnp):
    return xp.eye(N) - a * xp.eye(N, k=-1)


OPERATORS = {
    "root": (
        lambda a: cb.concept(h, root=cb.apply(build_autoregression_root, a)),
        lambda a: build_autoregression_root(a, np),
    ),
    "operator": (
        lambda a: cb.concept(
            h, operator=cb.apply(lambda a: build_autoregression_root(a).T @ build_autoregression_root(a), a)
        ),
        lambda a: build_autoregression_root(a, np),
    ),
    "covariance": (
        lambda a: cb.concept(h, covariance=cb.apply(lambda a: a ** abs(X[:, None] - X), a)),
        lambda a: np.linalg.inv(np.linalg.cholesky(a ** abs(X[:, None] - X))),
    ),
    "expression": (
        lambda a: cb.concept(h[1:] - a * h[:-1], operator=np.eye(N - 1)) & cb.near(h[:1], 0, sd=1),
        lambda a: build_autoregression_root(a, np),
    ),
}


@slow
@pytest.mark.parametrize("kind", OPERATORS)
def test_parametric_operator_matches_quadrature(kind):
    (concept, root), a = OPERATORS[kind], cb.Param("a", dist.Uniform(0.05, 0.95))
    y = np.linalg.solve(build_autoregression_root(0.6, np), NOISE)
    post = sample_converged(concept(a) & cb.observe(h, y, sd=0.3))
    nodes, log_weights = build_gauss_rule(stats.uniform(0.05, 0.9), 50)
    normals = [oracle.compute_posterior([(root(b).T @ root(b), 0)], [(EYE, y, 0.3)]) for b in nodes]
    exact = build_weighted_points(normals, log_weights)
    exact.assert_moments(get_draws(post, a), nodes)
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


@slow
def test_twenty_learned_offsets_match_closed_form():
    offsets = cb.Param("offsets", dist.Normal(np.zeros(20), 1.0))
    basis = np.stack([compute_bump(2 * i, xp=np) for i in range(20)], 1)
    post = sample_converged(
        cb.near(h, cb.apply(lambda c: basis @ c, offsets), sd=0.3) & cb.observe(h, NOISE, sd=0.4)
    )
    exact = oracle.compute_kriging(np.eye(20), 0, basis, NOISE, 0.5)
    oracle.assert_moments(get_draws(post, offsets), exact)
    assert abs(post.log_evidence - exact.log_evidence) <= 4 * post.log_evidence.error + 1e-6


@pytest.mark.slow
def test_mode_of_last_configuration_is_found_far_from_others():
    x = np.arange(60.0)
    h, location = cb.Field("h", cb.Grid(x=60)), cb.Param("location", dist.Uniform(0.0, 59.0))
    y = 2 * np.exp(-0.5 * (x - 10) ** 2) - 5 * np.exp(-0.5 * (x - 45) ** 2)
    heights = [*np.linspace(1.6, 2.4, 9), -5]
    template = cb.apply(lambda center: jnp.exp(-0.5 * (x - center) ** 2), location)
    shapes = cb.either([cb.near(h, height * template, sd=0.3) for height in heights], name="shape")
    post = sample_converged(shapes & cb.observe(h, y, sd=0.4))
    bumps = np.exp(-0.5 * (x - np.linspace(0, 59, 2000)[:, None]) ** 2)
    log_weights = [special.logsumexp(-2 * ((y - height * bumps) ** 2).sum(1)) for height in heights]
    assert_probabilities(post, "shape", special.softmax(log_weights))

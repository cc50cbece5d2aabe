"""Other likelihoods and forward models, on fields small enough for quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from inference.checks import (
    WeightedPoints,
    build_gauss_rule,
    build_lattice_rule,
    build_product_rule,
    build_weighted_points,
    get_draws,
    sample_converged,
)
from scipy import sparse, special, stats
from scipy.sparse.linalg import LinearOperator

import concept_bayes as cb

slow = pytest.mark.slow

h = cb.Field("h", cb.Grid(x=2))
POINTS, VOLUMES = build_lattice_rule(-7, 7, 281, 2)
MATRIX = np.array([[1, 0], [1, 0], [0.7, 0.3], [0.5, 0.5], [0, 1], [0, 1]])
ETA, eta = POINTS @ MATRIX.T, MATRIX @ h
COUNTS, EXPOSURE = np.array([0, 1, 0, 3, 7, 2]), np.array([1, 2, 0.5, 1, 2, 1])
REAL = np.array([-0.4, 0.1, 4.0, 0.3, 1.2, 0.8])
OPERATOR = np.eye(2) + 0.5 * oracle.build_smoothness(2, 1)
PRIOR = cb.near(h, 0, weight=1) & cb.smooth(h, 1, weight=0.5)


def compute_normal_log_density(template, operator, points=POINTS):
    return stats.multivariate_normal(
        np.broadcast_to(template, len(operator)), np.linalg.inv(operator)
    ).logpdf(points)


def assert_quadrature(model, log_likelihood, beta=1):
    post = sample_converged(PRIOR & model, beta=beta)
    exact = WeightedPoints(VOLUMES + compute_normal_log_density(0, beta * OPERATOR) + beta * log_likelihood)
    exact.assert_moments(get_draws(post, h), POINTS)
    exact.assert_evidence(post)
    return post


def compute_negative_binomial_log_pmf(mean, concentration):
    return stats.nbinom.logpmf(COUNTS, concentration, concentration / (concentration + mean))


FAMILIES = {
    "poisson": (COUNTS, {"exposure": EXPOSURE}, lambda: stats.poisson.logpmf(COUNTS, EXPOSURE * np.exp(ETA))),
    "binomial": (COUNTS, {"trials": 8}, lambda: stats.binom.logpmf(COUNTS, 8, special.expit(ETA))),
    "bernoulli": (COUNTS > 0, {}, lambda: stats.bernoulli.logpmf(COUNTS > 0, special.expit(ETA))),
    "negative_binomial": (
        COUNTS,
        {"exposure": EXPOSURE, "concentration": 2.0},
        lambda: compute_negative_binomial_log_pmf(EXPOSURE * np.exp(ETA), 2),
    ),
    "student_t": (REAL, {"sd": 0.4, "df": 3}, lambda: stats.t.logpdf(REAL, 3, ETA, 0.4)),
}


@pytest.mark.parametrize(
    ("family", "beta"),
    [("poisson", 0.4)] + [pytest.param(name, 1, marks=slow) for name in FAMILIES],
)
def test_family_matches_quadrature(family, beta):
    y, arguments, log_likelihood = FAMILIES[family]
    assert_quadrature(cb.observe(eta, y, family=family, **arguments), log_likelihood().sum(1), beta)


@slow
def test_categorical_family_matches_quadrature():
    y = np.array([0, 0, 1, 2, 2, 2])
    logits = np.stack([ETA, -0.5 * ETA[:, ::-1], 0 * ETA], -1)
    model = cb.observe({0: eta, 1: -0.5 * (MATRIX[::-1] @ h), 2: 0 * eta}, y, family="categorical")
    assert_quadrature(model, special.log_softmax(logits, -1)[:, np.arange(6), y].sum(1))


@slow
def test_custom_family_matches_quadrature():
    y = np.exp(REAL / 2)
    model = cb.observe(eta, y, family=lambda e: dist.Gamma(2.0, 2 * jnp.exp(-e)))
    assert_quadrature(model, stats.gamma.logpdf(y, 2, scale=np.exp(ETA) / 2).sum(1))


@slow
def test_family_without_curvature_matches_quadrature():
    model = cb.observe(eta, REAL, family=lambda e: dist.Laplace(e, 0.3))
    assert_quadrature(model, stats.laplace.logpdf(REAL, ETA, 0.3).sum(1))


@slow
def test_several_data_sets_match_quadrature():
    model = (
        cb.observe(eta, COUNTS, family="poisson", name="counts")
        & cb.observe(eta, REAL, sd=2, name="levels")
        & cb.observe(h, [1, 0], family="bernoulli", name="signs")
    )
    log_weights = stats.poisson.logpmf(COUNTS, np.exp(ETA)) + stats.norm.logpdf(REAL, ETA, 2)
    assert_quadrature(
        model, log_weights.sum(1) + stats.bernoulli.logpmf([1, 0], special.expit(POINTS)).sum(1)
    )


@slow
def test_heteroscedastic_noise_matches_quadrature():
    model = cb.observe(h[[0] * 6], REAL, sd=cb.apply(jnp.exp, h[[1] * 6]))
    assert_quadrature(model, stats.norm.logpdf(REAL, POINTS[:, :1], np.exp(POINTS[:, 1:])).sum(1))


@slow
def test_learned_concentration_matches_quadrature():
    k, (nodes, log_weights) = (
        cb.Param("k", dist.Uniform(0.3, 6.0)),
        build_gauss_rule(stats.uniform(0.3, 5.7), 14),
    )
    post = sample_converged(PRIOR & cb.observe(eta, COUNTS, family="negative_binomial", concentration=k))
    terms = np.array([compute_negative_binomial_log_pmf(np.exp(ETA), a).sum(1) for a in nodes])
    exact = WeightedPoints(
        (log_weights[:, None] + VOLUMES + compute_normal_log_density(0, OPERATOR) + terms).ravel()
    )
    exact.assert_moments(get_draws(post, k), np.repeat(nodes, len(POINTS)))
    exact.assert_moments(get_draws(post), np.tile(POINTS, (len(nodes), 1)))
    exact.assert_evidence(post)


@pytest.mark.slow
def test_static_hmc_matches_quadrature():
    plan = {"kernels": ["surrogate_nuts", "random_walk", "field_nuts", "field_static_hmc"]}
    w, (nodes, log_weights) = (
        cb.Param("w", dist.Uniform(0.5, 5.0)),
        build_gauss_rule(stats.uniform(0.5, 4.5), 12),
    )
    post = sample_converged(
        cb.near(h, 0.5, weight=w) & cb.observe(eta, COUNTS, family="poisson"), beta=0.7, plan=plan
    )
    assert 0.8 < (post.run.stats["tree_depth"] == 0).mean() < 1
    priors = [
        log_weight + compute_normal_log_density(0.5, 0.7 * a * np.eye(2))
        for a, log_weight in zip(nodes, log_weights, strict=True)
    ]
    exact = WeightedPoints(
        (np.array(priors) + 0.7 * stats.poisson.logpmf(COUNTS, np.exp(ETA)).sum(1)).ravel()
    )
    exact.assert_moments(get_draws(post, w), np.repeat(nodes, len(POINTS)))
    exact.assert_moments(get_draws(post), np.tile(POINTS, (len(nodes), 1)))


POSITIONS = np.array([0.1, 0.45, 0.6, 0.8, 0.9, 0.95])
AT_POSITIONS, LOG_TOTAL = POINTS @ [1 - POSITIONS, POSITIONS], special.logsumexp(POINTS, 1, b=0.5)
DATA = {
    "poisson": (
        lambda: cb.observe(eta, COUNTS, family="poisson"),
        lambda: stats.poisson.logpmf(COUNTS, np.exp(ETA)),
    ),
    "density": (lambda: cb.observe_density(h, POSITIONS), lambda: AT_POSITIONS - LOG_TOTAL[:, None]),
    "points": (
        lambda: cb.observe_points(h, POSITIONS),
        lambda: AT_POSITIONS - np.exp(LOG_TOTAL[:, None]) / 6,
    ),
    "nonlinear": (
        lambda: cb.observe(cb.apply(lambda e: e + jnp.tanh(2 * e), eta), REAL, sd=1.0),
        lambda: stats.norm.logpdf(REAL, ETA + np.tanh(2 * ETA)),
    ),
}


@pytest.mark.parametrize(
    ("kind", "is_learned"),
    [("density", False)]
    + [
        pytest.param(*case, marks=slow)
        for case in [("poisson", True), ("density", True), ("points", False), ("nonlinear", False)]
    ],
)
def test_or_with_nonconjugate_data_matches_quadrature(kind, is_learned):
    w, (nodes, log_weights) = (
        cb.Param("w", dist.Uniform(0.5, 5.0)),
        build_gauss_rule(stats.uniform(0.5, 4.5), 12),
    )
    if not is_learned:
        w, nodes, log_weights = 2.0, [2.0], [0.0]
    first, second = np.array([-1.0, 1.5]), np.array([0.8, 0.6])
    either = cb.either(
        [cb.near(h, first, weight=w), cb.near(h, second, weight=3)], name="which", probs=[0.4, 0.6]
    )
    data, log_likelihood = (build() for build in DATA[kind])
    post = sample_converged(cb.smooth(h, 1, weight=0.5) & either & data)
    priors = []
    for a, log_weight in zip(nodes, log_weights, strict=True):
        for probability, concept in [(0.4, (a * np.eye(2), first)), (0.6, (3 * np.eye(2), second))]:
            combined_operator, template, _ = oracle.combine_concepts(
                [concept, (0.5 * oracle.build_smoothness(2, 1), 0)]
            )
            priors.append(
                log_weight + np.log(probability) + compute_normal_log_density(template, combined_operator)
            )
    exact = WeightedPoints((np.array(priors) + VOLUMES + log_likelihood.sum(1)).ravel())
    exact.assert_branches(post, "which", np.repeat([0, 1] * len(nodes), len(POINTS)))
    exact.assert_moments(get_draws(post), np.tile(POINTS, (len(priors), 1)))
    if is_learned:
        exact.assert_moments(get_draws(post, w), np.repeat(nodes, 2 * len(POINTS)))
    exact.assert_evidence(post)


@slow
@pytest.mark.parametrize("beta", [1, 0.5])
def test_density_with_unidentified_level_and_learned_weight_matches_quadrature(beta):
    w = cb.Param("w", dist.Uniform(0.2, 5.0))
    post = sample_converged(cb.smooth(h, 1, weight=w) & cb.observe_density(h, POSITIONS), beta=beta)
    nodes, log_weights = build_product_rule(
        build_gauss_rule(stats.uniform(0.2, 4.8), 40), (np.linspace(-15, 15, 601), np.zeros(601))
    )
    weight, difference = nodes.T
    log_weights += stats.norm.logpdf(difference, 0, (beta * weight) ** -0.5) + beta * (
        difference * POSITIONS.sum() - 6 * np.logaddexp(0, difference)
    )
    assert abs(get_draws(post).mean(-1)).max() < 1e-9
    WeightedPoints(log_weights).assert_moments(
        np.stack([get_draws(post, w), np.diff(get_draws(post))[..., 0]], -1), nodes
    )


@pytest.mark.slow
def test_bimodal_forward_model_matches_quadrature():
    model = cb.observe(cb.apply(lambda e: (e[:1] - 0.2) ** 2, h), [2.0], sd=0.3)
    post = assert_quadrature(model, stats.norm.logpdf(2, (POINTS[:, 0] - 0.2) ** 2, 0.3))
    assert 0.2 < (get_draws(post)[..., 0] > 0).mean() < 0.5


@slow
def test_nan_proposal_is_rejected_and_counted():
    lower_bound = -0.525
    post = cb.sample(
        PRIOR & cb.observe(cb.apply(lambda e: jnp.sqrt(e - lower_bound), h), [0.6, 1.0], sd=0.4),
        progress=False,
    )
    points, log_weights = build_product_rule(*[build_gauss_rule(stats.uniform(lower_bound, 7), 150)] * 2)
    log_weights = (
        log_weights
        + compute_normal_log_density(0, OPERATOR, points)
        + stats.norm.logpdf([0.6, 1.0], np.sqrt(points - lower_bound), 0.4).sum(1)
    )
    WeightedPoints(log_weights).assert_moments(get_draws(post), points)
    assert post.run.stats["nonfinite_proposals"].sum() > 0


def test_learned_sd_with_sparse_counts_matches_quadrature():
    """Few counts say little of each node, so the weight and the field form a funnel."""
    field, sd = cb.Field("h", cb.Grid(x=300)), cb.Param("sd", dist.HalfNormal(1.5))
    y, z = np.repeat([0, 1, 2, 4], [285, 11, 3, 1]), np.linspace(-8, 8, 801)
    post = sample_converged(cb.near(field, -3.5, sd=sd) & cb.observe(field, y, family="poisson"))
    nodes, log_weights = build_gauss_rule(stats.halfnorm(0, 1.5), 80, 0, 3)
    for count, multiplicity in zip(*np.unique(y, return_counts=True), strict=True):
        log_integrand = stats.norm.logpdf(z) + stats.poisson.logpmf(count, np.exp(np.outer(nodes, z) - 3.5))
        log_weights += multiplicity * special.logsumexp(log_integrand, 1, b=z[1] - z[0])
    WeightedPoints(log_weights).assert_moments(get_draws(post, sd), nodes)


@slow
@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_tomography_with_linear_operator_matches_quadrature(method):
    rows, cols = np.indices((10, 10)).reshape(2, -1)
    rays = np.vstack([np.equal.outer(np.unique(k), k) for k in (rows, cols, rows + cols, rows - cols)]) * 1.0
    scanner = LinearOperator(rays.shape, matvec=sparse.csr_array(rays).dot, rmatvec=rays.T.dot, dtype=float)
    y = rays @ (np.hypot(rows - 4, cols - 5) < 3) + np.random.default_rng(0).normal(0, 0.2, len(rays))
    image, w = cb.Field("h", cb.Grid(row=10, col=10)), cb.Param("w", dist.Uniform(0.0, 50.0))
    post = sample_converged(
        cb.smooth(image, 1, weight=w) & cb.observe(cb.matmul(scanner, image), y, sd=0.2), method=method
    )
    nodes, log_weights = build_gauss_rule(stats.uniform(0, 50), 40, 0.5, 25)
    normals = [
        oracle.compute_posterior([(a * oracle.build_smoothness((10, 10), 1), 0)], [(rays, y, 0.2)])
        for a in nodes
    ]
    exact = build_weighted_points(normals, log_weights)
    exact.assert_moments(get_draws(post, w), nodes)
    exact.assert_field(get_draws(post), normals)

"""Gaussian data and ORs that can be listed, against closed forms and quadrature."""

import itertools
import operator
from functools import reduce

import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from inference.checks import (
    WeightedPoints,
    assert_probabilities,
    build_gauss_rule,
    build_product_rule,
    build_weighted_points,
    get_draws,
    sample_converged,
)
from scipy import stats

import concept_bayes as cb
from concept_bayes.linalg import spectral

slow = pytest.mark.slow
METHODS = ["auto", pytest.param("nuts", marks=slow)]

N = 12
EYE, SMOOTHNESS = np.eye(N), oracle.build_smoothness(N, 1)
WAVE, RAMP = np.sin(np.arange(N) / 2), np.linspace(-1, 1, N)
OBSERVED = np.array([0, 1, 3, 4, 7, 8, 9, 11])
Y = (0.5 * WAVE + 0.2 * RAMP + np.random.default_rng(0).normal(0, 0.4, N))[OBSERVED]
h = cb.Field("h", cb.Grid(x=N))


def build_log_normal_param(name, median=1.0, log_sd=0.7):
    """A parameter, and a quadrature rule for its prior."""
    x, weights = np.polynomial.hermite_e.hermegauss(40)
    rule = median * np.exp(log_sd * x), np.log(weights / weights.sum())
    return cb.Param(name, dist.LogNormal(np.log(median), log_sd)), rule


@pytest.mark.parametrize(
    ("beta", "method"),
    [(1, "auto"), (0.2, "auto"), (4, "auto")]
    + [pytest.param(beta, "nuts", marks=slow) for beta in (1, 0.2, 4)],
)
def test_or_of_distant_templates_on_image_matches_closed_form(beta, method):
    image, rng, eye = cb.Field("h", cb.Grid(row=25, col=25)), np.random.default_rng(1), np.eye(625)
    is_observed = np.zeros((25, 25), bool)
    is_observed[11:13, 10:14] = True
    first, second = rng.normal(size=(2, 25, 25)) * np.where(is_observed, 0.3, 5)
    y = (first + second)[is_observed] / 2
    either = cb.either(
        {
            "a": cb.near(image, first, weight=3),
            "b": cb.near(image, second, weight=0.5) & cb.smooth(image, 1, template=second, weight=1),
        },
        name="which",
        probs=[0.3, 0.7],
    )
    post = sample_converged(either & cb.observe(image[is_observed], y, sd=0.4), beta=beta, method=method)
    concepts = [(3 * eye, first), (0.5 * eye + oracle.build_smoothness((25, 25), 1), second)]
    branches = [oracle.compute_posterior([c], [(eye[is_observed.ravel()], y, 0.4)], beta) for c in concepts]
    probabilities, mixture = oracle.compute_mixture(branches, [0.3, 0.7])
    assert 0.05 < probabilities[0] < 0.95
    assert_probabilities(post, "which", probabilities)
    oracle.assert_mean(get_draws(post), mixture.mean)
    oracle.assert_mean((get_draws(post).reshape(4, -1, 625) - mixture.mean) ** 2, mixture.sd**2)
    for label, branch in zip("ab", branches, strict=True):
        oracle.assert_moments(get_draws(post, given={"which": label}), branch)
    assert post.log_evidence == pytest.approx(mixture.log_evidence)


@pytest.mark.parametrize("method", ["auto", pytest.param("nuts", marks=slow)])
@pytest.mark.parametrize("beta", [1, pytest.param(0.5, marks=slow)])
def test_and_of_two_learned_weights_matches_quadrature(method, beta):
    (u, first), (v, second) = build_log_normal_param("u", 2), build_log_normal_param("v", 3)
    model = cb.near(h, WAVE, weight=u) & cb.smooth(h, 1, weight=v) & cb.observe(h[OBSERVED], Y, sd=0.3)
    post = sample_converged(model, method=method, beta=beta)
    nodes, log_weights = build_product_rule(first, second)
    normals = [
        oracle.compute_posterior([(a * EYE, WAVE), (b * SMOOTHNESS, 0)], [(EYE[OBSERVED], Y, 0.3)], beta)
        for a, b in nodes
    ]
    exact = build_weighted_points(normals, log_weights)
    exact.assert_moments(np.log(np.stack([get_draws(post, u), get_draws(post, v)], -1)), np.log(nodes))
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


@pytest.mark.parametrize("max_imbalance", [1e9, 3], ids=["batched", "tails by fallback"])
def test_batched_surrogate_proposals_match_quadrature(max_imbalance, monkeypatch):
    monkeypatch.setattr(spectral, "MAX_WEIGHT_IMBALANCE", max_imbalance)
    (w, first), (noise, second) = build_log_normal_param("w", 3), build_log_normal_param("noise", 0.3, 0.4)
    model = cb.smooth(h, 1, weight=w, template=WAVE) & cb.observe(h[OBSERVED], Y, sd=noise)
    post, (nodes, log_weights) = sample_converged(model, beta=0.7), build_product_rule(first, second)
    assert (post.info["plan"]["solver"], post.info["plan"]["kernels"]) == ("spectral", ["surrogate_nuts"])
    normals = [
        oracle.compute_posterior([(a * SMOOTHNESS, WAVE)], [(EYE[OBSERVED], Y, sd)], 0.7) for a, sd in nodes
    ]
    exact = build_weighted_points(normals, log_weights)
    exact.assert_moments(np.log(np.stack([get_draws(post, w), get_draws(post, noise)], -1)), np.log(nodes))
    exact.assert_field(get_draws(post), normals)


@slow
@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_branches_with_shared_weight_match_quadrature(method):
    w, (nodes, log_weights) = build_log_normal_param("w", 3, 1.0)
    either = cb.either([cb.near(h, WAVE, weight=w), cb.near(h, RAMP, weight=4 * w)], name="which")
    post = sample_converged(either & cb.observe(h[OBSERVED], Y, sd=0.3), method=method)
    normals = [
        oracle.compute_posterior([(factor * a * EYE, template)], [(EYE[OBSERVED], Y, 0.3)])
        for factor, template in [(1, WAVE), (4, RAMP)]
        for a in nodes
    ]
    exact = build_weighted_points(normals, np.tile(log_weights, 2) - np.log(2))
    exact.assert_branches(post, "which", np.repeat([0, 1], len(nodes)))
    exact.assert_moments(np.log(get_draws(post, w)), np.log(np.tile(nodes, 2)))
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


@pytest.mark.parametrize("method", METHODS)
def test_nested_ors_with_branch_specific_parameter_match_quadrature(method):
    w, (nodes, log_weights) = build_log_normal_param("w", 3)
    inner = cb.either(
        {"wave": cb.near(h, WAVE, weight=w), "ramp": cb.near(h, RAMP, weight=2)},
        name="inner",
        energies=[1, 0],
        b=0.5,
    )
    outer = cb.either({"shape": inner, "none": cb.near(h, 0, weight=2)}, name="outer", probs=[0.7, 0.3])
    post = sample_converged(
        cb.smooth(h, 1, weight=0.5) & outer & cb.observe(h[OBSERVED], Y, sd=0.4), method=method
    )
    wave = 1 / (1 + np.exp(0.5))
    normals = [
        oracle.compute_posterior([(0.5 * SMOOTHNESS, 0), (weight * EYE, template)], [(EYE[OBSERVED], Y, 0.4)])
        for a in nodes
        for weight, template in [(a, WAVE), (2, RAMP), (2, 0)]
    ]
    exact = build_weighted_points(normals, log_weights[:, None] + np.log([0.7 * wave, 0.7 * (1 - wave), 0.3]))
    leaf_probabilities = exact.weights.reshape(-1, 3).sum(0)
    assert_probabilities(post, "outer", [leaf_probabilities[:2].sum(), leaf_probabilities[2]])
    assert_probabilities(post, "inner", leaf_probabilities[:2] / leaf_probabilities[:2].sum())
    exact.assert_moments(np.log(get_draws(post, w)), np.log(np.repeat(nodes, 3)))
    absent = np.log(get_draws(post, w, given={"outer": "none"}))
    oracle.assert_mean(absent, np.log(3))
    oracle.assert_sd(absent, 0.7)
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


@slow
def test_243_configurations_with_learned_noise_match_quadrature():
    noise, rule = cb.Param("noise", dist.Uniform(0.1, 1.0)), build_gauss_rule(stats.uniform(0.1, 0.9), 16)
    parts, branches_of_part = [slice(2 * i, 2 * i + 3) for i in range(5)], [(-0.5, 4), (0, 1), (0.5, 9)]
    ors = [
        cb.either([cb.near(h[p], t, weight=w) for t, w in branches_of_part], name=f"part{i}")
        for i, p in enumerate(parts)
    ]
    post = sample_converged(
        reduce(operator.and_, ors) & cb.near(h, 0, weight=0.5) & cb.observe(h[OBSERVED], Y, sd=noise)
    )
    labels = list(itertools.product(range(3), repeat=5))
    normals = [
        oracle.compute_posterior(
            [(0.5 * EYE, 0)]
            + [
                (branches_of_part[k][1] * np.eye(3), branches_of_part[k][0], EYE[p])
                for k, p in zip(c, parts, strict=True)
            ],
            [(EYE[OBSERVED], Y, sd)],
        )
        for c in labels
        for sd in rule[0]
    ]
    exact = build_weighted_points(normals, np.tile(rule[1], 243) - np.log(243))
    for i, column in enumerate(np.repeat(labels, 16, axis=0).T):
        exact.assert_branches(post, f"part{i}", column)
    exact.assert_moments(get_draws(post, noise), np.tile(rule[0], 243))
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


def test_and_distributes_over_or():
    s, a, b = cb.smooth(h, 1, weight=2), cb.near(h, WAVE, weight=1), cb.near(h, RAMP, weight=3)
    branches = [
        oracle.compute_posterior([(2 * SMOOTHNESS, 0), c], [(EYE[OBSERVED], Y, 0.4)])
        for c in [(EYE, WAVE), (3 * EYE, RAMP)]
    ]
    probabilities, mixture = oracle.compute_mixture(branches)
    for prior in (s & (a | b), (s & a) | (s & b)):
        post = sample_converged(prior & cb.observe(h[OBSERVED], Y, sd=0.4))
        assert post.probabilities().to_numpy() == pytest.approx(probabilities)
        assert post.log_evidence == pytest.approx(mixture.log_evidence)
        oracle.assert_moments(get_draws(post), mixture)


@slow
@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_zero_sum_field_with_learned_weight_matches_quadrature(method):
    zero_sum_field, (w, (nodes, log_weights)) = (
        cb.Field("h", cb.Grid(x=N), sum_to_zero=True),
        build_log_normal_param("w", 3),
    )
    post = sample_converged(
        cb.smooth(zero_sum_field, 1, weight=w) & cb.observe(zero_sum_field[OBSERVED], Y + 0.3, sd=0.3),
        method=method,
    )
    normals = [
        oracle.compute_posterior([(a * SMOOTHNESS, 0)], [(EYE[OBSERVED], Y + 0.3, 0.3)], 1, np.ones((1, N)))
        for a in nodes
    ]
    exact = build_weighted_points(normals, log_weights)
    assert abs(get_draws(post).sum(-1)).max() < 1e-9
    exact.assert_moments(np.log(get_draws(post, w)), np.log(nodes))
    exact.assert_field(get_draws(post), normals)
    exact.assert_evidence(post)


def test_cubic_spline_on_50000_nodes_matches_continuum():
    rng, weight, sd = np.random.default_rng(2), 0.01, 0.2
    x, new = np.sort(rng.uniform(size=30)), np.linspace(0, 1, 21)
    y, curve = np.sin(6 * x) + rng.normal(0, sd, 30), cb.Field("h", cb.Grid(x=(0, 1, 50_000)))
    post = sample_converged(
        cb.smooth(curve, weight=weight) & cb.observe(curve.at(x=x), y, sd=sd), num_samples=200
    )

    # The continuum prior is a twice-integrated white noise, plus a line with a flat prior.
    points = np.concatenate([x, new])
    low, high = np.minimum.outer(points, points), np.maximum.outer(points, points)
    covariance, line = low**2 * (3 * high - low) / 6 / weight, np.vander(points, 2)
    system = np.block(
        [[covariance[:30, :30] + sd**2 * np.eye(30), line[:30]], [line[:30].T, np.zeros((2, 2))]]
    )
    rhs = np.vstack([covariance[:30, 30:], line[30:].T])
    gain = np.linalg.solve(system, rhs)
    exact = oracle.Normal(y @ gain[:30], covariance[30:, 30:] - rhs.T @ gain, np.nan)
    oracle.assert_moments(get_draws(post, curve.at(x=new)), exact)


def test_sample_prior_matches_prior_of_branches_parameters_and_fields():
    w, (nodes, log_weights) = build_log_normal_param("w", 3, 0.4)
    either = cb.either([cb.near(h, WAVE, weight=w), cb.near(h, RAMP, weight=2)], name="which", probs=[1, 3])
    post = cb.sample_prior(cb.smooth(h, 1, weight=1) & either, beta=2, progress=False)
    normals = [
        oracle.compute_posterior([(SMOOTHNESS, 0), c], beta=2)
        for a in nodes
        for c in [(a * EYE, WAVE), (2 * EYE, RAMP)]
    ]
    exact = build_weighted_points(normals, log_weights[:, None] + np.log([0.25, 0.75]))
    assert post.diagnose().ok
    assert_probabilities(post, "which", [0.25, 0.75])
    exact.assert_moments(np.log(get_draws(post, w)), np.log(np.repeat(nodes, 2)))
    exact.assert_field(get_draws(post), normals)


def test_keep_changes_neither_draws_nor_moments():
    model = cb.near(h, WAVE, weight=build_log_normal_param("w")[0]) & cb.observe(h[OBSERVED], Y, sd=0.3)
    full, thinned = sample_converged(model), sample_converged(model, keep=200)
    np.testing.assert_array_equal(get_draws(thinned), get_draws(full)[:, 4::5])
    assert thinned.summary().equals(full.summary())
    np.testing.assert_allclose(thinned.table(h)["mean"], get_draws(full).mean((0, 1)))
    np.testing.assert_allclose(thinned.table(h)["sd"], get_draws(full).std((0, 1), ddof=1))


def test_log_evidence_rejects_improper_prior():
    post = sample_converged(cb.smooth(h, 1, weight=1) & cb.observe(h[OBSERVED], Y, sd=0.3))
    with pytest.raises(ValueError, match="flat"):
        _ = post.log_evidence


@slow
def test_learned_weight_and_noise_on_sparse_image_match_quadrature():
    """The image is fully observed, so cosines diagonalise the posterior."""
    rng, n = np.random.default_rng(3), 72
    eigenvalues, eigenvectors = np.linalg.eigh(oracle.build_smoothness(n, 1))
    spectrum = np.add.outer(eigenvalues, eigenvalues).ravel()[1:]
    b = rng.normal(size=n * n - 1) * np.sqrt(1 / (4 * spectrum) + 0.3**2)
    y = eigenvectors @ np.append(20.0, b).reshape(n, n) @ eigenvectors.T
    image = cb.Field("h", cb.Grid(row=n, col=n))
    w, noise = cb.Param("w", dist.Uniform(0.0, 50.0)), cb.Param("noise", dist.HalfNormal(1.0))
    post = sample_converged(cb.smooth(image, 1, weight=w) & cb.observe(image, y, sd=noise), keep=200)
    nodes, log_weights = build_product_rule(
        build_gauss_rule(stats.uniform(0, 50), 50, 2.5, 6.5),
        build_gauss_rule(stats.halfnorm(), 50, 0.24, 0.36),
    )
    log_weights += [stats.norm.logpdf(b, 0, np.sqrt(1 / (a * spectrum) + sd**2)).sum() for a, sd in nodes]
    WeightedPoints(log_weights).assert_moments(
        np.stack([get_draws(post, w), get_draws(post, noise)], -1), nodes
    )

import exact_gaussians
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from exact_gaussians import evaluate_once
from scipy import special, stats

import concept_bayes as cb

H = cb.Field("h", cb.Grid(x=(0, 2, 5)))
ETA, SIZES = np.array([-1.0, 0.3, 2, -0.2, 6]), np.array([4.0, 2, 7, 1, 500])
REAL, COUNTS, BINARY = (
    np.array([0.5, np.nan, -3, 0, 9]),
    np.array([0, np.nan, 7, 1, 420]),
    np.array([0, np.nan, 1, 1, 0]),
)
MEANS = SIZES * np.exp(ETA)

CASES = {
    "gaussian": (REAL, {"sd": SIZES}, stats.norm(ETA, SIZES).logpdf),
    "student_t": (REAL, {"sd": 0.5, "df": 3.5}, stats.t(3.5, ETA, 0.5).logpdf),
    "poisson": (COUNTS, {"exposure": SIZES}, stats.poisson(MEANS).logpmf),
    "negative_binomial": (
        COUNTS,
        {"exposure": SIZES, "concentration": 2.5},
        stats.nbinom(2.5, 2.5 / (2.5 + MEANS)).logpmf,
    ),
    "binomial": (COUNTS, {"trials": SIZES}, stats.binom(SIZES, special.expit(ETA)).logpmf),
    "bernoulli": (BINARY, {}, stats.bernoulli(special.expit(ETA)).logpmf),
    lambda eta: dist.Laplace(eta, 2.0): (REAL, {}, stats.laplace(ETA, 2).logpdf),
}


def evaluate_log_likelihood(data, **values):
    return evaluate_once(data.log_likelihood, {"h": ETA} | values)


@pytest.mark.parametrize("family", CASES)
def test_family_matches_scipy_and_drops_missing_values(family):
    y, arguments, expected = CASES[family]
    actual = evaluate_log_likelihood(cb.observe(H, y, family=family, **arguments))
    np.testing.assert_allclose(actual, expected(y)[~np.isnan(y)], rtol=1e-7)


def test_poisson_constant_includes_learned_exposure():
    data = cb.observe(H, COUNTS, family="poisson", exposure=cb.Param("rate", dist.HalfNormal()) * SIZES)
    expected = np.delete(stats.poisson(0.5 * MEANS).logpmf(COUNTS), 1)
    np.testing.assert_allclose(evaluate_log_likelihood(data, rate=0.5), expected)


def test_negative_binomial_coefficients_include_learned_concentration():
    counts, concentration = np.array([3, 0, 3, 420, 0]), cb.Param("k", dist.HalfNormal())
    data = cb.observe(H, counts, family="negative_binomial", exposure=SIZES, concentration=concentration)
    expected = stats.nbinom(0.7, 0.7 / (0.7 + MEANS)).logpmf(counts)
    np.testing.assert_allclose(evaluate_log_likelihood(data, k=0.7), expected)


def test_zero_exposure_or_trials_gives_zero_log_likelihood():
    for arguments in (
        {"family": "poisson", "exposure": np.zeros(5)},
        {"family": "binomial", "trials": np.zeros(5)},
    ):
        np.testing.assert_allclose(
            evaluate_log_likelihood(cb.observe(H, np.zeros(5), **arguments)), 0, atol=1e-200
        )


def test_gaussian_sd_may_depend_on_field():
    s = cb.Field("s", H.domain)
    actual = evaluate_log_likelihood(cb.observe(H, REAL, sd=cb.apply(jnp.exp, s)), s=np.log(SIZES))
    np.testing.assert_allclose(actual, np.delete(stats.norm(ETA, SIZES).logpdf(REAL), 1))


@pytest.mark.parametrize(
    "family", [lambda mean, sd: dist.Normal(mean, sd), lambda inputs: dist.Normal(*inputs)]
)
def test_custom_family_accepts_tuple_of_predictors(family):
    data = cb.observe((H, cb.Param("sd", dist.HalfNormal())), REAL, family=family)
    np.testing.assert_allclose(
        evaluate_log_likelihood(data, sd=2), np.delete(stats.norm(ETA, 2).logpdf(REAL), 1)
    )


def test_custom_family_accepts_counts():
    data = cb.observe(H, COUNTS, family=lambda eta: dist.ZeroInflatedPoisson(0.2, jnp.exp(eta)))
    expected = np.log(0.2 * (COUNTS == 0) + 0.8 * stats.poisson(np.exp(ETA)).pmf(COUNTS))
    np.testing.assert_allclose(evaluate_log_likelihood(data), np.delete(expected, 1))


def test_custom_categorical_family_accepts_class_indices():
    data = cb.observe(H, BINARY, family=lambda eta: dist.Categorical(logits=jnp.stack([0 * eta, eta], -1)))
    np.testing.assert_allclose(
        evaluate_log_likelihood(data), np.delete(stats.bernoulli(special.expit(ETA)).logpmf(BINARY), 1)
    )


def test_categorical_takes_labels_from_axis_or_dict():
    scores, y = np.column_stack([ETA, 0 * ETA, -2 * ETA]), ["c", None, "a", "b", "c"]
    expected = special.log_softmax(scores, axis=1)[[0, 2, 3, 4], [2, 0, 1, 2]]
    field = cb.Field("h", cb.Grid(x=5, kind=["a", "b", "c"]))
    np.testing.assert_allclose(
        evaluate_log_likelihood(cb.observe(field, y, family="categorical"), h=scores), expected
    )
    named = cb.observe({"a": H, "b": 0, "c": -2 * H}, y, family="categorical")
    np.testing.assert_allclose(evaluate_log_likelihood(named), expected)


def test_point_process_log_likelihoods_match_trapezoid_rule():
    x, nodes = np.array([0.1, 1.3, 2]), np.linspace(0, 2, 5)
    log_intensities, total = np.interp(x, nodes, ETA), np.trapezoid(np.exp(ETA), nodes)
    np.testing.assert_allclose(
        evaluate_log_likelihood(cb.observe_density(H, x)), log_intensities - np.log(total)
    )
    assert evaluate_log_likelihood(cb.observe_points(H, x)).sum() == pytest.approx(
        log_intensities.sum() - total
    )


def test_replicates_with_fixed_sd_equal_their_mean():
    y, prior = np.array([1.0, 2, 6, 3]), cb.smooth(H, 1, sd=1)
    repeated = exact_gaussians.compute_posterior(prior & cb.observe(H.at(x=[0.7] * 4), y, sd=1))
    once = exact_gaussians.compute_posterior(prior & cb.observe(H.at(x=0.7), y.mean(), sd=0.5))
    exact_gaussians.assert_same_normal(repeated._replace(log_evidence=0), once._replace(log_evidence=0))

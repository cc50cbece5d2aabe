"""Leave-one-out against refitting in dense NumPy, and against quadrature."""

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import concept_bayes as cb
from concept_bayes.results import gaussian_loo


def sample_posterior(model, **options):
    return cb.sample(model, seed=0, progress=False, **{"num_samples": 100, **options})


def refit_without_row(operator, rows, y, noise, i):
    """The mean and the sd of y[i] given all the others."""
    is_retained = np.arange(len(y)) != i
    precision = operator + rows[is_retained].T @ (rows[is_retained] / noise[is_retained, None] ** 2)
    mean = np.linalg.solve(precision, rows[is_retained].T @ (y[is_retained] / noise[is_retained] ** 2))
    return rows[i] @ mean, np.sqrt(rows[i] @ np.linalg.solve(precision, rows[i]) + noise[i] ** 2)


@pytest.mark.parametrize(("size", "beta"), [(30, 1.0), (30, 2.5), (700, 1.0)])
def test_loo_closed_form_equals_refitting(size, beta):
    rng = np.random.default_rng(0)
    nodes, y, noise = rng.choice(size, 12, replace=False), rng.normal(size=12), rng.uniform(0.2, 1, 12)
    h = cb.Field("h", cb.Grid(x=size))
    data = cb.observe(h[np.append(3, nodes)], np.append(np.nan, y), sd=np.append(1, noise))
    result = sample_posterior(cb.smooth(h, order=1, weight=4) & data, beta=beta).loo()
    differences = np.diff(np.eye(size), axis=0)
    operator, rows = 4 * beta * differences.T @ differences, np.eye(size)[nodes]
    mean, sd = np.transpose(
        [refit_without_row(operator, rows, y, noise / np.sqrt(beta), i) for i in range(12)]
    )
    np.testing.assert_allclose(result.predictions[["mean", "sd"]].T, [mean, sd], atol=1e-8)
    np.testing.assert_allclose(result.predictions["pit"], stats.norm.cdf(y, mean, sd), atol=1e-8)
    np.testing.assert_allclose(result.elpd_i, stats.norm.logpdf(y, mean, sd), atol=1e-8)
    assert isinstance(result, az.ELPDData) and result.method == "exact"
    assert list(result.predictions.index) == list(range(1, 13))


def compute_log_marginal(y, mean, covariance, without=None):
    is_retained = np.arange(len(y)) != without
    return stats.multivariate_normal.logpdf(
        y[is_retained], mean[is_retained], covariance[np.ix_(is_retained, is_retained)]
    )


def compute_mixture_loo(y, components):
    """log p(y) − log p(y without i), for a mixture of (log weight, mean, covariance)."""
    totals = [
        logsumexp(
            [
                log_weight + compute_log_marginal(y, mean, covariance, i)
                for log_weight, mean, covariance in components
            ]
        )
        for i in (None, *range(len(y)))
    ]
    return totals[0] - np.array(totals[1:])


def test_loo_closed_form_mixes_over_unvisited_branch():
    x, y = np.arange(6.0), np.array([0.1, -0.2, 0.0, 0.2, 0.1, 9.0])
    h, kernel = cb.Field("h", cb.Grid(x=6)), np.exp(-0.5 * np.subtract.outer(x, x) ** 2 / 4)
    branches = {"narrow": cb.near(h, 0, sd=0.2), "wide": cb.concept(h, 1, covariance=25 * kernel + np.eye(6))}
    post = sample_posterior(cb.either(branches, name="kind", probs=[3, 1]) & cb.observe(h, y, sd=0.3))
    narrow, wide = (np.log(3), np.zeros(6), 0.13 * np.eye(6)), (0, np.ones(6), 25 * kernel + 1.09 * np.eye(6))
    assert post.probabilities("kind")["narrow"] < 1e-50
    np.testing.assert_allclose(post.loo().elpd_i, compute_mixture_loo(y, [narrow, wide]), atol=1e-7)


def test_loo_with_learned_noise_matches_quadrature():
    rng = np.random.default_rng(1)
    x = np.arange(25.0)
    kernel = np.exp(-np.abs(np.subtract.outer(x, x)) / 5)
    y = np.linalg.cholesky(kernel + 0.25 * np.eye(25)) @ rng.normal(size=25)
    h, noise = cb.Field("h", cb.Grid(x=25)), cb.Param("noise", dist.LogNormal(-0.7, 0.5))
    post = sample_posterior(cb.concept(h, covariance=kernel) & cb.observe(h, y, sd=noise), num_samples=500)
    grid = np.linspace(-3.2, 1.8, 60)
    components = [(stats.norm.logpdf(s, -0.7, 0.5), 0 * y, kernel + np.exp(2 * s) * np.eye(25)) for s in grid]
    weights = np.exp(
        [
            log_weight + compute_log_marginal(y, mean, covariance)
            for log_weight, mean, covariance in components
        ]
    )
    weights, exact = weights / weights.sum(), compute_mixture_loo(y, components)
    ratios = np.exp(exact - np.array([compute_mixture_loo(y, [component]) for component in components]))
    errors = np.sqrt(weights @ (ratios - 1) ** 2 / 400)  # of the log of a mean of weights, at an ESS of 400
    assert (np.abs(post.loo().elpd_i - exact) < 4 * errors).all()


def test_loo_probed_variances_are_within_stated_error():
    rng = np.random.default_rng(2)
    h = cb.Field("h", cb.Grid(row=40, col=40))
    post = sample_posterior(
        cb.smooth(h, order=1, weight=1) & cb.observe(h, rng.normal(size=(40, 40)), sd=0.7)
    )
    differences = np.diff(np.eye(40), axis=0)
    laplacian = differences.T @ differences
    precision = np.kron(laplacian, np.eye(40)) + np.kron(np.eye(40), laplacian) + np.eye(1600) / 0.49
    variance = 0.49 / (1 - np.diag(np.linalg.inv(precision)) / 0.49)
    np.testing.assert_allclose(post.loo().predictions["sd"] ** 2, variance, rtol=1e-8)
    probed = post.loo(seconds=1e-3)
    stated_error = float(probed.method.split()[-1].rstrip("%")) / 100
    assert 0 < np.std(probed.predictions["sd"] ** 2 / variance) < stated_error < 0.05


def test_loo_psis_matches_quadrature_for_counts_and_warns_on_high_pareto_k():
    y = np.array([3, 5, 4, 2, 6, 4, 3, 5])
    h = cb.Field("h", cb.Labels(["rate"]))
    post = sample_posterior(cb.near(h, 1, sd=1) & cb.observe(h[0], y, family="poisson"), num_samples=500)
    grid = np.linspace(-1, 3, 400)
    log_likelihoods = stats.poisson.logpmf(y, np.exp(grid)[:, None])
    joint = stats.norm.logpdf(grid, 1) + log_likelihoods.sum(1)
    exact = logsumexp(joint) - logsumexp(joint[:, None] - log_likelihoods, axis=0)
    errors = np.sqrt(np.exp(joint - logsumexp(joint)) @ (np.exp(exact - log_likelihoods) - 1) ** 2 / 400)
    assert (np.abs(post.loo().elpd_i - exact) < 4 * errors).all()
    per_row_field = cb.Field("h", cb.Grid(x=8))
    post = sample_posterior(
        cb.near(per_row_field, 1, sd=5) & cb.observe(per_row_field, 9 * y, family="poisson")
    )
    with pytest.warns(UserWarning, match="Pareto k"):
        assert post.loo().warning


def test_loo_skips_and_names_value_that_alone_identifies_null_direction():
    h = cb.Field("h", cb.Labels(["a", "b"]))
    post = sample_posterior(cb.observe(h[[0, 0, 1]], [1.0, 2.0, 5.0], sd=1))
    with pytest.warns(UserWarning, match="Rows 2 of 'obs' cannot be predicted"):
        assert post.loo().predictions["mean"].tolist() == pytest.approx([2, 1])


def test_loo_requires_name_for_several_data_sets_and_works_with_compare():
    h, y = cb.Field("h", cb.Grid(x=12)), np.sin(np.arange(12) / 2)
    data = cb.observe(h, y, sd=0.1) & cb.observe(h[:2], y[:2], sd=1, name="more")
    good, poor = (
        sample_posterior(cb.smooth(h, weight=20) & data),
        sample_posterior(cb.near(h, 0, sd=1) & data),
    )
    with pytest.raises(ValueError, match="Name one"):
        good.loo()
    assert az.compare({"poor": poor.loo("obs"), "good": good.loo("obs")}).index[0] == "good"


@pytest.mark.parametrize(("columns", "max_rmse"), [(None, 0.40), (["root"], 0.385)])
def test_loo_rmse_of_meuse_log_zinc_matches_kriging(shared_data, columns, max_rmse):
    table = pd.read_csv(shared_data("meuse") / "meuse.csv").assign(root=lambda frame: np.sqrt(frame["dist"]))
    h = cb.Field("h", cb.Points(table[["x", "y"]]))
    e = h if columns is None else h + cb.linear(table, columns)
    result = sample_posterior(cb.matern(h) & cb.observe(e, np.log(table["zinc"])), num_samples=250).loo()
    assert result.rmse <= max_rmse


def test_loo_is_independent_of_block_size(monkeypatch):
    h = cb.Field("h", cb.Grid(x=9))
    post = sample_posterior(cb.smooth(h, sd=1) & cb.observe(h, np.sin(np.arange(9)), sd=1))
    expected = post.loo().predictions
    monkeypatch.setattr("concept_bayes.results.loo._BLOCK_SIZE", 2)
    pd.testing.assert_frame_equal(post.loo().predictions, expected)


def test_loo_is_exact_from_few_probes_for_block_diagonal_covariance(monkeypatch):
    rng, probe_counts, probe_leverage = np.random.default_rng(3), [], gaussian_loo._probe_leverage  # noqa: SLF001
    monkeypatch.setattr(
        gaussian_loo, "_probe_leverage", lambda *args: probe_counts.append(args[-1]) or probe_leverage(*args)
    )
    h, members = cb.Field("h", cb.Labels(range(700))), rng.integers(700, size=2000)
    result = sample_posterior(cb.near(h, 0, sd=1) & cb.observe(h[members], rng.normal(size=2000), sd=1)).loo()
    np.testing.assert_allclose(
        result.predictions["sd"] ** 2, 1 + 1 / np.bincount(members)[members], rtol=1e-9
    )
    assert result.method == "exact" and sum(probe_counts) < 200

"""``method="laplace"`` against quadrature, its check, and its labels."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from runs import build_exact_model, build_learned_noise_model
from scipy import special, stats

import concept_bayes as cb

TOLERANCE = 0.15  # in posterior sds: the accuracy that a passed diagnosis states
COUNTS = np.array([3, 9, 14, 6, 25, 11])


def sample(model, **settings):
    return cb.sample(model, method="laplace", progress=False, **settings)


def assert_moments(draws, values, weights):
    mean = np.average(values, weights=weights)
    sd = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    assert abs(draws.mean() - mean) < TOLERANCE * sd
    assert abs(draws.std() - sd) < TOLERANCE * sd


def integrate_counts(counts, level, log_sds):
    """On a grid of (log sd, h), the density of each count's h; and the likelihood of each log sd."""
    grid = np.linspace(-8, 8, 1601)
    priors = stats.norm.pdf(grid, level, np.exp(log_sds)[:, None])
    likelihoods = stats.poisson.pmf(counts[:, None], np.exp(grid))
    log_marginals = np.log(priors @ likelihoods.T).sum(1)
    first = priors * likelihoods[0]
    return grid, first / first.sum(1, keepdims=True), log_marginals


def build_count_prior(h, level, name="sd"):
    return cb.near(h, level, sd=cb.Param(name, dist.LogNormal(-0.5, 0.5)))


@pytest.fixture(scope="module")
def count_posterior():
    h = cb.Field("h", cb.Grid(x=len(COUNTS)))
    return sample(build_count_prior(h, 2) & cb.observe(h, COUNTS, family="poisson"))


def test_counts_with_learned_sd_match_quadrature(count_posterior):
    log_sds, run = np.linspace(-3, 2, 201), count_posterior.run
    grid, first, log_marginals = integrate_counts(COUNTS, 2, log_sds)
    weights = special.softmax(log_marginals + stats.norm.logpdf(log_sds, -0.5, 0.5))
    assert_moments(np.log(run.params["sd"]), log_sds, weights)
    assert_moments(run.fields["h"][..., 0], grid, weights @ first)
    assert len(np.unique(run.params["sd"])) == run.params["sd"].size
    assert count_posterior.diagnose().ok
    assert count_posterior.diagnose().figures["pareto_k"] < 0.7


@pytest.mark.slow
def test_many_small_counts_match_quadrature_and_are_not_vouched_for():
    rng, log_sds = np.random.default_rng(0), np.linspace(-1, 1, 401)
    counts, h = rng.poisson(np.exp(rng.normal(size=1500))), cb.Field("h", cb.Grid(x=1500))
    post = sample(build_count_prior(h, 0) & cb.observe(h, counts, family="poisson"))
    weights = special.softmax(integrate_counts(counts, 0, log_sds)[2] + stats.norm.logpdf(log_sds, -0.5, 0.5))
    assert_moments(np.log(post.run.params["sd"]), log_sds, weights)
    assert [problem.check for problem in post.diagnose().problems] == ["pareto_k"]


def test_branch_probabilities_match_quadrature():
    h = cb.Field("h", cb.Grid(x=len(COUNTS)))
    prior = cb.either({"low": cb.near(h, 1.8, sd=0.6), "high": cb.near(h, 2.5, sd=0.6)}, name="level")
    post = sample(prior & cb.observe(h, COUNTS, family="poisson"))
    expected = special.softmax([integrate_counts(COUNTS, level, np.log([0.6]))[2][0] for level in (1.8, 2.5)])
    np.testing.assert_allclose(post.probabilities("level"), expected, atol=0.02)
    assert not post.info["exact_probabilities"]


def test_poor_approximation_fails_diagnosis():
    h, grid = cb.Field("h", cb.Grid(x=1)), np.linspace(-60, 10, 7001)
    post = sample(cb.near(h, 0, sd=10) & cb.observe(h, [0], family="poisson"))
    with pytest.raises(AssertionError):
        assert_moments(post.run.fields["h"], grid, stats.norm.pdf(grid, 0, 10) * np.exp(-np.exp(grid)))
    assert {problem.check for problem in post.diagnose().problems} & {"pareto_k", "approximation"}


@pytest.mark.parametrize("build", [build_exact_model, build_learned_noise_model])
def test_gaussian_data_match_exact_run(build):
    post, exact = sample(build()), cb.sample(build(), progress=False).run
    for name, draws in (post.run.params | post.run.fields).items():
        expected = (exact.params | exact.fields)[name]
        assert np.all(np.abs(draws.mean((0, 1)) - expected.mean((0, 1))) < TOLERANCE * expected.std((0, 1)))
    assert post.diagnose().ok


@pytest.mark.slow
def test_learned_kernel_predicts_as_exact_run():
    x = np.linspace(0, 1, 25)
    h = cb.Field("h", cb.Points(x=x))
    prior = cb.rbf(h, length=cb.Param("length", dist.LogNormal(-1.0, 0.5)), sd=1)
    model = prior & cb.observe(h, np.sin(5 * x), sd=0.2)
    table, expected = (
        post.table(h.at(x=[0.51, 1.2])) for post in (sample(model), cb.sample(model, progress=False))
    )
    for column in ("mean", "sd"):
        assert (abs(table[column] - expected[column]) < TOLERANCE * expected["sd"]).all()


def test_outputs_are_labeled_after_save_and_load(count_posterior, tmp_path):
    post = cb.load(count_posterior.save(tmp_path / "post.nc"))
    assert post.info["approximate"] and post.info["method"] == "laplace"
    assert post.diagnose().figures == count_posterior.diagnose().figures
    for text in (
        repr(post),
        post._repr_html_(),
        repr(post.diagnose()),
        repr(post.summary()),
        repr(post.table()),
    ):
        assert "approximate" in text.lower() and "exact and independent" not in text
    for output in (post.summary(), post.table(), post.draws(), post.idata, post.idata["posterior"]):
        assert "laplace" in output.attrs["approximation"]
    for path in post.export(tmp_path / "tables"):
        assert set(pd.read_csv(path)["approximation"]) == {"laplace"}


@pytest.mark.slow
def test_figure_and_report_are_labeled(count_posterior, tmp_path):
    assert "Approximate" in count_posterior.plot().subfigs[-1].texts[0].get_text()
    assert "The approximate posterior of h" in count_posterior.report(tmp_path / "report.html").read_text(
        "utf-8"
    )


def test_unsupported_model_is_rejected_with_remedy():
    h = cb.Field("h", cb.Grid(x=30))
    model = cb.near(h, 0, sd=1) & cb.observe(h, np.zeros(30), sd=1)
    with pytest.raises(ValueError, match="needs a direct solver"):
        sample(model, plan={"solver": "cg"})
    with pytest.raises(ValueError, match="at most 24 values of parameters"):
        sample(model & cb.near(h, cb.Param("t", dist.Normal(np.zeros(30), 1)), sd=1))
    for index in range(9):
        model &= cb.near(h[index], 0, sd=1) | cb.near(h[index], 1, sd=1)
    with pytest.raises(ValueError, match="Use fewer ORs"):
        sample(model)

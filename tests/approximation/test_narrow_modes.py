"""Periods and positions against quadrature, the report of an incomplete search, and the user's starting points."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import softmax

import concept_bayes as cb
from concept_bayes.approximation.mode_fit import ModeFitter
from concept_bayes.approximation.narrow_modes import NarrowModeSearch
from concept_bayes.approximation.pilot import fit_pilot
from concept_bayes.approximation.target import Target
from concept_bayes.lowering.lower import lower_model

SIZE = 30
h = cb.Field("h", cb.Grid(x=SIZE))
period = cb.Param("period", dist.LogNormal(1, 0.5))


def compute_wave(period, times, xp=jnp):
    return xp.sin(2 * np.pi * times / period)


def compute_bump(position, times, xp=jnp):
    return 3 * xp.exp(-0.5 * ((times - position) / 0.1) ** 2)


def build_model(template, param, true_value, seed, duration):
    """The model, and the log likelihood as a function of a column of parameter values."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, duration, SIZE))
    y = template(true_value, times, np) + 0.5 * rng.normal(size=SIZE)
    model = cb.near(h, cb.apply(template, param, times), sd=0.3) & cb.observe(h, y, sd=0.4)
    return model, lambda values: -2 * ((y - template(values, times, np)) ** 2).sum(1)


def fit_period(duration, max_factorizations=None, init=()):
    target = Target(lower_model(build_model(compute_wave, period, 3.1, 0, duration)[0]), 1.0, 0, 1, init=init)
    modes = fit_pilot(ModeFitter(target, False, True, max_factorizations))[0][0].laplace_approximations
    return np.exp(modes[0].center[0]), target.search_problems


def test_search_finds_a_narrow_period():
    assert fit_period(500) == (pytest.approx(3.1, abs=0.004), [])


def test_search_reports_a_resolution_beyond_its_budget_and_starts_from_init():
    center, problems = fit_period(1e5, 4000, [{"period": 3.1}])
    assert center == pytest.approx(3.1, abs=2e-5)
    assert [problem[2] for problem in problems] == ["Parameter 'period'"]


def test_init_in_a_minor_mode_does_not_hide_the_dominant_one():
    assert fit_period(100, init=[{"period": 7.0}])[0] == pytest.approx(3.1, abs=0.02)


@pytest.mark.parametrize(
    ("values", "message"),
    [({"perod": 3}, "Did you mean 'period'"), ({"period": -1}, "support"), ({"period": [1, 2]}, "shape")],
)
def test_invalid_init_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        fit_period(100, init=[values])


def test_joint_scan_finds_a_position_in_two_dimensions():
    rows, columns = np.indices((24, 24)).reshape(2, -1)
    image, center = cb.Field("image", cb.Grid(x=24**2)), cb.Param("center", dist.Uniform(np.zeros(2), 23.0))

    def compute_blob(center, xp=jnp):
        return 4 * xp.exp(-((rows - center[0]) ** 2 + (columns - center[1]) ** 2) / 0.5)

    y = compute_blob([5.2, 17.1], np) + 0.3 * np.random.default_rng(0).normal(size=24**2)
    model = cb.near(image, cb.apply(compute_blob, center), sd=0.2) & cb.observe(image, y, sd=0.3)
    target = Target(lower_model(model), 1.0, 0, 1)
    theta = fit_pilot(ModeFitter(target, False, True))[0][0].laplace_approximations[0].center
    np.testing.assert_allclose(
        target.evaluate_parameters(theta).term_values.params["center"], [5.2, 17.1], atol=0.4
    )
    assert not target.search_problems


def test_unresolved_search_fails_the_diagnosis_after_saving(monkeypatch, tmp_path):
    run_scans = NarrowModeSearch.run_scans
    monkeypatch.setattr(NarrowModeSearch, "run_scans", lambda search, _: run_scans(search, 1000))
    model = build_model(compute_wave, period, 3.1, 0, 1e5)[0]
    post = cb.sample(model, init={period: 3.1}, num_samples=10, num_chains=1, progress=False)
    assert np.abs(post.draws("period").values - 3.1).max() < 1e-4
    post.save(tmp_path / "run.nc")
    problems = cb.load(tmp_path / "run.nc").diagnose().problems
    assert any(problem.check == "search" and "needs a finer search" in problem.what for problem in problems)


@pytest.mark.parametrize("method", ["auto", pytest.param("nuts", marks=pytest.mark.slow)])
def test_chains_find_and_report_a_mode_that_the_pilot_fit_missed(monkeypatch, method):
    """The pilot fit is restricted to the local mode at the median of the prior."""
    monkeypatch.setattr(ModeFitter, "_draw_starts", lambda _, count: np.ones((count, 1)))
    monkeypatch.setattr(NarrowModeSearch, "run_scans", lambda *_: None)
    model = build_model(compute_wave, period, 1.7, 0, 30)[0]
    post = cb.sample(model, method=method, num_samples=10, num_chains=2, progress=False)
    assert np.abs(post.draws("period").values - 1.7).max() < 0.05
    assert any("pilot fit missed" in problem.what for problem in post.diagnose().problems)


def test_search_finds_both_orders_of_two_periods_with_learned_noise():
    rng, other = np.random.default_rng(0), cb.Param("other", dist.LogNormal(1, 0.5))
    times = rng.uniform(0, 40, SIZE)
    y = compute_wave(1.7, times, np) + compute_wave(4.3, times, np) + 0.3 * rng.normal(size=SIZE)
    template = cb.apply(compute_wave, period, times) + cb.apply(compute_wave, other, times)
    target = Target(lower_model(cb.near(h, template, sd=0.1) & cb.observe(h, y)), 1.0, 0, 1)
    modes = fit_pilot(ModeFitter(target, False, True))[0][0].laplace_approximations
    periods = [target.evaluate_parameters(mode.center).term_values.params["period"] for mode in modes[:2]]
    assert sorted(periods) == pytest.approx([1.7, 4.3], rel=0.02)
    assert not target.search_problems


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["period", "position"])
def test_no_run_is_wrong_and_passes_the_diagnosis(kind):
    template, param, prior, duration = {
        "period": (compute_wave, period, stats.lognorm(0.5, scale=np.e), 100),
        "position": (compute_bump, cb.Param("position", dist.Uniform(0.0, 8.0)), stats.uniform(0, 8), 8),
    }[kind]
    nodes, pass_count = prior.ppf((np.arange(100_000) + 0.5) / 100_000), 0
    for seed in range(20):
        model, compute_log_likelihood = build_model(
            template, param, prior.rvs(random_state=seed), seed, duration
        )
        post = cb.sample(model, num_samples=300, seed=seed, progress=False)
        if post.diagnose().ok:
            pass_count += 1
            cdf = np.cumsum(softmax(compute_log_likelihood(nodes[:, None])))
            ranks = np.interp(post.draws(kind).values.ravel(), nodes, cdf)
            # The Kolmogorov distance exceeds this with probability 1e-4 at the least effective size that passes.
            assert stats.kstest(ranks, "uniform").statistic < stats.kstwo(400).isf(1e-4), seed
    assert pass_count > 10

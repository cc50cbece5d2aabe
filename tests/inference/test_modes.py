"""`modes`, against closed forms and the gradient of the energy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from scipy import optimize
from scipy.special import expit

import concept_bayes as cb

SCALAR = cb.Field("h", cb.Grid(x=1))
RNG = np.random.default_rng(4)


def build_two_branch_model(y=0.1):
    branches = {"low": cb.near(SCALAR, -1, weight=1), "high": cb.near(SCALAR, 1, weight=1)}
    return cb.either(branches, name="side") & cb.observe(SCALAR, [y], sd=1)


def get_scalar_values(minima):
    return [mode.values["h"].item() for mode in minima]


def assert_stationary(model, minima, beta=1.0, params=None, tolerance=1e-7):
    with jax.enable_x64(True):
        compute_energy_and_gradient = jax.jit(
            jax.value_and_grad(lambda values: model.energy(values, beta, params))
        )
        for mode in minima:
            energy, gradients = compute_energy_and_gradient(mode.values)
            assert float(energy) == pytest.approx(mode.energy)
            for name, gradient in gradients.items():
                projected = gradient - gradient.mean() * model.fields[name].sum_to_zero
                assert np.abs(projected).max() < tolerance
    assert [mode.energy for mode in minima] == sorted(mode.energy for mode in minima)


def test_modes_solve_the_mean_field_equation():
    minima = cb.modes(build_two_branch_model(), beta=4)
    assert get_scalar_values(minima) == pytest.approx([0.5365, -0.4151], abs=5e-5)
    assert_stationary(build_two_branch_model(), minima, 4, tolerance=1e-10)
    for mode, x in zip(minima, get_scalar_values(minima), strict=True):
        assert mode.responsibilities["side"]["high"] == pytest.approx(expit(8 * x))


def test_modes_bifurcate_at_the_critical_beta():
    def compute_tangency_residuals(point):
        x, beta = point
        return 2 * x - 0.1 - np.tanh(beta * x), 2 - beta / np.cosh(beta * x) ** 2

    critical_beta = optimize.fsolve(compute_tangency_residuals, [-0.2, 2.7])[1]
    assert critical_beta == pytest.approx(2.744, abs=5e-4)
    assert [
        len(cb.modes(build_two_branch_model(), critical_beta + offset))
        for offset in (-1, -1e-3, -1e-5, 1e-5, 1e-3)
    ] == [
        1,
        1,
        1,
        2,
        2,
    ]


def test_modes_exclude_a_saddle_and_count_a_degenerate_minimum_once():
    assert [len(cb.modes(build_two_branch_model(0), beta)) for beta in (1.99, 2, 2.01, 4)] == [1, 1, 2, 2]


@pytest.mark.parametrize("beta_f", [1e-6, 0.1, 0.6, 1, 100])
def test_modes_of_a_fuzzy_or_are_the_stable_roots_of_its_cubic(beta_f):
    model = cb.fuzzy_or(cb.near(SCALAR, -1), cb.near(SCALAR, 1), beta_f=beta_f) & cb.observe(
        SCALAR, [0.1], sd=1
    )
    roots = np.roots([2 * beta_f, 0, 1 - 2 * beta_f, -0.1])
    roots = [x.real for x in roots if abs(x.imag) < 1e-9 and 6 * beta_f * x.real**2 + 1 > 2 * beta_f]
    minima = cb.modes(model)
    assert get_scalar_values(minima) == pytest.approx(sorted(roots, reverse=True), abs=1e-9)
    assert len(minima) == (1 if beta_f < 0.7 else 2)
    assert minima[0].responsibilities["well"].idxmax() == 1


def build_cases():
    n = 12
    h, g = cb.Field("h", cb.Grid(x=n)), cb.Field("h", cb.Grid(x=n), sum_to_zero=True)
    area = cb.Field("h", cb.Graph([(i, i + 1) for i in range(n - 1)], nodes=range(n)))
    t, y = 2 * np.sin(np.arange(n)), RNG.normal(size=n)
    smooth, counts = cb.smooth(h, 2, weight=1), RNG.poisson(3000 * np.exp(t))

    def observe_every_second(field):
        return cb.observe(field[::2], y[::2], sd=3)

    def build_gradient_or(field):
        return cb.smooth(field, 1, template=t, weight=3) | cb.smooth(field, 1, template=-t, weight=5)

    fuzzy = cb.fuzzy_or(cb.near(h, t) & cb.near(h, t + 0.1), cb.smooth(h, 1, template=-t), cb.near(h, 4))
    return {
        "null space": (build_gradient_or(h) & observe_every_second(h), 2),
        "zero sum": (build_gradient_or(g) & observe_every_second(g), 2),
        "kernels": (
            (cb.matern(h, 2, template=t, sd=0.5) | cb.matern(h, 1, template=-t, sd=0.5))
            & observe_every_second(h),
            2,
        ),
        "auxiliary field": (
            (cb.bym2(area, 0.5, 0.5, t) | cb.near(area, -t, sd=0.5)) & observe_every_second(area),
            2,
        ),
        "large counts": (smooth & cb.observe(h, counts, family="poisson"), 1),
        "classes": (build_gradient_or(h) & cb.observe(h[:4], [0, 1, 1, 0], family="bernoulli"), 2),
        "density": (smooth & cb.observe_density(h, RNG.uniform(2, 9, 40)), 1),
        "huber": (
            cb.distance(h.diff("x"), lambda r: jnp.sqrt(1e-4 + r**2) - 1e-2) & cb.observe(h, t, sd=1),
            1,
        ),
        "fuzzy": (fuzzy & observe_every_second(h), 3),
        "square": (cb.near(SCALAR, 0, sd=1) & cb.observe(cb.apply(jnp.square, SCALAR), [4.0], sd=1), 2),
    }


CASES = build_cases()


@pytest.mark.parametrize("case", CASES)
def test_modes_are_complete_and_stationary(case):
    model, expected_count = CASES[case]
    minima = cb.modes(model, beta=2)
    assert len(minima) == expected_count
    assert_stationary(model, minima, 2)


def test_modes_with_a_singular_kernel_give_the_kriging_mean():
    x = np.linspace(0, 1, 60)
    f, y = cb.Field("h", cb.Points(x)), np.sin(5 * x[::6])
    model = cb.rbf(f, cb.Param("length", dist.LogNormal()), sd=1) & cb.observe(f[::6], y, sd=0.1)
    covariance = np.exp(-(np.subtract.outer(x, x[::6]) ** 2) / 0.18)
    (mode,) = cb.modes(model, params={"length": 0.3})
    expected = covariance @ np.linalg.solve(covariance[::6] + 0.01 * np.eye(10), y)
    np.testing.assert_allclose(mode.values["h"], expected, atol=1e-8)
    with pytest.raises(ValueError, match="'length'"):
        cb.modes(model)


@pytest.mark.parametrize("build_or", [cb.fuzzy_or, lambda a, b: a | b])
@pytest.mark.slow
def test_modes_of_a_large_image_include_one_for_each_template(build_or):
    h = cb.Field("h", cb.Grid(row=128, col=128))
    is_observed = RNG.random(h.shape) < 0.01
    data = cb.observe(h[is_observed], RNG.normal(size=is_observed.sum()), sd=1)
    model = cb.smooth(h, 1, weight=1) & build_or(cb.near(h, -1, weight=1), cb.near(h, 1, weight=1)) & data
    minima = cb.modes(model)
    assert sorted(round(mode.values["h"].mean()) for mode in minima) == [-1, 1]
    assert_stationary(model, minima, tolerance=1e-6)


def test_modes_of_many_ors_include_the_global_minimum_and_warn():
    h, y = cb.Field("h", cb.Grid(x=12)), RNG.normal(size=12)
    model = cb.observe(h, y, sd=1)
    for i in range(12):
        model &= cb.near(h[i : i + 1], -1, sd=0.2) | cb.near(h[i : i + 1], 1, sd=0.2)
    with pytest.warns(UserWarning, match="not all"):
        minima = cb.modes(model)
    np.testing.assert_allclose(minima[0].values["h"], (25 * np.sign(y) + y) / 26, atol=1e-9)


def test_modes_solve_a_quadratic_model_and_reject_an_improper_one():
    h, y = cb.Field("h", cb.Grid(x=8)), RNG.normal(size=8)
    (mode,) = cb.modes(cb.smooth(h, weight=3) & cb.observe(h, y, sd=1))
    np.testing.assert_allclose(
        mode.values["h"], np.linalg.solve(3 * oracle.build_smoothness((8,)) + np.eye(8), y)
    )
    with pytest.raises(ValueError, match="improper"):
        cb.modes(cb.smooth(h, weight=3) & cb.observe(h[:1], y[:1], sd=1))


def test_modes_keep_the_labels_of_a_fuzzy_or():
    h = cb.Field("h", cb.Grid(x=1))
    fuzzy = cb.fuzzy_or({"low": cb.near(h, -1), "high": cb.near(h, 1)}, name="well", beta_f=4)
    minima = cb.modes(fuzzy & cb.observe(h, [0.2], sd=2))
    assert [mode.responsibilities["well"].idxmax() for mode in minima] == ["high", "low"]
    assert "factor low" in repr(fuzzy)

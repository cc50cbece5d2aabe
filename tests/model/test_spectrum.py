"""The spectral form of stationary kernels on grids, against the exact kernel."""

from functools import reduce

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from matern_reference import compare_posteriors, compute_kernel_matrix

import concept_bayes as cb
from concept_bayes.model.evaluation import evaluate_expression

NUS = [0.1, 0.5, 1.0, 1.5, 2.5, 6.0, 40.0, np.inf]


def build_form(grid, length, nu, sd=1.0):
    field = cb.Field("h", grid)
    prior = cb.rbf(field, length, sd=sd) if np.isinf(nu) else cb.matern(field, length, nu, sd=sd)
    return prior.build_spectral_covariance()


def compute_covariances(form, lengths):
    log_variances = evaluate_expression(
        form.log_variances, {"length": np.array(lengths, float)}, len(lengths)
    )
    basis = reduce(np.kron, form.axis_bases)
    return [(basis * np.exp(row)) @ basis.T for row in log_variances]


@pytest.mark.parametrize("nu", NUS)
@pytest.mark.parametrize("shape", [(80,), (12, 9), pytest.param((6, 5, 4), marks=pytest.mark.slow)], ids=str)
def test_posterior_sds_match_exact_kernel_at_fixed_length(shape, nu):
    for length in (0.3, 1, 2.5, 8, shape[0], 5 * shape[0]):
        (covariance,) = compute_covariances(
            build_form(cb.Grid(**dict(zip("abc", shape, strict=False))), length, nu), [length]
        )
        sd_error, divergence = compare_posteriors(covariance, compute_kernel_matrix(shape, length, nu))
        assert sd_error < 0.02 and divergence < 1e-3, length


@pytest.mark.parametrize("nu", [0.5, 2.5, np.inf])
@pytest.mark.parametrize(
    ("lengths", "periodic_axes"),
    [([0.05, 0.7, 3, 20, 120], ()), ([(0.5, 4), (3, 3), (40, 1), (2, 90)], ()), ([(0.7, 2), (5, 30)], (0,))],
    ids=["isotropic", "anisotropic", "periodic"],
)
def test_posterior_sds_match_exact_kernel_at_learned_length(lengths, periodic_axes, nu):
    grid = cb.Grid(a=12, b=9, periodic=["a"] if periodic_axes else [])
    length = cb.Param("length", dist.LogNormal().expand(np.shape(lengths[0])))
    for value, covariance in zip(
        lengths, compute_covariances(build_form(grid, length, nu), lengths), strict=True
    ):
        sd_error, divergence = compare_posteriors(
            covariance, compute_kernel_matrix((12, 9), value, nu, periodic_axes)
        )
        assert sd_error < 0.02 and divergence < 1e-3, value


def test_labels_are_independent_and_steps_and_sd_scale_the_kernel():
    grid = cb.Grid(a=(0, 2, 9), group=["u", "v"], single=1, b=(0, 40, 5))
    (covariance,) = compute_covariances(build_form(grid, [0.5, 1, 30], 1.5, sd=3), [0])
    expected = np.einsum(
        "abcd,gh->agbchd", compute_kernel_matrix((9, 5), (2, 3), 1.5).reshape(9, 5, 9, 5), np.eye(2)
    )
    np.testing.assert_allclose(covariance, 9 * expected.reshape(90, 90), atol=0.05)


@pytest.mark.parametrize(
    ("nu", "length_shape"),
    [
        (1.5, ()),
        pytest.param(6.0, (2,), marks=pytest.mark.slow),
        pytest.param(np.inf, (), marks=pytest.mark.slow),
    ],
)
def test_float32_values_and_gradients_match_float64(nu, length_shape):
    form = build_form(cb.Grid(a=30, b=20), cb.Param("length", dist.LogNormal().expand(length_shape)), nu)
    log_lengths = np.multiply.outer(np.log([1e-6, 0.33, 4, 90, 1e9]), np.ones(length_shape))

    def compute_mean(evaluate, log_length):
        return evaluate({"length": jax.numpy.exp(log_length)}).mean()

    results = []
    for is_float64 in (False, True):
        with jax.enable_x64(is_float64):
            differentiate = jax.jit(jax.vmap(jax.value_and_grad(compute_mean, 1), (None, 0)))
            results.append(jax.device_get(differentiate(form.log_variances.to_jax_function(), log_lengths)))
    assert results[0][0].dtype == np.float32
    for single, double in zip(*results, strict=True):
        assert np.isfinite(double).all()
        np.testing.assert_allclose(single, double, atol=2e-3)


def test_spectral_covariance_is_none_without_a_full_grid():
    line = cb.Field("h", cb.Grid(x=3000))
    for e in (line[np.array([0, 1, 5])], cb.Field("p", cb.Points([0.0, 1.0]))):
        assert cb.matern(e, 2, sd=1).build_spectral_covariance() is None
    assert cb.smooth(cb.Field("h", cb.Grid(x=5)), sd=1).build_spectral_covariance() is None

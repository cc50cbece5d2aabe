import exact_gaussians
import jax
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from scipy import linalg
from sklearn.gaussian_process import kernels
from tinygp import kernels as tinygp_kernels

import concept_bayes as cb
from concept_bayes.lowering.lower import lower_model

X = np.random.default_rng(0).uniform(0, 3, (12, 2))
Y = np.sin(X[:8].sum(1))
F = cb.Field("f", cb.Points(X))
LENGTH = cb.Param("length", dist.LogNormal())


def assert_covariance(prior, covariance, params=None, field=F):
    design = np.eye(field.size)[:8]
    actual = exact_gaussians.compute_posterior(prior & cb.observe(design @ field, Y, sd=0.3), params)
    exact_gaussians.assert_same_normal(actual, oracle.compute_kriging(covariance, 0, design, Y, 0.3))


@pytest.mark.parametrize("nu", [0.2, 0.5, 1, 1.5, 2.5, 3.7, 20])
def test_matern_matches_scikit_learn(nu):
    expected = 4 * kernels.Matern(0.8, nu=nu)(X)
    assert_covariance(cb.matern(F, 0.8, nu, sd=2), expected)
    assert_covariance(cb.matern(F, LENGTH, nu, weight=0.25), expected, {"length": 0.8})


def test_rbf_accepts_scalar_or_per_axis_length():
    assert_covariance(cb.rbf(F, 0.8, sd=2), 4 * kernels.RBF(0.8)(X))
    assert_covariance(cb.rbf(F, [0.8, LENGTH], sd=2), 4 * kernels.RBF([0.8, 3])(X), {"length": 3})


def test_kernel_accepts_tinygp_with_learned_parameter_and_sd():
    x = np.linspace(0, 3, 10)
    f = cb.Field("f", cb.Points(x))
    with jax.enable_x64(True):
        expected = np.asarray(tinygp_kernels.Matern32(0.7)(x, x))
    for strength, variance in ({}, 9), ({"sd": 2}, 4):
        prior = cb.kernel(f, lambda scale: 9 * tinygp_kernels.Matern32(scale), LENGTH, **strength)
        assert_covariance(prior, variance * expected, {"length": 0.7}, f)


def test_rbf_uses_chords_on_periodic_axis_and_independent_labels():
    f = cb.Field("f", cb.Grid(c=["r", "g"], t=(0, 2, 6), periodic=["t"]))
    angles = 2 * np.pi * np.arange(6) / 6
    block = kernels.RBF(0.5)(np.column_stack([np.cos(angles), np.sin(angles)]) / np.pi)
    assert_covariance(cb.rbf(f, 0.5, sd=1), linalg.block_diag(block, block), field=f)


def test_and_adds_precisions_and_field_sum_adds_covariances():
    first, second = kernels.Matern(0.8, nu=0.5)(X), 4 * kernels.Matern(2, nu=1.5)(X)
    conjunction = cb.matern(F, 0.8, 0.5, sd=1) & cb.matern(F, 2, sd=2)
    assert_covariance(conjunction, linalg.inv(linalg.inv(first) + linalg.inv(second)))
    g = cb.Field("g", F.domain)
    model = cb.matern(F, 0.8, 0.5, sd=1) & cb.matern(g, 2, sd=2) & cb.observe((F + g)[:8], Y, sd=0.3)
    expected = oracle.compute_kriging(linalg.block_diag(first, second), 0, np.tile(np.eye(12)[:8], 2), Y, 0.3)
    exact_gaussians.assert_same_normal(exact_gaussians.compute_posterior(model), expected)


def compute_prior_covariance(concept, params=None):
    ir = lower_model(concept)
    gaussian = exact_gaussians.build_gaussian(ir, ir.compute_term_values(params), np.zeros(0, int))
    root = gaussian.transform_noise(np.eye(gaussian.noise_size))[: concept.e.size]
    return root @ root.T


@pytest.fixture
def force_sparse_matern(monkeypatch):
    for name in ("_MAX_DENSE_MATERN_NODES", "MAX_KERNEL_NODES"):
        monkeypatch.setattr(f"concept_bayes.model.concepts.stationary.{name}", 0)


@pytest.mark.parametrize("length", [3, 400, 6000])
def test_sparse_matern_has_unit_variance_on_long_line(length):
    covariance = compute_prior_covariance(cb.matern(cb.Field("h", cb.Grid(t=1600)), length, 0.5, sd=1))
    np.testing.assert_allclose(np.diag(covariance), 1, atol=0.03)


@pytest.mark.usefixtures("force_sparse_matern")
def test_sparse_matern_accepts_per_axis_lengths_and_independent_labels():
    h = cb.Field("h", cb.Grid(c=["r", "g"], a=8, b=(0, 90, 10)))
    exact = kernels.Matern([5, 120], nu=1)(np.indices((8, 10)).reshape(2, -1).T * [1, 10])
    covariance = compute_prior_covariance(cb.matern(h, {"b": 120, "a": 5}, 1, sd=1))
    np.testing.assert_allclose(covariance, linalg.block_diag(exact, exact), atol=0.04)


@pytest.mark.usefixtures("force_sparse_matern")
@pytest.mark.parametrize("periodic", [[], ["t"]])
@pytest.mark.parametrize("has_near", [False, True])
def test_sparse_matern_normalizer_depends_on_parameters(periodic, has_near):
    h, sd = cb.Field("h", cb.Grid(t=(0, 3, 30), periodic=periodic)), cb.Param("sd", dist.HalfNormal())
    prior, params = cb.matern(h, LENGTH, sd=sd), {"length": 0.5, "sd": 1.3}
    covariance = compute_prior_covariance(prior, params)
    if has_near:
        prior, covariance = prior & cb.near(h, 0, sd=2), linalg.inv(linalg.inv(covariance) + np.eye(30) / 4)
    assert_covariance(prior, covariance, params, h)
    ir, null_space = exact_gaussians.lower_and_check(prior)
    normalizer = ir.build_normalizer(
        ir.fixed_multiplicities, null_space.basis, ir.compute_term_values(params), 1.0
    )
    assert normalizer.is_closed_form or has_near

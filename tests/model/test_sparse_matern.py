"""The forms of `matern` that factorizations use on grids, against the exact kernel."""

import exact_gaussians
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from matern_reference import compare_posteriors, compute_kernel_matrix

import concept_bayes as cb
from concept_bayes.lowering.lower import lower_model

slow = pytest.mark.slow


@pytest.fixture
def force_sparse_matern(monkeypatch):
    for name in ("_MAX_DENSE_MATERN_NODES", "MAX_KERNEL_NODES"):
        monkeypatch.setattr(f"concept_bayes.model.concepts.stationary.{name}", 0)


def compute_covariance(ir, size, params=None):
    gaussian = exact_gaussians.build_gaussian(ir, ir.compute_term_values(params), np.zeros(0, int))
    root = gaussian.transform_noise(np.eye(gaussian.noise_size))[:size]
    return root @ root.T


@pytest.mark.usefixtures("force_sparse_matern")
@pytest.mark.parametrize(
    ("shape", "nu", "lengths", "periodic_axes"),
    [
        ((120,), 0.2, [0.5, 7, 100], ()),
        ((120,), 1, [0.5, 7, 100], ()),
        ((120,), 1.5, [0.5, 3, 30, 300], ()),
        ((120,), 2.5, [0.5, 3, 10, 30], ()),
        ((60,), 1, [2, 40], (0,)),
        ((12, 10), 1, [1, 4, 30], ()),
        pytest.param((120,), 2, [1, 6, 40], (), marks=slow),
        pytest.param((12, 10), 2, [1, 6], (), marks=slow),
        pytest.param((12, 10), 0.5, [1, 4, 30], (), marks=slow),
        pytest.param((12, 10), 1.5, [1, 8, 30], (), marks=slow),
        pytest.param((12, 10), 1, [(1.5, 20), (9, 4)], (), marks=slow),
    ],
    ids=str,
)
def test_posterior_sds_match_exact_kernel_at_learned_length(shape, nu, lengths, periodic_axes):
    grid = cb.Grid(**dict(zip("ab", shape, strict=False)), periodic=["ab"[axis] for axis in periodic_axes])
    length = cb.Param("length", dist.LogNormal().expand(np.shape(lengths[0])))
    ir = lower_model(cb.matern(cb.Field("h", grid), length, nu, sd=1))
    for value in lengths:
        covariance = compute_covariance(ir, grid.size, {"length": np.array(value, float)})
        sd_error, divergence = compare_posteriors(
            covariance, compute_kernel_matrix(shape, value, nu, periodic_axes)
        )
        assert sd_error < 0.05 and divergence < 0.005, value


def test_accuracy_has_no_jump_where_sparse_form_starts():
    for size, is_exact in (640, True), (641, False):
        prior = cb.matern(cb.Field("h", cb.Grid(x=size)), 100, 1, sd=1)
        covariance = compute_covariance(lower_model(prior), size)
        sd_error, _ = compare_posteriors(covariance, compute_kernel_matrix((size,), 100, 1))
        assert sd_error < (1e-3 if is_exact else 0.05)
        assert (prior.describe_approximation() is None) == is_exact


def test_dense_form_is_exact_on_grid_with_labels_and_periodic_axis():
    grid = cb.Grid(group=["u", "v"], a=5, b=4, periodic=["a"])
    covariance = compute_covariance(lower_model(cb.matern(cb.Field("h", grid), [2, 3], 0.8, sd=1)), grid.size)
    expected = np.kron(np.eye(2), compute_kernel_matrix((5, 4), (2, 3), 0.8, (0,)))
    np.testing.assert_allclose(covariance, expected, atol=1e-6)


def test_smooth_kernel_stays_dense_until_size_limit():
    def describe_approximation(size):
        return cb.matern(cb.Field("h", cb.Grid(x=size)), 50, 8, sd=1).describe_approximation()

    assert describe_approximation(6000) is None
    assert "posterior sds are within about" in describe_approximation(6001)


@pytest.mark.usefixtures("force_sparse_matern")
def test_energy_and_normalizer_integrate_out_components():
    h, params = cb.Field("h", cb.Grid(x=60)), {"length": 20.0}
    prior = cb.matern(h, cb.Param("length", dist.LogNormal()), 1, sd=1)
    assert "a sum of" in prior.describe_approximation()
    covariance, values = compute_covariance(lower_model(prior), 60, params), np.sin(np.arange(60) / 9)
    expected = values @ np.linalg.solve(covariance, values) / 2
    assert prior.energy({"h": values}, params=params) == pytest.approx(expected, rel=1e-4)
    design, y = np.eye(60)[::7], values[::7]
    actual = exact_gaussians.compute_posterior(prior & cb.observe(design @ h, y, sd=0.3), params)
    exact_gaussians.assert_same_normal(actual, oracle.compute_kriging(covariance, 0, design, y, 0.3))

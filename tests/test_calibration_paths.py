"""Simulation-based calibration of every path of the engine, and proof that it can fail."""

import networkx as nx
import numpy as np
import numpyro.distributions as dist
import pytest

import concept_bayes as cb
from concept_bayes.lowering.normalizer import PriorNormalizer
from concept_bayes.mcmc import metropolis

pytestmark = pytest.mark.slow

LEVEL = 0.001  # for each case, so that a correct engine passes the whole file 98 times in 100


def build_scale_param(name, median=1.0, log_sd=0.5):
    return cb.Param(name, dist.LogNormal(np.log(median), log_sd))


def build_line_field(size, **options):
    return cb.Field("h", cb.Grid(x=(0, 1, size)), **options)


def observe_zeros(expression, **options):
    return cb.observe(expression, np.zeros(expression.shape), **options)


def build_proper_prior(h, sd=1.0, order=1):
    return cb.smooth(h, order=order, sd=sd) & cb.near(h, 0, sd=2.0)


def build_exact_dense_or():
    h = build_line_field(12)
    shapes = {"up": cb.near(h, 0.4, sd=1.0), "down": cb.near(h, -0.4, sd=0.5)}
    return cb.smooth(h, sd=1.0) & cb.either(shapes, probs=[1, 2]) & observe_zeros(h[::3], sd=0.5)


def build_exact_banded_zero_sum():
    h = build_line_field(200, sum_to_zero=True)
    return cb.smooth(h, order=1, sd=1.0) & observe_zeros(h[::20], sd=0.3)


def build_exact_sparse():
    h = cb.Field("h", cb.Grid(row=28, col=28))
    return build_proper_prior(h) & observe_zeros(h[::3, ::3], sd=0.3)


def build_spectral():
    h = build_line_field(20)
    return cb.near(h, 0, sd=build_scale_param("size")) & observe_zeros(
        h[::2], sd=build_scale_param("noise", 0.5)
    )


def build_learned_dense():
    h = build_line_field(12)
    return build_proper_prior(h, build_scale_param("size")) & observe_zeros(
        h[::2], sd=build_scale_param("noise", 0.3)
    )


def build_spectral_zero_sum(size=150):
    h = build_line_field(size, sum_to_zero=True)
    return cb.smooth(h, order=1, sd=build_scale_param("size")) & observe_zeros(h[:: size // 15], sd=0.3)


def build_learned_banded_zero_sum():
    return build_spectral_zero_sum(650)


def build_learned_sparse():
    h = cb.Field("h", cb.Grid(row=26, col=26))
    return build_proper_prior(h, build_scale_param("size")) & observe_zeros(h[::4, ::4], sd=0.3)


def build_covariance():
    h = build_line_field(15)
    return cb.rbf(h, build_scale_param("length", 0.2, 0.3), sd=build_scale_param("size")) & observe_zeros(
        h[::2], sd=0.3
    )


def build_examples_or():
    h, rng = build_line_field(10), np.random.default_rng(0)
    classes = {
        name: cb.from_examples(h, shift + rng.normal(size=(5, 10))) for name, shift in [("a", 0), ("b", 0.3)]
    }
    return cb.either(classes) & observe_zeros(h[:4], sd=0.7)


def build_multiple_try():
    h = build_line_field(8)
    branches = [cb.near(h, 0, sd=build_scale_param("size")), cb.near(h, 0.5, sd=0.7)]
    return cb.either(branches) & observe_zeros(h[::2], sd=build_scale_param("noise", 0.5))


def build_field_nuts():
    h = build_line_field(8)
    return build_proper_prior(h) & observe_zeros(h, family="poisson")


def build_field_nuts_and_parameter():
    h = build_line_field(6)
    return build_proper_prior(h, build_scale_param("size", 1.0, 0.3)) & observe_zeros(
        h, family="binomial", trials=3
    )


def build_field_nuts_or():
    h = build_line_field(6)
    return (cb.near(h, 0.5, sd=0.6) | cb.near(h, -0.3, sd=1.0)) & observe_zeros(h, family="poisson")


def build_joint_hmc():
    h = build_line_field(11)
    offsets = cb.Param("offsets", dist.Normal(np.zeros(11), 0.5))
    return cb.near(h, 0, sd=build_scale_param("size", 0.7, 0.3)) & observe_zeros(
        h + offsets, family="poisson", exposure=3.0
    )


def build_spectral_matern():
    h = build_line_field(10)
    prior = cb.matern(
        h, build_scale_param("length", 0.3, 0.4), template=0, sd=build_scale_param("size", 0.7, 0.3)
    )
    return prior & observe_zeros(h, family="poisson", exposure=2.0)


def build_many_ors():
    h = build_line_field(10)
    model = cb.smooth(h, order=1, sd=2.0) & observe_zeros(h, sd=0.7)
    for i in range(10):
        model &= cb.near(h[i : i + 1], -1, sd=0.8) | cb.near(h[i : i + 1], 1, sd=0.8)
    return model


def build_areal():
    h = cb.Field("h", cb.Graph(nx.disjoint_union(nx.cycle_graph(5), nx.path_graph(3))))
    return cb.bym2(h, sd=build_scale_param("size"), rho=cb.Param("rho", dist.Beta(2.0, 2.0))) & observe_zeros(
        h, sd=0.4
    )


def build_density():
    h = build_line_field(6, sum_to_zero=True)
    return cb.smooth(h, order=1, sd=1.0) & cb.observe_density(h, np.linspace(0.1, 0.9, 15))


WHITENED = {"parameterization": "whitened"}
NONCENTERED = {"parameterization": "noncentered"}
STATIC = {"kernels": ["field_nuts", "field_static_hmc"]}

# The model, the settings, and phrases that the description of most replicates' samplers must contain.
PATHS = [
    (build_exact_dense_or, {"beta": 2.5}, ["exact independent", "dense"]),
    (build_exact_banded_zero_sum, {}, ["exact independent", "banded"]),
    (build_exact_sparse, {}, ["exact independent", "sparse"]),
    (build_examples_or, {}, ["exact independent"]),
    (build_spectral, {}, ["surrogate", "diagonalised"]),
    (build_learned_dense, {}, ["surrogate", "dense"]),
    (build_spectral_zero_sum, {}, ["surrogate", "diagonalised"]),
    (build_learned_banded_zero_sum, {"num_samples": 60}, ["surrogate", "banded"]),
    (build_learned_sparse, {"num_samples": 60}, ["surrogate", "sparse"]),
    (build_covariance, {}, ["surrogate", "space of the data"]),
    (build_areal, {}, ["surrogate"]),
    (build_multiple_try, {}, ["multiple-try"]),
    (build_field_nuts, {}, ["NUTS on the whitened fields"]),
    (build_field_nuts_and_parameter, {"plan": WHITENED}, ["surrogate", "NUTS on the whitened fields"]),
    (build_field_nuts, {"plan": STATIC}, ["NUTS on the whitened fields", "fixed length"]),
    (build_field_nuts_or, {}, ["multiple-try", "NUTS on the whitened fields"]),
    (build_density, {}, ["NUTS on the whitened fields"]),
    (build_joint_hmc, {"plan": NONCENTERED}, ["together", "spectral"]),
    (build_spectral_matern, {}, ["transport", "spectral"]),
    (build_many_ors, {}, ["Potts"]),
]


def run_calibration(build, **settings):
    return cb.calibrate(build(), 200, level=LEVEL, progress=False, **{"num_samples": 100} | settings)


@pytest.mark.parametrize(("build", "settings", "phrases"), PATHS, ids=[path[0].__name__ for path in PATHS])
def test_path_is_calibrated(build, settings, phrases):
    result = run_calibration(build, **settings)
    assert result.ok and not result.failures, result
    on_path = sum(n for sampler, n in result.samplers.items() if all(phrase in sampler for phrase in phrases))
    assert on_path > 100, result.samplers


@pytest.mark.parametrize("is_learned", [False, True])
def test_conjugate_gradients_are_calibrated(is_learned):
    h = cb.Field("h", cb.Grid(row=5, col=5))
    blurred = h.convolve(np.outer([1, 2, 1], [1, 2, 1]) / 16)[1:]
    model = build_proper_prior(h) & observe_zeros(
        blurred, sd=build_scale_param("noise", 0.3) if is_learned else 0.3
    )
    result = cb.calibrate(model, 200, num_samples=40, level=LEVEL, plan={"solver": "cg"}, progress=False)
    assert result.ok and not result.failures, result
    assert all("conjugate gradients" in sampler for sampler in result.samplers), result.samplers


def test_dropped_log_determinant_fails_calibration(monkeypatch):
    monkeypatch.setattr(PriorNormalizer, "__call__", lambda *arguments: 0.0)
    assert not run_calibration(build_learned_dense).table().loc["size", "ok"]


def test_dropped_proposal_ratio_fails_calibration(monkeypatch):
    compute = metropolis.compute_acceptance_probability
    monkeypatch.setattr(metropolis, "compute_acceptance_probability", lambda ratio, _: compute(ratio, 0.0))
    assert not run_calibration(build_learned_dense).ok

"""Kronecker products and autoregressions, against dense covariances."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import linalg, stats

import concept_bayes as cb
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.propriety import PriorNullSpace
from concept_bayes.model.concepts.stationary import Matern
from concept_bayes.storage.decode import decode_value
from concept_bayes.storage.encode import encode_value

TIMES, SITES = np.array([3.0, 0, 1, 5]), np.array([0.0, 0.7, 2.0])
RHO, SCALE = cb.Param("rho", dist.Uniform(-1, 1)), cb.Param("scale", dist.Uniform(0, 1))
U = cb.Field("u", cb.Product(cb.Points(x=SITES), cb.Points(year=TIMES)))
GRAPH = cb.Graph([(0, 1), (1, 2)], nodes=[0, 1, 2])
V = cb.Field("u", cb.Product(GRAPH, cb.Points(year=TIMES)))
ADJACENCY = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
SERIES = cb.Field("u", cb.Grid(year=12))


def correlate(rho):
    return rho ** np.abs(np.subtract.outer(TIMES, TIMES))


def accumulate(rho):
    """The covariance of xₜ = ρ xₜ₋₁ + noise from x₀ = noise, at TIMES."""
    root = np.tril(linalg.toeplitz(rho ** np.arange(6.0)))[TIMES.astype(int)]
    return root @ root.T


def build_kernel(length):
    return np.exp(-np.abs(np.subtract.outer(SITES, SITES)) / length)


def build_car(alpha):
    return np.linalg.inv(np.diag(ADJACENCY.sum(1)) - alpha * ADJACENCY)


def build_ar2(first, second):
    correlations = [1, first / (1 - second)]
    for _ in range(10):
        correlations.append(first * correlations[-1] + second * correlations[-2])
    return linalg.toeplitz(correlations)


CASES = {
    "kernel": (
        Matern.build(U, 1, length=SCALE, nu=0.5, sd=2, kronecker=cb.AR1("year", RHO)),
        lambda rho, scale: 4 * np.kron(build_kernel(scale), correlate(rho)),
    ),
    "car": (
        cb.car(V, SCALE, 1, weight=2, kronecker=cb.AR1("year", RHO)),
        lambda rho, scale: np.kron(build_car(scale), correlate(rho)) / 2,
    ),
    "started": (
        cb.concept(V, 1, root=np.eye(3), weight=SCALE, kronecker=cb.AR1("year", RHO, stationary=False)),
        lambda rho, scale: np.kron(np.eye(3), accumulate(rho)) / scale,
    ),
    "ar1": (
        cb.ar(SERIES, coefficients=RHO, template=1, sd=SCALE),
        lambda rho, scale: scale**2 * linalg.toeplitz(rho ** np.arange(12.0)),
    ),
    "ar2": (
        cb.ar(SERIES, coefficients=[RHO, -0.3], template=1, sd=SCALE),
        lambda rho, scale: scale**2 * build_ar2(rho, -0.3),
    ),
}


@pytest.mark.parametrize("solver", [None, "kronecker"])
@pytest.mark.parametrize("name", CASES)
def test_evidence_and_posterior_match_dense_algebra(name, solver):
    (prior, build_covariance), rng = CASES[name], np.random.default_rng(0)
    design, y = np.eye(12)[[0, 1, 3, 4, 7]] + 0.5 * np.eye(12)[[4, 2, 3, 8, 7]], rng.normal(size=5)
    level = cb.Field("level", cb.Labels(["a"]))
    data = cb.observe(design @ prior.fields["u"] + level[0], y, sd=0.5)
    ir = lower_model(prior & cb.near(level, 0, sd=3) & data)
    counts, reference = ir.fixed_multiplicities, ir.compute_term_values({"rho": 0.2, "scale": 0.5})
    normalizer = ir.build_normalizer(counts, PriorNullSpace(ir, [np.zeros(0, int)]).basis, reference, 1.0)
    assembly = Assembly(ir.layout, ir.gaussian_terms, counts, ir.constraints, solver=solver)
    assert normalizer.factored_size <= len(SITES)
    design, mean = np.column_stack([design, np.ones(5)]), np.append(np.ones(12), 0)
    for rho, scale in [(0.8, 0.3), (-0.6, 0.9)]:
        values = ir.compute_term_values({"rho": rho, "scale": scale})
        covariance = linalg.block_diag(build_covariance(rho, scale), 9)
        marginal = design @ covariance @ design.T + 0.25 * np.eye(5)
        gain = np.linalg.solve(marginal, design @ covariance).T
        whitened = assembly.build_whitened_gaussian(values, 1.0)
        for gaussian in (assembly.build_gaussian(values, 1.0), whitened):
            evidence = gaussian.log_normalizer - normalizer(values) - normalizer.constant
            evidence += ir.data_normalizer.evaluate(values)
            assert evidence == pytest.approx(stats.multivariate_normal.logpdf(y, design @ mean, marginal))
            np.testing.assert_allclose(gaussian.mean, mean + gain @ (y - design @ mean), atol=1e-9)
            root = gaussian.transform_noise(np.eye(gaussian.noise_size))
            np.testing.assert_allclose(root @ root.T, covariance - gain @ design @ covariance, atol=1e-9)
    z = rng.normal(size=whitened.noise_size)
    np.testing.assert_allclose(CompiledFunction(whitened.to_jax_function(), 0)(z)[0], whitened.draw_sample(z))


def test_random_walk_has_the_product_operator_and_its_null_space():
    u = cb.Field("u", cb.Product(GRAPH, cb.Grid(year=5)))
    ir = lower_model(cb.car(u, 1, weight=3, kronecker=cb.RandomWalk("year", 2)))
    term, differences = ir.prior_terms[0], np.diff(np.eye(5), 2, axis=0)
    rows = term.blocks[0].build_rows(ir.compute_term_values(), 1).toarray()
    expected = 3 * np.kron(np.diag(ADJACENCY.sum(1)) - ADJACENCY, differences.T @ differences)
    np.testing.assert_allclose(rows.T @ rows, expected, atol=1e-12)
    null_basis = PriorNullSpace(ir, [np.zeros(0, int)]).basis.toarray()
    assert null_basis.shape[1] == np.linalg.matrix_rank(null_basis) == 15 - np.linalg.matrix_rank(expected)
    np.testing.assert_allclose(expected @ null_basis, 0, atol=1e-12)


def test_defaults_are_named_and_survive_storage():
    model = lower_model(cb.bym2(V, kronecker=cb.AR1("year")) & cb.observe(V, np.arange(12.0))).model
    assert set(model.params) == {"u_bym2_sd", "u_bym2_rho", "u_bym2_step_rho", "obs_sd"}
    loaded = decode_value(*encode_value(model))
    assert repr(loaded) == repr(model) and loaded.fields["u"].domain == V.domain
    assert "u_bym2_spatial" in lower_model(loaded).output_fields


def test_product_evaluates_each_factor_by_its_own_rule():
    domain = cb.Product(cb.Labels(["a", "b"]), cb.Grid(year=(2000, 2002, 3)))
    table = pd.DataFrame({"site": ["b", "a"], "year": [2000.5, 2002]})
    np.testing.assert_allclose(domain.locate(table).matrix @ np.arange(6.0), [3.5, 2])
    assert domain.locate(year=[2001]).shape == (1, 2)
    assert domain.locate(label="a", year=[2002, 2003]).is_known.tolist() == [True, False]
    shuffled = domain.to_frame().assign(y=np.arange(6.0)).sample(frac=1, random_state=0)
    np.testing.assert_array_equal(domain.from_table(shuffled, "y").ravel(), np.arange(6))

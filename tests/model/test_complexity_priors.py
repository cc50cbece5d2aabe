"""The penalized-complexity priors, against their definitions in dense algebra."""

import jax
import numpy as np
import oracle
import pytest
from scipy import integrate, stats

import concept_bayes as cb

EDGES = [(0, 1), (1, 2), (2, 3), (0, 3), (1, 3), (4, 5), (5, 6)]
GRAPH = cb.Graph(EDGES, nodes=range(8))


@pytest.fixture(autouse=True)
def use_float64():
    with jax.enable_x64(True):
        yield


def compute_distance(rho):
    """√(2 KL) from N(0, I) to the BYM2 field on GRAPH, whose node 7 is isolated."""
    operator = oracle.scale_to_sd(oracle.build_laplacian(GRAPH.adjacency.toarray()))
    covariance = rho * oracle.compute_pseudo_inverse(operator) + (1 - rho) * np.eye(8)
    return np.sqrt(np.trace(covariance) - 8 - np.linalg.slogdet(covariance)[1])


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_pc_length_is_frechet_with_stated_tail(dim):
    prior, lengths = cb.pc_length(5, 0.05, dim), np.geomspace(1, 500, 7)
    expected = stats.invweibull(dim / 2, scale=5 / stats.invweibull(dim / 2).ppf(0.05))
    np.testing.assert_allclose(prior.log_prob(lengths), expected.logpdf(lengths))
    np.testing.assert_allclose(prior.icdf(prior.cdf(lengths)), lengths)
    assert stats.kstest(prior.sample(jax.random.key(0), (2000,)), expected.cdf).pvalue > 1e-3


def test_pc_bym2_is_exponential_in_distance():
    prior, rhos = cb.pc_bym2(GRAPH, 0.5, 2 / 3), np.array([0.003, 0.02, 0.3, 0.5, 0.9, 0.999])
    max_distance = compute_distance(1 - 1e-6)
    expected = stats.truncexpon(prior.rate * max_distance, scale=1 / prior.rate)
    np.testing.assert_allclose(
        jax.jit(prior.cdf)(rhos), expected.cdf(list(map(compute_distance, rhos))), rtol=1e-7
    )
    compute_log_density = jax.jit(prior.log_prob)
    for upper, mass in [(0.5, 2 / 3), (prior.support.upper_bound, 1)]:
        integral = integrate.quad(lambda rho: np.exp(compute_log_density(rho)), 0, upper, limit=200)[0]
        assert integral == pytest.approx(mass, abs=1e-7)
    draws = jax.jit(prior.sample, static_argnums=1)(jax.random.key(0), (2000,))
    assert stats.kstest(draws, jax.jit(prior.cdf)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("build_prior", "message"),
    [
        (lambda: cb.pc_length(0, 0.05), "lower > 0"),
        (lambda: cb.pc_length(1, 1), "0 < prob < 1"),
        (lambda: cb.pc_length(1, 0.05, dim=0), "dim must be"),
        (lambda: cb.pc_bym2(cb.Grid(x=3), 0.5, 0.6), "needs the Graph"),
        (lambda: cb.pc_bym2(cb.Graph([], nodes=[0, 1]), 0.5, 0.6), "at least one edge"),
        (lambda: cb.pc_bym2(GRAPH, 1, 0.6), "0 < upper < 1"),
        (lambda: cb.pc_bym2(GRAPH, 0.5, 0.01), r"P\(rho < 0.5\) above"),
    ],
)
def test_invalid_arguments_are_rejected(build_prior, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_prior()


@pytest.mark.slow
def test_priors_are_sampled_saved_and_loaded(tmp_path):
    area, curve = cb.Field("area", GRAPH), cb.Field("curve", cb.Points([0.0, 1.0, 3.0]))
    rho, length = cb.Param("rho", cb.pc_bym2(GRAPH, 0.5, 2 / 3)), cb.Param("length", cb.pc_length(2, 0.1, 1))
    model = cb.bym2(area, sd=1, rho=rho) & cb.matern(curve, length, sd=1)
    # The data are too noisy to inform the parameters, whose posterior is then their prior.
    model &= cb.observe(area[:3] + curve[[0, 1, 2]].sum(), np.zeros(3), sd=1e4)
    cb.sample(model, progress=False).save(tmp_path / "post.nc")
    for post in (cb.load(tmp_path / "post.nc"), cb.load(tmp_path / "post.nc", model=model)):
        oracle.assert_mean(post.draws("rho").values < 0.5, 2 / 3)
        oracle.assert_mean(post.draws("length").values < 2, 0.1)
        assert all(post.model.params[param.name].is_same(param) for param in (rho, length))

"""Posteriors, branch probabilities and forecasts under Kronecker products, against dense Gaussian algebra."""

import numpy as np
import pytest
from scipy import integrate, linalg, stats

import concept_bayes as cb

SITES = np.array([0.0, 0.7, 2.0])
KERNEL = np.exp(-np.abs(np.subtract.outer(SITES, SITES)))
U = cb.Field("u", cb.Product(cb.Points(x=SITES), cb.Grid(year=4)))
Y = np.random.default_rng(0).normal(size=(3, 1)) + 0.7 * np.random.default_rng(1).normal(size=(3, 4))


def build_prior(axis_model, template=0):
    return cb.matern(U, 1, 0.5, template, sd=1, kronecker=axis_model)


def test_forecast_matches_the_conditional_on_a_longer_axis():
    post = cb.sample(build_prior(cb.AR1("year", 0.7), 1) & cb.observe(U, Y, sd=0.3), seed=0, progress=False)
    draws = post.draws(U.at(x=SITES[:, None], year=[3, 4, 6])).to_numpy().reshape(-1, 9)
    prior, nodes = np.kron(KERNEL, linalg.toeplitz(0.7 ** np.arange(7))), np.arange(21).reshape(3, 7)
    old, new = nodes[:, :4].ravel(), nodes[:, [3, 4, 6]].ravel()
    gain = np.linalg.solve(prior[np.ix_(old, old)] + 0.09 * np.eye(12), prior[np.ix_(old, new)]).T
    root = np.linalg.cholesky(prior[np.ix_(new, new)] - gain @ prior[np.ix_(old, new)])
    white = np.linalg.solve(root, (draws - 1 - gain @ (Y.ravel() - 1)).T)
    np.testing.assert_allclose(white.mean(1), 0, atol=4 / np.sqrt(len(draws)))
    np.testing.assert_allclose(np.cov(white), np.eye(9), atol=4 * np.sqrt(2 / len(draws)))
    with pytest.raises(ValueError, match="no forecast"):
        post.table(U.at(x=[0.3], year=[1]))


@pytest.mark.slow
def test_branch_probabilities_match_quadrature(tmp_path):
    branches = {"independent": build_prior(cb.Independent("year")), "ar1": build_prior(cb.AR1("year"))}
    post = cb.sample(cb.either(branches, name="years") & cb.observe(U, Y, sd=0.3), seed=0, progress=False)

    def compute_evidence(rho):
        covariance = np.kron(KERNEL, linalg.toeplitz(rho ** np.arange(4))) + 0.09 * np.eye(12)
        return stats.multivariate_normal.pdf(Y.ravel(), cov=covariance)

    odds = integrate.quad(lambda rho: compute_evidence(rho) / compute_evidence(0.0), -1, 1)[0] / 2
    row = post.summary().loc["P(years=ar1)"]
    assert abs(row["mean"] - odds / (1 + odds)) < 4 * row["mcse"]
    post.save(tmp_path / "result.nc")
    loaded, future = cb.load(tmp_path / "result.nc"), U.at(year=[5])
    np.testing.assert_allclose(loaded.table(future)["mean"], post.table(future)["mean"], atol=1e-5)

"""The Leroux model, against its dense operator."""

import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from exact_gaussians import assert_same_normal, compute_operator, compute_posterior

import concept_bayes as cb
from concept_bayes.model.concepts import areal

GRAPH = cb.Graph([(0, 1, 1.0), (1, 2, 3.0), (2, 3, 1.0), (1, 3, 0.5), (4, 5, 1.0)], nodes=range(7))
FIELD = cb.Field("h", GRAPH)
RHO = cb.Param("rho", dist.Beta(2.0, 2.0))


def build_operator(rho):
    return rho * oracle.build_laplacian(GRAPH.adjacency.toarray()) + (1 - rho) * np.eye(7)


@pytest.mark.parametrize("rho", [0, 0.3, 0.999, 1])
def test_operator_matches_definition(rho):
    np.testing.assert_allclose(compute_operator(cb.leroux(FIELD, rho, weight=2)), 2 * build_operator(rho))
    expected = oracle.scale_to_sd(build_operator(rho), 0.5)
    np.testing.assert_allclose(compute_operator(cb.leroux(FIELD, rho, sd=0.5)), expected)


@pytest.mark.parametrize(("max_dense_nodes", "tolerance"), [(1000, 1e-4), (1, 5e-3)])
def test_sd_is_geometric_mean_under_learned_rho(monkeypatch, max_dense_nodes, tolerance):
    monkeypatch.setattr(areal, "_MAX_DENSE_NODES", max_dense_nodes)
    for rho in (0.05, 0.8):
        actual = compute_operator(cb.leroux(FIELD, RHO, sd=0.5), {"rho": rho})
        np.testing.assert_allclose(actual, oracle.scale_to_sd(build_operator(rho), 0.5), rtol=tolerance)


def test_evidence_includes_normalizer_of_learned_rho():
    y = np.random.default_rng(0).normal(size=7)
    model = cb.leroux(FIELD, RHO, template=1, weight=2) & cb.observe(FIELD, y, sd=0.4)
    for rho in (0.1, 0.95):
        expected = oracle.compute_posterior([(2 * build_operator(rho), np.ones(7))], [(np.eye(7), y, 0.4)])
        assert_same_normal(compute_posterior(model, {"rho": rho}), expected)


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="rho must be"):
        cb.leroux(FIELD, -0.1)
    with pytest.raises(TypeError, match="fill a Graph"):
        cb.leroux(cb.Field("h", cb.Grid(x=3)))

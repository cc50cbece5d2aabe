"""Gaussian data with many rows are reduced to few, with no change in any result."""

import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import sparse

import concept_bayes as cb
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.row_reduction import reduce_rows
from concept_bayes.lowering import sufficient_statistics
from concept_bayes.lowering.lower import lower_model

ROW_COUNT = 6000


def build_indicators(rng, level_count):
    return sparse.eye_array(level_count, format="csr")[rng.integers(level_count, size=ROW_COUNT)]


def build_covariates(rng, count):
    return sparse.csr_array(rng.normal(size=(ROW_COUNT, count)))


def build_collinear_factors(rng):
    """Crossed factors, each of which sums to the intercept, and a covariate that is nearly constant."""
    covariate = sparse.csr_array(1e6 + rng.normal(size=(ROW_COUNT, 1)))
    return [build_indicators(rng, 12) for _ in range(4)] + [covariate]


DESIGNS = {
    "regression": (lambda rng: [build_covariates(rng, 30)], 31),
    "groups and covariates": (lambda rng: [build_indicators(rng, 200), build_covariates(rng, 3)], 210),
    "crossed factors": (build_collinear_factors, 50),
    "empty rows": (lambda rng: [build_indicators(rng, 20)[:, :5]], 6),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_reduced_rows_have_the_same_residual_norm(design):
    rng, (build_blocks, max_row_count) = np.random.default_rng(0), DESIGNS[design]
    matrix = sparse.hstack(build_blocks(rng), format="csr")
    solution = rng.normal(size=matrix.shape[1])
    targets = matrix @ solution + rng.normal(size=ROW_COUNT)
    reduced, reduced_targets = reduce_rows(matrix, targets)
    assert reduced.shape[0] <= max_row_count
    # The right singular vectors include the directions that a Gram matrix cannot resolve.
    for x in solution + np.linalg.svd(matrix.toarray(), full_matrices=False)[2]:
        expected = np.linalg.norm(matrix @ x - targets)
        assert np.linalg.norm(reduced @ x - reduced_targets) == pytest.approx(expected, rel=1e-9)


def test_scattered_points_keep_the_pattern_of_the_precision():
    rng, h = np.random.default_rng(0), cb.Field("h", cb.Grid(row=15, col=15))
    points = pd.DataFrame(rng.uniform(0, 14, (ROW_COUNT, 2)), columns=["row", "col"])
    (term,) = lower_model(cb.smooth(h) & cb.observe(h.at(points), rng.normal(size=ROW_COUNT))).conjugate_terms
    reduced, full = term.affine.constant_map.matrix, term.unreduced.affine.constant_map.matrix
    assert reduced.shape[0] <= 4 * 14**2 + 1
    assert (abs(reduced).T @ abs(reduced)).nnz == (full.T @ full).nnz


def test_results_do_not_depend_on_the_reduction(monkeypatch):
    rng, h = np.random.default_rng(0), cb.Field("h", cb.Grid(x=12))
    x, sds = rng.uniform(0, 11, ROW_COUNT), rng.uniform(0.5, 2, ROW_COUNT)
    y = np.sin(x) + sds * rng.normal(size=ROW_COUNT)
    prior = cb.near(h, 0, sd=2)
    fixed = prior & cb.observe(h.at(x=x), y, sd=sds)
    learned = prior & cb.observe(h.at(x=x), y, sd=sds * cb.Param("noise", cb.pc_sd(3)))

    def compute_results():
        ir, post = lower_model(learned), cb.sample(fixed, num_samples=20, progress=False)
        values, compute_energy = (
            ir.compute_term_values({"noise": 1.3}),
            CompiledFunction(ir.build_energy_function()),
        )
        energy = compute_energy(np.arange(12) / 10, values, ir.fixed_multiplicities)
        log_density = ir.data_normalizer.evaluate(values) - energy
        return ir.conjugate_terms[0].affine.size, [
            log_density,
            float(post.log_evidence),
            post.loo().elpd,
        ]

    row_count, results = compute_results()
    monkeypatch.setattr(sufficient_statistics, "_MIN_ROW_COUNT", np.inf)
    full_row_count, expected = compute_results()
    assert row_count <= 23 and full_row_count == ROW_COUNT
    np.testing.assert_allclose(results, expected, rtol=1e-10)
    matrix = np.maximum(1 - np.abs(x[:, None] - np.arange(12)), 0)
    exact = oracle.compute_posterior([(np.eye(12) / 4, 0)], [(matrix, y, sds)])
    assert results[1] == pytest.approx(exact.log_evidence, abs=1e-6)

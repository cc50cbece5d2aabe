"""The cost model follows the structure of a model: the fill of a real factorization, and no operand's type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Poisson
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, splu

import concept_bayes as cb
from concept_bayes.inference.solver_costs import estimate_product_cost, estimate_solver_costs
from concept_bayes.linalg.fill import estimate_pattern_fill
from concept_bayes.lowering.lower import lower_model


def build_lattice_root(*sides):
    identities = [sparse.eye_array(side) for side in sides]
    blocks = []
    for axis, side in enumerate(sides):
        factors = [
            *identities[:axis],
            sparse.eye_array(side - 1, side) - sparse.eye_array(side - 1, side, k=1),
        ]
        block = sparse.eye_array(1)
        for factor in [*factors, *identities[axis + 1 :]]:
            block = sparse.kron(block, factor)
        blocks.append(block)
    return sparse.vstack(blocks, format="csr")


def build_crossed_root(row_count, *level_counts):
    rng = np.random.default_rng(0)
    blocks = [
        sparse.eye_array(count, format="csr")[rng.integers(count, size=row_count)] for count in level_counts
    ]
    return sparse.hstack(blocks, format="csr")


def build_projections(side, angle_count):
    """Parallel rays through a square image, with linear interpolation between detectors."""
    rows, columns = np.mgrid[:side, :side].reshape(2, -1) - (side - 1) / 2
    pixels, blocks = np.tile(np.arange(side**2), 2), []
    for angle in np.linspace(0, np.pi, angle_count, endpoint=False):
        lower, weights = np.divmod(columns * np.cos(angle) + rows * np.sin(angle) + side, 1)
        entries = np.r_[1 - weights, weights], (np.r_[lower, lower + 1].astype(int), pixels)
        blocks.append(sparse.csr_array(entries, shape=(2 * side + 1, side**2)))
    matrix = sparse.vstack(blocks, format="csr")
    return matrix[matrix.sum(1) > 0]


@pytest.mark.parametrize(
    "root",
    [
        build_lattice_root(70, 70),
        build_lattice_root(400, 12),
        build_lattice_root(14, 14, 14),
        build_crossed_root(20_000, 3000, 300),
        build_crossed_root(5000, 500, 500),
    ],
    ids=["image", "strip", "volume", "unbalanced groups", "balanced groups"],
)
def test_estimated_fill_is_near_that_of_minimum_degree_ordering(root):
    precision = sparse.csc_array(root.T @ root + sparse.eye_array(root.shape[1]))
    lower = splu(precision, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).L
    fill, flop_count = estimate_pattern_fill(root), (np.diff(lower.indptr).astype(float) ** 2).sum()
    assert 1 / 3 < fill.entry_count / lower.nnz < 3, (fill, lower.nnz, flop_count)
    assert 1 / 5 < fill.flop_count / flop_count < 5, (fill, lower.nnz, flop_count)


def test_costs_do_not_depend_on_the_type_of_a_matrix():
    matrix, h = build_projections(40, 12), cb.Field("h", cb.Grid(row=40, col=40))
    costs = []
    for operand in (matrix, matrix.toarray(), aslinearoperator(matrix)):
        ir = lower_model(
            cb.smooth(h, order=1) & cb.observe(cb.matmul(operand, h), matrix @ np.arange(1600.0))
        )
        direct = estimate_solver_costs(ir)
        costs.append([direct.assembly, direct.factorization, direct.draw, estimate_product_cost(ir)])
        assert direct.factor_entry_count >= 1600**2 / 2
    np.testing.assert_allclose(costs[1:], [costs[0]] * 2, rtol=0.1)


def test_only_a_coupling_forward_model_fills_the_factor():
    h, counts = cb.Field("h", cb.Grid(row=64, col=64)), np.ones((64, 64), int)

    def estimate_entry_count(rate):
        ir = lower_model(cb.smooth(h, order=1, sd=1) & cb.observe(rate, counts, family=Poisson))
        return estimate_solver_costs(ir).factor_entry_count

    assert estimate_entry_count(cb.apply(jax.nn.softplus, h)) < 2e5
    assert estimate_entry_count(cb.apply(jnp.exp, h).convolve(np.ones((5, 5)))) == 4096**2 / 2
    assert estimate_entry_count(cb.apply(lambda h: jnp.exp(h).cumsum(0), h)) == 4096**2 / 2

"""The compiled block of split HMC, on a density whose moments are known."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special, stats

from concept_bayes.linalg.compilation import Placement
from concept_bayes.mcmc.adaptation import StepSizeState
from concept_bayes.mcmc.batched_hmc import BatchedHmc


def compute_log_gamma_residual(shape, position):
    """exp(3 · position) is Gamma(shape), whose right tail is too stiff for a coarse step."""
    return (jnp.exp(3 * position) - 3 * shape * position - 0.5 * position**2).sum()


def run_chains(hmc, positions, count, seeds):
    rngs, step_sizes = list(map(np.random.default_rng, seeds)), [StepSizeState.start_at(0.5)] * len(seeds)
    return hmc.run_iterations(
        hmc.placement.dtype(2), rngs, list(positions), step_sizes, range(count), 1.0, False
    )[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_repeated_trajectories_leave_exact_draws_invariant(dtype):
    chain_count = 20_000
    hmc = BatchedHmc(Partial(compute_log_gamma_residual), chain_count, 10, 1, Placement(dtype=dtype))
    starts = np.log(np.random.default_rng(0).gamma(2, size=(chain_count, 2))) / 3
    records = run_chains(hmc, starts, 10, range(chain_count))
    assert (records.step_count > 4).mean() > 0.2
    assert (records.position[-1] != records.position[0]).mean() > 0.9
    values = 3 * records.position[-1].ravel().astype(float)
    assert stats.kstest(np.exp(values), stats.gamma(2).cdf).pvalue > 0.001
    assert abs(values.mean() - special.digamma(2)) < 4 * np.sqrt(special.polygamma(1, 2) / len(values))


def test_chain_depends_neither_on_its_batch_nor_on_the_length_of_the_run():
    hmc = BatchedHmc(Partial(compute_log_gamma_residual), 2, 4, 1, Placement())
    starts = np.array([[0.1, -0.2], [0.9, 0.5]])
    together, alone = run_chains(hmc, starts, 10, [0, 1]), run_chains(hmc, starts[1:], 7, [1])
    np.testing.assert_array_equal(together.position[:8, 1], alone.position[:, 0])

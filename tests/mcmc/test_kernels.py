"""The kernels' building blocks, on targets that have no model behind them."""

from itertools import islice

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.tree_util import Partial
from scipy import signal, special, stats

from concept_bayes.mcmc.adaptation import StepSizeState
from concept_bayes.mcmc.compose import compute_thinning_factor, thin_steps
from concept_bayes.mcmc.kernel import StepInfo, WarmupProgress
from concept_bayes.mcmc.numpyro_nuts import NUMPYRO_WARMUP, NumPyroNutsKernel
from concept_bayes.mcmc.slice import run_slice_sweep
from concept_bayes.mcmc.split_hmc import SplitHmc

SHAPES = np.array([0.8, 2.0, 9.0])


def compute_log_gamma_potential(shapes, z):
    """The logarithms of Gamma variables, whose right tails are steep enough to need substeps."""
    return (jnp.exp(z) - shapes * z).sum()


@pytest.mark.parametrize("options", [{}, {"loop_length": 7}, {"uses_static_hmc": True}], ids=str)
def test_split_hmc_has_moments_of_log_gamma_distribution(options):
    hmc, rng = SplitHmc(Partial(compute_log_gamma_potential), False, **options), np.random.default_rng(0)
    position, tuning = np.zeros(3), StepSizeState.start_at(0.5)
    for iteration in range(100):
        trajectory, tuning = hmc.run_warmup_trajectory(
            rng, (SHAPES,), position, tuning, WarmupProgress(iteration, 100)
        )
        position = trajectory.position
    trajectories = list(islice(hmc.iterate_trajectories(rng, (SHAPES,), position, tuning), 4000))
    assert any(each.tree_depth == 0 for each in trajectories) == ("uses_static_hmc" in options)
    draws = np.reshape([each.position for each in trajectories], (2, -1, 3))
    oracle.assert_mean(draws, special.digamma(SHAPES))
    oracle.assert_sd(draws, np.sqrt(special.polygamma(1, SHAPES)))


def test_slice_sweep_has_moments_of_truncated_distribution():
    def evaluate(theta):
        return stats.gamma.logpdf(theta[0], 3) - 0.5 * theta[1] ** 2, lambda: theta

    rng, chain = np.random.default_rng(0), [np.ones(2)]
    for _ in range(2000):
        chain.append(run_slice_sweep(rng, evaluate, chain[-1], np.array([[1.0, 1.0], [1.0, -1.0]])))
    draws = np.reshape(chain[1:], (2, -1, 2))
    oracle.assert_mean(draws, [3, 0])
    oracle.assert_sd(draws, np.sqrt([3, 1]))


@pytest.mark.parametrize("initial", [0.02, 0.3, 3.0])
def test_step_size_adaptation_reaches_target_acceptance(initial):
    state = StepSizeState.start_at(initial)
    for _ in range(130):
        state = state.update(np.exp(-state.current), 0.8)
    assert np.exp(-state.average) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize(("autocorrelation", "expected"), [(0.0, 1), (0.65, 2), (0.77, 3), (0.98, 5)])
def test_thinning_factor_halves_autocorrelation_of_slowest_column(autocorrelation, expected):
    noise = np.random.default_rng(0).normal(size=(20_000, 2))
    trace = np.column_stack([noise[:, 0], signal.lfilter([1], [1, -autocorrelation], noise[:, 1])])
    assert compute_thinning_factor(trace) == expected


def test_thin_steps_keeps_last_state_and_sums_failures():
    steps = ((index, StepInfo(parameter_acceptance=index / 10, nonfinite_count=index)) for index in range(6))
    thinned = [
        (state, info.parameter_acceptance, info.nonfinite_count) for state, info in thin_steps(steps, 3)
    ]
    assert thinned == [(2, 0.2, 3), (5, 0.5, 12)]


def test_numpyro_nuts_adapts_and_counts_nan_as_rejection():
    """A half-normal of scale 10, whose potential is NaN below zero, beside a log-Gamma variable."""

    def compute_potential(z):
        return jnp.sqrt(z[0]) ** 4 / 200 + compute_log_gamma_potential(9.0, z[1])

    kernel, rng = NumPyroNutsKernel(Partial(compute_potential), True, 10), np.random.default_rng(0)
    state, tuning = kernel.initialize(rng, np.ones(2))
    for iteration in range(NUMPYRO_WARMUP):
        state, tuning = kernel.run_warmup_step(rng, state, tuning, WarmupProgress(iteration, NUMPYRO_WARMUP))
    assert tuning.adaptation.inverse_mass_matrix[0] > 20 * tuning.adaptation.inverse_mass_matrix[1]
    states, infos = zip(*islice(kernel.run_steps(rng, state, tuning), 4000), strict=True)
    assert sum(info.nonfinite_count for info in infos) > 100
    assert not any(info.divergence_count for info in infos)
    oracle.assert_mean(np.reshape(states, (2, -1, 2)), [10 * np.sqrt(2 / np.pi), special.digamma(9)])

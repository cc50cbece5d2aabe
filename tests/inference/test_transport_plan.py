"""HMC in a transport, through `sample`: its selection, precision, devices, batches and search for modes."""

import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import runs
from scipy import linalg, ndimage, special

import concept_bayes as cb
from concept_bayes.inference import costs
from concept_bayes.storage.checkpoint import Checkpoint

TRANSPORT = {"parameterization": "noncentered"}


def build_count_image(exposure, side=48):
    """Independent log rates with a learned sd, whose posterior needs only one-dimensional integrals."""
    rng, h = np.random.default_rng(0), cb.Field("h", cb.Grid(row=side, col=side))
    counts = rng.poisson(exposure * np.exp(rng.normal(0, 0.7, h.shape)))
    prior = cb.near(h, 0, sd=cb.Param("sd", dist.Uniform(0.5, 1)))
    return prior & cb.observe(h, counts, family="poisson", exposure=exposure), counts


def has_float32_reason(post):
    return any("float32" in reason for reason in post.info["plan"]["reasons"])


@pytest.mark.slow
def test_float32_draws_match_quadrature():
    model, counts = build_count_image(3.0)
    post = runs.sample(model, plan=TRANSPORT, num_samples=1000, num_chains=4)
    assert has_float32_reason(post) and post.diagnose().ok
    sds, log_rates = np.linspace(0.5, 1, 401), np.linspace(-6, 6, 1201)
    values, multiplicities = np.unique(counts, return_counts=True)
    likelihoods = special.softmax(values[:, None] * log_rates - 3 * np.exp(log_rates), axis=1)
    priors = np.exp(-0.5 * (log_rates[:, None] / sds) ** 2) / sds
    weights = special.softmax(multiplicities @ np.log(likelihoods @ priors))
    mean, row = weights @ sds, post.summary().loc["sd"]
    sd = np.sqrt(weights @ (sds - mean) ** 2)
    assert abs(row["mean"] - mean) < 4 * sd / np.sqrt(row.ess_bulk)
    assert row.sd == pytest.approx(sd, rel=0.1)


@pytest.mark.slow
def test_counts_that_float32_cannot_resolve_run_in_float64():
    model, counts = build_count_image(1e6)
    post = runs.sample(model, plan=TRANSPORT, num_samples=200)
    assert not has_float32_reason(post)
    z_scores = (post.draws("h").values - np.log(counts / 1e6)) * np.sqrt(counts)
    assert abs(z_scores.mean()) < 0.02 and z_scores.std() == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_blurred_counts_are_sampled_without_a_factor():
    rng, h, psf = np.random.default_rng(0), cb.Field("h", cb.Grid(row=40, col=40)), np.ones((5, 5)) / 25
    truth = 2 + 8 * ndimage.gaussian_filter(rng.normal(size=h.shape), 3)
    counts = rng.poisson(ndimage.convolve(np.exp(truth), psf))
    data = cb.observe(cb.apply(jnp.exp, h).convolve(psf), counts, family=dist.Poisson)
    post = cb.sample(
        cb.matern(h, nu=2.5, template=2, sd=cb.Param("sd", dist.HalfNormal(2))) & data, progress=False
    )
    assert post.info["plan"]["kernels"] == ["joint_hmc"] and post.diagnose().ok
    table = post.table(h)
    assert ((table.lower < truth.ravel()) & (truth.ravel() < table.upper)).mean() > 0.9


@pytest.mark.slow
def test_second_mode_of_the_fields_fails_the_diagnosis():
    h = cb.Field("h", cb.Grid(x=8))
    model = cb.smooth(h, 1, weight=4) & cb.near(h, 0, sd=3) & cb.observe(h**2, np.full(8, 4.0), sd=0.3)
    diagnosis = runs.sample(model, plan=TRANSPORT).diagnose()
    assert not diagnosis.ok and "second mode" in str(diagnosis)


@pytest.mark.slow
def test_exhausted_pilot_budget_falls_back_to_the_transport(monkeypatch):
    monkeypatch.setattr(costs, "MAX_PILOT_SECONDS", 1e-4)
    plan = runs.sample(runs.build_learned_noise_model()).info["plan"]
    assert plan["kernels"] == ["joint_hmc"] and any("budget" in reason for reason in plan["reasons"])


def test_batch_resumes_after_one_of_its_chains_was_stored(tmp_path, monkeypatch):
    model, settings = runs.build_count_model(), {"plan": TRANSPORT, "num_samples": 120, "num_chains": 3}
    write_block = Checkpoint.write_block

    def write_until_interrupted(checkpoint, snapshot, records):
        if snapshot.chain_index == 1 and records:
            raise KeyboardInterrupt
        write_block(checkpoint, snapshot, records)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write_block", write_until_interrupted)
        runs.sample(model, checkpoint=tmp_path / "run", **settings)
    runs.assert_identical(
        runs.sample(model, checkpoint=tmp_path / "run", **settings), runs.sample(model, **settings)
    )


def test_missing_device_is_refused_with_the_available_ones():
    with pytest.raises(ValueError, match=r"device='cpu:7' is not available.*cpu:0"):
        runs.sample(runs.build_count_model(), device="cpu:7")


@pytest.mark.slow
def test_blocks_run_on_the_requested_device_and_host_plans_ignore_the_default():
    program = """
import jax, numpy as np, concept_bayes as cb
jax.config.update("jax_default_device", jax.devices()[2])
h = cb.Field("h", cb.Grid(row=15, col=15))
model = cb.smooth(h, 1, sd=1) & cb.observe(h, np.arange(225).reshape(15, 15) % 5, family="poisson")
placed, device_put = set(), jax.device_put
jax.device_put = lambda tree, device: (placed.add(device.id), device_put(tree, device))[1]
settings = {"plan": {"parameterization": "noncentered"}, "num_samples": 20, "progress": False}
first, second = (cb.sample(model, device=device, **settings) for device in ("cpu", "cpu:1"))
assert second.info["plan"]["device"] == "cpu:1" and placed == {0, 1}, placed
np.testing.assert_array_equal(first.draws("h"), second.draws("h"))
assert cb.sample(model, plan={"solver": "sparse"}, num_samples=20, progress=False).info["plan"]["device"] == "cpu"
assert placed == {0, 1}
"""
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.slow
def test_crossed_effects_match_dense_algebra_and_mix_quickly():
    rng, sizes, noise = np.random.default_rng(0), (700, 400), 0.1
    fields = [cb.Field(name, cb.Labels(range(size))) for name, size in zip("ab", sizes, strict=True)]
    levels = [rng.integers(size, size=8000) for size in sizes]
    design = np.hstack([np.eye(size)[rows] for size, rows in zip(sizes, levels, strict=True)])
    y = design @ rng.normal(size=sum(sizes)) + noise * rng.normal(size=len(design))
    data = cb.observe(fields[0][levels[0]] + fields[1][levels[1]], y, sd=noise)
    model = cb.near(fields[0], 0, sd=1) & cb.near(fields[1], 0, sd=1) & data
    post = runs.sample(model, plan=TRANSPORT, num_samples=1000, num_chains=4)
    covariance = np.linalg.inv(design.T @ design / noise**2 + np.eye(sum(sizes)))
    draws = np.concatenate([post.draws(name).values for name in "ab"], axis=2)
    sds = np.sqrt(covariance.diagonal())
    assert post.diagnose().ok
    assert np.abs((draws.mean((0, 1)) - covariance @ design.T @ y / noise**2) / sds).max() < 0.15
    np.testing.assert_allclose(draws.std((0, 1)), sds, rtol=0.1)
    # The data leave the difference of the two levels to the prior.
    shift = draws[..., : sizes[0]].mean(2)
    assert np.corrcoef(shift[:, 1:].ravel(), shift[:, :-1].ravel())[0, 1] < 0.5


@pytest.mark.slow
def test_long_series_under_a_matern_matches_a_tridiagonal_solve():
    size, length, noise = 3000, 40.0, 0.5
    rng, h, rho = np.random.default_rng(0), cb.Field("h", cb.Grid(t=size)), np.exp(-1 / length)
    y = np.sin(np.arange(size) / 50) + noise * rng.normal(size=size)
    model = cb.matern(h, length, 0.5, 0, sd=1) & cb.observe(h, y, sd=noise)
    post = runs.sample(model, plan=TRANSPORT, num_samples=500, num_chains=4)
    diagonal = np.r_[1, np.full(size - 2, 1 + rho**2), 1] / (1 - rho**2) + noise**-2
    bands = np.array([np.full(size, -rho / (1 - rho**2)), diagonal])
    covariance = linalg.solveh_banded(bands, np.eye(size))
    draws, sds = post.draws("h").values, np.sqrt(covariance.diagonal())
    assert any("aliased spectrum" in reason for reason in post.info["plan"]["reasons"])
    assert np.abs((draws.mean((0, 1)) - covariance @ y / noise**2) / sds).max() < 0.15
    np.testing.assert_allclose(draws.std((0, 1)), sds, rtol=0.12)

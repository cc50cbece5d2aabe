"""Hard but valid input, limits, and the global state that `sample` must not change."""

import sys

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import runs
from runs import assert_identical, run_python, sample
from scipy import special, stats

import concept_bayes as cb

H = cb.Field("h", cb.Grid(x=6))
STEPS = np.diff(np.eye(6), axis=0)
PRIOR = cb.concept(H, 0, operator=STEPS.T @ STEPS + np.eye(6))


def assert_gaussian(post, rows, y, sd, beta=1.0):
    """Compare independent draws with the posterior of `PRIOR`, computed in the space of the data."""
    covariance = np.linalg.inv(STEPS.T @ STEPS + np.eye(6))
    kalman_gain = covariance[:, rows] @ np.linalg.inv(
        covariance[np.ix_(rows, rows)] + sd**2 * np.eye(len(rows))
    )
    remainder = np.eye(6) - kalman_gain @ np.eye(6)[rows]
    sds = np.sqrt(np.diag(remainder @ covariance @ remainder.T + sd**2 * kalman_gain @ kalman_gain.T) / beta)
    scores = ((post.run.fields["h"] - kalman_gain @ y) / sds).reshape(-1, 6)
    assert np.abs(scores.mean(0)).max() < 4.5 / np.sqrt(len(scores))
    assert np.abs(scores.std(0) - 1).max() < 4.5 / np.sqrt(2 * len(scores))


@pytest.mark.parametrize(
    ("rows", "y", "sd", "beta"),
    [
        pytest.param([2], [1.5], 0.5, 1, id="one observation"),
        pytest.param([0, 2, 5], [3.0, 3.0, 3.0], 0.5, 1, id="constant y"),
        pytest.param([0, 2, 5], [1.0, -2.0, 0.5], 1e-8, 1, id="tiny noise"),
        *[pytest.param([0, 2], [1.0, -2.0], 0.5, beta, id=f"beta {beta}") for beta in (1e-4, 1e-2, 1e2, 1e4)],
    ],
)
def test_extreme_gaussian_data_give_exact_posterior(rows, y, sd, beta):
    post = sample(PRIOR & cb.observe(H[rows], y, sd=sd), beta=beta)
    assert_gaussian(post, rows, np.array(y), sd, beta)
    assert post.diagnose().ok


def assert_mean_or_failed_diagnosis(post, draws, grid, log_density):
    """A run that passes its diagnosis has 100 effective draws or more, and the mean from quadrature."""
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert not post.diagnose().ok or abs(draws.mean() - mean) < 4.5 * sd / np.sqrt(100)


@pytest.mark.parametrize(
    ("y", "beta"),
    [
        ([1.5], 1),
        ([2.0] * 4, 1),
        (2 + 1e-8 * np.array([1, -1, 2, 0]), 1),
        ([1, 2, 4], 1e-4),
        ([1, 2, 4], 1e4),
    ],
    ids=["one observation", "constant y", "tiny noise", "small beta", "large beta"],
)
def test_learned_noise_from_extreme_data_is_right_or_fails_diagnosis(y, beta):
    h, y = cb.Field("h", cb.Grid(x=1)), np.array(y, float)
    noise = cb.Param("noise", dist.LogNormal(0.0, 3.0))
    post = sample(cb.near(h, 0, sd=1) & cb.observe(h[[0] * len(y)], y, sd=noise), beta=beta)
    logs, n = np.linspace(-40, 15, 400_001), len(y)
    variance = np.exp(2 * logs)
    squares = n * y.var() / variance + n * y.mean() ** 2 / (variance + n)
    log_density = stats.norm.logpdf(logs, 0, 3) - beta * (n * logs + squares / 2) - np.log1p(n / variance) / 2
    assert_mean_or_failed_diagnosis(post, np.log(post.run.params["noise"]), logs, log_density)


@pytest.mark.parametrize(("count", "beta"), [(0, 1), (3, 1e-4), (3, 1e4), (10**9, 1)])
def test_single_count_at_any_beta_is_right_or_fails_diagnosis(count, beta):
    h = cb.Field("h", cb.Grid(x=1))
    post = sample(cb.near(h, 0, sd=1) & cb.observe(h, [count], family="poisson"), beta=beta)
    grid = np.linspace(-600, 30, 2_000_001) if beta < 1 else np.linspace(-8, 22, 3_000_001)
    assert_mean_or_failed_diagnosis(
        post, post.run.fields["h"], grid, beta * (count * grid - np.exp(grid) - grid**2 / 2)
    )


def test_single_observation_with_default_priors_is_right_or_fails_diagnosis():
    y = [2.0]
    post = sample(cb.smooth(H, order=1) & cb.observe(H[:1], y), num_samples=300)
    draws = post.run.fields["h"][..., 0]
    assert np.isfinite(post.run.fields["h"]).all()
    assert not post.diagnose().ok or np.quantile(draws, 0.3) <= y[0] <= np.quantile(draws, 0.7)


@pytest.mark.parametrize(("prior", "y"), [(0.0, 100.0), (1e-300, 0.0), (1e-300, 63.8), (1e-300, 100.0)])
def test_branch_with_vanishing_prior_gets_exact_probability(prior, y):
    h = cb.Field("h", cb.Grid(x=1))
    branches = {"usual": cb.near(h, 0, sd=1), "rare": cb.near(h, 100, sd=1)}
    post = sample(cb.either(branches, "kind", probs=[1, prior]) & cb.observe(h, [y], sd=1))
    expected = special.expit(np.log(prior) + (y**2 - (y - 100) ** 2) / 4) if prior else 0.0
    assert post.probabilities("kind")["rare"] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_draws_are_independent_of_input_dtype(dtype):
    def build_model(array_dtype):
        template, y, sd = (np.array(values, array_dtype) for values in ([200] * 6, [3, 250, 7], [20, 1, 30]))
        operator, matrix = (2 * np.eye(6)).astype(array_dtype), np.eye(6)[:3].astype(array_dtype)
        return cb.concept(H, template, operator=operator) & cb.observe(matrix @ H, y, sd=sd)

    assert_identical(sample(build_model(dtype)), sample(build_model(float)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_DATA")
def test_input_past_limit_is_rejected_within_memory_and_time_caps(tmp_path):
    code = r"""
import resource, struct, zlib
from pathlib import Path
from typer.testing import CliRunner
from concept_bayes.io.arrays import read_array_file
from concept_bayes.cli.main import app

directory, small = Path(sys.argv[1]), runs.build_exact_model()
wide = cb.Field("h", cb.Grid(x=50_000))
wide = cb.near(wide, 0, sd=1) & cb.observe(wide[:1], [0.0], sd=1)
runs.sample(small, num_samples=1)

def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 0, 0, 0, 0))
rest = chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")
(directory / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + rest)
(directory / "deep.toml").write_text("prior = " + "{all = [" * 20_000 + "]}" * 20_000)

used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 500_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + 30,) * 2)
for attempt in [
    lambda: cb.Grid(x=10**12),
    lambda: cb.Grid(x=(0, 1, 10**6), y=10**6),
    lambda: cb.sample(small, num_samples=10**12),
    lambda: cb.sample(small, num_warmup=10**12),
    lambda: cb.sample(small, num_chains=10**6, num_samples=1),
    lambda: cb.sample(wide, num_samples=10**6, keep=10**6),
    lambda: cb.sample_prior(wide, num_samples=10**6, keep=10**6),
    lambda: cb.calibrate(wide, 10**5),
    lambda: read_array_file(directory / "huge.png"),
]:
    try:
        attempt()
    except ValueError as error:
        print("refused:", error)
result = CliRunner().invoke(app, ["run", str(directory / "deep.toml"), "--out", str(directory / "out")])
print("refused:" * (result.exit_code != 0 and "nest" in result.output), result.output)
"""
    process = run_python(code, tmp_path)
    assert process.stdout.count("refused:") == 10, process.stdout + process.stderr


def test_sample_preserves_jax_config_and_global_random_state():
    before, state = dict(jax.config.values), np.random.get_state()[1].copy()  # noqa: NPY002
    post = sample(runs.build_learned_noise_model(), num_samples=20)
    assert dict(jax.config.values) == before and jax.numpy.ones(1).dtype == np.float32
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002
    with jax.enable_x64(True):
        assert_identical(sample(runs.build_learned_noise_model(), num_samples=20), post)


def test_progress_bar_counts_every_draw_unless_disabled(capsys):
    sample(runs.build_exact_model())
    assert capsys.readouterr() == ("", "")
    sample(runs.build_exact_model(), progress=True)
    assert "1200/1200" in capsys.readouterr().err


@pytest.mark.parametrize("build", [runs.build_learned_noise_model, runs.build_count_model])
def test_refit_with_same_shapes_compiles_nothing(build):
    sample(build(), num_samples=20)
    with runs.record_compilations() as compiled:
        sample(build(runs.Y[::-1] + 0.2), num_samples=20, seed=1)
        assert not compiled
        jax.jit(lambda x: x + 1)(1)
        assert len(compiled) == 1  # the count does see a compilation

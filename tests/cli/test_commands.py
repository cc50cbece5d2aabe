"""The commands, on a model with an analytic posterior: h is near +1 or −1, and one observation is 0.1."""

import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import concept_bayes as cb
from concept_bayes.cli import jobs

CONFIG = """
title = "Plus or minus"
data = { values = [0.1], sd = 1 }
fields.h = {}
sampler.beta = 4
outputs.if_plus = { given.sign = "plus", above = 1, caption = "h, if <b>plus</b>" }
outputs.next = { predict = "obs", given.sign = "plus", prob = 0.5 }

[[prior]]
concept = "either"
name = "sign"
branches.plus = { concept = "near", template = 1, weight = 1 }
branches.minus = { concept = "near", template = -1, weight = 1 }
"""


@pytest.fixture(scope="module")
def completed_run(invoke_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("completed_run")
    (directory / "model.toml").write_text(CONFIG)
    return directory, invoke_cli("run", directory / "model.toml", "--out", directory / "out")


@pytest.fixture
def skip_report(monkeypatch):
    """Skip the report, which takes most of a small run's time."""
    monkeypatch.setattr(jobs, "_write_report", lambda *_: None)


def load_draws(out):
    return cb.load(out / "posterior.nc").draws("h").to_numpy()


def test_run_writes_results_and_deletes_checkpoint(completed_run):
    directory, result = completed_run
    assert result.exit_code == 0
    file_names = {path.name for path in (directory / "out").iterdir()}
    assert file_names == {
        "posterior.nc",
        "summary.csv",
        "figure.png",
        "report.html",
        "run.json",
        "tables",
        "outputs",
    }
    assert "h, if &lt;b&gt;plus" in (directory / "out" / "report.html").read_text("utf-8")


def test_run_prints_diagnosis_and_branch_probabilities(completed_run):
    assert "passed all checks" in completed_run[1].stdout
    assert "most likely 'plus'" in completed_run[1].stdout
    assert f"probability {special.expit(0.4):.3f}" in completed_run[1].stdout


def test_run_conditions_outputs_on_branch_and_adds_noise_to_predictions(completed_run):
    conditional, predicted = (
        pd.read_csv(completed_run[0] / "out" / "outputs" / f"{name}.csv").iloc[0]
        for name in ("if_plus", "next")
    )
    exact, draw_count = stats.norm(0.55, 8**-0.5), 2000
    assert conditional["mean"] == pytest.approx(0.55, abs=4 * exact.std() / draw_count**0.5)
    assert conditional["p_above"] == pytest.approx(exact.sf(1), abs=4 * (exact.sf(1) / draw_count) ** 0.5)
    assert predicted["sd"] == pytest.approx((1 / 8 + 1 / 4) ** 0.5, rel=4 / (2 * draw_count) ** 0.5)


def test_run_rejects_existing_results_before_sampling(invoke_cli, completed_run, monkeypatch):
    directory, _ = completed_run
    monkeypatch.setattr(jobs, "sample_posterior", None)
    original_bytes = (directory / "out" / "posterior.nc").read_bytes()
    result = invoke_cli("run", directory / "model.toml", "--out", directory / "out")
    assert result.exit_code == 2 and "--force" in result.stderr
    assert (directory / "out" / "posterior.nc").read_bytes() == original_bytes


def test_run_with_force_replaces_only_files_of_previous_run(invoke_cli, write_config, tmp_path, skip_report):
    out = tmp_path / "out"
    invoke_cli("run", write_config(CONFIG), "--out", out)
    first_draws = load_draws(out)
    (out / "outputs" / "user.csv").write_text("user data")
    result = invoke_cli(
        "run", write_config(CONFIG.replace("outputs.next", "# ")), "--out", out, "--force", "--seed", 1
    )
    assert result.exit_code == 0
    assert {path.name for path in (out / "outputs").iterdir()} == {"if_plus.csv", "if_plus.png", "user.csv"}
    assert not np.array_equal(load_draws(out), first_draws)


def test_run_rejects_file_as_output_directory(invoke_cli, write_config):
    config = write_config(CONFIG)
    result = invoke_cli("run", config, "--out", config)
    assert result.exit_code == 2 and "not a writable directory" in result.stderr


def test_run_writes_results_and_exits_with_3_if_diagnostics_fail(invoke_cli, write_config, tmp_path):
    result = invoke_cli("run", write_config(CONFIG), "--out", tmp_path / "out", "--samples", 5, "--chains", 2)
    assert result.exit_code == 3
    assert "Do not rely on this run" in result.stdout
    assert load_draws(tmp_path / "out").shape == (2, 5, 1)
    assert json.loads((tmp_path / "out" / "run.json").read_text())["ok"] is False
    assert (tmp_path / "out" / "report.html").is_file()


def test_run_resumes_after_disk_full_error(invoke_cli, write_config, tmp_path, completed_run, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    args = ("run", write_config(CONFIG), "--out", tmp_path / "out")
    monkeypatch.setattr(jobs, "_write_report", raise_disk_full)
    assert invoke_cli(*args).exit_code == 1
    monkeypatch.setattr(jobs, "_write_report", lambda *_: None)
    result = invoke_cli(*args)
    assert result.exit_code == 0 and "Resuming" in result.stderr
    np.testing.assert_array_equal(load_draws(tmp_path / "out"), load_draws(completed_run[0] / "out"))


def test_run_extends_kept_checkpoint_and_rejects_it_for_other_data(
    invoke_cli, write_config, tmp_path, skip_report
):
    options = ("--out", tmp_path / "out", "--force", "--keep-checkpoint")
    invoke_cli("run", write_config(CONFIG), *options)
    first_draws = load_draws(tmp_path / "out")
    assert invoke_cli("run", write_config(CONFIG), *options, "--samples", 1500).exit_code == 0
    np.testing.assert_array_equal(load_draws(tmp_path / "out")[:, :1000], first_draws)
    other_config = write_config(CONFIG.replace("[0.1]", "[0.2]"))
    rejection = invoke_cli("run", other_config, *options)
    assert rejection.exit_code == 2 and "--restart" in rejection.stderr
    assert invoke_cli("run", other_config, *options, "--restart").exit_code == 0


def test_run_with_restart_preserves_directory_that_is_not_checkpoint(invoke_cli, write_config, tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (user_file := tmp_path / "checkpoint" / "weights.bin").write_text("user data")
    result = invoke_cli("run", write_config(CONFIG), "--out", tmp_path, "--restart")
    assert result.exit_code == 2 and "is not a checkpoint" in result.stderr
    assert "Resuming" not in result.stderr and user_file.read_text() == "user data"


def test_run_rejects_checkpoint_of_earlier_release_and_deletes_nothing(invoke_cli, write_config, tmp_path):
    (checkpoint := tmp_path / "out" / "checkpoint").mkdir(parents=True)
    files = {
        "run.json": '{"format": "concept-bayes checkpoint", "version": "0.1.0"}',
        "chain-0.draws": "block",
    }
    for name, content in files.items():
        (checkpoint / name).write_text(content)
    result = invoke_cli("run", write_config(CONFIG), "--out", tmp_path / "out", "--force")
    assert result.exit_code == 2 and "earlier release" in result.stderr and "--restart" in result.stderr
    assert {path.name: path.read_text() for path in checkpoint.iterdir()} == files


def test_report_includes_title_and_figures_of_config(invoke_cli, completed_run, tmp_path):
    out = completed_run[0] / "out"
    assert invoke_cli("report", out).exit_code == 2
    assert invoke_cli("report", out, "--out", tmp_path / "again.html").exit_code == 0
    html = (tmp_path / "again.html").read_text("utf-8")
    assert "Plus or minus" in html and "h, if &lt;b&gt;plus" in html


def test_report_rejects_config_of_other_data_and_file_that_is_not_result(
    invoke_cli, completed_run, write_config, tmp_path
):
    config, report_path = write_config(CONFIG.replace("[0.1]", "[0.2]")), tmp_path / "page.html"
    result = invoke_cli("report", completed_run[0] / "out", "--config", config, "--out", report_path)
    assert result.exit_code == 2 and "differ from those of these results" in result.stderr
    assert invoke_cli("report", config, "--out", report_path).exit_code == 2


def test_check_prints_model_plan_and_memory(invoke_cli, write_config):
    result = invoke_cli("check", write_config(CONFIG))
    assert result.exit_code == 0
    assert all(phrase in result.stdout for phrase in ("OR 'sign'", "moves:", "memory:"))


def test_check_prints_plan_that_run_records(invoke_cli, completed_run):
    directory, _ = completed_run
    plan = cb.load(directory / "out" / "posterior.nc").info["plan"]
    expected = [f"  {key}: {plan[key]}" for key in ("solver", "parameterization", "execution")]
    expected += [f"  kernels: {', '.join(plan['kernels']) or 'none'}"]
    expected += [f"  reason: {reason}" for reason in plan["reasons"]]
    lines = invoke_cli("check", directory / "model.toml", "--samples", 7).stdout.splitlines()
    assert plan["reasons"] and set(expected) <= set(lines)


def test_init_writes_valid_config_and_does_not_overwrite_it(invoke_cli, tmp_path, build_from_toml):
    assert invoke_cli("init", tmp_path).exit_code == 0
    edited = (tmp_path / "model.toml").read_text("utf-8").replace('grid = "year"\n# ', "")
    assert build_from_toml(edited).model.fields["level"].shape == (120,)
    assert invoke_cli("init", tmp_path).exit_code == 2
    assert (tmp_path / "model.toml").read_text("utf-8") == edited


def test_sweep_finds_second_minimum_above_beta_2_744(invoke_cli, write_config, tmp_path):
    args = ("sweep", write_config(CONFIG), "--out", tmp_path / "out")
    assert invoke_cli(*args).exit_code == 2
    assert invoke_cli(*args, "--beta", "1:2").exit_code == 2
    assert invoke_cli(*args, "--beta", "2.7,2.8").exit_code == 0
    assert pd.read_csv(tmp_path / "out" / "sweep.csv")["beta"].tolist() == [2.7, 2.8, 2.8]
    assert (tmp_path / "out" / "sweep.png").is_file()
    assert "--force" in invoke_cli(*args, "--beta", "1:2:3").stderr


@pytest.mark.slow
def test_run_on_dask_scheduler_gives_same_draws(
    invoke_cli, write_config, tmp_path, completed_run, skip_report
):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=1, **options) as cluster:
        result = invoke_cli(
            "run", write_config(CONFIG), "--out", tmp_path / "out", "--scheduler", cluster.scheduler_address
        )
    assert result.exit_code == 0
    np.testing.assert_array_equal(load_draws(tmp_path / "out"), load_draws(completed_run[0] / "out"))


@pytest.mark.slow
def test_run_resumes_after_sigkill(invoke_cli, tmp_path, skip_report):
    invoke_cli("init", tmp_path)
    args = ["run", tmp_path / "model.toml", "--out"]
    program = [sys.executable, "-c", "from concept_bayes.cli.main import app; app()"]
    with subprocess.Popen([*program, *args, tmp_path / "resumed", "--no-progress"]) as process:
        while process.poll() is None and len(list(tmp_path.glob("resumed/checkpoint/*"))) < 3:
            time.sleep(0.01)
        process.kill()
    assert "Resuming" in invoke_cli(*args, tmp_path / "resumed").stderr
    invoke_cli(*args, tmp_path / "uninterrupted")
    resumed, uninterrupted = (
        cb.load(tmp_path / name / "posterior.nc").draws("level") for name in ("resumed", "uninterrupted")
    )
    np.testing.assert_array_equal(resumed, uninterrupted)


def test_run_passes_sampler_settings_and_overrides_to_sample(invoke_cli, write_config, tmp_path, monkeypatch):
    arguments = {}

    def record_arguments(model, **options):
        arguments.update(options)
        raise ValueError("stopped")

    monkeypatch.setattr(cb, "sample", record_arguments)
    config = write_config(
        "sampler.init = { day = 1970-01-11, b = [1, 2.5] }\nsampler.target_ess = 5\n" + CONFIG
    )
    invoke_cli("run", config, "--out", tmp_path / "out", "--method", "laplace", "--device", "cpu")
    expected = {"init": [{"day": 10, "b": [1, 2.5]}], "target_ess": 5, "method": "laplace", "device": "cpu"}
    assert {key: arguments[key] for key in expected} == expected

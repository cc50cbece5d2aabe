"""Every config in configs/ runs; at full length it passes its diagnostics and gives the expected result."""

import re
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pytest

from concept_bayes.cli import jobs, output_results
from concept_bayes.cli.run_spec import build_run_spec
from concept_bayes.cli.schema.config import SamplerSpec, read_config
from concept_bayes.io.arrays import read_array_file

CONFIG_NAMES = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("*.toml"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in ("co2", "photo"))) for name in CONFIG_NAMES],
)
def test_short_run_computes_every_output(config_directory, name):
    config = read_config(config_directory / f"{name}.toml")
    short_sampler = SamplerSpec(num_samples=150, num_chains=1, num_warmup=10, beta=config.sampler.beta)
    run_spec = build_run_spec(config.model_copy(update={"sampler": short_sampler}))
    results = output_results.compute_output_results(
        jobs.sample_posterior(run_spec, None, None, False), run_spec
    )
    assert [len(result.table) for result in results] == [
        output.expression.size for output in run_spec.outputs
    ]
    assert all(np.isfinite(result.table["mean"]).all() for result in results)


def read_output(out, name):
    return pd.read_csv(out / "outputs" / f"{name}.csv")


def read_branch_probability(out, label):
    return (
        pd.read_csv(out / "tables" / "probabilities.csv", dtype={"label": str})
        .set_index("label")
        .probability[label]
    )


def interval_contains(table, truth):
    return ((table.lower < truth) & (truth < table.upper)).all()


def compute_photo_error(out):
    camera = pytest.importorskip("skimage.data").camera()[40:296, 130:386] / 255
    truth = camera.reshape(64, 4, 64, 4).mean((1, 3)).ravel()
    return np.std(pd.read_csv(out / "tables" / "picture.csv")["mean"] - truth) / truth.std()


# The sample means of the Nile before and after 1898 differ by 247.8; 12.3% of the incomes exceed 1,500.
RESULT_CHECKS = {
    "nile": lambda out: (
        read_branch_probability(out, "only drift") < 0.05
        and interval_contains(read_output(out, "size_of_drop"), 247.8)
    ),
    "change_point": lambda out: read_output(out, "changed_by_then").query("mean > 0.5").year.min() == 1899,
    "co2": lambda out: 1 < read_output(out, "growth")["mean"][:263].mean() < 2,
    "soil_map": lambda out: read_output(out, "lead").p_above.max() > 0.9,
    "disease_map": lambda out: interval_contains(read_output(out, "deprivation"), np.exp(0.3)),
    "photo": lambda out: compute_photo_error(out) < 0.4,
    "digit": lambda out: read_branch_probability(out, "3") > 0.5,
    "phase_transition": lambda out: (
        read_branch_probability(out, "plus") == pytest.approx(1 / (1 + np.exp(-0.4)))
    ),
    "density": lambda out: interval_contains(read_output(out, "share_above_1500"), 0.123),
    "classifier": lambda out: (
        (read_output(out, "three_voters")["mean"] > 0.5).tolist() == [False, False, True]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_full_run_passes_diagnostics_and_gives_expected_result(invoke_cli, config_directory, tmp_path, name):
    assert invoke_cli("check", config_directory / f"{name}.toml").exit_code == 0
    result = invoke_cli("run", config_directory / f"{name}.toml", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert RESULT_CHECKS[name](tmp_path)


@pytest.mark.slow
def test_regenerate_script_reproduces_data_files(config_directory, tmp_path):
    subprocess.run([sys.executable, config_directory / "data" / "regenerate.py", tmp_path], check=True)
    for path in tmp_path.iterdir():
        if path.suffix in (".png", ".npy"):
            np.testing.assert_array_equal(
                read_array_file(path).values, read_array_file(config_directory / "data" / path.name).values
            )
        else:
            assert path.read_text() == (config_directory / "data" / path.name).read_text()


def test_config_reference_examples_build(build_from_toml, config_directory, tmp_path):
    reference = (config_directory.parent / "docs" / "config.md").read_text("utf-8")
    simple, space_time, nested, tiled, definitions = re.findall(r"```toml\n(.*?)```", reference, re.DOTALL)
    nile = (config_directory / "data" / "nile.csv").read_text()
    assert build_from_toml(simple, nile=nile).model.fields["level"].size == 100
    assert len(build_from_toml(f'{simple}on = "level"\n[fields.drop]\n{nested}').ir.logic.or_nodes) == 2
    ring = [[0, 0], [40, 0], [40, 40], [0, 40], [0, 0]]
    (tmp_path / "bay.geojson").write_text(f'{{"type": "Polygon", "coordinates": [{ring}]}}')
    tows = "east,north,year,catch\n5,5,2020,1\n30,10,2021,3\n20,35,2022,2\n10,20,2022,5\n"
    survey = build_from_toml('data = { file = "tows.csv", y = "catch" }\n' + space_time, tows=tows)
    assert [field.shape[1] for field in survey.model.fields.values()] == [3]
    (tmp_path / "land.png").write_bytes(imagecodecs.png_encode(255 * np.eye(16, dtype="uint8")))
    yield_table = "row,col,yield\n" + "".join(f"{row},{col},1\n" for row, col in np.ndindex(16, 16))
    image = 'data = { file = "land.png", of = "blurred" }\nfields.h.grid = ["row", "col"]\n'
    assert len(build_from_toml(image + tiled + definitions, **{"2023": yield_table}).ir.logic.or_nodes) == 4

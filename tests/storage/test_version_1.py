"""Files of format version 1, which release 0.1.0 wrote, against the values that it computed of them."""

import json
import shutil
from functools import cache
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from scipy import special
from storage.saved.models import BUILDERS

import concept_bayes as cb
from concept_bayes.model.likelihoods.point_process import PointProcessData
from concept_bayes.results.kriging import derive_rng
from concept_bayes.results.selection import DrawSelection
from concept_bayes.storage import reattach

DIRECTORY = Path(__file__).parent / "saved" / "version-1"
WITH_USER_CODE = ("fuzzy", "user_code", "large_operator")

# The frozen predictions of named families are draws from these generators, which release 0.1.0 used.
RELEASED_GENERATORS = {
    "gaussian": lambda rng, eta, sd: rng.normal(eta, sd),
    "student_t": lambda rng, eta, sd, df: eta + sd * rng.standard_t(df, eta.shape),
    "poisson": lambda rng, eta, exposure: rng.poisson(exposure * np.exp(eta)),
    "negative_binomial": lambda rng, eta, exposure, k: rng.poisson(rng.gamma(k, exposure * np.exp(eta) / k)),
    "binomial": lambda rng, eta, trials: rng.binomial(trials.astype(int), special.expit(eta)),
    "bernoulli": lambda rng, eta: rng.binomial(1, special.expit(eta)),
    "categorical": lambda rng, eta: (eta + rng.gumbel(size=eta.shape)).argmax(-1),
}


def replay_released_prediction(post, name):
    """Draw new data with the random stream of release 0.1.0, from the predictors and arguments of ``post``."""
    data, rng = post.catalog.data[name], derive_rng(post.info["seed"], "predict", name)
    selection = DrawSelection.from_run(post.catalog, post.run, None).prepare(data.expressions)
    ((_, (eta, *arguments)),) = selection.iterate_batches(data.expressions)
    if isinstance(data, PointProcessData):
        log_rates = (eta + np.log(data.quadrature)).reshape(len(eta), -1)
        if data.is_density:
            return rng.multinomial(len(data.positions), special.softmax(log_rates, 1))
        return rng.poisson(np.exp(log_rates))
    if data.function is not None:
        with jax.enable_x64(True):
            keys = jax.vmap(jax.random.key)(rng.integers(2**62, size=len(eta)))
            return np.asarray(jax.jit(jax.vmap(lambda row, key: data.likelihood(row).sample(key)))(eta, keys))
    arguments = [values.reshape(values.shape + (1,) * (eta.ndim - values.ndim)) for values in arguments]
    if data.family == "gaussian":
        arguments[0] = arguments[0] / np.sqrt(post.info["beta"])
    return RELEASED_GENERATORS[data.family](rng, eta, *arguments)


def read_expected(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text())


@cache
def build_model(name):
    return BUILDERS[name]()


@cache
def load_result(name):
    return cb.load(DIRECTORY / f"{name}.nc", model=build_model(name) if name in WITH_USER_CODE else None)


def assert_head_close(actual, expected, name, tolerance=1e-9):
    np.testing.assert_allclose(np.ravel(actual)[:24], expected, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_same_summaries(post, expected):
    assert post.info == expected["info"] and post.diagnose().ok == expected["is_ok"]
    summary = post.summary()
    for row, (mean, sd) in expected["summary"].items():
        if sd > 1e-12:
            assert list(summary.loc[row, ["mean", "sd"]]) == pytest.approx([mean, sd], rel=1e-9), row
    for field, values in expected["tables"].items():
        assert_head_close(post.table(field)[["mean", "sd", "lower", "upper"]], values, field)


@pytest.mark.parametrize("name", BUILDERS)
def test_load_gives_released_summaries_after_conversion_to_current_format(name, tmp_path):
    path = cb.load(DIRECTORY / f"{name}.nc").save(tmp_path / "post.nc")
    assert_same_summaries(cb.load(path), read_expected(name))
    assert cb.load(path, model=build_model(name)).model.fields.keys() == build_model(name).fields.keys()


@pytest.mark.parametrize("name", BUILDERS)
def test_load_gives_released_densities_and_predictions(name):
    post, expected = load_result(name), read_expected(name)
    tree = post.arviz()
    for data, values in expected["predictions"].items():
        replayed = replay_released_prediction(post, data)
        assert_head_close(replayed, values, data)
        np.testing.assert_array_equal(
            np.isnan(post.predict(like=data)).values.ravel(), np.isnan(np.ravel(replayed))
        )
    for data, values in expected["log_likelihood"].items():
        assert_head_close(tree["log_likelihood"][data], values, data)
    for param, values in expected["log_prior"].items():  # the release derived some constants in float32
        assert_head_close(tree["log_prior"][param], values, param, tolerance=2e-6)
    fields = {key: post.run.fields[key][0, 0] for key in post.model.fields}
    params = {key: values[0, post.run.kept_indices[0]] for key, values in post.run.params.items()}
    assert post.catalog.model.energy(fields, params=params) == pytest.approx(expected["energy"], rel=1e-9)
    if kriging := expected.get("kriging"):
        assert_head_close(post.draws(post.fields["f"].at(**kriging["point"])), kriging["draws"], "kriging")


@pytest.mark.filterwarnings("ignore:Leave-one-out is unreliable")
@pytest.mark.parametrize("name", ["gaussian", "defaults"])
def test_load_gives_released_loo(name):
    assert load_result(name).loo("obs").elpd == pytest.approx(read_expected(name)["loo"], rel=1e-7)


@pytest.mark.parametrize("name", ["gaussian", "user_code"])
def test_load_gives_released_evidence(name):
    evidence = load_result(name).log_evidence
    assert [evidence, evidence.error] == pytest.approx(read_expected(name)["log_evidence"], rel=1e-9)


@pytest.mark.parametrize("name", BUILDERS)
def test_load_accepts_rebuilt_model(name):
    post = cb.load(DIRECTORY / f"{name}.nc", model=build_model(name))
    assert post.ir.model.params.keys() == post.run.params.keys()
    assert post.info == read_expected(name)["info"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gaussian", {"template": 0.26}, "template"),
        ("gaussian", {"sd": 0.51}, "its data differ"),
        ("fuzzy", {"scale": 1.1}, "function <lambda>"),
        ("fuzzy", {"weight": 3.0}, "its concepts differ"),
        ("user_code", {"length": 0.31}, "kernel function"),
        ("user_code", {"offset": 0.2}, "function <lambda>"),
        ("user_code", {"noise": 0.8}, "'logistic'"),
        pytest.param("user_code", {"dispersion": 3.1}, "'counts'", marks=pytest.mark.slow),
        pytest.param("user_code", {"rate": 2.1}, "log prior density of 's'", marks=pytest.mark.slow),
        ("user_code", {"gain": 2.1}, "its data differ"),
    ],
)
def test_load_rejects_changed_model(name, change, message):
    with pytest.raises(ValueError, match=f"not the model that was saved.*{message}"):
        cb.load(DIRECTORY / f"{name}.nc", model=BUILDERS[name](**change))


@pytest.mark.parametrize("weight", [2.0, 2.0 / 0.2])
def test_load_keeps_distance_without_cell_volume(weight):
    """The model may be written as it was, or with its weight divided by the cell volume."""
    post = cb.load(DIRECTORY / "fuzzy.nc", model=BUILDERS["fuzzy"](weight=weight))
    for model in (post.model, post.ir.model):
        energy = model.energy({"h": post.run.fields["h"][0, 0]})
        assert energy == pytest.approx(read_expected("fuzzy")["energy"], rel=1e-9)


def test_load_compares_log_likelihood_under_other_jax_version(monkeypatch):
    monkeypatch.setattr(reattach, "version", lambda name: "99.0")
    with pytest.raises(ValueError, match="log likelihood of 'obs'"):
        cb.load(DIRECTORY / "user_code.nc", model=BUILDERS["user_code"](offset=0.2))


@pytest.mark.parametrize(("name", "field", "change"), [("gaussian", "h", 1e-5), ("defaults", "f", -40)])
def test_load_rejects_damaged_draws(name, field, change, tmp_path):
    path = shutil.copy(DIRECTORY / f"{name}.nc", tmp_path)
    with h5py.File(path, "r+") as file:
        file["posterior"][field][1, 2, 3] += change
    with pytest.raises(ValueError, match=f"damaged.*draws of '{field}'"):
        cb.load(path)

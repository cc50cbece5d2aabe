import dataclasses
import importlib
import pkgutil
import sys
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
import runs
from results.posterior_builders import build_posterior
from storage.saved.models import BUILDERS

import concept_bayes as cb
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.run import Run
from concept_bayes.lowering.lower import lower_model
from concept_bayes.registry import LIKELIHOODS, MODEL_CLASSES, Added, Registration
from concept_bayes.storage import objects, stored_names
from concept_bayes.storage.decode import decode_value
from concept_bayes.storage.encode import encode_value, normalize_value
from concept_bayes.storage.merge import ModelMerger, ModelMismatchError
from concept_bayes.storage.reattach import has_missing_code

# Base classes, and classes that no sampled model contains.
UNSTORED_CLASSES = """
    DataConcept QuadraticConcept SquareRootConcept KernelConcept StationaryKernel ConditionalAutoregression
    NotatedExpr TracedValue FieldVariable FieldExtension ConceptDistribution MissingPrior _NullSpacePrior
"""


# The file format. A name here never changes; a new attribute needs a default.
QUADRATIC = "e template weight sd name"
STORED_ATTRIBUTES = {
    "AR1": "axis rho stationary lag",
    "And": "parts",
    "Applied": "notation function args support",
    "Autoregression": f"{QUADRATIC} factor axis_model",
    "AutoregressiveAxis": "axis order coefficients pacf",
    "Bym2": f"{QUADRATIC} rho",
    "Car": f"{QUADRATIC} alpha",
    "Constant": "notation value labels",
    "Convolution": "grid_shape psf boundaries",
    "Custom": "call is_tuple",
    "Distance": "residual square",
    "Equal": QUADRATIC,
    "Examples": f"{QUADRATIC} loadings floor shrinkage",
    "Field": "name domain sum_to_zero",
    "Function": "call digest",
    "FuzzyOr": "factors beta_f name keys",
    "GivenKernel": f"{QUADRATIC} function args",
    "GivenMatrix": f"{QUADRATIC} matrix is_operator",
    "GivenRoot": f"{QUADRATIC} root null",
    "HalfStudentT": "scale",
    "Independent": "axis",
    "Kronecker": f"{QUADRATIC} factor axis_model",
    "Leroux": f"{QUADRATIC} rho",
    "Linear": "notation parts offset support",
    "LinearMap": "chains",
    "Mapped": "notation interpolated_axes matrix operand support",
    "Matern": f"{QUADRATIC} length has_default_length is_anisotropic anisotropy nu",
    "Near": QUADRATIC,
    "Observation": "name y family predictors arguments support function classes",
    "Or": "branches labels log_probs name is_chain",
    "Param": "name prior",
    "Part": "interpolated_axes field inner gain outer",
    "Pattern": "name e matrix places is_density window_weights",
    "PcBym2": "upper prob rate variances",
    "PcLength": "lower prob dim",
    "Periodic": f"{QUADRATIC} period axis",
    "RandomWalk": "axis order",
    "Rbf": f"{QUADRATIC} length has_default_length is_anisotropic anisotropy",
    "Regression": "notation parts offset support coefficients levels intercept",
    "Smooth": f"{QUADRATIC} order axes",
    "Support": "shape domain nodes places points is_shifted labels",
    "TableSum": "weights row_count",
}
STORED_FAMILY_ARGUMENTS = {
    "gaussian": ["sd"],
    "student_t": ["sd", "df"],
    "poisson": ["exposure"],
    "negative_binomial": ["exposure", "concentration"],
    "binomial": ["trials"],
    "bernoulli": [],
    "categorical": [],
}


def select_built_in(registry):
    return {name: entry for name, entry in registry.by_name.items() if is_built_in(entry.cls)}


def is_built_in(cls):
    """Docstring examples define classes in the package's modules too, but do not bind them there."""
    return cls.__module__.startswith("concept_bayes.") and hasattr(sys.modules[cls.__module__], cls.__name__)


def iterate_subclasses(cls):
    for subclass in cls.__subclasses__():
        yield subclass
        yield from iterate_subclasses(subclass)


def test_stored_names_are_those_of_the_file_format():
    actual = {name: set(entry.attributes) for name, entry in select_built_in(MODEL_CLASSES).items()}
    assert actual == {name: set(attributes.split()) for name, attributes in STORED_ATTRIBUTES.items()}
    families = {name: list(entry.cls.arguments) for name, entry in select_built_in(LIKELIHOODS).items()}
    assert families == STORED_FAMILY_ARGUMENTS


def test_every_dataclass_field_has_stored_name():
    for name, entry in select_built_in(MODEL_CLASSES).items():
        if not entry.uses_constructor:
            assert {field.name for field in dataclasses.fields(entry.cls)} <= set(
                entry.attributes.values()
            ), name
    assert {field.name for field in dataclasses.fields(Run)} == set(stored_names.RUN_ATTRIBUTES.values())


def test_every_model_class_has_stored_name():
    for module in pkgutil.walk_packages(cb.model.__path__, "concept_bayes.model."):
        importlib.import_module(module.name)
    classes = {
        cls
        for base in (cb.Concept, cb.Expr, dist.Distribution)
        for cls in iterate_subclasses(base)
        if cls.__module__.startswith("concept_bayes.model.") and is_built_in(cls)
    }
    assert {cls.__name__ for cls in classes - set(MODEL_CLASSES.by_class)} <= set(UNSTORED_CLASSES.split())


def test_model_without_user_code_is_stored_completely():
    for name in ("gaussian", "defaults", "families", "patterns", "expressions"):
        model = lower_model(BUILDERS[name]()).model
        assert not has_missing_code(decode_value(*encode_value(model))), name
        values = [value for value in objects.iterate_graph(model) if not isinstance(value, str)]
        assert not [value for value in values if isinstance(normalize_value(value), str)], name


def test_every_info_and_stats_key_has_stored_name():
    posts = [runs.sample(runs.build_exact_model(), num_samples=4)]
    posts += [
        cb.load(path) for path in (Path(__file__).parents[1] / "storage" / "saved" / "version-1").glob("*.nc")
    ]
    info_keys = {key for post in posts for key in post.info} | {
        f.name for f in dataclasses.fields(SamplingOptions)
    }
    assert info_keys <= set(stored_names.INFO_KEYS.values())
    assert {key for post in posts for key in post.run.stats} <= set(stored_names.STATS_KEYS.values())


def test_load_follows_renamed_info_and_stats_keys(tmp_path, monkeypatch):
    model = cb.near(cb.Field("h", cb.Grid(x=2)), 0, sd=1)
    path = build_posterior(model, {"h": np.ones((1, 3, 2))}, seconds=1.5).save(tmp_path / "post.nc")
    monkeypatch.setitem(stored_names.INFO_KEYS, "seconds", "duration")
    monkeypatch.setitem(stored_names.STATS_KEYS, "lp", "log_density")
    renamed = cb.load(path)
    assert renamed.info["duration"] == renamed.run.info["duration"] == 1.5
    assert list(renamed.run.stats) == ["log_density"]
    renamed.save(path, overwrite=True)
    monkeypatch.undo()
    assert cb.load(path).info["seconds"] == 1.5 and list(cb.load(path).run.stats) == ["lp"]


@dataclasses.dataclass(frozen=True)
class Literal:
    """`Constant` after a renaming, with a new optional attribute."""

    array: np.ndarray
    unit: str | None = None
    notation: str | None = None
    labels: None = None


def test_decode_follows_renamed_class_with_added_attribute(monkeypatch):
    original = MODEL_CLASSES.by_name["Constant"]
    encoded = encode_value(original.cls(np.arange(2.0)))
    renamed = Registration(
        "Constant", Literal, {**original.attributes, "value": "array", "unit": Added("unit")}
    )
    monkeypatch.setitem(MODEL_CLASSES.by_name, "Constant", renamed)
    monkeypatch.setitem(MODEL_CLASSES.by_class, Literal, renamed)
    saved = decode_value(*encoded)
    assert type(saved) is Literal and saved.array.tolist() == [0, 1] and saved.unit is None
    assert ModelMerger(2).merge_values(saved, Literal(np.arange(2.0), "m")).unit is None
    with pytest.raises(ModelMismatchError, match="unit"):
        ModelMerger(2).merge_values(Literal(np.arange(2.0), "s"), Literal(np.arange(2.0), "m"))

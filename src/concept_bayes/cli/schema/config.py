"""The top-level sections of a config, and the reader of its TOML file."""

import datetime
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, ValidationError, model_validator
from pydantic_core import ErrorDetails

from concept_bayes.cli.schema.base import (
    ConfigSection,
    Coordinate,
    FilePath,
    FormulaText,
    Identifier,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
)
from concept_bayes.cli.schema.concepts import AnyConcept
from concept_bayes.cli.schema.inputs import (
    ArraySpec,
    ColumnName,
    DataSpec,
    FieldSpec,
    GridSpec,
    ParamSpec,
    SourceSpec,
)
from concept_bayes.cli.schema.likelihoods import LikelihoodArguments

MAX_CONFIG_BYTES = 2**20
MAX_NESTING_DEPTH = 32
MAX_SWEEP_VALUES = 1000
_MAX_REPORTED_ERRORS = 10

# A key such as a.b.c with too many parts, on which tomllib's time and memory grow quadratically.
_DEEP_KEY_PATTERN = re.compile(
    rf"""(\.[ \t]*([\w-]++|"([^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*){{{MAX_NESTING_DEPTH + 1}}}"""
)


def _validate_initial_value(raw: object) -> object:
    """A date becomes days since 1970, as in [params]. `SamplingOptions` checks the shape and the support."""
    if type(raw) is datetime.date:
        return float((raw - datetime.date(1970, 1, 1)).days)
    if isinstance(raw, list):
        return list(map(_validate_initial_value, raw))
    if type(raw) not in (int, float):
        raise ValueError("must be a number, a date, or a list of them.")
    return raw


InitialValue = Annotated[object, PlainValidator(_validate_initial_value)]


class SamplerSpec(ConfigSection):
    """[sampler]: the arguments of `sample`."""

    seed: Annotated[int, Field(ge=0)] = 0
    num_samples: PositiveInt = 1000
    num_chains: PositiveInt = 4
    num_warmup: Annotated[int, Field(ge=0)] | None = None
    keep: PositiveInt | None = None
    method: Literal["auto", "nuts", "laplace"] = "auto"
    beta: PositiveFloat = 1.0
    init: OneOrMore[dict[str, InitialValue]] | None = None
    target_ess: PositiveFloat | None = None
    device: str | None = None


class OutputSpec(SourceSpec, LikelihoodArguments):
    """[outputs.NAME]: a formula to tabulate and plot, and the coordinates at which to evaluate it."""

    of: FormulaText | None = None
    caption: str | None = None
    data: str | None = None
    grid: GridSpec | None = None
    at: dict[ColumnName, OneOrMore[Coordinate]] | None = None
    predict: str | None = None
    given: dict[str, Coordinate] | None = None
    prob: Annotated[float, Field(gt=0, lt=1)] = 0.95
    above: float | None = None
    below: float | None = None
    simultaneous: bool = False
    excursion: bool = False
    x: str | None = None
    y: str | None = None
    panels: str | None = None
    center: float | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self.check_mutually_exclusive("data", "file", "grid", "at")
        if self.excursion and (self.simultaneous or len(self.get_specified("above", "below")) != 1):
            raise ValueError("excursion needs either above or below, and no simultaneous.")
        if self.predict is None and self.likelihood_arguments:
            raise ValueError(
                f"{min(self.likelihood_arguments)} belongs to a prediction. Add predict = 'obs'."
            )
        return self


class GeometrySpec(ConfigSection):
    """[geometry]: GeoJSON files of areas, whose property ``key`` contains the labels, of a mask and of an outline."""

    file: FilePath | None = None
    key: str | None = None
    mask: FilePath | None = None
    outline: FilePath | None = None

    @model_validator(mode="after")
    def _check_completeness(self) -> Self:
        if (self.file is None) != (self.key is None) or not self.model_fields_set:
            raise ValueError("needs both file and key for areas, or else mask or outline.")
        return self


class SweepSpec(ConfigSection):
    """[sweep]: the arguments of `sweep`."""

    beta: Annotated[list[PositiveFloat], Field(min_length=1, max_length=MAX_SWEEP_VALUES)] | None = None
    beta_f: Annotated[list[PositiveFloat], Field(min_length=1, max_length=MAX_SWEEP_VALUES)] | None = None
    params: dict[str, float] = Field(default_factory=dict)


class Config(ConfigSection):
    """A whole config. docs/config.md is the reference of its keys."""

    title: str | None = None
    data: OneOrMore[DataSpec]
    fields: Annotated[dict[Identifier, FieldSpec], Field(min_length=1)]
    prior: OneOrMore[AnyConcept] = Field(default_factory=list)
    params: dict[Identifier, ParamSpec] = Field(default_factory=dict)
    arrays: dict[Identifier, ArraySpec] = Field(default_factory=dict)
    terms: dict[Identifier, FormulaText] = Field(default_factory=dict)
    sampler: SamplerSpec = Field(default_factory=SamplerSpec)
    outputs: dict[Identifier, OutputSpec] = Field(default_factory=dict)
    geometry: GeometrySpec | None = None
    sweep: SweepSpec = Field(default_factory=SweepSpec)

    @property
    def date_parameters(self) -> frozenset[str]:
        """The parameters whose priors are written in dates."""
        return frozenset(
            name
            for name, prior in self.params.items()
            if any(isinstance(value, datetime.date) for value in prior.values())
        )

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        for category, names in {
            "fields, params, arrays and terms": [*self.fields, *self.params, *self.arrays, *self.terms],
            "data sets": [data.name for data in self.data],
            "captions": [spec.caption for spec in self.outputs.values() if spec.caption],
            "outputs": [name.casefold() for name in self.outputs],
        }.items():
            if duplicates := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"two of the {category} are named {duplicates[0]!r}. Rename one.")
        return self


def read_config(path: Path) -> Config:
    """Parse and validate a TOML file. Paths in it are relative to its directory."""
    raw = _parse_toml(path)
    try:
        return Config.model_validate(raw, context={"directory": path.parent})
    except ValidationError as error:
        messages = (_format_error(details, raw) for details in error.errors()[:_MAX_REPORTED_ERRORS])
        raise ValueError("\n".join(messages)) from None


def _parse_toml(path: Path) -> dict[str, object]:
    nesting_error = ValueError(
        f"tables and lists are nested more than the limit of {MAX_NESTING_DEPTH} deep. Flatten them."
    )
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(
                f"a config is limited to {MAX_CONFIG_BYTES:,} bytes. Put data and arrays in files."
            )
        if _DEEP_KEY_PATTERN.search(text := path.read_text(encoding="utf-8-sig")):
            raise nesting_error
        raw = tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"cannot be opened: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ValueError("is not UTF-8 text. A config is a TOML file, saved as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"is not valid TOML: {error}. Text needs quotes, and paths need / for \\.") from None
    except RecursionError:
        raise nesting_error from None
    containers: list[dict[str, object] | list[object]] = [raw]
    for _ in range(MAX_NESTING_DEPTH):
        children = (
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
        )
        containers = [child for child in children if isinstance(child, dict | list)]
    if containers:
        raise nesting_error
    return raw


def _format_error(details: ErrorDetails, raw: object) -> str:
    """Give the location as the user wrote it in ``raw``: a single table has no index, and lists count from 1."""
    location = ""
    for key in details["loc"]:
        if isinstance(key, int) and isinstance(raw, list):
            location, raw = f"{location}[{key + 1}]", raw[key]
        elif isinstance(key, str) and key != "[key]":
            location, raw = f"{location}.{key}", raw.get(key) if isinstance(raw, dict) else None
    message = "is required." if details["type"] == "missing" else details["msg"].removeprefix("Value error, ")
    return f"{location[1:]}: {message}" if location else message

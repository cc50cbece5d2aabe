"""Sections for files, data, fields and parameters."""

import datetime
import math
import zoneinfo
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from concept_bayes.cli.errors import build_unknown_name_error
from concept_bayes.cli.schema.base import (
    ConfigSection,
    Coordinate,
    FilePath,
    FormulaText,
    Identifier,
    NumericValue,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    check_keys,
)
from concept_bayes.cli.schema.likelihoods import LikelihoodArguments
from concept_bayes.io.date_formats import parse_date_format

# Each prior that [params] may name, and its required keys.
PRIOR_KEYS = {
    "Normal": ("loc", "scale"),
    "HalfNormal": ("scale",),
    "LogNormal": ("loc", "scale"),
    "TruncatedNormal": ("loc", "scale", "low", "high"),
    "StudentT": ("df", "loc", "scale"),
    "Cauchy": ("loc", "scale"),
    "HalfCauchy": ("scale",),
    "Laplace": ("loc", "scale"),
    "Exponential": ("rate",),
    "Gamma": ("concentration", "rate"),
    "InverseGamma": ("concentration", "rate"),
    "Beta": ("concentration1", "concentration0"),
    "Uniform": ("low", "high"),
    "LogUniform": ("low", "high"),
    "DiscreteUniform": ("low", "high"),
    "pc_sd": ("upper", "prob"),
    "pc_length": ("lower", "prob"),
    "pc_bym2": ("upper", "prob"),
}
_OTHER_PRIOR_KEYS = {"pc_length": ("dim",), "pc_bym2": ("on",)}


def _validate_column_type(text: str) -> str:
    if text not in ("number", "date", "label"):
        parse_date_format(text)
    return text


def _validate_timezone(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(
            f'{name[:60]!r} is not an IANA time zone. Use a name such as "Europe/Berlin", "UTC", or '
            '"Etc/GMT-1" for UTC+1.'
        ) from None
    return name


def _validate_codes(raw: object) -> list[float | str]:
    codes = raw if isinstance(raw, list) else [raw]
    if not all(type(code) in (int, str) or (type(code) is float and not math.isnan(code)) for code in codes):
        raise ValueError(
            'must list numbers or texts, as in [-999, "M"], or as in { temp = [-999] } by column.'
        )
    return [code for code in codes if isinstance(code, int | float | str)]


def _validate_missing(raw: object) -> list[float | str] | dict[str, list[float | str]]:
    if isinstance(raw, dict):
        return {name: _validate_codes(codes) for name, codes in raw.items()}
    return _validate_codes(raw)


def _name_unnamed_column(name: str) -> str:
    return name or "unnamed"  # an axis needs a name, and tables resolve this one


ColumnName = Annotated[str, AfterValidator(_name_unnamed_column)]
MissingSpec = Annotated[list[float | str] | dict[str, list[float | str]], PlainValidator(_validate_missing)]


class ArrayFileSpec(ConfigSection):
    """A file, and the options for arrays and images."""

    file: FilePath | None = None
    variable: str | None = None
    missing: MissingSpec | None = None
    rescale: bool | None = None


class MaskSpec(ArrayFileSpec):
    """The mask of a data set."""

    file: FilePath


class SourceSpec(ArrayFileSpec):
    """A file, with the options for tables too."""

    sheet: Coordinate | None = None
    dayfirst: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    types: dict[str, Annotated[str, AfterValidator(_validate_column_type)]] = Field(default_factory=dict)
    timezone: Annotated[str, AfterValidator(_validate_timezone)] | None = None
    check_totals: bool | None = None

    @model_validator(mode="after")
    def _check_file_options(self) -> Self:
        if self.file is None and (
            options := self.get_specified("missing", "rescale", "timezone", "check_totals")
        ):
            raise ValueError(f"{min(options)} applies to a file. Add file, or remove {min(options)}.")
        return self


class ValuesSpec(SourceSpec):
    """A file, or values written in the config."""

    values: NumericValue | None = None

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if len(self.get_specified("file", "values")) != 1:
            raise ValueError("needs either file or values.")
        return self


class ArraySpec(ValuesSpec):
    """[arrays.NAME]: a constant."""

    column: str | None = None
    on: Identifier | None = None
    is_mask: bool = False


def _expand_mask(raw: object) -> object:
    return raw if isinstance(raw, dict) else {"file": raw}


class DataSpec(ValuesSpec, LikelihoodArguments):
    """[data]: a data set and its likelihood."""

    name: str = "obs"
    y: str | None = None
    mask: Annotated[MaskSpec, BeforeValidator(_expand_mask)] | None = None
    transform: Literal["log", "log10", "sqrt"] | None = None
    of: FormulaText | None = None
    family: str = "gaussian"
    window: FilePath | None = None


class AxisSpec(ConfigSection):
    """An axis of a grid. Omitted keys are inferred from the data."""

    start: Coordinate | None = None
    stop: Coordinate | None = None
    n: PositiveInt | None = None
    step: Coordinate | None = None
    labels: list[str] | None = None
    periodic: bool = False

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self.check_mutually_exclusive("n", "step", "labels")
        if self.periodic and len(self.get_specified("start", "stop")) < 2:
            raise ValueError("a periodic axis needs start and stop, which are one period apart.")
        return self


def _expand_axis(raw: object) -> object:
    if type(raw) is int:
        return {"start": 0, "stop": raw - 1, "n": raw}
    if isinstance(raw, list) and not all(isinstance(label, str) for label in raw):
        raise ValueError(
            "a list must contain labels in quotes. For a range write { start = 0, stop = 1, n = 50 }."
        )
    return {"labels": raw} if isinstance(raw, list) else raw


def _expand_grid(raw: object) -> object:
    names = [raw] if isinstance(raw, str) else raw
    return {str(name): {} for name in names} if isinstance(names, list) else raw


GridSpec = Annotated[
    dict[ColumnName, Annotated[AxisSpec, BeforeValidator(_expand_axis)]],
    BeforeValidator(_expand_grid),
    Field(min_length=1),
]


def _validate_domain(raw: object) -> dict[str, object]:
    """The other keys are checked when the domain is built, since importing the classes is slow."""
    if not isinstance(raw, dict) or not isinstance(raw.get("kind"), str):
        raise ValueError(
            'must be a table with the name of a registered domain, as in { kind = "ring", n = 12 }.'
        )
    return raw


class MeshSpec(ConfigSection):
    """A mesh in the coordinates ``points``: generated around the data, or read from ``nodes`` and ``triangles``."""

    points: Annotated[list[ColumnName], Field(min_length=2, max_length=2)]
    boundary: FilePath | None = None
    max_edge: PositiveFloat | None = None
    cutoff: Annotated[float, Field(ge=0)] | None = None
    extension: Annotated[float, Field(ge=0)] | None = None
    nodes: FilePath | None = None
    triangles: FilePath | None = None
    corners: Annotated[list[str], Field(min_length=3, max_length=3)] | None = None

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if len(self.get_specified("nodes", "triangles", "corners")) not in (0, 3):
            raise ValueError(
                "a mesh from files needs nodes, triangles and corners, the three columns of triangles."
            )
        for key in ("max_edge", "cutoff", "extension"):
            self.check_mutually_exclusive("nodes", key)
        return self


def _expand_mesh(raw: object) -> object:
    return {"points": raw} if isinstance(raw, list) else raw


class DomainSpec(ConfigSection):
    """The keys that describe one domain."""

    grid: GridSpec | None = None
    graph: FilePath | None = None
    points: OneOrMore[ColumnName] | None = None
    mesh: Annotated[MeshSpec, BeforeValidator(_expand_mesh)] | None = None
    sphere: bool | None = None
    domain: Annotated[dict[str, object], PlainValidator(_validate_domain)] | None = None
    by: str | None = None
    labels: OneOrMore[Coordinate] | None = None

    @model_validator(mode="after")
    def _check_domain_keys(self) -> Self:
        self.check_mutually_exclusive("grid", "graph", "points", "mesh", "domain")
        self.check_mutually_exclusive("grid", "points", "mesh", "by")
        self.check_mutually_exclusive("grid", "points", "mesh", "domain", "labels")
        if self.sphere is not None and self.points is None and self.mesh is None:
            raise ValueError("sphere applies to points or to a mesh. Add one, or remove sphere.")
        return self

    @property
    def has_domain(self) -> bool:
        return bool(self.get_specified(*DomainSpec.model_fields))


class DataSumSpec(ConfigSection):
    """A zero sum over the rows of the data set ``data``."""

    data: str


def _validate_zero_sums(raw: object) -> bool | list[str] | DataSumSpec:
    if isinstance(raw, dict):
        return DataSumSpec.model_validate(raw)
    names = [raw] if isinstance(raw, str) else raw
    if isinstance(names, bool) or (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return names
    raise ValueError('must be true, false, the names of axes, or a data set as in { data = "obs" }.')


class FieldSpec(DomainSpec):
    """[fields.NAME]: a field and its domain, or the first factor of it. With no domain, it is a scalar."""

    product: DomainSpec | None = None
    columns: list[str] | None = None
    like: Identifier | None = None
    categorical: list[str] = Field(default_factory=list)
    intercept: bool = True
    sum_to_zero: Annotated[bool | list[str] | DataSumSpec, PlainValidator(_validate_zero_sums)] = False

    @model_validator(mode="after")
    def _check_single_domain(self) -> Self:
        for key in DomainSpec.model_fields:
            self.check_mutually_exclusive(key, "columns", "like")
        if self.product is not None and not (self.product.has_domain and (self.has_domain or self.like)):
            raise ValueError(
                'product needs two domains, as in mesh = ["x", "y"] and product = { grid = "year" }.'
            )
        if self.columns is None and (unused_keys := self.model_fields_set & {"categorical", "intercept"}):
            raise ValueError(f"{min(unused_keys)} belongs to a regression. Add columns = [...].")
        if self.columns is not None and self.sum_to_zero:
            raise ValueError("a regression cannot sum to zero. For group effects use by = 'column'.")
        if unlisted_columns := set(self.categorical) - set(self.columns or ()):
            raise ValueError(f"add {min(unlisted_columns)!r} to columns too.")
        return self


def _validate_prior(raw: object) -> dict[str, str | float | datetime.date]:
    if not isinstance(raw, dict) or "prior" not in raw:
        raise ValueError('must name a prior, as in { prior = "HalfNormal", scale = 0.1 }.')
    if str(raw["prior"]) not in PRIOR_KEYS:
        raise build_unknown_name_error("prior", raw["prior"], PRIOR_KEYS)
    keys = PRIOR_KEYS[raw["prior"]]
    check_keys(raw, ("prior", *keys, *_OTHER_PRIOR_KEYS.get(raw["prior"], ())))
    if type(raw.get("dim", 2)) is not int or type(raw.get("on", "")) is not str:
        raise ValueError(
            "dim must be a whole number." if "dim" in raw else "on must name a field, in quotes."
        )
    for key in keys:
        if type(raw.get(key)) not in (int, float, datetime.date):
            raise ValueError(f"{raw['prior']} needs a number (or a date) for each of: {', '.join(keys)}.")
    return raw


ParamSpec = Annotated[dict[str, str | float | datetime.date], PlainValidator(_validate_prior)]

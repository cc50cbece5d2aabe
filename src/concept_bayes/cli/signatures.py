"""Config keys, derived from the type annotations of a function or a dataclass."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin, get_type_hints

import numpy as np

from concept_bayes.cli.schema import base
from concept_bayes.cli.schema.axis_models import AxisModelSpec
from concept_bayes.model.concepts.quadratic import AxisModel, PositiveFloat, PositiveInt
from concept_bayes.model.expression import Expr
from concept_bayes.model.types import ArrayInput

# The config type for each Python type that has one, without None.
_VALUE_TYPES: dict[frozenset[object], object] = {
    frozenset({AxisModel}): AxisModelSpec,
    frozenset({bool}): bool,
    frozenset({int}): int,
    frozenset({float}): float,
    frozenset({str}): str,
    frozenset({PositiveInt}): base.PositiveInt,
    frozenset({PositiveFloat}): base.PositiveFloat,
    frozenset({str, Sequence[str]}): base.OneOrMore[str],
}
_ARRAY_TYPES = frozenset({Expr, ArrayInput, np.ndarray})


class ConfigKey(NamedTuple):
    """A key of a section. ``value_type`` is its pydantic type, or None if a config cannot express its values."""

    name: str
    value_type: Any
    is_required: bool


def derive_parameter_keys(function: Callable[..., object]) -> list[ConfigKey]:
    """Derive a key from each named parameter after the first."""
    hints = get_type_hints(function)
    return [
        ConfigKey(
            parameter.name,
            _convert_annotation(hints.get(parameter.name)),
            parameter.default is parameter.empty,
        )
        for parameter in list(inspect.signature(function).parameters.values())[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


def derive_attribute_keys(cls: type, names: Iterable[str]) -> list[ConfigKey]:
    """Derive a key from each of the named fields of a dataclass."""
    hints, fields = get_type_hints(cls), {field.name: field for field in dataclasses.fields(cls)}
    return [
        ConfigKey(
            name,
            _convert_annotation(hints[name]),
            fields[name].default is fields[name].default_factory is dataclasses.MISSING,
        )
        for name in names
    ]


def _convert_annotation(annotation: object) -> object:
    members = frozenset(_iterate_union_members(annotation)) - {type(None)}
    if members & _ARRAY_TYPES:
        return base.NumericValue
    literals = [member for member in members if get_origin(member) is Literal]
    if float in members and (str in members or literals):
        return base.Coordinate
    return literals[0] if len(members) == len(literals) == 1 else _VALUE_TYPES.get(members)


def _iterate_union_members(annotation: object) -> Iterator[object]:
    """Flatten unions and aliases, except the aliases that have their own config type."""
    if isinstance(annotation, TypeAliasType) and annotation not in (PositiveInt, PositiveFloat, ArrayInput):
        yield from _iterate_union_members(annotation.__value__)
    elif get_origin(annotation) is Union:
        for member in get_args(annotation):
            yield from _iterate_union_members(member)
    else:
        yield annotation

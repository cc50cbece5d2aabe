"""Construction of the concepts, logic and parameters of a config."""

import datetime
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import numpyro.distributions as dist

import concept_bayes as cb
from concept_bayes.cli.concept_factories import ConceptFactory, collect_concept_factories
from concept_bayes.cli.errors import build_unknown_name_error, prefix_errors
from concept_bayes.cli.fields import FieldBinding
from concept_bayes.cli.schema.axis_models import AxisModelSpec
from concept_bayes.cli.schema.base import UnevaluatedValue
from concept_bayes.cli.schema.concepts import AndSpec, ConceptSpec, EitherSpec, FuzzyOrSpec
from concept_bayes.cli.scope import Scope
from concept_bayes.domains import Domain
from concept_bayes.linalg.compilation import use_float64
from concept_bayes.model.concept import And, Concept
from concept_bayes.model.expression import Expr, Param

MAX_CONCEPT_COUNT = 20_000  # bounds the time that a small config with many tiles can take
_EPOCH = datetime.date(1970, 1, 1)


@use_float64
def build_param(
    name: str,
    spec: Mapping[str, str | float | datetime.date],
    fields: Mapping[str, FieldBinding] | None = None,
) -> Param:
    """Build a parameter from its validated section. Dates become days since 1970."""
    prior_name = str(spec["prior"])
    arguments: dict[str, float] = {
        key: (value - _EPOCH).days if isinstance(value, datetime.date) else value
        for key, value in spec.items()
        if not isinstance(value, str)
    }
    if not all(map(math.isfinite, arguments.values())):
        raise ValueError("the prior's numbers must be finite.")
    if not arguments.get("low", -math.inf) < arguments.get("high", math.inf):
        raise ValueError("low must be less than high.")
    if prior_name != "DiscreteUniform":
        arguments = {key: float(value) for key, value in arguments.items()}
    elif not all(isinstance(value, int) for value in arguments.values()):
        raise ValueError("low and high must be whole numbers or dates.")
    if prior_name == "pc_sd":
        return Param(name, cb.pc_sd(**arguments))
    if prior_name == "pc_length":
        return Param(name, cb.pc_length(arguments["lower"], arguments["prob"], int(arguments.get("dim", 2))))
    if prior_name == "pc_bym2":
        return Param(name, cb.pc_bym2(_find_graph(spec.get("on"), fields or {}), **arguments))
    return Param(name, getattr(dist, prior_name)(**arguments, validate_args=True))


def _find_graph(field_name: object, fields: Mapping[str, FieldBinding]) -> Domain:
    """Find the graph of the field ``field_name`` or, if that is None, the only graph of any field."""
    if field_name is not None and field_name not in fields:
        raise build_unknown_name_error("field", field_name, fields)
    graphs = {
        factor
        for name, binding in fields.items()
        if field_name in (None, name)
        for factor in (binding.factors)
        if factor.adjacency is not None
    }
    if len(graphs) != 1:
        raise ValueError("set on to the name of a field that is on one graph.")
    return graphs.pop()


def join_concepts(concepts: Sequence[Concept]) -> Concept:
    """Build the AND of many concepts in linear time, which repeated ``&`` does not."""
    parts = tuple(
        part for concept in concepts for part in (concept.parts if isinstance(concept, And) else [concept])
    )
    return parts[0] if len(parts) == 1 else And(parts)


@dataclass(frozen=True)
class ConceptBuilder:
    """Builds the concepts of sections, which inherit their expression from the enclosing section.

    Attributes
    ----------
    scope : Scope
    on : Expr or None
        The inherited expression; None for the only field.
    tile, tiled_shape
        If ``on`` is a tile, its slices and the shape of the expression that it is cut from.
    """

    scope: Scope
    on: Expr | None = None
    tile: tuple[slice, ...] = ()
    tiled_shape: tuple[int, ...] | None = None
    concept_counter: Iterator[int] = field(default_factory=itertools.count)
    factories: Mapping[str, ConceptFactory] = field(default_factory=collect_concept_factories)

    def build_conjunction(self, specs: Sequence[ConceptSpec], location: str) -> Concept:
        """Build the AND of the sections. ``location`` names them in errors."""
        concepts = []
        for number, spec in enumerate(specs, 1):
            with prefix_errors(location if len(specs) == 1 else f"{location}[{number}]"):
                concepts += [builder.build_concept(spec) for builder in self._split_into_tiles(spec)]
        return join_concepts(concepts)

    def _split_into_tiles(self, spec: ConceptSpec) -> list[ConceptBuilder]:
        """Return one builder for the section's expression, or one for each of its tiles."""
        if self.tile and (spec.on or spec.tiles):
            raise ValueError("inside tiles, a concept acts on the tile. Leave on and tiles out.")
        builder = self if spec.on is None else replace(self, on=self.scope.evaluate_expression(spec.on))
        if spec.tiles is None:
            return [builder]
        e = builder.get_expression()
        tiles = _iterate_tiles(e.shape, spec.tiles, spec.stride or spec.tiles)
        return [replace(builder, on=e[tile], tile=tile, tiled_shape=e.shape) for tile in tiles]

    def get_expression(self) -> Expr:
        if self.on is None and len(self.scope.fields) > 1:
            raise ValueError(f"add on = '...', to say which field is meant: {', '.join(self.scope.fields)}.")
        return self.scope.evaluate_expression(None) if self.on is None else self.on

    def build_concept(self, spec: ConceptSpec) -> Concept:
        if next(self.concept_counter) >= MAX_CONCEPT_COUNT:
            raise ValueError(f"a config is limited to {MAX_CONCEPT_COUNT:,} concepts. Use larger tiles.")
        arguments = spec.arguments
        if "name" in arguments and self.tile:
            arguments["name"] += "".join(f"_{side.start}" for side in self.tile)
        match spec:
            case AndSpec():
                return self.build_conjunction(spec.parts, "parts")
            case EitherSpec():
                branches = {
                    label: self.build_conjunction(parts, f"branch {label!r}")
                    for label, parts in arguments.pop("branches").items()
                }
                return cb.either(branches, **arguments)
            case FuzzyOrSpec():
                factors = {
                    label: self.build_conjunction(
                        parts, f"factor {label + 1 if isinstance(label, int) else label!r}"
                    )
                    for label, parts in arguments.pop("factors").items()
                }
                return cb.fuzzy_or(factors, **arguments)
        e = self.get_expression()
        values = {key: self._evaluate_argument(key, raw, e) for key, raw in arguments.items()}
        return self.factories[spec.concept].build_concept(e if e.shape else np.ones((1, 1)) @ e, **values)

    def _evaluate_argument(self, key: str, raw: UnevaluatedValue | AxisModelSpec, e: Expr) -> object:
        """A template or a strength that covers all tiles is sliced to this one."""
        with prefix_errors(key):
            if isinstance(raw, AxisModelSpec):
                arguments = raw.get_specified("rho", "stationary", "order")
                values = {name: self.scope.evaluate_value(item) for name, item in arguments.items()}
                return getattr(cb, raw.model)(self.scope.get_axis_name(raw.axis, e), **values)
            value = replace(self.scope, subject=e).evaluate_value(raw)
        if not self.tile or key not in ("template", "sd", "weight"):
            return value
        array = value if isinstance(value, Expr) else np.asarray(value)
        return array[self.tile] if array.shape == self.tiled_shape else value


def _iterate_tiles(
    shape: tuple[int, ...], tile_shape: Sequence[int], strides: Sequence[int]
) -> Iterator[tuple[slice, ...]]:
    """Yield blocks that cover the leading axes of an array. Those at its far edges may be smaller."""
    if len(tile_shape) > len(shape):
        raise ValueError(f"tiles has {len(tile_shape)} entries, but the expression has shape {shape}.")
    starts = [
        range(0, min(axis_size, max(axis_size - tile_size + stride, 1)), stride)
        for axis_size, tile_size, stride in zip(shape, tile_shape, strides, strict=False)
    ]
    if (count := math.prod(map(len, starts))) > MAX_CONCEPT_COUNT:
        raise ValueError(
            f"{count:,} tiles are past the limit of {MAX_CONCEPT_COUNT:,} concepts. Use larger tiles."
        )
    for corner in itertools.product(*starts):
        yield tuple(slice(start, start + size) for start, size in zip(corner, tile_shape, strict=True))

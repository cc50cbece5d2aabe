"""The concepts that a config may name: each registered class, and a few that exist only in configs."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Literal, NamedTuple, cast

import numpy as np

import concept_bayes as cb
from concept_bayes.cli.penalties import Penalty
from concept_bayes.cli.signatures import ConfigKey, derive_attribute_keys, derive_parameter_keys
from concept_bayes.model.concept import Concept
from concept_bayes.model.concepts.quadratic import AxisModel, PositiveFloat, QuadraticConcept
from concept_bayes.model.expression import Expr, Operand
from concept_bayes.model.types import ArrayInput
from concept_bayes.registry import MODEL_CLASSES

MAX_CLASS_COUNT = 500


class ConceptFactory(NamedTuple):
    """A function from an expression to a concept, and the config keys that are its other arguments."""

    build_concept: Callable[..., Concept]
    keys: tuple[ConfigKey, ...]


def collect_concept_factories() -> dict[str, ConceptFactory]:
    """Return the factory for each concept name, leaving out those with a required argument that has no key."""
    factories = {name: _derive_factory(function, None) for name, function in _CONFIG_CONCEPTS.items()}
    for registration in MODEL_CLASSES.by_name.values():
        if (
            not issubclass(cls := registration.cls, QuadraticConcept)
            or registration.factory in _REPLACED_FACTORIES
        ):
            continue
        if (name := cls.get_kind()) in (*factories, *_LOGIC_NAMES):
            raise ValueError(
                f"The extension class {cls.__name__} takes the name of the concept {name!r}. Set its kind."
            )
        factories[name] = _derive_factory(
            registration.factory or cls.build, None if registration.factory else cast(Hashable, cls)
        )
    return {name: factory for name, factory in sorted(factories.items()) if factory is not None}


@cache
def _derive_factory(
    function: Callable[..., Concept], cls: type[QuadraticConcept] | None
) -> ConceptFactory | None:
    """``cls`` is given if ``function`` also takes its attributes."""
    keys = derive_parameter_keys(function)
    if cls is not None:
        keys += derive_attribute_keys(cls, cls.list_attribute_names())
    if any(key.is_required and key.value_type is None for key in keys):
        return None
    return ConceptFactory(function, tuple(key for key in keys if key.value_type is not None))


def _build_equal(e: Expr, template: Operand | None = None) -> Concept:
    """An omitted template stays omitted, so that it is checked against the level of the data."""
    return cb.equal(e, template)


def _build_distance(
    e: Expr,
    distance: str,
    scale: PositiveFloat,
    template: Operand | None = None,
    weight: PositiveFloat | None = None,
) -> Concept:
    return cb.distance(e, Penalty(distance, scale), template, weight=weight)


def _build_from_examples(
    e: Expr,
    examples: ArrayInput,
    classes: ArrayInput | None = None,
    shrinkage: float | Literal["auto"] = "auto",
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> Concept:
    """With ``classes``, build the OR of one concept for each class."""
    if classes is None:
        return cb.from_examples(e, examples, shrinkage, weight=weight, sd=sd, name=name, kronecker=kronecker)
    values, labels = np.asarray(examples), np.asarray(classes)
    if labels.shape != values.shape[:1]:
        raise ValueError(
            f"classes has shape {labels.shape}, but examples has {values.shape}. Give one class for each."
        )
    if len(distinct_labels := np.unique(labels)) > MAX_CLASS_COUNT:
        raise ValueError(f"{len(distinct_labels):,} classes are past the limit of {MAX_CLASS_COUNT}.")
    branches = {
        str(label).removesuffix(".0"): cb.from_examples(
            e, values[labels == label], shrinkage, weight=weight, sd=sd, kronecker=kronecker
        )
        for label in distinct_labels
    }
    return cb.either(branches, name=name)


_CONFIG_CONCEPTS: dict[str, Callable[..., Concept]] = {
    "equal": _build_equal,
    "matrix": cb.concept,
    "distance": _build_distance,
    "from_examples": _build_from_examples,
}
_REPLACED_FACTORIES = (cb.concept, cb.equal, cb.from_examples)
_LOGIC_NAMES = ("all", "either", "fuzzy_or")

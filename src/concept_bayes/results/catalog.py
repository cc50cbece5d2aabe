"""The model of a result, with its fields, parameters, data sets and ORs by name."""

import hashlib
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

import jax
import numpy as np

from concept_bayes.domains.values import format_items
from concept_bayes.linalg.compilation import use_float64
from concept_bayes.lowering.logic import OrGraph, OrNode
from concept_bayes.model.concept import Concept, DataConcept
from concept_bayes.model.concepts.fuzzy import FuzzyOr
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.expression import Expr
from concept_bayes.model.field import Field
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.likelihoods.point_process import PointProcessData
from concept_bayes.storage.missing import MissingFunctionError
from concept_bayes.storage.reattach import CodeRecord


@dataclass(frozen=True, eq=False)
class Catalog:
    """The parts of a model by name. No method factorizes a matrix or requires the user's code.

    Attributes
    ----------
    source : Concept
        The model as the user wrote it.
    model : Concept
        The model with its default priors filled in.
    fields : dict of str to Field
        The fields that were sampled.
    code_record : CodeRecord, optional
        For a loaded result, the file's record of the user's code.
    """

    source: Concept
    model: Concept
    fields: dict[str, Field]
    code_record: CodeRecord | None = None

    @cached_property
    def logic(self) -> OrGraph:
        return OrGraph(self.model)

    @cached_property
    def or_nodes(self) -> dict[str, OrNode]:
        """Each OR and each fuzzy OR. The prior probabilities of a fuzzy OR's factors are NaN."""
        fuzzy_or_nodes = [
            OrNode(str(leaf.name), leaf.labels, np.full(len(leaf.labels), np.nan), guards)
            for leaf, guards in zip(self.logic.leaves, self.logic.guards, strict=True)
            if isinstance(leaf, FuzzyOr)
        ]
        return {or_node.name: or_node for or_node in (*self.logic.or_nodes, *fuzzy_or_nodes)}

    @cached_property
    def data(self) -> dict[str, DataConcept]:
        return {leaf.name: leaf for leaf in self.logic.leaves if isinstance(leaf, DataConcept)}

    @cached_property
    def discrete_data(self) -> tuple[str, ...]:
        """The names of the data sets of counts or classes."""
        return tuple(name for name, data in self.data.items() if _is_discrete(data))

    @cached_property
    def weights(self) -> dict[str, Expr]:
        """The equivalent weight of each concept that is given by its sd, and the concepts' derived quantities."""
        concepts = [node for node in self.model.walk() if isinstance(node, QuadraticConcept)]
        weights = {f"{concept.name}_weight": concept.build_equivalent_weight() for concept in concepts}
        for concept in concepts:
            weights |= {f"{concept.name}_{key}": e for key, e in concept.list_derived_quantities().items()}
        reserved = {*self.fields, *self.model.params, *self.or_nodes}
        return {make_unique_name(name, reserved): e for name, e in weights.items() if e is not None}

    def resolve_expression(self, e: object) -> Expr:
        """``e`` if it is an expression, the variable of that name, or for None the user's largest field."""
        if e is None:
            return max(self.source.fields.values(), key=lambda field: field.size)
        if isinstance(e, str):
            variables: dict[str, Expr] = {**self.fields, **self.model.params}
            if e in variables:
                return variables[e]
            return get_by_name(variables | self.weights, e, "field or parameter")
        if not isinstance(e, Expr):
            raise TypeError(
                "Expected an expression such as h.at(...), or the name of a field or parameter, but got "
                f"{type(e).__name__}."
            )
        return e

    def compute_data_hashes(self) -> dict[str, str]:
        """The SHA-256 hash of the values of each data set."""
        return {
            name: hashlib.sha256(get_observed_values(data).tobytes()).hexdigest()
            for name, data in self.data.items()
        }

    def count_dropped_rows(self) -> dict[str, int]:
        """The number of missing values of each data set."""
        observations = [data for data in self.data.values() if isinstance(data, Observation)]
        return {data.name: int(data.y.size - len(data.observed_indices)) for data in observations}


@use_float64
def _is_discrete(data: DataConcept) -> bool:
    """Whether the family's support is discrete. A family that a loaded result lacks counts as continuous."""
    if not isinstance(data, Observation):
        return True
    flags: list[bool] = []
    inputs = [jax.ShapeDtypeStruct(e.shape, float) for e in data.expressions]
    with suppress(MissingFunctionError):
        jax.eval_shape(
            lambda *values: flags.append(data.build_distribution(*values).support.is_discrete), *inputs
        )
    return any(flags)


def get_observed_values(data: DataConcept) -> np.ndarray:
    """The values that are not missing or, for a point process, the count at each node."""
    assert isinstance(data, Observation | PointProcessData)
    return data.values if isinstance(data, Observation) else data.counts.ravel()


def get_by_name[T](items: Mapping[str, T], name: object, kind: str) -> T:
    """``items[name]``, or a ValueError that suggests the closest name of this ``kind``."""
    if isinstance(name, str) and name in items:
        return items[name]
    matches = get_close_matches(str(name), list(items), 1)
    advice = (
        f"Did you mean {matches[0]!r}?" if matches else f"It has {format_items(list(items), 12) or 'none'}."
    )
    raise ValueError(f"This result has no {kind} named {name!r}. {advice}")


def make_unique_name(name: str, reserved: Container[str]) -> str:
    """``name`` with the fewest trailing underscores that make it differ from all ``reserved`` names."""
    while name in reserved:
        name += "_"
    return name

"""Copies of a model in which some nodes are replaced."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import cast

import numpy as np

from concept_bayes.model.concept import Concept
from concept_bayes.model.concepts.fuzzy import FuzzyOr
from concept_bayes.model.concepts.quadratic import AxisModel
from concept_bayes.model.expression import Constant, Expr, Param
from concept_bayes.model.field import LinearTerm


def substitute_parameters(model: Concept, values: Mapping[str, object]) -> Concept:
    """Fix each parameter of ``model`` at its entry in ``values``."""

    def fix_parameter(node: object) -> object:
        return Constant(np.array(values[node.name], float)) if isinstance(node, Param) else node

    return _map_nodes(model, fix_parameter) if values else model


def substitute_beta_f(model: Concept, beta_f: float) -> Concept:
    """Set β_F in every fuzzy OR of ``model``."""
    return _map_nodes(model, lambda node: replace(node, beta_f=beta_f) if isinstance(node, FuzzyOr) else node)


def _map_nodes(model: Concept, replace_node: Callable[[object], object]) -> Concept:
    """Apply ``replace_node`` in postorder to concepts and to expressions with parameters. Shared nodes stay shared."""
    results: dict[int, object] = {}

    def visit_node(node: object) -> object:
        if isinstance(node, tuple):
            return tuple(map(visit_node, node))
        if isinstance(node, Mapping):
            return {key: visit_node(value) for key, value in node.items()}
        if not (
            isinstance(node, Concept | AxisModel | LinearTerm) or (isinstance(node, Expr) and node.params)
        ):
            return node
        if id(node) not in results:
            results[id(node)] = replace_node(node if isinstance(node, Param) else map_attributes(node))
        return results[id(node)]

    def map_attributes(node: object) -> object:
        if not is_dataclass(node) or isinstance(node, type):
            return node
        return replace(
            node, **{item.name: visit_node(getattr(node, item.name)) for item in fields(node) if item.init}
        )

    return cast(Concept, visit_node(model))

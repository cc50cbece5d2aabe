"""The encoding of an object graph as a table of JSON nodes and a list of arrays.

A node is ``[kind, *arguments]``. An argument is a JSON scalar, or ``[n]`` for the earlier node n, so an
object that is used twice is stored once. `concept_bayes.storage.decode` lists the kinds.
"""

import datetime
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import cast

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from concept_bayes.domains import Domain
from concept_bayes.domains.state import encode_column
from concept_bayes.linalg.compilation import use_float64
from concept_bayes.linalg.operators import LinearMap
from concept_bayes.model.concept import Concept
from concept_bayes.model.expression import Expr
from concept_bayes.model.function import Function
from concept_bayes.model.prior_arguments import COMPONENT_TYPES, get_constructor_call
from concept_bayes.registry import MODEL_CLASSES
from concept_bayes.storage.labeled import LABELED_TYPES, split_labeled
from concept_bayes.storage.missing import MissingOperator, MissingPrior
from concept_bayes.storage.objects import find_registration, get_attributes
from concept_bayes.storage.stored_names import FUNCTIONS

type Scalar = bool | int | float | str | None
type Argument = Scalar | list[int]
type Node = list[Argument]

FUNCTION_NAMES = {id(function): name for name, function in FUNCTIONS.items()}

_MAX_OPERATOR_ENTRIES = 2**22  # a larger LinearOperator counts as code of the user's
_SUPPORTED_TYPES = (
    *(int, float, str, datetime.date, tuple, list, frozenset, Mapping, np.ndarray, pd.arrays.DatetimeArray),
    *(np.number, np.bool_, jax.Array, Domain, Concept, Expr, *LABELED_TYPES),
)


def encode_value(value: object) -> tuple[list[Node], list[np.ndarray]]:
    """The nodes and the arrays of ``value``. The user's code is replaced by placeholders.

    Examples
    --------
    >>> encode_value({"a": (1, 2)})[0]
    [['tuple', 1, 2], ['dict', 'a', [0]], ['tuple', [1]]]
    """
    nodes: list[Node] = []
    arrays: list[np.ndarray] = []
    # This references each object, so that its id is not reused.
    node_indices: dict[Hashable, tuple[int, object]] = {}

    def add_value(value: object) -> Argument:
        key = value if isinstance(value, Function) else id(value)
        if key not in node_indices:
            normalized = normalize_value(value)
            if normalized is None or isinstance(normalized, bool | int | float | str):
                return normalized
            if isinstance(normalized, np.ndarray) and normalized.dtype.kind in "biuf":
                arrays.append(normalized)
                nodes.append(["array", len(arrays) - 1])
            else:
                kind, arguments = split_value(normalized)
                nodes.append([kind, *map(add_value, arguments)])
            node_indices[key] = len(nodes) - 1, value
        return [node_indices[key][0]]

    add_value((value,))
    return nodes, arrays


def normalize_value(value: object) -> object:
    """The type that ``value`` has after loading, where that is a simpler one."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, jax.Array):
        return np.asarray(value)
    if isinstance(value, LinearOperator):
        return LinearMap.from_operator(value).matrix if is_stored_as_matrix(value) else value
    if sparse.issparse(value):
        return value if isinstance(value, sparse.csr_array) else sparse.csr_array(value)
    return str(value) if _is_stored_as_text(value) else value


def _is_stored_as_text(value: object) -> bool:
    """Whether no kind of node fits ``value``, as for an enum that labels a branch."""
    is_supported = value is None or isinstance(value, _SUPPORTED_TYPES) or sparse.issparse(value)
    return not (is_supported or find_registration(value) or callable(value))


def _check_attribute_types(instance: object, attributes: Mapping[str, object]) -> None:
    """Reject an attribute that would load as text, which the class of ``instance`` could not use."""
    for key, value in attributes.items():
        if _is_stored_as_text(value):
            raise TypeError(
                f"The attribute {key!r} of {type(instance).__name__} has type {type(value).__name__}, which "
                "cannot be saved. Store numbers, text, arrays or containers of them, or register that class too."
            )


def is_stored_as_matrix(operator: LinearOperator) -> bool:
    row_count, column_count = operator.shape
    return not isinstance(operator, MissingOperator) and row_count * column_count <= _MAX_OPERATOR_ENTRIES


def split_value(value: object) -> tuple[str, Sequence[object]]:
    """The kind and the arguments of the node of a normalised value, other than a scalar or a numeric array."""
    if find_registration(value) or isinstance(value, Concept):
        stored_name, attributes = MODEL_CLASSES.get_stored_name(type(value)), get_attributes(value)
        _check_attribute_types(value, attributes)
        return "object", [stored_name, attributes]
    if id(value) in FUNCTION_NAMES:
        return "function", [FUNCTION_NAMES[id(value)]]
    if isinstance(value, LABELED_TYPES):
        return split_labeled(value)
    match value:
        case tuple():
            return "tuple", value
        case list():
            return "list", value
        case frozenset():
            return "set", sorted(value, key=repr)
        case Mapping():
            return "dict", list(chain.from_iterable(value.items()))
        case np.ndarray() | pd.arrays.DatetimeArray():
            return "column", [encode_column(value)]
        case sparse.csr_array():
            return "sparse", [value.data, value.indices, value.indptr, *value.shape]
        case datetime.date():
            return "moment" if isinstance(value, datetime.datetime) else "date", [value.isoformat()]
        case Domain():
            state = value.to_dict()
            _check_attribute_types(value, cast(Mapping[str, object], state.get("arguments", {})))
            return "domain", [state]
        case LinearOperator():
            return "missing operator", value.shape
        case Expr():
            raise TypeError(
                f"A model that contains a {type(value).__name__} cannot be saved. Use export() for its tables."
            )
    if isinstance(value, COMPONENT_TYPES) and is_storable(value) and (call := get_constructor_call(value)):
        return "numpyro", call
    if isinstance(value, dist.Distribution):
        placeholder = build_prior_placeholder(value)
        return "missing prior", [placeholder.name, placeholder.shape(), placeholder.support]
    return "missing function", [getattr(value, "__name__", type(value).__name__)]


def is_storable(value: object) -> bool:
    """Whether a prior, or a part of one, can be rebuilt without the user's code."""
    if find_registration(value):
        return True
    if isinstance(value, COMPONENT_TYPES):
        call = get_constructor_call(value)
        return call is not None and all(map(is_storable, call[1].values()))
    return all(map(is_storable, value)) if isinstance(value, tuple | list) else not callable(value)


@use_float64
def build_prior_placeholder(prior: dist.Distribution) -> MissingPrior:
    if isinstance(prior, MissingPrior):
        return prior
    support = prior.support if is_storable(prior.support) else dist.constraints.real
    return MissingPrior(type(prior).__name__, prior.shape(), support)

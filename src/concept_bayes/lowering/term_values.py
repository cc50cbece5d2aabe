"""The numbers in a model's terms that depend on its parameters."""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.model.expression import Expr, Values
from concept_bayes.model.term import ONE

UNIT_SCALAR_INDEX = 0
"""The index of the constant 1 in `TermValues.scalars`: the weight of rows that learn nothing."""


class TermValues[Array: (np.ndarray, jax.Array) = np.ndarray](NamedTuple):
    """All that the terms read from the parameters, at one value of them. A pytree.

    Attributes
    ----------
    params : mapping of str to array
        Each parameter by name.
    scalars : array
        The scalar weights, indexed as in `TermValueIndex.scalars`.
    arrays : list of array
        Row weights, multipliers, offsets and covariance matrices, indexed as in `TermValueIndex.arrays`.
    """

    params: Values
    scalars: Array
    arrays: list[Array]


NO_TERM_VALUES = TermValues({}, np.ones(1), [])
"""The values at which to evaluate rows and targets that depend on no parameter."""


class TermValueIndex:
    """The distinct functions of the parameters that terms read, each with its index in a `TermValues`.

    Attributes
    ----------
    scalars, arrays : list of Expr
        Equal expressions share an index, so that rows with the same weight form one group.
    """

    def __init__(self) -> None:
        self.scalars: list[Expr] = [ONE]
        self.arrays: list[Expr] = []
        self._scalar_indices: dict[Hashable, int] = {ONE.key: UNIT_SCALAR_INDEX}
        self._array_indices: dict[Hashable, int] = {}

    def register_scalar(self, expression: Expr) -> int:
        """The index of ``expression`` in `scalars`, to which it is added if it is new."""
        return _register_expression(expression, self.scalars, self._scalar_indices)

    def register_array(self, expression: Expr) -> int:
        """The index of ``expression`` in `arrays`, to which it is added if it is new."""
        return _register_expression(expression, self.arrays, self._array_indices)

    def select(self, scalar_indices: Collection[int], array_indices: Collection[int]) -> TermValueIndex:
        """An index with the constant 1 in place of all other entries, which then cost nothing to evaluate."""
        selected = TermValueIndex()
        selected.scalars = [e if index in scalar_indices else ONE for index, e in enumerate(self.scalars)]
        selected.arrays = [e if index in array_indices else ONE for index, e in enumerate(self.arrays)]
        return selected

    def build_unit_values(self, array_value: float) -> TermValues:
        """Values with every scalar equal to 1, and every array filled with ``array_value``."""
        arrays = [np.full(expression.shape, array_value) for expression in self.arrays]
        return TermValues({}, np.ones(len(self.scalars)), arrays)

    def to_jax_function(self) -> Partial:
        """The JAX function from the parameters by name to their `TermValues`."""
        return Partial(
            _evaluate_term_values,
            [expression.to_jax_function() for expression in self.scalars],
            [expression.to_jax_function() for expression in self.arrays],
        )


def _register_expression(expression: Expr, expressions: list[Expr], indices: dict[Hashable, int]) -> int:
    index = indices.setdefault(expression.key, len(expressions))
    if index == len(expressions):
        expressions.append(expression)
    return index


def _evaluate_term_values(
    scalar_functions: list[Partial], array_functions: list[Partial], params: Values
) -> TermValues[jax.Array]:
    scalars = jnp.stack([function(params).reshape(()) for function in scalar_functions])
    return TermValues(params, scalars, [function(params) for function in array_functions])

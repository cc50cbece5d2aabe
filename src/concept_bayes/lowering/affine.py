"""A linear expression as an affine map of the vector of unknowns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import sparse

from concept_bayes.linalg.convolution import Convolution
from concept_bayes.linalg.operators import (
    ElementaryOperator,
    LinearMap,
    Matrix,
    build_diagonal,
    find_nonzero_columns,
)
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.term_values import NO_TERM_VALUES, TermValueIndex, TermValues
from concept_bayes.model.expression import Constant, Values
from concept_bayes.model.field import LinearExpr


class ParametricPart(NamedTuple):
    """The map ``outer_map @ diag(arrays[multiplier_index]) @ inner_map``. An outer map of None is the identity."""

    outer_map: LinearMap | None
    multiplier_index: int
    inner_map: LinearMap


class AffineMap:
    """A linear expression as A(θ)x − b(θ), with the matrix A and the target b.

    Parameters
    ----------
    expression : LinearExpr
        The expression to lower.
    layout : FieldLayout
        The position of its fields in x.
    value_index : TermValueIndex
        Its multipliers and its offset are registered here, if they are not constant.

    Attributes
    ----------
    size : int
        The number of rows.
    constant_map : LinearMap
        A is this plus the sum of ``parametric_parts``.
    parametric_parts : list of ParametricPart
    offset_index : int or None
        The index of −b in `TermValues.arrays`, or None if b is ``constant_target``.
    constant_target : numpy.ndarray
        Zero if b depends on the parameters.
    """

    def __init__(self, expression: LinearExpr, layout: FieldLayout, value_index: TermValueIndex) -> None:
        self._expression, self.size = expression, expression.size
        constant_maps: list[LinearMap] = []
        self.parametric_parts: list[ParametricPart] = []
        for summand in expression.terms:
            inner_map = layout.embed_map(summand.inner_map, summand.field)
            if summand.multiplier is None:
                constant_maps.append(inner_map)
            else:
                multiplier_index = value_index.register_array(summand.multiplier)
                self.parametric_parts.append(ParametricPart(summand.outer_map, multiplier_index, inner_map))
        self.constant_map: LinearMap = reduce(
            add, constant_maps or [LinearMap.from_operator(sparse.csr_array((self.size, layout.size)))]
        )
        self.offset_index: int | None = None
        self.constant_target: np.ndarray = np.zeros(self.size)
        if isinstance(expression.offset, Constant):
            self.constant_target = -expression.offset.value.ravel()
        elif expression.offset is not None:
            self.offset_index = value_index.register_array(expression.offset)

    @property
    def has_constant_target(self) -> bool:
        return self.offset_index is None

    @property
    def array_indices(self) -> list[int]:
        """The entries of `TermValues.arrays` that A and b read."""
        indices = [part.multiplier_index for part in self.parametric_parts]
        return indices if self.offset_index is None else [*indices, self.offset_index]

    @property
    def maps_of_unknowns(self) -> list[LinearMap]:
        """`constant_map`, followed by the inner map of each parametric part."""
        return [self.constant_map, *(part.inner_map for part in self.parametric_parts)]

    @cached_property
    def columns(self) -> np.ndarray:
        """The indices of the unknowns on which the expression may depend."""
        chains = (chain for linear_map in self.maps_of_unknowns for chain in linear_map.chains)
        return np.unique(np.concatenate([_find_structural_columns(chain) for chain in chains]))

    def evaluate_map(self, term_values: TermValues) -> LinearMap:
        """A, with its convolutions and operators left matrix-free."""
        total = self.constant_map
        for outer_map, multiplier_index, inner_map in self.parametric_parts:
            multiplier = np.broadcast_to(term_values.arrays[multiplier_index], inner_map.shape[0])
            scaled_map = LinearMap.from_operator(build_diagonal(multiplier)) @ inner_map
            total = total + (scaled_map if outer_map is None else outer_map @ scaled_map)
        return total

    def evaluate_matrix(self, term_values: TermValues) -> sparse.csr_array:
        """A, as a sparse matrix."""
        return self.evaluate_map(term_values).matrix

    @cached_property
    def _dense_matrices(self) -> list[np.ndarray]:
        return [linear_map.matrix.toarray() for linear_map in self.maps_of_unknowns]

    def evaluate_dense_matrix(self, term_values: TermValues) -> np.ndarray:
        """A, as an array."""
        constant_matrix, *inner_matrices = self._dense_matrices
        parts = (
            (None if outer_map is None else outer_map.matrix, term_values.arrays[index], inner_matrix)
            for (outer_map, index, _), inner_matrix in zip(self.parametric_parts, inner_matrices, strict=True)
        )
        return _sum_dense_parts(constant_matrix, parts)

    def evaluate_target(self, term_values: TermValues) -> np.ndarray:
        """The target b."""
        if self.offset_index is None:
            return self.constant_target
        return -term_values.arrays[self.offset_index].ravel()

    def build_target_function(self) -> Partial:
        """The JAX function from the parameters by name to b."""
        offset = self._expression.offset
        if offset is None:
            return Partial(_get_constant_target, self.constant_target)
        return Partial(_negate_offset, offset.to_jax_function())

    def build_augmented_function(self, columns: np.ndarray) -> Partial:
        """The JAX function from the parameters by name to the dense matrix [A[:, columns], b]."""
        multipliers = [
            summand.multiplier for summand in self._expression.terms if summand.multiplier is not None
        ]
        parts = [
            (
                None if part.outer_map is None else part.outer_map.matrix.toarray(),
                multiplier.to_jax_function(),
                part.inner_map.matrix[:, columns].toarray(),
            )
            for part, multiplier in zip(self.parametric_parts, multipliers, strict=True)
        ]
        constant_matrix = self.constant_map.matrix[:, columns].toarray()
        return Partial(_evaluate_augmented_matrix, constant_matrix, parts, self.build_target_function())


def build_generic_map(expression: LinearExpr, layout: FieldLayout) -> LinearMap:
    """The map A of ``expression``, with random values for the multipliers that parameters set."""
    value_index, rng = TermValueIndex(), np.random.default_rng(0)
    affine = AffineMap(expression, layout, value_index)
    arrays = [rng.uniform(1, 2, array.shape) for array in value_index.arrays]
    return affine.evaluate_map(NO_TERM_VALUES._replace(arrays=arrays))


def _sum_dense_parts[Array: (np.ndarray, jax.Array)](
    total: Array, parts: Iterable[tuple[Matrix | Array | None, Array, Array]]
) -> Array:
    """``total`` + Σ outer · diag(multiplier) · inner."""
    for outer_matrix, multiplier, inner_matrix in parts:
        scaled_matrix = multiplier.reshape(-1, 1) * inner_matrix
        total = total + (scaled_matrix if outer_matrix is None else outer_matrix @ scaled_matrix)
    return total


def _get_constant_target(target: jax.Array, params: Values) -> jax.Array:
    return target


def _negate_offset(offset: Partial, params: Values) -> jax.Array:
    return -offset(params).ravel()


def _evaluate_augmented_matrix(
    constant_matrix: jax.Array,
    parts: list[tuple[jax.Array | None, Partial, jax.Array]],
    target: Partial,
    params: Values,
) -> jax.Array:
    evaluated_parts = [(outer, multiplier(params), inner) for outer, multiplier, inner in parts]
    return jnp.column_stack([_sum_dense_parts(constant_matrix, evaluated_parts), target(params)])


def _find_structural_columns(chain: Sequence[ElementaryOperator]) -> np.ndarray:
    """The columns in which a product of operators may be nonzero, without forming the product."""
    indices = np.arange(chain[0].shape[0])
    for factor in chain:
        if isinstance(factor, Convolution):
            footprint = replace(factor, psf=(factor.psf != 0).astype(float))
            indices = np.flatnonzero(footprint.rmatvec(np.bincount(indices, minlength=factor.shape[0])) > 0.5)
        elif isinstance(factor, sparse.csr_array):
            indices = find_nonzero_columns(factor if len(indices) == factor.shape[0] else factor[indices])
        else:
            indices = np.arange(factor.shape[1])
    return indices

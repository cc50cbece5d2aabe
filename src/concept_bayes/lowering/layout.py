"""The position of each field in the vector of unknowns."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import sparse
from scipy.sparse.linalg import splu

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.operators import LinearMap, build_diagonal
from concept_bayes.model.concepts.equality import Equal
from concept_bayes.model.constraints import select_independent_rows
from concept_bayes.model.expression import Values
from concept_bayes.model.field import Field


class FieldLayout:
    """All fields of a model, flattened and concatenated into one vector x of unknowns.

    Parameters
    ----------
    user_fields : mapping of str to Field
        The fields that the user declared. They come first in x.
    auxiliary_fields : mapping of str to Field
        The fields that concepts and data introduce, such as the boundary padding of a Matérn field.
    equalities : sequence of Equal
        Homogeneous constraints on these fields, which join their zero sums in `constraints`.

    Attributes
    ----------
    fields : dict of str to Field
        Both kinds, in the order of x.
    slices : dict of str to slice
        The entries of x that belong to each field.
    size, user_size : int
        The length of x, and of its leading part that belongs to ``user_fields``.
    """

    def __init__(
        self,
        user_fields: Mapping[str, Field],
        auxiliary_fields: Mapping[str, Field],
        equalities: Sequence[Equal] = (),
    ) -> None:
        self.user_fields, self.equalities = dict(user_fields), tuple(equalities)
        self.fields = {**user_fields, **auxiliary_fields}
        offsets: list[int] = np.cumsum([0, *(field.size for field in self.fields.values())]).tolist()
        self.slices = {
            name: slice(*bounds) for name, bounds in zip(self.fields, pairwise(offsets), strict=True)
        }
        self.size, self.user_size = offsets[-1], offsets[len(user_fields)]
        self._selections = {
            name: build_selection_matrix(self.get_columns(name), self.size) for name in self.fields
        }

    def get_columns(self, name: str) -> np.ndarray:
        """The indices in x of the field ``name``."""
        return np.arange(self.slices[name].start, self.slices[name].stop)

    def embed_map(self, linear_map: LinearMap, field: Field) -> LinearMap:
        """Convert a map of ``field`` to a map of x."""
        return linear_map if field.size == self.size else linear_map @ self._selections[field.name]

    def unstack_fields(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Each field by name, from an array whose last axis is the vector of unknowns."""
        return {
            name: x[..., self.slices[name]].reshape(*x.shape[:-1], *field.shape)
            for name, field in self.fields.items()
        }

    def build_unstack_function(self) -> Partial:
        """The JAX function x ↦ each field by name."""
        return Partial(_unstack, Static(tuple((name, field.shape) for name, field in self.fields.items())))

    def build_stack_function(self) -> Partial:
        """The JAX function from the user's fields by name to x, with zeros for the auxiliary fields."""
        return Partial(_stack, Static(tuple(self.user_fields)), np.zeros(self.size - self.user_size))

    @cached_property
    def equality_matrix(self) -> sparse.csr_array:
        """The non-zero rows of ``equalities``, each scaled to a largest entry of 1. They may be dependent."""
        blocks = [concept.build_matrix(self.fields)[concept.independent_rows] for concept in self.equalities]
        if not (matrix := sparse.vstack([sparse.csr_array((0, self.size)), *blocks], format="csr")).shape[0]:
            return matrix
        return sparse.csr_array(build_diagonal(1 / abs(matrix).max(axis=1).toarray()) @ matrix)

    @cached_property
    def constraints(self) -> sparse.csr_array:
        """The linearly independent rows C of Cx = 0, which state the fields' zero sums and ``equalities``."""
        zero_sums = [
            field.zero_sum_matrix @ self._selections[name]
            for name, field in self.fields.items()
            if field.sum_to_zero
        ]
        matrix = sparse.vstack([*zero_sums, self.equality_matrix], format="csr")
        return matrix[select_independent_rows(matrix)] if self.equalities else matrix

    def select_constraints(self, columns: np.ndarray) -> sparse.csr_array:
        """The rows of `constraints` that have an entry in ``columns``."""
        return self.constraints[np.diff(self.constraints[:, columns].indptr) > 0]


def compute_constraint_log_volume(constraints: sparse.csr_array) -> float:
    """½ log det CCᵀ over the non-empty rows C, which converts δ(Cx) dx to the surface measure on Cx = 0."""
    rows = constraints[np.diff(constraints.indptr) > 0]
    if not rows.shape[0]:
        return 0.0
    return float(0.5 * np.log(np.abs(splu(sparse.csc_array(rows @ rows.T)).U.diagonal())).sum())


def _unstack(shapes: Static, x: jax.Array) -> dict[str, jax.Array]:
    segments = jnp.split(x, np.cumsum([np.prod(shape) for _, shape in shapes.value])[:-1])
    return {
        name: segment.reshape(shape) for (name, shape), segment in zip(shapes.value, segments, strict=True)
    }


def _stack(names: Static, auxiliary_zeros: jax.Array, fields: Values) -> jax.Array:
    return jnp.concatenate([*(jnp.ravel(fields[name]) for name in names.value), auxiliary_zeros])

"""The NumPyro constraint, and its bijection, for fields with zero sums or other constraints Cx = 0."""

from functools import cached_property, lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms
from scipy import linalg, sparse

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.state import compute_digest
from concept_bayes.linalg.null_space import split_column_components
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.model.constraints import extract_dense_rows
from concept_bayes.model.expression import Values

# Both admit values that were computed in float32.
_SUM_TOLERANCE = 1e-4  # relative to the sum of the magnitudes in a row
_ENTRY_TOLERANCE = 1e-6  # relative to the largest magnitude, for a row whose entries are all zero


class Subspace:
    """The arrays of ``shape`` with Cx = 0, for the rows C of ``matrix``. It is hashable by value."""

    def __init__(self, shape: tuple[int, ...], matrix: sparse.csr_array) -> None:
        self.shape, self.matrix = shape, matrix
        self._digest = compute_digest([list(shape), matrix.data, matrix.indices, matrix.indptr])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subspace) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def flatten_values(self, x: ArrayLike) -> jax.Array:
        """Reshape the trailing axes of ``x``, which have ``shape``, to one."""
        array = jnp.asarray(x, float)
        return array.reshape(*array.shape[: array.ndim - len(self.shape)], self.matrix.shape[1])

    def contains(self, x: ArrayLike) -> jax.Array:
        """Whether each array in a batch satisfies the constraints, to single precision."""
        values = self.flatten_values(x)
        bounds = _SUM_TOLERANCE * abs(values) + _ENTRY_TOLERANCE * abs(values).max(-1, keepdims=True)
        return (abs(_multiply(self.matrix, values)) <= _multiply(abs(self.matrix), bounds)).all(-1)

    @cached_property
    def _reflection(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The V of a block reflector I − 2VVᵀ (Schreiber and Parlett, 1988), and the indices that are not pivots.

        The reflector exchanges the span of the pivots' unit vectors E with that of the rows, which must be
        independent. V spans Q + E, for the orthonormal basis Q of the rows that makes EᵀQ symmetric.
        """
        blocks, block_columns, pivots = [], [], []
        for rows in split_column_components(sparse.csr_array(self.matrix.T)):
            columns, block = extract_dense_rows(self.matrix, rows)
            basis = np.linalg.qr(block.T)[0]
            basis = basis @ linalg.polar(basis[: len(rows)].T)[0]
            blocks.append(sparse.coo_array(np.linalg.qr(basis + np.eye(*basis.shape))[0]))
            block_columns.append(columns)
            pivots.append(columns[: len(rows)])
        size = self.matrix.shape[1]
        normals = build_selection_matrix(np.concatenate(block_columns), size).T @ sparse.block_diag(blocks)
        return sparse.csr_array(normals), np.setdiff1d(np.arange(size), np.concatenate(pivots))

    @property
    def free_indices(self) -> np.ndarray:
        """The unit vectors that `apply_reflection` maps to an orthonormal basis of the subspace."""
        return self._reflection[1]

    def apply_reflection(self, x: jax.Array) -> jax.Array:
        """Apply the reflector, which is its own inverse, along the last axis."""
        normals = self._reflection[0]
        return x - 2 * _multiply(normals, _multiply(normals.T, x))


def _multiply(matrix: sparse.sparray, x: jax.Array) -> jax.Array:
    """Apply ``matrix`` along the last axis of ``x``, in the precision of ``x``."""
    entries = sparse.coo_array(matrix)
    zeros = jnp.zeros((*x.shape[:-1], entries.shape[0]), x.dtype)
    return zeros.at[..., entries.row].add(x[..., entries.col] * entries.data.astype(x.dtype))


class _SubspaceMixin:
    """NumPyro's pytree and equality protocols, for an object whose only state is a static subspace."""

    def __init__(self, subspace: Subspace) -> None:
        self.subspace = subspace

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, Subspace]]]:
        return (), ((), {"subspace": self.subspace})

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, type(self)) and other.subspace == self.subspace


class ZeroSums(_SubspaceMixin, constraints.Constraint):
    """Some weighted sums of the entries are zero."""

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return len(self.subspace.shape)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self.subspace.contains(x)

    def feasible_like(self, prototype: ArrayLike) -> jax.Array:
        return jnp.zeros_like(prototype)

    def __repr__(self) -> str:
        return "ZeroSums()"


def _select_field_rows(layout: FieldLayout, name: str) -> np.ndarray:
    """A mask of the constraints that involve only the field ``name``."""
    matrix = layout.constraints
    return np.asarray(np.diff(matrix[:, layout.slices[name]].indptr) == np.diff(matrix.indptr))


def has_coupled_constraints(layout: FieldLayout) -> bool:
    """Whether a constraint involves several fields, so that the fields' own supports do not imply it."""
    return not np.any([_select_field_rows(layout, name) for name in layout.fields], axis=0).all()


@lru_cache(maxsize=16)
def build_field_support(layout: FieldLayout, name: str) -> constraints.Constraint:
    """`ZeroSums` for a field that has constraints of its own, and all real arrays of its shape otherwise."""
    shape, rows = layout.fields[name].shape, layout.constraints[_select_field_rows(layout, name)]
    if not rows.shape[0]:
        return constraints.independent(constraints.real, len(shape))
    return ZeroSums(Subspace(shape, rows[:, layout.slices[name]]))


def build_equality_test(layout: FieldLayout) -> Partial:
    """The JAX function from the user's fields by name to whether they satisfy ``layout.equalities``."""
    support = ZeroSums(Subspace((layout.size,), layout.equality_matrix)) if layout.equalities else None
    return Partial(_test_equalities, support, layout.build_stack_function())


def _test_equalities(support: ZeroSums | None, stack_fields: Partial, fields: Values) -> jax.Array:
    return jnp.array(True) if support is None else support(stack_fields(fields))


class _ZeroSumsTransform(_SubspaceMixin, transforms.Transform):
    """An isometry onto `ZeroSums`, from vectors with one entry for each of its dimensions."""

    domain = constraints.real_vector

    @property
    def codomain(self) -> ZeroSums:  # type: ignore[override]
        return ZeroSums(self.subspace)

    def __call__(self, x: jax.Array) -> jax.Array:
        subspace = self.subspace
        padded = jnp.zeros((*x.shape[:-1], subspace.matrix.shape[1]), jnp.result_type(x))
        padded = padded.at[..., subspace.free_indices].set(x)
        return subspace.apply_reflection(padded).reshape(self.forward_shape(x.shape))

    def _inverse(self, y: jax.Array) -> jax.Array:
        subspace = self.subspace
        return subspace.apply_reflection(subspace.flatten_values(y))[..., subspace.free_indices]

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: object = None) -> jax.Array:
        return jnp.zeros(x.shape[:-1], jnp.result_type(x))

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], *self.subspace.shape)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: len(shape) - len(self.subspace.shape)], len(self.subspace.free_indices))


@transforms.biject_to.register(ZeroSums)
def _build_bijection(constraint: ZeroSums) -> transforms.Transform:
    return _ZeroSumsTransform(constraint.subspace)

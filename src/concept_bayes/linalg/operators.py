"""Linear maps as sums of products of operators, so that a convolution need not be expanded to a matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from concept_bayes.linalg.callbacks import apply_operator, apply_operator_adjoint
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.convolution import Convolution

type Matrix = sparse.csr_array | np.ndarray
type MatVec = Callable[[np.ndarray], np.ndarray]
type ElementaryOperator = sparse.csr_array | Convolution | LinearOperator

MAX_MATRIX_ENTRIES = 2**26
"""The limit on the entries of an expanded matrix-free map: about 0.8 GB in CSR format."""

_MIN_DENSE_FRACTION = 0.15  # of non-zero entries, above which BLAS is faster than a sparse product
_MAX_GATHERED_ROW_ENTRIES = 16  # rows this short are gathered in JAX even if the matrix is dense
_COO_COST_RATIO = 3  # of an entry in the coordinate layout to one in the ELLPACK layout
_MIN_SLICE_LENGTH = (
    64  # the bounds of a slice are compiled in, so shorter selections share the code of a gather
)
_PROBED_COLUMN_COUNT = 4
_EXPANSION_BLOCK_WIDTH = 256  # columns of the identity per product with a `LinearOperator`


def build_identity(size: int) -> sparse.csr_array:
    return sparse.eye_array(size, format="csr")


def build_diagonal(values: np.ndarray) -> sparse.csr_array:
    return sparse.diags_array(np.asarray(values, float), format="csr")


def find_selected_indices(matrix: sparse.csr_array) -> np.ndarray | None:
    """The distinct indices for which ``matrix @ x`` is ``x[indices]``, or None if there are none."""
    if (np.diff(matrix.indptr) != 1).any() or (matrix.data != 1).any():
        return None
    return matrix.indices if np.bincount(matrix.indices).max(initial=0) <= 1 else None


def is_identity(operator: object) -> bool:
    if not isinstance(operator, sparse.csr_array) or operator.shape[0] != operator.shape[1]:
        return False
    indices = find_selected_indices(operator)
    return indices is not None and bool((indices == np.arange(len(indices))).all())


def find_nonzero_columns(matrix: sparse.csr_array) -> np.ndarray:
    """The indices of the columns that have a stored entry."""
    return np.flatnonzero(np.bincount(matrix.indices, minlength=matrix.shape[1]))


def to_dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def has_dense_pattern(matrix: Matrix) -> bool:
    """Whether dense arithmetic is faster than sparse for ``matrix``."""
    return (
        isinstance(matrix, np.ndarray) or matrix.nnz > _MIN_DENSE_FRACTION * matrix.shape[0] * matrix.shape[1]
    )


def multiply_matrices(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """``left @ right``, by BLAS if both have dense patterns."""
    if has_dense_pattern(left) and has_dense_pattern(right):
        return sparse.csr_array(left.toarray() @ right.toarray())
    return sparse.csr_array(left @ right)


def estimate_entry_count(operator: ElementaryOperator) -> int:
    """The number of non-zero entries; for a `LinearOperator`, extrapolated from a few of its columns."""
    if not isinstance(operator, LinearOperator):
        return operator.nnz
    size = operator.shape[1]
    columns = np.random.default_rng(0).choice(size, min(size, _PROBED_COLUMN_COUNT), replace=False)
    entry_counts = [np.count_nonzero(operator @ (1.0 * (np.arange(size) == column))) for column in columns]
    return round(size * np.mean(entry_counts))


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A sum of products of sparse matrices, convolutions and SciPy linear operators.

    Parameters
    ----------
    chains : tuple of tuple of operators
        The factors of each product, from left to right.
    """

    chains: tuple[tuple[ElementaryOperator, ...], ...]

    @classmethod
    def from_operator(
        cls, operator: LinearMap | ElementaryOperator | sparse.sparray | ArrayLike
    ) -> LinearMap:
        if isinstance(operator, LinearMap):
            return operator
        if isinstance(operator, Convolution | LinearOperator):
            return cls(((operator,),))
        if np.iscomplexobj(operator):
            raise TypeError("A matrix must hold real numbers. Stack its real and imaginary parts.")
        return cls(((sparse.csr_array(operator, dtype=float),),))

    @property
    def shape(self) -> tuple[int, int]:
        chain = self.chains[0]
        return chain[0].shape[0], chain[-1].shape[1]

    @property
    def is_explicit(self) -> bool:
        """Whether the map is one sparse matrix."""
        return len(self.chains) == 1 and len(self.chains[0]) == 1 and sparse.issparse(self.chains[0][0])

    @property
    def entry_count(self) -> int:
        """An estimate of the number of entries in `matrix`."""
        return sum(max(map(_bound_entry_count, chain)) for chain in self.chains)

    def __matmul__(self, other: LinearMap | ElementaryOperator | sparse.sparray | ArrayLike) -> LinearMap:
        right_chains = LinearMap.from_operator(other).chains
        return LinearMap(
            tuple(_concatenate_chains(left, right) for left in self.chains for right in right_chains)
        )

    def __add__(self, other: LinearMap) -> LinearMap:
        if self.is_explicit and other.is_explicit:
            return LinearMap.from_operator(self.matrix + other.matrix)
        return LinearMap(self.chains + other.chains)

    def apply(self, x: np.ndarray) -> np.ndarray:
        """The product with a vector, or with each column of a matrix."""
        return reduce(np.add, (reduce(_apply_forward, reversed(chain), x) for chain in self.chains))

    def apply_adjoint(self, y: np.ndarray) -> np.ndarray:
        """The product of the transpose with a vector."""
        return reduce(np.add, (reduce(_apply_transpose, chain, y) for chain in self.chains))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The explicit matrix. Raises ValueError above `MAX_MATRIX_ENTRIES`."""
        if self.is_explicit:
            return self.chains[0][0]
        if self.entry_count > MAX_MATRIX_ENTRIES:
            raise ValueError(
                f"This model needs the matrix of a {self.shape[0]} × {self.shape[1]} operator, which has "
                f"more than {MAX_MATRIX_ENTRIES:,} entries. Use a coarser grid or a smaller point-spread function."
            )
        return sparse.csr_array(
            sum(reduce(multiply_matrices, map(_expand_operator, chain)) for chain in self.chains)
        )

    def to_jax_function(self) -> Partial:
        """The map as a JAX function of a vector."""
        return Partial(_apply_chains, [list(map(_operator_to_jax_function, chain)) for chain in self.chains])


def _bound_entry_count(operator: ElementaryOperator) -> int:
    """Expanding a `LinearOperator` computes its zeros too."""
    return math.prod(operator.shape) if isinstance(operator, LinearOperator) else operator.nnz


def _concatenate_chains(
    left: tuple[ElementaryOperator, ...], right: tuple[ElementaryOperator, ...]
) -> tuple[ElementaryOperator, ...]:
    if sparse.issparse(left[-1]) and sparse.issparse(right[0]):
        return (*left[:-1], multiply_matrices(left[-1], right[0]), *right[1:])
    return left + right


def _apply_forward(x: np.ndarray, operator: ElementaryOperator) -> np.ndarray:
    return np.apply_along_axis(operator.matvec, 0, x) if isinstance(operator, Convolution) else operator @ x


def _apply_transpose(y: np.ndarray, operator: ElementaryOperator) -> np.ndarray:
    if isinstance(operator, LinearOperator):
        return apply_operator_adjoint(operator, y)
    return operator.T @ y if isinstance(operator, sparse.csr_array) else operator.rmatvec(y)


def _expand_operator(operator: ElementaryOperator) -> sparse.csr_array:
    if not isinstance(operator, LinearOperator):
        return operator.tocsr()
    size, width = operator.shape[1], _EXPANSION_BLOCK_WIDTH
    blocks = (np.eye(size, min(width, size - start), -start) for start in range(0, size, width))
    return sparse.hstack([sparse.csr_array(operator @ block) for block in blocks], format="csr")


def _operator_to_jax_function(operator: ElementaryOperator) -> Partial:
    if isinstance(operator, Convolution):
        return operator.to_jax_function()
    if isinstance(operator, LinearOperator) and operator.shape[0] * operator.shape[1] > MAX_MATRIX_ENTRIES:
        return Partial(_apply_on_host, Static(operator))
    return matrix_to_jax_function(_expand_operator(operator))


def _apply_on_host(operator: Static[LinearOperator], x: jax.Array) -> jax.Array:
    return apply_operator(operator.value, x)


def _apply_chains(chains: list[list[Partial]], x: jax.Array) -> jax.Array:
    return reduce(jnp.add, (reduce(lambda y, function: function(y), reversed(chain), x) for chain in chains))


def matrix_to_jax_function(matrix: Matrix) -> Partial:
    """``x ↦ matrix @ x`` in JAX, in the fastest layout: identity, slice, dense or sparse."""
    if isinstance(matrix, np.ndarray):
        return Partial(jnp.matmul, matrix)
    row_count, column_count = matrix.shape
    if row_count and is_identity(matrix):
        return Partial(jnp.asarray)
    indices = find_selected_indices(matrix)
    if indices is not None and row_count >= _MIN_SLICE_LENGTH and (np.diff(indices) == 1).all():
        return Partial(_take_slice, Static((int(indices[0]), int(indices[-1]) + 1)))
    entry_counts = np.diff(matrix.indptr)
    width = entry_counts.max(initial=0)
    if width > max(_MAX_GATHERED_ROW_ENTRIES, _MIN_DENSE_FRACTION * column_count) and has_dense_pattern(
        matrix
    ):
        return Partial(jnp.matmul, matrix.toarray())
    rows = np.repeat(np.arange(row_count, dtype=np.int32), entry_counts)
    positions = np.arange(matrix.nnz) - matrix.indptr[rows]
    # One more entry in every row pays if enough rows have it. The others overflow (Bell and Garland, 2009).
    width = int((_COO_COST_RATIO * np.bincount(positions) >= row_count).sum())
    overflows, fits = positions >= width, positions < width
    columns, values = np.zeros((width, row_count), np.int32), np.zeros((width, row_count))
    slots = positions[fits], rows[fits]
    columns[slots], values[slots] = matrix.indices[fits], matrix.data[fits]
    overflow = rows[overflows], matrix.indices[overflows].astype(np.int32), matrix.data[overflows]
    return Partial(_multiply_hybrid, columns, values, overflow if overflows.any() else None)


def _take_slice(bounds: Static[tuple[int, int]], x: jax.Array) -> jax.Array:
    return jnp.asarray(x)[slice(*bounds.value)]


def _gather_unchecked(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.asarray(x).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _multiply_hybrid(
    columns: jax.Array,
    values: jax.Array,
    overflow: tuple[jax.Array, jax.Array, jax.Array] | None,
    x: jax.Array,
) -> jax.Array:
    """The product with a matrix in the ELLPACK layout, plus one in the coordinate layout."""
    product = (values * _gather_unchecked(x, columns)).sum(0)
    if overflow is None:
        return product
    rows, columns, values = overflow
    return product.at[rows].add(
        values * _gather_unchecked(x, columns), indices_are_sorted=True, mode="promise_in_bounds"
    )

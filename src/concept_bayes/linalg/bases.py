"""Bases in which operators on a grid are diagonal, or nearly so."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy import ndimage

from concept_bayes.domains.spectral import apply_trigonometric_basis, compute_frequencies
from concept_bayes.linalg.convolution import Convolution

_SMOOTHING_WINDOW = 5  # frequencies per axis, over which a stochastic estimate of a spectrum is averaged


def apply_kronecker_product[Array: (np.ndarray, jax.Array)](
    matrices: Sequence[Array | int], x: Array
) -> Array:
    """(X₁ ⊗ X₂ ⊗ ...) x for a flat ``x``, in NumPy or JAX. An integer stands for the identity of that size."""
    for matrix in matrices:
        x = (
            x.reshape(matrix, -1).T
            if isinstance(matrix, int)
            else x.reshape(matrix.shape[1], -1).T @ matrix.T
        )
    return x.ravel()


@jax.custom_vjp
def multiply_row(row: jax.Array, matrix: ArrayLike, transpose: ArrayLike) -> jax.Array:
    """``row @ matrix`` for a constant matrix, in the one layout that XLA's CPU backend runs quickly for a few rows.

    The others take up to six times as long. The barriers keep XLA from folding a transposition into the product.
    """
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(row) @ matrix)


multiply_row.defvjp(
    lambda row, matrix, transpose: (multiply_row(row, matrix, transpose), (transpose, matrix)),
    lambda matrices, cotangent: (multiply_row(cotangent, *matrices), None, None),
)


class Basis(ABC):
    """A square matrix X that maps coefficients c to values x = Xc at the nodes.

    Methods take and return flat vectors, and preserve their floating-point type.

    Attributes
    ----------
    key : hashable
        Equal to the ``basis_key`` of each `Spectrum` whose eigenvalues apply in this basis.
    is_orthonormal : bool
        Whether XᵀX = I.
    """

    key: Hashable
    is_orthonormal: bool

    @abstractmethod
    def apply(self, coefficients: np.ndarray) -> np.ndarray:
        """Xc."""

    @abstractmethod
    def apply_adjoint(self, x: np.ndarray) -> np.ndarray:
        """Xᵀx."""

    @abstractmethod
    def estimate_gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        """The approximate diagonal of Xᵀ diag(weights) X."""

    @property
    @abstractmethod
    def dual(self) -> Basis:
        """X⁻ᵀ, whose `apply_adjoint` maps values at the nodes to coefficients."""

    def smooth_values(self, values: np.ndarray) -> np.ndarray:
        """Average noisy ``values``, one per basis vector, over similar basis vectors."""
        return values

    def compute_convolution_eigenvalues(self, convolution: Convolution) -> np.ndarray | None:
        """The eigenvalues of ``convolution``, or None if this basis does not diagonalize it."""
        return None


class TrigonometricBasis(Basis):
    """The orthonormal DCT-II basis along ``cosine_axes``, and the Hartley basis along ``periodic_axes``.

    Along the remaining axes of ``shape`` it is the identity.
    """

    is_orthonormal = True

    def __init__(
        self, shape: tuple[int, ...], cosine_axes: tuple[int, ...] = (), periodic_axes: tuple[int, ...] = ()
    ) -> None:
        self._shape, self._cosine_axes, self._periodic_axes = shape, cosine_axes, periodic_axes
        self._axes = (*cosine_axes, *periodic_axes)
        layout = tuple((size, axis in periodic_axes) for axis, size in enumerate(shape))
        self.key = ("waves", layout) if self._axes else None

    def apply(self, coefficients: np.ndarray) -> np.ndarray:
        coefficients = coefficients.reshape(self._shape)
        return apply_trigonometric_basis(coefficients, self._cosine_axes, self._periodic_axes).ravel()

    def apply_adjoint(self, x: np.ndarray) -> np.ndarray:
        x = x.reshape(self._shape)
        return apply_trigonometric_basis(x, self._cosine_axes, self._periodic_axes, is_adjoint=True).ravel()

    def estimate_gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        means = weights.reshape(self._shape).mean(self._axes, keepdims=True)
        return np.broadcast_to(means, self._shape).ravel()

    @property
    def dual(self) -> Basis:
        return self

    def smooth_values(self, values: np.ndarray) -> np.ndarray:
        values = values.reshape(self._shape)
        for axis in self._axes:  # not a running sum, in which large values would cancel the small ones
            values = ndimage.correlate1d(values, np.full(_SMOOTHING_WINDOW, 1 / _SMOOTHING_WINDOW), axis)
        return values.ravel()

    def compute_convolution_eigenvalues(self, convolution: Convolution) -> np.ndarray | None:
        """The point-spread function must be even along each axis, with the boundary rule of the basis."""
        if convolution.grid_shape != self._shape or not convolution.is_even:
            return None
        cosines = []
        for axis, width in enumerate(convolution.psf.shape):
            boundary = (
                "wrap" if axis in self._periodic_axes else "reflect" if axis in self._cosine_axes else None
            )
            if width > 1 and convolution.boundaries[axis] != boundary:
                return None
            frequencies = compute_frequencies(self._shape[axis], axis in self._periodic_axes)
            cosines.append(np.cos(np.outer(frequencies, np.arange(width) - width // 2)))
        return apply_kronecker_product(cosines, convolution.psf)


class KroneckerBasis(Basis):
    """The Kronecker product of one square matrix per axis."""

    is_orthonormal = False

    def __init__(self, matrices: list[np.ndarray], key: Hashable) -> None:
        self.key, self._matrices = key, matrices

    def apply(self, coefficients: np.ndarray) -> np.ndarray:
        matrices = [matrix.astype(coefficients.dtype, copy=False) for matrix in self._matrices]
        return apply_kronecker_product(matrices, coefficients)

    def apply_adjoint(self, x: np.ndarray) -> np.ndarray:
        return apply_kronecker_product([matrix.T.astype(x.dtype, copy=False) for matrix in self._matrices], x)

    def estimate_gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        return apply_kronecker_product([matrix.T**2 for matrix in self._matrices], weights)

    @property
    def dual(self) -> Basis:
        return KroneckerBasis([np.linalg.inv(matrix).T for matrix in self._matrices], None)

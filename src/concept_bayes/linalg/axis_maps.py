"""Bases of one axis that are applied by a function, because they are too large to store or depend on parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import fft, sparse, special

from concept_bayes.domains.spectral import AxisLayout, build_trigonometric_bases, compute_frequencies
from concept_bayes.linalg.bases import apply_kronecker_product, multiply_row
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.operators import matrix_to_jax_function

MAX_DENSE_WAVE_COUNT = 512
"""On a longer axis, an FFT is quicker than a product with a matrix of sinusoids."""

_WINDOW_WIDTH = 6  # of the interpolation between frequencies, which then has a relative error of 1e-5
_WINDOW_SHAPE = np.pi * math.sqrt((0.75 * _WINDOW_WIDTH) ** 2 - 0.8)  # Beatty, Nishimura and Pauly (2005)


class AxisMap(ABC):
    """A matrix X whose columns are basis vectors.

    Attributes
    ----------
    shape : tuple of int
        The numbers of nodes and of coefficients.
    is_parametric : bool
        Whether X depends on the parameters.
    """

    shape: tuple[int, int]
    is_parametric: bool = False

    @property
    @abstractmethod
    def cost(self) -> float:
        """The approximate seconds of a product with one vector, and of its adjoint."""

    @abstractmethod
    def to_jax_function(self) -> Partial:
        """The JAX function from the parameters by name, and a vector c, to Xc."""

    @abstractmethod
    def apply_adjoint(self, rows: np.ndarray) -> np.ndarray:
        """``rows @ X``, at any typical value of the parameters."""


type AxisBasis = np.ndarray | AxisMap | int
"""A matrix whose columns are basis vectors, a map that stands for one, or the size of an identity matrix."""


@dataclass(frozen=True, eq=False)
class FourierMap(AxisMap):
    """Sinusoids, as a sparse matrix that gives the real and imaginary parts of a spectrum, and its inverse FFT."""

    shape: tuple[int, int]
    spreading: sparse.csr_array
    scales: np.ndarray

    @classmethod
    def from_waves(cls, node_count: int, frequencies: np.ndarray, amplitudes: np.ndarray) -> FourierMap:
        """Column k is the real part of ``amplitudes[k] · exp(i · frequencies[k] · j)`` at node j.

        Multiples of π / ``node_count`` are exact. Other frequencies use a non-uniform FFT (Dutt and Rokhlin, 1993).
        """
        positions = frequencies * node_count / np.pi
        if np.abs(positions - positions.round()).max() < 1e-8:
            size, scales = 2 * node_count, np.ones(node_count)
            indices, entries = positions.round()[None], amplitudes[None]
        else:
            size, middle = 2 * fft.next_fast_len(node_count, real=True), node_count // 2
            positions = frequencies * size / (2 * np.pi)
            indices = np.ceil(positions - _WINDOW_WIDTH / 2) + np.arange(_WINDOW_WIDTH)[:, None]
            offsets = indices - positions
            window = special.i0(_WINDOW_SHAPE * np.sqrt(np.abs(1 - (2 * offsets / _WINDOW_WIDTH) ** 2)))
            entries = amplitudes * window * np.exp(-2j * np.pi * offsets * middle / size)
            angles = np.pi * _WINDOW_WIDTH * (np.arange(node_count) - middle) / size
            roots = np.sqrt(_WINDOW_SHAPE**2 - angles**2)
            scales = roots / (_WINDOW_WIDTH * np.sinh(roots))
            entries, scales = entries * scales[middle], scales / scales[middle]
        indices = indices.astype(int) % size
        entries = np.where(indices > size // 2, entries.conj(), entries)
        indices = np.minimum(indices, size - indices)
        entries = np.where(indices % (size // 2), size / 2 * entries, size * entries.real)
        columns = np.broadcast_to(np.arange(len(frequencies)), indices.shape).ravel()
        parts = [
            sparse.csr_array((part.ravel(), (indices.ravel(), columns)), (size // 2 + 1, len(frequencies)))
            for part in (entries.real, entries.imag)
        ]
        return cls((node_count, len(frequencies)), sparse.vstack(parts, format="csr"), scales)

    @property
    def cost(self) -> float:
        return 1e-5 + 3e-9 * self.spreading.nnz + 2e-8 * self.shape[0]

    def to_jax_function(self) -> Partial:
        return Partial(_apply_fourier_map, matrix_to_jax_function(self.spreading), self.scales)

    def apply_adjoint(self, rows: np.ndarray) -> np.ndarray:
        size = self.spreading.shape[0] - 2
        spectra = fft.rfft(rows * self.scales, size) * (2 / size)
        spectra[:, [0, -1]] /= 2
        return np.hstack([spectra.real, spectra.imag]) @ self.spreading


def _apply_fourier_map(
    spread: Partial, scales: jax.Array, params: Mapping[str, jax.Array], coefficients: jax.Array
) -> jax.Array:
    real, imaginary = jnp.split(spread(coefficients), 2)
    return jnp.fft.irfft(jax.lax.complex(real, imaginary))[: len(scales)] * scales


def build_wave_bases(layout: AxisLayout) -> list[AxisBasis]:
    """The bases of `build_trigonometric_bases`, with an FFT for each long axis."""
    bases: list[AxisBasis] = []
    for size, is_periodic in layout:
        if size <= MAX_DENSE_WAVE_COUNT:
            bases += build_trigonometric_bases(((size, is_periodic),))
            continue
        frequencies = compute_frequencies(size, is_periodic)
        amplitudes = np.sqrt(np.where(frequencies > 0, 2, 1)) * np.exp(0.5j * frequencies)
        amplitudes = np.full(size, 1 - 1j) if is_periodic else amplitudes
        bases.append(FourierMap.from_waves(size, frequencies, amplitudes / np.sqrt(size)))
    return bases


def get_basis_shape(basis: AxisBasis) -> tuple[int, ...]:
    return (basis, basis) if isinstance(basis, int) else basis.shape


def apply_adjoint_bases(bases: Sequence[AxisBasis], values: np.ndarray) -> np.ndarray:
    """(X₁ ⊗ X₂ ⊗ ...)ᵀ ``values``, in NumPy."""
    for basis in bases:
        rows = values.reshape(get_basis_shape(basis)[0], -1).T
        if isinstance(basis, AxisMap):
            values = basis.apply_adjoint(rows)
        else:
            values = rows if isinstance(basis, int) else rows @ basis
    return values.ravel()


def bases_to_jax_function(bases: Sequence[AxisBasis]) -> Partial:
    """The JAX function from the parameters by name, and c, to (X₁ ⊗ X₂ ⊗ ...) c."""
    if len(bases) == 1 and isinstance(matrix := bases[0], np.ndarray):
        return Partial(_multiply_vector, np.ascontiguousarray(matrix.T), matrix)
    factors: list[Static[int] | np.ndarray | tuple[Static[int], Partial]] = []
    for basis in bases:
        if isinstance(basis, AxisMap):
            factors.append((Static(basis.shape[1]), basis.to_jax_function()))
        else:
            factors.append(Static(basis) if isinstance(basis, int) else basis)
    return Partial(_apply_bases, factors)


def _multiply_vector(
    transpose: jax.Array, matrix: jax.Array, params: Mapping[str, jax.Array], coefficients: jax.Array
) -> jax.Array:
    return multiply_row(coefficients, transpose, matrix)


def _apply_bases(
    factors: list[Static[int] | jax.Array | tuple[Static[int], Partial]],
    params: Mapping[str, jax.Array],
    x: jax.Array,
) -> jax.Array:
    for factor in factors:
        if isinstance(factor, tuple):
            size, apply_map = factor
            x = jax.vmap(apply_map, (None, 1))(params, x.reshape(size.value, -1))
        else:
            x = apply_kronecker_product([factor.value if isinstance(factor, Static) else factor], x)
    return x.ravel()

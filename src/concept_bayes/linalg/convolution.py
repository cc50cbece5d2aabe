"""Convolution on a grid: by FFT in NumPy or JAX, or as a sparse matrix."""

from dataclasses import dataclass
from functools import cached_property, reduce
from types import ModuleType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import fft, sparse

from concept_bayes.domains import Grid
from concept_bayes.linalg.compilation import Static

BOUNDARIES: dict[str, Literal["symmetric", "reflect", "edge", "wrap", "constant"]] = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
"""The mode of ``numpy.pad`` for each boundary name of ``scipy.ndimage``."""

_MAX_DIRECT_TAP_COUNT = 16  # Up to here, JAX sums shifted copies more quickly than it runs an FFT.


class _FftPlan(NamedTuple):
    array_module: ModuleType
    fft_module: ModuleType
    fft_shape: tuple[int, ...]
    output_window: tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Convolution:
    """The linear map of ``scipy.ndimage.convolve`` on flattened arrays.

    Parameters
    ----------
    grid_shape : tuple of int
        The shape of the input and the output.
    psf : numpy.ndarray
        The point-spread function, with one axis per axis of the grid.
    boundaries : tuple of str
        A key of `BOUNDARIES` for each axis.
    """

    grid_shape: tuple[int, ...]
    psf: np.ndarray
    boundaries: tuple[str, ...]

    @classmethod
    def from_grid(cls, grid: Grid, psf: np.ndarray, boundary: str) -> Convolution:
        """The convolution along the numeric axes of ``grid``, which wraps along the periodic ones."""
        label_axes = tuple(index for index, axis in enumerate(grid.axes) if axis.is_label)
        if psf.ndim != len(grid.axes) - len(label_axes) or not psf.any():
            raise ValueError(
                f"The point-spread function must be non-zero, with one axis for each numeric axis of {grid}."
            )
        if boundary not in BOUNDARIES:
            raise ValueError(f"Unknown boundary {boundary!r}. Choose from {', '.join(BOUNDARIES)}.")
        boundaries = tuple("wrap" if axis.is_periodic else boundary for axis in grid.axes)
        return cls(grid.shape, np.expand_dims(psf, label_axes), boundaries)

    @property
    def shape(self) -> tuple[int, int]:
        size = int(np.prod(self.grid_shape))
        return size, size

    @property
    def nnz(self) -> int:
        """An upper bound on the non-zero entries of the matrix, under SciPy's name."""
        return self.shape[0] * int(np.count_nonzero(self.psf))

    @property
    def is_even(self) -> bool:
        """Whether the point-spread function has an odd width and is symmetric, along every axis."""
        psf, tolerance = self.psf, 1e-14 * np.abs(self.psf).max()
        return all(
            width % 2 and np.abs(psf - np.flip(psf, axis)).max() <= tolerance
            for axis, width in enumerate(psf.shape)
        )

    @cached_property
    def _padding_indices(self) -> np.ndarray:
        """For each node of the padded grid, the one-based index of the node that it copies, or 0 for a zero."""
        indices = np.arange(1, self.shape[0] + 1).reshape(self.grid_shape)
        for axis, (width, boundary) in enumerate(zip(self.psf.shape, self.boundaries, strict=True)):
            pad_widths = [(0, 0)] * indices.ndim
            pad_widths[axis] = (width - 1) // 2, width // 2
            indices = np.pad(indices, pad_widths, mode=BOUNDARIES[boundary])
        return indices

    @cached_property
    def _fft_shape(self) -> tuple[int, ...]:
        return tuple(fft.next_fast_len(size, real=True) for size in self._padding_indices.shape)

    @property
    def _output_window(self) -> tuple[slice, ...]:
        sizes = zip(self.psf.shape, self.grid_shape, strict=True)
        return tuple(slice(width - 1, width - 1 + size) for width, size in sizes)

    @cached_property
    def _transfer_function(self) -> np.ndarray:
        return fft.rfftn(self.psf, self._fft_shape)

    def matvec(self, x: np.ndarray) -> np.ndarray:
        plan = _FftPlan(np, fft, self._fft_shape, self._output_window)
        return _convolve(Static(plan), self._padding_indices, self._transfer_function, x)

    def rmatvec(self, y: np.ndarray) -> np.ndarray:
        padded = np.zeros(self._fft_shape)
        padded[self._output_window] = y.reshape(self.grid_shape)
        correlation = fft.irfftn(fft.rfftn(padded) * self._transfer_function.conj(), self._fft_shape)
        cropped = correlation[tuple(slice(size) for size in self._padding_indices.shape)]
        return np.bincount(self._padding_indices.ravel(), cropped.ravel(), self.shape[1] + 1)[1:]

    def tocsr(self) -> sparse.csr_array:
        flipped = np.flip(self.psf)
        taps = np.nonzero(flipped)
        windows = np.lib.stride_tricks.sliding_window_view(self._padding_indices, self.psf.shape)
        size, tap_count = self.shape[0], len(taps[0])
        rows, columns = np.repeat(np.arange(size), tap_count), windows[(..., *taps)].ravel()
        one_based = sparse.csr_array((np.tile(flipped[taps], size), (rows, columns)), shape=(size, size + 1))
        return one_based[:, 1:]

    def to_jax_function(self) -> Partial:
        if np.count_nonzero(self.psf) <= _MAX_DIRECT_TAP_COUNT:
            flipped = np.flip(self.psf)
            windows = tuple(
                tuple(map(slice, start, np.add(start, self.grid_shape).tolist(), strict=True))
                for start in np.argwhere(flipped).tolist()
            )
            return Partial(_sum_taps, Static(windows), self._padding_indices, flipped[flipped != 0])
        plan = _FftPlan(jnp, jnp.fft, self._fft_shape, self._output_window)
        return Partial(_convolve, Static(plan), self._padding_indices, self._transfer_function)


def _sum_taps(
    windows: Static[tuple[tuple[slice, ...], ...]],
    padding_indices: jax.Array,
    weights: jax.Array,
    x: jax.Array,
) -> jax.Array:
    padded = jnp.concatenate([jnp.zeros(1, x.dtype), x])[padding_indices]
    return reduce(
        jnp.add, (weights[index] * padded[window] for index, window in enumerate(windows.value))
    ).ravel()


def _convolve[Array: (np.ndarray, jax.Array)](
    plan: Static[_FftPlan], padding_indices: Array, transfer_function: Array, x: Array
) -> Array:
    xp, fft_module, fft_shape, output_window = plan.value
    padded = xp.concatenate([xp.zeros(1, x.dtype), x])[padding_indices]
    return fft_module.irfftn(fft_module.rfftn(padded, fft_shape) * transfer_function, fft_shape)[
        output_window
    ].ravel()

"""A basis for one axis of a grid in which every stationary covariance is diagonal, up to a small error.

A covariance at the lag h is the integral of its aliased spectrum S(ω) cos(ωh) over [0, π]. The basis is a
quadrature rule for this integral, with nodes at the solutions of nω + ψ(ω) = kπ. With ψ = 0 it is the DCT-II of n
nodes, which reflects the kernel at both ends. Here ψ is the phase of an all-pass filter whose zeros are in geometric
progression, which suppresses the reflection at all lengths in their range, for one more coefficient per zero. It is
the spectral counterpart of the optimal geometric grids of Ingerman, Druskin and Knizhnerman (2000).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import fft

from concept_bayes.domains.spectral import build_trigonometric_bases, compute_frequencies
from concept_bayes.linalg.axis_maps import MAX_DENSE_WAVE_COUNT, AxisBasis, FourierMap, build_wave_bases

WHITE_NOISE_LENGTH = 0.2
"""The length, in cells, below which a squared exponential is white noise: neighbors have a correlation of 4e-6."""

MIN_VARIANCE = 1e-20
"""The floor of a spectrum of unit variance. Its reciprocal, in a gradient, is far from overflow in float32."""

_ALIASES = 2 * np.pi * np.arange(-4, 5)  # at `WHITE_NOISE_LENGTH`, the omitted aliases add less than 1e-6
_FFT_ERROR = 1e-14  # relative to the largest entry, with a margin of 100
_BISECTION_COUNT = 60


class FrequencySample(NamedTuple):
    """A few basis vectors of ``axis``, with their eigenvalues and their weights in a mean over all frequencies."""

    axis: SpectralAxis
    indices: np.ndarray
    eigenvalues: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class SpectralAxis:
    """The basis of one numeric axis. All lengths are in cells.

    Attributes
    ----------
    node_count : int
        n.
    is_periodic : bool
        Whether distances are chords of a circle. The basis is then Hartley's, and exact.
    max_length : float
        The largest kernel length whose reflection is suppressed.
    zero_spacing : float
        The logarithm of the ratio of consecutive zeros. The reflection is about exp(−π² / 2 ``zero_spacing``).
    """

    node_count: int
    is_periodic: bool
    max_length: float
    zero_spacing: float

    @cached_property
    def _zeros(self) -> np.ndarray:
        """The tⱼ of ψ(ω) = Σⱼ 2 arctan(tan(ω/2) / tⱼ). A zero at 1 is equivalent to half a cell at each end."""
        # An odd count would need one more node, at ω = π.
        pair_count = np.ceil((np.log1p(2 * self.max_length) / self.zero_spacing + 1) / 2)
        return np.exp(-self.zero_spacing * np.arange(2 * pair_count))

    @property
    def size(self) -> int:
        """The number of basis vectors."""
        return self.node_count + (0 if self.is_periodic else len(self._zeros))

    @cached_property
    def frequencies(self) -> np.ndarray:
        """The quadrature nodes in radians per cell."""
        if self.is_periodic:
            return compute_frequencies(self.node_count, True)
        frequencies, phases = np.zeros(self.size), np.pi * np.arange(self.size)
        for step in np.pi / 2.0 ** np.arange(1, _BISECTION_COUNT):
            trial = frequencies + step
            filter_phases = 2 * np.arctan(np.tan(trial / 2)[:, None] / self._zeros).sum(1)
            frequencies = np.where(self.node_count * trial + filter_phases <= phases, trial, frequencies)
        return frequencies

    @cached_property
    def _quadrature_weights(self) -> np.ndarray:
        """The weights of the trapezoid rule in the phase. They sum to about 1."""
        square_sines = np.sin(self.frequencies / 2)[:, None] ** 2
        delays = self._zeros / (self._zeros**2 * (1 - square_sines) + square_sines)
        return np.where(self.frequencies > 0, 1.0, 0.5) / (self.node_count + delays.sum(1))

    @cached_property
    def basis(self) -> np.ndarray:
        """X, with a row for each node. XXᵀ = I, so white noise of variance 1 has coefficients of variance 1."""
        if self.is_periodic:
            return build_trigonometric_bases(((self.node_count, True),))[0]
        positions = np.arange(self.node_count) - (self.node_count - 1) / 2
        phases = np.outer(positions, self.frequencies) + np.pi / 2 * (np.arange(self.size) % 4)
        return np.sqrt(2 * self._quadrature_weights) * np.cos(phases)

    def build_axis_basis(self) -> AxisBasis:
        """`basis`, as an FFT if the axis is long."""
        if self.is_periodic:
            return build_wave_bases(((self.node_count, True),))[0]
        if self.node_count <= MAX_DENSE_WAVE_COUNT:
            return self.basis
        phases = np.pi / 2 * (np.arange(self.size) % 4) - (self.node_count - 1) / 2 * self.frequencies
        amplitudes = np.sqrt(2 * self._quadrature_weights) * np.exp(1j * phases)
        return FourierMap.from_waves(self.node_count, self.frequencies, amplitudes)

    @cached_property
    def _mean_squares(self) -> np.ndarray:
        """The mean square of each column of `basis`, from the Dirichlet kernel."""
        cycles = self.frequencies / np.pi
        means = (-1) ** np.arange(self.size) * np.sinc(self.node_count * cycles) / np.sinc(cycles)
        return self._quadrature_weights * (1 + means)

    @property
    def eigenvalues(self) -> np.ndarray:
        """The eigenvalue of the negative second difference for each basis vector."""
        return (2 * np.sin(self.frequencies / 2)) ** 2

    @cached_property
    def frequency_sample(self) -> FrequencySample:
        """About a dozen frequencies, in geometric progression near zero and evenly spaced near π."""
        if not self.is_periodic:
            axis = SpectralAxis(3, False, self.max_length, min(self.zero_spacing, 0.7))
            return FrequencySample(axis, np.arange(axis.size), axis.eigenvalues, axis._mean_squares)
        half = self.node_count // 2
        wavenumbers = np.append(np.geomspace(1, half, half.bit_length() + 1), np.linspace(0, half, 5))
        indices = np.unique(wavenumbers.round().astype(int))
        edges = np.concatenate([[0], (indices[1:] + indices[:-1]) / self.node_count, [1]])
        return FrequencySample(self, indices, self.eigenvalues[indices], np.diff(edges))

    @cached_property
    def padding(self) -> tuple[np.ndarray, np.ndarray]:
        """The stiffnesses and the masses, from the inside out, of a chain that extends each end of the axis.

        With unit masses and stiffnesses at the nodes, the whole chain's eigenvectors there are `basis`. The two
        arrays are the terms of the continued fraction of its compliance, in s = −eigenvalue (Cauer's form).
        """
        if self.is_periodic:
            return np.zeros(0), np.zeros(0)
        count = len(self._zeros) // 2
        # The compliance is (E + O) / 2O, for the even part E of Π (tⱼ + τ), τ times its odd part O, and τ² = s/(4 + s).
        coefficients = np.poly(-self._zeros)[::-1]
        powers = np.array([np.poly([0] * power + [-4] * (count - power)) for power in range(count + 1)])
        odd = coefficients[1::2] @ powers[1:]
        numerator, denominator, terms = coefficients[::2] @ powers + odd, 2 * odd[:-1], []
        for _ in range(2 * count):
            terms.append(numerator[0] / denominator[0])
            remainder = numerator - terms[-1] * np.pad(denominator, (0, len(numerator) - len(denominator)))
            numerator, denominator = denominator, remainder[1:]
        return 1 / np.array(terms[::2]), np.array(terms[1::2])

    def compute_rbf_variances(self, lengths: np.ndarray) -> np.ndarray:
        """Compute the coefficients' variances under the kernel exp(−r²/2ℓ²), in a row for each ℓ of ``lengths``."""
        lengths = np.maximum(lengths, WHITE_NOISE_LENGTH)[:, None]
        if self.is_periodic:
            chords = np.sin(np.pi * np.arange(self.node_count) / self.node_count) * self.node_count / np.pi
            variances = fft.fft(np.exp(-0.5 * (chords / lengths) ** 2)).real
            return np.maximum(variances, 0) + _FFT_ERROR * variances[:, :1]
        spectra = np.zeros((len(lengths), self.size))
        for alias in _ALIASES:
            spectra += np.exp(-0.5 * (lengths * (self.frequencies + alias)) ** 2)
        # The mean variance of the nodes is set to 1, so that the kernel tends to a constant beyond `max_length`.
        return spectra / (spectra @ self._mean_squares)[:, None] + MIN_VARIANCE

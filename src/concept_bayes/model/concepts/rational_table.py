"""The cheapest rational approximation of a Matérn spectrum, tabulated over its learned lengths."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import jax
import numpy as np

from concept_bayes.model.concepts.rational_fit import RationalForm, SpectrumSample
from concept_bayes.model.concepts.spectral_basis import SpectralAxis
from concept_bayes.model.concepts.spectrum import MAX_LEARNED_LENGTH

MAX_SD_ERROR = 0.05
"""The accepted estimate of the relative error of a posterior sd."""

MAX_ACCURATE_LENGTH = 3
"""The largest learned ℓ, in extents of the grid, at which the error is estimated."""

_MAX_DEGREE = 7  # a higher one is too ill-conditioned to factor at lengths above a few cells
_MIN_IMPROVEMENT = 0.9  # a larger form must multiply the error by less than this
_MIN_LENGTH = 0.15  # in cells; neighbors are then nearly independent
_SPACINGS = (0.35, 0.35, 0.5, 0.9)  # in log length, by the number of learned lengths
_PROBE_COUNT = 24
_PROBE_FREQUENCY_COUNT = 600
_TABLE_FREQUENCY_COUNT = 250


class RationalFit(NamedTuple):
    """A form, the cubic B-spline of its log coefficients, and the estimated relative error of a posterior sd.

    ``entries`` has an axis for the components, one for the monomials, and one for each learned length.
    """

    form: RationalForm
    entries: np.ndarray
    sd_error: float


@dataclass(frozen=True)
class RationalTable:
    """The coefficients of a `RationalForm`, on a regular grid with a dimension for each learned log length.

    Attributes
    ----------
    axes : tuple of SpectralAxis
        Their ``max_length`` is the length at the last entry.
    nu : float
        ν.
    dimensions : tuple of int
        The dimension along which each axis's length varies, or −1 if it is fixed.
    """

    axes: tuple[SpectralAxis, ...]
    nu: float
    dimensions: tuple[int, ...]

    @cached_property
    def membership(self) -> np.ndarray:
        """Whether each dimension, in rows, scales each axis."""
        return np.equal.outer(np.arange(max(self.dimensions) + 1), self.dimensions)

    @property
    def spacing(self) -> float:
        return _SPACINGS[min(len(self.membership), len(_SPACINGS) - 1)]

    @property
    def min_form(self) -> RationalForm:
        return RationalForm(len(self.axes), min(int(np.ceil(self.nu + len(self.axes) / 2)), _MAX_DEGREE), 1)

    @cached_property
    def _max_lengths(self) -> np.ndarray:
        return np.array([axis.max_length for axis in self.axes])

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        log_ranges = np.log((self.membership * self._max_lengths).max(1) / _MIN_LENGTH)
        return tuple(int(log_range / self.spacing) + 3 for log_range in log_ranges)

    def _sample_spectrum(self, positions: np.ndarray, max_size: int) -> SpectrumSample:
        """``positions`` has rows of fractional indices. Index 1 is the longest length, and 0 is a guard entry."""
        lengths = self._max_lengths * np.exp(self.spacing * (1 - positions) @ self.membership)
        return SpectrumSample(self.axes, self.nu, lengths, max_size)

    @cached_property
    def _probe_positions(self) -> np.ndarray:
        """A Latin hypercube sample of the range in which the error is estimated."""
        if not self._shape:
            return np.zeros((1, 0))
        start = 1 + np.log(MAX_LEARNED_LENGTH / MAX_ACCURATE_LENGTH) / self.spacing
        positions = np.linspace(start, np.array(self._shape) - 2, _PROBE_COUNT * len(self._shape))
        return np.random.default_rng(0).permuted(positions, axis=0)

    @cached_property
    def _probes(self) -> SpectrumSample:
        return self._sample_spectrum(self._probe_positions, _PROBE_FREQUENCY_COUNT)

    @cached_property
    def fit(self) -> RationalFit:
        """Raise the degree or the number of components, whichever helps more, until the fit is accurate or stalls."""
        candidates, best_form, best_mean_error = [self.min_form], self.min_form, np.inf
        while True:
            mean_errors: dict[RationalForm, float] = {}
            for form in sorted(candidates, key=lambda form: form.separator_width):
                # A fit at the probes alone rejects most forms, at a fraction of the cost of the table.
                errors = self._probes.estimate_sd_errors(form, self._probes.fit_log_coefficients(form))
                if errors.max() <= MAX_SD_ERROR and (fit := self._tabulate(form)).sd_error <= MAX_SD_ERROR:
                    return fit
                mean_errors[form] = np.mean(errors**4) ** 0.25
            if min(mean_errors.values()) >= _MIN_IMPROVEMENT * best_mean_error:
                return self._tabulate(best_form)
            best_form, best_mean_error = min(mean_errors.items(), key=lambda item: item[1])
            candidates = [replace(best_form, component_count=best_form.component_count + 1)]
            if best_form.degree < _MAX_DEGREE:
                candidates.append(replace(best_form, degree=best_form.degree + 1))

    def _tabulate(self, form: RationalForm) -> RationalFit:
        sample = self._sample_spectrum(np.array(list(np.ndindex(self._shape)), float), _TABLE_FREQUENCY_COUNT)
        entries = np.moveaxis(sample.fit_log_coefficients(form, self._shape), 0, -1)
        entries = entries.reshape(*entries.shape[:2], *self._shape)
        for axis, size in enumerate(self._shape, 2):
            # The spline interpolates every entry, and has no curvature at the guard entries.
            collocation = _compute_b_spline(np.subtract.outer(np.arange(size), np.arange(size)))
            collocation[[0, -1]] = np.eye(size)[[0, -1]]
            entries = np.moveaxis(np.tensordot(np.linalg.inv(collocation), entries, (1, axis)), 0, axis)
        interpolated = np.array([interpolate_entries(entries, list(row)) for row in self._probe_positions])
        return RationalFit(form, entries, self._probes.estimate_sd_errors(form, interpolated).max())


get_rational_table = lru_cache(maxsize=32)(RationalTable)
"""`RationalTable`, cached because a model is lowered several times."""


def interpolate_entries[Array: (np.ndarray, jax.Array)](entries: Array, positions: list[Array]) -> Array:
    """Evaluate the spline on the last axes of ``entries`` at fractional indices, which saturate at its ends."""
    for position in positions[::-1]:
        size = entries.shape[-1]
        entries = entries @ _compute_b_spline(position.clip(1, size - 2) - np.arange(size))
    return entries


def _compute_b_spline[Array: (np.ndarray, jax.Array)](x: Array) -> Array:
    return ((2 - abs(x)).clip(0) ** 3 - 4 * (1 - abs(x)).clip(0) ** 3) / 6

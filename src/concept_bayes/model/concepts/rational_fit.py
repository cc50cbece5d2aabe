"""A rational approximation of the Matérn's aliased spectrum on a lattice.

The field is a sum of independent Markov fields, as in Bolin, Simas and Xiong (2024). The precision of each is a
polynomial in the axes' Laplacians with positive coefficients, and so a sum of squares. A degree above α = ν + d/2
corrects the highest frequencies, and each further component extends a fractional power by a decade of frequencies.
"""

from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import product

import numpy as np
from scipy import ndimage, special

from concept_bayes.model.concepts.spectral_basis import SpectralAxis
from concept_bayes.model.concepts.spectrum import build_scale_mixture, sum_outer_products

MIN_NOISE_SD = 1e-3
"""The smallest noise, relative to the kernel's sd, for which the fit controls the error."""

_BAND_COUNT = 10
_DAMPINGS = np.geomspace(0.03, 1e-4, 24)  # one for each step
_MAX_STEP = 0.7  # in a log coefficient
_SMOOTHING_WIDTHS = np.geomspace(4, 0.7, len(_DAMPINGS))  # in table entries


@dataclass(frozen=True)
class RationalForm:
    """The spectrum Σⱼ 1 / Σₖ wⱼₖ Πᵢ μᵢ^``exponents[k, i]``, for the eigenvalues μᵢ of the second differences."""

    axis_count: int
    degree: int
    component_count: int

    @cached_property
    def exponents(self) -> np.ndarray:
        indices = product(range(self.degree + 1), repeat=self.axis_count)
        return np.array([index for index in indices if sum(index) <= self.degree])

    @property
    def separator_width(self) -> int:
        """The number of unknowns for each node of a line that separates the grid in a sparse factorization."""
        return self.degree * self.component_count

    def compute_monomials(self, eigenvalues: np.ndarray) -> np.ndarray:
        """Map eigenvalues of shape (rows, axes, frequencies) to monomials of shape (rows, monomials, frequencies)."""
        powers = eigenvalues[:, :, None] ** np.arange(self.degree + 1)[:, None]
        return reduce(np.multiply, (powers[:, axis, column] for axis, column in enumerate(self.exponents.T)))


class SpectrumSample:
    """The exact spectrum at a sample of frequencies, and the bands that determine posterior variances.

    Under data of precision τ at every node, the posterior variance is ∫ S / (1 + τS) dω. Its relative error is a mean
    of the relative errors of S, with weights proportional to S / (1 + τS)². There is one such band for each τ, and
    one for the differences along each axis.

    Parameters
    ----------
    axes : tuple of SpectralAxis
        The axes of the lattice.
    nu : float
        ν.
    lengths : numpy.ndarray
        Rows of lengths in cells, one for each axis. Results have a leading axis for these rows, and coefficients
        then have an axis for the components, smoothest first, and one for the monomials.
    max_size : int
        The limit on the number of frequencies for each row, which bounds the cost.
    """

    def __init__(self, axes: tuple[SpectralAxis, ...], nu: float, lengths: np.ndarray, max_size: int) -> None:
        self._nu, self._lengths = nu, lengths
        samples = [axis.frequency_sample for axis in axes]
        eigenvalues = np.array(list(product(*(sample.eigenvalues for sample in samples)))).T
        volumes = reduce(np.kron, [sample.weights for sample in samples])
        scales, weights = build_scale_mixture(nu, lengths.max(), len(axes))

        @cache
        def compute_factor(axis_index: int, length: float) -> np.ndarray:
            sample = samples[axis_index]
            return sample.axis.compute_rbf_variances(length * scales)[:, sample.indices]

        rows = []
        for row in lengths:
            spectrum = sum_outer_products(weights, [compute_factor(*each) for each in enumerate(row)])
            levels = np.geomspace(10 * spectrum.max(), spectrum.min() / 10 + MIN_NOISE_SD**2, _BAND_COUNT)
            bands = volumes * spectrum / (spectrum + levels[:, None]) ** 2
            bands = np.vstack([bands, *(bands[::3] * values for values in eigenvalues)])
            bands /= bands.sum(1, keepdims=True)
            indices, probabilities = _sample_systematically(bands.mean(0), max_size)
            rows.append((eigenvalues[:, indices], spectrum[indices], bands[:, indices] / probabilities))
        self._eigenvalues, self._spectra, self._bands = map(np.array, zip(*rows, strict=True))

    def _compute_log_errors(self, form: RationalForm, log_coefficients: np.ndarray) -> np.ndarray:
        precisions = np.exp(log_coefficients) @ form.compute_monomials(self._eigenvalues)
        return np.log((1 / precisions).sum(1) / self._spectra)

    def estimate_sd_errors(self, form: RationalForm, log_coefficients: np.ndarray) -> np.ndarray:
        """Estimate the largest relative error of a posterior sd, from the mean and the mean square in each band."""
        log_errors = self._compute_log_errors(form, log_coefficients)
        means, mean_squares = (np.matvec(self._bands, log_errors**power) for power in (1, 2))
        # The factors are measured against dense algebra. A rough kernel's variances average over more frequencies,
        # so errors of opposite signs cancel more.
        errors = np.maximum(0.8 * abs(means), min(0.2 + 0.2 * self._nu, 0.6) * np.sqrt(mean_squares))
        return np.expm1(errors.max(1))

    def _guess_log_coefficients(self, form: RationalForm) -> np.ndarray:
        """Apply a quadrature rule to y^−β ∝ ∫ t^−β / (y + t) dt, for y = 1 − ℓ²Δ/2ν and the fraction β of α."""
        exponents, count = form.exponents, form.component_count
        degrees, alpha = exponents.sum(1), self._nu + form.axis_count / 2
        degree = min(np.ceil(alpha), form.degree)
        fraction = min(alpha - degree + 1, 1)
        scales = self._lengths**2 / (2 * self._nu) * max(alpha / degree, 1)
        max_values = 1 + 1 / (0.5 / scales.sum(1) + MIN_NOISE_SD ** (2 / self._nu))
        poles = (max_values[:, None] ** ((np.arange(count) + 1 - fraction) / count))[..., None]
        polynomials = poles * special.binom(degree - 1, degrees) + special.binom(degree - 1, degrees - 1)
        polynomials *= poles ** (fraction - 1)
        if count > 1 and self._nu < 0.3 * form.axis_count:  # the aliases of a rough kernel act as white noise
            polynomials[:, -1] = special.binom(degree, degrees) * poles[:, -1] ** (alpha - degrees)
        multinomials = special.factorial(degrees) / special.factorial(exponents).prod(1)
        monomial_scales = multinomials * np.exp(np.log(scales) @ exponents.T)[:, None]
        # Since ω^2α = μ^α (1 + αμ/12 + ...) for μ ≤ 4, each monomial contributes to its multiples of higher degree.
        excess = exponents - exponents[:, None]
        contributions = np.where((excess >= 0).all(2), min(alpha / 12, 0.25) ** excess.sum(2), 0)
        contributions = np.where(degrees > degree, contributions, np.eye(len(degrees)))
        log_coefficients = np.log((polynomials * monomial_scales) @ contributions)
        mean_errors = np.vecdot(self._bands.mean(1), self._compute_log_errors(form, log_coefficients))
        return log_coefficients + mean_errors[:, None, None]

    def fit_log_coefficients(self, form: RationalForm, table_shape: tuple[int, ...] = ()) -> np.ndarray:
        """Minimize the square errors of the log spectrum, by damped Gauss–Newton steps on all rows at once.

        Many coefficients fit equally well. If the rows form a regular grid of ``table_shape``, each step starts from
        a local average, so that neighboring rows reach solutions between which one can interpolate.
        """
        monomials, initial = form.compute_monomials(self._eigenvalues), self._guess_log_coefficients(form)
        offsets, identity = np.zeros_like(initial), np.eye(initial[0].size)
        for damping, width in zip(_DAMPINGS, _SMOOTHING_WIDTHS, strict=True):
            table, dimensions = offsets.reshape(*table_shape, -1), tuple(range(len(table_shape)))
            if table_shape:
                offsets = ndimage.gaussian_filter(table, width, mode="nearest", axes=dimensions).reshape(
                    initial.shape
                )
            coefficients = np.exp(initial + offsets)
            components = 1 / (coefficients @ monomials)
            spectra = components.sum(1, keepdims=True)
            derivatives = (components**2 / spectra)[:, :, None] * monomials[:, None] * coefficients[..., None]
            log_errors = np.log(spectra / self._spectra[:, None])
            # Weighting each band by its error approximates a minimax fit.
            band_weights = log_errors**2 @ self._bands.mT + 1e-4
            weights = band_weights / band_weights.sum(2, keepdims=True) @ self._bands
            jacobian = derivatives.reshape(len(initial), len(identity), -1)
            weighted = jacobian * weights
            steps = np.linalg.solve(weighted @ jacobian.mT + damping * identity, weighted @ log_errors.mT)
            steps = steps.reshape(initial.shape)
            offsets += steps / np.hypot(1, abs(steps).max((1, 2), keepdims=True) / _MAX_STEP)
        return initial + offsets


def _sample_systematically(weights: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Select up to ``size`` indices with probabilities proportional to ``weights``, but at most 1; return both."""
    if len(weights) <= size:
        return np.arange(len(weights)), np.ones(len(weights))
    ascending = np.sort(weights)
    scale = ((size - np.arange(size)) / ascending.cumsum()[::-1][:size]).max()
    probabilities = np.minimum(scale * weights, 1)
    cumulative = probabilities.cumsum()
    indices = np.searchsorted(cumulative, (np.arange(size) + 0.5) * cumulative[-1] / size)
    return indices, probabilities[indices] * size / cumulative[-1]

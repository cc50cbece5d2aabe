"""Cosine bases and the spectra of priors in them, for the peers. Lengths are in grid steps."""

from functools import reduce

import numpy as np
from scipy import special

# The trapezoid rule over log variances: its step, and a start below which a Gaussian kernel is white noise.
_LOG_VARIANCE_STEP = 0.3
_MIN_VARIANCE = 1e-4
_MIN_EIGENVALUE = 1e-16
_LOG_LENGTH_STEP = 0.1  # linear interpolation at this step errs by under 0.3% in an sd


def build_cosine_basis(size, indices=None, frequency_count=None):
    """The orthonormal DCT-II basis, as columns: the rows ``indices`` of its first ``frequency_count``."""
    indices = np.arange(size) if indices is None else indices
    frequencies = np.arange(frequency_count or size)
    return np.cos(np.pi * np.outer(indices + 0.5, frequencies) / size) * np.sqrt(
        (1 + (frequencies > 0)) / size
    )


def compute_laplacian_spectrum(shape):
    """The eigenvalues of the graph Laplacian of a grid, whose eigenvectors are the cosine basis."""
    return reduce(np.add.outer, [(2 * np.sin(np.pi * np.arange(size) / size / 2)) ** 2 for size in shape])


def compute_intrinsic_sds(shape):
    """The sds of the cosine coefficients of a first-order intrinsic prior with weight 1; zero for the level."""
    eigenvalues = compute_laplacian_spectrum(shape)
    return np.divide(1, np.sqrt(eigenvalues), out=np.zeros(shape), where=eigenvalues > 0)


def compute_correlation(distances, nu, xp=np):
    """The Matérn correlation at unit length, for ν of ½, 3/2 or 5/2; the squared exponential for ν = ∞."""
    if nu == np.inf:
        return xp.exp(-0.5 * distances**2)
    z = (2 * nu) ** 0.5 * distances
    return {0.5: 1, 1.5: 1 + z, 2.5: 1 + z + z**2 / 3}[nu] * xp.exp(-z)


def _compute_gaussian_spectra(variances, size):
    """Σⱼ exp(−j²/2v) cos(ωj) for each variance v, at the frequencies ω of the cosine basis."""
    frequencies, variances = np.pi * np.arange(size) / size, variances[:, None]
    lags = np.arange(-6, 7)
    direct_sums = np.exp(-(lags**2) / (2 * variances)) @ np.cos(np.outer(lags, frequencies))
    aliases = sum(np.exp(-0.5 * variances * (frequencies + 2 * np.pi * k) ** 2) for k in (-1, 0, 1))
    return np.where(variances < 1, direct_sums, np.sqrt(2 * np.pi * variances) * aliases)


def compute_kernel_spectra(shape, nu, lengths):
    """The eigenvalues, for each of ``lengths``, of the Matérn correlation on a grid with reflecting boundaries.

    They are those of the circulant embedding on the grid and its mirror images, with aliasing, so the kernel is
    exact away from the boundaries. The Matérn is a mixture of squared exponentials over a Gamma(ν, ν) variance,
    and each of those is separable.
    """
    lengths = np.asarray(lengths, dtype=float)
    if nu == np.inf:
        variances, weights = lengths**2, np.eye(len(lengths))
    else:
        variances = np.exp(
            np.arange(np.log(_MIN_VARIANCE), np.log(80 * lengths.max() ** 2), _LOG_VARIANCE_STEP)
        )
        ratios = nu * variances / lengths[:, None] ** 2
        weights = _LOG_VARIANCE_STEP * ratios**nu * np.exp(-ratios) / special.gamma(nu)
        weights[:, 0] /= 1 - np.exp(-nu * _LOG_VARIANCE_STEP)  # the geometric series of all smaller variances
    spectra = np.ones((len(variances), 1))
    for size in shape:
        axis_spectra = _compute_gaussian_spectra(variances, size)
        spectra = (spectra[:, :, None] * axis_spectra[:, None]).reshape(len(variances), -1)
    return np.maximum(weights @ spectra, _MIN_EIGENVALUE).reshape(len(lengths), *shape)


def interpolate_rows(position, knots, table):
    """Linear interpolation in JAX between the rows of ``table``, at equally spaced ``knots``. It reads two rows."""
    import jax.numpy as jnp

    position, table = (position - knots[0]) / (knots[1] - knots[0]), jnp.asarray(table)
    index = jnp.clip(position.astype(int), 0, len(knots) - 2)
    return table[index] + (position - index) * (table[index + 1] - table[index])


def build_matern_basis(shape, nu, padding, length_range):
    """The cosine basis of each padded axis, and the JAX function from a length to the sds of the coefficients.

    The log sds are tabulated in float64 over ``length_range``, so a gradient costs one exponential for each.
    """
    import jax.numpy as jnp

    log_lengths = np.arange(*np.log(length_range), _LOG_LENGTH_STEP)
    log_sds = 0.5 * np.log(
        compute_kernel_spectra([size + 2 * padding for size in shape], nu, np.exp(log_lengths))
    )
    bases = [build_cosine_basis(size + 2 * padding, padding + np.arange(size)) for size in shape]
    return bases, lambda length: jnp.exp(interpolate_rows(jnp.log(length), log_lengths, log_sds))

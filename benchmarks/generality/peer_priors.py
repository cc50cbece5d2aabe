"""The peers' priors. Each builder does its set-up once, and returns a NumPyro function from parameters to a field."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import fft, spatial

from benchmarks.generality import intrinsic
from benchmarks.spectra import (
    build_cosine_basis,
    compute_correlation,
    compute_kernel_spectra,
    compute_laplacian_spectrum,
    interpolate_rows,
)

_MAX_EIGENBASIS_NODES = 1200  # above it, a dense basis costs more in each gradient than it saves in steps
_MAX_DENSE_VOLUME_NODES = 150  # below it, a Cholesky factor is cheaper than a padded volume
_MAX_COSINE_MATRIX_ENTRIES = 300_000  # above it, the FFT is quicker
_MIN_KEPT_EIGENVALUE = 1e-6  # of a kernel, at a third of its length; no data here resolve a smaller variance
_LOG_LENGTH_OFFSETS = np.linspace(-2.4, 2.4, 49)  # the knots of a kernel's spectrum, to 4 prior sds and more
_JITTER = {0.5: 1e-6, 1.5: 1e-5, 2.5: 3e-5, np.inf: 1e-4}  # by ν, for a Cholesky factor in float32


def build_prior(problem, component, is_centered):
    name, geometry = component.name, problem.geometry
    sd_name, reference_sd = f"{name}_sd", problem.parameters[f"{name}_sd"].value
    if component.kind == "near":
        return lambda values: _sample_normal(name, jnp.full(component.shape, values[sd_name]), 1, is_centered)
    if component.kind == "kernel":
        is_dense = geometry.points is not None or (
            len(component.shape) == 3 and math.prod(component.shape) <= _MAX_DENSE_VOLUME_NODES
        )
        return (_build_dense_kernel if is_dense else _build_spectral_kernel)(problem, component, is_centered)
    sample_intrinsic = _build_intrinsic(
        component, geometry, reference_sd, is_centered and component.kind != "bym2"
    )
    if component.kind == "bym2":

        def sample_bym2(values):
            sd, rho = values[sd_name], values[f"{name}_rho"]
            spatial, scale = sample_intrinsic(sd * jnp.sqrt(rho)), sd * jnp.sqrt(1 - rho)
            if is_centered:
                return numpyro.sample(f"{name}_total", dist.Normal(spatial, scale))
            return spatial + scale * numpyro.sample(f"{name}_iid", dist.Normal().expand(component.shape))

        return sample_bym2
    null_basis = intrinsic.build_null_basis(component.shape, component.order)

    def sample_smooth(values):
        """The flat coefficients are the only ones that move the field in the null space."""
        field = sample_intrinsic(values[sd_name]).ravel()
        flat = _sample_flat(f"{name}_null", null_basis.shape[1:]) * math.sqrt(len(null_basis))
        if component.order == 2:
            flat -= field @ null_basis
        return (field + null_basis @ flat).reshape(component.shape)

    return sample_smooth


def _sample_flat(name, shape, support=dist.constraints.real):
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))


def _sample_normal(name, sds, reference_sds, is_centered):
    """Independent normals. Centered ones are in units of the constant ``reference_sds``."""
    if is_centered:
        return reference_sds * numpyro.sample(f"{name}_raw", dist.Normal(0, sds / reference_sds))
    return sds * numpyro.sample(f"{name}_raw", dist.Normal().expand(sds.shape))


def _build_cosine_transform(sizes, frequency_counts, padding=0):
    """The map from the first coefficients of the cosine basis to the grid, less ``padding`` nodes at each end."""
    if len(sizes) == 1 and sizes[0] * frequency_counts[0] > _MAX_COSINE_MATRIX_ENTRIES:
        (size,) = sizes
        return lambda x: jax.scipy.fft.idct(jnp.pad(x, (0, size - len(x))), norm="ortho")[
            padding : size - padding
        ]
    bases = [
        build_cosine_basis(size, np.arange(padding, size - padding), count)
        for size, count in zip(sizes, frequency_counts, strict=True)
    ]

    def transform(coefficients):
        for basis in bases:  # each product moves its axis to the end
            coefficients = jnp.tensordot(coefficients, basis, (0, 1))
        return coefficients

    return transform


def _build_intrinsic(component, geometry, reference_sd, is_centered):
    """The function from an sd to the field, up to a vector in the null space. For order 1 it sums to zero."""
    name, shape, order, size = component.name, component.shape, component.order, math.prod(component.shape)
    is_graph, nullity = geometry.edges is not None, 1 + (order - 1) * len(shape)
    if not is_graph and order == 1:
        eigenvalues, synthesize = (
            compute_laplacian_spectrum(shape).ravel()[1:],
            _build_cosine_transform(shape, shape),
        )

        def transform(coefficients):
            return synthesize(jnp.pad(coefficients, (1, 0)).reshape(shape))

    elif not is_graph and len(shape) == 1:  # second differences are diagonal in the sine basis
        eigenvalues = compute_laplacian_spectrum((size - 1,))[1:] ** 2

        def transform(coefficients):
            return jnp.fft.rfft(jnp.pad(coefficients, (1, size - 1))).imag * math.sqrt(2 / (size - 1))

    elif size <= _MAX_EIGENBASIS_NODES:
        if is_graph:
            root = intrinsic.build_incidence_matrix(geometry.edges)
        else:
            root = intrinsic.build_difference_matrix(shape, order)
        eigenvalues, basis = (each[..., nullity:] for each in np.linalg.eigh((root.T @ root).toarray()))

        def transform(coefficients):
            return jnp.dot(basis, coefficients)

    else:
        return _build_penalized(component, geometry, reference_sd, is_centered)
    unit_sds = eigenvalues**-0.5 / component.unit_sd
    return lambda sd: transform(
        _sample_normal(name, sd * jnp.asarray(unit_sds), reference_sd * unit_sds, is_centered)
    )


def _build_penalized(component, geometry, reference_sd, is_centered):
    """A prior with no fast eigenbasis, by its penalty: on a graph's nodes, or on a grid's cosine coefficients."""
    name, shape, size = component.name, component.shape, math.prod(component.shape)
    if geometry.edges is not None:
        rank, (left, right) = size - 1, geometry.edges.T

        def sample_unit_field():
            field = _sample_flat(f"{name}_raw", shape, dist.constraints.zero_sum(1))
            return field, ((field[left] - field[right]) ** 2).sum()

    else:
        rank, synthesize = size - 1 - len(shape), _build_cosine_transform(shape, shape)
        is_replaced = np.indices(shape).sum(0) < 2  # by the level and the slopes
        unit_sds = np.divide(
            1 / component.unit_sd, compute_laplacian_spectrum(shape), np.zeros(shape), where=~is_replaced
        )

        def sample_unit_field():
            raw = _sample_flat(f"{name}_raw", shape)
            unused = raw[np.nonzero(is_replaced)]
            numpyro.factor(f"{name}_unused", -0.5 * unused @ unused)
            field, axes = synthesize(unit_sds * raw), range(len(shape))
            slopes = [jnp.diff(field, axis=axis) for axis in axes]
            return field, sum(
                (1 + (i != j)) * (jnp.diff(slopes[i], axis=j) ** 2).sum() for i in axes for j in axes[i:]
            )

    def sample_field(sd):
        field, penalty = sample_unit_field()
        ratio = sd / reference_sd if is_centered else 1.0
        numpyro.factor(
            f"{name}_prior", -0.5 * penalty * (component.unit_sd / ratio) ** 2 - rank * jnp.log(ratio)
        )
        return field * (reference_sd if is_centered else sd)

    return sample_field


def build_covariance(problem, component):
    """The function from parameters to the dense covariance of a kernel."""
    points = problem.geometry.points
    if points is None:
        points = np.indices(component.shape).reshape(len(component.shape), -1).T
    distances, name, nu = spatial.distance.cdist(points, points), component.name, component.nu

    def compute_covariance(values):
        xp = np if isinstance(length := values[f"{name}_length"], float) else jnp
        correlations = compute_correlation(xp.asarray(distances) / length, nu, xp)
        return values[f"{name}_sd"] ** 2 * (correlations + _JITTER[nu] * xp.eye(len(points)))

    return compute_covariance


def _build_dense_kernel(problem, component, is_centered):
    compute_covariance, name, fixed_factor = build_covariance(problem, component), component.name, None
    if not problem.design.learns_parameters:
        values = {key: parameter.value for key, parameter in problem.parameters.items()}
        fixed_factor = np.linalg.cholesky(compute_covariance(values))

    def sample_field(values):
        factor = (
            jnp.linalg.cholesky(compute_covariance(values))
            if fixed_factor is None
            else jnp.asarray(fixed_factor)
        )
        if is_centered:
            field = numpyro.sample(f"{name}_raw", dist.MultivariateNormal(0.0, scale_tril=factor))
        else:
            field = factor @ numpyro.sample(f"{name}_raw", dist.Normal().expand(factor.shape[:1]))
        return field.reshape(component.shape)

    return sample_field


def _build_spectral_kernel(problem, component, is_centered):
    """The circulant embedding in its cosine form, on a padded grid, without the negligible frequencies."""
    name, shape = component.name, component.shape
    reference_sd, length = problem.parameters[f"{name}_sd"].value, problem.parameters[f"{name}_length"]
    # A boundary node's mirror image is 5 lengths away; twice that if the grid is too small to determine the length.
    padding = math.ceil(length.value * (5 if problem.design.size == "small" and length.prior else 2.5))
    while len(shape) == 1 and fft.next_fast_len(shape[0] + 2 * padding, real=True) != shape[0] + 2 * padding:
        padding += 1
    sizes = [size + 2 * padding for size in shape]
    log_lengths = math.log(length.value) + (_LOG_LENGTH_OFFSETS if length.prior else np.zeros(1))
    (widest,) = compute_kernel_spectra(sizes, component.nu, [length.value / (3 if length.prior else 1)])
    counts = [indices.max() + 1 for indices in np.nonzero(widest > _MIN_KEPT_EIGENVALUE)]
    spectra = compute_kernel_spectra(sizes, component.nu, np.exp(log_lengths))
    log_sds = 0.5 * np.log(spectra[(slice(None), *map(slice, counts))])
    reference_sds, synthesize = (
        np.exp(log_sds[len(log_sds) // 2]),
        _build_cosine_transform(sizes, counts, padding),
    )

    def sample_field(values):
        sds = jnp.asarray(reference_sds)
        if length.prior:
            sds = jnp.exp(interpolate_rows(jnp.log(values[f"{name}_length"]), log_lengths, log_sds))
        return synthesize(
            _sample_normal(name, values[f"{name}_sd"] * sds, reference_sd * reference_sds, is_centered)
        )

    return sample_field

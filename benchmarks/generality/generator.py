"""Simulates the problem of a seed, with NumPy and SciPy only."""

import itertools
import math
from dataclasses import replace

import numpy as np
from scipy import fft, ndimage, sparse, spatial, special
from scipy.sparse import csgraph

from benchmarks.generality import intrinsic
from benchmarks.generality.design import SIZES, select_design
from benchmarks.generality.problem import STUDENT_DF, Component, ForwardMap, Geometry, Parameter, Problem
from benchmarks.spectra import compute_correlation, compute_kernel_spectra, compute_laplacian_spectrum

SHAPES = {
    "line": [(128,), (1024,), (10_000,)],
    "image": [(10, 12), (32, 32), (100, 100)],
    "volume": [(5, 5, 5), (10, 10, 10), (24, 22, 20)],
    "graph": [(100,), (1000,), (10_000,)],
    "points": [(100,), (300,), (1000,)],  # the covariance is dense
    "groups": [(100,), (1000,), (10_000,)],
}
# For weak and for strong data: the exposure or the trials, and the noise sd or the concentration.
_DATA_SETTINGS = {
    "gaussian": {"weak": (1, 0.7), "strong": (1, 0.15)},
    "student_t": {"weak": (1, 0.7), "strong": (1, 0.15)},
    "poisson": {"weak": (1, None), "strong": (30, None)},
    "binomial": {"weak": (1, None), "strong": (40, None)},
    "negative_binomial": {"weak": (2, 3.0), "strong": (30, 20.0)},
}
_MAX_EXACT_SD_NODES = 1700  # above it, smooth(order=2) may extrapolate the weight that an sd implies
_PROJECTION_WIDTH = 12  # nodes in each row of a projection


def generate_model(seed, design=None):
    """The `Problem` of a seed. ``design`` replaces the seed's own choice of levels."""
    design, rng = design or select_design(seed), np.random.default_rng([1, seed])
    geometry, parameters, components, fields = _generate_geometry(design, rng), {}, [], []
    for component in _list_components(design, geometry, rng):
        parameters |= _generate_parameters(design, component, rng)
        field, component = _simulate_field(component, geometry, parameters, rng)
        components.append(component)
        fields.append(field if component.row_indices is None else field[component.row_indices])
    forward_map = _generate_forward_map(design, geometry, rng)
    predictor = _apply_forward_map(design, forward_map, sum(fields))
    has_intercept = all(component.kind != "smooth" for component in components)
    covariates = np.hstack(
        [
            np.ones((len(predictor), int(has_intercept))),
            rng.normal(size=(len(predictor), 3 * design.has_covariates)),
        ]
    )
    predictor = predictor + covariates @ rng.normal(0, 0.3, covariates.shape[1])
    count_scale, dispersion = _DATA_SETTINGS[design.likelihood][design.data_strength]
    if dispersion is not None:
        # With one row for each node, the data cannot separate the noise from an independent effect.
        is_confounded = design.domain != "groups" and any(
            each.kind in ("near", "bym2") for each in components
        )
        name, prior = (
            ("concentration", ("LogNormal", 2.0, 1.0))
            if design.likelihood == "negative_binomial"
            else ("noise", ("HalfNormal", 1.0))
        )
        parameters[name] = Parameter(dispersion, None if is_confounded else prior)
    if not design.learns_parameters:
        parameters = {name: Parameter(parameter.value) for name, parameter in parameters.items()}
    y, information = _simulate_data(design.likelihood, predictor, count_scale, dispersion, rng)
    if design.forward_map in ("blur", "exp_blur"):  # attenuated as at the median frequency
        information *= abs(np.fft.fft(forward_map.psf * 1j ** np.arange(len(forward_map.psf)))[0]) ** 2
    elif forward_map.weights is not None:
        information *= (forward_map.weights**2).sum(1).mean()
    return Problem(
        design, geometry, tuple(components), parameters, forward_map, covariates, y, count_scale, information
    )


def _generate_geometry(design, rng):
    shape = SHAPES[design.domain][SIZES.index(design.size)]
    if design.domain == "line" and design.prior in ("smooth2", "sum"):
        return Geometry((shape[0] + 1,))  # a quick size for the peer's sine transform
    if design.domain not in ("graph", "points"):
        return Geometry(shape)
    points = rng.uniform(0, math.sqrt(shape[0]), (shape[0], 2))
    if design.domain == "points":
        return Geometry(shape, points=points)
    # A map: the short edges of the Delaunay triangulation, and a spanning tree that keeps it connected.
    triangles = np.sort(spatial.Delaunay(points).simplices, axis=1)
    edges = np.unique(triangles[:, [[0, 1], [0, 2], [1, 2]]].reshape(-1, 2), axis=0)
    lengths = np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1)
    tree = csgraph.minimum_spanning_tree(sparse.csr_array((lengths, edges.T), shape=shape * 2))
    tree_edges = np.sort(np.column_stack(tree.nonzero()), axis=1)
    return Geometry(shape, edges=np.unique(np.vstack([edges[lengths < 2], tree_edges]), axis=0))


def _list_components(design, geometry, rng):
    shape, prior = geometry.shape, design.prior
    if design.domain == "groups":
        row_count = shape[0] * (3 if design.data_strength == "weak" else 6)
        factors = [("h", "near", shape[0] * 4 // 5), ("g", "near", shape[0] // 5)]
        factors += [("trend", "smooth", 24)] * (prior == "sum")
        return [
            Component(
                name, kind, (size,), row_indices=rng.choice(size, row_count, p=rng.dirichlet([3] * size))
            )
            for name, kind, size in factors
        ]
    if prior == "sum":
        first, second = {
            "graph": ({"kind": "smooth"}, {"kind": "near"}),
            "points": ({"kind": "kernel"}, {"kind": "kernel", "nu": 1.5}),
        }.get(design.domain, ({"kind": "smooth", "order": 2}, {"kind": "kernel", "nu": 1.5}))
        return [Component("h", shape=shape, **first), Component("g", shape=shape, **second)]
    if prior.startswith(("matern", "rbf")):
        return [Component("h", "kernel", shape, nu=float(prior[len("matern") :] or np.inf))]
    if prior in ("smooth1", "smooth2", "icar"):
        return [Component("h", "smooth", shape, order=1 + (prior == "smooth2"))]
    return [Component("h", prior, shape)]


def _generate_parameters(design, component, rng):
    name, is_first = component.name, component.name == "h"
    parameters = {
        f"{name}_sd": Parameter(rng.uniform(0.6, 1.2) * (1 if is_first else 0.5), ("HalfNormal", 1.5))
    }
    if component.kind == "bym2":
        parameters[f"{name}_rho"] = Parameter(rng.uniform(0.3, 0.9), ("Beta", 0.5, 0.5))
    if component.kind == "kernel":
        is_scattered = design.domain == "points"
        extent = math.sqrt(component.shape[0]) if is_scattered else max(component.shape)
        # Interpolation is refused between nodes whose correlation is low.
        min_length = 1 if is_scattered else 4 if design.forward_map == "interpolation" else 2.5
        fraction = math.exp(rng.uniform(math.log(0.04), math.log(0.15)))
        if design.prior == "sum":
            fraction *= 3 if is_first else 0.4
        length = max(min_length, extent * fraction)
        prior = ("LogNormal", math.log(length) + rng.normal(0, 0.2), 0.5)
        parameters[f"{name}_length"] = Parameter(length, prior)
    return parameters


def _simulate_field(component, geometry, parameters, rng):
    """A draw from the prior, or nearly, and the component with the constants of that prior."""
    shape, sd = component.shape, parameters[f"{component.name}_sd"].value
    if component.kind in ("smooth", "bym2"):
        component = _add_unit_sd(component, geometry)
    if component.kind == "near":
        field, variances = rng.normal(size=shape), 1.0
    elif geometry.edges is not None:
        root = intrinsic.build_incidence_matrix(geometry.edges)
        factor = intrinsic.factorize_precision(root, intrinsic.build_null_basis(shape, 1))[1]
        field = factor.solve(root.T @ rng.normal(size=root.shape[0])) / component.unit_sd
        field -= field.mean()
        variances = shape[0] / (2 * root.shape[0]) / component.unit_sd**2
        if component.kind == "bym2":
            rho = parameters[f"{component.name}_rho"].value
            field, variances = math.sqrt(rho) * field + math.sqrt(1 - rho) * rng.normal(size=shape), 1 - rho
    elif geometry.points is not None:
        points = geometry.points / parameters[f"{component.name}_length"].value
        correlations = compute_correlation(spatial.distance.cdist(points, points), component.nu)
        factor = np.linalg.cholesky(correlations + 1e-9 * np.eye(len(points)))
        field, variances = factor @ rng.normal(size=shape), factor.diagonal() ** 2 / 2
    elif component.kind == "kernel":
        length = parameters[f"{component.name}_length"].value
        padding = math.ceil(2 * length)
        variances = compute_kernel_spectra([size + 2 * padding for size in shape], component.nu, [length])[0]
        field = fft.idctn(np.sqrt(variances) * rng.normal(size=variances.shape), norm="ortho")
        field = field[(slice(padding, -padding),) * len(shape)]
    else:
        eigenvalues = compute_laplacian_spectrum(shape) ** component.order * component.unit_sd**2
        variances = np.divide(1, eigenvalues, out=np.zeros(shape), where=eigenvalues > 0)
        field = fft.idctn(np.sqrt(variances) * rng.normal(size=shape), norm="ortho")
        field /= max(1, field.std() / 1.5)  # the first cosine can dominate, and overflow the counts
    return sd * field, replace(component, median_variance=sd**2 * float(np.median(variances)))


def _add_unit_sd(component, geometry):
    shape, order, size = component.shape, component.order, math.prod(component.shape)
    if order == 2 and size > _MAX_EXACT_SD_NODES:
        ratio = (size / 300) ** (1 / len(shape))
        coarse = _add_unit_sd(replace(component, shape=tuple(round(n / ratio) for n in shape)), geometry)
        return replace(
            component, unit_sd=coarse.unit_sd * ratio ** (2 - len(shape) / 2), is_unit_sd_exact=False
        )
    if geometry.edges is None:
        root = intrinsic.build_difference_matrix(shape, order)
    else:
        root = intrinsic.build_incidence_matrix(geometry.edges)
    return replace(
        component, unit_sd=intrinsic.compute_unit_sd(root, intrinsic.build_null_basis(shape, order))
    )


def _generate_forward_map(design, geometry, rng):
    shape, size = geometry.shape, math.prod(geometry.shape)
    match design.forward_map:
        case "subset":
            indices = np.sort(rng.choice(size, round(size * rng.uniform(0.3, 0.6)), replace=False))
            return ForwardMap(indices[:, None], np.ones((len(indices), 1)))
        case "interpolation":
            positions = rng.uniform(0, np.subtract(shape, 1), (round(size * rng.uniform(0.5, 2)), len(shape)))
            corners = positions.astype(int)[:, None] + list(itertools.product((0, 1), repeat=len(shape)))
            weights = (1 - np.abs(corners - positions[:, None])).prod(2)
            return ForwardMap(np.ravel_multi_index(corners.T, shape).T, weights, positions)
        case "blur" | "exp_blur":
            radius = 2 if len(shape) == 3 else 3
            psf = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (radius * rng.uniform(0.3, 0.5))) ** 2)
            return ForwardMap(psf=psf / psf.sum())
        case "projection":
            indices = _generate_paths(geometry, size // 2, rng)
            return ForwardMap(indices, rng.dirichlet([5] * _PROJECTION_WIDTH, len(indices)))
    return ForwardMap()


def _generate_paths(geometry, path_count, rng):
    """The nodes of random walks on a graph, or of straight rays through a grid."""
    shape = geometry.shape
    if geometry.edges is not None:
        ends = np.vstack([geometry.edges, geometry.edges[:, ::-1]]).T
        adjacency = sparse.csr_array((np.ones(ends.shape[1]), ends))
        nodes = [rng.integers(shape[0], size=path_count)]
        while len(nodes) < _PROJECTION_WIDTH:
            nodes.append(
                adjacency.indices[rng.integers(adjacency.indptr[nodes[-1]], adjacency.indptr[nodes[-1] + 1])]
            )
        return np.column_stack(nodes)
    centers, directions = (
        rng.uniform(0, shape, (path_count, len(shape))),
        rng.normal(size=(path_count, len(shape))),
    )
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    offsets = np.linspace(-0.5, 0.5, _PROJECTION_WIDTH) * min(min(shape) / 2, 2 * _PROJECTION_WIDTH)
    positions = centers[:, None] + offsets[:, None] * directions[:, None]
    return np.ravel_multi_index(np.floor(positions).astype(int).T, shape, mode="clip").T


def _apply_forward_map(design, forward_map, field):
    def blur(values):
        for axis in range(values.ndim):
            values = ndimage.convolve1d(values, forward_map.psf, axis)
        return values.ravel()

    match design.forward_map:
        case "blur":
            return blur(field)
        case "exp_blur":
            return np.log(blur(np.exp(field)))
        case "asinh":
            return np.arcsinh(field).ravel()
    if forward_map.indices is None:
        return field.ravel()
    return (field.ravel()[forward_map.indices] * forward_map.weights).sum(1)


def _simulate_data(likelihood, predictor, count_scale, dispersion, rng):
    """The data, and the sum of their Fisher information about the predictor."""
    row_count = len(predictor)
    if likelihood == "gaussian":
        return rng.normal(predictor, dispersion), row_count / dispersion**2
    if likelihood == "student_t":
        information = row_count * (STUDENT_DF + 1) / (STUDENT_DF + 3) / dispersion**2
        return predictor + dispersion * rng.standard_t(STUDENT_DF, row_count), information
    if likelihood == "binomial":
        probabilities = special.expit(predictor)
        return rng.binomial(count_scale, probabilities), count_scale * probabilities @ (1 - probabilities)
    means = count_scale * np.exp(predictor)
    if likelihood == "poisson":
        return rng.poisson(means), means.sum()
    return rng.poisson(rng.gamma(dispersion, means / dispersion)), (1 / (1 / means + 1 / dispersion)).sum()

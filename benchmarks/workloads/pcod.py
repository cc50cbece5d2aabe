"""The presence of Pacific cod in 2,143 tows: a Matérn field (ν = 1) and a smooth of log depth, at default priors."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.common import CONCEPT_BAYES, DATA_DIRECTORY, Workload, run_concept_bayes, run_numpyro
from benchmarks.spectra import build_matern_basis

VARIABLE_NAMES = ["w_matern_sd", "w_matern_length", "s_smooth_sd", "coef", "w", "s"]
MAP_AXES = {"X": (342, 582, 31), "Y": (5632, 5840, 27)}
STEP = 8  # kilometres, along both axes
DEPTH_AXIS = (np.log(12), np.log(806), 25)
PADDING = 10  # cells around the peer's grid, against the effect of its reflecting boundary


def load_data():
    tows = pd.read_csv(DATA_DIRECTORY / "pcod" / "pcod.csv")
    return tows.assign(log_depth=np.log(tows.depth))


def build_model(tows):
    import concept_bayes as cb

    w, s = cb.Field("w", cb.Grid(**MAP_AXES)), cb.Field("s", cb.Grid(log_depth=DEPTH_AXIS), sum_to_zero=True)
    logits = cb.linear(tows) + w.at(tows) + s.at(tows)
    return cb.matern(w, nu=1) & cb.smooth(s) & cb.observe(logits, tows.present, family="bernoulli")


def sample_concept_bayes(tows, seed):
    return run_concept_bayes(build_model(tows), seed, VARIABLE_NAMES)


def _locate_positions(positions, start, stop, count):
    """The two nodes around each position, and their weights in linear interpolation."""
    indices = (positions.to_numpy() - start) / (stop - start) * (count - 1)
    nodes = np.minimum(indices.astype(int), count - 2)[:, None] + [0, 1]
    return nodes, 1 - np.abs(nodes - indices[:, None])


def sample_numpyro(tows, seed, centered_count):
    """The field is non-centered; so is the smooth, but for its ``centered_count`` lowest frequencies."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    shape = [count for _, _, count in MAP_AXES.values()]
    (x_basis, y_basis), compute_sds = build_matern_basis(shape, 1.0, PADDING, (0.3, 100))
    (x_nodes, x_weights), (y_nodes, y_weights) = (
        _locate_positions(tows[name], *axis) for name, axis in MAP_AXES.items()
    )
    nodes = (x_nodes[:, :, None] * shape[1] + y_nodes[:, None]).reshape(-1, 4)
    weights = (x_weights[:, :, None] * y_weights[:, None]).reshape(-1, 4)
    diagonal = np.linalg.norm([stop - start for start, stop, _ in MAP_AXES.values()])

    differences = np.diff(np.eye(DEPTH_AXIS[2]), 2, axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(differences.T @ differences)
    curves = eigenvectors[:, 2:] / np.sqrt(eigenvalues[2:])
    curves /= np.exp(0.5 * np.log((curves**2).sum(1)).mean())
    basis = np.column_stack([np.linspace(-1, 1, len(curves)), curves])
    depth_nodes, depth_weights = _locate_positions(tows.log_depth, *DEPTH_AXIS)
    design = (basis[depth_nodes] * depth_weights[..., None]).sum(1)
    column_means, is_centered = design.mean(0), np.arange(curves.shape[1]) < centered_count

    def model():
        half_t = dist.FoldedDistribution(dist.StudentT(3.0))
        field_sd, smooth_sd = numpyro.sample("w_matern_sd", half_t), numpyro.sample("s_smooth_sd", half_t)
        length = numpyro.sample("w_matern_length", dist.LogNormal(np.log(diagonal / 5), 1.25))
        sds = field_sd * compute_sds(length / STEP)
        w = x_basis @ (sds * numpyro.sample("raw_field", dist.Normal().expand(sds.shape))) @ y_basis.T
        level, slope = numpyro.sample("line", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        raw = numpyro.sample("raw_smooth", dist.Normal(0, jnp.where(is_centered, smooth_sd, 1)))
        coefficients = jnp.append(slope, raw * jnp.where(is_centered, 1, smooth_sd))
        numpyro.deterministic("coef", level - column_means @ coefficients)
        numpyro.deterministic("s", basis @ coefficients)
        logits = level + (design - column_means) @ coefficients
        logits += (numpyro.deterministic("w", w).ravel()[nodes] * weights).sum(1)
        numpyro.factor("y", (tows.present.to_numpy() * logits - jax.nn.softplus(logits)).sum())

    return run_numpyro(model, seed, VARIABLE_NAMES, num_warmup=500, num_samples=2000, num_chains=2)


IMPLEMENTATIONS = {
    CONCEPT_BAYES: sample_concept_bayes,
    "NumPyro non-centred": partial(sample_numpyro, centered_count=0),
    "NumPyro partly centred": partial(sample_numpyro, centered_count=3),
}
WORKLOADS = {"pcod": Workload(load_data, IMPLEMENTATIONS, "4×", "pcod")}

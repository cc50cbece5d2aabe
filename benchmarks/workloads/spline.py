"""A cubic spline on 256 nodes through the motorcycle data, with its roughness and the noise learned."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.common import (
    CONCEPT_BAYES,
    DATA_DIRECTORY,
    Workload,
    run_concept_bayes,
    run_numpyro,
    run_nutpie,
)

NODES = np.linspace(0, 60, 256)
VARIABLE_NAMES = ["roughness", "noise", "h"]


def load_data():
    table = pd.read_csv(DATA_DIRECTORY / "mcycle" / "mcycle.csv")
    return table.times.to_numpy(), table.accel.to_numpy()


def sample_concept_bayes(data, seed):
    import numpyro.distributions as dist

    import concept_bayes as cb

    h = cb.Field("h", cb.Grid(time=(0, 60, len(NODES))))
    prior = cb.smooth(h, weight=cb.Param("roughness", dist.HalfNormal(10.0)) ** -2)
    return run_concept_bayes(
        prior & cb.observe(h.at(time=data[0]), data[1], sd=cb.Param("noise", dist.HalfNormal(50.0))),
        seed,
        VARIABLE_NAMES,
    )


def sample_and_time_refit(data, seed):
    def time_refit():
        start_time = time.perf_counter()
        sample_concept_bayes(
            (data[0], data[1] + np.random.default_rng(seed).normal(0, 5, len(data[1]))), seed
        )
        return {"refit_seconds": time.perf_counter() - start_time}

    result = sample_concept_bayes(data, seed)
    return replace(result, compute_metrics=lambda: time_refit() | result.compute_metrics())


def _build_demmler_reinsch_basis(times):
    """The basis, in which the prior is white and the data's precision diagonal, and its design matrix."""
    step = NODES[1] - NODES[0]
    interpolation = np.array([np.interp(times, NODES, column) for column in np.eye(len(NODES))]).T
    line = np.vander((NODES - 25) / 13, 2)
    penalized = np.linalg.pinv(np.diff(np.eye(len(NODES)), 2, axis=0) * step**-1.5)
    penalized -= line @ np.linalg.lstsq(interpolation @ line, interpolation @ penalized)[0]
    basis = np.hstack([line, penalized @ np.linalg.svd(interpolation @ penalized)[2].T])
    return basis, interpolation @ basis


def sample_numpyro(data, seed, centered_count):
    """The ``centered_count`` coefficients with the largest likelihood precision are centred."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    basis, design = _build_demmler_reinsch_basis(data[0])
    is_centered = np.arange(len(NODES) - 2) < centered_count

    def model():
        roughness = numpyro.sample("roughness", dist.HalfNormal(10.0))
        line = numpyro.sample("line", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        raw_coefficients = numpyro.sample("raw", dist.Normal(0, jnp.where(is_centered, roughness, 1)))
        coefficients = jnp.concatenate([line, raw_coefficients * jnp.where(is_centered, 1, roughness)])
        numpyro.deterministic("h", basis @ coefficients)
        numpyro.sample(
            "y",
            dist.Normal(design @ coefficients, numpyro.sample("noise", dist.HalfNormal(50.0))),
            obs=data[1],
        )

    return run_numpyro(model, seed, VARIABLE_NAMES)


def sample_nutpie(data, seed):
    import pymc as pm

    basis, design = _build_demmler_reinsch_basis(data[0])
    with pm.Model() as model:
        penalized = pm.HalfNormal("roughness", 10) * pm.Normal("raw", shape=len(NODES) - 2)
        coefficients = pm.math.concatenate([pm.Flat("line", shape=2), penalized])
        pm.Deterministic("h", basis @ coefficients)
        pm.Normal("y", design @ coefficients, pm.HalfNormal("noise", 50), observed=data[1])
    return run_nutpie(model, seed, VARIABLE_NAMES)


IMPLEMENTATIONS = {
    CONCEPT_BAYES: sample_and_time_refit,
    "NumPyro non-centred": partial(sample_numpyro, centered_count=0),
    "NumPyro centred": partial(sample_numpyro, centered_count=len(NODES)),
    "nutpie": sample_nutpie,
}
WORKLOADS = {"spline": Workload(load_data, IMPLEMENTATIONS, "8×, and a refit in 0.5 s", "mcycle")}

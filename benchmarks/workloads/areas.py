"""BYM2 on the traffic injuries of 1,921 New York census tracts."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import (
    CONCEPT_BAYES,
    DATA_DIRECTORY,
    RunResult,
    Workload,
    run_concept_bayes,
    run_numpyro,
    run_nutpie,
)

VARIABLE_NAMES = ["sigma", "rho", "coef", "area"]
ICAR_SCALE = 0.713677  # the geometric mean of the intrinsic CAR's variances, which the peers are given


def load_data():
    return tuple(pd.read_csv(DATA_DIRECTORY / "nyc_injuries" / f"{name}.csv") for name in ("tracts", "edges"))


def sample_concept_bayes(data, seed, **options):
    import numpyro.distributions as dist

    import concept_bayes as cb

    tracts, edges = data
    area, intercept = cb.Field("area", cb.Graph(edges, nodes=tracts.id)), cb.linear(tracts, [])
    prior = cb.bym2(
        area, sd=cb.Param("sigma", dist.HalfNormal(1.0)), rho=cb.Param("rho", dist.Beta(0.5, 0.5))
    )
    counts = cb.observe(area + intercept, tracts.injuries, family="poisson", exposure=tracts.exposure)
    return run_concept_bayes(
        prior & cb.near(intercept.coefficients, 0, sd=1) & counts, seed, VARIABLE_NAMES, **options
    )


def sample_numpyro(data, seed, is_centered):
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    tracts, (left, right) = data[0], data[1].to_numpy().T - 1
    tract_count = len(tracts)

    def model():
        sigma, rho = numpyro.sample("sigma", dist.HalfNormal(1.0)), numpyro.sample("rho", dist.Beta(0.5, 0.5))
        phi = numpyro.sample("phi", dist.ImproperUniform(dist.constraints.zero_sum(1), (), (tract_count,)))
        numpyro.factor("car", -0.5 * ((phi[left] - phi[right]) ** 2).sum())
        mean, sd = sigma * jnp.sqrt(rho / ICAR_SCALE) * phi, sigma * jnp.sqrt(1 - rho)
        if is_centered:
            area = numpyro.sample("area", dist.Normal(mean, sd))
        else:
            area = numpyro.deterministic(
                "area", mean + sd * numpyro.sample("theta", dist.Normal().expand((tract_count,)))
            )
        eta = np.log(tracts.exposure.to_numpy()) + numpyro.sample("coef", dist.Normal()) + area
        numpyro.factor("y", (tracts.injuries.to_numpy() * eta - jnp.exp(eta)).sum())

    return run_numpyro(model, seed, VARIABLE_NAMES)


def sample_nutpie(data, seed):
    import pymc as pm

    tracts, (left, right) = data[0], data[1].to_numpy().T - 1
    with pm.Model() as model:
        sigma, rho, phi = (
            pm.HalfNormal("sigma", 1),
            pm.Beta("rho", 0.5, 0.5),
            pm.ZeroSumNormal("phi", 100, shape=len(tracts)),
        )
        pm.Potential("car", -0.5 * ((phi[left] - phi[right]) ** 2).sum())
        standardized_effect = pm.math.sqrt(rho / ICAR_SCALE) * phi + pm.math.sqrt(1 - rho) * pm.Normal(
            "theta", shape=len(tracts)
        )
        eta = (
            np.log(tracts.exposure.to_numpy())
            + pm.Normal("coef")
            + pm.Deterministic("area", sigma * standardized_effect)
        )
        pm.Potential("y", (tracts.injuries.to_numpy() * eta - pm.math.exp(eta)).sum())
    return run_nutpie(model, seed, VARIABLE_NAMES)


def fit_tmb(data, seed):
    """The mode of the Laplace marginal, and the mode of the fields there. Its C++ compile is reported apart."""
    with tempfile.TemporaryDirectory() as directory:
        for name, table in zip(("tracts", "edges"), data, strict=True):
            table.to_csv(Path(directory, f"{name}.csv"), index=False)
        script, template = (Path(__file__).with_name(f"areas_tmb.{suffix}") for suffix in ("R", "cpp"))
        command = ["Rscript", script, template, str(ICAR_SCALE)]
        subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, check=True)
        compile_seconds, seconds, *means = np.loadtxt(Path(directory, "results.txt")).tolist()
    metrics = {"seconds": seconds, "gigabytes": None, "compile_seconds": compile_seconds, "means": means}
    return RunResult(compute_metrics=lambda: metrics)


EXACT_RUN = f"{CONCEPT_BAYES} exact"
IMPLEMENTATIONS = {
    CONCEPT_BAYES: sample_concept_bayes,
    "NumPyro non-centred": partial(sample_numpyro, is_centered=False),
    "NumPyro centred": partial(sample_numpyro, is_centered=True),
    "nutpie": sample_nutpie,
}
WORKLOADS = {
    "areas": Workload(load_data, IMPLEMENTATIONS, "12×, in under 1.5 GB", "nyc_injuries"),
    "areas-laplace": Workload(
        load_data,
        {
            CONCEPT_BAYES: partial(sample_concept_bayes, method="laplace"),
            EXACT_RUN: sample_concept_bayes,
            "TMB": fit_tmb,
        },
        "10× quicker than the exact run of release 0.1.0, with means within 0.15 sd",
        "nyc_injuries",
        exact_reference=EXACT_RUN,
        required_programs={"TMB": "Rscript"},
    ),
}

"""The counts of 3,604 trees in 100 × 50 cells, under a Matérn field (ν = 1) whose sd and length are learned."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.common import (
    CONCEPT_BAYES,
    DATA_DIRECTORY,
    Workload,
    run_concept_bayes,
    run_numpyro,
)
from benchmarks.spectra import build_matern_basis

VARIABLE_NAMES = ["sd", "length", "level", "h"]
PADDING = 15  # cells around the peer's grid, against the effect of its reflecting boundary


def load_data():
    trees = pd.read_csv(DATA_DIRECTORY / "bei_trees" / "bei.csv")
    return np.histogram2d(trees.x, trees.y, (100, 50), ((0, 1000), (0, 500)))[0]


def sample_concept_bayes(counts, seed):
    import numpyro.distributions as dist

    import concept_bayes as cb

    h, level = cb.Field("h", cb.Grid(x=100, y=50)), cb.Field("level", cb.Labels(["intercept"]))
    prior = cb.matern(
        h, cb.Param("length", dist.LogNormal(2.0, 1.0)), nu=1, sd=cb.Param("sd", dist.HalfNormal(2.0))
    )
    return run_concept_bayes(
        prior & cb.near(level, 0, sd=5) & cb.observe(h + level[0], counts, family="poisson"),
        seed,
        VARIABLE_NAMES,
    )


def sample_numpyro(counts, seed, is_centered):
    """The exact kernel in the cosine basis of a padded grid, in two chains, one per core."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    (x_basis, y_basis), compute_sds = build_matern_basis(counts.shape, 1.0, PADDING, (0.5, 200))

    def model():
        sd, length = (
            numpyro.sample("sd", dist.HalfNormal(2.0)),
            numpyro.sample("length", dist.LogNormal(2.0, 1.0)),
        )
        sds = sd * compute_sds(length)
        coefficients = numpyro.sample("raw", dist.Normal(0, sds if is_centered else jnp.ones(sds.shape)))
        h = numpyro.deterministic(
            "h", x_basis @ (coefficients if is_centered else sds * coefficients) @ y_basis.T
        )
        eta = numpyro.sample("level", dist.Normal(0, 5)) + h
        numpyro.factor("y", (counts * eta - jnp.exp(eta)).sum())

    return run_numpyro(model, seed, VARIABLE_NAMES, num_warmup=500, num_samples=1500, num_chains=2)


IMPLEMENTATIONS = {
    CONCEPT_BAYES: sample_concept_bayes,
    "NumPyro non-centred": partial(sample_numpyro, is_centered=False),
    "NumPyro centred": partial(sample_numpyro, is_centered=True),
}
WORKLOADS = {"trees": Workload(load_data, IMPLEMENTATIONS, "8×; aim for 15×", "bei_trees")}

"""A photograph with a third of its pixels observed with noise; its smoothness and the noise are learned."""

from functools import partial

import numpy as np

from benchmarks.common import (
    CONCEPT_BAYES,
    Workload,
    load_photograph,
    run_concept_bayes,
    run_numpyro,
)
from benchmarks.spectra import build_cosine_basis, compute_intrinsic_sds

VARIABLE_NAMES = ["roughness", "noise", "h"]


def load_data(side):
    rng = np.random.default_rng(side)
    mask = rng.random((side, side)) < 1 / 3
    return mask, load_photograph(side)[mask] + rng.normal(0, 0.05, mask.sum())


def sample_concept_bayes(data, seed):
    import numpyro.distributions as dist

    import concept_bayes as cb

    mask, y = data
    h = cb.Field("h", cb.Grid(row=len(mask), col=len(mask)))
    prior = cb.smooth(h, order=1, weight=cb.Param("roughness", dist.HalfNormal(1.0)) ** -2)
    return run_concept_bayes(
        prior & cb.observe(h[mask], y, sd=cb.Param("noise", dist.HalfNormal(1.0))),
        seed,
        VARIABLE_NAMES,
    )


def sample_numpyro(data, seed, is_centered):
    """Two chains, one per core. The non-centred form takes a thousand leapfrog steps per draw, so its run is short."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    mask, y = data
    padded_y = np.zeros(mask.shape)
    padded_y[mask] = y
    basis, sds = build_cosine_basis(len(mask)), compute_intrinsic_sds(mask.shape)
    build_flat_prior = partial(dist.ImproperUniform, dist.constraints.real, ())

    def model():
        roughness, noise = (numpyro.sample(name, dist.HalfNormal(1.0)) for name in VARIABLE_NAMES[:2])
        if is_centered:
            h = numpyro.sample("h", build_flat_prior(mask.shape))
            squared_differences = (jnp.diff(h, axis=0) ** 2).sum() + (jnp.diff(h, axis=1) ** 2).sum()
            numpyro.factor(
                "prior",
                -0.5 * squared_differences / roughness**2 - (mask.size - 1) * jnp.log(roughness),
            )
        else:
            coefficients = numpyro.sample("raw", dist.Normal().expand(mask.shape))
            h = numpyro.deterministic(
                "h",
                numpyro.sample("level", build_flat_prior(()))
                + roughness * basis @ (sds * coefficients) @ basis.T,
            )
        numpyro.factor("y", -0.5 * (mask * (h - padded_y) ** 2).sum() / noise**2 - len(y) * jnp.log(noise))

    return run_numpyro(
        model, seed, VARIABLE_NAMES, *((1000, 1000) if is_centered else (100, 100)), num_chains=2
    )


IMPLEMENTATIONS = {
    CONCEPT_BAYES: sample_concept_bayes,
    "NumPyro centred": partial(sample_numpyro, is_centered=True),
    "NumPyro non-centred": partial(sample_numpyro, is_centered=False),
}
WORKLOADS = {
    f"inpainting-{side}": Workload(partial(load_data, side), IMPLEMENTATIONS, "100×, in under 2 GB")
    for side in (64, 128)
}

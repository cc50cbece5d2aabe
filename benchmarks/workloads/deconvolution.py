"""Photon counts of blurred sources, with a smooth log intensity whose sd is learned."""

from functools import partial

import numpy as np
from scipy import ndimage

from benchmarks.common import CONCEPT_BAYES, Workload, run_concept_bayes, run_numpyro
from benchmarks.spectra import build_cosine_basis, compute_intrinsic_sds

VARIABLE_NAMES = ["sd", "h"]
PSF_1D = np.exp(-0.5 * (np.arange(-3, 4) / 1.3) ** 2)
PSF_1D /= PSF_1D.sum()


def load_data(side):
    """13 Gaussian sources for each 64 × 64 pixels, on a background of half a count."""
    rng = np.random.default_rng(0)
    centers = rng.uniform(4, side - 4, (13 * (side // 64) ** 2, 2))
    columns, rows = np.exp(-((np.arange(side) - centers.T[..., None]) ** 2) / 8)
    return rng.poisson(ndimage.convolve(0.5 + 12 * rows.T @ columns, np.outer(PSF_1D, PSF_1D)))


def sample_concept_bayes(counts, seed):
    import jax.numpy as jnp
    import numpyro.distributions as dist

    import concept_bayes as cb

    h = cb.Field("h", cb.Grid(row=len(counts), col=len(counts)))
    prior = cb.smooth(h, order=1, sd=cb.Param("sd", dist.HalfNormal(2.0)))
    rates = cb.apply(jnp.exp, h).convolve(np.outer(PSF_1D, PSF_1D))
    return run_concept_bayes(prior & cb.observe(rates, counts, family=dist.Poisson), seed, VARIABLE_NAMES)


def sample_numpyro(counts, seed, is_centered):
    """The cosine coefficients, with the blur as a matrix along each axis, in two chains, one per core."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    basis, unit_sds = build_cosine_basis(len(counts)), compute_intrinsic_sds(counts.shape)
    unit_sds /= np.exp(0.5 * np.log(basis**2 @ unit_sds**2 @ basis.T**2).mean())
    blur = ndimage.convolve1d(np.eye(len(counts)), PSF_1D, 0)

    def model():
        sd = numpyro.sample("sd", dist.HalfNormal(2.0))
        raw = numpyro.sample("raw", dist.Normal(0, sd if is_centered else 1).expand(counts.shape))
        level = numpyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
        h = numpyro.deterministic(
            "h", level + basis @ (unit_sds * (raw if is_centered else sd * raw)) @ basis.T
        )
        rates = blur @ jnp.exp(h) @ blur.T
        numpyro.factor("y", (counts * jnp.log(rates) - rates).sum())

    return run_numpyro(model, seed, VARIABLE_NAMES, num_warmup=500, num_samples=2000, num_chains=2)


IMPLEMENTATIONS = {
    CONCEPT_BAYES: sample_concept_bayes,
    "NumPyro non-centred": partial(sample_numpyro, is_centered=False),
    "NumPyro centred": partial(sample_numpyro, is_centered=True),
}
WORKLOADS = {
    "deconvolution-64": Workload(partial(load_data, 64), IMPLEMENTATIONS, "5×"),
    "deconvolution-256": Workload(
        partial(load_data, 256), {CONCEPT_BAYES: sample_concept_bayes}, "ok, in under 3 GB"
    ),
}

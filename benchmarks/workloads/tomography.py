"""The Shepp-Logan phantom on 64 × 64 pixels from 20 parallel projections; smoothness and noise are learned."""

from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, lsqr

from benchmarks.common import CONCEPT_BAYES, RunResult, Workload, run_concept_bayes

VARIABLE_NAMES = ["weight", "precision", "h"]
SIDE, ANGLE_COUNT, DETECTOR_COUNT = 64, 20, 93
GAMMA_SHAPE, GAMMA_RATE = 1.0, 0.01  # the prior of both precisions, which CUQIpy needs to be conjugate


def load_data():
    """Each pixel's value is split between the two detector cells nearest to the projection of its center."""
    from skimage import data, transform

    angles = np.pi * np.arange(ANGLE_COUNT) / ANGLE_COUNT
    centers = np.indices((SIDE, SIDE)).reshape(2, -1) - (SIDE - 1) / 2
    positions = np.column_stack([np.sin(angles), np.cos(angles)]) @ centers + DETECTOR_COUNT // 2
    cells = np.floor(positions).astype(int) + np.arange(2)[:, None, None]
    _, angle_indices, pixels = np.indices(cells.shape)
    rows = cells + DETECTOR_COUNT * angle_indices
    matrix = sparse.csr_array(((1 - np.abs(cells - positions)).ravel(), (rows.ravel(), pixels.ravel())))
    matrix = matrix[matrix.sum(1) > 0]
    sinogram = matrix @ transform.resize(data.shepp_logan_phantom(), (SIDE, SIDE), anti_aliasing=True).ravel()
    return matrix, np.random.default_rng(0).normal(sinogram, 0.02 * sinogram.max())


def build_model(data, is_wrapped):
    import numpyro.distributions as dist

    import concept_bayes as cb

    (matrix, y), h = data, cb.Field("h", cb.Grid(row=SIDE, col=SIDE))
    weight, precision = (cb.Param(name, dist.Gamma(GAMMA_SHAPE, GAMMA_RATE)) for name in VARIABLE_NAMES[:2])
    sinogram = cb.matmul(aslinearoperator(matrix) if is_wrapped else matrix, h)
    return cb.smooth(h, order=1, weight=weight) & cb.observe(sinogram, y, sd=precision**-0.5)


def sample_concept_bayes(data, seed, is_wrapped):
    return run_concept_bayes(build_model(data, is_wrapped), seed, VARIABLE_NAMES)


def sample_cuqipy(data, seed, warmup_count=300, draw_count=2000):
    """One chain of Gibbs sampling, with conjugate precisions and LinearRTO at its default of ten inner iterations."""
    import cuqi

    matrix, y = data
    np.random.seed(seed)  # noqa: NPY002 (CUQIpy draws from the global generator)
    geometry, transposed = cuqi.geometry.Image2D((SIDE, SIDE)), matrix.T.tocsr()
    forward = cuqi.model.LinearModel(
        lambda h: matrix @ h.ravel(),
        lambda values: (transposed @ values).reshape(SIDE, SIDE),
        len(y),
        geometry,
    )
    weight, precision = (
        cuqi.distribution.Gamma(GAMMA_SHAPE, GAMMA_RATE, name=name) for name in VARIABLE_NAMES[:2]
    )
    h = cuqi.distribution.GMRF(
        np.zeros(SIDE**2), lambda weight: weight, bc_type="neumann", geometry=geometry, name="h"
    )
    likelihood = cuqi.distribution.Gaussian(forward(h), prec=lambda precision: precision, name="y")
    posterior = cuqi.distribution.JointDistribution(weight, precision, h, likelihood)(y=y)
    samplers = cuqi.experimental.mcmc
    # From its default start at zero, the chain stays at a flat image that explains the data as noise.
    start = lsqr(matrix, y, iter_lim=20)[0]
    strategy = {name: samplers.Conjugate() for name in VARIABLE_NAMES[:2]} | {
        "h": samplers.LinearRTO(initial_point=start)
    }
    sampler = samplers.HybridGibbs(posterior, strategy)
    sampler.sample(warmup_count + draw_count)
    samples = sampler.get_samples()
    return RunResult(lambda: {name: samples[name].samples.T[None, warmup_count:] for name in VARIABLE_NAMES})


IMPLEMENTATIONS = {
    CONCEPT_BAYES: partial(sample_concept_bayes, is_wrapped=False),
    f"{CONCEPT_BAYES} LinearOperator": partial(sample_concept_bayes, is_wrapped=True),
    "CUQIpy": sample_cuqipy,
}
WORKLOADS = {
    "tomography": Workload(
        load_data, IMPLEMENTATIONS, "as quick as the LinearOperator, and 10× CUQIpy", baseline="CUQIpy"
    )
}

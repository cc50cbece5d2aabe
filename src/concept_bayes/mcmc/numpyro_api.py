"""The one import of NumPyro's sampler internals, which may change between its releases."""

from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import (
    HMCAdaptState,
    IntegratorState,
    build_tree,
    dual_averaging,
    euclidean_kinetic_energy,
    velocity_verlet,
    warmup_adapter,
)

__all__ = [
    "HMCAdaptState",
    "IntegratorState",
    "build_tree",
    "dual_averaging",
    "euclidean_kinetic_energy",
    "hmc",
    "velocity_verlet",
    "warmup_adapter",
]

"""The description of a workload, shared data, and one function that runs each library's sampler."""

import json
import os
import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

DATA_DIRECTORY = Path(
    os.environ.get("CONCEPT_BAYES_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
)
CONCEPT_BAYES = "concept-bayes"
DEVICE_OPTIONS_VARIABLE = "CONCEPT_BAYES_BENCHMARK_OPTIONS"


@dataclass(frozen=True)
class RunResult:
    """The result of one implementation. Its functions are called after time and memory have been measured.

    Attributes
    ----------
    get_draws : callable
        Returns the draws by name, as arrays of shape (chain, draw, ...).
    compute_metrics : callable
        Returns further output columns by name.
    """

    get_draws: Callable[[], dict[str, np.ndarray]] = dict
    compute_metrics: Callable[[], dict[str, float]] = dict


@dataclass(frozen=True)
class Workload:
    """One inference problem.

    Attributes
    ----------
    load_data : callable
        Returns the data. It is not timed.
    implementations : dict
        By name, functions from (data, seed) to a `RunResult`. The first word of a name is its library.
    target : str
        The performance that concept-bayes should reach.
    dataset : str, optional
        The subdirectory of `DATA_DIRECTORY` that ``load_data`` reads.
    has_independent_draws : bool
        Whether the effective sample size is taken to be the number of draws.
    baseline : str, optional
        The implementation that ``target`` refers to, if that is not the fastest peer.
    exact_reference : str, optional
        The implementation against which the others are approximations. Times and errors then replace the ESS.
    required_programs : dict
        By implementation, a program that must be on the PATH.
    """

    load_data: Callable
    implementations: dict[str, Callable[..., RunResult]]
    target: str
    dataset: str | None = None
    has_independent_draws: bool = False
    baseline: str | None = None
    exact_reference: str | None = None
    required_programs: dict[str, str] = field(default_factory=dict)


def get_device_options():
    """``device``, ``num_chains`` and ``num_samples`` for ``cb.sample``, as far as the command line sets them."""
    return json.loads(os.environ.get(DEVICE_OPTIONS_VARIABLE, "{}"))


def get_peak_gigabytes():
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def load_photograph(side):
    """The CC0 cameraman of scikit-image, by Lav Varshney, with values from 0 to 1."""
    from skimage import data, transform

    return transform.resize(data.camera(), (side, side), anti_aliasing=side < 512)


def run_concept_bayes(model, seed, names, **options):
    import concept_bayes as cb

    posterior = cb.sample(model, seed=seed, progress=False, **(options | get_device_options()))
    return RunResult(
        lambda: {name: posterior.draws(name).to_numpy() for name in names},
        lambda: {"ok": posterior.diagnose().ok},
    )


def run_numpyro(model, seed, names, num_warmup=1000, num_samples=1000, num_chains=4):
    """NUTS at its fastest: float32, no progress bar, and chains in parallel or vectorized."""
    import jax
    from numpyro.infer import MCMC, NUTS

    options = {
        "num_warmup": num_warmup,
        "num_samples": num_samples,
        "num_chains": num_chains,
    } | get_device_options()
    chain_method = "vectorized" if options.pop("device", None) == "gpu" else "parallel"
    mcmc = MCMC(NUTS(model), chain_method=chain_method, progress_bar=False, **options)
    mcmc.run(jax.random.key(seed))
    samples = mcmc.get_samples(group_by_chain=True)
    draws = {name: np.asarray(samples[name]) for name in names}  # waits for JAX's asynchronous dispatch
    return RunResult(lambda: draws)


def run_nutpie(model, seed, names):
    import nutpie

    trace = nutpie.sample(nutpie.compile_pymc_model(model), chains=4, cores=2, seed=seed, progress_bar=False)
    return RunResult(lambda: {name: trace.posterior[name].values for name in names})

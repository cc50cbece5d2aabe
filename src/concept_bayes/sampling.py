"""Sampling a model: the entry points that join the layers."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from typing import NamedTuple

import jax
from numpy.typing import ArrayLike

from concept_bayes.inference.executors import validate_executor
from concept_bayes.inference.options import SamplingOptions, normalize_device, normalize_init, validate_method
from concept_bayes.inference.plan import Plan, PlanRequest
from concept_bayes.inference.planner import build_sampler
from concept_bayes.inference.runner import run_chains
from concept_bayes.inference.threads import limit_blas_threads
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.validation import validate_ir
from concept_bayes.model.concept import Concept
from concept_bayes.model.expression import Param
from concept_bayes.progress import display_progress, report_progress
from concept_bayes.results.effective_size import compute_min_ess
from concept_bayes.results.posterior import Posterior
from concept_bayes.storage.checkpoint import Checkpoint

type StartingPoint = Mapping[str, ArrayLike] | Mapping[Param, ArrayLike]


@limit_blas_threads()
def sample(
    model: Concept,
    beta: float = 1.0,
    num_samples: int = 1000,
    num_chains: int = 4,
    num_warmup: int | None = None,
    seed: int = 0,
    method: str = "auto",
    progress: bool = True,
    keep: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    plan: Mapping[str, object] | None = None,
    init: StartingPoint | Sequence[StartingPoint] | None = None,
    target_ess: float | None = None,
    device: str | jax.Device | None = None,
) -> Posterior:
    """Draw from the posterior p(h | data) ∝ exp(−βE[h]).

    Parameters
    ----------
    model : Concept
        Prior concepts and data, joined by ``&``.
    beta : float
        The inverse temperature β.
    num_samples, num_chains : int
        The draws in each chain, and the number of chains. Chains run on one thread per core, except those of
        small Gaussian models, which are faster on one.
    num_warmup : int, optional
        The warm-up iterations of each chain. By default, what the plan's kernels need. Independent draws
        have no warm-up, and ignore it.
    seed : int
        The same seed gives the same draws, whatever the number of cores.
    method : {"auto", "nuts", "laplace"}
        "auto" integrates the fields out where it can. "nuts" runs NUTS on them even then, on the model's own
        density, which checks the integration. For other data, both may select the same plan.
        Both target the exact posterior. "laplace" draws quickly from a Gaussian approximation of the fields,
        integrated over the parameters, and labels every output as approximate.
    progress : bool
        Whether to show the phase, the elapsed time and a progress bar on standard error.
    keep : int, optional
        The draws of the fields to store for each chain: by default all, up to 2 GB. Means and sds use
        every draw.
    checkpoint : path, optional
        A directory to create, which gets the draws as they are made. After a crash, the same call resumes
        from it and gives the draws of an uninterrupted run; a larger ``num_samples`` extends a finished one.
    executor : concurrent.futures.Executor, optional
        Where to run the chains: threads, processes, or a Dask client's ``get_executor()``.
    plan : mapping, optional
        Forces any of ``"solver"``, ``"parameterization"`` and ``"kernels"``, and leaves the rest to the planner.
        ``post.info["plan"]`` of an earlier run is valid. A plan that cannot sample the model is refused.
    init : mapping or list of mappings, optional
        Values of parameters, by name or `Param`, from which the search for modes also starts:
        ``{"period": 3.1}``. They do not change the posterior.
    target_ess : float, optional
        Extend the run beyond ``num_samples`` until the least bulk and tail effective sample size reach this
        value. The limit is 20 times the draws requested, or 20 times ``target_ess`` draws in all if that is more.
        If the limit is reached first, the diagnosis fails.
    device : str or jax.Device, optional
        Where compiled blocks run: "cpu", "gpu" or "gpu:1". By default the planner selects it.

    Returns
    -------
    Posterior
        The draws, with their diagnosis, tables, plots and report.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(time=(0, 1, 20)))
    >>> data = cb.observe(h.at(time=[0.1, 0.5, 0.9]), [0, 1, 0], sd=0.1)
    >>> post = sample(cb.smooth(h, sd=1) & data, progress=False)
    >>> post.diagnose().ok
    True
    """
    options = SamplingOptions(
        beta,
        num_samples,
        num_chains,
        num_warmup,
        seed,
        validate_method(method),
        keep,
        PlanRequest.from_argument(plan),
        normalize_init(init),
        target_ess,
        normalize_device(device),
    )
    validate_executor(executor)
    with display_progress(progress):
        report_progress("building the model")
        ir = lower_model(model)
        if not ir.data:
            raise ValueError(
                "The model has no data. Join them with & observe(...), "
                "or draw from the prior with sample_prior()."
            )
        report_progress("checking the model")
        validate_ir(ir, beta)
        with nullcontext() if checkpoint is None else Checkpoint(checkpoint, model, options) as store:
            report_progress("fitting")
            run = run_chains(ir, options, store, executor, compute_min_ess)
        return Posterior.from_run(ir, run)


class RunPreview(NamedTuple):
    """The plan of a run, and the number and size of the draws of the fields that it would keep."""

    plan: Plan
    algebra: str
    kept_count: int
    megabytes: float


@limit_blas_threads()
def preview_run(ir: ModelIR, options: SamplingOptions) -> RunPreview:
    """Plan a run of a validated model, with its pilot fits but no draws."""
    kept_count, sampler = len(options.select_kept_indices(ir)), build_sampler(ir, options)
    megabytes = kept_count * options.compute_draw_bytes(ir) / 1e6
    return RunPreview(sampler.plan, sampler.parameterization.algebra, kept_count, megabytes)


@limit_blas_threads()
def sample_prior(
    model: Concept,
    beta: float = 1.0,
    num_samples: int = 1000,
    num_chains: int = 4,
    seed: int = 0,
    progress: bool = True,
    keep: int | None = None,
) -> Posterior:
    """Exact, independent draws from a proper prior. Any data only set the scale of default priors.

    Parameters
    ----------
    model : Concept
        Prior concepts, with or without data.
    beta, num_samples, num_chains, seed, progress, keep
        As for `sample`.

    Returns
    -------
    Posterior
        The draws from the prior.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=10))
    >>> sample_prior(cb.near(h, 0, sd=1), num_samples=50, progress=False).draws(h).shape
    (4, 50, 10)
    """
    options = SamplingOptions(beta, num_samples, num_chains, None, seed, "prior", keep)
    with display_progress(progress):
        report_progress("building the model")
        ir = lower_model(model)
        return Posterior.from_run(ir, run_chains(ir, options))

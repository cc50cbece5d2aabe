"""Plans that factorize at each θ: a cycle of kernels for the labels, θ and the whitened fields."""

from collections.abc import Collection
from functools import partial
from typing import Any, Literal

import numpy as np
from jax.tree_util import Partial

from concept_bayes.approximation.mode_approximation import ModeApproximation
from concept_bayes.approximation.mode_fit import ModeFitter
from concept_bayes.approximation.potts import PottsModel
from concept_bayes.approximation.target import compute_potential
from concept_bayes.inference import costs
from concept_bayes.inference.parameterizations.conditional import ConditionalParameterization
from concept_bayes.inference.plan import KernelName, Plan, PlanRequest
from concept_bayes.inference.sampler import Sampler, compute_branch_indicators
from concept_bayes.inference.statistics import has_surrogate_statistics
from concept_bayes.inference.threads import run_in_background
from concept_bayes.linalg.solver import GaussianSolver, SolverName
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.mcmc.compose import CycleKernel, ThinningKernel
from concept_bayes.mcmc.field_hmc import FieldHmcKernel
from concept_bayes.mcmc.kernel import Kernel
from concept_bayes.mcmc.labels import LabelKernel
from concept_bayes.mcmc.metropolis import RandomWalkKernel
from concept_bayes.mcmc.multiple_try import MultipleTryKernel
from concept_bayes.mcmc.numpyro_nuts import NUMPYRO_WARMUP, NumPyroNuts
from concept_bayes.mcmc.parameter_kernel import TUNING_END, ParameterKernel
from concept_bayes.mcmc.split_hmc import SplitHmc, TrajectorySampler, compute_loop_length
from concept_bayes.mcmc.state import ChainState, PosteriorDensity
from concept_bayes.mcmc.surrogate_proposal import (
    SurrogateProposal,
    tune_surrogate_proposal,
)
from concept_bayes.mcmc.surrogate_transition import SurrogateTransitionKernel
from concept_bayes.model.expression import FunctionCall

_SURROGATE_STREAM = 6

# Default warm-up lengths. Each is enough to forget the start and to adapt what that plan adapts.
_COLLAPSED_WARMUP, _THINNING_WARMUP = 60, 130

# The surrogate is fitted at one configuration, so a chain needs local moves where other labels take θ.
_UNLISTED_RANDOM_WALK_PROBABILITY = 0.25


def plan_kernel_cycle(
    fitter: ModeFitter,
    modes: list[ModeApproximation],
    potts: PottsModel | None,
    request: PlanRequest,
    reasons: list[str],
    uses_numpyro: bool = False,
) -> Sampler[ChainState]:
    """If ``uses_numpyro``, NumPyro's NUTS moves the whitened fields, unless ``request`` names another kernel."""
    target, ir = fitter.target, fitter.target.ir
    names, kernels = list[KernelName](), list[Kernel[ChainState, Any]]()
    single_mode = modes[0] if potts is None and len(modes) == 1 else None
    field_names, field_hmc = (
        _plan_field_hmc(fitter, single_mode, request, uses_numpyro) if fitter.is_whitened else ([], None)
    )
    # This fits the mixtures and surrogates, and replaces a solver by the spectral one where that is faster.
    density = PosteriorDensity(target, fitter.fit_parameter_proposals(modes))
    # z, or labels with their own kernel, can slow θ down, and warm-up must measure by how much.
    is_thinned = target.parameter_count > 0 and (fitter.is_whitened or potts is not None)

    if potts is not None:
        reasons.append("There are too many configurations to list, so a Potts model proposes the labels.")
        # Without parameters, a small model's factors are cached, and further exchanges cost little.
        exchange_count = 3 if fitter.is_small_model and not target.parameter_count else 1
        names.append("potts_exchange")
        kernels.append(
            LabelKernel(density, potts, exchange_count, partial(compute_branch_indicators, ir.logic))
        )
    if target.parameter_count or len(modes) > 1:
        rng = target.create_rng(_SURROGATE_STREAM)
        # With whitened fields, the count of transitions also selects over-relaxation, so it keeps its target.
        is_test_costly = not (fitter.is_small_model or fitter.is_whitened)
        surrogates = [
            tune_surrogate_proposal(mode.surrogate_density, rng, is_test_costly)
            if mode.surrogate_density
            else None
            for mode in density.modes
        ]
        parameter_names = _select_parameter_kernels(
            density, surrogates[density.dominant_index], request, fitter.is_whitened, reasons
        )
        names += parameter_names
        kernels.append(_build_parameter_kernel(density, surrogates, parameter_names, is_thinned))
    if field_hmc is not None:
        names += field_names
        kernels.append(FieldHmcKernel(density, field_hmc))

    kernel: Kernel[ChainState, Any] = CycleKernel(kernels)
    if is_thinned:
        kernel = ThinningKernel(kernel, TUNING_END)
    solvers = map(_get_solver, density.modes)
    solver_reasons = {solver.name: solver.reason for solver in solvers}
    is_scanned = names == ["surrogate_nuts"] or (field_hmc is not None and field_hmc.loop_length > 1)
    plan = Plan(
        summarize_solvers(solver_reasons),
        "whitened" if fitter.is_whitened else "collapsed",
        tuple(names),
        "scan" if is_scanned else "step",
        (*reasons, *solver_reasons.values()),
    )
    warmup_count = _THINNING_WARMUP if is_thinned or fitter.is_whitened else _COLLAPSED_WARMUP
    if "numpyro_nuts" in names:
        warmup_count = NUMPYRO_WARMUP
    parameterization = ConditionalParameterization(density, fitter.is_whitened)
    info = {"sample_stats_target": "surrogate" if has_surrogate_statistics(names) else "posterior"}
    return Sampler(plan, parameterization, kernel, warmup_count, info=info)


def _get_solver(mode: ModeApproximation) -> GaussianSolver:
    target = mode.conditional.target
    term_values = target.evaluate_parameters(mode.laplace_approximations[0].center).term_values
    return mode.conditional.assembly.get_solver(
        term_values, target.ir.compute_multiplicities(mode.configuration)
    )


def _select_parameter_kernels(
    density: PosteriorDensity,
    surrogate: SurrogateProposal | None,
    request: PlanRequest,
    is_whitened: bool,
    reasons: list[str],
) -> list[KernelName]:
    """The kernels for θ and the mode. Required ones are always included, so `validate_plan` rejects a request
    that omits them.
    """
    target, dominant = density.target, density.dominant_mode
    is_multimodal = len(density.modes) > 1 or len(dominant.laplace_approximations) > 1
    if is_multimodal:
        mode_count = sum(len(mode.laplace_approximations) for mode in density.modes)
        reasons.append(f"The pilot fit found {mode_count} configurations or modes.")
    if target.parameter_count:
        reasons.append(
            "No smooth surrogate fits the posterior of θ."
            if surrogate is None
            else f"A surrogate fits the log posterior of θ with an error of {surrogate.density.error:.2g}."
        )
    # A parameter of a template or a forward model may have modes that the pilot fit missed.
    needs_jumps = is_multimodal or surrogate is None or bool(target.may_be_multimodal.any())
    is_surrogate_sufficient = (
        surrogate is not None
        and surrogate.density.error < costs.MAX_UNADAPTED_SURROGATE_ERROR
        and not (needs_jumps or is_whitened or target.configurations is None)
    )
    is_selected: dict[KernelName, bool] = {
        "surrogate_nuts": surrogate is not None and request.selects("surrogate_nuts", True),
        "multiple_try": is_multimodal or request.selects("multiple_try", needs_jumps),
        "random_walk": target.parameter_count > 0
        and request.selects("random_walk", not is_surrogate_sufficient),
    }
    return [name for name, value in is_selected.items() if value] or ["multiple_try"]


def _build_parameter_kernel(
    density: PosteriorDensity,
    surrogates: list[SurrogateProposal | None],
    names: list[KernelName],
    is_thinned: bool,
) -> Kernel[ChainState, Any]:
    target, global_kernels = density.target, list[Kernel[ChainState, None]]()
    if "surrogate_nuts" in names:
        global_kernels.append(SurrogateTransitionKernel(density, surrogates))
    if names == ["surrogate_nuts"]:
        return global_kernels[0]
    is_listed = target.configurations is not None
    if "multiple_try" in names:
        indicators = [
            compute_branch_indicators(target.ir.logic, mode.configuration) for mode in density.modes
        ]
        global_kernels.append(MultipleTryKernel(density, np.array(indicators) if is_listed else None))
    random_walk = RandomWalkKernel(density) if "random_walk" in names else None
    return ParameterKernel(
        global_kernels, random_walk, 0.0 if is_listed else _UNLISTED_RANDOM_WALK_PROBABILITY, is_thinned
    )


def _plan_field_hmc(
    fitter: ModeFitter, single_mode: ModeApproximation | None, request: PlanRequest, uses_numpyro: bool
) -> tuple[list[KernelName], TrajectorySampler[Any]]:
    target, ir = fitter.target, fitter.target.ir
    factored = single_mode.factorize_at_mode() if single_mode else None
    is_large = factored is not None and factored.gaussian.noise_size >= costs.MIN_STATIC_HMC_UNKNOWNS
    uses_numpyro = request.selects("numpyro_nuts", uses_numpyro)
    uses_static_hmc = not uses_numpyro and request.selects("field_static_hmc", is_large)
    is_only_kernel = factored is not None and not target.parameter_count  # The factor then never changes.
    loop_length = compute_loop_length(ir.layout.size) if is_only_kernel and not uses_static_hmc else 1
    potential = Partial(compute_potential, target.energy)
    if uses_numpyro:
        return ["numpyro_nuts"], NumPyroNuts(potential, may_be_nan(ir), loop_length)
    hmc = SplitHmc(potential, may_be_nan(ir), loop_length, uses_static_hmc)
    if factored and not fitter.is_small_model:  # The solver of a small model may yet become spectral.
        run_in_background(hmc.precompile, factored.potential_arguments, factored.gaussian.noise_size)
    return ["field_nuts", "field_static_hmc"] if uses_static_hmc else ["field_nuts"], hmc


def summarize_solvers(names: Collection[SolverName]) -> SolverName | Literal["mixed"]:
    return next(iter(names)) if len(names) == 1 else "mixed"


def may_be_nan(ir: ModelIR) -> bool:
    """Whether the energy calls a function of the user's."""
    return any(
        node.function.digest for node in ir.nonquadratic_energy.walk() if isinstance(node, FunctionCall)
    )

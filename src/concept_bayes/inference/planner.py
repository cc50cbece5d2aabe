"""The planner: the one module that decides how a model is sampled. Its thresholds are in `costs`.

`build_sampler` takes the first of these that applies:

1. Conjugate gradients, if the cost model favors them or a factor would exceed a limit.
2. Exact independent draws, if the data are Gaussian, nothing is learned and the configurations can be listed.
3. HMC in a transport, if no factor is possible, or if its pilot chains cost less per effective draw than a factor.
4. A cycle of kernels for the labels, θ and, unless they can be integrated out, the whitened fields. If its pilot fit
   exceeds its budget, HMC in a transport takes over.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from concept_bayes.approximation.errors import PilotBudgetError, translate_numerical_errors
from concept_bayes.approximation.mode_approximation import ModeApproximation
from concept_bayes.approximation.mode_fit import ModeFitter
from concept_bayes.approximation.narrow_modes import report_unsearched_parameters
from concept_bayes.approximation.pilot import fit_pilot
from concept_bayes.approximation.potts import PottsModel
from concept_bayes.approximation.target import Target
from concept_bayes.inference import costs
from concept_bayes.inference.devices import resolve_device
from concept_bayes.inference.kernel_cycle import plan_kernel_cycle, summarize_solvers
from concept_bayes.inference.laplace_plan import plan_laplace
from concept_bayes.inference.matrix_free_plan import plan_matrix_free
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.parameterizations.independent import AncestralPrior, GaussianMixturePosterior
from concept_bayes.inference.plan import Plan
from concept_bayes.inference.sampler import Sampler
from concept_bayes.inference.solver_costs import SolverCosts, estimate_solver_costs
from concept_bayes.inference.threads import run_in_background
from concept_bayes.inference.transport_pilot import PilotCostError
from concept_bayes.inference.transport_plan import TransportPlanner, may_have_field_modes
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.rounding_checks import check_data_resolution
from concept_bayes.mcmc.compose import CycleKernel
from concept_bayes.mcmc.surrogate_proposal import precompile_surrogate_proposal
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.transport.bases import MAX_DENSE_BASIS_SIZE
from concept_bayes.transport.blocks import TransportError

_PILOT_SEED = 0  # The pilot fit never uses the run's seed, so the plan cannot depend on it.


def build_sampler(ir: ModelIR, options: SamplingOptions) -> Sampler[Any]:
    """Check the model, fit the pilot approximation, select a plan, and build its kernels."""
    request = options.plan
    # Conjugate gradients and the transport have bases of their own, and do not use the factorizing solver.
    has_own_basis = request.solver == "cg" or request.parameterization == "noncentered"
    direct_solver = None if has_own_basis else request.solver
    target = Target(
        ir, options.beta, _PILOT_SEED, costs.MAX_ENUMERATED_CONFIGURATIONS, direct_solver, options.init
    )
    with translate_numerical_errors(ir):
        sampler = _Planner(target, options).select_sampler()
    request.validate_plan(sampler.plan)
    reasons = list(sampler.plan.reasons)
    if sampler.plan.parameterization != "noncentered":  # which states its own approximations
        concepts = (leaf for leaf in ir.logic.leaves if isinstance(leaf, QuadraticConcept))
        reasons += [f"{text}." for concept in concepts if (text := concept.describe_approximation())]
        if options.device is not None and not options.device.startswith("cpu"):
            reasons.append(f"This plan runs on the CPU and not on {options.device}, because it factorizes.")
    info = (
        {**sampler.info, "search_problems": target.search_problems}
        if target.search_problems
        else sampler.info
    )
    return replace(sampler, plan=replace(sampler.plan, reasons=tuple(reasons)), info=info)


class _Planner:
    """The decisions for one run. ``reasons`` gets a sentence for each."""

    def __init__(self, target: Target, options: SamplingOptions) -> None:
        self.target, self.options, self.reasons = target, options, list[str]()
        self.ir, self.request = target.ir, options.plan
        self.is_whitened = (
            not self.ir.is_gaussian or options.method == "nuts" or self.request.parameterization == "whitened"
        )
        self.is_accelerated = options.device is not None and resolve_device(options.device).platform != "cpu"

    @cached_property
    def direct_costs(self) -> SolverCosts:
        return estimate_solver_costs(self.ir)

    def select_sampler(self) -> Sampler[Any]:
        target, options = self.target, self.options
        if options.method == "prior":
            prior = AncestralPrior(target)
            reasons: tuple[str, ...] = "The prior is sampled ancestrally.", prior.solver.reason
            return Sampler(Plan(prior.solver.name, "collapsed", (), "batch", reasons), prior, CycleKernel([]))
        check_data_resolution(self.ir, {})
        if options.method == "laplace":
            return plan_laplace(target, options)
        if self.request.parameterization == "noncentered":
            self.reasons.append("The non-centered parameterization was requested.")
            return self._require_transport("plan asks for the parameterization 'noncentered'. Omit it.")
        sampler, refusal = plan_matrix_free(target, options, self.direct_costs)
        if sampler:
            return sampler
        if refusal:
            self.reasons.append(f"The model is too large to factor: {self.direct_costs.exceeded_limit}.")
            return self._require_transport(refusal)
        _ = target.constraints  # refuses an improper posterior before anything compiles
        if not self.ir.is_gaussian:
            self.reasons.append(
                "The energy is not quadratic in the fields, so they cannot be integrated out."
            )
        elif self.is_whitened:
            self.reasons.append("NUTS on the fields was requested.")
        else:
            self.reasons.append(
                "The energy is quadratic in the fields, so their distribution is a known Gaussian."
            )
        if not (self.is_whitened or target.parameter_count or target.configurations is None):
            posterior = GaussianMixturePosterior(target)
            reasons = (
                *self.reasons,
                "Nothing is learned, so draws are independent.",
                *posterior.solver_reasons.values(),
            )
            plan = Plan(summarize_solvers(posterior.solver_reasons), "collapsed", (), "batch", reasons)
            return Sampler(plan, posterior, CycleKernel([]))
        return self._select_markov_chain()

    def _select_markov_chain(self) -> Sampler[Any]:
        target, ir = self.target, self.ir
        direct_cost = costs.estimate_direct_draw_cost(ir, self.direct_costs, self.is_whitened)
        if self.is_accelerated or (self.options.method == "nuts" and target.parameter_count):
            direct_cost = (
                np.inf
            )  # The transport is the plan that runs on a device, and NUTS then moves θ too.
        transport = self._find_transport(direct_cost)
        has_field_modes, has_narrow_modes = may_have_field_modes(ir), target.may_have_narrow_modes.any()
        # The transport's own descents look for modes of the fields, but not for those of θ or of a fuzzy OR.
        needs_search = has_narrow_modes or ir.fuzzy_ors or _has_outliers(ir) or target.is_mean_parameter.any()
        budget = costs.compute_factorization_budget(ir, self.direct_costs, costs.PILOT_SECONDS)
        can_search = budget >= costs.MIN_SEARCH_FACTORIZATIONS
        if transport and not (needs_search and can_search):
            if sampler := self._try_transport(transport, None, direct_cost, can_search):
                report_unsearched_parameters(target)
                return sampler
            transport = None
        if transport is None or has_narrow_modes:
            budget = costs.compute_factorization_budget(ir, self.direct_costs, costs.MAX_PILOT_SECONDS)
        fitter = ModeFitter(target, self.is_whitened, costs.is_small_model(ir), budget)
        if 0 < target.parameter_count <= costs.MAX_SURROGATE_PARAMETERS and transport is None:
            run_in_background(precompile_surrogate_proposal, target.parameter_count)
        try:
            modes, potts = fit_pilot(fitter)
            if transport and not (has_field_modes or has_narrow_modes) and _is_unimodal(modes, potts):
                theta = modes[0].laplace_approximations[0].center
                if sampler := self._try_transport(transport, theta, direct_cost, can_search):
                    return sampler
            uses_numpyro = self.options.method == "nuts"
            return plan_kernel_cycle(
                fitter, modes, potts, self.request, self.reasons, uses_numpyro=uses_numpyro
            )
        except PilotBudgetError:
            self.reasons.append(
                f"The search for modes needs more than its budget of {budget:,} factorizations."
            )
            return self._require_transport(
                f"{self.reasons[-1]} Use a coarser grid, or learn fewer parameters."
            )

    def _find_transport(self, direct_cost: float) -> TransportPlanner | None:
        """The transport, if it applies and may cost less than ``direct_cost`` for each effective draw."""
        request = self.request
        if request.solver or not request.allows("noncentered") or direct_cost < costs.MIN_TRANSPORT_DRAW_COST:
            return None
        try:
            transport = TransportPlanner(
                self.target, self.options, costs.compute_max_eigenbasis_size(direct_cost)
            )
        except TransportError as error:
            self.reasons.append(f"HMC in a transport does not apply: {error}.")
            return None
        if transport.has_competing_blocks and direct_cost < costs.MIN_COMPETING_BLOCKS_DRAW_COST:
            return None
        return transport if costs.MIN_GRADIENTS_PER_DRAW * transport.gradient_cost < direct_cost else None

    def _try_transport(
        self, transport: TransportPlanner, theta: np.ndarray | None, direct_cost: float, can_search: bool
    ) -> Sampler[Any] | None:
        """The sampler, unless its pilot chains show that an effective draw costs more than ``direct_cost``."""
        try:
            tuning = transport.fit_tuning(theta, costs.TRANSPORT_PILOT_DRAWS * direct_cost, can_search)
        except TransportError as error:
            self.reasons.append(f"HMC in a transport does not apply: {error}.")
            return None
        except PilotCostError:
            self.reasons.append("Pilot chains in a transport needed more gradients than a factor would cost.")
            return None
        gradient_count = tuning.gradients_per_effective_draw
        is_quicker = gradient_count * transport.gradient_cost < direct_cost
        self.reasons.append(
            f"Pilot chains in a transport need about {gradient_count:.0f} gradients for an effective draw, which "
            f"cost {'less' if is_quicker else 'more'} than a factor."
        )
        return transport.build_sampler(tuning, self.reasons) if is_quicker else None

    def _require_transport(self, refusal: str) -> Sampler[Any]:
        """The transport as the last resort; raises ValueError with ``refusal`` if it does not apply."""
        try:
            transport = TransportPlanner(self.target, self.options, MAX_DENSE_BASIS_SIZE)
            tuning = transport.fit_tuning(None, np.inf, requires_one_mode=False)
        except TransportError as error:
            raise ValueError(f"{refusal} HMC in a transport does not apply, because {error}.") from None
        report_unsearched_parameters(self.target)
        return transport.build_sampler(tuning, self.reasons)


def _has_outliers(ir: ModelIR) -> bool:
    """Whether the data may be either noise or signal, which can give θ two modes."""
    return any(isinstance(data, Observation) and data.likelihood.has_outliers for data in ir.data)


def _is_unimodal(modes: list[ModeApproximation], potts: PottsModel | None) -> bool:
    return potts is None and len(modes) == 1 and len(modes[0].laplace_approximations) == 1

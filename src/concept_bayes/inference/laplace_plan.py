"""The plan of ``method="laplace"``, the only one whose draws do not target the exact posterior."""

import numpy as np

from concept_bayes.approximation.importance_ratios import NonquadraticEnergyBatch
from concept_bayes.approximation.mode_fit import ModeFitter
from concept_bayes.approximation.pilot import fit_pilot
from concept_bayes.approximation.target import Target
from concept_bayes.inference import costs
from concept_bayes.inference.kernel_cycle import summarize_solvers
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.parameterizations.gaussian_approximation import (
    IntegratedGaussianApproximation,
    IntegrationEffort,
)
from concept_bayes.inference.plan import Plan
from concept_bayes.inference.sampler import Sampler
from concept_bayes.inference.solver_costs import SolverCosts, estimate_solver_costs
from concept_bayes.inference.threads import run_in_background
from concept_bayes.mcmc.compose import CycleKernel
from concept_bayes.progress import report_progress

_MAX_PARAMETERS = 24  # Beyond it, the search for modes estimates no correlations.

# A fit of two parameters to counts takes about this many factorizations and linearizations.
_TYPICAL_FACTORIZATIONS, _TYPICAL_LINEARIZATIONS = 250, 25
_MAX_ESTIMATED_SECONDS = 600

# Empirical. The error of a mean of θ is at most about 1/√min_ess sds, and far less in a few dimensions.
_CHEAP_EFFORT = IntegrationEffort(round_size=128, min_ess=150, max_refit_count=16, max_factor_count=1024)
_COSTLY_EFFORT = IntegrationEffort(round_size=32, min_ess=24, max_refit_count=8, max_factor_count=32)
_MIN_ESS_PER_PARAMETER = 12
_MAX_CHEAP_SECONDS = 2e-3  # of one factorization
_MAX_STORED_ENTRIES = 2.5e7  # of all factors: 200 MB, which is what the cache of sparse factors holds
_MAX_STORED_COVARIANCE_ENTRIES = 1e8  # A learned covariance has only as many values as there are factors.
_MIN_FACTOR_COUNT = 2


def plan_laplace(target: Target, options: SamplingOptions) -> Sampler[None]:
    """Fit the approximation. Refuses a model that it cannot serve, before any factorization."""
    ir, solver_costs = target.ir, estimate_solver_costs(target.ir)
    _validate_model(target, options, solver_costs)
    _ = target.constraints  # refuses an improper posterior
    energies = None if ir.is_gaussian else NonquadraticEnergyBatch(ir)
    run_in_background(_compile_functions, target, energies)
    modes = fit_pilot(ModeFitter(target, not ir.is_gaussian, costs.is_small_model(ir)))[0]
    report_progress("integrating over the parameters")
    approximation = IntegratedGaussianApproximation(modes, energies, _select_effort(target, solver_costs))
    solvers = [point.solver for point in approximation.factors]
    solver_reasons = {solver.name: solver.reason for solver in solvers}
    reasons = "The Gaussian approximation was requested.", *solver_reasons.values()
    details = {
        "unknowns": ir.layout.size,
        "points": approximation.point_count,
        "effective_points": approximation.effective_point_count if target.parameter_count else None,
        "factors": len(solvers),
    }
    return Sampler(
        Plan(summarize_solvers(solver_reasons), "laplace", (), "batch", reasons),
        approximation,
        CycleKernel([]),
        info={"approximate": True, "approximation": details, "exact_probabilities": False},
    )


def _validate_model(target: Target, options: SamplingOptions, solver_costs: SolverCosts) -> None:
    linearization_count = 1 if target.ir.is_gaussian else _TYPICAL_LINEARIZATIONS
    factorization_count = _TYPICAL_FACTORIZATIONS if target.parameter_count else linearization_count
    seconds = linearization_count * solver_costs.assembly + factorization_count * solver_costs.factorization
    coarsening = "Use a coarser grid, or method='auto'."
    if target.configurations is None:
        cause = (
            f"lists all configurations of the ORs, and this model has more than {target.max_configurations}. "
            "Use fewer ORs, or method='auto'."
        )
    elif target.parameter_count > _MAX_PARAMETERS:
        cause = (
            f"integrates over at most {_MAX_PARAMETERS} values of parameters, and this model has "
            f"{target.parameter_count}. State long vectors as fields, for example by linear(), or use method='auto'."
        )
    elif options.plan.solver == "cg" or not options.plan.allows("laplace") or options.plan.kernels:
        cause = "has no kernels and needs a direct solver. Omit plan=, or force only such a 'solver'."
    elif solver_costs.exceeded_limit:
        cause = (
            f"needs a factorization, and the model is too large: {solver_costs.exceeded_limit}. {coarsening}"
        )
    elif seconds > _MAX_ESTIMATED_SECONDS:
        cause = f"would spend about {seconds / 60:,.0f} minutes on factorizations of this model. {coarsening}"
    else:
        return
    raise ValueError(f"method='laplace' {cause}")


def _compile_functions(target: Target, energies: NonquadraticEnergyBatch | None) -> None:
    """Compile what is needed later, while the calling thread compiles the sampler of θ's prior."""
    parameters = target.evaluate_parameters(np.zeros(target.parameter_count))
    if energies is not None:
        energies(np.zeros((1, target.ir.layout.size)), [parameters.term_values.params])


def _select_effort(target: Target, solver_costs: SolverCosts) -> IntegrationEffort:
    effort = _CHEAP_EFFORT if solver_costs.factorization < _MAX_CHEAP_SECONDS else _COSTLY_EFFORT
    max_count, max_entries = effort.max_factor_count, _MAX_STORED_ENTRIES
    if target.ir.covariance_terms:
        max_count, max_entries = _CHEAP_EFFORT.max_factor_count, _MAX_STORED_COVARIANCE_ENTRIES
    count = np.clip(max_entries // solver_costs.factor_entry_count, _MIN_FACTOR_COUNT, max_count)
    min_ess = max(effort.min_ess, _MIN_ESS_PER_PARAMETER * target.parameter_count)
    return effort._replace(min_ess=min_ess, max_factor_count=int(count))

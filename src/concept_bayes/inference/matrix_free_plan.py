"""Plans that solve by conjugate gradients, and the conditions under which they apply."""

from typing import Any, NamedTuple

import numpy as np

from concept_bayes.approximation.matrix_free_model import MatrixFreeModel
from concept_bayes.approximation.target import Target
from concept_bayes.domains import get_lattice
from concept_bayes.inference.interweaving_pilot import fit_interweaving_pilot
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.parameterizations.matrix_free import (
    InterweavedParameterization,
    PerturbationPosterior,
)
from concept_bayes.inference.plan import Plan, PlanRequest
from concept_bayes.inference.sampler import Sampler
from concept_bayes.inference.solver_costs import (
    SolverCosts,
    estimate_operator_cost,
    estimate_row_width,
    estimate_solver_costs,
)
from concept_bayes.linalg.cg import MAX_ITERATIONS, ConvergenceError
from concept_bayes.linalg.convolution import Convolution
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.matrix_free import has_diagonal_constraints
from concept_bayes.mcmc.compose import CycleKernel

# The thresholds and coefficients are empirical, as in `solver_costs`.
_MIN_UNKNOWNS = 1500  # below this size, a direct solver is always faster
_MIN_ITERATIONS = 5  # no solve converges in fewer, so a lower break-even count needs no trial
_TRIAL_ITERATION_RATIO = (
    1.6  # the iterations of the trial solve, whose tolerance is tighter, over those of a draw
)
_MAX_PARAMETERS = 10  # each adds a direction to three slice sweeps
_MAX_FACTORED_PRIOR = 2500  # unknowns of a learned prior whose normalizer is factored in each slice step
_MAX_POINTWISE_ROW_WIDTH = 8  # trilinear interpolation
_LARGE_FACTOR_ENTRIES = 5e7  # a factor and its workspace then take gigabytes
_NOMINAL_DRAW_COUNT = 4000  # the default run; the plan must not depend on the actual length
_INTERWEAVING_WARMUP = 40  # enough to forget the start


class MatrixFreeChoice(NamedTuple):
    """The result of `plan_matrix_free`. Both attributes are None if the direct solver should be used.

    Attributes
    ----------
    sampler : Sampler or None
        The sampler, if conjugate gradients apply and are faster than the direct solver.
    refusal : str or None
        If the model is beyond both solvers, an error message with the exceeded limit and the cure.
    """

    sampler: Sampler[Any] | None = None
    refusal: str | None = None


def plan_matrix_free(
    target: Target, options: SamplingOptions, direct_costs: SolverCosts | None = None
) -> MatrixFreeChoice:
    """Compare conjugate gradients with the direct solver. Raises ValueError only if they are forced, and fail."""
    ir, request = target.ir, options.plan
    has_grid = any(get_lattice(field.domain) for field in ir.source_model.fields.values())
    obstacle, max_iterations = None, 2 * MAX_ITERATIONS
    advice = _find_cg_obstacle(target, options, has_grid)
    if request.solver == "cg":
        reason = "Conjugate gradients were requested."
    elif ir.layout.size < _MIN_UNKNOWNS:
        return MatrixFreeChoice()
    else:
        direct_costs = direct_costs or estimate_solver_costs(ir)
        if obstacle := direct_costs.exceeded_limit:
            reason = f"The model is too large to factor: {obstacle}."
        elif (
            advice
            or not _allows_cg(target, request)
            or (break_even := _compute_break_even_iterations(ir, direct_costs)) < _MIN_ITERATIONS
        ):
            return MatrixFreeChoice()
        else:
            max_iterations = int(_TRIAL_ITERATION_RATIO * break_even)
            reason = f"A trial solve is within the {break_even:,.0f} iterations that would cost as much as a factor."

    if advice is None:
        _ = target.constraints  # refuses an improper posterior
        model = MatrixFreeModel(target)
        try:
            if not target.parameter_count:
                plan = Plan(
                    "cg", "collapsed", (), "batch", (reason, "Nothing is learned, so draws are independent.")
                )
                return MatrixFreeChoice(
                    Sampler(plan, PerturbationPosterior(model, max_iterations), CycleKernel([]))
                )
            if model.normalizer.factored_size <= _MAX_FACTORED_PRIOR:
                kernel, center, scale = fit_interweaving_pilot(model, max_iterations)
                reasons = reason, "There is no log determinant, so the fields cannot be integrated out."
                plan = Plan("cg", "interweaved", ("interweaving",), "step", reasons)
                parameterization = InterweavedParameterization(model, center, scale)
                return MatrixFreeChoice(Sampler(plan, parameterization, kernel, _INTERWEAVING_WARMUP))
            advice = (
                "learn the strength of one concept for each field, or join only near() and smooth(order=1)"
            )
        except ConvergenceError as error:
            advice = f"strengthen the prior or raise the noise level, for {error}"
    if request.solver == "cg":
        raise ValueError(f"plan asks for solver 'cg', which cannot sample this model. Omit it, or {advice}.")
    if obstacle:
        return MatrixFreeChoice(
            refusal=f"{reason} Use a coarser grid, a smaller region or a smaller point-spread function. Or, so that "
            f"conjugate gradients can take over, {advice}."
        )
    return MatrixFreeChoice()


def _compute_break_even_iterations(ir: ModelIR, direct: SolverCosts) -> float:
    """The iterations per draw at which conjugate gradients cost as much as the direct solver."""
    has_parameters, size = ir.parameter_space.size > 0, ir.layout.size
    maps = [term.affine.constant_map for term in ir.gaussian_terms]
    operators = [operator for linear_map in maps for chain in linear_map.chains for operator in chain]
    # The basis diagonalizes an even convolution. A wide stencil needs transforms of its own, and padding dense ones.
    product_cost = sum(
        estimate_operator_cost(operator)
        for operator in operators
        if not (isinstance(operator, Convolution) and operator.is_even)
    )
    has_wide_stencil = any(
        np.diff(block.root.indptr).max(initial=0) > 2 for term in ir.prior_terms for block in term.blocks
    )
    product_cost += 1e-8 * size * (1.5 if has_wide_stencil else 1)
    iteration_cost = 8e-5 + product_cost * (
        1 if ir.layout.fields.keys() == ir.source_model.fields.keys() else 3
    )
    # With pointwise data, parameters mix about ten times worse by interweaving than with a factor.
    is_pointwise = all(estimate_row_width(linear_map) <= _MAX_POINTWISE_ROW_WIDTH for linear_map in maps)
    required_speedup = 15.0 if has_parameters and is_pointwise else 1.0
    required_speedup /= 3 if direct.factor_entry_count > _LARGE_FACTOR_ENTRIES else 1
    # The set-up costs about this many draws, and the other work of a draw this many iterations.
    setup_draws, overhead_iterations = (200, 30) if has_parameters else (6, 3)
    per_draw = direct.factorization + 3 * direct.draw if has_parameters else direct.draw
    total = (direct.assembly + direct.factorization + _NOMINAL_DRAW_COUNT * per_draw) / required_speedup
    return total / (_NOMINAL_DRAW_COUNT + setup_draws) / iteration_cost - overhead_iterations


def _allows_cg(target: Target, request: PlanRequest) -> bool:
    return request.solver is None and request.allows("interweaved" if target.parameter_count else "collapsed")


def _find_cg_obstacle(target: Target, options: SamplingOptions, has_grid: bool) -> str | None:
    """The first change that the model needs before conjugate gradients can sample it."""
    ir = target.ir
    is_discrete = any(param.is_discrete for param in ir.parameter_space.params)
    requirements = {
        "leave method= at 'auto'": options.method == "auto",
        "put a field on a Grid": has_grid,
        "use Gaussian data and quadratic concepts": ir.is_gaussian,
        "sample each branch of the ORs on its own": not ir.logic.or_nodes,
        "state the prior by sparse operators, not by a covariance": not ir.covariance_terms,
        "learn only noise levels and strengths that are single numbers": all(
            term.has_constant_rows and term.affine.offset_index is None for term in ir.gaussian_terms
        ),
        f"learn at most {_MAX_PARAMETERS} parameters, none of them discrete": not is_discrete
        and target.parameter_count <= _MAX_PARAMETERS,
        "leave out equal(), sum_to_zero over a table, and sum_to_zero on a graph of several components": (
            has_diagonal_constraints(ir.layout)
        ),
    }
    return next((advice for advice, is_met in requirements.items() if not is_met), None)

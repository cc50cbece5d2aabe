"""The planner's thresholds. Those that name no source are empirical; the benchmarks measure their effect."""

from concept_bayes.inference.solver_costs import SolverCosts, estimate_product_cost
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.transport.bases import MAX_DENSE_BASIS_SIZE

MAX_ENUMERATED_CONFIGURATIONS = 400
"""Each listed configuration gets its own pilot fit, so above this count a Potts model proposes the labels."""

MAX_SMALL_MODEL_UNKNOWNS, MAX_SMALL_MODEL_ARRAY_SIZE = 2500, 300**2
"""Up to these sizes of the fields and of the arrays that θ sets, a pilot fit can afford thousands of factors."""

MAX_SURROGATE_PARAMETERS = 10
"""Above this dimension, a few hundred evaluations seldom determine a surrogate of θ's density."""

MAX_UNADAPTED_SURROGATE_ERROR = 0.15
"""Below this error of its log density, about nine proposals in ten are accepted, and no other move helps."""

MIN_TRANSPORT_DRAW_COST = 1.5e-3
"""If an effective draw from a factor costs fewer seconds, a default run cannot repay the transport's compilation."""

MIN_COMPETING_BLOCKS_DRAW_COST = 0.1
"""The same for a sum of learned fields, whose slow tails in a transport short pilot chains do not reveal."""

MIN_GRADIENTS_PER_DRAW = 12
"""HMC in a transport seldom needs fewer gradients for an effective draw, so it is not tried if these cost too much."""

TRANSPORT_PILOT_DRAWS = 400
"""The pilot chains of a transport may cost as much as this many effective draws from a factor."""

MIN_SEARCH_FACTORIZATIONS = 2000
"""With a smaller budget, the search for modes is left to the transport's own descents."""

PILOT_SECONDS, MAX_PILOT_SECONDS = 30.0, 900.0
"""The estimated time of the search for modes, if a transport can take over at little cost, and otherwise."""

MIN_STATIC_HMC_UNKNOWNS = 1500
"""From this size, the gradients that static HMC saves cost more than compiling it."""

_MAX_PILOT_FACTORIZATIONS = 10**7
_EIGENDECOMPOSITION_SECONDS = 3e-10  # times N³
_EIGENBASIS_DRAWS = 200  # An eigenbasis that may go unused may cost as much as this many effective draws.


def estimate_direct_draw_cost(ir: ModelIR, solver: SolverCosts, is_whitened: bool) -> float:
    """The seconds of one effective draw from a plan that factorizes."""
    parameter_count = ir.parameter_space.size
    has_constant_rows = all(term.has_constant_rows for term in ir.gaussian_terms)
    factorization = solver.factorization + solver.assembly * (not has_constant_rows)
    # A surrogate's error grows with the length of θ, and a random walk needs as many steps as θ is long.
    proposal_count = (
        1 + parameter_count**2 / 30 if parameter_count <= MAX_SURROGATE_PARAMETERS else 3 * parameter_count
    )
    cost = 3e-4 + 10 * solver.draw + (parameter_count > 0) * proposal_count * (factorization + 1e-4)
    if not is_whitened:
        return cost
    cost += 12 * (10 * solver.draw + estimate_product_cost(ir) + 2e-5) + solver.assembly / 100
    return 3 * (cost + 1.5e-3) if parameter_count else cost  # θ mixes slowly with the whitened fields fixed


def compute_factorization_budget(ir: ModelIR, solver: SolverCosts, seconds: float) -> int:
    """The factorizations of a pilot fit that takes ``seconds``. About one in ten follows a new linearization."""
    cost = solver.factorization + (not ir.is_gaussian) * solver.assembly / 10
    return min(int(seconds / cost), _MAX_PILOT_FACTORIZATIONS)


def compute_max_eigenbasis_size(direct_draw_cost: float) -> int:
    """The largest block of the prior whose eigenvectors are worth computing for a trial of the transport."""
    size = (_EIGENBASIS_DRAWS * direct_draw_cost / _EIGENDECOMPOSITION_SECONDS) ** (1 / 3)
    return int(min(size, MAX_DENSE_BASIS_SIZE))


def is_small_model(ir: ModelIR) -> bool:
    largest_array = max((array.size for array in ir.value_index.arrays), default=0)
    return ir.layout.size <= MAX_SMALL_MODEL_UNKNOWNS and largest_array <= MAX_SMALL_MODEL_ARRAY_SIZE

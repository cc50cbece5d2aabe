"""The posterior of a lowered model at one temperature: its parameters, configurations and energy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from scipy import sparse

from concept_bayes.approximation.initial_values import build_initial_theta
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.random_keys import draw_key_data
from concept_bayes.linalg.solver import SolverName
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.normalizer import PriorNormalizer
from concept_bayes.lowering.propriety import PriorNullSpace
from concept_bayes.lowering.term_values import TermValues
from concept_bayes.model.expression import FunctionCall

MAX_BATCH_SIZE = 32
"""The number of values of θ that one compiled call evaluates, which amortizes its dispatch overhead."""

_MAX_BATCHED_ARRAY_SIZE = 2000  # entries that θ sets; beyond it, padding a batch costs more than it saves
_RANDOM_CONFIGURATION_COUNT = 16  # of those whose null spaces are checked, where not all can be
_PRIOR_DRAW_COUNT = 1024  # gives the quantiles to about 0.05 sd
_MAX_THETA = 1e300  # prior draws that underflow to a bound of the support would be infinite
_MIN_PRIOR_SCALE = 1e-300
_SIGMA_QUANTILES = (0.16, 0.5, 0.84)  # the median ± 1 sd of a Gaussian
_VAGUE_LOG_RANGE = 20  # between those outer quantiles: nearly 9 orders of magnitude
_MAX_POSTERIOR_SD = 1.5  # in units of the prior's scale
_VAGUE_LOG_SCALE = 4  # replaces the scale of a vague prior


@dataclass(frozen=True, eq=False)
class ParameterPoint:
    """A value of the unconstrained parameters θ, the term values that it sets, and its log prior density.

    In the result of `Target.evaluate_batch`, every array has a leading batch axis.
    """

    theta: np.ndarray
    term_values: TermValues
    log_prior: float | np.ndarray

    @property
    def is_valid(self) -> bool:
        """Whether θ is in the support of the prior, and all weights are finite and non-negative."""
        scalars = self.term_values.scalars
        return bool(self.log_prior > -np.inf and 0 <= scalars.min() <= scalars.max() < np.inf)


class ModePartition(NamedTuple):
    """A partition of unity among the modes of the fields: mode k has weight softmax(slopes @ x + offsets)[k].

    ``indicator`` is the one-hot vector of the mode that owns this object.
    """

    slopes: np.ndarray
    offsets: np.ndarray
    indicator: np.ndarray


def compute_potential(
    energy: Partial,
    transform: Partial,
    term_values: TermValues[jax.Array],
    multiplicities: ArrayLike,
    beta: ArrayLike,
    mode_partition: ModePartition | None,
    z: jax.Array,
) -> jax.Array:
    """The negative log posterior of the whitened fields z, up to terms that do not depend on z.

    ``transform`` maps z to the unknowns x and to the standard normal variables behind any covariance terms.
    """
    x, latent = transform(z)
    potential = beta * energy(x, term_values, multiplicities) + 0.5 * latent @ latent
    if mode_partition is not None:
        slopes, offsets, indicator = mode_partition
        potential -= jax.nn.log_softmax(slopes @ x + offsets) @ indicator
    return potential


class Target:
    """The posterior of a model at one temperature.

    Parameters
    ----------
    ir : ModelIR
        The lowered model.
    beta : float
        The inverse temperature.
    seed : int
        The seed of all pilot computations; see `create_rng`.
    max_configurations : int
        The largest number of configurations to enumerate.
    solver : str, optional
        Forces the backend of every `ConditionalGaussian`. By default, the structure of its precision selects one.
    init : sequence of mapping, optional
        Values of some parameters by name, in their natural units, from which the search for modes also starts.

    Attributes
    ----------
    parameter_count : int
        The length of θ.
    configurations : list of numpy.ndarray or None
        All configurations of the ORs, or None if there are more than ``max_configurations``.
    prior_null_space : PriorNullSpace
        The directions of the fields that the prior does not penalize.
    search_problems : list of list of str
        The fields of a `Finding` for each part of θ in which the pilot fit may have missed a mode.
    """

    def __init__(
        self,
        ir: ModelIR,
        beta: float,
        seed: int,
        max_configurations: int,
        solver: SolverName | None = None,
        init: Sequence[Mapping[str, object]] = (),
    ) -> None:
        self._partial_initial_thetas = [build_initial_theta(ir.parameter_space, values) for values in init]
        self.search_problems: list[list[str]] = []
        self.ir, self.beta, self.seed = ir, beta, seed
        self.max_configurations, self.solver_name = max_configurations, solver
        self.parameter_count = ir.parameter_space.size
        self.configurations = ir.logic.enumerate_configurations(max_configurations)
        self.prior_null_space = PriorNullSpace(ir, self.configurations or list(self._sample_configurations()))

    def create_rng(self, *stream: int) -> np.random.Generator:
        """A generator that is independent of those of every other ``stream``."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=stream))

    def _sample_configurations(self) -> Iterator[np.ndarray]:
        """A random configuration, its neighbors, other random ones, and those with the k-th branch of every OR."""
        logic, rng = self.ir.logic, self.create_rng(0)
        allowed_branches = [np.flatnonzero(node.log_probs > -np.inf) for node in logic.or_nodes]
        base = logic.sample_configuration(rng)
        yield base
        for index, branches in enumerate(allowed_branches):
            yield from (np.where(np.arange(len(base)) == index, branch, base) for branch in branches)
        yield from (logic.sample_configuration(rng) for _ in range(_RANDOM_CONFIGURATION_COUNT))
        for k in range(max(map(len, allowed_branches))):
            yield np.array([branches[min(k, len(branches) - 1)] for branches in allowed_branches])

    @cached_property
    def constraints(self) -> sparse.csr_array:
        """The rows C of Cx = 0: zero sums, and the gauge of densities and classes. Refuses an improper posterior."""
        return self.prior_null_space.build_constraints()

    @cached_property
    def _batch_size(self) -> int:
        array_size = sum(array.size for array in self.ir.value_index.arrays)
        return MAX_BATCH_SIZE if array_size < _MAX_BATCHED_ARRAY_SIZE else 1

    @cached_property
    def _batched_theta_function(self) -> CompiledFunction:
        return CompiledFunction(Partial(_map_over_rows, self.ir.build_theta_function()))

    @cached_property
    def _empty_parameters(self) -> ParameterPoint:
        return ParameterPoint(np.zeros(0), self.ir.compute_term_values(), 0.0)

    def evaluate_batch(self, thetas: np.ndarray) -> ParameterPoint:
        """Evaluate at most one batch of rows of θ, as one `ParameterPoint` with a leading batch axis."""
        padded_thetas = np.resize(thetas, (self._batch_size, self.parameter_count))
        term_values, log_priors = self._batched_theta_function(padded_thetas)
        rows = slice(len(thetas))
        return ParameterPoint(thetas, _select_rows(term_values, rows), log_priors[rows])

    def iterate_parameters(self, thetas: np.ndarray) -> Iterator[ParameterPoint]:
        """Evaluate each row of ``thetas``, lazily and in batches."""
        if not self.parameter_count:
            yield from (self._empty_parameters for _ in thetas)
            return
        for start in range(0, len(thetas), self._batch_size):
            batch = self.evaluate_batch(thetas[start : start + self._batch_size])
            for row, (theta, log_prior) in enumerate(
                zip(batch.theta, np.asarray(batch.log_prior), strict=True)
            ):
                yield ParameterPoint(theta, _select_rows(batch.term_values, row), log_prior)

    def evaluate_parameters(self, theta: np.ndarray) -> ParameterPoint:
        return next(self.iterate_parameters(theta[None]))

    def compute_log_parameter_terms(
        self,
        parameters: ParameterPoint,
        normalizer: PriorNormalizer,
        multiplicities: np.ndarray | None = None,
    ) -> float | np.ndarray:
        """The log prior of θ, plus the log normalizers of the Gaussian data and of the prior of the fields."""
        data_term = self.beta * self.ir.data_normalizer.evaluate(parameters.term_values)
        return parameters.log_prior + data_term - normalizer(parameters.term_values, multiplicities)

    def draw_prior_thetas(self, rng: np.random.Generator) -> np.ndarray:
        """A fixed number of draws of θ from the prior, as rows."""
        if not self.parameter_count:
            return np.zeros((_PRIOR_DRAW_COUNT, 0))
        sampler = self.ir.parameter_space.build_prior_sampler(_PRIOR_DRAW_COUNT)
        return np.clip(
            CompiledFunction(sampler, optimization_level=0)(draw_key_data(rng)), -_MAX_THETA, _MAX_THETA
        )

    @cached_property
    def prior_thetas(self) -> np.ndarray:
        return self.draw_prior_thetas(self.create_rng(1))

    @cached_property
    def prior_location_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The prior median of each coordinate of θ, and a robust estimate of its sd.

        A vague prior such as Gamma(0.001, 0.001) has its median where the density cannot be computed. On a log
        scale, it is therefore assigned the location 0 and a moderate scale.
        """
        lower, median, upper = np.quantile(self.prior_thetas, _SIGMA_QUANTILES, axis=0)
        space = self.ir.parameter_space
        is_bounded = np.repeat([param.bounds != (-np.inf, np.inf) for param in space.params], space.sizes)
        is_vague = is_bounded.astype(bool) & ~(upper - lower < _VAGUE_LOG_RANGE)
        scale = np.maximum((upper - lower) / 2, _MIN_PRIOR_SCALE)
        return np.where(is_vague, 0, median), np.where(is_vague, _VAGUE_LOG_SCALE, scale)

    @property
    def max_sds(self) -> np.ndarray:
        """An upper bound on the sd of each coordinate of θ in a Laplace approximation."""
        return _MAX_POSTERIOR_SD * self.prior_location_scale[1]

    @cached_property
    def reference_parameters(self) -> ParameterPoint:
        """The parameters at the location of their prior."""
        return self.evaluate_parameters(self.prior_location_scale[0] if self.parameter_count else np.zeros(0))

    @cached_property
    def is_mean_parameter(self) -> np.ndarray:
        """Which coordinates of θ enter a template or a forward model. The posterior may be multimodal in them."""
        ir, space = self.ir, self.ir.parameter_space
        residuals = [term.residual for term in ir.gaussian_terms]
        predictors = [
            predictor
            for data in ir.nonconjugate_data
            for predictor in getattr(data, "predictors", data.expressions)
        ]
        names = {name for expression in (*residuals, *predictors) for name in expression.params}
        return np.repeat([param.name in names for param in space.params], space.sizes).astype(bool)

    @cached_property
    def may_have_narrow_modes(self) -> np.ndarray:
        """Which coordinates of θ pass through a user's function or a step, as periods and positions do."""
        ir, space = self.ir, self.ir.parameter_space
        expressions = [*ir.value_index.scalars, *ir.value_index.arrays]
        for data in ir.nonconjugate_data:
            expressions += getattr(data, "predictors", data.expressions)
        names = {
            name
            for expression in expressions
            for node in expression.walk()
            if isinstance(node, FunctionCall) and (node.function.digest or node.function.call is jnp.greater)
            for name in node.params
        }
        return np.repeat([param.name in names for param in space.params], space.sizes).astype(bool)

    @property
    def may_be_multimodal(self) -> np.ndarray:
        """Which coordinates of θ need proposals that jump between modes."""
        return np.logical_or(self.is_mean_parameter, self.may_have_narrow_modes)

    @cached_property
    def initial_thetas(self) -> np.ndarray:
        """One row for each mapping of ``init``, with the coordinates that it omits at the location of the prior."""
        default = self.reference_parameters.theta
        thetas = np.reshape(self._partial_initial_thetas, (len(self._partial_initial_thetas), len(default)))
        return np.where(np.isnan(thetas), default, thetas)

    @cached_property
    def energy(self) -> Partial:
        """Maps (x, term values, multiplicities) to the energy."""
        return self.ir.build_energy_function()

    @cached_property
    def potential(self) -> CompiledFunction:
        """`compute_potential`, with its first argument bound to `energy`."""
        return CompiledFunction(Partial(compute_potential, self.energy))

    def select_energy_values(self, term_values: TermValues) -> TermValues:
        """``term_values`` without the arrays that `energy` does not read, such as covariance matrices."""
        required = {block.row_weight_index for term in self.ir.gaussian_terms for block in term.blocks}
        arrays = [array if index in required else None for index, array in enumerate(term_values.arrays)]
        return term_values._replace(arrays=cast(list[np.ndarray], arrays))


def _select_rows(term_values: TermValues, rows: int | slice) -> TermValues:
    params = {name: value[rows] for name, value in term_values.params.items()}
    return TermValues(params, term_values.scalars[rows], [array[rows] for array in term_values.arrays])


def _map_over_rows(theta_function: Partial, thetas: jax.Array) -> tuple[TermValues[jax.Array], jax.Array]:
    return jax.vmap(theta_function)(thetas)

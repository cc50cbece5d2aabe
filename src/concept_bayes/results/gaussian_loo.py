"""Leave-one-out predictions of Gaussian observations, with the fields integrated out in closed form.

Given the parameters and the labels, a row with residual r, noise variance s² and leverage H has the
leave-one-out residual r / (1 − H), with variance s² / (1 − H).
"""

from contextlib import suppress
from dataclasses import dataclass

import jax
import numpy as np
from jax.tree_util import Partial
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import ndtr

from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.gaussian import LOG_2PI, GaussianFactor, WhitenedGaussian
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.lowering.covariance_root import apply_root_transpose, build_root_function
from concept_bayes.lowering.propriety import PriorNullSpace
from concept_bayes.lowering.term_values import TermValues
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.selection import DrawSelection

MAX_CONFIGURATIONS = 512
"""The maximum number of configurations that are enumerated. With more, the labels are sampled."""

_MIN_DRAWS, _MAX_DRAWS = 2, 500
_TARGET_DRAWS = 50  # the budget goes to this many draws first, and then to more probes per draw
_DIMINISHING_DRAWS = 150  # more draws gain little, so they get only a quarter of the budget
_MIN_PROBES = 64
# The minimum 1 − H that is not rounding error, for a proper prior and for one with a null space.
_MIN_COMPLEMENT, _MIN_IMPROPER_COMPLEMENT = 1e-14, 1e-9

_MAX_DIRECT_SIZE = 600  # columns of B up to which forming it is cheaper than compiling its transpose
_BATCH_SIZE = 2**21  # values in one batch of right-hand sides
_INITIAL_PROBE_COUNT = 31
_AGREEMENT_TOLERANCE = 1e-9  # relative to 1 − leverage, between two probe counts that are then taken as exact
_APPLY_TRANSPOSE_TO_ROWS = jax.vmap(apply_root_transpose, (None, None, 0))


@dataclass(frozen=True, eq=False)
class LooComponents:
    """The mixture components of the leave-one-out predictions: one per draw, or one per configuration.

    Attributes
    ----------
    log_ratio : numpy.ndarray
        The log of the factor by which leaving the observation out changes the component's weight. This and
        the next five arrays have shape (component, observation).
    loo_log_density, full_log_density : numpy.ndarray
        The log predictive density of the observation, without it and with it in the data.
    mean, variance, cdf : numpy.ndarray
        Of the prediction without the observation. NaN where they are undefined, as the mean of a class is.
    log_weights : numpy.ndarray or None
        The exact unnormalized log weight of each component. None if the components are draws.
    variance_error : float
        The typical relative error of the variances. Zero if they are exact.
    """

    log_ratio: np.ndarray
    loo_log_density: np.ndarray
    full_log_density: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    cdf: np.ndarray
    log_weights: np.ndarray | None = None
    variance_error: float = 0.0

    def __len__(self) -> int:
        return len(self.log_ratio)


class GaussianLoo:
    """The `LooComponents` of the data set ``name``, for fields that are Gaussian given parameters and labels."""

    def __init__(self, posterior: PosteriorData, name: str) -> None:
        ir, data = posterior.ir, posterior.catalog.data[name]
        assert isinstance(data, Observation)
        self._ir, self._beta, self._y = ir, posterior.beta, data.values
        (self._term,) = (
            term.unreduced
            for term in ir.conjugate_terms
            if isinstance(leaf := ir.logic.leaves[term.multiplicity_index], Observation) and leaf.name == name
        )
        self._assembly = Assembly(ir.layout, ir.gaussian_terms, ir.fixed_multiplicities, ir.constraints)
        self._selection = DrawSelection.from_run(posterior.catalog, posterior.run, needs_fields=False)
        self._compute_values = CompiledFunction(ir.value_index.to_jax_function()) if ir.model.params else None
        term_values, labels = self._read_state(0)
        self._null_basis = PriorNullSpace(ir, [labels]).basis
        self._row_order = _order_rows_by_proximity(data, self._term.affine.evaluate_matrix(term_values))

    def compute_components(self, seconds: float) -> LooComponents:
        """All configurations if no parameter is learned; otherwise as many draws as fit into ``seconds``."""
        ir, (term_values, labels), draw_count = self._ir, self._read_state(0), len(self._selection)
        configurations = None if ir.model.params else ir.logic.enumerate_configurations(MAX_CONFIGURATIONS)
        max_count = min(draw_count, _MAX_DRAWS) if configurations is None else len(configurations)
        count, probe_count = _allocate_budget(
            self._build_gaussian(term_values, labels),
            len(self._y),
            max_count,
            configurations is None,
            seconds,
        )
        if configurations is None:
            rows = ((np.arange(count) + 0.5) * draw_count / count).astype(int)
            states = (self._read_state(row) for row in rows)
        else:
            states = ((term_values, configuration) for configuration in configurations)
        predictions, errors, log_weights = [], [], np.zeros(count)
        for index, state in enumerate(states):
            gaussian = self._build_gaussian(*state)
            prediction, error = self._predict_rows(gaussian, state[0], probe_count)
            predictions.append(prediction)
            errors.append(error)
            if configurations is not None and count > 1:
                log_weights[index] = gaussian.log_normalizer + self._compute_log_prior(*state)
        log_ratio, loo_log_density, full_log_density, mean, variance, cdf = np.stack(predictions, 1)
        return LooComponents(
            log_ratio,
            loo_log_density,
            full_log_density,
            mean,
            variance,
            cdf,
            None if configurations is None else log_weights,
            float(np.mean(errors)),
        )

    def _read_state(self, row: int) -> tuple[TermValues, np.ndarray]:
        """The term values and the labels of one draw."""
        ir, read_variable = self._ir, self._selection.read_variable
        params = {name: np.asarray(read_variable(name, row), float) for name in ir.model.params}
        labels = np.array([read_variable(or_node.name, row) for or_node in ir.logic.or_nodes], int)
        term_values = (
            ir.compute_term_values() if self._compute_values is None else self._compute_values(params)
        )
        return term_values, labels

    def _build_gaussian(self, term_values: TermValues, labels: np.ndarray) -> GaussianFactor:
        return self._assembly.build_gaussian(term_values, self._beta, self._ir.compute_multiplicities(labels))

    def _compute_log_prior(self, term_values: TermValues, labels: np.ndarray) -> float:
        """The term that turns the log normalizer of a configuration's Gaussian into its log posterior weight."""
        ir = self._ir
        normalizer = ir.build_normalizer(
            ir.compute_multiplicities(labels), self._null_basis, term_values, self._beta
        )
        return float(ir.logic.compute_log_prior(labels) - normalizer(term_values) - normalizer.constant)

    def _predict_rows(
        self, gaussian: GaussianFactor, term_values: TermValues, probe_count: int
    ) -> tuple[np.ndarray, float]:
        """One row of each of the first six arrays of `LooComponents`, and the relative error of the variances."""
        (block,), affine, beta = self._term.blocks, self._term.affine, self._beta
        row_weights = (
            1.0 if block.row_weight_index is None else term_values.arrays[block.row_weight_index].ravel()
        )
        scalar_weight = term_values.scalars[block.scalar_index]
        noise_variance = 1 / (beta * block.root.diagonal() ** 2 * scalar_weight * row_weights)
        matrix = affine.evaluate_matrix(term_values)
        residual = affine.evaluate_target(term_values) - matrix @ gaussian.mean
        whitened = sparse.csr_array(matrix * noise_variance[:, None] ** -0.5)
        leverage = compute_leverage(gaussian, whitened, self._row_order, probe_count)
        complement = np.clip(1 - leverage.values, leverage.errors, 1)
        min_complement = _MIN_IMPROPER_COMPLEMENT if self._null_basis.shape[1] else _MIN_COMPLEMENT
        complement[complement < min_complement] = np.nan
        loo_residual, variance = residual / complement, noise_variance / complement
        loo_log_density = _compute_normal_log_density(loo_residual, variance)
        full_log_density = _compute_normal_log_density(residual, noise_variance * (2 - complement))
        # The likelihood to the power β is not normalized.
        tempering = 0.5 * (1 - beta) * np.log(noise_variance)
        log_ratio, cdf = -loo_log_density - tempering, ndtr(loo_residual / np.sqrt(variance))
        arrays = np.array(
            [log_ratio, loo_log_density, full_log_density, self._y - loo_residual, variance, cdf]
        )
        return arrays, float(np.median(np.nan_to_num(leverage.errors / complement)))


def _compute_normal_log_density(residual: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return np.asarray(-0.5 * (LOG_2PI + np.log(variance) + residual**2 / variance))


def _order_rows_by_proximity(data: Observation, matrix: sparse.csr_array) -> np.ndarray:
    """A permutation that makes neighboring rows adjacent: by their positions, or else by their nonzero columns."""
    with suppress(TypeError):  # graphs and labels have no positions
        return np.asarray(KDTree(data.coordinates.get_positions()[data.observed_indices]).indices)
    return np.argsort(abs(matrix).sign() @ np.arange(matrix.shape[1]), kind="stable")


def _allocate_budget(
    gaussian: GaussianFactor, row_count: int, max_count: int, can_subsample: bool, seconds: float
) -> tuple[int, int]:
    """The number of components and of probes. Costs are modeled from sizes, so that results are reproducible."""
    size, is_dense = len(gaussian.mean), gaussian.method.startswith("dense")
    factorization_seconds = 3e-3 + (1e-10 * size**3 if is_dense else 2e-7 * size**1.25)
    solve_seconds = 2e-10 * size**2 if is_dense else 2e-8 * size + 3e-9 * size**1.25
    component_budget = seconds / (min(max_count, _TARGET_DRAWS) if can_subsample else max_count)
    probe_count = int(2 * (component_budget - factorization_seconds) / solve_seconds)
    probe_count = min(row_count, max(_MIN_PROBES, probe_count))
    solve_count = gaussian.noise_size / 2 if prefers_direct_leverage(gaussian) else probe_count
    affordable_count = int(seconds / (factorization_seconds + solve_seconds * solve_count))
    count = max(_MIN_DRAWS, min(affordable_count, _DIMINISHING_DRAWS), affordable_count // 4)
    return min(max_count, count) if can_subsample else max_count, probe_count


@dataclass(frozen=True)
class Leverage:
    """diag(ABBᵀAᵀ), and the estimated error of each entry, which is zero if the entry is exact."""

    values: np.ndarray
    errors: np.ndarray


def prefers_direct_leverage(gaussian: GaussianFactor) -> bool:
    """Whether forming all of B is the cheapest method."""
    return gaussian.noise_size <= _MAX_DIRECT_SIZE or not isinstance(gaussian, WhitenedGaussian)


def compute_leverage(
    gaussian: GaussianFactor, matrix: sparse.csr_array, row_order: np.ndarray, max_probes: int
) -> Leverage:
    """The variance of each entry of Ax, for A = ``matrix`` and x = mean + Bz, from about ``max_probes`` solves.

    With one probe per row, the result is exact. With fewer, this is stochastic diagonal probing (Bekas,
    Kokiopoulou and Saad, 2007): rows share a probe, with random signs, and the error of an entry is its
    covariance with the other rows of its probe. That is small if ``row_order`` makes neighbors adjacent,
    since adjacent rows never share a probe. If covariances decay quickly, few probes are exact too, which is
    detected when two probe counts agree.
    """
    if prefers_direct_leverage(gaussian):
        return _compute_direct_leverage(gaussian, matrix)
    assert isinstance(gaussian, WhitenedGaussian)
    max_probes, trial_probes = min(max_probes, matrix.shape[0]), _INITIAL_PROBE_COUNT
    previous: np.ndarray | None = None
    # A trial must be cheap beside max_probes, and the first trial is useful only with a second.
    while (24 if previous is None else 6) * trial_probes < max_probes:
        values = _probe_leverage(gaussian, matrix, row_order, trial_probes).values
        if previous is not None and (abs(values - previous) <= _AGREEMENT_TOLERANCE * abs(1 - values)).all():
            return Leverage(values, np.zeros_like(values))
        trial_probes, previous = 4 * trial_probes + 1, values
    return _probe_leverage(gaussian, matrix, row_order, max_probes)


def _choose_batch_width(gaussian: GaussianFactor, matrix: sparse.csr_array) -> int:
    return max(1, _BATCH_SIZE // max(gaussian.noise_size, matrix.shape[0]))


def _compute_direct_leverage(gaussian: GaussianFactor, matrix: sparse.csr_array) -> Leverage:
    values, width = np.zeros(matrix.shape[0]), _choose_batch_width(gaussian, matrix)
    for start in range(0, gaussian.noise_size, width):
        z = np.eye(gaussian.noise_size, min(width, gaussian.noise_size - start), -start)
        values += ((matrix @ gaussian.transform_noise(z)) ** 2).sum(1)
    return Leverage(values, np.zeros_like(values))


def _probe_leverage(
    gaussian: WhitenedGaussian, matrix: sparse.csr_array, row_order: np.ndarray, probe_count: int
) -> Leverage:
    row_count, batch_count = matrix.shape[0], -(-probe_count // _choose_batch_width(gaussian, matrix))
    width, probe_indices = -(-probe_count // batch_count), np.argsort(row_order) % probe_count
    values, squared_norms = np.zeros((2, row_count))
    signs = np.random.default_rng(probe_count).choice([-1.0, 1.0], row_count)
    apply_transpose = CompiledFunction(
        Partial(_APPLY_TRANSPOSE_TO_ROWS, build_root_function(gaussian), np.zeros(gaussian.noise_size))
    )
    for start in range(0, probe_count, width):
        probes = (probe_indices[:, None] == start + np.arange(width)) * signs[:, None]
        z = apply_transpose((matrix.T @ probes).T)
        if probe_count == row_count:
            values[row_order[start : start + width]] = (z**2).sum(1)[: row_count - start]
        else:
            products = matrix @ gaussian.transform_noise(np.ascontiguousarray(z.T))
            values += (products * probes).sum(1)
            squared_norms += (products**2).sum(1)
    if probe_count == row_count:
        return Leverage(values, np.zeros(row_count))
    return Leverage(values, np.sqrt(np.maximum(squared_norms - values**2, 0) / (probe_count - 1)))

"""The pilot fit for too many configurations to enumerate: θ at typical labels, and a Potts model of the labels.

Each flip, a change of one label, is evaluated once against a reference configuration. Where branches differ only in
their templates, the shifts of the means give all couplings exactly. Elsewhere the important pairs are evaluated too.
"""

import math

import numpy as np
from scipy import sparse

from concept_bayes.approximation.conditional_gaussian import ConditionalGaussian, FactoredConditional
from concept_bayes.approximation.mode_approximation import (
    ModeApproximation,
    estimate_log_marginal,
    select_dominant_approximation,
)
from concept_bayes.approximation.mode_fit import ModeFitter
from concept_bayes.approximation.potts import PottsModel
from concept_bayes.approximation.target import Target
from concept_bayes.linalg.factor import FactorError
from concept_bayes.linalg.null_space import select_pivots
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.progress import report_progress

MAX_BRANCHES = 8192
"""The limit on the number of ORs times the branch count of the widest. The couplings then take 512 MiB."""

_MAX_SHIFT_ENTRIES = (
    2**27
)  # 1 GiB for the shifts of the posterior mean, and as much for those of the prior mean
_SHIFT_BATCH_SIZE = 64  # bounds the memory of their products with the rows
_MIN_LOG_DENSITY_CHANGE = -1e6  # replaces −inf and NaN, so that sums of changes are defined

# The evaluation of pairs of flips. These and the following tuning constants are empirical.
_TRIAL_PAIR_COUNT = 8  # always evaluated, to test whether the predicted couplings are exact
_SMALL_MODEL_PAIR_COUNT, _LARGE_MODEL_PAIR_COUNT = 1500, 400
_EXACT_COUPLING_TOLERANCE = 1e-5
_PRIORITY_TEMPERATURE = 4  # discounts the cost of a flip, because other flips may offset it
_MIN_COUPLING, _MIN_LOG_PLAUSIBILITY = 1e-9, -20  # floors of the two terms of a pair's priority
_MIN_PRIORITY = -7  # an expected effect of about 0.001 nats

# The alternation between θ and the labels.
_MAX_ALTERNATIONS = 6
_ALTERNATION_TOLERANCE = 2.5  # in posterior sds of θ, which varies this much between typical configurations
_MAX_POTTS_ERROR = 1  # in nats
_MAX_LOG_DENSITY_LOSS = 3  # in nats, of a step of the labels, beyond what the Potts model predicts
_NEGLIGIBLE_LOG_MASS_RATIO = 10


class _Neighborhood:
    """The configurations that differ from a reference in one or two labels."""

    def __init__(self, reference: FactoredConditional, prior: Assembly) -> None:
        self._reference, self._prior = reference, prior
        self._target = reference.conditional.target
        self._reference_log_density = estimate_log_marginal(reference)
        flips = [
            (site, branch)
            for site, node in enumerate(self._target.ir.logic.or_nodes)
            for branch in np.flatnonzero(node.log_probs > -np.inf)
            if branch != reference.configuration[site]
        ]
        self._sites, self._branches = np.array(flips).T

    def _factorize_flipped(self, *flips: int) -> FactoredConditional:
        report_progress()
        labels = self._reference.configuration.copy()
        labels[self._sites[list(flips)]] = self._branches[list(flips)]
        return self._reference.conditional.factorize(self._reference.parameters, labels)

    def _compute_change(self, point: FactoredConditional) -> float:
        """The log density of ``point`` relative to the reference."""
        change = estimate_log_marginal(point) - self._reference_log_density
        return float(np.nan_to_num(change, nan=_MIN_LOG_DENSITY_CHANGE, neginf=_MIN_LOG_DENSITY_CHANGE))

    def _compute_means(self, point: FactoredConditional) -> np.ndarray:
        """The posterior mean and the prior mean of the fields, as rows."""
        prior_mean = np.zeros(self._prior.layout.size)
        prior_mean[self._prior.columns] = self._prior.build_gaussian(
            point.parameters.term_values, self._target.beta, point.term_multiplicities
        ).mean
        return np.array([point.gaussian.mean, prior_mean])

    def _compute_shift_products(self, assembly: Assembly, shifts: np.ndarray) -> np.ndarray:
        """δμᵢᵀ Q δμⱼ for all pairs of rows of ``shifts``, with Q the precision of ``assembly`` at the reference."""
        term_values = self._reference.parameters.term_values
        weights = assembly.compute_weights(
            term_values, self._target.beta, self._reference.term_multiplicities
        )
        weights = weights[assembly.row_groups]
        rows, weights = assembly.build_matrix(term_values)[weights > 0], weights[weights > 0, None]
        batches = np.split(shifts, range(_SHIFT_BATCH_SIZE, len(shifts), _SHIFT_BATCH_SIZE))
        return np.hstack([shifts @ (rows.T @ (weights * (rows @ batch.T))) for batch in batches])

    def _evaluate_flips(self) -> tuple[np.ndarray, np.ndarray]:
        """The log density change of each flip, and the couplings that the shifts of the means predict."""
        flip_count, unknown_count = len(self._sites), self._prior.layout.size
        points = map(self._factorize_flipped, range(flip_count))
        if flip_count * unknown_count > _MAX_SHIFT_ENTRIES:
            return np.array([self._compute_change(point) for point in points]), np.zeros(
                (flip_count, flip_count)
            )
        changes, shifts = np.empty(flip_count), np.empty((2, flip_count, unknown_count))
        reference_means = self._compute_means(self._reference)
        for flip, point in enumerate(points):
            changes[flip], shifts[:, flip] = (
                self._compute_change(point),
                self._compute_means(point) - reference_means,
            )
        couplings = self._compute_shift_products(self._reference.conditional.assembly, shifts[0])
        couplings -= self._compute_shift_products(self._prior, shifts[1])
        return changes, couplings

    def _build_adjacency(self) -> np.ndarray:
        """For each pair of ORs, whether one is nested in the other or they act on a common unknown."""
        ir, logic = self._target.ir, self._target.ir.logic
        incidence = sparse.lil_array((len(logic.or_nodes), ir.layout.size), dtype=bool)
        for term in ir.prior_terms:
            guards = logic.guards[term.multiplicity_index % len(logic.leaves)]
            for site in {site for guard in guards for site, _ in guard}:
                incidence[site, term.affine.columns] = True
        return (incidence.tocsr() @ incidence.tocsr().T).toarray()

    def _evaluate_pairs(self, changes: np.ndarray, couplings: np.ndarray, max_pair_count: int) -> bool:
        """Overwrite the most important ``couplings`` with measured ones. Returns whether the predictions were exact."""
        sites = self._sites
        first, second = np.nonzero(sites[:, None] < sites)
        log_plausibility = np.minimum(changes, 0) / _PRIORITY_TEMPERATURE
        is_adjacent = self._build_adjacency()[sites[first], sites[second]]
        priorities = np.log(np.abs(couplings[first, second]) + is_adjacent + _MIN_COUPLING)
        priorities += np.maximum(log_plausibility[first] + log_plausibility[second], _MIN_LOG_PLAUSIBILITY)
        max_error = 0.0
        for rank, pair in enumerate(np.argsort(-priorities)[:max_pair_count]):
            is_negligible = priorities[pair] < _MIN_PRIORITY and len(first) > max_pair_count
            if rank >= _TRIAL_PAIR_COUNT and (max_error < _EXACT_COUPLING_TOLERANCE or is_negligible):
                break
            i, j = first[pair], second[pair]
            coupling = self._compute_change(self._factorize_flipped(i, j)) - changes[i] - changes[j]
            max_error = max(max_error, abs(coupling - couplings[i, j]) / (1 + abs(coupling)))
            couplings[i, j] = couplings[j, i] = coupling
        return bool(max_error < _EXACT_COUPLING_TOLERANCE)

    def fit_potts_model(self, max_pair_count: int) -> PottsModel:
        """The Potts model that matches the posterior at every flip, and at up to ``max_pair_count`` pairs of flips."""
        changes, couplings = self._evaluate_flips()
        couplings[self._sites[:, None] == self._sites] = 0
        is_exact = self._evaluate_pairs(changes, couplings, max_pair_count)
        or_nodes = self._target.ir.logic.or_nodes
        unary = np.full((len(or_nodes), max(len(node.labels) for node in or_nodes)), -np.inf)
        unary[np.arange(len(or_nodes)), self._reference.configuration] = 0
        unary[self._sites, self._branches] = changes
        indices = np.ravel_multi_index((self._sites, self._branches), unary.shape)
        padded_couplings = np.zeros((unary.size, unary.size))
        padded_couplings[np.ix_(indices, indices)] = (couplings + couplings.T) / 2
        return PottsModel(unary, padded_couplings, is_exact)


def _build_prior_assembly(target: Target) -> Assembly:
    """The prior of the fields, made proper by fixing one unknown for each dimension of its null space."""
    ir = target.ir
    columns = np.setdiff1d(np.arange(ir.layout.size), select_pivots(target.prior_null_space.basis)[0])
    return Assembly(ir.layout, ir.prior_terms, ir.fixed_multiplicities, ir.layout.constraints, columns)


def _backtrack_labels(
    reference: FactoredConditional, labels: np.ndarray, potts: PottsModel
) -> tuple[np.ndarray, float]:
    """Halve the set of flips from ``reference`` to ``labels`` until the exact density confirms their predicted effect.

    Returns the resulting labels, and the absolute error of the Potts model at ``labels``.
    """
    reference_log_density = estimate_log_marginal(reference)
    flipped_sites, errors = np.flatnonzero(labels != reference.configuration), []
    while True:
        trial = reference.configuration.copy()
        trial[flipped_sites] = labels[flipped_sites]
        try:
            point = reference.conditional.factorize(reference.parameters, trial)
            change = estimate_log_marginal(point) - reference_log_density
        except FactorError:
            change = -np.inf
        predicted_change = potts.compute_log_density(trial)
        errors.append(abs(change - predicted_change))
        if change > min(predicted_change, 0) - _MAX_LOG_DENSITY_LOSS or not len(flipped_sites):
            return trial, errors[0]
        ranking = np.argsort(-potts.unary[flipped_sites, labels[flipped_sites]])
        flipped_sites = flipped_sites[ranking[: len(flipped_sites) // 2]]


def fit_labels(fitter: ModeFitter) -> tuple[ModeApproximation, PottsModel]:
    """Fit θ given the labels and a Potts model of the labels given θ, alternately, until both converge."""
    target, logic, rng = fitter.target, fitter.target.ir.logic, fitter.target.create_rng(3)
    if (
        branch_count := len(logic.or_nodes) * max(len(node.labels) for node in logic.or_nodes)
    ) > MAX_BRANCHES:
        raise ValueError(
            f"The ORs have {branch_count:,} branches in all, and the limit is {MAX_BRANCHES:,}. "
            "Use fewer, larger regions."
        )
    report_progress("fitting the labels")
    conditional, prior = ConditionalGaussian(target, None, fitter.is_whitened), _build_prior_assembly(target)
    dominant = select_dominant_approximation(
        fitter.fit_configuration(conditional, logic.sample_configuration(rng))
    )
    for iteration in range(_MAX_ALTERNATIONS):
        is_first, reference, modes = (
            iteration == 0,
            dominant.factorize_at_mode(),
            dominant.laplace_approximations,
        )
        if (
            fitter.is_small_model
            and math.comb(branch_count - len(logic.or_nodes), 2) <= _SMALL_MODEL_PAIR_COUNT
        ):
            max_pair_count = _SMALL_MODEL_PAIR_COUNT
        else:  # the first reference is random, so its couplings are not worth many factorizations
            max_pair_count = _TRIAL_PAIR_COUNT if is_first else _LARGE_MODEL_PAIR_COUNT
        potts, labels = _Neighborhood(reference, prior).fit_potts_model(max_pair_count).tune(rng)
        labels, potts_error = _backtrack_labels(reference, labels, potts)
        approximations = fitter.fit_configuration(conditional, labels, modes, is_thorough=is_first)
        dominant = select_dominant_approximation(approximations)
        is_accurate = potts.is_exact or (not is_first and potts_error < _MAX_POTTS_ERROR)
        if (
            is_accurate
            and dominant.laplace_approximations[0].compute_distance(modes[0].center) < _ALTERNATION_TOLERANCE
        ):
            break
    min_log_normalizer = dominant.log_normalizer - _NEGLIGIBLE_LOG_MASS_RATIO
    if sum(approximation.log_normalizer > min_log_normalizer for approximation in approximations) > 1:
        raise ValueError(
            "A fuzzy OR or a forward model gives the fields several modes, which cannot be combined with ORs of "
            f"more than {target.max_configurations} configurations. Use fewer ORs, or express the modes with either()."
        )
    dominant.conditional.mode_partition = None
    return dominant, potts

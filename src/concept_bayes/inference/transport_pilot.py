"""Pilot chains that refine a transport, and measure how well HMC mixes in it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import linalg

from concept_bayes.inference.threads import get_core_count
from concept_bayes.linalg.compilation import Placement
from concept_bayes.mcmc.adaptation import StepSizeState
from concept_bayes.mcmc.batched_hmc import MAX_STEP_SIZE, BatchedHmc, HmcRecord
from concept_bayes.progress import report_progress
from concept_bayes.transport.affine import Transport
from concept_bayes.transport.fit import TransportFitter

# The constants are empirical. They affect only the efficiency, except for the limit on rounding errors.
_CHAIN_COUNT = 4
_WINDOWS = ((12, 64), (24, 256))  # the iterations before each refit, and its number of probes
_MAX_EXTRA_WINDOWS = 4  # for a θ that is still moving
_MAX_THETA_SHIFT = 1.5  # in sds: beyond it, a window is repeated
_TRIAL_LENGTH, _MAX_TRIALS = 36, 3
_REFIT_DRAW_COUNT, _MONITORED_UNKNOWN_COUNT = 24, 200
_INITIAL_STEP_SIZE = 0.15
_MAX_THETA_ANGLE = (
    0.8  # of the fastest oscillation of θ in one step, which then adds little to the energy error
)
_MAX_AUTOCORRELATION = 0.55  # gives an ESS of about 0.3 per draw
_MAX_THINNED_AUTOCORRELATION, _AUTOCORRELATION_MARGIN = 0.45, 0.15  # a one-sided 95% bound from one trial
_NEGLIGIBLE_AUTOCORRELATION = 0.02  # the estimate from a short trial is often too low
_MAX_TIME_FACTOR, _MAX_THINNING = 6.0, 8
_MAX_ROUNDING_ERROR = 0.02  # the sd of the float32 error of the log density: 2% in a density ratio


class PilotCostError(Exception):
    """The pilot chains have used their budget of gradients."""


class TransportTuning(NamedTuple):
    """The frozen result of the pilot chains, with the gradients that they needed for one effective draw."""

    transport: Transport
    hmc: BatchedHmc
    step_size: float
    time_factor: float
    thinning_factor: int
    gradients_per_effective_draw: float


@dataclass(eq=False)
class TransportPilot:
    """A few chains, with a fixed seed, whose state the methods advance.

    Attributes
    ----------
    fitter : TransportFitter
    transport : Transport
    hmc : BatchedHmc
    build_hmc : callable
        Builds the sampler again for another placement.
    compute_unknowns : callable
        Maps a transport and rows of positions to rows of unknowns.
    rng : numpy.random.Generator
    max_gradient_count : float
        `PilotCostError` is raised once the chains have used more.
    free_gradient_count : float
        Up to this many gradients in a draw cost so little that they are spent on lowering the autocorrelation.
    """

    fitter: TransportFitter
    transport: Transport
    hmc: BatchedHmc
    build_hmc: Callable[[Placement], BatchedHmc]
    compute_unknowns: Callable[[Transport, np.ndarray], np.ndarray]
    rng: np.random.Generator
    max_gradient_count: float
    free_gradient_count: float

    def __post_init__(self) -> None:
        self._positions = 0.5 * self.rng.standard_normal((_CHAIN_COUNT, self.transport.size))
        self._step_size, self._time_factor, self._gradient_count = (
            _INITIAL_STEP_SIZE,
            1.0,
            0,
        )

    def run(self) -> TransportTuning:
        """Refit the transport after windows of draws, and then lengthen the trajectories until they mix."""
        windows, extra_count = list(_WINDOWS), 0
        while windows:
            length, probe_count = windows.pop(0)
            self._check_precision()
            shift = self._refit_transport(self._run_window(length), probe_count)
            if shift > _MAX_THETA_SHIFT and extra_count < _MAX_EXTRA_WINDOWS and not windows:
                windows, extra_count = [(length, probe_count)], extra_count + 1
        self._check_precision()
        for trial_index in range(_MAX_TRIALS):
            records = self._run_window(_TRIAL_LENGTH)
            correlation = self._estimate_autocorrelation(np.asarray(records.position))
            is_last = trial_index == _MAX_TRIALS - 1 or self._time_factor == _MAX_TIME_FACTOR
            if correlation < _MAX_AUTOCORRELATION or is_last or records.is_truncated.any():
                break
            root, count = self._estimate_theta_moments(records)[1], self.fitter.parameter_count
            self.transport = self.transport._replace(theta_scale=self.transport.theta_scale @ root)
            self._positions[:, :count] = np.linalg.solve(root, self._positions[:, :count].T).T
            # A Gaussian direction with this autocorrelation would now get a little less than a quarter turn.
            self._time_factor = min(
                self._time_factor * min(1.3 / np.arccos(correlation), 3), _MAX_TIME_FACTOR
            )
        self._check_precision()
        correlation = float(np.clip(correlation, 0.1, 0.99))
        step_count = float(np.mean(records.step_count[_TRIAL_LENGTH // 2 :]))
        upper_bound = min(correlation + _AUTOCORRELATION_MARGIN, 0.99)
        required = np.ceil(np.log(_MAX_THINNED_AUTOCORRELATION) / np.log(upper_bound))
        useful = np.ceil(np.log(_NEGLIGIBLE_AUTOCORRELATION) / np.log(correlation))
        affordable = min(useful, self.free_gradient_count // step_count)
        thinning_factor = int(min(max(required, affordable), _MAX_THINNING))
        cost = step_count * (1 + correlation) / (1 - correlation)
        return TransportTuning(
            self.transport, self.hmc, self._step_size, self._time_factor, thinning_factor, cost
        )

    def _run_chains(self, positions: np.ndarray, length: int) -> tuple[HmcRecord, list[StepSizeState]]:
        """The records of the start and of ``length`` adapting iterations, with one thread for each batch."""
        hmc, rngs = self.hmc, self.rng.spawn(len(positions))
        arguments = hmc.placement.transfer(self.transport)

        def run_batch(start: int) -> tuple[HmcRecord, list[StepSizeState]]:
            rows = slice(start, start + hmc.batch_size)
            states = [StepSizeState.start_at(self._step_size)] * len(positions[rows])
            return hmc.run_iterations(
                arguments, rngs[rows], list(positions[rows]), states, range(length), self._time_factor, True
            )

        with ThreadPoolExecutor(get_core_count()) as executor:
            batches, states = zip(
                *executor.map(run_batch, range(0, len(positions), hmc.batch_size)), strict=True
            )
        return HmcRecord(*(np.concatenate(arrays, 1) for arrays in zip(*batches, strict=True))), list(
            chain.from_iterable(states)
        )

    def _run_window(self, length: int) -> HmcRecord:
        if self._gradient_count > self.max_gradient_count:
            raise PilotCostError
        report_progress()
        records, states = self._run_chains(self._positions, length)
        self._positions = np.asarray(records.position[-1], float)
        self._step_size = min(float(np.median([state.average for state in states])), MAX_STEP_SIZE)
        self._gradient_count += int(records.step_count.sum())
        return records

    def _check_precision(self) -> None:
        """Switch to float64 unless float32 reproduces the differences of the log density around the chains."""
        if self.hmc.placement.dtype == np.float64:
            return
        positions = np.tile(self._positions, (3, 1))
        positions = (
            (positions + 0.01 * self.rng.standard_normal(positions.shape)).astype(np.float32).astype(float)
        )
        evaluate = self.fitter.derivatives.bind_transport(self.transport)
        expected = [evaluate(row).potential - 0.5 * row @ row for row in positions]
        errors = self._run_chains(positions, 0)[0].potential[0] - np.array(expected)
        if not np.std(errors[np.isfinite(expected)], ddof=1) < _MAX_ROUNDING_ERROR:
            self.hmc = self.build_hmc(self.hmc.placement._replace(dtype=np.float64))

    def _estimate_theta_moments(self, records: HmcRecord) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the scale of θ's coordinates in the later draws of a window."""
        if not (count := self.fitter.parameter_count):
            return np.zeros(0), np.eye(0)
        u, gradients = (
            np.asarray(array[len(array) // 3 :, :, :count], float).reshape(-1, count)
            for array in (records.position, records.gradient)
        )
        return u.mean(0), _estimate_scale(u, u + gradients, _MAX_THETA_ANGLE / self._step_size)

    def _refit_transport(self, records: HmcRecord, probe_count: int) -> float:
        """Fit to the later draws of a window, and return the distance by which θ's center moved, in new sds."""
        old, count = self.transport, self.fitter.parameter_count
        mean, root = self._estimate_theta_moments(records)
        positions = np.asarray(records.position)[len(records.position) // 3 :].reshape(-1, old.size)
        selected = positions[np.linspace(0, len(positions) - 1, _REFIT_DRAW_COUNT).astype(int)].astype(float)
        selected[:, :count] = mean
        evaluations = map(self.fitter.derivatives.bind_transport(old), selected)
        draws = [item.coefficients for item in evaluations if np.isfinite(item.gradient).all()]
        if len(draws) < 2:
            return 0.0
        theta, scale = old.theta_center + old.theta_scale @ mean, old.theta_scale @ root
        self.transport = self.fitter.fit_transport(
            np.asarray(theta), np.asarray(scale), draws, probe_count, is_rotated=True, is_sample=True
        )
        typical = np.pad(self._positions[:2, count:], ((0, 0), (count, 0)))
        self.transport = self.fitter.rescale_outliers(self.transport, list(typical))
        self.transport = self.fitter.decouple_theta(self.transport, [*typical, *-typical])
        # The old coordinates of the fields are typical in the new transport too.
        self._positions[:, :count] = np.linalg.solve(root, (self._positions[:, :count] - mean).T).T
        return float(np.abs(np.linalg.solve(root, mean)).max(initial=0))

    def _estimate_autocorrelation(self, positions: np.ndarray) -> float:
        """The largest lag-1 autocorrelation of θ and of some unknowns, from their jumps and their total variance."""
        positions = positions[len(positions) // 6 :]
        unknowns = self.compute_unknowns(self.transport, positions.reshape(-1, self.transport.size))
        size = unknowns.shape[1]
        columns = np.unique(
            np.r_[np.linspace(0, size - 1, _MONITORED_UNKNOWN_COUNT).astype(int), -8:0] % size
        )
        thetas = positions[..., : self.fitter.parameter_count] @ self.transport.theta_scale.T
        values = np.concatenate([thetas, unknowns[:, columns].reshape(*positions.shape[:2], -1)], axis=2)
        correlations = 1 - 0.5 * (np.diff(values, axis=0) ** 2).mean((0, 1)) / values.var((0, 1))
        return float(np.nanmax(correlations)) if np.isfinite(correlations).any() else 1.0


def _estimate_scale(draws: np.ndarray, gradients: np.ndarray, max_frequency: float) -> np.ndarray:
    """A root of the draws' covariance, narrowed where the dynamics would oscillate above ``max_frequency``.

    It is never narrower than the geometric mean of that covariance and the inverse covariance of the gradients,
    which for a Gaussian is exact from few draws. Both are shrunk towards their diagonals.
    """
    count, size = draws.shape
    covariance, information = (
        (deviations.T @ deviations + size * np.diag(deviations.var(0)) + 1e-3 * np.eye(size)) / (count + size)
        for deviations in (draws - draws.mean(0), np.nan_to_num(gradients - gradients.mean(0)))
    )
    root = linalg.cholesky(covariance, lower=True)
    eigenvalues, vectors = linalg.eigh(root.T @ information @ root)
    return (
        root @ vectors * np.maximum(eigenvalues**-0.25, np.minimum(max_frequency / np.sqrt(eigenvalues), 1))
    )

"""The importance ratio of the exact density to a Gaussian approximation of the fields, and its mean over the fields.

The Gaussian has all quadratic terms of the model, so the log ratio at x is r(x) = β (sites(x) − non-quadratic
energy(x)). The marginal posterior of θ is the Gaussian's normalizer times the mean of exp r.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import jax
import numpy as np
from jax.tree_util import Partial
from scipy.integrate import cumulative_trapezoid
from scipy.special import log_softmax, softmax

from concept_bayes.approximation.conditional_gaussian import FactoredConditional
from concept_bayes.approximation.energy_inputs import split_energy
from concept_bayes.approximation.nonquadratic import NonquadraticEnergy
from concept_bayes.approximation.sites import ExpectedSites, InputSds
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.factor import FactorError
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.model.expression import Values

_BATCH_SIZE = 32  # draws in one compiled call
_REFERENCE_DRAW_COUNT = 1024  # gives each sd to 2%
_MAX_REFERENCE_ENTRIES = 2**23  # 64 MiB
_MAX_SAMPLED_VARIANCE = 2.0  # of r; above it, the mean of exp r over 128 draws has an error of 25% or more
_PAIR_COUNT = 64  # antithetic draws at each θ; 16 moved θ by 0.2 sd in a model of 1,921 counts
_NODE_COUNT, _MAX_NODE = 24, 4.5  # of the quadrature over a marginal, in sds
_MAX_REFIT_ITERATIONS = 6
_BOUND_TOLERANCE = 0.3  # in nats: above the noise of its estimate. The next Newton step would gain far less.


class NonquadraticEnergyBatch:
    """Evaluates the non-quadratic energy of a model at many draws, with one compilation."""

    def __init__(self, ir: ModelIR) -> None:
        energy = ir.nonquadratic_energy.to_jax_function()
        self._compiled = CompiledFunction(
            Partial(_compute_energies, ir.layout.build_unstack_function(), energy)
        )

    def __call__(self, fields: np.ndarray, params: Sequence[Values]) -> np.ndarray:
        """The energy at each row of ``fields`` and the corresponding ``params``. NaN becomes infinity."""
        energies = []
        for start in range(0, len(fields), _BATCH_SIZE):
            rows = np.minimum(start + np.arange(_BATCH_SIZE), len(fields) - 1)
            batch = {name: np.array([params[row][name] for row in rows.tolist()]) for name in params[0]}
            energies.append(self._compiled(fields[rows], batch))
        energy = np.concatenate(energies)[: len(fields)]
        return np.where(np.isnan(energy), np.inf, energy)


def _compute_energies(unstack: Partial, energy: Partial, fields: jax.Array, params: Values) -> jax.Array:
    return jax.vmap(lambda x, values: energy({**values, **unstack(x)}).reshape(()))(fields, params)


def _compute_gradients(energy: Partial, points: list[jax.Array], params: Values) -> list[jax.Array]:
    return jax.vmap(jax.grad(energy), (0, None))(points, params)


def compute_site_log_ratios(point: FactoredConditional, columns: np.ndarray) -> np.ndarray:
    """r + β · the non-quadratic energy, at each of ``columns``. It includes the weight of the point's mode."""
    conditional = point.conditional
    sites = conditional.assembly.pseudo_observations
    assert sites is not None
    residuals = sites.matrix @ columns - sites.targets[:, None]
    log_ratios: np.ndarray = 0.5 * conditional.target.beta * np.einsum("ij,ij->j", residuals, residuals)
    if (partition := conditional.mode_partition) is not None:
        logits = partition.slopes @ columns + partition.offsets[:, None]
        log_ratios += partition.indicator @ log_softmax(logits, axis=0)
    return log_ratios


@lru_cache(maxsize=2)
def _draw_common_noise(count: int, size: int) -> np.ndarray:
    return np.ascontiguousarray(np.random.default_rng(1).standard_normal((count, size)).T)


class MeanRatioEstimator:
    """Estimates log E[exp r] as a smooth function of θ, from common random numbers.

    If r varies little at ``reference``, the estimate is the sample mean. With many data it varies too much. The
    estimate is then E[r], the variational bound, plus log E[exp rᵢ] − E[rᵢ] for each value i of each separable
    likelihood, by quadrature over its marginal. The bound alone underestimates the sd of a field with small counts.

    Parameters
    ----------
    energies : NonquadraticEnergyBatch
        The non-quadratic energy.
    reference : FactoredConditional
        The Gaussian at the mode of θ.
    """

    def __init__(self, energies: NonquadraticEnergyBatch, reference: FactoredConditional) -> None:
        x, params = reference.gaussian.mean, reference.parameters.term_values.params
        self._energies, self._energy = energies, NonquadraticEnergy(reference.conditional.target.ir, params)
        log_ratios = self._compute_log_ratios(reference, self._draw_deviations(reference, _PAIR_COUNT))
        # Infinite ratios give NaN, and only the sample mean is defined for them.
        self._is_expanded = bool(log_ratios.var() > _MAX_SAMPLED_VARIANCE)
        ir, self._gradient_functions = reference.conditional.target.ir, {}
        for likelihood, product in zip(ir.likelihood_terms, self._energy.likelihoods, strict=True):
            if self._is_expanded and (term := product.factors[0][0]).is_separable(x, params):
                function = split_energy(
                    likelihood.energy, ir.layout, [each.expression for each in term.inputs]
                )[1]
                self._gradient_functions[term] = CompiledFunction(Partial(_compute_gradients, function))

        # The few common draws have about the same relative error in each sd at every θ.
        count = int(np.clip(_MAX_REFERENCE_ENTRIES // len(x), _PAIR_COUNT, _REFERENCE_DRAW_COUNT))
        sites, deviations = ExpectedSites(self._energy, params), self._draw_deviations(reference, count)
        precise_sds = sites.compute_input_sds(x, deviations)
        self._sd_corrections = {
            term: [precise / rough for precise, rough in zip(precise_sds[term], rough_sds, strict=True)]
            for term, rough_sds in sites.compute_input_sds(x, deviations[:, :_PAIR_COUNT]).items()
        }

    def __call__(self, point: FactoredConditional) -> float:
        deviations = self._draw_deviations(point, _PAIR_COUNT)
        log_ratios = self._compute_log_ratios(point, deviations)
        if not self._is_expanded or not np.isfinite(log_ratios).all():
            return float(np.logaddexp.reduce(log_ratios) - np.log(len(log_ratios)))
        return float(log_ratios.mean() + self._compute_local_correction(point, deviations))

    def refit_sites(self, point: FactoredConditional) -> FactoredConditional:
        """Match the sites in expectation at the θ of ``point``, for as long as that raises the variational bound."""
        sites = ExpectedSites(self._energy, point.parameters.term_values.params)
        bound, deviations = self._estimate_bound(point)
        with suppress(FactorError):
            for _ in range(_MAX_REFIT_ITERATIONS):
                sds = self._compute_input_sds(point, deviations)
                conditional = point.conditional.with_sites(sites.build_sites(point.gaussian.mean, sds))
                conditional.mode_partition = point.conditional.mode_partition
                candidate = conditional.factorize(point.parameters)
                new_bound, deviations = self._estimate_bound(candidate)
                increase, bound = new_bound - bound, new_bound
                point = candidate if increase > -_BOUND_TOLERANCE else point
                if not increase > _BOUND_TOLERANCE:
                    break
        return point

    def _estimate_bound(self, point: FactoredConditional) -> tuple[float, np.ndarray]:
        deviations = self._draw_deviations(point, _PAIR_COUNT)
        return point.compute_log_density(None) + self._compute_log_ratios(
            point, deviations
        ).mean(), deviations

    def _compute_input_sds(self, point: FactoredConditional, deviations: np.ndarray) -> InputSds:
        sites = ExpectedSites(self._energy, point.parameters.term_values.params)
        return {
            term: [sd * correction for sd, correction in zip(sds, self._sd_corrections[term], strict=True)]
            for term, sds in sites.compute_input_sds(point.gaussian.mean, deviations).items()
        }

    @staticmethod
    def _draw_deviations(point: FactoredConditional, count: int) -> np.ndarray:
        return point.gaussian.transform_noise(_draw_common_noise(count, point.gaussian.noise_size))

    def _compute_log_ratios(self, point: FactoredConditional, deviations: np.ndarray) -> np.ndarray:
        columns = point.gaussian.mean[:, None] + np.hstack([deviations, -deviations])
        energies = self._energies(columns.T, [point.parameters.term_values.params] * columns.shape[1])
        return compute_site_log_ratios(point, columns) - point.conditional.target.beta * energies

    def _compute_local_correction(self, point: FactoredConditional, deviations: np.ndarray) -> float:
        """Σ log E[exp rᵢ], where rᵢ is the log likelihood of value i minus its least-squares quadratic."""
        x, params = point.gaussian.mean, point.parameters.term_values.params
        input_sds = self._compute_input_sds(point, deviations)
        nodes = np.linspace(-_MAX_NODE, _MAX_NODE, _NODE_COUNT)
        weights, basis = softmax(-0.5 * nodes**2), np.vander(nodes, 3)
        projection = basis @ np.linalg.solve(basis.T * weights @ basis, basis.T * weights)
        integral = cumulative_trapezoid(np.eye(_NODE_COUNT), nodes, axis=0, initial=0)
        slopes_to_log_ratios = point.conditional.target.beta * (projection @ integral - integral)
        total = 0.0
        for term, compute_gradients in self._gradient_functions.items():
            values, sds = term.compute_input_values(x, params), input_sds[term]
            points = [value + nodes[:, None] * sd for value, sd in zip(values, sds, strict=True)]
            for gradient, sd in zip(compute_gradients(points, params), sds, strict=True):
                log_ratios = slopes_to_log_ratios @ (gradient * sd)
                log_means = np.log(weights @ np.exp(log_ratios))
                total += log_means[np.isfinite(log_means)].sum()
        return total

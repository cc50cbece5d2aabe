"""The pilot fit for interweaving: where θ's posterior is, and the directions of its slice moves."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from concept_bayes.approximation.laplace import (
    LaplaceApproximation,
    build_initial_scale,
    maximize_log_density,
)
from concept_bayes.approximation.matrix_free_model import MatrixFreeModel, ReferenceSolution
from concept_bayes.linalg.cg import ROUGH_TOLERANCE, ConjugateGradientSolver
from concept_bayes.linalg.solver import SystemValues
from concept_bayes.lowering.rounding_checks import check_data_resolution, check_log_density
from concept_bayes.mcmc.interweaving import (
    InterweavingKernel,
    build_centered_density,
    build_noncentered_density,
    draw_fields,
)
from concept_bayes.progress import report_progress

_MAX_DIAGONAL_ROUNDS, _MAX_DIAGONAL_ITERATIONS = 8, 100
_MAX_REFERENCE_ROUNDS, _DRAWS_PER_ROUND = 6, 4
_CONVERGED_DISTANCE = 4.0  # in posterior sds; warm-up covers the rest
_TRUST_RADIUS = 1.5  # in prior sds; further away, the mean of the last solve is a poor expansion point
_RANDOM_STREAM = 3


class InterweavingPilot(NamedTuple):
    kernel: InterweavingKernel
    center: np.ndarray
    scale: np.ndarray


def fit_interweaving_pilot(model: MatrixFreeModel, max_iterations: int) -> InterweavingPilot:
    """Start from the diagonal approximation, and correct it by stochastic EM (Celeux and Diebolt 1985)."""
    report_progress("fitting by conjugate gradients")
    marginal, rng = _fit_diagonal_marginal(model), model.target.create_rng(_RANDOM_STREAM)
    centered = noncentered = marginal
    for _ in range(_MAX_REFERENCE_ROUNDS):
        start = noncentered.center
        reference = ReferenceSolution(model, start, max_iterations)
        for _ in range(_DRAWS_PER_ROUND):
            report_progress()
            state = draw_fields(rng, model, reference, noncentered.center)[0]
            density = build_centered_density(model, state)
            centered = _fit_laplace(model, density, state.theta, centered.scale)
            density = build_noncentered_density(model, reference, state)
            noncentered = _fit_laplace(model, density, state.theta, noncentered.scale)
        if np.linalg.norm(np.linalg.solve(marginal.scale, noncentered.center - start)) < _CONVERGED_DISTANCE:
            break
    ir = model.target.ir
    check_log_density(ir, noncentered.log_density)
    check_data_resolution(ir, model.target.evaluate_parameters(noncentered.center).term_values.params)
    # Along these directions, neither the non-centered conditional nor the marginal is correlated.
    directions = noncentered.scale @ np.linalg.svd(np.linalg.solve(noncentered.scale, marginal.scale))[0]
    kernel = InterweavingKernel(model, reference, centered.scale, directions)
    return InterweavingPilot(kernel, noncentered.center, marginal.scale)


def _fit_laplace(
    model: MatrixFreeModel,
    density: Callable[[np.ndarray], tuple[float, object]],
    theta: np.ndarray,
    scale: np.ndarray,
) -> LaplaceApproximation:
    def evaluate_rows(thetas: np.ndarray) -> np.ndarray:
        values = np.array([density(row)[0] for row in thetas])
        return np.where(np.isfinite(values), values, -np.inf)

    start = LaplaceApproximation(theta, scale, evaluate_rows(theta[None])[0])
    return maximize_log_density(evaluate_rows, start, model.target.prior_location_scale[1])


def _fit_diagonal_marginal(model: MatrixFreeModel) -> LaplaceApproximation:
    """The mode of θ's marginal with the precision replaced by its diagonal, about a mean that is solved for."""
    system, (prior_center, prior_sds) = model.system, model.target.prior_location_scale

    def evaluate(
        center: np.ndarray, squared_residuals: np.ndarray, group_rhs: np.ndarray, theta: np.ndarray
    ) -> tuple[float, None]:
        parameters = model.target.evaluate_parameters(theta)
        weights = model.compute_weights(parameters)
        diagonal, rhs = system.estimate_diagonal(weights), weights @ group_rhs
        residual = max(weights @ squared_residuals - rhs @ (rhs / diagonal), 0)
        excess = np.maximum(np.abs(theta - center) / prior_sds - _TRUST_RADIUS, 0)
        log_density = model.compute_log_parameter_terms(parameters) - 0.5 * (
            residual + np.log(diagonal).sum()
        )
        return log_density - system.size * excess @ excess, None

    laplace, mean = (
        LaplaceApproximation(prior_center, build_initial_scale(prior_sds), 0.0),
        np.zeros(system.size),
    )
    for _ in range(_MAX_DIAGONAL_ROUNDS):
        center = laplace.center
        weights = model.compute_weights(model.target.evaluate_parameters(center))
        solver = ConjugateGradientSolver(
            system, model.build_preconditioner(weights), 1.0, _MAX_DIAGONAL_ITERATIONS
        )
        factor = solver.factorize(SystemValues(weights, system.targets))
        mean = mean + factor.solve(system.compute_rhs(weights, mean), ROUGH_TOLERANCE).x
        group_rhs = np.array([system.compute_rhs(unit, mean) for unit in np.eye(len(weights))])
        density = partial(evaluate, center, system.compute_squared_residuals(mean), group_rhs)
        laplace = _fit_laplace(model, density, center, laplace.scale)
        if laplace.compute_distance(center) < _CONVERGED_DISTANCE:
            break
    return laplace

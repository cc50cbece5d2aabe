"""The first transport, from the maximum of the transported density: a Laplace approximation without a factorization."""

import numpy as np
from scipy import linalg, optimize

from concept_bayes.progress import report_progress
from concept_bayes.transport.affine import Transport
from concept_bayes.transport.blocks import TransportError
from concept_bayes.transport.fit import TransportFitter

# The constants are empirical. With them, the search takes at most about 1,000 gradients, and 100 for each parameter.
_MAX_ROUNDS, _MAX_ITERATIONS = 10, 40
_CONVERGED_DECREASE = 2.0  # of the potential in one round, in nats
_PROBE_COUNT = 32
_DESCENT_ROUNDS, _PATH_POINT_COUNT = 3, 7
_MIN_BARRIER = 4.0  # in nats; HMC seldom crosses a higher one
_MAX_MODE_DEFICIT = 15.0  # in nats; a lower mode has no mass
_PERTURBATION = 1e-4  # of the points between which the curvature is measured, in sds
_SCAN_OFFSETS = np.array([-8, -5, -3, -2, -1, 1, 2, 3, 5, 8])  # in sds of the prior of θ
_MAX_SCANNED_PARAMETERS = 20
_START_SCALES = (
    1e-3,
    1e-6,
    0.3,
)  # of the first coefficients. Zero can be a saddle point, or outside a domain.


def optimize_transport(
    fitter: TransportFitter,
    theta: np.ndarray,
    prior_scale: np.ndarray,
    start: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Transport, float]:
    """Alternate between fitting a diagonal transport and minimizing its potential, and finish with a rotated one.

    The search starts from ``theta``, with the coefficients near zero or, failing that, near ``start``. The second
    result is minus the log posterior density of θ at the center, up to a constant that all starts share.
    """
    center, theta_scale = _find_finite_start(fitter, theta, start, rng), np.diag(prior_scale)
    sds = np.full(len(center), np.abs(center).max())
    for round_index in range(_MAX_ROUNDS):
        transport = _fit_near(fitter, theta, theta_scale, center, sds, rng, is_rotated=False)
        # θ stays fixed in the first round, because the curvature at the start says little about it.
        position, decrease = _minimize_potential(fitter, transport, prior_scale if round_index else None)
        sds, theta_scale = (
            np.asarray(transport.scales),
            _estimate_theta_scale(fitter, transport, position, prior_scale),
        )
        theta = np.asarray(transport.theta_center + transport.theta_scale @ position[: len(theta)])
        center = fitter.derivatives.evaluate(transport, position).coefficients
        if decrease < _CONVERGED_DECREASE and round_index:
            break
    transport = _fit_near(fitter, theta, theta_scale, center, sds, rng, is_rotated=True)
    position = np.zeros(transport.size)
    theta_scale, evaluation = (
        _estimate_theta_scale(fitter, transport, position, prior_scale),
        fitter.derivatives.evaluate(transport, position),
    )
    # The potential omits the logarithms that are constant within one transport.
    count = int(transport.rotated.is_active.sum())
    log_volume = (
        np.log(transport.scales[transport.scales > 0]).sum()
        + np.log(transport.scaling.factors).sum()
        + np.linalg.slogdet(transport.rotation[:count, :count])[1]
    )
    log_volume += 0.5 * np.log(evaluation.precisions[fitter.derivatives.model.is_exact]).sum()
    return transport._replace(theta_scale=theta_scale), float(evaluation.potential - log_volume)


def has_second_mode(
    fitter: TransportFitter, transport: Transport, start_count: int, rng: np.random.Generator
) -> bool:
    """Whether descents from other starts end at a comparable density, behind a barrier. θ stays at its center."""
    theta, theta_scale, first = (
        np.asarray(a) for a in (transport.theta_center, transport.theta_scale, transport.center)
    )

    def descend(center: np.ndarray) -> np.ndarray:
        sds = np.full(len(center), np.abs(center).max())
        for _ in range(_DESCENT_ROUNDS):
            local = _fit_near(fitter, theta, theta_scale, center, sds, rng, is_rotated=False)
            position, decrease = _minimize_potential(fitter, local, None)
            center, sds = fitter.derivatives.evaluate(local, position).coefficients, np.asarray(local.scales)
            if not decrease > _CONVERGED_DECREASE:
                break
        return center

    inverse_precisions = np.asarray(transport.inverse_precisions)
    prior_sds = np.sqrt(np.where(inverse_precisions > 0, inverse_precisions, 1 + np.mean(first**2)))
    for index in range(start_count):
        start = prior_sds * rng.standard_normal(len(first)) * (1 + index // 2 % 2) if index else -first
        if np.isfinite(fitter.evaluate_coefficients(theta, [start])[0].gradient).all():
            path = np.linspace(first, descend(start), _PATH_POINT_COUNT)
            potentials = np.array(
                [item.potential for item in fitter.evaluate_coefficients(theta, list(path))]
            )
            has_barrier = not potentials.max() < max(potentials[0], potentials[-1]) + _MIN_BARRIER
            if has_barrier and potentials[-1] < potentials[0] + _MAX_MODE_DEFICIT:
                return True
    return False


def _find_finite_start(
    fitter: TransportFitter, theta: np.ndarray, start: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    precisions = fitter.evaluate_coefficients(theta, [start])[0].precisions
    noise = rng.standard_normal(len(start)) / np.sqrt(np.maximum(precisions, 1))
    for center in (origin + scale * noise for origin in (0 * start, start) for scale in _START_SCALES):
        (evaluation,) = fitter.evaluate_coefficients(theta, [center])
        if np.isfinite(evaluation.potential) and np.isfinite(evaluation.gradient).all():
            return center
    raise TransportError("the log density or its gradient is not finite near the templates")


def _fit_near(
    fitter: TransportFitter,
    theta: np.ndarray,
    theta_scale: np.ndarray,
    center: np.ndarray,
    sds: np.ndarray,
    rng: np.random.Generator,
    is_rotated: bool,
) -> Transport:
    step = _PERTURBATION * sds * rng.standard_normal(len(center))
    draws = [center + step, center - step]
    transport = fitter.fit_transport(theta, theta_scale, draws, _PROBE_COUNT, is_rotated, is_sample=False)
    positions = [np.zeros(transport.size)]
    return (
        fitter.decouple_theta(fitter.rescale_outliers(transport, positions), positions)
        if is_rotated
        else transport
    )


def _minimize_potential(
    fitter: TransportFitter, transport: Transport, prior_scale: np.ndarray | None
) -> tuple[np.ndarray, float]:
    """The best position found, and the potential's decrease. Without ``prior_scale``, θ stays fixed."""
    best_position, count = np.zeros(transport.size), len(transport.theta_center)
    evaluate_position = fitter.derivatives.bind_transport(transport)
    initial = best = float(evaluate_position(best_position).potential)

    def evaluate(position: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, best_position
        report_progress()
        potential, gradient, *_ = evaluate_position(position)
        if not (np.isfinite(potential) and np.isfinite(gradient).all()):
            return abs(initial - best) + 1, 0 * position
        if potential < best:
            best, best_position = float(potential), position.copy()
        return float(potential) - initial, gradient * (
            np.arange(len(position)) >= count * (prior_scale is None)
        )

    if prior_scale is not None and count <= _MAX_SCANNED_PARAMETERS:  # leaves a plateau of a strong prior
        for step in np.linalg.solve(transport.theta_scale, np.diag(prior_scale)).T:
            for position in best_position + np.outer(
                _SCAN_OFFSETS, np.pad(step, (0, transport.size - count))
            ):
                evaluate(position)
    options = {"maxiter": _MAX_ITERATIONS, "maxfun": 2 * _MAX_ITERATIONS, "maxcor": 6, "ftol": 1e-5}
    optimize.minimize(evaluate, best_position, jac=True, method="L-BFGS-B", options=options)
    return best_position, initial - best


def _estimate_theta_scale(
    fitter: TransportFitter, transport: Transport, position: np.ndarray, prior_scale: np.ndarray
) -> np.ndarray:
    """A root of θ's covariance from the curvature at ``position``, and no wider than the prior."""
    count, scale = len(prior_scale), np.asarray(transport.theta_scale)
    if not count:
        return scale
    gradients = np.array(
        [
            fitter.derivatives.evaluate(transport, position + step).gradient[:count]
            for step in _PERTURBATION * np.eye(count + 1, transport.size, -1)
        ]
    )
    to_prior_units = np.linalg.solve(scale, np.diag(prior_scale))
    hessian = to_prior_units.T @ np.nan_to_num(gradients[1:] - gradients[0]) @ to_prior_units / _PERTURBATION
    eigenvalues, vectors = linalg.eigh((hessian + hessian.T) / 2)
    return prior_scale[:, None] * vectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1))

"""The transported density, integrated over the fields, against dense Gaussian algebra."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import linalg, stats

import concept_bayes as cb
from concept_bayes.inference.parameterizations.noncentered import PositionDecoder
from concept_bayes.linalg.compilation import Placement
from concept_bayes.lowering.lower import lower_model
from concept_bayes.model.concept import Concept
from concept_bayes.transport.affine import LowRankScaling
from concept_bayes.transport.blocks import TransportError, find_prior_blocks
from concept_bayes.transport.curvature import ModelDerivatives
from concept_bayes.transport.density import build_coefficient_model, build_data_inputs, is_theta_coupled
from concept_bayes.transport.fit import TransportFitter

SIZE, NOISE = 9, 0.4
H, G = cb.Field("h", cb.Grid(x=SIZE)), cb.Field("g", cb.Grid(x=SIZE))
CENTERED = cb.Field("h", cb.Grid(x=SIZE), sum_to_zero=True)
WEIGHT = cb.Param("weight", dist.LogNormal(0, 1))
Y = np.random.default_rng(0).normal(size=SIZE)
IDENTITY, SDS, ZERO_SUMS = np.eye(SIZE), np.linspace(0.5, 2, SIZE), linalg.null_space(np.ones((1, SIZE)))
FIRST, SECOND = (np.diff(IDENTITY, order, axis=0).T @ np.diff(IDENTITY, order, axis=0) for order in (1, 2))
KERNEL = np.exp(-np.abs(np.subtract.outer(np.arange(SIZE), np.arange(SIZE))) / 2)
AREAS_BY_YEAR = cb.Field("h", cb.Product(cb.Graph([(0, 1), (1, 2)], nodes=range(3)), cb.Grid(year=3)))
PATH_CAR = np.diag([1, 2, 1]) - 0.6 * linalg.toeplitz([0, 1, 0])


class Case(NamedTuple):
    """A prior, and functions of the weight for the precision and the mean of h on the span of ``basis``."""

    prior: Concept
    compute_precision: object
    compute_mean: object = lambda weight: np.zeros(SIZE)
    basis: np.ndarray = IDENTITY
    beta: float = 1.0


CASES = {
    "spectrum": Case(
        cb.smooth(H, 1, weight=WEIGHT) & cb.near(H, 0, sd=2), lambda w: w * FIRST + IDENTITY / 4, beta=2
    ),
    "learned_template": Case(
        cb.near(H, WEIGHT, sd=SDS), lambda w: np.diag(SDS**-2), lambda w: np.full(SIZE, w)
    ),
    "kriged_zero_sum": Case(
        cb.near(CENTERED, 0, weight=WEIGHT / SDS), lambda w: np.diag(w / SDS), basis=ZERO_SUMS
    ),
    "flat_zero_sum": Case(cb.smooth(CENTERED, 1, weight=WEIGHT), lambda w: w * FIRST, basis=ZERO_SUMS),
    "eigenvectors": Case(cb.smooth(CENTERED, 2, weight=WEIGHT), lambda w: w * SECOND, basis=ZERO_SUMS),
    "hierarchy": Case(
        cb.near(G, 1, sd=SDS) & cb.near(H - WEIGHT * G, 0, sd=1),
        lambda w: np.diag(1 / (1 + (w * SDS) ** 2)),
        lambda w: np.full(SIZE, w),
    ),
    "kronecker": Case(
        cb.car(AREAS_BY_YEAR, 0.6, 0, weight=WEIGHT, kronecker=cb.AR1("year", cb.apply(jnp.tanh, WEIGHT))),
        lambda w: w * np.kron(PATH_CAR, np.linalg.inv(linalg.toeplitz(np.tanh(w) ** np.arange(3)))),
    ),
    "covariance": Case(
        cb.matern(cb.Field("h", cb.Points(np.arange(SIZE, dtype=float))), 2, 0.5, 0, weight=WEIGHT),
        lambda w: w * np.linalg.inv(KERNEL),
    ),
}


def compute_exact(case, log_weight):
    """The log posterior density of the log weight, up to a constant, and the conditional mean of h."""
    basis, beta, weight = case.basis, case.beta, np.exp(log_weight)
    prior, mean = beta * basis.T @ case.compute_precision(weight) @ basis, case.compute_mean(weight)
    posterior, rhs = prior + beta * np.eye(len(prior)) / NOISE**2, beta * basis.T @ (Y - mean) / NOISE**2
    eigenvalues, solution = np.linalg.eigvalsh(prior), np.linalg.solve(posterior, rhs)
    log_ratio = np.log(eigenvalues[eigenvalues > 1e-9]).sum() - np.linalg.slogdet(posterior)[1]
    misfit = beta * ((Y - mean) ** 2).sum() / NOISE**2 - rhs @ solution
    return stats.norm.logpdf(log_weight) + 0.5 * (log_ratio - misfit), mean + basis @ solution


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("spectrum", "hierarchy") else pytest.param(name, marks=pytest.mark.slow)
        for name in CASES
    ],
)
def test_marginal_density_and_mean_are_exact_in_a_poor_transport(name):
    case, rng = CASES[name], np.random.default_rng(1)
    field = case.prior.fields["h"]
    ir = lower_model(case.prior & cb.observe(field, Y.reshape(field.shape), sd=NOISE))
    blocks = find_prior_blocks(ir, ir.constraints, 100)
    model = build_coefficient_model(ir, blocks, ir.constraints, case.beta)
    derivatives = ModelDerivatives(model, build_data_inputs(ir), 1, optimization_level=0)
    fitter = TransportFitter(
        derivatives, 1, 4, np.ones(derivatives.coefficient_count, bool), is_theta_coupled(ir, blocks)
    )
    draws = list(rng.normal(size=(3, derivatives.coefficient_count)))
    transport = fitter.fit_transport(
        np.array([0.3]), np.array([[0.7]]), draws, 16, is_rotated=True, is_sample=False
    )
    is_active = np.append(transport.unrotated.is_active, transport.rotated.is_active)
    vectors = np.linalg.qr(is_active[:, None] * rng.normal(size=(len(is_active), 2)))[0]
    transport = transport._replace(scaling=LowRankScaling(vectors.T, vectors, np.array([5.0, 0.3])))
    transport = fitter.decouple_theta(transport, [rng.normal(size=transport.size)])
    decoder, errors = PositionDecoder(model, Placement(), optimization_level=0), []
    for u in (-2.0, 0.0, 1.5):
        origin = np.eye(transport.size)[0] * u
        start = derivatives.evaluate(transport, origin)
        gradient = start.gradient[1:]
        hessian = np.array(
            [derivatives.evaluate(transport, origin + step).gradient[1:] for step in np.eye(len(origin))[1:]]
        )
        hessian -= gradient
        mode = -np.linalg.solve(hessian, gradient)
        log_density = -start.potential - 0.5 * (gradient @ mode + np.linalg.slogdet(hessian)[1])
        expected_density, expected_mean = compute_exact(case, 0.3 + 0.7 * u)
        errors.append(log_density - expected_density)
        unknowns = decoder.decode(transport, np.append(u, mode)[None])
        np.testing.assert_allclose(ir.layout.unstack_fields(unknowns)["h"].ravel(), expected_mean, atol=1e-8)
    assert np.ptp(errors) < 1e-8


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (cb.near(H, 0, sd=1) | cb.near(H, 1, sd=1), "has an OR"),
        (cb.rbf(cb.Field("h", cb.Points(np.arange(SIZE, dtype=float))), WEIGHT, sd=1), "learned shape"),
        (cb.smooth(H, 2, weight=WEIGHT) & cb.near(H, 0, sd=1), "normalizer"),
    ],
)
def test_prior_without_a_traceable_form_is_refused(prior, message):
    ir = lower_model(prior & cb.observe(prior.fields["h"], Y, sd=NOISE))
    with pytest.raises(TransportError, match=message):
        build_coefficient_model(ir, find_prior_blocks(ir, ir.constraints, 100), ir.constraints, 1.0)

"""The propriety checks accept proper models and refuse improper ones at any size, and expand no convolution."""

import operator
from functools import reduce

import jax.numpy as jnp
import numpy as np
import pytest
from inference.test_solver_costs import build_projections
from numpyro.distributions import Poisson

import concept_bayes as cb
from concept_bayes.approximation.target import Target
from concept_bayes.linalg.convolution import Convolution
from concept_bayes.lowering import terms
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.validation import validate_ir


def check_propriety(model):
    validate_ir(ir := lower_model(model))
    return Target(ir, 1.0, 0, max_configurations=1).constraints


def compute_huber_loss(residual):
    return 2 * (jnp.sqrt(1 + residual**2) - 1)


def build_total_variation(h, axes, order=1):
    differences = (reduce(lambda e, _, axis=axis: e.diff(axis), range(order), h) for axis in axes)
    return reduce(operator.and_, (cb.distance(e, compute_huber_loss) for e in differences))


@pytest.mark.parametrize(
    ("side", "order"),
    [
        (64, 1),
        (256, 1),
        pytest.param(256, 2, marks=pytest.mark.slow),
        pytest.param(512, 2, marks=pytest.mark.slow),
        pytest.param(1024, 1, marks=pytest.mark.slow),
    ],
)
def test_total_variation_is_proper_only_if_the_data_identify_the_level(side, order):
    matrix, h = build_projections(side, 3), cb.Field("h", cb.Grid(row=side, col=side))
    prior = build_total_variation(h, ["row", "col"], order)
    assert not check_propriety(prior & cb.observe(matrix @ h, np.ones(matrix.shape[0]), sd=1)).shape[0]
    with pytest.raises(ValueError, match=r"improper.*has a flat prior"):
        check_propriety(prior & cb.observe(h.diff("row")[:9, :9], np.ones((9, 9)), sd=1))


def test_total_variation_on_a_volume_needs_every_axis():
    h = cb.Field("h", cb.Grid(x=30, y=30, z=30))
    data = cb.observe(h[0, 0], np.ones(30), sd=1) & cb.observe(h[0, :, 0], np.ones(30), sd=1, name="second")
    check_propriety(build_total_variation(h, "xyz") & data)
    with pytest.raises(ValueError, match="improper"):
        check_propriety(build_total_variation(h, "x") & data)


def test_likelihoods_of_a_large_convolution_are_checked_without_its_matrix(monkeypatch):
    monkeypatch.setattr(Convolution, "tocsr", lambda self: pytest.fail("a large blur was expanded"))
    h, psf = cb.Field("h", cb.Grid(row=256, col=256)), np.ones((9, 9)) / 81
    prior, outcomes = cb.smooth(h, order=1, sd=1), np.random.default_rng(0).integers(2, size=h.shape)
    check_propriety(prior & cb.observe(cb.apply(jnp.exp, h).convolve(psf), outcomes, family=Poisson))
    check_propriety(prior & cb.observe(h.convolve(psf), outcomes, family="poisson"))
    check_propriety(prior & cb.observe(h.convolve(psf), outcomes, family="bernoulli"))
    with pytest.raises(ValueError, match="all counts there are zero"):
        check_propriety(prior & cb.observe(h.convolve(psf), 0 * outcomes, family="poisson"))


def test_one_row_of_many_prevents_separation():
    x = np.linspace(-1, 1, 20_000)
    coefficients, outcomes = cb.Field("b", cb.Labels(["intercept", "slope"])), x > 0.2
    predictor = np.column_stack([np.ones(len(x)), x]) @ coefficients
    with pytest.raises(ValueError, match="classes are separated"):
        check_propriety(cb.observe(predictor, outcomes, family="bernoulli"))
    check_propriety(cb.observe(predictor, outcomes ^ (np.arange(len(x)) == 777), family="bernoulli"))


def test_rank_tests_do_not_grow_with_the_number_of_ors(monkeypatch):
    calls, intersect = [], terms.intersect_null_space
    monkeypatch.setattr(terms, "intersect_null_space", lambda *args: calls.append(1) or intersect(*args))
    h = cb.Field("h", cb.Grid(t=60))
    ors = [
        cb.either([cb.near(h.diff("t")[i : i + 1], 0, sd=sd) for sd in (0.01, 1)], name=f"j{i}")
        for i in range(59)
    ]
    check_propriety(reduce(operator.and_, ors) & cb.observe(h, np.arange(60.0), sd=1))
    assert len(calls) == 1

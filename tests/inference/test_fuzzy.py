"""Fuzzy ORs and general distances, against quadrature of exp(−βE)."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from inference.checks import (
    WeightedPoints,
    build_gauss_rule,
    build_lattice_rule,
    build_product_rule,
    get_draws,
    sample_converged,
)
from scipy import stats

import concept_bayes as cb

slow = pytest.mark.slow

h = cb.Field("h", cb.Grid(x=2))
POINTS, VOLUMES = build_lattice_rule(-7, 7, 501, 2)
Y = np.array([0.3, -0.1])
DATA, DATA_DISTANCES = cb.observe(h, Y, sd=1.5), ((POINTS - Y) ** 2).sum(1) / 1.5**2


def build_concept(template, operator=((1.0, 0.0), (0.0, 1.0))):
    """A concept, and its d² at each point."""
    residuals = POINTS - template
    squared_distances = ((residuals @ operator) * residuals).sum(1)
    return cb.concept(h, np.array(template), operator=np.array(operator)), squared_distances


(A, DA), (B, DB), (C, DC) = (
    build_concept([2.0, 1.0], [[2.0, 0.8], [0.8, 1.0]]),
    build_concept([-2.0, -1.0], [[0.5, -0.2], [-0.2, 1.5]]),
    build_concept([-1.0, 2.5]),
)


@pytest.mark.slow
def test_fuzzy_or_mixes_between_modes_in_50_dimensions():
    field = cb.Field("h", cb.Grid(x=50))
    fuzzy = cb.fuzzy_or(cb.near(field, 1), cb.near(field, -1), beta_f=0.04)
    posterior = sample_converged(fuzzy & cb.observe(field, np.full(50, 0.1), weight=0.1))
    for chain in get_draws(posterior):
        oracle.assert_mean(chain.mean(1)[None] > 0, 0.7147)


@pytest.mark.parametrize(
    ("beta", "beta_f"), [(1, 1), pytest.param(3, 0.3, marks=slow), pytest.param(1, 0.005, marks=slow)]
)
def test_fuzzy_or_with_general_operators_matches_quadrature(beta, beta_f):
    posterior = sample_converged(cb.fuzzy_or(A, B, beta_f=beta_f, name="well") & DATA, beta=beta)
    reference = WeightedPoints(-beta / 2 * (beta_f * DA * DB + DATA_DISTANCES))
    reference.assert_moments(get_draws(posterior), POINTS)
    reference.assert_branches(posterior, "well", DB < DA)
    with pytest.raises(ValueError, match="normalis"):
        _ = posterior.log_evidence


@slow
def test_fuzzy_or_of_three_factors_matches_quadrature():
    posterior = sample_converged(cb.fuzzy_or(A, B, C, beta_f=0.3, name="well") & DATA)
    reference = WeightedPoints(-(0.3**2 * DA * DB * DC + DATA_DISTANCES) / 2)
    reference.assert_moments(get_draws(posterior), POINTS)
    reference.assert_branches(posterior, "well", np.argmin([DA, DB, DC], 0))


@slow
def test_fuzzy_or_keeps_the_offset_of_a_conjunction():
    other, distances = build_concept([1.5, 1.5])
    posterior = sample_converged(cb.fuzzy_or(A & other, B, beta_f=0.2) & DATA)
    WeightedPoints(-(0.2 * (DA + distances) * DB + DATA_DISTANCES) / 2).assert_moments(
        get_draws(posterior), POINTS
    )


@slow
def test_sum_of_two_fuzzy_ors_matches_quadrature():
    ors = [
        cb.fuzzy_or(cb.near(h[i : i + 1], 1.5), cb.near(h[i : i + 1], -1.5), beta_f=4, name=f"node{i}")
        for i in range(2)
    ]
    posterior = sample_converged(ors[0] & ors[1] & cb.smooth(h, 1, weight=0.2) & DATA)
    reference = WeightedPoints(
        -(4 * ((POINTS**2 - 1.5**2) ** 2).sum(1) + 0.2 * np.diff(POINTS)[:, 0] ** 2 + DATA_DISTANCES) / 2
    )
    reference.assert_moments(get_draws(posterior), POINTS)
    oracle.assert_mean(get_draws(posterior).prod(-1), reference.mean(POINTS.prod(1)))


@slow
def test_sum_of_five_fuzzy_ors_matches_quadrature():
    y, x = np.linspace(-1, 1, 5), np.linspace(-4, 4, 2001)
    posterior = sample_converged(build_double_well_model(y))
    for i in range(5):
        WeightedPoints(-2 * (x**2 - 1.5**2) ** 2 + stats.norm.logpdf(y[i], x, 1.5)).assert_moments(
            get_draws(posterior)[..., i], x
        )


@slow
def test_fuzzy_or_with_learned_noise_matches_quadrature():
    noise, y = cb.Param("noise", dist.Uniform(0.5, 4.0)), np.array([1.0, -0.5])
    posterior = sample_converged(cb.fuzzy_or(A, B, name="well") & cb.observe(h, y, sd=noise))
    nodes, log_weights = build_product_rule(
        (np.arange(0, len(POINTS), 3), np.zeros(len(POINTS))[::3]),
        build_gauss_rule(stats.uniform(0.5, 3.5), 16),
    )
    rows, sd = nodes[:, 0].astype(int), nodes[:, 1:]
    reference = WeightedPoints(
        log_weights - (DA * DB)[rows] / 2 + stats.norm.logpdf(y, POINTS[rows], sd).sum(1)
    )
    reference.assert_moments(get_draws(posterior, noise), sd)
    reference.assert_moments(get_draws(posterior), POINTS[rows])


def compute_huber_loss(r, xp=jnp):
    return xp.where(abs(r) < 0.3, r**2, 0.6 * abs(r) - 0.09)


@slow
def test_huber_distance_matches_quadrature():
    y = np.array([-1.0, 1.5])
    posterior = sample_converged(
        cb.distance(h.diff("x"), compute_huber_loss, weight=5) & cb.observe(h, y, sd=0.7)
    )
    energy = 5 * compute_huber_loss(np.diff(POINTS)[:, 0], np) + ((POINTS - y) ** 2).sum(1) / 0.7**2
    WeightedPoints(-energy / 2).assert_moments(get_draws(posterior), POINTS)


@slow
def test_bimodal_distance_matches_quadrature():
    def compute_double_well(r):
        return 6 * r**2 * ((r - 3) ** 2 + 0.02)

    posterior = sample_converged(cb.distance(h, compute_double_well, template=-1.5) & DATA)
    WeightedPoints(-(compute_double_well(POINTS + 1.5).sum(1) + DATA_DISTANCES) / 2).assert_moments(
        get_draws(posterior), POINTS
    )


def build_double_well_model(y):
    field = cb.Field("h", cb.Grid(x=len(y)))
    model = cb.observe(field, y, sd=1.5)
    for node in (field[i : i + 1] for i in range(len(y))):
        model &= cb.fuzzy_or(cb.near(node, 1.5), cb.near(node, -1.5), beta_f=4)
    return model


def test_sample_rejects_too_many_combinations_of_factors():
    with pytest.raises(ValueError, match="the limit is 256"):
        sample_converged(build_double_well_model(np.linspace(-1, 1, 12)))


@slow
def test_sample_rejects_a_forward_model_with_too_many_modes():
    field = cb.Field("h", cb.Grid(x=12))
    with pytest.raises(ValueError, match="separate modes"):
        sample_converged(cb.near(field, 0, sd=1) & cb.observe(field**2, np.ones(12), sd=0.1))

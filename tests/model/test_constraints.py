"""Zero sums along axes and over tables, and `equal`, against dense conditioning."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracle
import pandas as pd
import pytest
from exact_gaussians import assert_same_normal, compute_branches, compute_posterior
from scipy import linalg, stats

import concept_bayes as cb
from concept_bayes.storage.decode import decode_value
from concept_bayes.storage.encode import encode_value

GRID = cb.Grid(x=4, t=3)
Y, TEMPLATE = np.random.default_rng(0).normal(size=(2, 12))
DATA = [(np.eye(12), Y, 0.5)]
ALONG_X, ALONG_T = np.kron(np.ones((1, 4)), np.eye(3)), np.kron(np.eye(4), np.ones((1, 3)))
TABLE = pd.DataFrame({"x": [0.5, 3, 3], "t": [0, 2, 2]})
OVER_TABLE = np.array([[0.5, 0, 0, 0.5, 0, 0, 0, 0, 0, 0, 0, 2]])
WEIGHT = cb.Param("w", dist.LogNormal())
FREE = cb.Field("h", GRID)
BOTH = cb.Field("h", GRID, sum_to_zero=["t", "x"])


def constrain_field(sum_to_zero):
    return cb.Field("h", GRID, sum_to_zero=sum_to_zero), []


# The field, its `equal` concepts, and the dependent rows that they state together.
CASES = {
    "one axis": (*constrain_field("x"), ALONG_X),
    "both axes": (BOTH, [], np.vstack([ALONG_X, ALONG_T])),
    "table": (*constrain_field(TABLE), OVER_TABLE),
    "equal": (
        FREE,
        [cb.equal(FREE.sum(by="x")), cb.equal(FREE.mean(by="t")), cb.equal(FREE[0, 0], FREE[1, 1])],
        np.vstack([ALONG_X, ALONG_T, np.eye(12)[[0]] - np.eye(12)[[4]]]),
    ),
    "redundant equal": (BOTH, [cb.equal(BOTH.sum())], np.vstack([ALONG_X, ALONG_T])),
}


def build_prior(case, weight=WEIGHT):
    field, equalities, rows = CASES[case]
    prior = cb.near(field, TEMPLATE, weight=2) & cb.smooth(field, order=1, weight=weight)
    for equality in equalities:
        prior &= equality
    return field, prior, linalg.orth(rows.T).T


def list_dense_concepts(weight):
    return [(2 * np.eye(12), TEMPLATE), (weight * oracle.build_smoothness((4, 3), 1), np.zeros(12))]


@pytest.mark.parametrize("case", CASES)
def test_posterior_and_evidence_match_dense_conditioning(case):
    field, prior, rows = build_prior(case)
    for weight, beta in [(0.3, 1.0), (4.0, 0.6)]:
        actual = compute_posterior(prior & cb.observe(field, Y, sd=0.5), {"w": weight}, beta)
        assert_same_normal(actual, oracle.compute_posterior(list_dense_concepts(weight), DATA, beta, rows))


@pytest.mark.parametrize("case", ["both axes", "table", "equal"])
def test_distribution_is_normalized_on_subspace_and_has_isometric_bijection(case):
    _, prior, rows = build_prior(case, weight=3)
    basis, distribution = linalg.null_space(rows), prior.distribution()
    normal = oracle.compute_posterior(list_dense_concepts(3), constraints=rows)
    expected = stats.multivariate_normal(basis.T @ normal.mean, basis.T @ normal.covariance @ basis)
    transform = dist.biject_to(distribution.support)
    with jax.enable_x64(True):
        images = np.asarray(jax.jit(transform.__call__)(np.eye(basis.shape[1])))
        np.testing.assert_allclose(jax.jit(transform.inv.__call__)(images), np.eye(len(images)), atol=1e-12)
    flat = images.reshape(len(images), 12)
    np.testing.assert_allclose(flat.T @ flat, basis @ basis.T, atol=1e-12)
    assert prior.compute_log_density({"h": images[0]}) == pytest.approx(expected.logpdf(basis.T @ flat[0]))
    assert prior.compute_log_density({"h": images[0] + 1}) == -np.inf


def test_three_axes_and_label_axis_give_independent_rows():
    field = cb.Field("h", cb.Grid(x=3, y=4, kind=["a", "b"]), sum_to_zero=["x", "y", "kind"])
    rows = field.zero_sum_matrix.toarray()
    assert len(rows) == np.linalg.matrix_rank(rows) == 24 - 2 * 3 * 1
    feasible = linalg.null_space(rows).reshape(3, 4, 2, -1)
    assert all(np.abs(feasible.sum(axis)).max() < 1e-12 for axis in range(3))


def test_sum_along_graph_holds_in_each_component():
    graph = cb.Graph([(0, 1), (3, 4)], nodes=range(5))
    rows = cb.Field("h", graph, sum_to_zero="node").zero_sum_matrix.toarray()
    np.testing.assert_array_equal(rows, oracle.build_zero_sum_constraints([0, 0, 1, 2, 2]))


def test_sums_along_both_factors_of_product_have_exact_rank():
    graph = cb.Graph([(0, 1), (3, 4)], nodes=range(5))
    field = cb.Field("h", cb.Product(graph, cb.Grid(t=3)), sum_to_zero=["node", "t"])
    in_space = np.kron(oracle.build_zero_sum_constraints([0, 0, 1, 2, 2]), np.eye(3))
    expected = linalg.orth(np.vstack([in_space, np.kron(np.eye(5), np.ones((1, 3)))]).T)
    rows = field.zero_sum_matrix.toarray()
    assert len(rows) == expected.shape[1]
    np.testing.assert_allclose(np.linalg.pinv(rows) @ rows, expected @ expected.T, atol=1e-12)


def test_dependent_equalities_with_templates_match_dense_conditioning():
    level = cb.Param("level", dist.Normal())
    margins = cb.equal(FREE.sum(by="x"), 3 * level) & cb.equal(FREE.sum(by="t"), 4 * level)
    model = cb.near(FREE, TEMPLATE, weight=2) & margins & cb.observe(FREE, Y, sd=0.5)
    rows, values = np.vstack([ALONG_T, ALONG_X[:2]]), np.repeat([3 * 0.7, 4 * 0.7], [4, 2])
    expected = oracle.compute_posterior([(2 * np.eye(12), TEMPLATE)], DATA, 1.0, rows, values)
    assert_same_normal(compute_posterior(model, {"level": 0.7}), expected)


def test_equal_in_branch_has_exact_evidence():
    sums = np.vstack([ALONG_X, ALONG_T])
    branches = cb.equal(sums @ FREE) | cb.near(FREE, 0, weight=1)
    model = cb.near(FREE, TEMPLATE, weight=2) & branches & cb.observe(FREE, Y, sd=0.5)
    (_, constrained), (_, free) = compute_branches(model)
    concepts = [(2 * np.eye(12), TEMPLATE)]
    assert_same_normal(constrained, oracle.compute_posterior(concepts, DATA, constraints=sums[:-1]))
    assert_same_normal(free, oracle.compute_posterior([*concepts, (np.eye(12), np.zeros(12))], DATA))


def test_equal_couples_fields():
    first, second = cb.Field("a", cb.Grid(x=2)), cb.Field("b", cb.Grid(x=2))
    prior = cb.near(first, 1, sd=1) & cb.near(second, 3, sd=1) & cb.equal(first[0], second[1])
    np.testing.assert_allclose(prior.combine().template, [2, 1, 3, 2])
    assert prior.energy({"a": [2, 1], "b": [3, 2]}) == pytest.approx(1)
    assert prior.energy({"a": [1, 1], "b": [3, 2]}) == np.inf
    trace = numpyro.handlers.trace(numpyro.handlers.seed(prior.to_numpyro(), 0)).get_trace()
    assert abs(trace["a"]["value"][0] - trace["b"]["value"][1]) < 1e-5


def test_conjugate_gradients_impose_sums_along_axes():
    model = cb.smooth(BOTH, order=1, weight=3) & cb.observe(BOTH, Y, sd=0.5)
    post = cb.sample(model, num_samples=200, plan={"solver": "cg"}, progress=False)
    rows = np.vstack([ALONG_X, ALONG_T[:-1]])
    expected = oracle.compute_posterior(list_dense_concepts(3)[1:], DATA, constraints=rows)
    oracle.assert_moments(post.draws("h").values, expected)
    assert np.abs(post.draws("h").sum("x")).max() < 1e-10


@pytest.mark.parametrize("case", CASES)
def test_constraints_survive_encoding(case):
    field, prior, _ = build_prior(case)
    loaded = decode_value(*encode_value(prior))
    assert loaded.fields["h"].is_same(field) and not loaded.fields["h"].is_same(cb.Field("h", GRID, True))
    assert repr(loaded) == repr(prior)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cb.Field("h", GRID, "time"), "names the axis 'time', but the domain has 'x', 't'"),
        (lambda: cb.Field("h", GRID, np.ones(12)), "the names of axes or a table"),
        (lambda: cb.Field("h", GRID, TABLE[["x"]]), "one column for each of"),
        (lambda: cb.Field("h", GRID, TABLE[:0]), "no rows"),
        (lambda: cb.Field("h", cb.Points([0.0, 1.0]), pd.DataFrame({"x": [1, 2]})), "rows 1 of the table"),
        (lambda: cb.equal(FREE.at(TABLE), [0, 1, 2]), "no solution"),
        (lambda: cb.equal(FREE.at(TABLE), WEIGHT * np.arange(3)), "no solution"),
        (lambda: cb.equal(FREE - FREE, 1), "no solution"),
        (lambda: (cb.near(BOTH, sd=1) & cb.equal(BOTH.sum(), 1)).combine(), "sum_to_zero of 'h'"),
        (lambda: (cb.equal(FREE, 1) & cb.equal(FREE[0, 0], 2)).combine(), "satisfy all of these"),
        (lambda: cb.equal(cb.Field("h", cb.Grid(x=5000)).sum(), 1).combine(), "involves 5,000 unknowns"),
        (lambda: cb.fuzzy_or(cb.equal(FREE), cb.near(FREE)), "no finite distance"),
    ],
)
def test_invalid_constraints_are_rejected(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()

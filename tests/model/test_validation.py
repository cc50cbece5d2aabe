"""Degenerate data, grids that are too coarse, and arguments that are unknown at missing rows."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from results.posterior_builders import build_posterior

import concept_bayes as cb
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.validation import validate_ir

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(0, 20, 12))
Y = np.sin(X) + 0.3 * RNG.normal(size=12)
H = cb.Field("h", cb.Grid(x=21))
F = cb.Field("f", cb.Points(x=X))
ROWS = np.r_[:12, 3, 5]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"family": "student_t"},
        {"sd": cb.Param("s", dist.HalfNormal(1.0)) * np.linspace(1, 2, 14)},
        {"weight": cb.Param("w", dist.HalfCauchy(1.0))},
    ],
)
def test_degenerate_data_are_rejected_if_the_noise_can_reach_zero(arguments):
    with pytest.raises(ValueError, match=r"constant: every value of y is 5.*sd="):
        cb.sample(cb.smooth(H) & cb.observe(H.at(x=X[ROWS]), np.full(14, 5.0), **arguments))
    with pytest.raises(ValueError, match=r"rows 12, 13 repeat rows 3, 5.*sd="):
        cb.sample(cb.matern(F) & cb.observe(F.at(x=X[ROWS]), Y[ROWS], **arguments))


@pytest.mark.parametrize(
    "data",
    [
        cb.observe(F.at(x=X[ROWS]), Y[ROWS], sd=0.3),
        cb.observe(F.at(x=X[ROWS]), Y[ROWS], sd=cb.Param("s", dist.LogNormal(-1, 1))),
        cb.observe(F.at(x=X[ROWS]), Y[ROWS], sd=cb.Param("s", dist.Gamma(3, 3))),
        cb.observe(F.at(x=X[ROWS]), Y[ROWS], weight=cb.Param("w", dist.Gamma(1, 1))),
        cb.observe(F.at(x=X[ROWS]), np.r_[Y, Y[3], 0.0]),
        cb.observe(cb.linear({"x": X[ROWS]}, "x"), Y[ROWS]),
        cb.observe(H.at(x=[0.1, 0.5, 0.9, 0.9]), [0, 1, 0, 0]),
        cb.observe(F, np.full(12, 5.0), sd=1),
    ],
)
def test_duplicates_are_accepted_where_the_posterior_is_proper(data):
    assert validate_ir(lower_model(data)) is None


def test_collapsed_noise_fails_the_diagnosis_and_small_noise_does_not(tmp_path):
    term = cb.linear({"x": X}, "x")
    exact = cb.sample(cb.observe(term, 2 * X + 1), num_samples=50, progress=False)
    for result in exact, cb.load(exact.save(tmp_path / "result.nc")):
        (problem,) = (problem for problem in result.diagnose().problems if problem.check == "noise")
        assert "collapses to zero" in problem.what and "sd=" in problem.advice
    assert cb.sample(cb.observe(term, 2 * X + 1 + 1e-5 * Y), progress=False).diagnose().ok


@pytest.mark.parametrize(
    "prior",
    [
        cb.matern(H, 0.9, template=0, sd=1),
        cb.rbf(H, 0.9, template=0, sd=1),
        cb.kernel(H, lambda a, b: jnp.exp(-jnp.abs(a[:, None] - b))),
    ],
)
def test_fixed_length_below_the_step_is_rejected_only_between_nodes(prior):
    for data in (
        cb.observe(H.at(x=X), Y, sd=1),
        cb.observe(cb.apply(jnp.sinh, H).at(x=X), Y, sd=1),
        cb.observe_points(H, X),
    ):
        with pytest.raises(ValueError, match=r"too coarse for the fixed length.*Use a step of 0\.[12]"):
            cb.sample(prior & data)
    post = cb.sample(prior & cb.observe(H.at(x=X.round()), Y, sd=1), num_samples=10, progress=False)
    assert len(post.table(H.at(x=[2, 3]))) == 2 and len(post.table(H.diff("x"))) == 20
    with pytest.raises(ValueError, match="Use a step of"):
        post.predict(H.at(x=[2.5]))


def test_resolution_is_checked_for_each_axis():
    h = cb.Field("h", cb.Grid(x=9, y=9))
    prior = cb.rbf(h, [0.3, 4], template=0, sd=1)
    validate_ir(lower_model(prior & cb.observe(h.at(x=[1], y=[2.5]), [0], sd=1)))
    with pytest.raises(ValueError, match="along 'x'"):
        validate_ir(lower_model(prior & cb.observe(h.at(x=[1.5], y=[2]), [0], sd=1)))


@pytest.mark.parametrize(("median", "expected"), [(0.3, ["resolution"]), (5.0, [])])
def test_learned_length_below_the_step_fails_the_diagnosis(median, expected):
    length = cb.Param("length", dist.LogNormal(np.log(median), 0.1))
    post = cb.sample(cb.matern(H, length, sd=1) & cb.observe(H.at(x=X), Y, sd=1), progress=False)
    assert [problem.check for problem in post.diagnose().problems] == expected


@pytest.mark.parametrize(
    ("family", "key", "value", "expected"),
    [
        ("poisson", "exposure", 0, 0),
        ("poisson", "exposure", np.nan, np.nan),
        ("negative_binomial", "exposure", 0, 0),
        ("negative_binomial", "exposure", np.nan, np.nan),
        ("binomial", "trials", 0, 0),
        ("binomial", "trials", np.nan, np.nan),
        ("gaussian", "sd", np.nan, np.nan),
        ("gaussian", "weight", np.nan, np.nan),
        ("student_t", "sd", -999, np.nan),
    ],
)
def test_missing_row_is_predicted_with_argument_of_that_row(family, key, value, expected):
    h = cb.Field("h", cb.Labels(["a"]))
    fixed = {"negative_binomial": {"concentration": 5}, "student_t": {"df": 5}}.get(family, {})
    data = cb.observe(h.at(["a"] * 3), [4, 5, np.nan], family=family, **{key: [9, 9, value]}, **fixed)
    model = cb.near(h, 0, sd=3) & data
    if family in ("gaussian", "poisson"):
        post = cb.sample(model, num_samples=5, num_warmup=5, num_chains=1, progress=False)
    else:  # every family drops its missing rows in the same way, so no further sampler is compiled
        post = build_posterior(model, {"h": np.linspace(0, 2, 5).reshape(1, 5, 1)})
    for predicted in post.predict().values, post.predict(data.predictors[0]).values:
        np.testing.assert_array_equal(predicted[..., 2], expected)
        assert np.isfinite(predicted[..., :2]).all()


def test_spatial_field_is_zero_in_a_branch_without_it():
    h = cb.Field("h", cb.Graph([(0, 1), (1, 2)], nodes=range(3)))
    prior = cb.either(
        {"spatial": cb.bym2(h, 0.1, 0.5, 0, name="h_bym2"), "iid": cb.near(h, 0, sd=0.1)}, name="kind"
    )
    post = cb.sample(prior & cb.observe(h, [0.1, 0, -0.1], sd=0.1), num_samples=100, progress=False)
    assert not post.draws("h_bym2_spatial", given={"kind": "iid"}).values.any()
    assert 0.02 < post.draws("h_bym2_spatial", given={"kind": "spatial"}).values.std() < 0.1


def test_modes_and_sweep_reject_a_contradicted_template():
    model = cb.near(H, sd=1) & cb.observe(H, np.full(21, 50.0), sd=1)
    for call in lambda: cb.modes(model), lambda: cb.sweep(model, beta=[1, 2]):
        with pytest.raises(ValueError, match="template="):
            call()


def test_family_without_log_prob_is_rejected():
    with pytest.raises(TypeError, match="no log_prob"):
        cb.observe(F, Y, family=lambda mean: dist.Distribution(mean.shape))


def test_duplicates_are_found_among_coincident_points_and_with_parameter_offset():
    f = cb.Field("f", cb.Points(x=X[ROWS]))
    for e in f, f + cb.Param("mean", dist.Normal()):
        with pytest.raises(ValueError, match="rows 12, 13 repeat rows 3, 5"):
            cb.sample(cb.matern(f) & cb.observe(e, Y[ROWS]))

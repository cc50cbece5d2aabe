"""The planner's selection, its independence of the seed and the run's length, and forced plans."""

import json

import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
import runs
from inference.checks import build_gauss_rule, build_weighted_points, get_draws, sample_converged
from scipy import stats

import concept_bayes as cb
from concept_bayes.inference import planner
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.lowering.lower import lower_model

H = cb.Field("h", cb.Grid(x=12))


def get_plan(model, **settings):
    return planner.build_sampler(lower_model(model), SamplingOptions(**settings)).plan


def build_image_model():
    """Conjugate gradients are faster for a few draws of this model, and a factor for many."""
    h = cb.Field("h", cb.Grid(row=64, col=64))
    y = np.random.default_rng(0).normal(size=h.shape)
    return cb.smooth(h, order=1, weight=3) & cb.observe(h.convolve(np.ones((3, 3)) / 9), y, sd=0.5)


def build_or_model():
    return (cb.near(H, 0, sd=1) | cb.near(H, 0.3, sd=1)) & cb.observe(
        H, runs.Y, sd=cb.Param("sd", dist.Uniform(0.1, 1))
    )


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (runs.build_exact_model, ("dense", "collapsed", (), "batch")),
        (build_image_model, ("sparse", "collapsed", (), "batch")),
        (runs.build_learned_noise_model, ("spectral", "collapsed", ("surrogate_nuts",), "scan")),
        (runs.build_count_model, ("dense", "whitened", ("field_nuts",), "scan")),
        (
            build_or_model,
            ("spectral", "collapsed", ("surrogate_nuts", "multiple_try", "random_walk"), "step"),
        ),
    ],
)
def test_plan_depends_on_model_and_not_on_seed_or_run_length(build, expected):
    plan = get_plan(build())
    assert (plan.solver, plan.parameterization, plan.kernels, plan.execution) == expected
    assert get_plan(build(), seed=7, num_samples=1, num_chains=1, num_warmup=3) == plan
    assert get_plan(build(), seed=8, num_samples=100_000) == plan


def test_info_plan_is_json_that_survives_saving_and_repeats_the_run(tmp_path):
    post = runs.sample(runs.build_count_model(), num_samples=20)
    plan = json.loads(json.dumps(post.info["plan"]))
    assert plan == post.info["plan"] and plan["reasons"]
    post.save(tmp_path / "result.nc")
    assert cb.load(tmp_path / "result.nc").info["plan"] == plan
    runs.assert_identical(runs.sample(runs.build_count_model(), num_samples=20, plan=plan), post)


def test_plan_with_several_solvers_is_mixed_and_can_be_repeated():
    model = (cb.near(H, 0, sd=1) | cb.rbf(H, 3, sd=1)) & cb.observe(H, runs.Y, sd=0.3)
    post = runs.sample(model)
    assert post.info["plan"]["solver"] == "mixed"
    runs.assert_identical(runs.sample(model, plan=post.info["plan"]), post)


@pytest.mark.parametrize("solver", ["dense", "banded", "sparse", "cg"])
def test_forced_solver_gives_exact_posterior(solver):
    post = sample_converged(
        cb.smooth(H, 1, weight=2) & cb.observe(H, runs.Y, sd=0.3), plan={"solver": solver}
    )
    assert post.info["plan"]["solver"] == solver
    exact = oracle.compute_posterior([(2 * oracle.build_smoothness(12, 1), 0)], [(np.eye(12), runs.Y, 0.3)])
    oracle.assert_moments(get_draws(post), exact)


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param({"kernels": ["random_walk"]}, marks=pytest.mark.slow),
        {"solver": "spectral", "kernels": ["multiple_try"]},
        {"solver": "banded", "kernels": ["surrogate_nuts"]},
        {"parameterization": "noncentered"},
        pytest.param({"parameterization": "whitened"}, marks=pytest.mark.slow),
        pytest.param({"parameterization": "interweaved"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_forced_kernels_match_quadrature(plan):
    weight = cb.Param("weight", dist.Uniform(0.5, 20.0))
    post = sample_converged(cb.smooth(H, 1, weight=weight) & cb.observe(H, runs.Y, sd=0.3), plan=plan)
    assert post.info["plan"].items() >= plan.items()
    nodes, log_weights = build_gauss_rule(stats.uniform(0.5, 19.5), 40)
    normals = [
        oracle.compute_posterior([(node * oracle.build_smoothness(12, 1), 0)], [(np.eye(12), runs.Y, 0.3)])
        for node in nodes
    ]
    exact = build_weighted_points(normals, log_weights)
    exact.assert_moments(get_draws(post, weight), nodes)
    exact.assert_field(get_draws(post), normals)


@pytest.mark.parametrize(
    ("build", "plan", "error", "message"),
    [
        (runs.build_exact_model, "cg", TypeError, "must be a mapping"),
        (runs.build_exact_model, {"solvers": "cg"}, ValueError, "has the key 'solvers'"),
        (runs.build_exact_model, {"solver": "lu"}, ValueError, "Use one of 'dense'"),
        (runs.build_exact_model, {"kernels": "field_nuts"}, TypeError, "list of kernel names"),
        (runs.build_exact_model, {"kernels": ["gibbs"]}, ValueError, "Use one of"),
        (runs.build_exact_model, {"solver": "cg"}, ValueError, "each branch"),
        (runs.build_exact_model, {"solver": "covariance"}, ValueError, "no prior is given by its covariance"),
        (runs.build_exact_model, {"kernels": ["random_walk"]}, ValueError, r"Omit 'kernels'.*\[\]"),
        (
            runs.build_count_model,
            {"parameterization": "collapsed"},
            ValueError,
            "give 'whitened'.*not quadratic",
        ),
        (build_or_model, {"kernels": ["surrogate_nuts"]}, ValueError, "multiple_try"),
        (build_or_model, {"kernels": []}, ValueError, "multiple_try"),
    ],
)
def test_plan_that_cannot_sample_the_model_is_rejected(build, plan, error, message):
    with pytest.raises(error, match=message):
        runs.sample(build(), plan=plan)

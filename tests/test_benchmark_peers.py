"""The peers of the generality benchmark state the same posteriors as its models."""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import log_density
from scipy import linalg
from sklearn.gaussian_process.kernels import Matern

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.generality import build_model, generate_model, peer_priors
from benchmarks.generality.design import BLOCK_SIZE, FORWARD_MAPS, PRIORS, Design, list_priors, select_design
from benchmarks.generality.intrinsic import build_null_basis
from benchmarks.generality.model import build_concepts
from benchmarks.generality.peer import build_peer, compute_log_likelihood
from concept_bayes.lowering.lower import lower_model

BASE_DESIGN = Design("line", "small", "near", "nodes", "poisson", "weak", False, True)


def generate_small_model(**levels):
    return generate_model(0, replace(BASE_DESIGN, **levels))


def select_parameters(concept, values):
    return {name: values[name] for name in concept.params}


def compute_peer_prior(problem, is_centered, values):
    """The covariance of the field h, with no flat direction, and the log integral of the peer's density."""
    sample_field = peer_priors.build_prior(problem, problem.components[0], is_centered)
    supports = {}

    def get_zeros(site):
        if site["type"] == "sample" and not site["is_observed"]:
            supports[site["name"]] = site["fn"].support, site["fn"].shape()
            return np.zeros(site["fn"].shape())

    jax.eval_shape(lambda: handlers.substitute(sample_field, substitute_fn=get_zeros)(values))
    transforms = {name: biject_to(support) for name, (support, _) in supports.items()}
    origin, unravel = ravel_pytree(
        {name: np.zeros(transforms[name].inverse_shape(shape)) for name, (_, shape) in supports.items()}
    )

    def evaluate(coordinates):
        sites = {name: transforms[name](value) for name, value in unravel(coordinates).items()}
        field = handlers.substitute(sample_field, sites)(values).ravel()
        return log_density(sample_field, (values,), {}, sites)[0], field

    (hessian, jacobian), (log_peak, _) = jax.jit(
        lambda x: (jax.jacfwd(jax.grad(evaluate, has_aux=True))(x), evaluate(x))
    )(origin)
    is_proper = np.asarray(hessian).any(0)
    factor = np.linalg.cholesky(-np.asarray(hessian)[is_proper][:, is_proper])
    root = linalg.solve_triangular(factor, np.asarray(jacobian).T[is_proper], lower=True)
    return root.T @ root, float(log_peak) - np.log(factor.diagonal()).sum()


@pytest.mark.parametrize("block_index", [0, 1])
def test_block_of_seeds_covers_levels_evenly(block_index):
    designs = [select_design(BLOCK_SIZE * block_index + index) for index in range(BLOCK_SIZE)]
    for factor in ("size", "likelihood", "data_strength"):
        counts = Counter((design.domain, getattr(design, factor)) for design in designs)
        assert max(counts.values()) - min(counts.values()) <= 1
    for factor, levels in (("prior", PRIORS), ("forward_map", FORWARD_MAPS)):
        expected = {(domain, level) for domain in levels for level in levels[domain]}
        assert len(expected - {(design.domain, getattr(design, factor)) for design in designs}) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "prior", "is_centered", "uses_large_form"),
    [
        ("line", "smooth1", True, True),
        ("line", "smooth2", False, False),
        ("line", "near", True, False),
        ("volume", "smooth1", False, False),
        ("volume", "smooth2", True, False),
        ("image", "smooth2", True, True),
        ("graph", "icar", True, True),
        ("graph", "bym2", True, False),
        ("graph", "bym2", False, True),
    ],
)
def test_peer_has_our_markov_prior(domain, prior, is_centered, uses_large_form, monkeypatch):
    if uses_large_form:
        monkeypatch.setattr(peer_priors, "_MAX_EIGENBASIS_NODES", 0)
        monkeypatch.setattr(peer_priors, "_MAX_COSINE_MATRIX_ENTRIES", 0)
    problem = generate_small_model(domain=domain, prior=prior)
    values, (component,) = {"h_sd": 2.0, "h_rho": 0.25}, problem.components
    with jax.enable_x64(True):
        covariance, log_integral = compute_peer_prior(problem, is_centered, values)
        if uses_large_form and is_centered:  # a penalty, whose normalizer is written by hand
            assert compute_peer_prior(problem, True, {"h_sd": 0.5})[1] == pytest.approx(log_integral)
    concept, size = build_concepts(problem)[0]["h"], len(covariance)
    operator = concept.combine(select_parameters(concept, values)).operator
    expected = np.linalg.pinv(operator @ np.eye(operator.shape[0]), rtol=1e-12)[:size, :size]
    contrasts = linalg.null_space(build_null_basis(component.shape, component.order).T)
    np.testing.assert_allclose(
        contrasts.T @ covariance @ contrasts, contrasts.T @ expected @ contrasts, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "prior", "is_centered"),
    [
        ("line", "matern0.5", True),
        ("line", "rbf", False),
        ("image", "matern1", False),
        ("volume", "matern2.5", False),
        ("points", "matern1.5", True),
    ],
)
def test_peer_has_exact_kernel(domain, prior, is_centered):
    problem = generate_small_model(domain=domain, prior=prior)
    length, points = 1.25 * problem.parameters["h_length"].value, problem.geometry.points
    if points is None:
        points = np.argwhere(np.ones(problem.geometry.shape))
    with jax.enable_x64(True):
        covariance, _ = compute_peer_prior(problem, is_centered, {"h_sd": 2.0, "h_length": length})
    np.testing.assert_allclose(
        covariance / 4, Matern(length, nu=problem.components[0].nu)(points), atol=0.005
    )


@pytest.mark.parametrize(
    ("domain", "forward_map", "likelihood"),
    [
        ("line", "blur", "gaussian"),
        ("image", "exp_blur", "poisson"),
        ("volume", "interpolation", "binomial"),
        ("image", "subset", "student_t"),
        ("graph", "projection", "negative_binomial"),
        pytest.param("points", "asinh", "binomial", marks=pytest.mark.slow),
        pytest.param("groups", "rows", "poisson", marks=pytest.mark.slow),
    ],
)
def test_peer_has_our_likelihood(domain, forward_map, likelihood):
    levels = {"domain": domain, "forward_map": forward_map, "likelihood": likelihood}
    problem = generate_small_model(**levels, prior="sum", has_covariates=True, data_strength="strong")
    data, rng, sums = build_concepts(problem)[1], np.random.default_rng(0), []
    shapes = {each.name: each.shape for each in problem.components} | {"coef": problem.covariates.shape[1:]}
    compute_peer = jax.jit(lambda values: compute_log_likelihood(problem, values))
    for concentration in (2.0, 5.0):
        fields = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
        values = {name: parameter.value for name, parameter in problem.parameters.items()}
        if "concentration" in data.params:
            values["concentration"] = concentration
        with jax.enable_x64(True):
            log_likelihood = float(compute_peer(values | fields))
        sums.append(log_likelihood + data.energy(fields, params=select_parameters(data, values)))
    assert sums[0] == pytest.approx(sums[1], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("domain", PRIORS)
def test_every_prior_and_forward_map_builds_on_both_sides(domain):
    priors, forward_maps = list_priors(domain, "small"), FORWARD_MAPS[domain]
    for index in range(max(len(priors), len(forward_maps))):
        levels = {
            "prior": priors[index % len(priors)],
            "forward_map": forward_maps[index % len(forward_maps)],
        }
        problem = generate_small_model(domain=domain, **levels)
        lower_model(build_model(problem))
        model = handlers.substitute(
            build_peer(problem),
            substitute_fn=lambda site: np.full(site["fn"].shape(), 0.5) if site["type"] == "sample" else None,
        )
        values = jax.eval_shape(lambda model=model: model()(jax.random.key(0)))
        assert set(problem.variable_names) <= set(values)

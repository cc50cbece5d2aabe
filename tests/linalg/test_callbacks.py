"""Host callbacks keep float64 precision on every thread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from results.posterior_builders import build_posterior
from scipy.sparse.linalg import LinearOperator

import concept_bayes as cb
from concept_bayes.linalg.callbacks import use_float64_callbacks
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.operators import LinearMap

MATRIX = np.random.default_rng(0).normal(size=(4, 3))
FIELD = cb.Field("h", cb.Grid(x=3))
Y = np.array([1.0, 2.0, -1.0, 0.5])


@pytest.fixture
def operator(monkeypatch):
    """A matrix-free operator that computes with JAX, and so needs float64 enabled inside the callback."""
    monkeypatch.setattr("concept_bayes.linalg.operators.MAX_MATRIX_ENTRIES", 10)
    return LinearOperator(MATRIX.shape, lambda x: jnp.dot(MATRIX, x), lambda y: MATRIX.T @ y, dtype=float)


def call_exp_on_host(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


@jax.custom_jvp
def compute_exp(x):
    return call_exp_on_host(x)


compute_exp.defjvp(lambda x, dx: (compute_exp(*x), compute_exp(*x) * dx[0]))


def build_model(matrix, exp):
    return cb.near(FIELD, 0, sd=1) & cb.observe(cb.matmul(matrix, cb.apply(exp, FIELD)), Y, sd=0.5)


def test_callbacks_keep_float64_on_a_thread_without_it(operator):
    product = LinearMap.from_operator(operator).to_jax_function()

    def compute(x, is_used):
        value = jax.lax.cond(is_used, jax.jit(compute_exp), jnp.zeros_like, x)
        return jax.grad(lambda v: product(compute_exp(v)).sum())(x), product(value)

    x = np.array([0.1, 0.2, 0.3])
    with jax.enable_x64(True):
        arguments = jax.device_put((x, True))
        executable = jax.jit(use_float64_callbacks(compute)).lower(*arguments).compile()
    with jax.enable_x64(False):
        gradient, value = executable.runtime_executable().execute(arguments)
    np.testing.assert_allclose(gradient, MATRIX.sum(0) * np.exp(x), rtol=1e-14)
    np.testing.assert_allclose(value, MATRIX @ np.exp(x), rtol=1e-14)


def test_callback_passes_scalars_integers_and_booleans():
    def compute(x):
        types = jax.ShapeDtypeStruct((), jnp.int64), jax.ShapeDtypeStruct((2,), bool)
        return jax.pure_callback(lambda n, mask: (n + 1, ~mask), types, x.sum(), x > 1)

    count, mask = CompiledFunction(Partial(compute))(np.array([2**40, 1]))
    assert count == 2**40 + 2 and mask.tolist() == [False, True]


def test_modes_energy_and_draws_with_callbacks_match_the_explicit_model(operator):
    actual, expected = build_model(operator, compute_exp), build_model(MATRIX, jnp.exp)
    mode = cb.modes(expected)[0]
    np.testing.assert_allclose(cb.modes(actual)[0].values["h"], mode.values["h"], atol=1e-10)
    assert actual.energy(mode.values) == pytest.approx(mode.energy, rel=1e-14)
    draws = np.random.default_rng(0).normal(size=(4, 5000, 3))
    values = build_posterior(actual, {"h": draws}).draws(cb.matmul(operator, cb.apply(compute_exp, FIELD)))
    np.testing.assert_allclose(values, np.exp(draws) @ MATRIX.T, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_sample_with_callbacks_matches_the_explicit_model(operator):
    actual, expected = (
        cb.sample(model, num_samples=3, num_warmup=3, num_chains=1, progress=False).draws(FIELD)
        for model in (build_model(operator, compute_exp), build_model(MATRIX, jnp.exp))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_energy_with_an_operator_is_differentiable_in_float32(operator):
    actual, expected = (
        jax.jit(jax.grad(lambda x, model=model: model.energy({"h": x})))(jnp.ones(3))
        for model in (build_model(operator, jnp.exp), build_model(MATRIX, jnp.exp))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_sample_rejects_operator_without_rmatvec(operator):
    forward_only = LinearOperator(operator.shape, operator.matvec, dtype=float)
    with pytest.raises(ValueError, match="Pass rmatvec="):
        cb.sample(build_model(forward_only, jnp.exp), progress=False)

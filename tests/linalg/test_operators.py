"""Linear maps and bases agree with their dense matrices, on the host and in JAX."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from jax.tree_util import Partial
from scipy import ndimage, sparse
from scipy.sparse.linalg import aslinearoperator

from concept_bayes.domains import Grid
from concept_bayes.linalg.bases import TrigonometricBasis, apply_kronecker_product
from concept_bayes.linalg.callbacks import apply_operator
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.convolution import BOUNDARIES, Convolution
from concept_bayes.linalg.operators import LinearMap, matrix_to_jax_function


def compute_value_and_vjp(function, x, cotangent):
    value, pullback = jax.vjp(function, x)
    return value, pullback(cotangent)[0]


def assert_function_equals_matrix(function, matrix):
    x, y = (np.cos(np.arange(size)) for size in matrix.shape[::-1])
    value, vjp = CompiledFunction(Partial(compute_value_and_vjp, function))(x, y)
    np.testing.assert_allclose(value, matrix @ x, atol=1e-12)
    np.testing.assert_allclose(vjp, y @ matrix, atol=1e-12)


def assert_map_equals_matrix(linear_map, matrix):
    y = np.cos(np.arange(len(matrix)))
    np.testing.assert_allclose(linear_map.apply(np.eye(matrix.shape[1])), matrix, atol=1e-12)
    np.testing.assert_allclose(linear_map.apply_adjoint(y), y @ matrix, atol=1e-12)
    np.testing.assert_allclose(linear_map.matrix.toarray(), matrix, atol=1e-12)
    assert_function_equals_matrix(linear_map.to_jax_function(), matrix)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    ("shape", "psf_shape"),
    [((9,), (3,)), ((8,), (4,)), ((4,), (19,)), ((5, 6), (3, 2)), ((5, 6), (6, 3)), ((4, 3, 5), (2, 1, 5))],
)
def test_convolution_matches_scipy_ndimage(boundary, shape, psf_shape):
    psf = np.random.default_rng(0).normal(size=psf_shape)
    columns = [
        ndimage.convolve(unit.reshape(shape), psf, mode=boundary).ravel() for unit in np.eye(np.prod(shape))
    ]
    convolution = Convolution(shape, psf, (boundary,) * len(shape))
    assert_map_equals_matrix(LinearMap.from_operator(convolution), np.array(columns).T)


def test_linear_map_composes_and_adds_every_kind_of_operator():
    first, second, third = np.random.default_rng(0).normal(size=(3, 5, 5))
    convolution = Convolution((5,), np.array([1.0, 2, 3]), ("wrap",))
    linear_map = (
        LinearMap.from_operator(first) @ convolution @ aslinearoperator(second)
        + LinearMap.from_operator(third) @ first
    )
    convolved = ndimage.convolve1d(second, [1.0, 2, 3], axis=0, mode="wrap")
    assert_map_equals_matrix(linear_map, first @ convolved + third @ first)


@pytest.mark.parametrize(
    "matrix",
    [
        np.eye(40),
        np.eye(40)[::-1],
        oracle.build_difference(40, 2),
        np.ones((3, 40)),
        np.vstack([np.eye(40), np.ones(40)]),
        np.zeros((3, 40)),
        np.zeros((0, 40)),
    ],
    ids=["identity", "permutation", "stencil", "dense", "ragged", "zero", "empty"],
)
def test_matrix_to_jax_function_multiplies_in_every_layout(matrix):
    assert_function_equals_matrix(matrix_to_jax_function(sparse.csr_array(matrix)), matrix)


def test_apply_operator_is_differentiable():
    matrix = np.random.default_rng(0).normal(size=(3, 5))
    assert_function_equals_matrix(Partial(partial(apply_operator, aslinearoperator(matrix))), matrix)


def test_compiled_function_uses_float64_without_changing_global_setting():
    assert CompiledFunction(matrix_to_jax_function(np.eye(2)))(np.ones(2)).dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("order", "periodic"), [(1, []), (1, ["a"]), (2, ["a", "b"]), (3, ["a", "b"])])
def test_trigonometric_basis_diagonalizes_smoothness(order, periodic):
    grid, periodic_axes = Grid(a=(0, 1, 6), b=(0, 3, 5), periodic=periodic), tuple(range(len(periodic)))
    spectrum = grid.compute_roughness_spectrum(order)
    matrix = np.column_stack(
        [apply_kronecker_product(spectrum.build_axis_bases(), unit) for unit in np.eye(30)]
    )
    operator = oracle.build_smoothness((6, 5), order, [axis.step for axis in grid.axes], periodic_axes)
    assert spectrum.is_exact
    np.testing.assert_allclose(
        matrix.T @ operator @ matrix, np.diag(spectrum.eigenvalues[0].ravel()), atol=1e-7
    )

    basis, x = (
        TrigonometricBasis((6, 5), tuple(range(len(periodic), 2)), periodic_axes),
        np.cos(np.arange(30)),
    )
    assert basis.key == spectrum.basis_key
    np.testing.assert_allclose(basis.apply(x), matrix @ x, atol=1e-12)
    np.testing.assert_allclose(basis.apply_adjoint(x), x @ matrix, atol=1e-12)


@pytest.mark.parametrize("is_on_host", [False, True], ids=["slice", "host"])
def test_products_and_their_gradients_are_batched_in_float32(is_on_host):
    matrix = sparse.eye_array(70, 100, k=20, format="csr")
    multiply = (
        partial(apply_operator, aslinearoperator(matrix)) if is_on_host else matrix_to_jax_function(matrix)
    )
    x = np.random.default_rng(0).normal(size=(3, 100)).astype(np.float32)
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: (multiply(x) ** 2).sum() / 2)))(x)
    assert gradients.dtype == np.float32
    np.testing.assert_allclose(gradients, x @ (matrix.T @ matrix), rtol=1e-6)

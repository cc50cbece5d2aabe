"""Gradients of the posterior and products with the data's Fisher information, in float64 and called from the host."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.linalg.compilation import CompiledFunction, Placement
from concept_bayes.model.expression import Values
from concept_bayes.transport.affine import Transport, transport_position
from concept_bayes.transport.density import CoefficientModel, DataInputs

_MAX_BATCH_SIZE, _MAX_BATCH_ENTRIES = 16, 2**17  # a batch of products stays in the cache
_DIFFERENCE_STEP = 0.01  # in sds: far above rounding errors, and far below the scale of any nonlinearity


class Evaluation(NamedTuple):
    """Minus the log density at a position, its gradient, and the values that a fit of the transport reads.

    ``inputs`` and ``input_gradients`` are the concatenated inputs of the non-quadratic energy, and its derivatives.
    """

    potential: np.ndarray
    gradient: np.ndarray
    coefficients: np.ndarray
    precisions: np.ndarray
    inputs: np.ndarray
    input_gradients: np.ndarray
    params: Values


class ModelDerivatives:
    """The two compiled functions from which a transport is fitted.

    With the Jacobian J of the data's inputs in the coefficients, and the curvatures w of the energy in those inputs,
    the Fisher information is F = Jᵀ diag(w) J. Only reverse-mode derivatives are used, which every forward model has.
    """

    def __init__(
        self, model: CoefficientModel, inputs: DataInputs, parameter_count: int, optimization_level: int
    ) -> None:
        self.model, self.coefficient_count = model, len(model.is_exact)
        self._evaluate = CompiledFunction(Partial(_evaluate_position, model, inputs), optimization_level)
        self._multiply = CompiledFunction(Partial(_multiply_information, model, inputs), optimization_level)
        with jax.enable_x64(True):
            arguments = np.zeros(parameter_count), np.zeros(self.coefficient_count)
            self.input_count = jax.eval_shape(_compute_inputs, model, inputs, *arguments).size
        entry_count = max(self.coefficient_count, self.input_count)
        self._batch_size = int(np.clip(_MAX_BATCH_ENTRIES // entry_count, 1, _MAX_BATCH_SIZE))

    def bind_transport(self, transport: Transport) -> Callable[[np.ndarray], Evaluation]:
        """The evaluation as a function of the position, with one copy of ``transport`` for all calls."""
        return partial(self._evaluate, Placement().transfer(transport))

    def evaluate(self, transport: Transport, position: np.ndarray) -> Evaluation:
        return self.bind_transport(transport)(position)

    def _pad_weights(self, weights: np.ndarray) -> np.ndarray:
        return np.concatenate([np.ones(self.input_count - len(weights)), weights])

    def draw_scores(
        self, theta: np.ndarray, center: np.ndarray, weights: np.ndarray, seed: int, count: int
    ) -> np.ndarray:
        """Rows with the covariance F. Equal seeds give common random numbers."""
        rng, roots = np.random.default_rng(seed), np.sqrt(self._pad_weights(weights))
        steps = np.zeros((self._batch_size, self.coefficient_count))
        batches = []
        for _ in range(0, count, self._batch_size):
            signs = 2 * rng.integers(2, size=(self._batch_size, self.input_count), dtype=np.int8) - 1
            batches.append(self._multiply(theta, center, 0 * roots, steps, roots * signs))
        return np.concatenate(batches)

    def compute_block(
        self, theta: np.ndarray, center: np.ndarray, weights: np.ndarray, indices: np.ndarray, sds: np.ndarray
    ) -> np.ndarray:
        """The rows and columns ``indices`` of F, scaled on both sides by the coefficients' ``sds``."""
        block, weights = np.zeros((len(indices), len(indices))), self._pad_weights(weights)
        noise = np.zeros((self._batch_size, self.input_count))
        for start in range(0, len(indices), self._batch_size):
            batch = indices[start : start + self._batch_size]
            steps = np.zeros((self._batch_size, self.coefficient_count))
            steps[np.arange(len(batch)), batch] = _DIFFERENCE_STEP * sds[batch]
            products = self._multiply(theta, center, weights, steps, noise)
            block[start : start + len(batch)] = products[: len(batch), indices] * sds[indices]
        return (block + block.T) / (2 * _DIFFERENCE_STEP)


def _evaluate_position(
    model: CoefficientModel, inputs: DataInputs, transport: Transport, position: jax.Array
) -> Evaluation:
    def compute_potential(position: jax.Array) -> tuple[jax.Array, tuple[object, ...]]:
        point = transport_position(model, transport, position)
        values = inputs.compute_values(model, point.x, point.violations, point.term_values)[1]
        gradients = jax.grad(inputs.compute_other_energy)(values, point.term_values.params)
        flat_values, flat_gradients = (
            jnp.concatenate([jnp.zeros(0), *arrays]) for arrays in (values, gradients)
        )
        outputs = (
            point.coefficients,
            point.precisions,
            flat_values,
            model.beta * flat_gradients,
            point.term_values.params,
        )
        return point.residual_potential + 0.5 * position @ position, outputs

    (potential, outputs), gradient = jax.value_and_grad(compute_potential, has_aux=True)(position)
    return Evaluation._make((potential, gradient, *outputs))


def _compute_inputs(
    model: CoefficientModel, inputs: DataInputs, theta: jax.Array, coefficients: jax.Array
) -> jax.Array:
    values = model.evaluate_theta(theta)[0]
    x, violations = model.compute_unknowns(coefficients, model.compute_precisions(values), values)
    standardized, others = inputs.compute_values(model, x, violations, values)
    return jnp.concatenate([standardized, *others])


def _multiply_information(
    model: CoefficientModel,
    inputs: DataInputs,
    theta: jax.Array,
    center: jax.Array,
    weights: jax.Array,
    steps: jax.Array,
    noise: jax.Array,
) -> jax.Array:
    """Jᵀ (weights · J step + noise) for each row, with J step as a finite difference."""
    compute_inputs = Partial(_compute_inputs, model, inputs, theta)
    values, pull_back = jax.vjp(compute_inputs, center)
    return jax.vmap(lambda step, row: pull_back(weights * (compute_inputs(center + step) - values) + row)[0])(
        steps, noise
    )

"""Chains on θ and the fields together, whose state is a position in a transport."""

from collections.abc import Iterator

import jax
import numpy as np
from jax.tree_util import Partial

from concept_bayes.inference.sampler import Draws, Parameterization
from concept_bayes.linalg.compilation import CompiledFunction, Placement
from concept_bayes.lowering.logic import OrGraph
from concept_bayes.transport.affine import Transport, transport_position
from concept_bayes.transport.density import CoefficientModel

_START_SD = 1.0  # of θ's coordinates; those of the fields get half, since a likelihood's tails can overflow
_MAX_BATCH_SIZE, _MAX_BATCH_ENTRIES = 25, 2**19


class PositionDecoder:
    """Maps positions to the unknowns, always in float64 and in batches of one size."""

    def __init__(self, model: CoefficientModel, placement: Placement, optimization_level: int) -> None:
        self.placement = placement._replace(dtype=np.float64)
        self._decode = CompiledFunction(Partial(_decode_positions, model), optimization_level, self.placement)
        self._batch_size = int(np.clip(_MAX_BATCH_ENTRIES // len(model.is_exact), 1, _MAX_BATCH_SIZE))

    def decode(self, transport: Transport, positions: np.ndarray) -> np.ndarray:
        batches = []
        for start in range(0, len(positions), self._batch_size):
            rows = np.arange(start, start + self._batch_size).clip(max=len(positions) - 1)
            batches.append(self._decode(transport, positions[rows].astype(float, copy=False)))
        return np.concatenate(batches)[: len(positions)]


class NoncenteredParameterization(Parameterization[np.ndarray]):
    """The state determines θ and the fields, so nothing else is drawn."""

    algebra = "spectral"

    def __init__(self, logic: OrGraph, transport: Transport, decoder: PositionDecoder) -> None:
        self._logic, self._transport, self._decoder = logic, transport, decoder
        self._device_transport = decoder.placement.transfer(transport)

    def draw_initial_state(self, rng: np.random.Generator) -> np.ndarray:
        is_theta = np.arange(self._transport.size) < len(self._transport.theta_center)
        return _START_SD * np.where(is_theta, 1, 0.5) * rng.standard_normal(len(is_theta))

    def build_draws(self, rng: np.random.Generator, states: Iterator[np.ndarray], count: int) -> Draws:
        positions, transport = np.array(list(states)), self._transport
        thetas = (
            transport.theta_center + positions[:, : len(transport.theta_center)] @ transport.theta_scale.T
        )
        unknowns = self._decoder.decode(self._device_transport, positions)
        configurations = np.zeros((count, 0), int)
        return Draws.from_configurations(self._logic, np.asarray(thetas), unknowns, configurations, {})


def _decode_positions(model: CoefficientModel, transport: Transport, positions: jax.Array) -> jax.Array:
    return jax.vmap(Partial(transport_position, model, transport))(positions).x

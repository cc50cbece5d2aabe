"""The map from nearly standard normal coordinates to θ and the coefficients, and the potential in them.

Given θ, it is affine. A direction with the prior precision p(θ) and the likelihood precision d(θ) gets the mean of
that Gaussian approximation, plus z / √(p + d): partial non-centering (Papaspiliopoulos, Roberts and Sköld, 2007).
The directions are the coefficients, except that the best informed are first rotated to be uncorrelated. A constant
map of low rank rescales the few combinations of z that remain much too wide or too narrow. The Jacobian is thus
a product of diagonals, and the density is the model's own, however poor the approximation is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from concept_bayes.linalg.bases import multiply_row
from concept_bayes.lowering.term_values import TermValues
from concept_bayes.transport.density import CoefficientModel

type _Array = jax.Array | np.ndarray


class Directions(NamedTuple):
    """Directions of the coefficients, in units in which p + d = 1 at the center. δ is θ minus its center.

    Attributes
    ----------
    prior_precisions, prior_gradients : array
        p, and the gradient of the prior energy at the center. Both scale with the ratios p(θ) / p of the
        coefficients: as vectors, elementwise; as matrices, by a product with the ratios of representatives.
    data_precisions : array
        d at the center.
    data_slopes, gradient_slopes : array or None
        The derivatives in θ of log d, and of the part of the gradient that p and d do not explain, with one row for
        each parameter. The first is None if θ enters only the exact blocks of the prior.
    is_active : array
        False for a coordinate that moves nothing. It is standard normal, and keeps the shapes independent of the data.
    """

    prior_precisions: _Array
    prior_gradients: _Array
    data_precisions: _Array
    data_slopes: _Array | None
    gradient_slopes: _Array
    is_active: _Array

    def transform(self, ratios: jax.Array, delta: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The displacement along each direction, and its precision."""
        if self.prior_precisions.ndim == 1:
            precisions, gradients = ratios * self.prior_precisions, ratios * self.prior_gradients
            data_gradients = -self.prior_gradients
        else:
            precisions, gradients = ratios @ self.prior_precisions, ratios @ self.prior_gradients
            data_gradients = -self.prior_gradients.sum(0)
        data_ratios = 1 if self.data_slopes is None else jnp.exp((delta[:, None] * self.data_slopes).sum(0))
        precisions += data_ratios * self.data_precisions
        gradients += data_ratios * data_gradients
        gradients += (delta[:, None] * self.gradient_slopes).sum(0)
        sds = jax.lax.rsqrt(precisions)
        return (z - gradients * sds) * sds, precisions


class LowRankScaling(NamedTuple):
    """Multiplies the component along each of the orthonormal or zero rows of ``vectors`` by one of ``factors``."""

    vectors: _Array
    transpose: _Array
    factors: _Array

    def transform(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The scaled ``z``, and the increase of its square norm."""
        components = multiply_row(z, self.transpose, self.vectors)
        scaled = z + multiply_row(components * (self.factors - 1), self.vectors, self.transpose)
        return scaled, components**2 @ (self.factors**2 - 1)


class Transport(NamedTuple):
    """Maps a position (u, z, rotated z) to θ = theta_center + theta_scale · u and to c. A pytree.

    Attributes
    ----------
    theta_center, theta_scale, center : array
        The image of the position 0, and the scale of θ.
    inverse_precisions : array
        1 / p of each coefficient at the center, or 0 where p is 0.
    scales, unrotated : array, Directions
        The sd of each coefficient, or 0 if it is rotated, and its direction.
    indices, rotation, rotation_transpose, rotated : array, array, array, Directions
        The coefficients that may be rotated, the rotated directions as rows, and their precisions.
    representatives : array
        The coefficients whose ratios p(θ) / p stand for those of all the rotated ones.
    scaling : LowRankScaling
        It acts first, on z and the rotated z together.
    """

    theta_center: _Array
    theta_scale: _Array
    center: _Array
    inverse_precisions: _Array
    scales: _Array
    unrotated: Directions
    indices: _Array
    rotation: _Array
    rotation_transpose: _Array
    rotated: Directions
    representatives: _Array
    scaling: LowRankScaling

    @property
    def size(self) -> int:
        """The length of a position."""
        return len(self.theta_center) + len(self.center) + len(self.indices)


class TransportedPoint(NamedTuple):
    """The image of a position. ``residual_potential`` is minus its log density, less ½‖position‖²."""

    residual_potential: jax.Array
    theta: jax.Array
    coefficients: jax.Array
    precisions: jax.Array
    x: jax.Array
    violations: jax.Array
    term_values: TermValues[jax.Array]


def transport_position(
    model: CoefficientModel, transport: Transport, position: jax.Array
) -> TransportedPoint:
    u, unscaled = jnp.split(position, [len(transport.theta_center)])
    scaled, square_norm_increase = transport.scaling.transform(unscaled)
    z, rotated_z = jnp.split(scaled, [len(transport.center)])
    delta = jnp.matmul(transport.theta_scale, u)
    theta = jnp.add(transport.theta_center, delta)
    values, log_prior = model.evaluate_theta(theta)
    prior_precisions = model.compute_precisions(values)
    ratios = prior_precisions * transport.inverse_precisions
    displacements, precisions = transport.unrotated.transform(ratios, delta, z)
    rotated_displacements, rotated_precisions = transport.rotated.transform(
        ratios.at[transport.representatives].get(mode="promise_in_bounds"), delta, rotated_z
    )
    coefficients = (
        jnp.add(transport.center, transport.scales * displacements)
        .at[transport.indices]
        .add(
            multiply_row(rotated_displacements, transport.rotation, transport.rotation_transpose),
            unique_indices=True,
            mode="promise_in_bounds",
        )
    )
    x, violations = model.compute_unknowns(coefficients, prior_precisions, values)
    # The large parts cancel within each summand, which keeps the sums accurate in float32.
    summands = (
        model.is_exact * prior_precisions * coefficients**2
        - transport.unrotated.is_active * z**2
        + jnp.log(precisions / jnp.where(model.is_exact, ratios, 1))
    )
    rotated_summands = jnp.log(rotated_precisions) - transport.rotated.is_active * rotated_z**2
    potential = 0.5 * (summands.sum() + rotated_summands.sum() + square_norm_increase - u @ u) - log_prior
    potential += model.compute_remainder(x, violations, values)
    return TransportedPoint(potential, theta, coefficients, prior_precisions, x, violations, values)


def compute_residual_potential(
    model: CoefficientModel, transport: Transport, position: jax.Array
) -> jax.Array:
    """Minus the log density of ``position``, less that of a standard normal, up to a constant."""
    return transport_position(model, transport, position).residual_potential


def compute_potential(model: CoefficientModel, transport: Transport, position: jax.Array) -> jax.Array:
    """Minus the log density of ``position``, up to a constant."""
    return compute_residual_potential(model, transport, position) + 0.5 * position @ position

"""Geometric anisotropy in the plane, as a vector v = log(ratio) · (cos 2·angle, sin 2·angle).

The length is ℓ √ratio along the angle, and ℓ / √ratio across it. Unlike the ratio and the angle, v is unique and
unconstrained, and isotropy is its origin.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from concept_bayes.domains import get_lattice
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, lift_function

_PRIOR_SD = 0.75  # a median ratio of 2.4, and a ratio below 6.3 with probability 0.95


def build_anisotropy_prior() -> dist.Distribution:
    """Build the prior of v, under which the angle is uniform."""
    return dist.Normal(np.zeros(2), np.full(2, _PRIOR_SD), validate_args=False)


def validate_anisotropy(anisotropy: object, length: Expr | None, coordinates: Coordinates) -> None:
    """Reject the arguments of a kernel for which a ratio and an angle are undefined."""
    if not isinstance(anisotropy, bool | np.bool_):
        raise TypeError(f"anisotropy must be True or False, but is {anisotropy!r}.")
    if not anisotropy:
        return
    grid = get_lattice(coordinates.domain)
    if coordinates.get_positions().shape[1] != 2 or (grid and any(axis.is_periodic for axis in grid.axes)):
        raise ValueError("anisotropy=True needs two planar coordinates that are not periodic.")
    if length is not None and length.size > 1:
        raise ValueError(f"anisotropy=True needs one length, but length is {length!r}.")


def build_inverse_stretch(vector: Expr) -> Expr:
    """Build the symmetric 2 × 2 matrix, of determinant 1, that maps positions to isotropic ones."""
    return lift_function(_compute_inverse_stretch, vector, coordinates=Coordinates((2, 2)))


def build_ratio_and_angle(vector: Expr) -> dict[str, Expr]:
    """Build the ratio of the lengths, and the angle of the longer from the first axis, from −45° to 135°."""
    return {"ratio": lift_function(_compute_ratio, vector), "angle": lift_function(_compute_angle, vector)}


def _compute_inverse_stretch(vector: jax.Array) -> jax.Array:
    norm = jnp.sqrt(vector @ vector + 1e-24)  # The offset keeps the gradient finite at the origin.
    generator = jnp.array([[vector[0], vector[1]], [vector[1], -vector[0]]])
    return jnp.cosh(norm / 2) * jnp.eye(2) - jnp.sinh(norm / 2) / norm * generator


def _compute_ratio(vector: jax.Array) -> jax.Array:
    return jnp.exp(jnp.linalg.norm(vector))


def _compute_angle(vector: jax.Array) -> jax.Array:
    """The branch cut is on a diagonal, because fields are often aligned with an axis."""
    return (jnp.degrees(jnp.arctan2(vector[1], vector[0])) / 2 + 45) % 180 - 45

"""Single trajectories of NUTS and of static HMC, as functions that JAX can trace."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from concept_bayes.mcmc.integrators import Integrator, SplitIntegratorCache
from concept_bayes.mcmc.numpyro_api import IntegratorState, build_tree, euclidean_kinetic_energy

MAX_TREE_DEPTH = 10
_MAX_ENERGY_ERROR = 1000.0  # NumPyro's threshold for a divergence

type _Array = jax.Array | np.ndarray


class Trajectory(NamedTuple):
    """The point that one trajectory selected, and the trajectory's statistics under ArviZ's names.

    ``hit_nan`` is true if the trajectory ended at a NaN, which NUTS also counts as ``diverging``.
    ``is_irreversible`` is true if it ended at a step that failed the split integrator's reversibility check.
    """

    position: _Array
    potential: _Array
    energy: _Array
    acceptance_rate: _Array
    n_steps: _Array
    tree_depth: _Array
    diverging: _Array
    hit_nan: _Array
    step_size: _Array
    is_irreversible: _Array

    def split_rows(self) -> Iterator[Trajectory]:
        """The single trajectories of a batch, whose arrays have one row each."""
        return map(Trajectory._make, zip(*self, strict=True))


def run_nuts(
    integrator: Integrator,
    position: jax.Array,
    momentum: jax.Array,
    key_data: jax.Array,
    step_size: ArrayLike,
    max_tree_depth: ArrayLike,
) -> Trajectory:
    """One trajectory of NumPyro's No-U-Turn sampler (Hoffman and Gelman 2014), with unit mass."""
    init, update = integrator
    tree = build_tree(
        update,
        euclidean_kinetic_energy,
        init(position, momentum),
        jnp.ones_like(position),
        step_size,
        jax.random.wrap_key_data(key_data, impl="threefry2x32"),
        max_tree_depth=(max_tree_depth, MAX_TREE_DEPTH),
    )
    left, right = tree.z_left_grad, tree.z_right_grad
    is_irreversible = hit_nan = jnp.array(False)
    if isinstance(left, SplitIntegratorCache):
        is_irreversible = left.is_irreversible | right.is_irreversible
        hit_nan = jnp.isnan(left.potential + right.potential)
    return Trajectory(
        position=tree.z_proposal,
        potential=tree.z_proposal_pe,
        energy=tree.z_proposal_energy,
        acceptance_rate=tree.sum_accept_probs / tree.num_proposals,
        n_steps=tree.num_proposals,
        tree_depth=tree.depth,
        diverging=tree.diverging & ~is_irreversible,
        hit_nan=hit_nan,
        step_size=jnp.asarray(step_size),
        is_irreversible=is_irreversible,
    )


def run_static_hmc(
    integrator: Integrator,
    position: jax.Array,
    momentum: jax.Array,
    uniform: ArrayLike,
    step_size: ArrayLike,
    step_count: ArrayLike,
) -> Trajectory:
    """``step_count`` steps of the split integrator, accepted if ``uniform`` is below the Metropolis probability."""
    init, update = integrator
    start = init(position, momentum)

    def compute_energy(state: IntegratorState) -> jax.Array:
        return state.potential_energy + 0.5 * state.r @ state.r

    def is_stable(state: IntegratorState) -> jax.Array:
        return compute_energy(state) - compute_energy(start) < _MAX_ENERGY_ERROR

    completed_count, end = jax.lax.while_loop(
        lambda carry: jnp.less(carry[0], step_count) & is_stable(carry[1]),
        lambda carry: (carry[0] + 1, update(step_size, 1.0, carry[1])),
        (0, start),
    )
    log_ratio = jnp.minimum(compute_energy(start) - compute_energy(end), 0)
    probability = jnp.where(is_stable(end), jnp.exp(log_ratio), 0)
    selected = jax.tree.map(partial(jnp.where, jnp.less(uniform, probability)), end, start)
    return Trajectory(
        position=selected.z,
        potential=selected.potential_energy,
        energy=compute_energy(selected),
        acceptance_rate=probability,
        n_steps=jnp.asarray(completed_count),
        tree_depth=jnp.array(0),
        diverging=~is_stable(end) & ~end.z_grad.is_irreversible,
        hit_nan=jnp.isnan(end.z_grad.potential),
        step_size=jnp.asarray(step_size),
        is_irreversible=end.z_grad.is_irreversible,
    )

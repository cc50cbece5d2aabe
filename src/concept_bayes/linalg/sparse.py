"""Sparse Cholesky factors by CHOLMOD (Chen et al., 2008). No other module imports sparsax."""

import os
import threading
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import sparsax
from jax.custom_batching import custom_vmap
from jax.tree_util import Partial

from concept_bayes.linalg.compilation import get_host_device, jit, use_float64
from concept_bayes.linalg.factor import CholeskyFactor, FactorError, PrecisionRoot

_UPPER_SOLVE_MODES = (sparsax.MODE_LT, sparsax.MODE_PT)
_LOWER_SOLVE_MODES = (sparsax.MODE_P, sparsax.MODE_L)

# Limits on sparsax's cache of factors, which otherwise grows with every model.
_MAX_FACTORS_PER_PATTERN = 48
_CONCURRENT_FACTOR_COUNT = 2 * (os.cpu_count() or 1) + 2  # a current and a proposed factor per thread
_PATTERN_BYTE_BUDGET = 2e8  # for the factors of one pattern; ten times as much if threads need it
_MAX_STALE_BYTES = 5e8  # for all patterns, when a new pattern is added

type _CooMatrix = tuple[jax.Array, jax.Array, jax.Array | np.ndarray]
"""The row indices, column indices and values of an upper triangle."""


def _solve_modes(modes: tuple[int, ...], matrix: _CooMatrix, rhs: jax.Array) -> jax.Array:
    """Apply CHOLMOD's solves ``modes`` in sequence."""
    return sparsax.factor_solve(*matrix, [(rhs, modes)])[0]


_compiled_solve_modes = jit(_solve_modes, static_argnums=0)
_compiled_log_determinant = jit(sparsax.logdet, static_argnums=3)


def _build_batched_solve(modes: tuple[int, ...]) -> Callable[[_CooMatrix, jax.Array], jax.Array]:
    """`_solve_modes`, with a ``vmap`` rule that solves for all vectors in one call: several times faster."""
    solve = custom_vmap(partial(_solve_modes, modes))

    @solve.def_vmap
    def solve_batch(
        batch_size: int, is_batched: list[tuple[bool, ...] | bool], matrix: _CooMatrix, rhs: jax.Array
    ) -> tuple[jax.Array, bool]:
        if any(jax.tree.leaves(is_batched[0])):
            axes = jax.tree.map(lambda has_batch_axis: 0 if has_batch_axis else None, tuple(is_batched))
            return jax.vmap(partial(_solve_modes, modes), axes)(matrix, rhs), True
        columns = jnp.moveaxis(rhs, 0, -1)
        solutions = solve(matrix, columns.reshape(len(columns), -1))
        return jnp.moveaxis(solutions.reshape(columns.shape), -1, 0), True

    return solve


_solve_upper_batched = _build_batched_solve(_UPPER_SOLVE_MODES)
_solve_lower_batched = _build_batched_solve(_LOWER_SOLVE_MODES)


@jax.custom_vjp
def _solve_upper(matrix: _CooMatrix, z: jax.Array) -> jax.Array:
    return _solve_upper_batched(matrix, z)


_solve_upper.defvjp(
    lambda matrix, z: (_solve_upper(matrix, z), matrix),
    lambda matrix, cotangent: (None, _solve_lower_batched(matrix, cotangent)),
)


class SparseFactor(CholeskyFactor):
    """A factor that sparsax looks up by the matrix's values, and recomputes if it has been evicted."""

    @use_float64
    def __init__(self, matrix: _CooMatrix, size: int) -> None:
        self._matrix = matrix
        try:
            self.log_determinant = float(_compiled_log_determinant(*matrix, size))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise FactorError("the precision matrix is not positive definite") from error

    @use_float64
    def _solve_modes(self, modes: tuple[int, ...], rhs: np.ndarray) -> np.ndarray:
        return np.asarray(_compiled_solve_modes(modes, self._matrix, rhs))

    def solve_upper(self, z: np.ndarray) -> np.ndarray:
        return self._solve_modes(_UPPER_SOLVE_MODES, z)

    def solve_lower(self, x: np.ndarray) -> np.ndarray:
        return self._solve_modes(_LOWER_SOLVE_MODES, x)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return self._solve_modes((sparsax.MODE_A,), rhs)

    def to_jax_function(self) -> Partial:
        return Partial(_solve_upper, self._matrix)


class FactorCacheBudget:
    """Bounds sparsax's cache, which keeps several factors per sparsity pattern and never evicts a pattern.

    An evicted factor is recomputed on its next use, so clearing the cache is always safe.
    """

    def __init__(self) -> None:
        self._bytes_by_pattern: dict[int, float] = {}
        self._lock = threading.Lock()

    def reserve_factor(self, pattern_hash: int, factor_bytes: float) -> None:
        """Account for one more factor, and set the cache's capacity to suit its size."""
        concurrent_count = min(_CONCURRENT_FACTOR_COUNT, 10 * _PATTERN_BYTE_BUDGET // factor_bytes)
        affordable_count = max(_PATTERN_BYTE_BUDGET // factor_bytes, concurrent_count)
        capacity = int(np.clip(affordable_count, 2, _MAX_FACTORS_PER_PATTERN))
        with self._lock:
            usage = self._bytes_by_pattern
            if pattern_hash not in usage and sum(usage.values()) > _MAX_STALE_BYTES:
                sparsax.clear_cache()
                usage.clear()
            usage[pattern_hash] = min(usage.get(pattern_hash, 0) + factor_bytes, capacity * factor_bytes)
            sparsax.set_num_cache_size(capacity)


_CACHE_BUDGET = FactorCacheBudget()


def _estimate_factor_bytes(root: PrecisionRoot) -> float:
    """From the fill of nested dissection: on a plane, or in a volume if the band is wide."""
    i, j, _ = root.gram
    bandwidth = np.quantile(j - i, 0.9) if len(i) else 0
    planar_fill = len(i) * np.log2(root.size + 2)
    volume_fill = min(10 * bandwidth**2, 2.5 * len(i) * root.size ** (1 / 3))
    return 8 * max(planar_fill, volume_fill, 1)


class SparseFactorizer:
    """The sparse factorization of one `PrecisionRoot` at any weights."""

    def __init__(self, root: PrecisionRoot) -> None:
        self._root = root
        i, j, _ = root.gram
        self._indices: tuple[jax.Array, jax.Array] = jax.device_put(
            (i.astype(np.int32), j.astype(np.int32)), get_host_device()
        )
        self._pattern_hash, self._factor_bytes = (
            hash((i.tobytes(), j.tobytes())),
            _estimate_factor_bytes(root),
        )

    def factorize_precision(self, weights: np.ndarray) -> SparseFactor:
        """By Cholesky factorization of Q."""
        _CACHE_BUDGET.reserve_factor(self._pattern_hash, self._factor_bytes)
        return SparseFactor((*self._indices, self._root.gram.coefficients @ weights), self._root.size)

    @use_float64
    def compute_inverse_diagonal(self) -> np.ndarray:
        """diag Q⁻¹ at unit weights, by selected inversion (Takahashi, Fagan and Chin, 1973)."""
        i, j, coefficients = self._root.gram
        _CACHE_BUDGET.reserve_factor(self._pattern_hash, self._factor_bytes)
        entries = jit(sparsax.selinv, static_argnums=3)(*self._indices, coefficients.sum(1), self._root.size)
        return np.asarray(entries)[i == j]


def compute_inverse_diagonal(root: PrecisionRoot) -> np.ndarray:
    """diag Q⁻¹ at unit weights."""
    return SparseFactorizer(root).compute_inverse_diagonal()

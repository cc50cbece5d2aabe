"""Difference, shift and interpolation matrices along one axis, and their Kronecker products."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from concept_bayes.domains.axis import STEP_TOLERANCE, Axis
from concept_bayes.domains.matrices import build_polynomial_basis, build_selection_matrix

_SHIFT_STENCIL_WIDTH = 8  # nodes in the Lagrange interpolation of a shift by a fraction of a step
_MAX_DENSE_ENTRIES = 2**25  # 256 MiB of float64
_NEGLIGIBLE_ENTRY = 1e-18  # below the rounding error of a null vector whose entries are of order 1


def expand_to_lattice(axes: Sequence[Axis], matrices: Mapping[str, sparse.csr_array]) -> sparse.csr_array:
    """Return the Kronecker product of each axis's matrix, with the identity for an axis that has none."""
    factors = [
        matrices[axis.name] if axis.name in matrices else sparse.eye_array(axis.size, format="csr")
        for axis in axes
    ]
    return sparse.csr_array(reduce(partial(sparse.kron, format="csr"), factors))


def _build_stencil_matrix(first_columns: np.ndarray, weights: np.ndarray, size: int) -> sparse.csr_array:
    """Return the matrix whose row i holds ``weights[i]`` from column ``first_columns[i]``, modulo ``size``."""
    row_count, width = len(first_columns), weights.shape[-1]
    columns = (first_columns[:, None] + np.arange(width)) % size
    entries = np.broadcast_to(weights, (row_count, width)).flatten()
    matrix = sparse.csr_array(
        (entries, columns.ravel(), np.arange(row_count + 1) * width), shape=(row_count, size)
    )
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def build_difference(axis: Axis, order: int) -> sparse.csr_array:
    """Return the finite-difference derivative of this order, with a row wherever its stencil fits."""
    weights = np.array([(-1) ** (order - j) * math.comb(order, j) for j in range(order + 1)], dtype=float)
    first_columns = np.arange(axis.size) - order // 2 if axis.is_periodic else np.arange(axis.size - order)
    return _build_stencil_matrix(first_columns, weights, axis.size) / axis.step**order


def _build_lagrange_interpolation(axis: Axis, indices: np.ndarray, width: int) -> sparse.csr_array:
    """Interpolate at fractional ``indices`` from ``width`` nodes. A whole index gives a single 1."""
    width = width if axis.is_periodic else min(width, axis.size)
    first_columns = np.floor(indices).astype(int) - (width - 1) // 2
    if not axis.is_periodic:
        first_columns = np.clip(first_columns, 0, axis.size - width)
    weights = np.ones((len(indices), width))
    for j, k in itertools.permutations(range(width), 2):
        weights[:, j] *= (indices - first_columns - k) / (j - k)
    return _build_stencil_matrix(first_columns, weights, axis.size)


def build_multilinear_interpolation(axes: Sequence[Axis], indices: Sequence[np.ndarray]) -> sparse.csr_array:
    """Interpolate at locations that have one fractional index along each axis."""
    location_count = len(indices[0])
    rows = np.arange(location_count)
    columns, weights = np.zeros_like(rows), np.ones(location_count)
    for axis, axis_indices in zip(axes, indices, strict=True):
        factor = _build_lagrange_interpolation(axis, axis_indices[rows], 2).tocoo()
        rows, weights = rows[factor.row], weights[factor.row] * factor.data
        columns = columns[factor.row] * axis.size + factor.col
    node_count = math.prod(axis.size for axis in axes)
    return sparse.csr_array((weights, (rows, columns)), shape=(location_count, node_count))


def list_multi_indices(limits: Sequence[int], total: int) -> list[tuple[int, ...]]:
    """List the tuples of non-negative integers that sum to ``total``, with each entry at most its limit."""
    combinations = itertools.combinations_with_replacement(range(len(limits)), total)
    candidates = (tuple(map(combination.count, range(len(limits)))) for combination in combinations)
    return [
        counts for counts in candidates if all(k <= limit for k, limit in zip(counts, limits, strict=True))
    ]


def build_gradient(axes: Sequence[Axis], smoothed_axes: Sequence[Axis], order: int) -> sparse.csr_array:
    """Stack the partial derivatives of one order, weighted so that their squares sum to |∇ᵏh|²."""
    max_orders = [order if axis.is_periodic and axis.size > 1 else axis.size - 1 for axis in smoothed_axes]
    blocks = []
    for orders in list_multi_indices(max_orders, order):
        multiplicity = math.factorial(order) / math.prod(map(math.factorial, orders))
        factors = {
            axis.name: build_difference(axis, k) for axis, k in zip(smoothed_axes, orders, strict=True) if k
        }
        blocks.append(math.sqrt(multiplicity) * expand_to_lattice(axes, factors))
    if not blocks:
        raise ValueError(
            f"Differences of order {order} do not fit along {list(smoothed_axes)}. Use more nodes or a lower order."
        )
    return sparse.vstack(blocks, format="csr")


def build_gradient_null_basis(
    axes: Sequence[Axis], smoothed_axes: Sequence[Axis], order: int
) -> sparse.csr_array:
    """Return an orthonormal basis of the null space of `build_gradient`: polynomials, lowest degree first."""
    max_degrees = [0 if axis.is_periodic else min(order, axis.size) - 1 for axis in smoothed_axes]
    bases = {
        axis.name: build_polynomial_basis(np.arange(axis.size), max_degree + 1)
        for axis, max_degree in zip(smoothed_axes, max_degrees, strict=True)
    }
    blocks = []
    for total_degree in range(order):
        for degrees in list_multi_indices(max_degrees, total_degree):
            factors = {
                name: sparse.csr_array(bases[name][:, [k]]) for name, k in zip(bases, degrees, strict=True)
            }
            blocks.append(expand_to_lattice(axes, factors))
    return sparse.hstack(blocks, format="csr")


def convert_to_steps(axis: Axis, length: float) -> float:
    """Convert a length to a number of steps, which is whole if it differs from that only by rounding."""
    steps = length / axis.step
    return float(round(steps)) if abs(steps - round(steps)) <= STEP_TOLERANCE * max(1, abs(steps)) else steps


def build_shift(axis: Axis, steps: float) -> tuple[sparse.csr_array, slice]:
    """Return the matrix of the values ``steps`` nodes earlier, and the slice of nodes at which they exist."""
    if axis.is_periodic:
        node_slice, steps = slice(None), steps % axis.size
    elif abs(steps) > axis.size - 1:
        raise ValueError(
            f"A shift of {steps:g} steps leaves nothing of {axis}. Shift less, or widen the grid."
        )
    else:
        node_slice = slice(max(0, math.ceil(steps)), axis.size + min(0, math.floor(steps)))
    width = 1 if steps.is_integer() else _SHIFT_STENCIL_WIDTH
    return _build_lagrange_interpolation(axis, np.arange(axis.size)[node_slice] - steps, width), node_slice


def build_seasonal_difference(axis: Axis, period: float) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the matrix of h(t) − h(t − period), and a basis of its null space."""
    steps = convert_to_steps(axis, period)
    if steps < 2 or (steps >= axis.size if axis.is_periodic else steps > axis.size - 1):
        raise ValueError(
            f"The period {period:g} must be at least 2 steps ({2 * axis.step:g}) and shorter than the axis "
            f"{axis}. Give it in the axis's units, or use a finer or longer grid."
        )
    shift, node_slice = build_shift(axis, steps)
    difference = build_selection_matrix(np.arange(axis.size)[node_slice], axis.size) - shift
    if steps.is_integer():
        phase_count = math.gcd(int(steps), axis.size) if axis.is_periodic else int(steps)
        return difference, build_selection_matrix(np.arange(axis.size) % phase_count, phase_count)
    if axis.is_periodic:
        return _build_circular_seasonal_difference(axis, steps, difference)
    nullity = node_slice.start  # the values in the first period determine all later ones
    _check_dense_size(axis, nullity)
    factor = splu(difference[:, nullity:].tocsc(), permc_spec="NATURAL")
    continuation = factor.solve(-difference[:, :nullity].toarray())
    continuation[np.abs(continuation) < _NEGLIGIBLE_ENTRY] = 0
    return difference, sparse.vstack(
        [sparse.eye_array(nullity), sparse.csr_array(continuation)], format="csr"
    )


def _build_circular_seasonal_difference(
    axis: Axis, steps: float, difference: sparse.csr_array
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Handle a fractional period on a periodic axis. The null space is the harmonics of both periods."""
    size = axis.size
    cycles_per_period = np.arange(size // 2 + 1) * steps / size
    is_harmonic = np.abs(cycles_per_period - np.round(cycles_per_period)) <= STEP_TOLERANCE
    frequencies = np.flatnonzero(is_harmonic)[1:]
    if len(frequencies):  # a local stencil would annihilate these only approximately, so shift spectrally
        _check_dense_size(axis, size)
        first_column = np.fft.irfft(1 - np.exp(-2j * np.pi * cycles_per_period), size)
        difference = sparse.csr_array(linalg.circulant(first_column))
    angles = 2 * np.pi * np.outer(np.arange(size), frequencies) / size
    return difference, sparse.csr_array(np.column_stack([np.ones(size), np.cos(angles), np.sin(angles)]))


def _check_dense_size(axis: Axis, column_count: int) -> None:
    if axis.size * column_count > _MAX_DENSE_ENTRIES:
        raise ValueError(
            f"A period that is no whole number of steps needs {axis.size} × {column_count} numbers on {axis}, "
            f"above the limit of {_MAX_DENSE_ENTRIES:,}. Choose a step that divides the period, or a coarser grid."
        )

"""The spectrum of a Matérn or squared exponential kernel on a grid, as a function of its lengths.

The Matérn is a mixture of squared exponentials whose square length is ℓ² times a Gamma(ν, ν) variable. Each of these
is a product over axes, so the aliased spectrum is a short sum of outer products: one matrix product. The squared
exponential is the case ν = ∞, with one component.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from scipy import ndimage

from concept_bayes.domains import Axis, Grid
from concept_bayes.linalg.axis_maps import AxisBasis
from concept_bayes.model.concepts.spectral_basis import MIN_VARIANCE, WHITE_NOISE_LENGTH, SpectralAxis
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, lift_function

MAX_LEARNED_LENGTH = 10
"""The largest learned ℓ, in extents of the grid, at which the kernel keeps its full accuracy."""

_MAX_LENGTH_RATIO = 100  # one of several learned lengths may exceed its maximum by this factor
_TABLE_SPACING = 0.1  # in log length; a cubic spline then has a relative error below 1e-3
_CUBIC_B_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


@dataclass(frozen=True, eq=False)
class KernelSpectrum:
    """The diagonal form of a kernel of variance 1.

    Attributes
    ----------
    grid : Grid
        The nodes. At least one numeric axis has several.
    lengths : tuple of Expr
        The scalar ℓ of each numeric axis.
    nu : float
        The Matérn's ν; infinite for the squared exponential.
    """

    grid: Grid
    lengths: tuple[Expr, ...]
    nu: float

    @cached_property
    def coupled_indices(self) -> list[int]:
        """The indices of the axes along which nodes are correlated."""
        return [index for index, axis in enumerate(self.grid.axes) if not axis.is_label and axis.size > 1]

    @cached_property
    def _coupled_lengths(self) -> list[tuple[Axis, Expr]]:
        numeric_axes = [axis for axis in self.grid.axes if not axis.is_label]
        return [pair for pair in zip(numeric_axes, self.lengths, strict=True) if pair[0].size > 1]

    @cached_property
    def learned_lengths(self) -> list[Expr]:
        """The distinct lengths that are not constant."""
        by_key = {
            length.key: length for _, length in self._coupled_lengths if not isinstance(length, Constant)
        }
        return list(by_key.values())

    @cached_property
    def length_indices(self) -> tuple[int, ...]:
        """The index in `learned_lengths` for each coupled axis, or −1 if its length is fixed."""
        indices = {length.key: index for index, length in enumerate(self.learned_lengths)}
        return tuple(indices.get(length.key, -1) for _, length in self._coupled_lengths)

    @cached_property
    def max_learned_lengths(self) -> tuple[float, ...]:
        """The largest plausible value of each of `learned_lengths`."""
        return tuple(
            MAX_LEARNED_LENGTH
            * max(
                axis.size * axis.step for axis, length in self._coupled_lengths if length.key == learned.key
            )
            for learned in self.learned_lengths
        )

    @cached_property
    def max_lengths(self) -> np.ndarray:
        """The fixed length, or the largest plausible learned length, in cells along each coupled axis."""
        return np.array(
            [
                (float(length.value) if isinstance(length, Constant) else self.max_learned_lengths[index])
                / axis.step
                for (axis, length), index in zip(self._coupled_lengths, self.length_indices, strict=True)
            ]
        )

    @cached_property
    def axes(self) -> tuple[SpectralAxis, ...]:
        """The basis of each coupled axis. A smoother kernel has a steeper spectrum, and needs denser zeros."""
        zero_spacing = 0.18 + 1 / (1 + self.nu)  # measured: it keeps posterior sds within 2%
        return tuple(
            SpectralAxis(axis.size, axis.is_periodic, length, zero_spacing)
            for (axis, _), length in zip(self._coupled_lengths, self.max_lengths.tolist(), strict=True)
        )

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The number of coefficients along each axis of the grid."""
        sizes = {index: axis.size for index, axis in zip(self.coupled_indices, self.axes, strict=True)}
        return tuple(sizes.get(index, size) for index, size in enumerate(self.grid.shape))

    def build_axis_bases(self) -> tuple[AxisBasis, ...]:
        """Build a basis for each axis of the grid: the identity where nodes are independent."""
        bases = {
            index: axis.build_axis_basis()
            for index, axis in zip(self.coupled_indices, self.axes, strict=True)
        }
        return tuple(
            bases[index] if index in bases else np.eye(size) for index, size in enumerate(self.grid.shape)
        )

    def build_log_variances(self, precision: Expr) -> Expr:
        """Build the log variance of each coefficient, in C order, for a marginal variance of 1 / ``precision``."""
        weights, log_lengths = self._build_mixture()
        factors = [self._build_factor(index, log_lengths) for index in range(len(self.axes))]
        shape = self.padded_shape
        # An empty array passes a shape to a function without becoming a static argument.
        shapes = [size if index in self.coupled_indices else 1 for index, size in enumerate(shape)], shape
        return lift_function(
            _compute_log_variances, precision, weights, *(np.zeros((0, *each)) for each in shapes), *factors,
            coordinates=Coordinates((int(np.prod(shape)),)),
        )  # fmt: skip

    def _build_mixture(self) -> tuple[Expr, Expr]:
        """Build the weight of each squared exponential, and its log length in cells along each axis.

        The lengths along the reference axis are fixed, so with one learned ℓ only the weights vary.
        """
        axis_count = len(self.axes)
        axes, lengths = zip(*self._coupled_lengths, strict=True)
        steps = np.array([axis.step for axis in axes])
        log_cells = lift_function(_compute_log_cells, steps, *lengths, coordinates=Coordinates((axis_count,)))
        if np.isinf(self.nu):
            return Constant(np.ones(1)), lift_function(
                _add_offsets, log_cells, np.zeros(1), coordinates=Coordinates((axis_count, 1))
            )
        has_fixed_ratios = len(set(self.length_indices)) == 1
        spacing = _compute_node_spacing(self.nu, axis_count)
        max_length = max(self.max_lengths.sum(), 1) * _compute_max_scale(self.nu)
        max_length *= 1 if has_fixed_ratios else _MAX_LENGTH_RATIO
        count = int(np.log(max_length / WHITE_NOISE_LENGTH) / spacing) + 2
        # Nodes beyond the components are white noise or constant, and add their weight to the first or the last.
        indices = np.arange(-int(3 / spacing), count + int(7 / spacing))
        nodes = np.log(WHITE_NOISE_LENGTH) + spacing * indices
        merging = np.eye(count)[indices.clip(0, count - 1)]
        merging[0] /= -np.expm1(-2 * self.nu * spacing)  # the geometric series of all lower nodes
        weights = lift_function(
            _compute_weights, log_cells, nodes, merging, self.nu, coordinates=Coordinates((count,))
        )
        reference = np.log(self.max_lengths) if has_fixed_ratios else log_cells
        return weights, lift_function(
            _scale_nodes,
            reference,
            nodes[indices.clip(0, count - 1) == indices],
            coordinates=Coordinates((axis_count, count)),
        )

    def _build_factor(self, index: int, log_lengths: Expr) -> Expr:
        """Build the variances along one coupled axis, with a row for each component of the mixture."""
        axis = self.axes[index]
        if isinstance(log_lengths, Constant):
            return Constant(axis.compute_rbf_variances(np.exp(log_lengths.value[index])))
        start = np.log(WHITE_NOISE_LENGTH) - 2 * _TABLE_SPACING
        knots = np.arange(start, np.log(_MAX_LENGTH_RATIO * axis.max_length), _TABLE_SPACING)
        table = ndimage.spline_filter1d(np.log(axis.compute_rbf_variances(np.exp(knots))), axis=0)
        return lift_function(
            _interpolate_variances, log_lengths, np.eye(len(self.axes))[index], start, table,
            coordinates=Coordinates((log_lengths.shape[1], axis.size)),
        )  # fmt: skip


def build_scale_mixture(nu: float, max_length: float, axis_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths, in units of ℓ, and the weights of the mixture for any ℓ up to ``max_length`` cells."""
    spacing = _compute_node_spacing(nu, axis_count)
    start = min(np.log(WHITE_NOISE_LENGTH / max_length), -3)
    nodes = np.arange(start, np.log(_compute_max_scale(nu)) + spacing, spacing)
    merging = np.eye(len(nodes))
    merging[0] /= -np.expm1(-2 * nu * spacing)
    weights = _compute_weights(np.zeros(1), nodes, merging, nu)  # type: ignore[arg-type]  # It takes NumPy too.
    return np.exp(nodes), np.asarray(weights)


def _compute_node_spacing(nu: float, axis_count: int) -> float:
    """The spacing in log length at which the trapezoid rule has a relative error of about 1e-3."""
    return 0.9 / np.sqrt(nu + axis_count / 2 + 2)


def _compute_max_scale(nu: float) -> float:
    """The length, in units of ℓ, above which the components have a total weight below 1e-4."""
    return np.sqrt(1 + 4 / np.sqrt(nu) + 7 / nu)


# Constant arguments are NumPy arrays, which the functions below process by NumPy, without compilation.


def _compute_log_cells(steps: jax.Array, *lengths: jax.Array) -> jax.Array:
    xp = steps.__array_namespace__()
    return xp.log(xp.stack(lengths) / steps)


def _add_offsets(log_cells: jax.Array, offsets: jax.Array) -> jax.Array:
    return log_cells[:, None] + offsets


def _compute_log_reference(log_cells: jax.Array) -> jax.Array:
    """A smooth maximum of the log lengths."""
    xp = log_cells.__array_namespace__()
    return xp.log(xp.exp(log_cells).sum())


def _scale_nodes(log_cells: jax.Array, nodes: jax.Array) -> jax.Array:
    return _add_offsets(log_cells - _compute_log_reference(log_cells), nodes)


def _compute_weights(log_cells: jax.Array, nodes: jax.Array, merging: jax.Array, nu: jax.Array) -> jax.Array:
    """The Gamma(ν, ν) density of the log of (length / ℓ)², at the log lengths ``nodes``."""
    xp = log_cells.__array_namespace__()
    log_ratios = xp.minimum(2 * (nodes - _compute_log_reference(log_cells)), 40)  # finite in float32
    log_weights = nu * (log_ratios - xp.exp(log_ratios))
    weights = xp.exp(log_weights - log_weights.max()) @ merging
    return weights / weights.sum()


def _interpolate_variances(
    log_lengths: jax.Array, one_hot: jax.Array, start: jax.Array, table: jax.Array
) -> jax.Array:
    """Evaluate the B-spline of log variances at the row of ``log_lengths`` that ``one_hot`` selects."""
    xp = log_lengths.__array_namespace__()
    positions = (((one_hot[:, None] * log_lengths).sum(0) - start) / _TABLE_SPACING).clip(1, len(table) - 3)
    indices = positions.astype(np.int32)
    fractions = (positions - indices)[:, None]
    weights = xp.polyval(xp.asarray(_CUBIC_B_SPLINE[::-1], fractions.dtype), fractions)
    return xp.exp((weights[:, :, None] * table[indices[:, None] + np.arange(-1, 3, dtype=np.int32)]).sum(1))


def sum_outer_products[Array: (np.ndarray, jax.Array)](weights: Array, factors: Sequence[Array]) -> Array:
    """Compute Σⱼ weights[j] · factors[0][j] ⊗ factors[1][j] ⊗ ..., as a vector."""
    leading = weights[:, None]
    for factor in factors[:-1]:
        leading = (leading[:, :, None] * factor[:, None]).reshape(len(weights), -1)
    return (leading.T @ factors[-1]).ravel()


def _compute_log_variances(
    precision: jax.Array, weights: jax.Array, coupled: jax.Array, full: jax.Array, *factors: jax.Array
) -> jax.Array:
    """Sum the weighted outer products of ``factors``, and broadcast along the axes that are not coupled."""
    xp = weights.__array_namespace__()
    log_variances = xp.log(sum_outer_products(weights, factors) + MIN_VARIANCE) - xp.log(precision)
    return xp.broadcast_to(log_variances.reshape(coupled.shape[1:]), full.shape[1:]).ravel()

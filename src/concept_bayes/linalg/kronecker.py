"""The solver for a prior that is the Kronecker product of a Markov chain and a Gaussian on one slice.

A slice is x = mean + Mw for a root M of its covariance, and the entries of w are independent chains. If the rows
read each slice only through a few *stations* Ax, an orthogonal change of w leaves as many chains y on which the
rows depend. The precision of y is banded, so T steps of n stations take O(T n³), like a Kalman filter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import sparse
from scipy.linalg import lapack

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.linalg.banded import BandedFactor
from concept_bayes.linalg.covariance_roots import UnitCovariance
from concept_bayes.linalg.dense import compute_qr, compute_r_factor
from concept_bayes.linalg.factor import FactorError, PrecisionRoot
from concept_bayes.linalg.gaussian import LOG_2PI, GaussianFactor, WhitenedGaussian
from concept_bayes.linalg.innovations import apply_filter, build_filter_band, solve_filter
from concept_bayes.linalg.operators import Matrix, find_nonzero_columns
from concept_bayes.linalg.solver import GaussianSolver, KroneckerValues, SystemValues

_MIN_PIVOT_RATIO = (
    1e-11  # of a squared pivot to its diagonal entry; a smaller one has a relative error above 1e-5
)
_SIGNATURE_DECIMALS = 12

type InnerSolverBuilder = Callable[
    [PrecisionRoot, Matrix | None, np.ndarray, Sequence[sparse.csr_array]], GaussianSolver
]
"""Builds the solver of a root, constraints, pivot indices and condition matrices."""


@dataclass(frozen=True, eq=False)
class Stations:
    """Rows on all slices as S (I ⊗ A): ``root`` holds S, and ``matrix`` is A, with a row for each station."""

    root: PrecisionRoot
    matrix: sparse.csr_array

    @classmethod
    def from_rows(cls, root: PrecisionRoot, slice_size: int) -> Stations:
        """The distinct parts of the rows in one slice up to scale, or the nodes that they read if those are fewer."""
        entries, step_count = sparse.coo_array(root.matrix), root.size // slice_size
        steps, nodes = np.divmod(entries.col.astype(np.int64), slice_size)
        keys, segment_indices = np.unique(
            entries.row.astype(np.int64) * step_count + steps, return_inverse=True
        )
        segments = sparse.csr_array((entries.data, (segment_indices, nodes)), shape=(len(keys), slice_size))
        products = segments @ np.random.default_rng(0).uniform(1, 2, slice_size)
        scales = np.copysign(np.sqrt((segments**2).sum(1)), products)
        signatures = (products / scales).round(_SIGNATURE_DECIMALS)
        _, firsts, stations = np.unique(signatures, return_index=True, return_inverse=True)
        read_nodes, node_indices = np.unique(nodes, return_inverse=True)
        if len(read_nodes) <= len(firsts):
            matrix = build_selection_matrix(read_nodes, slice_size)
            values, rows, stations = entries.data, entries.row, node_indices
        else:
            matrix = sparse.csr_array(segments[firsts] / scales[firsts, None])
            values, (rows, steps) = scales, np.divmod(keys, step_count)
        count = matrix.shape[0]
        station_rows = sparse.csr_array(
            (values, (rows, steps * count + stations)), shape=(root.row_count, step_count * count)
        )
        return cls(PrecisionRoot(station_rows, root.groups, root.group_count), matrix)

    @property
    def count(self) -> int:
        return self.matrix.shape[0]

    @cached_property
    def lag_count(self) -> int:
        """The most steps that one row spans."""
        rows = sparse.csr_array(self.root.matrix).sorted_indices()
        steps = rows.indices // max(self.count, 1)
        return 1 + int((steps[rows.indptr[1:] - 1] - steps[rows.indptr[:-1]]).max(initial=0))

    def compute_gram_blocks(self, weights: np.ndarray, step_count: int) -> np.ndarray:
        """The blocks of Sᵀ diag(w) S: entry (t, lag) couples the stations of step t to those of step t + lag."""
        blocks = np.zeros((step_count, self.lag_count, self.count, self.count))
        indices, coefficients = self._gram_entries
        blocks.ravel()[indices] = coefficients @ weights
        return blocks

    @cached_property
    def _gram_entries(self) -> tuple[np.ndarray, sparse.csr_array]:
        first, second, coefficients = self.root.gram
        count = max(self.count, 1)
        (steps, rows), (later_steps, columns) = np.divmod(first, count), np.divmod(second, count)
        starts = (steps * self.lag_count + later_steps - steps) * count**2
        is_mirrored = steps == later_steps
        indices = np.append(starts + rows * count + columns, (starts + columns * count + rows)[is_mirrored])
        by_entry = sparse.csr_array(coefficients)
        return indices, sparse.vstack([by_entry, by_entry[is_mirrored]], format="csr")


class KroneckerStructure:
    """The partition of the unknowns into the slices of the product and the others.

    Parameters
    ----------
    root, constraints, pivot_indices, condition_matrices
        As in `select.build_solver`, without the product. Only the rows may involve its unknowns.
    nodes : numpy.ndarray
        The unknowns of the product, with a row for each step.

    Attributes
    ----------
    is_coupled : numpy.ndarray
        A mask of the rows that involve the product.
    coupled_columns : numpy.ndarray
        The indices, among the other unknowns, of those that these rows involve.
    """

    def __init__(
        self,
        root: PrecisionRoot,
        constraints: sparse.csr_array,
        pivot_indices: np.ndarray,
        condition_matrices: Sequence[sparse.csr_array],
        nodes: np.ndarray,
    ) -> None:
        self.root, self.shape = root, nodes.shape
        others = np.setdiff1d(np.arange(root.size), nodes)
        self.other_size = len(others)
        self.inverse_permutation = np.argsort(np.concatenate([nodes.ravel(), others]))
        self.other_constraints = constraints[:, others]
        self.other_pivot_indices = np.flatnonzero(np.isin(others, pivot_indices))
        self.condition_matrices = [matrix[:, others] for matrix in condition_matrices]
        rows = sparse.csr_array(root.matrix)
        on_product, on_others = rows[:, nodes.ravel()], rows[:, others]
        on_product.eliminate_zeros()
        self.is_coupled = np.diff(on_product.indptr) > 0
        self.coupled_root = PrecisionRoot(
            on_product[self.is_coupled], root.groups[self.is_coupled], root.group_count
        )
        self.coupled_columns = find_nonzero_columns(on_others[self.is_coupled])
        self._coupled_rows = on_others[self.is_coupled][:, self.coupled_columns]
        self.uncoupled_rows = on_others[~self.is_coupled]
        self.stations = Stations.from_rows(self.coupled_root, nodes.shape[1])

    @cached_property
    def dense_coupled_rows(self) -> np.ndarray:
        """The coupled rows on `coupled_columns`."""
        return self._coupled_rows.toarray()

    @cached_property
    def dense_uncoupled_rows(self) -> np.ndarray:
        return self.uncoupled_rows.toarray()


class KroneckerSolver(GaussianSolver):
    """The solver of a `KroneckerStructure`. Its values need `SystemValues.product`.

    Parameters
    ----------
    structure : KroneckerStructure
    build_inner_solver : InnerSolverBuilder
        Builds the solver of the other unknowns, once the product is integrated out.
    is_inner_dense : bool
        Whether their rows are stored as a dense array.
    reason : str
        As in `GaussianSolver`.
    """

    name = "kronecker"

    def __init__(
        self,
        structure: KroneckerStructure,
        build_inner_solver: InnerSolverBuilder,
        is_inner_dense: bool,
        reason: str,
    ) -> None:
        self.structure, self.build_inner_solver = structure, build_inner_solver
        self.is_inner_dense, self.reason = is_inner_dense, reason

    def factorize(self, values: SystemValues) -> GaussianFactor:
        return StationGaussian(self, values)

    def factorize_whitened(self, values: SystemValues) -> WhitenedGaussian:
        return WhitenedKroneckerGaussian(self, values)


def _require_product(values: SystemValues) -> KroneckerValues:
    assert values.product is not None
    mean, coefficients, precisions, _ = values.product
    is_finite = all(
        np.isfinite(array).all() for array in (values.weights, values.targets, mean, coefficients)
    )
    if not (is_finite and ((precisions > 0) & (precisions < np.inf)).all()):
        raise FactorError("a weight, a template or a parameter of the axis is not finite, or not positive")
    return values.product


class _Chains:
    """The Gaussian of the chains y and the other unknowns, where the stations of a step are ``loadings`` · y.

    Attributes
    ----------
    factor : BandedFactor
        The factor of the precision of y given the others.
    solutions : numpy.ndarray
        Given the others, the mean of y is the last column, minus the earlier ones times the coupled others.
    inner_values : SystemValues
        With ``inner_solver``, the marginal of the others. Without others, its targets are the residuals.
    """

    def __init__(self, solver: KroneckerSolver, values: SystemValues, loadings: np.ndarray) -> None:
        structure, product = solver.structure, _require_product(values)
        stations, step_count = structure.stations, structure.shape[0]
        self.shape = step_count, loadings.shape[1]
        self.factor = _factorize_band(
            stations.compute_gram_blocks(values.weights, step_count), loadings, product
        )
        scales = np.sqrt(values.weights)[stations.root.groups, None]
        targets = values.targets[structure.is_coupled] - structure.coupled_root.matrix @ product.mean
        columns = scales * np.column_stack([structure.dense_coupled_rows, targets])
        width, size = columns.shape[1], step_count * loadings.shape[1]
        sums = (stations.root.transpose @ (scales * columns)).reshape(step_count, stations.count, width)
        self.solutions = self.factor.solve((loadings.T @ sums).reshape(size, width)) if size else columns[:0]
        fitted = (loadings @ self.solutions.reshape(*self.shape, width)).reshape(stations.root.size, width)
        innovations = apply_filter(
            product.coefficients,
            product.precisions,
            self.solutions.reshape(step_count, loadings.shape[1] * width),
        )
        # The explicit residuals avoid the cancellation in a Schur complement.
        residuals = np.vstack(
            [columns - scales * (stations.root.matrix @ fitted), innovations.reshape(size, width)]
        )
        upper = compute_r_factor(residuals)
        self._structure, root = structure, structure.root
        groups = np.append(root.groups[~structure.is_coupled], np.full(len(upper), root.group_count))
        self.inner_values = SystemValues(
            np.append(values.weights, 1),
            np.append(values.targets[~structure.is_coupled], upper[:, -1]),
            values.conditions,
        )
        self._inner_groups = groups
        self.inner_solver: GaussianSolver | None = None
        if structure.other_size:
            rows = np.zeros((len(upper), structure.other_size))
            rows[:, structure.coupled_columns] = upper[:, :-1]
            matrix = (
                np.vstack([structure.dense_uncoupled_rows, rows])
                if solver.is_inner_dense
                else sparse.vstack([structure.uncoupled_rows, sparse.csr_array(rows)], format="csr")
            )
            self.inner_solver = solver.build_inner_solver(
                PrecisionRoot(matrix, groups, root.group_count + 1),
                structure.other_constraints,
                structure.other_pivot_indices,
                structure.condition_matrices,
            )
        # The change from the normalized prior of y to the convention of the product's term.
        log_precision = float(np.log(product.precisions).sum())
        self.log_jacobian = 0.5 * (loadings.shape[1] * log_precision - self.factor.log_determinant)
        if not isinstance(slice_prior := product.slice_prior, UnitCovariance):
            self.log_jacobian -= 0.5 * (
                structure.shape[1] * log_precision + step_count * slice_prior.log_determinant
            )

    @property
    def squared_target_norm(self) -> float:
        """The squared residual norm, if there are no other unknowns."""
        return float(self.inner_values.weights[self._inner_groups] @ self.inner_values.targets**2)

    def compute_shifts(self, others: np.ndarray) -> np.ndarray:
        """The change in the mean of y that the columns of ``others`` cause, with shape (step, chain, column)."""
        shifts = -self.solutions[:, :-1] @ others[self._structure.coupled_columns]
        return shifts.reshape(*self.shape, others.shape[1])

    def compute_mean(self, others: np.ndarray) -> np.ndarray:
        """The mean of y given the vector ``others``, with shape (step, chain, 1)."""
        return self.solutions[:, -1].reshape(*self.shape, 1) + self.compute_shifts(others[:, None])

    def transform_noise(self, z: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Deviations of y from its mean, for ``z`` of shape (step, chain, column) and deviations of the others."""
        deviations = self.factor.solve_upper(z.reshape(-1, z.shape[2])).reshape(z.shape) if z.size else z
        return deviations + self.compute_shifts(others)


def _factorize_band(blocks: np.ndarray, loadings: np.ndarray, product: KroneckerValues) -> BandedFactor:
    """Factorize WᵀW ⊗ I, for the root W of the chain, plus the ``blocks`` of the rows mapped through ``loadings``."""
    (step_count, lag_count, *_), rank = blocks.shape, loadings.shape[1]
    root = build_filter_band(product.coefficients, product.precisions)
    bandwidth = max((len(root) - 1) * rank + 1, lag_count * rank)
    # Row i of a panel holds column i of the precision from the start of its step, so the band is a sheared view.
    panels = np.zeros((step_count, rank, bandwidth + rank))
    for lag in range(lag_count):
        panels[:, :, lag * rank : (lag + 1) * rank] = loadings.T @ blocks[:, lag] @ loadings
    windows = np.lib.stride_tricks.sliding_window_view(panels, bandwidth, axis=2)
    band = windows.diagonal(axis1=1, axis2=2).transpose(0, 2, 1).copy()
    for lag in range(len(root)):
        entries = (root[lag:, : step_count - lag] * root[: len(root) - lag, lag:]).sum(0)
        band[: step_count - lag, :, lag * rank] += entries[:, None]
    band = band.reshape(step_count * rank, bandwidth).T
    diagonal, indices = band[0].copy(), np.arange(band.shape[1])
    if rank:
        band, status = lapack.dpbtrf(band, lower=1, overwrite_ab=1)
        if status or not (band[0] ** 2 > _MIN_PIVOT_RATIO * diagonal).all():
            raise FactorError(
                f"a pivot of the banded precision is below {_MIN_PIVOT_RATIO:g} of its diagonal entry"
            )
    return BandedFactor(band, indices, indices)


class StationGaussian(GaussianFactor):
    """Factorizes only the chains that the stations read. The others follow their prior."""

    method = "banded, in the space of the stations"

    def __init__(self, solver: KroneckerSolver, values: SystemValues) -> None:
        structure, product = solver.structure, _require_product(values)
        self._structure, self._product = structure, product
        stations, prior = structure.stations.matrix, product.slice_prior
        if isinstance(prior, UnitCovariance):
            loadings = stations @ prior.low_rank_root
        else:
            loadings = prior.solve_lower(stations.T.toarray()).T if stations.shape[0] else stations.toarray()
        self._basis, upper = compute_qr(loadings.T, min(loadings.shape))
        self._chains = chains = _Chains(solver, values, upper.T)
        self._others = (
            None if chains.inner_solver is None else chains.inner_solver.factorize(chains.inner_values)
        )
        self._product_size = structure.shape[0] * structure.shape[1]
        self.noise_size = self._product_size + (0 if self._others is None else self._others.noise_size)

    @property
    def log_normalizer(self) -> float:
        others = (
            -0.5 * self._chains.squared_target_norm if self._others is None else self._others.log_normalizer
        )
        return others + self._chains.log_jacobian + 0.5 * self._product_size * LOG_2PI

    def _assemble_unknowns(self, white: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The unknowns, as columns, from the chains w with shape (step, chain, column)."""
        (step_count, _, width), prior = white.shape, self._product.slice_prior
        by_chain = white.transpose(1, 0, 2).reshape(-1, step_count * width)
        slices = (
            prior.low_rank_root @ by_chain
            if isinstance(prior, UnitCovariance)
            else prior.solve_upper(by_chain)
        )
        values = slices.reshape(-1, step_count, width).transpose(1, 0, 2).reshape(-1, width)
        return np.concatenate([values, others])[self._structure.inverse_permutation]

    @cached_property
    def mean(self) -> np.ndarray:
        others = np.zeros(0) if self._others is None else self._others.mean
        deviations = self._assemble_unknowns(self._basis @ self._chains.compute_mean(others), others[:, None])
        return (
            deviations[:, 0]
            + np.pad(self._product.mean, (0, len(others)))[self._structure.inverse_permutation]
        )

    def transform_noise(self, z: np.ndarray) -> np.ndarray:
        basis, step_count = self._basis, self._structure.shape[0]
        noise, other_noise = np.split(z.reshape(len(z), -1), [self._product_size])
        others = other_noise if self._others is None else self._others.transform_noise(other_noise)
        noise = noise[: step_count * len(basis)].reshape(step_count, len(basis), -1)
        chains = self._chains.transform_noise(basis.T @ noise, others)
        _, coefficients, precisions, _ = self._product
        white = solve_filter(coefficients, precisions, noise.reshape(step_count, -1)).reshape(noise.shape)
        white += basis @ (chains - basis.T @ white)
        return self._assemble_unknowns(white, others).reshape(-1, *z.shape[1:])


class WhitenedKroneckerGaussian(WhitenedGaussian):
    """Factorizes all chains, so that the transform is continuous in the parameters at any rank of the slice."""

    method = "banded, from the root of a slice"

    def __init__(self, solver: KroneckerSolver, values: SystemValues) -> None:
        structure, product = solver.structure, _require_product(values)
        self._structure, self._product = structure, product
        prior, (step_count, slice_size) = product.slice_prior, structure.shape
        self._root = (
            prior.square_root if isinstance(prior, UnitCovariance) else prior.solve_upper(np.eye(slice_size))
        )
        self._chains = chains = _Chains(solver, values, structure.stations.matrix @ self._root)
        solver_of_others = chains.inner_solver
        self._others = (
            None if solver_of_others is None else solver_of_others.factorize_whitened(chains.inner_values)
        )
        self.noise_size, self.log_jacobian = step_count * slice_size, chains.log_jacobian
        if self._others is not None:
            self.noise_size += self._others.noise_size
            self.log_jacobian += self._others.log_jacobian

    @property
    def squared_residual_norm(self) -> float:
        return (
            self._chains.squared_target_norm if self._others is None else self._others.squared_residual_norm
        )

    @cached_property
    def mean(self) -> np.ndarray:
        others = np.zeros(0) if self._others is None else self._others.mean
        values = self._product.mean + (self._root @ self._chains.compute_mean(others)).ravel()
        return np.concatenate([values, others])[self._structure.inverse_permutation]

    def transform_noise(self, z: np.ndarray) -> np.ndarray:
        noise, other_noise = np.split(z.reshape(len(z), -1), [len(self._product.mean)])
        others = other_noise if self._others is None else self._others.transform_noise(other_noise)
        values = self._root @ self._chains.transform_noise(noise.reshape(*self._structure.shape, -1), others)
        unknowns = np.concatenate([values.reshape(noise.shape), others])[self._structure.inverse_permutation]
        return unknowns.reshape(-1, *z.shape[1:])

    def to_jax_function(self) -> Partial:
        mean, coefficients, precisions, prior = self._product
        return Partial(
            _draw_whitened,
            None if self._others is None else self._others.to_jax_function(),
            self._chains.factor.to_jax_function(),
            self._chains.solutions,
            self._structure.coupled_columns,
            self._root,
            mean,
            (coefficients, precisions) if isinstance(prior, UnitCovariance) else None,
            self._structure.inverse_permutation,
        )


def _draw_whitened(
    draw_others: Partial | None,
    solve_upper: Partial,
    solutions: jax.Array,
    coupled_columns: jax.Array,
    root: jax.Array,
    mean: jax.Array,
    innovations: tuple[jax.Array, jax.Array] | None,
    inverse_permutation: jax.Array,
    z: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Under a covariance, the standardized innovations are auxiliary variables, as in `NoncenteredGaussian`."""
    others, auxiliary = (z[:0], z[:0]) if draw_others is None else draw_others(z[len(mean) :])
    chains = solve_upper(z[: len(mean)]) + solutions @ jnp.append(-others[coupled_columns], 1)
    chains = chains.reshape(-1, len(root))
    if innovations is not None:
        auxiliary = jnp.concatenate([auxiliary, apply_filter(*innovations, chains).ravel()])
    return jnp.concatenate([mean + (chains @ root.T).ravel(), others])[inverse_permutation], auxiliary

"""The solver for rows with covariance conditions Ex = mean + Ru, where RRᵀ is a covariance and u ~ N(0, I).

No covariance is inverted, so one that is singular to working precision needs no jitter.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import linalg, sparse

from concept_bayes.linalg.dense import factorize_cholesky
from concept_bayes.linalg.factor import FactorError, PrecisionRoot
from concept_bayes.linalg.gaussian import LOG_2PI, GaussianFactor, WhitenedGaussian
from concept_bayes.linalg.operators import Matrix, find_nonzero_columns, find_selected_indices
from concept_bayes.linalg.solver import CovarianceCondition, GaussianSolver, SystemValues

_MAX_SIGNAL_TO_NOISE = 1e11  # of variances; above it, rounding the signal covariance perturbs the noise term
# In sds, so far below the rounding error of any covariance. It gives linearly dependent conditions full rank.
_SLACK_SD = 1e-10

type InnerSolverBuilder = Callable[[PrecisionRoot, Matrix | None, np.ndarray], GaussianSolver]
"""Builds the solver of a root, constraints and pivot indices that have no covariance condition."""


class CovarianceStructure:
    """The partition of the unknowns into the *conditioned* ones, which a condition involves, and the others.

    Parameters
    ----------
    root, constraints, pivot_indices, condition_matrices
        As in `select.build_solver`.

    Attributes
    ----------
    selections : list of numpy.ndarray or None
        For each condition, the conditioned unknowns that its matrix selects. None if the matrix is not a
        selection, or overlaps an earlier one.
    is_coupled : numpy.ndarray
        A mask of the rows that involve a conditioned unknown.
    """

    def __init__(
        self,
        root: PrecisionRoot,
        constraints: sparse.csr_array,
        pivot_indices: np.ndarray,
        condition_matrices: Sequence[sparse.csr_array],
    ) -> None:
        self.root = root
        columns = np.unique(np.concatenate([find_nonzero_columns(matrix) for matrix in condition_matrices]))
        is_conditioned_constraint = np.diff(constraints[:, columns].indptr) > 0
        conditioned = np.union1d(columns, find_nonzero_columns(constraints[is_conditioned_constraint]))
        others = np.setdiff1d(np.arange(root.size), conditioned)
        self.conditioned_size, self.other_size = len(conditioned), len(others)
        self.inverse_permutation = np.argsort(np.concatenate([conditioned, others]))
        self.conditioned_constraints = constraints[is_conditioned_constraint][:, conditioned].toarray()
        self.other_constraints = constraints[~is_conditioned_constraint][:, others]
        self.other_pivot_indices = np.flatnonzero(np.isin(others, pivot_indices))
        self.condition_matrices = [matrix[:, conditioned] for matrix in condition_matrices]
        self.selections: list[np.ndarray | None] = []
        is_unselected = np.ones(len(conditioned), bool)
        for matrix in self.condition_matrices:
            indices = find_selected_indices(matrix)
            if indices is not None and is_unselected[indices].all():
                is_unselected[indices] = False
                self.selections.append(indices)
            else:
                self.selections.append(None)
        self.unselected_indices = np.flatnonzero(is_unselected)
        rows = sparse.csr_array(root.matrix)
        self.rows_on_conditioned, self.rows_on_others = rows[:, conditioned], rows[:, others]
        self.is_coupled = np.diff(self.rows_on_conditioned.indptr) > 0

    @property
    def has_independent_conditions(self) -> bool:
        """Whether the conditions select disjoint sets of unconstrained unknowns."""
        return all(indices is not None for indices in self.selections) and not len(
            self.conditioned_constraints
        )

    @cached_property
    def coupled_blocks(self) -> list[sparse.csr_array]:
        """The coupled rows, on the unknowns of each independent condition."""
        return [self.rows_on_conditioned[self.is_coupled][:, indices] for indices in self.selections]

    @cached_property
    def dense_rows_on_others(self) -> np.ndarray:
        return self.rows_on_others.toarray()


class CovarianceSolver(GaussianSolver):
    """The solver of a `CovarianceStructure`.

    Parameters
    ----------
    structure : CovarianceStructure
        The rows, constraints and condition matrices.
    build_inner_solver : InnerSolverBuilder
        Builds the solver of the system that remains after the conditions are eliminated.
    uses_data_space : bool
        Whether `factorize` tries `DataSpaceGaussian` before `NoncenteredGaussian`.
    is_inner_dense : bool
        Whether the remaining system is stored as a dense array.
    reason : str
        As in `GaussianSolver`.
    """

    name = "covariance"

    def __init__(
        self,
        structure: CovarianceStructure,
        build_inner_solver: InnerSolverBuilder,
        uses_data_space: bool,
        is_inner_dense: bool,
        reason: str,
    ) -> None:
        self.structure, self.build_inner_solver, self.reason = structure, build_inner_solver, reason
        self.uses_data_space, self.is_inner_dense = uses_data_space, is_inner_dense

    def factorize(self, values: SystemValues) -> GaussianFactor:
        if self.uses_data_space:
            _check_variances(values.conditions)
            try:
                return DataSpaceGaussian(self, values)
            except FactorError:
                pass
        return self.factorize_whitened(values)

    def factorize_whitened(self, values: SystemValues) -> WhitenedGaussian:
        _check_variances(values.conditions)
        return NoncenteredGaussian(self, values)


def _check_variances(conditions: Sequence[CovarianceCondition]) -> None:
    if not all(0 < condition.variance < np.inf for condition in conditions):
        raise FactorError("the variance of a covariance is not positive and finite")


class _Parameterization(NamedTuple):
    """The conditioned unknowns as offset + basis · y, and all u as noise_offset + noise_basis · y."""

    offset: np.ndarray
    basis: np.ndarray
    noise_offset: np.ndarray
    noise_basis: np.ndarray
    log_jacobian: float


def _parameterize_conditions(
    structure: CovarianceStructure, conditions: Sequence[CovarianceCondition]
) -> _Parameterization:
    """Substitute the conditions that are selections, and eliminate the others by the null-space method."""
    roots = [np.sqrt(condition.variance) * condition.covariance.square_root for condition in conditions]
    starts = np.cumsum([0] + [len(root) for root in roots])
    noise_slices = [slice(start, start + len(root)) for start, root in zip(starts, roots, strict=False)]
    blocks = list(
        zip(structure.selections, structure.condition_matrices, conditions, roots, noise_slices, strict=True)
    )
    noise_size, unselected = starts[-1], structure.unselected_indices
    offset = np.zeros(structure.conditioned_size)
    basis = np.zeros((structure.conditioned_size, noise_size + len(unselected)))
    basis[unselected, noise_size + np.arange(len(unselected))] = 1
    for indices, _, condition, root, noise_slice in blocks:
        if indices is not None:
            offset[indices], basis[indices, noise_slice] = condition.mean, root

    constraints = structure.conditioned_constraints
    lhs_blocks, rhs_blocks = [constraints @ basis], [-constraints @ offset]
    sd_blocks = [np.linalg.norm(np.abs(constraints) @ np.abs(basis[:, :noise_size]), axis=1)]
    for indices, matrix, condition, root, noise_slice in blocks:
        if indices is None:
            lhs = matrix @ basis
            lhs[:, noise_slice] -= root
            lhs_blocks.append(lhs)
            rhs_blocks.append(condition.mean - matrix @ offset)
            sd_blocks.append(np.linalg.norm(lhs[:, :noise_size], axis=1))
    equations, noise_basis = np.vstack(lhs_blocks), np.eye(noise_size, basis.shape[1])
    if not (equation_count := len(equations)):
        return _Parameterization(offset, basis, np.zeros(noise_size), noise_basis, 0.0)

    sds = np.concatenate(sd_blocks)
    sds = np.where(sds > 0, sds, sds.max() or 1)
    orthogonal, upper = np.linalg.qr(np.hstack([equations, np.diag(_SLACK_SD * sds)]).T, mode="complete")
    range_basis, null_basis = orthogonal[:, :equation_count], orthogonal[:, equation_count:]
    particular = range_basis @ linalg.solve_triangular(
        upper[:equation_count], np.concatenate(rhs_blocks), trans="T"
    )
    basis = np.pad(basis, ((0, 0), (0, equation_count)))
    noise_basis = linalg.block_diag(noise_basis, np.eye(equation_count))
    log_jacobian = -np.log(np.abs(np.diagonal(upper))).sum() - 0.5 * equation_count * LOG_2PI
    return _Parameterization(
        offset + basis @ particular,
        basis @ null_basis,
        noise_basis @ particular,
        noise_basis @ null_basis,
        log_jacobian,
    )


class NoncenteredGaussian(WhitenedGaussian):
    """Writes the conditioned unknowns as affine functions of u, and solves for u and the other unknowns."""

    method = "dense, from the covariance's root"

    def __init__(self, solver: CovarianceSolver, values: SystemValues) -> None:
        structure, root = solver.structure, solver.structure.root
        self._inverse_permutation = structure.inverse_permutation
        self._parameterization = _parameterize_conditions(structure, values.conditions)
        offset, basis, noise_offset, noise_basis, log_jacobian = self._parameterization
        rows_on_basis, basis_size = structure.rows_on_conditioned @ basis, basis.shape[1]
        if solver.is_inner_dense:
            zeros = np.zeros((len(noise_basis), structure.other_size))
            matrix = np.block([[rows_on_basis, structure.dense_rows_on_others], [noise_basis, zeros]])
        else:
            matrix = sparse.block_array(
                [
                    [sparse.csr_array(rows_on_basis), structure.rows_on_others],
                    [sparse.csr_array(noise_basis), None],
                ],
                format="csr",
            )
        groups = np.append(root.groups, np.full(len(noise_basis), root.group_count))
        constraints = None
        if constraint_count := structure.other_constraints.shape[0]:
            padding = sparse.csr_array((constraint_count, basis_size))
            constraints = sparse.hstack([padding, structure.other_constraints], format="csr")
        inner_solver = solver.build_inner_solver(
            PrecisionRoot(matrix, groups, root.group_count + 1),
            constraints,
            structure.other_pivot_indices + basis_size,
        )
        targets = np.append(values.targets - structure.rows_on_conditioned @ offset, -noise_offset)
        self._inner = inner_solver.factorize_whitened(SystemValues(np.append(values.weights, 1), targets))
        self.noise_size, self.log_jacobian = self._inner.noise_size, self._inner.log_jacobian + log_jacobian

    def _apply_basis(self, y: np.ndarray) -> np.ndarray:
        basis = self._parameterization.basis
        return np.concatenate([basis @ y[: basis.shape[1]], y[basis.shape[1] :]])[self._inverse_permutation]

    @cached_property
    def mean(self) -> np.ndarray:
        offset = self._parameterization.offset
        padded_offset = np.pad(offset, (0, len(self._inverse_permutation) - len(offset)))
        return self._apply_basis(self._inner.mean) + padded_offset[self._inverse_permutation]

    @property
    def squared_residual_norm(self) -> float:
        return self._inner.squared_residual_norm

    def transform_noise(self, z: np.ndarray) -> np.ndarray:
        return self._apply_basis(self._inner.transform_noise(z))

    def to_jax_function(self) -> Partial:
        offset, basis, noise_offset, noise_basis, _ = self._parameterization
        is_identity = (
            noise_basis.shape[0] == noise_basis.shape[1]
            and not noise_offset.any()
            and (np.diagonal(noise_basis) == 1).all()
        )
        noise_map = None if is_identity else (noise_basis, noise_offset)
        return Partial(
            _draw_noncentered,
            self._inner.to_jax_function(),
            basis,
            offset,
            noise_map,
            self._inverse_permutation,
        )


def _draw_noncentered(
    inner: Partial,
    basis: jax.Array,
    offset: jax.Array,
    noise_map: tuple[jax.Array, jax.Array] | None,
    inverse_permutation: jax.Array,
    z: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    inner_sample, auxiliary = inner(z)
    y, others = inner_sample[: basis.shape[1]], inner_sample[basis.shape[1] :]
    u = y if noise_map is None else noise_map[0] @ y + noise_map[1]
    return jnp.concatenate([offset + basis @ y, others])[inverse_permutation], jnp.concatenate([auxiliary, u])


class DataSpaceGaussian(GaussianFactor):
    """Integrates out the conditioned unknowns, and factorizes the covariance of the coupled rows.

    This is Gaussian process regression (Rasmussen and Williams, 2006), with draws by Matheron's rule.
    """

    method = "dense, in the space of the data"

    def __init__(self, solver: CovarianceSolver, values: SystemValues) -> None:
        structure, (weights, targets, conditions, _) = solver.structure, values
        self._structure, self._conditions = structure, conditions
        scales, is_coupled = np.sqrt(weights)[structure.root.groups], structure.is_coupled
        blocks, other_rows = structure.coupled_blocks, structure.dense_rows_on_others
        self._scales = scales[is_coupled]
        self._cross_covariances = [
            condition.variance * (block @ condition.covariance.matrix)
            for block, condition in zip(blocks, conditions, strict=True)
        ]
        signal = sum(block @ cross.T for block, cross in zip(blocks, self._cross_covariances, strict=True))
        signal = signal * np.outer(self._scales, self._scales)
        if not np.trace(signal) < _MAX_SIGNAL_TO_NOISE:
            raise FactorError(f"the signal-to-noise ratio is above {_MAX_SIGNAL_TO_NOISE:g}")
        self._factor = factorize_cholesky(signal + np.eye(len(signal)))
        prior_mean = sum(block @ condition.mean for block, condition in zip(blocks, conditions, strict=True))
        self._residuals = self._factor.solve_lower(self._scales * (targets[is_coupled] - prior_mean))
        self._whitened_other_rows = self._factor.solve_lower(self._scales[:, None] * other_rows[is_coupled])
        self._log_constant = 0.5 * (structure.conditioned_size * LOG_2PI - self._factor.log_determinant)
        uncoupled_targets = (scales * targets)[~is_coupled]
        self._others: GaussianFactor | None = None
        if structure.other_size:
            matrix = np.vstack(
                [self._whitened_other_rows, scales[~is_coupled, None] * other_rows[~is_coupled]]
            )
            root = PrecisionRoot(matrix, np.zeros(len(matrix), int), 1)
            inner_solver = solver.build_inner_solver(
                root, structure.other_constraints, structure.other_pivot_indices
            )
            self._others = inner_solver.factorize(
                SystemValues(np.ones(1), np.append(self._residuals, uncoupled_targets))
            )
        else:
            self._log_constant -= 0.5 * (self._residuals @ self._residuals + (uncoupled_targets**2).sum())
        self.noise_size = structure.root.size + len(signal)

    @property
    def log_normalizer(self) -> float:
        return self._log_constant + (0 if self._others is None else self._others.log_normalizer)

    def _apply_kriging_update(
        self, prior_values: Sequence[np.ndarray], others: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        """All unknowns, from each condition's ``prior_values`` and the whitened ``residuals`` of the rows."""
        structure = self._structure
        coefficients = (
            self._factor.solve_upper(residuals - self._whitened_other_rows @ others).T * self._scales
        ).T
        conditioned = np.empty((structure.conditioned_size, *others.shape[1:]))
        for indices, prior, cross in zip(
            structure.selections, prior_values, self._cross_covariances, strict=True
        ):
            conditioned[indices] = prior + cross.T @ coefficients
        return np.concatenate([conditioned, others])[structure.inverse_permutation]

    @cached_property
    def mean(self) -> np.ndarray:
        others = np.zeros(0) if self._others is None else self._others.mean
        return self._apply_kriging_update(
            [condition.mean for condition in self._conditions], others, self._residuals
        )

    def transform_noise(self, z: np.ndarray) -> np.ndarray:
        structure = self._structure
        prior_noise, other_noise, row_noise = np.split(z, [structure.conditioned_size, structure.root.size])
        prior_draws = []
        for condition, indices in zip(self._conditions, structure.selections, strict=True):
            root = condition.covariance.low_rank_root
            prior_draws.append(np.sqrt(condition.variance) * root @ prior_noise[indices][: root.shape[1]])
        predictions = sum(
            block @ draw for block, draw in zip(structure.coupled_blocks, prior_draws, strict=True)
        )
        residuals = self._factor.solve_lower(row_noise - (np.transpose(predictions) * self._scales).T)
        others = other_noise if self._others is None else self._others.transform_noise(other_noise)
        return self._apply_kriging_update(prior_draws, others, residuals)

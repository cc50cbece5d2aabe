"""Gaussian terms stacked into one weighted least-squares system, and its factorization."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.linalg.factor import Factorizer, PrecisionRoot
from concept_bayes.linalg.gaussian import GaussianFactor, WhitenedGaussian
from concept_bayes.linalg.kronecker import KroneckerSolver, KroneckerStructure
from concept_bayes.linalg.null_space import intersect_null_space, select_pivots
from concept_bayes.linalg.operators import Matrix, build_diagonal
from concept_bayes.linalg.select import (
    SMALL_SYSTEM_MAX_UNKNOWNS,
    build_kronecker_solver,
    build_slice_factorizer,
    build_solver,
    find_dense_rows,
    specialize_solver,
)
from concept_bayes.linalg.solver import GaussianSolver, KroneckerValues, SolverName, SystemValues
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.term_values import NO_TERM_VALUES, UNIT_SCALAR_INDEX, TermValues
from concept_bayes.lowering.terms import (
    LoweredCovarianceTerm,
    LoweredTerm,
    intersect_term_null_spaces,
    select_active_terms,
    select_covariance_terms,
    select_quadratic_terms,
)
from concept_bayes.model.term import Innovations

# Up to this size, rebuilding sparse matrices at each θ costs far more than a dense factorization.
_MAX_DENSE_REBUILD_COLUMNS = 256
_MAX_DENSE_REBUILD_ROWS = 8 * _MAX_DENSE_REBUILD_COLUMNS

_MAX_CACHED_SOLVERS = 64  # one for each set of active covariance terms, of which ORs can make very many
_FIXED_MULTIPLICITY = -1  # the multiplicity index of the rows whose multiplicity is part of the matrix


@dataclass(frozen=True, eq=False)
class PseudoObservations:
    """Gaussian sites: the rows of ½‖matrix @ x − targets‖², which approximates a non-quadratic energy."""

    matrix: sparse.csr_array
    targets: np.ndarray


class _SeparatedProduct(NamedTuple):
    """A Kronecker product that `KroneckerSolver` takes by its factors, and the assembly of the other terms."""

    term: LoweredTerm
    remainder: Assembly
    solver: KroneckerSolver


class Assembly:
    """The Gaussian exp(−β Σ multiplicity · d²/2) of some terms, in the square-root form ‖√w (Wx − b)‖².

    Rows with the same scalar weight and the same variable multiplicity form a *group*. A new θ or configuration
    usually changes only the groups' weights w, so the solver's symbolic analysis is done once.

    Parameters
    ----------
    layout : FieldLayout
        The unknowns.
    terms : sequence of LoweredTerm
        The terms. Those of multiplicity zero are dropped.
    multiplicities : numpy.ndarray
        As `ModelIR.compute_multiplicities` returns them. NaN marks the entries that each call supplies.
    constraints : scipy.sparse.csr_array
        The matrix C of Cx = 0.
    columns : numpy.ndarray, optional
        The sorted indices of the unknowns to solve for; the others are fixed at zero. By default all.
    pseudo_observations : PseudoObservations, optional
        Further rows, of weight β.
    solver : str, optional
        Forces a backend of `build_solver`. By default the structure of the rows selects one.

    Attributes
    ----------
    row_groups : numpy.ndarray
        The group of each row.
    group_scalar_indices, group_multiplicity_indices : numpy.ndarray
        For each group, its index in `TermValues.scalars`, and in the multiplicities (−1 if that is fixed).
    has_constant_rows : bool
        Whether W is the same at all θ.
    """

    def __init__(
        self,
        layout: FieldLayout,
        terms: Sequence[LoweredTerm],
        multiplicities: np.ndarray,
        constraints: sparse.csr_array,
        columns: np.ndarray | None = None,
        pseudo_observations: PseudoObservations | None = None,
        solver: SolverName | None = None,
    ) -> None:
        self.layout, self.constraints, self.pseudo_observations = layout, constraints, pseudo_observations
        self.columns = np.arange(layout.size) if columns is None else columns
        self.terms = select_active_terms(terms, multiplicities)
        self.has_constant_rows = all(term.has_constant_rows for term in self.terms)
        self._multiplicities, self._solver_name = multiplicities, solver
        self._covariance_terms = select_covariance_terms(self.terms)
        self._blocks = [block for term in self.terms for block in term.blocks]

        # A fixed multiplicity scales the rows; a variable one is a factor of the group's weight.
        indices = np.array([block.multiplicity_index for block in self._blocks], int)
        is_variable = np.isnan(multiplicities[indices])
        self._row_multiplicities: list[float] = np.where(is_variable, 1.0, multiplicities[indices]).tolist()
        group_keys = [
            (block.multiplicity_index if is_variable[i] else _FIXED_MULTIPLICITY, block.scalar_index)
            for i, block in enumerate(self._blocks)
        ]
        row_counts = [block.row_count for block in self._blocks]
        self._row_slices = [slice(*bounds) for bounds in pairwise(np.cumsum([0, *row_counts]).tolist())]
        if pseudo_observations is not None:
            group_keys.append((_FIXED_MULTIPLICITY, UNIT_SCALAR_INDEX))
            row_counts.append(len(pseudo_observations.targets))
        groups = {key: group for group, key in enumerate(dict.fromkeys(group_keys))}
        self.row_groups = np.repeat([groups[key] for key in group_keys], row_counts).astype(int)
        self.group_multiplicity_indices, self.group_scalar_indices = (
            np.array(list(groups), int).reshape(-1, 2).T
        )

        self._pivot_indices: np.ndarray | None = None
        self._solvers: dict[tuple[LoweredCovarianceTerm, ...], GaussianSolver] = {}
        self._specialized_solver: GaussianSolver | None = None
        self._product: tuple[_SeparatedProduct | None] | None = (
            None  # the result of separate_product, once it is known
        )

    # The system

    def compute_weights(
        self, term_values: TermValues, beta: float, multiplicities: np.ndarray | None = None
    ) -> np.ndarray:
        """w, the weight of each group. Leading axes of ``term_values.scalars`` are a batch."""
        weights = beta * term_values.scalars[..., self.group_scalar_indices]
        if multiplicities is None:
            return weights
        return weights * np.append(multiplicities, 1)[self.group_multiplicity_indices]

    def build_matrix(self, term_values: TermValues) -> sparse.csr_array:
        """W, on all unknowns of the layout."""
        return self._constant_matrix if self.has_constant_rows else self._stack_rows(term_values)

    @cached_property
    def _constant_matrix(self) -> sparse.csr_array:
        return self._stack_rows(NO_TERM_VALUES)

    def _stack_rows(self, term_values: TermValues) -> sparse.csr_array:
        rows = [
            block.build_rows(term_values, multiplicity)
            for block, multiplicity in zip(self._blocks, self._row_multiplicities, strict=True)
        ]
        sites = self.pseudo_observations
        rows.append(sparse.csr_array((0, self.layout.size)) if sites is None else sites.matrix)
        return sparse.vstack(rows, format="csr")

    def _stack_dense_rows(self, term_values: TermValues) -> np.ndarray:
        rows = [
            block.build_dense_rows(term_values, multiplicity)
            for block, multiplicity in zip(self._blocks, self._row_multiplicities, strict=True)
        ]
        sites = self.pseudo_observations
        return np.vstack(rows if sites is None else [*rows, sites.matrix.toarray()])

    @cached_property
    def _parametric_target_blocks(self) -> list[int]:
        return [index for index, block in enumerate(self._blocks) if not block.has_constant_targets]

    @cached_property
    def _constant_targets(self) -> np.ndarray:
        """b, with zeros for the blocks whose targets depend on θ."""
        targets = [
            block.compute_targets(NO_TERM_VALUES, multiplicity)
            if block.has_constant_targets
            else np.zeros(block.row_count)
            for block, multiplicity in zip(self._blocks, self._row_multiplicities, strict=True)
        ]
        sites = self.pseudo_observations
        return np.concatenate([*targets, np.zeros(0) if sites is None else sites.targets])

    def compute_targets(self, term_values: TermValues) -> np.ndarray:
        """b. If it is constant, every call returns the same array, which callers must not modify."""
        targets = self._constant_targets.copy() if self._parametric_target_blocks else self._constant_targets
        for index in self._parametric_target_blocks:
            block, multiplicity = self._blocks[index], self._row_multiplicities[index]
            targets[self._row_slices[index]] = block.compute_targets(term_values, multiplicity)
        return targets

    def build_weighted_rows(
        self, term_values: TermValues, beta: float, multiplicities: np.ndarray | None = None
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """√w W and √w b."""
        scales = np.sqrt(self.compute_weights(term_values, beta, multiplicities))[self.row_groups]
        matrix = sparse.csr_array(build_diagonal(scales) @ self.build_matrix(term_values))
        return matrix, scales * self.compute_targets(term_values)

    # Its factorization

    def build_gaussian(
        self, term_values: TermValues, beta: float, multiplicities: np.ndarray | None = None
    ) -> GaussianFactor:
        """Factor the Gaussian over the unknowns `columns`. Raises `FactorError` if no method is accurate.

        Parameters
        ----------
        term_values : TermValues
            The values at θ. If `supports_batching`, they may have a leading axis.
        beta : float
            The inverse temperature.
        multiplicities : numpy.ndarray, optional
            The multiplicities of the configuration. Required if the constructor's contain NaN.
        """
        if (product := self.separate_product(term_values)) is not None:
            return product.solver.factorize(
                self._compute_product_values(product, term_values, beta, multiplicities)
            )
        solver = self.get_solver(term_values, multiplicities)
        return solver.factorize(self._compute_system_values(term_values, beta, multiplicities))

    def build_whitened_gaussian(
        self, term_values: TermValues, beta: float, multiplicities: np.ndarray | None = None
    ) -> WhitenedGaussian:
        """`build_gaussian`, by a method whose standard normal noise can serve as a sampler's coordinates."""
        product = self.separate_product(term_values)
        if product is not None and not self._has_sparse_alternative(product.term):
            values = self._compute_product_values(product, term_values, beta, multiplicities)
            return product.solver.factorize_whitened(values)
        solver = self._specialized_solver or self._get_general_solver(term_values, multiplicities)
        return solver.factorize_whitened(self._compute_system_values(term_values, beta, multiplicities))

    def get_solver(self, term_values: TermValues, multiplicities: np.ndarray | None = None) -> GaussianSolver:
        """The solver that `build_gaussian` uses, with its ``name`` and ``reason``; cached if W is constant."""
        if (product := self.separate_product(term_values)) is not None:
            return product.solver
        return self._specialized_solver or self._get_general_solver(term_values, multiplicities)

    def prepare_diagonalization(self, term_values: TermValues, beta: float) -> None:
        """Diagonalize the system where that is possible and pays over thousands of calls near ``term_values``."""
        has_learned_weight = self.group_scalar_indices.any()
        has_fixed_multiplicities = (self.group_multiplicity_indices == _FIXED_MULTIPLICITY).all()
        if (
            self.has_constant_rows
            and has_learned_weight
            and has_fixed_multiplicities
            and not self._covariance_terms
            and self.separate_product(term_values) is None
        ):
            self._specialized_solver = specialize_solver(
                self._get_general_solver(term_values, self._multiplicities),
                self._compute_system_values(term_values, beta, None),
                solver=self._solver_name,
            )

    @property
    def supports_batching(self) -> bool:
        """Whether `prepare_diagonalization` found a solver that factors a batch of weights at once."""
        return self._specialized_solver is not None and self._specialized_solver.supports_batching

    def _compute_system_values(
        self, term_values: TermValues, beta: float, multiplicities: np.ndarray | None
    ) -> SystemValues:
        counts = self._multiplicities if multiplicities is None else multiplicities
        conditions = tuple(
            term.build_condition(term_values, beta * counts[term.multiplicity_index])
            for term in self._covariance_terms
            if counts[term.multiplicity_index]
        )
        weights = self.compute_weights(term_values, beta, multiplicities)
        return SystemValues(weights, self.compute_targets(term_values), conditions)

    def _get_general_solver(
        self, term_values: TermValues, multiplicities: np.ndarray | None
    ) -> GaussianSolver:
        multiplicities = self._multiplicities if multiplicities is None else multiplicities
        covariance_terms = tuple(
            term for term in self._covariance_terms if multiplicities[term.multiplicity_index]
        )
        if (solver := self._solvers.get(covariance_terms)) is not None:
            return solver
        if self._pivot_indices is None:
            self._pivot_indices = self._find_pivot_indices(term_values, multiplicities)
        is_small = (
            self.layout.size <= _MAX_DENSE_REBUILD_COLUMNS and len(self.row_groups) <= _MAX_DENSE_REBUILD_ROWS
        )
        is_dense = (
            is_small
            and not (self.has_constant_rows or covariance_terms)
            and self._solver_name in (None, "dense")
        )
        matrix = self._stack_dense_rows(term_values) if is_dense else self.build_matrix(term_values)
        solver = build_solver(
            PrecisionRoot(self._select_columns(matrix), self.row_groups, len(self.group_scalar_indices)),
            self._select_columns(self.constraints),
            self._pivot_indices,
            [self._select_columns(term.affine.evaluate_matrix(term_values)) for term in covariance_terms],
            solver=self._solver_name,
        )
        if self.has_constant_rows and len(self._solvers) < _MAX_CACHED_SOLVERS:
            self._solvers[covariance_terms] = solver
        return solver

    # A Kronecker product, by its factors

    def separate_product(self, term_values: TermValues) -> _SeparatedProduct | None:
        """The largest Kronecker product that its own solver applies to, and is fastest for."""
        if self._product is not None:
            return self._product[0]
        product = None
        if (term := self._separable_term) is not None:
            others = [other for other in self.terms if other is not term]
            sites = self.pseudo_observations
            remainder = Assembly(
                self.layout, others, self._multiplicities, self.constraints, self.columns, sites
            )
            solver = self._build_product_solver(term, remainder, term_values)
            product = None if solver is None else _SeparatedProduct(term, remainder, solver)
        if product is None or product.remainder.has_constant_rows:
            self._product = (product,)
        return product

    @cached_property
    def _separable_term(self) -> LoweredTerm | None:
        candidates = []
        for term in self.terms if self._solver_name in (None, "kronecker") else ():
            if (factors := term.factors) is None or factors.nodes is None:
                continue
            conditions = [other for other in self._covariance_terms if other is not term]
            shared_columns = [self.constraints.indices, *(other.affine.columns for other in conditions)]
            if (
                isinstance(factors.axis, Innovations)
                and factors.slice_term.has_constant_rows
                and all(each.rank == each.affine.size for each in select_quadratic_terms([term]))
                and not np.isnan(
                    self._multiplicities[[t.multiplicity_index for t in (term, *conditions)]]
                ).any()
                and np.isin(factors.nodes, self.columns).all()
                and not np.isin(factors.nodes, np.concatenate(shared_columns)).any()
            ):
                candidates.append(term)
        return max(
            candidates, key=lambda term: (term in self._covariance_terms, term.affine.size), default=None
        )

    def _has_sparse_alternative(self, term: LoweredTerm) -> bool:
        """Whether the general solver has a sparse pattern for ``term`` that it analyzes only once."""
        return term.has_constant_rows and term not in self._covariance_terms and self._solver_name is None

    def _build_product_solver(
        self, term: LoweredTerm, remainder: Assembly, term_values: TermValues
    ) -> KroneckerSolver | None:
        factors, is_sparse = term.factors, self._has_sparse_alternative(term)
        assert factors is not None and factors.nodes is not None and isinstance(factors.axis, Innovations)
        if is_sparse and (
            self.pseudo_observations is not None or len(self.columns) <= SMALL_SYSTEM_MAX_UNKNOWNS
        ):
            return None
        matrix = self._select_columns(remainder.build_matrix(term_values))
        has_constraints = self.constraints.shape[0] > 0
        structure = KroneckerStructure(
            PrecisionRoot(matrix, remainder.row_groups, len(remainder.group_scalar_indices)),
            sparse.csr_array(self._select_columns(self.constraints)),
            self._find_pivot_indices(term_values, self._multiplicities)
            if has_constraints
            else np.zeros(0, int),
            [
                sparse.csr_array(self._select_columns(other.affine.evaluate_matrix(term_values)))
                for other in select_covariance_terms(remainder.terms)
            ],
            np.searchsorted(self.columns, factors.nodes),
        )
        is_required = term in self._covariance_terms or self._solver_name is not None
        alternative: Literal["sparse", "rebuilt", "none"] = (
            "none" if is_required else "sparse" if is_sparse else "rebuilt"
        )
        return build_kronecker_solver(structure, factors.axis.coefficients.shape[1], alternative)

    @cached_property
    def _slice_factorizer(self) -> tuple[Assembly, Factorizer]:
        """The assembly of a slice of `_separable_term`, if that is quadratic, and the factorization of its weights."""
        factors = None if self._separable_term is None else self._separable_term.factors
        assert factors is not None
        layout = factors.slice_layout
        assembly = Assembly(layout, [factors.slice_term], self._multiplicities, layout.constraints)
        matrix = assembly.build_matrix(NO_TERM_VALUES)
        root = PrecisionRoot(matrix, assembly.row_groups, len(assembly.group_scalar_indices))
        return assembly, build_slice_factorizer(root)

    def _compute_product_values(
        self,
        product: _SeparatedProduct,
        term_values: TermValues,
        beta: float,
        multiplicities: np.ndarray | None,
    ) -> SystemValues:
        factors = product.term.factors
        assert factors is not None
        coefficients, precisions = factors.evaluate_innovations(term_values)
        mean = factors.affine.evaluate_target(term_values)
        if isinstance(factors.slice_term, LoweredCovarianceTerm):
            exponent = beta * self._multiplicities[product.term.multiplicity_index]
            _, covariance, variance = factors.slice_term.build_condition(term_values, exponent)
            prior = KroneckerValues(mean, coefficients, precisions / variance, covariance)
        else:
            assembly, factorize_slice = self._slice_factorizer
            factor = factorize_slice(assembly.compute_weights(term_values, beta))
            prior = KroneckerValues(mean, coefficients, precisions, factor)
        values = product.remainder._compute_system_values(term_values, beta, multiplicities)  # noqa: SLF001
        return values._replace(product=prior)

    def _select_columns(self, matrix: Matrix) -> Matrix:
        return matrix if len(self.columns) == self.layout.size else matrix[:, self.columns]

    def _find_pivot_indices(self, term_values: TermValues, multiplicities: np.ndarray) -> np.ndarray:
        """Pivots, as indices of `columns`, of the directions that only constraints and dense rows determine.

        The solvers factor the sparse rows alone, which must be nonsingular once these unknowns are removed.
        """
        matrix = self.build_matrix(term_values)
        is_dense_row = find_dense_rows(self._select_columns(matrix))
        if not (is_dense_row.any() or self.constraints.shape[0]):
            return np.zeros(0, int)
        # A term with only sparse rows has its declared null space. Of any other, the sparse rows are tested.
        sparse_terms, is_tested_row, row_slices = [], ~is_dense_row, iter(self._row_slices)
        for term in self.terms:
            term_slices = [next(row_slices) for _ in term.blocks]
            has_dense_rows = any(is_dense_row[rows].any() for rows in term_slices)
            is_active = bool(multiplicities[term.multiplicity_index])
            if is_active and not has_dense_rows:
                sparse_terms.append(term)
            for rows in term_slices:
                is_tested_row[rows] &= is_active and has_dense_rows
        basis = sparse.csr_array(build_selection_matrix(self.columns, self.layout.size).T)
        basis = intersect_term_null_spaces(basis, sparse_terms, term_values)
        basis = intersect_null_space(basis, matrix[is_tested_row], None)
        return np.searchsorted(self.columns, select_pivots(basis)[0])

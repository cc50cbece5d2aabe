"""The posterior as a JAX function of θ and of the coefficients c of the prior's blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import sparse

from concept_bayes.approximation.energy_inputs import split_energy
from concept_bayes.linalg.axis_maps import bases_to_jax_function
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.null_space import intersect_null_space
from concept_bayes.linalg.operators import build_identity, matrix_to_jax_function
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.normalizer import ClosedFormNormalizer, DataNormalizer, PriorNormalizer
from concept_bayes.lowering.term_values import TermValues
from concept_bayes.lowering.terms import LoweredTerm, intersect_term_null_spaces, select_quadratic_terms
from concept_bayes.model.field import LinearExpr
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.transport.blocks import PriorBlock, TransportError

_MAX_CONSTRAINT_ENTRIES = 2**24  # of the dense rows that project the coefficients of one block
_NEGLIGIBLE_ENTRY = 1e-9  # relative size of the entries of a constraint that are rounding error


class _Projection(NamedTuple):
    """Moves coefficients onto ``rows @ c + offsets = 0``.

    With ``directions``, it moves along them, where the prior is flat or approximate; the violations then get a
    standard normal pseudo-prior. Without, it conditions the proper prior by kriging (Rue and Held, 2005).
    """

    rows: jax.Array | np.ndarray
    offsets: jax.Array | np.ndarray
    directions: jax.Array | np.ndarray | None

    def apply(self, coefficients: jax.Array, precisions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The projected coefficients, and the violations that need a pseudo-prior."""
        violations = jnp.matmul(self.rows, coefficients) + self.offsets
        if self.directions is not None:
            return coefficients - violations @ self.directions, violations
        covariances = self.rows / jnp.where(precisions > 0, precisions, jnp.inf)
        gram = covariances @ self.rows.T
        multipliers = violations / gram[0] if len(gram) == 1 else jnp.linalg.solve(gram, violations)
        return coefficients - multipliers @ covariances, violations[:0]


class _TracedBlock(NamedTuple):
    """A `PriorBlock` as a pytree. ``columns`` are static bounds if they are contiguous."""

    columns: Static[tuple[int, int]] | np.ndarray
    size: Static[int]
    apply_basis: Partial
    compute_precisions: Partial
    origin: np.ndarray
    compute_residual: Partial | None
    projection: _Projection | None


class CoefficientModel(NamedTuple):
    """A model without ORs, as functions of θ and c. A pytree. Use `build_coefficient_model`.

    Up to a constant, minus the log posterior is ½ Σ (p c² − log p) over the coefficients that ``is_exact`` marks,
    for their precisions p(θ), plus `compute_remainder`.
    """

    evaluate_theta: Partial
    blocks: list[_TracedBlock]
    is_exact: np.ndarray
    unknown_count: Static[int]
    unstack_fields: Partial
    compute_energy: Partial
    multiplicities: np.ndarray
    data_normalizer: DataNormalizer
    prior_normalizer: ClosedFormNormalizer | None
    beta: float

    def compute_precisions(self, values: TermValues[jax.Array]) -> jax.Array:
        return self.beta * jnp.concatenate([block.compute_precisions(values) for block in self.blocks])

    def compute_unknowns(
        self, coefficients: jax.Array, precisions: jax.Array, values: TermValues[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The unknowns x, and the violations of the constraints that have a pseudo-prior."""
        size = self.unknown_count.value
        x, all_violations, start = jnp.zeros(size), [jnp.zeros(0)], 0
        for columns, block_size, apply_basis, _, origin, compute_residual, projection in self.blocks:
            stop = start + block_size.value
            block_coefficients = coefficients[start:stop]
            if projection is not None:
                block_coefficients, violations = projection.apply(block_coefficients, precisions[start:stop])
                all_violations.append(violations)
            block_values, start = origin + apply_basis(values.params, block_coefficients), stop
            if compute_residual is not None:
                block_values -= compute_residual({**values.params, **self.unstack_fields(x)}).ravel()
            if isinstance(columns, Static):
                x += jnp.pad(block_values, (columns.value[0], size - columns.value[1]))
            else:
                x = x.at[columns].add(block_values, unique_indices=True, mode="promise_in_bounds")
        return x, jnp.concatenate(all_violations)

    def compute_remainder(
        self, x: jax.Array, violations: jax.Array, values: TermValues[jax.Array]
    ) -> jax.Array:
        """The energy and the normalizers of all terms but the exact blocks, without the prior of θ."""
        energy = self.compute_energy(x, values, self.multiplicities) - self.data_normalizer.evaluate(values)
        normalizer = 0 if self.prior_normalizer is None else self.prior_normalizer.evaluate(values.scalars)
        return self.beta * energy + 0.5 * violations @ violations + normalizer


def build_coefficient_model(
    ir: ModelIR, blocks: list[PriorBlock], constraints: sparse.csr_array, beta: float
) -> CoefficientModel:
    """Raises `TransportError` if a constraint or the prior's normalizer has no traceable form."""
    approximate_terms = [term for block in blocks if block.basis.is_flat is None for term in block.terms]
    for term in (term for block in blocks for term in block.terms if term not in ir.normalized_prior_terms):
        if term.array_indices or any(term.scalar_indices):
            raise TransportError("a learned prior shares its field with a distance() or a fuzzy OR")
    entry_counts = np.diff(constraints.indptr)
    block_rows = [
        (entry_counts > 0) & (np.diff(constraints[:, block.columns].indptr) == entry_counts)
        for block in blocks
    ]
    if not np.array_equal(np.any(block_rows, 0), entry_counts > 0):
        raise TransportError("a constraint couples unknowns that have separate priors")
    is_exact = [
        np.zeros(block.basis.size, bool) if block.basis.is_flat is None else ~block.basis.is_flat
        for block in blocks
    ]
    return CoefficientModel(
        ir.build_theta_function(_find_read_terms(ir, blocks)),
        [_trace_block(block, constraints[rows]) for block, rows in zip(blocks, block_rows, strict=True)],
        np.concatenate(is_exact),
        Static(ir.layout.size),
        ir.layout.build_unstack_function(),
        ir.build_energy_function([*approximate_terms, *ir.conjugate_terms]),
        ir.fixed_multiplicities,
        ir.data_normalizer,
        _build_normalizer(ir, approximate_terms, beta),
        beta,
    )


def _find_read_terms(ir: ModelIR, blocks: list[PriorBlock]) -> list[LoweredTerm]:
    """The terms whose `TermValues` are read: all but those that a spectral form replaces."""
    return [
        *ir.conjugate_terms,
        *(term for block in blocks if block.description is None for term in block.terms),
    ]


def is_theta_coupled(ir: ModelIR, blocks: list[PriorBlock]) -> bool:
    """Whether θ enters the data's energy, or the map from the coefficients to the unknowns."""
    terms = [
        *ir.conjugate_terms,
        *(term for block in blocks if block.basis.is_flat is None for term in block.terms),
    ]
    return bool(
        ir.nonquadratic_energy.params
        or any(term.array_indices for term in terms)
        or any(any(term.scalar_indices) for term in ir.conjugate_terms)
        or any(block.basis.is_parametric for block in blocks)
        or any(block.residual is not None and block.residual.params for block in blocks)
    )


def _build_normalizer(ir: ModelIR, terms: list[LoweredTerm], beta: float) -> ClosedFormNormalizer | None:
    if not any(term.array_indices or any(term.scalar_indices) for term in terms):
        return None
    values, columns = (
        ir.compute_generic_values(),
        np.unique(np.concatenate([t.affine.columns for t in terms])),
    )
    null_basis = intersect_term_null_spaces(build_identity(ir.layout.size)[:, columns], terms, values)
    null_basis = intersect_null_space(null_basis, ir.layout.select_constraints(columns), None)
    normalizer = PriorNormalizer(ir.layout, terms, ir.fixed_multiplicities, null_basis, values, beta)
    if not normalizer.is_closed_form:
        raise TransportError("the normalizer of a prior with several learned strengths needs a factorization")
    return normalizer.closed_form


def _trace_block(block: PriorBlock, constraints: sparse.csr_array) -> _TracedBlock:
    start, stop = int(block.columns[0]), int(block.columns[0]) + len(block.columns)
    is_contiguous = np.array_equal(block.columns, np.arange(start, stop))
    return _TracedBlock(
        Static((start, stop)) if is_contiguous else block.columns.astype(np.int32),
        Static(block.basis.size),
        bases_to_jax_function(block.basis.axis_bases),
        block.basis.compute_precisions,
        block.origin,
        None if block.residual is None else block.residual.to_jax_function(),
        _build_projection(block, constraints[:, block.columns]) if constraints.shape[0] else None,
    )


def _build_projection(block: PriorBlock, constraints: sparse.csr_array) -> _Projection | None:
    if block.residual is not None:
        raise TransportError(
            "a field has a zero sum and a template that depends on other unknowns or parameters"
        )
    if block.basis.is_parametric:
        raise TransportError("a field has a constraint and a basis that depends on a parameter")
    if constraints.shape[0] * block.basis.size > _MAX_CONSTRAINT_ENTRIES:
        raise TransportError(f"a field has {constraints.shape[0]:,} constraints")
    dense_constraints = constraints.toarray()
    dense_constraints /= np.linalg.norm(dense_constraints, axis=1, keepdims=True)
    rows = np.array([block.basis.apply_adjoint(row) for row in dense_constraints])
    rows[np.abs(rows) < _NEGLIGIBLE_ENTRY * max(1, np.abs(rows).max())] = 0
    offsets = dense_constraints @ block.origin
    if not rows.any() and block.basis.is_flat is None:  # The basis satisfies the constraints.
        return None
    free_rows = rows if block.basis.is_flat is None else rows * block.basis.is_flat
    if np.linalg.matrix_rank(free_rows if free_rows.any() else rows) < len(rows):
        raise TransportError("the constraints of a field act on both flat and proper directions of its prior")
    return _Projection(rows, offsets, np.linalg.pinv(free_rows).T if free_rows.any() else None)


class DataInputs(NamedTuple):
    """The values η through which the data read x, on which their energy is a sum, or nearly so. A pytree.

    For Gaussian data they are the standardized residuals. A nonlinear forward model is one input, as in the
    Gauss–Newton method.
    """

    gaussian_rows: list[tuple[Static, Partial, Partial]]
    other_inputs: list[Partial]
    compute_other_energy: Partial

    def compute_values(
        self, model: CoefficientModel, x: jax.Array, violations: jax.Array, values: TermValues[jax.Array]
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The inputs whose curvature is 1, and those of the non-quadratic energy."""
        variables, standardized = {**values.params, **model.unstack_fields(x)}, [violations]
        for indices, apply_root, compute_residual in self.gaussian_rows:
            scalar_index, row_weight_index = indices.value
            weights = 1 if row_weight_index is None else values.arrays[row_weight_index].ravel()
            rows = apply_root(compute_residual(variables).ravel())
            standardized.append(jnp.sqrt(model.beta * values.scalars[scalar_index] * weights) * rows)
        return jnp.concatenate(standardized), [function(variables).ravel() for function in self.other_inputs]


def build_data_inputs(ir: ModelIR) -> DataInputs:
    forward_models = [
        predictor
        for data in ir.nonconjugate_data
        if isinstance(data, Observation)
        for predictor in data.predictors
        if predictor.fields and not isinstance(predictor, LinearExpr)
    ]
    inputs, compute_energy = split_energy(ir.nonquadratic_energy, ir.layout, forward_models)
    gaussian_rows = [
        (
            Static((block.scalar_index, block.row_weight_index)),
            matrix_to_jax_function(block.root * np.sqrt(ir.fixed_multiplicities[block.multiplicity_index])),
            term.residual.to_jax_function(),
        )
        for term in select_quadratic_terms(ir.conjugate_terms)
        for block in term.blocks
    ]
    return DataInputs(gaussian_rows, [item.expression.to_jax_function() for item in inputs], compute_energy)

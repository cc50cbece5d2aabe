"""Quadratic terms as matrix-free rows, on the coefficients of a basis that nearly diagonalizes their precision."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from concept_bayes.linalg.bases import Basis, KroneckerBasis, TrigonometricBasis
from concept_bayes.linalg.cg import SubdomainPreconditioner
from concept_bayes.linalg.matrix_free import (
    BasisBlock,
    DiagonalRows,
    MappedRows,
    MatrixFreeRows,
    MatrixFreeSystem,
    compose_with_blocks,
)
from concept_bayes.linalg.operators import LinearMap, build_diagonal, find_selected_indices, is_identity
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.terms import LoweredTerm, select_active_terms
from concept_bayes.model.constraints import TableSum, find_axis_groups
from concept_bayes.model.field import Field

# The subdomain preconditioner covers the nodes whose smoothed data precision is below the first fraction of its
# mean. It is built only if enough nodes are below the second fraction, which marks the interior of a gap.
_SUBDOMAIN_PRECISION_FRACTION = 0.25
_GAP_PRECISION_FRACTION = 0.01
_MIN_GAP_NODES = 32
_MAX_STENCIL_SIZE = 32  # wider rows would fill in the subdomain's sparse factor
_NEGLIGIBLE_COEFFICIENT = 1e-11  # relative; a smaller one is the rounding error of a transform


class MatrixFreeAssembly:
    """The counterpart of `Assembly` for conjugate gradients: it never expands an operator to a matrix.

    Parameters
    ----------
    ir : ModelIR
        A Gaussian model whose terms are all quadratic, with constant rows and constant targets.
    multiplicities : numpy.ndarray
        Those of its configuration.

    Attributes
    ----------
    system : MatrixFreeSystem
        The rows, with one group for each scalar weight.
    group_scalar_indices : list of int
        The index of each group's weight in `TermValues.scalars`.
    """

    def __init__(self, ir: ModelIR, multiplicities: np.ndarray) -> None:
        self._ir, self._multiplicities = ir, multiplicities
        terms = select_active_terms(ir.gaussian_terms, multiplicities)
        self.group_scalar_indices = sorted({index for term in terms for index in term.scalar_indices})
        self._spectra = {term: term.compute_spectrum() for term in terms}
        basis_blocks = self._build_basis_blocks()
        rows = [block_rows for term in terms for block_rows in self._build_rows(term, basis_blocks)]
        constrained_indices = _find_constrained_coefficients(ir.constraints, basis_blocks)
        self.system = MatrixFreeSystem(
            basis_blocks, rows, len(self.group_scalar_indices), constrained_indices
        )

    def _build_basis_blocks(self) -> list[BasisBlock]:
        """The eigenbasis of each concept that pads its field, then a trigonometric basis for each other field."""
        layout = self._ir.layout
        bases: list[tuple[Basis, np.ndarray]] = []
        is_unassigned = np.ones(layout.size, bool)
        for term, spectrum in self._spectra.items():
            fields, linear_map = term.residual.fields.values(), term.affine.constant_map
            if spectrum is None or spectrum.build_axis_bases is None:
                continue
            if len(fields) < 2 or not linear_map.is_explicit or any(field.sum_to_zero for field in fields):
                continue
            columns = find_selected_indices(linear_map.matrix)
            node_count = sum(field.size for field in fields)
            if columns is not None and len(columns) == node_count and is_unassigned[columns].all():
                bases.append((KroneckerBasis(spectrum.build_axis_bases(), spectrum.basis_key), columns))
                is_unassigned[columns] = False
        bases += [
            (_build_trigonometric_basis(field), layout.get_columns(name))
            for name, field in layout.fields.items()
            if is_unassigned[layout.slices[name].start]
        ]
        offsets = np.cumsum([0, *(len(columns) for _, columns in bases)]).tolist()
        return [
            BasisBlock(basis, columns, slice(*bounds))
            for (basis, columns), bounds in zip(bases, pairwise(offsets), strict=True)
        ]

    def _build_rows(self, term: LoweredTerm, basis_blocks: list[BasisBlock]) -> Iterator[MatrixFreeRows]:
        """The rows of each of the term's roots: diagonal if its exact spectrum is in the block's own basis."""
        multiplicity, target = self._multiplicities[term.multiplicity_index], term.affine.constant_target
        summands = compose_with_blocks(basis_blocks, term.affine.constant_map)
        if not summands:
            zero_matrix = sparse.csr_array((len(target), len(basis_blocks[0].columns)))
            summands = [(basis_blocks[0], LinearMap.from_operator(zero_matrix))]
        (basis_block, outer_map), spectrum = summands[0], self._spectra[term]
        block_eigenvalues: Sequence[np.ndarray | None] = [None] * len(term.blocks)
        if (
            spectrum is not None
            and len(summands) == 1
            and outer_map.is_explicit
            and is_identity(outer_map.matrix)
        ):
            basis = basis_block.basis
            if basis.is_orthonormal if spectrum.build_axis_bases is None else spectrum.basis_key == basis.key:
                block_eigenvalues = term.compute_block_eigenvalues(spectrum, multiplicity)
        for block, eigenvalues in zip(term.blocks, block_eigenvalues, strict=True):
            group = self.group_scalar_indices.index(block.scalar_index)
            if eigenvalues is not None and spectrum is not None and spectrum.is_exact:
                scales = np.sqrt(eigenvalues)
                diagonal = scales if basis_block.multiplier is None else scales * basis_block.multiplier
                targets = scales * basis_block.basis.dual.apply_adjoint(target)
                yield DiagonalRows(group, basis_block.coefficient_slice, diagonal, targets)
            else:
                root = block.root * np.sqrt(multiplicity)
                root_map = LinearMap.from_operator(root)
                root_summands = [
                    (summand_block, root_map @ linear_map) for summand_block, linear_map in summands
                ]
                yield MappedRows(group, root_summands, root @ target, eigenvalues)

    @cached_property
    def pointwise_rows(self) -> list[MappedRows]:
        """The data that observe single nodes of an unconstrained field, with a learned noise level."""
        system, data_block_count = self.system, sum(len(term.blocks) for term in self._ir.conjugate_terms)
        return [
            rows
            for rows in system.rows[len(system.rows) - data_block_count :]
            if isinstance(rows, MappedRows)
            and self.group_scalar_indices[rows.group]
            and isinstance(rows.gram, np.ndarray)
            and (block := rows.summands[0][0]).multiplier is None
            and block.basis.is_orthonormal
            and not any(
                block.coefficient_slice.start <= index < block.coefficient_slice.stop
                for index in system.constrained_indices
            )
        ]

    def build_preconditioner(self, weights: np.ndarray) -> SubdomainPreconditioner | None:
        """A direct solve on the gaps in the data, with the sparse prior terms and the data's lumped precision."""
        layout = self._ir.layout
        data_precision = np.zeros(layout.size)
        for term, root in self._iterate_weighted_roots(self._ir.conjugate_terms, weights):
            linear_map = LinearMap.from_operator(root) @ term.affine.constant_map
            for name in term.residual.fields:
                indicator, field_slice = np.zeros(layout.size), layout.slices[name]
                indicator[field_slice] = 1
                data_precision[field_slice] += np.abs(
                    linear_map.apply_adjoint(linear_map.apply(indicator))[field_slice]
                )
        fractions = np.ones(layout.size)
        for block in self.system.blocks:
            if block.basis.key is not None and (block_precision := data_precision[block.columns]).any():
                fractions[block.columns] = block.basis.smooth_values(block_precision) / block_precision.mean()
        if (fractions < _GAP_PRECISION_FRACTION).sum() < _MIN_GAP_NODES:
            return None
        columns = np.flatnonzero(fractions < _SUBDOMAIN_PRECISION_FRACTION)
        roots = [
            root @ term.affine.constant_map.matrix[:, columns]
            for term, root in self._iterate_weighted_roots(self._ir.prior_terms, weights)
            if term.affine.constant_map.is_explicit
        ]
        roots = [root for root in roots if np.diff(root.indptr).max(initial=0) <= _MAX_STENCIL_SIZE]
        precision = sum((root.T @ root for root in roots), build_diagonal(data_precision[columns]))
        if not (roots and precision.diagonal().all()):
            return None
        return SubdomainPreconditioner(self.system, columns, precision)

    def _iterate_weighted_roots(
        self, terms: Sequence[LoweredTerm], weights: np.ndarray
    ) -> Iterator[tuple[LoweredTerm, sparse.csr_array]]:
        for term in select_active_terms(terms, self._multiplicities):
            for block in term.blocks:
                weight = weights[self.group_scalar_indices.index(block.scalar_index)]
                yield term, block.root * np.sqrt(self._multiplicities[term.multiplicity_index] * weight)


def has_diagonal_constraints(layout: FieldLayout) -> bool:
    """Whether the constraints set some coefficients of the fields' trigonometric bases to zero."""
    return not layout.equalities and all(map(_has_diagonal_zero_sums, layout.fields.values()))


def _has_diagonal_zero_sums(field: Field) -> bool:
    domain, zero_sums = field.domain, field.sum_to_zero
    if isinstance(zero_sums, bool):
        return not zero_sums or bool(domain.axes) or not domain.find_components().any()
    return not isinstance(zero_sums, TableSum) and not any(
        find_axis_groups(domain, domain.dims.index(dim)).any() for dim in zero_sums
    )


def _build_trigonometric_basis(field: Field) -> TrigonometricBasis:
    """A basis that is trigonometric along each axis of numbers or dates, and along each that has zero sums."""
    domain, zero_sums = field.domain, field.sum_to_zero
    has_one_sum = zero_sums is True and not domain.find_components().any()
    summed_dims = zero_sums if isinstance(zero_sums, tuple) else domain.dims if has_one_sum else ()
    cosine_axes = {domain.dims.index(dim) for dim in summed_dims}
    cosine_axes |= {index for index, axis in enumerate(domain.axes) if not axis.is_label}
    periodic_axes = tuple(index for index, axis in enumerate(domain.axes) if axis.is_periodic)
    return TrigonometricBasis(
        field.shape, tuple(sorted(cosine_axes.difference(periodic_axes))), periodic_axes
    )


def _find_constrained_coefficients(
    constraints: sparse.csr_array, basis_blocks: list[BasisBlock]
) -> np.ndarray:
    """The indices of the coefficients that the constraints set to zero, from generic combinations of the rows."""
    if not constraints.shape[0]:
        return np.zeros(0, int)
    combinations = np.random.default_rng(0).normal(size=(2, constraints.shape[0])) @ constraints
    magnitudes = np.hypot.reduce(
        [
            np.concatenate([block.basis.apply_adjoint(row[block.columns]) for block in basis_blocks])
            for row in combinations
        ]
    )
    indices = np.flatnonzero(magnitudes > _NEGLIGIBLE_COEFFICIENT * magnitudes.max())
    if len(indices) != constraints.shape[0]:
        raise ValueError(
            "Conjugate gradients cannot impose the constraints of this model. Use zero sums along whole axes in "
            "place of equal() and of sums over a table, or a coarser grid."
        )
    return indices

"""The prior as a sequence of blocks, each of which sets some unknowns from its coefficients and the earlier blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from concept_bayes.domains import get_lattice
from concept_bayes.lowering.affine import AffineMap
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.term_values import NO_TERM_VALUES, TermValueIndex
from concept_bayes.lowering.terms import LoweredTerm, select_covariance_terms, split_independent_terms
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.field import LinearExpr
from concept_bayes.model.term import SpectralCovariance
from concept_bayes.transport import bases
from concept_bayes.transport.bases import PriorBasis


class TransportError(Exception):
    """The transport cannot represent a model. The message completes "It does not apply, because …"."""


@dataclass(frozen=True, eq=False)
class PriorBlock:
    """Sets ``x[columns]`` so that ``residual`` equals the basis times the coefficients.

    Attributes
    ----------
    columns : numpy.ndarray
        The unknown that each row of the basis determines.
    basis : PriorBasis
    terms : list of LoweredTerm
        The terms that the basis represents, exactly or approximately.
    origin : numpy.ndarray
        The values of the unknowns where the coefficients are zero, if ``residual`` is None.
    residual : LinearExpr or None
        ``x[columns]`` plus a function of the parameters and of earlier blocks, if that is not constant.
    description : str or None
        How the basis approximates the stated prior, if it does.
    """

    columns: np.ndarray
    basis: PriorBasis
    terms: list[LoweredTerm]
    origin: np.ndarray
    residual: LinearExpr | None = None
    description: str | None = None


@dataclass(frozen=True, eq=False)
class _TermGroup:
    """Terms on one residual, or the terms of a concept together with its equivalent spectral form."""

    terms: list[LoweredTerm]
    residual: LinearExpr
    affine: AffineMap
    covariance: SpectralCovariance | None = None


def find_prior_blocks(
    ir: ModelIR, constraints: sparse.csr_array, max_eigenbasis_size: int
) -> list[PriorBlock]:
    """The blocks in the order of evaluation. Unknowns in no block are auxiliary, and no term that remains reads them.

    A group of terms is *triangular* if its residual is some unknowns that no other group reads, plus a function of
    the others. The map from such residuals to the unknowns has a unit Jacobian, so each is a block of its own.
    """
    if ir.logic.or_nodes:
        raise TransportError("the model has an OR")
    remaining, triangular = _group_terms(ir), list[PriorBlock]()
    while True:
        reader_counts = np.zeros(ir.layout.size, int)
        for group in remaining:
            reader_counts[group.affine.columns] += 1
        candidates = {group: _build_triangular_block(ir, group, reader_counts) for group in remaining}
        if not any(candidates.values()):
            break
        triangular = [block for block in candidates.values() if block] + triangular
        remaining = [group for group, block in candidates.items() if block is None]
    blocks = [
        _build_approximate_block(ir, terms, columns, constraints, max_eigenbasis_size)
        for terms, columns in split_independent_terms(
            [term for group in remaining for term in group.terms], constraints[:0]
        )
    ]
    is_flat = np.ones(ir.layout.size, bool)
    for term in ir.prior_terms:
        is_flat[term.affine.columns] = False
    for block in triangular:  # A triangular block may read unknowns that have no prior of their own.
        is_flat[[] if block.residual is None else _lower_residual(ir, block.residual).columns] = True
    for block in (*blocks, *triangular):
        is_flat[block.columns] = False
    for name in ir.layout.fields:
        if len(columns := (field_columns := ir.layout.get_columns(name))[is_flat[field_columns]]):
            shape, is_lattice = _find_shape(ir, columns)
            basis = bases.build_flat_basis(shape, is_lattice and name in ir.defaults.unnormalized_fields)
            blocks.append(PriorBlock(columns, basis, [], np.zeros(len(columns))))
    return blocks + triangular


def _lower_residual(ir: ModelIR, residual: LinearExpr) -> AffineMap:
    return AffineMap(residual, ir.layout, TermValueIndex())


def _group_terms(ir: ModelIR) -> list[_TermGroup]:
    groups, terms = (
        list[_TermGroup](),
        [term for term in ir.prior_terms if term.blocks or term.scalar_indices],
    )
    for index, leaf in enumerate(ir.logic.leaves):
        if isinstance(leaf, QuadraticConcept) and (covariance := leaf.build_spectral_covariance()):
            leaf_terms = [term for term in terms if term.multiplicity_index == index]
            terms = [term for term in terms if term.multiplicity_index != index]
            residual = covariance.residual
            groups.append(_TermGroup(leaf_terms, residual, _lower_residual(ir, residual), covariance))
    for term in terms:
        group = next((group for group in groups if _has_same_residual(group, term)), None)
        if group is None:
            groups.append(_TermGroup([term], term.residual, term.affine))
        else:
            group.terms.append(term)
    return groups


def _has_same_residual(group: _TermGroup, term: LoweredTerm) -> bool:
    first, second = group.affine, term.affine
    return (
        group.covariance is None
        and not select_covariance_terms([*group.terms, term])
        and all(not affine.array_indices and affine.constant_map.is_explicit for affine in (first, second))
        and first.size == second.size
        and np.array_equal(first.constant_target, second.constant_target)
        and not (first.constant_map.matrix != second.constant_map.matrix).nnz
    )


def _build_triangular_block(ir: ModelIR, group: _TermGroup, reader_counts: np.ndarray) -> PriorBlock | None:
    affine = group.affine
    if (columns := _find_determined_columns(affine, reader_counts)) is None:
        return None
    multiplicities = ir.fixed_multiplicities
    multiplicity = float(multiplicities[group.terms[0].multiplicity_index])
    basis: PriorBasis | None
    if group.covariance is not None:
        basis = bases.build_spectral_basis(group.covariance, multiplicity)
    elif covariance_terms := select_covariance_terms(group.terms):
        term = covariance_terms[0]
        is_constant = not term.source_term.matrix.params and term.factors is None
        basis = (
            bases.build_covariance_basis(term, multiplicity, ir.compute_generic_values())
            if is_constant
            else None
        )
    else:
        basis = bases.find_declared_basis(group.terms, multiplicities)
    if basis is None:
        return None
    description = group.covariance.description if group.covariance else None
    block = PriorBlock(columns, basis, group.terms, affine.constant_target, None, description)
    is_constant = not affine.array_indices and len(affine.columns) == len(columns)
    return block if is_constant else replace(block, origin=np.zeros(len(columns)), residual=group.residual)


def _find_determined_columns(affine: AffineMap, reader_counts: np.ndarray) -> np.ndarray | None:
    """For each row, an unknown with the coefficient 1 that no other row and no other group reads."""
    if not all(linear_map.is_explicit for linear_map in affine.maps_of_unknowns):
        return None
    matrix, *parametric_matrices = (linear_map.matrix for linear_map in affine.maps_of_unknowns)
    is_private = (reader_counts == 1) & (np.bincount(matrix.indices, minlength=matrix.shape[1]) == 1)
    for parametric_matrix in parametric_matrices:
        is_private[parametric_matrix.indices] = False
    entries = np.flatnonzero(is_private[matrix.indices] & (matrix.data == 1))
    rows, first_entries = np.unique(matrix.indptr.searchsorted(entries, "right") - 1, return_index=True)
    return matrix.indices[entries[first_entries]] if len(rows) == affine.size else None


def _build_approximate_block(
    ir: ModelIR,
    terms: Sequence[LoweredTerm],
    columns: np.ndarray,
    constraints: sparse.csr_array,
    max_eigenbasis_size: int,
) -> PriorBlock:
    if select_covariance_terms(terms):
        raise TransportError(
            "a dense kernel has a learned shape or kronecker=, or shares its values with another prior"
        )
    if not all(term.has_constant_rows and term.affine.constant_map.is_explicit for term in terms):
        raise TransportError("a prior's operator is matrix-free, or depends on a parameter")
    rows: dict[int, list[sparse.csr_array]] = {}
    for block in (block for term in terms for block in term.blocks):
        root = block.build_rows(NO_TERM_VALUES, ir.fixed_multiplicities[block.multiplicity_index])
        rows.setdefault(block.scalar_index, []).append(root[:, columns])
    roots = {index: sparse.vstack(matrices, format="csr") for index, matrices in rows.items()}
    is_inside = np.diff(constraints[:, columns].indptr) == np.diff(constraints.indptr)
    basis = bases.compute_approximate_basis(
        roots, *_find_shape(ir, columns), constraints[is_inside][:, columns], max_eigenbasis_size
    )
    # The precisions approximate an energy that is least at the origin, so that must be the template.
    origin = np.zeros(ir.layout.size)
    for term in sorted(terms, key=lambda term: term.affine.size):
        if term.is_node_selection and term.affine.constant_target.any():
            origin[term.affine.constant_map.matrix.indices] = term.affine.constant_target
    is_constrained = bool(constraints[:, columns].nnz)
    return PriorBlock(columns, basis, list(terms), origin[columns] * (not is_constrained))


def _find_shape(ir: ModelIR, columns: np.ndarray) -> tuple[tuple[int, ...], bool]:
    """The shape of the field of ``columns`` without axes of size 1, else a vector's, and whether it is a lattice."""
    for name, field in ir.layout.fields.items():
        if np.array_equal(ir.layout.get_columns(name), columns):
            shape = tuple(size for size in field.shape if size > 1) or (1,)
            return shape, get_lattice(field.domain) is not None
    return (len(columns),), False

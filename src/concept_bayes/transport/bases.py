"""A basis in which the precision of some prior terms is diagonal, or nearly so."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import linalg, sparse

from concept_bayes.domains import Spectrum
from concept_bayes.linalg.axis_maps import (
    AxisBasis,
    AxisMap,
    apply_adjoint_bases,
    build_wave_bases,
    get_basis_shape,
)
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.generalized_eigen import diagonalize_grams
from concept_bayes.linalg.operators import matrix_to_jax_function
from concept_bayes.lowering.term_values import UNIT_SCALAR_INDEX, TermValues
from concept_bayes.lowering.terms import LoweredCovarianceTerm, LoweredTerm
from concept_bayes.model.term import SpectralCovariance

MAX_DENSE_BASIS_SIZE = 2500
"""The longest axis whose basis is a dense matrix: 50 MB, and a few seconds for its eigendecomposition."""

_MAX_FULL_GRID_BASIS_SIZE = 400  # on a larger grid, one basis for each axis is quicker than a full one
_PROBE_COUNT = 64  # gives the diagonal of an operator to about 18%
_RELATIVE_RIDGE = 1e-9  # makes a precision with a null space positive definite

type WeightedRoots = dict[int, sparse.csr_array]
"""The stacked square roots that each entry of `TermValues.scalars` weights."""


@dataclass(frozen=True, eq=False)
class PriorBasis:
    """Coefficients c of the values (X₁ ⊗ X₂ ⊗ ...) c, with their prior precisions at β = 1.

    Attributes
    ----------
    axis_bases : list of AxisBasis
        The Xᵢ.
    compute_precisions : Partial
        The JAX function from `TermValues` to the precision of each coefficient.
    is_flat : numpy.ndarray or None
        If the precisions give the terms' energy exactly, which of them are zero. None if they only approximate it.
    """

    axis_bases: Sequence[AxisBasis]
    compute_precisions: Partial
    is_flat: np.ndarray | None

    @property
    def size(self) -> int:
        return math.prod(get_basis_shape(basis)[1] for basis in self.axis_bases)

    @property
    def is_identity(self) -> bool:
        return all(isinstance(basis, int) for basis in self.axis_bases)

    @property
    def is_parametric(self) -> bool:
        return any(isinstance(basis, AxisMap) and basis.is_parametric for basis in self.axis_bases)

    def apply_adjoint(self, values: np.ndarray) -> np.ndarray:
        return apply_adjoint_bases(self.axis_bases, values)


def build_spectral_basis(covariance: SpectralCovariance, multiplicity: float) -> PriorBasis:
    """The basis that a stationary kernel declares."""
    precisions = Partial(_invert_log_variances, multiplicity, covariance.log_variances.to_jax_function())
    is_flat = np.zeros(covariance.log_variances.size, bool)
    return PriorBasis(_replace_identities(covariance.axis_bases), precisions, is_flat)


def build_covariance_basis(
    term: LoweredCovarianceTerm, multiplicity: float, values: TermValues
) -> PriorBasis:
    """The root of a covariance that is constant but for its weight."""
    root = term.evaluate_covariance(values).low_rank_root
    eigenvalues = {term.scalar_indices[0]: np.full(root.shape[1], multiplicity)}
    return PriorBasis([root], _build_precision_function(eigenvalues), np.zeros(root.shape[1], bool))


def find_declared_basis(terms: Sequence[LoweredTerm], multiplicities: np.ndarray) -> PriorBasis | None:
    """A basis that exactly diagonalizes quadratic ``terms`` on one residual: the identity, or one they declare."""
    size, blocks = terms[0].affine.size, [block for term in terms for block in term.blocks]
    if all(np.diff(block.root.indptr).max(initial=0) <= 1 for block in blocks):
        squares = [(multiplicities[block.multiplicity_index] * block.root**2).T.tocsr() for block in blocks]
        parts = [
            (Static((block.scalar_index, None)), square.sum(1))
            if block.row_weight_index is None
            else (Static((block.scalar_index, block.row_weight_index)), matrix_to_jax_function(square))
            for block, square in zip(blocks, squares, strict=True)
        ]
        is_flat = sum((square.sum(1) for square in squares), np.zeros(size)) == 0
        return PriorBasis([size], Partial(_sum_precisions, parts), is_flat)
    if any(block.row_weight_index is not None for block in blocks):
        return None
    eigenvalues: dict[int, np.ndarray] = {}
    spectra = {}
    for term in terms:
        if (spectrum := term.compute_spectrum()) is None or not spectrum.is_exact:
            return None
        if spectrum.build_axis_bases is not None:
            spectra[spectrum.basis_key] = spectrum
        rows = term.compute_block_eigenvalues(spectrum, multiplicities[term.multiplicity_index])
        for index, row in zip(term.scalar_indices, rows, strict=True):
            eigenvalues[index] = eigenvalues.get(index, 0) + row
    axis_bases = _build_declared_bases(*spectra.values()) if len(spectra) == 1 else [size]
    if len(spectra) > 1 or axis_bases is None:
        return None
    return PriorBasis(axis_bases, _build_precision_function(eigenvalues), ~np.any([*eigenvalues.values()], 0))


def _build_declared_bases(spectrum: Spectrum) -> Sequence[AxisBasis] | None:
    match spectrum.basis_key:
        case ("waves", tuple(layout)):
            return build_wave_bases(layout)
    if spectrum.build_axis_bases is None or max(np.shape(spectrum.eigenvalues[0])) > MAX_DENSE_BASIS_SIZE:
        return None
    return _replace_identities(spectrum.build_axis_bases())


def compute_approximate_basis(
    roots: WeightedRoots,
    shape: tuple[int, ...],
    is_lattice: bool,
    constraints: sparse.csr_array,
    max_eigenbasis_size: int,
) -> PriorBasis:
    """Eigenvectors of the operator, on an array of ``shape``. A full basis also satisfies ``constraints``.

    On a large array, each axis gets the eigenvectors of the operator on functions of that axis alone. Unlike cosines,
    they have the boundary behavior of higher orders of smoothness. An axis that is longer than
    ``max_eigenbasis_size`` gets cosines if ``is_lattice``, and otherwise the identity.
    """
    grams = [sparse.csr_array(root.T @ root) for root in roots.values()]
    grams = [gram / (gram.trace() or 1) for gram in grams]
    total = reduce(operator.add, grams)
    if math.prod(shape) <= (max_eigenbasis_size if len(shape) == 1 else _MAX_FULL_GRID_BASIS_SIZE):
        first, dense = grams[0].toarray(), total.toarray()
        feasible = linalg.null_space(constraints.toarray()) if constraints.shape[0] else None
        if feasible is not None:
            first, dense = (feasible.T @ (gram @ feasible) for gram in (grams[0], total))
        if len(grams) == 1:
            vectors = linalg.eigh(dense, driver="evd")[1]
        else:
            vectors = diagonalize_grams(first, dense + _RELATIVE_RIDGE / len(dense) * np.eye(len(dense)))[1]
            vectors /= np.linalg.norm(vectors, axis=0)
        vectors = vectors if feasible is None else feasible @ vectors
        eigenvalues = {index: ((root @ vectors) ** 2).sum(0) for index, root in roots.items()}
        return PriorBasis([vectors], _build_precision_function(eigenvalues), None)
    if len(shape) == 1 and not is_lattice:
        diagonals = {index: (root**2).sum(0) for index, root in roots.items()}
        return PriorBasis([math.prod(shape)], _build_precision_function(diagonals), None)
    axis_bases: list[AxisBasis] = []
    rng = np.random.default_rng(0)
    for indices, size in zip(np.indices(shape), shape, strict=True):
        if size > max_eigenbasis_size:
            axis_bases += build_wave_bases(((size, False),)) if is_lattice else [size]
            continue
        broadcast = sparse.csr_array((np.ones(indices.size), (np.arange(indices.size), indices.ravel())))
        restricted = (broadcast.T @ total @ broadcast).toarray()
        if restricted.trace() < _RELATIVE_RIDGE * total.trace():
            # A Kronecker product of intrinsic operators is zero on those functions. Its partial trace is a factor.
            lines = np.argsort(indices.ravel(), kind="stable").reshape(size, -1).T
            restricted = reduce(operator.add, (total[line][:, line] for line in lines)).toarray()
        # The ramp separates the vectors of a null space, in which the constant then comes first.
        ramp = np.diff(np.eye(size), axis=0)
        axis_bases.append(linalg.eigh(restricted + _RELATIVE_RIDGE * restricted.max() * ramp.T @ ramp)[1])
    eigenvalues = {
        index: sum(
            apply_adjoint_bases(axis_bases, root.T @ rng.choice([-1.0, 1.0], root.shape[0])) ** 2
            for _ in range(_PROBE_COUNT)
        )
        / _PROBE_COUNT
        for index, root in roots.items()
    }
    return PriorBasis(axis_bases, _build_precision_function(eigenvalues), None)


def build_flat_basis(shape: tuple[int, ...], uses_cosines: bool) -> PriorBasis:
    """The basis of unknowns that no quadratic prior reads."""
    size = math.prod(shape)
    axis_bases = build_wave_bases(tuple((length, False) for length in shape)) if uses_cosines else [size]
    return PriorBasis(
        axis_bases, _build_precision_function({UNIT_SCALAR_INDEX: np.zeros(size)}), np.ones(size, bool)
    )


def _replace_identities(bases: Sequence[AxisBasis]) -> list[AxisBasis]:
    return [
        len(basis) if isinstance(basis, np.ndarray) and np.array_equal(basis, np.eye(len(basis))) else basis
        for basis in bases
    ]


def _build_precision_function(eigenvalues: dict[int, np.ndarray]) -> Partial:
    return Partial(_sum_precisions, [(Static((index, None)), row) for index, row in eigenvalues.items()])


def _sum_precisions(
    parts: list[tuple[Static, jax.Array | Partial]], values: TermValues[jax.Array]
) -> jax.Array:
    """Each part has the indices of its weights, and its eigenvalues or their function of the row weights."""
    summands = []
    for indices, eigenvalues in parts:
        scalar_index, row_weight_index = indices.value
        if isinstance(eigenvalues, Partial):
            eigenvalues = eigenvalues(values.arrays[row_weight_index].ravel())
        summands.append(values.scalars[scalar_index] * eigenvalues)
    return reduce(jnp.add, summands)


def _invert_log_variances(
    multiplicity: jax.Array, compute_log_variances: Partial, values: TermValues[jax.Array]
) -> jax.Array:
    return multiplicity * jnp.exp(-compute_log_variances(values.params).ravel())

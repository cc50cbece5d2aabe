"""The normalizing constants of a configuration's prior and of the Gaussian data, as functions of θ."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from concept_bayes.domains.spectral import Spectrum
from concept_bayes.linalg.gaussian import LOG_2PI
from concept_bayes.linalg.null_space import select_pivots
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.term_values import UNIT_SCALAR_INDEX, TermValues
from concept_bayes.lowering.terms import (
    LoweredTerm,
    TermComponent,
    select_active_terms,
    select_quadratic_terms,
    split_independent_terms,
)

_CACHE_SIZE = 8  # factored normalizers to remember: moves of other parameters repeat the recent ones


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DataNormalizer:
    """Σ ½ log(wᵢ/2π) over the precisions wᵢ of the conjugate data. A pytree.

    Attributes
    ----------
    constant : float
        The part that depends on no parameter.
    powers : numpy.ndarray
        For each entry of `TermValues.scalars`, half the number of observations that it weights.
    row_weight_indices : tuple of int
        The entries of `TermValues.arrays` that weight single observations.
    """

    constant: float
    powers: np.ndarray
    row_weight_indices: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def from_terms(cls, terms: Sequence[LoweredTerm], scalar_count: int) -> DataNormalizer:
        """The normalizer of ``terms``, whose roots are diagonal."""
        blocks = [block for term in terms for block in term.unreduced.blocks]
        powers = np.zeros(scalar_count)
        for block in blocks:
            powers[block.scalar_index] += block.row_count / 2
        return cls(
            float(sum(np.log(block.root.diagonal() / np.sqrt(2 * np.pi)).sum() for block in blocks)),
            powers,
            tuple(block.row_weight_index for block in blocks if block.row_weight_index is not None),
        )

    def evaluate[Array: (np.ndarray, jax.Array)](self, term_values: TermValues[Array]) -> Array:
        """The log normalizer at β = 1, in NumPy or JAX."""
        xp = term_values.scalars.__array_namespace__()
        row_part = sum(0.5 * xp.log(term_values.arrays[index]).sum() for index in self.row_weight_indices)
        scalar_part = xp.log(xp.where(self.powers > 0, term_values.scalars, 1)) @ self.powers
        return self.constant + row_part + scalar_part


class ClosedFormNormalizer(NamedTuple):
    """The part of a prior's log normalizer that is an explicit function of the scalar weights s. A pytree.

    It is −½ (ranks · log s + minima · s + Σ count · log(s[indices] @ eigenvalues)), with the sum over ``spectra``.

    Attributes
    ----------
    ranks : numpy.ndarray
        The rank of the operators that each weight scales on its own.
    minima : numpy.ndarray
        The minimum of βd²/s over the terms of each weight; positive where their templates disagree.
    spectra : list of tuple
        For each diagonalized component, the indices of its weights, a row of eigenvalues for each, and the number
        of times that it occurs.
    """

    ranks: np.ndarray
    minima: np.ndarray
    spectra: list[tuple[np.ndarray, np.ndarray, int]]

    def evaluate[Array: (np.ndarray, jax.Array)](self, scalars: Array) -> Array:
        """The value at ``scalars``, in NumPy or JAX. Leading axes are a batch."""
        xp = scalars.__array_namespace__()
        log_determinant = xp.log(xp.where(self.ranks > 0, scalars, 1)) @ self.ranks + sum(
            count * xp.log(scalars[..., indices] @ eigenvalues).sum(-1)
            for indices, eigenvalues, count in self.spectra
        )
        return -0.5 * (log_determinant + scalars @ self.minima)


class _ProductNormalizer(NamedTuple):
    """The log normalizer of independent Kronecker products, from log|A ⊗ B| = rank B · log|A| + rank A · log|B|.

    Attributes
    ----------
    axes : ClosedFormNormalizer
        The terms in |A|, and those of any other term with one weight.
    slices : list of tuple
        For each product, rank A and the normalizer of B.
    """

    axes: ClosedFormNormalizer
    slices: list[tuple[int, PriorNormalizer]]

    def evaluate(self, term_values: TermValues) -> np.ndarray:
        return self.axes.evaluate(term_values.scalars) + sum(
            count * normalizer(term_values) for count, normalizer in self.slices
        )


class SharedSpectrum(NamedTuple):
    """A basis that diagonalizes several terms, with the scalar index and a row of eigenvalues for each block."""

    basis: Spectrum
    scalar_indices: np.ndarray
    eigenvalues: np.ndarray


def find_shared_spectrum(terms: Sequence[LoweredTerm], multiplicities: np.ndarray) -> SharedSpectrum | None:
    """The common basis of terms that select the same nodes and declare compatible spectra; otherwise None."""
    first_map = terms[0].affine.constant_map
    spectra: list[Spectrum] = []
    eigenvalues: list[np.ndarray] = []
    for term in terms:
        spectrum = term.compute_spectrum() if term.has_constant_rows else None
        linear_map = term.affine.constant_map
        if spectrum is None or not linear_map.is_explicit or linear_map.shape != first_map.shape:
            return None
        if (linear_map.matrix != first_map.matrix).nnz:
            return None
        spectra.append(spectrum)
        eigenvalues += term.compute_block_eigenvalues(spectrum, multiplicities[term.multiplicity_index])
    matrix = first_map.matrix
    is_selection = matrix.nnz == matrix.shape[0] == len(terms[0].affine.columns) and (matrix.data == 1).all()
    # A spectrum without bases is a multiple of the identity, which every orthonormal basis diagonalizes.
    specific_spectra = [spectrum for spectrum in spectra if spectrum.build_axis_bases is not None]
    if not is_selection or len({spectrum.basis_key for spectrum in specific_spectra}) > 1:
        return None
    basis, is_exact = (specific_spectra or spectra)[0], all(spectrum.is_exact for spectrum in spectra)
    return SharedSpectrum(
        Spectrum((), basis.build_axis_bases, basis.basis_key, is_exact),
        np.array([index for term in terms for index in term.scalar_indices]),
        np.array(eigenvalues),
    )


class PriorNormalizer:
    """log ∫ exp(−β Σ multiplicity · d²/2) dx for the prior terms of a configuration, normalized jointly.

    The terms are split into independent components, and only those without a closed form are factored. The
    log normalizer is ``normalizer(term_values) + normalizer.constant``. `ModelIR.build_normalizer` builds one.

    Parameters
    ----------
    layout : FieldLayout
        The unknowns and their constraints.
    terms : sequence of LoweredTerm
        The prior terms.
    multiplicities : numpy.ndarray
        As for `Assembly`.
    null_basis : scipy.sparse.csr_array
        A basis of the prior's null space. The integral excludes it, which gives a pseudo-determinant.
    reference_values : TermValues
        Typical values, at which the constants are computed.
    beta : float
        The inverse temperature.

    Attributes
    ----------
    closed_form : ClosedFormNormalizer
        The contribution of the components that have a closed form.
    factored_components : list of TermComponent
        The other components. Of a Kronecker product among them, only one slice is factored.
    pivot_indices : numpy.ndarray
        The unknowns that are fixed at zero to exclude the null space.
    """

    def __init__(
        self,
        layout: FieldLayout,
        terms: Sequence[LoweredTerm],
        multiplicities: np.ndarray,
        null_basis: sparse.csr_array,
        reference_values: TermValues,
        beta: float,
    ) -> None:
        self._layout, self._multiplicities = layout, multiplicities
        self._reference_values, self._beta = reference_values, beta
        self.pivot_indices, self._pivot_correction = select_pivots(null_basis)
        scalar_count = len(reference_values.scalars)
        self.closed_form = ClosedFormNormalizer(np.zeros(scalar_count), np.zeros(scalar_count), [])
        self._whitened_size = 0
        self._closed_form_components: list[TermComponent] = []
        self._products: list[tuple[TermComponent, _ProductNormalizer]] = []
        factored_components = [
            component
            for component in split_independent_terms(
                select_active_terms(terms, multiplicities), layout.constraints
            )
            if component.terms and not self._try_add_closed_form(component)
        ]
        self.factored_components = factored_components + [component for component, _ in self._products]
        self._assembly = self._build_assembly(factored_components) if factored_components else None
        factored_terms = [term for component in factored_components for term in component.terms]
        self._scalar_indices = sorted({index for term in factored_terms for index in term.scalar_indices})
        self._array_indices = sorted({index for term in factored_terms for index in term.array_indices})
        self._cache: dict[bytes, float] = {}

    def _build_assembly(self, components: list[TermComponent]) -> Assembly:
        terms = [term for component in components for term in component.terms]
        columns = np.concatenate([component.columns for component in components])
        columns = np.setdiff1d(columns, self.pivot_indices)
        constraints = self._layout.select_constraints(columns)
        return Assembly(self._layout, terms, self._multiplicities, constraints, columns)

    def _try_add_closed_form(self, component: TermComponent) -> bool:
        """Add the closed form of ``component``, or its form as a product, and return whether it has one."""
        terms, columns = component
        if any(np.isnan(self._multiplicities[term.multiplicity_index]) for term in terms):
            return False
        constraint_count = self._layout.select_constraints(columns).shape[0]
        rank = len(columns) - constraint_count - int(np.isin(self.pivot_indices, columns).sum())
        term_ranks = [term.rank for term in select_quadratic_terms(terms)]
        is_quadratic = len(term_ranks) == len(terms)
        if is_quadratic and sum(term_ranks) == rank and self._try_add_products(component):
            return True
        if not all(term.has_constant_rows for term in terms):
            return False
        if not is_quadratic:
            # A covariance alone on its nodes has the normalizer of its standard normal coordinates.
            if len(terms) == 1 and not constraint_count and terms[0].is_node_selection:
                self._whitened_size += len(columns)
                return True
            # So has one on differences along an axis, up to a constant.
            is_constant = len(terms) == 1 and terms[0].factors is not None and terms[0].affine.size == rank
            self._closed_form_components += [component] * is_constant
            return is_constant
        scalar_indices = {index for term in terms for index in term.scalar_indices}
        has_constant_targets = all(term.affine.has_constant_target for term in terms)
        is_centered = has_constant_targets and not any(term.affine.constant_target.any() for term in terms)
        ranks, minima, spectra = self.closed_form
        if sum(term_ranks) == rank and all(len(set(term.scalar_indices)) == 1 for term in terms):
            # The terms' rows are independent: all can vanish at once, and the determinant is a product.
            np.add.at(ranks, [term.scalar_indices[0] for term in terms], term_ranks)
        elif len(scalar_indices) == 1 and has_constant_targets:
            (index,) = scalar_indices
            ranks[index] += rank
            if index != UNIT_SCALAR_INDEX and not is_centered:
                assembly = self._build_assembly([component])
                gaussian = assembly.build_whitened_gaussian(self._reference_values, self._beta)
                minima[index] += gaussian.squared_residual_norm / self._reference_values.scalars[index]
        else:
            has_zero_minimum = not constraint_count and (is_centered or len(terms) == 1)
            shared = find_shared_spectrum(terms, self._multiplicities) if has_zero_minimum else None
            if shared is None or not shared.basis.is_exact:
                return False
            spectra.append((shared.scalar_indices, shared.eigenvalues[:, shared.eigenvalues.any(0)], 1))
        self._closed_form_components.append(component)
        return True

    def _try_add_products(self, component: TermComponent) -> bool:
        """Add terms whose rows are independent, if they are Kronecker products and terms with one weight."""
        terms, count = select_quadratic_terms(component.terms), len(self._reference_values.scalars)
        if all(term.factors is None for term in terms) or not all(
            term.has_constant_rows and len(set(term.scalar_indices)) == 1
            if term.factors is None
            else not term.factors.affine.parametric_parts
            for term in terms
        ):
            return False
        product = _ProductNormalizer(ClosedFormNormalizer(np.zeros(count), np.zeros(count), []), [])
        for term in terms:
            if (factors := term.factors) is None:
                product.axes.ranks[term.scalar_indices[0]] += term.rank
                continue
            product.axes.ranks[factors.axis_scale_index] += term.rank
            null_basis = factors.slice_term.source_term.null_basis
            normalizer = PriorNormalizer(
                factors.slice_layout,
                [factors.slice_term],
                self._multiplicities,
                sparse.csr_array((factors.shape[1], 0)) if null_basis is None else null_basis,
                self._reference_values,
                self._beta,
            )
            product.slices.append((factors.axis_rank, normalizer))
        if not all(normalizer.is_closed_form for _, normalizer in product.slices):
            self._products.append((component, product))
            return True
        ranks, _, spectra = self.closed_form
        for count, form in [
            (1, product.axes),
            *((count, each.closed_form) for count, each in product.slices),
        ]:
            ranks += count * form.ranks
            spectra += [
                (indices, eigenvalues, count * repeats) for indices, eigenvalues, repeats in form.spectra
            ]
        self._closed_form_components.append(component)
        return True

    def _evaluate_by_factors(self, term_values: TermValues) -> np.ndarray:
        """The part that needs no factorization of a whole component."""
        closed_form_part = self.closed_form.evaluate(term_values.scalars)
        return closed_form_part + sum(product.evaluate(term_values) for _, product in self._products)

    @property
    def is_closed_form(self) -> bool:
        """Whether `closed_form` is all that depends on the parameters."""
        return not self.factored_components

    @property
    def factored_size(self) -> int:
        """The number of unknowns that each evaluation factors."""
        slice_size = sum(each.factored_size for _, product in self._products for _, each in product.slices)
        return slice_size + (0 if self._assembly is None else len(self._assembly.columns))

    def prepare_diagonalization(self, term_values: TermValues) -> None:
        """See `Assembly.prepare_diagonalization`."""
        if self._assembly is not None:
            self._assembly.prepare_diagonalization(term_values, self._beta)

    def __call__(self, term_values: TermValues, multiplicities: np.ndarray | None = None) -> np.ndarray:
        """The log normalizer minus `constant`. If `is_closed_form`, ``term_values`` may be a batch."""
        closed_form_part = self._evaluate_by_factors(term_values)
        if self._assembly is None:
            return closed_form_part
        inputs = (
            term_values.scalars[self._scalar_indices],
            0 if multiplicities is None else multiplicities,
            *(term_values.arrays[index] for index in self._array_indices),
        )
        key = b"".join(np.asarray(array).tobytes() for array in inputs)
        if (factored_part := self._cache.get(key)) is None:
            factored_part = self._assembly.build_gaussian(
                term_values, self._beta, multiplicities
            ).log_normalizer
            # Replaced and not mutated, because chains on other threads read it.
            self._cache = dict([*self._cache.items(), (key, factored_part)][-_CACHE_SIZE:])
        return closed_form_part + factored_part

    @cached_property
    def constant(self) -> float:
        """The part of the log normalizer that depends on no parameter. It may cost a factorization."""
        constant = 0.5 * (self._whitened_size * LOG_2PI - self._pivot_correction)
        if components := self._closed_form_components + [component for component, _ in self._products]:
            assembly, values = self._build_assembly(components), self._reference_values
            exact_value = assembly.build_gaussian(values, self._beta).log_normalizer
            constant += exact_value - float(self._evaluate_by_factors(values))
        return float(constant)

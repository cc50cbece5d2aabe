"""A sparse Matérn field on a grid: the SPDE method of Lindgren, Rue and Lindström (2011), with fitted coefficients.

Each axis is extended by `SpectralAxis.padding`, so that its ends do not inflate the variance. The unknowns are the
partial sums of the independent components of a `RationalForm` on the padded grid. The last sum holds the residual,
and all the other unknowns are one auxiliary field.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse

from concept_bayes.domains import Grid
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.linalg.operators import build_diagonal, build_identity
from concept_bayes.model.concepts.rational_fit import RationalForm
from concept_bayes.model.concepts.rational_table import (
    MAX_SD_ERROR,
    RationalTable,
    get_rational_table,
    interpolate_entries,
)
from concept_bayes.model.concepts.spectral_basis import SpectralAxis
from concept_bayes.model.concepts.spectrum import MAX_LEARNED_LENGTH, KernelSpectrum
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, lift_function
from concept_bayes.model.field import Field, LinearExpr, as_linear
from concept_bayes.model.term import QuadraticTerm

_MAX_EIGENDECOMPOSITION_SIZE = 1500  # a longer axis declares no spectrum
_SPARSE_FLOP_COST = (
    30  # nested dissection takes 10 s³ flops for separators of size s, at a third of the dense speed
)
_MAX_CONDITION_NUMBER = 1e14  # for a Cholesky factor
_MAX_BANDED_CONDITION_NUMBER = 1e24  # on one axis, the solver falls back to QR


@dataclass(frozen=True, eq=False)
class SparseMatern:
    """The sparse approximation of the Matérn kernel that ``spectrum`` describes."""

    spectrum: KernelSpectrum

    @cached_property
    def table(self) -> RationalTable:
        return get_rational_table(self.spectrum.axes, self.spectrum.nu, self.spectrum.length_indices)

    @property
    def is_preferable_to_dense(self) -> bool:
        """Whether it is well conditioned, accurate, and quicker to factor. The tests that need no fit come first."""
        axes, nu = self.spectrum.axes, self.spectrum.nu
        is_learned = np.array(self.spectrum.length_indices) >= 0
        lengths = self.spectrum.max_lengths / np.where(is_learned, MAX_LEARNED_LENGTH, 1)
        log_condition = (nu + len(axes) / 2) * np.log1p(2 * (lengths**2).sum() / nu)
        return (
            log_condition < np.log(_MAX_CONDITION_NUMBER if len(axes) > 1 else _MAX_BANDED_CONDITION_NUMBER)
            and self._is_quicker_than_dense(self.table.min_form)
            and self.table.fit.sd_error <= MAX_SD_ERROR
            and self._is_quicker_than_dense(self.table.fit.form)
        )

    def _is_quicker_than_dense(self, form: RationalForm) -> bool:
        grid, sizes = self.spectrum.grid, [float(axis.size) for axis in self.spectrum.axes]
        block_count = grid.size / np.prod([axis.node_count for axis in self.spectrum.axes])
        cross_section = np.prod(sizes) / max(sizes)
        flops = form.separator_width**3 * cross_section**2 * max(cross_section, *sizes)
        return bool(_SPARSE_FLOP_COST * block_count * flops < grid.size**3 / 3)

    def build_term(self, residual: LinearExpr, precision: Expr, prefix: str) -> QuadraticTerm:
        """Build the term for the marginal variance 1 / ``precision``."""
        form, grid = self.table.fit.form, self.spectrum.grid
        chains = dict(zip(self.spectrum.coupled_indices, map(_PaddedAxis, self.spectrum.axes), strict=True))
        exponents = [dict(zip(chains, row, strict=True)) for row in form.exponents]
        count = form.component_count

        def compute_spectrum() -> Spectrum | None:
            if max(chain.axis.size for chain in chains.values()) > _MAX_EIGENDECOMPOSITION_SIZE:
                return None
            monomials = [
                reduce(
                    np.multiply.outer,
                    [
                        chains[index].axis.eigenvalues ** powers[index] if index in chains else np.ones(size)
                        for index, size in enumerate(grid.shape)
                    ],
                )
                for powers in exponents
            ]
            eigenvalues = [
                np.multiply.outer(one_hot, monomial) for one_hot in np.eye(count) for monomial in monomials
            ]
            return Spectrum(tuple(eigenvalues), build_axis_bases, prefix)

        def build_axis_bases() -> list[np.ndarray]:
            bases = [
                chains[index].eigenvectors if index in chains else np.eye(size)
                for index, size in enumerate(grid.shape)
            ]
            return [np.tri(count), *bases] if count > 1 else bases

        monomial_roots = [
            reduce(
                _multiply_kronecker,
                [
                    chains[index].build_root(powers[index]) if index in chains else build_identity(size)
                    for index, size in enumerate(grid.shape)
                ],
            )
            for powers in exponents
        ]
        differences = np.eye(count) - np.eye(count, k=-1)
        roots = [
            _multiply_kronecker(sparse.csr_array(row[None]), root)
            for row in differences
            for root in monomial_roots
        ]
        weights = [
            precision * self._build_coefficient(entries)
            for each in self.table.fit.entries
            for entries in each
        ]
        return QuadraticTerm(
            self._pad_residual(residual, count, prefix), tuple(roots), tuple(weights), None, compute_spectrum
        )

    def _build_coefficient(self, entries: np.ndarray) -> Expr:
        spectrum = self.spectrum
        if not spectrum.learned_lengths:
            return Constant(np.exp(np.asarray(entries)))
        function = _CoefficientFunction(spectrum.max_learned_lengths, self.table.spacing)
        return lift_function(function, entries, *spectrum.learned_lengths)

    def _pad_residual(self, residual: LinearExpr, component_count: int, prefix: str) -> LinearExpr:
        shape = self.spectrum.padded_shape
        nodes = np.arange(component_count * np.prod(shape)).reshape(-1, *shape)
        slices = (
            slice((padded - size) // 2, (padded + size) // 2)
            for padded, size in zip(shape, self.spectrum.grid.shape, strict=True)
        )
        interior = nodes[-1][tuple(slices)].ravel()
        exterior, coordinates = np.setdiff1d(nodes, interior), Coordinates((nodes.size,))
        embedded = residual.transform(build_selection_matrix(interior, nodes.size).T, coordinates)
        if not len(exterior):
            return embedded
        auxiliary = Field(f"{prefix}_padding", Grid(cell=len(exterior)))
        return as_linear(
            embedded + auxiliary.transform(build_selection_matrix(exterior, nodes.size).T, coordinates),
            "matern()",
        )


@dataclass(frozen=True)
class _CoefficientFunction:
    """Interpolates one coefficient. The table's grid is static, so XLA shares the spline's weights among all."""

    max_lengths: tuple[float, ...]
    spacing: float
    __name__ = "matern_coefficient"

    def __call__(self, entries: jax.Array, *lengths: jax.Array) -> jax.Array:
        positions = [
            1 + jnp.log(limit / length) / self.spacing
            for limit, length in zip(self.max_lengths, lengths, strict=True)
        ]
        return jnp.exp(interpolate_entries(entries, positions))


@dataclass(frozen=True)
class _PaddedAxis:
    """The diagonal mass matrix M and the stiffness matrix G of one axis with its padding."""

    axis: SpectralAxis

    @cached_property
    def _masses(self) -> np.ndarray:
        masses = self.axis.padding[1]
        return np.concatenate([masses[::-1], np.ones(self.axis.node_count), masses])

    @cached_property
    def _stiffness_root(self) -> sparse.csr_array:
        outer, size = self.axis.padding[0], self.axis.size
        stiffnesses = np.concatenate(
            [outer[::-1], np.ones(self.axis.node_count - (not self.axis.is_periodic)), outer]
        )
        left, right = (
            build_selection_matrix((np.arange(len(stiffnesses)) + side) % size, size) for side in (0, 1)
        )
        return sparse.csr_array(build_diagonal(np.sqrt(stiffnesses)) @ (right - left))

    def build_root(self, power: int) -> sparse.csr_array:
        """Build a square root of M (M⁻¹G)^``power``."""
        root = self._stiffness_root if power % 2 else build_diagonal(np.sqrt(self._masses))
        for _ in range(power // 2):
            root = root @ build_diagonal(1 / self._masses) @ self._stiffness_root.T @ self._stiffness_root
        return sparse.csr_array(root)

    @cached_property
    def eigenvectors(self) -> np.ndarray:
        """The X with XᵀMX = I and XᵀGX = diag(``axis.eigenvalues``)."""
        if self.axis.is_periodic:
            return self.axis.basis
        scales = self._masses**-0.5
        stiffness = (self._stiffness_root.T @ self._stiffness_root).toarray()
        return linalg.eigh(stiffness * np.outer(scales, scales))[1] * scales[:, None]


def _multiply_kronecker(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array(sparse.kron(left, right, format="csr"))

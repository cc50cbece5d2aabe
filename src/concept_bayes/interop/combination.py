"""An AND of quadratic concepts as one quadratic concept (Lemm's Proposition 1): `Concept.combine`."""

from functools import cached_property

import jax
import numpy as np
from jax.tree_util import Partial
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.null_space import orthonormalize_columns
from concept_bayes.linalg.operators import MatVec, multiply_matrices
from concept_bayes.linalg.tracing import evaluate_eagerly
from concept_bayes.lowering.distances import LeafDistances
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.mixture import PriorMixture
from concept_bayes.lowering.term_values import TermValues
from concept_bayes.lowering.terms import intersect_term_null_spaces
from concept_bayes.lowering.tracing import require_concrete_values
from concept_bayes.model.concept import Concept, NamedArrays

MAX_DENSE_COMBINATION = 2500
"""Up to this many nodes the operator and the projector are NumPy arrays, of 50 MB each."""

_RANK_TOLERANCE = 1e-9  # for the singular values of rows whose entries are at most about 1


class Combination:
    """The identity Σ dᵢ² = (h − t̄)ᵀ O (h − t̄) + E₀, where h is the model's fields, flattened and concatenated.

    `Concept.combine` builds it, and each attribute is computed when it is first read. With ``sum_to_zero``, `equal`
    or a singular covariance, the identity is valid where the constraints hold; t̄ lies there.

    Attributes
    ----------
    operator : numpy.ndarray, scipy.sparse.csr_array or LinearOperator
        O = Σ Oᵢ.
    template : numpy.ndarray
        t̄ = O⁺ Σ Oᵢtᵢ.
    templates : dict of str to numpy.ndarray
        t̄ for each field.
    offset : float
        E₀, the minimum of Σ dᵢ².
    projector : numpy.ndarray or LinearOperator
        The orthogonal projector onto the subspace where O is positive definite.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=2))
    >>> both = (cb.near(h, 0, weight=1) & cb.near(h, [4, 8], weight=3)).combine()
    >>> both.template.round(6).tolist(), both.operator.diagonal().round(6).tolist()
    ([3.0, 6.0], [4.0, 4.0])
    """

    def __init__(self, ir: ModelIR, term_values: TermValues) -> None:
        self._ir, self._term_values, self._size = ir, term_values, ir.layout.user_size

    @cached_property
    def _distances(self) -> LeafDistances:
        return LeafDistances(self._ir, self._ir.gaussian_terms, self._term_values)

    @cached_property
    def _null_basis(self) -> sparse.csr_array:
        prior_basis = PriorMixture(self._ir, self._term_values).null_space.basis
        return intersect_term_null_spaces(prior_basis, self._ir.conjugate_terms, self._term_values)

    @cached_property
    def _user_null_basis(self) -> sparse.csr_array:
        return orthonormalize_columns(self._null_basis[: self._size])

    @cached_property
    def _minimizer(self) -> np.ndarray:
        """The unknowns that minimize Σ dᵢ², with the user's fields orthogonal to the null space."""
        assembly = self._ir.build_pinned_assembly(self._ir.fixed_multiplicities, self._null_basis)
        x, basis = np.zeros(self._ir.layout.size), self._user_null_basis
        x[assembly.columns] = assembly.build_gaussian(self._term_values, 1.0).mean
        x[: self._size] -= basis @ (basis.T @ x[: self._size])
        return x

    @cached_property
    def templates(self) -> dict[str, np.ndarray]:
        """t̄ for each field, by name."""
        fields = self._ir.layout.unstack_fields(self._minimizer.copy())
        return {name: fields[name] for name in self._ir.layout.user_fields}

    @property
    def template(self) -> np.ndarray:
        """t̄ = O⁺ Σ Oᵢtᵢ: in the field's shape if there is one field, and concatenated otherwise."""
        first, *others = self.templates.values()
        return self._minimizer[: self._size].copy() if others else first

    @cached_property
    def offset(self) -> float:
        """E₀, the minimum of Σ dᵢ²."""
        square_distances, _ = CompiledFunction(self._distances.to_jax_function())(self._minimizer)
        return float(self._ir.fixed_multiplicities[: len(square_distances)] @ square_distances)

    @cached_property
    def operator(self) -> np.ndarray | sparse.csr_array | LinearOperator:
        """O = Σ Oᵢ: an array up to 2,500 nodes; above that sparse or, with auxiliary fields, a LinearOperator."""
        rows, layout = self._distances.rows, self._ir.layout
        root = rows.matrix[:, : self._size]
        weighted_transpose = sparse.csr_array(
            (root * self._ir.fixed_multiplicities[rows.leaf_indices, None]).T
        )
        if not self._distances.has_auxiliary_fields:
            matrix = multiply_matrices(weighted_transpose, root)
            return matrix.toarray() if self._size <= MAX_DENSE_COMBINATION else matrix
        # The residuals at the minimizing auxiliary fields give the Schur complement.
        compute_residuals = CompiledFunction(Partial(_map_columns, self._distances.build_residual_function()))
        padding = ((0, layout.size - self._size), (0, 0))
        residuals_at_zero = compute_residuals(np.zeros((layout.size, 1)))
        return self._build_symmetric_operator(
            lambda x: weighted_transpose @ (compute_residuals(np.pad(x, padding)) - residuals_at_zero)
        )

    @cached_property
    def projector(self) -> np.ndarray | LinearOperator:
        """The projector onto the subspace where O is positive definite: an array up to 2,500 nodes."""
        null_basis, normals = self._user_null_basis, sparse.csr_array(self._ir.constraints[:, : self._size].T)
        normals = orthonormalize_columns(normals[:, np.flatnonzero(abs(normals).sum(0))])
        if not self._distances.support_constraints:
            return self._build_symmetric_operator(
                lambda x: x - null_basis @ (null_basis.T @ x) - normals @ (normals.T @ x)
            )
        # The directions in which a covariance is zero are excluded too, and need not be orthogonal to the others.
        excluded_rows = [null_basis.toarray().T, normals.toarray().T]
        for term, support_basis, _ in self._distances.support_constraints:
            matrix = term.affine.evaluate_matrix(self._term_values)[:, : self._size].toarray()
            excluded_rows.append((matrix - support_basis @ (support_basis.T @ matrix)) / np.abs(matrix).max())
        _, singular_values, right_vectors = np.linalg.svd(np.vstack(excluded_rows), full_matrices=False)
        excluded_basis = right_vectors[singular_values > _RANK_TOLERANCE]
        return self._build_symmetric_operator(lambda x: x - excluded_basis.T @ (excluded_basis @ x))

    def _build_symmetric_operator(self, apply_to_columns: MatVec) -> np.ndarray | LinearOperator:
        if self._size <= MAX_DENSE_COMBINATION:
            matrix = apply_to_columns(np.eye(self._size))
            return (matrix + matrix.T) / 2

        def multiply(x: np.ndarray) -> np.ndarray:
            return apply_to_columns(np.asarray(x, float).reshape(self._size, -1))

        shape = (self._size, self._size)
        return LinearOperator(
            shape, matvec=multiply, rmatvec=multiply, matmat=multiply, rmatmat=multiply, dtype=float
        )

    def __repr__(self) -> str:
        return f"Combination of {len(self._ir.logic.leaves)} concepts on {self._size:,} nodes"


def _map_columns(function: Partial, x: jax.Array) -> jax.Array:
    return jax.vmap(function, 1, 1)(x)


def combine_concepts(model: Concept, params: NamedArrays | None = None) -> Combination:
    """An AND of quadratic concepts and Gaussian data as one concept. `Concept.combine` documents the parameters."""
    require_concrete_values("combine()", model, 1.0, params)
    ir = evaluate_eagerly(lower_model)(model)
    if ir.logic.or_nodes:
        raise ValueError(
            f"The OR {ir.logic.or_nodes[0].name!r} is a mixture, which has no single operator or template. "
            "Combine each branch with the rest of the model, or use modes() or distribution()."
        )
    if not ir.is_gaussian:
        cause = (
            "a fuzzy OR or a distance()" if ir.product_terms else f"the data {ir.nonconjugate_data[0].name!r}"
        )
        raise ValueError(
            f"combine() needs quadratic concepts and linear Gaussian data, but the model contains {cause}. "
            "Remove that, or use modes() for the minima of the whole model."
        )
    return Combination(ir, evaluate_eagerly(ir.compute_term_values)(params))

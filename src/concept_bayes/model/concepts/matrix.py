"""Concepts from the user's operator, its square root, or its inverse."""

from dataclasses import field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, splu

from concept_bayes.linalg.null_space import intersect_null_space
from concept_bayes.linalg.operators import LinearMap, build_diagonal, build_identity, has_dense_pattern
from concept_bayes.linalg.select import MAX_DENSE_UNKNOWNS
from concept_bayes.model.checks import as_finite_array
from concept_bayes.model.concepts.kernels import CovarianceFunction, kernel
from concept_bayes.model.concepts.quadratic import (
    AxisModel,
    CommonArguments,
    QuadraticConcept,
    RootAndNullBasis,
    SquareRootConcept,
    support_kronecker,
    validate_arguments,
)
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, Operand, as_expression, lift_function
from concept_bayes.model.term import CovarianceTerm, Term
from concept_bayes.model.types import MatrixInput
from concept_bayes.registry import Uncompared, register, register_function

_RELATIVE_TOLERANCE = 1e-6  # of the largest entry: the error of a matrix that was computed in float32
_MAX_EIGENDECOMPOSITION_SIZE = 2500  # above it, a sparse Cholesky factor is tried first
_MAX_DENSE_INCIDENCE_SIZE = 64  # a dense operator's incidence root has n²/2 rows
_MEANING = "your own operator or covariance"


@support_kronecker
def concept(
    e: Expr,
    template: Operand | None = None,
    *,
    operator: MatrixInput | Expr | None = None,
    root: MatrixInput | Expr | None = None,
    covariance: MatrixInput | Expr | CovarianceFunction | None = None,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State a concept with your own matrix, used as given: d² = w (e − t)ᵀ O (e − t).

    Exactly one of ``operator``, ``root`` and ``covariance`` is required.

    Parameters
    ----------
    e : Expr
        A field, or an expression that is linear in fields. The matrices act on its values in C order.
    template : number, array or Expr, optional
        t; zero by default.
    operator : array, sparse matrix or Expr, optional
        O, symmetric and positive semi-definite. The prior is flat on its null space. An O that depends on
        parameters must have full rank.
    root : array, sparse matrix or Expr, optional
        Any W with O = WᵀW.
    covariance : array, sparse matrix, Expr or callable, optional
        O⁻¹, whose zero variances are constraints; or a covariance function, as in `kernel`.
    weight : number or Param, optional
        w, which is 1 unless it or ``sd`` is given.
    sd : number or Param, optional
        The geometric mean of the marginal sds of e − t, instead of ``weight``.
    name : str, optional
        The name of the concept in messages and results.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The matrices then describe one slice along it.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> round(concept(cb.Field("h", cb.Grid(x=2)), operator=[[1, -1], [-1, 1]]).energy({"h": [1, 3]}), 6)
    2.0
    """
    common = validate_arguments("concept", e, template, weight, sd, name)
    candidates = {"operator": operator, "root": root, "covariance": covariance}
    matrices = [(role, matrix) for role, matrix in candidates.items() if matrix is not None]
    if len(matrices) != 1:
        raise ValueError("Give concept() exactly one of operator=, root= and covariance=.")
    if callable(covariance):
        return kernel(e, covariance, template=template, weight=weight, sd=sd, name=name)
    return _build_matrix_concept(common, *matrices[0])


def _build_matrix_concept(common: CommonArguments, role: str, value: Any) -> QuadraticConcept:
    """``role`` is "operator", "root" or "covariance"."""
    subject, size = f"The {role}", common["e"].size
    matrix = common["e"].coordinates.align_matrix(value, subject, is_square=role != "root")
    epsilon = float(np.finfo(np.float32 if getattr(matrix, "dtype", None) == np.float32 else float).eps)
    if not (sparse.issparse(matrix) or isinstance(matrix, LinearOperator | Expr | jax.core.Tracer)):
        matrix = as_finite_array(matrix, subject)
    if len(matrix.shape) != 2 or matrix.shape[1] != size or (role != "root" and matrix.shape[0] != size):
        expected = f"({'any' if role == 'root' else size}, {size})"
        raise ValueError(
            f"{subject} has shape {matrix.shape}, but the expression's {size} values need {expected}."
        )
    if isinstance(matrix, Expr | jax.core.Tracer) and not isinstance(matrix, Constant):
        expression = as_expression(matrix, subject)
        if expression.fields:
            raise TypeError(f"{subject} may depend on parameters, but not on a field.")
        if role == "root":
            expression = lift_function(compute_gram_matrix, expression, coordinates=Coordinates((size, size)))
        return CustomMatrix(**common, matrix=expression, is_operator=role != "covariance")
    entries = LinearMap.from_operator(matrix.value if isinstance(matrix, Constant) else matrix).matrix.copy()
    entries.eliminate_zeros()
    as_finite_array(entries.data, subject)
    if role == "root":
        return CustomRoot(
            **common, root=entries, null_basis=intersect_null_space(build_identity(size), entries, None)
        )
    if abs(entries - entries.T).max() > _RELATIVE_TOLERANCE * abs(entries).max():
        cure = "Check its entries" if role == "covariance" else "If it is a W with O = WᵀW, pass it as root="
        raise ValueError(f"{subject} is not symmetric. {cure}, or take (A + A.T) / 2.")
    entries = sparse.csr_array((entries + entries.T) / 2)
    if role == "covariance":
        _check_semidefinite(entries, role)
        _check_dense_size(entries, role)
        return CustomMatrix(**common, matrix=Constant(entries.toarray()))
    root, null_basis = _factorize_operator(entries, epsilon)
    return CustomRoot(**common, root=root, null_basis=null_basis)


@register("GivenRoot", attributes={"null": Uncompared("null_basis")}, factory=concept)
class CustomRoot(SquareRootConcept):
    """A fixed operator, as a square root."""

    root: sparse.csr_array
    null_basis: sparse.csr_array

    kind, meaning, learns_sd = "concept", _MEANING, False

    @cached_property
    def root_and_null_basis(self) -> RootAndNullBasis:
        return self.root, self.null_basis


@register("GivenMatrix", factory=concept)
class CustomMatrix(QuadraticConcept):
    """A covariance or, if ``is_operator``, a positive definite operator that depends on parameters."""

    matrix: Expr
    is_operator: bool = field(default=False, repr=False)

    kind, meaning, learns_sd = "concept", _MEANING, False
    formula = "d² = weight · (e − t)ᵀ K⁻¹ (e − t)"

    @cached_property
    def _covariance(self) -> Expr:
        covariance, coordinates = self.matrix, self.matrix.coordinates
        if self.is_operator:
            covariance = lift_function(_invert_operator, covariance, coordinates=coordinates)
        if self.sd is not None:
            covariance = lift_function(_normalize_covariance, covariance, coordinates=coordinates)
        return covariance

    def build_marginal_variance(self) -> Expr:
        return super().build_marginal_variance() * lift_function(jnp.max, self._covariance)

    def build_terms(self, prefix: str) -> list[Term]:
        return [CovarianceTerm(self.residual, self._covariance, self.precision, self.is_operator)]


@register_function("gram")
def compute_gram_matrix(root: jax.Array) -> jax.Array:
    return root.T @ root


def _invert_operator(operator: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(operator), True), jnp.eye(len(operator)))


def _normalize_covariance(covariance: jax.Array) -> jax.Array:
    """Scale the positive variances to a geometric mean of 1. A NumPy array is processed by NumPy."""
    xp, variances = covariance.__array_namespace__(), covariance.diagonal()
    return covariance / xp.exp(xp.log(xp.where(variances > 0, variances, 1)).sum() / (variances > 0).sum())


def _check_dense_size(matrix: sparse.csr_array, role: str) -> None:
    if matrix.shape[0] > MAX_DENSE_UNKNOWNS:
        raise ValueError(
            f"This {role} needs dense algebra, whose limit is {MAX_DENSE_UNKNOWNS:,} rows. Pass a sparse root=."
        )


def _equilibrate_matrix(matrix: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix scaled symmetrically to a unit diagonal, and the scales."""
    scales = np.sqrt(np.abs(matrix.diagonal()))
    scales[scales == 0] = 1
    return sparse.csr_array(matrix / scales / scales[:, None]), scales


def _check_semidefinite(matrix: sparse.csr_array, role: str) -> None:
    """A matrix passes if it has a Cholesky factor after a diagonal shift by the rounding tolerance."""
    scaled, _ = _equilibrate_matrix(matrix)
    eigenvalue_bound = min(abs(scaled).sum(1).max(), np.linalg.norm(scaled.data))
    shifted = scaled + _RELATIVE_TOLERANCE * max(eigenvalue_bound, 1) * build_identity(matrix.shape[0])
    if has_dense_pattern(shifted):
        _check_dense_size(shifted, role)
        is_definite = not lapack.dpotrf(shifted.toarray())[1]
    else:
        is_definite = _compute_cholesky_root(shifted) is not None
    if not is_definite:
        raise ValueError(
            f"The {role} is not positive semi-definite: it has a negative eigenvalue, beyond rounding. "
            "Check its signs, or build it as a product A.T @ A."
        )


def _factorize_operator(
    operator: sparse.csr_array, epsilon: float
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return a W with O = WᵀW, as sparse as O allows, and a null basis. ``epsilon`` is the input's precision."""
    size = operator.shape[0]
    root = _compute_incidence_root(operator, max(1e-13, 4 * epsilon))
    if root is None and size > _MAX_EIGENDECOMPOSITION_SIZE and not has_dense_pattern(operator):
        root = _compute_cholesky_root(operator)
    if root is not None:
        return root, intersect_null_space(build_identity(size), root, None)
    _check_semidefinite(operator, "operator")
    _check_dense_size(operator, "operator")
    scaled, scales = _equilibrate_matrix(operator)
    eigenvalues, eigenvectors = linalg.eigh(scaled.toarray())
    is_zero = eigenvalues <= max((epsilon + 8 * np.finfo(float).eps) * eigenvalues[-1], -4 * eigenvalues[0])
    root = (eigenvectors[:, ~is_zero] * np.sqrt(eigenvalues[~is_zero])).T * scales
    return sparse.csr_array(root), sparse.csr_array(eigenvectors[:, is_zero] / scales[:, None])


def _compute_incidence_root(operator: sparse.csr_array, tolerance: float) -> sparse.csr_array | None:
    """Return a root with one row for each edge, if O is diagonally dominant, as a graph Laplacian is."""
    if has_dense_pattern(operator) and operator.shape[0] > _MAX_DENSE_INCIDENCE_SIZE:
        return None
    diagonal = operator.diagonal()
    excess = 2 * diagonal - abs(operator).sum(1)
    if (excess < -tolerance * diagonal).any() or (diagonal < 0).any():
        return None
    edges = sparse.triu(operator, 1, format="coo")
    magnitudes = np.sqrt(np.abs(edges.data))
    values = np.concatenate([magnitudes, magnitudes * np.sign(edges.data)])
    indices = np.tile(np.arange(edges.nnz), 2), np.concatenate([edges.row, edges.col])
    edge_rows = sparse.csr_array((values, indices), shape=(edges.nnz, len(diagonal)))
    node_rows = build_diagonal(np.sqrt(np.maximum(excess, 0)))[np.flatnonzero(excess > tolerance * diagonal)]
    return sparse.vstack([edge_rows, node_rows], format="csr")


def _compute_cholesky_root(operator: sparse.csr_array) -> sparse.csr_array | None:
    """Return a sparse Cholesky root, if every pivot is positive and above 1e-8 of its diagonal entry."""
    try:
        lu = splu(operator.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:
        return None
    pivots = lu.U.diagonal()
    if (
        (lu.perm_r != lu.perm_c).any()
        or (pivots[lu.perm_c] < 1e-8 * operator.diagonal()).any()
        or pivots.min() <= 0
    ):
        return None
    return sparse.csr_array(build_diagonal(pivots**-0.5) @ sparse.csr_array(lu.U))[:, lu.perm_c]

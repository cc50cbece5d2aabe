"""The normalized prior density of the user's fields, as a JAX function of the fields and the parameters.

At concrete parameters the host's factorizations give it, at any size. Under traced parameters, the log normalizers
are the host's at reference parameters plus their change from there, which JAX can differentiate.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial
from scipy import linalg

from concept_bayes.interop.roots import MAX_DENSE_ROOT
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.operators import matrix_to_jax_function
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.mixture import PriorMixture
from concept_bayes.lowering.normalizer import ClosedFormNormalizer
from concept_bayes.lowering.term_values import TermValues
from concept_bayes.lowering.terms import LoweredTerm, select_active_terms, select_covariance_terms
from concept_bayes.model.expression import Values


class UntraceableDensityError(ValueError):
    """The prior density of the fields is singular, or too large to differentiate with respect to the parameters."""


def find_term_parameters(ir: ModelIR, terms: Sequence[LoweredTerm]) -> set[str]:
    """The names of the parameters on which ``terms`` depend."""
    scalars = [ir.value_index.scalars[index] for term in terms for index in term.scalar_indices]
    arrays = [ir.value_index.arrays[index] for term in terms for index in term.array_indices]
    return {name for expression in scalars + arrays for name in expression.params}


def build_prior_density(mixture: PriorMixture, beta: float, is_traced: bool) -> Partial:
    """The JAX function from the fields and parameters by name to (log density, log responsibilities).

    Unless ``is_traced``, the prior's parameters are fixed at ``mixture.term_values``.
    """
    ir = mixture.ir
    if is_traced:
        require_nonsingular_prior(mixture)
    evaluate_terms = _build_traced_terms(mixture, beta) if is_traced else None
    return Partial(
        _compute_prior_density,
        ir.layout.build_stack_function(),
        evaluate_terms or Partial(_evaluate_fixed_terms, mixture.distances.to_jax_function()),
        mixture.build_density_function(beta),
        # Without an OR, the mixture's density omits the normalizer.
        0.0 if ir.logic.or_nodes else mixture.compute_log_normalizer(mixture.leaf_counts[0], beta),
        [term.energy.to_jax_function() for term in ir.product_terms],
        beta,
    )


def require_nonsingular_prior(mixture: PriorMixture) -> None:
    """Raise `UntraceableDensityError` if a covariance is singular, or may be at another length."""
    singular_terms = [constraint.term for constraint in mixture.distances.support_constraints]
    for term in select_covariance_terms(mixture.ir.prior_terms):
        source = term.source_term
        if term in singular_terms or (source.matrix.params and not source.is_well_conditioned):
            raise UntraceableDensityError(
                f"A covariance of {min(term.residual.fields)!r} is singular or may become so, as that of rbf() does, "
                "so the field has no differentiable density. Use matern() with a small nu, give "
                "compute_log_density() concrete params=, or use numpyro_sample()."
            )


def _compute_prior_density(
    stack_fields: Partial,
    evaluate_terms: Partial,
    mixture_density: Partial,
    log_normalizer: float,
    product_energies: list[Partial],
    beta: float,
    variables: Values,
) -> tuple[jax.Array, jax.Array]:
    square_distances, violation_counts, log_normalizer_changes = evaluate_terms(
        variables, stack_fields(variables)
    )
    log_weights, *structure = mixture_density.args
    energy, log_responsibilities = mixture_density.func(
        log_weights - log_normalizer_changes, *structure, square_distances, violation_counts
    )
    product_energy = sum(function(variables) for function in product_energies)
    return -energy - log_normalizer - beta * product_energy, log_responsibilities


def _evaluate_fixed_terms(
    distances: Partial, variables: Values, x: jax.Array
) -> tuple[jax.Array, jax.Array, float]:
    square_distances, violation_counts = distances(x)
    return square_distances, violation_counts, 0.0


def _build_traced_terms(mixture: PriorMixture, beta: float) -> Partial:
    """The traced counterpart of `_evaluate_fixed_terms`."""
    ir, layout = mixture.ir, mixture.ir.layout
    leaf_integrals = []
    for leaf_index in range(len(ir.logic.leaves)):
        terms = [term for term in ir.prior_terms if term.multiplicity_index == leaf_index]
        columns = np.unique(np.concatenate([np.zeros(0, int), *(term.affine.columns for term in terms)]))
        leaf_integrals.append(_build_integral(ir, terms, columns[columns >= layout.user_size], None))
    normalizers = [_build_log_normalizer(mixture, leaf_counts, beta) for leaf_counts in mixture.leaf_counts]
    function = Partial(
        _evaluate_traced_terms,
        ir.value_index.to_jax_function(),
        leaf_integrals,
        normalizers,
        mixture.leaf_counts > 0,
    )
    zero_changes = Partial(function.func, *function.args, 0.0)
    reference = CompiledFunction(zero_changes, 0)(dict(mixture.term_values.params), np.zeros(layout.size))[2]
    return Partial(function.func, *function.args, reference)


def _evaluate_traced_terms(
    evaluate_term_values: Partial,
    leaf_integrals: list[Partial],
    normalizers: list[Partial],
    has_leaf: jax.Array,
    reference: jax.Array,
    variables: Values,
    x: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    term_values = evaluate_term_values(variables)
    log_volumes, square_distances = jnp.array([integrate(variables, x) for integrate in leaf_integrals]).T
    log_normalizers = jnp.stack([function(term_values, jnp.zeros_like(x)) for function in normalizers])
    return (
        square_distances,
        jnp.zeros_like(square_distances),
        log_normalizers - has_leaf @ log_volumes - reference,
    )


def _build_log_normalizer(mixture: PriorMixture, leaf_counts: np.ndarray, beta: float) -> Partial:
    """The JAX function (term values, x = 0) ↦ log Z of one configuration, up to a constant."""
    ir, multiplicities = mixture.ir, np.append(leaf_counts, 0 * leaf_counts)
    normalizer = ir.build_normalizer(multiplicities, mixture.null_space.basis, mixture.term_values, beta)
    components = normalizer.factored_components
    integrals = [
        _build_integral(ir, terms, np.setdiff1d(columns, normalizer.pivot_indices), leaf_counts)
        for terms, columns in components
        if find_term_parameters(ir, terms)
    ]
    covariances = [
        (term.source_term.matrix.to_jax_function(), term.weight.to_jax_function())
        for term in select_covariance_terms(select_active_terms(ir.normalized_prior_terms, multiplicities))
        if not any(term in component.terms for component in components)
    ]
    return Partial(_compute_log_normalizer, normalizer.closed_form, covariances, integrals, beta)


def _compute_log_normalizer(
    closed_form: ClosedFormNormalizer,
    isolated_covariances: list[tuple[Partial, Partial]],
    integrals: list[Partial],
    beta: float,
    term_values: TermValues[jax.Array],
    zeros: jax.Array,
) -> jax.Array:
    total, params = closed_form.evaluate(term_values.scalars), term_values.params
    for matrix, weight in isolated_covariances:
        total += jnp.log(jnp.diagonal(_compute_cholesky(matrix, weight, params))).sum()
    for integrate in integrals:
        log_volume, square_distance = integrate(params, zeros)
        total += log_volume - beta / 2 * square_distance
    return total


def _build_integral(
    ir: ModelIR, terms: Sequence[LoweredTerm], columns: np.ndarray, leaf_counts: np.ndarray | None
) -> Partial:
    """The JAX function (params, x) ↦ (−½ log det O, min Σ d²) over the unknowns ``columns``, where x is zero."""
    if len(columns) > MAX_DENSE_ROOT:
        raise UntraceableDensityError(
            f"The prior of {min(terms[0].residual.fields)!r} has no closed-form density, so traced parameters need "
            f"dense algebra, for up to {MAX_DENSE_ROOT:,} unknowns, but there are {len(columns):,}. Give "
            "compute_log_density() concrete params=, use a coarser grid, or use sample()."
        )
    constraints = ir.layout.select_constraints(columns)[:, columns].toarray()
    weighted_terms = [
        (
            term.residual.to_jax_function(),
            term.affine.build_augmented_function(columns),
            _build_row_weighting(term),
            1.0 if leaf_counts is None else leaf_counts[term.multiplicity_index],
        )
        for term in terms
    ]
    feasible_basis = linalg.null_space(constraints) if len(constraints) else None
    return Partial(_integrate_terms, ir.layout.build_unstack_function(), weighted_terms, feasible_basis)


def _build_row_weighting(term: LoweredTerm) -> list[Partial]:
    """Functions (params, residuals as columns) ↦ rows, whose squares sum to the d² of each column."""
    return [
        Partial(_weight_by_root, matrix_to_jax_function(block.root), block.weight.to_jax_function())
        for block in term.blocks
    ] + [
        Partial(
            _whiten_by_covariance, each.source_term.matrix.to_jax_function(), each.weight.to_jax_function()
        )
        for each in select_covariance_terms([term])
    ]


def _weight_by_root(root: Partial, weight: Partial, params: Values, residuals: jax.Array) -> jax.Array:
    return jnp.sqrt(weight(params)).reshape(-1, 1) * jax.vmap(root, 1, 1)(residuals)


def _whiten_by_covariance(
    matrix: Partial, weight: Partial, params: Values, residuals: jax.Array
) -> jax.Array:
    return solve_triangular(_compute_cholesky(matrix, weight, params), residuals, lower=True)


def _compute_cholesky(matrix: Partial, weight: Partial, params: Values) -> jax.Array:
    return jnp.linalg.cholesky(matrix(params)) / jnp.sqrt(weight(params).reshape(()))


def _integrate_terms(
    unstack_fields: Partial,
    terms: list[tuple[Partial, Partial, list[Partial], float]],
    feasible_basis: jax.Array | None,
    params: Values,
    x: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    variables, blocks = {**params, **unstack_fields(x)}, []
    for residual, augmented_matrix, weightings, multiplicity in terms:
        matrix = augmented_matrix(params)[:, :-1]
        matrix = matrix if feasible_basis is None else matrix @ feasible_basis
        matrix = jnp.column_stack([matrix, residual(variables).ravel()])
        blocks += [jnp.sqrt(multiplicity) * weight_rows(params, matrix) for weight_rows in weightings]
    rows = jnp.vstack(blocks or [jnp.zeros((0, 1))])
    residuals, log_volume = rows[:, -1], jnp.zeros(())
    if rows.shape[1] > 1:
        orthogonal, upper = jnp.linalg.qr(rows[:, :-1])
        residuals -= orthogonal @ (residuals @ orthogonal)
        log_volume = -jnp.log(jnp.abs(jnp.diagonal(upper))).sum()
    return log_volume, residuals @ residuals

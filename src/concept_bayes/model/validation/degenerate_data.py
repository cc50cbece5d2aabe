"""Rejects data that a model fits exactly with fewer degrees of freedom than values, if the noise is learned.

The likelihood then grows as sd⁻ᵐ when the noise sd goes to zero, where m counts the redundant values. The
posterior is improper unless the prior of the noise vanishes faster.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from scipy.sparse.linalg import LinearOperator, lsmr

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.values import format_items
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.model.concept import Concept, DataConcept
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.defaults.data_scales import build_field_map, estimate_scale, get_constant_offset
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.expression import Expr
from concept_bayes.model.field import LinearExpr
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.parameter_space import ParameterSpace, sample_parameters

_TAIL_POINTS = np.array([25.0, 30.0])  # on the unconstrained scale, where a log prior density is asymptotic
_MIN_TAIL_DECAY = 1e-3  # of the log integrand between those points, for it to count as integrable
_EXACT_FIT_TOLERANCE = 1e-9  # relative to the scale of y
_MAX_LSMR_ITERATIONS = 2000


def check_noise_is_proper(data: DataConcept, concepts: Sequence[Concept], beta: float) -> None:
    """Raise ValueError if constant values or duplicate rows of ``data`` make its learned noise improper."""
    if not isinstance(data, Observation):
        return
    sd = data.noise_sd
    if sd is None or sd.fields or len(sd.params) != 1 or len(data.values) < 2:
        return
    other_data = (other for other in concepts if isinstance(other, DataConcept) and other is not data)
    if any(sd.params.keys() & other.params.keys() for other in other_data):
        return
    remedy = "give sd= a fixed value, or a prior that vanishes at zero, such as LogNormal"
    offset = get_constant_offset(data.predictors[0])
    is_constant = not np.ptp(data.values) and (offset is None or not np.ptp(offset))
    if is_constant and _diverges_at_zero(sd, beta * (len(data.values) - 1)):
        raise ValueError(
            f"The data {data.name!r} are constant: every value of y is {data.values[0]:g}, so the learned "
            f"noise would collapse to zero. Check that y is the right column, or {remedy}."
        )
    if (duplicates := _find_exact_duplicates(data, concepts)) is None:
        return
    duplicate_rows, original_rows = duplicates
    if _diverges_at_zero(sd, beta * len(duplicate_rows)):
        raise ValueError(
            f"The data {data.name!r} have duplicate rows: rows {format_items(duplicate_rows)} repeat rows "
            f"{format_items(original_rows)} (counting from 0), with the same y. No replicates differ, so the "
            f"learned noise would collapse to zero, and its posterior is improper. Drop the duplicates, or {remedy}."
        )


def _find_exact_duplicates(
    data: Observation, concepts: Sequence[Concept]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows that repeat an earlier one, and those earlier rows; None unless the fields can fit y exactly."""
    predictor, rows = data.predictors[0], data.observed_indices
    if not isinstance(predictor, LinearExpr) or pd.Index(data.values).is_unique:
        return None
    if any(term.has_vector_multiplier for term in predictor.terms):
        return None
    design = _build_design_operator(predictor, rows, concepts)
    # Equal rows of the design, and almost surely no others, give equal products with a random vector.
    products = design.matvec(np.random.default_rng(0).normal(size=design.shape[1]))
    _, first_indices, groups = np.unique(products, return_index=True, return_inverse=True)
    originals = first_indices[groups]
    duplicates = np.flatnonzero(originals != np.arange(len(rows)))
    if not len(duplicates) or (data.values != data.values[originals]).any():
        return None
    target = data.values
    if predictor.offset is not None:
        params = {
            name: draws[:1] for name, draws in sample_parameters(predictor.offset.params.values()).items()
        }
        target = target - evaluate_expression(predictor.offset, params, 1).ravel()[rows]
    if len(first_indices) > design.shape[1] or (target != target[originals]).any():
        return None
    solution = lsmr(design, target, atol=1e-14, btol=1e-14, conlim=0, maxiter=_MAX_LSMR_ITERATIONS)[0]
    if np.abs(design.matvec(solution) - target).max() > _EXACT_FIT_TOLERANCE * estimate_scale(target):
        return None
    return rows[duplicates], rows[originals[duplicates]]


def _build_design_operator(
    predictor: LinearExpr, rows: np.ndarray, concepts: Sequence[Concept]
) -> LinearOperator:
    """The map from the free values of all fields to ``rows`` of ``predictor``."""
    kernel_fields = {
        name
        for concept in concepts
        if isinstance(concept, QuadraticConcept) and concept.is_covariance_function
        for name in concept.e.fields
    }
    field_maps = []
    for name, field in predictor.fields.items():
        field_map = build_field_map(predictor, field)
        # Under a covariance function, coincident nodes have one value.
        if name in kernel_fields and (groups := field.domain.group_coincident_nodes()) is not None:
            field_map = field_map @ build_selection_matrix(groups, groups.max() + 1)
        field_maps.append(field_map)
    stops = np.cumsum([field_map.shape[1] for field_map in field_maps])

    def apply_design(x: np.ndarray) -> np.ndarray:
        pairs = zip(field_maps, np.split(x, stops[:-1]), strict=True)
        return np.sum([field_map.apply(values) for field_map, values in pairs], axis=0)[rows]

    def apply_adjoint(y: np.ndarray) -> np.ndarray:
        padded = np.bincount(rows, y, predictor.size)
        return np.concatenate([field_map.apply_adjoint(padded) for field_map in field_maps])

    return LinearOperator((len(rows), stops[-1]), apply_design, apply_adjoint, dtype=float)


def _diverges_at_zero(sd: Expr, exponent: float) -> bool:
    """Whether sd^(−``exponent``) has no finite prior mean, judged by the slope in each tail of the parameter."""
    space = ParameterSpace(sd.params.values())
    if space.size != 1 or space.params[0].is_discrete:
        return False
    evaluate_tails = Partial(_evaluate_tails, space.to_jax_function(), sd.to_jax_function())
    log_priors, log_sds = CompiledFunction(evaluate_tails, optimization_level=0)(
        np.r_[-_TAIL_POINTS, _TAIL_POINTS]
    )
    with np.errstate(invalid="ignore"):
        changes = np.diff((log_priors - exponent * log_sds).reshape(2, 2))
    return bool((changes > -_MIN_TAIL_DECAY).any())


def _evaluate_tails(
    constrain_theta: Partial, evaluate_sd: Partial, thetas: jax.Array
) -> tuple[jax.Array, jax.Array]:
    values, log_priors = jax.vmap(constrain_theta)(thetas[:, None])
    return log_priors, jnp.log(jnp.nanmin(jax.vmap(evaluate_sd)(values).reshape(len(thetas), -1), axis=1))

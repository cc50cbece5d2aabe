"""Rejects an omitted template if the level of the data is implausible under a prior that is centred on zero."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtr

from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.defaults.data_scales import get_constant_offset
from concept_bayes.model.defaults.fill import Defaults, list_distinct_nodes
from concept_bayes.model.defaults.level_fit import LevelFit, Response
from concept_bayes.model.defaults.levels import LevelConstraint, compute_prior_mean, group_level_constraints
from concept_bayes.model.defaults.predictor import LinearPredictor, list_linear_predictors
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.parameter_space import PRIOR_DRAW_COUNT, sample_parameters

type _ConstraintsByField = Mapping[str, Sequence[LevelConstraint]]

# A level is rejected if it is further from zero than this many prior sds, and has less than this tail probability.
_MAX_SDS = 3.0
_MIN_PROBABILITY = 0.01

_PRIOR_QUANTILE = 0.9  # the value that stands for a learned sd


def check_templates(defaults: Defaults, beta: float = 1.0) -> None:
    """Raise ValueError if the level of a data set contradicts a template that was left at zero.

    The check is skipped for a predictor with an intercept whose prior the user has stated.
    """
    if not defaults.zero_centered:
        return
    nodes = list_distinct_nodes(defaults.model)
    constraints = group_level_constraints(nodes)
    defaulted_names = defaults.zero_centered | defaults.centered
    # The constraints that may be at fault: those of the fields for which the user gave no template at all.
    suspects = {
        name: zero_centered
        for name, group in constraints.items()
        if (zero_centered := [item for item in group if item.concept.name in defaults.zero_centered])
        and all(item.concept.name in defaulted_names for item in group)
    }
    constraints |= suspects
    prior_means = {name: compute_prior_mean(group) for name, group in constraints.items()}
    for name, group in constraints.items():
        if _have_different_templates(group):
            prior_means[name][:] = np.nan  # any branch of an OR may fit the level
    for predictor in list_linear_predictors(nodes):
        for response in predictor.responses if suspects.keys() & predictor.fields.keys() else ():
            intercepts = _find_intercept_concepts(predictor, response, constraints)
            is_level_stated = predictor.has_intercept_parameter(response) or any(
                item.has_template and item.concept.name not in defaulted_names for item in intercepts
            )
            if is_level_stated:
                continue
            if (fit := predictor.fit_level(response, np.ones(len(response.values)), prior_means)) is None:
                continue
            weights = _compute_level_weights(predictor, response, constraints)
            culprits = [item.concept for item in intercepts if item.field.name in suspects]
            culprits += [
                suspects[name][0].concept for name in weights if name in suspects and weights[name].any()
            ]
            if not culprits or any(map(predictor.has_unknown_multiplier, weights)):
                continue
            if (prior_sd := _find_contradicted_sd(fit, weights, constraints, beta)) is not None:
                raise ValueError(_format_error(predictor, response, fit, culprits[0], prior_sd))


def _have_different_templates(constraints: Sequence[LevelConstraint]) -> bool:
    offsets = (get_constant_offset(constraint.concept.residual) for constraint in constraints)
    return len({0.0 if offset is None else float(offset.mean()) for offset in offsets}) > 1


def _find_intercept_concepts(
    predictor: LinearPredictor, response: Response, constraints: _ConstraintsByField
) -> list[LevelConstraint]:
    """The constraints that act on an intercept of ``response``."""
    return [
        constraint
        for name in predictor.field_maps
        if name in constraints and (nodes := predictor.list_intercept_nodes(name, response))
        for constraint in constraints[name]
        if np.isin(nodes, constraint.nodes).any()
    ]


def _compute_level_weights(
    predictor: LinearPredictor, response: Response, constraints: _ConstraintsByField
) -> dict[str, np.ndarray]:
    """For each constrained field, the weights of its nodes in the mean of the predictor over ``response``."""
    row_weights = np.bincount(response.rows, minlength=predictor.size) / len(response.rows)
    if response.reference_rows is not None:
        row_weights -= np.bincount(response.reference_rows, minlength=predictor.size) / len(response.rows)
    return {
        name: field_map.apply_adjoint(row_weights)
        for name, field_map in predictor.field_maps.items()
        if name in constraints
    }


def _find_contradicted_sd(
    fit: LevelFit, weights: Mapping[str, np.ndarray], constraints: _ConstraintsByField, beta: float
) -> float | None:
    """The median prior sd of one value of the predictor if the fitted level contradicts it, and otherwise None."""
    variances = [
        (name, concept, concept.build_marginal_variance())
        for name in weights
        for concept, _, _ in constraints[name]
    ]
    params = {name: param for *_, variance in variances for name, param in variance.params.items()}
    if params and abs(fit.level) <= fit.data_scale:  # saves drawing from the priors
        return None
    draws, draw_count = sample_parameters(params.values()), PRIOR_DRAW_COUNT if params else 1
    # For each field, the largest contribution of any of its concepts to the variance of one value and of the level.
    contributions = {name: np.zeros((2, draw_count)) for name in weights}
    for name, concept, variance in variances:
        factors = np.array([[np.abs(weights[name]).sum() ** 2], [concept.bound_sum_variance(weights[name])]])
        contribution = factors * evaluate_expression(variance, draws, draw_count) / beta
        contributions[name] = np.maximum(contributions[name], contribution)
    value_sds, level_sds = np.sqrt(np.sum(list(contributions.values()), axis=0))
    value_sd = float(np.quantile(value_sds, _PRIOR_QUANTILE))
    if params:
        # The variance of a value about the level appears as scatter in the data, which bounds a learned sd.
        scatter_sds = np.sqrt(np.maximum(value_sds**2 - level_sds**2, 0))
        level_sds = level_sds / np.maximum(1, scatter_sds / (_MAX_SDS * fit.data_scale))
    probability = 2 * ndtr(-abs(fit.level) / np.hypot(level_sds, fit.standard_error)).mean()
    is_distant = abs(fit.level) > _MAX_SDS * (min(value_sd, fit.data_scale) if params else value_sd)
    return float(np.median(value_sds)) if value_sd and is_distant and probability < _MIN_PROBABILITY else None


def _format_error(
    predictor: LinearPredictor, response: Response, fit: LevelFit, concept: QuadraticConcept, prior_sd: float
) -> str:
    link = "" if response.link == "identity" else f" on the {response.link} scale"
    return (
        f"The level of the data {predictor.data.name!r} is {fit.level:.4g}{link}, but {concept.kind}() on "
        f"{concept.e!r} has no template=, so it is centred on zero, and its prior sd of {prior_sd:.3g} does not "
        "reach that level. Give template= the level that you expect (template=0 keeps zero), add an intercept, "
        "or omit the strength to centre it on the data."
    )

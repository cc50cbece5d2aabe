"""The level of each field that fits the data, which is its default template."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from concept_bayes.model.concept import Concept
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.defaults.level_fit import Response
from concept_bayes.model.defaults.predictor import (
    MAX_PRIOR_SDS,
    LinearPredictor,
    is_constant,
    list_linear_predictors,
)
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.expression import Constant
from concept_bayes.model.field import Field

_MAX_COMPONENT_COUNT = 64  # of a grid whose labels are given separate levels
_ROUNDING_TOLERANCE = 1e-6  # relative; a smaller column or level is treated as zero


class LevelConstraint(NamedTuple):
    """A concept that acts directly on ``nodes`` of ``field``, and penalises their level."""

    concept: QuadraticConcept
    field: Field
    nodes: np.ndarray

    @property
    def has_template(self) -> bool:
        """Whether the concept has a template, as an argument or as an offset of its expression."""
        return self.concept.template is not None or self.concept.e.offset is not None


def find_level_constraint(concept: Concept) -> LevelConstraint | None:
    if isinstance(concept, QuadraticConcept) and concept.penalizes_constant and concept.e.node_selection:
        return LevelConstraint(concept, *concept.e.node_selection)
    return None


def group_level_constraints(concepts: Iterable[Concept]) -> dict[str, list[LevelConstraint]]:
    """The level constraints among ``concepts``, by field name."""
    groups: dict[str, list[LevelConstraint]] = {}
    for constraint in filter(None, map(find_level_constraint, concepts)):
        groups.setdefault(constraint.field.name, []).append(constraint)
    return groups


def compute_prior_mean(
    constraints: Sequence[LevelConstraint], default: np.ndarray | None = None
) -> np.ndarray:
    """The mean of the templates at each node of one field; NaN where the level is flat or learned.

    An omitted template counts as ``default``, which has a value for each node, or else as zero.
    """
    total, count = np.zeros((2, constraints[0].field.size))
    for concept, _, nodes in constraints:
        count[nodes] += 1
        offset = concept.residual.offset
        if len(concept.residual.terms) > 1 or not isinstance(offset, Constant | None):
            total[nodes] = np.nan
        elif offset is not None:
            total[nodes] -= offset.value.ravel()
        elif concept.template is None and default is not None:
            total[nodes] += default[nodes]
    return np.asarray(total / np.where(count > 0, count, np.nan))


class _LevelDirection(NamedTuple):
    """The nodes of a field that share a level, and their column in the one response that depends on them."""

    field_name: str
    is_member: np.ndarray
    response: Response
    column: np.ndarray


class LevelEstimator:
    """Estimates the level of each field from the data, given the templates of the other fields.

    Parameters
    ----------
    concepts : sequence of Concept
        Every node of the model.
    centered_names : sequence of str
        The fields whose omitted template is to be their level. Each is fitted with the earlier ones at their
        levels, so that a sum of fields counts the level once.
    """

    def __init__(self, concepts: Sequence[Concept], centered_names: Sequence[str]) -> None:
        self._predictors, self._centered_names = list_linear_predictors(concepts), centered_names
        self._constraints = group_level_constraints(concepts)
        self._prior_means = {name: compute_prior_mean(group) for name, group in self._constraints.items()}
        self._centered_levels: dict[str, np.ndarray] = {}  # NaN at the nodes whose level is not known yet
        for predictor in self._predictors:
            if names := [name for name in centered_names if name in predictor.fields]:
                self._fit_predictor(predictor, names, self._centered_levels)

    def estimate_level(self, name: str) -> np.ndarray | None:
        """The level at each node of a field; None if the data do not determine it, or another term can fit it."""
        predictors = [predictor for predictor in self._predictors if name in predictor.fields]
        levels = self._centered_levels
        if name not in self._centered_names:
            levels = {}
            for predictor in predictors:
                self._fit_predictor(predictor, [name], levels)
        if name not in levels or np.isnan(levels[name]).all():
            return None
        # A reference class has level zero. Any other unobserved nodes take the mean level.
        has_classes = any(predictor.class_count for predictor in predictors)
        return np.nan_to_num(levels[name], nan=0.0 if has_classes else float(np.nanmean(levels[name])))

    def _iterate_directions(self, predictor: LinearPredictor, name: str) -> Iterator[_LevelDirection]:
        """One for the field, or one for each class, or for each label of a grid if a concept acts on only some."""
        field, field_map = predictor.fields[name], predictor.field_maps[name]
        memberships = predictor.build_level_directions(name) > 0
        if len(memberships) == 1 and any(axis.is_label for axis in field.domain.axes):
            components = field.domain.find_components()
            component_count = components.max() + 1
            if component_count <= _MAX_COMPONENT_COUNT and any(
                len(set(components[constraint.nodes])) < component_count
                for constraint in self._constraints.get(name, ())
            ):
                memberships = components == np.arange(component_count)[:, None]
        for is_member in memberships:
            image = field_map.apply(is_member.astype(float))
            probe_image = field_map.apply(is_member * np.cos(np.arange(field.size)))
            tolerance = _ROUNDING_TOLERANCE * np.abs(probe_image).max()
            directions = [
                _LevelDirection(name, is_member, response, column)
                for response in predictor.responses
                if np.abs(column := response.select_rows(image)).max(initial=0) > tolerance
            ]
            if len(directions) == 1:
                yield directions[0]

    def _fit_predictor(
        self, predictor: LinearPredictor, names: Sequence[str], levels: dict[str, np.ndarray]
    ) -> None:
        """Add to ``levels`` those of the fields ``names`` that ``predictor`` determines."""
        max_intercept = sum(self._compute_max_intercept(predictor, name) for name in predictor.field_maps)
        if max_intercept == np.inf:
            return
        directions = [
            item for name in predictor.field_maps for item in self._iterate_directions(predictor, name)
        ]
        prior_means = self._prior_means | {
            name: np.nan_to_num(levels.get(name, np.zeros(predictor.fields[name].size))) for name in names
        }

        def is_pending(direction: _LevelDirection) -> bool:
            name = direction.field_name
            is_unknown = name not in levels or np.isnan(levels[name][direction.is_member]).all()
            return bool(name in names and not predictor.has_unknown_multiplier(name) and is_unknown)

        def set_level(direction: _LevelDirection, level: float) -> None:
            unknown = np.full(len(direction.is_member), np.nan)
            levels.setdefault(direction.field_name, unknown)[direction.is_member] = level

        for response in predictor.responses:
            candidates = _select_level_directions(
                [item for item in directions if item.response is response], len(predictor.fields)
            )
            pending = list(filter(is_pending, candidates))
            # Constant columns are collinear: the first takes the whole level, and the others have level zero.
            are_collinear = any(is_constant(item.column) for item in candidates)
            for direction in pending[:1] if are_collinear else pending:
                others = [item for item in pending if item is not direction]
                nuisance = [
                    predictor.field_maps[item.field_name].apply(item.is_member.astype(float))
                    for item in ([] if are_collinear else others)
                ]
                fit = predictor.fit_level(response, direction.column, prior_means, nuisance)
                if fit is None or abs(fit.level) < max_intercept:
                    continue
                set_level(
                    direction, fit.level if abs(fit.level) > _ROUNDING_TOLERANCE * fit.standard_error else 0
                )
                for other in others if are_collinear else ():
                    set_level(other, 0)
        for name in names:
            if name in self._centered_names and name in levels:
                self._prior_means[name] = compute_prior_mean(
                    self._constraints[name], np.nan_to_num(levels[name])
                )

    def _compute_max_intercept(self, predictor: LinearPredictor, name: str) -> float:
        """The largest level that the prior of a field's intercept allows; zero if it has no intercept."""
        if (intercept := predictor.find_intercept(name)) is None:
            return 0.0
        concepts = [concept for concept, _, nodes in self._constraints.get(name, ()) if intercept in nodes]
        if not concepts or any(
            concept.params or (concept.sd is None and concept.weight is None) for concept in concepts
        ):
            return np.inf
        variances = [evaluate_expression(concept.build_marginal_variance(), {}, 1)[0] for concept in concepts]
        return MAX_PRIOR_SDS * float(np.sqrt(max(variances)))


def _select_level_directions(directions: list[_LevelDirection], field_count: int) -> list[_LevelDirection]:
    """Of the directions of one response, those that represent its level.

    These are the constant columns. Without one, they are the columns of a single field that is observed through
    weights, or of fields that partition the rows. Any other column is an effect, which stays centred on zero.
    """
    if constant_directions := [item for item in directions if is_constant(item.column)]:
        return constant_directions
    if directions and (field_count == 1 or is_constant(np.sum([item.column for item in directions], axis=0))):
        return [item for item in directions if item.column.min() >= 0 or item.column.max() <= 0]
    return []

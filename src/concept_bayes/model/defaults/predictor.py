"""The linear predictor of a data set as a small regression, which determines the terms that can fit its level."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from concept_bayes.linalg.operators import LinearMap, build_identity
from concept_bayes.model.concept import Concept, DataConcept
from concept_bayes.model.defaults.data_scales import build_field_map
from concept_bayes.model.defaults.level_fit import LevelFit, Response, fit_level
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.field import LinearExpr
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.parameter_space import PRIOR_DRAW_COUNT, sample_parameters

MAX_PRIOR_SDS = 4.0  # the largest level, in prior sds, that a term with a proper prior is taken to represent

# Limits on the dense design matrix of the fit.
_MAX_NUISANCE_COLUMNS = 64
_MAX_DESIGN_ENTRIES = 2**23

_NORMAL_UPPER_QUARTILE = 0.674


class LinearPredictor:
    """The predictor ``expression`` of ``data``, as the columns of a small regression."""

    def __init__(self, data: DataConcept, expression: LinearExpr) -> None:
        self.data, self.expression = data, expression
        self.fields, self.size = expression.fields, expression.size
        self.class_count = len(data.classes or ()) if isinstance(data, Observation) else 0

    @cached_property
    def _multipliers(self) -> dict[str, float | None]:
        """The prior median of the multiplier of each field that has one; None if its sign or value is ambiguous."""
        medians: dict[str, float | None] = {}
        for term in self.expression.terms:
            if term.multiplier is None or term.field.sum_to_zero:
                continue
            medians.setdefault(term.field.name, None)
            is_only_term = sum(other.field is term.field for other in self.expression.terms) == 1
            if is_only_term and not term.has_vector_multiplier:
                params = sample_parameters(term.multiplier.params.values())
                draws = evaluate_expression(term.multiplier, params, PRIOR_DRAW_COUNT)
                low, median, high = np.quantile(draws, [0.01, 0.5, 0.99])
                medians[term.field.name] = float(median) if low * high > 0 else None
        return medians

    def has_unknown_multiplier(self, name: str) -> bool:
        return self._multipliers.get(name, 1.0) is None

    @cached_property
    def field_maps(self) -> dict[str, LinearMap]:
        """The map of each field whose level is unconstrained, times the prior median of its multiplier."""
        maps = {
            name: build_field_map(self.expression, field)
            for name, field in self.fields.items()
            if not field.sum_to_zero
        }
        return maps | {
            name: LinearMap.from_operator(multiplier * build_identity(self.size)) @ maps[name]
            for name, multiplier in self._multipliers.items()
            if multiplier
        }

    def build_level_directions(self, name: str) -> np.ndarray:
        """As rows, the directions of a field that change a level: one, or one for each class of a class axis."""
        field = self.fields[name]
        if field.shape[-1] != self.class_count:
            return np.ones((1, field.size))
        return np.tile(np.eye(self.class_count), field.size // self.class_count)

    @cached_property
    def responses(self) -> list[Response]:
        """The data as one response or, for classes, as a contrast of each class with a reference class."""
        if not self.class_count:
            return [] if (response := Response.from_data(self.data)) is None else [response]
        assert isinstance(self.data, Observation)
        # The reference is a class that no direction changes alone or, failing that, the most frequent.
        priority = np.bincount(self.data.values.astype(int), minlength=self.class_count).astype(float)
        for name, field_map in self.field_maps.items():
            for direction in self.build_level_directions(name):
                is_changed = field_map.apply(direction).reshape(-1, self.class_count).any(0)
                priority -= (
                    (is_changed.sum() == 1) * is_changed * (len(self.data.values) + 1) * (priority >= 0)
                )
        reference = int(priority.argmax())
        return [
            Response.from_contrast(self.data, category, reference)
            for category in range(self.class_count)
            if category != reference
        ]

    @cached_property
    def _offset_and_differences(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The offset at the prior medians, and its change when each parameter moves to its upper quartile."""
        offset = self.expression.offset
        if offset is None:
            return np.zeros(self.size), []
        row_count = len(offset.params) + 1
        values: dict[str, np.ndarray] = {}
        for moved_row, (name, draws) in enumerate(sample_parameters(offset.params.values()).items(), start=1):
            median, quartile = np.quantile(draws, [0.5, 0.75], axis=0, method="nearest")
            values[name] = np.stack([quartile if row == moved_row else median for row in range(row_count)])
        base, *moved = np.nan_to_num(evaluate_expression(offset, values, row_count).reshape(-1, self.size))
        return base, [row - base for row in moved]

    def has_intercept_parameter(self, response: Response) -> bool:
        """Whether a parameter in the offset shifts every value of ``response`` equally."""
        return any(is_constant(response.select_rows(change)) for change in self._offset_and_differences[1])

    def find_intercept(self, name: str) -> int | None:
        """The node of a field of coefficients whose column is constant."""
        field, field_map = self.fields[name], self.field_maps[name]
        if (names := field.domain.coefficient_names) is None or not field_map.is_explicit:
            return None
        if "intercept" in names:
            return int(names.get_loc("intercept"))
        sums, square_sums = field_map.matrix.sum(0), (field_map.matrix**2).sum(0)
        # By the Cauchy-Schwarz inequality, equality holds only for a constant column.
        nodes = np.flatnonzero(
            (square_sums > 0) & np.isclose(sums**2, self.size * square_sums, rtol=1e-12, atol=0)
        )
        return int(nodes[0]) if len(nodes) and not is_constant(field_map.apply(np.ones(field.size))) else None

    def list_intercept_nodes(self, name: str, response: Response) -> list[int]:
        """The coefficients of a field, or its only node, that shift every value of ``response`` equally."""
        field = self.fields[name]
        if field.size <= (1 if field.domain.coefficient_names is None else _MAX_NUISANCE_COLUMNS):
            nodes = list(range(field.size))
        else:
            nodes = [] if (intercept := self.find_intercept(name)) is None else [intercept]
        return [node for node in nodes if is_constant(response.select_rows(self._get_column(name, node)))]

    def _get_column(self, name: str, node: int) -> np.ndarray:
        return self.field_maps[name].apply(np.eye(1, self.fields[name].size, node).ravel())

    def _iterate_nuisance_columns(self, name: str, is_flat: np.ndarray) -> Iterator[np.ndarray]:
        """The columns of the nodes with a flat prior: one for each of a few coefficients, or else for each level."""
        nodes = np.flatnonzero(is_flat)
        max_column_count = min(_MAX_NUISANCE_COLUMNS, _MAX_DESIGN_ENTRIES / self.size)
        if self.fields[name].domain.coefficient_names is None or len(nodes) > max_column_count:
            for direction in self.build_level_directions(name):
                yield self.field_maps[name].apply(direction * is_flat)
            nodes = nodes[nodes == self.find_intercept(name)]
        yield from (self._get_column(name, int(node)) for node in nodes)

    def fit_level(
        self,
        response: Response,
        column: np.ndarray,
        prior_means: Mapping[str, np.ndarray],
        extra_nuisance: Sequence[np.ndarray] = (),
    ) -> LevelFit | None:
        """Fit the multiple of ``column`` to ``response``, with each field at its entry in ``prior_means``.

        The result is None if nodes with a flat prior (a NaN mean) can represent that multiple, or parameters can
        within `MAX_PRIOR_SDS` of their priors.
        """
        offset, differences = self._offset_and_differences
        columns = list(extra_nuisance)
        for name, field_map in self.field_maps.items():
            mean = prior_means.get(name, np.full(self.fields[name].size, np.nan))
            if self.has_unknown_multiplier(name) and mean.any():
                mean = mean * np.nan
            if (is_flat := np.isnan(mean)).any():
                intercept = self.find_intercept(name)
                if intercept is not None and is_flat[intercept] and is_constant(column):
                    return None
                columns += self._iterate_nuisance_columns(name, is_flat)
            offset = offset + field_map.apply(np.nan_to_num(mean))

        def fit_with_nuisance(nuisance: list[np.ndarray]) -> LevelFit | None:
            matrix = np.reshape(nuisance, (len(nuisance), self.size)).T
            return fit_level(response, column, response.select_rows(matrix), response.select_rows(offset))

        if (fit := fit_with_nuisance(columns + differences)) is not None or not differences:
            return fit
        quartile_change = sum(np.abs(response.select_rows(difference)).mean() for difference in differences)
        max_offset = MAX_PRIOR_SDS / _NORMAL_UPPER_QUARTILE * quartile_change
        fit = fit_with_nuisance(columns)
        return fit if fit is not None and abs(fit.level) * np.abs(column).mean() > max_offset else None


def list_linear_predictors(concepts: Sequence[Concept]) -> list[LinearPredictor]:
    """The linear predictors with a known link, in the order in which they determine levels: fewest fields first."""
    predictors = [
        LinearPredictor(data, expression)
        for data in concepts
        if isinstance(data, DataConcept) and data.link is not None
        if isinstance(expression := data.expressions[0], LinearExpr)
    ]
    return sorted(
        predictors, key=lambda predictor: (len(predictor.fields), predictor.data.link != "identity")
    )


def is_constant(column: np.ndarray) -> bool:
    """Whether a column is a non-zero constant."""
    return bool(len(column) and column[0] and np.allclose(column, column[0], rtol=1e-6, atol=0))

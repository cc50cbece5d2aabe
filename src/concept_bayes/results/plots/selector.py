"""Selection of what to plot: each field, and each data set's predictor on the scale of its data."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import expit, softmax

from concept_bayes.domains import Domain, Grid
from concept_bayes.domains.axis import Axis
from concept_bayes.domains.mesh import Mesh
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr
from concept_bayes.model.field import Field
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.likelihoods.point_process import PointProcessData
from concept_bayes.results.chunks import select_spaced_indices
from concept_bayes.results.coordinates import build_labeled_coordinates
from concept_bayes.results.plots.geometry import list_factors
from concept_bayes.results.plots.plot_data import (
    MAX_PLOTTED_VALUES,
    MIN_PLOTTED_DRAWS,
    DataOverlay,
    PlotData,
    build_plot_coordinates,
    get_grid_axes,
)
from concept_bayes.results.plots.predictors import extend_predictor, has_expected_counts, is_relative_risk
from concept_bayes.results.selection import DrawSelection

_PROBE_DRAW_COUNT = 20  # enough to recognize a relative risk
_MAX_LOG_VALUE = 100  # keeps the exponential, and its square, finite
_MIN_IMAGE_COVERAGE = 0.02  # data on a smaller fraction of a grid's nodes are drawn as dots, not as an image


@dataclass(frozen=True)
class PlotSelector:
    """Builds `PlotData` from the draws in ``selection``."""

    selection: DrawSelection

    def build_expression_plot(self, e: Expr, title: str | None = None) -> PlotData:
        """``e`` on its own scale. A field gets the overlay of the first data set that observes it directly."""
        selection, moments, overlay = self.selection, None, None
        data_sets = selection.catalog.data.values()
        if isinstance(e, Field):
            moments = selection.run.moments.get(e.name) if selection.is_complete else None
            overlay = next(
                (
                    _build_overlay(data, predictor)
                    for data in data_sets
                    if isinstance(data, Observation)
                    and data.link == "identity"
                    and isinstance(predictor := extend_predictor(data), Field)
                    and predictor.name == e.name
                ),
                None,
            )
        return PlotData(
            title or (e.name if isinstance(e, Field) else repr(e)),
            build_labeled_coordinates(e),
            self._evaluate([e])[0],
            overlay,
            moments,
            is_relative_risk(e, data_sets, lambda probe: self._evaluate([probe], _PROBE_DRAW_COUNT)[0]),
        )

    def list_overview(self) -> dict[str, Callable[[], PlotData]]:
        """A builder for the fit to each data set, then for each field that no fit shows, by description."""
        catalog = self.selection.catalog
        builders: dict[str, Callable[[], PlotData]] = {}
        shown_fields: set[str] = set()
        for data in catalog.data.values():
            predictor: Expr | list[Expr] | None
            if isinstance(data, PointProcessData):
                predictor, build = data.e, partial(self._build_intensity_plot, data)
            elif isinstance(data, Observation) and (predictor := extend_predictor(data)) is not None:
                build = partial(self._build_fit_plot, data, predictor)
            else:
                continue
            if isinstance(predictor, Field):
                if predictor.name in shown_fields:
                    continue
                shown_fields.add(predictor.name)
            builders[f"the fit to {data.name}"] = build
        for name, field in catalog.source.fields.items():
            if name not in shown_fields:
                builders[f"the field {name}"] = partial(self.build_expression_plot, field)
        return builders

    def _evaluate(self, expressions: Sequence[Expr], draw_count: int | None = None) -> list[np.ndarray]:
        """``expressions`` at evenly spaced draws; by default as many as `MAX_PLOTTED_VALUES` allows."""
        count = draw_count or max(MIN_PLOTTED_DRAWS, MAX_PLOTTED_VALUES // sum(e.size for e in expressions))
        thinned = self.selection.select_rows(select_spaced_indices(len(self.selection), count))
        thinned = thinned.prepare(expressions, "joint")
        return [thinned.evaluate_columns(e) for e in expressions]

    def _build_intensity_plot(self, data: PointProcessData) -> PlotData:
        (log_values,) = self._evaluate([data.log_density if data.is_density else data.e])
        title = f"{'Density' if data.is_density else 'Intensity'} of {data.name}"
        overlay = DataOverlay(data.positions, is_density=data.is_density)
        return PlotData(title, data.e.coordinates, _exponentiate(log_values), overlay)

    def _build_fit_plot(self, data: Observation, e: Expr | list[Expr]) -> PlotData:
        """The inverse link of the predictor ``e``, with the data."""
        if data.classes is not None:
            return self._build_class_plot(data, e)
        assert isinstance(e, Expr)
        name, overlay = e.name if isinstance(e, Field) else " + ".join(e.fields), _build_overlay(data, e)
        if data.link == "identity":
            title = name if isinstance(e, Field) else f"Fit to {data.name}"
            return replace(self.build_expression_plot(e, title), overlay=overlay)
        (values,), coordinates = self._evaluate([e]), build_labeled_coordinates(e)
        if data.link == "log":
            is_ratio = has_expected_counts(data)
            title = f"{'Relative risk' if is_ratio else 'Rate'} of {data.name}, exp({name})"
            return PlotData(title, coordinates, _exponentiate(values), overlay, is_relative_risk=is_ratio)
        return PlotData(f"Probability of {data.name}, logistic({name})", coordinates, expit(values), overlay)

    def _build_class_plot(self, data: Observation, e: Expr | list[Expr]) -> PlotData:
        assert data.classes is not None
        if isinstance(e, Expr):
            *axes, class_axis = get_grid_axes(e.coordinates)
            scores, axis_name = self._evaluate([e])[0], class_axis.name
        else:
            axes = list(get_grid_axes(e[0].coordinates))
            scores, axis_name = np.stack(self._evaluate(e), -1), "the class"
        labels = np.array([str(label) for label in data.classes], object)
        coordinates = Coordinates.from_domain(Grid.from_axes([*axes, Axis(axis_name, labels)]))
        probabilities = softmax(scores.reshape(len(scores), -1, len(labels)), -1).reshape(len(scores), -1)
        frame = build_plot_coordinates(data.coordinates).iloc[data.observed_indices]
        overlay = DataOverlay(frame, data.values, class_labels=labels[data.values.astype(int)])
        return PlotData(f"Probability of each class of {data.name}", coordinates, probabilities, overlay)


def _exponentiate(log_values: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(np.minimum(log_values, _MAX_LOG_VALUE)))


def _has_mesh(domain: Domain) -> bool:
    return any(isinstance(factor, Mesh) for factor in list_factors(domain))


def _build_overlay(data: Observation, predictor: Expr) -> DataOverlay:
    """The data on the scale of the inverse link of ``predictor``: counts are per exposure or per trial."""
    values, rows, target = data.values, data.observed_indices, predictor.coordinates
    if isinstance(size := data.size_argument, Constant):
        sizes = data.select_observed_values(size.value)
        values = values / np.where(sizes > 1e-200, sizes, np.nan)  # a zero exposure is stored as 1e-300
    frame, nodes = build_plot_coordinates(data.coordinates).iloc[rows], None
    if target is data.coordinates:
        nodes = rows
    elif target.full_domain is not None and not _has_mesh(target.full_domain):
        with suppress(ValueError, TypeError):  # the data have other coordinates than the domain
            matrix = target.full_domain.locate(frame).matrix
            is_on_nodes = np.isclose(matrix.max(axis=1).toarray(), 1).all()
            nodes = np.asarray(matrix.argmax(axis=1)) if is_on_nodes else None
    is_sparse = bool(get_grid_axes(target)) and len(rows) < _MIN_IMAGE_COVERAGE * target.size
    return DataOverlay(frame, values, None if is_sparse else nodes)

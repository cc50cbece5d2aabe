"""What a data set's predictor means for plots: its extension to an entire domain, and whether it is a relative risk."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce

import numpy as np
import pandas as pd

from concept_bayes.domains import Domain
from concept_bayes.model.concept import DataConcept
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, FunctionCall, MappedExpr
from concept_bayes.model.field import Field, LinearExpr, LinearTerm
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.results.plots.plot_data import build_plot_coordinates, get_grid_axes

_MAX_RATIO = 1.5  # a ratio within this factor of 1 counts as near 1


def extend_predictor(data: Observation) -> Expr | list[Expr] | None:
    """The predictor of ``data`` on an entire domain if possible, or else at the observed points.

    For categorical data it may be a list with one expression per class. None if no plot represents it.
    """
    if data.link is None:
        return None
    e = data.predictors[0]
    extended = _extend_to_domain(e, e.coordinates.to_frame())
    if data.classes is not None:
        if extended and get_grid_axes(extended.coordinates) and extended.shape[-1] == len(data.classes):
            return extended
        return _extend_class_scores(e, len(data.classes), build_plot_coordinates(data.coordinates))
    if extended is not None and extended.shape:
        return extended
    return e if e.shape and e.coordinates.has_coordinates else None


def _extend_class_scores(e: Expr, class_count: int, frame: pd.DataFrame) -> list[Expr] | None:
    """The score of each class on one common grid, if there is one."""
    candidates = (_extend_to_domain(e[..., index], frame) for index in range(class_count))
    scores = [score for score in candidates if score is not None]
    domains = {score.coordinates.full_domain for score in scores if score.shape}
    if len(scores) < class_count or len(domains) != 1 or (domain := domains.pop()) is None or not domain.axes:
        return None
    return [score.broadcast(Coordinates.from_domain(domain)) for score in scores]


def _extend_to_domain(e: Expr, frame: pd.DataFrame | None) -> Expr | None:
    """The sum of entire fields, if ``e`` is that sum at the points ``frame``, plus a constant."""
    if not isinstance(e, LinearExpr) or frame is None or e.params:
        return None
    if not all(term.inner_map.is_explicit for term in e.terms):  # the matrix may be too large to form
        field = e.terms[0].field
        is_convolution = len(e.terms) == 1 and e.offset is None and e.coordinates.domain == field.domain
        return field if is_convolution else None
    fields, intercepts = list[Field](), list[Expr]()
    for term in e.terms:
        if _is_interpolation(term, frame):
            fields.append(term.field)
        elif (intercept := _find_intercept(term)) is not None:
            intercepts.append(intercept)
        else:
            return None
    if isinstance(e.offset, Constant):
        if np.ptp(e.offset.value):
            return None
        intercepts.append(Constant(np.array(e.offset.value.flat[0])))
    nonzero = [
        intercept for intercept in intercepts if not isinstance(intercept, Constant) or intercept.value
    ]
    with suppress(ValueError, TypeError):  # a field cannot be evaluated on the largest domain
        domains = sorted((field.domain for field in fields), key=lambda domain: -domain.size)
        summands = [_interpolate_field(field, domains[0]) for field in fields]
        total: Expr = reduce(operator.add, [*summands, *nonzero] or intercepts)
        return total
    return None


def _is_interpolation(term: LinearTerm, frame: pd.DataFrame) -> bool:
    """Whether ``term`` evaluates its field at the points ``frame``."""
    with suppress(ValueError, TypeError):
        expected = term.field.domain.locate(frame).matrix
        return expected.shape == term.inner_map.shape and bool(
            abs(expected - term.inner_map.matrix).max() < 1e-9
        )
    return False


def _find_intercept(term: LinearTerm) -> Expr | None:
    """The scalar that ``term`` adds to every row, if all its rows are equal."""
    matrix = term.inner_map.matrix
    if not abs(matrix).sum():
        return Constant(np.zeros(()))
    if abs(matrix[1:] - matrix[:-1]).sum() > 0:
        return None
    return term.field.transform(matrix[:1], Coordinates(()))


def _interpolate_field(field: Field, domain: Domain) -> Expr:
    if field.domain == domain:
        return field
    return field.transform(field.domain.locate(domain.to_frame()).matrix, Coordinates.from_domain(domain))


def _is_near_one(ratio: float) -> bool:
    return 1 / _MAX_RATIO < ratio < _MAX_RATIO


def has_expected_counts(data: Observation) -> bool:
    """Whether the exposure of count data is a set of expected counts: its total is near that of the counts."""
    if data.link != "log" or not isinstance(exposure := data.size_argument, Constant):
        return False
    values = data.select_observed_values(exposure.value)
    return bool((values != 1).any() and values.sum() > 0 and _is_near_one(data.values.sum() / values.sum()))


def _list_terms(e: Expr) -> set[str | None]:
    """The names of the fields and parameters in ``e``, and None for a constant offset."""
    fields = {getattr(field, "base", field).name for field in e.fields.values()}
    has_offset = isinstance(e, LinearExpr) and isinstance(e.offset, Constant)
    return {*fields, *e.params, *[None] * has_offset}


def is_relative_risk(
    e: Expr, data_sets: Iterable[DataConcept], evaluate: Callable[[Expr], np.ndarray]
) -> bool:
    """Whether ``e`` is the exponential of a log relative risk. ``evaluate`` gives draws of an expression.

    A log relative risk consists of terms of a count predictor. Either the exposure consists of expected counts,
    or the terms that it omits contain the baseline rate, so that its exponential is near 1.
    """
    while isinstance(e, MappedExpr) and e.matrix.is_explicit and np.allclose(e.matrix.matrix.sum(1), 1):
        e = e.operand  # a selection, an interpolation or a mean
    if not isinstance(e, FunctionCall) or len(e.args) != 1 or e.args[0].shape != e.shape:
        return False
    terms = _list_terms(e.args[0])
    candidates = [
        data
        for data in data_sets
        if isinstance(data, Observation) and data.link == "log" and terms <= _list_terms(data.predictors[0])
    ]
    if not candidates:
        return False
    logs = evaluate(e.args[0])
    with np.errstate(over="ignore"):
        if not np.allclose(evaluate(e), np.exp(logs), atol=0):
            return False
        is_centered = _is_near_one(np.exp(logs.mean()))
    return any(
        has_expected_counts(data) or (is_centered and terms < _list_terms(data.predictors[0]))
        for data in candidates
    )

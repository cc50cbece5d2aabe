"""Validation of observed values, and their alignment with the predictor."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from concept_bayes.domains.alignment import extract_labels
from concept_bayes.domains.label_matching import match_labels
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.values import copy_read_only, to_column
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, Operand
from concept_bayes.model.types import ArrayInput

type Predictor = Expr | Sequence[Operand] | Mapping[Hashable, Operand]
"""One expression; the scores of the classes, by index or by label; or the inputs of a custom family."""

_MAX_MAGNITUDE = 1e150  # its square is finite in float64


def require_expression(e: object) -> Expr:
    if not isinstance(e, Expr):
        raise TypeError(
            "observe() takes an expression such as h.at(...) first and the data second, but got "
            f"{type(e).__name__} first."
        )
    return e


def align_by_labels(
    coordinates: Coordinates, y: ArrayInput, arguments: Mapping[str, Operand | None], data_name: str
) -> tuple[ArrayInput, dict[str, Operand | None]]:
    """Reorder ``y`` and the family's arguments to the labels of the predictor.

    If that leaves ``y`` in its original order, an argument with the same index as ``y`` follows ``y``.
    """
    has_domain = coordinates.full_domain is not None
    if (labels := extract_labels(y)) is not None:
        align = coordinates.align if hasattr(y, "dims") and has_domain else coordinates.align_labels
        indices = np.asarray(align(labels, f"The data set {data_name!r}")).astype(int)
        assert hasattr(y, "to_numpy")
        y = np.ravel(y.to_numpy())[indices]
        if np.array_equal(indices, labels):
            if not coordinates.has_coordinates or not coordinates.shape:
                coordinates = Coordinates(labels.shape, labels=labels)
            elif isinstance(labels, pd.Series) and (
                coordinates.labels is None or not isinstance(labels.index, pd.RangeIndex)
            ):
                coordinates = coordinates.with_row_index(labels.index)

    def align_argument(name: str, value: Operand | None) -> Operand | None:
        if isinstance(value, Expr):
            return value.align_to(coordinates, name)
        if value is None or (hasattr(value, "dims") and has_domain):
            return value
        return coordinates.align_labels(value, name)

    return y, {name: align_argument(name, value) for name, value in arguments.items()}


def broadcast_predictor(e: Expr, data_shape: tuple[int, ...], data_name: str) -> Expr:
    """Repeat the predictor if the data have a leading axis of replicates."""
    if data_shape and e.shape in ((), data_shape[1:]):
        return e.broadcast(Coordinates(data_shape)).with_notation(repr(e))
    if data_shape and data_shape not in (e.shape, (e.size,)):
        raise ValueError(
            f"The data {data_name!r} have shape {data_shape}, but the expression has shape {e.shape}. Give one "
            "value for each entry."
        )
    return e


def convert_values(y: ArrayInput, coordinates: Coordinates, data_name: str) -> np.ndarray:
    """Convert data to a read-only array of the shape of ``coordinates``, with NaN for missing values."""
    values = coordinates.align(y, f"The data {data_name!r}")
    if np.isinf(values).any():
        raise ValueError(
            f"The data {data_name!r} hold an infinite value, at position {np.argmax(np.isinf(values))}. Use NaN "
            "for missing values."
        )
    if np.isnan(values).all():
        raise ValueError(
            f"There are no data in {data_name!r}: it is empty, or every value is missing. Give it values, or "
            "remove it from the model."
        )
    if np.nanmax(np.abs(values)) > _MAX_MAGNITUDE:
        raise ValueError(
            f"The data {data_name!r} hold values beyond 1e150, whose squares overflow. Rescale them."
        )
    return copy_read_only(values)


def convert_classes(
    e: Predictor, y: ArrayInput, data_name: str
) -> tuple[Expr, tuple[Hashable, ...], Coordinates, np.ndarray]:
    """Return the scores with a last axis of classes, the class labels, the coordinates of y and its class indices."""
    label_coordinates = None
    if isinstance(e, Mapping | tuple | list):
        scores = dict(e) if isinstance(e, Mapping) else dict[Hashable, Operand](enumerate(e))
        first = require_expression(next((score for score in scores.values() if isinstance(score, Expr)), e))
        predictor, classes, label_coordinates = _stack_scores(scores, first), tuple(scores), first.coordinates
    else:
        predictor = require_expression(e)
        classes = _find_class_labels(predictor)
    coordinates = predictor.coordinates.take((..., 0))[1]
    y = align_by_labels(label_coordinates or coordinates, y, {}, data_name)[0]
    values = convert_values(_encode_classes(y, classes), coordinates, data_name)
    return predictor, classes, coordinates, values


def _stack_scores(scores: Mapping[Hashable, Operand], first: Expr) -> Expr:
    """Stack the scores along a new last axis, each broadcast to the expression ``first``."""
    indices = np.arange(first.size * len(scores)).reshape(-1, len(scores))
    table = first.coordinates.to_frame()
    if table is not None:
        table = table.loc[table.index.repeat(len(scores))].reset_index(drop=True)
    coordinates = Coordinates((*first.shape, len(scores)), point_table=table)
    columns = [
        (first * 0 + score).transform(build_selection_matrix(column_indices, indices.size).T, coordinates)
        for score, column_indices in zip(scores.values(), indices.T, strict=True)
    ]
    notation = ", ".join(f"{label}: {score!r}" for label, score in scores.items())
    return sum(columns[1:], columns[0]).with_notation(f"{{{notation}}}")


def _find_class_labels(e: Expr) -> tuple[Hashable, ...]:
    """Return the text labels of the last axis of ``e``, or else its indices."""
    if len(e.shape) < 2 or e.shape[-1] < 2:
        raise ValueError(
            f"The categorical family needs one column for each class, but e has shape {e.shape}. Put a "
            "label axis last on its grid."
        )
    class_count, table = e.shape[-1], e.coordinates.to_frame()
    for column in [] if table is None else [table[name] for name in table.columns[::-1]]:
        labels = column.to_numpy().reshape(-1, class_count)
        if labels.dtype.kind in "OU" and (labels == labels[0]).all() and len(set(labels[0])) == class_count:
            return tuple(labels[0])
    return tuple(range(class_count))


def _encode_classes(y: ArrayInput, classes: tuple[Hashable, ...]) -> np.ndarray:
    """Return the index in ``classes`` of each label, or NaN. Classes with text labels may be given by index."""
    labels = np.asarray(to_column(y) if np.ma.isMaskedArray(y) else y, object)
    is_observed = ~pd.isna(labels)
    observed = labels[is_observed]
    indices = match_labels(pd.Index(classes), observed.tolist())
    if (indices < 0).all() and isinstance(classes[0], str):
        indices = match_labels(pd.RangeIndex(len(classes)), observed.tolist())
    if (indices < 0).any():
        raise ValueError(f"The class {observed[indices < 0][0]!r} is not among {list(classes)}.")
    encoded = np.full(labels.shape, np.nan)
    encoded[is_observed] = indices
    return encoded

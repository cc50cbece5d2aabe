"""Alignment of pandas and xarray inputs by label. Every argument that has one value per node or row uses it.

Labels that are exactly those of the target decide the order, a partial match is rejected, and unrelated
labels leave the values in position. docs/concepts.md states the rules for users.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeGuard

import numpy as np
import pandas as pd

from concept_bayes.domains.dates import contains_dates
from concept_bayes.domains.label_matching import match_labels
from concept_bayes.domains.values import format_items

if TYPE_CHECKING:  # xarray is slow to import, and a model may not need it
    import xarray as xr

type LabeledArray = pd.Series | pd.DataFrame | xr.DataArray

_POSITIONAL_HINT = (
    "To use the values by position, drop the labels with .to_numpy() or .reset_index(drop=True)."
)
_NAME_MATCH_SCORE = 4  # a match by name outweighs the matches by labels, of 1 each, on three other axes


@dataclass(frozen=True, eq=False)
class CoordinateLabels:
    """The labels of one dimension under one name.

    Attributes
    ----------
    name : str
        The name of the coordinate.
    values : pandas.Index
        One label for each entry. They may repeat.
    matcher : callable, optional
        Maps numbers or dates to their index among the distinct ``values``, or -1, in place of `match_labels`.
    requires_name : bool
        Whether only an index of the same name refers to it.
    """

    name: str
    values: pd.Index
    matcher: Callable[[pd.Index], np.ndarray] | None = None
    requires_name: bool = False

    @cached_property
    def factorized(self) -> tuple[np.ndarray, pd.Index]:
        """The code of each entry, and the label of each code."""
        return pd.factorize(self.values)

    def encode_labels(self, labels: pd.Index) -> np.ndarray:
        """Return the code of each of ``labels``, or -1."""
        is_date = self.values.dtype.kind == "M"
        if is_date != contains_dates(labels):
            is_iso = is_date and labels.astype(str).str.match(r"\d{4}-\d\d").all()
            if not is_iso:
                return np.full(len(labels), -1)
        if self.matcher is not None and (is_date or labels.dtype.kind in "iuf"):
            return self.matcher(labels)
        return match_labels(self.factorized[1], labels)


@dataclass(frozen=True, eq=False)
class Dimension:
    """One dimension of the target of an alignment.

    Attributes
    ----------
    size : int
        The number of entries.
    coordinates : tuple of CoordinateLabels
        The labels of the entries, under each of their names.
    name : str, optional
        The name of the dimension.
    row_index : pandas.Index, optional
        The index of the table whose rows these entries are.
    is_domain : bool
        Whether the entries are all the nodes of a domain's dimension, and not rows that select some.
    """

    size: int
    coordinates: tuple[CoordinateLabels, ...] = ()
    name: str | None = None
    row_index: pd.Index | None = None
    is_domain: bool = True


class _MatchedLevel(NamedTuple):
    """One level of an input's index, with the coordinate that it refers to and its codes there."""

    labels: pd.Index
    coordinate: CoordinateLabels
    codes: np.ndarray


def is_labeled(values: object) -> TypeGuard[LabeledArray]:
    """Return whether ``values`` is a pandas or xarray object with labels."""
    return isinstance(values, pd.Series | pd.DataFrame) or (
        hasattr(values, "dims") and hasattr(values, "coords")
    )


def align_labels[T](
    values: T, get_dimensions: Callable[[], Sequence[Dimension]], subject: str
) -> T | np.ndarray:
    """Reorder a Series, DataFrame or DataArray to the target's dimensions; return other inputs unchanged.

    Parameters
    ----------
    values : object
        The input. Its dimensions that the target lacks come first in the result, and a dimension of the
        target that it lacks has size 1.
    get_dimensions : callable
        Returns the target's dimensions. It is not called for an input without labels.
    subject : str
        The argument's name in error messages.

    Examples
    --------
    >>> target = [Dimension(2, (CoordinateLabels("site", pd.Index(["north", "east"])),))]
    >>> align_labels(pd.Series({"east": 2, "north": 1}), lambda: target, "y")
    array([1, 2])
    """
    if not is_labeled(values):
        return values
    indexes, array = _get_indexes(values), values.to_numpy()
    if not hasattr(values, "dims") and all(map(_is_default_index, indexes)):
        return array
    dimensions, names = list(get_dimensions()), getattr(values, "dims", [index.name for index in indexes])
    if dimensions and array.shape == (math.prod(dimension.size for dimension in dimensions),):
        dimensions = [flatten_dimensions(dimensions)]
    targets = _assign_dimensions(indexes, names, dimensions)
    for axis, target in targets.items():
        array = array.take(find_order(indexes[axis], dimensions[target], subject), axis)
    extra_axes = [axis for axis in range(array.ndim) if axis not in targets]
    sizes = {target: array.shape[axis] for axis, target in targets.items()}
    shape = [array.shape[axis] for axis in extra_axes] + [sizes.get(i, 1) for i in range(len(dimensions))]
    return array.transpose([*extra_axes, *sorted(targets, key=targets.__getitem__)]).reshape(shape)


def align_last_axis[T](
    matrix: T, get_dimension: Callable[[], Dimension], subject: str, is_square: bool = False
) -> T | np.ndarray:
    """Reorder the columns of a labelled matrix or vector and, if ``is_square``, its rows too."""
    if not is_labeled(matrix) or not matrix.ndim:
        return matrix
    *rows, columns = _get_indexes(matrix)
    target = get_dimension()
    order = find_order(columns, target, subject)
    array = matrix.to_numpy()[..., order]
    if not (is_square and rows and array.shape == (len(order),) * 2):
        return array
    row_order = order if _is_default_index(rows[0]) else find_order(rows[0], target, subject)
    return array[np.ix_(row_order, row_order if _is_default_index(columns) else np.arange(len(order)))]


def extract_labels(values: object) -> LabeledArray | None:
    """Return the flat index of each entry, with the labels of ``values``; None if it has no labels."""
    if not is_labeled(values) or not values.ndim:
        return None
    indices = np.arange(values.size).reshape(values.shape)
    if hasattr(values, "dims"):
        return values.copy(data=indices)
    return pd.Series(indices, values.index) if values.ndim == 1 else pd.DataFrame(indices, *values.axes)


def get_input_dimensions(values: LabeledArray) -> list[Dimension]:
    """Return the dimensions of a labelled array, as the target for aligning another."""
    dimensions = []
    for axis, index in enumerate(_get_indexes(values)):
        levels = [] if _is_unnamed_integer(index) else map(index.get_level_values, range(index.nlevels))
        coordinates = tuple(
            CoordinateLabels(str(level.name or f"level_{i}"), level)
            for i, level in enumerate(levels)
            if not level.hasnans
        )
        name = str(values.dims[axis]) if hasattr(values, "dims") else None
        dimensions.append(Dimension(len(index), coordinates, name, index, is_domain=False))
    return dimensions


def get_row_index(values: object) -> pd.Index | None:
    """Return the index of a table, a Series or a one-dimensional DataArray."""
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.index
    return _get_indexes(values)[0] if is_labeled(values) and values.ndim == 1 else None


def align_columns(columns: Mapping[str, object]) -> dict[str, object]:
    """Reorder Series that hold the same rows to the order of the first of them."""
    aligned = dict(columns)
    series = {name: column for name, column in columns.items() if isinstance(column, pd.Series)}
    for name, column in list(series.items())[1:]:
        first = next(iter(series.values()))
        rows = Dimension(len(first), row_index=first.index)
        aligned[name] = column.iloc[find_order(column.index, rows, f"The coordinate {name!r}")]
    return aligned


def flatten_dimensions(dimensions: Sequence[Dimension]) -> Dimension:
    """Return the single dimension of the entries in C order."""
    if len(dimensions) == 1:
        return dimensions[0]
    shape = [dimension.size for dimension in dimensions]
    indices = np.indices(shape).reshape(len(shape), math.prod(shape))
    coordinates = tuple(
        replace(coordinate, values=coordinate.values[index])
        for dimension, index in zip(dimensions, indices, strict=True)
        for coordinate in dimension.coordinates
    )
    return Dimension(math.prod(shape), coordinates, is_domain=False)


def find_order(index: pd.Index, dimension: Dimension, subject: str) -> np.ndarray:
    """Return the position in ``index`` of each entry of ``dimension``; the identity if the labels are unrelated."""
    positions, rows = np.arange(len(index)), dimension.row_index
    if rows is not None and rows.names != index.names and index.dtype.kind in "iuf":
        rows = None  # numbers under another name are not the same rows
    if _is_default_index(index) or (rows is not None and index.equals(rows)):
        return positions
    levels = _pair_levels(index, dimension)
    by_label = _match_levels(levels)
    if rows is not None and _is_permutation(index, rows):
        by_row = index.get_indexer(rows)
        if _is_default_index(rows) or (by_label is not None and not np.array_equal(by_label, by_row)):
            _reject_ambiguous_index(index, subject)
        return by_row
    if by_label is not None:
        if not np.array_equal(by_label, positions) and _is_default_index(index.sort_values()):
            _reject_ambiguous_index(index, subject)
        return by_label
    if rows is not None:
        _check_rows_correspond(index, rows, subject)
    if not levels:
        _check_unmatched(index, dimension, subject)
        return positions
    has_positional_labels = _is_default_index(levels[0].coordinate.values.rename(None))
    if _is_unnamed_integer(index) and (has_positional_labels or not dimension.is_domain):
        return positions  # the row numbers of a filtered table
    if not dimension.is_domain and all(
        level.labels.dtype.kind in "iufM" and 2 * _count_matches(level) <= len(index) for level in levels
    ):
        return positions  # coordinates that were computed from this index, such as the month of each day
    raise ValueError(f"{subject} {_describe_mismatch(levels)}. {_POSITIONAL_HINT}")


def _match_levels(levels: Sequence[_MatchedLevel]) -> np.ndarray | None:
    """Return the permutation if the labels are exactly those of the coordinates, and otherwise None."""
    if not levels:
        return None
    actual = pd.MultiIndex.from_arrays([level.codes for level in levels])
    expected = pd.MultiIndex.from_arrays([level.coordinate.factorized[0] for level in levels])
    if actual.equals(expected):
        return np.arange(len(actual))
    return actual.get_indexer(expected) if _is_permutation(actual, expected) else None


def _check_rows_correspond(index: pd.Index, rows: pd.Index, subject: str) -> None:
    """Reject an index that shares most rows at varying offsets, as after separate dropna calls. A lag passes."""
    if _is_default_index(rows) or not _can_look_up(index, rows):
        return
    matches = rows.get_indexer(index)
    offsets = (matches - np.arange(len(index)))[matches >= 0]
    if 2 * len(offsets) > len(index) and np.ptp(offsets):
        raise ValueError(
            f"{subject} has the rows {format_items(index[matches < 0], 3)}, which the table of coordinates "
            f"lacks. Filter the table once, and take all columns from the result. {_POSITIONAL_HINT}"
        )


def _get_indexes(values: LabeledArray) -> list[pd.Index]:
    """Return the labels along each dimension. Several coordinates of a DataArray become a MultiIndex."""
    if not hasattr(values, "dims"):
        return list(values.axes)
    indexes = []
    for dim in values.dims:
        levels = [
            coordinate.to_index().rename(name)
            for name, coordinate in values.coords.items()
            if coordinate.dims == (dim,) and coordinate.to_index().nlevels == 1
        ] or [pd.RangeIndex(values.sizes[dim])]
        indexes.append(levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels))
    return indexes


def _is_unnamed_integer(index: pd.Index) -> bool:
    return index.nlevels == 1 and index.name is None and index.dtype.kind in "iu"


def _is_default_index(index: pd.Index) -> bool:
    return _is_unnamed_integer(index) and index.equals(pd.RangeIndex(len(index)))


def _can_look_up(index: pd.Index, rows: pd.Index) -> bool:
    return index.shape == rows.shape and index.nlevels == rows.nlevels and bool(rows.is_unique)


def _is_permutation(first: pd.Index, second: pd.Index) -> bool:
    return _can_look_up(second, first) and second.is_unique and bool((first.get_indexer(second) >= 0).all())


def _reject_ambiguous_index(index: pd.Index, subject: str) -> NoReturn:
    """Sorting a table permutes its row numbers, which then look the same as labels."""
    raise ValueError(
        f"{subject} has the index {format_items(index)}, which may be labels or the row numbers of a sorted "
        "table. To align by it, pass .sort_index(), or name it as the axis with .rename_axis(). "
        f"{_POSITIONAL_HINT}"
    )


def _pair_levels(index: pd.Index, dimension: Dimension) -> list[_MatchedLevel]:
    """Pair levels with coordinates: by name, or else by their labels."""
    unpaired = {coordinate.name: coordinate for coordinate in dimension.coordinates}
    levels = [index.get_level_values(i) for i in range(index.nlevels)]
    pairs = []
    for labels in sorted(levels, key=lambda labels: labels.name not in unpaired):
        if labels.name in unpaired:
            coordinate = unpaired.pop(labels.name)
            pairs.append(_MatchedLevel(labels, coordinate, coordinate.encode_labels(labels)))
            continue
        candidates = [
            _MatchedLevel(labels, coordinate, coordinate.encode_labels(labels))
            for coordinate in unpaired.values()
            if not coordinate.requires_name
        ]
        best = max(candidates, key=_count_matches, default=None)
        # A few numbers can coincide by chance; text and dates do not.
        if best is not None and _count_matches(best) > (len(labels) / 2 if labels.dtype.kind in "iuf" else 0):
            pairs.append(best)
            del unpaired[best.coordinate.name]
    if index.nlevels > 1 and not pairs:  # a domain holds tuples as text
        return _pair_levels(index.to_flat_index().map(str), dimension)
    return pairs


def _count_matches(level: _MatchedLevel) -> int:
    return int((level.codes >= 0).sum())


def _assign_dimensions(
    indexes: Sequence[pd.Index], names: Sequence[Hashable], dimensions: Sequence[Dimension]
) -> dict[int, int]:
    """Map input axes to target dimensions: as in NumPy's broadcasting, unless names or labels match better."""
    count = min(len(indexes), len(dimensions))
    trailing = {len(indexes) - offset: len(dimensions) - offset for offset in range(count, 0, -1)}
    if len(indexes) == len(dimensions) == 1:
        return trailing

    def compute_score(axis: int, dimension: Dimension) -> int:
        index, coordinate_names = indexes[axis], [coordinate.name for coordinate in dimension.coordinates]
        if names[axis] is not None and names[axis] in (dimension.name, *coordinate_names):
            return _NAME_MATCH_SCORE
        if _is_default_index(index) or len(index) != dimension.size:
            return 0
        if dimension.row_index is not None and _is_permutation(index, dimension.row_index):
            return 1
        return int(any((level.codes >= 0).all() for level in _pair_levels(index, dimension)))

    scores = [[compute_score(axis, dimension) for dimension in dimensions] for axis in range(len(indexes))]
    assignments = (
        dict(zip(axes, targets, strict=True))
        for axes in itertools.combinations(range(len(indexes)), count)
        for targets in itertools.permutations(range(len(dimensions)), count)
    )
    return max([trailing, *assignments], key=lambda pairs: sum(scores[i][j] for i, j in pairs.items()))


def _check_unmatched(index: pd.Index, dimension: Dimension, subject: str) -> None:
    """Reject an index that matches no label, but evidently means the same entries in another order."""
    for coordinate in dimension.coordinates:
        expected = coordinate.values
        if index.dtype.kind == expected.dtype.kind == "M":
            is_related = (
                expected.is_monotonic_increasing and dimension.is_domain and not index.is_monotonic_increasing
            )
        elif pd.api.types.is_string_dtype(index) and pd.api.types.is_string_dtype(expected):
            actual, expected = (labels.str.strip().str.casefold() for labels in (index, expected))
            is_related = actual.isin(expected).any() and not actual.equals(expected)
        else:
            continue
        if is_related:
            level = _MatchedLevel(index, coordinate, np.full(len(index), -1))
            raise ValueError(f"{subject} {_describe_mismatch([level])}. {_POSITIONAL_HINT}")


def _describe_mismatch(levels: Sequence[_MatchedLevel]) -> str:
    for labels, coordinate, codes in levels:
        expected = coordinate.factorized[1]
        prefix = f"does not match along {coordinate.name!r}: it"
        if len(unknown := labels[codes < 0].unique()):
            return (
                f"{prefix} has {format_items(unknown, 3)}, and the labels are {format_items(expected, 3)}. "
                "Reindex it first"
            )
        if len(absent := expected.delete(np.unique(codes))):
            return f"{prefix} lacks {format_items(absent, 3)}. Reindex it first"
    return (
        f"does not match along {format_items([level.coordinate.name for level in levels])}: labels repeat, so they "
        "do not identify the rows. Give one value for each row, in the expression's order, as .loc[labels] does"
    )

"""The matrices of weighted sums and means within groups, for `Expr.sum` and `Expr.mean`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.alignment import is_labeled
from concept_bayes.domains.values import check_coordinate_name, format_items, select_columns, to_column
from concept_bayes.linalg.operators import build_diagonal
from concept_bayes.model.checks import as_finite_array
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.types import ArrayInput

type GroupKey = str | ArrayInput
"""The name of a coordinate, or the label of each value."""

type GroupKeys = GroupKey | Sequence[GroupKey]

_DEFAULT_KEY_NAME = "group"
_CANCELLATION_TOLERANCE = 1e-12  # of a total weight, relative to the sum of the magnitudes


def build_aggregation(
    coordinates: Coordinates, weights: ArrayInput | None, by: GroupKeys | None, is_mean: bool
) -> tuple[sparse.csr_array, Coordinates]:
    """Build a matrix with a row of weights for each group, and the coordinates of the groups.

    `Expr.sum` documents ``weights`` and ``by``. If ``is_mean``, each row sums to 1.
    """
    size = coordinates.size
    if not size:
        raise ValueError("This expression has no values to add up. Check its mask or slices.")
    entries = as_finite_array(coordinates.align(1.0 if weights is None else weights, "weights"), "weights")
    group_indices, result = np.zeros(size, int), Coordinates(())
    if by is not None:
        keys = _build_key_table(coordinates, by)
        group_indices = keys.groupby(list(keys), sort=True, observed=True).ngroup().to_numpy()
        groups = keys.iloc[np.unique(group_indices, return_index=True)[1]].reset_index(drop=True)
        for name in groups.select_dtypes("category"):
            groups[name] = groups[name].astype(groups[name].cat.categories.dtype)
        result = Coordinates((len(groups),), point_table=groups)
    matrix = sparse.csr_array((entries.ravel(), (group_indices, np.arange(size))), (result.size, size))
    matrix.eliminate_zeros()
    if not is_mean:
        return matrix, result
    totals = matrix.sum(1)
    if (is_zero := np.abs(totals) <= _CANCELLATION_TOLERANCE * abs(matrix).sum(1)).any():
        table = result.point_table
        group = "" if table is None else f" in the group {table[is_zero].iloc[0].to_dict()}"
        raise ValueError(f"The weights sum to zero{group}, so the mean is undefined. Check weights=.")
    return sparse.csr_array(build_diagonal(1 / totals) @ matrix), result


def _build_key_table(coordinates: Coordinates, by: GroupKeys) -> pd.DataFrame:
    """Build a table with a column for each key, and a row for each value in C order."""
    columns: dict[str, pd.Series] = {}
    for key in _list_keys(by, coordinates):
        column = _resolve_key(key, coordinates)
        name = column.name if isinstance(column.name, str) else _DEFAULT_KEY_NAME
        check_coordinate_name(name)
        if name in columns:
            raise ValueError(f"by= has two keys named {name!r}. Give each as a Series with its own name.")
        if column.hasnans:
            raise ValueError(
                f"The key {name!r} of by= is missing at the indices {format_items(np.flatnonzero(column.isna()))}. "
                "Fill in a label, or leave those rows out of the expression."
            )
        columns[name] = column.reset_index(drop=True)
    if not columns:
        raise ValueError("by= has no keys. Omit it to add up all values.")
    return pd.DataFrame(columns)


def _list_keys(by: GroupKeys, coordinates: Coordinates) -> list[object]:
    """A list is several keys if its items are Series or names of coordinates, and otherwise the labels of one."""
    if isinstance(by, pd.DataFrame):
        return [column for _, column in by.items()]
    if not isinstance(by, list | tuple):
        return [by]
    if not all(isinstance(item, str) or is_labeled(item) for item in by):
        return [by]
    frame = coordinates.to_frame()
    has_label = any(isinstance(item, str) and (frame is None or item not in frame) for item in by)
    return [by] if has_label and len(by) == coordinates.size else list(by)


def _resolve_key(key: object, coordinates: Coordinates) -> pd.Series:
    """Return the label of each value in C order, with the key's name and dtype."""
    if isinstance(key, str):
        if (frame := coordinates.to_frame()) is None or key not in frame:
            names = "none" if frame is None else format_items(list(frame))
            raise ValueError(
                f"by={key!r} is not a coordinate of the expression, which has {names}. To group by a column of "
                f"a table, pass the column itself: by=table[{key!r}]."
            )
        return pd.Series(select_columns(frame, [key])[key])
    if isinstance(key, pd.Series):
        labels, indices = key, pd.Series(np.arange(len(key)), key.index)
    else:
        column = to_column(key)
        labels = pd.Series(column.ravel(), name=getattr(key, "name", None))
        indices = np.arange(column.size).reshape(column.shape)
        indices = key.copy(data=indices) if is_labeled(key) else indices
    if not np.ndim(indices):
        raise TypeError(f"by= must be the name of a coordinate, or a label for each value, but is {key!r}.")
    return labels.iloc[coordinates.align(indices, "by").astype(int).ravel()]

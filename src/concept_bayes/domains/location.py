"""The result of `Domain.locate`, and the parser of its arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.alignment import align_columns, get_row_index
from concept_bayes.domains.dates import Column, from_utc, get_timezone, is_numpy_date, to_utc
from concept_bayes.domains.sphere import select_horizontal_names
from concept_bayes.domains.values import check_size, format_items, select_columns, to_column


@dataclass(frozen=True, eq=False)
class Location:
    """A set of n locations in a domain, with the linear map that evaluates a field there.

    Attributes
    ----------
    matrix : scipy.sparse.csr_array
        Maps the values at the nodes to the values at the locations.
    frame : pandas.DataFrame
        The coordinates, with one row per location.
    shape : tuple of int
        The shape of the evaluated field.
    positions : numpy.ndarray or None
        The locations in the domain's `Domain.embedding`, with shape (n, d).
    is_known : numpy.ndarray
        False where the nodes do not determine the value, and the row of ``matrix`` is empty. A kernel then
        predicts it, taking the coordinates in ``frame`` as positions.
    row_index : pandas.Index, optional
        The index of the table or Series that gave the coordinates.
    interpolated_axes : tuple of str
        The lattice axes along which some coordinate lies between nodes.
    sphere : bool, optional
        The option of that name of the domain, which says how ``frame`` maps to ``positions``.
    """

    matrix: sparse.csr_array
    frame: pd.DataFrame
    shape: tuple[int, ...]
    positions: np.ndarray | None
    is_known: np.ndarray
    row_index: pd.Index | None = None
    interpolated_axes: tuple[str, ...] = ()
    sphere: bool | None = None

    @property
    def known(self) -> np.ndarray:
        """An alias of ``is_known``."""
        return self.is_known


def parse_coordinates(
    names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object], allows_subset: bool = False
) -> tuple[dict[str, Column], tuple[int, ...], pd.Index | None]:
    """Parse and broadcast the coordinates ``names``, given as keywords, as one table or as one array.

    Return the flat coordinates by name, their shape before flattening, and the index of their rows if any.
    """
    if len(args) + bool(kwargs) != 1:
        raise TypeError(f"Give the coordinates as keywords ({', '.join(names)}), or as one table or array.")
    if unknown := [name for name in kwargs if name not in names]:
        raise ValueError(f"Unknown coordinate {format_items(unknown)}; the domain has {format_items(names)}.")
    table = _convert_to_table(kwargs or args[0], names)
    inputs = align_columns(select_columns(table, names, allows_subset))
    row_index = next(
        (index for index in map(get_row_index, (table, *inputs.values())) if index is not None), None
    )
    columns = {name: to_column(column) for name, column in inputs.items()}
    shapes = {name: column.shape for name, column in columns.items()}
    try:
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"Coordinates must have the same length, or broadcast; got shapes {shapes}."
        ) from None
    check_size(
        math.prod(shape), "The locations", "Give each coordinate as a flat array, or take fewer at a time."
    )
    for name, column in columns.items():
        flat = from_utc(np.broadcast_to(to_utc(column), shape).ravel(), get_timezone(column))
        # Dates from pandas stay distinct from NumPy's, whose time zone is unknown.
        is_pandas_date = flat.dtype.kind == "M" and not is_numpy_date(inputs[name])
        columns[name] = pd.DatetimeIndex(flat) if is_pandas_date else flat
    return columns, shape, row_index if row_index is not None and shape == row_index.shape else None


def has_point_geometry(source: object) -> TypeGuard[pd.DataFrame | pd.Series]:
    """Return whether ``source`` is a GeoDataFrame or a GeoSeries of points."""
    types = getattr(source, "geom_type", None) if hasattr(source, "crs") else None
    return isinstance(types, pd.Series) and bool((types.dropna() == "Point").all())


def extract_point_coordinates(source: pd.DataFrame | pd.Series, names: Sequence[str]) -> pd.DataFrame:
    """Return the x and y of a GeoDataFrame or a GeoSeries of points, in the columns ``names``."""
    return pd.DataFrame(dict(zip(names, (source.geometry.x, source.geometry.y), strict=True)))


def _convert_to_table(source: object, names: Sequence[str]) -> Mapping[str, object] | pd.DataFrame:
    """Name the columns of an array of coordinates."""
    if (
        len(names) == 2
        and has_point_geometry(source)
        and not set(names) <= set(getattr(source, "columns", ()))
    ):
        return extract_point_coordinates(source, select_horizontal_names(names))
    if get_row_index(source) is not None and getattr(source, "ndim", 0) == len(names) == 1:
        return {names[0]: source}
    if isinstance(source, Mapping | pd.DataFrame):
        return source
    array = source if isinstance(source, pd.Index) else to_column(source)
    if array.ndim in (1, 2) and array.shape[-1] == len(names) and array.ndim + len(names) > 2:
        return {name: array[..., index] for index, name in enumerate(names)}
    if len(names) == 1:
        return {names[0]: array}
    raise ValueError(
        f"The coordinates need one column each for {format_items(names)}, but have shape {array.shape}."
    )

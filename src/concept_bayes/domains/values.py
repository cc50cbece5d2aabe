"""Validation and conversion of the numbers, durations, coordinates and tables that users pass.

In this package, ``subject`` is the name by which an error message refers to the argument.
"""

import datetime
import re
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral, Number, Real
from typing import TypeGuard

import numpy as np
import pandas as pd

from concept_bayes.domains.dates import (
    Column,
    contains_dates,
    convert_dates,
    get_timezone,
    has_timezone,
    is_numpy_date,
    parse_dates,
)

MAX_NODES = 2**24  # 4096 × 4096; one float64 draw of such a field takes 128 MiB
MAX_ORDER = 8  # the condition number of a difference operator grows as the node count to this power
DAYS_PER_MONTH = 365.25 / 12

_MONTHS_BY_UNIT = (
    dict.fromkeys(["M", "MS", "ME", "month"], 1)
    | dict.fromkeys(["Q", "QS", "QE", "quarter"], 3)
    | dict.fromkeys(["Y", "YS", "YE", "y", "yr", "year"], 12)
)
_SECONDS_BY_UNIT: dict[str, float] = {"w": 604800, "week": 604800, "d": 86400, "day": 86400}
_SECONDS_BY_UNIT |= {"h": 3600, "hour": 3600, "min": 60, "minute": 60, "s": 1, "second": 1, "ms": 1e-3}
_MISSING_BY_DTYPE_KIND: dict[str, object] = {
    "M": np.datetime64("NaT", "us"),
    "m": np.timedelta64("NaT", "us"),
    **dict.fromkeys("biufc", np.nan),
}


def copy_read_only(values: object) -> np.ndarray:
    """Return a copy that cannot be written to."""
    array = np.array(values)
    array.flags.writeable = False
    return array


def format_items(items: Column | Sequence[object], max_count: int = 5) -> str:
    """List the first ``max_count`` items for an error message, and count the rest."""
    texts = [
        repr(item) if isinstance(item, str) else str(item) for item in pd.Index(items[:max_count]).tolist()
    ]
    return ", ".join(texts) + (f" and {len(items) - max_count} more" if len(items) > max_count else "")


def check_size(count: int, subject: str, remedy: str) -> None:
    """Reject more than `MAX_NODES` entries, before they are allocated."""
    if count > MAX_NODES:
        raise ValueError(
            f"{subject} would have {count:,} entries, above the limit of {MAX_NODES:,}. {remedy}"
        )


def check_coordinate_name(name: object) -> None:
    """Reject a name that cannot label a dimension of the draws."""
    if not isinstance(name, str) or not name or name in {"chain", "draw"}:
        raise ValueError(f"{name!r} cannot name an axis: use a string other than 'chain' and 'draw'.")


def resolve_order(order: object, default: int) -> int:
    """Return the validated order of a derivative, or ``default`` for None."""
    if order is None:
        return default
    if not (is_integer(order) and 1 <= order <= MAX_ORDER):
        raise ValueError(f"order must be a whole number from 1 to {MAX_ORDER}, but is {order!r}.")
    return int(order)


def is_integer(value: object) -> TypeGuard[int]:
    """Return whether ``value`` is one Python or NumPy integer, and not a bool or a duration."""
    return isinstance(value, Integral) and not isinstance(value, bool | np.timedelta64)


def is_number(value: object) -> TypeGuard[float]:
    """Return whether ``value`` is one finite real number, and not a bool or a duration."""
    if isinstance(value, bool | np.timedelta64):
        return False
    if isinstance(value, int):  # float() overflows on a huge one
        return abs(value) <= sys.float_info.max
    return isinstance(value, Real) and abs(float(value)) <= sys.float_info.max


def to_column(values: object) -> Column:
    """Convert any array-like without losing its mask or its time zone. Masked entries become missing."""
    if has_timezone(values):
        return parse_dates(values, "The dates")
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        values = np.ma.stack(values)
    array = np.asarray(values)
    if not isinstance(values, np.ma.MaskedArray) or not np.ma.is_masked(values):
        return array
    return np.where(np.ma.getmaskarray(values), np.array(_MISSING_BY_DTYPE_KIND.get(array.dtype.kind)), array)


def convert_to_floats(values: object, subject: str) -> np.ndarray:
    """Convert to float64; masked and missing entries become NaN."""
    try:
        array = np.asarray(to_column(values))
        if array.dtype.kind not in "biufO" or (array.dtype.kind == "O" and contains_dates(array)):
            raise TypeError(f"got values of type {array.dtype}")
        if array.dtype.kind == "O":
            if not array.ndim and not isinstance(array.item(), Number | None) and not pd.isna(array):
                raise TypeError(f"got {values!r}, which is not a fixed array")
            array = np.where(pd.isna(array), np.nan, array)
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{subject} must be real numbers ({error}).") from None


def convert_coordinates(values: object, reference: Column, subject: str) -> np.ndarray:
    """Convert numbers or dates to a flat array that is comparable with the coordinate ``reference``.

    Every axis, table and change point uses this parser. Dates become UTC instants, and numbers keep their
    dtype, which gives their precision.
    """
    if is_numpy_date(values) and get_timezone(reference) not in (None, "UTC"):
        raise ValueError(
            f"{subject} is in {get_timezone(reference)}, and NumPy dates may be local time or, as from .values, "
            "UTC. Pass the pandas Series or index itself."
        )
    column = to_column(values)
    if reference.dtype.kind == "M":
        return convert_dates(column, reference, subject)
    return np.ravel(column if column.dtype.kind in "iuf" else convert_to_floats(column, subject))


def parse_duration(value: object, subject: str) -> tuple[float, float]:
    """Return a duration in days, and in calendar months (0 for a fixed length). A year is 365.25 days."""
    if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] in "MY":
        value = f"{value.astype('timedelta64[M]').astype(int)}M"
    if isinstance(value, datetime.timedelta | np.timedelta64) and not pd.isna(value):
        return pd.Timedelta(value) / pd.Timedelta(days=1), 0
    if is_number(value):
        return float(value), 0
    if isinstance(value, str) and (match := re.fullmatch(r"([+-]?\d*\.?\d+)?\s*([A-Za-z]+)", value.strip())):
        count, unit = float(match[1] or 1), match[2]
        unit = unit.lower().removesuffix("s") if len(unit) > 2 else unit
        if unit in _MONTHS_BY_UNIT:
            return count * _MONTHS_BY_UNIT[unit] * DAYS_PER_MONTH, count * _MONTHS_BY_UNIT[unit]
        if unit.lower() in _SECONDS_BY_UNIT:
            return count * _SECONDS_BY_UNIT[unit.lower()] / 86400, 0
    raise ValueError(
        f"{subject} must be a number of days, a timedelta or a string like '7D' or '1 year': {value!r}."
    )


def select_columns(
    table: pd.DataFrame | Mapping[str, object], names: Sequence[str], allows_subset: bool = False
) -> dict[str, pd.Series]:
    """Return the columns, or levels of the index, called ``names``; with ``allows_subset``, at least one."""
    index = table.index if isinstance(table, pd.DataFrame) else pd.Index([])
    columns = {
        name: table[name] if name in table else index.get_level_values(name)
        for name in names
        if name in table or name in index.names
    }
    if len(columns) < (1 if allows_subset else len(names)):
        missing = [name for name in names if name not in columns]
        raise ValueError(
            f"The table has no column {format_items(missing)}. It has {format_items(list(table), 12)}."
        )
    return columns

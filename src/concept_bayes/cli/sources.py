"""The sources that a config names: tables, read one column at a time as formulas request, and arrays."""

from collections.abc import Iterable, Mapping

import numpy as np
import numpy.typing as npt
import pandas as pd

from concept_bayes.cli.errors import build_unknown_name_error
from concept_bayes.cli.schema.inputs import ArrayFileSpec, SourceSpec, ValuesSpec
from concept_bayes.io.arrays import is_array_file, read_array_file, read_mask_file
from concept_bayes.io.headers import MissingColumnError, normalize_heading
from concept_bayes.io.stored_array import ArrayFile, ArrayValues
from concept_bayes.io.tables import ColumnKind, read_table

_TABLE_OPTIONS = ("sheet", "dayfirst", "decimal", "encoding", "types", "missing", "timezone", "check_totals")

type DataSource = SourceTable | ArrayValues


class SourceTable:
    """Rows in memory, such as the coordinates of an output that are written in the config."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> pd.DataFrame:
        """Return these columns, in the table's row order."""
        for name in kinds:
            if name not in self._frame:
                raise MissingColumnError(build_unknown_name_error("column", name, self._frame.columns))
        dates = {name: _parse_iso_dates(self._frame[name]) for name in kinds if kinds[name] == "date"}
        return self._frame[list(kinds)].assign(**dates)

    def read_column(self, name: str, kind: ColumnKind = "auto") -> pd.Series:
        return self.read_columns({name: kind})[name]

    def read_complete_columns(
        self, kinds: Mapping[str, ColumnKind], only_observed_rows: bool = False
    ) -> pd.DataFrame:
        """Read columns that must have no missing cell, in any row or only in those that have a response."""
        return self.read_columns(kinds)

    def is_declared_number(self, name: str) -> bool:
        """Return whether ``types`` declares this column to be numeric."""
        return True

    def __len__(self) -> int:
        return len(self._frame)


def _parse_iso_dates(values: pd.Series) -> pd.Series:
    if values.dtype.kind == "M":
        return values
    dates = [pd.to_datetime(value, format="ISO8601", errors="coerce") for value in values]
    if (is_invalid := pd.isna(dates)).any():
        raise ValueError(f"{values[is_invalid].iloc[0]} is not a date. Write {values.name} as 2024-01-31.")
    return concatenate_columns(pd.Series([date], name=values.name) for date in dates).set_axis(values.index)


def concatenate_columns(parts: Iterable[pd.Series]) -> pd.Series:
    """Concatenate the parts of a column. Dates in different time zones are converted to UTC."""
    parts = list(parts)
    zones = {part.dt.tz for part in parts if part.dtype.kind == "M"}
    if len(zones) > 1:
        if None in zones:
            raise ValueError(
                f"only some of the dates in {parts[0].name!r} have a time zone. Give all an offset, or set "
                "timezone for the files that have none."
            )
        parts = [part.dt.tz_convert("UTC") if part.dtype.kind == "M" else part for part in parts]
    return pd.concat(parts, ignore_index=True)


class FileTable(SourceTable):
    """Rows of a file, whose header is located by the response column or else by the first columns requested.

    ``response_kinds`` has the name and kind of the response column; it is empty if there is none.
    """

    def __init__(self, spec: SourceSpec, response_kinds: Mapping[str, ColumnKind]) -> None:
        if array_options := spec.get_specified("variable", "rescale"):
            raise ValueError(f"{min(array_options)} applies to arrays and images, not to tables. Remove it.")
        assert spec.file is not None
        self._path, self._options = spec.file, spec.get_specified(*_TABLE_OPTIONS)
        self._number_headings = {
            normalize_heading(name) for name, kind in spec.types.items() if kind == "number"
        }
        self._response_kinds = self._header_columns = dict(response_kinds)
        self._cache: dict[tuple[str, ColumnKind], pd.Series] = {}

    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> pd.DataFrame:
        if uncached := {name: kind for name, kind in kinds.items() if (name, kind) not in self._cache}:
            self._header_columns = self._header_columns or uncached
            requested = self._header_columns | uncached
            table = read_table(self._path, requested, **self._options, numbered=True)
            self._cache |= {(name, kind): table[name] for name, kind in requested.items()}
        return pd.DataFrame({name: self._cache[name, kind] for name, kind in kinds.items()})

    def read_complete_columns(
        self, kinds: Mapping[str, ColumnKind], only_observed_rows: bool = False
    ) -> pd.DataFrame:
        required = table = self.read_columns(kinds)
        if only_observed_rows and self._response_kinds:
            required = table[self.read_columns(self._response_kinds).notna().all(axis=1)]
        for name in kinds:
            if (is_missing := required[name].isna()).any():
                raise ValueError(
                    f"{self._path.name}: row {is_missing.idxmax()}, column {name!r} has no value. "
                    "Fill it in, or delete the row."
                )
        return table.reset_index(drop=True)

    def read_responses(self) -> np.ndarray | None:
        """Return the response column as floats, with labels numbered; None if the rows are the data."""
        for name, kind in self._response_kinds.items():
            column = self.read_column(name, kind)
            return np.where(column.isna(), np.nan, pd.factorize(column)[0] if kind == "label" else column)
        return None

    def is_declared_number(self, name: str) -> bool:
        return normalize_heading(name) in self._number_headings

    def __len__(self) -> int:
        if not self._header_columns:
            raise ValueError("the formula uses no column of the file. Remove file.")
        return len(self.read_columns(self._header_columns))


def open_source(spec: ValuesSpec, response_kinds: Mapping[str, ColumnKind]) -> SourceTable | ArrayFile:
    """Open a table or an array, depending on the file's suffix."""
    if spec.file is not None:
        return open_array(spec) if is_array_file(spec.file) else FileTable(spec, response_kinds)
    try:
        return ArrayFile(np.asarray(spec.values, float))
    except TypeError, ValueError:
        raise ValueError("values must contain numbers and no formula, in lists of equal length.") from None


def open_array(spec: ArrayFileSpec, is_mask: bool = False) -> ArrayFile:
    """Read the array, or the mask, in the file of `spec`."""
    assert spec.file is not None
    if isinstance(spec, SourceSpec) and (table_options := spec.get_specified("timezone", "check_totals")):
        raise ValueError(f"{min(table_options)} applies to tables, not to arrays and images. Remove it.")
    if isinstance(spec.missing, dict) or any(isinstance(code, str) for code in spec.missing or ()):
        raise ValueError("for an array, missing must be a list of numbers, as in missing = [-9999].")
    codes = None if spec.missing is None else [float(code) for code in spec.missing]
    read = read_mask_file if is_mask else read_array_file
    return read(spec.file, spec.variable, missing=codes, rescale=spec.rescale)


def infer_column_kind(values: npt.ArrayLike) -> ColumnKind:
    """Return the kind of column that can be matched with these coordinates."""
    if pd.api.types.infer_dtype(values) in ("datetime", "datetime64"):
        return "date"
    return "number" if np.asarray(values).dtype.kind in "iuf" else "label"

"""Typed columns from text tables and workbooks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

import pandas as pd

from concept_bayes.io.columns import (
    MissingCodes,
    RawColumn,
    is_numeric,
    mask_codes,
    parse_labels,
    parse_numbers,
)
from concept_bayes.io.dates import (
    build_date_series,
    check_not_dates,
    has_date_spelling,
    parse_dates,
    parse_formatted_dates,
)
from concept_bayes.io.headers import MissingColumnError, TableHeader, find_header, read_rows
from concept_bayes.io.sheets import WHITESPACE, Row, open_layouts
from concept_bayes.io.total_rows import check_no_totals

type ColumnKind = Literal["number", "date", "label", "auto"]

_COMMA_IN_NUMBER = re.compile(r"[0-9],[0-9]")


def read_table(
    path: str | PathLike[str],
    columns: Mapping[str, ColumnKind],
    *,
    sheet: str | int | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    types: Mapping[str, str] | None = None,
    missing: MissingCodes | Mapping[str, MissingCodes] | None = None,
    timezone: str | None = None,
    check_totals: bool = True,
    numbered: bool = False,
) -> pd.DataFrame:
    """Read columns of a delimited, whitespace-separated or xlsx file of up to 512 MB.

    The header is the row, among the first 200, that holds all of `columns`, ignoring case and spaces.
    Blank rows, bracketed units under the header, and notes below the table are skipped.

    Parameters
    ----------
    path : str or path
        The file. Its suffix distinguishes a workbook from text.
    columns : mapping
        The kind of each requested column: "number", "date", "label", or "auto" to infer it from the cells.
    sheet : str or int, optional
        The worksheet's name, or its index from 0. Needed only if several have these columns.
    dayfirst : bool, optional
        Whether 01/02/2024 is in February. Needed only if the file does not show it.
    decimal : {".", ","}, optional
        The decimal mark. Needed only if the file does not show it.
    encoding : str
        The encoding of a text file.
    types : mapping, optional
        The kinds of columns that `columns` leaves "auto", or the formats of dates, such as "%Y%m".
    missing : sequence or mapping, optional
        Numbers and texts that mean missing, in all columns or by column. An undeclared code such as -999
        is rejected, unless the sequence is empty or the mapping lists the column.
    timezone : str, optional
        The IANA time zone of dates that have no offset. Dates with an offset are converted to it.
    check_totals : bool
        Whether to reject rows that summarise other rows.
    numbered : bool
        Whether to index the result by the row numbers in the file.

    Returns
    -------
    pandas.DataFrame
        Exactly these columns, as floats, dates or strings. Missing cells are NaN or NaT.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = (path := Path(directory, "flow.csv")).write_text("River flow\\nDay;Flow\\n31.01.2024;1,5\\n")
    ...     read_table(path, {"day": "date", "flow": "number"})
             day  flow
    0 2024-01-31   1.5
    """
    codes_by_column = missing if isinstance(missing, Mapping) else {}
    try:
        with open_layouts(Path(path), sheet, encoding) as layouts:
            header = find_header(layouts, [*columns, *(types or {}), *codes_by_column])
            rows = read_rows(header)
        parser = _ColumnParser(header, rows, dayfirst, decimal, timezone, types or {}, missing)
        # Numbers come first, because a total row often has text in a column of dates or coordinates.
        series = {name: parser.parse_column(name, kind) for name, kind in columns.items() if kind == "number"}
        if check_totals:
            check_no_totals(parser.iterate_columns(), [values.to_numpy() for values in series.values()])
        series |= {
            name: parser.parse_column(name, kind) for name, kind in columns.items() if kind != "number"
        }
    except OSError as error:
        raise ValueError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        error_type = MissingColumnError if isinstance(error, MissingColumnError) else ValueError
        raise error_type(f"{Path(path).name}: {error}") from None
    table = pd.DataFrame({name: series[name] for name in columns})
    return table.set_axis([row_number for row_number, _ in rows]) if numbered else table


@dataclass(frozen=True)
class _ColumnParser:
    """The data rows of a table, and the options of `read_table` that convert their cells."""

    header: TableHeader
    rows: Sequence[Row]
    dayfirst: bool | None
    decimal: str | None
    timezone: str | None
    types: Mapping[str, str]
    missing: MissingCodes | Mapping[str, MissingCodes] | None

    def iterate_columns(self, excluded_index: int | None = None) -> Iterator[RawColumn]:
        return (self._get_column(index) for index in range(len(self.header.names)) if index != excluded_index)

    def _get_column(self, index: int) -> RawColumn:
        row_numbers = [row_number for row_number, _ in self.rows]
        return RawColumn(
            self.header.names[index] or "index", row_numbers, [cells[index] for _, cells in self.rows]
        )

    def _get_setting[T](self, settings: Mapping[str, T], index: int) -> T | None:
        return next((value for name, value in settings.items() if self.header.get_index(name) == index), None)

    def _get_missing_codes(self, index: int) -> tuple[MissingCodes, bool]:
        """Return the declared codes of a column, and whether they are declared to be all of its codes."""
        if isinstance(self.missing, Mapping):
            codes = self._get_setting(self.missing, index)
            return codes or (), codes is not None
        return self.missing or (), self.missing is not None and not self.missing

    def parse_column(self, name: str, kind: ColumnKind) -> pd.Series:
        index, layout = self.header.get_index(name), self.header.layout
        codes, are_codes_complete = self._get_missing_codes(index)
        column, other_columns = self._get_column(index).clear_codes(codes), self.iterate_columns(index)
        declared_type = self._get_setting(self.types, index)
        date_format = None if declared_type in (None, "number", "label", "date") else declared_type
        match ("date" if date_format else declared_type or _infer_kind(column)) if kind == "auto" else kind:
            case "number":
                # Programs that write spaces or row names do not group thousands.
                is_ungrouped = layout.delimiter == WHITESPACE or self.header.has_row_names
                prefers_point = layout.delimiter == "," or (
                    is_ungrouped and not any(map(_COMMA_IN_NUMBER.search, layout.lines))
                )
                values = parse_numbers(column, other_columns, self.decimal, prefers_point)
                return pd.Series(mask_codes(column, values, codes, are_codes_complete))
            case "date":
                dates = (
                    parse_formatted_dates(column, date_format)
                    if date_format
                    else parse_dates(column, other_columns, self.dayfirst, layout.epoch)
                )
                return build_date_series(column, dates, self.timezone)
        return parse_labels(column)


def _infer_kind(column: RawColumn) -> ColumnKind:
    if is_numeric(column):
        check_not_dates(column)
        return "number"
    return "date" if has_date_spelling(column) else "label"

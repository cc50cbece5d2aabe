"""Text tables and xlsx workbooks as rows of raw cells."""

import csv
import datetime
import warnings
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:  # openpyxl is slow to import, and a text table does not need it
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet

MAX_BYTES = 2**29  # 512 MiB, also after decompression
MAX_CELLS = 2**26  # limits a sparse worksheet, which expands far beyond its size in bytes
DELIMITERS = "\t;,|"
WHITESPACE = " "
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm"}


@dataclass(frozen=True)
class UncomputedFormula:
    """A formula whose result the workbook does not store."""


type Cell = str | float | datetime.date | datetime.time | datetime.timedelta | UncomputedFormula
type Row = tuple[int, list[Cell]]  # the row number in the file, from 1, and the cells


@dataclass(frozen=True)
class TableLayout:
    """One way to split a file into cells: a worksheet, or `lines` of text split at a delimiter.

    `epoch` is the day from which the spreadsheet counts its dates.
    """

    iterate_rows: Callable[[], Iterator[Row]]
    sheet: str | None = None
    delimiter: str | None = None
    lines: Sequence[str] = ()
    epoch: datetime.datetime = datetime.datetime(1899, 12, 30)

    def starts_with_quote(self, row_number: int) -> bool:
        """Return whether the first cell of a row of text is quoted."""
        return bool(self.lines) and self.lines[row_number - 1].lstrip().startswith('"')


@contextmanager
def open_layouts(path: Path, sheet: str | int | None, encoding: str) -> Generator[list[TableLayout]]:
    """Yield every candidate layout of the file. The requested headings select one of them."""
    _check_size(path.stat().st_size)
    if path.suffix.lower() in {".xls", ".xlsb", ".ods", ".numbers"}:
        raise ValueError("this workbook format cannot be read. Save it as .xlsx or .csv.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, never values
            with (
                closing(_load_workbook(file, data_only=True)) as values,
                closing(_load_workbook(file, data_only=False)) as formulas,
            ):
                yield [
                    TableLayout(
                        partial(_iterate_sheet, values[name], formulas[name]), name, epoch=values.epoch
                    )
                    for name in _select_sheets(values, sheet)
                ]
        return
    try:
        with path.open(encoding=encoding) as text:
            lines = text.readlines()
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"cannot be read as {encoding} text ({error}). Save it as 'CSV UTF-8', or set encoding, as in "
            'encoding = "cp1252" or "utf-16".'
        ) from None
    yield [
        TableLayout(partial(_iterate_text, lines, delimiter), delimiter=delimiter, lines=lines)
        for delimiter in DELIMITERS + WHITESPACE
    ]


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"holds {byte_count:,} bytes, above the limit of {MAX_BYTES:,}. Keep only the columns needed."
        )


def _iterate_text(lines: list[str], delimiter: str) -> Iterator[Row]:
    source: Iterable[str] = lines
    if delimiter == WHITESPACE:  # R's write.table escapes quotes with a backslash
        source = (line.expandtabs(1).strip().replace('\\"', '""') + "\n" for line in lines)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    row_number = 1
    try:
        for cells in reader:
            is_multiline = reader.line_num > row_number
            if is_multiline and "".join(lines[row_number - 1 : reader.line_num]).count('"') % 2:
                raise csv.Error("a cell spans several lines")
            yield row_number, [cell.strip() for cell in cells]
            row_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"row {row_number}: {error}. Look for an unclosed quotation mark.") from None


def _load_workbook(file: BinaryIO, data_only: bool) -> Workbook:
    import openpyxl

    try:
        byte_count = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        if byte_count <= MAX_BYTES:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
    except Exception as error:  # openpyxl has no exception type for a damaged file
        raise ValueError(
            f"is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from None
    _check_size(byte_count)
    return workbook


def _select_sheets(workbook: Workbook, sheet: str | int | None) -> list[str]:
    names = [worksheet.title for worksheet in workbook.worksheets]
    if sheet is None:
        return [worksheet.title for worksheet in workbook.worksheets if worksheet.sheet_state == "visible"]
    if isinstance(sheet, int) and 0 <= sheet < len(names):
        return [names[sheet]]
    if matches := [name for name in names if name.strip().casefold() == str(sheet).strip().casefold()]:
        return matches[:1]
    raise ValueError(f"has no sheet {sheet!r}. Set sheet to one of {names}.")


def _iterate_sheet(values: Worksheet, formulas: Worksheet) -> Iterator[Row]:
    values.reset_dimensions()  # some writers store a wrong size
    formulas.reset_dimensions()
    cell_count = 0
    try:
        for row_number, (value_row, formula_row) in enumerate(
            zip(values.rows, formulas.rows, strict=True), 1
        ):
            if (cell_count := cell_count + len(value_row) + 1) > MAX_CELLS:
                raise ValueError(
                    f"has more than the limit of {MAX_CELLS:,} cells. Keep only the columns needed."
                )
            yield row_number, list(map(_get_cell_value, value_row, formula_row, strict=True))
    except (SyntaxError, TypeError, IndexError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"is a damaged workbook ({error}). Save it again.") from None


def _get_cell_value(cell: ReadOnlyCell, formula_cell: ReadOnlyCell) -> Cell:
    if cell.value is None:
        return UncomputedFormula() if formula_cell.data_type == "f" and cell.data_type == "n" else ""
    return cell.value.strip() if isinstance(cell.value, str) else cell.value

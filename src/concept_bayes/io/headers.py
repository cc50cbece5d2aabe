"""A table's header, which is the row that has the requested headings, and the data rows below it."""

import difflib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from concept_bayes.io.sheets import DELIMITERS, WHITESPACE, Cell, Row, TableLayout

_MAX_HEADER_ROW = 200  # as `read_table` documents
_MAX_LISTED_NAMES = 30  # in an error message
_LOOKAHEAD_ROWS = 20  # the rows below a candidate header that are compared with it
_INDEX_ALIASES = {"", "unnamed", "unnamed:0", "index"}
_TIME_OF_DAY = re.compile(r"[0-9]{2}:[0-9]{2}(:[0-9.]+)?")

_DASHES = ("-", "–", "—")
_UNIT = re.compile(r"[(\[].*([^\W\d]|[%$€£-]).*[)\]]|[-–—]")
_NOTE_PREFIX = re.compile(
    r"#\s|\*|```|©|[^\W\d]+: |\(?[0-9]+ rows|(source|note)s?\b|"
    r"(exported|generated|downloaded|printed|created|retrieved|(last )?updated|copyright):? ",
    re.IGNORECASE,
)
_MAX_UNIT_LENGTH = 40  # characters; longer text in brackets is a note
_PROSE = re.compile(r"[^\W\d]{2}:? ")


class MissingColumnError(ValueError):
    """The table lacks a requested column."""


def normalize_heading(name: str) -> str:
    """Return the form in which headings are compared: without case, spaces and underscores."""
    return re.sub(r"[\s_\u200b\ufeff]|^#", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True)
class TableHeader:
    """A row of headings. `has_row_names` says that `names` begins with an empty one that the file omits."""

    layout: TableLayout
    row_number: int
    names: list[str]
    has_row_names: bool = False

    @property
    def heading_count(self) -> int:
        return sum(map(bool, self.names))

    def find_indices(self, name: str) -> list[int]:
        """Return the columns that match `name`. The unnamed column before the first heading is "index"."""
        headings = [(index, text) for index, text in enumerate(self.names) if text]
        key = normalize_heading(name)
        matches = [index for index, text in headings if text == name] or [
            index for index, text in headings if key and normalize_heading(text) == key
        ]
        if not matches and key in _INDEX_ALIASES and headings[0][0] > 0:
            return [headings[0][0] - 1]
        return matches

    def get_index(self, name: str) -> int:
        """Return the only column that matches `name`."""
        if len(indices := self.find_indices(name)) > 1:
            raise ValueError(
                f"row {self.row_number} has {len(indices)} columns called {name!r}. Rename all but one."
            )
        return indices[0]

    def repair_row(self, row: Row) -> Row:
        """Rejoin a date and its time of day, which R writes unquoted in a whitespace-separated table."""
        row_number, cells = row
        if self.layout.delimiter != WHITESPACE or not self.layout.starts_with_quote(self.row_number):
            return row
        for index in reversed(range(1, len(cells))):
            is_split = _TIME_OF_DAY.fullmatch(str(cells[index]))
            if is_split and f"{cells[index - 1]} {cells[index]}" in self.layout.lines[row_number - 1]:
                cells = [*cells[: index - 1], f"{cells[index - 1]} {cells[index]}", *cells[index + 1 :]]
        return row_number, cells


def find_header(layouts: Sequence[TableLayout], requested: Sequence[str]) -> TableHeader:
    """Return the row, among the first 200 of any layout, that has all `requested` headings."""
    candidates = [header for layout in layouts for header in _list_candidates(layout)]
    if not candidates:
        raise ValueError("the file is empty.")
    matches = [header for header in candidates if all(header.find_indices(name) for name in requested)]
    if not matches:
        raise _build_missing_column_error(candidates, requested)
    if len(sheets := list(dict.fromkeys(header.layout.sheet for header in matches))) > 1:
        raise ValueError(f"the sheets {sheets} all have these columns. Set sheet to one of them.")

    def compute_rank(header: TableHeader) -> tuple[bool, int, int]:
        # A title may repeat a heading, so the widest row wins, but words of a title are not columns.
        is_title = header.layout.delimiter == WHITESPACE and not header.has_row_names
        return not is_title, header.heading_count, len(header.names)

    return max(matches, key=compute_rank)


def _list_candidates(layout: TableLayout) -> Iterator[TableHeader]:
    """Yield each leading row of `layout` that could be a header."""
    rows: list[Row] = []
    # Quotation marks are unbalanced under a wrong delimiter. Under the right one, the body reports them.
    with suppress(*([ValueError] if layout.sheet is None else [])):
        for row in islice(layout.iterate_rows(), _MAX_HEADER_ROW + 1):
            rows += [row] if any(cell != "" for cell in row[1]) else []
    for index, (row_number, cells) in enumerate(rows):
        header = TableHeader(layout, row_number, list(map(str, cells)))
        if layout.delimiter == WHITESPACE:
            header = replace(header, names=header.names[header.names[0] == "#" :])  # as numpy.savetxt writes
        if not header.heading_count:
            continue
        following = [header.repair_row(row) for row in rows[index + 1 : index + 1 + _LOOKAHEAD_ROWS]]
        if _has_row_names(header, following):
            header = replace(header, names=["", *header.names], has_row_names=True)
        if layout.delimiter != WHITESPACE or _is_whitespace_header(header, following):
            yield header


def _is_whitespace_header(header: TableHeader, following: Sequence[Row]) -> bool:
    """Return whether the line has no other delimiter, and a following row has a cell for each heading."""
    unquoted = re.sub(r'"[^"]*"|\([^)]*\)', "", header.layout.lines[header.row_number - 1]).strip()
    has_delimiter = any(delimiter in unquoted for delimiter in DELIMITERS)
    return not has_delimiter and any(len(cells) >= len(header.names) > 1 for _, cells in following)


def _has_row_names(header: TableHeader, following: Sequence[Row]) -> bool:
    """Return whether each row has a name that the header omits, as in the output of R's write.table."""
    layout = header.layout
    if layout.delimiter is None or not following or not all(header.names):
        return False
    if any(len(cells) != len(header.names) + 1 for _, cells in following):
        return False
    names = [str(cells[0]) for _, cells in following]
    if len(set(names)) < len(names) or not any(cells[-1] for _, cells in following):
        return False
    if all(layout.starts_with_quote(number) for number in [header.row_number, *dict(following)]):
        return True
    # Without quotes, the extra cell could also come from a decimal comma, or from a space within a cell.
    if layout.delimiter not in ("\t", WHITESPACE):
        return False
    if any(_TIME_OF_DAY.fullmatch(str(cell)) for cell in following[0][1]):
        return False
    is_numbered = len(names) > 1 and names == [str(number) for number in range(1, len(names) + 1)]
    return is_numbered or (len(header.names) > 1 and all(name[:1].isalpha() for name in names))


def _build_missing_column_error(candidates: Sequence[TableHeader], requested: Sequence[str]) -> ValueError:
    def compute_similarity(name: str, heading: str) -> float:
        return difflib.SequenceMatcher(
            None, normalize_heading(name), normalize_heading(heading[:100])
        ).ratio()

    def compute_rank(header: TableHeader) -> tuple[float, int]:
        headings = header.names[:_MAX_LISTED_NAMES]
        score = sum(max(compute_similarity(name, heading) for heading in headings) for name in requested)
        return score, header.heading_count

    best = max(candidates, key=compute_rank)
    if any("\0" in name for name in best.names):
        return ValueError(
            "is not UTF-8 text. Save it as 'CSV UTF-8', or set encoding, as in encoding = \"utf-16\"."
        )
    absent = next(name for name in requested if not best.find_indices(name))
    nearest = max(filter(None, best.names), key=lambda heading: compute_similarity(absent, heading))
    listed = [name[:40] for name in best.names if name][:_MAX_LISTED_NAMES]
    hint = " Its unnamed first column is called 'index'." if best.find_indices("") else ""
    return MissingColumnError(
        f"has no column {absent!r}. The nearest is {nearest[:40]!r}; row {best.row_number} has {listed}.{hint}"
    )


def read_rows(header: TableHeader) -> list[Row]:
    """Return the data rows, each at least as wide as the header."""
    rows: list[Row] = []
    notes: list[Row] = []  # lines of prose, which count as data only if more data follow
    last_blank_row = 0
    has_several_columns = len(header.names) > 1 and header.heading_count + header.has_row_names > 1
    for row_number, cells in map(header.repair_row, header.layout.iterate_rows()):
        nonempty = [cell for cell in cells if cell != ""]
        is_separated = bool(notes) or last_blank_row == row_number - 1
        if not nonempty or (has_several_columns and all(cell in _DASHES for cell in nonempty)):
            last_blank_row = row_number
        elif (
            row_number <= header.row_number
            or cells == header.names[header.has_row_names :]
            or (row_number == header.row_number + 1 and _is_unit_row(nonempty))
        ):
            continue
        elif has_several_columns and _is_note(header, nonempty, is_separated):
            notes.append((row_number, cells))
        else:
            rows += [row for row in notes if not str(row[1][0]).startswith("#")] + [(row_number, cells)]
            notes = []
    if not rows:
        raise ValueError(f"has no data below the header in row {header.row_number}.")
    _check_cell_counts(header, rows)
    return [(row_number, cells + [""] * (len(header.names) - len(cells))) for row_number, cells in rows]


def _is_unit_row(nonempty: Sequence[Cell]) -> bool:
    """Return whether a row holds only units such as (m) and [kg], and dashes for columns with no unit."""
    texts = [str(cell) for cell in nonempty]
    is_unit = all(len(text) < _MAX_UNIT_LENGTH and _UNIT.fullmatch(text) for text in texts)
    return is_unit and len("".join(texts)) > 1  # a single dash is a missing value


def _is_note(header: TableHeader, nonempty: Sequence[Cell], is_separated: bool) -> bool:
    """Return whether a row is a note. `is_separated` says that it follows a blank row or another note."""
    is_prose = len(nonempty) != len(header.names) or str(nonempty[0]).endswith(("#", ":"))
    if header.layout.delimiter == WHITESPACE and is_prose:
        nonempty = [" ".join(map(str, nonempty))]
    if len(nonempty) > 1 or not isinstance(text := nonempty[0], str):
        return False
    return bool(_NOTE_PREFIX.match(text) or (is_separated and _PROSE.search(text)))


def _check_cell_counts(header: TableHeader, rows: Sequence[Row]) -> None:
    delimiter, width = header.layout.delimiter, len(header.names)
    named_width = max(number for number, name in enumerate(header.names, 1) if name)
    for row_number, cells in rows if delimiter is not None else []:
        if any(cells[named_width if delimiter == "," else width :]):
            raise ValueError(
                f"row {row_number} has more cells than the header's {named_width}. Give every column a "
                f"heading, and put quotes around cells that hold {delimiter!r}."
            )
        if len(cells) < width and (delimiter == WHITESPACE or header.has_row_names):
            raise ValueError(
                f"row {row_number} has {len(cells)} cells, but {width} are expected. Write NA for a missing value."
            )

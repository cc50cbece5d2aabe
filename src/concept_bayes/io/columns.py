"""A column of raw cells as numbers or labels. One convention must fit the whole column."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from concept_bayes.io import cells
from concept_bayes.io.missing_codes import find_undeclared_code, format_code, match_codes
from concept_bayes.io.sheets import Cell, UncomputedFormula

type MissingCodes = Sequence[float | str]

_SAMPLE_SIZE = 200  # enough cells for a majority vote on the type of a column


@dataclass(frozen=True)
class RawColumn:
    """The cells under one heading, and the row number of each in the file."""

    name: str
    row_numbers: Sequence[int]
    cells: Sequence[Cell]

    @cached_property
    def distinct(self) -> list[Cell]:
        """The distinct cells that are not missing, in order of appearance."""
        return [cell for cell in dict.fromkeys(self.cells) if not cells.is_missing(cell)]

    @property
    def sample(self) -> list[Cell]:
        """At most `_SAMPLE_SIZE` of the distinct cells, evenly spaced."""
        return self.distinct[:: len(self.distinct) // _SAMPLE_SIZE + 1]

    def build_error(self, cell: Cell, message: str) -> ValueError:
        """Return an error that names the first row with this cell."""
        location = f"row {self.row_numbers[self.cells.index(cell)]}, column {self.name!r}"
        if isinstance(cell, UncomputedFormula):
            return ValueError(f"{location}: the formula has no result. Open the workbook and save it again.")
        return ValueError(f"{location}: {str(cell)[:60]!r} {message}")

    def clear_codes(self, codes: MissingCodes) -> RawColumn:
        """Return the column with empty cells in place of those that are spelled like one of `codes`."""
        spellings = {_format_label(code) for code in codes}
        cleared = {cell for cell in set(self.cells) if _format_label(cell) in spellings} if codes else set()
        return replace(self, cells=["" if cell in cleared else cell for cell in self.cells])

    def parse_candidates[C, T](
        self, parse: Callable[[Cell, C], T | None], conventions: Sequence[C]
    ) -> dict[C, list[T | None]]:
        """Parse the distinct cells under each of the conventions that fit the most cells."""
        parsed = {
            convention: [parse(cell, convention) for cell in self.distinct] for convention in conventions
        }
        min_failures = min(values.count(None) for values in parsed.values())
        return {
            convention: values for convention, values in parsed.items() if values.count(None) == min_failures
        }

    def expand_to_rows[T](self, values: Iterable[T]) -> list[T | None]:
        """Return one value per row, given one per distinct cell; None where missing."""
        return list(map(dict(zip(self.distinct, values, strict=True)).get, self.cells))


def parse_consistently[C, T](
    column: RawColumn,
    other_columns: Iterable[RawColumn],
    parse: Callable[[Cell, C], T | None],
    conventions: Sequence[C],
    invalid_message: str,
    ambiguous_message: str,
) -> list[T]:
    """Parse the distinct cells under one convention. If several fit and disagree, `other_columns` decide."""
    candidates = column.parse_candidates(parse, conventions)

    first, *rest = candidates.values()
    if None in first:
        raise column.build_error(column.distinct[first.index(None)], invalid_message)
    if any(values != first for values in rest):
        for other in other_columns:
            other_candidates = other.parse_candidates(parse, conventions)
            if None not in next(iter(other_candidates.values())):
                candidates = {key: parsed for key, parsed in candidates.items() if key in other_candidates}
    if len(results := set(map(tuple, candidates.values()))) != 1:
        interpretations = zip(column.distinct, first, *rest, strict=True)
        raise column.build_error(
            next(cell for cell, *values in interpretations if len(set(values)) > 1), ambiguous_message
        )
    return [value for value in results.pop() if value is not None]


def is_numeric(column: RawColumn) -> bool:
    """Return whether most cells are numbers, so that one mistyped cell is reported and not made a label."""
    sample = column.sample
    number_count = sum(any(cells.parse_number(cell, mark) is not None for mark in ".,") for cell in sample)
    return 2 * number_count > len(sample) or not sample


def parse_numbers(
    column: RawColumn, other_columns: Iterable[RawColumn], decimal: str | None, prefers_point: bool
) -> np.ndarray:
    """Return floats, with NaN where missing. With `prefers_point`, 1.234 has a decimal point by default."""
    texts = [cell for cell in column.distinct if isinstance(cell, str)]
    if prefers_point and not any("," in text for text in texts):
        decimal = decimal or "."
    convention = f"with {decimal!r} as decimal mark" if decimal else "written like the others"
    values = parse_consistently(
        column,
        other_columns,
        cells.parse_number,
        [decimal] if decimal else [".", ","],
        f"is not a number {convention}. Correct it, leave the cell empty, or list it in missing.",
        'may have a decimal mark or a thousands separator. Set decimal = "." or decimal = ",".',
    )
    percentages = [text for text in texts if text.endswith("%")]
    if 0 < len(percentages) < len(texts) - ("0" in texts):
        raise column.build_error(
            percentages[0], "is a percentage, but other cells are not. Write all one way."
        )
    return np.array(column.expand_to_rows(values), dtype=float)


def mask_codes(column: RawColumn, values: np.ndarray, codes: MissingCodes, is_complete: bool) -> np.ndarray:
    """Return `values` with NaN for `codes`. Unless that list `is_complete`, reject an undeclared code."""
    values = np.where(
        match_codes(values, [code for code in codes if not isinstance(code, str)]), np.nan, values
    )
    if not is_complete and (code := find_undeclared_code(values)) is not None:
        declared = [f'"{item}"' if isinstance(item, str) else format_code(item) for item in codes]
        override = f'{{ "{column.name}" = [{", ".join(declared)}] }}' if codes else "[]"
        raise column.build_error(
            column.cells[int(np.argmax(values == code))],
            "is far outside the other values, and looks like a missing-value code. Set missing = "
            f"[{', '.join([*declared, format_code(code)])}], or missing = {override} if it is a real value.",
        )
    return values


def parse_labels(column: RawColumn) -> pd.Series:
    """Return text. Only an empty cell is missing, since 'NA' and 'None' can be names."""
    if UncomputedFormula() in column.distinct:
        raise column.build_error(UncomputedFormula(), "")
    return pd.Series([_format_label(cell) or None for cell in column.cells], dtype="str")


def _format_label(cell: Cell) -> str:
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return " ".join(unicodedata.normalize("NFC", text).split())

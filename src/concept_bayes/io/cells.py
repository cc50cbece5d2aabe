"""Parsers of one cell, as a number or a date. Each returns None if the cell has another form."""

import datetime
import math
import re
import unicodedata
from contextlib import suppress
from typing import Literal

import pandas as pd

from concept_bayes.io.sheets import Cell

type DateOrder = Literal["dmy", "mdy", "ymd"]

_MISSING_MARKERS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "missing", "\\n"}
_MISSING_MARKERS |= {"-", "--", "–", "—", ".", "..", "...", "?"}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?P<group>[{separator} '’])"
        rf"(?:[0-9]{{2,3}}(?P=group))*[0-9]{{3}}(?!.*e))"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?(?P<exponent>e[+-]?[0-9]+)?"
    )
    for mark, separator in [(".", ","), (",", ".")]
}
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_BY_NAME = {
    name[:length]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)
}
# The order of year, month and day for each pattern of `split_date` that determines it
_PART_ORDERS = {"Y": "y", "Yn": "ym", "YM": "ym", "Ynn": "ymd", "YMn": "ymd"}
_PART_ORDERS |= {"nY": "my", "MY": "my", "Mn": "my", "nMY": "dmy", "nMn": "dmy", "MnY": "mdy", "Mnn": "mdy"}
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TIME_PATTERN = re.compile(r"(?:[t\s,]+|\s+at\s+)([0-9]{1,2}:[0-9]{2}.*)$")
_SERIAL_PATTERN = re.compile(r"[1-9][0-9]{4}([.,][0-9]+)?")
_IGNORED_WORD_PATTERN = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=[0-9])(st|nd|rd|th)\b|\bof\b")


def is_missing(cell: Cell) -> bool:
    """Return whether the cell is empty or holds a conventional marker of a missing value."""
    return isinstance(cell, str) and cell.casefold() in _MISSING_MARKERS


def _normalize_text(text: str) -> str:
    """Drop format characters and a spreadsheet's leading apostrophe, and fold case, width and spaces."""
    visible = "".join(" " if char.isspace() else char for char in text if unicodedata.category(char) != "Cf")
    return visible.translate(_FULL_WIDTH_TO_ASCII).casefold().removeprefix("'").strip()


def parse_number(cell: Cell, decimal: str) -> float | None:
    """Parse a number that has this decimal mark, with any grouping, currency sign or percent sign.

    Examples
    --------
    >>> parse_number("1.234,5", ","), parse_number("1.234,5", "."), parse_number("12%", ".")
    (1234.5, None, 0.12)
    """
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float) else None
    text = (
        cell.lower()
        if cell.isascii() and "'" not in cell
        else _normalize_text(cell).replace("−", "-").replace("–", "-")
    )
    if text in ("true", "false"):
        return float(text == "true")
    text = re.sub(r"^([-+(]?) ?[$€£¥] ?| ?[$€£¥](?=\)?$)", r"\1", text)
    text = "-" + text[:-1] if text.endswith("-") else text
    is_bracketed = text.startswith("(") and text.endswith(")")
    sign = -1 if is_bracketed or text.startswith("-") else 1
    text = text[1:-1] if is_bracketed else text[text.startswith(("+", "-")) :]
    match = _NUMBER_PATTERNS[decimal].fullmatch(text.removesuffix("%").strip())
    if not match or not (match["whole"] or match["fraction"]):
        return None
    whole = match["whole"].replace(match["group"] or " ", "")
    value = sign * float(f"{whole}.{match['fraction'] or 0}{match['exponent'] or ''}")
    if text.endswith("%"):
        value = float(f"{value / 100:.15g}")
    return value if math.isfinite(value) else None


def parse_date(cell: Cell, order: DateOrder) -> datetime.datetime | None:
    """Parse a date, with any time of day. `order` applies only to all-digit dates that need it.

    Examples
    --------
    >>> parse_date("3/4/2024", "dmy") == parse_date("April 3rd, 2024", "mdy") == parse_date("24-4-3", "ymd")
    True
    """
    if str(cell)[4:5] == "-":  # fast path for ISO 8601, and for the date cells of a workbook
        with suppress(ValueError):
            return datetime.datetime.fromisoformat(str(cell))
    text = _normalize_text(str(cell))
    time = _TIME_PATTERN.search(text)
    try:
        day = datetime.datetime(*_parse_year_month_day(text[: time.start()] if time else text, order))
        return day if time is None else datetime.datetime.combine(day, _parse_time(time[1]))
    except ValueError, KeyError, OverflowError:
        return None


def parse_serial(cell: Cell) -> float | None:
    """Parse a spreadsheet's serial day number. It needs five digits (1927 to 2173), to differ from a year."""
    return float(str(cell).replace(",", ".")) if _SERIAL_PATTERN.fullmatch(str(cell)) else None


def parse_serial_date(cell: Cell, epoch: datetime.datetime) -> datetime.datetime | None:
    """Parse a serial day number as a date, to the nearest second.

    Examples
    --------
    >>> print(parse_serial_date("45292.25", datetime.datetime(1899, 12, 30)))
    2024-01-01 06:00:00
    """
    days = parse_serial(cell)
    return None if days is None else epoch + datetime.timedelta(seconds=round(days * 86400))


def has_short_year(cell: Cell) -> bool:
    """Return whether a date is written without its century."""
    return isinstance(cell, str) and not re.search(r"[0-9]{4}", _TIME_PATTERN.sub("", cell.casefold()))


def expand_year(short_year: int) -> int:
    """Add the century as spreadsheets do: 00 to 29 are in the 2000s, and the rest in the 1900s."""
    return short_year + (2000 if short_year < 30 else 1900)


def split_date(cell: Cell) -> tuple[list[str], str]:
    """Return the tokens of a date, without its time of day, and their pattern.

    The pattern has M for the name of a month, Y for four digits, n for one or two, and ? for anything else.

    Examples
    --------
    >>> split_date("Monday, March 4th, 2024 10:30")
    (['march', '4', '2024'], 'MnY')
    """
    text = _IGNORED_WORD_PATTERN.sub("", _TIME_PATTERN.sub("", _normalize_text(str(cell))))
    tokens = re.findall(r"[0-9]+|[a-z]+|[^-/.,\s]", text)
    digit_symbols = {1: "n", 2: "n", 4: "Y"}
    symbols = (
        "M" if token in _MONTH_BY_NAME else digit_symbols.get(len(token), "?") if token.isdigit() else "?"
        for token in tokens
    )
    return tokens, "".join(symbols)


def _parse_time(text: str) -> datetime.time:
    text = re.sub(r"\s*(utc|gmt|z)$", "+00:00", text.replace(".m.", "m"))
    if not re.fullmatch(r"[0-9:.,]+ ?([ap]m)? ?([+-][0-9:]+)?", text):
        raise ValueError(text)
    return pd.Timestamp(f"2000-01-01 {text}").round("us").to_pydatetime().timetz()


def _parse_year_month_day(text: str, order: DateOrder) -> tuple[int, int, int]:
    """Parse a date or a quarter. Raise ValueError or KeyError if ``text`` is neither."""
    if match := re.fullmatch(r"([0-9]{4})[- ]?q([1-4])|q([1-4])[- /]?([0-9]{4})", text):
        return int(match[1] or match[4]), 3 * int(match[2] or match[3]) - 2, 1
    if re.fullmatch(r"[0-9]{8}", text):
        return int(text[:4]), int(text[4:6]), int(text[6:])
    if re.fullmatch(r"[0-9]+[.,][0-9]+|[-+].*", text):  # a decimal year is not a year and a month
        raise ValueError(text)
    tokens, pattern = split_date(text)
    part_order = order if pattern in ("nnn", "nnY") else _PART_ORDERS[pattern]
    parts = {"m": "1", "d": "1"} | dict(zip(part_order, tokens, strict=True))
    if len(parts["y"]) not in (2, 4) or len(parts["d"]) > 2:
        raise ValueError(text)
    year = int(parts["y"]) if len(parts["y"]) == 4 else expand_year(int(parts["y"]))
    return year, _MONTH_BY_NAME.get(parts["m"]) or int(parts["m"]), int(parts["d"])

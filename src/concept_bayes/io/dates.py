"""A column of raw cells as dates: their detection, their ambiguous spellings and their time zone."""

import datetime
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from concept_bayes.io import cells
from concept_bayes.io.columns import RawColumn, parse_consistently
from concept_bayes.io.date_formats import DatePattern, parse_date_format

_MAX_SHORT_YEAR_SPAN = 90  # two-digit years that span more probably straddle the cutoff of `expand_year`

_SERIAL_DATE_TYPE = "date"  # the type that reads a spreadsheet's serial day numbers

_DATE_HEADING = re.compile(
    r"(?<![a-z])(date|datum|fecha|day|tag|jour|week|month|monat|mois|quarter|time|zeit|period|when)"
    r"(time|stamp|s)?(?![a-z])"
)
_SERIAL_RANGE = (18264, 55153)  # the years 1950 to 2050
_CALENDAR_STEPS = (1 / 24, 1, 7, 14, 30, 30.5, 31, 91, 91.5, 92, 365)  # in days
_MIN_SERIES_LENGTH = 5  # fewer numbers have calendar steps by chance
_MIN_CALENDAR_STEP_FRACTION = 0.7  # leaves room for weekends and missing dates
_YEAR, _MONTH, _DAY = r"(1[89]|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"

# The date formats whose cells are also numbers, each with its regex and a count. Under a heading that does not name
# a date, a format is suspected from that many distinct cells on: the more numbers match it by chance, the higher.
_NUMERIC_FORMATS = (
    ("%Y%m%d", _YEAR + _MONTH + _DAY, 1),
    ("%Y%m%d%H", _YEAR + _MONTH + _DAY + r"[0-2]\d", 1),
    ("%Y%m%d%H%M", _YEAR + _MONTH + _DAY + r"[0-2]\d[0-5]\d", 1),
    ("%Y%m%d%H%M%S", _YEAR + _MONTH + _DAY + r"[0-2]\d([0-5]\d){2}", 1),
    ("%Y%m", _YEAR + _MONTH, 2),
    ("%m%Y", r"(0?[1-9]|1[0-2])" + _YEAR, 3),
    ("%Y.%m", _YEAR + r"\.(0[1-9]|1[0-2]?)", 3),
    ("%m.%Y", r"(0?[1-9]|1[0-2])\.(19\d\d?|20[0-4]\d?)", 3),
    ("%d%m%Y", r"(0?[1-9]|[12]\d|3[01])" + _MONTH + _YEAR, 2),
    ("%m%d%Y", r"(0?[1-9]|1[0-2])" + _DAY + _YEAR, 2),
    ("%y%m%d", r"\d\d" + _MONTH + _DAY, 4),
    ("%d%m%y", _DAY + _MONTH + r"\d\d", 5),
    ("%m%d%y", _MONTH + _DAY + r"\d\d", 5),
    ("%d.%m in 2024", _DAY + r"\." + _MONTH, 10),
    ("%Y%j", _YEAR + r"(?!000)([0-2]\d\d|3[0-5]\d|36[0-6])", 8),
    ("%G%V", _YEAR + r"(0[1-9]|[1-4]\d|5[0-3])", 10),
    ("%Y%q", _YEAR + "[1-4]", 6),
    ("%Y.%q", _YEAR + r"\.[1-4]", 5),
)


def parse_dates(
    column: RawColumn, other_columns: Iterable[RawColumn], dayfirst: bool | None, epoch: datetime.datetime
) -> list[datetime.datetime]:
    """Parse the distinct cells, whose format is not declared. Serial day numbers count from `epoch`."""
    match _find_numeric_formats(column, is_declared=True):
        case [pattern] if pattern != _SERIAL_DATE_TYPE and re.search("%[YyG]", pattern):
            return parse_formatted_dates(column, pattern)
        case [_, *_] as patterns if patterns != [_SERIAL_DATE_TYPE]:
            patterns = [
                f"days since {epoch:%Y-%m-%d}" if name == _SERIAL_DATE_TYPE else name for name in patterns
            ]
            message = f"needs its date format to be declared. {_suggest_types(column, patterns)}"
            raise column.build_error(column.distinct[0], message)
    _check_unambiguous(column)
    orders: list[cells.DateOrder] = (
        ["dmy", "mdy", "ymd"] if dayfirst is None else ["dmy" if dayfirst else "mdy"]
    )
    convention = "written like the others" if dayfirst is None else f"with dayfirst = {str(dayfirst).lower()}"
    dates = parse_consistently(
        column,
        other_columns,
        lambda cell, order: cells.parse_serial_date(cell, epoch) or cells.parse_date(cell, order),
        orders,
        f"is not a date {convention}. Write it as 2024-01-31, or declare its format, as in "
        f'types = {{ "{column.name}" = "%d/%m/%Y" }}, or "label".',
        "may have the day, the month or the year first. If the year is last, set dayfirst = true or "
        f'dayfirst = false. Otherwise declare the format, as in types = {{ "{column.name}" = "%y-%m-%d" }}.',
    )
    _check_centuries(column, dates, [cells.has_short_year(cell) for cell in column.distinct])
    return dates


def parse_formatted_dates(column: RawColumn, format_text: str) -> list[datetime.datetime]:
    """Parse the distinct cells by a format that `parse_date_format` accepts."""
    date_format, dates = parse_date_format(format_text), []
    has_short_years = "%y" in format_text
    for cell in column.distinct:
        if isinstance(cell, datetime.datetime):  # a date cell of a workbook
            date: datetime.datetime | None = cell
        elif isinstance(date_format, DatePattern):
            date = date_format.parse(str(cell).removesuffix(".0") if "." not in format_text else str(cell))
            date = date.replace(year=cells.expand_year(date.year % 100)) if date and has_short_years else date
        else:
            count = cells.parse_number(cell.replace(",", ".") if isinstance(cell, str) else cell, ".")
            date = None if count is None else date_format.convert_count(count)
        if date is None:
            message = f"is not a date in the format {format_text!r}. Correct it, or the format under types."
            raise column.build_error(cell, message)
        dates.append(date)
    _check_centuries(column, dates, [has_short_years] * len(dates))
    return dates


def _check_centuries(column: RawColumn, dates: Sequence[datetime.datetime], is_short: Sequence[bool]) -> None:
    """Reject two-digit years whose century is ambiguous. `is_short` marks the dates that have one."""
    cell_by_year = {
        date.year: cell for cell, date, short in zip(column.distinct, dates, is_short, strict=True) if short
    }
    if cell_by_year and max(cell_by_year) - min(cell_by_year) > _MAX_SHORT_YEAR_SPAN:
        raise column.build_error(
            cell_by_year[max(cell_by_year)], "could be in either century. Write years with four digits."
        )


def build_date_series(
    column: RawColumn, dates: Sequence[datetime.datetime], timezone: str | None
) -> pd.Series:
    """Return one date per row, given one per distinct cell, with NaT where missing.

    The result is in `timezone` if that is given. Otherwise it has the offset that all cells share, or UTC
    if their offsets differ, or no time zone if they have no offset.
    """
    offsets = [date.utcoffset() for date in dates]
    local_times = np.array(
        column.expand_to_rows(date.replace(tzinfo=None) for date in dates), dtype="datetime64[us]"
    )
    if timezone is None and not set(offsets) - {None}:
        return pd.Series(local_times)
    row_offsets = np.array(column.expand_to_rows(offsets), dtype="timedelta64[us]")
    instants = pd.Series(local_times - row_offsets).dt.tz_localize("UTC")
    if timezone is None:
        if None in offsets:
            raise column.build_error(
                column.distinct[offsets.index(None)],
                'has no time zone, but others do. Add its offset, or set timezone, as in "Europe/Berlin".',
            )
        return instants.dt.tz_convert(dates[0].tzinfo) if len(set(offsets)) == 1 else instants
    is_naive = np.isnat(row_offsets)
    naive_times = pd.Series(np.where(is_naive, local_times, np.datetime64("NaT", "us")))
    return _localize_times(column, naive_times, ZoneInfo(timezone)).where(
        is_naive, instants.dt.tz_convert(timezone)
    )


def _localize_times(column: RawColumn, times: pd.Series, zone: ZoneInfo) -> pd.Series:
    """Attach `zone` to local times. A time that occurs twice is resolved only by chronological order."""
    present = times.dropna()
    if (present == present.dt.normalize()).all():  # whole days begin at their first instant
        return times.dt.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
    localized = times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if not (is_unresolved := localized.isna() & times.notna()).any():
        return localized
    with suppress(ValueError):
        inferred = present.dt.tz_localize(zone, ambiguous="infer")
        if inferred.is_monotonic_increasing:
            return inferred.reindex(times.index)
    raise column.build_error(
        column.cells[int(is_unresolved.argmax())],
        f"is skipped or repeated by a change of daylight saving time in {zone.key}. Add its offset, as in "
        '+01:00. For a clock that never changes, set a fixed timezone, such as "Etc/GMT-1" for UTC+1.',
    )


def _find_numeric_formats(column: RawColumn, is_declared: bool) -> list[str]:
    """Return the date formats that fit a column of numbers. `is_declared` says that it holds dates."""
    heading = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).casefold()
    is_expected = is_declared or bool(_DATE_HEADING.search(heading))
    texts = [str(cell).removesuffix(".0") for cell in column.distinct]
    if not texts:
        return []
    width = max(map(len, texts))
    padded = [text.zfill(width) if text.isdigit() else text for text in texts]
    patterns = [
        pattern
        for pattern, regex, min_count in _NUMERIC_FORMATS
        if (is_expected or len(texts) >= min_count) and all(re.fullmatch(regex, text) for text in padded)
    ]
    if "%Y%m" in patterns and "%G%V" in patterns:  # every month number is also a week number
        patterns.remove("%Y%m" if "week" in heading else "%G%V")
    return patterns + [_SERIAL_DATE_TYPE] * _has_serials(column, is_declared, is_expected)


def _has_serials(column: RawColumn, is_declared: bool, is_expected: bool) -> bool:
    """Return whether the cells may be serial day numbers. `is_expected` says that the heading names a date."""
    if not all(map(cells.parse_serial, column.distinct)):
        return False
    days = np.sort([cells.parse_serial(cell) or 0 for cell in column.distinct])
    if is_declared or not _SERIAL_RANGE[0] <= days[0] <= days[-1] <= _SERIAL_RANGE[1]:
        return is_declared
    if is_expected or len(days) < _MIN_SERIES_LENGTH:
        return is_expected
    is_calendar_step = np.isclose(np.diff(days)[:, None], _CALENDAR_STEPS, rtol=2e-3).any(axis=1)
    return bool(is_calendar_step.mean() > _MIN_CALENDAR_STEP_FRACTION)


def check_not_dates(column: RawColumn) -> None:
    """Reject a column of numbers that may be dates."""
    if patterns := _find_numeric_formats(column, is_declared=False):
        raise column.build_error(
            column.distinct[0],
            f"may be a date that is written as a number. {_suggest_types(column, [*patterns, 'number'])}",
        )


def has_date_spelling(column: RawColumn) -> bool:
    """Return whether most cells are spelled like dates, even in a form that needs a declared format."""
    sample = column.sample
    date_count = sum(
        any(cells.parse_date(cell, order) for order in ("dmy", "mdy", "ymd"))
        or cells.split_date(cell)[1] in ("Mn", "nM")
        or bool(re.match(r"(\d{4}-\d\d-\d\d|\d\d?[-/.]\d\d?[-/.]\d{4})[T ]\d\d?[:.h]", str(cell)))
        for cell in sample
    )
    return 2 * date_count > len(sample)


def _check_unambiguous(column: RawColumn) -> None:
    """Reject two-part dates in which a number could be a day or a year, or a month or a second year."""
    texts = [str(cell) for cell in column.distinct]
    if len(texts) > 1 and all(
        re.fullmatch(r"\d{4}[-/]\d\d", text) and (int(text[:4]) + 1) % 100 == int(text[5:]) for text in texts
    ):
        month_format = f"%Y{texts[0][4]}%m"
        message = f"may be a month or a span of two years. {_suggest_types(column, [month_format, 'label'])}"
        raise column.build_error(column.distinct[0], message)
    if not texts or not all(cells.split_date(cell)[1] in ("Mn", "nM") for cell in column.sample):
        return
    template = re.sub(r"[A-Za-z]{4,}", "%B", re.sub(r"\b[A-Za-z]{3}\b", "%b", texts[0]))
    as_day, as_year = (re.sub(r"[0-9]+", directive, template, count=1) for directive in ("%d", "%y"))
    if cells.split_date(texts[0])[1] == "Mn":
        numbers = [int(match[0]) for text in texts if (match := re.search(r"[0-9]+", text))]
        if not all(1 <= number <= 31 for number in numbers) or _is_monthly_series(texts):
            return
    message = f"may have a day or a year. {_suggest_types(column, [f'{as_day} in 2024', as_year, 'label'])}"
    raise column.build_error(column.distinct[0], message)


def _is_monthly_series(texts: list[str]) -> bool:
    """Return whether `texts` are in Excel's format mmm-yy, and mostly at most a quarter apart."""
    dates = [date for text in texts if (date := DatePattern("%b-%y").parse(text))]
    month_steps = np.abs(np.diff([12 * date.year + date.month for date in dates]))
    return len(dates) == len(texts) and (len(dates) == 1 or bool(np.median(month_steps) <= 3))


def _suggest_types(column: RawColumn, types: list[str]) -> str:
    """Return the sentence of an error message that lists the possible `types`."""
    first, *rest = (f'"{name}"' for name in types)
    return f'Set types = {{ "{column.name}" = {first} }}' + "".join(f", or {name}" for name in rest) + "."

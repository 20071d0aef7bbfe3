"""A column of dates and times to seconds since 1970. What could be read two ways is refused."""

import re
import warnings
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from hnp_pyro.data.cells import NO_NUMBER, NUMBER, filled_cells, refuse

MONTH = r"(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
DATE = re.compile(rf"\d[-/.]\d{{1,2}}[-/.]\d|^\d{{4}}-\d\d$|{MONTH}.*\d{{4}}\b", re.IGNORECASE)
CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
DOTTED_CLOCK = r"^(\d{1,2})\.(\d\d)\.(\d\d)$"
ZONE = r":\d\d(?:\.\d+)?(?: ?[AaPp][Mm])? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"
EPOCH = pd.Timestamp(0, unit="s", tz="UTC").as_unit("s")
ISO = "ISO8601"
SAMPLED_CELLS = 30
FIX = "write dates like 2024-01-31 14:30"


class DateStyle(NamedTuple):
    """How a context writes its dates, which its queries are held to."""

    spelling: str | None  # None if the cells are not text, or do not settle it
    has_zone: bool


def holds_times(column: pd.Series) -> bool:
    if types.is_numeric_dtype(column) or types.is_datetime64_any_dtype(column):
        return types.is_datetime64_any_dtype(column)
    first = _first_cells(column)
    return sum(bool(DATE.search(cell)) for cell in first) > len(first) / 3


def holds_times_of_day(column: pd.Series) -> bool:
    if types.is_numeric_dtype(column) or not (first := _first_cells(column)):
        return False
    if all(re.fullmatch(DOTTED_CLOCK, cell) for cell in first):
        return any(not 1 <= int(cell.split(".")[1]) <= 12 for cell in first)  # else, like 10.03.04, they may be dates
    return all(re.fullmatch(CLOCK, cell) for cell in first)


def _first_cells(column: pd.Series) -> list[str]:
    texts = (str(cell).strip() for cell in column.dropna())
    return list(islice((text for text in texts if text.lower() not in NO_NUMBER), SAMPLED_CELLS))


def join_day_and_time(day: pd.Series, time: pd.Series) -> pd.Series:
    clock = filled_cells(time).str.replace(DOTTED_CLOCK, r"\1:\2:\3", regex=True)
    return filled_cells(day).str.removesuffix(" 00:00:00") + " " + clock


def date_style(column: pd.Series) -> DateStyle:
    if types.is_datetime64_any_dtype(column):
        return DateStyle(None, column.dt.tz is not None)
    text = filled_cells(column)
    (spelling, best), *others = _best_readings(text).items()
    is_settled = all(best.equals(other) for _, other in others)
    return DateStyle(spelling if is_settled else None, bool(text.str.contains(ZONE).any()))


def to_seconds(column: pd.Series, like: DateStyle | None = None) -> np.ndarray:
    """With NaN for blanks. Those without a time zone are taken as UTC."""
    if types.is_datetime64_any_dtype(column):
        times, has_zone = pd.to_datetime(column, utc=True), np.full(len(column), column.dt.tz is not None)
    else:
        text = filled_cells(column)
        times = _parse(column, text, like and like.spelling)
        has_zone = text.str.contains(ZONE).to_numpy(bool, na_value=False)
    is_zone_usual = like.has_zone if like else has_zone.any()
    if (is_odd := times.notna() & (has_zone != is_zone_usual)).any():
        contrast = "no time zone, while others have one" if is_zone_usual else "a time zone, while others have none"
        refuse(column, is_odd, f"a time with {contrast}: give every time of the context and the query a zone, or none")
    return (times - EPOCH).dt.total_seconds().to_numpy(float, na_value=np.nan)


def _parse(column: pd.Series, text: pd.Series, usual_spelling: str | None) -> pd.Series:
    if (is_number := text.str.fullmatch(NUMBER).fillna(False)).any():
        refuse(column, is_number, f"a number where a date is expected: {FIX}")
    readings = _best_readings(text)
    if usual_spelling:
        alike = {spelling: times for spelling, times in readings.items() if _order(spelling) == _order(usual_spelling)}
        readings = alike or readings
    best, *others = readings.values()
    if (is_odd := text.notna() & best.isna()).any():
        refuse(column, is_odd, f"which is not a date like the others: {FIX}, or remove the row")
    for other in others:
        if (differs := text.notna() & (other != best)).any():
            refuse(column, differs, f"which could be day first or month first: {FIX}")
    return best


def _order(spelling: str) -> list[str]:
    return re.findall("%[dm]", spelling)


def _best_readings(text: pd.Series) -> dict[str, pd.Series]:
    """By each of the spellings that read the most cells."""
    readings = {ISO: pd.to_datetime(text, format=ISO, errors="coerce", utc=True)}
    if len(others := text[readings[ISO].isna()].dropna()):
        sample = others.iloc[np.unique(np.linspace(0, len(others) - 1, SAMPLED_CELLS).astype(int))]
        for spelling in sorted({spelling for cell in sample for spelling in _spellings(cell)}):
            readings[spelling] = pd.to_datetime(text, format=spelling, errors="coerce", utc=True)
    most = max(times.count() for times in readings.values())
    return {spelling: times for spelling, times in readings.items() if times.count() == most}


def _spellings(cell: str) -> set[str]:
    # pandas finds a 12-hour clock only where the hour is the same on a 24-hour one.
    morning = re.sub(r"\d{1,2}((?::\d\d){1,2} ?)[AaPp][Mm]", r"11\1AM", cell)
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(morning, dayfirst=first) for first in (False, True)}
    return {guess for guess in guesses if guess and not re.match("%Y.?%d", guess)}  # a month follows a leading year

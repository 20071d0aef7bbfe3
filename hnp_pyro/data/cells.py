"""A column of cells, as people type them, to numbers, times or names. What could be read two ways is refused.

A column's index is its row numbers, which the errors quote.
"""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from hnp_pyro.errors import InputError

TEXT = pd.StringDtype("pyarrow")
NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
DATE = re.compile(r"\d[-/.]\d{1,2}[-/.]\d|^\d{4}-\d\d$|[A-Za-z]{3}.*\d{4}\b")
NO_NAME = ("", "n/a", "#n/a", "nan")
NO_LABEL = (*NO_NAME, "na", "null", "?")
NO_NUMBER = (*NO_LABEL, "none", "nat", "-", "--", "–", "—")
LONGEST_CODE = 2  # names this short, such as the genotypes Aa and AA, may differ by case alone
EPOCH = pd.Timestamp(0, unit="s", tz="UTC").as_unit("s")


def refuse(column: pd.Series, is_bad: pd.Series | np.ndarray, complaint: str) -> NoReturn:
    place = int(np.argmax(is_bad))
    cell = column.iloc[place]
    shown = "is empty" if pd.isna(cell) or cell == "" else f"holds {str(cell)[:60]!r}"
    raise InputError(f"row {column.index[place]} of column {column.name!r} {shown}, {complaint}.")


def filled_cells(column: pd.Series, blanks: tuple[str, ...] = NO_NUMBER) -> pd.Series:
    """As trimmed text, and NA where the cell is blank."""
    text = column.astype(TEXT).str.strip().str.replace("\N{MINUS SIGN}", "-")
    return text.mask(text.str.lower().isin(blanks))


def share_of_numbers(column: pd.Series) -> float:
    """Among the first filled cells, or 1 if there are none. Any digit counts, so that "12 kg" is a faulty number."""
    if types.is_numeric_dtype(column):
        return 1.0
    first = filled_cells(column).dropna().iloc[:1000]
    return float(first.str.match(r"[-+$€£(]*[.,]?\d").mean()) if len(first) else 1.0


def holds_times(column: pd.Series) -> bool:
    if types.is_numeric_dtype(column):
        return False
    first = [str(cell) for cell in column.iloc[:20].tolist()]
    return types.is_datetime64_any_dtype(column) or sum(bool(DATE.search(cell)) for cell in first) > len(first) / 3


def to_numbers(column: pd.Series, comma_is_usual: bool = False) -> np.ndarray:
    """Floats, with NaN for blanks. `comma_is_usual` is for files separated by semicolons."""
    if types.is_timedelta64_dtype(column):
        return column.dt.total_seconds().to_numpy(float, na_value=np.nan)
    if types.is_numeric_dtype(column) and not types.is_complex_dtype(column):
        return column.to_numpy(float, na_value=np.nan)
    if not comma_is_usual:
        with suppress(ValueError):  # clean columns take one pass
            return _floats(column.astype(TEXT))
    text = filled_cells(column).str.lower().replace({"true": "1", "false": "0"})
    if (is_odd := ~text.str.fullmatch(NUMBER).fillna(True)).any():
        refuse(column, is_odd, "which is not a finite number: write it like 1234.5, with no unit, or remove the row")
    has_comma, has_point = (text.str.contains(mark, regex=False).fillna(False) for mark in ",.")
    if has_comma.any() and has_point.any():
        rarer = min(has_comma, has_point, key=pd.Series.sum)
        refuse(column, rarer, "and the column mixes commas with points: use one decimal mark, and none for thousands")
    is_marked = has_comma | has_point
    if is_marked.any() and text[is_marked].str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}").all():
        has_small_whole_numbers = text[~is_marked].str.fullmatch(r"[-+]?\d{1,3}").any()
        if has_small_whole_numbers if comma_is_usual else has_comma.any():
            refuse(column, is_marked, "which could be thousands or a decimal: save numbers like 1234.5, with commas")
    return _floats(text.str.replace(",", "."))


def _floats(text: pd.Series) -> np.ndarray:
    return text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)


def to_seconds(column: pd.Series) -> np.ndarray:
    """Dates and times as seconds since 1970, with NaN for blanks. Those without a time zone are taken as UTC."""
    times = pd.to_datetime(column, utc=True) if types.is_datetime64_any_dtype(column) else _parse_times(column)
    return (times - EPOCH).dt.total_seconds().to_numpy(float, na_value=np.nan)


def _parse_times(column: pd.Series) -> pd.Series:
    text = filled_cells(column)
    is_filled, fix = text.notna(), "write dates like 2024-01-31 14:30"
    if (is_number := text.str.fullmatch(NUMBER).fillna(False)).any():
        refuse(column, is_number, f"a number where a date is expected: {fix}")
    spellings = {"ISO8601"}
    for cell in text.dropna().iloc[:1].tolist() + text.dropna().iloc[-1:].tolist():
        if not re.match(r"\d{4}", cell):  # a leading year is always followed by the month
            with warnings.catch_warnings(action="ignore"):
                spellings |= {guess_datetime_format(cell, dayfirst=first) for first in (False, True)} - {None}
    readings = [pd.to_datetime(text, format=each, errors="coerce", utc=True) for each in sorted(spellings)]
    best = max(readings, key=pd.Series.count)
    if (is_odd := is_filled & best.isna()).any():
        refuse(column, is_odd, f"which is not a date like the others: {fix}, or remove the row")
    for other in readings:
        if other.count() == best.count() and (differs := is_filled & (other != best)).any():
            refuse(column, differs, f"which could be day first or month first: {fix}")
    return best


def plain_form(name: object) -> str:
    """What is left of a name without its case, its spacing, and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split()).removesuffix(".")


def to_names(column: pd.Series, known: Iterable[str] = (), blanks: tuple[str, ...] = NO_NAME) -> np.ndarray:
    """Text, with "" for blanks. Another spelling of a `known` name becomes that name."""
    codes, found = pd.factorize(column, use_na_sentinel=False)
    names = [_tidy(cell, blanks) for cell in found.tolist()]
    known = set(known)
    usual = {plain_form(name): name for name in sorted(known)}
    names = [
        name if name in known or len(name) <= LONGEST_CODE else usual.get(plain_form(name), name) for name in names
    ]
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        name = names[code]
        if len(name) > LONGEST_CODE and name not in known and usual.setdefault(plain_form(name), name) != name:
            other = usual[plain_form(name)]
            refuse(column, codes == code, f"while other rows hold {other!r}: spell them alike, or rename one")
    return np.array(names, str)[codes]


def _tidy(cell: object, blanks: tuple[str, ...]) -> str:
    name = "" if pd.isna(cell) else unicodedata.normalize("NFC", str(cell)).strip()
    # 3.0 is 3 after a trip through floats, and `write_csv` puts an apostrophe before what looks like a formula.
    return "" if name.lower() in blanks else re.sub(r"^(-?\d+)\.0$|^'(?=[-+=@])", r"\1", name)

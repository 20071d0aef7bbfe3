"""A column of cells, as people type them, to numbers or names. What could be read two ways is refused.

A column's index is its row numbers, which the errors quote.
"""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pandas as pd
from pandas.api import types

from hnp_pyro.errors import InputError

TEXT = pd.StringDtype("pyarrow")
NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
AMOUNT = r"[-+<>≤≥~=$€£¥( ]*[.,]?\d|(?i:true|false|[-+]?inf(?:inity)?)$|#[A-Z/0]+[!?]$"  # how one starts, sound or not
BAND = r"\d+\+|\d+ ?(?:-|–|to) ?\d+\D*|\d+(?:st|nd|rd|th)\b.*"  # 3+, 18-25 years or 2nd class
NO_NAME = ("", "n/a", "#n/a", "nan")
NAME_OR_BLANK = ("na", "null")
NO_LABEL = (*NO_NAME, *NAME_OR_BLANK, "?")
NO_NUMBER = (*NO_LABEL, "none", "nat", "-", "--", "–", "—")
LONGEST_CODE = 2  # names this short, such as the genotypes Aa and AA, may differ by case alone
FEW_VALUES = 20  # whole numbers with no more values than this may as well be names
logger = logging.getLogger(__name__)


class NotANumberError(InputError):
    """A cell is text, in a column that was read as numbers."""


def refuse(
    column: pd.Series, is_bad: pd.Series | np.ndarray, complaint: str, error: type[InputError] = InputError
) -> NoReturn:
    place = int(np.argmax(is_bad))
    cell = column.iloc[place]
    shown = "is empty" if pd.isna(cell) or cell == "" else f"holds {str(cell)[:60]!r}"
    raise error(f"row {column.index[place]} of column {column.name!r} {shown}, {complaint}.")


def filled_cells(column: pd.Series, blanks: tuple[str, ...] = NO_NUMBER) -> pd.Series:
    """As trimmed text, and NA where the cell is blank."""
    text = column.astype(TEXT).str.strip().str.replace("\N{MINUS SIGN}", "-")
    return text.mask(text.str.lower().isin(blanks))


def without_codes(column: pd.Series, codes: Sequence[str]) -> pd.Series:
    """Empty where a cell is one of the codes. As a number, -200 is also -200.0 and -200,0."""
    numeric_codes = pd.to_numeric(pd.Series(codes).str.replace(",", "."), errors="coerce").dropna()
    if types.is_numeric_dtype(column):
        return column.mask(column.isin(numeric_codes.astype(column.dtype if column.dtype.kind == "f" else float)))
    text = filled_cells(column, blanks=())
    return column.mask(
        text.isin(codes) | pd.to_numeric(text.str.replace(",", "."), errors="coerce").isin(numeric_codes)
    )


def holds_numbers(column: pd.Series) -> bool:
    """Rather than names. Any leading digit counts, so that "12 kg" and "<0.5" are faulty numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return True
    with suppress(ValueError):  # clean columns take one pass
        _floats(column.astype(TEXT))
        return True
    counts = filled_cells(column).value_counts()
    values = counts.index.to_series()
    if len(values) <= FEW_VALUES and values.str.fullmatch(BAND).any() and not values.str.contains(r"\d[.,]\d").any():
        return False
    is_amount = values.str.match(f"(?:{AMOUNT})").to_numpy(bool)
    return 2 * is_amount.sum() >= len(values) or 2 * counts[is_amount].sum() >= counts.sum()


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
        complaint = "which is not a finite number: write it like 1234.5, with no unit, or empty the cell"
        refuse(column, is_odd, complaint, NotANumberError)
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


def label_blanks(column: pd.Series, may_write_na: bool) -> tuple[str, ...]:
    """What stands for a missing label. A column has one way to say so, and NA may be North America."""
    text = filled_cells(column, blanks=("",))
    is_word = text.str.lower().isin(NO_LABEL)
    if not is_word.any() or text[~is_word].dropna().str.fullmatch(NUMBER).all():
        return NO_LABEL
    if text.isna().any():
        word = text[is_word].iloc[0]
        logger.warning("Column %r has empty cells, so %r is a class. If not, pass --missing.", column.name, word)
        return ("",)
    if may_write_na and (is_unclear := text.str.lower().isin(NAME_OR_BLANK)).any():
        fix = f"pass --missing {text[is_unclear].iloc[0]} if it is missing, or --missing '' if it is a class"
        refuse(column, is_unclear, f"which could be a class or a missing label: {fix} (missing= in Python)")
    return tuple(word for word in NO_LABEL if word not in NAME_OR_BLANK)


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

"""CSV, Excel and Parquet files. But for Parquet, cells stay text here, so that they are written back as they came."""

import csv
import gzip
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
import pandas as pd
from pandas.api import types

from hnp_pyro.data.cells import NUMBER, TEXT, plain_form
from hnp_pyro.data.table import JOIN, Table
from hnp_pyro.errors import InputError
from hnp_pyro.files import atomic_write

Source: TypeAlias = str | Path | pd.DataFrame | Table

MAX_TABLE_BYTES = 4 * 2**30
MAX_TITLE_LINES = 50
SEPARATORS = ",;\t|"
PARQUET, OTHER_SPREADSHEETS = (".parquet", ".pq"), (".xls", ".ods", ".numbers")


def open_table(
    source: Source, wanted: Collection[str] = (), encoding: str | None = None, missing: Sequence[str] | None = None
) -> Table:
    """In a CSV or Excel file, the header is the first line that has the most of the `wanted` names."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        return Table(source, "the data frame", missing=missing)
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist: check the path.")
    if (suffix := path.suffix.lower()) in OTHER_SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet of another kind than .xlsx: save it as that, or as CSV UTF-8.")
    if not 0 < (size := path.stat().st_size) <= MAX_TABLE_BYTES:
        limit = f"is over the limit of {MAX_TABLE_BYTES // 2**30} GiB: use fewer rows or columns"
        raise InputError(f"{path} {limit if size else 'is empty: export it again'}.")
    names = {plain_form(part) for name in wanted for part in (name, *name.split(JOIN))}
    try:
        if suffix in PARQUET:
            table = _read_parquet(path)
        else:
            table = _read_excel(path, names) if suffix == ".xlsx" else _read_csv(path, names, encoding or "utf-8")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text: name its encoding, as in --encoding cp1252, "
            "or save it as CSV UTF-8, or as Parquet named .parquet."
        ) from error
    except (ValueError, LookupError, csv.Error, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a table ({str(error).strip()}): mend or export it again."
        ) from error
    if len(table.cells) == 0:
        raise InputError(f"{path} has no rows below its header: add some.")
    return replace(table, missing=missing, is_file=True)


def _read_parquet(path: Path) -> Table:
    cells = pd.read_parquet(path.absolute())
    cells = cells.reset_index(drop=not any(cells.index.names), allow_duplicates=True)
    return Table(cells.set_axis(cells.index + 1), str(path))


def _read_excel(path: Path, names: set[str]) -> Table:
    try:
        sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except Exception as error:  # a damaged workbook fails in zipfile, the XML parser or openpyxl, each in its own way
        raise ValueError(error) from error
    rows = sheet.astype(TEXT).fillna("#ERROR!")  # pandas reads a formula's error as NaN, and an empty cell as ""
    first = rows.iloc[: MAX_TITLE_LINES + 1].to_numpy()
    title_lines = int(np.argmax([len(names.intersection(map(plain_form, row))) for row in first] or [0]))
    return Table(_below_header(rows.iloc[title_lines:], title_lines), str(path), ",")


def _read_csv(path: Path, names: set[str], encoding: str) -> Table:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding) as file:
        title_lines, separator = _find_header(list(islice(file, MAX_TITLE_LINES + 1)), names)
        width = _width(_rewound(file, title_lines), separator, title_lines)
        options = {"dtype": TEXT, "na_filter": False, "skipinitialspace": True, "skip_blank_lines": False}
        rows = pd.read_csv(_rewound(file, title_lines), sep=separator, header=None, names=range(width), **options)
    return Table(_below_header(rows, title_lines), str(path), separator)


def _rewound(file: IO[str], title_lines: int) -> IO[str]:
    file.seek(0)
    for _ in range(title_lines):
        file.readline()
    return file


def _width(file: IO[str], separator: str, title_lines: int) -> int:
    """Of the widest row. A row of another width than the rest is refused, since its cells may have shifted."""
    rows = csv.reader(file, delimiter=separator, skipinitialspace=True)
    header = next(rows, [])
    named = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)
    widest, first_rows, spills = len(header), dict[int, int](), False
    for number, row in enumerate(rows, title_lines + 2):
        widest, spills = max(widest, len(row)), spills or any(row[len(header) :])
        if any(row):
            first_rows.setdefault(len(row), number)
    only_trailing_empties_differ = len(first_rows) == 1 and min(first_rows) >= named and not spills
    if (odd := [width for width in first_rows if width != len(header)]) and not only_trailing_empties_differ:
        raise ValueError(f"row {first_rows[odd[0]]} has {odd[0]} cells, while the header has {len(header)}")
    return widest


def _below_header(rows: pd.DataFrame, title_lines: int) -> pd.DataFrame:
    cells = rows.iloc[1:].set_axis(rows.iloc[0].str.strip().tolist(), axis=1)
    cells.index = pd.RangeIndex(len(cells)) + title_lines + 2
    is_filled = cells.ne("").to_numpy(bool, na_value=False)
    return cells.loc[is_filled.any(1), is_filled.any(0) | (cells.columns != "")]


def _find_header(lines: Sequence[str], names: set[str]) -> tuple[int, str]:
    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        fields: list[str] = []
        with suppress(csv.Error):  # by the wrong separator, a wide row is one field that is too long
            fields = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        matches = len(names.intersection(map(plain_form, fields[:2000] + fields[-100:])))
        return matches, len(fields) if matches or choice[0] == 0 else 0

    return max(product(range(len(lines)), SEPARATORS), key=merit)


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Comma-separated UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    columns = [column if types.is_numeric_dtype(column) else _as_text(column) for _, column in frame.items()]
    header = _as_text(frame.columns.to_series()).tolist()
    with atomic_write(path) as file:
        pd.concat(columns, axis=1).to_csv(file, header=header, index=False, lineterminator="\r\n")


def _as_text(column: pd.Series) -> pd.Series:
    text = column.astype(TEXT)
    is_formula = text.str.match(r"\s*[=@]|\s*[-+][\s\S]|[\t\r]") & ~text.str.strip().str.fullmatch(NUMBER)
    return text.mask(is_formula.fillna(False), "'" + text)

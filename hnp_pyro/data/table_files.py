"""CSV and Parquet files. A CSV file's cells stay text here, so that they can be written back as they came."""

import csv
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from hnp_pyro.data.cells import NUMBER, TEXT, plain_form
from hnp_pyro.errors import InputError
from hnp_pyro.files import atomic_write

MAX_TABLE_BYTES = 4 * 2**30
MAX_TITLE_LINES = 50
SEPARATORS = ",;\t|"
PARQUET, SPREADSHEETS = (".parquet", ".pq"), (".xlsx", ".xls", ".ods", ".numbers")


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame  # a file's rows are numbered as a spreadsheet would show them
    name: str
    separator: str = ","

    @cached_property
    def _headers(self) -> dict[str, list[Any]]:
        headers: dict[str, list[Any]] = {}
        for header in self.cells.columns:
            headers.setdefault(plain_form(header), []).append(header)
        return headers

    def has(self, name: str) -> bool:
        return plain_form(name) in self._headers

    def header(self, name: str) -> Any:
        """This table's spelling of a column's name."""
        alike = self._headers.get(plain_form(name), [])
        found = [header for header in alike if header == name] or alike
        if len(found) > 1:
            raise InputError(f"{self.name} has {len(found)} columns named {name!r}: rename all but one.")
        if not found:
            listed = ", ".join(repr(str(header)[:40]) for header in self.cells.columns[:12])
            more = " and more" * (self.cells.shape[1] > 12)
            raise InputError(f"{self.name} has no column {name!r}: add or rename it. Its columns are {listed}{more}.")
        return found[0]

    def __getitem__(self, name: str) -> pd.Series:
        return self.cells[self.header(name)]

    def take(self, is_kept: np.ndarray) -> "Table":
        return self if is_kept.all() else replace(self, cells=self.cells[is_kept])

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(str(error) if str(error).startswith(self.name) else f"In {self.name}, {error}") from None


def open_table(source: "str | Path | pd.DataFrame | Table", wanted: Collection[str] = ()) -> Table:
    """In a CSV file, the header is the first line that has the most of the `wanted` names."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        return Table(source, "the data frame")
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist: check the path.")
    if path.suffix.lower() in SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet: save it as CSV UTF-8.")
    if not 0 < (size := path.stat().st_size) <= MAX_TABLE_BYTES:
        limit = f"is over the limit of {MAX_TABLE_BYTES // 2**30} GiB: use fewer rows or columns"
        raise InputError(f"{path} {limit if size else 'is empty: export it again'}.")
    try:
        table = _read_parquet(path) if path.suffix.lower() in PARQUET else _read_csv(path, wanted)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8, or as Parquet named .parquet.") from error
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"{path} cannot be read as a table ({str(error).strip()}): mend or export it again."
        ) from error
    if len(table.cells) == 0:
        raise InputError(f"{path} has no rows below its header: add some.")
    return table


def _read_parquet(path: Path) -> Table:
    cells = pd.read_parquet(path.absolute())
    cells = cells.reset_index(drop=not any(cells.index.names), allow_duplicates=True)
    return Table(cells.set_axis(cells.index + 1), str(path))


def _read_csv(path: Path, wanted: Collection[str]) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        title_lines, separator = _find_header(list(islice(file, MAX_TITLE_LINES + 1)), wanted)
        file.seek(0)
        for _ in range(title_lines):
            file.readline()
        options = {"dtype": TEXT, "na_filter": False, "skipinitialspace": True, "skip_blank_lines": False}
        try:
            rows = pd.read_csv(file, sep=separator, header=None, **options)
        except pd.errors.ParserError as error:
            raise ValueError(f"{str(error).rpartition(': ')[2].strip()}, counting the header as line 1") from error
    cells = rows.iloc[1:].set_axis(rows.iloc[0].str.strip().tolist(), axis=1)
    cells.index += title_lines + 1
    is_filled = cells.ne("").to_numpy(bool, na_value=False)
    cells = cells.loc[is_filled.any(1), is_filled.any(0) | (cells.columns != "")]
    return Table(cells, str(path), separator)


def _find_header(lines: Sequence[str], wanted: Collection[str]) -> tuple[int, str]:
    names = set(map(plain_form, wanted))

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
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

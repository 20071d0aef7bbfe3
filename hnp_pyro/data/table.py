"""A table's cells as they came, and its columns by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hnp_pyro.data import cells, dates
from hnp_pyro.data.arrays import MAX_MAGNITUDE
from hnp_pyro.errors import InputError

JOIN = "+"  # as in Date+Time


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame  # a file's rows are numbered as a spreadsheet would show them
    name: str
    separator: str | None = None  # None where cells have types of their own, as in a data frame
    missing: Sequence[str] | None = None  # the user's codes for an empty input or target
    is_file: bool = False

    @property
    def is_text(self) -> bool:
        return self.separator is not None

    @cached_property
    def _headers(self) -> dict[str, list[Any]]:
        headers: dict[str, list[Any]] = {}
        for header in self.cells.columns:
            headers.setdefault(cells.plain_form(header), []).append(header)
        return headers

    def has(self, name: str) -> bool:
        return cells.plain_form(name) in self._headers

    def header(self, name: str) -> Any:
        """This table's spelling of a column's name."""
        alike = self._headers.get(cells.plain_form(name), [])
        found = [header for header in alike if header == name] or alike
        if len(found) > 1:
            raise InputError(f"{self.name} has {len(found)} columns named {name!r}: rename all but one.")
        if not found:
            listed = ", ".join(repr(str(header)[:40]) for header in self.cells.columns[:12])
            more = " and more" * (self.cells.shape[1] > 12)
            raise InputError(f"{self.name} has no column {name!r}: add or rename it. Its columns are {listed}{more}.")
        return found[0]

    def parts(self, name: str) -> list[str]:
        """The columns of a date and of a time, if the name joins two; else just the name."""
        parts = name.split(JOIN)
        return parts if len(parts) == 2 and not self.has(name) and all(map(self.has, parts)) else [name]

    def __getitem__(self, name: str) -> pd.Series:
        columns = [self.cells[self.header(part)] for part in self.parts(name)]
        return columns[0] if len(columns) == 1 else dates.join_day_and_time(*columns).rename(name)

    def measured(self, name: str) -> pd.Series:
        """The column, emptied of the codes for a missing value."""
        return cells.without_codes(self[name], self.missing) if self.missing else self[name]

    def has_only_numeric(self, names: Sequence[str]) -> bool:
        """Whether all these columns are numbers by type, which spares a wide table a pass for each column."""
        headers = [self.header(name) for name in names if self.has(name)]
        return len(headers) == len(names) and all(dtype.kind in "fiub" for dtype in self.cells.dtypes.loc[headers])

    def numbers(self, names: Sequence[str], times: Mapping[str, dates.DateStyle | None] | None = None) -> np.ndarray:
        """[rows, names], with NaN for empty cells."""
        with self.named_in_errors():
            if not times and not self.missing and self.has_only_numeric(names):
                matrix = self.cells[[self.header(name) for name in names]].to_numpy(float, na_value=np.nan)
            else:
                matrix = np.column_stack([self._numbers(name, times or {}) for name in names])
            self.refuse_any(
                names,
                np.abs(matrix) >= MAX_MAGNITUDE,
                f"but numbers must be finite and below {MAX_MAGNITUDE:g}: mend it",
            )
        return matrix

    def _numbers(self, name: str, times: Mapping[str, dates.DateStyle | None]) -> np.ndarray:
        column = self.measured(name)
        return (
            dates.to_seconds(column, times[name]) if name in times else cells.to_numbers(column, self.separator == ";")
        )

    def names(self, name: str, known: Iterable[str] = ()) -> np.ndarray:
        """Of a task or an episode, which every row must have."""
        with self.named_in_errors():
            names = cells.to_names(self[name], known)
        self.refuse_any([name], names[:, None] == "", "but every row needs a name there: fill it in, or remove the row")
        return names

    def take(self, is_kept: np.ndarray) -> "Table":
        return self if is_kept.all() else replace(self, cells=self.cells[is_kept])

    def refuse_any(self, names: Sequence[str], is_bad: np.ndarray, complaint: str) -> None:
        """`is_bad` is [rows, names]."""
        if is_bad.any():
            place = int(is_bad.any(0).argmax())
            with self.named_in_errors():
                cells.refuse(self[names[place]], is_bad[:, place], complaint)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            is_named = str(error).startswith((self.name, f"In {self.name},"))
            raise type(error)(str(error) if is_named else f"In {self.name}, {error}") from None

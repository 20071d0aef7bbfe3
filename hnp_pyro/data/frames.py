"""An estimator's X: data frames are matched by column name, and arrays by position."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hnp_pyro.data.arrays import as_matrix
from hnp_pyro.data.cells import holds_times, plain_form, to_seconds
from hnp_pyro.data.table_files import Table
from hnp_pyro.data.tables import Columns
from hnp_pyro.errors import InputError


@dataclass(frozen=True)
class FrameInputs:
    columns: Columns | None  # the model's, or else the context's if it has names
    starts_with_time: bool

    @classmethod
    def for_context(cls, X: Any, trained: Columns | None) -> "FrameInputs":
        columns = trained
        if columns is None and (table := _named(X)):
            names = list(table.cells.columns)
            maybe = [name for name, dtype in table.cells.dtypes.items() if dtype.kind not in "fiub"]
            columns = Columns(names, times=[name for name in maybe if holds_times(table[name])])
        return cls(columns, columns.x[0] in columns.times if columns else _is_dates(X))

    def matrix(self, X: Any) -> np.ndarray:
        if self.columns and (table := _named(X)):
            return self.columns.inputs(table)
        if _is_dates(X):
            if not self.starts_with_time:
                raise InputError("X holds dates, but the model takes numbers: convert them as its own were.")
            X = pd.DataFrame(X).apply(to_seconds)
        return as_matrix(X, "X")

    def tasks(self, X: Any, known: Iterable[str]) -> np.ndarray | None:
        """From the column that the model was trained with, if X has it."""
        if self.columns and self.columns.task and (table := _named(X)) and table.has(self.columns.task):
            return self.columns.tasks(table, known)
        return None

    def target_order(self, y: Any) -> list[int] | None:
        """Where each of the model's targets is among the named columns of y, if there are several."""
        if self.columns and len(self.columns.y) > 1 and (table := _named(y)):
            if table.cells.shape[1] != len(self.columns.y):
                raise InputError(f"y must have just the model's target columns: {', '.join(self.columns.y)}.")
            table = Table(table.cells, "y")
            return [table.cells.columns.get_loc(table.header(name)) for name in self.columns.y]
        return None


def _named(X: Any) -> Table | None:
    frame = X.to_frame() if isinstance(X, pd.Series) else X
    if isinstance(frame, pd.DataFrame) and any(isinstance(name, str) and plain_form(name) for name in frame.columns):
        return Table(frame, "X")
    return None


def _is_dates(X: Any) -> bool:
    dtypes = X.dtypes if isinstance(X, pd.DataFrame) else [getattr(X, "dtype", None)]
    return len(dtypes) > 0 and all(getattr(dtype, "kind", None) == "M" for dtype in dtypes)

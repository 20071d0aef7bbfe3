"""An estimator's X and y: whatever has column names is matched by name, and the rest by position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hnp_pyro.contract import Model
from hnp_pyro.data.arrays import as_matrix, to_numpy
from hnp_pyro.data.columns import Columns
from hnp_pyro.data.encoding import InputEncoding, Inputs
from hnp_pyro.data.inputs import InputReader, find_times
from hnp_pyro.data.table import Table
from hnp_pyro.errors import InputError


@dataclass(frozen=True)
class FrameInputs:
    reader: InputReader
    task_column: str | None  # the estimator's own, which is no input
    feature_names: list[str]  # the user's columns; numbered, if they have no names
    is_named: bool
    takes_encoded: bool  # whether an array may also be rows of the model's pool

    @classmethod
    def fit(
        cls, X: Any, model: Model | None, task_column: str | int | None, has_window: bool
    ) -> tuple["FrameInputs", np.ndarray]:
        """How to read queries like this context, and the context's matrix."""
        task, trained = None if task_column is None else str(task_column), Columns.of(model)
        rows = _input_rows(X, task)
        if len(rows) == 0:
            raise InputError("fit needs at least one labelled row.")
        is_series = has_window or bool(getattr(model and model.scaler, "window", None))
        columns = trained or _columns_of(rows)
        is_named = trained is not None or column_names(rows) is not None
        names = list(columns.x) if trained else [str(name) for name in _labels(rows if task is None else _frame(X))]
        names += [task] if trained and task else []
        self = cls(InputReader(columns, dict.fromkeys(columns.times), is_series), task, names, is_named, bool(trained))
        if isinstance(rows, pd.DataFrame):
            table = self._table(rows)
            reader = InputReader.of(table, columns, is_series)
            reader, x = reader.fit(table, np.ones(len(rows), bool), for_model=model is not None)
            return replace(self, reader=reader), x
        if columns.input_encoding is None:
            self._check_width(rows.shape[1])
            encoding = InputEncoding.fit(Inputs(rows, {}), may_add_columns=model is None)
            self = replace(self, reader=self.reader.with_encoding(encoding, "X"))
        return self, self._from_numbers(rows)

    @property
    def starts_with_time(self) -> bool:
        return self.reader.columns.x[0] in self.reader.columns.times

    def matrix(self, X: Any) -> np.ndarray:
        rows = _input_rows(X, self.task_column)
        return self._from_numbers(rows) if isinstance(rows, np.ndarray) else self.reader.matrix(self._table(rows))

    def tasks(self, X: Any, given: Any, known: Iterable[str]) -> Any:
        """Those of the estimator's column, or else those given, or else those of the model's column if X has it."""
        if self.task_column is not None:
            if given is not None:
                raise InputError(f"The tasks come from column {self.task_column!r} of X: give no others.")
            return Table(_frame(X), "X").names(self.task_column, known)
        name, frame = self.reader.columns.task, _named_frame(X)
        if given is None and name and frame is not None and (table := Table(frame, "X")).has(name):
            return table.names(name, known)
        return given

    def _from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Dates are seconds here. Only categories, and cells to refuse, need the slower pass through a table."""
        encoding, x = self.reader.encoding, self.reader.columns.x
        if self.takes_encoded and len(x) != numbers.shape[1] == encoding.width:
            return as_matrix(numbers, "X")
        self._check_width(numbers.shape[1])
        lacks_time = self.reader.is_series and np.isnan(numbers[:, 0]).any()
        if any(encoding.categories) or lacks_time or np.isnan(encoding.means).any():
            return replace(self.reader, date_styles={}).matrix(self._table(pd.DataFrame(numbers)))
        return encoding(Inputs(numbers, {}))

    def _table(self, frame: pd.DataFrame) -> Table:
        columns = self.reader.columns
        table = Table(frame, "X", missing=columns.missing)
        if all(table.has(part) for name in columns.x for part in table.parts(name)):
            if not self.is_named:
                self._check_width(frame.shape[1])
            return table
        if self.is_named and column_names(frame):
            return table  # which names the column that it lacks
        self._check_width(frame.shape[1])
        return replace(table, cells=frame.set_axis(columns.x, axis=1))

    def _check_width(self, width: int) -> None:
        if width != (expected := len(self.reader.columns.x)):
            raise InputError(f"X has {width} features, but the model takes {expected}.")


def column_names(values: Any) -> list[str] | None:
    """None for an array, and for a data frame whose columns are just numbered from 0."""
    frame = _named_frame(values)
    if frame is None or list(frame.columns) == list(range(frame.shape[1])):
        return None
    return [str(name) for name in frame.columns]


def places_by_name(y: Any, names: Sequence[str]) -> list[int] | None:
    """Where each of several targets is among the columns of y, if they have names."""
    if len(names) < 2 or column_names(y) is None:
        return None
    table = Table(_frame(y), "y")
    if table.cells.shape[1] != len(names):
        raise InputError(f"y must have just the target columns: {', '.join(names)}.")
    return [table.cells.columns.get_loc(table.header(name)) for name in names]


def _named_frame(values: Any) -> pd.DataFrame | None:
    if hasattr(values, "to_pandas"):  # Arrow, Polars and xarray
        values = values.to_pandas()
    if isinstance(values, pd.Series):
        return values.to_frame()
    if type(values) is dict or getattr(getattr(values, "dtype", None), "names", None):
        return pd.DataFrame(values)
    return values if isinstance(values, pd.DataFrame) else None


def _frame(values: Any) -> pd.DataFrame:
    frame = _named_frame(values)
    return pd.DataFrame(_array(values)).infer_objects() if frame is None else frame


def _array(values: Any) -> np.ndarray:
    try:
        array = to_numpy(values)
    except ValueError as error:
        raise InputError(f"X must be a table with rows of one length: {error}") from error
    if array.ndim not in (1, 2):
        raise InputError(f"X must have a row for each example and at least one column, not shape {array.shape}.")
    return array


def _input_rows(X: Any, task_column: str | None) -> pd.DataFrame | np.ndarray:
    """A matrix if X is only numbers without names, and else a data frame."""
    if task_column is not None:
        frame = _frame(X)
        inputs = frame.drop(columns=Table(frame, "X").header(task_column))
        X = inputs if column_names(frame) else inputs.set_axis(range(inputs.shape[1]), axis=1)
    frame = _named_frame(X)
    if frame is None:
        array = _array(X)
        return as_matrix(array, "X", may_have_nan=True) if array.dtype.kind in "fiubc" else _frame(array)
    if frame.shape[1] == 0:
        raise InputError("X must have at least one column of inputs.")
    is_plain = column_names(frame) is None and all(getattr(dtype, "char", "O") in "efdlq" for dtype in frame.dtypes)
    return as_matrix(frame, "X", may_have_nan=True) if is_plain else frame


def _labels(rows: pd.DataFrame | np.ndarray) -> Iterable[Any]:
    return rows.columns if isinstance(rows, pd.DataFrame) else range(rows.shape[1])


def _columns_of(rows: pd.DataFrame | np.ndarray) -> Columns:
    names = [str(name) for name in _labels(rows)]
    if isinstance(rows, np.ndarray):
        return Columns(names)
    names, times = find_times(Table(rows, "X"), names)
    return Columns(names, times=times)

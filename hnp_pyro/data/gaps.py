"""Rows for the times that a series skips."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hnp_pyro.data.columns import Columns
from hnp_pyro.data.dates import date_style
from hnp_pyro.data.inputs import InputReader
from hnp_pyro.data.splits import group_rows
from hnp_pyro.data.table import Table
from hnp_pyro.data.tables import window_length
from hnp_pyro.errors import InputError

MAX_GRID_ROWS = 10_000_000


def add_missing_rows(table: Table, columns: Columns, every: Any) -> Table:
    """Each task gets an empty row at every step of the whole series that has none of its rows within half a step.

    The result is in order of time, and its dates are real dates, so that old and new rows are spelled alike.
    """
    if len(columns.x) > 1 or columns.episode:
        raise InputError("--every is for one series with time as its only input: list the rows you want in --query.")
    step, reader = window_length(every, bool(columns.times), "--every"), InputReader.of(table, columns, is_series=True)
    times = reader.fit(table, np.ones(len(table.cells), bool), for_model=True)[1][:, 0]
    _, first_rows, task = np.unique(columns.tasks(table), return_index=True, return_inverse=True)
    if len(first_rows) * np.ptp(times) / step > MAX_GRID_ROWS:
        raise InputError(f"A row every {every} is more than the limit of {MAX_GRID_ROWS:,} rows: take a longer step.")
    missing = [_skipped(times[rows], times.min(), times.max(), step) for rows in group_rows(task)]
    kept = [table.header(columns.task)] if columns.task else []
    added = table.cells[kept].iloc[np.repeat(first_rows, list(map(len, missing)))]
    frame, times = pd.concat([table.cells, added]), np.concatenate([times, *missing])
    time = table[columns.x[0]]
    if columns.times:
        has_zone = date_style(time).has_zone
        frame[time.name] = pd.to_datetime((1e6 * times).round().astype(np.int64), unit="us", utc=has_zone)
    else:
        frame[time.name] = times.astype(np.int64) if (times % 1 == 0).all() else times
    return replace(table, cells=frame.iloc[np.argsort(times, kind="stable")])


def _skipped(times: np.ndarray, first: float, last: float, step: float) -> np.ndarray:
    start = times.min()
    steps = np.arange(np.ceil((first - start) / step - 1e-9), np.floor((last - start) / step + 1e-9) + 1)
    skipped = start + step * np.setdiff1d(steps, np.round((times - start) / step))
    return skipped.round(9 - int(np.log10(step)))  # 0.3, not 0.30000000000000004

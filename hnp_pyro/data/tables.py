"""From a table's named columns to a pool."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from hnp_pyro.contract import Kind, Model
from hnp_pyro.data import cells
from hnp_pyro.data.arrays import MAX_MAGNITUDE, MAX_WIDTH
from hnp_pyro.data.pool import ONLY_TASK, Pool
from hnp_pyro.data.table_files import Table, open_table
from hnp_pyro.errors import InputError

Source: TypeAlias = str | Path | pd.DataFrame | Table
Names = str | Sequence[str]

FEW_VALUES = 20  # whole numbers with no more values than this may as well be class numbers
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")


@dataclass(frozen=True)
class Columns:
    """What each column is for. A model remembers this, as `record.source["columns"]`."""

    x: Sequence[str]
    y: Sequence[str] = ()
    task: str | None = None
    episode: str | None = None
    split: str | None = None
    times: Sequence[str] = ()  # those of x that are dates, which the model sees as seconds since 1970

    @classmethod
    def of(cls, model: Model | None) -> "Columns | None":
        remembered = None if model is None else model.record.source.get("columns")
        return cls(**remembered) if remembered else None

    def inputs(self, table: Table) -> np.ndarray:
        return self._matrix(table, self.x, may_be_blank=False)

    def targets(self, table: Table, kind: Kind) -> tuple[np.ndarray, np.ndarray]:
        """Labels [rows] or numbers [rows, O], and which rows have them."""
        if kind == "regression":
            y = self._matrix(table, self.y, may_be_blank=True)
            return y, ~np.isnan(y).any(1)
        with table.named_in_errors():
            labels = cells.to_names(table[self.y[0]], blanks=cells.NO_LABEL)
        return labels, labels != ""

    def episodes(self, table: Table) -> np.ndarray | None:
        return None if self.episode is None else _names(table, self.episode)

    def tasks(self, table: Table, known: Iterable[str] = ()) -> np.ndarray:
        return np.full(len(table.cells), ONLY_TASK) if self.task is None else _names(table, self.task, known)

    def _matrix(self, table: Table, names: Sequence[str], may_be_blank: bool) -> np.ndarray:
        chosen = table.cells[[table.header(name) for name in names]]
        with table.named_in_errors():
            if all(dtype.kind in "fiub" for dtype in chosen.dtypes) and not set(names) & set(self.times):
                matrix = chosen.to_numpy(float, na_value=np.nan)
            else:
                to_numbers = partial(cells.to_numbers, comma_is_usual=table.separator == ";")
                readers = (cells.to_seconds if name in self.times else to_numbers for name in names)
                matrix = np.column_stack([read(column) for read, (_, column) in zip(readers, chosen.items())])
            _refuse_any(
                chosen,
                np.abs(matrix) >= MAX_MAGNITUDE,
                f"but numbers must be finite and below {MAX_MAGNITUDE:g}: mend it",
            )
            if not may_be_blank:
                _refuse_any(chosen, np.isnan(matrix), "but every input needs a value: fill it in, or remove the row")
        return matrix


def _refuse_any(frame: pd.DataFrame, is_bad: np.ndarray, complaint: str) -> None:
    if is_bad.any():
        place = is_bad.any(0).argmax()
        cells.refuse(frame.iloc[:, place], is_bad[:, place], complaint)


def _names(table: Table, name: str, known: Iterable[str] = ()) -> np.ndarray:
    with table.named_in_errors():
        names = cells.to_names(table[name], known)
        if (names == "").any():
            cells.refuse(table[name], names == "", "but every row needs a name there: fill it in, or remove the row")
    return names


@dataclass(frozen=True)
class Layout:
    """A table with everything settled about how to read it."""

    table: Table
    columns: Columns
    kind: Kind
    window: float | None


def lay_out(
    source: Source,
    x: Names | None = None,
    y: Names | None = None,
    task: str | None = None,
    episode: str | None = None,
    split: str | None = None,
    window: Any = None,
    kind: Kind | None = None,
    model: Model | None = None,
) -> Layout:
    """Settle what was left out from the model, if there is one, and else from the cells."""
    trained = Columns.of(model) or Columns(())
    inputs, targets = _listed(x) or trained.x, _listed(y) or trained.y
    task, episode = task or trained.task, episode or trained.episode
    if not inputs or not targets:
        raise InputError("A table needs its input and target columns named: pass --x and --y (x= and y= in Python).")
    table = open_table(source, [*inputs, *targets, *filter(None, [task, episode, split])])
    _refuse_totals(table)
    split = split or next((name for name in (trained.split, "split") if name and _holds_splits(table, name)), None)
    others = [table.header(name) for name in (*targets, task, split) if name]
    others += [table.header(episode)] if episode and table.has(episode) else []
    inputs = _expand(table, inputs, others)
    headers = set(map(table.header, inputs))
    if repeated := [str(name) for name in others if others.count(name) > 1 or name in headers]:
        raise InputError(f"Column {repeated[0]!r} is given two roles: name each column once.")
    if len(inputs) > MAX_WIDTH:
        raise InputError(f"{table.name} has {len(inputs):,} input columns; the limit is {MAX_WIDTH:,}.")

    if model is not None and sorted(map(cells.plain_form, inputs)) == sorted(map(cells.plain_form, trained.x)):
        inputs, times = trained.x, list(trained.times)
    else:
        times = [name for name in inputs if cells.holds_times(table[name])]
    if model is not None:
        if window is not None or kind not in (None, model.spec.kind):
            raise InputError("A trained model keeps its own kind and window: leave out --kind and --window.")
        if any((ours in times) != (theirs in trained.times) for ours, theirs in zip(inputs, trained.x)):
            raise InputError(
                f"--x must have dates where the model's inputs, {', '.join(trained.x)}, had them, and only there."
            )
        kind, window = model.spec.kind, model.scaler.window
    elif window is not None:
        inputs = sorted(inputs, key=lambda name: name not in times)  # a window runs along the first input
        window = window_length(window, inputs[0] in times)
    kind = kind or _kind_of(table, targets, is_ordered=bool(episode or window))
    if kind == "classification" and len(targets) > 1:
        raise InputError(f"Classification takes one column of labels, not {len(targets)}: name one in --y.")
    return Layout(table, Columns(list(inputs), list(targets), task, episode, split, times), kind, window)


def read_table(
    source: Source,
    x: Names | None = None,
    y: Names | None = None,
    task: str | None = None,
    episode: str | None = None,
    *,
    split: str | None = None,
    window: Any = None,
    kind: Kind | None = None,
    model: Model | None = None,
) -> Pool:
    """The rows of a CSV file, a Parquet file or a data frame that have a target.

    `x` may hold patterns such as "pixel_*". With `model`, the table is read as that model's training table was.
    """
    layout = lay_out(source, x, y, task, episode, split, window, kind, model)
    table, columns = layout.table, layout.columns
    targets, has_target = columns.targets(table, layout.kind)
    if not has_target.any():
        raise InputError(f"No row of {table.name} has a value for {' and '.join(columns.y)}: fill some in.")
    table = table.take(has_target)
    return Pool(
        columns.inputs(table),
        label=targets[has_target] if layout.kind == "classification" else None,
        y=targets[has_target] if layout.kind == "regression" else None,
        task=columns.tasks(table, () if model is None else model.spec.tasks),
        episode=columns.episodes(table),
        split=None if columns.split is None else _splits(table, columns.split),
        window=layout.window,
        source={"columns": asdict(columns)},
    )


def window_length(length: Any, is_time: bool, what: str = "the window") -> float:
    """In seconds along dates, and in the input's own units along numbers."""
    if bool(re.fullmatch(cells.NUMBER, str(length).strip())) == is_time:
        needed = "dates, so {} needs a unit, like 24h" if is_time else "numbers, not dates, so {} must be a number"
        raise InputError(f"The first input holds {needed.format(what)}, not {length!r}.")
    try:
        if isinstance(length, str) and re.search(r"\d\s*m\b", length, re.IGNORECASE):
            raise ValueError("m could be minutes or months")
        with warnings.catch_warnings(action="ignore"):  # pandas prefers 7D to 7d, and 24h to 24H
            value = pd.Timedelta(length).total_seconds() if is_time else float(length)
        if not 0 < value < np.inf:
            raise ValueError("it must be positive")
    except (ValueError, OverflowError) as error:
        raise InputError(f"{length!r} is no length for {what} ({error}): write it like 90min, 24h or 7D.") from error
    return value


def _listed(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def _expand(table: Table, patterns: Sequence[str], taken: Sequence[str]) -> list[str]:
    names: list[str] = []
    free = {name: cells.plain_form(name) for name in table.cells if name not in taken}
    for pattern in patterns:
        found = []
        if "*" in str(pattern) and not table.has(pattern):
            found = [name for name, plain in free.items() if fnmatchcase(plain, cells.plain_form(pattern))]
        names += found or [pattern]
    return list(dict.fromkeys(names))


def _kind_of(table: Table, targets: Sequence[str], is_ordered: bool) -> Kind:
    column = table[targets[0]]
    if len(targets) > 1 or is_ordered:
        return "regression"
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype == bool or cells.share_of_numbers(column) < 0.5:
        return "classification"
    try:
        with table.named_in_errors():
            values = cells.to_numbers(column, table.separator == ";")
    except InputError as error:
        raise InputError(f"{error} If the column holds classes, pass --kind classification.") from None
    values = values[np.isfinite(values)]
    if 0 < (distinct := len(np.unique(values))) <= min(FEW_VALUES, len(values) - 1) and (values % 1 == 0).all():
        raise InputError(
            f"Column {targets[0]!r} holds {distinct} different whole numbers, which could be classes or amounts: "
            "pass --kind classification or --kind regression (kind= in Python)."
        )
    return "regression"


def _holds_splits(table: Table, name: str) -> bool:
    return table.has(name) and any(cells.plain_form(cell) in SPLIT_NAMES for cell in table[name].unique())


def _splits(table: Table, name: str) -> np.ndarray:
    codes, found = pd.factorize(table[name], use_na_sentinel=False)
    splits = np.array([SPLIT_NAMES.get(cells.plain_form(cell), "") for cell in found])[codes]
    if (splits == "").any():
        with table.named_in_errors():
            cells.refuse(table[name], splits == "", "but a split is train, val or test: correct it")
    return splits


def _refuse_totals(table: Table) -> None:
    for _, column in table.cells.iloc[:, :20].items():
        last = column.iloc[-1] if len(column) else None
        is_total = isinstance(last, str) and re.fullmatch(r"(grand )?totals?:?|sum:?", cells.plain_form(last))
        if is_total and (column == last).sum() == 1:
            with table.named_in_errors():
                cells.refuse(column, column.index == column.index[-1], "so it looks like a row of totals: remove it")

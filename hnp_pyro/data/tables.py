"""From a table's named columns to a pool."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from hnp_pyro.contract import Kind, Model
from hnp_pyro.data import cells
from hnp_pyro.data.arrays import MAX_WIDTH
from hnp_pyro.data.columns import SPLIT_NAMES, Columns
from hnp_pyro.data.inputs import InputReader, find_times
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.table import Table
from hnp_pyro.data.table_files import Source, open_table
from hnp_pyro.errors import InputError

Names = str | Sequence[str]


@dataclass(frozen=True)
class TableOptions:
    """The keywords of every function that reads a table. What is left out comes from the model or the cells."""

    x: Names | None = None  # may hold patterns such as "pixel_*"
    y: Names | None = None
    task: str | None = None
    episode: str | None = None
    split: str | None = None
    window: Any = None
    kind: Kind | None = None
    categories: Names | None = None  # inputs that are categories though they look like numbers
    missing: Any = None  # a code for an empty cell, such as -200, or a list of them
    encoding: str | None = None  # of a CSV file


@dataclass(frozen=True)
class Layout:
    """A table with everything settled about how to read it."""

    table: Table
    columns: Columns
    kind: Kind
    window: float | None


def lay_out(source: Source, options: TableOptions, model: Model | None = None) -> Layout:
    """Settle what was left out from the model, if there is one, and else from the cells."""
    trained = Columns.of(model) or Columns(())
    inputs, targets = _listed(options.x) or trained.x, _listed(options.y) or trained.y
    task, episode, split = _name(options.task), _name(options.episode), _name(options.split)
    task, episode = task or trained.task, episode or trained.episode
    missing = trained.missing if options.missing is None else _listed(options.missing)
    if not inputs or not targets:
        raise InputError("A table needs its input and target columns named: pass --x and --y (x= and y= in Python).")
    table = open_table(source, [*inputs, *targets, *filter(None, [task, episode, split])], options.encoding, missing)
    _refuse_totals(table)
    split = split or next((name for name in (trained.split, "split") if name and _holds_splits(table, name)), None)
    others = [table.header(name) for name in (*targets, task, split) if name]
    others += [table.header(episode)] if episode and table.has(episode) else []
    inputs = _expand(table, inputs, others)
    headers = {table.header(part) for name in inputs for part in table.parts(name)}
    if repeated := [str(name) for name in others if others.count(name) > 1 or name in headers]:
        raise InputError(f"Column {repeated[0]!r} is given two roles: name each column once.")
    if len(inputs) > MAX_WIDTH:
        raise InputError(f"{table.name} has {len(inputs):,} input columns; the limit is {MAX_WIDTH:,}.")

    categories = _categories(table, inputs, _expand(table, _listed(options.categories), others))
    if not _same_names(inputs, trained.x):
        inputs, times = find_times(table, inputs, categories)
    if _same_names(inputs, trained.x):
        inputs, times = trained.x, list(trained.times)
    targets = trained.y if _same_names(targets, trained.y) else targets
    kind, window = options.kind, options.window
    if model is not None:
        _check_fits_model(options, model, trained, inputs, times)
        kind, window = model.spec.kind, model.scaler.window
    elif window is not None:
        inputs = sorted(inputs, key=lambda name: name not in times)  # a window runs along the first input
        window = window_length(window, inputs[0] in times)
    kind = kind or _kind_of(table, targets, is_ordered=bool(episode or window))
    if kind == "classification" and len(targets) > 1:
        raise InputError(f"Classification takes one column of labels, not {len(targets)}: name one in --y.")
    roles = list(inputs), list(targets), task, episode, split
    return Layout(table, Columns(*roles, times, categories, missing, trained.input_encoding), kind, window)


def read_table(
    source: Source,
    x: Names | None = None,
    y: Names | None = None,
    task: str | None = None,
    episode: str | None = None,
    *,
    model: Model | None = None,
    **options: Any,
) -> Pool:
    """The rows of a file or a data frame that have a target. The other keywords are those of `TableOptions`.

    With `model`, the table is read as that model's training table was.
    """
    layout = lay_out(source, TableOptions(x, y, task, episode, **options), model)
    columns = layout.columns
    targets, has_target = columns.targets(layout.table, layout.kind)
    if not has_target.any():
        raise InputError(f"No row of {layout.table.name} has a value for {' and '.join(columns.y)}: fill some in.")
    table = layout.table.take(has_target)
    splits = columns.splits(table)
    is_training = np.zeros(len(table.cells), bool) if splits is None else splits == "train"
    if model is None and not is_training.any():
        is_training = ~is_training
    reader = InputReader.of(layout.table, columns, is_series=layout.window is not None)
    reader, inputs = reader.fit(table, is_training, for_model=model is not None)
    return Pool(
        inputs,
        label=targets[has_target] if layout.kind == "classification" else None,
        y=targets[has_target] if layout.kind == "regression" else None,
        task=columns.tasks(table, () if model is None else model.spec.tasks),
        episode=columns.episodes(table),
        split=splits,
        window=layout.window,
        source={"columns": asdict(reader.columns if model is None else columns)},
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


def _name(name: object) -> str | None:
    return None if name is None else str(name)


def _listed(names: Any) -> list[str]:
    is_several = isinstance(names, Iterable) and not isinstance(names, str)
    return [] if names is None else list(map(str, names if is_several else [names]))


def _same_names(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    return sorted(map(cells.plain_form, ours)) == sorted(map(cells.plain_form, theirs))


def _categories(table: Table, inputs: Sequence[str], given: Sequence[str]) -> list[str]:
    """As they are spelled among the inputs."""
    spelled = {table.header(name): name for name in inputs if table.has(name)}
    if odd := [name for name in given if table.header(name) not in spelled]:
        raise InputError(f"--categories names {odd[0]!r}, which is not an input: add it to --x.")
    return [spelled[table.header(name)] for name in given]


def _check_fits_model(
    options: TableOptions, model: Model, trained: Columns, inputs: Sequence[str], times: Sequence[str]
) -> None:
    if options.window is not None or options.kind not in (None, model.spec.kind) or options.categories is not None:
        raise InputError("A trained model keeps its own kind and window, and its categories: leave those flags out.")
    if trained.x and len(inputs) != len(trained.x):
        raise InputError(f"The rows have {len(inputs)} features, but the model takes {len(trained.x)}.")
    if any((ours in times) != (theirs in trained.times) for ours, theirs in zip(inputs, trained.x)):
        raise InputError(
            f"--x must have dates where the model's inputs, {', '.join(trained.x)}, had them, and only there."
        )


def _expand(table: Table, patterns: Sequence[str], taken: Sequence[str]) -> list[str]:
    names: list[str] = []
    free = {str(name): cells.plain_form(name) for name in table.cells if name not in taken}
    for pattern in patterns:
        found = []
        if "*" in pattern and not table.has(pattern):
            found = [name for name, plain in free.items() if fnmatchcase(plain, cells.plain_form(pattern))]
        names += found or [pattern]
    return list(dict.fromkeys(names))


def _kind_of(table: Table, targets: Sequence[str], is_ordered: bool) -> Kind:
    column = table.measured(targets[0])
    if len(targets) > 1 or is_ordered:
        return "regression"
    if column.dtype == bool or not cells.holds_numbers(column):
        return "classification"
    try:
        with table.named_in_errors():
            values = cells.to_numbers(column, table.separator == ";")
    except InputError as error:
        raise InputError(f"{error} If the column holds classes, pass --kind classification.") from None
    values = values[np.isfinite(values)]
    if 0 < (distinct := len(np.unique(values))) <= min(cells.FEW_VALUES, len(values) - 1) and (values % 1 == 0).all():
        raise InputError(
            f"Column {targets[0]!r} holds {distinct} different whole numbers, which could be classes or amounts: "
            "pass --kind classification or --kind regression (kind= in Python)."
        )
    return "regression"


def _holds_splits(table: Table, name: str) -> bool:
    return table.has(name) and any(cells.plain_form(cell) in SPLIT_NAMES for cell in table[name].unique())


def _refuse_totals(table: Table) -> None:
    for _, column in table.cells.iloc[:, :20].items():
        last = column.iloc[-1] if len(column) else None
        is_total = isinstance(last, str) and re.fullmatch(r"(grand )?totals?:?|sum:?", cells.plain_form(last))
        if is_total and (column == last).sum() == 1:
            with table.named_in_errors():
                cells.refuse(column, column.index == column.index[-1], "so it looks like a row of totals: remove it")

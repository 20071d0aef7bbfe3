"""From a user's context and queries, as files or data frames, to a data frame of predictions."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hnp_pyro.contract import Model
from hnp_pyro.data.cells import NUMBER, TEXT
from hnp_pyro.data.columns import Columns
from hnp_pyro.data.gaps import add_missing_rows
from hnp_pyro.data.inputs import InputReader
from hnp_pyro.data.pool import Pool, read_pool
from hnp_pyro.data.splits import group_rows
from hnp_pyro.data.table import Table
from hnp_pyro.data.table_files import Source, open_table
from hnp_pyro.data.tables import Layout, TableOptions, lay_out
from hnp_pyro.errors import InputError
from hnp_pyro.estimators import HNPClassifier, HNPRegressor
from hnp_pyro.evaluation import Rows, check_compatible
from hnp_pyro.files import check_output

DIGITS = 4  # predictions are rounded where the smallest standard deviation keeps this many
logger = logging.getLogger(__name__)


class TableSides(NamedTuple):
    layout: Layout
    table: Table  # the one that holds the queries
    targets: np.ndarray  # of the context's table
    episodes: Iterator[
        tuple[Rows, np.ndarray, np.ndarray, np.ndarray]
    ]  # context; queries' x, task and place in `table`


class _ClassOptions(NamedTuple):
    use_queries: bool = False
    novelty: bool = False
    abstain: float | None = None


def predict_table(
    model: Model | None,
    context: Source,
    query: Source | None = None,
    *,
    every: Any = None,
    level: float = 0.95,
    plot: str | Path | None = None,
    overwrite: bool = False,
    use_queries: bool = False,
    novelty: bool = False,
    abstain: float | None = None,
    **table_options: Any,
) -> pd.DataFrame:
    """The query's rows and columns, with the predictions added. With no query, the context's empty targets are filled.

    The other keywords are those of `TableOptions`, and default to what the model was trained on. With no model, the
    untrained prior predicts. `overwrite` lets `plot` replace a file.
    `every`, such as "30min", first adds an empty row for each such step that a task skips.
    `use_queries`, `novelty` and `abstain` are for classes, as in `predict_images`.
    """
    if plot:
        check_output(Path(plot), overwrite)
    reading = TableOptions(**table_options)
    layout = lay_out(context, reading, model)
    options = _ClassOptions(use_queries, novelty, abstain)
    if layout.kind == "regression" and options != _ClassOptions():
        raise InputError("--use-queries, --novelty and --abstain are for classification: leave them out.")
    if plot and layout.kind == "classification":
        raise InputError("--plot draws bands, which only regression has: leave it out.")
    sides = read_table_sides(model, layout, query, every, reading)
    columns, parts = sides.layout.columns, list[pd.DataFrame]()
    for own, own_x, own_tasks, places in sides.episodes:
        if layout.kind == "classification":
            answers = _classify(model, own, own_x, own_tasks, columns.y[0], options)
        else:
            regressor = HNPRegressor(model, None if model else layout.window).fit(own.x, own.y, task=own.task)
            answers = _regress(regressor, own_x, own_tasks, columns, level)
            if plot and not parts:
                from hnp_pyro.band_plots import save_bands

                save_bands(plot, regressor, columns, own, own_x, own_tasks, level)
        parts.append(answers.set_axis(places))
    return join_answers(sides.layout, sides.table, pd.concat(parts), None if query is not None else sides.targets)


def read_table_sides(
    model: Model | None, layout: Layout, query: Source | None, every: Any, options: TableOptions
) -> TableSides:
    """The context's labelled rows, and the rows asked about: the query's, or else the context's others."""
    if options.episode is None and layout.columns.episode and not layout.table.has(layout.columns.episode):
        layout = replace(layout, columns=replace(layout.columns, episode=None))  # the context is one episode
    if every is not None:
        if query is not None:
            raise InputError("--every fills the gaps of the context: leave out either it or --query.")
        layout = replace(layout, table=add_missing_rows(layout.table, layout.columns, every))
    columns, seen = layout.columns, () if model is None else model.spec.tasks
    targets, is_known = columns.targets(layout.table, layout.kind)
    if not is_known.any():
        raise InputError(f"No row of {layout.table.name} has a value for {' and '.join(columns.y)}: fill some in.")
    if query is None and is_known.all():
        raise InputError(f"{layout.table.name} has no empty target cell: pass --query, or --every for skipped times.")
    known = layout.table.take(is_known)
    reader = InputReader.of(layout.table, columns, is_series=layout.window is not None)
    if query is None:
        table, is_asked = layout.table, ~is_known
        reader, every_row = reader.fit(table, is_known, for_model=model is not None)
        known_inputs, inputs = every_row[is_known], every_row[is_asked]
    else:
        table = open_table(query, [*columns.x, *filter(None, [columns.task])], options.encoding, columns.missing)
        reader, known_inputs = reader.fit(known, is_known[is_known], for_model=model is not None)
        inputs, is_asked = reader.matrix(table), np.ones(len(table.cells), bool)
    asked, rows = table.take(is_asked), Rows(known_inputs, targets[is_known], columns.tasks(known, seen))
    tasks = columns.tasks(asked, {*seen, *rows.task.tolist()})
    _note_strangers(tasks, rows.task, seen)
    episodes = (
        (rows.where(context_rows), inputs[query_rows], tasks[query_rows], np.flatnonzero(is_asked)[query_rows])
        for context_rows, query_rows in _episodes(columns, known, asked)
    )
    return TableSides(replace(layout, columns=reader.columns), table, targets, episodes)


def predict_images(
    model: Model | None,
    context: str | Path | Pool,
    query: str | Path | Pool,
    *,
    backbone: str | None = None,
    device: str | None = None,
    use_queries: bool = False,
    novelty: bool = False,
    abstain: float | None = None,
) -> pd.DataFrame:
    """A row of class probabilities for each query. Either side is a folder of images, a pool or a pool's file.

    `use_queries` also gives the model the queries as unlabelled rows. `novelty` adds that score. `abstain` adds it too,
    and leaves the label empty for "none of these", at that rate among the rows of known classes.
    """
    known, x, frame = read_image_sides(model, context, query, backbone, device)
    options = _ClassOptions(use_queries, novelty, abstain)
    return frame.join(_classify(model, known, x, frame["task"].to_numpy(str), "label", options))


def read_image_sides(
    model: Model | None, context: str | Path | Pool, query: str | Path | Pool, backbone: str | None, device: str | None
) -> tuple[Rows, np.ndarray, pd.DataFrame]:
    """The context, the queries' features, and a frame that names each query and its task."""
    known, asked = (_pool_or_folder(side) for side in (context, query))
    if not (isinstance(known, Pool) and isinstance(asked, Pool)):
        from hnp_pyro import images  # timm takes a second to import
    backbone = _shared_backbone(model, [known, asked], backbone)
    if not isinstance(known, Pool):
        known = images.embed(known, backbone=backbone, device=device)
    if known.kind != "classification":
        raise InputError("A pool to predict from must have class labels: give regression data as a table.")
    if model is not None:
        check_compatible(model, known)
    if isinstance(asked, Pool):
        x, frame = asked.x, pd.DataFrame({"row": np.arange(len(asked)), "task": asked.task})
    else:
        names = sorted(
            {*known.task.tolist(), *(() if model is None or len(set(known.task)) == 1 else model.spec.tasks)}
        )
        x, tasks, paths = images.embed_queries(asked, backbone=backbone, tasks=names, device=device)
        frame = pd.DataFrame({"path": paths, "task": tasks})
    _note_strangers(frame["task"].to_numpy(str), known.task, () if model is None else model.spec.tasks)
    return Rows(known.x, known.y, known.task), x, frame


def _pool_or_folder(side: str | Path | Pool) -> Pool | Path:
    return side if isinstance(side, Pool) else Path(side) if Path(side).is_dir() else read_pool(side)


def _shared_backbone(model: Model | None, sides: list[Pool | Path], asked_for: str | None) -> str | None:
    """None leaves the default to embed with."""
    sources = [side.source for side in sides if isinstance(side, Pool)] + ([model.record.source] if model else [])
    names = {source["backbone"] for source in sources if source.get("backbone")}
    if asked_for:
        from hnp_pyro.images.backbones import full_name

        names.add(full_name(asked_for))
    if len(names) > 1:
        raise InputError(f"The features must share a backbone, not {' and '.join(sorted(names))}: embed with one.")
    if sources and not names and any(isinstance(side, Path) for side in sides):
        raise InputError("The model or pool records no backbone to embed images with: name it with --backbone.")
    return names.pop() if names else None


def _classify(
    model: Model | None, context: Rows, x: np.ndarray, task: np.ndarray, name: str, options: _ClassOptions
) -> pd.DataFrame:
    classifier = HNPClassifier(model).fit(*context, *((x, task) if options.use_queries else ()))
    probs, classes = classifier.predict_proba(x, task=task).round(6), classifier.classes_
    best = pd.DataFrame({f"{name}_predicted": classes[probs.argmax(1)], f"{name}_confidence": probs.max(1)})
    if options.abstain is not None:
        best.loc[classifier.is_novel(x, task, options.abstain)] = None
    if options.novelty or options.abstain is not None:
        best[f"{name}_novelty"] = classifier.novelty(x, task).round(6)
    return best.join(pd.DataFrame(probs, columns=[f"p_{each}" for each in classes]))


def _regress(regressor: HNPRegressor, x: np.ndarray, task: np.ndarray, columns: Columns, level: float) -> pd.DataFrame:
    band = regressor.predict_band(x, task, level)
    answers: dict[str, np.ndarray] = {}
    for place, name in enumerate(columns.y):
        decimals = DIGITS - 1 - int(np.floor(np.log10(band.std[:, place].min())))
        answers |= {f"{name}_{part}": values[:, place].round(decimals) for part, values in band._asdict().items()}
    return pd.DataFrame(answers)


def _episodes(columns: Columns, known: Table, asked: Table) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Context rows and query rows, for each episode that has queries."""
    ours = columns.episodes(known)
    if ours is None or (len(set(ours)) == 1 and not asked.has(str(columns.episode))):
        yield np.arange(len(known.cells)), np.arange(len(asked.cells))
        return
    names, codes = np.unique(np.concatenate([ours, columns.episodes(asked)]), return_inverse=True)
    sides = (group_rows(part, len(names)) for part in np.split(codes, [len(ours)]))
    for name, context_rows, query_rows in zip(names, *sides):
        if len(query_rows) and not len(context_rows):
            raise InputError(f"Episode {str(name)!r} has no row with a target in {known.name}: add one, or drop it.")
        if len(query_rows):
            yield context_rows, query_rows


def _note_strangers(asked: np.ndarray, in_context: np.ndarray, in_training: tuple[str, ...]) -> None:
    if strangers := sorted(set(asked.tolist()) - {*in_context.tolist(), *in_training})[:5]:
        logger.warning("New tasks with no context are predicted from the others: %s.", ", ".join(map(repr, strangers)))


def join_answers(layout: Layout, table: Table, answers: pd.DataFrame, targets: np.ndarray | None) -> pd.DataFrame:
    """The table's own cells, then the answers. Given the table's `targets`, the empty ones are filled."""
    if taken := [name for name in answers if name in table.cells.columns]:
        raise InputError(f"{table.name} already has a column {taken[0]!r}: rename or remove it.")
    frame, answers = table.cells.copy(), answers.reindex(range(len(table.cells))).set_axis(table.cells.index)
    for name in filter(table.has, layout.columns.of_numbers(layout.kind)):
        column = table[name]
        if column.dtype == TEXT and column.str.contains(",", regex=False).any():
            frame[column.name] = column.mask(column.str.strip().str.fullmatch(NUMBER), column.str.replace(",", "."))
    for place, name in enumerate(() if targets is None else layout.columns.y):
        assert targets is not None
        column, is_labels = frame[table.header(name)], layout.kind == "classification"
        is_empty = targets == "" if is_labels else np.isnan(targets[:, place])
        values = answers[f"{name}_predicted" if is_labels else f"{name}_mean"]
        if pd.api.types.is_numeric_dtype(column) and column.dtype.kind != "b":
            frame[column.name] = column.astype(float).mask(is_empty, values.astype(float))
        else:
            frame[column.name] = column.astype(TEXT).mask(is_empty, values.astype(TEXT))
    joined = pd.concat([frame, answers], axis=1)
    return joined.reset_index(drop=True) if table.is_file else joined  # from 0, as pandas would read the file

"""From a user's context and candidates, as files or data frames, to a data frame of the rows to label next."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hnp_pyro.contract import Model
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.table_files import Source
from hnp_pyro.data.tables import TableOptions, lay_out
from hnp_pyro.estimators import HNPClassifier, HNPRegressor
from hnp_pyro.evaluation import Rows
from hnp_pyro.predicting import join_answers, read_image_sides, read_table_sides

RANK, GAIN = "suggestion_rank", "suggestion_gain"


def suggest_table(
    model: Model | None,
    context: Source,
    query: Source | None = None,
    *,
    n: int = 10,
    every: Any = None,
    **table_options: Any,
) -> pd.DataFrame:
    """Up to n of the query's rows for each episode, best first. With no query, rows of the context without a target.

    The other arguments are those of `predict_table`.
    """
    reading = TableOptions(**table_options)
    layout = lay_out(context, reading, model)
    sides = read_table_sides(model, layout, query, every, reading)
    is_classes = layout.kind == "classification"
    estimator = HNPClassifier(model) if is_classes else HNPRegressor(model, None if model else layout.window)
    picks = pd.concat(_picks(estimator, *each, n) for each in sides.episodes)
    return join_answers(sides.layout, sides.table, picks, None).iloc[picks.index].astype({RANK: int})


def suggest_images(
    model: Model | None,
    context: str | Path | Pool,
    query: str | Path | Pool,
    *,
    n: int = 10,
    backbone: str | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Up to n of the queries, best first. Either side is a folder of images, a pool or a pool's file."""
    known, x, frame = read_image_sides(model, context, query, backbone, device)
    picks = _picks(HNPClassifier(model), known, x, frame["task"].to_numpy(str), np.arange(len(x)), n)
    return frame.iloc[picks.index].join(picks)


def _picks(
    estimator: HNPClassifier | HNPRegressor, context: Rows, x: np.ndarray, task: np.ndarray, places: np.ndarray, n: int
) -> pd.DataFrame:
    rows, gain = estimator.fit(*context).suggest(x, task, min(n, len(x)), return_gain=True)
    return pd.DataFrame({RANK: 1 + np.arange(len(rows)), GAIN: gain.round(6)}, places[rows])

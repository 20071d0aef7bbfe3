"""Scoring a model on held-out episodes, through the same path that users' predictions take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Model, Settings
from hnp_pyro.data.columns import Columns
from hnp_pyro.data.landmarks import share_of_training_rows
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.sampler import PADDING, make_sampler
from hnp_pyro.data.splits import split_pool
from hnp_pyro.errors import InputError

OVERALL = "overall"
CALIBRATION_BINS, RESAMPLES = 15, 500
MAX_EPISODES = 100_000
INTERVALS = (0.2, 0.4, 0.6, 0.8, 0.95)  # the central intervals whose coverage is counted


class Rows(NamedTuple):
    """In users' units, with time measured from the start of a window and classes numbered within the episode."""

    x: np.ndarray
    y: np.ndarray
    task: np.ndarray

    def where(self, rows: np.ndarray) -> "Rows":
        return Rows(*(column[rows] for column in self))


# Called with a context's x, y and task. The result answers like `Conditioned`: `probabilities` for classification;
# `moments`, `log_density` and `quantiles` for regression.
Method = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]


class Estimate(NamedTuple):
    value: float
    half_width: float  # of the 95% interval, from resampling episodes


@dataclass(frozen=True)
class Evaluation:
    overall: dict[str, Estimate]
    tasks: dict[str, dict[str, Estimate]]
    rows: pd.DataFrame  # a row for each target: episode, task, weight and what the metrics are made of
    description: str = ""

    def __str__(self) -> str:
        scores = [*self.tasks.items(), (OVERALL, self.overall)] if len(self.tasks) > 1 else [(OVERALL, self.overall)]
        return f"{self.description}\n{table(scores)}".lstrip("\n")


def table(scores: Sequence[tuple[str, dict[str, Estimate]]]) -> str:
    cells = [{metric: f"{value:.3f} ± {half:.3f}" for metric, (value, half) in row.items()} for _, row in scores]
    return pd.DataFrame(cells, [name for name, _ in scores]).to_string()


@dataclass(frozen=True)
class Trial:
    """The episodes to score. They are drawn afresh, and the same, on each pass, so they take no memory."""

    pool: Pool
    settings: Settings
    episodes: int
    seed: int
    description: str

    def __iter__(self) -> Iterator[tuple[Rows, Rows]]:
        return draw_episodes(self.pool, self.settings, self.episodes, self.seed)

    def __len__(self) -> int:
        return self.episodes

    def first_classes(self) -> np.ndarray:
        """The names of the first episode's classes, by their numbers."""
        context, _, rows = next(_draw(self.pool, self.settings, self.episodes, self.seed))
        return self.pool.y[rows[np.unique(context.y, return_index=True)[1]]]


def evaluate(
    model: Model,
    pool: Pool,
    *,
    ways: int | None = None,
    shots: int | None = None,
    episodes: int = 600,
    split: str | None = None,
    seed: int = 0,
) -> Evaluation:
    """Score the model on `split`, by default on the rows furthest from its training."""
    trial = plan_trial(model, pool, ways, shots, episodes, split, seed)
    return score(partial(Conditioned, model), trial, trial.description)


def plan_trial(
    model: Model, pool: Pool, ways: int | None, shots: int | None, episodes: int, split: str | None, seed: int
) -> Trial:
    check_compatible(model, pool)
    rows, which = held_out_rows(model, pool, split)
    settings = episode_settings(model, rows, ways, shots)
    size = f"{settings.ways}-way {settings.shots}-shot" if settings.ways else f"{settings.shots} context rows a task"
    description = f"{episodes} episodes from {which}, {size}; ± is a 95% interval for these {len(rows):,} rows"
    return Trial(rows, settings, episodes, seed, description)


def check_compatible(model: Model, pool: Pool) -> None:
    if pool.kind != model.spec.kind:
        raise InputError(f"The model was trained for {model.spec.kind}, but the data is for {pool.kind}.")
    ours, theirs = model.record.source.get("backbone"), pool.source.get("backbone")
    if ours and theirs and ours != theirs:
        raise InputError(
            f"The features are from {theirs}, but the model's are from {ours}: embed the images with that."
        )
    trained, given = Columns.of(model), Columns.from_source(pool.source)
    if trained and given and not trained.reads_like(given):
        raise InputError(
            "The table's columns, categories or empty cells were read differently from the model's training table: "
            "read it with read_table(..., model=model)."
        )
    model.check_inputs(pool.x.shape[1])
    if pool.kind == "regression":
        model.check_targets(pool.y.shape[1])


def held_out_rows(model: Model, pool: Pool, split: str | None = None) -> tuple[Pool, str]:
    """The rows to score, and what they are in words. Training rows are scored only when asked for."""
    if split == "all":
        return pool, "all rows"
    present = () if pool.split is None else np.unique(pool.split)
    if split is not None and split not in present:
        raise InputError(f"The data has no {split} split.")
    split = split or next((name for name in ("test", "val") if name in present), None)
    is_training_data = pool.fingerprint() == model.record.training.get("data")
    if is_training_data and not split:
        return split_pool(pool).val, "the validation data that stopped training (there is no test split)"
    rows, which = (pool.take(np.asarray(pool.split == split)), f"the {split} split") if split else (pool, "all rows")
    is_checked = not is_training_data and split != "train"
    if is_checked and (share := share_of_training_rows(rows, model.record.training.get("landmarks", []))):
        raise InputError(
            f"About {share:.0%} of the rows to score are rows that trained the model, which would flatter it: give "
            "only new rows or the unchanged training data, or pass --split all."
        )
    return rows, which


def episode_settings(model: Model, pool: Pool, ways: int | None, shots: int | None) -> Settings:
    """As asked, or else as trained, or else 5-way 1-shot, or 5 context rows a task."""
    trained = model.record.training
    if pool.kind == "regression":
        return Settings(shots=(trained.get("shots") or 5) if shots is None else shots)
    usual_ways = max(2, min(trained.get("ways") or 5, len(np.unique(pool.y))))
    return Settings(
        ways=usual_ways if ways is None else ways, shots=(trained.get("shots") or 1) if shots is None else shots
    )


def draw_episodes(pool: Pool, settings: Settings, count: int, seed: int = 0) -> Iterator[tuple[Rows, Rows]]:
    """Context and target rows. The same arguments give the same episodes."""
    return ((context, target) for context, target, _ in _draw(pool, settings, count, seed))


def _draw(pool: Pool, settings: Settings, count: int, seed: int) -> Iterator[tuple[Rows, Rows, np.ndarray]]:
    """Context rows, target rows, and the context's places in the pool."""
    if not 2 <= count <= MAX_EPISODES:
        raise InputError(f"Ask for between 2 and {MAX_EPISODES:,} episodes, not {count:,}.")
    if seed < 0:
        raise InputError(f"The seed must not be negative, and it is {seed}.")
    sampler, rng = make_sampler(pool, settings), np.random.default_rng(seed)
    for _ in range(100 * count):
        draw, sides = sampler.draw(1, rng), []
        for rows, classes in (draw.context, draw.context_class), (draw.target, draw.target_class):
            kept = rows[rows != PADDING]
            x = pool.x[kept]
            if draw.origin is not None:
                x = x - draw.origin[0, 0] * (np.arange(x.shape[1]) == 0)
            sides.append(Rows(x, classes[rows != PADDING] if draw.ways else pool.y[kept], pool.task[kept]))
        context, target = sides
        if len(context.x) and len(target.x) and (not draw.ways or len(np.unique(context.y)) == draw.ways):
            yield context, target, draw.context[draw.context != PADDING]
            if (count := count - 1) == 0:
                return
    raise InputError("Too few episodes have both context and target rows: a task needs two rows or more in one.")


def score(method: Method, episodes: Iterable[tuple[Rows, Rows]], description: str = "") -> Evaluation:
    scored = [_score_rows(method(*context), target) for context, target in episodes]
    rows = pd.DataFrame({name: np.concatenate([each[name] for each in scored]) for name in scored[0]})
    rows["episode"] = np.repeat(np.arange(len(scored)), [len(each["task"]) for each in scored])
    tasks = {str(name): _estimates(part) for name, part in rows.groupby("task")}
    return Evaluation(_estimates(rows), tasks, rows, description)


def difference(ours: Evaluation, theirs: Evaluation) -> dict[str, Estimate]:
    """Each metric of one less that of the other, paired over the episodes that both were scored on."""
    own, other = _resampled(ours.rows), _resampled(theirs.rows)
    return {name: _estimate(own[name] - other[name]) for name in own}


def reliability(evaluation: Evaluation) -> list[dict[str, float]]:
    """How often predictions came true against how often they were meant to: by confidence, or by interval."""
    rows = evaluation.rows
    if "correct" not in rows:
        return [{"stated": each, "observed": rows[f"covered {each}"].mean(), "share": 1.0} for each in INTERVALS]
    points = []
    for _, part in rows.groupby(_confidence_bins(rows)):
        stated, observed = np.average(part[["confidence", "correct"]].astype(float), 0, part["weight"])
        points.append({"stated": stated, "observed": observed, "share": part["weight"].sum() / rows["weight"].sum()})
    return points


def row_nll(fitted: Any, target: Rows) -> np.ndarray:
    """In nats, and for regression for each column, in the user's units."""
    x, y, task = target
    return _class_nll(fitted.probabilities(x, task), y) if y.ndim == 1 else -fitted.log_density(x, task, y) / y.shape[1]


def _class_nll(probs: np.ndarray, y: np.ndarray) -> np.ndarray:
    return -np.log(probs[np.arange(len(y)), y].clip(1e-12))


def _score_rows(fitted: Any, target: Rows) -> dict[str, np.ndarray]:
    x, y, task = target
    if y.ndim == 1:
        probs = fitted.probabilities(x, task)
        # Each class of each task counts the same, however few queries it has.
        cell = np.unique(task, return_inverse=True)[1] * probs.shape[1] + y
        scores = {"correct": probs.argmax(1) == y, "confidence": probs.max(1)}
        return {"task": task, "weight": 1 / np.bincount(cell)[cell], "nll": _class_nll(probs, y), **scores}
    levels = [(1 + side * each) / 2 for side in (-1, 1) for each in INTERVALS]
    low, high = np.split(fitted.quantiles(x, task, levels), 2, -1)
    covered = ((low <= y[..., None]) & (y[..., None] <= high)).mean(1)
    scores = {f"covered {each}": column for each, column in zip(INTERVALS, covered.T)}
    scores["squared_error"] = ((y - fitted.moments(x, task)[0]) ** 2).mean(1)
    return {"task": task, "weight": np.ones(len(y)), "nll": row_nll(fitted, target), **scores}


def _confidence_bins(rows: pd.DataFrame) -> np.ndarray:
    return np.minimum(rows["confidence"].to_numpy() * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)


def _estimates(rows: pd.DataFrame) -> dict[str, Estimate]:
    estimates = {name: _estimate(values) for name, values in _resampled(rows).items()}
    if rows["episode"].nunique() == 1:  # resampling one episode would claim certainty
        return {name: Estimate(value, np.nan) for name, (value, _) in estimates.items()}
    return estimates


def _estimate(resampled: np.ndarray) -> Estimate:
    return Estimate(float(resampled[0]), float(1.96 * resampled[1:].std()))


def _resampled(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """Each metric with every episode counted once, and then on bootstrap resamples of the episodes."""
    episode, weight = np.unique(rows["episode"], return_inverse=True)[1], rows["weight"].to_numpy()
    count = episode.max() + 1
    times = np.vstack([np.ones(count), np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLES)])

    def mean(values: Any) -> np.ndarray:
        return times @ np.bincount(episode, weight * np.asarray(values, float)) / (times @ np.bincount(episode, weight))

    if "correct" in rows:
        bins, gap = _confidence_bins(rows), (rows["correct"] - rows["confidence"]).to_numpy()
        error = np.sum([np.abs(mean(gap * (bins == each))) for each in range(CALIBRATION_BINS)], 0)
        return {"accuracy %": 100 * mean(rows["correct"]), "NLL": mean(rows["nll"]), "calibration error": error}
    rmse, coverage = np.sqrt(mean(rows["squared_error"])), 100 * mean(rows["covered 0.95"])
    return {"NLL": mean(rows["nll"]), "RMSE": rmse, "95% coverage %": coverage}

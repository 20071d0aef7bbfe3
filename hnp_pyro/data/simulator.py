"""The grouped tables that the shipped weights are trained on, and nothing else.

A task's function is a gain times a shared function, plus its own. Around that come the things that real tables do:
skewed and categorical inputs, groups that have only just begun, uneven noise, skewed or rounded targets, and mistakes.
"""

from typing import NamedTuple

import numpy as np
import torch

from hnp_pyro.episode import Episode, Points

ROWS_A_BATCH, MOST_EPISODES = 900, 24
WAVES = 48


class Sizes(NamedTuple):
    tasks: int
    rows: int  # of the context, at most, in each task
    queries: int
    inputs: int


def simulate_batch(rng: np.random.Generator) -> Episode:
    """Tables of one size, as many as keep a step's cost about even."""
    sizes = _sizes(rng)
    count = int(np.clip(ROWS_A_BATCH // (sizes.tasks * (sizes.rows + sizes.queries / 3)), 2, MOST_EPISODES))
    x, y, mask = (torch.from_numpy(np.stack(each)) for each in zip(*(_table(rng, sizes) for _ in range(count))))
    x, y, task = (x * mask[..., None]).float(), (y * mask)[..., None], torch.zeros(mask.shape[:2], dtype=torch.long)
    context, target = (
        Points(x[:, :, side], y[:, :, side], mask[:, :, side], task)
        for side in (slice(sizes.rows), slice(sizes.rows, None))
    )
    return Episode(context, target)


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _sometimes(rng: np.random.Generator, chance: float, median: float, log_spread: float) -> float:
    """A log-normal size, or else 0."""
    return median * np.exp(log_spread * rng.normal()) * (rng.random() < chance)


def _sizes(rng: np.random.Generator) -> Sizes:
    layout = rng.choice(["one task", "a few", "many"], p=[0.18, 0.32, 0.5])
    if layout == "one task":
        tasks, rows = 1, _log_uniform(rng, 1.6, 10) if rng.random() < 0.5 else _log_uniform(rng, 12, 150)
    elif layout == "a few":
        tasks, rows = int(rng.integers(2, 7)), _log_uniform(rng, 3, 36)
    else:
        tasks, rows = int(_log_uniform(rng, 7, 45)), _log_uniform(rng, 6, 20)
    most_inputs = min(28, tasks * rows / 2 + 2)
    inputs = 1 if rng.random() < (0.2 if layout == "many" else 0.6) else int(_log_uniform(rng, 2, most_inputs))
    return Sizes(tasks, int(rows), 8 if tasks == 1 else 5, inputs)


def _table(rng: np.random.Generator, sizes: Sizes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x [M, N, D], y and the mask [M, N]. The context's slots come first, and then the targets'."""
    tasks, rows, queries, _ = sizes
    counts = np.full(tasks, rows) if rng.random() < 0.6 or tasks == 1 else rng.integers(1, rows + 1, tasks)
    is_new = (rng.random(tasks) < rng.choice([0, 0.2, 0.4], p=[0.25, 0.35, 0.4])) & (np.arange(tasks) > 0)
    counts = np.where(is_new, np.minimum(counts, rng.choice([0, 1, 2, 3, 3, 3, 3, 4, 5], tasks)), counts)
    is_asked = is_new | (rng.random(tasks) < (0.35 if is_new.any() else 1))
    mask = np.c_[np.arange(rows) < counts[:, None], np.repeat(is_asked[:, None], queries, 1)]
    causes, x = _inputs(rng, sizes, counts, is_new)
    y = _as_measured(rng, _with_noise(rng, _functions(rng, causes), causes), rows)
    _spoil(rng, x, y, mask, rows)
    return x, y, mask


def _inputs(
    rng: np.random.Generator, sizes: Sizes, counts: np.ndarray, is_new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The standardised causes of y, and the inputs that show them. The first is often time."""
    tasks, rows, queries, inputs = sizes
    shape = tasks, rows + queries
    time, design = rng.random(shape), rng.random()
    if design < 0.25 and rows > 4:  # every task is measured at the same steps, and asked about those that it lacks
        steps = rng.permuted(np.tile(np.arange(rows + 1), (tasks, 1)), axis=1)
        if rng.random() < 0.5:
            steps[is_new] = np.arange(rows + 1)
        asked = np.take_along_axis(steps, rng.integers(counts[:, None], rows + 1, (tasks, queries)), 1)
        time = np.c_[steps[:, :rows], asked] / rows
    elif design < 0.4:  # new tasks have only just begun
        time[is_new, :rows] *= 0.25
    elif design < 0.52 and tasks < 7:  # each task has a stretch of its own
        time += np.arange(tasks)[:, None]
    columns = [time]
    while len(columns) < inputs:
        where = (tasks, 1) if tasks > 3 and rng.random() < 0.35 else shape  # a property of the task, or of the row
        kind = rng.random()
        if kind < 0.3:
            levels = int(rng.integers(2, 8))
            category = rng.choice(levels, where, p=rng.dirichlet(np.full(levels, 1.5)))
            columns += [np.broadcast_to(category == level, shape) * 1.0 for level in range(levels == 2, levels)]
            continue
        column = np.broadcast_to(rng.normal(size=where) if kind < 0.8 else rng.random(where) * 3.5, shape)
        column = column + _sometimes(rng, 0.35, 2, 0.8) * rng.normal(size=(tasks, 1))
        related = columns[rng.integers(len(columns))]
        column = column + _sometimes(rng, 0.4, 1.5, 0.9) * _standardised(related)
        columns.append(np.round(column) if rng.random() < 0.15 else column)
    causes = _standardised(np.stack(columns[:inputs], -1), (0, 1))
    skew = rng.uniform(0.3, 1.3, inputs) * (rng.random(inputs) < 0.22)
    if design > (0.85 if tasks < 4 else 0.96) and rows > 3:  # a forecast
        causes[:, rows:, 0], skew[0] = 1.7 + time[:, rows:] * _log_uniform(rng, 1, 12), 0
    x = np.where(skew > 0, np.exp(skew * causes.clip(-4, 4)), causes)
    return causes, _standardised(x, (0, 1))


def _standardised(values: np.ndarray, axis: tuple[int, ...] | None = None) -> np.ndarray:
    return (values - values.mean(axis)) / (values.std(axis) + 1e-12)


def _curves(rng: np.random.Generator, x: np.ndarray, count: int, smoothness: float) -> np.ndarray:
    """[M, N]: one Matern function for all tasks, or with a `count` of M one for each."""
    frequencies = rng.normal(size=(x.shape[-1], WAVES)) / np.sqrt(
        rng.chisquare(2 * smoothness, WAVES) / (2 * smoothness)
    )
    if rng.random() < 0.35:  # a sum of functions of one input each
        size = np.abs(x).mean((0, 1)) + 1e-9
        chosen = rng.choice(x.shape[-1], WAVES, p=size / size.sum())
        frequencies = frequencies * (np.arange(x.shape[-1])[:, None] == chosen) * np.linalg.norm(size) / size[:, None]
    waves = np.cos(x @ frequencies + rng.uniform(0, 2 * np.pi, (count, 1, WAVES)))
    return (waves * rng.normal(size=(count, 1, WAVES))).sum(-1) * np.sqrt(2 / WAVES)


def _functions(rng: np.random.Generator, causes: np.ndarray) -> np.ndarray:
    tasks, _, inputs = causes.shape

    def weighed() -> np.ndarray:
        importance = np.exp(rng.normal(size=inputs)) * (rng.random(inputs) < 0.75)
        importance[0] += importance.max() * rng.choice([0.2, 1, 3]) + 0.01
        return causes * importance / np.linalg.norm(importance)

    x, is_wiggly = weighed(), tasks < 7 and inputs == 1 and rng.random() < 0.6
    own_x = x if rng.random() < 0.5 else weighed()
    is_near = causes[..., 0] < 2.5  # a forecast's rows do not set the scales
    rate = _sometimes(rng, 1, 2.7 if is_wiggly else 0.9, 0.7)
    smoothness = rng.choice([0.7, 1.5, 2.5, 100], p=[0.05, 0.1, 0.1, 0.75] if is_wiggly else [0.15, 0.3, 0.2, 0.35])
    shared = _sometimes(rng, 0.85, 1, 0.7) * _curves(rng, rate * x, 1, smoothness)
    # What people forecast usually has a trend.
    trend = _sometimes(rng, 0.4 if is_wiggly else 0.8, 1, 1.1) if is_near.all() else _sometimes(rng, 0.9, 4, 1)
    shared += trend * (x @ rng.normal(size=inputs)) + 0.02 * x[..., 0]
    size = shared[is_near].std()
    like_shared = _curves(rng, rate * x, tasks, smoothness)
    other = _curves(rng, _sometimes(rng, 1, 0.7, 0.6) * own_x, tasks, rng.choice([0.5, 1, 2.5]))
    own = _sometimes(rng, 0.75, 0.25, 0.9) * (like_shared if rng.random() < (0.8 if is_wiggly else 0.35) else other)
    own += _sometimes(rng, 0.25 if is_wiggly else 0.55, 0.2, 0.8) * (own_x * rng.normal(size=(tasks, 1, inputs))).sum(
        -1
    )
    own += _sometimes(rng, 0.35 if is_wiggly else 0.85, 0.5, 0.9) * rng.standard_t(rng.choice([5, 50, 50]), (tasks, 1))
    own *= np.exp(_sometimes(rng, 0.3, 0.35, 0.4) * causes[..., 0].clip(-2, 2))
    own *= np.exp(_sometimes(rng, 0.25, 0.35, 0.3) * rng.normal(size=(tasks, 1)))
    gain = 1 + _sometimes(rng, 0.35, 0.18, 0.7) * rng.normal(size=(tasks, 1))
    if tasks < 7 and rng.random() < 0.1:
        gain = gain * rng.choice([-1, 1], (tasks, 1)) * np.exp(0.5 * rng.normal(size=(tasks, 1)))
    is_unrelated = np.full(tasks, rng.random() < (0.25 if is_wiggly else 0.07))
    is_unrelated[rng.integers(tasks)] |= rng.random() < (0.2 if tasks < 7 else 0.05)
    start = shared[causes[..., 0] <= np.quantile(causes[..., 0], 0.1)].mean() * (rng.random() < 0.5)
    f = np.where(is_unrelated[:, None], size * like_shared, gain * (shared - start) + start) + size * own
    return f / f[is_near].std()


def _with_noise(rng: np.random.Generator, f: np.ndarray, causes: np.ndarray) -> np.ndarray:
    tasks, _, inputs = causes.shape
    is_precise = rng.random() < (0.55 if tasks < 7 else 0.25)
    noise = _log_uniform(rng, 0.004, 0.25) if is_precise else _log_uniform(rng, 0.1, 3)
    trend = (
        causes @ rng.normal(size=inputs) / np.sqrt(inputs)
        if rng.random() < 0.6
        else causes[..., 0] * rng.choice([-1, 1])
    )
    log_factor = _sometimes(rng, 0.35, 0.25, 0.4) * rng.normal(size=(tasks, 1))
    log_factor = log_factor + _sometimes(rng, 0.4, 0.25, 0.5) * trend.clip(-2.5, 2.5)
    return f + noise * np.exp(log_factor) * rng.standard_t(rng.choice([3, 6, 100], p=[0.12, 0.25, 0.63]), f.shape)


def _as_measured(rng: np.random.Generator, y: np.ndarray, rows: int) -> np.ndarray:
    """Amounts are often positive and skewed, and sometimes rounded or in other units in each task."""
    y, kind, tasks = _standardised(y), rng.random(), len(y)
    if kind < 0.3:
        y = np.exp(y.clip(-5, 5) * _log_uniform(rng, 0.15, 1.6))
    elif kind < 0.38:
        y = np.logaddexp(0, 2 * y + 1 + rng.normal())
    elif kind < 0.43:
        y = 20 - np.exp(y.clip(-5, 5) * rng.uniform(0.1, 0.4))
    else:
        y = y + rng.choice([0, 0, 5, 20])
    if rng.random() < 0.1:
        step = _log_uniform(rng, 0.01, 0.15) * y.std()
        y[:, :rows] = np.round(y[:, :rows] / step) * step
    if tasks < 12 and rng.random() < 0.08:
        y = (y + rng.choice([0, 10]) * rng.normal(size=(tasks, 1))) * np.exp(
            rng.uniform(0.7, 5) * rng.normal(size=(tasks, 1))
        )
    return y


def _spoil(rng: np.random.Generator, x: np.ndarray, y: np.ndarray, mask: np.ndarray, rows: int) -> None:
    """Mistakes in the context: a wild value, a task that is stuck at one value, or rows entered twice."""
    task, row = np.nonzero(mask[:, :rows])
    if len(task) > 8 and rng.random() < 0.1:
        for wild in rng.integers(len(task), size=1 + rng.poisson(len(task) / 200)):
            y[task[wild], row[wild]] += y.std() * rng.choice([-1, 1]) * _log_uniform(rng, 3, 1e4)
    elif len(y) > 2 and rng.random() < 0.05:
        y[-1], mask[-1, rows:] = np.median(y) + y.std() * rng.normal() * rng.choice([1, 10]), False
    if rows > 3 and rng.random() < 0.05:
        copied = 2 * np.flatnonzero(rng.random(rows // 2) < rng.choice([0.3, 1]))
        x[:, copied + 1], y[:, copied + 1] = x[:, copied], y[:, copied]

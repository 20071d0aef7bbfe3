"""Regression problems: four tasks an episode, drawn from a family of multi-task Gaussian processes or from gauges."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import norm

from hnp_pyro import Pool
from hnp_pyro.evaluation import Rows

TASKS = np.array(["north", "east", "south", "west"])
Moments = tuple[np.ndarray, np.ndarray]
Regressor = Callable[[Rows, np.ndarray, np.ndarray], Moments]  # (context, inputs, tasks) -> mean and deviation


@dataclass(frozen=True)
class Process:
    length: float
    noise: float
    correlation: float = 1.0
    is_rough: bool = False  # an exponential kernel instead of an RBF
    gains: tuple[float, ...] = (1, 1, 1, 1)
    offset: float = 0.0  # the deviation of each task's own offset

    def covariance(self, x: np.ndarray, task: np.ndarray) -> np.ndarray:
        distance, same = cdist(x, x) / self.length, task[:, None] == task
        gain = (task[:, None] == TASKS) @ np.array(self.gains)
        shape = np.exp(-distance if self.is_rough else -(distance**2) / 2)
        signal = np.outer(gain, gain) * shape * np.where(same, 1, self.correlation) + self.offset**2 * same
        return signal + self.noise**2 * np.eye(len(x))


@dataclass(frozen=True)
class Synthetic:
    family: list[Process]
    shots: tuple[int, int] = (1, 10)
    inputs: int = 1
    relevant: int = 1  # the function ignores the other inputs
    side_by_side: bool = False  # each task has its own quarter of [-4, 4); otherwise all share [-2, 2)
    table_episodes: int = 10_000

    def episodes(self, rng: np.random.Generator, split: str, rows: int = 20) -> Iterator[Rows]:
        task = TASKS.repeat(rows)
        while True:
            x = rng.uniform(-2, 2, (len(task), self.inputs))
            x = x / 2 + np.repeat([-3, -1, 1, 3], rows)[:, None] if self.side_by_side else x
            covariance = self.family[rng.integers(len(self.family))].covariance(x[:, : self.relevant], task)
            yield Rows(x, np.linalg.cholesky(covariance) @ rng.normal(size=len(x)), task)

    def exact_bayes(self, context: Rows, x: np.ndarray, task: np.ndarray) -> Moments:
        """The moments of the true posterior predictive, which no mean and deviation beat on average."""
        known, evidence, means, squares = len(context.x), [], [], []
        for process in self.family:
            joint = process.covariance(np.vstack([context.x, x])[:, : self.relevant], np.append(context.task, task))
            seen, cross = joint[:known, :known], joint[:known, known:]
            solved = np.linalg.solve(seen, np.column_stack([context.y, cross]))
            evidence.append(-(context.y @ solved[:, 0] + np.linalg.slogdet(seen).logabsdet) / 2)
            means.append(solved[:, 0] @ cross)
            squares.append(means[-1] ** 2 + joint.diagonal()[known:] - np.sum(cross * solved[:, 1:], 0))
        mean, square = softmax(evidence) @ np.array([means, squares])
        return mean, np.sqrt(square - mean**2)


class Gauges:
    """24-hour windows of a table with the columns time, station and depth. The test windows start at `test_from`."""

    shots, table_episodes, exact_bayes = (0, 5), 2000, None

    def __init__(self, path: str, test_from: str = "2020-05-15") -> None:
        table = pd.read_csv(path, parse_dates=["time"]).dropna()
        hours = (table["time"] - pd.Timestamp(test_from)) / pd.Timedelta(hours=1)
        self.rows = Rows(hours.to_numpy()[:, None], table["depth"].to_numpy(), table["station"].to_numpy(str))

    def episodes(self, rng: np.random.Generator, split: str) -> Iterator[Rows]:
        hours = self.rows.x[:, 0]
        while True:
            start = rng.uniform(0, hours.max() - 24) if split == "test" else rng.uniform(hours.min(), -24)
            window = self.rows.where(np.abs(hours - start - 12) < 12)
            if len(window.x) >= 80:
                yield Rows(window.x - start, window.y, window.task)


SIGNED_GAINS = [(1, *gains) for gains in product((-2, -0.5, 0.5, 2), repeat=3)]
PROBLEMS = {
    "paper": Synthetic([Process(0.4, 1e-4)], shots=(5, 5), side_by_side=True),
    "mixed": Synthetic([Process(*each) for each in product((0.3, 0.6, 1.2), (0.03, 0.2), (0, 0.98))]),
    "rough": Synthetic([Process(*each, is_rough=True) for each in product((1, 4), (0.03, 0.2), (0, 0.98))]),
    "signed": Synthetic([Process(0.6, 0.05, 0.99, gains=gains, offset=1) for gains in SIGNED_GAINS]),
    "plane": Synthetic([Process(*each) for each in product((0.8, 1.6), (0.05,), (0, 0.98))], (1, 15), 2, 2),
    "wide": Synthetic([Process(*each) for each in product((1.5, 3), (0.1,), (0, 0.98))], (1, 15), 10, 3),
}
SEEDS = {"train": 10, "val": 11, "test": 12}


def training_pool(problem: Synthetic | Gauges) -> Pool:
    drawn = list(islice(problem.episodes(np.random.default_rng(SEEDS["train"]), "train"), problem.table_episodes))
    x, y, task = map(np.concatenate, zip(*drawn))
    return Pool(x, y=y, task=task, episode=np.repeat(np.arange(len(drawn)), [len(rows.x) for rows in drawn]))


def scoring_episodes(
    problem: Synthetic | Gauges, split: str, count: int, shots: tuple[int, int] | None = None, **sizes: int
) -> list[tuple[Rows, Rows]]:
    """Contexts with a number of rows for each task drawn evenly from `shots`, and all other rows as targets."""
    rng, pairs = np.random.default_rng(SEEDS[split]), []
    for rows in problem.episodes(rng, split, **sizes):
        rows = rows.where(rng.permutation(len(rows.x)))
        names, task = np.unique(rows.task, return_inverse=True)
        wanted = rng.integers(*(shots or problem.shots), len(names), endpoint=True)
        is_context = pd.Series(task).groupby(task).cumcount().to_numpy() < wanted[task]
        if is_context.any():
            pairs.append((rows.where(is_context), rows.where(~is_context)))
        if len(pairs) == count:
            break
    return pairs


def score(regressor: Regressor, episodes: list[tuple[Rows, Rows]]) -> dict[str, float]:
    """Per target row, treating the mean and deviation as a Gaussian."""
    y = np.concatenate([target.y for _, target in episodes])
    mean, std = np.hstack([regressor(context, target.x, target.task) for context, target in episodes])
    covered = np.mean(np.abs(y - mean) < 1.96 * std)
    return {
        "NLL": -norm.logpdf(y, mean, std).mean(),
        "RMSE": np.mean((y - mean) ** 2) ** 0.5,
        "covered %": 100 * covered,
    }

"""Learning curves with labels chosen by `suggest`, and at random.

    python benchmarks/suggestions.py MODEL mixed --plot mixed.png
    python benchmarks/suggestions.py MODEL tides.csv
    python benchmarks/suggestions.py MODEL POOL.npz

Regression starts from one random label and reports the RMSE over the rows still unlabelled. Classification starts
from one label a class, each in a random task, and reports accuracy on rows that were never candidates, since taking
hard rows out of the pool would itself raise the accuracy on the rest.
"""

import argparse
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from label_episodes import draw, model_and_rows, parser_for
from matplotlib.figure import Figure
from problems import PROBLEMS, SEEDS, Gauges

import hnp_pyro
from hnp_pyro import HNPClassifier, HNPRegressor, Model, Pool

BUDGET = 20  # labels in all


class Trial(NamedTuple):
    candidates: Pool
    start: list[int]
    held_out: Pool | None = None


def regression_trials(args: argparse.Namespace) -> Iterator[Trial]:
    problem, rng = PROBLEMS.get(args.data) or Gauges(args.data), np.random.default_rng(SEEDS[args.split])
    for x, y, task in islice(problem.episodes(rng, args.split), args.episodes):
        yield Trial(Pool(x, y=y, task=task), [int(rng.integers(len(x)))])


def classification_trials(args: argparse.Namespace) -> Iterator[Trial]:
    for _, rows in draw(model_and_rows(args)[1], args):
        candidates, held_out = rows.take(np.arange(0, len(rows), 2)), rows.take(np.arange(1, len(rows), 2))
        yield Trial(candidates, np.unique(candidates.y, return_index=True)[1].tolist(), held_out)


def curve(model: Model, trial: Trial, batch: int | None, rng: np.random.Generator) -> list[float]:
    """The mean squared error, or the accuracy, after each label. With no `batch`, the labels are random."""
    pool, order, results = trial.candidates, list(trial.start), []
    for count in range(len(order), BUDGET + 1):
        known, left = pool.take(np.array(order[:count])), np.delete(np.arange(len(pool)), order[:count])
        estimator = HNPRegressor(model) if trial.held_out is None else HNPClassifier(model)
        estimator.fit(known.x, known.y, known.task)
        if (test := trial.held_out) is None:
            results.append(np.mean((estimator.predict(pool.x[left], pool.task[left]) - pool.y[left]) ** 2))
        else:
            results.append(100 * estimator.score(test.x, test.y, task=test.task))
        if count == len(order) < BUDGET:
            picks = estimator.suggest(pool.x[left], pool.task[left], batch) if batch else [rng.integers(len(left))]
            order += left[picks].tolist()
    return results


def summarise(curves: np.ndarray, is_regression: bool) -> tuple[np.ndarray, np.ndarray]:
    """Over episodes: the mean, and the half width of its 95% interval."""
    mean, half = curves.mean(0), 1.96 * curves.std(0) / len(curves) ** 0.5
    return (mean**0.5, half / (2 * mean**0.5)) if is_regression else (mean, half)


if __name__ == "__main__":
    parser = parser_for(__doc__, 100, f"a pool, a table of gauges, or one of {', '.join(PROBLEMS)}")
    parser.add_argument("--batches", type=int, nargs="+", default=[1], help="rows labelled between two fits")
    parser.add_argument("--plot", metavar="FILE.png")
    args = parser.parse_args()
    model, rng = hnp_pyro.load(args.model), np.random.default_rng(0)
    is_regression = model.spec.kind == "regression"
    trials = list(regression_trials(args) if is_regression else classification_trials(args))
    batches = {"random": None} | {f"suggest, {size} at a time": size for size in args.batches}
    curves = {name: np.array([curve(model, trial, size, rng) for trial in trials]) for name, size in batches.items()}

    labels, metric = np.arange(len(trials[0].start), BUDGET + 1), "RMSE" if is_regression else "accuracy %"
    axes, table = Figure(figsize=(4.4, 3.3), layout="constrained").subplots(), {}
    baseline = summarise(curves["random"], is_regression)[0]
    goal = baseline[-1]
    for name, each in curves.items():
        mean, half = summarise(each, is_regression)
        table[name] = [f"{value:.3f} ± {error:.3f}" for value, error in zip(mean, half)]
        if name != "random":
            paired = summarise(each - curves["random"], False)[1] / (mean + baseline if is_regression else 1)
            table[f"{name}, less random"] = [
                f"{value:.3f} ± {error:.3f}" for value, error in zip(mean - baseline, paired)
            ]
        reached = labels[mean <= goal if is_regression else mean >= goal]
        print(f"{name}: first matches {BUDGET} random labels with {reached[0] if len(reached) else 'none of these'}")
        axes.plot(labels, mean, label=name)
        axes.fill_between(labels, mean - half, mean + half, alpha=0.2, linewidth=0)
    print(f"{metric} by the number of labels\n{pd.DataFrame(table, labels).to_string()}")
    if args.plot:
        axes.axhline(goal, color="grey", linestyle=":")
        axes.set(xlabel="labels in all", ylabel=metric, xticks=labels[labels % 5 == 0])
        axes.legend(frameon=False)
        axes.figure.savefig(args.plot, dpi=110)

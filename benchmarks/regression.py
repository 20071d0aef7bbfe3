"""Regression quality: the default variant beside exact Bayes and, on request, its ablations and other libraries."""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from problems import PROBLEMS, Gauges, Moments, Synthetic, score, scoring_episodes, training_pool

import hnp_pyro
from hnp_pyro.evaluation import Rows

ABLATIONS = {"without z": {"z": False}, "without transformers": {"transformers": False}}


def predict(model: hnp_pyro.Model, context: Rows, x: np.ndarray, task: np.ndarray) -> Moments:
    return hnp_pyro.HNPRegressor(model).fit(context.x, context.y, task=context.task).predict(x, task, return_std=True)


def stress(model: hnp_pyro.Model, problem: Synthetic | Gauges, split: str, count: int) -> dict[str, dict[str, float]]:
    """The other tasks' scores when the first is unrelated or absent, and everyone's with far more context."""
    episodes, ours = scoring_episodes(problem, split, count), partial(predict, model)
    first, cases = (
        min(episodes[0][1].task),
        {"first task related": [], "first task unrelated": [], "first task absent": []},
    )
    for (context, target), (elsewhere, _) in zip(episodes, episodes[1:]):
        others, stranger = context.where(context.task != first), elsewhere.where(elsewhere.task == first)
        if len(others.x):
            for case, given in zip(
                cases.values(), (context, Rows(*map(np.concatenate, zip(others, stranger))), others)
            ):
                case.append((given, target.where(target.task != first)))
    scores = {f"other tasks, {name}": score(ours, case) for name, case in cases.items()}
    if isinstance(problem, Synthetic):
        for shots in (15, 50, 150):
            large = scoring_episodes(problem, split, max(2, count // 20), (shots, shots), rows=180)
            scores[f"{shots} context rows a task"] = score(ours, large)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", help=f"{', '.join(PROBLEMS)}, or a CSV file of tide gauges: time, station, depth")
    parser.add_argument("--model", metavar="DIR", help="score this model instead of training one")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--ablations", action="store_true")
    parser.add_argument("--stress", action="store_true", help="an unrelated task, and ten times the context")
    parser.add_argument("--rivals", type=float, metavar="SECONDS", help="train GPyTorch and ConvCNP for this CPU time")
    args = parser.parse_args()

    problem = PROBLEMS.get(args.problem) or Gauges(args.problem)
    pool, episodes = training_pool(problem), scoring_episodes(problem, args.split, args.episodes)
    trainers = {"HNP": partial(hnp_pyro.load, args.model) if args.model else partial(hnp_pyro.train, pool)}
    if args.ablations:
        trainers |= {name: partial(hnp_pyro.train, pool, options=options) for name, options in ABLATIONS.items()}
    if args.rivals:
        import rivals

        trainers |= {
            k.__name__: partial(rivals.train_for, args.rivals, k, pool) for k in (rivals.MultiTaskGP, rivals.ConvCNP)
        }
    scores = {"exact Bayes": score(problem.exact_bayes, episodes)} if problem.exact_bayes else {}
    for name, trainer in trainers.items():
        start = time.process_time()
        model = trainer()
        seconds = time.process_time() - start
        scores[name] = score(partial(predict, model), episodes) | {"training CPU s": seconds}
        if args.stress and name == "HNP":
            scores |= stress(model, problem, args.split, args.episodes // 2)
    print(pd.DataFrame(scores).T.round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()

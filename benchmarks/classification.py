"""Classification quality: one model at several episode sizes, beside the controls of `hnp evaluate --report`."""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import hnp_pyro
from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Settings
from hnp_pyro.controls import controls
from hnp_pyro.data.splits import split_pool
from hnp_pyro.evaluation import Method, Rows, draw_episodes, held_out_rows, score

ABLATIONS = {"without z": {"z": False}, "without transformers": {"transformers": False}}
Episodes = list[tuple[Rows, Rows]]


def figures(method: Method, episodes: Episodes) -> dict[str, float]:
    return {name: estimate.value for name, estimate in score(method, episodes).overall.items()}


def with_a_bad_task(episodes: Episodes) -> dict[str, Episodes]:
    """Each episode twice: one task's context labels shuffled, and that task left out. Only the others are scored."""
    rng, shuffled, absent = np.random.default_rng(0), [], []
    for context, target in episodes:
        bad = rng.choice(np.unique(context.task))
        labels, others = context.y.copy(), target.where(target.task != bad)
        labels[context.task == bad] = rng.permutation(labels[context.task == bad])
        shuffled.append((Rows(context.x, labels, context.task), others))
        absent.append((context.where(context.task != bad), others))
    return {"other tasks, one shuffled": shuffled, "other tasks, that one absent": absent}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("--model", metavar="DIR", help="score this model instead of training one")
    parser.add_argument("--ways", type=int, nargs="+", default=[5])
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--ablations", action="store_true")
    parser.add_argument("--stress", action="store_true", help="shuffle one task's labels")
    args = parser.parse_args()

    pool = hnp_pyro.read_pool(args.pool)
    models = {"HNP": hnp_pyro.load(args.model) if args.model else hnp_pyro.train(pool)}
    if args.ablations:
        models |= {name: hnp_pyro.train(pool, options=options) for name, options in ABLATIONS.items()}
    methods = {name: partial(Conditioned, model) for name, model in models.items()}
    rows, split = held_out_rows(models["HNP"], pool, args.split)[0], split_pool(pool)
    for settings in (Settings(ways=ways, shots=shots) for ways in args.ways for shots in args.shots):
        episodes = list(draw_episodes(rows, settings, args.episodes))
        tuning = split.val if len(np.unique(split.val.y)) >= settings.ways else split.train
        scores = {name: figures(method, episodes) for name, method in (methods | controls(tuning, settings)).items()}
        if args.stress:
            scores |= {name: figures(methods["HNP"], case) for name, case in with_a_bad_task(episodes).items()}
        print(f"\n{settings.ways}-way {settings.shots}-shot\n{pd.DataFrame(scores).T.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()

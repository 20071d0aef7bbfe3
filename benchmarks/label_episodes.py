"""Episodes for the benchmarks of unlabelled rows, novelty and suggestions, and how they are reported."""

import argparse
from collections.abc import Iterator

import numpy as np

import hnp_pyro
from hnp_pyro import Model, Pool
from hnp_pyro.evaluation import held_out_rows

QUERIES = 15  # a class and task, where the classes are even
OUTSIDE = -1


def parser_for(description: str | None, episodes: int, data: str = "a pool of features") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder that `hnp train` wrote")
    parser.add_argument("data", help=data)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    for flag, default in ("ways", 5), ("shots", 1), ("episodes", episodes):
        parser.add_argument(f"--{flag}", type=int, default=default)
    return parser


def model_and_rows(args: argparse.Namespace) -> tuple[Model, Pool]:
    model = hnp_pyro.load(args.model)
    return model, held_out_rows(model, hnp_pyro.read_pool(args.data), args.split)[0]


def draw(
    pool: Pool, args: argparse.Namespace, uneven: bool = False, outside: float = 0.0, queries: int = QUERIES
) -> Iterator[tuple[Pool, Pool]]:
    """Contexts and queries, with classes numbered from 0. The share `outside` of the queries has the label OUTSIDE.

    With `uneven`, the class shares come from a Dirichlet(1). A class that runs out of rows gives fewer.
    """
    rng, tasks, classes = np.random.default_rng(0), np.unique(pool.task), np.unique(pool.y)
    if len(classes) < args.ways + bool(outside):
        raise SystemExit(f"The {args.split} split has only {len(classes)} classes: ask for fewer --ways.")
    cells = [[np.flatnonzero((pool.task == task) & (pool.y == name)) for name in classes] for task in tasks]
    for _ in range(args.episodes):
        chosen, others = np.split(rng.permutation(len(classes)), [args.ways])
        shares, known, asked = rng.dirichlet(np.ones(args.ways)), [], []
        for of_task in cells:
            counts = rng.multinomial(queries * args.ways, shares) if uneven else [queries] * args.ways
            shuffled = [rng.permutation(of_task[each]) for each in chosen]
            known += [rows[: args.shots] for rows in shuffled]
            asked.append(np.concatenate([rows[args.shots :][:count] for rows, count in zip(shuffled, counts)]))
            if outside:
                strangers = rng.permutation(np.concatenate([of_task[each] for each in others]))
                asked.append(strangers[: round(len(asked[-1]) * outside / (1 - outside))])
        number = np.full(len(classes), OUTSIDE)
        number[chosen] = np.arange(args.ways)
        context, query = (pool.take(rng.permutation(np.concatenate(side))) for side in (known, asked))
        context.y, query.y = (number[np.searchsorted(classes, side.y)] for side in (context, query))
        yield context, query


def accuracy_and_nll(probs: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
    nll = -np.log(probs[np.arange(len(y)), y].clip(1e-12))
    return np.average([100 * (probs.argmax(1) == y), nll], 1, weight)


def interval(values: np.ndarray, digits: int) -> str:
    """The mean over episodes, and its 95% interval."""
    return f"{np.mean(values):.{digits}f} ± {1.96 * np.std(values) / len(values) ** 0.5:.{digits}f}"

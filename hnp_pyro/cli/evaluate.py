"""Score a model on held-out episodes."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="DIR")
    parser.add_argument("data", type=Path, help="a pool, or a table with the columns that the model was trained on")
    parser.add_argument("--ways", type=int, help="classes an episode (default: as trained, or 5)")
    parser.add_argument("--shots", type=int, help="context rows (default: as trained, or 1 a class, or 5 a task)")
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--split", choices=["train", "val", "test"], help="default: test, if there is one")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    from hnp_pyro.data.pool import read_pool
    from hnp_pyro.data.tables import read_table
    from hnp_pyro.evaluation import evaluate
    from hnp_pyro.storage import load

    model = load(args.model, device=args.device)
    pool = (
        read_pool(args.data) if args.data.suffix == ".npz" else read_table(args.data, **model.record.source["columns"])
    )
    print(
        evaluate(model, pool, **{name: getattr(args, name) for name in ("ways", "shots", "episodes", "split", "seed")})
    )

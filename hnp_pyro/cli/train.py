"""Train a model on a pool or a table."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a pool (.npz) or a table (.csv)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to save the model in")
    parser.add_argument("--variant", default="default", help="default or paper")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resume", action="store_true", help="continue an interrupted run")
    parser.add_argument("--overwrite", action="store_true", help="replace what is in DIR")
    table = parser.add_argument_group("tables")
    table.add_argument("--x", metavar="COLS", help="input columns, separated by commas")
    table.add_argument("--y", metavar="COLS", help="target columns")
    table.add_argument("--task", metavar="COL")
    table.add_argument("--episode", metavar="COL", help="rows that share it come from one draw of the functions")
    settings = parser.add_argument_group("settings (each variant has its own defaults)")
    settings.add_argument("--steps", type=int, metavar="N", help="run exactly N steps")
    settings.add_argument("--ways", type=int, help="classes an episode")
    settings.add_argument("--shots", type=int, help="context rows a class and task, or a task for regression")
    settings.add_argument("--batch", type=int, help="episodes a step")
    settings.add_argument("--learning-rate", type=float)
    settings.add_argument("--kl-weight", type=float)
    settings.add_argument("--z-samples", type=int, metavar="NZ")
    settings.add_argument("--w-samples", type=int, metavar="NW")


def run(args: argparse.Namespace) -> None:
    from hnp_pyro.data.pool import read_pool
    from hnp_pyro.data.tables import read_table
    from hnp_pyro.training import train

    if args.data.suffix == ".npz":
        pool = read_pool(args.data)
    else:
        pool = read_table(args.data, args.x.split(","), args.y.split(","), args.task, args.episode)
    passed = "out seed resume overwrite device steps ways shots batch learning_rate kl_weight z_samples w_samples"
    training = train(pool, args.variant, **{name: getattr(args, name) for name in passed.split()}).record.training
    print(f"Saved {args.out}: the weights of step {training['best_step']} of {training['steps_run']} validated best.")

"""Train a model on a table, a folder of images or a pool."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hnp_pyro.cli.data import add_table_arguments, read_data
from hnp_pyro.errors import InputError

if TYPE_CHECKING:
    from hnp_pyro.data.pool import Pool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a table (.csv, .parquet), a task/class/file folder or a pool (.npz)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to save the model in")
    parser.add_argument("--variant", default="default", help="default, paper, or the name of a baseline")
    parser.add_argument(
        "--option", action="append", default=[], metavar="NAME=VALUE", help="an option of the variant, such as z=false"
    )
    parser.add_argument("--task-weights", metavar="a=2,b=1", help="each task's share of the loss (default: 1)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resume", action="store_true", help="continue an interrupted run")
    parser.add_argument("--overwrite", action="store_true", help="replace what is in DIR")
    parser.add_argument("--backbone", metavar="NAME", help="for images, as in hnp embed")
    add_table_arguments(parser, "tables")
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
    options = _assignments(args.option, "--option")
    weights = _assignments(args.task_weights.split(","), "--task-weights") if args.task_weights else None
    if weights and (odd := [name for name, weight in weights.items() if not isinstance(weight, int | float)]):
        raise InputError(f"The weight of task {odd[0]!r} must be a number, as in --task-weights a=2,b=0.5.")

    from hnp_pyro.storage import CHECKPOINT, check_destination
    from hnp_pyro.training import train
    from hnp_pyro.variants import check_options, find_variant

    # Reading can take long, so what can be refused without the data is refused first.
    check_options(find_variant(args.variant), options)
    check_destination(args.out, args.overwrite or (args.out / CHECKPOINT).exists())
    pool, is_first_process = read_data(args.data, args), os.environ.get("RANK", "0") == "0"
    if is_first_process:
        print(_describe(pool, args.kind is not None), file=sys.stderr)
    passed = "out seed resume overwrite device steps ways shots batch learning_rate kl_weight z_samples w_samples"
    keywords = {name: getattr(args, name) for name in passed.split()}
    training = train(pool, args.variant, options=options, task_weights=weights, **keywords).record.training
    if is_first_process:
        best, steps = training["best_step"], training["steps_run"]
        print(f"Saved {args.out}: the weights of step {best} of {steps} validated best.")


def _assignments(items: Iterable[str], flag: str) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is JSON, or else a bare word."""
    values = {}
    for item in items:
        name, _, text = (part.strip() for part in item.partition("="))
        if not name or not text:
            raise InputError(f"{flag} takes NAME=VALUE, not {item!r}.")
        try:
            # Python's False must not become the text "False", which is true.
            values[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            values[name] = text
    return values


def _describe(pool: "Pool", kind_was_given: bool) -> str:
    size = f"{len(pool):,} rows, {pool.x.shape[1]:,} input(s), {len(set(pool.task.tolist())):,} task(s)"
    if pool.kind == "classification":
        return f"Classification: {size}, {len(set(pool.y.tolist())):,} classes."
    is_whole = "columns" in pool.source and not kind_was_given and (pool.y % 1 == 0).all()
    return f"Regression: {size}." + " The targets are whole numbers; for classes, pass --kind classification." * bool(
        is_whole
    )

"""Score a model on held-out episodes."""

import argparse
from pathlib import Path

from hnp_pyro.cli.data import add_table_arguments, read_data
from hnp_pyro.files import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="DIR")
    parser.add_argument("data", type=Path, help="a table, a folder of images or a pool, like the training data")
    parser.add_argument("--ways", type=int, help="classes an episode (default: as trained, or 5)")
    parser.add_argument("--shots", type=int, help="context rows (default: as trained, or 1 a class, or 5 a task)")
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--split", choices=["train", "val", "test", "all"], help="default: test, if there is one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page that adds the simple controls")
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE.json", help="print the report's numbers, or write them to a file"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the report's files; never an input")
    add_table_arguments(
        parser, "tables (default: the columns that the model was trained on)", ("window", "kind", "categories")
    )


def run(args: argparse.Namespace) -> None:
    json_file = None if args.json in (None, "-") else Path(args.json)
    for path in filter(None, [args.report, json_file]):
        check_output(path, args.overwrite, [args.data])

    from hnp_pyro.evaluation import evaluate
    from hnp_pyro.storage import load

    model = load(args.model, device=args.device)
    pool = read_data(args.data, args, model)
    keywords = {name: getattr(args, name) for name in ("ways", "shots", "episodes", "split", "seed")}
    if not (args.report or args.json):
        print(evaluate(model, pool, **keywords))
        return
    from hnp_pyro.reporting import report

    found = report(model, pool, args.report, json=json_file, overwrite=args.overwrite, **keywords)
    print(found.json() if args.json == "-" else found)

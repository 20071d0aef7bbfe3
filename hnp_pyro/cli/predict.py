"""Predict from a few labelled rows or images, with a trained model or the untrained prior."""

import argparse
from pathlib import Path

from hnp_pyro.cli.data import add_table_arguments, is_table, table_keywords
from hnp_pyro.errors import InputError
from hnp_pyro.files import check_output

PICTURES = (".png", ".pdf", ".svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, nargs="?", metavar="DIR", help="leave it out to use the untrained prior")
    parser.add_argument("--context", type=Path, required=True, help="labelled examples: a table, a folder or a pool")
    parser.add_argument("--query", type=Path, help="what to predict (default: the context's empty target cells)")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add_argument(
        "--plot", nargs="?", const="", metavar="FILE.png", help="draw each task's band (default: beside --out)"
    )
    parser.add_argument("--every", metavar="STEP", help="also fill the times that a series skips, such as every 30min")
    parser.add_argument("--level", type=float, default=0.95, help="of the interval (default: 0.95)")
    parser.add_argument("--backbone", metavar="NAME", help="for images, when there is no DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace the output files; never an input")
    classes = parser.add_argument_group("classification")
    classes.add_argument("--use-queries", action="store_true", help="also learn from the queries, as unlabelled rows")
    classes.add_argument("--novelty", action="store_true", help="add a score of how unlike every class a query is")
    classes.add_argument(
        "--abstain",
        type=float,
        metavar="RATE",
        help="give the most novel no label, at a cost of this share of known rows, such as 0.05",
    )
    add_table_arguments(parser, "tables (default: the columns that the model was trained on)", ("split-column",))


def run(args: argparse.Namespace) -> None:
    plot = None if args.plot is None else Path(args.plot or args.out.with_suffix(".png"))
    check_files(args, plot)

    from hnp_pyro.data.table_files import write_csv
    from hnp_pyro.predicting import predict_images, predict_table
    from hnp_pyro.storage import load

    model = None if args.model is None else load(args.model, device=args.device)
    options = {"use_queries": args.use_queries, "novelty": args.novelty, "abstain": args.abstain}
    if is_table(args.context):
        options |= table_keywords(args) | {"overwrite": args.overwrite}
        frame = predict_table(model, args.context, args.query, every=args.every, level=args.level, plot=plot, **options)
    else:
        frame = predict_images(model, args.context, args.query, backbone=args.backbone, device=args.device, **options)
    write_csv(frame, args.out)
    predicted, picture = frame.iloc[:, -1].count(), f" and {plot}" if plot else ""
    print(f"Saved {args.out}{picture}: {predicted:,} predictions{'' if model else ' from the untrained prior'}.")


def check_files(args: argparse.Namespace, plot: Path | None) -> None:
    inputs = [path for path in (args.context, args.query) if path is not None]
    for path in inputs:
        if not path.exists():
            raise InputError(f"{path} does not exist: check the path.")
    if len(set(map(is_table, inputs))) > 1:
        raise InputError("One of --context and --query is a table and the other is not: give both in the same form.")
    if is_table(args.context) and args.backbone:
        raise InputError("--backbone is for images: leave it out for a table.")
    if not is_table(args.context) and args.query is None:
        raise InputError("Images and pools have no empty cells: say which rows you mean with --query.")
    if not is_table(args.context) and (plot or args.every or table_keywords(args)):
        raise InputError(
            f"--{next(iter(table_keywords(args)), 'plot' if plot else 'every')} is for tables: leave it out."
        )
    for path, suffixes in (args.out, (".csv", ".txt", "")), (plot, PICTURES):
        if path is not None:
            check_output(path, args.overwrite, inputs)
            if path.suffix.lower() not in suffixes:
                raise InputError(f"{path} has the wrong ending for what would be written: name it {suffixes[0]}.")

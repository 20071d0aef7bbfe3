"""Choose the rows or images whose labels would help all tasks most."""

import argparse
from pathlib import Path

from hnp_pyro.cli.data import add_table_arguments, is_table, table_keywords
from hnp_pyro.cli.predict import check_files
from hnp_pyro.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, nargs="?", metavar="DIR", help="leave it out to use the untrained prior")
    parser.add_argument("--context", type=Path, required=True, help="what is labelled so far: a table, folder or pool")
    parser.add_argument("--query", type=Path, help="the candidates (default: the context's rows with an empty target)")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add_argument("-n", type=int, default=10, help="how many to choose (default: 10)")
    parser.add_argument("--every", metavar="STEP", help="also consider the times that a series skips, such as 30min")
    parser.add_argument("--backbone", metavar="NAME", help="for images, when there is no DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace the output file; never an input")
    add_table_arguments(parser, "tables (default: the columns that the model was trained on)", ("split-column",))


def run(args: argparse.Namespace) -> None:
    check_files(args, plot=None)
    if args.n < 1:
        raise InputError(f"-n must be at least 1, not {args.n}.")

    from hnp_pyro.data.table_files import write_csv
    from hnp_pyro.storage import load
    from hnp_pyro.suggesting import suggest_images, suggest_table

    model = None if args.model is None else load(args.model, device=args.device)
    if is_table(args.context):
        frame = suggest_table(model, args.context, args.query, n=args.n, every=args.every, **table_keywords(args))
    else:
        frame = suggest_images(model, args.context, args.query, n=args.n, backbone=args.backbone, device=args.device)
    write_csv(frame, args.out)
    print(f"Saved {args.out}: {len(frame):,} to label next, best first.")

"""Run one of the paper's experiments, and write its table or figure."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="table1 to table8, figure4 or figure5")
    parser.add_argument("data", nargs="?", type=Path, help="a pool or a folder of images; none for the GP benchmark")
    parser.add_argument("--out", type=Path, default="results", metavar="DIR", help="run again to resume (%(default)s)")
    parser.add_argument("--preset", help="office-home or domainnet: the paper's class split, backbone and figures")
    parser.add_argument("--quick", action="store_true", help="a trial: --budget 0.02 --episodes 20")
    parser.add_argument("--budget", type=float, metavar="SHARE", help="of each variant's training steps (default: 1)")
    parser.add_argument("--episodes", type=int, metavar="N", help="test episodes (default: 600)")
    parser.add_argument("--each-column", action="store_true", help="train for each ways and shots, as the paper does")
    parser.add_argument("--only", metavar="VARIANTS", help="run just these variants' rows, such as cnp,paper")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    from hnp_pyro.reproduction.run import reproduce

    passed = "out preset quick budget episodes each_column seed device"
    only = None if args.only is None else [name.strip() for name in args.only.split(",")]
    results = reproduce(args.name, args.data, only=only, **{name: getattr(args, name) for name in passed.split()})
    print(f"{results}\nWrote {', '.join(map(str, results.files))}.")

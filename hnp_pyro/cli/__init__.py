"""The `hnp` command. Subcommands import torch only once they run, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence

from hnp_pyro.cli import embed, evaluate, predict, reproduce, suggest, train
from hnp_pyro.errors import DivergedError, InputError

COMMANDS = (embed, train, evaluate, predict, suggest, reproduce)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hnp", description="Few-shot prediction for related tasks, with uncertainty.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        if not 0 <= getattr(args, "seed", 0) < 2**63:
            raise InputError(f"--seed must be a whole number from 0 to 2**63 - 1, not {args.seed}.")
        args.run(args)
    except (InputError, DivergedError, OSError) as error:
        print("hnp: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"hnp: error: Out of memory ({error}): use fewer rows, shots or episodes a step.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("hnp: interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return 130
    return 0

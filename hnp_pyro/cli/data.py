"""The flags that name a table's columns, and reading whichever kind of data a command is given."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hnp_pyro.errors import InputError

if TYPE_CHECKING:
    from hnp_pyro.contract import Model
    from hnp_pyro.data.pool import Pool

TABLE_FLAGS: dict[str, dict[str, Any]] = {
    "x": {"metavar": "COLS", "help": "input columns, separated by commas; * matches any text, as in 'pixel_*'"},
    "y": {"metavar": "COLS", "help": "target columns: numbers for regression, or one column of labels"},
    "task": {"metavar": "COL", "help": "the column that says which source a row is from"},
    "episode": {"metavar": "COL", "help": "rows that share it come from one draw of the functions"},
    "split-column": {"metavar": "COL", "help": "train, val or test for each row (default: a column named split)"},
    "window": {"metavar": "LENGTH", "help": "work on stretches of time this long, such as 24h"},
    "kind": {"choices": ["regression", "classification"], "help": "needed when whole numbers could be either"},
    "categories": {"metavar": "COLS", "help": "inputs that are categories though they look like numbers"},
    "missing": {"action": "append", "metavar": "CODE", "help": "a code for an empty cell, such as -200; repeatable"},
    "encoding": {"metavar": "NAME", "help": "of a CSV file, such as cp1252 or utf-16 (default: UTF-8)"},
}


def add_table_arguments(parser: argparse.ArgumentParser, title: str, leave_out: tuple[str, ...] = ()) -> None:
    group = parser.add_argument_group(title)
    for flag, keywords in TABLE_FLAGS.items():
        if flag not in leave_out:
            group.add_argument(f"--{flag}", **keywords)


def table_keywords(args: argparse.Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {
        flag.removesuffix("-column"): getattr(args, flag.replace("-", "_"), None) for flag in TABLE_FLAGS
    }
    for role in "x", "y", "categories":
        given[role] = given[role] and [name.strip() for name in given[role].split(",") if name.strip()]
    return {role: value for role, value in given.items() if value}


def is_table(path: Path) -> bool:
    if path.is_file() and path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz")):
        raise InputError(f"{path} is an archive: unpack it first.")
    return path.suffix.lower() in (".parquet", ".pq") or not (path.is_dir() or path.suffix.lower() == ".npz")


def read_data(path: Path, args: argparse.Namespace, model: "Model | None" = None) -> "Pool":
    """A pool, a table or a folder of images, read as the model's training data was if there is a model."""
    if not path.exists():
        raise InputError(f"{path} does not exist: check the path.")
    if getattr(args, "backbone", None) and not path.is_dir():
        raise InputError(f"{path} is not a folder of images, so it takes no --backbone: leave that out.")
    if is_table(path):
        from hnp_pyro.data.tables import read_table

        return read_table(path, **table_keywords(args), model=model)
    if given := table_keywords(args):
        raise InputError(f"{path} is not a table, so it takes no --{next(iter(given))}: leave that out.")
    if path.is_dir():
        from hnp_pyro.images import embed

        backbone = getattr(args, "backbone", None) if model is None else backbone_of(model)
        return embed(path, backbone=backbone, device=args.device)
    from hnp_pyro.data.pool import read_pool

    return read_pool(path)


def backbone_of(model: "Model") -> str:
    if "backbone" not in model.record.source:
        raise InputError("This model was not trained on images, so it has no backbone: give it a table or a pool.")
    return model.record.source["backbone"]

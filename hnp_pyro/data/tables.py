"""Reading a table into a pool."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from hnp_pyro.data.pool import Pool
from hnp_pyro.errors import InputError


def read_table(
    path: str | Path, x: Sequence[str], y: Sequence[str], task: str | None = None, episode: str | None = None
) -> Pool:
    """Regression rows from a CSV file."""
    frame = pd.read_csv(path, dtype={name: str for name in (task, episode) if name})
    for name in (*x, *y, task, episode):
        if name is not None and name not in frame:
            raise InputError(f"{path} has no column {name!r}; it has {', '.join(frame.columns)}.")
    columns = {"x": list(x), "y": list(y), "task": task, "episode": episode}
    named = {role: frame[name] for role, name in columns.items() if name}
    return Pool(**named, source={"columns": columns})

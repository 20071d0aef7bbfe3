"""The rows that episodes are drawn from, and their `.npz` file."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from hnp_pyro.contract import Kind
from hnp_pyro.data.arrays import as_matrix, as_names
from hnp_pyro.data.landmarks import find_landmarks
from hnp_pyro.errors import InputError
from hnp_pyro.files import atomic_write, check_output

POOL_FORMAT = 1
SPLITS = ("train", "val", "test")
COLUMNS = ("x", "y", "task", "split", "episode")
ONLY_TASK = ""  # the name of the task when none is given
MAX_OUTPUTS = 256


class Pool:
    """Rows of features `x`, each with a class `label` or with regression targets `y`.

    For regression, rows with the same `episode` come from one draw of the tasks' functions. With a `window` instead,
    the first column of x is time and an episode is a stretch of that length. With neither, episodes are random rows.
    `source` is JSON that a model trained on the pool remembers, such as the backbone or the column names.
    """

    def __init__(
        self,
        x: Any,
        *,
        label: Any = None,
        y: Any = None,
        task: Any = None,
        split: Any = None,
        episode: Any = None,
        window: float | None = None,
        source: dict[str, Any] | None = None,
    ) -> None:
        if (label is None) == (y is None):
            raise InputError("Give either label= for classification or y= for regression.")
        self.kind: Kind = "classification" if y is None else "regression"
        self.x = as_matrix(x, "x")
        rows = len(self.x)
        if rows == 0:
            raise InputError("The data has no rows.")
        self.y = as_names(label, rows, "label") if y is None else as_targets(y, rows)
        self.task = as_names(ONLY_TASK if task is None else task, rows, "task")
        self.split = None if split is None else as_names(split, rows, "split")
        self.episode = None if episode is None else as_names(episode, rows, "episode")
        self.window = window.item() if isinstance(window, np.number) else window
        self.source = dict(source or {})
        if self.split is not None and (odd := np.setdiff1d(self.split, SPLITS)).size:
            raise InputError(f"split holds {str(odd[0])!r}; it may only hold train, val and test.")
        if y is None and (episode is not None or window is not None):
            raise InputError("Episodes and windows are for regression; leave them out for classification.")
        if window is not None and (episode is not None or not 0 < window < np.inf):
            raise InputError("The window must be a positive length, and cannot be combined with an episode column.")

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> "Pool":
        part = copy.copy(self)
        for name in COLUMNS:
            if (column := getattr(self, name)) is not None:
                setattr(part, name, column[rows])
        return part

    def join(self, other: "Pool") -> "Pool":
        """The rows of two parts of one pool."""
        whole = copy.copy(self)
        for name in COLUMNS:
            if (column := getattr(self, name)) is not None:
                setattr(whole, name, np.concatenate([column, getattr(other, name)]))
        return whole

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.window).encode())
        for column in (self.x, self.y, self.task, self.split, self.episode):
            digest.update(b"-" if column is None else np.ascontiguousarray(column).view(np.uint8).data)
        return digest.hexdigest()

    def landmarks(self) -> dict[str, Any]:
        """JSON by which to know these rows in other data."""
        return find_landmarks(self)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        check_output(Path(path), overwrite)
        targets = "label" if self.kind == "classification" else "y"
        optional = {"task": self.task, "split": self.split, "episode": self.episode, "window": self.window}
        # Damage to a zip's directory can hide its last entries. With the features last, that cannot pass unnoticed.
        columns = optional | {"source": json.dumps(self.source), targets: self.y, "features": self.x}
        arrays: dict[str, Any] = {name: value for name, value in columns.items() if value is not None}
        with atomic_write(path) as file:
            np.savez(file, format_version=POOL_FORMAT, **arrays)


def as_targets(y: Any, rows: int) -> np.ndarray:
    targets = as_matrix(y, "y").astype(np.float64, copy=False)
    if len(targets) != rows:
        raise InputError(f"y has {len(targets)} rows but x has {rows}.")
    if targets.shape[1] > MAX_OUTPUTS:
        raise InputError(f"y has {targets.shape[1]:,} columns; the limit is {MAX_OUTPUTS}.")
    return targets


def read_pool(path: str | Path) -> Pool:
    """Read an `.npz` pool. Pickled arrays are refused, so reading runs no code."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        version, source = int(arrays.get("format_version", 1)), dict(json.loads(str(arrays.get("source", "{}"))))
        window = float(arrays["window"]) if "window" in arrays else None
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except Exception as error:  # a damaged archive fails in zipfile, any of its codecs or numpy, each in its own way
        raise InputError(
            f"{path} is not a readable pool ({error}): copy it again, or write it with numpy.savez and text as str."
        ) from error
    if version > POOL_FORMAT:
        raise InputError(f"{path} has pool format {version}, newer than this release reads: upgrade hnp_pyro.")
    if "features" not in arrays or not {"label", "y"} & set(arrays):
        raise InputError(f"{path} holds {', '.join(arrays) or 'nothing'}; a pool needs features, and label or y.")
    columns = {name: arrays.get(name) for name in ("label", "y", "task", "split", "episode")}
    return Pool(arrays["features"], **columns, window=window, source=source)

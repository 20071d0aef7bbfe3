"""Writing a file so that nothing is lost by accident, and readers see all of it or none of it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from hnp_pyro.errors import InputError


def check_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """An input is never replaced, under any of its names. Another file is, only when asked."""
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input, and writing there would destroy it: choose another name.")
    if not path.is_file():
        raise InputError(f"{path} is not a plain file: name a file to write.")
    if not overwrite:
        raise InputError(f"{path} already exists: choose another name, or pass --overwrite (overwrite=True in Python).")


@contextmanager
def atomic_write(path: str | Path) -> Iterator[IO[bytes]]:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

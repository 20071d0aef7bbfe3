"""Embedding a folder of images in chunks, which are shared between processes and kept until the pool is saved."""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from tqdm import tqdm

from hnp_pyro.data.pool import ONLY_TASK, Pool
from hnp_pyro.devices import choose_device, from_every_process, join_processes
from hnp_pyro.errors import InputError
from hnp_pyro.files import atomic_write, check_output
from hnp_pyro.images.backbones import Backbone, full_name, load_backbone
from hnp_pyro.images.tree import list_labelled, list_queries

CHUNK = 256  # images: the most work that an interruption loses, in each process
CPU_BATCH, GPU_BATCH = 8, 64

Chunk = dict[str, np.ndarray]  # `is_readable` for each file, and `x` for those that are
logger = logging.getLogger(__name__)


class Queries(NamedTuple):
    x: np.ndarray
    task: np.ndarray
    path: np.ndarray  # from the folder, with forward slashes


def embed(
    folder: str | Path,
    *,
    backbone: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> Pool:
    """The pool of a `task/class/file` tree. Unreadable files are named and left out.

    With `out`, the pool is saved there, and the same call picks up where an interrupted one stopped.
    """
    root, name, chosen_device = Path(folder), full_name(backbone), choose_device(device)
    rank, _ = join_processes(chosen_device)
    parts = None if out is None else _parts_folder(Path(out), overwrite)
    listing = list_labelled(root, ONLY_TASK)
    try:
        x, kept = _embed_files(root, listing.path, name, chosen_device, progress, parts)
    except KeyboardInterrupt as interrupt:
        if parts:
            interrupt.add_note("Run the same command again to continue.")
        raise
    task, label, split = (None if column is None else column[kept] for column in listing[1:])
    pool = Pool(x, label=label, task=task, split=split, source={"backbone": name})
    if out and rank == 0:
        pool.save(out, overwrite=overwrite)
    from_every_process(None)  # no process goes on before the pool is saved
    if parts:
        shutil.rmtree(parts, ignore_errors=True)
    return pool


def embed_queries(
    folder: str | Path,
    *,
    backbone: str | None,
    tasks: Sequence[str],
    device: str | torch.device | None = None,
    progress: bool = True,
) -> Queries:
    """Images to predict for a context with these `tasks`: `task/file`, `task/anything/file`, or any for one task."""
    listing = list_queries(Path(folder), [str(task) for task in tasks])
    x, kept = _embed_files(Path(folder), listing.path, full_name(backbone), choose_device(device), progress)
    return Queries(x, listing.task[kept], np.array(listing.path)[kept])


def _parts_folder(out: Path, overwrite: bool) -> Path:
    if out.suffix != ".npz" or out.is_dir():
        raise InputError(f"A pool is a file whose name ends in .npz, which {out} is not.")
    check_output(out, overwrite)
    return out.with_name(f".{out.name}.parts")


def _embed_files(
    root: Path, paths: list[str], name: str, device: torch.device, progress: bool, parts: Path | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The features of the readable files, and which those are. Batches are the same for any number of processes."""
    rank, processes = join_processes(device)
    backbone, x, filled, is_readable = load_backbone(name, device), None, 0, []
    with tqdm(total=len(paths), unit="image", disable=not progress or rank > 0, mininterval=0.5) as bar:
        for start in range(0, len(paths), CHUNK * processes):
            files = [root / path for path in paths[start + rank * CHUNK : start + (rank + 1) * CHUNK]]
            part = parts and parts / _fingerprint(name, files)
            chunk = _read_part(part) if part else None
            if chunk is None:
                chunk = _embed_chunk(backbone, files, bar)
                if part:
                    with atomic_write(part) as file:
                        file.write(safetensors.numpy.save(chunk))
            for each in from_every_process(chunk):
                is_readable += each["is_readable"].tolist()
                if rows := len(each["x"]):
                    x = np.empty((len(paths), each["x"].shape[1]), np.float16) if x is None else x
                    x[filled : filled + rows] = each["x"]
                    filled += rows
            bar.update(len(is_readable) - bar.n)
    if x is None:
        raise InputError(f"No image in {root} can be read, such as {paths[0]}: save them as JPEG or PNG.")
    for path in (path for path, is_kept in zip(paths, is_readable) if not is_kept and rank == 0):
        logger.warning("Left out %s: it is damaged, too large, or not an image that Pillow reads.", root / path)
    return x[:filled], np.array(is_readable)


def _embed_chunk(backbone: Backbone, files: list[Path], bar: tqdm) -> Chunk:
    def read(path: Path) -> torch.Tensor | None:
        try:
            return backbone.read(path)
        except MemoryError:
            raise
        except Exception:  # on a damaged file, each of Pillow's many decoders fails in its own way
            return None

    is_cpu, is_readable, rows = backbone.device.type == "cpu", [], []
    readers = ThreadPoolExecutor(torch.get_num_threads() if is_cpu else None)
    try:
        pictures = readers.map(read, files)
        while batch := list(islice(pictures, CPU_BATCH if is_cpu else GPU_BATCH)):
            is_readable += [picture is not None for picture in batch]
            if readable := [picture for picture in batch if picture is not None]:
                rows.append(backbone(readable))
            bar.update(len(batch))
    finally:
        readers.shutdown(cancel_futures=True)
    return {"x": np.concatenate(rows or [np.empty((0, 0), np.float16)]), "is_readable": np.array(is_readable, bool)}


def _fingerprint(backbone: str, files: list[Path]) -> str:
    """A kept chunk is used again only for the same backbone and unchanged files."""
    digest = hashlib.sha256(backbone.encode())
    for path in files:
        digest.update(os.fsencode(os.path.abspath(path)))
        with suppress(OSError):  # such as a broken link, which is reported as unreadable
            status = path.stat()
            digest.update(f":{status.st_size}:{status.st_mtime_ns}\n".encode())
    return digest.hexdigest()[:32]


def _read_part(part: Path) -> Chunk | None:
    with suppress(FileNotFoundError, safetensors.SafetensorError):
        return safetensors.numpy.load(part.read_bytes())
    return None

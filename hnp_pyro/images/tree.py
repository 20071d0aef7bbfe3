"""Finding the images under a folder, and reading each one's task and class from its path."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hnp_pyro.errors import InputError

# HEIC is listed so that, where Pillow cannot read it, such files are named instead of passed over.
SUFFIXES = tuple(f".{name}" for name in "avif bmp gif heic heif jfif jpeg jpg pgm png ppm tif tiff webp".split())  # noqa: SIM905
ARCHIVE_LITTER = ("__MACOSX", "@eaDir")
SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

Levels = tuple[str, ...]  # the folders between the root and a file


class Listing(NamedTuple):
    """An entry for each image, in the order of their paths."""

    path: list[str]  # from the root, with forward slashes
    task: np.ndarray
    label: np.ndarray | None = None
    split: np.ndarray | None = None


def list_labelled(root: Path, only_task: str) -> Listing:
    """A `task/class/file` tree, or `class/file` for `only_task`. Folders named train, val and test are the split."""
    found = _find_images(root)
    paths, counts = [path for files in found.values() for path in files], [len(files) for files in found.values()]
    children = Counter(levels[:-1] for levels in {each[: end + 1] for each in found for end in range(len(each))})
    # Office-31 has an `images` folder alone inside each task.
    rows = [
        [name for at, name in enumerate(each) if name.lower() != "images" or children[each[:at]] > 1] for each in found
    ]
    depth = Counter(map(len, rows)).most_common(1)[0][0]
    for row, files in zip(rows, found.values()):
        if len(row) != depth or not row:
            raise InputError(f"{root / files[0]} has no clear class: keep every image in FOLDER/task/class/.")
    *levels, label = (np.repeat(names, counts) for names in zip(*rows))
    split = None
    for at, names in enumerate(zip(*(row[:-1] for row in rows))):
        if {name.lower() for name in names} <= SPLIT_FOLDERS.keys():
            levels.pop(at)
            if len(set(names)) > 1:
                split = np.repeat([SPLIT_FOLDERS[name.lower()] for name in names], counts)
            break
    *wrappers, task = levels or [np.full(len(paths), only_task)]
    if any((names != names[0]).any() for names in wrappers):
        raise InputError(f"{root / paths[0]} is too deep: name the folder that directly holds the tasks' folders.")
    _check_spellings(rows)
    return Listing(paths, task, label, split)


def list_queries(root: Path, tasks: Sequence[str]) -> Listing:
    """A file's task is its folder at the first level that names any of `tasks`. A lone task needs no folder."""
    found, known = _find_images(root), {name.casefold(): name for name in tasks} | {name: name for name in tasks}
    level = min((at for each in found for at, name in enumerate(each) if name.casefold() in known), default=None)
    paths, names = [], []
    for levels, files in found.items():
        if level is not None and level < len(levels):
            name = known.get(levels[level]) or known.get(levels[level].casefold(), levels[level])
        elif len(tasks) == 1:
            name = tasks[0]
        else:
            raise InputError(f"{root / files[0]} has no task: put it in a folder named one of {', '.join(tasks[:20])}.")
        paths += files
        names += [name] * len(files)
    return Listing(paths, np.array(names))


def _check_spellings(rows: list[list[str]]) -> None:
    """`Mug` beside `mug` is two classes, but `Mug` in one task and `mug` in another is likely a slip."""
    places: dict[str, dict[str, set[Levels]]] = defaultdict(lambda: defaultdict(set))
    for *above, label in rows:
        places[label.casefold()][label].add(tuple(above))
    for spellings in places.values():
        if len(spellings) > 1 and not set.intersection(*spellings.values()):
            first, second = sorted(spellings)[:2]
            raise InputError(f"The classes {first!r} and {second!r} differ only in case: give their folders one name.")


def _find_images(root: Path) -> dict[Levels, list[str]]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder." + " Unpack it first." * (root.suffix in (".zip", ".tar", ".gz")))
    found: dict[Levels, list[str]] = {}
    for levels, names in _walk(root, (), ()):
        # macOS spells accents as two code points, and most other systems as one.
        spelling = tuple(unicodedata.normalize("NFC", level) for level in levels)
        found.setdefault(spelling, []).extend("/".join((*levels, name)) for name in names)
    if not found:
        raise InputError(f"{root} holds no images (.jpg, .png and the like): name a folder of task/class/file.")
    return found


def _walk(folder: Path, levels: Levels, above: tuple[Path, ...]) -> Iterator[tuple[Levels, list[str]]]:
    """Follows links, except those that lead back up."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as scan:
        entries = sorted((e.name, e.is_dir()) for e in scan if e.name[0] != "." and e.name not in ARCHIVE_LITTER)
    if files := [name for name, is_folder in entries if not is_folder and name.lower().endswith(SUFFIXES)]:
        yield levels, files
    for name in (name for name, is_folder in entries if is_folder):
        yield from _walk(folder / name, (*levels, name), (*above, real))

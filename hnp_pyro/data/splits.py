"""Which rows train a model and which stop its training. Test rows do neither."""

from typing import NamedTuple

import numpy as np

from hnp_pyro.data.arrays import check_several_classes
from hnp_pyro.data.pool import Pool
from hnp_pyro.errors import InputError

MIN_HELD_OUT_CLASSES, MIN_HELD_OUT_GROUPS = 5, 2
MANY_GROUPS = 6  # from which a table's tasks are a sample of a population, rather than the ones that matter


class Split(NamedTuple):
    train: Pool
    val: Pool
    held_out: str  # what the validation data is, in words

    @property
    def has_fixed_classes(self) -> bool:
        """Whether validation is on further rows of the training classes, rather than on other classes."""
        return self.train.kind == "classification" and bool(np.isin(np.unique(self.val.y), self.train.y).all())

    @property
    def has_new_groups(self) -> bool:
        """Whether one table's tasks are held out whole, so that the model is for tasks that it has not met."""
        is_one_table = self.train.kind == "regression" and self.train.episode is None and self.train.window is None
        return is_one_table and not np.isin(np.unique(self.val.task), self.train.task).any()


def split_pool(pool: Pool) -> Split:
    """Use the pool's own validation split, or carve one from its training rows, the same way every time."""
    if pool.split is not None:
        if not (pool.split == "train").any():
            raise InputError("No row has split 'train': mark some, or leave the split out.")
        train = pool.take(pool.split == "train")
        if (pool.split == "val").any():
            return Split(train, pool.take(pool.split == "val"), "the val split")
        pool = train
    is_val, held_out = _carve(pool, np.random.default_rng(0))
    if is_val.all() or not is_val.any():
        raise InputError(
            f"{len(pool):,} rows in {len(np.unique(pool.task)):,} task(s) are too few to both train and validate on: "
            "check the task column, add rows, or predict untrained."
        )
    return Split(pool.take(~is_val), pool.take(is_val), held_out)


def _carve(pool: Pool, rng: np.random.Generator) -> tuple[np.ndarray, str]:
    if pool.kind == "classification":
        classes = np.unique(pool.y)
        check_several_classes(classes)
        if len(classes) >= 2 * MIN_HELD_OUT_CLASSES:
            chosen = rng.permutation(classes)[: max(MIN_HELD_OUT_CLASSES, len(classes) // 5)]
            return np.isin(pool.y, chosen), f"{len(chosen)} held-out classes"
        cell = np.unique(pool.y, return_inverse=True)[1] * len(pool) + np.unique(pool.task, return_inverse=True)[1]
        return _some_of_each(cell, 0.3, rng), f"held-out rows, since {len(classes)} classes are too few to hold any out"
    if pool.window is not None:
        return pool.x[:, 0] > np.quantile(pool.x[:, 0], 0.85), "the latest 15% of the rows"
    if pool.episode is not None and len(episodes := np.unique(pool.episode)) > 1:
        chosen = rng.permutation(episodes)[: max(1, len(episodes) // 10)]
        return np.isin(pool.episode, chosen), f"{len(chosen)} held-out episodes"
    groups, sizes = np.unique(pool.task, return_counts=True)
    if pool.episode is None and len(usable := groups[sizes > 1]) >= MANY_GROUPS:
        chosen = rng.permutation(usable)[: max(MIN_HELD_OUT_GROUPS, len(usable) // 5)]
        return np.isin(pool.task, chosen), f"{len(chosen)} held-out groups"
    return _some_of_each(pool.task, 0.2, rng), "held-out rows"


def _some_of_each(group: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Both sides of a group get two rows or more, a context and a target, or else it all goes to training."""
    chosen = np.zeros(len(group), bool)
    for rows in group_rows(np.unique(group, return_inverse=True)[1]):
        if len(rows) >= 4:
            chosen[rng.permutation(rows)[: max(2, round(share * len(rows)))]] = True
    return chosen


def group_rows(codes: np.ndarray, groups: int = 0) -> list[np.ndarray]:
    """For each code from 0 up, the rows that have it."""
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes, minlength=groups).cumsum()[:-1])

"""From users' units to the model's and back, for regression: x is standardised, and so is each task's y."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hnp_pyro.data.pool import Pool
from hnp_pyro.episode import UNKNOWN_TASK
from hnp_pyro.errors import InputError

MIN_EPISODES = 5  # a task seen in fewer has no character of its own to learn
SERIES_ROWS = 4  # with which a task's own spread in a series counts as much as the usual one
FAR, NARROW = 8.0, 0.02  # in standard deviations: rows further out, or closer together, are in other units


def known_tasks(pool: Pool) -> tuple[str, ...]:
    names, task = np.unique(pool.task, return_inverse=True)
    if pool.episode is not None:
        episodes, episode = np.unique(pool.episode, return_inverse=True)
        appearances = np.bincount(np.unique(episode * len(names) + task) % len(names))
        names = names[appearances >= min(MIN_EPISODES, len(episodes))]
    return tuple(names.tolist())


def task_tokens(known: Sequence[str], names: Sequence[str] | np.ndarray) -> Tensor:
    place = {name: index for index, name in enumerate(known, 1)}
    return torch.tensor([place.get(name, UNKNOWN_TASK) for name in names])


def group_means(values: Tensor, group: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Means [groups, columns], zero for an empty group, and row counts [groups, 1]."""
    count = torch.bincount(group, minlength=groups)[:, None]
    return values.new_zeros(groups, values.shape[1]).index_add_(0, group, values) / count.clamp_min(1), count


def _group_moments(values: Tensor, group: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    mean, count = group_means(values, group, groups)
    spread = group_means((values - mean[group]).square(), group, groups)[0].sqrt()
    return mean, spread * (spread > 1e-12 * mean.abs()), count


def column_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and deviation. A constant column gets its own size as its deviation, or else 1."""
    spread, mean = torch.std_mean(values, 0, correction=0)
    return mean, spread.where(spread > 1e-12 * mean.abs(), mean.abs().where(mean != 0, 1))


class TargetUnits(NamedTuple):
    """y = offset + scale * scaled y, both [M, O]."""

    offset: Tensor
    scale: Tensor


class RegressionScaler(nn.Module):
    x_mean: Tensor
    x_scale: Tensor
    y_offset: Tensor
    y_scale: Tensor
    tasks_share_units: Tensor
    y_dtype = torch.float32

    def __init__(self, inputs: int, outputs: int, tasks: int, window: float | None) -> None:
        super().__init__()
        self.config: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "tasks": tasks, "window": window}
        self.inputs, self.width, self.window = inputs, inputs, window
        for name in ("x_mean", "x_scale"):
            self.register_buffer(name, torch.ones(inputs, dtype=torch.float64))
        for name in ("y_offset", "y_scale"):
            self.register_buffer(name, torch.ones(tasks + 1, outputs, dtype=torch.float64))
        self.register_buffer("tasks_share_units", torch.ones(outputs, dtype=torch.bool))

    @classmethod
    def fit(cls, pool: Pool, tasks: Sequence[str]) -> "RegressionScaler":
        self = cls(pool.x.shape[1], pool.y.shape[1], len(tasks), pool.window)
        self.x_mean, self.x_scale = column_moments(torch.tensor(pool.x, dtype=torch.float64))
        if pool.window is not None:  # time is measured from the start of a window
            self.x_mean[0], self.x_scale[0] = pool.window / 2, pool.window / 12**0.5
        names, task = np.unique(pool.task, return_inverse=True)
        y = torch.tensor(pool.y)
        self.y_offset[:], self.y_scale[:] = column_moments(y)
        mean, spread, count = _group_moments(y, torch.from_numpy(task), len(names))
        is_measured = (spread > 0) & (count >= 3)
        smallest = spread.where(is_measured, torch.inf).quantile(0.1, dim=0, interpolation="lower")
        self.tasks_share_units = smallest > self.y_scale[UNKNOWN_TASK] / 8
        tokens = task_tokens(tasks, names)
        is_known = tokens != UNKNOWN_TASK
        self.y_offset[tokens[is_known]] = mean[is_known]
        self.y_scale[tokens[is_known]] = spread.where(is_measured, self.y_scale[UNKNOWN_TASK])[is_known]
        return self

    def units(self, names: np.ndarray, tokens: Tensor, x: Tensor, y: Tensor, task: Tensor) -> TargetUnits:
        """The units of the named tasks. A task in other units gets them from its rows among x, y and task."""
        offset, scale = self.y_offset[tokens], self.y_scale[tokens]
        mean, spread, count = _group_moments(y, task, len(names))
        is_far = (count > 0) & (((mean - offset).square() + spread.square()).sqrt() > FAR * scale)
        # A few targets can be close by chance, and any number can if their inputs are close.
        is_chance = (spread / (5 * NARROW * scale)) ** (count - 1) > 1e-6
        is_spread_out = _group_moments(self(x), task, len(names))[1].amax(1, keepdim=True) > 0.2
        is_narrow = (spread > 0) & (spread < NARROW * scale) & ~is_chance & is_spread_out
        is_foreign = is_far | (tokens == UNKNOWN_TASK)[:, None] & (is_narrow | ~self.tasks_share_units)
        if (hopeless := (is_foreign & (spread == 0)).any(1)).any():
            raise InputError(
                f"Task {str(names[int(hopeless.int().argmax())])!r} is new to the model or in new units, which "
                "cannot be taken from the other tasks: give it at least two context rows with different targets."
            )
        # A few rows understate the spread of a function.
        own_scale = spread * ((count + 2) / (count - 1).clamp_min(1)).sqrt()
        return TargetUnits(mean.where(is_foreign, offset), own_scale.where(is_foreign, scale))

    def series_units(self, names: np.ndarray, tokens: Tensor, x: Tensor, y: Tensor, task: Tensor) -> TargetUnits:
        """The same, from a whole series, for every window of it."""
        return self.units(names, tokens, x, y, task)

    def usual(self, tokens: Tensor) -> TargetUnits:
        """The mean and deviation of these tasks' scaled y, in the training data."""
        return TargetUnits(torch.zeros_like(self.y_offset[tokens]), torch.ones_like(self.y_scale[tokens]))

    def forward(self, x: Tensor, units: TargetUnits | None = None) -> Tensor:
        return ((x - self.x_mean) / self.x_scale).float()


class InputScaler(RegressionScaler):
    """For a model that finds y's units itself: it is given y as it is, and may look the training units up."""

    y_dtype = torch.float64

    def units(self, names: np.ndarray, tokens: Tensor, x: Tensor, y: Tensor, task: Tensor) -> TargetUnits:
        return TargetUnits(torch.zeros_like(self.y_offset[tokens]), torch.ones_like(self.y_scale[tokens]))

    def series_units(self, names: np.ndarray, tokens: Tensor, x: Tensor, y: Tensor, task: Tensor) -> TargetUnits:
        """A window may hold none of a task's rows, so a task that is new, or in new units, is given the usual ones."""
        usual = self.usual(tokens)
        centre, spread, count = usual.offset.clone(), usual.scale.clone(), torch.bincount(task, minlength=len(names))
        for slot, rows in enumerate(y[task.argsort(stable=True)].split(count.tolist())):
            if len(rows):
                centre[slot] = rows.median(0).values
                spread[slot] = (rows - centre[slot]).abs().kthvalue(math.ceil(0.68 * len(rows)), 0).values
        ratio = (spread / usual.scale).where(spread > 0, 1)
        is_foreign = ((centre - usual.offset).abs() > FAR * usual.scale) | (ratio > FAR) | (ratio < NARROW)
        is_foreign |= (tokens == UNKNOWN_TASK)[:, None]
        scale = ratio ** (count**2 / (count**2 + SERIES_ROWS**2))[:, None]
        return TargetUnits((centre - scale * usual.offset) * is_foreign, scale.where(is_foreign, 1))

    def usual(self, tokens: Tensor) -> TargetUnits:
        return TargetUnits(self.y_offset[tokens], self.y_scale[tokens])

    def become(self, fitted: RegressionScaler) -> "InputScaler":
        """In place, since parts hold this object."""
        self.load_state_dict(fitted.state_dict())
        self.config, self.window = fitted.config, fitted.window
        return self

"""From a pool to the episodes that `model` and `guide` take."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.contract import Model, Settings
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.sampler import PADDING, Draw, NewGroupSampler, make_sampler
from hnp_pyro.data.scaling import task_tokens
from hnp_pyro.data.splits import Split, split_pool
from hnp_pyro.episode import UNKNOWN_TASK, Episode, Points
from hnp_pyro.errors import InputError


class Batches:
    """Draws scaled episodes from a pool. `hold_out` is as in `SphereScaler.scale_pool`."""

    def __init__(
        self,
        model: Model,
        pool: Pool,
        settings: Settings,
        hold_out: str | None = None,
        task_weights: Mapping[str, float] | None = None,
        sampler: NewGroupSampler | None = None,
    ) -> None:
        self.sampler, self.batch = sampler or make_sampler(pool, settings), settings.batch
        self.scaler, self.device, names = model.scaler, model.device, self.sampler.tasks
        self.tokens = task_tokens(model.spec.tasks, names).to(self.device)
        self.weights = self._tensor(_weights_of(names, task_weights)) if task_weights else None
        if pool.kind == "classification":
            self.x = self.scaler.scale_pool(pool, model.spec.tasks, hold_out)
        else:
            task = self._tensor(np.searchsorted(names, pool.task))
            self.x, y = self._tensor(pool.x).double(), self._tensor(pool.y)
            units = self.scaler.units(names, self.tokens, self.x, y, task)
            self.y = ((y - units.offset[task]) / units.scale[task]).to(self.scaler.y_dtype)

    @classmethod
    def for_training(
        cls, model: Model, split: Split, settings: Settings, task_weights: Mapping[str, float] | None = None
    ) -> "Batches":
        if task_weights and split.has_new_groups:
            held_out = set(split.val.task.tolist())
            task_weights = {name: weight for name, weight in task_weights.items() if str(name) not in held_out}
        return cls(model, split.train, settings, "rows" if split.has_fixed_classes else "classes", task_weights)

    def draw(self, rng: np.random.Generator) -> Episode:
        draw = self.sampler.draw(self.batch, rng)
        task = self._tensor(draw.task)
        tokens = self.tokens[task].where(self._tensor(draw.is_named)[:, None], UNKNOWN_TASK)
        context = self._points(draw, draw.context, draw.context_class, tokens)
        target = self._points(draw, draw.target, draw.target_class, tokens)
        return Episode(context, target, 1.0 if self.weights is None else self.weights[task])

    def _points(self, draw: Draw, rows: np.ndarray, classes: np.ndarray, tokens: Tensor) -> Points:
        index = self._tensor(rows)
        mask, x = index != PADDING, self.x.index_select(0, index.clamp_min(0).flatten()).unflatten(0, rows.shape)
        if draw.ways:
            x, y = x.float(), functional.one_hot(self._tensor(classes), draw.ways).float()
        else:
            if draw.origin is not None:
                x[..., 0] -= self._tensor(draw.origin)[..., None]
            x, y = self.scaler(x), self.y[index]
        return Points(x.mul_(mask[..., None]), y.mul_(mask[..., None]), mask, tokens)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array)).to(self.device, non_blocking=True)


def _weights_of(names: np.ndarray, task_weights: Mapping[str, float]) -> np.ndarray:
    weights = {str(name): weight for name, weight in task_weights.items()}
    for name, weight in weights.items():
        if name not in names:
            raise InputError(f"There is a weight for task {name!r}, but the tasks are {', '.join(names[:20])}.")
        if not 0 < weight < np.inf:
            raise InputError(f"The weight of task {name!r} must be a positive number, not {weight}.")
    return np.array([weights.get(name, 1.0) for name in names], np.float32)


def episodes(model: Model, pool: Pool, *, seed: int = 0, **settings: Any) -> Iterator[Episode]:
    """An endless stream of training episodes, for a loop of your own. Keywords override the model's `Settings`."""
    batches = Batches.for_training(model, split_pool(pool), replace(model.settings, **settings))
    return (batches.draw(np.random.default_rng([seed, step])) for step in count())

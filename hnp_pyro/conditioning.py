"""A model given a user's context rows: flat rows in users' units go in and come out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.contract import Model, Predictor
from hnp_pyro.data.scaling import task_tokens
from hnp_pyro.episode import Points
from hnp_pyro.errors import InputError

MAX_CLASSES = 2000
MAX_DISTANCE = 1000  # of a regression context from the training inputs, in their standard deviations
CHUNK = 2048  # padded query rows in memory at once

# (predictor, scaled inputs [1, M, N, D], each slot's row [M, N], the tasks' units) -> values [M, N, ...]
Summary = Callable[[Predictor, Tensor, Tensor, Any], Tensor]


def _padded_rows(task: np.ndarray, tasks: int) -> np.ndarray:
    """[tasks, N] row numbers, with -1 for padding."""
    order, counts = np.argsort(task, kind="stable"), np.bincount(task, minlength=tasks)
    rows = np.full((tasks, max(1, counts.max())), -1)
    rows[np.arange(rows.shape[1]) < counts[:, None]] = order
    return rows


class Conditioned:
    """`y` is [rows, O] targets, or [rows] class numbers from 0 up; `task` is each row's name as text."""

    def __init__(self, model: Model, x: np.ndarray, y: np.ndarray, task: np.ndarray) -> None:
        self.model, self.device = model, model.device
        self.names, self.task = np.unique(task, return_inverse=True)
        self.x, self.y = self._inputs(x).clone(), self._tensor(y).clone()
        self.classes = int(y.max()) + 1 if model.spec.kind == "classification" else 0
        if len(self.names) > self.model.max_tasks:
            raise InputError(f"The context has {len(self.names):,} tasks; the limit is {self.model.max_tasks:,}.")
        if self.classes > MAX_CLASSES:
            raise InputError(f"The context has {self.classes:,} classes; the limit is {MAX_CLASSES:,}.")
        if not self.classes:
            model.check_targets(y.shape[1])
        self._views = {None: self._condition(self.names)}

    def probabilities(self, x: np.ndarray, task: np.ndarray) -> np.ndarray:
        """[rows, classes]"""
        probs = self.summarise(x, task, lambda predict, x, rows, units: predict(x).mean[0]).astype(np.float64)
        return probs / probs.sum(1, keepdims=True)

    def moments(self, x: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation, each [rows, O]."""

        def summary(predict: Predictor, x: Tensor, rows: Tensor, units: Any) -> Tensor:
            prediction = predict(x)
            return torch.stack([_unscaled(prediction.mean, units), prediction.stddev * units.scale[:, None]], -1)[0]

        both = self.summarise(x, task, summary)
        return both[..., 0], both[..., 1]

    def quantiles(self, x: np.ndarray, task: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        """[rows, O, levels]"""
        return self.summarise(
            x, task, lambda predict, x, rows, units: _unscaled(predict(x).quantiles(levels), units)[:, 0].movedim(0, -1)
        )

    def log_density(self, x: np.ndarray, task: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[rows]: of regression targets y, in their own units."""
        targets = self._tensor(y)

        def summary(predict: Predictor, x: Tensor, rows: Tensor, units: Any) -> Tensor:
            scaled = (targets[rows] - units.offset[:, None]) / units.scale[:, None]
            return predict(x).log_prob(scaled[None])[0] - units.scale.log().sum(-1, keepdim=True)

        return self.summarise(x, task, summary)

    def functions(self, x: np.ndarray, task: np.ndarray, count: int, seed: int) -> np.ndarray:
        """[rows, O, count] draws of the tasks' functions. A seed gives the same functions at any inputs."""

        def summary(predict: Predictor, x: Tensor, rows: Tensor, units: Any) -> Tensor:
            if not hasattr(predict, "sample_functions"):
                raise InputError(f"The {self.model.record.variant} variant cannot draw functions.")
            return _unscaled(predict.sample_functions(x, count, seed), units)[:, 0].movedim(0, -1)

        return self.summarise(x, task, summary)

    @torch.no_grad()
    def summarise(self, x: np.ndarray, task: np.ndarray, summary: Summary) -> np.ndarray:
        """Apply `summary` to the queries in padded chunks, and return its values in the queries' order."""
        inputs, result = self._inputs(x), None
        if len(x) == 0:
            raise InputError("There are no rows to predict.")
        for (predict, units), rows in self._chunks(task):
            index = self._tensor(rows)
            values = summary(predict, self._scaled(inputs, index, units), index, units).cpu().numpy()
            values, rows = values[is_row := rows >= 0], rows[is_row]
            if not np.isfinite(values).all():
                raise InputError("The prediction is not finite: are these rows in the units that the model knows?")
            result = np.empty((len(x), *values.shape[1:]), values.dtype) if result is None else result
            result[rows] = values
        assert result is not None
        return result

    def _chunks(self, task: np.ndarray) -> Iterator[tuple[tuple[Predictor, Any], np.ndarray]]:
        slot = np.searchsorted(self.names, task).clip(max=len(self.names) - 1)
        has_context = self.names[slot] == task
        groups: list[tuple[Any, np.ndarray, np.ndarray]] = [(None, np.flatnonzero(has_context), slot[has_context])]
        # Each task without context joins the others on its own, so that no query can affect another. Those that the
        # model does not know by name are all alike.
        strangers = np.flatnonzero(~has_context)
        tokens = self._tokens(task[strangers]).cpu().numpy()
        for token in np.unique(tokens).tolist():
            members = strangers[tokens == token]
            if token not in self._views:
                self._views[token] = self._condition(np.append(self.names, task[members[0]]))
            groups.append((token, members, np.full(len(members), len(self.names))))
        for token, members, slots in (group for group in groups if len(group[1])):
            places = _padded_rows(slots, len(self.names) + (token is not None))
            rows, step = np.where(places < 0, -1, members[places]), max(4, CHUNK // len(places))
            for start in range(0, rows.shape[1], step):
                yield self._views[token], rows[:, start : start + step]

    @torch.no_grad()
    def _condition(self, names: np.ndarray) -> tuple[Predictor, Any]:
        context, units = self.points(names)
        return self.model.condition(context), units

    @torch.no_grad()
    def points(self, names: np.ndarray) -> tuple[Points, Any]:
        """The context as the model sees it, and the tasks' units. `names` is `self.names`, then any other tasks."""
        tokens = self._tokens(names)
        units = self._units(names, tokens)
        rows = self._tensor(_padded_rows(self.task, len(names)))
        if self.classes:
            y = (self.y[rows].unsqueeze(-1) == torch.arange(self.classes, device=self.device)).float()
        else:
            y = ((self.y[rows] - units.offset[:, None]) / units.scale[:, None]).to(self.model.scaler.y_dtype)
        mask = (rows >= 0)[None]
        x = self._scaled(self.x, rows, units).mul_(mask[..., None])
        if not self.classes and (distance := float(x.abs().max())) > MAX_DISTANCE:
            raise InputError(
                f"A context input lies {distance:.3g} standard deviations from the model's training data: give it in "
                "the same units and from the same origin."
            )
        return Points(x, y * mask[..., None], mask, tokens[None]), units

    @torch.no_grad()
    def beside(self, x: np.ndarray, task: np.ndarray) -> tuple[Points, Tensor, Tensor]:
        """The context and further rows, over the tasks of both: points, inputs [1, M, N, D] and row numbers [M, N]."""
        names = np.append(self.names, np.setdiff1d(task, self.names))
        if len(names) > self.model.max_tasks:
            raise InputError(
                f"These rows and the context have {len(names):,} tasks; the limit is {self.model.max_tasks:,}."
            )
        (context, units), order = self.points(names), np.argsort(names)
        rows = self._tensor(_padded_rows(order[np.searchsorted(names[order], task)], len(names)))
        return context, self._scaled(self._inputs(x), rows, units) * (rows >= 0)[..., None], rows

    def _tokens(self, names: Sequence[str] | np.ndarray) -> Tensor:
        return task_tokens(self.model.spec.tasks, names).to(self.device)

    def _units(self, names: np.ndarray, tokens: Tensor) -> Any:
        return self.model.scaler.units(names, tokens, self.x, self.y, self._tensor(self.task))

    def _scaled(self, x: Tensor, rows: Tensor, units: Any) -> Tensor:
        return self.model.scaler(functional.embedding(rows.clamp_min(0), x), units)[None]

    def _inputs(self, x: np.ndarray) -> Tensor:
        self.model.check_inputs(x.shape[1])
        return self._tensor(x)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array if array.flags.carray else array.copy()).to(self.device)


def _unscaled(values: Tensor, units: Any) -> Tensor:
    """For values [..., M, N, O]."""
    return units.offset[:, None] + units.scale[:, None] * values

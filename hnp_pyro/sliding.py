"""Regression along a series longer than the model's window: each query is answered from the rows around it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from pyro.distributions import Normal
from torch import Tensor

from hnp_pyro.conditioning import Conditioned, Summary
from hnp_pyro.contract import Model
from hnp_pyro.data.scaling import TargetUnits
from hnp_pyro.data.splits import group_rows
from hnp_pyro.episode import Points
from hnp_pyro.errors import InputError
from hnp_pyro.prediction import Prediction

# Windows start a quarter of their length apart, so four hold any one time. The one with the most context rows answers,
# with these preferences for a query in its first, second, third and last quarter.
PLACE_PREFERENCE = np.array([1.0, 1.25, 1.25, 1.0])
STRIDES = len(PLACE_PREFERENCE)
EVEN_PREFERENCE = 1.1  # where the rows are evenly spread, every other window then does all the work


class Sliding(Conditioned):
    """Time is the first column of x, from any origin. A query's window depends on the context and its own time only.

    Where no task has a row in any window around a query, the answer is the task's usual level and spread.
    """

    def __init__(self, model: Model, x: np.ndarray, y: np.ndarray, task: np.ndarray) -> None:
        self.model, self.device, self.length = model, model.device, model.scaler.window
        order = np.argsort(x[:, 0], kind="stable")
        self.names, self.task = np.unique(task[order], return_inverse=True)
        self.x, self.y = self._inputs(x[order].astype(np.float64)), self._tensor(y[order])
        self.series = self.x.cpu().numpy(), y[order], task[order]
        self.time = self.series[0][:, 0]
        model.check_targets(y.shape[1])
        self._units_by_name: dict[str, TargetUnits] = {}
        units = model.scaler.series_units(self.names, self._tokens(self.names), self.x, self.y, self._tensor(self.task))
        for name, offset, scale in zip(self.names, *units):
            self._units_by_name[name] = TargetUnits(offset[None], scale[None])

    def functions(self, x: np.ndarray, task: np.ndarray, count: int, seed: int) -> np.ndarray:
        """One window, centred on the queries, draws them all."""
        times = self._inputs(x)[:, 0].double()
        window = self._window(float(times.min() + times.max() - self.length) / 2)
        if times.max() - times.min() > self.length or window is None:
            raise InputError(
                "Functions are coherent within one window only: ask for times no further apart than the window, "
                "with some context among them."
            )
        return window.functions(window.shifted(x), task, count, seed)

    @torch.no_grad()
    def summarise(self, x: np.ndarray, task: np.ndarray, summary: Summary) -> np.ndarray:
        if len(self._inputs(x)) == 0:
            raise InputError("There are no rows to predict.")
        order, parts = [], []
        for start, members in self._assign(x[:, 0].astype(np.float64)):
            renumbered = partial(_renumbered, summary, self._tensor(members))
            if window := self._window(start):
                parts.append(window.summarise(window.shifted(x[members]), task[members], renumbered))
            else:
                parts.append(self._without_context(task[members], renumbered))
            order.append(members)
        return np.concatenate(parts)[np.argsort(np.concatenate(order))]

    def windows_beside(self, x: np.ndarray, task: np.ndarray) -> Iterator[tuple[Points, Tensor, Tensor]]:
        """`beside` for each window that answers some of the rows. Those far from any context get empty windows."""

        def beside(window: _Window, members: np.ndarray) -> tuple[Points, Tensor, Tensor]:
            context, inputs, rows = window.beside(window.shifted(x[members]), task[members])
            return context, inputs, self._tensor(members)[rows].where(rows >= 0, -1)

        times = self._inputs(x)[:, 0].double().cpu().numpy()
        any_x, any_y, any_task = (column[:1] for column in self.series)
        for start, members in self._assign(times):
            if window := self._window(start):
                yield beside(window, members)
                continue
            starts, which = np.unique(times[members] // self.length * self.length, return_inverse=True)
            for each, some in zip(starts, group_rows(which)):
                one, inputs, rows = beside(
                    _Window(self.model, any_x, any_y, any_task, each, self._units_of), members[some]
                )
                yield Points(0 * one.x, 0 * one.y, one.mask & False, one.task), inputs, rows

    def _assign(self, times: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """The start of each window that is needed, and its queries. Those with no context come together, at -inf."""
        stride = self.length / STRIDES
        steps = np.floor((times - self.time[0]) / stride)[:, None] - np.arange(STRIDES)
        starts = self.time[0] + stride * steps
        counts = np.searchsorted(self.time, starts + self.length) - np.searchsorted(self.time, starts)
        best = (counts * PLACE_PREFERENCE * np.where(steps % 2, 1, EVEN_PREFERENCE)).argmax(1)
        chosen = np.where(counts.any(1), starts[np.arange(len(times)), best], -np.inf)
        needed, which = np.unique(chosen, return_inverse=True)
        return zip(needed, group_rows(which))

    def _window(self, start: float) -> "_Window | None":
        rows = slice(*np.searchsorted(self.time, [start, start + self.length]))
        x, y, task = (column[rows] for column in self.series)
        return _Window(self.model, x, y, task, start, self._units_of) if len(x) else None

    def _units_of(self, names: np.ndarray) -> TargetUnits:
        for name in set(names) - set(self._units_by_name):
            tokens, none = self._tokens([name]), self._tensor(self.task[:0])
            self._units_by_name[name] = self.model.scaler.series_units([name], tokens, self.x[:0], self.y[:0], none)
        return TargetUnits(*map(torch.cat, zip(*(self._units_by_name[name] for name in names))))

    def _without_context(self, task: np.ndarray, summary: Summary) -> np.ndarray:
        """A normal with the task's usual level and spread. Every row stands as a task of its own."""
        names, which = np.unique(task, return_inverse=True)
        units = TargetUnits(*(part[self._tensor(which)] for part in self._units_of(names)))
        mean, std = (
            part[None, None, self._tensor(which), None] for part in self.model.scaler.usual(self._tokens(names))
        )
        usual, rows = Prediction(Normal(mean, std).to_event(1)), torch.arange(len(task), device=self.device)[:, None]
        return summary(lambda x: usual, mean[0], rows, units)[:, 0].cpu().numpy()


class _Window(Conditioned):
    """One stretch of a series, in the units of the whole series: a few hours say little about a new task's range."""

    def __init__(
        self,
        model: Model,
        x: np.ndarray,
        y: np.ndarray,
        task: np.ndarray,
        start: float,
        units_of: Callable[[np.ndarray], TargetUnits],
    ) -> None:
        self.start, self.units_of = start, units_of
        super().__init__(model, self.shifted(x), y, task)

    def shifted(self, x: np.ndarray) -> np.ndarray:
        return x - self.start * (np.arange(x.shape[1]) == 0)

    def _units(self, names: np.ndarray, tokens: Tensor) -> TargetUnits:
        return self.units_of(names)


def _renumbered(summary: Summary, members: Tensor, predict: Callable, x: Tensor, rows: Tensor, units: object) -> Tensor:
    return summary(predict, x, members[rows], units)

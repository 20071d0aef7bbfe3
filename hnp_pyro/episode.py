"""Padded, masked batches of episodes.

Shapes use one alphabet throughout the package: B episodes, M tasks, N rows a task, D inputs,
F features, O outputs (classes or columns), Z the size of z, H a network's width, S samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

UNKNOWN_TASK = 0


def as_episodes(values: Tensor) -> Tensor:
    """[B, M, N, O] to [B x O, M, N, 1]."""
    return values.movedim(-1, 1).flatten(0, 1)[..., None]


def as_columns(values: Tensor, columns: int) -> Tensor:
    """[..., B x O, M, N, 1] back to [..., B, M, N, O]."""
    return values[..., 0].unflatten(-3, (-1, columns)).movedim(-3, -1)


@dataclass(frozen=True, eq=False)
class Points:
    """The context rows, or the target rows, of every task. Padding is zeros, with `mask` false."""

    x: Tensor  # [B, M, N, D]
    y: Tensor  # [B, M, N, O], one-hot for classes
    mask: Tensor  # [B, M, N]
    task: Tensor  # [B, M]: 1 + the task's place in `Spec.tasks`, or UNKNOWN_TASK
    inputs: Tensor = None  # type: ignore[assignment]  # x as it was before it became features
    hypothesis: Any = None  # the one that made x and y, in a model that has several
    warp: Any = None  # its map from the y given to this y
    _results: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.inputs is None:
            object.__setattr__(self, "inputs", self.x)

    @classmethod
    def blank(cls, inputs: int, outputs: int, device: torch.device) -> "Points":
        """One unknown task with no rows."""
        zeros = torch.zeros(1, 1, 1, inputs + outputs, device=device)
        return cls(zeros[..., :inputs], zeros[..., inputs:], zeros[..., 0].bool(), zeros[..., 0, 0].long())

    def once(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args, self)`, computed once for all the parts that ask with these very arguments."""
        key = (function, *map(id, args))
        if key not in self._results:
            self.leave_result(function(*args, self), function, *args)
        return self._results[key][0]

    def leave_result(self, result: T, function: Callable[..., T], *args: Any) -> None:
        """For a part that has worked out `function(*args, self)` ahead of the call."""
        # Holding the arguments keeps their ids from being reused.
        self._results[function, *map(id, args)] = result, args

    def take_result(self, function: Callable[..., T], *args: Any) -> T | None:
        return self._results.pop((function, *map(id, args)), (None,))[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_results": {}}

    def by_column(self) -> "Points":
        """Each target column as an episode of its own: [B x O, M, N, 1]."""
        x, mask, task = (each.repeat_interleave(self.y.shape[-1], 0) for each in (self.x, self.mask, self.task))
        return Points(x, as_episodes(self.y), mask, task)

    def join(self, other: "Points") -> "Points":
        """Each task's rows from both sets."""
        pairs = (self.x, other.x), (self.y, other.y), (self.mask, other.mask)
        x, y, mask = (torch.cat(pair, 2) for pair in pairs)
        return Points(x, y, mask, self.task)


@dataclass(frozen=True, eq=False)
class Episode:
    context: Points
    target: Points
    weight: Tensor | float = 1.0  # [B, M]: each task's share of the loss
    # What a guide has computed from this episode, left for the model that runs next.
    handover: dict[Any, tuple[Points, Points]] = field(default_factory=dict, init=False, repr=False)

"""The hyperparameters of the Gaussian hierarchy, and the prior over them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hnp_pyro.errors import InputError


class Normal(NamedTuple):
    loc: float
    scale: float


def _of(level: str, loc: float, scale: float) -> Normal:
    return field(default=Normal(loc, scale), metadata={"level": level})  # type: ignore[return-value]


@dataclass(frozen=True)
class Hyperprior:
    """Independent normal priors, for x and y in standard units. Variances, inverse lengths and bends are logarithms.

    Each of the `hypotheses` moves some of the means. A hypothesis with `own_units` standardises each task by itself.
    """

    shared: Normal = _of("episode", -0.7, 2.0)  # the variance of the curve that the tasks share
    own: Normal = _of("episode", -2.0, 2.5)  # of each task's own curve
    level: Normal = _of("episode", -1.5, 2.5)  # of each task's own intercept
    gain: Normal = _of("episode", -4.0, 2.5)  # of each task's gain on the shared part, around 1
    noise: Normal = _of("episode", -2.5, 3.0)  # of the noise
    roughness: Normal = _of("episode", -4.0, 0.7)  # 1 / nu of the Matern kernel
    bend: Normal = _of("episode", -1.5, 2.5)  # of y's warp: low is linear, high is a logarithm
    knee: Normal = _of("episode", 0.0, 1.0)  # where that warp is steepest, above y's floor
    confidence: Normal = _of("episode", 0.0, 1.0)  # how many rows the prior on y's overall scale is worth

    slope: Normal = _of("inputs", -1.0, 2.0)  # the variance of the shared slope, times D
    own_slope: Normal = _of("inputs", -3.0, 2.0)
    relevance: Normal = _of("inputs", -0.1, 1.2)  # the shared curve's inverse length scale, times the root of D
    own_relevance: Normal = _of("inputs", -0.4, 1.2)
    noise_trend: Normal = _of("inputs", 0.0, 0.4)  # how the log variance of the noise grows along the input
    own_trend: Normal = _of("inputs", 0.0, 0.4)  # and that of a task's own part
    input_bend: Normal = _of("inputs", -2.0, 1.5)

    task_noise: Normal = _of("tasks", 0.0, 0.5)  # each is added to the episode's
    task_own: Normal = _of("tasks", 0.0, 1.0)
    task_level: Normal = _of("tasks", 0.0, 1.0)

    hypotheses: tuple[Mapping[str, float], ...] = (
        # Smooth, fine detail in one shared curve; mostly linear; rough and skewed; unrelated tasks; tasks' own units.
        dict(relevance=1.6, own_relevance=1.4, own=-1.5, level=-1.0, noise=-1.0, bend=-1.5, input_bend=-2.0),
        dict(slope=1.0, shared=-2.5, own=-1.0, relevance=0.5, roughness=2.0, bend=-2.5, input_bend=-3.0),
        dict(roughness=3.0, bend=1.0, input_bend=1.0),
        dict(shared=-3.0, slope=-2.0, own=1.7, own_relevance=0.8, gain=3.0, roughness=1.0),
        dict(own_units=True, gain=3.0, roughness=2.5),
    )

    def __post_init__(self) -> None:
        for name in chain(*NAMES.values()):
            prior = getattr(self, name)
            is_pair = np.shape(prior) == (2,) and all(isinstance(each, Real) for each in prior)
            if not (is_pair and np.isfinite(prior).all() and prior[1] > 0):
                raise InputError(f"The hyperprior's {name} takes a mean and a positive deviation, not {prior!r}.")
        if not self.hypotheses:
            raise InputError("The hyperprior needs a hypothesis; {} is one that moves nothing.")
        _check_names(chain(*self.hypotheses), "own_units")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Hyperprior":
        """From JSON, as a saved model and the command line hold it."""
        _check_names(options, "hypotheses")
        return cls(**options)

    def table(self, level: str) -> tuple[Tensor, Tensor]:
        """Means [hypotheses, names] and deviations [names] of one level's hyperparameters."""
        priors = {name: Normal(*getattr(self, name)) for name in NAMES[level]}
        locs = [[prior.loc + moves.get(name, 0.0) for name, prior in priors.items()] for moves in self.hypotheses]
        return torch.tensor(locs), torch.tensor([float(prior.scale) for prior in priors.values()])


LEVELS = ("episode", "inputs", "tasks")
NAMES = {level: [each.name for each in fields(Hyperprior) if each.metadata.get("level") == level] for level in LEVELS}


def _check_names(names: Iterable[str], also: str) -> None:
    known = [*chain(*NAMES.values()), also]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"The hyperprior has no {unknown[0]!r}; it has {', '.join(known)}.")


class Hyperparameters(NamedTuple):
    """A value for each name of the `Hyperprior`. All three have the same leading dimensions."""

    episode: Tensor  # [..., 1, names]
    inputs: Tensor  # [..., D, names]
    tasks: Tensor  # [..., M, names]

    def by_name(self) -> dict[str, Tensor]:
        """Shaped to broadcast against rows [..., M, N, D]."""
        shaped = self.episode[..., None, None, :], self.inputs[..., None, None, :, :], self.tasks[..., None, None, :]
        return {
            name: value for level, each in zip(LEVELS, shaped) for name, value in zip(NAMES[level], each.unbind(-1))
        }

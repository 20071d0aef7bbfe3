"""Increasing maps that straighten skewed values, and the distribution of a value whose warp has a known one."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from numpy.polynomial.hermite_e import hermegauss
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

NODES, WEIGHTS = (torch.from_numpy(each) for each in hermegauss(9))


class Warp(NamedTuple):
    """t = gain * asinh(rate * y + offset) + shift, continued as a straight line where that argument leaves [low, high].

    It is linear for a small rate and a logarithm for a large one. The straight ends keep every moment of y finite.
    """

    rate: Tensor
    offset: Tensor
    gain: Tensor
    shift: Tensor
    low: Tensor
    high: Tensor

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """t, and dt / dy."""
        argument = torch.addcmul(self.offset, self.rate, y)
        inside = argument.clamp(self.low, self.high)
        slope = (1 + inside.square()).rsqrt()
        bent = torch.addcmul(inside.asinh(), argument - inside, slope)
        return torch.addcmul(self.shift, self.gain, bent), slope * (self.gain * self.rate)

    def inverse(self, t: Tensor) -> Tensor:
        bent = (t - self.shift) / self.gain
        inside = bent.clamp(self.low.asinh(), self.high.asinh())
        return (torch.addcmul(inside.sinh(), bent - inside, inside.cosh()) - self.offset) / self.rate


class Warped(TorchDistribution):
    """y, when `warp.forward(y)` follows `base`. Both have the event [O]."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, base: TorchDistribution, warp: Warp) -> None:
        self.base, self.warp = base, warp
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: None = None) -> "Warped":
        return Warped(self.base.expand(batch_shape), self.warp)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.warp.inverse(self.base.sample(sample_shape)).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        t, slope = self.warp.forward(value)
        return self.base.log_prob(t) + slope.log().sum(-1)

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """By Gauss-Hermite quadrature over a normal with the base's mean and deviation."""
        mean, stddev = self.base.mean, self.base.stddev
        median = self.warp.inverse(mean)
        first = second = torch.zeros_like(median)
        for node, weight in zip(NODES.tolist(), (WEIGHTS / WEIGHTS.sum()).tolist()):
            distance = self.warp.inverse(mean.add(stddev, alpha=node)) - median
            first, second = first.add(distance, alpha=weight), second.addcmul(distance, distance, value=weight)
        return median + first, second - first.square()

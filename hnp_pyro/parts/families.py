"""Other families for z or w. Each wraps a part, prior or guide, and reshapes the distribution that it returns."""

from typing import Any

import torch
from pyro.distributions import LowRankMultivariateNormal, StudentT, TorchDistribution, TransformedDistribution
from pyro.distributions.transforms import AffineTransform, Spline, affine_autoregressive
from torch import nn

from hnp_pyro.distributions.gaussians import DiagonalNormal


class StudentTFamily(nn.Module):
    """Independent Student-t entries, located at the part's mean and scaled by its standard deviation."""

    def __init__(self, part: nn.Module, df: float = 5.0) -> None:
        super().__init__()
        self.part, self.df = part, df

    def forward(self, *given: Any) -> TorchDistribution:
        base = self.part(*given)
        return StudentT(self.df, base.mean, base.stddev, validate_args=False).to_event(len(base.event_shape))


class LowRankFamily(nn.Module):
    """A Gaussian with the part's mean, and its variances plus `rank` learned directions of correlation.

    `size` is the length of z, or of one output's w.
    """

    def __init__(self, part: nn.Module, size: int, rank: int = 2) -> None:
        super().__init__()
        self.part, self.directions = part, nn.Parameter(0.1 * torch.randn(size, rank))

    def forward(self, *given: Any) -> TorchDistribution:
        base = self.part(*given)
        factor = base.stddev[..., None] * self.directions
        normal = LowRankMultivariateNormal(base.mean, factor, base.variance, validate_args=False)
        return normal.to_event(len(base.event_shape) - 1)


class FlowFamily(nn.Module):
    """A normalising flow: a spline and an autoregressive step reshape the noise under the part's mean and scale.

    `size` is the length of z, or of one output's w.
    """

    def __init__(self, part: nn.Module, size: int) -> None:
        super().__init__()
        self.part, self.spline = part, Spline(size, order="quadratic")
        self.autoregressive = affine_autoregressive(size, [2 * size])

    def forward(self, *given: Any) -> TorchDistribution:
        base = self.part(*given)
        dims = len(base.event_shape)
        noise = DiagonalNormal(torch.zeros_like(base.mean).float(), torch.ones_like(base.mean).float(), dims)
        place = AffineTransform(base.mean, base.stddev, event_dim=dims, cache_size=1)
        return TransformedDistribution(noise, [self.spline, self.autoregressive, place], validate_args=False)

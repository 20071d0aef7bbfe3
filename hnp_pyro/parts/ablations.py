"""Stand-ins for the parts of Eq. 5 to 10, for the ablations of Tables 3 to 5.

The paper names each ablation but does not define it. Each docstring gives the reading chosen here.
"""

import torch
from pyro.distributions import Delta
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp
from hnp_pyro.parts.paper import Block, GaussianHead, OutputTransformer, averaging_block
from hnp_pyro.predictive import linear


class PointMass(Delta):
    """A value in place of a latent variable, with the closed forms that spare prediction from sampling it."""

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.v + 0 * noise

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean = linear(features, self.v)
        return mean, torch.zeros_like(mean)


class Deterministic(nn.Module):
    """A part's mean in place of its distribution."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, *given: Tensor | Points) -> PointMass:
        distribution = self.part(*given)
        return PointMass(distribution.mean, event_dim=len(distribution.event_shape), validate_args=False)


class OnContext(nn.Module):
    """The guide of a deterministic part is the part itself: it has no KL term and never sees the targets."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *given: Tensor | Points) -> Distribution:
        return self.network(*given[:-1])


class NoZ(nn.Module):
    """z is zero for every task, so all tasks share one distribution over w."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, points: Points) -> PointMass:
        return PointMass(points.x.new_zeros(*points.task.shape, self.width), event_dim=1, validate_args=False)


def _normalised(rows: Tensor) -> Tensor:
    return functional.layer_norm(rows, rows.shape[-1:])


def _mean(rows: Tensor, visible: Tensor) -> Tensor:
    return (visible / visible.sum(-1, keepdim=True).clamp_min(1)).to(rows) @ rows


class MeanBlock(nn.Module):
    """No inference network: the mean of the normalised rows. For classes, their centroids over all tasks."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, tokens: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        return _mean(_normalised(rows), visible)


class MLPBlock(nn.Module):
    """Neither attention nor tokens: the residual MLP of Eq. 6 and 9, on the mean of the normalised rows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width, starts_at_zero=True))

    def forward(self, tokens: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        mean = _mean(_normalised(rows), visible)
        return mean + self.mlp(mean)


class TokenlessBlock(nn.Module):
    """The same transformer block, with the mean of the rows in the learnable token's place."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = averaging_block(width)

    def forward(self, tokens: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        return self.block(_mean(rows, visible), rows, visible)


class Add(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, rows: Tensor, z: Tensor) -> Tensor:
        return rows + z


class Concatenate(nn.Module):
    """[row; z], projected back to the block's width. The projection starts by passing the row through."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_row, self.from_z = nn.Parameter(torch.eye(width)), nn.Parameter(torch.zeros(width, width))

    def forward(self, rows: Tensor, z: Tensor) -> Tensor:
        return rows @ self.from_row + z @ self.from_z


class Multiply(nn.Module):
    """Each feature is gated by a linear function of z. The gates start at 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(width, width))

    def forward(self, rows: Tensor, z: Tensor) -> Tensor:
        return rows * (1 + z @ self.gate)


class MergedIntoRows(OutputTransformer):
    """z[m] meets every row before the block, which must then run for each task and each sample of z.

    Rows are layer-normalised first, which gives them the scale of z.
    """

    def __init__(self, rows: nn.Module, width: int, outputs: int, block: Block, merge: nn.Module) -> None:
        super().__init__(rows, width, outputs, block)
        self.merge, self.head = merge, GaussianHead(width)

    def infer(self, z: Tensor, points: Points, among: Tensor) -> DiagonalNormal:
        rows, visible = (each.unsqueeze(-3) for each in self.all_rows(points, among))
        tokens = self.block(self.tokens_for(points), self.merge(_normalised(rows), z[..., None, :]), visible)
        loc, scale = self.head(tokens)
        return DiagonalNormal(loc, scale, event_dims=2)

"""The inference modules of Eq. 5 to 10. Priors and guides share them, and differ only in the rows they are shown."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.episode import Points
from hnp_pyro.errors import InputError
from hnp_pyro.parts.attention import TokenBlock, mlp

HEAD_WIDTH = 64
MIN_SCALE = 1e-3

Block = Callable[[int], nn.Module]  # from a width to a module of (tokens, rows, visible)


def averaging_block(width: int) -> TokenBlock:
    """A block that starts out near the mean of its rows, so that w starts out near the class centroids."""
    block = TokenBlock(width, heads=math.gcd(width, 8))
    for projection in (block.value, block.output):
        nn.init.eye_(projection.weight)
        nn.init.zeros_(projection.bias)
    nn.init.zeros_(block.query.weight)
    block.mlp = mlp(width, width, width, starts_at_zero=True)
    return block


class GaussianHead(nn.Module):
    """Eq. 7 and 10: a mean MLP and a softplus MLP on a refined token. The mean has a skip connection."""

    def __init__(self, width: int, conditions: int = 0) -> None:
        super().__init__()
        self.from_token = nn.Linear(width, 2 * HEAD_WIDTH)
        self.from_condition = nn.Linear(conditions, 2 * HEAD_WIDTH, bias=False) if conditions else None
        self.loc, self.scale = nn.Linear(HEAD_WIDTH, width), nn.Linear(HEAD_WIDTH, width)
        for weight in (*self.loc.parameters(), *self.scale.parameters()):
            nn.init.zeros_(weight)

    def forward(self, token: Tensor, condition: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden = self.from_token(token)
        if self.from_condition is not None:  # a first layer over [token; condition], applied to each half once
            hidden = hidden + self.from_condition(condition)
        for_loc, for_scale = functional.gelu(hidden).chunk(2, -1)
        return token + self.loc(for_loc), functional.softplus(self.scale(for_scale)).add_(MIN_SCALE)


class ClassRows(nn.Module):
    """Classification: a row is its features, and the token of class o sees the rows of class o."""

    def forward(self, points: Points) -> tuple[Tensor, Tensor]:
        return points.x, points.y > 0


class LocalFeatures(nn.Module):
    """Regression: soft memberships of learned cells. Only local features let a diagonal w narrow the band locally."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(-2, 2, width)[None] if inputs == 1 else torch.randn(inputs, width))
        self.log_sharpness = nn.Parameter(torch.full((inputs,), math.log(8 / inputs**1.5)))

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        centres = self.centres * (2 * self.log_sharpness).exp()[:, None]
        return (2 * x @ centres - (centres * self.centres).sum(0)).softmax(-1)  # of minus the squared distances


class RegressionRows(nn.Module):
    """Regression: a row embeds its features and their products with y, and each column's token sees every row."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Linear(width * (1 + outputs), width)

    def forward(self, points: Points) -> tuple[Tensor, Tensor]:
        products = (points.x[..., None, :] * points.y[..., None]).flatten(-2)
        return self.embed(4 * torch.cat([points.x, products], -1)), points.mask[..., None].expand_as(points.y)


class Inference(nn.Module):
    """A network that is both prior and guide. `infer(*z, points, among)` reads the rows that `among` marks."""

    rows: nn.Module
    block: nn.Module
    infer: Callable[..., DiagonalNormal]

    def forward(self, *given: Any) -> DiagonalNormal:
        *z, points = given
        return points.take_result(self, *z) or self.infer(*z, points, points.mask)

    def read_together(self, *given: Any) -> None:
        """Answer for a context and its targets in one pass, as wide weights cost little more for twice the tokens."""
        *z, context, target = given
        # Another block or other rows might mix the two sets, and other samples of z leave no dimension for the pair.
        keeps_apart = type(self.block) is TokenBlock and type(self.rows) in (ClassRows, RegressionRows)
        if not keeps_apart or any(each.dim() == 4 or each.shape[-4:-3].numel() > 1 for each in z):
            return
        joined = target.once(Points.join, context)
        is_context = torch.arange(joined.mask.shape[-1], device=joined.mask.device) < context.mask.shape[-1]
        both = self.infer(*z, joined, torch.stack([joined.mask & is_context, joined.mask & ~is_context]))
        # The pair lies to the left of [B, M], where a z with sample dimensions has a 1.
        dims = len(both.event_shape)
        halves = (
            part.unbind() if part.dim() == dims + 3 else part.split(1, -dims - 3) for part in (both.loc, both.scale)
        )
        for points, loc, scale in zip((context, target), *halves):
            points.leave_result(DiagonalNormal(loc, scale, dims), self, *z)


class TaskTransformer(Inference):
    """Eq. 5 to 7: the distribution over z[m], from task m's rows and its token nu[m]."""

    def __init__(self, rows: nn.Module, width: int, tasks: int, block: Block = averaging_block) -> None:
        super().__init__()
        self.rows, self.block, self.head = rows, block(width), GaussianHead(width)
        self.nu = nn.Parameter(0.02 * torch.randn(tasks + 1, width))

    def infer(self, points: Points, among: Tensor) -> DiagonalNormal:
        rows, _ = points.once(self.rows)
        token = self.block(self.nu[points.task[..., None]], rows, among[..., None, :])
        loc, scale = self.head(token.squeeze(-2))
        return DiagonalNormal(loc, scale, event_dims=1)


class OutputTransformer(Inference):
    """Eq. 8 to 10: the distribution over w[m, o], from all tasks' rows of output o, its token omega[o], and z[m]."""

    def __init__(self, rows: nn.Module, width: int, outputs: int, block: Block = averaging_block) -> None:
        super().__init__()
        self.rows, self.block, self.head = rows, block(width), GaussianHead(width, conditions=width)
        self.omega = nn.Parameter(0.02 * torch.randn(outputs, width))

    def infer(self, z: Tensor, points: Points, among: Tensor) -> DiagonalNormal:
        rows, visible = self.all_rows(points, among)
        # z enters after the block, so one run of it serves every task and every sample of z.
        tokens = self.block(self.tokens_for(points), rows, visible)
        loc, scale = self.head(tokens.unsqueeze(-3), z.unsqueeze(-2))
        return DiagonalNormal(loc, scale, event_dims=2)

    def all_rows(self, points: Points, among: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of every task as one set [B, M x N, H], and which of them each output sees, [..., B, O, M x N]."""
        rows, visible = points.once(self.rows)
        return rows.flatten(1, 2), (visible & among.unsqueeze(-1)).flatten(-3, -2).mT

    def tokens_for(self, points: Points) -> Tensor:
        outputs = points.y.shape[-1]
        if outputs > len(self.omega):
            raise InputError(
                f"This model has tokens for {len(self.omega)} classes and was given {outputs}: "
                f"train it with --ways {outputs}, or use the default variant."
            )
        return self.omega[:outputs]


class NoiseFromZ(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.net = mlp(width, HEAD_WIDTH, outputs, starts_at_zero=True)

    def forward(self, z: Tensor, context: Points) -> Tensor:
        return functional.softplus(self.net(z)) + MIN_SCALE

"""The networks that the baselines are built from.

For classes they start as nearest-centroid classifiers, as the HNP does. From random weights, they would memorise the
few dozen training classes before they learned to compare rows.
"""

import math

import torch
from pyro.distributions import Normal, TorchDistribution
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.baselines.base import over_classes
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp
from hnp_pyro.parts.features import NeuralFeatures
from hnp_pyro.predictive import linear

WIDTH, HEADS = 64, 4
MIN_SCALE = 1e-3


class Positive(nn.Module):
    """Learned positive numbers. `pace` multiplies their learning rate, which is set for the far touchier matrices."""

    def __init__(self, *start: float, pace: float = 30.0) -> None:
        super().__init__()
        self.raw, self.pace = nn.Parameter(torch.tensor(start).log() / pace), pace

    def forward(self) -> Tensor:
        return (self.pace * self.raw).exp()


class Residual(nn.Module):
    """x + MLP(x), for rows of about unit length. It starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = mlp(width, WIDTH, width, starts_at_zero=True)

    def forward(self, x: Tensor) -> Tensor:
        size = math.sqrt(x.shape[-1])
        return x + self.net(x * size) / size


class Embedding(nn.Module):
    """Inputs as unit vectors: of their own width for classes, and WIDTH periodic features for regression."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        is_regression = spec.kind == "regression"
        self.net = NeuralFeatures(spec.width, WIDTH) if is_regression else Residual(spec.width)
        self.takes_task, self.width = is_regression, WIDTH if is_regression else spec.width

    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(self.net(x, None) if self.takes_task else self.net(x), dim=-1)


def gaussian(raw: Tensor) -> TorchDistribution:
    """From [..., 2 x O] network outputs."""
    loc, scale = raw.chunk(2, -1)
    return Normal(loc, functional.softplus(scale) + MIN_SCALE, validate_args=False).to_event(1)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, bias: Tensor | float = 0.0) -> Tensor:
    """Multi-head attention of [B, M, N, H] to the context rows in `mask`. With no such rows it gives zeros."""
    query, key, value = (each.unflatten(-1, (HEADS, -1)).transpose(-2, -3) for each in (query, key, value))
    scores = (query * query.shape[-1] ** -0.5) @ key.mT + bias
    weights = scores.masked_fill(~mask[..., None, None, :], -1e9).softmax(-1)
    return (weights @ value).transpose(-2, -3).flatten(-2) * mask.any(-1)[..., None, None]


class ClassNetworks(nn.Module):
    """A neural process's encoder and decoder for classes, with one representation r[o] for each class.

    Class o's logit is the dot product of the embedded query with r[o] + MLP(r[o]).
    """

    def __init__(self, spec: Spec, attends: bool = False) -> None:
        super().__init__()
        self.embed, self.refine, self.width = Embedding(spec), Residual(spec.width), spec.width
        self.scale, self.sharpness = Positive(6.0, 6.0) if attends else Positive(12.0), Positive(3.0)

    def rows(self, points: Points) -> tuple[Tensor, Tensor]:
        """Each row's representation [B, M, N, H], and its share in each group [B, M, N, G]."""
        return self.embed(points.x), points.y

    def keys(self, points: Points, rows: Tensor) -> tuple[Tensor, ...]:
        return rows, points.y

    def forward(self, x: Tensor, r: Tensor, keys: tuple[Tensor, ...] | None = None) -> TorchDistribution:
        query, scale = self.embed(x), self.scale()
        logits = scale[0] * linear(query, self.refine(r))
        if keys is not None:  # attention within each class, read out by its dot product with the query
            rows, y = keys
            cosine = query @ rows.mT
            weights = (self.sharpness() * (cosine - 1)).exp()
            logits = logits + scale[1] * ((weights * cosine) @ y) / (weights @ y).clamp_min(1e-20)
        return over_classes(logits)


class RegressionNetworks(nn.Module):
    """A neural process's encoder and decoder for regression: MLPs that are also given their inputs' products."""

    def __init__(self, spec: Spec, attends: bool = False) -> None:
        super().__init__()
        self.embed, self.width = Embedding(spec), WIDTH
        self.encoder = mlp(WIDTH * (1 + spec.outputs) + spec.outputs, WIDTH, WIDTH)
        self.gate, self.match = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH) if attends else None
        self.decoder = nn.Sequential(
            nn.Linear((3 + attends) * WIDTH, WIDTH), nn.GELU(), mlp(WIDTH, WIDTH, 2 * spec.outputs)
        )

    def rows(self, points: Points) -> tuple[Tensor, Tensor]:
        x, y = self._features(points.x), points.y
        products = (x[..., None, :] * y[..., None]).flatten(-2)
        return self.encoder(torch.cat([x, y, products], -1)), points.mask[..., None].to(x)

    def keys(self, points: Points, rows: Tensor) -> tuple[Tensor, ...]:
        return self._features(points.x), rows, points.mask

    def forward(self, x: Tensor, r: Tensor, keys: tuple[Tensor, ...] | None = None) -> TorchDistribution:
        x = self._features(x)
        parts = [x, r, self.gate(x) * r]
        if keys is not None and self.match is not None:  # queries and keys share a map, so near rows match at once
            inputs, rows, mask = keys
            parts.append(attend(self.match(x), self.match(inputs), rows, mask))
        return gaussian(self.decoder(torch.cat(torch.broadcast_tensors(*parts), -1)))

    def _features(self, x: Tensor) -> Tensor:
        return self.embed(x) * math.sqrt(WIDTH)


def networks_for(spec: Spec, attends: bool = False) -> ClassNetworks | RegressionNetworks:
    return (ClassNetworks if spec.kind == "classification" else RegressionNetworks)(spec, attends)


def group_mean(*sets: tuple[Tensor, Tensor]) -> Tensor:
    """[B, M, G, H] over all the given (rows, shares). An empty group's mean is zero."""
    total = sum(shares.mT @ rows for rows, shares in sets)
    count = torch.as_tensor(sum(shares.sum(-2) for _, shares in sets))
    return total / count[..., None].clamp_min(1)

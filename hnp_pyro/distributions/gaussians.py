"""Gaussians that keep their parameters small when a plate expands them."""

import copy
import math

import torch
from numpy.polynomial.hermite_e import hermegauss
from pyro.distributions import Independent, Normal, TorchDistribution, constraints
from torch import Size, Tensor
from torch.distributions import kl_divergence, register_kl

from hnp_pyro import short_cuts
from hnp_pyro.predictive import linear

Shape = Size | list[int] | tuple[int, ...]
LOG_SQRT_2PI = math.log(2 * math.pi) / 2
MANY_VALUES = 2**17  # in a sample, from which its passes through memory cost more than a few extra operations


class Gaussian(TorchDistribution):
    arg_constraints: dict[str, constraints.Constraint] = {}
    has_rsample = True

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Shape, _instance: None = None) -> "Gaussian":
        expanded = copy.copy(self)
        expanded._batch_shape = Size(batch_shape)
        return expanded


class _Draw:
    """How a sample was made: loc + scale * noise. It travels with the sample, from the guide to the model.

    Nz x Nw samples of w are the largest tensor in a step. Scoring them from their noise spares autograd six more.
    """

    def __init__(self, source: "DiagonalNormal", noise: Tensor, sample: Tensor) -> None:
        self.loc, self.scale, self.event_shape, self.noise = source.loc, source.scale, source.event_shape, noise
        self.versions = self._versions(sample)

    def can_score(self, sample: Tensor, under: "DiagonalNormal") -> bool:
        is_alike = under.event_shape == self.event_shape and under.loc.dtype == sample.dtype
        return is_alike and under.loc.dim() <= sample.dim() and self._versions(sample) == self.versions

    def squared_distance(self, under: "DiagonalNormal") -> Tensor:
        """The sum of ((sample - under.loc) / under.scale) ** 2, expanded in powers of the noise."""
        first = -len(self.event_shape)
        if under.loc is self.loc and under.scale is self.scale:
            return torch.linalg.vector_norm(self.noise.flatten(first), dim=-1).square()
        offset, ratio = torch.broadcast_tensors((self.loc - under.loc) / under.scale, self.scale / under.scale)
        offset, ratio, noise = (part.flatten(first) for part in (offset, ratio, self.noise))
        return _dot(noise.square(), ratio.square()) + 2 * _dot(noise, offset * ratio) + offset.square().sum(-1)

    def _versions(self, sample: Tensor) -> list[int]:
        """They change when a tensor is written to."""
        return [tensor._version for tensor in (sample, self.loc, self.scale)]


def _dot(noise: Tensor, weights: Tensor) -> Tensor:
    """Along the last dimension of [..., B, M, E], taken task by task so that the noise is not copied."""
    by_task = (part.movedim((-3, -2), (0, 1)) for part in (noise, weights[(None,) * (noise.dim() - weights.dim())]))
    return torch.einsum("...e,...e->...", *by_task).movedim((0, 1), (-2, -1))


class DiagonalNormal(Gaussian):
    """Independent normals over the last `event_dims` dimensions. `scale` broadcasts against `loc`."""

    def __init__(self, loc: Tensor, scale: Tensor, event_dims: int) -> None:
        self.loc, self.scale = torch.broadcast_tensors(loc, scale)[0], scale
        shape = Size(self.loc.shape)
        super().__init__(shape[:-event_dims], shape[-event_dims:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expand(self.shape())

    def from_noise(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.loc, self.scale, noise)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        batch_dims = len(shape) - len(self.event_shape)
        if not short_cuts.ALLOWED.get() or batch_dims < 3 or shape.numel() < max(MANY_VALUES, 2 * self.loc.numel()):
            return self.from_noise(self.loc.new_empty(shape).normal_())
        # Each task's samples lie together in memory, as the products with its rows need them.
        order = [batch_dims - 2, batch_dims - 1, *range(batch_dims - 2), *range(batch_dims, len(shape))]
        noise = torch.empty_permuted(shape, order, dtype=self.loc.dtype, device=self.loc.device)
        noise.permute(order).normal_()
        sample = (noise * self.scale).add_(self.loc)
        if sample.requires_grad:
            sample.draw = _Draw(self, noise, sample)  # type: ignore[attr-defined]
        return sample

    def log_prob(self, value: Tensor) -> Tensor:
        event_dims = tuple(range(-len(self.event_shape), 0))
        if (draw := getattr(value, "draw", None)) and draw.can_score(value, self):
            squared_distance = draw.squared_distance(self)
        else:
            squared_distance = ((value - self.loc) / self.scale).square().sum(event_dims)
        log_scale = self.scale.log().expand(*self.scale.shape[: event_dims[0]], *self.event_shape).sum(event_dims)
        return (
            (-self.event_shape.numel() * LOG_SQRT_2PI - log_scale)
            .expand(self.batch_shape)
            .sub(squared_distance, alpha=0.5)
        )

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance of features . w, [..., B, M, N, O]."""
        if self.scale.shape[-1] == 1:
            variance = torch.linalg.vector_norm(features, dim=-1, keepdim=True).square() * self.scale.mT.square()
        else:
            variance = linear(features.square(), self.scale.square())
        return linear(features, self.loc), variance


class PlanarNormal(DiagonalNormal):
    """A diagonal normal in two dimensions, few enough for a quadrature rule, which reaches further than draws do."""

    def quadrature(self, count: int) -> tuple[Tensor, Tensor]:
        """About `count` Gauss-Hermite nodes [S, ..., 2], three of them across, and their weights [S]."""
        rules = [hermegauss(size) for size in (max(1, count // 3), min(3, count))]
        nodes, weights = (torch.cartesian_prod(*map(self.loc.new_tensor, each)) for each in zip(*rules))
        return self.from_noise(nodes.view(-1, *[1] * (self.loc.dim() - 1), 2)), weights.prod(-1) / (2 * math.pi)


@register_kl(DiagonalNormal, DiagonalNormal)
def _kl_diagonal(q: DiagonalNormal, p: DiagonalNormal) -> Tensor:
    q_normal, p_normal = (Independent(Normal(d.loc, d.scale), len(d.event_shape)) for d in (q, p))
    return kl_divergence(q_normal, p_normal).expand(torch.broadcast_shapes(q.batch_shape, p.batch_shape))

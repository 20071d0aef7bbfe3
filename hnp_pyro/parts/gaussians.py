"""The two Gaussian families. Both keep their parameters small when a plate expands them."""

import copy
import math
from functools import cached_property
from typing import NamedTuple

import torch
from pyro.distributions import Independent, Normal, TorchDistribution, constraints
from torch import Size, Tensor
from torch.distributions import kl_divergence, register_kl

from hnp_pyro import short_cuts
from hnp_pyro.predictive import linear

Shape = Size | list[int] | tuple[int, ...]
LOG_SQRT_2PI = math.log(2 * math.pi) / 2
MANY_VALUES = 2**17  # in a sample, from which its passes through memory cost more than a few extra operations


class _Gaussian(TorchDistribution):
    arg_constraints: dict[str, constraints.Constraint] = {}
    has_rsample = True

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Shape, _instance: None = None) -> "_Gaussian":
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


class DiagonalNormal(_Gaussian):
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


@register_kl(DiagonalNormal, DiagonalNormal)
def _kl_diagonal(q: DiagonalNormal, p: DiagonalNormal) -> Tensor:
    q_normal, p_normal = (Independent(Normal(d.loc, d.scale), len(d.event_shape)) for d in (q, p))
    return kl_divergence(q_normal, p_normal).expand(torch.broadcast_shapes(q.batch_shape, p.batch_shape))


class Fit(NamedTuple):
    log_evidence: Tensor  # up to a constant
    misfit: Tensor  # chi-square, with a degree of freedom for each row


class Readings(NamedTuple):
    """Linear observations of a weight vector: values = design . w + unit normal noise. Zero rows say nothing."""

    design: Tensor  # [..., N, F]
    values: Tensor  # [..., N]

    def times(self, factor: Tensor) -> "Readings":
        """The same readings with their noise divided by `factor` [..., N or 1]."""
        return Readings(self.design * factor[..., None], self.values * factor)

    def join(self, other: "Readings") -> "Readings":
        batch = torch.broadcast_shapes(self.values.shape[:-1], other.values.shape[:-1])
        design = torch.cat([part.design.expand(*batch, -1, -1) for part in (self, other)], -2)
        return Readings(design, torch.cat([part.values.expand(*batch, -1) for part in (self, other)], -1))

    def gram(self, variance: Tensor) -> Tensor:
        """[..., N, N]: the covariance of design . w when w ~ N(0, diag(variance))."""
        return (self.design * variance[..., None, :]) @ self.design.mT

    def cholesky(self, variance: Tensor) -> Tensor:
        """The Cholesky factor of the values' covariance."""
        return unit_cholesky(self.gram(variance))

    def fit(self, variance: Tensor) -> Fit:
        """How well w ~ N(0, diag(variance)) explains the values."""
        factor = self.cholesky(variance)
        misfit = whiten(factor, self.values[..., None]).square().sum((-2, -1))
        return Fit(-misfit / 2 - half_log_det(factor), misfit)

    def blurred(self, variance: Tensor) -> "Readings":
        """Readings of w + e, with unknown e ~ N(0, diag(variance)), restated as readings of w."""
        return self.whitened(self.cholesky(variance))

    def whitened(self, factor: Tensor) -> "Readings":
        """These values with noise whose Cholesky factor is `factor`, restated at unit noise."""
        return Readings(whiten(factor, self.design), whiten(factor, self.values[..., None])[..., 0])

    def compressed(self) -> "Readings":
        """The same likelihood in at most F + 1 rows. Skipped in training: QR has no gradient at low rank."""
        rows, features = self.design.shape[-2:]
        if rows <= features + 1 or self.design.requires_grad or self.values.requires_grad:
            return self
        design = self.design.expand(*self.values.shape, -1)
        triangle = torch.linalg.qr(torch.cat([design, self.values[..., None]], -1), mode="r").R
        return Readings(triangle[..., :-1], triangle[..., -1])


def unit_cholesky(gram: Tensor, scale: Tensor | None = None) -> Tensor:
    """chol(I + scale * gram), without the error check that would wait for the device."""
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    # LAPACK reads columns, and a symmetric matrix is its own transpose.
    return torch.linalg.cholesky_ex((gram + identity if scale is None else identity.addcmul(gram, scale)).mT).L


def whiten(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)


def half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


class ConditionedNormal(_Gaussian):
    """w ~ N(centre, diag(spread)) conditioned on readings of w - centre: Bayesian linear regression, event [O, F].

    The covariance is full, but all the work is done in the N x N space of the readings.
    """

    def __init__(self, centre: Tensor, spread: Tensor, readings: Readings) -> None:
        self.centre, self.spread, self.readings = centre, spread, readings
        self.factor = readings.cholesky(spread)
        self.residual = whiten(self.factor, readings.values[..., None])
        super().__init__(self.factor.shape[:-3], Size([self.factor.shape[-3], spread.shape[-1]]), validate_args=False)

    def observe(self, features: Tensor, y: Tensor, precision_root: Tensor) -> "ConditionedNormal":
        """Also given rows features [B, M, N, F] and y [B, M, N, O]; `precision_root` [..., O, N] is 1 / noise."""
        features = features.to(self.spread.dtype)
        more = Readings(features[..., None, :, :], (y - linear(features, self.centre)).mT).times(precision_root)
        return ConditionedNormal(self.centre, self.spread, self.readings.join(more))

    def recentred(self, shift: Tensor) -> "ConditionedNormal":
        """The same readings under a prior whose centre is moved by `shift`. The covariance stays as it is."""
        moved, (design, values) = copy.copy(self), self.readings
        moved.centre, moved.readings = self.centre + shift, Readings(design, values - _apply(design, shift))
        moved.residual = whiten(self.factor, moved.readings.values[..., None])
        return moved

    def widened(self, factor: Tensor) -> "ConditionedNormal":
        """The same mean, with every deviation times `factor` [..., O, 1]."""
        wide, factor = copy.copy(self), factor.to(self.spread.dtype)
        wide.spread, wide.readings = self.spread * factor.square(), self.readings.times(1 / factor)
        wide.residual = self.residual / factor[..., None]
        return wide

    @property
    def misfit(self) -> Tensor:
        """[..., O]: the readings' squared distance from what the prior expects, about one for each."""
        return self.residual.square().sum((-2, -1))

    @cached_property
    def _explained(self) -> Tensor:
        """[..., O, N, F], such that the covariance is diag(spread) - explained' explained."""
        return whiten(self.factor, self.readings.design) * self.spread[..., None, :]

    @property
    def _loc(self) -> Tensor:
        return self.centre + self._pull(self.residual)

    def _pull(self, whitened: Tensor) -> Tensor:
        """How far whitened residuals [..., N, 1] move w."""
        weights = torch.linalg.solve_triangular(self.factor.mT, whitened, upper=True)[..., 0]
        return self.spread * _apply(self.readings.design.mT, weights)

    @property
    def mean(self) -> Tensor:
        return self._loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return (self.spread - self._explained.square().sum(-2)).expand(self.shape())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        # Matheron's rule: draw from the prior, then correct by what the draw gets wrong about the readings.
        design, values = self.readings
        draw = self.spread.sqrt() * values.new_empty(self._extended_shape(sample_shape)).normal_()
        seen = _apply(design, draw)
        surprise = values - seen - torch.randn_like(seen)
        return self.centre + draw + self._pull(whiten(self.factor, surprise[..., None]))

    def log_prob(self, value: Tensor) -> Tensor:
        # Bayes' rule: prior times likelihood over evidence.
        offset = value - self.centre
        log_prior = -(offset.square() / self.spread + self.spread.log()).sum(-1) / 2 - offset.shape[-1] * LOG_SQRT_2PI
        log_likelihood = -(self.readings.values - _apply(self.readings.design, offset)).square().sum(-1) / 2
        log_evidence = -self.misfit / 2 - half_log_det(self.factor)
        return (log_prior + log_likelihood - log_evidence).sum(-1)

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance of features . w, [..., B, M, N, O]."""
        features = features.to(self.spread.dtype)
        explained = torch.einsum("...bmokf,bmnf->...bmokn", self._explained, features)
        variance = linear(features.square(), self.spread) - explained.square().sum(-2).mT
        return linear(features, self._loc), variance.clamp_min(0)


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.einsum("...ij,...j->...i", matrix, vector)

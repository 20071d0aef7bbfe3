"""Bayesian linear regression in the space of its rows."""

import copy
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Size, Tensor

from hnp_pyro.distributions.cholesky import half_log_det, unit_cholesky, whiten
from hnp_pyro.distributions.gaussians import LOG_SQRT_2PI, Gaussian, Shape
from hnp_pyro.predictive import linear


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


class ConditionedNormal(Gaussian):
    """w ~ N(centre, diag(spread)) conditioned on readings of w - centre: Bayesian linear regression, event [O, F].

    The covariance is full, but all the work is done in the N x N space of the readings.
    """

    def __init__(self, centre: Tensor, spread: Tensor, readings: Readings) -> None:
        self.centre, self.spread, self.readings = centre, spread, readings
        self.factor = readings.cholesky(spread)
        self.residual = whiten(self.factor, readings.values[..., None])
        super().__init__(self.factor.shape[:-3], Size([self.factor.shape[-3], spread.shape[-1]]), validate_args=False)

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

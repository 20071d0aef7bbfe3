"""Eq. 3 by Monte Carlo, with a closed form for each step that its part declares exact.

- A distribution with `from_noise(noise)` is a function of standard normal noise, so fixed, evenly spread noise serves.
- A distribution over w with `project(features)` is Gaussian, so f = features . w is too, and w need not be drawn.
- A likelihood with `marginal(mean, variance, z, context)` integrates a Gaussian f out.

Only the class that defines such a method declares it: a subclass may have changed the distribution.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from hnp_pyro.episode import Points
from hnp_pyro.prediction import Prediction, seeded

SAMPLED_W = 64  # at least this many draws of w for each z, where w has no closed form


def linear(features: Tensor, w: Tensor) -> Tensor:
    """f = features . w: [B, M, N, F] and [..., B, M, O, F] give [..., B, M, N, O]."""
    return torch.einsum("...bmof,bmnf->...bmon", w, features.to(w.dtype)).mT


def declares(part: Any, method: str) -> bool:
    return method in vars(type(part))


@lru_cache(maxsize=64)
def even_noise(count: int, size: int) -> Tensor:
    """[count, size] standard normal numbers, the same on every call. Their mean is exactly 0 and their variance 1."""
    if count == 1:
        return torch.zeros(1, size)
    half = torch.randn(count // 2, size, generator=torch.Generator().manual_seed(0), device="cpu")
    left, _, right = torch.linalg.svd(half, full_matrices=False)
    half = left @ right  # orthogonal, so the columns are as uncorrelated as so few rows allow
    noise = torch.cat([half, -half, half.new_zeros(count % 2, size)])
    return noise / noise.square().mean(0).sqrt()


class Predictive:
    """The tasks' functions, given the context."""

    def __init__(
        self,
        features: nn.Module,
        z_prior: nn.Module,
        w_prior: nn.Module,
        likelihood: Any,
        context: Points,
        z_samples: int,
        w_samples: int,
    ) -> None:
        self.features, self.z_prior, self.w_prior, self.likelihood = features, z_prior, w_prior, likelihood
        self.context, self.w_samples, device = context, w_samples, context.x.device
        over_z = z_prior(context)
        if declares(over_z, "from_noise"):
            self.z = over_z.from_noise(even_noise(z_samples, over_z.event_shape[0]).to(device)[:, None, None])
        else:
            with seeded(0, device):
                self.z = over_z.expand(context.task.shape).sample((4 * z_samples,))
        self.over_w = w_prior(self.z, context)
        self.w: Tensor | None = None
        if not declares(self.over_w, "project"):
            with seeded(1, device):
                self.w = self.over_w.expand(self.z.shape[:-1]).sample((max(w_samples, SAMPLED_W),))

    @torch.inference_mode()
    def __call__(self, x: Tensor) -> Prediction:
        features = self.features(x, self.context.task)
        if self.w is not None:
            return Prediction(self.likelihood(linear(features, self.w), self.z, self.context))
        mean, variance = self.over_w.project(features)
        if declares(self.likelihood, "marginal"):
            return Prediction(self.likelihood.marginal(mean, variance, self.z, self.context))
        f = torch.addcmul(mean.mT.contiguous(), variance.mT.sqrt(), self._output_noise(mean)).mT
        return Prediction(self.likelihood(f, self.z, self.context))

    @torch.no_grad()
    def sample_functions(self, x: Tensor, count: int, seed: int) -> Tensor:
        """[count, B, M, N, O] draws of f, without observation noise. Each task's rows share one z and one w."""
        features, draws = self.features(x, self.context.task), []
        with seeded(seed, x.device):
            over_z = self.z_prior(self.context).expand(self.context.task.shape)
            for start in range(0, count, len(self.z)):
                z = over_z.sample((min(len(self.z), count - start),))
                # A fresh view of the context, so that it does not keep every batch's posterior.
                over_w = self.w_prior(z, replace(self.context))
                draws.append(linear(features, over_w.expand(z.shape[:-1]).sample()))
        return torch.cat(draws)

    def _output_noise(self, mean: Tensor) -> Tensor:
        """[Nw, Nz, B, 1, O, 1]. Outputs take their noise in an order set by their rows, not by their names."""
        z_samples, outputs = len(self.z), mean.shape[-1]
        noise = even_noise(self.w_samples * z_samples, outputs).to(mean).reshape(self.w_samples, z_samples, outputs)
        return noise[..., self.context.once(_output_ranks)][:, :, :, None, :, None]


def _output_ranks(context: Points) -> Tensor:
    """[B, O]"""
    signature = context.x @ _arbitrary_direction(context.x.shape[-1]).to(context.x)
    return (context.y * signature).sum((1, 2)).argsort().argsort()


@lru_cache(maxsize=16)
def _arbitrary_direction(size: int) -> Tensor:
    return torch.linspace(0, 1000, size, device="cpu").sin()[:, None]

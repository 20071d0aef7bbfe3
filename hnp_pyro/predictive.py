"""Eq. 3 by Monte Carlo, with a closed form for each step that its part declares exact.

- A distribution with `from_noise(noise)` is a function of standard normal noise, so fixed, evenly spread noise serves.
- One with `quadrature(count)` gives nodes and weights of its own.
- A distribution over w with `project(features)` is Gaussian, so f = features . w is too, and w need not be drawn.
- A likelihood with `marginal(mean, variance, z, context)` integrates a Gaussian f out.

Only the class that defines such a method declares it: a subclass may have changed the distribution.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from hnp_pyro.distributions.warps import Warped
from hnp_pyro.episode import Points, as_columns
from hnp_pyro.prediction import ColumnPredictions, Prediction, seeded

# A hypothesis that is less probable is left out of the sum. It moves no band, but could swamp the moments.
NEGLIGIBLE = 1e-3
SAMPLED_W = 64  # at least this many draws of w for each z, where w has no closed form


def linear(features: Tensor, w: Tensor) -> Tensor:
    """f = features . w: [B, M, N, F] and [..., B, M, O, F] give [..., B, M, N, O]."""
    return torch.einsum("...bmof,...bmnf->...bmon", w, features.to(w.dtype)).mT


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


def view_like(context: Points, points: Points) -> Points:
    """The points as the context's hypothesis sees them."""
    return points if context.hypothesis is None else context.hypothesis.view(points)


def unwarped(rows: Any, points: Points) -> Any:
    """From a distribution over the points' y to one over y as it was given."""
    return rows if points.warp is None else Warped(rows, points.warp)


class Predictive:
    """The tasks' functions, given the context. Hypotheses are summed over, and lie to the left of [B, M]."""

    def __init__(
        self,
        features: nn.Module,
        z_prior: nn.Module,
        w_prior: nn.Module,
        likelihood: Any,
        h_prior: Any,
        context: Points,
        z_samples: int,
        w_samples: int,
    ) -> None:
        self.features, self.z_prior, self.w_prior, self.likelihood = features, z_prior, w_prior, likelihood
        self.w_samples, self.h_weights, z_weights, device = w_samples, None, None, context.x.device
        if h_prior is not None:
            probs = h_prior(context).probs.movedim(-1, 0)
            weights, h = probs.topk(max(1, int((probs > NEGLIGIBLE).sum(0).max())), 0)
            weights = weights * (weights > NEGLIGIBLE)
            context, self.h_weights = h_prior.given(h, context), (weights / weights.sum(0))[..., None]
        self.context, self.tasks = context, context.x.shape[:-2]
        over_z = z_prior(context)
        if declares(over_z, "quadrature"):
            self.z, z_weights = over_z.quadrature(z_samples)
        elif declares(over_z, "from_noise"):
            noise = even_noise(z_samples, over_z.event_shape[0]).to(device)
            self.z = over_z.from_noise(noise[(slice(None), *[None] * len(self.tasks))])
        else:
            with seeded(0, device):
                self.z = over_z.expand(self.tasks).sample((4 * z_samples,))
        self.weights = self.h_weights
        if z_weights is not None:
            z_weights = z_weights.view(-1, *[1] * (len(self.tasks) + 1))
            self.weights = z_weights if self.h_weights is None else z_weights * self.h_weights
        self.over_w = w_prior(self.z, context)
        self.w: Tensor | None = None
        if not declares(self.over_w, "project"):
            with seeded(1, device):
                self.w = self.over_w.expand(self.z.shape[:-1]).sample((max(w_samples, SAMPLED_W),))

    @torch.inference_mode()
    def __call__(self, x: Tensor) -> Prediction:
        query = self._query(x)
        return Prediction(unwarped(self._rows(query.x), query), self.weights)

    @torch.no_grad()
    def sample_functions(self, x: Tensor, count: int, seed: int) -> Tensor:
        """[count, B, M, N, O] draws of f, without observation noise. Each task's rows share one z and one w."""
        query, draws = self._query(x), []
        # A view of the context that is dropped afterwards, so that it does not keep every batch's posterior.
        context = replace(self.context)
        with seeded(seed, x.device):
            over_z = self.z_prior(context).expand(self.tasks)
            for start in range(0, count, len(self.z)):
                z = over_z.sample((min(len(self.z), count - start),))
                f = linear(query.x, self.w_prior(z, context).expand(z.shape[:-1]).sample())
                if self.h_weights is not None:
                    h = self.h_weights.flatten(1).T.multinomial(len(z), replacement=True).T
                    f = query.warp.inverse(f).take_along_dim(h[:, None, :, None, None, None], 1)[:, 0]
                draws.append(f)
        return torch.cat(draws)

    def _query(self, x: Tensor) -> Points:
        blank = x.new_zeros(*x.shape[:-1], 1)
        points = Points(self.features(x, self.context.task), blank, blank[..., 0] == 0, self.context.task, inputs=x)
        return view_like(self.context, points)

    def _rows(self, features: Tensor) -> Any:
        if self.w is not None:
            return self.likelihood(linear(features, self.w), self.z, self.context)
        mean, variance = self.over_w.project(features)
        if declares(self.likelihood, "marginal"):
            return self.likelihood.marginal(mean, variance, self.z, self.context)
        f = torch.addcmul(mean.mT.contiguous(), variance.mT.sqrt(), self._output_noise(mean)).mT
        return self.likelihood(f, self.z, self.context)

    def _output_noise(self, mean: Tensor) -> Tensor:
        """[Nw, Nz, B, 1, O, 1]. Outputs take their noise in an order set by their rows, not by their names."""
        z_samples, outputs = len(self.z), mean.shape[-1]
        noise = even_noise(self.w_samples * z_samples, outputs).to(mean).reshape(self.w_samples, z_samples, outputs)
        if self.h_weights is not None:  # there is one output
            return noise[..., None, None, None, None]
        return noise[..., self.context.once(_output_ranks)][:, :, :, None, :, None]


class ByColumn:
    """A `Predictive` whose episodes are the columns of other episodes, as a predictor of those."""

    def __init__(self, predictive: Predictive, columns: int) -> None:
        self.predictive, self.columns = predictive, columns

    def __call__(self, x: Tensor) -> ColumnPredictions:
        return ColumnPredictions(self.predictive(x.repeat_interleave(self.columns, 0)), self.columns)

    def sample_functions(self, x: Tensor, count: int, seed: int) -> Tensor:
        draws = self.predictive.sample_functions(x.repeat_interleave(self.columns, 0), count, seed)
        return as_columns(draws, self.columns)


def _output_ranks(context: Points) -> Tensor:
    """[B, O]"""
    signature = context.x @ _arbitrary_direction(context.x.shape[-1]).to(context.x)
    return (context.y * signature).sum((1, 2)).argsort().argsort()


@lru_cache(maxsize=16)
def _arbitrary_direction(size: int) -> Tensor:
    return torch.linspace(0, 1000, size, device="cpu").sin()[:, None]

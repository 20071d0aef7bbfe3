"""One setting of the hyperparameters, and the rows as it sees them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.distributions.hierarchy import Fit, Hierarchy
from hnp_pyro.distributions.ridge import product
from hnp_pyro.distributions.warps import Warp
from hnp_pyro.episode import Points
from hnp_pyro.parts.regression.hyperprior import Hyperparameters
from hnp_pyro.parts.regression.units import Units

SHARED_WAVES, OWN_WAVES = 48, 24
INTERCEPT = 2.0  # the prior deviation of the shared intercept
LEAST_NOISE = 1e-4
TREND_REACH = 2.5  # standard units, beyond which a trend in a variance levels off


class Hypothesis(NamedTuple):
    """Every tensor starts with the same dimensions [..., B]. L is the number of learned features."""

    values: Hyperparameters
    units: Units
    gain: Tensor  # [..., B, M, 1, 1]: of each task on the shared part; it may be negative
    expected: Tensor  # [..., B, M, N, 1]: each context row's y, as the other rows predict it
    outlier: Tensor  # [..., B, M, N, 1]: the share of its squared distance from that which counts as further noise
    weight: Tensor  # [..., B, M, N, 1]: the share of a row that each one counts for; 0 for padding
    learned_scale: Tensor  # [..., B, 2, L]: the prior deviations of the learned features' shared and own weights
    learned_mean: Tensor  # [..., B, M, L]: the prior mean of those shared weights, in prior deviations
    z: Tensor  # [..., B, M, 4]: corrections to the mean and the log deviation of z

    def view(self, points: Points, are_context: bool = False) -> Points:
        """Features with standard normal weights, and y warped so that its noise is standard normal too."""
        theta, units = self.values.by_name(), self.units
        x = _warp(*units[:4], theta["input_bend"].exp(), knee=0.0).forward(points.inputs)[0]
        warp = _warp(*units[4:], theta["bend"].double().exp(), theta["knee"])
        y, near = warp.forward(points.y)[0], x.clamp(-TREND_REACH, TREND_REACH)
        noise = (theta["noise"] + theta["task_noise"] + _dot(near, theta["noise_trend"])).exp() + LEAST_NOISE**2
        if are_context:
            noise = noise + self.outlier * (y - warp.forward(self.expected)[0]).float().square()
            noise = noise / self.weight.where(self.weight > 0, 1)
        precision_root = noise.rsqrt()
        row = precision_root * points.mask[..., None]
        shared, own = row * self.gain, row * ((theta["task_own"] + _dot(near, theta["own_trend"])) / 2).exp()
        per_input = math.log(x.shape[-1])
        learned = points.x[..., : self.learned_scale.shape[-1]]
        learned_shared, learned_own = self.learned_scale[..., None, None, :].unbind(-4)
        features = [
            *_waves(x, theta["relevance"], theta["roughness"], theta["shared"], shared, SHARED_WAVES),
            shared * x * ((theta["slope"] - per_input) / 2).exp(),
            row * INTERCEPT,
            row * learned * learned_shared,
            *_waves(x, theta["own_relevance"], theta["roughness"], theta["own"], own, OWN_WAVES),
            own * x * ((theta["own_slope"] - per_input) / 2).exp(),
            own * ((theta["level"] + theta["task_level"]) / 2).exp(),
            row * learned * learned_own,
        ]
        warp = warp._replace(gain=warp.gain * precision_root, shift=warp.shift * precision_root)
        return replace(points, x=torch.cat(features, -1), y=y * row, warp=warp, hypothesis=self)

    def log_gain_variance(self) -> Tensor:
        """[..., B, M, 1, 1]: of the prior."""
        theta = self.values.by_name()
        return theta["gain"] + theta["task_own"]

    def scale(self, misfit: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior of y's overall variance, as an inverse gamma: its estimate and its degrees of freedom."""
        prior = self.values.by_name()["confidence"].exp()[..., 0, 0, 0]
        freedom = prior + self.weight.sum((-3, -2, -1))
        return (prior + misfit) / freedom, freedom


def combined(function: Callable[..., Tensor], *hypotheses: Any) -> Any:
    """`function` of the hypotheses' matching tensors."""
    if isinstance(hypotheses[0], Tensor):
        return function(*hypotheses)
    return type(hypotheses[0])(*(combined(function, *parts) for parts in zip(*hypotheses)))


def stacked(families: Sequence[Hypothesis]) -> Hypothesis:
    """Along the first dimension. Those that lack the last family's learned features give them no variance."""
    size = families[-1].learned_scale.shape[-1]

    def widened(family: Hypothesis) -> Hypothesis:
        missing = 0, size - family.learned_scale.shape[-1]
        scale, mean = functional.pad(family.learned_scale, missing), functional.pad(family.learned_mean, missing)
        return family._replace(learned_scale=scale, learned_mean=mean)

    return combined(lambda *each: torch.cat(each), *map(widened, families))


def log_jacobian(seen: Points, y: Tensor) -> Tensor:
    """[..., B]: of the map from the context's y to its view. The copies of a row count once."""
    weight = seen.hypothesis.weight
    slope = seen.warp.forward(y)[1] / weight.where(weight > 0, 1).sqrt()
    return (weight * slope.log()).sum((-3, -2, -1))


class Solution(NamedTuple):
    hierarchy: Hierarchy
    fit: Fit


def solve(seen: Points) -> Solution:
    """The posterior of the weights, given a hypothesis's view of the context."""
    learned_mean, before = seen.hypothesis.learned_mean.double(), 2 * SHARED_WAVES + seen.inputs.shape[-1] + 1
    shared = before + learned_mean.shape[-1]
    hierarchy = Hierarchy(seen.x.double(), shared)
    fit = hierarchy.fit((seen.y - product(hierarchy.shared[..., before:], learned_mean[..., None]))[..., 0])
    prior_mean = functional.pad(learned_mean, (before, seen.x.shape[-1] - shared))
    return Solution(hierarchy, fit._replace(weights=fit.weights + prior_mean))


def log_marginal_likelihood(seen: Points, y: Tensor) -> Tensor:
    """[..., B]: a Student-t, since y's overall scale is integrated out."""
    hierarchy, fit = seen.once(solve)
    variance, freedom = seen.hypothesis.scale(fit.misfit)
    count = seen.hypothesis.weight.sum((-3, -2, -1))
    prior = freedom - count
    normaliser = (freedom / 2).lgamma() - (prior / 2).lgamma() + prior / 2 * prior.log() - count / 2 * math.log(math.pi)
    return normaliser - hierarchy.half_log_det - freedom / 2 * (variance * freedom).log() + log_jacobian(seen, y)


def _dot(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights).sum(-1, keepdim=True) / math.sqrt(x.shape[-1])


def _warp(loc: Tensor, scale: Tensor, floor: Tensor, reach: Tensor, bend: Tensor, knee: Tensor | float) -> Warp:
    """asinh(bend * (v - floor) - knee) of v in standard units, scaled to have value 0 and slope 1 at v = 0."""
    at_zero, rate = -floor * bend - knee, bend / scale
    gain, reach = (1 + at_zero.square()).sqrt() / bend, reach * bend
    return Warp(rate, at_zero - rate * loc, gain, -gain * at_zero.asinh(), at_zero - reach, at_zero + reach)


def _waves(x: Tensor, relevance: Tensor, roughness: Tensor, variance: Tensor, row: Tensor, count: int) -> list[Tensor]:
    """Cosines and sines whose inner product is a Matern kernel, by quadrature over its spectrum."""
    frequencies, radius, log_cell = (each.to(x) for each in _quadrature(x.shape[-1], count))
    nu = (-roughness).exp()
    log_density = log_cell - (nu + 0.5) * (radius.square() / (2 * nu)).log1p()
    amplitude = row * ((log_density.log_softmax(-1).clamp_min(-40) + variance) / 2).exp()
    angle = (x * relevance.exp()) @ frequencies
    return [amplitude * angle.cos(), amplitude * angle.sin()]


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _quadrature(inputs: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Frequencies [D, count] along fixed, evenly spread directions, their lengths, and the log width of their cells."""
    place = (torch.arange(count, dtype=torch.float32, device="cpu") + 0.5) * 3.2 / count
    radius = 1.3 * place.sinh()
    # Multiples of irrational numbers spread evenly, and are the same in every release of every library.
    steps = torch.arange(1, count + 1, dtype=torch.float64)[:, None] * torch.arange(2, inputs + 2).double().pow(1.37)
    normal = torch.special.ndtri((steps * math.sqrt(2)).frac().clamp(1e-3, 1 - 1e-3)).float()
    directions = normal / normal.norm(dim=-1, keepdim=True)
    return (directions * radius[:, None]).T.contiguous(), radius, place.cosh().log()

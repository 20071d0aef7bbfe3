"""What every model returns for its queries."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from pyro.distributions import Independent
from torch import Tensor
from torch.distributions import Distribution

from hnp_pyro.categorical import Softmax

BISECTIONS = 40
QUANTILE_DRAWS = 2048


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw repeatably, and leave the caller's random state as it was."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        (torch.cuda.default_generators[device.index or 0] if on_gpu else torch.default_generator).manual_seed(seed)
        yield


@dataclass(frozen=True)
class Prediction:
    """The predictive distribution of each query row: an even mixture of components."""

    components: Distribution  # batch [S..., B, M, N], event [O]

    @classmethod
    def of_classes(cls, probs: Tensor) -> "Prediction":
        """From class probabilities [B, M, N, O]."""
        return cls(Softmax(probs.clamp_min(1e-30).log()[None]))

    @property
    def _mixed(self) -> tuple[int, ...]:
        return tuple(range(len(self.components.batch_shape) - 3))

    @property
    def mean(self) -> Tensor:
        """[B, M, N, O]; for classes, their probabilities."""
        return self.components.mean.mean(self._mixed)

    @property
    def stddev(self) -> Tensor:
        return (self.components.variance + (self.components.mean - self.mean).square()).mean(self._mixed).sqrt()

    def log_prob(self, y: Tensor) -> Tensor:
        """[B, M, N]"""
        each = self.components.log_prob(y).flatten(0, -4)
        return each.logsumexp(0) - math.log(len(each))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """[levels, B, M, N, O], by bisection where the components have a CDF and by sampling otherwise."""
        mean, stddev = self.mean, self.stddev
        level = mean.new_tensor(levels)
        columns = self.components.base_dist if isinstance(self.components, Independent) else self.components
        if type(columns).cdf is Distribution.cdf:
            with seeded(0, mean.device):
                draws = columns.sample((max(1, QUANTILE_DRAWS // self.components.batch_shape[:-3].numel()),))
            return draws.flatten(0, -5).quantile(level, dim=0)
        level = level.reshape(-1, *[1] * mean.dim())
        # Cantelli's inequality brackets every quantile.
        low, high = mean - stddev * ((1 - level) / level).sqrt(), mean + stddev * (level / (1 - level)).sqrt()
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            is_below = torch.stack([columns.cdf(each).mean(self._mixed) for each in middle]) < level
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return (low + high) / 2

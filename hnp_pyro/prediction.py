"""What every model returns for its queries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from pyro.distributions import Independent, OneHotCategorical
from torch import Tensor
from torch.distributions import Distribution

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
    """The predictive distribution of each query row: an even mixture of S components."""

    components: Distribution  # batch [S, B, M, N], event [O]

    @classmethod
    def of_classes(cls, probs: Tensor) -> "Prediction":
        """From class probabilities [B, M, N, O]."""
        return cls(OneHotCategorical(probs[None], validate_args=False))

    @property
    def mean(self) -> Tensor:
        """[B, M, N, O]; for classes, their probabilities."""
        return self.components.mean.mean(0)

    @property
    def stddev(self) -> Tensor:
        return (self.components.variance + (self.components.mean - self.mean).square()).mean(0).sqrt()

    def log_prob(self, y: Tensor) -> Tensor:
        """[B, M, N]"""
        each = self.components.log_prob(y)
        return each.logsumexp(0) - torch.tensor(len(each)).log()

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """[levels, B, M, N, O], by bisection where the components have a CDF and by sampling otherwise."""
        mean, stddev = self.mean, self.stddev
        level = mean.new_tensor(levels)
        columns = self.components.base_dist if isinstance(self.components, Independent) else self.components
        if type(columns).cdf is Distribution.cdf:
            with seeded(0, mean.device):
                draws = columns.sample((max(1, QUANTILE_DRAWS // columns.batch_shape[0]),))
            return draws.flatten(0, 1).quantile(level, dim=0)
        level = level.reshape(-1, *[1] * mean.dim())
        # Cantelli's inequality brackets every quantile.
        low, high = mean - stddev * ((1 - level) / level).sqrt(), mean + stddev * (level / (1 - level)).sqrt()
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            is_below = columns.cdf(middle[:, None]).mean(1) < level
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return (low + high) / 2

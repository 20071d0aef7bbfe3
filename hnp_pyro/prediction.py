"""What every model returns for its queries."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from pyro.distributions import Independent
from torch import Tensor
from torch.distributions import Distribution

from hnp_pyro.categorical import Softmax
from hnp_pyro.distributions.warps import Warped
from hnp_pyro.episode import as_columns, as_episodes

BISECTIONS = 26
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
    """The predictive distribution of each query row: a mixture of components."""

    components: Distribution  # batch [S..., B, M, N], event [O]
    weights: Tensor | None = None  # [..., B, 1, 1], for the last of the dimensions S. The others are mixed evenly

    @classmethod
    def of_classes(cls, probs: Tensor) -> "Prediction":
        """From class probabilities [B, M, N, O]."""
        return cls(Softmax(probs.clamp_min(1e-30).log()[None]))

    @property
    def mean(self) -> Tensor:
        """[B, M, N, O]; for classes, their probabilities."""
        return self._mix(self.components.mean)

    @property
    def stddev(self) -> Tensor:
        return self._mix(self.components.variance + (self.components.mean - self.mean).square()).sqrt()

    def log_prob(self, y: Tensor) -> Tensor:
        """[B, M, N]"""
        each = self.components.log_prob(y)
        each = (each + self._relative_weights.log()).flatten(0, -4)
        return each.logsumexp(0) - math.log(len(each))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """[levels, B, M, N, O], by bisection of the CDF."""
        mean, stddev, cdf = self.mean, self.stddev, _cdf_of(self.components)
        found = []
        for level in levels:
            # Cantelli's inequality brackets every quantile.
            low, high = mean - stddev * math.sqrt((1 - level) / level), mean + stddev * math.sqrt(level / (1 - level))
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                is_below = self._mix(cdf(middle)) < level
                low, high = middle.where(is_below, low), high.where(is_below, middle)
            found.append((low + high) / 2)
        return torch.stack(found)

    def _mix(self, values: Tensor) -> Tensor:
        weighed = values if self.weights is None else values * self._relative_weights[..., None]
        return weighed.mean(tuple(range(values.dim() - 4)))

    @property
    def _relative_weights(self) -> Tensor:
        """Their mean is 1."""
        return torch.tensor(1.0) if self.weights is None else self.weights * self.weights.shape[:-3].numel()


def _cdf_of(rows: Distribution) -> Callable[[Tensor], Tensor]:
    """Of each column on its own, and from draws where the distribution has none."""
    if isinstance(rows, Warped):
        of_base = _cdf_of(rows.base)
        return lambda y: of_base(rows.warp.forward(y)[0])
    columns = rows.base_dist if isinstance(rows, Independent) else rows
    if type(columns).cdf is not Distribution.cdf:
        return columns.cdf
    with seeded(0, rows.mean.device):
        draws = columns.sample((max(1, QUANTILE_DRAWS // rows.batch_shape[:-3].numel()),))
    return lambda y: (draws <= y).to(y).mean(0)


class ColumnPredictions(Prediction):
    """Independent columns, each predicted as an episode of its own."""

    def __init__(self, each: Prediction, columns: int) -> None:
        super().__init__(each.components, each.weights)
        self.each, self.columns = each, columns

    @property
    def mean(self) -> Tensor:
        return as_columns(self.each.mean, self.columns)

    @property
    def stddev(self) -> Tensor:
        return as_columns(self.each.stddev, self.columns)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.each.log_prob(as_episodes(y)).unflatten(0, (-1, self.columns)).sum(1)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return as_columns(self.each.quantiles(levels), self.columns)

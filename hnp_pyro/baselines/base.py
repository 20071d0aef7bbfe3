"""What the baselines share: a context is encoded once, and each query row is decoded on its own."""

from abc import abstractmethod
from functools import partial
from typing import Any

import pyro
import torch
from pyro.distributions import OneHotCategorical, TorchDistribution
from torch import Tensor

from hnp_pyro.contract import Model, Predictor, Settings, Spec
from hnp_pyro.episode import Episode, Points
from hnp_pyro.errors import InputError
from hnp_pyro.model import each_task
from hnp_pyro.prediction import Prediction

META_TRAINING = {
    "classification": Settings(750, batch=2, learning_rate=3e-4, queries=5),
    "regression": Settings(4000, batch=16, learning_rate=8e-3),
}


class Baseline(Model):
    """With `pooled`, every task is shown the contexts of all tasks as one set; otherwise only its own."""

    def __init__(self, spec: Spec, pooled: bool, settings: Settings | None = None) -> None:
        super().__init__(spec, settings or META_TRAINING[spec.kind])
        self.pooled = pooled

    @abstractmethod
    def encode(self, context: Points) -> Any:
        """All that the queries need of the context. Its task axis has size 1 when the tasks are pooled."""

    @abstractmethod
    def decode(self, state: Any, x: Tensor) -> TorchDistribution:
        """p(y | x, context), with batch [B, M, N], or [S, B, M, N] for a mixture."""

    def model(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        self.declare_parameters()
        rows = self.decode(self.encode(self.shown(episode.context)), episode.target.x)
        with each_task(episode):
            observe(rows, episode.target)

    @torch.no_grad()
    def condition(self, context: Points) -> Predictor:
        return partial(self._predict, self.encode(self.shown(context)))

    def shown(self, context: Points) -> Points:
        if not self.pooled:
            return context
        x, y, mask = (each.flatten(1, 2)[:, None] for each in (context.x, context.y, context.mask))
        return Points(x, y, mask, torch.zeros_like(context.task[:, :1]))

    @torch.no_grad()
    def _predict(self, state: Any, x: Tensor) -> Prediction:
        rows = self.decode(state, x)
        return Prediction(rows.expand(torch.broadcast_shapes(rows.batch_shape, (1, *x.shape[:-1]))))


def observe(rows: TorchDistribution, target: Points) -> None:
    pyro.sample("y", rows.mask(target.mask).to_event(1), obs=target.y)


def over_classes(logits: Tensor) -> OneHotCategorical:
    return OneHotCategorical(logits=logits, validate_args=False)


def require_classes(spec: Spec) -> None:
    if spec.kind != "classification":
        raise InputError("This baseline only classifies: for regression, choose cnp, np, anp or tnp-d.")

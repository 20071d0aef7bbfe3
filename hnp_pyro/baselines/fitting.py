"""Gradient descent within an episode, for MAML and the multi-task baselines."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from hnp_pyro.baselines.base import Baseline, over_classes, require_classes
from hnp_pyro.baselines.networks import Positive
from hnp_pyro.contract import Settings, Spec
from hnp_pyro.episode import Points
from hnp_pyro.prediction import seeded

Weights = list[Tensor]  # each starts with the axes [B, M], or [B, 1] where the tasks share it
STEPS, RATE, MOMENTUM = 15, 2.0, 0.7


def descend(
    loss: Callable[[Weights], Tensor], weights: Weights, steps: int, rate: Tensor | float, momentum: float = 0.0
) -> Weights:
    """Heavy-ball descent. Where gradients are on, they flow back through all of its steps."""
    is_differentiated, velocity = torch.is_grad_enabled(), [torch.zeros_like(each) for each in weights]
    for _ in range(steps):
        if not is_differentiated:
            weights = [each.detach().requires_grad_() for each in weights]
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss(weights), weights, create_graph=is_differentiated)
        velocity = [gradient.add(each, alpha=momentum) for gradient, each in zip(gradients, velocity)]
        weights = [each - rate * change for each, change in zip(weights, velocity)]
    return weights


def cross_entropy(logits: Tensor, context: Points, log_normaliser: Tensor | None = None) -> Tensor:
    """Each task's sum over its rows, divided by its rows per class so that one rate suits any ways and shots."""
    log_normaliser = logits.logsumexp(-1) if log_normaliser is None else log_normaliser
    rows = (log_normaliser - (logits * context.y).sum(-1)) * context.mask
    return (rows.sum(-1) / context.y.sum(-2).amax(-1).clamp_min(1)).sum()


def zero_weights(context: Points, tasks: int) -> Tensor:
    """[B, tasks, O, D]"""
    return context.x.new_zeros(len(context.x), tasks, context.y.shape[-1], context.x.shape[-1])


class FittedToEpisode(Baseline):
    """A multi-task method, fitted afresh to the contexts of each episode. Stopping after 15 steps regularises it.

    Training on earlier episodes sets only its temperature, which changes no predicted class.
    """

    def __init__(self, spec: Spec, *, pooled: bool = False, tie: float = 0.0) -> None:
        require_classes(spec)
        super().__init__(spec, pooled, Settings(50, batch=2, learning_rate=3e-3, queries=5))
        self.scale, self.tie = Positive(1.5), tie

    @abstractmethod
    def start(self, context: Points) -> Weights: ...

    def logits(self, weights: Weights, x: Tensor) -> Tensor:
        return x @ weights[0].mT

    def loss(self, weights: Weights, context: Points) -> Tensor:
        return cross_entropy(self.logits(weights, context.x), context)

    @torch.no_grad()
    def encode(self, context: Points) -> Weights:
        with seeded(0, context.x.device):
            rate = RATE / max(1, self.tie)  # a stiffer penalty needs shorter steps
            return descend(lambda weights: self.loss(weights, context), self.start(context), STEPS, rate, MOMENTUM)

    def decode(self, state: Weights, x: Tensor) -> TorchDistribution:
        return over_classes(self.scale() * self.logits(state, x))

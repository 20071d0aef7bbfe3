"""Model-agnostic meta-learning (Finn et al., 2017)."""

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from hnp_pyro.baselines.base import Baseline, over_classes, require_classes
from hnp_pyro.baselines.fitting import Weights, cross_entropy, descend
from hnp_pyro.baselines.networks import Positive
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points

HIDDEN, INNER_STEPS = 32, 3


class MAML(Baseline):
    """Starting weights from which a few gradient steps on the context classify well, learned through those steps.

    Chosen here: a hidden layer of 32 units beside a direct linear path, all adapted in three second-order steps. The
    step size and a temperature are learned. Every class starts from the same output weights, so any ways are served.
    """

    def __init__(self, spec: Spec, *, pooled: bool = False) -> None:
        require_classes(spec)
        super().__init__(spec, pooled)
        self.hidden = nn.Parameter(torch.randn(HIDDEN, spec.width) / spec.width**0.5)
        self.output = nn.Parameter(torch.zeros(spec.width + HIDDEN))
        self.rate, self.scale = Positive(1.0), Positive(4.0)

    def encode(self, context: Points) -> Weights:
        each, classes = context.task.shape, context.y.shape[-1]
        start = [self.hidden.expand(*each, -1, -1), self.output.expand(*each, classes, -1)]
        return descend(lambda now: cross_entropy(_logits(now, context.x), context), start, INNER_STEPS, self.rate())

    def decode(self, state: Weights, x: Tensor) -> TorchDistribution:
        return over_classes(self.scale() * _logits(state, x))


def _logits(weights: Weights, x: Tensor) -> Tensor:
    hidden, output = weights
    return torch.cat([x, (x @ hidden.mT).tanh()], -1) @ output.mT

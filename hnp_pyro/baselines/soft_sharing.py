"""Soft parameter sharing: a model for each task, tied to the others by a penalty."""

from torch import Tensor

from hnp_pyro.baselines.fitting import FittedToEpisode, Weights, zero_weights
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points


class SoftSharing(FittedToEpisode):
    """Chosen here: linear classifiers, each paying tie / 2 times its squared distance from the mean of them all.

    Unlike a penalty between neighbours, that does not depend on the tasks' order. With `tie=0` tasks learn alone.
    """

    def __init__(self, spec: Spec, *, tie: float = 1.0) -> None:
        super().__init__(spec, tie=tie)

    def start(self, context: Points) -> Weights:
        return [zero_weights(context, context.x.shape[1])]

    def loss(self, weights: Weights, context: Points) -> Tensor:
        apart = weights[0] - weights[0].mean(1, keepdim=True)
        return super().loss(weights, context) + self.tie / 2 * apart.square().sum()

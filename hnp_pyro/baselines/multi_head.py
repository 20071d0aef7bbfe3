"""Hard parameter sharing: a shared trunk, and a head for each task."""

from torch import Tensor

from hnp_pyro.baselines.fitting import FittedToEpisode, Weights, zero_weights
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points

HEAD_PACE = 0.1


class MultiHead(FittedToEpisode):
    """Chosen here: the trunk is one linear layer on the features, with a unit for each class.

    Each head is an affine map of those units. The heads start as the identity and move slowly, since one sees few rows.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)

    def start(self, context: Points) -> Weights:
        classes = context.y.shape[-1]
        return [zero_weights(context, 1), context.x.new_zeros(*context.task.shape, classes + 1, classes)]

    def logits(self, weights: Weights, x: Tensor) -> Tensor:
        trunk, heads = weights
        hidden = x @ trunk.mT / heads.shape[1] ** 0.5  # the trunk collects every task's gradient
        return hidden + HEAD_PACE * (hidden @ heads[..., :-1, :] + heads[..., -1:, :])

"""Prototypical networks (Snell et al., 2017)."""

from pyro.distributions import TorchDistribution
from torch import Tensor

from hnp_pyro.baselines.base import Baseline, over_classes, require_classes
from hnp_pyro.baselines.networks import Embedding, Positive, group_mean
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points


class ProtoNet(Baseline):
    """A softmax over squared distances to the class means, in a learned embedding.

    Chosen here: the embedding is a residual MLP onto the unit sphere, and the temperature is learned. A class with no
    rows counts as a prototype at right angles to the query.
    """

    def __init__(self, spec: Spec, *, pooled: bool = False) -> None:
        require_classes(spec)
        super().__init__(spec, pooled)
        self.embed, self.scale = Embedding(spec), Positive(12.0)

    def encode(self, context: Points) -> tuple[Tensor, Tensor]:
        prototypes = group_mean((self.embed(context.x), context.y))
        return prototypes, prototypes.square().sum(-1).where(context.y.any(-2), 1)

    def decode(self, state: tuple[Tensor, Tensor], x: Tensor) -> TorchDistribution:
        prototypes, squared_length = state
        return over_classes(self.scale() * (self.embed(x) @ prototypes.mT - squared_length[..., None, :] / 2))

"""Dense Gaussian processes for few-shot learning (Wang et al., 2021)."""

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.baselines.base import Baseline, over_classes, require_classes
from hnp_pyro.baselines.networks import Embedding, Positive
from hnp_pyro.contract import Spec
from hnp_pyro.distributions.cholesky import unit_cholesky, whiten
from hnp_pyro.episode import Points

INDUCING = 16
State = tuple[Tensor, Tensor, Tensor, Tensor]  # points, 1 / their noise, the Cholesky factor, whitened targets


class DGP(Baseline):
    """A GP with a deep kernel, conditioned on the context and on inducing points that all episodes share.

    Chosen here: an RBF kernel on the embedding, and exact regression on centred one-hot labels in place of variational
    inference. The 16 learned inducing points favour no class. The posterior variance tempers the softmax.
    """

    def __init__(self, spec: Spec, *, pooled: bool = False) -> None:
        require_classes(spec)
        super().__init__(spec, pooled)
        self.embed, self.inducing = Embedding(spec), nn.Parameter(torch.randn(INDUCING, spec.width) / spec.width**0.5)
        self.sharpness, self.noise, self.scale = Positive(0.5), Positive(0.6), Positive(20.0)

    def encode(self, context: Points) -> State:
        inducing = functional.normalize(self.inducing, dim=-1).expand(*context.task.shape, -1, -1)
        points = torch.cat([self.embed(context.x), inducing], -2)
        weight = functional.pad(context.mask, (0, INDUCING), value=True)[..., None] / self.noise()
        factor = unit_cholesky(weight * self._kernel(points, points) * weight.mT)
        labels = functional.pad(context.y - context.y.mean(-1, keepdim=True), (0, 0, 0, INDUCING))
        return points, weight, factor, whiten(factor, weight * labels)

    def decode(self, state: State, x: Tensor) -> TorchDistribution:
        points, weight, factor, labels = state
        explained = whiten(factor, weight * self._kernel(points, self.embed(x))).mT
        variance = 1 - explained.square().sum(-1, keepdim=True)
        return over_classes(self.scale() * (explained @ labels) * (1 + variance).rsqrt())

    def _kernel(self, rows: Tensor, others: Tensor) -> Tensor:
        return (self.sharpness() * (rows @ others.mT - 1)).exp()

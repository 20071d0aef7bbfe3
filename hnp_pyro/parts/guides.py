"""Guides that reuse a prior's network, as neural processes do."""

from torch import Tensor, nn
from torch.distributions import Distribution

from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.episode import Points
from hnp_pyro.predictive import linear


class OnTargets(nn.Module):
    """Eq. 4's guides, for z or w: the network shown the targets instead of the context."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *given: Tensor | Points) -> Distribution:
        *z, _context, target = given
        if hasattr(self.network, "read_together"):
            self.network.read_together(*given)  # type: ignore[operator]
        return self.network(*z, target)


class OnAllRows(nn.Module):
    """q(z | C[m], T[m]): the network shown the context and the targets."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, context: Points, target: Points) -> Distribution:
        return self.network(context.join(target))


class NewtonGuide(nn.Module):
    """q(w | z[m], C[1:M], T[m]) under a softmax: the prior, moved by one damped step up the targets' likelihood."""

    def __init__(self, prior: nn.Module) -> None:
        super().__init__()
        self.prior = prior
        self.log_curvature = nn.Parameter(Tensor([-1.0]))

    def forward(self, z: Tensor, context: Points, target: Points) -> DiagonalNormal:
        prior = self.prior(z, context)
        probs = linear(target.x, prior.loc).softmax(-1) * target.mask[..., None]
        gradient = (target.y - probs).mT @ target.x
        curvature = (probs * (1 - probs)).sum(-2)[..., None] * self.log_curvature.exp()
        step = 1 / (prior.scale**-2 + curvature)
        return DiagonalNormal(prior.loc + step * gradient, prior.scale, event_dims=2)

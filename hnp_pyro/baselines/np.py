"""The neural process (Garnelo et al., 2018), as a Pyro model and guide."""

from dataclasses import replace
from typing import Any

import pyro
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.nn import functional

from hnp_pyro.baselines.base import Baseline, observe
from hnp_pyro.baselines.networks import MIN_SCALE, WIDTH, group_mean, networks_for
from hnp_pyro.contract import Spec
from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.episode import Episode, Points
from hnp_pyro.model import each_task
from hnp_pyro.parts.attention import mlp
from hnp_pyro.predictive import even_noise

PREDICTION_SAMPLES = 16


class NP(Baseline):
    """All that the decoder learns of the context passes through a Gaussian z. The guide also sees the task's targets.

    Chosen here: for classes z has a block for each class, and its KL term, which sums over all of them, has
    a weight of 0.02. Predictions mix 16 fixed draws of z.
    """

    attends = False

    def __init__(self, spec: Spec, *, pooled: bool = False) -> None:
        super().__init__(spec, pooled)
        self.networks = networks_for(spec, self.attends)
        self.head = mlp(self.networks.width, WIDTH, 2 * self.networks.width, starts_at_zero=True)
        if spec.kind == "classification":
            self.settings = replace(self.settings, kl_weight=0.02)

    def model(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        self.declare_parameters()
        prior, keys = self._prior_and_keys(self.shown(episode.context))
        with each_task(episode):
            with poutine.scale(scale=kl_weight):
                z = pyro.sample("z", prior)
            observe(self.networks(episode.target.x, z, keys), episode.target)

    def guide(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        posterior = self._over_z(self.networks.rows(self.shown(episode.context)), self.networks.rows(episode.target))
        with each_task(episode), poutine.scale(scale=kl_weight):
            pyro.sample("z", posterior)

    def encode(self, context: Points) -> tuple[Tensor, Any]:
        prior, keys = self._prior_and_keys(context)
        noise = even_noise(PREDICTION_SAMPLES, prior.event_shape.numel()).to(context.x)
        return prior.from_noise(noise.reshape(-1, 1, 1, *prior.event_shape)), keys

    def decode(self, state: tuple[Tensor, Any], x: Tensor) -> TorchDistribution:
        return self.networks(x, *state)

    def _prior_and_keys(self, context: Points) -> tuple[DiagonalNormal, Any]:
        rows, shares = self.networks.rows(context)
        return self._over_z((rows, shares)), self.networks.keys(context, rows) if self.attends else None

    def _over_z(self, *sets: tuple[Tensor, Tensor]) -> DiagonalNormal:
        r = group_mean(*sets)
        unit = r.shape[-1] ** -0.5 if self.spec.kind == "classification" else 1.0  # the size of one of r's entries
        shift, spread = self.head(r / unit).chunk(2, -1)
        return DiagonalNormal(r + unit * shift, unit * (functional.softplus(spread - 1) + MIN_SCALE), event_dims=2)

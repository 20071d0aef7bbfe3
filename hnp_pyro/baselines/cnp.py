"""The conditional neural process (Garnelo et al., 2018)."""

from pyro.distributions import TorchDistribution
from torch import Tensor

from hnp_pyro.baselines.base import Baseline
from hnp_pyro.baselines.networks import group_mean, networks_for
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points


class CNP(Baseline):
    """The decoder is given the mean of the encoded context rows.

    Chosen here: for classes the mean is taken class by class, and one decoder scores every class.
    """

    def __init__(self, spec: Spec, *, pooled: bool = False) -> None:
        super().__init__(spec, pooled)
        self.networks = networks_for(spec)

    def encode(self, context: Points) -> Tensor:
        return group_mean(self.networks.rows(context))

    def decode(self, state: Tensor, x: Tensor) -> TorchDistribution:
        return self.networks(x, state)

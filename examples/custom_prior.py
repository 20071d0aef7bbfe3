"""Replace the prior over z with a Laplace distribution, then train, evaluate, save and reload."""

import sys
from tempfile import TemporaryDirectory

from pyro.distributions import Laplace, TorchDistribution
from torch import nn

import hnp_pyro
from hnp_pyro.data.synthetic import gp_pool


class LaplacePrior(nn.Module):
    """p(z | context), with heavier tails around what the transformer infers."""

    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, context: hnp_pyro.Points) -> TorchDistribution:
        gaussian = self.transformer(context)
        return Laplace(gaussian.mean, gaussian.stddev).to_event(1)


def laplace_hnp(spec: hnp_pyro.Spec) -> hnp_pyro.HNP:
    model = hnp_pyro.default(spec)
    model.z_prior = LaplacePrior(model.z_prior)
    return model


if __name__ == "__main__":
    model = hnp_pyro.train(gp_pool(1000), laplace_hnp, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    with TemporaryDirectory() as folder:
        hnp_pyro.save(model, folder)
        reloaded = hnp_pyro.load(folder, custom=[laplace_hnp])
    print(hnp_pyro.evaluate(reloaded, gp_pool(100, seed=1), episodes=30))

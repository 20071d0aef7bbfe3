"""Replace the guide for z with a full-covariance Gaussian, then train, evaluate, save and reload."""

import sys
from tempfile import TemporaryDirectory

import torch
from pyro.distributions import MultivariateNormal
from torch import nn

import hnp_pyro
from hnp_pyro.data.synthetic import gp_pool


class CorrelatedGuide(nn.Module):
    """q(z | context, targets), in which a task's scale and noise can trade off."""

    def __init__(self, diagonal: nn.Module, size: int) -> None:
        super().__init__()
        self.diagonal, self.coupling = diagonal, nn.Parameter(torch.zeros(size, size))

    def forward(self, context: hnp_pyro.Points, target: hnp_pyro.Points) -> MultivariateNormal:
        gaussian = self.diagonal(context, target)
        shape = self.coupling.tril(-1) + self.coupling.diagonal().exp().diag()
        return MultivariateNormal(gaussian.mean, scale_tril=gaussian.stddev[..., None] * shape)


def correlated_hnp(spec: hnp_pyro.Spec) -> hnp_pyro.HNP:
    model = hnp_pyro.default(spec)
    model.z_guide = CorrelatedGuide(model.z_guide, model.z_size)
    return model


if __name__ == "__main__":
    model = hnp_pyro.train(gp_pool(1000), correlated_hnp, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    with TemporaryDirectory() as folder:
        hnp_pyro.save(model, folder)
        reloaded = hnp_pyro.load(folder, custom=[correlated_hnp])
    print(hnp_pyro.evaluate(reloaded, gp_pool(100, seed=1), episodes=30))

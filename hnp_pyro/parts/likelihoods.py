"""p(y | f), where f = features(x) . w is [..., B, M, N, O]. Each returns a distribution over one row's y."""

from typing import Any

import torch
from pyro.distributions import Independent, Normal, StudentT
from scipy.special import stdtr
from torch import Tensor, nn

from hnp_pyro.categorical import Softmax
from hnp_pyro.episode import Points


class SoftmaxLikelihood(nn.Module):
    def forward(self, f: Tensor, z: Tensor, context: Points) -> Softmax:
        return Softmax(f)


class GaussianLikelihood(nn.Module):
    """`noise(z, context)` gives each task's standard deviations, [..., B, M, O]."""

    def __init__(self, noise: nn.Module) -> None:
        super().__init__()
        self.noise = noise

    def forward(self, f: Tensor, z: Tensor, context: Points) -> Independent:
        return Normal(f, self.noise(z, context)[..., None, :], validate_args=False).to_event(1)

    def marginal(self, mean: Tensor, variance: Tensor, z: Tensor, context: Points) -> Independent:
        """p(y) when f ~ N(mean, variance)."""
        scale = (variance + self.noise(z, context)[..., None, :].square()).sqrt()
        return Normal(mean, scale, validate_args=False).to_event(1)


class _StudentTWithCdf(StudentT):
    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> "_StudentTWithCdf":
        return super().expand(batch_shape, self._get_checked_instance(_StudentTWithCdf, _instance))

    def cdf(self, value: Tensor) -> Tensor:
        standard = ((value - self.loc) / self.scale).detach().cpu()
        return torch.from_numpy(stdtr(self.df.detach().cpu().numpy(), standard.numpy())).to(self.loc)


class StudentTLikelihood(nn.Module):
    """Heavy-tailed noise, for targets with outliers. The degrees of freedom are learned and stay above 2."""

    def __init__(self, noise: nn.Module, df: float = 4.0) -> None:
        super().__init__()
        self.noise = noise
        self.log_excess_df = nn.Parameter(torch.tensor(df - 2.0).log())

    def forward(self, f: Tensor, z: Tensor, context: Points) -> Independent:
        df, scale = 2 + self.log_excess_df.exp().to(f), self.noise(z, context)[..., None, :].to(f)
        return _StudentTWithCdf(df, f, scale, validate_args=False).to_event(1)

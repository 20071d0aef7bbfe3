"""The Gaussian hierarchy, solved exactly in time linear in the tasks.

    y[m] = shared[m] u + own[m] v[m] + e[m],    with u, every v[m] and every e[m] standard normal.

Task m's weights are w[m] = [u; v[m]], and its features [shared[m], own[m]]. Rows that are zeros say nothing.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Size, Tensor

from hnp_pyro.distributions.gaussians import LOG_SQRT_2PI, Gaussian, Shape
from hnp_pyro.distributions.ridge import Ridge, Root, product


class Fit(NamedTuple):
    weights: Tensor  # [..., M, F]: the mean of each w[m]
    residual: Tensor  # [..., M, N]: y - features . weights, which is also K^-1 y for y's covariance K
    misfit: Tensor  # [...]: y' K^-1 y


class Hierarchy:
    """`features` are [..., M, N, F], and the first `shared` of them have the weights u."""

    def __init__(self, features: Tensor, shared: int) -> None:
        self.features, self.sizes = features, [shared, features.shape[-1] - shared]
        self.shared, own = features.split(self.sizes, -1)
        self.over_v = Ridge(own)
        self._without_v = self.over_v.rows_root()
        self.over_u = Ridge((self._without_v @ self.shared).flatten(-3, -2))
        self.half_log_det = self.over_v.half_log_det.sum(-1) + self.over_u.half_log_det  # of K

    def fit(self, y: Tensor) -> Fit:
        """y is [..., M, N]."""
        u = self.over_u.fit((self._without_v @ y[..., None]).flatten(-3, -2))[..., None, :, :]
        left = y[..., None] - product(self.shared, u)
        v = self.over_v.fit(left)
        residual = (left - product(self.over_v.design, v))[..., 0]
        misfit = residual.square().sum((-2, -1)) + u.square().sum((-3, -2, -1)) + v.square().sum((-3, -2, -1))
        return Fit(torch.cat([u.expand(*v.shape[:-2], -1, 1), v], -2)[..., 0], residual, misfit)

    def leverage(self) -> tuple[Tensor, Tensor]:
        """The gradient of `half_log_det` in the features [..., M, N, F], and the diagonal of K^-1 [..., M, N]."""
        of_shared = self._without_v.T @ self.over_u.gain().unflatten(-2, self.shared.shape[-3:-1])
        own_gain = self._own_gain
        gradient = torch.cat([of_shared, own_gain - self._chain(of_shared, self.shared.mT, own_gain)], -1)
        return gradient, 1 - (gradient[..., None, :] @ self.features[..., None])[..., 0, 0]

    def shared_signal(self, weights: Tensor) -> Tensor:
        """[..., M]: the squared size of shared[m] u in each task's rows, against the task's own part and noise."""
        whitened = self.over_u.design.unflatten(-2, self.shared.shape[-3:-1])
        return product(whitened, weights[..., : self.sizes[0], None]).square().sum((-2, -1))

    def spread(self, features: Tensor) -> Tensor:
        """[..., M, Q, F]: the deviation of features . w[m] from its mean, as a linear function of standard noise."""
        shared, own = features.split(self.sizes, -1)
        effective = shared - self._chain(own, self._own_gain.mT, self.shared)
        of_u = (self._u_root @ effective.flatten(-3, -2).mT).mT.unflatten(-2, effective.shape[-3:-1])
        return torch.cat([of_u, (self._v_root @ own.mT).mT], -1)

    def deviation(self, noise: Tensor) -> Tensor:
        """[..., M, F]: w[m] less its mean, for standard noise. Each task has its own draw of u, as in Eq. 2."""
        for_u, for_v = noise.split(self.sizes, -1)
        u = (self._u_root.T @ for_u.mT).mT[..., None]
        v = self._v_root.T @ for_v[..., None] - self.over_v.fit(product(self.shared, u))
        return torch.cat([u, v], -2)[..., 0]

    def log_density(self, deviation: Tensor) -> Tensor:
        """[..., M]: of w[m] less its mean, as that of u times that of v[m] given u."""
        u, v = deviation[..., None].split(self.sizes, -2)
        v = v + self.over_v.fit(product(self.shared, u))
        of_u = u.square().sum((-2, -1)) + product(self.over_u.design, u[..., 0].mT).square().sum(-2)
        of_v = v.square().sum((-2, -1)) + product(self.over_v.design, v).square().sum((-2, -1))
        half_log_det = self.over_u.half_log_det[..., None] + self.over_v.half_log_det
        return half_log_det - (of_u + of_v) / 2 - deviation.shape[-1] * LOG_SQRT_2PI

    def _chain(self, left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
        """Their product, in the cheaper order. The middle has a column for each row of a task."""
        if self.over_v.is_tall:
            return product(left, product(middle, right))
        return product(product(left, middle), right)

    @cached_property
    def _own_gain(self) -> Tensor:
        return self.over_v.gain()

    @cached_property
    def _u_root(self) -> Root:
        return self.over_u.weights_root()

    @cached_property
    def _v_root(self) -> Root:
        return self.over_v.weights_root()


class TaskWeights(Gaussian):
    """w[m] given the rows of all tasks, with its deviations times `scale` [..., M]. The event is [1, F]."""

    def __init__(self, hierarchy: Hierarchy, loc: Tensor, scale: Tensor) -> None:
        self.hierarchy, self.loc, self.scale = hierarchy, loc, scale
        batch_shape = torch.broadcast_shapes(loc.shape[:-1], scale.shape)
        super().__init__(batch_shape, Size([1, loc.shape[-1]]), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc[..., None, :].expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.project(self.each_weight())[1].mT.expand(self.shape())

    def each_weight(self) -> Tensor:
        """[M, F, F]: the features that read the weights one by one."""
        return torch.eye(self.loc.shape[-1]).to(self.loc).expand(self.loc.shape[-2], -1, -1)

    def from_standard(self, noise: Tensor) -> Tensor:
        return (self.loc + self.scale[..., None] * self.hierarchy.deviation(noise))[..., None, :]

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.from_standard(self.loc.new_empty(self._extended_shape(sample_shape)).normal_()[..., 0, :])

    def log_prob(self, value: Tensor) -> Tensor:
        deviation = (value[..., 0, :] - self.loc) / self.scale[..., None]
        return self.hierarchy.log_density(deviation) - self.loc.shape[-1] * self.scale.log()

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance of features . w, [..., M, Q, 1]."""
        features = features.to(self.loc)
        variance = self.hierarchy.spread(features).square().sum(-1, keepdim=True)
        return product(features, self.loc[..., None]), variance * self.scale[..., None, None].square()

    def observe(self, features: Tensor, y: Tensor) -> "ObservedWeights":
        """Also given y [..., M, Q] = features . w + unit normal noise."""
        return ObservedWeights(self, features, y)


class ObservedWeights(Gaussian):
    """`TaskWeights`, conditioned on further rows of each task by a regression on its standard noise."""

    def __init__(self, prior: TaskWeights, features: Tensor, y: Tensor) -> None:
        self.prior, self.features, self.y = prior, features, y
        self.ridge = Ridge(prior.scale[..., None, None] * prior.hierarchy.spread(features))
        self.surprise = y[..., None] - product(features, prior.loc[..., None])
        self.whitened = (self.ridge.rows_root() @ self.surprise)[..., 0]
        super().__init__(Size(self.whitened.shape[:-1]), prior.event_shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.prior.from_standard(self.ridge.fit(self.surprise)[..., 0]).expand(self.shape())

    @property
    def variance(self) -> Tensor:
        spread = self.prior.scale[..., None, None] * self.prior.hierarchy.spread(self.prior.each_weight())
        return (self.ridge.weights_root() @ spread.mT).square().sum(-2, keepdim=True).expand(self.shape())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = self.y.new_empty(self._extended_shape(sample_shape)).normal_().mT
        return self.prior.from_standard((self.ridge.fit(self.surprise) + self.ridge.weights_root().T @ noise)[..., 0])

    def log_prob(self, value: Tensor) -> Tensor:
        # Bayes' rule: prior times likelihood over marginal likelihood.
        log_likelihood = -(self.y - product(self.features, value.mT)[..., 0]).square().sum(-1) / 2
        log_marginal = -self.whitened.square().sum(-1) / 2 - self.ridge.half_log_det
        return self.prior.log_prob(value) + log_likelihood - log_marginal

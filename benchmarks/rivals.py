"""Other libraries' models for the regression problems, each trained for a given number of CPU seconds."""

import time
from collections.abc import Callable

import gpytorch
import neuralprocesses.torch as nps
import torch
from torch import Tensor, nn

import hnp_pyro
from hnp_pyro import Episode, Points, Pool
from hnp_pyro.contract import Settings
from hnp_pyro.prediction import Prediction


class Rival(hnp_pyro.Model):
    """Rivals get the same scaling and the same training episodes as the HNP, by standing in for it."""

    def __init__(self, spec: hnp_pyro.Spec) -> None:
        super().__init__(spec, Settings(batch=16))

    def moments(self, context: Points, x: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance, [B, M, N, 1]."""
        raise NotImplementedError

    def model(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        raise NotImplementedError("Rivals are trained by `train_for`.")

    def predict(self, context: Points, x: Tensor) -> Prediction:
        mean, variance = self.moments(context, x)
        return Prediction(torch.distributions.Independent(torch.distributions.Normal(mean[None], variance.sqrt()), 1))

    def condition(self, context: Points) -> Callable[[Tensor], Prediction]:
        return lambda x: self.predict(context, x)


class MultiTaskGP(Rival):
    """GPyTorch's RBF and Matern kernels, each times a learned covariance between tasks."""

    learning_rate = 0.05

    def __init__(self, spec: hnp_pyro.Spec) -> None:
        super().__init__(spec)
        kernels, tasks = gpytorch.kernels, len(spec.tasks)
        self.shapes = nn.ModuleList(
            [kind(ard_num_dims=spec.width) for kind in (kernels.RBFKernel, kernels.MaternKernel)]
        )
        self.between = nn.ModuleList([kernels.IndexKernel(tasks + 1, rank=tasks) for _ in self.shapes])
        self.log_noise = nn.Parameter(torch.tensor(-2.0))
        self.double()

    def moments(self, context: Points, x: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([context.x.flatten(1, 2), x.flatten(1, 2)], 1).double()
        task = torch.cat([context.task.repeat_interleave(part.shape[2], 1) for part in (context.x, x)], 1)[..., None]
        joint = sum(
            shape(inputs).to_dense() * tasks(task).to_dense() for shape, tasks in zip(self.shapes, self.between)
        )
        mask, noise = context.mask.flatten(1).double(), (2 * self.log_noise).exp() + 1e-8
        known = mask.shape[1]
        seen = joint[:, :known, :known] * mask[:, None] * mask[..., None] + noise * torch.eye(known)
        cross = joint[:, :known, known:] * mask[..., None]
        gain = torch.linalg.solve(seen, cross)
        variance = joint.diagonal(dim1=1, dim2=2)[:, known:] - (gain * cross).sum(1) + noise
        shape = (*x.shape[:-1], 1)
        return (gain * context.y.flatten(1, 2)).sum(1).reshape(shape), variance.clamp_min(1e-10).reshape(shape)


class ConvCNP(Rival):
    """`neuralprocesses`' ConvCNP, with a channel for each task."""

    learning_rate = 2e-3

    def __init__(self, spec: hnp_pyro.Spec) -> None:
        super().__init__(spec)
        tasks = len(spec.tasks)
        self.net = nps.construct_convgnp(
            dim_yc=(1,) * tasks, dim_yt=tasks, likelihood="het", points_per_unit=24, unet_channels=(32,) * 4
        )

    def moments(self, context: Points, x: Tensor) -> tuple[Tensor, Tensor]:
        channel = context.task - 1
        sets = []
        for task in range(len(self.spec.tasks)):
            mask = (context.mask & (channel == task)[..., None]).flatten(1)[:, None].float()
            sets.append((context.x.flatten(1, 2).mT, nps.Masked(context.y.flatten(1, 2).mT, mask)))
        predicted = self.net(sets, x.flatten(1, 2).mT)
        own = channel.repeat_interleave(x.shape[2], 1)[:, None]
        mean, variance = (part.gather(1, own).reshape(*x.shape[:-1], 1) for part in (predicted.mean, predicted.var))
        return mean, variance


def train_for(seconds: float, kind: type[MultiTaskGP | ConvCNP], pool: Pool) -> Rival:
    """Adam on the targets' marginal log density, with a learning rate that falls to zero as the time runs out."""
    model = hnp_pyro.build(pool, kind)
    optimiser, start = torch.optim.Adam(model.parameters()), time.process_time()
    episodes = hnp_pyro.episodes(model, pool)
    while (left := 1 - (time.process_time() - start) / seconds) > 0:
        episode = next(episodes)
        log_prob = model.predict(episode.context, episode.target.x).log_prob(episode.target.y)
        optimiser.param_groups[0]["lr"] = kind.learning_rate * min(1, 2 * left)
        optimiser.zero_grad()
        (-log_prob[episode.target.mask].mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return model

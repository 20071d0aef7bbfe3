"""Variational multi-task learning with Gumbel-softmax priors (Shen et al., 2021)."""

import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.baselines.fitting import FittedToEpisode, Weights, cross_entropy, zero_weights
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points

TEMPERATURE, MIXING_PACE = 2.0, 0.1


class VMTL(FittedToEpisode):
    """Each task has a Gaussian over its classifier, whose prior mixes the other tasks' current posteriors.

    The mixing weights are learned through the Gumbel-softmax, and `tie` weighs the KL term. Chosen here: the features
    are fixed, so only the classifiers are latent. Each task has one variance, the expected likelihood is bounded by
    Jensen's inequality instead of sampled, and predictions use the means.
    """

    def __init__(self, spec: Spec, *, tie: float = 0.7) -> None:
        super().__init__(spec, tie=tie)

    def start(self, context: Points) -> Weights:
        batch, tasks = context.task.shape
        return [
            zero_weights(context, tasks),
            context.x.new_zeros(batch, tasks),
            context.x.new_zeros(batch, tasks, tasks),
        ]

    def loss(self, weights: Weights, context: Points) -> Tensor:
        mean, spread, affinity = weights[0].flatten(2), *weights[1:]
        tasks, size = mean.shape[1:]
        variance = (spread / size**0.5).exp()  # scaled so that the means' step size suits it too
        logits, logit_variance = self.logits(weights, context.x), variance[..., None] * context.x.square().sum(-1)
        likelihood = cross_entropy(logits, context, logits.logsumexp(-1) + logit_variance / 2)
        if tasks == 1:
            return likelihood + 0 * affinity.sum()
        # [B, M, M]: KL from each task's posterior to each other one's, which is held fixed as its prior.
        prior_mean, prior_variance = mean.detach(), variance.detach()[:, None]
        squares = mean.square().sum(-1)
        distance = squares[..., None] + squares.detach()[:, None] - 2 * mean @ prior_mean.mT
        ratio = variance[..., None] / prior_variance
        kl = (distance / prior_variance + size * (ratio - 1 - ratio.log())) / 2
        is_own = torch.eye(tasks, dtype=torch.bool, device=mean.device)
        mixing = functional.gumbel_softmax((MIXING_PACE * affinity).masked_fill(is_own, -torch.inf), TEMPERATURE)
        return likelihood + self.tie * (mixing * kl).sum()

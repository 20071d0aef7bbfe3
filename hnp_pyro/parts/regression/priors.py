"""p(h | C), p(z | h, C) and p(w | z, h, C). The parts after h are given the rows as that hypothesis sees them."""

from typing import NamedTuple

import torch
from pyro.distributions import Categorical
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.distributions.gaussians import PlanarNormal
from hnp_pyro.distributions.hierarchy import TaskWeights
from hnp_pyro.episode import Points
from hnp_pyro.parts.regression.hypothesis import combined, log_marginal_likelihood, solve, stacked
from hnp_pyro.parts.regression.inference import HyperparameterTransformer
from hnp_pyro.parts.regression.learned import LearnedHypotheses

FITTING_COST = 7.0  # nats of marginal likelihood that an inferred hypothesis owes to being fitted to the context
SCALE, NOISE = range(2)  # z: the log of the task's overall scale, and of its noise relative to that


class Candidates(NamedTuple):
    views: list[Points]  # the context under the inferred hypotheses, then under any learned ones: [K, B, ...] each
    logits: Tensor  # [all K, B]


class HypothesisPrior(nn.Module):
    """p(h | C): Bayes' rule over the hypotheses that the transformer infers and any that training has learned."""

    def __init__(self, transformer: HyperparameterTransformer, learned: LearnedHypotheses | None) -> None:
        super().__init__()
        self.transformer, self.learned = transformer, learned

    def forward(self, context: Points) -> Categorical:
        return Categorical(logits=context.once(self.candidates).logits.T[:, None], validate_args=False)

    def log_evidence(self, context: Points) -> Tensor:
        """[B, 1]: log p(C), less what the inferred hypotheses alone give it. Only the learned ones can raise it."""
        return context.once(self.candidates).logits.logsumexp(0)[:, None]

    def given(self, h: Tensor, context: Points) -> Points:
        """The context as hypothesis h [..., B, 1] sees it."""
        episodes = torch.arange(h.shape[-2], device=h.device)
        hypotheses = stacked([seen.hypothesis for seen in context.once(self.candidates).views])
        chosen = combined(lambda each: each[h[..., 0], episodes], hypotheses)
        return self.revised(chosen.view(context, are_context=True), context)

    def revised(self, seen: Points, context: Points) -> Points:
        if self.learned is None or not seen.hypothesis.learned_scale.numel():
            return seen
        return self.learned.revise(seen).view(context, are_context=True)

    def candidates(self, context: Points) -> Candidates:
        hypotheses, log_occam, preference, temperature = self.transformer(context)
        with torch.no_grad():
            views = [hypotheses.view(context, are_context=True)]
            evidence = log_marginal_likelihood(views[0], context.y).nan_to_num(-1e30, -1e30)
        logits = (preference + _relative(evidence + log_occam, evidence.amax(0)) / temperature).log_softmax(0)
        if self.learned is not None:
            # The inferred hypotheses count as one model. Their Occam factors serve only to compare them.
            overall = (evidence + logits.detach()).logsumexp(0) - FITTING_COST
            learned, log_odds = self.learned(context, hypotheses.weight[0])
            views.append(learned.view(context, are_context=True))
            log_prior = functional.pad(log_odds, (0, 0, 1, 0)).log_softmax(0)
            evidence = _relative(log_marginal_likelihood(views[1], context.y), overall)
            logits = torch.cat([log_prior[0] + logits, log_prior[1:] + evidence])
        return Candidates(views, logits)


def _relative(evidence: Tensor, to: Tensor) -> Tensor:
    return (evidence - to).nan_to_num(-1e6).clamp_min(-1e6).float()


class ScalePrior(nn.Module):
    """p(z[m] | h, C): the posterior of y's overall scale, corrected for each task by its token."""

    def forward(self, context: Points) -> PlanarNormal:
        variance, freedom = context.hypothesis.scale(context.once(solve).fit.misfit)
        shift, log_spread = context.hypothesis.z.chunk(2, -1)
        loc = functional.pad(variance.log()[..., None, None] / 2, (0, 1))
        posterior = functional.pad(1 / (2 * freedom[..., None, None]), (0, 1))
        return PlanarNormal((loc + shift).float(), (posterior + (2 * log_spread - 3.2).exp()).sqrt().float(), 1)


class HierarchyPrior(nn.Module):
    """p(w[m] | z[m], h, C): the Gaussian hierarchy's posterior, in the task's scale."""

    def forward(self, z: Tensor, context: Points) -> TaskWeights:
        hierarchy, fit = context.once(solve)
        return TaskWeights(hierarchy, fit.weights, z[..., SCALE].double().exp())


class TaskNoise(nn.Module):
    """The likelihood's standard deviation, [..., B, M, 1]."""

    def forward(self, z: Tensor, context: Points) -> Tensor:
        return (z[..., SCALE] + z[..., NOISE]).double().exp()[..., None]

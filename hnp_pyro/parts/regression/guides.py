"""q(h | C, T), q(z | h, C, T[m]) and q(w | z, h, C, T[m])."""

import torch
from pyro.distributions import Categorical
from torch import Size, Tensor, nn

from hnp_pyro.distributions.gaussians import DiagonalNormal, Shape
from hnp_pyro.distributions.hierarchy import ObservedWeights
from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp
from hnp_pyro.parts.likelihoods import GaussianLikelihood
from hnp_pyro.parts.regression.priors import HierarchyPrior, HypothesisPrior, ScalePrior, TaskNoise
from hnp_pyro.predictive import unwarped

WIDTH = 32
Z_NODES = 15


class FixedChoice(Categorical):
    """Its probabilities have no gradient, so a plain draw is a reparameterised one, and needs no score function."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(Size(sample_shape))


class HypothesisGuide(nn.Module):
    """q(h | C, T): the prior, times each hypothesis's predictive density of every target."""

    def __init__(self, prior: HypothesisPrior) -> None:
        super().__init__()
        self.prior = prior

    def forward(self, context: Points, target: Points) -> FixedChoice:
        views, logits = context.once(self.prior.candidates)
        with torch.no_grad():
            scores = torch.cat([_score(self.prior.revised(seen, context), target) for seen in views])
            logits = (logits + scores).nan_to_num(-1e30).log_softmax(0).float().clamp_min(-1e6)
        return FixedChoice(logits=logits.T[:, None], validate_args=False)


def _score(seen: Points, target: Points) -> Tensor:
    """[K, B]: the sum of the targets' predictive log-densities."""
    query, (z, weights) = seen.hypothesis.view(target), ScalePrior()(seen).quadrature(Z_NODES)
    mean, variance = HierarchyPrior()(z, seen).project(query.x)
    rows = GaussianLikelihood(TaskNoise()).marginal(mean, variance, z, seen)
    each_row = (unwarped(rows, query).log_prob(target.y) + weights.log().view(-1, 1, 1, 1, 1)).logsumexp(0)
    return each_row.where(target.mask, 0).sum((-2, -1))


class ScaleGuide(nn.Module):
    """q(z[m] | h, C, T[m]): the scale's conjugate update, corrected by a transformer over the targets' residuals."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.embed_row, self.embed_task = block, mlp(4, WIDTH, WIDTH), nn.Linear(4, WIDTH)
        self.head = mlp(WIDTH, WIDTH, 4, starts_at_zero=True)

    def forward(self, context: Points, target: Points) -> DiagonalNormal:
        prior, count = ScalePrior()(context), target.mask.sum(-1, keepdim=True)
        observed = ConjugateGuide(HierarchyPrior(), TaskNoise())(prior.loc, context, target)
        with torch.no_grad():
            root = observed.ridge.rows_root() @ torch.eye(target.mask.shape[-1]).to(target.y)
            precision = root.square().sum(-2)
            left_out = (root.mT @ observed.whitened[..., None])[..., 0] / precision.sqrt()
            signs = (
                left_out.abs().asinh(),
                left_out.square().log1p(),
                precision,
                observed.surprise[..., 0].abs().asinh(),
            )
            misfit = observed.whitened.square().sum(-1, keepdim=True).float()
        prior_rows = 1 / (2 * prior.scale[..., :1].square())
        update = ((prior_rows + misfit) / (prior_rows + count)).log() / 2
        facts = torch.cat([prior.scale.log(), update, count.log1p().expand_as(update)], -1)
        rows = self.embed_row(torch.stack(signs, -1).float())
        token = self.block(self.embed_task(facts)[..., None, :], rows, target.mask[..., None, :])[..., 0, :]
        shift, stretch = self.head(token).chunk(2, -1)
        loc = prior.loc + nn.functional.pad(update, (0, 1)) + prior.scale * shift
        return DiagonalNormal(loc, (prior.scale**-2 + count).rsqrt() * stretch.exp(), event_dims=1)


class ConjugateGuide(nn.Module):
    """q(w | z[m], h, C, T[m]) by Bayes' rule. Under a Gaussian likelihood it is exact, and w adds no variance."""

    def __init__(self, prior: nn.Module, noise: nn.Module) -> None:
        super().__init__()
        self.prior, self.noise = prior, noise

    def forward(self, z: Tensor, context: Points, target: Points) -> ObservedWeights:
        noise = self.noise(z, context)
        return self.prior(z, context).observe(target.x / noise[..., None], target.y[..., 0] / noise)

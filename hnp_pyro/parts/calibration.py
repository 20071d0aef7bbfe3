"""From scores to probabilities: Platt scaling with a random intercept, fitted to the context's held-out scores.

    p(y = o | a row of task m) = softmax(sum_k sharpness[k] * score[k, o] + shared[o] + own[m, o])

    log sharpness[k] ~ N(log(median[k] * (O - 1) / O / typical cosine), log_deviation ** 2)
    shared[o] ~ N(0, sigma ** 2),  own[m, o] ~ N(0, tau ** 2),  (sigma, tau) ~ one of H pairs, all equally likely

The prior is thus on the spread of the logits, whatever the rows' dimension and the number of classes. Each pair gets
a Laplace approximation, and they are averaged by their marginal likelihoods. Rows go last in every shape, since torch
is several times slower along a short last dimension.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

NEWTON_STEPS = 5


class Calibration(NamedTuple):
    log_sharpness: Tensor  # [B, K], for each kind of score
    intercept: Tensor  # [B, M, O]: shared + own
    intercept_variance: Tensor  # [B, M, O]
    log_probs: Tensor  # [B, M, O, N]: of the held-out rows


class _Estimate(NamedTuple):
    """Where Newton's method stands for each of the H pairs."""

    log_sharpness: Tensor  # [B, H, K]
    intercept: Tensor  # [B, H, 1, M, O]


class _Curvature(NamedTuple):
    """What the Laplace approximation needs of the last Newton step."""

    sharpness: Tensor  # [B, H, K, K]: the posterior precision of its logarithm, with the intercepts integrated out
    intercept: Tensor  # [B, H, 1, M, O]: a diagonal bound on the likelihood's
    prior_pull: Tensor  # [B, H, 1, M, O]: the intercepts times their prior precision


class PlattScaling(nn.Module):
    median: Tensor
    log_deviation: Tensor
    intercept_deviations: Tensor

    def __init__(
        self,
        median: Sequence[float] = (0.36, 0.5),
        log_deviation: float = 1.25,
        intercept_deviations: Sequence[tuple[float, float]] = ((0, 0), (1.5, 0), (1.5, 0.4), (1.5, 1), (1.5, 2.5)),
    ) -> None:
        super().__init__()
        self.register_buffer("median", torch.tensor(median))
        self.register_buffer("log_deviation", torch.tensor(log_deviation))
        self.register_buffer("intercept_deviations", torch.tensor(intercept_deviations))

    @torch.no_grad()
    def forward(self, scores: Tensor, labels: Tensor, typical_cosine: Tensor) -> Calibration:
        """For scores [B, K, M, O, N], weighted labels [B, M, O, N] and a cosine [B]."""
        scores, labels, classes = scores[:, None], labels[:, None, None], labels.shape[-2]
        free = max(classes - 1, 1) / classes  # a softmax ignores what all its logits share
        log_median = (self.median * free / typical_cosine[:, None, None]).log()
        # From zero, a rare class's intercept would need many more steps.
        log_counts = labels.sum((3, 5))[..., None, :].log1p().expand(-1, -1, -1, labels.shape[3], -1)
        start = (log_counts - log_counts.mean(-1, keepdim=True)) * (self._variances[0] > 0)
        estimate = _Estimate(log_median.expand(-1, len(self.intercept_deviations), -1), start)
        for _ in range(NEWTON_STEPS):
            estimate, curvature = self._newton_step(estimate, scores, labels, log_median)
        log_probs = _logits(estimate, scores)[1].log_softmax(-2)

        kept, shared_variance, own_variance = self._intercept_posterior(curvature.intercept / (2 * free))
        shared_gain = 1 + self._variances[0] * (kept * curvature.intercept).sum(-2, keepdim=True) / (2 * free)
        log_det = free * (_total(shared_gain.log()) - _total(kept.log())) + curvature.sharpness.logdet()
        distance = _total(estimate.intercept * curvature.prior_pull)
        distance += _total(((estimate.log_sharpness - log_median) / self.log_deviation).square())
        beliefs = (_total(labels * log_probs) - (distance + log_det) / 2).softmax(-1)

        variance = own_variance + kept.square() * shared_variance
        results = estimate.log_sharpness, estimate.intercept[:, :, 0], variance[:, :, 0], log_probs[:, :, 0]
        return Calibration(*(torch.einsum("bh,bh...->b...", beliefs, result) for result in results))

    def _newton_step(
        self, estimate: _Estimate, scores: Tensor, labels: Tensor, log_median: Tensor
    ) -> tuple[_Estimate, _Curvature]:
        """One step for sharpness and intercepts together. The intercepts are eliminated, so it is linear in M and O."""
        terms, logits = _logits(estimate, scores)
        probs = logits.softmax(-2)
        expected, terms = labels.sum(-2, keepdim=True) * probs, terms - (probs * terms).sum(-2, keepdim=True)
        residual, weighted = labels - expected, expected * terms
        bound, coupling = 2 * (expected * (1 - probs)).sum(-1), weighted.sum(-1)

        # The intercepts' own step, and how they give way to a change in each log sharpness.
        kept, shared_variance, own_variance = self._intercept_posterior(bound)
        pull = torch.cat([bound * estimate.intercept + residual.sum(-1), coupling], 2)
        solved = own_variance * pull + kept * shared_variance * (kept * pull).sum(-2, keepdim=True)
        intercept, response = solved[:, :, :1], solved[:, :, 1:]

        slope, prior_precision = (residual * terms).sum((3, 4, 5)), self.log_deviation**-2
        precision = weighted.flatten(3) @ terms.flatten(3).mT - coupling.flatten(3) @ response.flatten(3).mT
        precision += (prior_precision + (-slope).relu()).diag_embed()
        slope -= prior_precision * (estimate.log_sharpness - log_median)
        slope -= (coupling * (intercept - estimate.intercept)).sum((3, 4))
        step = torch.linalg.solve_ex(precision, slope).result.clamp(-1, 1)

        intercept = intercept - (step[..., None, None] * response).sum(2, keepdim=True)
        prior_pull = pull[:, :, :1] - (step[..., None, None] * coupling).sum(2, keepdim=True) - bound * intercept
        return _Estimate(estimate.log_sharpness + step, intercept), _Curvature(precision, bound, prior_pull)

    def _intercept_posterior(self, curvature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How much of the shared intercept each task keeps, that one's variance, and the own one's given it."""
        shared, own = self._variances
        kept = 1 / (1 + own * curvature)
        return kept, shared / (1 + shared * (kept * curvature).sum(-2, keepdim=True)), own * kept

    @property
    def _variances(self) -> Tensor:
        """[2, H, 1, 1, 1]: sigma and tau, squared."""
        return self.intercept_deviations.square().T[..., None, None, None]


def _logits(estimate: _Estimate, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each kind of score's term [B, H, K, M, O, N], and their sum with the intercepts [B, H, 1, M, O, N]."""
    terms = estimate.log_sharpness.exp()[..., None, None, None] * scores
    return terms, terms.sum(2, keepdim=True) + estimate.intercept[..., None]


def _total(values: Tensor) -> Tensor:
    """[B, H]"""
    return values.flatten(2).sum(-1)

"""What an exact solve says of a hypothesis: which way its hyperparameters should move, and which rows do not fit."""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hnp_pyro.episode import Points
from hnp_pyro.parts.regression.hyperprior import Hyperparameters
from hnp_pyro.parts.regression.hypothesis import Hypothesis, combined, log_jacobian, solve

ROWS_AT_ONCE = 8192


class Diagnosis(NamedTuple):
    """The gradient of the log marginal likelihood is `fit - complexity`. No gradient flows through any of this."""

    fit: Hyperparameters
    complexity: Hyperparameters
    gain_precision: Tensor  # [K, B, M, 1, 1]: of a normal approximation to the likelihood of each task's gain
    gain_pull: Tensor  # that precision, times its mean's distance from 1
    expected: Tensor  # [K, B, M, N, 1]: each row's y, as the other rows predict it
    surprise: Tensor  # its distance from that in deviations, if the row is no outlier
    noise_share: Tensor  # of the variance of that prediction
    variance: Tensor  # [K, B, 1, 1, 1]: y's overall scale


def diagnose(hypotheses: Hypothesis, context: Points) -> Diagnosis:
    """A few hypotheses at a time, so that a large context fits in memory."""
    step = max(1, ROWS_AT_ONCE // context.mask.numel())
    some = (combined(itemgetter(slice(at, at + step)), hypotheses) for at in range(0, len(hypotheses.z), step))
    return combined(lambda *each: torch.cat(each), *(_diagnose(each, context) for each in some))


@torch.inference_mode(False)
@torch.enable_grad()
def _diagnose(hypothesis: Hypothesis, context: Points) -> Diagnosis:
    # Copies, since autograd cannot use tensors that were made in inference mode.
    hypothesis = combined(lambda tensor: tensor.detach().clone(), hypothesis)
    context = Points(*(each.detach().clone() for each in (context.inputs, context.y, context.mask, context.task)))
    leaves = [each.requires_grad_() for each in (*hypothesis.values, hypothesis.gain)]
    log_gain_variance = hypothesis.log_gain_variance()
    seen = hypothesis.view(context, are_context=True)
    jacobian = log_jacobian(seen, context.y)
    with torch.no_grad():
        hierarchy, (weights, pull, misfit) = solve(seen)
        leverage, precision = hierarchy.leverage()
        pull, precision = pull[..., None], precision[..., None].clamp_min(1e-12)
        variance = hypothesis.scale(misfit)[0][..., None, None, None]
        # The solve gives both terms' gradients in the features and y, and autograd takes them back from there.
        of_fit = [(pull / variance).float() * weights.float()[..., None, :], -pull / variance]
        of_complexity = [leverage.float(), -torch.ones_like(jacobian)]
        # The gains are integrated out by Laplace's method, which gives their prior's variance the same two terms.
        gain, gain_variance = hypothesis.gain, log_gain_variance.exp()
        gain_precision = (hierarchy.shared_signal(weights)[..., None, None] / variance).float() / (gain.square() + 0.01)
        of_fit.append((gain - 1).square() / gain_variance / 2)
        of_complexity.append(1 / (2 + 2 / (gain_variance * gain_precision)))
        *fit, gain_fit = torch.autograd.grad([seen.x, seen.y, log_gain_variance], leaves, of_fit, retain_graph=True)
        *complexity, gain_complexity = torch.autograd.grad([seen.x, jacobian, log_gain_variance], leaves, of_complexity)
        gain_pull = gain_fit - gain_complexity + gain_precision * (gain - 1)

        residual = pull / precision
        expected = seen.warp.inverse(seen.y - residual).where(context.mask[..., None], 0)
        distance = seen.y - seen.warp.forward(hypothesis.expected)[0]
        as_outlier = hypothesis.outlier * distance.square() / hypothesis.weight.clamp_min(1e-3)
        surprise = residual / ((1 / precision - as_outlier).clamp_min(1e-12) * variance).sqrt()
    rest = (each.float().nan_to_num(0) for each in (surprise, precision, variance))
    return Diagnosis(Hyperparameters(*fit), Hyperparameters(*complexity), gain_precision, gain_pull, expected, *rest)

"""What a regression context says about its tasks, in closed form: marginal likelihoods under probe settings.

Nothing here is trained. The posteriors over probes anchor the distributions over z and w, and the transformers read
and correct them. Tensors are [B, O, M, ...]: every output column is treated as an episode of its own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hnp_pyro.distributions.cholesky import half_log_det, unit_cholesky, whiten
from hnp_pyro.storage.legacy.features import SpectralFeatures
from hnp_pyro.storage.legacy.gaussians import Readings

LENGTH, ROUGHNESS, NOISE, AMPLITUDE = range(SETTINGS := 4)  # a task's settings, all as logarithms
SMOOTH, ROUGH = -5.0, 0.0
SHAPES = torch.tensor(
    [(math.log(length), SMOOTH) for length in (0.06, 0.13, 0.24, 0.45, 0.85, 1.7, 4.0)]
    + [(math.log(length), ROUGH) for length in (0.2, 0.6, 2.0)]
)
NOISE_RATIOS = torch.tensor([0.005, 0.04, 0.2, 0.9])
PROBES = len(SHAPES) * len(NOISE_RATIOS)
AMPLITUDE_PRIOR_ROWS = 5.0  # the inverse-gamma prior on the signal's variance is worth this many rows

STRENGTHS = torch.tensor([0.0, 0.75, 0.975, 0.998])  # the probed correlations between two tasks' functions
# The relations: none, a loose or a close copy, and a weak or strong one of either sign with any gain.
STRENGTH_OF = torch.tensor([0, 2, 3, 1, 2, 1, 2])
RELATIONS = STRENGTHS[STRENGTH_OF] * torch.tensor([1, 1, 1, 1, 1, -1, -1])
LOG_GAINS = torch.linspace(-2, 2, 21)
LOG_GAIN_SPREAD = torch.tensor([0.3, 0.01, 0.01, 0.8, 0.8, 0.8, 0.8])
LOG_GAIN_PRIOR = (-(LOG_GAINS / LOG_GAIN_SPREAD[:, None]).square() / 2).log_softmax(1)
PAIR_BUDGET = 2**23  # matrix entries in memory at once


class TaskEvidence(NamedTuple):
    log_evidence: Tensor  # [B, O, M, PROBES], relative to the best probe
    settings: Tensor  # [B, O, M, PROBES, SETTINGS]
    best: Tensor | float = 0.0  # [B, O, M, 1]: that probe's own log evidence

    def moments(self, others: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Posterior mean and deviation of the settings, [B, O, M, SETTINGS], given further log evidence."""
        weights = (self.log_evidence + others).softmax(-1)[..., None]
        mean = (weights * self.settings).sum(-2)
        return mean, ((weights * (self.settings - mean[..., None, :]).square()).sum(-2) + 0.01).sqrt()


class PairEvidence(NamedTuple):
    """For task m (third dimension) about task j (fourth)."""

    log_evidence: Tensor  # [B, O, M, M, RELATIONS], relative to no relation
    log_gain: Tensor  # [B, O, M, M, RELATIONS]: how much larger j's function is than m's
    shift: Tensor  # [B, O, M, M, 2]: which way the relation pulls the length scale and the noise, in [-1, 1]


def student_evidence(half_log_determinant: Tensor, misfit: Tensor, count: Tensor) -> Tensor:
    """The log marginal likelihood with the amplitude integrated out, up to a constant for each row."""
    half_prior, half_total = AMPLITUDE_PRIOR_ROWS / 2, (AMPLITUDE_PRIOR_ROWS + count) / 2
    normaliser = half_total.lgamma() - math.lgamma(half_prior) + half_prior * math.log(AMPLITUDE_PRIOR_ROWS)
    return normaliser - half_log_determinant - half_total * (AMPLITUDE_PRIOR_ROWS + misfit).log()


@torch.no_grad()
def probe_tasks(rows: Readings, count: Tensor, features: SpectralFeatures) -> TaskEvidence:
    """`rows` are [B, O, M, N, ...] with unit noise, and `count` [B, 1, M] says how many they stand for."""
    shapes, ratios = SHAPES.to(count.device), NOISE_RATIOS.to(rows.values)
    spectra = features.spectrum(shapes[:, 0], shapes[:, 1])
    step = max(1, PAIR_BUDGET // (rows.values.numel() * rows.values.shape[-1] * len(ratios)))
    log_dets, misfits = [], []
    for some in spectra.split(step):
        gram = Readings(rows.design[..., None, :, :], rows.values).gram(some)
        factor = unit_cholesky(gram[..., None, :, :], ratios[:, None, None] ** -2)
        log_dets.append(half_log_det(factor) + count[..., None, None] * ratios.log())
        misfits.append(whiten(factor, rows.values[..., None, None, :, None]).square().sum((-2, -1)) / ratios**2)
    log_det, misfit, count = torch.cat(log_dets, -2), torch.cat(misfits, -2), count[..., None, None]

    log_evidence = student_evidence(log_det, misfit, count).flatten(-2)
    amplitude = ((AMPLITUDE_PRIOR_ROWS + misfit) / (AMPLITUDE_PRIOR_ROWS + count)).log() / 2
    settings = torch.broadcast_tensors(shapes[:, :1], shapes[:, 1:], amplitude + ratios.log(), amplitude)
    best = log_evidence.amax(-1, keepdim=True)
    return TaskEvidence((log_evidence - best).float(), torch.stack(settings, -1).flatten(-3, -2).float(), best.float())


@torch.no_grad()
def probe_pairs(rows: Readings, count: Tensor, features: SpectralFeatures, tasks: TaskEvidence) -> PairEvidence:
    """How well each correlation, sign and gain explains two tasks' rows together."""
    *batch, task_count, row_count = rows.values.shape
    blank = count.new_zeros(*batch, task_count, task_count, len(RELATIONS), dtype=torch.float32)
    result = PairEvidence(blank, blank.clone(), blank[..., :2].clone())
    pairs = torch.triu_indices(task_count, task_count, 1, device=count.device)
    step = max(1, PAIR_BUDGET // (math.prod(batch) * 4 * len(STRENGTHS) * (2 * row_count) ** 2))
    for first, second in pairs.split(step, 1) if task_count > 1 else ():
        found = _probe_pairs(rows, count, features, tasks, first, second)
        for whole, part, mirror in zip(result, found, (1, -1, 1)):
            whole[:, :, first, second], whole[:, :, second, first] = part.float(), mirror * part.float()
    return result


def _probe_pairs(
    rows: Readings, count: Tensor, features: SpectralFeatures, tasks: TaskEvidence, first: Tensor, second: Tensor
) -> PairEvidence:
    # Two length scales by two noise levels, either side of what the two tasks suggest if unrelated.
    relative = tasks.settings[:, :, first].clone()
    relative[..., NOISE] -= relative[..., AMPLITUDE]
    mean, deviation = TaskEvidence(tasks.log_evidence[:, :, first], relative).moments(tasks.log_evidence[:, :, second])
    sides = mean.new_tensor([-1.0, 1.0])
    either_side = mean[..., None] + deviation[..., None] * sides
    spectra = features.spectrum(either_side[..., LENGTH, :], mean[..., ROUGHNESS, None])
    ratios = either_side[..., NOISE, None, :, None].double().exp()  # [..., 1, 2, 1]

    both = Readings(torch.cat([rows.design[:, :, first], rows.design[:, :, second]], -2)[..., None, :, :], rows.values)
    is_second = torch.arange(2, device=count.device).repeat_interleave(rows.values.shape[-1])
    same_task = is_second[:, None] == is_second
    # The last feature is the intercept, which the two never share.
    offsets = Readings(both.design[..., -1:], rows.values).gram(spectra[..., -1:])
    gram = both.gram(spectra)
    own, across = gram * same_task, (gram - offsets) * ~same_task
    covariance = own[..., None, :, :] + STRENGTHS.to(gram)[:, None, None] * across[..., None, :, :]
    factor = unit_cholesky(covariance[..., None, :, :, :], ratios[..., None, None] ** -2)

    # Any sign and gain only rescale the two tasks' y, so one factorisation serves them all.
    values = torch.cat([rows.values[:, :, first], rows.values[:, :, second]], -1)
    by_task = values[..., None] * torch.stack([1 - is_second, is_second], -1)
    whitened = whiten(factor, by_task[..., None, None, None, :, :])
    form = (whitened.mT @ whitened) / ratios[..., None, None] ** 2
    strength = STRENGTH_OF.to(count.device)
    form, log_gains = form[..., strength, :, :, None], LOG_GAINS.to(gram)
    cross = 2 * RELATIONS.to(gram).sign()[:, None] * form[..., 0, 1, :]
    misfit = form[..., 0, 0, :] * log_gains.exp() + form[..., 1, 1, :] / log_gains.exp() + cross
    first_count, second_count = (count[:, :, which, None, None, None, None] for which in (first, second))
    total = first_count + second_count
    log_det = half_log_det(factor)[..., strength, None] + total * ratios[..., None].log()
    log_det = log_det + (second_count - first_count) * log_gains / 2
    joint = student_evidence(log_det, misfit, total) + LOG_GAIN_PRIOR.to(gram)  # [..., length, noise, relation, gain]

    by_gain, by_setting = joint.logsumexp((-4, -3)), joint.logsumexp(-1)
    log_evidence = by_gain.logsumexp(-1)
    pull = by_setting.logsumexp(-1).flatten(-2).softmax(-1) - by_setting[..., 0].flatten(-2).softmax(-1)
    corners = torch.cartesian_prod(sides, sides).to(pull)
    return PairEvidence(log_evidence - log_evidence[..., :1], by_gain.softmax(-1) @ log_gains, pull @ corners / 2)

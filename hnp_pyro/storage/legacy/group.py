"""What all the tasks' rows say together, in closed form.

Four tasks that share a function pin down its length scale far better than any pair of them, and three can outvote a
fourth. This matters only while rows are few, which is also when it is cheap. T is the number of rows of all tasks.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hnp_pyro.distributions.cholesky import half_log_det, unit_cholesky, whiten
from hnp_pyro.storage.legacy.evidence import NOISE_RATIOS, PROBES, SHAPES, student_evidence
from hnp_pyro.storage.legacy.features import SpectralFeatures
from hnp_pyro.storage.legacy.gaussians import Readings

MOST_ROWS, FADING_ROWS = 48, 12  # the evidence fades out over the last of them
CORRELATION = 0.975
UNRELATED, COPIES, RESCALED = range(CASES := 3)  # the last: copies, up to a sign and a gain for each task


class GroupEvidence(NamedTuple):
    """The log evidence of all rows, if the tasks have one probe's settings in common."""

    everyone: Tensor  # [B, O, CASES, PROBES]
    all_but: Tensor  # [B, O, CASES, M, PROBES]: task m is a stranger, with a function and settings of its own
    weight: Tensor  # [B, 1, 1, 1], from 1 down to 0 at MOST_ROWS


@torch.no_grad()
def probe_group(rows: Readings, mask: Tensor, gain: Tensor, own: Tensor, features: SpectralFeatures) -> GroupEvidence:
    """`rows` are [B, O, M, N, ...], `gain` [B, O, M] is signed, and `own` is each task's evidence [B, O, M, PROBES]."""
    tasks, slots = mask.shape[1:]
    order = (~mask).flatten(1).byte().argsort(stable=True)[:, :MOST_ROWS]
    task, is_row = order // slots, mask.flatten(1).gather(1, order)
    member = ((task[:, None] == torch.arange(tasks, device=mask.device)[:, None]) & is_row[:, None]).double()
    design = rows.design[:, 0].flatten(1, 2).take_along_dim(order[..., None], 1)
    # A gain only rescales y, so every column and case shares the factorisations. They are the last dimension, K.
    gains = torch.stack([torch.ones_like(gain), gain], -1).transpose(1, 2).double()
    values = rows.values.flatten(2).mT.take_along_dim(order[..., None], 1)
    values = (values[..., None] / gains.take_along_dim(task[..., None, None], 1)).flatten(2)

    log_det, misfit = _with_and_without_each_task(design, values, task, member, features)
    count = _all_and_all_but(member.sum(-1, keepdim=True))[:, None]
    stretch = _all_and_all_but(member.sum(-1, keepdim=True) * gains.flatten(2).abs().log())[:, None]
    ratios = NOISE_RATIOS.to(design).repeat(len(SHAPES))[:, None, None]
    related = student_evidence(log_det + count * ratios.log() + stretch, misfit / ratios**2, count)
    related = related.permute(0, 3, 2, 1).unflatten(1, (-1, CASES - 1)).float()
    table = torch.cat([_all_and_all_but(own)[:, :, None], related], 2)
    as_stranger = own.logsumexp(-1, keepdim=True) - math.log(PROBES)
    weight = ((MOST_ROWS - mask.sum((1, 2))) / FADING_ROWS).clamp(0, 1)
    return GroupEvidence(table[..., 0, :], table[..., 1:, :] + as_stranger[:, :, None], weight[:, None, None, None])


def _all_and_all_but(each: Tensor) -> Tensor:
    """[..., M, K] to [..., 1 + M, K]: the sum over tasks, then that sum without each one."""
    total = each.sum(-2, keepdim=True)
    return torch.cat([total, total - each], -2)


def _with_and_without_each_task(
    design: Tensor, values: Tensor, task: Tensor, member: Tensor, features: SpectralFeatures
) -> tuple[Tensor, Tensor]:
    """Half the log determinant [B, PROBES, 1 + M, 1] and the misfit [B, PROBES, 1 + M, K], in units of the noise."""
    shapes, ratios = SHAPES.to(design.device), NOISE_RATIOS.to(design)
    spectra, same_task = features.spectrum(shapes[:, 0], shapes[:, 1]), (task[..., None] == task[:, None])[:, None]
    # The last feature is the intercept, which tasks never share.
    shared, offsets = (
        Readings(design[:, None, :, s], values).gram(spectra[:, s]) for s in (slice(-1), slice(-1, None))
    )
    gram = (shared + offsets).where(same_task, CORRELATION * shared)
    factor = unit_cholesky(gram[:, :, None], ratios[:, None, None] ** -2).flatten(1, 2)
    whitener = whiten(factor, torch.eye(task.shape[1]).to(factor))
    precision = whitener.mT @ whitener
    pull = precision @ values[:, None]

    # Leaving a task out needs only its own block of the precision, and one factorisation takes all the blocks.
    blocks = torch.linalg.cholesky_ex(precision.mul_(same_task).mT).L
    left_out = torch.cat([torch.zeros_like(member[:, :1]), member], 1)[:, None]
    log_det = half_log_det(factor)[..., None, None] + left_out @ blocks.diagonal(dim1=-2, dim2=-1).log()[..., None]
    misfit = (pull * values[:, None]).sum(-2, keepdim=True) - left_out @ whiten(blocks, pull).square()
    return log_det, misfit.clamp_min(0)

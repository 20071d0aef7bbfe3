"""Checking each task's rows against all the rest, so that an unrelated one cannot mislead them.

The probes use generic settings. This check has the learned ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.distributions.cholesky import half_log_det, unit_cholesky, whiten
from hnp_pyro.storage.legacy.gaussians import Readings

PROOF = 6.0  # nats by which the rest must contradict a task for it to be left out


class Doubts(NamedTuple):
    """About each neighbour of task m, [B, O, M, neighbours, ...]."""

    kept: Tensor  # from 0 to 1. If the stranger is task m itself, none is kept
    noise_factor: Tensor  # the Cholesky factor of the readings' noise, widened by what the rest cannot confirm
    alarm: Tensor  # [B, O, M, 2], from -1 to 1: how odd task m looks, and its oddest neighbour

    def discount(self, others: Readings) -> Readings:
        return others.whitened(self.noise_factor).times(self.kept[..., None])


def check_for_strangers(
    own: Readings, others: Readings, spectrum: Tensor, prior_odds: Tensor, has_rows: Tensor
) -> Doubts:
    """Both are readings of task m's shared part, whose variances are `spectrum`. `has_rows` is of the others."""
    each = Readings(*(torch.cat([mine.unsqueeze(3), theirs], 3) for mine, theirs in zip(own, others)))
    tasks, rows = each.values.shape[-2:]
    joint = Readings(each.design.flatten(3, 4), each.values.flatten(3))
    whitener = whiten(joint.cholesky(spectrum), torch.eye(tasks * rows).to(spectrum))
    pull = ((whitener @ joint.values[..., None]).mT @ whitener).unflatten(-1, (tasks, rows))[..., 0, :, :, None]
    columns = whitener.unflatten(-1, (tasks, rows)).transpose(-3, -2)
    precision = torch.linalg.cholesky_ex(columns.mT @ columns).L  # of each task's readings, given the rest
    given_the_rest = half_log_det(precision) - whiten(precision, pull).square().sum((-2, -1)) / 2
    log_odds = (each.fit(spectrum[..., None, :]).log_evidence - given_the_rest).nan_to_num(0)

    proven = _chances(log_odds - PROOF)
    kept = (1 - 2 * (proven[..., :1] + proven[..., 1:])).clamp_min(0)
    log_odds = log_odds.where(functional.pad(has_rows, (1, 0), value=True), -torch.inf)
    # If a task is a stranger, the truth and its rows are two draws from what the rest leave open: twice that variance.
    chance = _chances(log_odds + prior_odds.log())[..., 1:, None, None]
    spread = whiten(precision[..., 1:, :, :], torch.eye(rows).to(spectrum)).nan_to_num(0, 0, 0)
    noise_factor = unit_cholesky(spread.mT @ spread, 2 * chance / (1 - chance + 1e-4))
    alarm = torch.stack([log_odds[..., 0], log_odds[..., 1:].amax(-1).nan_to_num(neginf=0)], -1)
    return Doubts(kept, noise_factor, (alarm.float() / 4).tanh())


def _chances(log_odds: Tensor) -> Tensor:
    """That each task is the stranger, if at most one is."""
    return functional.pad(log_odds, (1, 0)).softmax(-1)[..., 1:]

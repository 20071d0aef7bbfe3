"""Bayes' rule over the group's probes: which settings the tasks have in common, and whether one is a stranger."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hnp_pyro.storage.legacy.evidence import PROBES, SETTINGS, TaskEvidence
from hnp_pyro.storage.legacy.group import CASES, COPIES, UNRELATED, GroupEvidence
from hnp_pyro.storage.legacy.settings import WIDTH, squash, summary

CASE_PRIOR = torch.tensor([0.0, 0.0, -2.0])
STRANGER_PRIOR = -2.0  # the log odds that a given task is the stranger, before training
PACE = 4.0  # at which the priors follow their gradients


class Verdict(NamedTuple):
    heard: Tensor  # [B, O, M, PROBES]: what the other tasks add to task m's log evidence
    as_self: Tensor  # [B, O, M, H], for task m's token
    as_other: Tensor  # and for its row


class Consensus(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_prior = nn.Parameter(torch.zeros(2 * CASES + PROBES))
        self.embed = nn.Linear(3 * 2 * SETTINGS + 4 * CASES, 2 * WIDTH)
        self.gate = nn.Linear(WIDTH, 1)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, 0.7)

    def forward(self, group: GroupEvidence, own: TaskEvidence, count: Tensor) -> Verdict:
        case, stranger, probe = (PACE * self.log_prior).split([CASES, CASES, PROBES])
        all_but = group.all_but.masked_fill((count == 0)[:, :, None, :, None], -torch.inf)
        table = torch.cat([group.everyone[..., None, :], all_but + (stranger + STRANGER_PRIOR)[:, None, None]], -2)
        table = table + (case + CASE_PRIOR.to(case))[:, None, None] + probe
        beliefs = table.flatten(2).softmax(-1).view_as(table)
        apart = beliefs[..., 1:, :].sum(-1).mT  # [B, O, M, CASES]
        within = (beliefs.sum(-2, keepdim=True) - beliefs[..., 1:, :]).clamp_min(0).transpose(2, 3)

        alone = apart.sum(-1, keepdim=True) * (own.log_evidence + probe).softmax(-1)
        posteriors = within.sum(-2) + alone, within[..., UNRELATED, :], within[..., COPIES:, :].sum(-2)
        heard = [(posterior + 1e-9).log() - own.log_evidence for posterior in posteriors]
        chances = torch.cat([within.sum(-1), apart], -1)
        findings = *(summary(own, each) for each in heard), 2 * chances, 2 * squash((chances + 1e-9).log()) + 1
        return Verdict(heard[0], *(group.weight * self.embed(torch.cat(findings, -1))).chunk(2, -1))

    def reliance(self, token: Tensor) -> Tensor:
        """From 0 to 1: how far a task takes its settings from the verdict rather than from the pairs."""
        return self.gate(0.3 * token).clamp(0, 1)

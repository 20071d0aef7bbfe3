"""The transformer for w: how far each task can trust each other one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp, task_table
from hnp_pyro.storage.legacy.consensus import Consensus, Verdict
from hnp_pyro.storage.legacy.evidence import PROBES, RELATIONS, SETTINGS, TaskEvidence, probe_pairs
from hnp_pyro.storage.legacy.group import probe_group
from hnp_pyro.storage.legacy.refutation import chance_of_standing, fit_of
from hnp_pyro.storage.legacy.settings import TYPICAL, WIDTH, ContextReader, Reading, fullness_of, squash, summary

RELATION_PRIOR = torch.tensor([0.35, 0.2, 0.1, 0.1, 0.12, 0.04, 0.09]).log()
MAX_OVERRULE = 8.0  # nats by which a transformer may overrule the evidence, so that enough rows always win


class Sharing(NamedTuple):
    """What the transformer for w makes of all the contexts, before z is drawn. Pairs are [B, O, M, M]."""

    settings: Tensor  # [B, O, M, SETTINGS] where z is at `z_anchor`
    z_anchor: Tensor
    z_leverage: Tensor  # how much of z's distance from its anchor is left once the other tasks are heard
    shared_tilt: Tensor  # corrections to the spectra of the shared and the task's own part of its function
    own_tilt: Tensor
    share: Tensor  # [B, O, M]: the shared part's fraction of task m's variance
    their_share: Tensor  # and of task j's
    gain: Tensor  # signed: task j's shared part over task m's, if both were fully shared
    correlation: Tensor
    token: Tensor  # [B, O, M, H], refined


class SharingTransformer(nn.Module):
    """The token of task m attends to a row for each other task, and emits how far to trust it."""

    def __init__(self, reader: ContextReader, block: nn.Module, tasks: int, outputs: int, uses_z: bool) -> None:
        super().__init__()
        self.reader, self.block, self.uses_z = reader, block, uses_z
        self.omega = nn.Parameter(torch.zeros(outputs, 1, WIDTH))
        self.as_self, self.as_other = task_table(tasks, WIDTH), task_table(tasks, WIDTH)
        own = 4 * SETTINGS + 3 + 1
        self.embed_task, self.embed_other = nn.Linear(own, WIDTH), nn.Linear(own, WIDTH)
        self.embed_pair = nn.Linear(2 * len(RELATIONS) + 8, WIDTH)
        self.mix_row = mlp(WIDTH, WIDTH, WIDTH)
        self.pair_head = mlp(WIDTH, WIDTH, len(RELATIONS) + 4, starts_at_zero=True)
        self.task_sizes = [SETTINGS] * 3 + [reader.features.groups] * 2 + [1]
        self.task_head = mlp(WIDTH, WIDTH, sum(self.task_sizes), starts_at_zero=True)
        self.consensus = Consensus()

    def forward(self, context: Points) -> Sharing:
        reading = context.once(self.reader)
        evidence, relations = reading.evidence, RELATIONS.to(reading.size)
        pairs = probe_pairs(reading.rows, reading.size.double(), self.reader.features, evidence)
        task_count = context.task.shape[1]
        is_other = (reading.size > 0)[..., None, :] & ~torch.eye(task_count, dtype=torch.bool, device=relations.device)
        is_other = is_other.expand(pairs.log_gain.shape[:-1])
        log_odds = pairs.log_evidence + RELATION_PRIOR.to(relations)
        likely_gain = _likely_gains(log_odds.softmax(-1), pairs.log_gain, is_other & is_other.mT)
        absolute = evidence.log_evidence + evidence.best
        group = probe_group(reading.each_row, context.mask, likely_gain, absolute, self.reader.features)
        if not self.uses_z:
            evidence = TaskEvidence(0 * evidence.log_evidence, TYPICAL.to(relations).expand_as(evidence.settings))

        verdict = self.consensus(group, evidence, reading.size)
        refined, rows = self._attend(context, reading.size, evidence, pairs.shift, log_odds, is_other, verdict)
        overrule, pooling, gain_gate, log_gain, share_shift = self.pair_head(refined[..., None, :] + rows).split(
            [len(relations), 1, 1, 1, 1], -1
        )
        shift, gate, stretch, shared_tilt, own_tilt, own_shift = self.task_head(refined).split(self.task_sizes, -1)

        beliefs = (log_odds + MAX_OVERRULE * (2 * overrule / MAX_OVERRULE).tanh()).softmax(-1)
        correlation = beliefs @ relations * is_other
        strongest = correlation.abs().amax(-1).clamp_min(1e-4)
        share = (strongest.logit() + 2 * own_shift[..., 0]).clamp(-12, 14).double().sigmoid()
        their_share = (correlation.square() / strongest[..., None]).clamp_min(1e-8).logit() + 2 * share_shift[..., 0]
        log_gain = _if_related(beliefs, pairs.log_gain) * (1 + gain_gate[..., 0]) + 0.1 * log_gain[..., 0]
        gain = (correlation * 20).tanh() * log_gain.clamp(-4, 4).exp()

        z_anchor, own_deviation = evidence.moments()
        # Task j either has task m's settings or has its own, so that a stranger's evidence can only do so much harm.
        alike = 4 * pooling - 3 + 5 * correlation.abs()[..., None]
        theirs = evidence.log_evidence.log_softmax(-1)[..., None, :, :] + math.log(PROBES)
        heard = (functional.softplus(alike + theirs) * is_other[..., None]).sum(-2)
        reliance = group.weight * self.consensus.reliance(refined)
        by_pairs, by_group = evidence.moments(heard), evidence.moments(verdict.heard)
        pooled, deviation = (first.lerp(second, reliance) for first, second in zip(by_pairs, by_group))
        settings = pooled + gate.tanh() * (pooled - TYPICAL.to(pooled)) + shift
        z_leverage = deviation / own_deviation * 2 * stretch.sigmoid()
        their_share = their_share.clamp(-20, 14).double().sigmoid()
        sharing = Sharing(
            settings, z_anchor, z_leverage, shared_tilt, own_tilt, share, their_share, gain, correlation, refined
        )
        return self._unless_refuted(sharing, reading) if self.uses_z else sharing

    def _unless_refuted(self, sharing: Sharing, reading: Reading) -> Sharing:
        """Fall back on the probes' settings where a task's own rows rule out the learned ones, as new noise can."""
        with torch.no_grad():
            shared, own = (self.reader.spectrum(sharing.settings, t) for t in (sharing.shared_tilt, sharing.own_tilt))
            learned = fit_of(reading, own.lerp(shared, sharing.share[..., None]), sharing.settings)
            plain = self.reader.spectrum(sharing.z_anchor, torch.zeros_like(sharing.own_tilt))
            kept = chance_of_standing(learned, fit_of(reading, plain, sharing.z_anchor), reading.size)[..., None]
        return sharing._replace(
            settings=sharing.z_anchor.lerp(sharing.settings, kept),
            shared_tilt=kept * sharing.shared_tilt,
            own_tilt=kept * sharing.own_tilt,
        )

    def _attend(
        self,
        context: Points,
        count: Tensor,
        evidence: TaskEvidence,
        pull: Tensor,
        log_odds: Tensor,
        is_other: Tensor,
        verdict: Verdict,
    ) -> tuple[Tensor, Tensor]:
        """Refined tokens [B, O, M, H], and the rows [B, O, M, M, H] that they attended to."""
        beliefs, relations = log_odds.softmax(-1), RELATIONS.to(count)
        correlation = beliefs @ relations * is_other
        # Two tasks that both follow a third follow each other, even if their own rows cannot show it.
        third_parties = (is_other.sum(-1, keepdim=True) - 1).clamp_min(1)
        related = (log_odds[..., :3].logsumexp(-1) - log_odds[..., 0]) * (is_other & is_other.mT)
        overall = squash(related.sum((-2, -1), keepdim=True) / third_parties).expand_as(correlation)
        with_all = squash(related.sum(-1, keepdim=True)).expand_as(correlation)
        through_others = correlation @ correlation / third_parties
        indirect = torch.stack([through_others, overall, with_all, with_all.mT, correlation], -1)

        everyone = is_other.to(count) @ evidence.log_evidence
        fullness = fullness_of(count).expand(*correlation.shape[:3], -1)
        strongest = correlation.abs().amax(-1, keepdim=True)
        task = torch.cat([summary(evidence), summary(evidence, everyone), fullness, strongest], -1)
        token = self.omega + self.as_self[context.task][:, None] + self.embed_task(task) + verdict.as_self
        other = self.as_other[context.task][:, None] + self.embed_other(task) + verdict.as_other
        own_beliefs = evidence.log_evidence.softmax(-1)
        alike = squash((PROBES * own_beliefs @ own_beliefs.mT + 1e-9).log())[..., None]
        odds = squash(log_odds - log_odds[..., :1])
        pair = self.embed_pair(2 * torch.cat([beliefs, odds, 3 * pull, indirect, alike], -1))
        rows = self.mix_row(token[..., None, :] + other[..., None, :, :] + pair)
        refined = self.block(token[..., None, :], rows, is_other[..., None, :])[..., 0, :]
        return refined, rows if self.block.reads_rows else 0 * rows

    def settings(self, z: Tensor, context: Points) -> Tensor:
        """[..., B, O, M, SETTINGS]: task m's settings, from z[m] and what the other tasks add."""
        sharing = context.once(self)
        z = z.unflatten(-1, (-1, SETTINGS)).transpose(-3, -2)
        return sharing.settings + self.uses_z * sharing.z_leverage * (z - sharing.z_anchor)


def _if_related(beliefs: Tensor, values: Tensor) -> Tensor:
    """The mean of `values` over all relations but the first, which is none."""
    return (beliefs[..., 1:] * values[..., 1:]).sum(-1) / (beliefs[..., 1:].sum(-1) + 1e-6)


def _likely_gains(beliefs: Tensor, log_gain: Tensor, is_pair: Tensor) -> Tensor:
    """[B, O, M]: one sign and gain for each task, to suit what its pairs suggest."""
    links = beliefs @ RELATIONS.to(beliefs) * is_pair + torch.eye(is_pair.shape[-1]).to(beliefs)
    best_linked = (30 * links.abs().sum(-1)).softmax(-1)[..., None, :]
    sign = ((best_linked @ links @ links)[..., 0, :] >= 0) * 2 - 1
    return sign * ((links.abs() * _if_related(beliefs, log_gain)).sum(-2) / links.abs().sum(-2)).exp()

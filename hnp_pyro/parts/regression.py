"""The default regression parts: Bayesian linear regression whose settings the hierarchy infers.

z[m] holds task m's length scale, roughness, noise and amplitude. The transformer for w decides how far the other
tasks share those settings, and how closely each one's function follows task m's. Given all that, w is Gaussian.
Inside this file tensors are [..., B, O, M, ...].
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp, task_table
from hnp_pyro.parts.evidence import (
    AMPLITUDE,
    LENGTH,
    NOISE,
    PROBES,
    RELATIONS,
    ROUGHNESS,
    SETTINGS,
    TaskEvidence,
    probe_pairs,
    probe_tasks,
)
from hnp_pyro.parts.features import SpectralFeatures
from hnp_pyro.parts.gaussians import ConditionedNormal, DiagonalNormal, Readings

WIDTH = 64
NEIGHBOURS = 8  # a task borrows rows from at most this many others
MIN_NOISE = 3e-4
TYPICAL = torch.tensor([-0.7, -3.5, -2.4, 0.0])  # the settings' mean over the probes
RELATION_PRIOR = torch.tensor([0.35, 0.2, 0.1, 0.1, 0.12, 0.04, 0.09]).log()
MAX_OVERRULE = 8.0  # nats by which a transformer may overrule the evidence, so that enough rows always win


class Reading(NamedTuple):
    centre: Tensor  # [B, O, M, F]: the prior mean of w
    rows: Readings  # of w - centre, at unit noise
    size: Tensor  # [B, 1, M]: the number of rows
    evidence: TaskEvidence


class ContextReader(nn.Module):
    """The closed-form summary of each task's rows, which both transformers start from."""

    def __init__(self, features: SpectralFeatures, tasks: int, outputs: int) -> None:
        super().__init__()
        self.features = features
        self.centre = nn.Parameter(torch.zeros(outputs, features.width))
        self.task_centre = task_table(tasks, outputs * features.width)

    def forward(self, points: Points) -> Reading:
        centre = 0.1 * (self.centre + self.task_centre[points.task].unflatten(-1, self.centre.shape)).transpose(1, 2)
        design = (points.x * points.mask[..., None])[:, None].double()
        values = points.y.movedim(-1, 1) - (design @ centre.double()[..., None])[..., 0]
        rows, count = Readings(design, values).compressed(), points.mask.sum(-1)[:, None].double()
        return Reading(centre.double(), rows, count.float(), probe_tasks(rows, count, self.features))


def _fullness(count: Tensor) -> Tensor:
    """[..., 3] features of a row count, bounded so that contexts larger than any in training stay in range."""
    return count[..., None] / (count[..., None] + count.new_tensor([0.5, 2.0, 8.0]))


def _squash(log_evidence: Tensor) -> Tensor:
    return log_evidence / (log_evidence.abs() + 4)


def _summary(evidence: TaskEvidence, others: Tensor | float = 0.0) -> Tensor:
    mean, deviation = evidence.moments(others)
    return torch.cat([((mean - TYPICAL.to(mean)) / 2).tanh(), deviation / 2], -1)


class SettingsPrior(nn.Module):
    """p(z[m] | C[m]): the posterior over probes, corrected by a transformer over task m's rows. z is [O x SETTINGS]."""

    def __init__(self, reader: ContextReader, block: nn.Module, tasks: int, outputs: int) -> None:
        super().__init__()
        self.reader, self.block = reader, block
        self.nu, self.column = task_table(tasks, WIDTH), nn.Parameter(torch.zeros(outputs, 1, WIDTH))
        self.embed_row = mlp(reader.features.width + 2, WIDTH, WIDTH)
        self.embed_evidence = nn.Linear(PROBES + 2 * SETTINGS + 3, WIDTH)
        self.head = mlp(WIDTH, WIDTH, 2 * SETTINGS, starts_at_zero=True)

    def forward(self, points: Points) -> DiagonalNormal:
        reading = points.once(self.reader)
        evidence, y = reading.evidence, (points.y.movedim(-1, 1)[..., None] / 3).tanh()
        rows = self.embed_row(torch.cat([points.x[:, None].clamp(-3, 3) * y, y, y.square()], -1))
        fullness = _fullness(reading.size).expand(*y.shape[:3], -1)
        told = self.embed_evidence(torch.cat([_squash(evidence.log_evidence), _summary(evidence), fullness], -1))
        token = self.nu[points.task][:, None] + self.column + told
        refined = self.block(token[..., None, :], rows, points.mask[:, None, :, None])[..., 0, :]

        shift, stretch = self.head(refined).chunk(2, -1)
        mean, deviation = evidence.moments()
        loc, scale = mean + deviation * shift, 0.5 * deviation * (3 * (stretch / 3).tanh()).exp()
        return DiagonalNormal(loc.transpose(1, 2).flatten(2), scale.transpose(1, 2).flatten(2), event_dims=1)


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

    def forward(self, context: Points) -> Sharing:
        reading = context.once(self.reader)
        evidence, relations = reading.evidence, RELATIONS.to(reading.size)
        pairs = probe_pairs(reading.rows, reading.size.double(), self.reader.features, evidence)
        task_count = context.task.shape[1]
        is_other = (reading.size > 0)[..., None, :] & ~torch.eye(task_count, dtype=torch.bool, device=relations.device)
        is_other = is_other.expand(pairs.log_gain.shape[:-1])
        if not self.uses_z:
            evidence = TaskEvidence(0 * evidence.log_evidence, TYPICAL.to(relations).expand_as(evidence.settings))

        log_odds = pairs.log_evidence + RELATION_PRIOR.to(relations)
        refined, rows = self._attend(context, reading.size, evidence, pairs.shift, log_odds, is_other)
        overrule, pooling, gain_gate, log_gain, share_shift = self.pair_head(refined[..., None, :] + rows).split(
            [len(relations), 1, 1, 1, 1], -1
        )
        shift, gate, stretch, shared_tilt, own_tilt, own_shift = self.task_head(refined).split(self.task_sizes, -1)

        beliefs = (log_odds + MAX_OVERRULE * (2 * overrule / MAX_OVERRULE).tanh()).softmax(-1)
        correlation = beliefs @ relations * is_other
        strongest = correlation.abs().amax(-1).clamp_min(1e-4)
        share = (strongest.logit() + 2 * own_shift[..., 0]).clamp(-12, 14).double().sigmoid()
        their_share = (correlation.square() / strongest[..., None]).clamp_min(1e-8).logit() + 2 * share_shift[..., 0]
        related = beliefs[..., 1:] / (beliefs[..., 1:].sum(-1, keepdim=True) + 1e-6)
        log_gain = (related * pairs.log_gain[..., 1:]).sum(-1) * (1 + gain_gate[..., 0]) + 0.1 * log_gain[..., 0]
        gain = (correlation * 20).tanh() * log_gain.clamp(-4, 4).exp()

        z_anchor, own_deviation = evidence.moments()
        # Task j either has task m's settings or has its own, so that a stranger's evidence can only do so much harm.
        alike = 4 * pooling - 3 + 5 * correlation.abs()[..., None]
        theirs = evidence.log_evidence.log_softmax(-1)[..., None, :, :] + math.log(PROBES)
        heard = (functional.softplus(alike + theirs) * is_other[..., None]).sum(-2)
        pooled, deviation = evidence.moments(heard)
        settings = pooled + gate.tanh() * (pooled - TYPICAL.to(pooled)) + shift
        z_leverage = deviation / own_deviation * 2 * stretch.sigmoid()
        their_share = their_share.clamp(-20, 14).double().sigmoid()
        return Sharing(
            settings, z_anchor, z_leverage, shared_tilt, own_tilt, share, their_share, gain, correlation, refined
        )

    def _attend(
        self, context: Points, count: Tensor, evidence: TaskEvidence, pull: Tensor, log_odds: Tensor, is_other: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Refined tokens [B, O, M, H], and the rows [B, O, M, M, H] that they attended to."""
        beliefs, relations = log_odds.softmax(-1), RELATIONS.to(count)
        correlation = beliefs @ relations * is_other
        # Two tasks that both follow a third follow each other, even if their own rows cannot show it.
        third_parties = (is_other.sum(-1, keepdim=True) - 1).clamp_min(1)
        related = (log_odds[..., :3].logsumexp(-1) - log_odds[..., 0]) * (is_other & is_other.mT)
        overall = _squash(related.sum((-2, -1), keepdim=True) / third_parties).expand_as(correlation)
        with_all = _squash(related.sum(-1, keepdim=True)).expand_as(correlation)
        through_others = correlation @ correlation / third_parties
        indirect = torch.stack([through_others, overall, with_all, with_all.mT, correlation], -1)

        everyone = is_other.to(count) @ evidence.log_evidence
        fullness = _fullness(count).expand(*correlation.shape[:3], -1)
        strongest = correlation.abs().amax(-1, keepdim=True)
        task = torch.cat([_summary(evidence), _summary(evidence, everyone), fullness, strongest], -1)
        token = self.omega + self.as_self[context.task][:, None] + self.embed_task(task)
        other = self.as_other[context.task][:, None] + self.embed_other(task)
        own_beliefs = evidence.log_evidence.softmax(-1)
        alike = _squash((PROBES * own_beliefs @ own_beliefs.mT + 1e-9).log())[..., None]
        odds = _squash(log_odds - log_odds[..., :1])
        pair = self.embed_pair(2 * torch.cat([beliefs, odds, 3 * pull, indirect, alike], -1))
        rows = self.mix_row(token[..., None, :] + other[..., None, :, :] + pair)
        refined = self.block(token[..., None, :], rows, is_other[..., None, :])[..., 0, :]
        return refined, rows if self.block.reads_rows else 0 * rows

    def settings(self, z: Tensor, context: Points) -> Tensor:
        """[..., B, O, M, SETTINGS]: task m's settings, from z[m] and what the other tasks add."""
        sharing = context.once(self)
        z = z.unflatten(-1, (-1, SETTINGS)).transpose(-3, -2)
        return sharing.settings + self.uses_z * sharing.z_leverage * (z - sharing.z_anchor)


def _scale(settings: Tensor, which: int) -> Tensor:
    return settings[..., which].clamp(-12, 6).double().exp() + MIN_NOISE


class TaskNoise(nn.Module):
    """The likelihood's standard deviations, [..., B, M, O]."""

    def __init__(self, sharing: SharingTransformer) -> None:
        super().__init__()
        self.sharing = sharing

    def forward(self, z: Tensor, context: Points) -> Tensor:
        return _scale(context.once(self.sharing.settings, z), NOISE).mT


class Recentre(nn.Module):
    """Moves w's prior mean after a first fit: a Gaussian cannot know that a tide's phase implies its overtones."""

    def __init__(self, features: int, width: int = 2 * WIDTH) -> None:
        super().__init__()
        self.read_fit, self.read_token = nn.Linear(features, width), nn.Linear(WIDTH, width)
        self.deeper, self.shift = nn.Linear(width, width), mlp(width, width, features, starts_at_zero=True)

    def forward(self, plain: ConditionedNormal, token: Tensor) -> ConditionedNormal:
        fit = (4 * (plain.mean - plain.centre)).asinh().float()
        hidden = _waves(self.read_fit(fit) + 0.3 * self.read_token(token).tanh())
        hidden = hidden + _waves(self.deeper(hidden))
        return plain.recentred(0.15 * plain.spread.sqrt() * self.shift(hidden))


def _waves(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:]).sin()


class SharedFunctionPrior(nn.Module):
    """p(w[m] | z[m], C[1:M]), exact for  w[m] = u + v[m]  and  w[j] = gain[m, j] u + v[j],  all Gaussian."""

    def __init__(self, sharing: SharingTransformer) -> None:
        super().__init__()
        self.sharing, self.recentre = sharing, Recentre(sharing.reader.features.width)

    def forward(self, z: Tensor, context: Points) -> ConditionedNormal:
        return context.once(self._condition, z)

    def _condition(self, z: Tensor, context: Points) -> ConditionedNormal:
        reading, sharing = context.once(self.sharing.reader), context.once(self.sharing)
        settings = context.once(self.sharing.settings, z)
        shared = self._spectrum(settings, sharing.shared_tilt) * self._shared_fraction(sharing.share)
        own = self._spectrum(settings, sharing.own_tilt) * (1 - self._shared_fraction(sharing.share)) + 1e-13
        rows = reading.rows.times(1 / _scale(settings, NOISE)[..., None])
        if context.task.shape[1] > 1:
            # Given w[m], u is known up to a Gaussian error: u = kept * w[m] + e.
            kept = shared / (shared + own)
            others = context.once(self._readings_of_shared_part).blurred(kept * own)
            rows = rows.join(Readings(others.design * kept[..., None, :], others.values)).compressed()
        rows = Readings(rows.design.transpose(-4, -3), rows.values.transpose(-3, -2))
        plain = ConditionedNormal(reading.centre.transpose(1, 2), (shared + own).transpose(-3, -2), rows)
        return self.recentre(plain, sharing.token.transpose(1, 2)) if self.sharing.block.reads_rows else plain

    def _readings_of_shared_part(self, context: Points) -> Readings:
        """What the other tasks' rows say about task m's u, [B, O, M, rows, ...]."""
        reading, sharing = context.once(self.sharing.reader), context.once(self.sharing)
        task_count = context.task.shape[1]
        itself = torch.eye(task_count, device=context.x.device)
        neighbours = (sharing.correlation.abs() - itself).topk(min(task_count - 1, NEIGHBOURS)).indices

        def of_neighbours(tensor: Tensor) -> Tensor:
            index = neighbours.flatten(2)[(..., *[None] * (tensor.dim() - 3))]
            return tensor.take_along_dim(index, 2).unflatten(2, neighbours.shape[2:])

        their_share, gain = sharing.their_share.gather(-1, neighbours), sharing.gain.gather(-1, neighbours)
        rows = reading.rows.times(1 / _scale(sharing.settings, NOISE)[..., None])
        their_own = of_neighbours(self._spectrum(sharing.settings, sharing.own_tilt))
        rows = Readings(*map(of_neighbours, rows)).blurred(their_own * (1 - self._shared_fraction(their_share)))
        loading = gain * (their_share / sharing.share[..., None]).sqrt()
        return Readings((rows.design * loading[..., None, None]).flatten(3, 4), rows.values.flatten(3)).compressed()

    def _spectrum(self, settings: Tensor, tilt: Tensor) -> Tensor:
        shape = self.sharing.reader.features.spectrum(settings[..., LENGTH], settings[..., ROUGHNESS], 0.4 * tilt)
        return shape * _scale(settings, AMPLITUDE)[..., None].square()

    def _shared_fraction(self, share: Tensor) -> Tensor:
        """[..., F]. The last feature is the intercept, which is never shared."""
        width = self.sharing.reader.features.width
        return functional.pad(share[..., None].expand(*share.shape, width - 1), (0, 1))

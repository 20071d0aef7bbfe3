"""The distribution over w, and the noise around it, given the settings and the trust."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp
from hnp_pyro.parts.gaussians import ConditionedNormal, Readings, half_log_det, whiten
from hnp_pyro.parts.regression.evidence import (
    NOISE,
)
from hnp_pyro.parts.regression.settings import WIDTH, scale_of
from hnp_pyro.parts.regression.sharing import SharingTransformer

STRANGER_ODDS = 6.0  # nats against a task being unrelated when the transformer takes it for related
NEIGHBOURS = 8  # a task borrows rows from at most this many others


class TaskNoise(nn.Module):
    """The likelihood's standard deviations, [..., B, M, O]."""

    def __init__(self, sharing: SharingTransformer) -> None:
        super().__init__()
        self.sharing = sharing

    def forward(self, z: Tensor, context: Points) -> Tensor:
        return scale_of(context.once(self.sharing.settings, z), NOISE).mT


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
        spectrum, fraction = self.sharing.reader.spectrum, self._shared_fraction(sharing.share)
        shared = spectrum(settings, sharing.shared_tilt) * fraction
        own = spectrum(settings, sharing.own_tilt) * (1 - fraction) + 1e-13
        rows = reading.rows.times(1 / scale_of(settings, NOISE)[..., None])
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
        rows = reading.rows.times(1 / scale_of(sharing.settings, NOISE)[..., None])
        spectrum, fraction = self.sharing.reader.spectrum, self._shared_fraction(sharing.share)
        own = spectrum(sharing.settings, sharing.own_tilt)
        their_own = of_neighbours(own) * (1 - self._shared_fraction(their_share))
        others = Readings(*map(of_neighbours, rows)).blurred(their_own)
        loading = gain * (their_share / sharing.share[..., None]).sqrt()
        others = Readings(others.design * loading[..., None, None], others.values)
        with torch.no_grad():
            shared = spectrum(sharing.settings, sharing.shared_tilt) * fraction
            kept = _unless_a_stranger(rows.blurred(own * (1 - fraction)), others, shared)
        others = others.times(kept[..., None])
        return Readings(others.design.flatten(3, 4), others.values.flatten(3)).compressed()

    def _shared_fraction(self, share: Tensor) -> Tensor:
        """[..., F]. The last feature is the intercept, which is never shared."""
        width = self.sharing.reader.features.width
        return functional.pad(share[..., None].expand(*share.shape, width - 1), (0, 1))


def _unless_a_stranger(own: Readings, others: Readings, spectrum: Tensor) -> Tensor:
    """[B, O, M, neighbours], from 0 to 1: drops a task whose rows the rest contradict, or all if that task is m itself.

    The probes compare two tasks at a time under generic settings. This check has every task and the learned settings.
    """
    each = Readings(*(torch.cat([mine.unsqueeze(3), theirs], 3) for mine, theirs in zip(own, others)))
    tasks, rows = each.values.shape[-2:]
    joint = Readings(each.design.flatten(3, 4), each.values.flatten(3))
    whitener = whiten(joint.cholesky(spectrum), torch.eye(tasks * rows).to(spectrum))
    pull = ((whitener @ joint.values[..., None]).mT @ whitener).unflatten(-1, (tasks, rows))[..., 0, :, :, None]
    columns = whitener.unflatten(-1, (tasks, rows)).transpose(-3, -2)
    precision = torch.linalg.cholesky_ex(columns.mT @ columns).L  # of each task's readings, given the rest
    given_the_rest = half_log_det(precision) - whiten(precision, pull).square().sum((-2, -1)) / 2
    odds = each.log_evidence(spectrum[..., None, :]) - given_the_rest - STRANGER_ODDS
    is_stranger = functional.pad(odds.nan_to_num(0), (1, 0)).softmax(-1)[..., 1:]
    return (1 - 2 * (is_stranger[..., :1] + is_stranger[..., 1:])).clamp_min(0)

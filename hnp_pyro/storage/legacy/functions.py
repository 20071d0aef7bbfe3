"""The distribution over w, and the noise around it, given the settings and the trust."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.episode import Points
from hnp_pyro.storage.legacy.evidence import NOISE
from hnp_pyro.storage.legacy.gaussians import ConditionedNormal, Readings
from hnp_pyro.storage.legacy.revision import Revision
from hnp_pyro.storage.legacy.settings import scale_of
from hnp_pyro.storage.legacy.sharing import SharingTransformer
from hnp_pyro.storage.legacy.strangers import check_for_strangers

NEIGHBOURS = 8  # a task borrows rows from at most this many others
STRANGER_ODDS = 0.15  # that a task is unrelated though the transformer takes it for related


class Borrowed(NamedTuple):
    """What the other tasks' rows say about task m's u, [B, O, M, ...]."""

    readings: Readings
    size: Tensor  # the number of rows behind them
    alarm: Tensor


class TaskNoise(nn.Module):
    """The likelihood's standard deviations, [..., B, M, O]."""

    def __init__(self, sharing: SharingTransformer) -> None:
        super().__init__()
        self.sharing = sharing

    def forward(self, z: Tensor, context: Points) -> Tensor:
        return scale_of(context.once(self.sharing.settings, z), NOISE).mT


class SharedFunctionPrior(nn.Module):
    """p(w[m] | z[m], C[1:M]), exact for  w[m] = u + v[m]  and  w[j] = gain[m, j] u + v[j],  all Gaussian."""

    stranger_odds: Tensor

    def __init__(self, sharing: SharingTransformer) -> None:
        super().__init__()
        self.sharing, self.recentre = sharing, Revision(sharing.reader.features.width)
        self.register_buffer("stranger_odds", torch.tensor(STRANGER_ODDS))

    def forward(self, z: Tensor, context: Points) -> ConditionedNormal:
        return context.once(self._condition, z)

    def _condition(self, z: Tensor, context: Points) -> ConditionedNormal:
        reading, sharing = context.once(self.sharing.reader), context.once(self.sharing)
        settings = context.once(self.sharing.settings, z)
        spectrum, fraction = self.sharing.reader.spectrum, self._shared_fraction(sharing.share)
        shared = spectrum(settings, sharing.shared_tilt) * fraction
        own = spectrum(settings, sharing.own_tilt) * (1 - fraction) + 1e-13
        rows = reading.rows.times(1 / scale_of(settings, NOISE)[..., None])
        count, alarm = reading.size, reading.size.new_zeros(1, 1, 1, 2)
        if context.task.shape[1] > 1:
            # Given w[m], u is known up to a Gaussian error: u = kept * w[m] + e.
            kept, borrowed = shared / (shared + own), context.once(self._borrow)
            others, count, alarm = borrowed.readings.blurred(kept * own), count + borrowed.size, borrowed.alarm
            rows = rows.join(Readings(others.design * kept[..., None, :], others.values)).compressed()
        rows = Readings(rows.design.transpose(-4, -3), rows.values.transpose(-3, -2))
        plain = ConditionedNormal(reading.centre.transpose(1, 2), (shared + own).transpose(-3, -2), rows)
        if not self.sharing.block.reads_rows:
            return plain
        return self.recentre(plain, *(part.transpose(1, 2) for part in (sharing.token, count[..., None], alarm)))

    def _borrow(self, context: Points) -> Borrowed:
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
        sizes = of_neighbours(reading.size.expand(neighbours.shape[:3]))
        with torch.no_grad():
            shared = spectrum(sharing.settings, sharing.shared_tilt) * fraction
            rows = rows.blurred(own * (1 - fraction))
            doubts = check_for_strangers(rows, others, shared, self.stranger_odds, sizes > 0)
        (design, values), size = doubts.discount(others), (sizes * doubts.kept.square()).sum(-1).float()
        return Borrowed(Readings(design.flatten(3, 4), values.flatten(3)).compressed(), size, doubts.alarm)

    def _shared_fraction(self, share: Tensor) -> Tensor:
        """[..., F]. The last feature is the intercept, which is never shared."""
        width = self.sharing.reader.features.width
        return functional.pad(share[..., None].expand(*share.shape, width - 1), (0, 1))

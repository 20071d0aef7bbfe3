"""The distribution over w, and the noise around it, given the settings and the trust."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp
from hnp_pyro.parts.gaussians import ConditionedNormal, Readings
from hnp_pyro.parts.regression.evidence import (
    NOISE,
)
from hnp_pyro.parts.regression.settings import WIDTH, scale_of
from hnp_pyro.parts.regression.sharing import SharingTransformer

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
        their_own = of_neighbours(self.sharing.reader.spectrum(sharing.settings, sharing.own_tilt))
        rows = Readings(*map(of_neighbours, rows)).blurred(their_own * (1 - self._shared_fraction(their_share)))
        loading = gain * (their_share / sharing.share[..., None]).sqrt()
        return Readings((rows.design * loading[..., None, None]).flatten(3, 4), rows.values.flatten(3)).compressed()

    def _shared_fraction(self, share: Tensor) -> Tensor:
        """[..., F]. The last feature is the intercept, which is never shared."""
        width = self.sharing.reader.features.width
        return functional.pad(share[..., None].expand(*share.shape, width - 1), (0, 1))

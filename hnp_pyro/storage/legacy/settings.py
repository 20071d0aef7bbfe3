"""The distribution over z: each task's settings, from its own rows."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp, task_table
from hnp_pyro.storage.legacy.evidence import (
    AMPLITUDE,
    LENGTH,
    PROBES,
    ROUGHNESS,
    SETTINGS,
    TaskEvidence,
    probe_tasks,
)
from hnp_pyro.storage.legacy.features import SpectralFeatures
from hnp_pyro.storage.legacy.gaussians import Readings

WIDTH = 64
MIN_NOISE = 3e-4
TYPICAL = torch.tensor([-0.7, -3.5, -2.4, 0.0])  # the settings' mean over the probes


class Reading(NamedTuple):
    centre: Tensor  # [B, O, M, F]: the prior mean of w
    rows: Readings  # of w - centre, at unit noise
    each_row: Readings  # the same, before they are compressed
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
        return Reading(
            centre.double(), rows, Readings(design, values), count.float(), probe_tasks(rows, count, self.features)
        )

    def spectrum(self, settings: Tensor, tilt: Tensor) -> Tensor:
        """[..., F]: the prior variances of w."""
        shape = self.features.spectrum(settings[..., LENGTH], settings[..., ROUGHNESS], 0.4 * tilt)
        return shape * scale_of(settings, AMPLITUDE)[..., None].square()


def scale_of(settings: Tensor, which: int) -> Tensor:
    return settings[..., which].clamp(-12, 6).double().exp() + MIN_NOISE


def fullness_of(count: Tensor) -> Tensor:
    """[..., 3] features of a row count, bounded so that contexts larger than any in training stay in range."""
    return count[..., None] / (count[..., None] + count.new_tensor([0.5, 2.0, 8.0]))


def squash(log_evidence: Tensor) -> Tensor:
    return log_evidence / (log_evidence.abs() + 4)


def summary(evidence: TaskEvidence, others: Tensor | float = 0.0) -> Tensor:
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
        fullness = fullness_of(reading.size).expand(*y.shape[:3], -1)
        told = self.embed_evidence(torch.cat([squash(evidence.log_evidence), summary(evidence), fullness], -1))
        token = self.nu[points.task][:, None] + self.column + told
        refined = self.block(token[..., None, :], rows, points.mask[:, None, :, None])[..., 0, :]

        shift, stretch = self.head(refined).chunk(2, -1)
        mean, deviation = evidence.moments()
        loc, scale = mean + deviation * shift, 0.5 * deviation * (3 * (stretch / 3).tanh()).exp()
        return DiagonalNormal(loc.transpose(1, 2).flatten(2), scale.transpose(1, 2).flatten(2), event_dims=1)

"""The Fourier features, and the spectra of their weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.parts.attention import mlp, task_table

MAX_LINEAR = 256
LEARNED = 16
# Adam moves every weight about as far, so these factors set how readily each kind of weight follows its gradient.
SLOW, FAST = 0.2, 4.0


class SpectralFeatures(nn.Module):
    """[cosines, sines, linear terms, learned terms, 1], with the prior variance of each one's weight.

    The frequencies' radii are the nodes of a quadrature rule, so that reweighting the same features gives a Matern
    kernel of any length scale and roughness. A known task shifts and scales each wave in its own way.
    """

    radius: Tensor
    log_cell: Tensor
    frequencies: Tensor

    def __init__(self, inputs: int, tasks: int, waves: int) -> None:
        super().__init__()
        self.dimension = min(inputs, 2)  # more would put all of a kernel's weight on a thin shell of waves
        generator = torch.Generator().manual_seed(0)
        # Even spacing at low frequencies, geometric at high ones; the jitter keeps the functions from repeating.
        place = (torch.arange(waves) + 0.2 + 0.6 * torch.rand(waves, generator=generator)) * 3.2 / waves
        radius = place.sinh() * max(64 / inputs**1.3, 4.0) / math.sinh(3.2)
        blocks = torch.randn(math.ceil(waves / inputs), inputs, min(inputs, waves), generator=generator)
        directions = torch.linalg.qr(blocks).Q.mT.flatten(0, 1)[:waves]
        self.register_buffer("radius", radius)
        self.register_buffer("log_cell", place.cosh().log() + (self.dimension - 1) * radius.log())
        self.register_buffer("frequencies", (directions * radius[:, None]).T.contiguous())
        self.frequency_shift = nn.Parameter(torch.zeros(inputs, waves))
        self.log_relevance = nn.Parameter(torch.zeros(inputs))
        self.task_phase, self.task_gain = task_table(tasks, waves), task_table(tasks, waves)
        self.project = nn.Linear(inputs, MAX_LINEAR, bias=False) if inputs > MAX_LINEAR else nn.Identity()
        self.learned = mlp(inputs, 64, LEARNED) if inputs > 1 else None

        linear = min(inputs, MAX_LINEAR)
        others = [min(0.03 * inputs, 0.3, 3 / linear)] * linear + [0.003] * (LEARNED if inputs > 1 else 0) + [0.1]
        self.log_variance = nn.Parameter(torch.cat([torch.zeros(waves), torch.tensor(others).log()]) / FAST)
        self.waves, self.groups, self.width = waves, waves + len(others), 2 * waves + len(others)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        x = x * self.log_relevance.exp()
        angle = x @ (self.frequencies + self.frequency_shift) + SLOW * self.task_phase[task][..., None, :]
        gain = (SLOW * self.task_gain[task]).exp()[..., None, :]
        learned = [] if self.learned is None else [self.learned(x)]
        return torch.cat([gain * angle.cos(), gain * angle.sin(), self.project(x), *learned, 1 + 0 * x[..., :1]], -1)

    def spectrum(self, log_length: Tensor, log_roughness: Tensor, tilt: Tensor | float = 0.0) -> Tensor:
        """[..., F] variances for a Matern kernel with nu = 1 / roughness. `tilt` [..., groups] is added to the logs."""
        nu = (-log_roughness.clamp(-9, 1))[..., None].exp()
        scaled = (self.radius * log_length.clamp(-6, 4)[..., None].exp()).square()
        density = self.log_cell - (nu + self.dimension / 2) * (scaled / (2 * nu)).log1p()
        matern = functional.pad(density.log_softmax(-1), (0, self.groups - self.waves))
        variance = (matern + FAST * self.log_variance + tilt).clamp(-28, 8).double().exp()
        return torch.cat([variance[..., : self.waves], variance], -1)

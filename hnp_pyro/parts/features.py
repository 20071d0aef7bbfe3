"""Feature maps: (x [B, M, N, D], task [B, M]) -> [B, M, N, F]."""

import math

from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.parts.attention import mlp

INTERCEPT = 0.25


class Unchanged(nn.Module):
    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        return x


class WithIntercept(nn.Module):
    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        return functional.pad(x, (0, 1), value=INTERCEPT)


class NeuralFeatures(nn.Module):
    """An MLP whose first layer is periodic, which lets it follow fine detail in few inputs."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.waves, self.net = nn.Linear(inputs, width), mlp(width, width, width)
        nn.init.normal_(self.waves.weight, std=4 / inputs)
        nn.init.uniform_(self.waves.bias, -math.pi, math.pi)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        waves = self.waves(x).sin()
        return (waves + self.net(waves)) * waves.shape[-1] ** -0.5

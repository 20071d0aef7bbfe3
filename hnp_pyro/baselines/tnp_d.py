"""The transformer neural process with a diagonal predictive distribution (Nguyen and Grover, 2022)."""

import math

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from hnp_pyro.baselines.base import Baseline, over_classes
from hnp_pyro.baselines.networks import HEADS, WIDTH, Embedding, Positive, attend, gaussian
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points
from hnp_pyro.errors import InputError
from hnp_pyro.parts.attention import mlp

State = tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]], int]  # embedded inputs, mask, each layer's memory, O


class Layer(nn.Module):
    """A pre-norm block that starts by averaging the context's tokens, weighted by the likeness of their inputs."""

    def __init__(self, width: int, pace: float) -> None:
        super().__init__()
        self.norm, self.sharpness = nn.LayerNorm(width), Positive(*torch.linspace(3, 8, HEADS).tolist(), pace=pace)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width, starts_at_zero=True))
        nn.init.zeros_(self.query.weight)
        nn.init.eye_(self.value.weight)
        nn.init.eye_(self.output.weight)

    def memory(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.norm(tokens)
        return self.key(tokens), self.value(tokens)

    def forward(self, tokens: Tensor, memory: tuple[Tensor, Tensor], mask: Tensor, cosine: Tensor) -> Tensor:
        bias = self.sharpness()[:, None, None] * cosine[..., None, :, :]
        tokens = tokens + self.output(attend(self.query(self.norm(tokens)), *memory, mask, bias))
        return tokens + self.mlp(tokens)


class TNPD(Baseline):
    """Each row is a token of (x, y), with y = 0 for a query. Every token attends to the context's tokens alone.

    Chosen here: two layers of width 64 for classes, and three for regression. The cosine of two rows' embedded inputs
    is added to their attention score, so that wide features need not pass through the narrow tokens. Labels go in and
    come out as fixed orthogonal codes, which serve any number of classes up to the width.
    """

    codes: Tensor

    def __init__(self, spec: Spec, *, pooled: bool = False) -> None:
        super().__init__(spec, pooled)
        self.classifies = spec.kind == "classification"
        width = max(WIDTH, HEADS * math.ceil(spec.outputs / HEADS))
        self.embed = Embedding(spec)
        self.from_x = mlp(self.embed.width, width, width, starts_at_zero=self.classifies)
        self.register_buffer("codes", nn.init.orthogonal_(torch.empty(width, width), gain=math.sqrt(width)))
        depth, pace = (2, 30.0) if self.classifies else (3, 5.0)
        self.layers = nn.ModuleList(Layer(width, pace) for _ in range(depth))
        self.head = Positive(4 / width) if self.classifies else mlp(width, width, 2 * spec.outputs)

    def encode(self, context: Points) -> State:
        outputs = context.y.shape[-1]
        if outputs > len(self.codes):
            raise InputError(
                f"This model has codes for {len(self.codes)} classes and was given {outputs}: "
                f"train it with --ways {outputs}, or use the default variant."
            )
        inputs = self.embed(context.x)
        tokens, cosine, memories = self._tokens(inputs) + context.y @ self.codes[:outputs], inputs @ inputs.mT, []
        for layer in self.layers:
            memories.append(layer.memory(tokens))  # type: ignore[operator]
            if layer is not self.layers[-1]:
                tokens = layer(tokens, memories[-1], context.mask, cosine)
        return inputs, context.mask, memories, outputs

    def decode(self, state: State, x: Tensor) -> TorchDistribution:
        inputs, mask, memories, outputs = state
        queries = self.embed(x)
        tokens, cosine = self._tokens(queries), queries @ inputs.mT
        for layer, memory in zip(self.layers, memories):
            tokens = layer(tokens, memory, mask, cosine)
        if self.classifies:
            return over_classes(self.head() * tokens @ self.codes[:outputs].T)
        return gaussian(self.head(tokens))

    def _tokens(self, inputs: Tensor) -> Tensor:
        return self.from_x(inputs * math.sqrt(inputs.shape[-1]))

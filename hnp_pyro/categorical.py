"""The distribution of a class label."""

from functools import cached_property
from typing import Any

import torch
from pyro.distributions import OneHotCategorical, TorchDistribution, constraints
from torch import Tensor


class Softmax(TorchDistribution):
    """`OneHotCategorical(logits=f)` for f [..., N, O].

    It normalises only when asked, and along N: torch's kernels are several times slower along a short last dimension.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.one_hot

    def __init__(self, f: Tensor) -> None:
        self.f = f
        super().__init__(torch.Size(f.shape[:-1]), torch.Size(f.shape[-1:]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: None = None) -> "Softmax":
        return Softmax(self.f.expand(*batch_shape, -1))

    @cached_property
    def probs(self) -> Tensor:
        return self.f.mT.softmax(-2).mT

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return OneHotCategorical(logits=self.f).sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.f.mT.log_softmax(-2) * value.mT).sum(-2)

"""Muon (Jordan et al., 2024): each weight matrix steps along its momentum, with all singular values made about equal.

`torch.optim.Muon` works in bfloat16, which most CPUs lack, and cannot skip a step without waiting for the device.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM, ITERATIONS = 0.95, 5
POLYNOMIAL = 3.4445, -4.7750, 2.0315  # odd powers 1, 3 and 5; repeated, it takes most of (0, 1] to near 1
ADAM_STEP = 0.2  # the usual root mean square of Adam's steps, so that both take one learning rate
SIDES = range(16, 513)  # a thinner matrix gains nothing, and a larger one costs too much


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    weights = (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear))
    fitting = (weight for weight in weights if all(side in SIDES for side in weight.shape))
    return list(dict.fromkeys(weight for weight in fitting if isinstance(weight, nn.Parameter)))


class Muon:
    def __init__(self, matrices: Iterable[nn.Parameter], weight_decay: float) -> None:
        by_shape: dict[tuple[int, ...], list[nn.Parameter]] = defaultdict(list)
        for matrix in matrices:
            by_shape[tuple(sorted(matrix.shape))].append(matrix)
        self.groups, self.weight_decay = list(by_shape.values()), weight_decay
        self.momenta = [group[0].new_zeros(len(group), *shape) for shape, group in by_shape.items()]

    @torch.no_grad()
    def step(self, learning_rate: float, divisor: Tensor, is_finite: Tensor) -> None:
        """Uses up the matrices' gradients, divided by `divisor`. Nothing changes unless `is_finite`."""
        for group, momentum in zip(self.groups, self.momenta):
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in group]
            gradient = (torch.stack([_wide(each) for each in gradients]) / divisor).where(is_finite, momentum)
            momentum.lerp_(gradient, 1 - MOMENTUM)
            steps = _orthogonalised(gradient.lerp(momentum, MOMENTUM)) * (ADAM_STEP * momentum.shape[-1] ** 0.5)
            rate = -learning_rate * is_finite.to(steps)
            for matrix, step in zip(group, steps):
                _wide(matrix).addcmul_(step.add_(_wide(matrix), alpha=self.weight_decay), rate)
                matrix.grad = None


def _wide(matrix: Tensor) -> Tensor:
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


def _orthogonalised(matrices: Tensor) -> Tensor:
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    first, third, fifth = POLYNOMIAL
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=third, alpha=fifth), matrices, beta=first)
    return matrices

"""A network's second look at a learned hypothesis."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp
from hnp_pyro.parts.regression.hypothesis import Hypothesis, solve

WIDTH = 128


class Revision(nn.Module):
    """A Gaussian cannot know that a tide's phase implies its overtones.

    So this reads the first fit of the learned features' weights, and sets their prior for a second one.
    """

    def __init__(self, size: int, columns: int, tasks: int) -> None:
        super().__init__()
        self.size, self.nu = size, nn.Parameter(torch.zeros(columns, tasks, WIDTH))
        self.read_fit, self.deeper = nn.Linear(size + 4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = mlp(WIDTH, WIDTH, 3 * size + 4, starts_at_zero=True)

    def forward(self, seen: Points, column: Tensor) -> Hypothesis:
        hypothesis, (hierarchy, fit) = seen.hypothesis, seen.once(solve)
        shared, own = (each[..., -self.size :].float() for each in fit.weights.split(hierarchy.sizes, -1))
        shared_scale, own_scale = hypothesis.learned_scale[..., None, :].unbind(-3)
        count, noise = seen.mask.sum(-1, keepdim=True), hypothesis.values.by_name()["noise"][..., 0].detach()
        rows, misfit = count.sum(-2, keepdim=True), hypothesis.scale(fit.misfit)[0].log().float()[..., None, None]
        facts = torch.broadcast_tensors(misfit.asinh(), noise / 4 + 1, count / (count + 2), rows / (rows + 8))
        read = torch.cat([(2 * (shared * shared_scale + own * own_scale)).asinh(), *facts], -1)
        hidden = _waves(self.read_fit(read) + 0.3 * self.nu[column[:, None], seen.task])
        mean, stretch, z = self.head(hidden + _waves(self.deeper(hidden))).split([self.size, 2 * self.size, 4], -1)

        has_rows, is_learned = count > 0, shared_scale[..., :1] > 0
        stretch = ((stretch * has_rows).sum(-2) / has_rows.sum(-2).clamp_min(1)).unflatten(-1, (2, self.size))
        return hypothesis._replace(
            learned_mean=0.3 * mean,
            learned_scale=hypothesis.learned_scale * (3 * (stretch / 10).tanh()).exp(),
            z=hypothesis.z + is_learned * (0.3 * z).tanh(),
        )


def _waves(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:]).sin()

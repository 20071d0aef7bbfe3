"""A network's second look at the Gaussian over w."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.parts.attention import mlp
from hnp_pyro.storage.legacy.gaussians import ConditionedNormal
from hnp_pyro.storage.legacy.settings import WIDTH

MANY_ROWS = 60  # beyond which the Gaussian's own spread is left more and more as it is


class Revision(nn.Module):
    """A Gaussian cannot know that a tide's phase implies its overtones, nor grow wary when a fit looks like no tide.

    So this moves w's prior mean after a first fit, and then widens or narrows the result.
    """

    def __init__(self, features: int, width: int = 2 * WIDTH) -> None:
        super().__init__()
        self.read_fit, self.read_token = nn.Linear(features, width), nn.Linear(WIDTH, width)
        self.deeper, self.shift = nn.Linear(width, width), mlp(width, width, features, starts_at_zero=True)
        self.read_surprise, self.widen = nn.Linear(6, width), mlp(width, WIDTH, 1, starts_at_zero=True)

    def forward(self, plain: ConditionedNormal, token: Tensor, count: Tensor, alarm: Tensor) -> ConditionedNormal:
        """`count` [B, M, O, 1] is the number of rows behind the fit, and `alarm` is as in `Doubts`."""
        fit = (4 * (plain.mean - plain.centre)).asinh().float()
        hidden = _waves(self.read_fit(fit) + 0.3 * self.read_token(token).tanh())
        hidden = hidden + _waves(self.deeper(hidden))
        moved = plain.recentred(0.15 * plain.spread.sqrt() * self.shift(hidden))

        misfit = torch.stack([plain.misfit, moved.misfit], -1).detach().float()
        signs = ((3 + misfit) / (3 + count)).log().asinh(), alarm, count / (count + 8), count / (count + 2)
        surprise = torch.cat([sign.expand(*misfit.shape[:-1], -1) for sign in signs], -1)
        widening = 2 * (self.widen(0.3 * hidden + self.read_surprise(2 * surprise)) / 2).tanh()
        return moved.widened((widening / (1 + (count / MANY_ROWS).square())).exp())


def _waves(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:]).sin()

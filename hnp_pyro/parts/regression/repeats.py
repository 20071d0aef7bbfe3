"""How much a row counts for when the context holds exact copies of it."""

import torch
from torch import Tensor, nn

from hnp_pyro.episode import Points


class Repeats(nn.Module):
    """Each of c copies weighs c ** -p, where p is the chance that copies are one measurement entered again.

    Rounded targets coincide by chance, so p is the share of the targets that no other row has, times a logistic
    regression on how often rows and targets repeat.
    """

    def __init__(self) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(torch.tensor([2.0, 2.0, -6.0]))

    def forward(self, context: Points) -> Tensor:
        """[B, M, N, 1], with 0 for padding."""
        y, mask = context.y[..., 0].double(), context.mask
        mixer = torch.arange(1, context.inputs.shape[-1] + 1).to(y).sqrt().sin()
        # A row's y and a mix of its inputs tell it from the task's other rows.
        signature = _ranks(y, mask) + (context.inputs * mixer).sum(-1).mul(1e3).sin() / 4
        copies = _ties(signature, mask)
        is_tied = _ties(y.flatten(1), mask.flatten(1)).view_as(copies) > copies
        shares = [(each & mask).sum((1, 2)) / mask.sum((1, 2)).clamp_min(1) for each in (mask, copies > 1, is_tied)]
        chance = (1 - shares[2]) * (torch.stack(shares, -1) @ self.coefficients).sigmoid()
        return (copies.clamp_min(1) ** -chance[:, None, None] * mask)[..., None]


def _ranks(values: Tensor, mask: Tensor, right: bool = False) -> Tensor:
    ordered = values.where(mask, torch.inf).sort(-1).values
    return torch.searchsorted(ordered, values.contiguous(), right=right)


def _ties(values: Tensor, mask: Tensor) -> Tensor:
    """How many values along the last dimension equal each one."""
    return _ranks(values, mask, right=True) - _ranks(values, mask)

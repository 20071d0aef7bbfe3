"""What the transformer is told about the episode, each input, each task and each row, besides the gradients."""

import math

import torch
from torch import Tensor

from hnp_pyro.episode import Points
from hnp_pyro.parts.regression.diagnosis import Diagnosis
from hnp_pyro.parts.regression.units import Units

FIXED_FACTS, ROW_FACTS = (6, 4, 3), 6


def fixed_facts(context: Points, units: Units, own: Units, has_own_units: Tensor) -> list[Tensor]:
    """[K, B, tokens, FIXED_FACTS] for each level: sizes, skewness, and how far the tasks' units differ."""
    mask, sizes = context.mask[..., None], context.mask.sum(-1, keepdim=True).float()
    rows = sizes.sum(-2, keepdim=True).clamp_min(1)

    def mean(values: Tensor) -> Tensor:
        return (values * mask).sum((-3, -2))[..., None] / rows

    x, y = (context.inputs - units.x_loc) / units.x_scale, _standard_y(context, units).clamp(-5, 5)
    task_means = (x * mask).sum(-2, keepdim=True) / sizes.clamp_min(1)[..., None]
    episode = [
        rows.log() / 2 - 1.5,
        (sizes > 0).sum(-2, keepdim=True).log1p() - 1,
        x.new_tensor(math.log(x.shape[-1])),
        mean(y**3).asinh(),
        mean(units.y_floor.float()) / 2,
        has_own_units.to(x)[:, None, None, None],
    ]
    inputs = [mean(x**3).asinh(), mean(x**4).log1p() - 1, mean(task_means.square()), units.x_floor[..., 0, :].mT]
    tasks = [
        sizes.log1p() - 1,
        (own.y_scale / units.y_scale)[..., 0].log().asinh().float(),
        ((own.y_loc - units.y_loc) / units.y_scale)[..., 0].abs().log1p().float(),
    ]
    return [torch.cat(torch.broadcast_tensors(*each), -1) for each in (episode, inputs, tasks)]


def row_facts(found: Diagnosis, outlier_chance: Tensor, context: Points, units: Units) -> Tensor:
    """[K, B, M, N, ROW_FACTS]"""
    y, surprise = _standard_y(context, units), found.surprise
    facts = surprise.asinh(), surprise.square().log1p(), found.noise_share, outlier_chance, y.asinh(), y.abs().log1p()
    return torch.cat(facts, -1).detach() * context.mask[..., None]


def _standard_y(context: Points, units: Units) -> Tensor:
    return ((context.y - units.y_loc) / units.y_scale).float()

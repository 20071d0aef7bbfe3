"""The standard units in which the hyperprior is stated."""

from typing import NamedTuple

import torch
from torch import Tensor

from hnp_pyro.episode import Points

FLOOR_BELOW = 3.0  # zero is y's floor only within this many standard units of the lowest row
LEAST_REACH, MOST_REACH = 4.0, 60.0


class Units(NamedTuple):
    """Shaped to broadcast against rows [..., B, M, N, D]. The floors and the reach are in standard units."""

    x_loc: Tensor  # [..., B, 1, 1, D]
    x_scale: Tensor
    x_floor: Tensor  # where a warp starts to bend
    x_reach: Tensor  # beyond which it is straight
    y_loc: Tensor  # [..., B, M, 1, 1]
    y_scale: Tensor
    y_floor: Tensor
    y_reach: Tensor


def common_units(context: Points) -> Units:
    """The same for all tasks. y's come from quantiles, which a wild value does not move."""
    x, y = _with_nan_padding(context)
    rows = x.flatten(1, 2)[:, None]
    x_loc = rows.nanmean(-2, keepdim=True).nan_to_num(0)
    x_scale = (rows - x_loc).square().nanmean(-2, keepdim=True).sqrt()
    # An input that never varies says nothing, so it has no effect.
    x_scale = x_scale.where(x_scale > 1e-6 * x_loc.abs(), torch.inf)
    standard = (rows - x_loc) / x_scale

    all_y = y.flatten(1, 2)[:, None]
    y_loc, y_scale = _centre_and_spread(all_y)
    y_scale = y_scale.where(y_scale > 0, y_loc.abs().where(y_loc != 0, 1))
    of_y = (each.expand(*y.shape[:2], 1, 1) for each in (y_loc, y_scale, *_floor_and_reach(all_y, y_loc, y_scale)))
    return Units(x_loc, x_scale, _lowest(standard), -_lowest(-standard.abs()), *of_y)


def own_units(context: Points, common: Units) -> tuple[Units, Tensor]:
    """Each task's y in its own units, and the log of the volume [B] that flat priors on those units give it."""
    y = _with_nan_padding(context)[1]
    loc, scale = _centre_and_spread(y)
    loc, has_spread = loc.where(context.mask.any(-1)[..., None, None], common.y_loc), scale > 0
    scale = scale.where(has_spread, common.y_scale.hypot((loc - common.y_loc) / 10))
    volume = (scale / common.y_scale).log().sum((1, 2, 3))
    return Units(*common[:4], loc, scale, *_floor_and_reach(y, loc, scale)), volume


def _with_nan_padding(context: Points) -> tuple[Tensor, Tensor]:
    is_row = context.mask[..., None]
    return context.inputs.where(is_row, torch.nan), context.y.double().where(is_row, torch.nan)


def _centre_and_spread(y: Tensor) -> tuple[Tensor, Tensor]:
    """Along the rows: the median, and the distance from it that four fifths of the other values stay within."""
    median = y.nanquantile(0.5, -2, keepdim=True).nan_to_num(0)
    distance = (y - median).abs()
    distance = distance.where(distance > 1e-12 * median.abs(), torch.nan)
    return median, distance.nanquantile(0.8, -2, keepdim=True, interpolation="higher").nan_to_num(0)


def _floor_and_reach(y: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    standard = (y - loc) / scale
    lowest = _lowest(standard).clamp_min(-LEAST_REACH)
    floor = (-loc / scale).maximum(lowest - FLOOR_BELOW).where(_lowest(y) >= 0, lowest)
    return floor, (-2 * _lowest(-standard.abs())).clamp(LEAST_REACH, MOST_REACH)


def _lowest(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), torch.inf).amin(-2, keepdim=True).nan_to_num(posinf=0)

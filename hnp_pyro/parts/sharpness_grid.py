"""How models in formats 1 and 2 set their sharpness. Their networks were trained to correct this, so they keep it."""

import torch
from torch import Tensor

from hnp_pyro.parts.calibration import Calibration

TYPICAL_LOG_SHARPNESS = torch.tensor([7.0, 5.0]).log()
SHARPNESS = torch.cartesian_prod(torch.tensor([0.7, 3.0, 7.0, 14.0, 28.0]), torch.tensor([1.0, 2.5, 5.0, 10.0, 20.0]))
LOG_PRIOR = -(SHARPNESS.log() - TYPICAL_LOG_SHARPNESS).square().sum(-1) / 2


def calibrate_on_grid(scores: Tensor, labels: Tensor) -> Calibration:
    """The posterior mean over a grid, lowered where rows are few, and no intercepts. Shapes are `PlattScaling`'s."""
    log_probs = torch.einsum("gk,bkmon->bgmon", SHARPNESS.to(scores), scores).log_softmax(-2)
    beliefs = (torch.einsum("bgmon,bmon->bg", log_probs, labels) + LOG_PRIOR.to(scores)).softmax(-1)
    log_sharpness = beliefs @ SHARPNESS.to(scores).log() - 6 / (6 + labels.sum((1, 2, 3))[:, None])
    nothing = torch.zeros_like(labels[..., 0])
    return Calibration(log_sharpness, nothing, nothing, torch.einsum("bg,bgmon->bmon", beliefs, log_probs))

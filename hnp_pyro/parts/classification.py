"""The default classification parts: centroids and a ridge fit, weighed by the hierarchy.

z[m] says how sharp task m's decisions are and how much it leans on its own rows. The transformer for w says how much
each task's rows of a class count. All classes share one token, so their names and number do not matter.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp, task_table
from hnp_pyro.parts.calibration import Calibration, PlattScaling
from hnp_pyro.parts.prototypes import (
    CELL_STATISTICS,
    Anchor,
    own_row_statistics,
    read_anchor,
    read_cells,
    saturating,
    typical_cosine,
)
from hnp_pyro.parts.sharpness_grid import TYPICAL_LOG_SHARPNESS, calibrate_on_grid

OVERALL_STATISTICS = 7
WIDTH = 32
SHUFFLE_ODDS = 0.15  # that a given task's labels are mixed up
CENTROID_SHARPNESS, RIDGE_SHARPNESS, SELF_RELIANCE, SPREAD = range(Z_SIZE := 4)  # z's entries, all logarithms


class StylePrior(nn.Module):
    """p(z[m] | C[m]): a transformer over task m's rows, each described by its likeness to the others."""

    def __init__(self, block: nn.Module, tasks: int) -> None:
        super().__init__()
        self.block, self.nu = block, task_table(tasks, WIDTH)
        self.embed_row = nn.Linear(4, WIDTH)
        self.head = mlp(WIDTH, WIDTH, 2 * Z_SIZE, starts_at_zero=True)

    def forward(self, points: Points) -> DiagonalNormal:
        rows = self.embed_row(3 * own_row_statistics(points))
        refined = self.block(self.nu[points.task][..., None, :], rows, points.mask[..., None, :])
        loc, stretch = self.head(refined[..., 0, :]).chunk(2, -1)
        return DiagonalNormal(loc, 0.3 * stretch.sigmoid() + 0.01, event_dims=1)


class Weighing(NamedTuple):
    """What the transformer for w makes of all the contexts, before z is drawn."""

    cell_weight: Tensor  # [B, M, O]: the weight of each row in a cell
    self_reliance: Tensor  # [B, M, O]: the logarithm of its extra weight for its own task
    log_sharpness: Tensor  # [B, O, 2]
    log_spread: Tensor  # [B, O]
    ridge: Tensor  # [B, M or 1, O, F]
    last_weight: Tensor  # [B, M, O]: the intercept, as a weight for the constant feature
    intercept_variance: Tensor  # [B, M, O]


class PrototypePrior(nn.Module):
    """p(w[m, o] | z[m], C[1:M]): a spherical Gaussian around class o's centroid, ridge weights and intercept."""

    shuffle_odds: Tensor
    uses_platt_scaling: Tensor  # false in models from formats 1 and 2

    def __init__(self, block: nn.Module, tasks: int, uses_z: bool) -> None:
        super().__init__()
        self.block, self.uses_z = block, uses_z
        self.source = task_table(tasks, WIDTH)
        self.omega = nn.Linear(OVERALL_STATISTICS, WIDTH)
        self.embed_cell = nn.Linear(CELL_STATISTICS, WIDTH)
        self.cell_head = mlp(WIDTH, WIDTH, 2, starts_at_zero=True)
        self.class_head = mlp(WIDTH, WIDTH, 3, starts_at_zero=True)
        self.register_buffer("shuffle_odds", torch.tensor(SHUFFLE_ODDS))
        self.platt_scaling = PlattScaling()
        self.register_buffer("uses_platt_scaling", torch.tensor(True))

    def forward(self, z: Tensor, context: Points) -> DiagonalNormal:
        return context.once(self._condition, z)

    def weigh(self, context: Points) -> Weighing:
        """Class o's token attends to that class's cell in each task."""
        anchor, cells = read_anchor(self.shuffle_odds, context, bool(self.uses_platt_scaling)), context.once(read_cells)
        calibration, overall = self._calibrate(anchor, context)
        rows = (self.embed_cell(3 * anchor.cell_statistics) + self.source[context.task][:, :, None]).transpose(1, 2)
        refined = self.block(self.omega(overall)[:, None, None], rows, (cells.size > 0).mT[:, :, None])
        log_weight, self_reliance = self.cell_head(refined + self.block.reads_rows * rows).transpose(1, 2).unbind(-1)
        per_class = self.class_head(refined[:, :, 0])
        cell_weight = anchor.trust * (4 * (log_weight / 4).tanh()).exp()
        log_spread = per_class[..., 2] + (1.1 - saturating(cells.size.sum(1))).log() / 2
        log_sharpness, constant = calibration.log_sharpness[:, None] + per_class[..., :2], context.x[..., -1].detach()
        per_unit = constant.sum((1, 2), keepdim=True) / constant.square().sum((1, 2), keepdim=True).clamp_min(1e-12)
        intercept = per_unit * calibration.intercept, calibration.intercept_variance
        return Weighing(cell_weight, self_reliance - 2, log_sharpness, log_spread, anchor.ridge, *intercept)

    def _calibrate(self, anchor: Anchor, context: Points) -> tuple[Calibration, Tensor]:
        """The calibration, and [B, OVERALL_STATISTICS] that tell the transformer how well it went."""
        sizes, scores = context.once(read_cells).size.sum(1), anchor.held_out_scores
        # A class's only row cannot be predicted from the rest. It tells how common the class is, and nothing more.
        checked = anchor.labels * (sizes > 1.5)[:, None, :, None]
        if self.uses_platt_scaling:
            is_checked = checked.any(-2, keepdim=True)[:, None]
            calibration = self.platt_scaling(scores * is_checked, anchor.labels, context.once(typical_cosine))
        else:
            calibration = calibrate_on_grid(scores, checked)
        count = checked.sum((1, 2, 3))
        summaries = [
            ((calibration.log_probs * checked).sum((1, 2, 3)) / count.clamp_min(1)).exp(),
            (scores[:, 0] * checked).sum((1, 2, 3)) / count.clamp_min(1),
            saturating(count / 10),
            saturating(sizes.mean(-1)),
            saturating((sizes > 0).sum(-1)),
        ]
        sharpness = calibration.log_sharpness - TYPICAL_LOG_SHARPNESS.to(count)
        return calibration, torch.cat([torch.stack(summaries, -1), sharpness], -1)

    def _condition(self, z: Tensor, context: Points) -> DiagonalNormal:
        weighing, cells = context.once(self.weigh), context.once(read_cells)
        z = self.uses_z * z[..., None, :]
        totals = weighing.cell_weight[..., None] * cells.total
        extra = functional.softplus(weighing.self_reliance + z[..., SELF_RELIANCE])[..., None]
        centroid = torch.addcmul(totals.sum(1, keepdim=True), extra, totals)
        sharpness = (weighing.log_sharpness[:, None] + z[..., :SELF_RELIANCE]).clamp_max(6).exp()
        length = torch.linalg.vector_norm(centroid, dim=-1, keepdim=True).clamp_min(1e-6)
        from_ridge = sharpness[..., RIDGE_SHARPNESS, None] * weighing.ridge
        loc = torch.addcmul(from_ridge, sharpness[..., CENTROID_SHARPNESS, None] / length, centroid)
        scale = 0.5 * (weighing.log_spread[:, None] + z[..., SPREAD]).clamp(-5, 3).exp()
        loc[..., -1] += weighing.last_weight
        # Rows have about unit length, so a spherical w can carry the doubt about the intercept.
        scale = (scale.square() + weighing.intercept_variance).sqrt()
        return DiagonalNormal(loc, scale[..., None], event_dims=2)

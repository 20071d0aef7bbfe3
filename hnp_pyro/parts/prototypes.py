"""What a classification context says, in closed form: centroids, a ridge fit, and how well they hold up.

Nothing here is trained, and nothing depends on the order or the number of the classes. Features have about unit length.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.episode import Points

RIDGE = 1.0
VOTE_SHARPNESS = 4.0  # the logit by which a typical cell prefers its own class in the other tasks
ENOUGH_ROWS = 8  # for each class, before a task may leave the pooled ridge fit for its own
# Candidate inverse temperatures for the centroids and for the ridge fit, with a weak prior over the pairs.
SHARPNESS = torch.cartesian_prod(torch.tensor([0.7, 3.0, 7.0, 14.0, 28.0]), torch.tensor([1.0, 2.5, 5.0, 10.0, 20.0]))
TYPICAL_LOG_SHARPNESS = torch.tensor([7.0, 5.0]).log()
SHARPNESS_PRIOR = -(SHARPNESS.log() - TYPICAL_LOG_SHARPNESS).square().sum(-1) / 2
CELL_STATISTICS, OVERALL_STATISTICS = 8, 7


class Cells(NamedTuple):
    """A cell is the rows of one class in one task."""

    total: Tensor  # [B, M, O, F]
    size: Tensor  # [B, M, O]


def read_cells(points: Points) -> Cells:
    return Cells(points.y.mT @ points.x, points.y.sum(-2))


def saturating(count: Tensor) -> Tensor:
    """A count as a bounded feature, so that contexts larger than any in training stay in range."""
    return count / (count + 3)


def own_row_statistics(points: Points) -> Tensor:
    """[B, M, N, 4]: each row's likeness to the rest of its class and to the other classes, within its task."""
    cells = points.once(read_cells)
    likeness, siblings = points.x @ cells.total.mT, points.y @ cells.size[..., None] - 1
    own = (likeness * points.y).sum(-1, keepdim=True) - torch.linalg.vector_norm(points.x, dim=-1, keepdim=True) ** 2
    others = likeness / cells.size.clamp_min(1)[..., None, :] * (1 - points.y)
    siblings, classes = siblings.clamp_min(0), (cells.size > 0).sum(-1)[..., None, None]
    mean_other = others.sum(-1, keepdim=True) / (classes - 1).clamp_min(1)
    return torch.cat([own / siblings.clamp_min(1), saturating(siblings), mean_other, others.amax(-1, keepdim=True)], -1)


class Anchor(NamedTuple):
    trust: Tensor  # [B, M, O]: low where a cell's label disagrees with the other tasks'
    ridge: Tensor  # [B, M or 1, O, F]
    log_sharpness: Tensor  # [B, 2], for centroids and ridge, by leave-one-out
    cell_statistics: Tensor  # [B, M, O, CELL_STATISTICS]
    overall: Tensor  # [B, OVERALL_STATISTICS]


@torch.no_grad()
def read_anchor(shuffle_odds: Tensor, context: Points) -> Anchor:
    cells = context.once(read_cells)
    task_trust, distrust, cell_statistics = _agreement(cells, shuffle_odds)
    x, y = context.x.flatten(1, 2), context.y.flatten(1, 2)
    weight = (task_trust * context.mask - (context.y * distrust[:, :, None]).sum(-1)).view(len(x), -1, 1)
    trust = task_trust - distrust
    ridge, ridge_scores = _unless_better_alone(context, *_ridge(x, y, weight))

    # Cosine of each row to each class's centroid, with the row taken out of its own.
    totals = (trust[..., None] * cells.total).sum(1)
    products, removed = x @ totals.mT, y * weight
    own_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
    lengths = totals.square().sum(-1)[:, None] - removed * (2 * products - removed * own_square)
    cosines = (products - removed * own_square) * lengths.clamp_min(1e-4).rsqrt()

    class_count = cells.size.sum(1)
    # A class's only row cannot be predicted from the rest, and a guessed label (below 1) would only confirm itself.
    held_out = removed * y.floor() * (class_count > 1.5)[:, None]
    scores = torch.stack([cosines.mT, ridge_scores.mT], 1)
    logits = (SHARPNESS.to(x) @ scores.flatten(2)).unflatten(2, scores.shape[2:])
    fit = logits.log_softmax(2).flatten(2) @ held_out.mT.flatten(1)[..., None]
    beliefs = (fit[..., 0] + SHARPNESS_PRIOR.to(x)).softmax(-1)
    log_sharpness, checked = beliefs @ SHARPNESS.to(x).log(), held_out.sum((1, 2))
    # Too sharp costs far more than too blunt, and a few rows that were all easy prove little.
    log_sharpness = log_sharpness - 6 / (6 + checked[:, None])
    summaries = [
        ((beliefs * fit[..., 0]).sum(-1) / checked.clamp_min(1)).exp(),
        (cosines * held_out).sum((1, 2)) / checked.clamp_min(1),
        saturating(checked / 10),
        saturating(class_count.mean(-1)),
        saturating((class_count > 0).sum(-1)),
    ]
    overall = torch.cat([torch.stack(summaries, -1), log_sharpness - TYPICAL_LOG_SHARPNESS.to(x)], -1)
    return Anchor(trust, ridge, log_sharpness, cell_statistics, overall)


def _agreement(cells: Cells, shuffle_odds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How much nearer each cell is to its own class in the other tasks than to their other classes.

    The results are each task's trust [B, M, 1], how much less each of its cells gets [B, M, O], and their statistics.
    """
    direction = functional.normalize(cells.total, dim=-1)
    elsewhere = direction.sum(1, keepdim=True) - direction
    present = (cells.size > 0).to(direction)
    witnesses = present.sum(1, keepdim=True) - present
    likeness = direction @ elsewhere.mT / witnesses.clamp_min(1)[..., None, :]
    own = likeness.diagonal(dim1=-2, dim2=-1)
    rivals = likeness - own.diag_embed()
    witnessed = (witnesses > 0).to(direction)
    usual = rivals.sum(-1) / (witnessed.sum(-1, keepdim=True) - 1).clamp_min(1)
    comparable = present * witnessed
    compared = comparable.sum(-1)
    agreement = ((own - usual) * comparable).sum(-1) / compared.clamp_min(1)
    best = agreement.amax(-1, keepdim=True).clamp_min(1e-3)
    relative = (agreement / best).clamp_min(-1).where(compared > 0, 1)
    # With few cells to compare, disagreement may be chance.
    doubt = 0.3 * (-compared).exp().sqrt()
    trust = (12 * (relative + doubt - 0.35)).sigmoid().clamp_min(0.01)
    tightness = torch.linalg.vector_norm(cells.total, dim=-1) / cells.size.clamp_min(1)
    statistics = own, usual, rivals.amax(-1), tightness, saturating(cells.size), saturating(witnesses)
    per_task = (value[..., None].expand_as(own) for value in (agreement, relative))
    # It takes two other tasks to outvote one.
    distrust, is_cleared = _shuffled(likeness / best[..., None, None], present * (witnesses > 1), shuffle_odds)
    trust = (trust / trust.amax(-1, keepdim=True))[..., None]
    trust = trust + is_cleared * (1 - trust)
    return trust, distrust.minimum(trust - 0.01).clamp_min(0), torch.stack([*statistics, *per_task], -1)


def _shuffled(likeness: Tensor, is_judged: Tensor, prior_odds: Tensor) -> tuple[Tensor, Tensor]:
    """The chance that each cell is mislabelled [B, M, O], and that this explains its task's disagreement [B, M, 1].

    A shuffle leaves some labels right, and a task's mean agreement then hides the wrong ones. One task takes the blame.
    That clears those that look right, but not a second one that is shuffled too.
    """
    log_fit = (VOTE_SHARPNESS * likeness).log_softmax(-1).diagonal(dim1=-2, dim2=-1)
    log_odds = ((-math.log(likeness.shape[-1]) - log_fit) * is_judged).sum(-1, keepdim=True)
    log_odds = log_odds + (prior_odds * (is_judged.sum(-1, keepdim=True) > 1)).log()
    chance = functional.pad(log_odds, (0, 0, 1, 0)).softmax(1)[:, 1:]
    return chance * (1 - log_fit.exp()), chance.maximum(chance.sum(1, keepdim=True) * (-log_odds).sigmoid())


def _unless_better_alone(context: Points, pooled: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Tasks may draw their classes' borders differently. With rows enough, leave-one-out errors show it."""
    (batch, tasks, rows, classes), mask = context.y.shape, context.mask[..., None]
    if tasks == 1 or rows < ENOUGH_ROWS * classes:
        return pooled[:, None], scores
    alone = _ridge(context.x.flatten(0, 1), context.y.flatten(0, 1), mask.flatten(0, 1).to(pooled))
    own, own_scores = (part.unflatten(0, (batch, tasks)) for part in alone)
    scores, count = scores.view_as(own_scores), mask.sum(2, keepdim=True)
    wanted = context.y - context.y.mean(-1, keepdim=True)
    errors = [((each - wanted) * mask).square().sum((2, 3), keepdim=True) + 1e-6 for each in (scores, own_scores)]
    share = (count / 2 * (errors[0] / errors[1]).log() - 4).sigmoid() * (count >= ENOUGH_ROWS * classes)
    return pooled[:, None].lerp(own, share), scores.lerp(own_scores, share).flatten(1, 2)


def _ridge(x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted ridge regression on the labels: weights [B, O, F], and each row's leave-one-out scores [B, rows, O]."""
    root = weight.sqrt()
    y = y - y.mean(-1, keepdim=True)
    design, is_wide = x * root, x.shape[1] <= x.shape[2]
    gram = design @ design.mT if is_wide else design.mT @ design
    gram.diagonal(dim1=-2, dim2=-1).add_(RIDGE)
    identity = torch.eye(gram.shape[-1], dtype=x.dtype, device=x.device)
    whitener = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)
    if is_wide:
        weights = (whitener.mT @ (whitener @ (y * root))).mT @ design
        leverage = 1 - RIDGE * whitener.square().sum(-2)[..., None]
    else:
        weights = (y * root).mT @ design @ whitener.mT @ whitener
        leverage = (design @ whitener.mT).square().sum(-1, keepdim=True)
    return weights, (x @ weights.mT - leverage * y) / (1 - leverage)

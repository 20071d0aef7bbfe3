"""What a classification context says, in closed form: centroids, a ridge fit, and how well they hold up.

Nothing here is trained, and nothing depends on the order or the number of the classes. Features have about unit length,
and the last is a constant.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.episode import Points

RIDGE = 1.0
VOTE_SHARPNESS = 4.0  # the logit by which a typical cell prefers its own class in the other tasks
AGREEMENT_NOISE = 0.7  # in typical cosines: what the best task's agreement can reach where labels are random
PRIOR_PAIRS = 2
ENOUGH_ROWS = 8  # for each class, before a task may leave the pooled ridge fit for its own
CELL_STATISTICS = 8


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
    """Two scores for each class: the cosine to its centroid, and a ridge fit to its labels."""

    trust: Tensor  # [B, M, O]: low where a cell's label disagrees with the other tasks'
    ridge: Tensor  # [B, M or 1, O, F]
    held_out_scores: Tensor  # [B, 2, M, O, N]: each row's, by leave-one-out
    labels: Tensor  # [B, M, O, N]: the given labels, weighed by their trust
    cell_statistics: Tensor  # [B, M, O, CELL_STATISTICS]


@torch.no_grad()
def read_anchor(shuffle_odds: Tensor, context: Points, against_chance: bool = True) -> Anchor:
    """`against_chance` allows for what random labels would give. Models in formats 1 and 2 do without."""
    cells = context.once(read_cells)
    noise = against_chance * AGREEMENT_NOISE * context.once(typical_cosine)[:, None]
    task_trust, distrust, cell_statistics = _agreement(cells, shuffle_odds, noise)
    x, y = context.x.flatten(1, 2), context.y.flatten(1, 2)
    weight = (task_trust * context.mask - (context.y * distrust[:, :, None]).sum(-1)).view(len(x), -1, 1)
    trust, removed = task_trust - distrust, y * weight

    ridge, ridge_scores = _unless_better_alone(context, *_ridge(x, y, weight))
    ridge, ridge_of_sum = ridge.tensor_split([-1], 2)
    ridge_scores, score_of_sum = ridge_scores.tensor_split([-1], 2)

    # Cosine of each row to each class's centroid, with the row taken out of its own.
    totals = (trust[..., None] * cells.total).sum(1)
    products, own_square = x @ totals.mT, torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
    lengths = totals.square().sum(-1)[:, None] - removed * (2 * products - removed * own_square)
    products = products - removed * own_square

    if against_chance:
        # A held-out row leaves its class one row short, which gives it away where rows are centred on their own mean.
        # So an average row takes its place in the centroid, and the ridge fit is to labels less the others' shares.
        sizes = removed.sum(1, keepdim=True)
        others = (sizes - removed).sum(-1, keepdim=True).clamp_min(1e-6)
        products = products + removed * products.sum(-1, keepdim=True) / others
        ridge_scores = ridge_scores - score_of_sum * _centred((sizes - removed) / others)
        ridge = ridge - ridge_of_sum * _centred(functional.normalize(sizes, p=1, dim=-1))[..., None]
    cosines = products * lengths.clamp_min(1e-4).rsqrt()
    scores = torch.stack([cosines, ridge_scores], 1).unflatten(2, context.y.shape[1:3])
    labels = (removed * y.floor()).view_as(context.y)  # a guessed label, which is below 1, would only confirm itself
    return Anchor(trust, ridge, scores.mT.contiguous(), labels.mT.contiguous(), cell_statistics)


@torch.no_grad()
def typical_cosine(context: Points) -> Tensor:
    """[B]: the standard deviation of the cosine between two rows. It is small where rows spread over many dimensions.

    What it would be with independent features counts as a few pairs, so that two rows have a value too.
    """
    x, rows = context.x.flatten(1, 2)[..., :-1], context.mask.sum((1, 2))
    gram, squares, pairs = x @ x.mT if x.shape[1] <= x.shape[2] else x.mT @ x, x.square(), rows * (rows - 1)
    lengths = squares.sum(-1)
    total = x.sum(1).square().sum(-1) - lengths.sum(-1)
    scatter = gram.square().sum((1, 2)) - lengths.square().sum(-1) - total.square() / pairs.clamp_min(1)
    if_independent = squares.sum(1).square().sum(-1) / rows.clamp_min(1).square()
    variance = (scatter.clamp_min(0) + PRIOR_PAIRS * if_independent) / ((pairs - 2).clamp_min(0) + PRIOR_PAIRS)
    return (variance + 1e-4).sqrt()


def _centred(labels: Tensor) -> Tensor:
    return labels - labels.mean(-1, keepdim=True)


def _agreement(cells: Cells, shuffle_odds: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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
    # Where even the best agreement is no more than noise, no task can be told from the others.
    reliability = 1 / (1 + (noise / best) ** 4)
    trust = (reliability * 12 * (relative + doubt - 0.35) + (1 - reliability) * 3).sigmoid().clamp_min(0.01)
    tightness = torch.linalg.vector_norm(cells.total, dim=-1) / cells.size.clamp_min(1)
    statistics = own, usual, rivals.amax(-1), tightness, saturating(cells.size), saturating(witnesses)
    per_task = (value[..., None].expand_as(own) for value in (agreement, relative))
    # It takes two other tasks to outvote one.
    votes = likeness * (reliability / best)[..., None, None]
    distrust, is_cleared = _shuffled(votes, present * (witnesses > 1), shuffle_odds)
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
    misses = (each[..., :-1] - _centred(context.y) for each in (scores, own_scores))
    errors = [(each * mask).square().sum((2, 3), keepdim=True) + 1e-6 for each in misses]
    share = (count / 2 * (errors[0] / errors[1]).log() - 4).sigmoid() * (count >= ENOUGH_ROWS * classes)
    return pooled[:, None].lerp(own, share), scores.lerp(own_scores, share).flatten(1, 2)


def _ridge(x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted ridge regression on the labels, and last on their sum.

    The results are the weights [B, O + 1, F], and each row's leave-one-out scores [B, rows, O + 1].
    """
    root = weight.sqrt()
    y = torch.cat([_centred(y), y.sum(-1, keepdim=True)], -1)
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

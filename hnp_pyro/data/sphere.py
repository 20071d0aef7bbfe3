"""Scaling for classification: rows become unit vectors in which the tasks look alike and cosines tell classes apart.

1. Embeddings get a mild power transform. Tables are standardised, and narrow ones gain random Fourier features.
2. Each task's offset is removed. In a table, tasks may instead differ in inputs that bear on the class, such as a
   patient's treatment. So there it is removed, and step 3 is the task's own, as far as the labels favour a shift.
3. In the leading principal components, each task is regressed towards the class means of all tasks, and whitened by
   its within-class covariance.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hnp_pyro.data.pool import Pool
from hnp_pyro.data.scaling import column_moments, group_means, task_tokens
from hnp_pyro.data.splits import group_rows
from hnp_pyro.episode import UNKNOWN_TASK
from hnp_pyro.prediction import seeded

NARROW, WAVES = 100, 96
RANK = 96
ALIGNMENT_PENALTY, WHITENING_FLOOR = 3 / 512, 5 / 512  # as fractions of the total variance
FITTING_VALUES = 2**25  # statistics come from a sample of rows with about this many numbers
FOLDS = 4
UNSHIFTED_ODDS = 2.0  # the prior odds against a shift in a table, for each task beyond the first


class TaskFrames(NamedTuple):
    centre: Tensor  # [M, D]
    correction: Tensor  # [M, rank, rank]: added to the identity, in the principal components


def unit_(x: Tensor) -> Tensor:
    return x.div_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(1e-20))


class SphereScaler(nn.Module):
    mean: Tensor
    scale: Tensor
    frequencies: Tensor
    basis: Tensor
    centre: Tensor
    correction: Tensor
    unshifted_odds: Tensor
    unshifted_chance: Tensor  # for the training tasks

    def __init__(self, inputs: int, tasks: int, is_table: bool, rank: int) -> None:
        super().__init__()
        self.config: dict[str, Any] = {"inputs": inputs, "tasks": tasks, "is_table": is_table, "rank": rank}
        waves = WAVES if inputs < NARROW else 0
        self.inputs, self.is_table, self.width, self.window = inputs, is_table, inputs + 2 * waves, None
        self.register_buffer("mean", torch.zeros(inputs, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(inputs, dtype=torch.float64))
        self.register_buffer("frequencies", torch.zeros(inputs, waves))
        self.register_buffer("basis", torch.zeros(self.width, rank))
        self.register_buffer("centre", torch.zeros(tasks + 1, self.width))
        self.register_buffer("correction", torch.zeros(tasks + 1, rank, rank))
        self.register_buffer("unshifted_odds", torch.tensor(UNSHIFTED_ODDS * is_table))
        self.register_buffer("unshifted_chance", torch.tensor(0.0))

    @classmethod
    def fit(cls, pool: Pool, tasks: Sequence[str]) -> "SphereScaler":
        """Without known tasks, as for an untrained prior, it only centres."""
        sample, inputs = _sample(pool), pool.x.shape[1]
        x = torch.tensor(sample.x, dtype=torch.float64)
        is_table = inputs < NARROW or "columns" in pool.source or not ("backbone" in pool.source or _is_embedding(x))
        width = inputs + 2 * WAVES * (inputs < NARROW)
        self = cls(inputs, len(tasks), is_table, min(RANK, width, len(x)) if tasks else 0)
        if is_table:
            self.mean, self.scale = column_moments(x)
        del x
        with seeded(0, self.mean.device):
            radii = torch.logspace(-0.3, 0.6 / inputs**0.5, self.frequencies.shape[1])
            self.frequencies = torch.randn_like(self.frequencies) * radii / math.sqrt(inputs)
            rows, label, token = self._lifted(sample, tasks)
            is_known = torch.arange(len(tasks) + 1) != UNKNOWN_TASK
            offsets, self.unshifted_chance = self._offsets(rows, label, token, is_known)
            class_means = group_means(rows - offsets[token], label, int(label.max()) + 1)[0]
            # The mean of a few classes' embeddings is partly those classes, and would bias all others.
            confidence = len(class_means) / (len(class_means) + 4) if tasks and not is_table else 1
            self.centre = offsets + confidence * class_means.mean(0)
            if tasks:
                self.centre[UNKNOWN_TASK] = self.centre[1:].mean(0)
                rows = unit_(rows.sub_(self.centre[token]))
                self.basis = torch.svd_lowrank(rows, self.basis.shape[1], niter=3)[2].contiguous()
                self.correction = self._corrections(rows @ self.basis, label, token)
        return self

    def units(self, names: np.ndarray, tokens: Tensor, x: Tensor, y: Tensor, task: Tensor) -> TaskFrames:
        """The frames of the named tasks. An unseen task's offset is estimated from its rows among x, y and task."""
        centre, is_new = self.centre.index_select(0, tokens), tokens == UNKNOWN_TASK
        if len(names) > 1 and is_new.any():
            centre = centre + self._offsets(self._lift(x) - centre[task], y, task, is_new)[0]
        return TaskFrames(centre, self.correction.index_select(0, tokens))

    def forward(self, x: Tensor, frames: TaskFrames) -> Tensor:
        """[M, N, inputs] to [M, N, width]."""
        rows, basis = self._lift(x).sub_(frames.centre.unsqueeze(1)), self.basis
        change = torch.bmm(rows @ basis, frames.correction)
        rows.view(-1, self.width).addmm_(change.flatten(0, 1), basis.T)
        return unit_(rows)

    def scale_pool(self, pool: Pool, tasks: Sequence[str], hold_out: str | None) -> Tensor:
        """Every row, scaled.

        The rows that the scaler was fitted on would look easier than any that it meets later. For those, `hold_out`
        is "classes" or "rows", and each fold of that kind is scaled with corrections fitted on the other folds.
        """
        device, dtype = self.basis.device, torch.float32 if len(pool) * self.width < 2**28 else torch.float16
        names, task = np.unique(pool.task, return_inverse=True)
        tokens, corrections, fold = task_tokens(tasks, names), [self.correction], np.zeros(len(pool), int)
        if hold_out and tasks:
            by_class = np.unique(pool.y, return_inverse=True)[1]
            fold = (by_class if hold_out == "classes" else np.random.default_rng(1).permutation(len(pool))) % FOLDS
            rows, label, token = self._lifted(_sample(pool), tasks)
            components = unit_(rows.sub_(self.centre[token])) @ self.basis
            kept = [torch.from_numpy(fold[_sample_rows(pool)] != left_out).to(device) for left_out in range(FOLDS)]
            corrections = [self._corrections(components[keep], label[keep], token[keep]) for keep in kept]
        scaled = torch.empty(len(pool), self.width, dtype=dtype, device=device)
        for group, members in enumerate(group_rows(task * FOLDS + fold)):
            token = tokens[group // FOLDS, None]
            for start in range(0, len(members), 2048):
                chunk, frames = members[start : start + 2048], (self.centre[token], corrections[group % FOLDS][token])
                scaled[chunk] = self(torch.from_numpy(pool.x[chunk]).to(device)[None], TaskFrames(*frames))[0].to(dtype)
        return scaled

    def _lift(self, x: Tensor) -> Tensor:
        if not self.is_table:
            x = x.float()
            return unit_(x.abs().clamp_min_(1e-30).sqrt_().rsqrt_().mul_(x))  # x ** 0.75, keeping the sign
        x = ((x - self.mean) / self.scale).float()
        angle = x @ self.frequencies
        waves = torch.cat([angle.cos(), angle.sin()], -1) / math.sqrt(WAVES)
        return torch.cat([x / math.sqrt(self.inputs), waves], -1)

    def _lifted(self, pool: Pool, tasks: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
        names, task = np.unique(pool.task, return_inverse=True)
        label, device = torch.from_numpy(np.unique(pool.y, return_inverse=True)[1]), self.basis.device
        return self._lift(torch.tensor(pool.x).to(device)), label.to(device), task_tokens(tasks, names)[task].to(device)

    def _offsets(self, rows: Tensor, label: Tensor, task: Tensor, is_free: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean of the free tasks' offsets, and the chance that they have none."""
        offsets = _task_offsets(rows, label, task, is_free)
        if not self.unshifted_odds or not offsets.any():
            return offsets, (self.unshifted_odds > 0).to(offsets)
        evidence = _label_evidence(rows, label) - _label_evidence(rows - offsets[task], label)
        chance = (evidence + self.unshifted_odds.log() * (is_free.sum() - 1).clamp_min(1)).sigmoid()
        return (1 - chance) * offsets, chance

    def _corrections(self, components: Tensor, label: Tensor, token: Tensor) -> Tensor:
        """Step 3 for every token, from the principal components of centred rows of unit length."""
        if len(components) == 0:
            return torch.zeros_like(self.correction)
        own = _align_and_whiten(components, label, [token == each for each in range(len(self.centre))])
        return own.lerp(_align_and_whiten(components, label, [token >= 0]), self.unshifted_chance)


def _align_and_whiten(components: Tensor, label: Tensor, members: list[Tensor]) -> Tensor:
    """A correction for each of the sets of rows that `members` mark."""
    identity = torch.eye(components.shape[1], device=components.device)
    classes = int(label.max()) + 1
    class_mean = group_means(components, label, classes)[0][label]
    aligned, alignments = components.clone(), []
    for member in members:
        rows, wanted, count = components[member], class_mean[member], member.sum().clamp_min(1)
        change = wanted - rows * (rows * wanted).sum() / count
        gram = rows.T @ rows / count + (ALIGNMENT_PENALTY + 0.5 / count) * identity
        alignments.append(identity + torch.linalg.solve(gram, rows.T @ change / count))
        aligned[member] = rows @ alignments[-1]
    within = aligned - group_means(aligned, label, classes)[0][label]
    pooled, corrections = within.T @ within / len(within), []
    for member, alignment in zip(members, alignments):
        own = within[member]
        variances, axes = torch.linalg.eigh(0.2 * pooled + 0.8 * (own.T @ own + 100 * pooled) / (len(own) + 100))
        gains = (1 + (variances - variances[0]) / WHITENING_FLOOR).rsqrt()
        corrections.append(alignment @ (axes * gains) @ axes.T - identity)
    return torch.stack(corrections)


def _label_evidence(rows: Tensor, label: Tensor) -> Tensor:
    """The log marginal likelihood, less a constant, of a ridge fit from the rows' directions to one-hot labels."""
    x, y = unit_(rows - rows.mean(0)).double(), nn.functional.one_hot(label).double()
    x, y, is_wide = x - x.mean(0), y - y.mean(0), len(x) <= x.shape[1]
    gram = x @ x.T if is_wide else x.T @ x
    gram.diagonal().add_(1)
    factor = torch.linalg.cholesky_ex(gram).L
    whitened = torch.linalg.solve_triangular(factor, y if is_wide else x.T @ y, upper=False).square().sum()
    misfit = whitened if is_wide else y.square().sum() - whitened
    return -(y.shape[1] - 1) * (factor.diagonal().log().sum() + (len(x) - 1) / 2 * misfit.log()).to(rows)


def _is_embedding(x: Tensor) -> bool:
    """Whether the columns are alike in spread and near the origin, so that angles between rows mean something."""
    spread, mean = torch.std_mean(x, 0, correction=0)
    if not spread.any():
        return False
    return bool(spread.max() < 10 * spread[spread > 0].median() and mean.norm() < 4 * spread.norm())


def _sample_rows(pool: Pool) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(pool))[: FITTING_VALUES // max(pool.x.shape[1], 512)]


def _sample(pool: Pool) -> Pool:
    return pool.take(_sample_rows(pool))


def _task_offsets(rows: Tensor, label: Tensor, task: Tensor, is_free: Tensor) -> Tensor:
    """Fit row = class mean + task offset, so that a task's mix of classes is not mistaken for its offset."""
    offsets, classes = rows.new_zeros(len(is_free), rows.shape[1]), int(label.max()) + 1
    for _ in range(3):
        residual = rows - group_means(rows - offsets[task], label, classes)[0][label]
        mean, count = group_means(residual, task, len(is_free))
        signal = mean.square().sum(1, keepdim=True)
        power = group_means(torch.linalg.vector_norm(residual, dim=1, keepdim=True) ** 2, task, len(is_free))[0]
        # James-Stein: keep the part of the mean that its rows' scatter does not explain.
        kept = (1 - (power - signal) / (count - 1).clamp_min(1) / signal.clamp_min(1e-12)).clamp(0, 1)
        offsets = mean * kept * (is_free[:, None] & (count > 1))
    return offsets

"""Unlabelled rows as context rows whose labels are latent.

Each label is one of the classes or "none of them". Its mean-field posterior weighs what the model predicts from the
labelled rows against the labels of the row's nearest neighbours, in any task:

    q(y[i] = o)  ~  p(o | x[i], C) ** MODEL_WEIGHT  *  exp(COUPLING * sum_j affinity[i, j] * q(y[j] = o))

The rows then join the context with q as soft labels, and so inform z and w. No term ties a row to the overall class
shares, so uneven pools need no correction.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.conditioning import CHUNK, Conditioned
from hnp_pyro.episode import Points
from hnp_pyro.labels.support import require_prototypes

MODEL_WEIGHT, COUPLING = 0.3, 3.3
OUTSIDE = -0.1  # the log potential of "none of them"
FEWEST_NEIGHBOURS, MOST_NEIGHBOURS, SWEEPS = 4, 8, 6
WORTH = 0.8  # of a guessed label beside a given one. Below 1, it is never used to check the model's confidence
FEW = 45  # rows a class at which that worth is halved: in a small pool, a row's neighbours are often of other classes
MOST_ROWS = 8192  # finding neighbours is quadratic, so larger pools are sampled


class WithUnlabelled(Conditioned):
    """`labelled`, also given the rows x of the named tasks. A task may have unlabelled rows only."""

    def __init__(self, labelled: Conditioned, x: np.ndarray, task: np.ndarray) -> None:
        require_prototypes(labelled.model, "use unlabelled rows")
        vars(self).update(vars(labelled))
        kept = sample_rows(len(x), MOST_ROWS)
        self.names = np.union1d(labelled.names, task[kept])
        self.task = np.searchsorted(self.names, labelled.names)[labelled.task]
        self.guessed: Points | None = None
        context, inputs, rows = self.beside(x[kept], task[kept])
        mask, probs = (rows >= 0)[None], self._tensor(labelled.probabilities(x[kept], task[kept])).float()
        y = inputs.new_zeros(*mask.shape, self.classes)
        y[mask] = infer_labels(context.x[context.mask], context.y[context.mask], inputs[mask], probs[rows[mask[0]]])
        y *= WORTH * len(kept) / (len(kept) + FEW * self.classes)
        self.guessed = Points(inputs, y, mask, context.task)
        self._views = {None: self._condition(self.names)}

    def points(self, names: np.ndarray) -> tuple[Points, Any]:
        context, units = super().points(names)
        if (guessed := self.guessed) is None:
            return context, units
        others = len(names) - len(self.names)
        x, y = (functional.pad(part, (0, 0, 0, 0, 0, others)) for part in (guessed.x, guessed.y))
        return context.join(replace(guessed, x=x, y=y, mask=functional.pad(guessed.mask, (0, 0, 0, others)))), units


def sample_rows(rows: int, most: int) -> np.ndarray:
    """All the row numbers, or `most` of them, in order and the same on every call."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


@torch.no_grad()
def infer_labels(known_x: Tensor, known_y: Tensor, x: Tensor, probs: Tensor) -> Tensor:
    """q(y) for the unit rows x, [rows, O]. What a row lacks of 1 is its chance of being in none of the classes."""
    x, known_y = torch.cat([known_x, x]), functional.pad(known_y, (0, 1))
    # A small class must be able to fill its rows' neighbourhoods.
    neighbours = int(np.clip(len(x) / probs.shape[1] / 1.5, FEWEST_NEIGHBOURS, MOST_NEIGHBOURS))
    affinity = _affinity(x, min(neighbours, len(x) - 1))
    from_model = functional.pad(MODEL_WEIGHT * probs.clamp_min(1e-12).log(), (0, 1), value=OUTSIDE)
    beliefs = functional.pad(probs, (0, 1))
    for _ in range(SWEEPS):
        from_neighbours = (affinity @ torch.cat([known_y, beliefs]))[len(known_y) :]
        beliefs = (from_model + COUPLING * from_neighbours).softmax(-1)
    return beliefs[:, :-1]


def _affinity(x: Tensor, neighbours: int) -> Tensor:
    """The sparse, symmetric graph of nearest rows by cosine, with each edge divided by its ends' degrees."""
    found = []
    for start in range(0, len(x), CHUNK):
        cosines = x[start : start + CHUNK] @ x.T
        cosines.diagonal(start).fill_(-1)
        found.append(cosines.topk(neighbours))
    weight, second = (torch.cat(parts).flatten() for parts in zip(*found))
    first = torch.arange(len(x), device=x.device).repeat_interleave(neighbours)
    edges, weight = torch.stack([torch.cat([first, second]), torch.cat([second, first])]), weight.clamp_min(0).repeat(2)
    degree = x.new_zeros(len(x)).index_add_(0, edges[0], weight).clamp_min(1e-6)
    return torch.sparse_coo_tensor(
        edges, weight * degree[edges].prod(0).rsqrt(), (len(x), len(x)), check_invariants=False
    ).coalesce()

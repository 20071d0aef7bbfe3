"""The fixed episodes that stop training, and their score."""

import math
from dataclasses import replace

import numpy as np
import torch

from hnp_pyro.contract import Model, Settings
from hnp_pyro.data.batches import Batches
from hnp_pyro.data.sampler import NewGroupSampler
from hnp_pyro.data.splits import Split
from hnp_pyro.episode import Episode

VALIDATION_EPISODES, VALIDATION_ROWS = 256, 60_000  # whichever is reached first
NEW_GROUP_EPISODES = 6  # each holds much of the table
OVERFLOWED = 1e30  # stands for a validation NLL that is not finite, since JSON has no infinity


def validation_episodes(model: Model, split: Split, settings: Settings) -> list[Episode]:
    pool, rng = split.val, np.random.default_rng(0)
    if split.has_new_groups:
        pool, settings = split.train.join(pool), replace(settings, batch=1)
        batches = Batches(model, pool, settings, sampler=NewGroupSampler(pool, np.unique(split.val.task)))
        return [batches.draw(rng) for _ in range(min(NEW_GROUP_EPISODES, VALIDATION_EPISODES))]
    if pool.kind == "classification":
        cell_sizes = np.unique(np.char.add(np.char.add(pool.y, "\n"), pool.task), return_counts=True)[1]
        # Carving may leave fewer classes, or smaller ones, than the training episodes use.
        ways = settings.ways and max(2, min(settings.ways, len(np.unique(pool.y))))
        shots = settings.shots and min(settings.shots, cell_sizes.min() - 1) or None
        settings = replace(settings, ways=ways, shots=shots)
    else:
        settings = replace(settings, queries=max(settings.queries, 15))
    batches, rows, most_rows = Batches(model, pool, settings), 0, VALIDATION_ROWS * min(1, 512 / model.spec.width)
    episodes: list[Episode] = []
    while len(episodes) * settings.batch < VALIDATION_EPISODES and rows < most_rows:
        episodes.append(batches.draw(rng))
        rows += episodes[-1].context.mask.numel() + episodes[-1].target.mask.numel()
    return episodes


def validation_nll(model: Model, episodes: list[Episode]) -> float:
    """Per target row, predicting as users do: from the context alone."""
    model.eval()
    means = []
    for episode in episodes:
        target = episode.target
        try:
            log_prob = model.condition(replace(episode.context))(target.x).log_prob(target.y)
        except (ValueError, torch.linalg.LinAlgError) as error:
            if not is_overflow(error):
                raise
            log_prob = torch.full_like(target.mask, torch.nan, dtype=torch.float32)
        means.append(-log_prob.where(target.mask, 0).sum() / target.mask.sum().clamp_min(1))
    model.train()
    nll = float(torch.stack(means).mean())
    return min(nll, OVERFLOWED) if math.isfinite(nll) else OVERFLOWED


def is_overflow(error: Exception) -> bool:
    """Whether a factorisation failed, or torch refused a distribution's parameter or value, such as a NaN."""
    return isinstance(error, torch.linalg.LinAlgError) or str(error).startswith(("Expected param", "Expected value"))

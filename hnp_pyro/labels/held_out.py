"""How novel a context's own rows look when they are held out, and the threshold for abstaining that follows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple
from zlib import crc32

import numpy as np
from scipy import stats

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.data.pool import Pool
from hnp_pyro.variants import untrained_prior

FOLDS, ENOUGH_ROWS = 20, 1000
PRIOR_ROWS = 15  # with this many held-out rows, they count as much as what is assumed without them
TASK_PRIOR_ROWS = 12  # the same for one task's offset, which is assumed to be 0

Score = Callable[[Conditioned, np.ndarray, np.ndarray], np.ndarray]


class HeldOut(NamedTuple):
    """For each held-out row."""

    novelty: np.ndarray
    task: np.ndarray
    class_size: np.ndarray  # without the rows that were held out

    def threshold(self, rate: float, class_size: np.ndarray) -> np.ndarray:
        """The novelty that `rate` of new rows exceed, for classes of the given sizes."""
        cosine = (1 - self.novelty) / self._closeness(self.class_size)  # as if every class were known exactly
        count, spread = len(cosine), cosine.std(ddof=1)
        if_normal = cosine.mean() - spread * stats.t.isf(rate, count - 1) * np.sqrt(1 + 1 / count)
        # The conformal quantile holds for any distribution. Past the last row it goes on with a normal tail.
        beyond = max(0, stats.norm.isf(rate) - stats.norm.isf(1 / (count + 1)))
        conformal = np.quantile(cosine, rate, method="weibull") - spread * beyond
        return 1 - np.average([conformal, if_normal], weights=[count, PRIOR_ROWS]) * self._closeness(class_size)

    def task_offsets(self) -> dict[str, float]:
        """How much more novel each task's rows look than all rows, shrunk towards 0."""
        names, task = np.unique(self.task, return_inverse=True)
        offsets = np.bincount(task, self.novelty - self.novelty.mean()) / (np.bincount(task) + TASK_PRIOR_ROWS)
        return dict(zip(names.tolist(), offsets.tolist()))

    def _closeness(self, class_size: np.ndarray) -> np.ndarray:
        """The cosine between a class's true centre and the mean of that many rows: the Spearman-Brown formula.

        It needs the correlation r of two rows of a class. A held-out row's cosine to the mean of n others is
        r / sqrt(r + (1 - r) / n), which is solved for r.
        """
        squared, share = np.clip(1 - self.novelty.mean(), 0.01, 1) ** 2, np.mean(1 / self.class_size)
        half = squared * (1 - share) / 2
        correlation = half + np.sqrt(half**2 + squared * share)
        return np.sqrt(correlation / (correlation + (1 - correlation) / class_size))


def hold_out(fitted: Conditioned, score: Score) -> HeldOut | None:
    """Score each fold of the labelled rows beside the other folds. None if no class has a row to spare."""
    x, y, task = fitted.x.cpu().numpy(), fitted.y.cpu().numpy(), fitted.names[fitted.task]
    found = []
    for is_held in _folds(x, y):
        kept = x[~is_held], y[~is_held], task[~is_held]
        # The untrained prior is scaled to its context, which would make a row of that context look familiar.
        model = fitted.model if fitted.model.spec.tasks else untrained_prior(Pool(kept[0], label=kept[1], task=kept[2]))
        novelty = score(Conditioned(model, *kept), x[is_held], task[is_held])
        found.append((novelty, task[is_held], np.bincount(kept[1])[y[is_held]]))
    return HeldOut(*map(np.concatenate, zip(*found))) if found else None


def _folds(x: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
    """Masks that never take a whole class, and depend on neither the rows' order nor the classes' names."""
    key, sizes = np.array([crc32(row.tobytes()) for row in x]), np.bincount(y)
    order = np.lexsort((key, y, np.bincount(y, key)[y]))
    order = order[sizes[y[order]] > 1]
    for fold in range(min(FOLDS, len(order))):
        if fold * len(order) < FOLDS * ENOUGH_ROWS:
            yield np.isin(np.arange(len(y)), order[fold::FOLDS])

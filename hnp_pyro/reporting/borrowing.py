"""How much each task gains from each task's context. It only asks for predictions, so it suits any method."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import stats

from hnp_pyro.errors import InputError
from hnp_pyro.evaluation import Estimate, Method, Rows, row_nll


def borrowing(method: Method, episodes: Iterable[tuple[Rows, Rows]]) -> dict[str, dict[str, Estimate]]:
    """`[task][lender]` is how far the task's NLL rises when the lender's context is left out."""
    rises: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for context, target in episodes:
        for task, lender, rise in _rises(method, context, target):
            rises[task][lender].append(rise)
    return {
        task: {lender: _mean(values) for lender, values in sorted(lenders.items()) if len(values) > 1}
        for task, lenders in sorted(rises.items())
    }


def _rises(method: Method, context: Rows, target: Rows) -> Iterator[tuple[str, str, float]]:
    with_all = row_nll(method(*context), target)
    for lender in np.unique(context.task):
        rest = context.where(context.task != lender)
        if len(rest.y) == 0 or (context.y.ndim == 1 and not np.isin(context.y, rest.y).all()):
            continue  # no context, or a class with none, would be another problem
        fitted = method(*rest)
        try:
            asked, without = np.ones(len(target.y), bool), row_nll(fitted, target)
        except InputError:  # a new task in units of its own cannot be predicted without its context
            if not (asked := target.task != lender).any():
                continue
            without = row_nll(fitted, target.where(asked))
        rise, tasks = without - with_all[asked], target.task[asked]
        for task in np.unique(tasks):
            yield str(task), str(lender), float(rise[tasks == task].mean())


def _mean(values: list[float]) -> Estimate:
    return Estimate(float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)))

"""None of these: how far a query is from every class of the context, and how far is too far.

Class probabilities cannot say, because they sum to 1 and ignore what the classes' w have in common. The score uses
the direction of each class's w in the query's task, and the nearest labelled row. The threshold weighs what the
validation classes needed against what the context's own rows need when they are held out.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Model
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.splits import group_rows
from hnp_pyro.errors import InputError
from hnp_pyro.labels.held_out import PRIOR_ROWS, HeldOut, hold_out
from hnp_pyro.labels.support import require_prototypes

NEAREST_ROW_WEIGHT = 1 / 3
RATES = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)  # those in between are interpolated
CLASS_SIZES = (1, 4, 20)  # labelled rows a class, over all tasks: more rows bring known queries closer
EPISODES, WAYS, QUERIES = 16, 5, 24  # for each of those sizes
RECORD_KEY = "abstention"
# Holding out refits the context, so it waits for the first request, and is done once.
_HELD_OUT: WeakKeyDictionary[Conditioned, HeldOut | None] = WeakKeyDictionary()


def novelty(fitted: Conditioned, x: np.ndarray, task: np.ndarray) -> np.ndarray:
    """[rows]: one minus a cosine. Near 0 for a typical row of a known class, and near 1 for a row like none."""
    return _measure(fitted, x, task)[0]


def is_novel(fitted: Conditioned, x: np.ndarray, task: np.ndarray, rate: float) -> np.ndarray:
    """[rows]: true where the novelty is higher than all but `rate` of the known classes' rows should have."""
    if not RATES[0] <= rate <= RATES[-1]:
        raise InputError(
            f"The abstention rate is the share of known rows to give up, from {RATES[0]} to {RATES[-1]}, not {rate}."
        )
    score, nearest_class = _measure(fitted, x, task)
    if fitted not in _HELD_OUT:
        _HELD_OUT[fitted] = hold_out(fitted, novelty)
    held_out, found = _HELD_OUT[fitted], fitted.model.record.training.get(RECORD_KEY)
    if held_out is None and not found:
        raise InputError(
            "One labelled row a class cannot show how much a class varies. To abstain, label a second row of some "
            "classes, or use a model calibrated on validation classes by hnp_pyro.train or hnp_pyro.calibrate."
        )
    class_size, thresholds, weights = np.bincount(fitted.y.cpu().numpy())[nearest_class], [], []
    if found:
        threshold, if_missing = _validation_threshold(found, rate, class_size)
        score = score - _offsets(found["task_offsets"], task) - if_missing * _share_missing(fitted, task)
        held_out = held_out and _without_offsets(held_out, found["task_offsets"])
        thresholds.append(threshold)
        weights.append(PRIOR_ROWS)
    if held_out:
        task_offsets = held_out.task_offsets()
        score = score - _offsets(task_offsets, task)
        thresholds.append(_without_offsets(held_out, task_offsets).threshold(rate, class_size))
        weights.append(len(held_out.novelty))
    return score > np.average(thresholds, 0, weights)


def _validation_threshold(found: dict[str, Any], rate: float, class_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a task with labelled rows of the class, and how much higher it is for a task without."""
    by_size = [np.interp(rate, found["rates"], thresholds) for thresholds in found["thresholds"]]
    threshold, own_row_offset = (
        np.interp(np.log(class_size), np.log(found["class_sizes"]), values)
        for values in (by_size, found["own_row_offsets"])
    )
    return threshold + own_row_offset, -own_row_offset


def _share_missing(fitted: Conditioned, task: np.ndarray) -> np.ndarray:
    """[rows]: the share of the classes that have no labelled row in the row's task."""
    y, (names, which) = fitted.y.cpu().numpy(), np.unique(task, return_inverse=True)
    own_classes = np.array([len(np.unique(y[fitted.names[fitted.task] == name])) for name in names])
    return 1 - own_classes[which] / fitted.classes


def _offsets(by_task: dict[str, float], task: np.ndarray) -> np.ndarray:
    names, which = np.unique(task, return_inverse=True)
    return np.array([by_task.get(name, 0.0) for name in names])[which]


def _without_offsets(held_out: HeldOut, by_task: dict[str, float]) -> HeldOut:
    return held_out._replace(novelty=held_out.novelty - _offsets(by_task, held_out.task))


def calibrate(model: Model, pool: Pool) -> None:
    """Keep in the model's record how novel the rows of known classes look. `train` does this on its validation data."""
    require_prototypes(model, "score novelty")
    if pool.kind != "classification":
        raise InputError("Calibration needs rows with class labels.")
    if not (found := find_thresholds(model, pool)):
        raise InputError("Calibration needs two classes with two rows or more: add rows.")
    model.record.training[RECORD_KEY] = found


def find_thresholds(model: Model, pool: Pool) -> dict[str, Any] | None:
    """Quantiles of the novelty by class size. None if the pool is too small.

    Two offsets are taken out first: the query's task's, and one for that task having a labelled row of its class.
    """
    classes, rng = group_rows(np.unique(pool.y, return_inverse=True)[1]), np.random.default_rng(0)
    names, task = np.unique(pool.task, return_inverse=True)
    sizes = [size for size in CLASS_SIZES if sum(len(rows) > size for rows in classes) >= 2]
    if not sizes:
        return None
    episodes = (_known_queries(model, pool, classes, size, rng) for size in sizes for _ in range(EPISODES))
    score, rows, has_own_row, size = map(np.concatenate, zip(*episodes))
    if not np.isfinite(score).all():
        return None
    level = size[:, None] == sizes
    design = np.column_stack([level, level * has_own_row[:, None], np.eye(len(names))[task[rows]]])
    # A ridge keeps the offsets that few rows speak for near 0.
    penalty = QUERIES * (np.arange(design.shape[1]) >= len(sizes))
    offsets = np.linalg.solve(design.T @ design + np.diag(penalty), design.T @ score)[len(sizes) :]
    score -= design[:, len(sizes) :] @ offsets
    return {
        "rates": list(RATES),
        "class_sizes": sizes,
        "thresholds": [np.quantile(score[size == each], 1 - np.array(RATES)).round(4).tolist() for each in sizes],
        "own_row_offsets": offsets[: len(sizes)].round(4).tolist(),
        "task_offsets": dict(zip(names.tolist(), offsets[len(sizes) :].round(4).tolist())),
    }


def _known_queries(
    model: Model, pool: Pool, classes: list[np.ndarray], size: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """For one episode's queries: novelty, row in the pool, whether their task has a row of their class, and size."""
    usable = rng.permutation([place for place, rows in enumerate(classes) if len(rows) > size])
    drawn = [rng.permutation(classes[place])[: 4 * (size + QUERIES)] for place in usable[:WAYS]]
    # Now and then a task is kept out of the context, or no query of a large context would lack its own task's rows.
    hidden = pool.task[drawn[0][0]] if rng.random() < 0.5 else ""
    known = np.concatenate([rows[np.argsort(pool.task[rows] == hidden, kind="stable")[:size]] for rows in drawn])
    asked = np.concatenate([rows[~np.isin(rows, known)][-QUERIES:] for rows in drawn])
    fitted = Conditioned(model, pool.x[known], np.arange(len(drawn)).repeat(size), pool.task[known])
    context, x, rows = fitted.beside(pool.x[asked], pool.task[asked])
    score, asked = _score(model.condition(context), x)[0][rows >= 0], asked[rows[rows >= 0].cpu().numpy()]
    has_own_row = ((pool.y[asked, None] == pool.y[known]) & (pool.task[asked, None] == pool.task[known])).any(1)
    return score.double().cpu().numpy(), asked, has_own_row, np.full(len(asked), size)


def _measure(fitted: Conditioned, x: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    require_prototypes(fitted.model, "score novelty")
    both = fitted.summarise(x, task, lambda predictive, x, rows, units: torch.stack(_score(predictive, x), -1))
    return both[:, 0].astype(np.float64), both[:, 1].astype(int)


@torch.no_grad()
def _score(predictive: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The novelty and the nearest class, each [M, N], of x [1, M, N, D] under a `Predictive`."""
    context = predictive.context
    w = predictive.over_w.mean if predictive.w is None else predictive.w.mean(0)
    queries, directions, known = (
        functional.normalize(vectors, dim=-1)
        for vectors in (predictive.features(x, context.task)[0], w.mean(0)[0], context.x[context.mask])
    )
    to_class, nearest_class = (queries @ directions.mT).max(-1)
    return 1 - to_class.lerp((queries @ known.T).amax(-1), NEAREST_ROW_WEIGHT), nearest_class.to(to_class)

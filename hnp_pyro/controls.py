"""Simple methods that a trained model should beat. Each is an `evaluation.Method`.

Their scaling and their few settings are fitted once, on tuning episodes, so that they are as calibrated as they can be.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

import numpy as np
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel, Matern, WhiteKernel
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize

from hnp_pyro.contract import Settings
from hnp_pyro.data.pool import Pool
from hnp_pyro.evaluation import Method, Rows, draw_episodes, score

TUNING_EPISODES, TUNING_SEED = 60, 2**32  # a seed that scored episodes will not have
KERNEL_ROWS, KERNEL_DRAWS = 1200, 48  # a GP's kernel is fitted on this many, whichever is reached first
MOST_LENGTH_SCALES = 16  # wider inputs share one

Episodes = Sequence[tuple[Rows, Rows]]
Scores = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from queries' x and task to [rows, classes]
Moments = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from x to a mean and a deviation


def controls(tuning: Pool, settings: Settings) -> dict[str, Method]:
    """The controls for episodes of this size, tuned on rows that are not going to be scored."""
    episodes = list(draw_episodes(tuning, settings, TUNING_EPISODES, TUNING_SEED))
    return _regressors(episodes) if tuning.kind == "regression" else _classifiers(episodes)


def _regressors(episodes: Episodes) -> dict[str, Method]:
    whole = [_joined(episode) for episode in episodes]
    own, shared = (Units(_joined(whole), is_per_task) for is_per_task in (True, False))

    def tuned_gp(units: Units, is_pooled: bool) -> Method:
        draws = whole if is_pooled else [_of_task(rows, name) for rows in whole for name in np.unique(rows.task)]
        kernel = fit_kernel([units.scaled(rows) for rows in draws])
        return partial(Gaussian, partial(gaussian_process, kernel), units, is_pooled)

    # Tasks may see one function in the same units, or each in its own.
    pooled = min(tuned_gp(own, True), tuned_gp(shared, True), key=lambda gp: score(gp, episodes).overall["NLL"])
    return {
        "per-task GP": tuned_gp(own, False),
        "pooled GP": pooled,
        "context mean": partial(Gaussian, context_mean, own, False),
    }


def _classifiers(episodes: Episodes) -> dict[str, Method]:
    x = _joined(context for context, _ in episodes).x.astype(np.float64)
    columns = StandardScaler().fit(x)
    lifts = [partial(_on_sphere, 0, 1), partial(_on_sphere, columns.mean_, 1)]
    on_sphere, standardised = (partial(lift, columns.mean_, columns.scale_) for lift in (_on_sphere, _standardised))
    return {
        "cosine centroid": _tuned([pooled_centroid], [*lifts, on_sphere], episodes),
        "per-task centroid": _tuned([per_task_centroid], [*lifts, on_sphere], episodes),
        "logistic regression": _tuned([partial(logistic, c) for c in (3, 100)], [*lifts, standardised], episodes),
    }


def _joined(parts: Iterable[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*parts)))


def _of_task(rows: Rows, name: str) -> Rows:
    return rows.where(rows.task == name)


# Classification


def pooled_centroid(context: Rows) -> Scores:
    """The cosine to each class's mean over all tasks."""
    centroids = normalize(_class_sums(context, context.y.max() + 1))
    return lambda x, task: x @ centroids.T


def per_task_centroid(context: Rows) -> Scores:
    """The cosine to each class's mean in the query's own task, or over all tasks where that has none."""
    pooled = _class_sums(context, context.y.max() + 1)

    def scores(x: np.ndarray, task: np.ndarray) -> np.ndarray:
        result = np.empty((len(x), len(pooled)))
        for name in np.unique(task):
            own = _class_sums(_of_task(context, name), len(pooled))
            result[task == name] = x[task == name] @ normalize(np.where(own.any(1, keepdims=True), own, pooled)).T
        return result

    return scores


def logistic(inverse_penalty: float, context: Rows) -> Scores:
    """Logistic regression on the contexts of all tasks."""
    # The solution lies in the span of the context, which is far narrower than an embedding.
    basis = np.linalg.qr(context.x.T)[0]
    fitted = LogisticRegression(C=inverse_penalty, max_iter=500).fit(context.x @ basis, context.y)
    return lambda x, task: np.log(fitted.predict_proba(x @ basis).clip(1e-30))


def _class_sums(rows: Rows, classes: int) -> np.ndarray:
    return (np.arange(classes)[:, None] == rows.y) @ rows.x


def _on_sphere(centre: np.ndarray | float, scale: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    x = (x.astype(np.float64) - centre) / scale
    return x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-30)


def _standardised(centre: np.ndarray, scale: np.ndarray, x: np.ndarray) -> np.ndarray:
    """For tables, whose columns have units and whose rows' lengths mean something."""
    return (x - centre) / (scale * np.sqrt(len(scale)))


class Softmax:
    """Class probabilities from a scorer's scores for lifted rows."""

    def __init__(
        self, scorer: Callable[[Rows], Scores], lift: Callable, sharpness: float, *context: np.ndarray
    ) -> None:
        x, y, task = context
        self.scores, self.lift, self.sharpness = scorer(Rows(lift(x), y, task)), lift, sharpness

    def logits(self, x: np.ndarray, task: np.ndarray) -> np.ndarray:
        return self.sharpness * self.scores(self.lift(x), task)

    def probabilities(self, x: np.ndarray, task: np.ndarray) -> np.ndarray:
        return special.softmax(self.logits(x, task), axis=1)


def _tuned(scorers: Sequence[Callable[[Rows], Scores]], lifts: Sequence[Callable], episodes: Episodes) -> Method:
    """The scorer, lift and sharpness with the least NLL on the episodes."""
    labels = np.concatenate([target.y for _, target in episodes])
    # Smoothed by one row, or else tuning episodes without a mistake would ask for infinite sharpness.
    wanted = np.eye(episodes[0][0].y.max() + 1)[labels] + 1 / len(labels)

    def nll(log_sharpness: float, logits: np.ndarray) -> float:
        return -(wanted * special.log_softmax(np.exp(log_sharpness) * logits, axis=1)).sum()

    candidates = []
    for scorer, lift in product(scorers, lifts):
        logits = np.concatenate([Softmax(scorer, lift, 1, *given).logits(x, task) for given, (x, _, task) in episodes])
        best = optimize.minimize_scalar(nll, args=(logits,), bounds=(-4, 8), options={"xatol": 0.01})
        candidates.append((best.fun, partial(Softmax, scorer, lift, np.exp(best.x))))
    return min(candidates, key=lambda candidate: candidate[0])[1]


# Regression


class Units:
    """Standardises x and y. With `is_per_task`, a task with enough tuning rows has its own units for y."""

    def __init__(self, rows: Rows, is_per_task: bool) -> None:
        self.x, self.overall = StandardScaler().fit(rows.x.astype(np.float64)), StandardScaler().fit(rows.y)
        names, counts = np.unique(rows.task, return_counts=True)
        self.y = {name: StandardScaler().fit(rows.y[rows.task == name]) for name in names[(counts >= 50) & is_per_task]}

    def scaled_x(self, x: np.ndarray) -> np.ndarray:
        return (x - self.x.mean_) / self.x.scale_

    def of_y(self, task: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's offset and scale."""
        scalers = [self.y.get(name, self.overall) for name in task]
        return np.array([each.mean_ for each in scalers]), np.array([each.scale_ for each in scalers])

    def scaled(self, rows: Rows) -> Rows:
        offset, scale = self.of_y(rows.task)
        return Rows(self.scaled_x(rows.x), (rows.y - offset) / scale, rows.task)


def context_mean(context: Rows) -> Moments:
    """The mean and spread of the context, with one more row from the standardised prior so that few rows do."""
    count = len(context.y) + 1
    mean = context.y.sum(0) / count
    spread = np.sqrt((1 + mean**2 + ((context.y - mean) ** 2).sum(0)) / count * (1 + 1 / count))
    return lambda x: (np.tile(mean, (len(x), 1)), np.tile(spread, (len(x), 1)))


def gaussian_process(kernel: Kernel, context: Rows) -> Moments:
    process = GaussianProcessRegressor(kernel, optimizer=None, n_targets=context.y.shape[1])
    if len(context.x):
        process.fit(context.x, context.y)
    return partial(process.predict, return_std=True)


def fit_kernel(draws: Sequence[Rows]) -> Kernel:
    """An RBF or Matérn kernel, plus an offset and noise, with the greatest evidence summed over the draws."""
    width, some = draws[0].x.shape[1], draws[: np.clip(KERNEL_ROWS // len(draws[0].x), 1, KERNEL_DRAWS)]
    lengths = np.full(width if width <= MOST_LENGTH_SCALES else 1, 0.3 * np.sqrt(width))

    def fitted(shape: Kernel) -> tuple[float, Kernel]:
        kernel = ConstantKernel(1, (1e-3, 1e2)) * shape + ConstantKernel(0.1, (1e-4, 1e2)) + WhiteKernel(0.1, (1e-7, 9))
        processes = [GaussianProcessRegressor(kernel, optimizer=None).fit(rows.x, rows.y) for rows in some]

        def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
            values, slopes = zip(*(each.log_marginal_likelihood(theta, True, clone_kernel=False) for each in processes))
            return -sum(values) / KERNEL_ROWS, -np.sum(slopes, 0) / KERNEL_ROWS

        best = optimize.minimize(loss, kernel.theta, jac=True, bounds=kernel.bounds, tol=1e-4, options={"maxfun": 40})
        return best.fun, kernel.clone_with_theta(best.x)

    shapes = RBF(lengths, (1e-3, 1e3)), Matern(lengths, (1e-3, 1e3), nu=1.5)
    return min(map(fitted, shapes), key=lambda candidate: candidate[0])[1]


class Gaussian:
    """Normal predictions from a regressor that is given each task's own context, or that of all tasks."""

    def __init__(
        self, regressor: Callable[[Rows], Moments], units: Units, is_pooled: bool, *context: np.ndarray
    ) -> None:
        self.regressor, self.units, self.is_pooled = regressor, units, is_pooled
        self.context = units.scaled(Rows(*context))
        self._last: tuple = (None, None, None)

    def moments(self, x: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Scoring asks three questions about the same rows.
        if not (np.array_equal(x, self._last[0]) and np.array_equal(task, self._last[1])):
            self._last = x.copy(), task.copy(), self._predict(x, task)
        return self._last[2]

    def log_density(self, x: np.ndarray, task: np.ndarray, y: np.ndarray) -> np.ndarray:
        return stats.norm.logpdf(y, *self.moments(x, task)).sum(1)

    def quantiles(self, x: np.ndarray, task: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        mean, std = self.moments(x, task)
        return mean[..., None] + std[..., None] * special.ndtri(levels)

    def _predict(self, x: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (offset, scale), x = self.units.of_y(task), self.units.scaled_x(x)
        moments = np.empty((2, *offset.shape))
        groups = ((task == name, _of_task(self.context, name)) for name in np.unique(task))
        for rows, context in [(np.ones(len(x), bool), self.context)] if self.is_pooled else groups:
            moments[:, rows] = np.reshape(self.regressor(context)(x[rows]), (2, rows.sum(), -1))
        return offset + scale * moments[0], scale * moments[1]

"""The paper's regression benchmark, and the exact GP that no method can beat on it."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import norm

from hnp_pyro.data.pool import Pool
from hnp_pyro.data.synthetic import GaussianProcess, gp_pool

TRAINING_FUNCTIONS, TEST_FUNCTIONS = 4000, 1000
EXACT = "Exact GP"


def benchmark_pool() -> Pool:
    pool = gp_pool(TRAINING_FUNCTIONS + TEST_FUNCTIONS)
    pool.split = np.where(np.asarray(pool.episode).astype(int) < TRAINING_FUNCTIONS, "train", "test")
    return pool


class ExactGP:
    """An `evaluation.Method` that knows the true kernel, and that all tasks share one function."""

    def __init__(self, x: np.ndarray, y: np.ndarray, task: np.ndarray) -> None:
        self.x, self.y = x[:, 0], y[:, 0]

    def moments(self, x: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, std = GaussianProcess().predict(self.x, self.y, x[:, 0])
        return mean[:, None], std[:, None]

    def log_density(self, x: np.ndarray, task: np.ndarray, y: np.ndarray) -> np.ndarray:
        return norm.logpdf(y, *self.moments(x, task))[:, 0]

    def quantiles(self, x: np.ndarray, task: np.ndarray, levels: Sequence[float]) -> np.ndarray:
        mean, std = self.moments(x, task)
        return norm.ppf(levels, mean[..., None], std[..., None])

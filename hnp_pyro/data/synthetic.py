"""Data that needs no download: the paper's Gaussian-process benchmark, growth curves, and classes in cameras."""

from dataclasses import dataclass

import numpy as np

from hnp_pyro.data.pool import Pool

INTERVALS = {"[-4, -2)": -4.0, "[-2, 0)": -2.0, "[0, 2)": 0.0, "[2, 4)": 2.0}  # each task's inputs, by their start


@dataclass(frozen=True)
class GaussianProcess:
    """A zero-mean GP on one input, with a unit RBF kernel. The defaults are the paper's, section 4.1."""

    length: float = 0.4
    noise: float = 1e-4

    def kernel(self, x: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * ((x[..., :, None] - other[..., None, :]) / self.length) ** 2)

    def sample(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (np.linalg.cholesky(self._covariance(x)) @ rng.normal(size=(*x.shape, 1)))[..., 0]

    def predict(self, context_x: np.ndarray, context_y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The exact posterior mean and standard deviation of y."""
        cross = self.kernel(context_x, x)
        gain = np.linalg.solve(self._covariance(context_x), cross)
        return context_y @ gain, np.sqrt(1 + self.noise**2 - (gain * cross).sum(0))

    def _covariance(self, x: np.ndarray) -> np.ndarray:
        return self.kernel(x, x) + self.noise**2 * np.eye(x.shape[-1])


def gp_pool(episodes: int, rows_per_task: int = 20, seed: int = 0) -> Pool:
    """In each episode, four tasks see one GP draw on four adjoining intervals."""
    rng = np.random.default_rng(seed)
    x = np.repeat(list(INTERVALS.values()), rows_per_task) + 2 * rng.random((episodes, 4 * rows_per_task))
    task, episode = np.tile(np.repeat(list(INTERVALS), rows_per_task), episodes), np.indices(x.shape)[0]
    return Pool(x.ravel(), y=GaussianProcess().sample(x, rng).ravel(), task=task, episode=episode.ravel())


def growth_pool(plants: int, seed: int = 0) -> Pool:
    """Heights every other day. Each plant follows a logistic curve, with its own final height and timing."""
    rng, day = np.random.default_rng(seed), np.arange(0.0, 24, 2)
    final, midpoint = 60 * rng.lognormal(0, 0.2, (plants, 1)), rng.normal(9, 0.7, (plants, 1))
    height = final / (1 + np.exp((midpoint - day) / 3.5)) * rng.lognormal(0, 0.03, (plants, len(day)))
    task = np.repeat([f"plant {number}" for number in range(plants)], len(day))
    return Pool(np.tile(day, plants), y=height.ravel(), task=task)


def camera_pool(classes: int = 40, rows_per_cell: int = 20, width: int = 128, seed: int = 0) -> Pool:
    """Three cameras see the same classes, each with its own offset, distortion and noise. A fifth are test classes."""
    rng = np.random.default_rng(seed)
    prototypes = rng.normal(size=(classes, width))
    label = np.repeat(np.arange(classes), rows_per_cell)
    cameras, views = {"sharp": 1.8, "dim": 2.7, "foggy": 4.0}, []
    for noise in cameras.values():
        distortion = np.eye(width) + 0.5 * rng.normal(size=(width, width)) / np.sqrt(width)
        glare = rng.normal(size=(len(label), 3)) @ rng.normal(size=(3, width))
        seen = prototypes[label] @ distortion + glare + noise * rng.normal(size=(len(label), width))
        views.append(seen + 2 * rng.normal(size=width))
    label = np.tile(label, len(cameras))
    return Pool(
        np.concatenate(views).astype(np.float32),
        label=np.char.add("class ", label.astype(str)),
        task=np.repeat(list(cameras), classes * rows_per_cell),
        split=np.where(label >= 0.8 * classes, "test", "train"),
    )

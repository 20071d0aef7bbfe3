"""Training and measuring the rows of an experiment, each once.

Models and scores are kept under a digest of all that decides them: the data, the settings and this package's source.
That is how tables share models and how an interrupted run picks up. The digest cannot cover a user's own code, so
their rows are run afresh on every call.
"""

import copy
import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pyro.infer import SVI, Trace_ELBO
from scipy.stats import sem
from tqdm import tqdm

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Model, Settings
from hnp_pyro.data.batches import episodes as training_episodes
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.sampler import make_sampler
from hnp_pyro.data.splits import split_pool
from hnp_pyro.devices import choose_device
from hnp_pyro.errors import DivergedError, InputError
from hnp_pyro.evaluation import Estimate, Method, Rows, draw_episodes, score
from hnp_pyro.files import atomic_write
from hnp_pyro.model import PLATES
from hnp_pyro.reproduction.experiments import INFERENCE_TIME, STEP_TIME, Column, Row
from hnp_pyro.storage import CONFIG, load
from hnp_pyro.training import train
from hnp_pyro.training.optim import FusedAdamW
from hnp_pyro.variants import build

TIMED_EPISODES, TIMED_STEPS, WARM_UP = 100, 15, 3
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Protocol:
    budget: float  # the share of its default steps that each variant trains for
    episodes: int
    each_column: bool  # train a model for each ways and shots, as the paper does
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.budget < math.inf or self.episodes < 2 or self.seed < 0:
            raise InputError("The budget and the seed must not be negative, and an interval needs 2 episodes or more.")


class Lab:
    def __init__(self, pool: Pool, protocol: Protocol, folder: Path, device: str | None, progress: bool) -> None:
        self.protocol, self.folder, self.device, self.progress = protocol, folder, choose_device(device), progress
        if pool.split is not None and (pool.split == "test").any():
            self.training, self.test, self.tested_on = pool, pool.take(pool.split == "test"), "the test split"
        else:  # training then carves its own validation data from what is left
            self.training, self.test, self.tested_on = split_pool(pool)
        self.split = split_pool(self.training)
        self._identity = pool.fingerprint(), _source_digest(), self.device.type, protocol.budget, protocol.seed
        self._in_memory: dict[str, Any] = {}
        self._last_model: tuple[str, Model] | None = None

    @property
    def clock(self) -> tuple[Callable[[], float], str]:
        if self.device.type == "cpu":
            return time.process_time, "Times are CPU time, summed over threads, so they leave out waiting for a core."
        return time.perf_counter, f"Times are by the wall clock, on {self.device}."

    def obstacle(self, column: Column) -> str | None:
        """Why the data does not allow this column, if it does not."""
        size = Settings(ways=column.ways, shots=column.shots)
        trained = size if self.protocol.each_column else replace(size, shots=None)
        for name, pool, settings in ("test", self.test, size), ("training", self.split.train, trained):
            try:
                make_sampler(pool, settings)
            except InputError as error:
                return f"In the {name} data: {str(error).rpartition(':')[0]}."
        return None

    def measure(self, row: Row, column: Column) -> Estimate:
        if column.metric in (INFERENCE_TIME, STEP_TIME):
            timer = self._inference_times if column.metric == INFERENCE_TIME else self._step_times
            return _mean(1000 * np.array(timer(self.model(row, column), column)[WARM_UP:]))
        scores = self._scores(row, column)
        if column.against:
            return _mean(100 * np.subtract(scores["by_episode"], self._scores(column.against, column)["by_episode"]))
        if column.task is not None and column.task not in scores["tasks"]:
            return Estimate(math.nan, math.nan)  # no episode drew this task
        return Estimate(*(scores["overall"] if column.task is None else scores["tasks"][column.task])[column.metric])

    def episodes(self, column: Column, count: int) -> Iterable[tuple[Rows, Rows]]:
        return draw_episodes(self.test, Settings(ways=column.ways, shots=column.shots), count, self.protocol.seed)

    def score(self, method: Method, column: Column) -> dict[str, Any]:
        count = self.protocol.episodes
        shown = tqdm(self.episodes(column, count), total=count, unit="episode", leave=False, disable=not self.progress)
        result = score(method, shown)
        scores: dict[str, Any] = {"overall": result.overall, "tasks": result.tasks}
        if column.ways:
            episode, weight, correct = (result.rows[name] for name in ("episode", "weight", "correct"))
            scores["by_episode"] = (np.bincount(episode, weight * correct) / np.bincount(episode, weight)).tolist()
        return scores

    def model(self, row: Row, column: Column) -> Model:
        key = self._key(row, column)
        if self._last_model is None or self._last_model[0] != key:
            self._last_model = None  # wide models are too large to hold two
            folder = self.folder / f"{row.variant}-{key}" if row.is_built_in else None
            is_kept = folder is not None and (folder / CONFIG).exists()
            model = load(folder, device=self.device) if folder and is_kept else self._train(row, column, folder)
            if row.samples:
                model.prediction_samples = row.samples  # type: ignore[assignment]
            self._last_model = key, model
        return self._last_model[1]

    def _overrides(self, row: Row, column: Column) -> dict[str, Any]:
        overrides: dict[str, Any] = dict(zip(("z_samples", "w_samples"), row.samples or ()))
        if column.ways is None or self.protocol.each_column:
            return overrides | {"ways": column.ways, "shots": column.shots}
        return overrides if row.serves_any_ways else overrides | {"ways": column.ways}

    def _key(self, row: Row, column: Column, *more: Any) -> str:
        variant = row.variant if row.is_built_in else ["own", row.label]
        described = [self._identity, variant, row.options, self._overrides(row, column), *more]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]

    def _train(self, row: Row, column: Column, folder: Path | None) -> Model:
        overrides, seed = self._overrides(row, column), self.protocol.seed
        model = build(self.split, row.variant, options=row.options, ways=overrides.get("ways"), seed=seed)
        if self.protocol.budget != 1:
            overrides["steps"] = math.ceil(self.protocol.budget * model.settings.steps)
        overrides |= {"out": folder, "resume": folder is not None, "device": self.device, "progress": self.progress}
        try:
            return train(self.training, model, seed=seed, **overrides)
        except DivergedError:
            logger.warning("%s diverged in training; it is scored with its best weights from before that.", row.label)
            return model

    def _scores(self, row: Row, column: Column) -> dict[str, Any]:
        key = self._key(row, column, column.ways, column.shots, self.protocol.episodes)
        file = self.folder / f"scores-{key}.json"
        if key not in self._in_memory and file.exists():
            self._in_memory[key] = json.loads(file.read_bytes())
        if key not in self._in_memory:
            self._in_memory[key] = self.score(partial(Conditioned, self.model(row, column)), column)
            if row.is_built_in:
                with atomic_write(file) as target:
                    target.write(json.dumps(self._in_memory[key]).encode())
        return self._in_memory[key]

    def _inference_times(self, model: Model, column: Column) -> list[float]:
        def predict(episode: tuple[Rows, Rows]) -> None:
            context, target = episode
            Conditioned(model, *context).probabilities(target.x, target.task)

        return self._times(predict, self.episodes(column, min(self.protocol.episodes, TIMED_EPISODES) + WARM_UP))

    def _step_times(self, model: Model, column: Column) -> list[float]:
        model = copy.deepcopy(model).train()
        z_samples, w_samples = (model.record.training[name] for name in ("z_samples", "w_samples"))
        optimiser = FusedAdamW(model.parameters(), model.settings.learning_rate)
        svi = SVI(model.model, model.guide, optimiser, Trace_ELBO(z_samples, PLATES, vectorize_particles=True))
        stream = training_episodes(model, self.training, ways=column.ways, shots=column.shots)
        steps = min(self.protocol.episodes, TIMED_STEPS) + WARM_UP
        return self._times(lambda episode: svi.step(episode, w_samples), islice(stream, steps))

    def _times(self, work: Callable[[Any], Any], items: Iterable[Any]) -> list[float]:
        (now, _), seconds = self.clock, []
        for item in items:
            start = now()
            work(item)
            seconds.append(now() - start)
        return seconds


def _mean(values: np.ndarray) -> Estimate:
    return Estimate(float(values.mean()), float(1.96 * sem(values)))


@cache
def _source_digest() -> str:
    """Of the code that can change a score, so that a kept result never outlives an edit or an upgrade."""
    package = Path(__file__).parents[1]
    files = sorted(
        path for path in package.rglob("*.py") if path.parent.name not in ("cli", "reporting", "reproduction")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

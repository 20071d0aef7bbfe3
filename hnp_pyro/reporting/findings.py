"""Measuring everything that a report shows."""

import json
import math
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Model
from hnp_pyro.controls import controls
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.splits import split_pool
from hnp_pyro.errors import InputError
from hnp_pyro.evaluation import Estimate, Evaluation, Method, Trial, difference, plan_trial, reliability, score, table
from hnp_pyro.files import atomic_write, check_output
from hnp_pyro.reporting.borrowing import borrowing
from hnp_pyro.reporting.page import render
from hnp_pyro.storage import CONFIG

MODEL = "model"
BORROWING_EPISODES = 100


@dataclass(frozen=True)
class Report:
    model: Model
    trial: Trial
    methods: dict[str, Evaluation]  # the model first, then the controls
    tuned_on: str  # where the controls got their settings, in words
    borrowing: dict[str, dict[str, Estimate]]

    @property
    def best_control(self) -> str:
        return min(list(self.methods)[1:], key=lambda name: self.methods[name].overall["NLL"])

    @property
    def verdict(self) -> str:
        gap, margin = difference(self.methods[MODEL], self.methods[self.best_control])["NLL"]
        outcome = "beats" if gap < -margin else "loses to" if gap > margin else "is level with"
        return (
            f"On these {len(self.trial.pool):,} rows the model {outcome} the best control, {self.best_control}: "
            f"its NLL is {abs(gap):.3f} ± {margin:.3f} {'lower' if gap < 0 else 'higher'}."
        )

    def numbers(self) -> dict[str, Any]:
        """Plain lists, dicts, text and floats; None stands for a number that is not finite."""
        training = self.model.record.training
        methods = {
            name: {"overall": each.overall, "tasks": each.tasks, "reliability": reliability(each)}
            | ({} if name == MODEL else {"model_minus_this": difference(self.methods[MODEL], each)})
            for name, each in self.methods.items()
        }
        trial = self.trial
        episodes = {"count": len(trial), "ways": trial.settings.ways, "shots": trial.settings.shots, "seed": trial.seed}
        numbers = {"kind": self.model.spec.kind, "variant": self.model.record.variant, "episodes": episodes}
        numbers |= {"description": trial.description, "verdict": self.verdict, "best_control": self.best_control}
        numbers |= {"controls_tuned_on": self.tuned_on, "methods": methods, "borrowing": self.borrowing}
        return _plain(numbers | {"learning_curve": training.get("curve", []), "best_step": training.get("best_step")})

    def json(self) -> str:
        return json.dumps(self.numbers(), indent=2)

    def html(self) -> str:
        return render(self.numbers(), self.model, self.trial)

    def __str__(self) -> str:
        beside = table([(name, each.overall) for name, each in self.methods.items()])
        return f"{self.methods[MODEL]}\n\n{beside}\n{self.verdict}"


def report(
    model: Model,
    pool: Pool,
    html: str | Path | None = None,
    *,
    json: str | Path | None = None,
    ways: int | None = None,
    shots: int | None = None,
    episodes: int = 600,
    split: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Report:
    """Score the model and the controls on the episodes of `evaluate`, and write the page and the numbers if asked."""
    for path, suffixes in (html, (".html", ".htm")), (json, (".json",)):
        if path is not None and Path(path).suffix.lower() not in suffixes:
            raise InputError(f"{path} should end in {suffixes[0]}, so that no other kind of file is written over.")
    if json is not None and Path(json).name == CONFIG:
        raise InputError(f"{CONFIG} is the name of a saved model's own file: give the numbers another.")
    for path in filter(None, [html, json]):
        check_output(Path(path), overwrite)
    trial, ours = plan_trial(model, pool, ways, shots, episodes, split, seed), partial(Conditioned, model)
    shown = partial(tqdm, unit="episode", leave=False, disable=not progress, mininterval=0.5)
    methods = {MODEL: score(ours, shown(trial, MODEL), trial.description)}
    simple, tuned_on = _tuned_controls(pool, trial)
    methods |= {name: score(method, shown(trial, name)) for name, method in simple.items()}
    some = min(episodes, BORROWING_EPISODES) * (len(np.unique(trial.pool.task)) > 1)
    result = Report(model, trial, methods, tuned_on, borrowing(ours, shown(islice(trial, some), "borrowing", some)))
    for path, content in (html, result.html), (json, result.json):
        if path is not None:
            with atomic_write(path) as file:
                file.write(content().encode())
    return result


def _tuned_controls(pool: Pool, trial: Trial) -> tuple[dict[str, Method], str]:
    is_training_scored = trial.pool.split is not None and trial.pool.split[0] == "train"
    if len(trial.pool) < len(pool) and not is_training_scored:
        try:
            return controls(split_pool(pool).train, trial.settings), "the training rows"
        except InputError:  # there are none, or they are too few for episodes of this size
            pass
    return controls(trial.pool, trial.settings), "other episodes of the scored rows, which flatters them a little"


def _plain(value: Any) -> Any:
    if isinstance(value, Estimate):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value

"""What to label next.

A candidate is given each of its likely labels in turn, and every task is reconditioned on it. By the law of total
variance, the expected square of the change in the predictions is the variance that the label would remove. The gain
sums it over the candidates of all tasks: in regression in each task's standard units, for classes as a Brier score.

A batch is greedy: each pick joins the context with a likely label, and its near-duplicates wait until last.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Model
from hnp_pyro.data.scaling import InputScaler
from hnp_pyro.episode import Points
from hnp_pyro.errors import InputError
from hnp_pyro.labels.unlabelled import sample_rows
from hnp_pyro.model import HNP
from hnp_pyro.sliding import Sliding

LIKELY_CLASSES = 3
MOST_CANDIDATES, MOST_PICKS = 4096, 1000  # more candidates are sampled; more picks are refused
MOST_WITNESSES = 256  # a task's candidates at which the change is measured
VALUES_AT_ONCE = 2**22  # in a batch of reconditioned episodes


class Search(NamedTuple):
    """Distances are between scaled rows, as fractions of the typical one."""

    shortlist: int  # candidates that are tried for each pick
    reach: float  # within which the shortlist expects a label to help
    duplicate: float  # within which two rows are near-duplicates


SEARCHES = {"regression": Search(8, 0.3, 0.05), "classification": Search(16, 0.7, 0.4)}


class Suggestions(NamedTuple):
    rows: np.ndarray  # of the candidates, best first
    gain: np.ndarray  # the share of all the candidates' variance that each is expected to remove, after those before it


@torch.inference_mode()
def suggest(fitted: Conditioned, x: np.ndarray, task: np.ndarray, count: int) -> Suggestions:
    if not isinstance(count, int | np.integer) or not 1 <= count <= min(len(x), MOST_PICKS):
        raise InputError(
            f"Ask for a whole number of rows from 1 to {MOST_PICKS:,}, and no more than the {len(x):,} candidates, "
            f"not {count}."
        )
    kept = sample_rows(len(x), MOST_CANDIDATES)
    scenes = list(_scenes(fitted, x[kept], task[kept]))
    variance, picks = sum(float(scene.variance.sum()) for scene in scenes), []
    for _ in range(count):
        if not any(scene.is_open.any() for scene in scenes):
            for scene in scenes:
                scene.reopen()
        # No gain exceeds a scene's variance, so most scenes of a long series are never tried.
        while (scene := max(scenes, key=_Scene.promise)).best is None:
            scene.look_ahead()
        gain, place = scene.best
        picks.append((kept[int(scene.rows[place])], gain / max(variance, 1e-30)))
        for other in scenes:
            other.close_duplicates(scene.position[place], scene.name[place])
        scene.believe(place)
    return Suggestions(*map(np.array, zip(*picks)))


def _scenes(fitted: Conditioned, x: np.ndarray, task: np.ndarray) -> Iterator["_Scene"]:
    """One scene, or one for each window of a long series."""
    model, name = fitted.model, fitted._tensor(np.unique(task, return_inverse=True)[1])
    if isinstance(model, HNP):
        model = copy.copy(model)  # the same weights, predicting at the centre of z
        model.prediction_samples = 1, model.prediction_samples[1]
    if not isinstance(fitted, Sliding):
        context, inputs, rows = fitted.beside(x, task)
        yield _Scene(model, context, inputs, rows, name, _task_spreads(fitted, context))
        return
    position = model.scaler(fitted._tensor(x).double())
    for context, inputs, rows in fitted.windows_beside(x, task):
        yield _Scene(model, context, inputs, rows, name, model.scaler.usual(context.task[0]).scale, position)


def _task_spreads(fitted: Conditioned, context: Points) -> Tensor:
    """[M, O]: the standard units of each task's y, as the model is given it."""
    scaler, tokens = fitted.model.scaler, context.task[0]
    if not isinstance(scaler, InputScaler):
        return context.y.new_ones(len(tokens), 1)
    own = scaler.series_units(np.arange(len(tokens)), tokens, fitted.x, fitted.y, fitted._tensor(fitted.task))
    return scaler.usual(tokens).scale * own.scale


class _Scene:
    """A context and its candidates. Attributes with a row for each candidate leave out the padding."""

    best: tuple[float, int] | None  # the highest gain and its candidate, once `look_ahead` has found them

    def __init__(
        self,
        model: Model,
        context: Points,
        x: Tensor,
        rows: Tensor,
        name: Tensor,
        unit: Tensor,
        position: Tensor | None = None,
    ) -> None:
        self.unit = unit[:, None]
        self.model, self.context, self.x, self.mask, kind = model, context, x, rows >= 0, model.spec.kind
        self.rows, self.slot, self.inputs = rows[self.mask], self.mask.nonzero()[:, 0], x[0][self.mask]
        self.name, self.position = name[self.rows], self.inputs if position is None else position[self.rows]
        self.is_classes, self.is_left = kind == "classification", torch.ones_like(self.rows, dtype=torch.bool)
        # Scaled rows are unit vectors for classes, and have columns of unit variance in regression.
        typical = (2 * (1 if self.is_classes else x.shape[-1])) ** 0.5
        self.tries, reach, duplicate = SEARCHES[kind]
        self.duplicate = typical * duplicate
        self.likeness = (torch.cdist(self.inputs, self.inputs) / (typical * reach)).square_().neg_().exp_()
        if not self.is_classes:
            self.likeness *= self.slot[:, None] == self.slot
        self.reopen()
        self._predict()

    def promise(self) -> float:
        """The best gain, or until that is known a bound on it."""
        if not self.is_open.any():
            return -1.0
        return float(self.variance.sum()) if self.best is None else self.best[0]

    def look_ahead(self) -> None:
        places = self._shortlist()
        labels, chances = self._likely_labels(places)
        tried, labels = places.repeat_interleave(labels.shape[1]), labels.flatten(0, 1)
        columns = torch.from_numpy(sample_rows(self.x.shape[2], MOST_WITNESSES)).to(places.device)
        x, mean, counts = self.x[:, :, columns], self.mean[:, :, columns], self.mask.clone()
        counts[self.mask] = self.is_left
        variance = self.x.new_zeros(self.mask.shape).masked_scatter_(self.mask, self.variance)
        weight = counts[:, columns] * counts.sum(1, keepdim=True) / counts[:, columns].sum(1, keepdim=True).clamp_min(1)
        size = (self.context.mask.numel() + x[..., 0].numel()) * max(x.shape[-1], 256)
        changes = []
        for some in torch.arange(len(tried)).split(max(1, VALUES_AT_ONCE // size)):
            after = self.model.condition(self._with_rows(tried[some], labels[some]))(x.expand(len(some), -1, -1, -1))
            changes.append(((after.mean - mean) / self.unit).square().sum(-1).float())
        expected = (torch.cat(changes).unflatten(0, chances.shape) * chances[..., None, None]).sum(1)
        # An amortised model can overreact, but no label removes more variance than there is.
        gain, best = (expected.minimum(variance[:, columns]) * weight).sum((1, 2)).max(0)
        self.best = float(gain), int(places[best])

    def believe(self, place: int) -> None:
        places = self.rows.new_tensor([place])
        mean = self.mean[0][self.mask][places]
        if self.is_classes:
            label = functional.one_hot(mean.argmax(-1), mean.shape[-1])
        else:
            # Labels that all fell on the mean would pass for a smooth, noiseless function, so they alternate around it.
            label = mean + self.std[places] * (-1) ** int(self.is_left.sum())
        self.context, self.is_left[place], self.is_open[place] = _packed(self._with_rows(places, label)), False, False
        self._predict()

    def close_duplicates(self, position: Tensor, name: Tensor) -> None:
        """In regression, the same input in another task is another function's, and no duplicate."""
        is_near = torch.linalg.vector_norm(self.position - position, dim=-1) < self.duplicate
        self.is_open &= ~(is_near & ((self.name == name) | self.is_classes))
        if self.best is not None and not self.is_open[self.best[1]]:
            self.best = None

    def reopen(self) -> None:
        self.is_open, self.best = self.is_left.clone(), None

    def _predict(self) -> None:
        prediction = self.model.condition(replace(self.context))(self.x)
        self.mean, self.std, self.best = prediction.mean, prediction.stddev[0][self.mask], None
        self.variance = (self.std / self.unit[self.slot, 0]).square().sum(-1).float() * self.is_left

    def _shortlist(self) -> Tensor:
        """Uncertain rows amid other uncertain rows, each away from those listed before it."""
        need, is_open, places = self.variance.clone(), self.is_open.clone(), []
        for _ in range(min(self.tries, int(is_open.sum()))):
            places.append(((self.likeness @ need) * need.sqrt()).where(is_open, -1).argmax())
            need *= (1 - self.likeness[places[-1]]).clamp_min(0)
            is_open[places[-1]] = False
        return torch.stack(places)

    def _likely_labels(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Labels [places, labels, O] and their chances. A number lies one deviation either side of its mean."""
        mean, std = self.mean[0][self.mask][places], self.std[places]
        if not self.is_classes:
            return torch.stack([mean - std, mean + std], 1), self.variance.new_full((len(places), 2), 0.5)
        chances, classes = mean.topk(min(LIKELY_CLASSES, mean.shape[-1]))
        return functional.one_hot(classes, mean.shape[-1]), chances / chances.sum(-1, keepdim=True)

    def _with_rows(self, places: Tensor, labels: Tensor) -> Points:
        """A batch of episodes, each the context and one more row."""
        mask = functional.one_hot(self.slot[places], len(self.mask))[..., None]
        x, y = (mask[..., None] * part[:, None, None] for part in (self.inputs[places], labels.to(self.context.y)))
        parts = self.context.x, self.context.y, self.context.mask, self.context.task
        known_x, known_y, known_mask, task = (part.expand(len(places), *part.shape[1:]) for part in parts)
        return Points(known_x, known_y, known_mask, task).join(Points(x, y, mask.bool(), task))


def _packed(points: Points) -> Points:
    """With no more padding than the fullest task needs."""
    order = (~points.mask).byte().argsort(dim=-1, stable=True)[..., : int(points.mask.sum(-1).max())]
    x, y = (part.take_along_dim(order[..., None], 2) for part in (points.x, points.y))
    return Points(x, y, points.mask.gather(2, order), points.task)

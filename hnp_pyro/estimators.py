"""scikit-learn estimators. `fit` conditions a model on a few examples and takes no gradient step."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags

from hnp_pyro.arguments import as_seed, checks_positional_task
from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Kind, Model, Predictor
from hnp_pyro.data.arrays import as_matrix, as_names, as_vector, check_several_classes, is_fraction, to_numpy
from hnp_pyro.data.frames import FrameInputs, column_names, places_by_name
from hnp_pyro.data.pool import ONLY_TASK, Pool, as_targets
from hnp_pyro.data.tables import window_length
from hnp_pyro.errors import InputError
from hnp_pyro.labels.novelty import is_novel, novelty
from hnp_pyro.labels.suggestions import suggest
from hnp_pyro.labels.unlabelled import WithUnlabelled
from hnp_pyro.sliding import Sliding
from hnp_pyro.variants import untrained_prior


class Band(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray


class _Estimator(BaseEstimator):
    _kind: Kind
    # With scikit-learn's metadata routing on, a Pipeline or a search passes `task` on without being asked.
    __metadata_request__fit = {"task": True}
    __metadata_request__predict = {"task": True}
    __metadata_request__score = {"task": True}

    def __init__(self, model: Model | None = None, *, task_column: str | int | None = None) -> None:
        self.model, self.task_column = model, task_column

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.target_tags.multi_output = self._kind == "regression"
        return tags

    def _context(self, X: Any, task: Any, has_window: bool = False) -> tuple[FrameInputs, np.ndarray, np.ndarray]:
        model = self.model
        if model is not None and not isinstance(model, Model):
            raise InputError(f"model must come from hnp_pyro.load or hnp_pyro.train, not be a {type(model).__name__}.")
        if model is not None and model.spec.kind != self._kind:
            raise InputError(f"This model was trained for {model.spec.kind}, not {self._kind}.")
        inputs, x = FrameInputs.fit(X, model, self.task_column, has_window)
        known = () if model is None else model.spec.tasks
        if (task := inputs.tasks(X, task, known)) is None:
            task = known[0] if len(known) == 1 else ONLY_TASK
        return inputs, x, as_names(task, len(x), "task")

    def _keep(self, inputs: FrameInputs, conditioned: Conditioned) -> None:
        self._inputs, self.conditioned_, self.n_features_in_ = inputs, conditioned, len(inputs.feature_names)
        self._labelled = conditioned  # without any unlabelled rows

    @checks_positional_task
    def suggest(self, X: Any, task: Any = None, n: int = 1, return_gain: bool = False) -> Any:
        """The places in X of the n rows to label next, best first.

        A row's gain is the share of the uncertainty at all of X, in all tasks, that its label is expected to remove.
        """
        x, names = self._queries(X, task)
        rows, gain = suggest(self._labelled, x, names, int(n))
        return (rows, gain) if return_gain else rows

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self._inputs.is_named:
            raise AttributeError("The inputs had no column names.")
        return np.array(self._inputs.feature_names, object)

    def _queries(self, X: Any, task: Any, keyword: str = "task") -> tuple[np.ndarray, np.ndarray]:
        if not hasattr(self, "conditioned_"):
            raise NotFittedError(f"Call fit on this {type(self).__name__} with a few labelled rows first.")
        x, names = self._inputs.matrix(X), self.conditioned_.names
        task = self._inputs.tasks(X, task, [*names, *self.conditioned_.model.spec.tasks])
        if task is None and len(names) > 1:
            raise InputError(
                f"The context has {len(names)} tasks: pass {keyword}= to say which one each row belongs to."
            )
        return x, as_names(names[0] if task is None else task, len(x), keyword)


class HNPClassifier(ClassifierMixin, _Estimator):
    """Few-shot classification for related tasks. With no model it uses the untrained prior."""

    _kind = "classification"
    __metadata_request__predict_proba = {"task": True}

    @checks_positional_task
    def fit(self, X: Any, y: Any, task: Any = None, unlabeled: Any = None, unlabeled_task: Any = None) -> Self:
        """`unlabeled` rows join the context with latent labels. They may be the queries, and be of other classes."""
        if unlabeled is None and unlabeled_task is not None:
            raise InputError("unlabeled_task names the tasks of the unlabeled rows: pass those too, or leave it out.")
        inputs, x, names = self._context(X, task)
        try:
            classes, codes = np.unique(as_vector(y, len(x), "y"), return_inverse=True)
        except TypeError as error:
            raise InputError("The labels mix text and numbers: make them all one or the other.") from error
        if fractions := list(filter(is_fraction, classes)):
            raise InputError(
                f"y holds continuous amounts such as {fractions[0]:g}: use HNPRegressor, or give the classes as text."
            )
        check_several_classes(classes)
        model = untrained_prior(Pool(x, label=codes, task=names)) if self.model is None else self.model
        self._keep(inputs, Conditioned(model, x, codes, names))
        self.classes_ = classes
        if unlabeled is not None and np.shape(unlabeled)[:1] != (0,):
            self.conditioned_ = WithUnlabelled(
                self._labelled, *self._queries(unlabeled, unlabeled_task, "unlabeled_task")
            )
        return self

    @checks_positional_task
    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
        x, names = self._queries(X, task)
        return self.conditioned_.probabilities(x, names)

    @checks_positional_task
    def predict(self, X: Any, task: Any = None, abstain: float | None = None) -> np.ndarray:
        """With `abstain`, such as 0.05, the most novel rows get None: about that share of the known classes' rows."""
        best = self.predict_proba(X, task).argmax(1)
        labels = self.classes_[best]
        return labels if abstain is None else np.where(self.is_novel(X, task, abstain), np.array(None), labels)

    @checks_positional_task
    def novelty(self, X: Any, task: Any = None) -> np.ndarray:
        """[rows]: from about 0 to about 1, higher where a row is less like any class of the labelled rows."""
        x, names = self._queries(X, task)
        return novelty(self._labelled, x, names)

    @checks_positional_task
    def is_novel(self, X: Any, task: Any = None, rate: float = 0.05) -> np.ndarray:
        """[rows]: true for "none of these", at a threshold that `rate` of the known classes' rows pass by mistake."""
        x, names = self._queries(X, task)
        return is_novel(self._labelled, x, names, rate)

    def score(self, X: Any, y: Any, sample_weight: Any = None, task: Any = None) -> float:
        predicted = self.predict(X, task=task)
        return accuracy_score(as_vector(y, len(predicted), "y"), predicted, sample_weight=_weights(sample_weight))


class HNPRegressor(RegressorMixin, _Estimator):
    """Few-shot regression for related tasks. With no model it uses the shipped pretrained weights.

    Results have a column axis if the y given to `fit` had one. A model trained with a window slides it along the
    first input; `window`, such as "24h" along dates, does the same with no model.
    """

    _kind = "regression"

    def __init__(self, model: Model | None = None, window: Any = None, *, task_column: str | int | None = None) -> None:
        self.model, self.window, self.task_column = model, window, task_column

    @checks_positional_task
    def fit(self, X: Any, y: Any, task: Any = None) -> Self:
        inputs, x, names = self._context(X, task, has_window=self.window is not None)
        targets, model = as_targets(y, len(x)), self.model
        if model is None:
            window = None if self.window is None else window_length(self.window, inputs.starts_with_time)
            model = untrained_prior(Pool(x, y=targets, task=names, window=window))
        elif self.window is not None:
            raise InputError("A trained model keeps its own window: leave out window=.")
        # The model gets the target columns in its own order, and the user gets them back in theirs.
        order = places_by_name(y, inputs.reader.columns.y) or list(range(targets.shape[1]))
        self._keep(inputs, (Sliding if model.scaler.window else Conditioned)(model, x, targets[:, order], names))
        self._columns = np.argsort(order) if to_numpy(y).ndim == 2 else 0
        self._target_order, self._target_names = order, column_names(y) or inputs.reader.columns.y
        return self

    @checks_positional_task
    def predict(self, X: Any, task: Any = None, return_std: bool = False) -> Any:
        """The mean and, if asked, the standard deviation of a new observation."""
        x, names = self._queries(X, task)
        mean, std = (moment[:, self._columns] for moment in self.conditioned_.moments(x, names))
        return (mean, std) if return_std else mean

    @checks_positional_task
    def predict_band(self, X: Any, task: Any = None, level: float = 0.95) -> Band:
        """The mean, the standard deviation and a central interval, in one pass."""
        if not 0 < level < 1:
            raise InputError(f"The interval's level must lie strictly between 0 and 1, like 0.95, not {level}.")

        def summary(predict: Predictor, x: torch.Tensor, rows: torch.Tensor, units: Any) -> torch.Tensor:
            prediction, offset, scale = predict(x), units.offset[:, None], units.scale[:, None]
            low, high = offset + scale * prediction.quantiles([(1 - level) / 2, (1 + level) / 2])
            return torch.stack([offset + scale * prediction.mean, scale * prediction.stddev, low, high], -1)[0]

        x, names = self._queries(X, task)
        return Band(*np.moveaxis(self.conditioned_.summarise(x, names, summary)[:, self._columns], -1, 0))

    @checks_positional_task
    def predict_quantiles(self, X: Any, task: Any = None, quantiles: Sequence[float] = (0.025, 0.975)) -> np.ndarray:
        """[rows, (columns,) quantiles]"""
        levels = to_numpy(quantiles).astype(float).ravel().tolist()
        if not all(0 < level < 1 for level in levels):
            raise InputError(f"Quantiles must lie strictly between 0 and 1, not {levels}.")
        x, names = self._queries(X, task)
        return self.conditioned_.quantiles(x, names, levels)[:, self._columns]

    @checks_positional_task
    def sample_y(self, X: Any, task: Any = None, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """[rows, (columns,) n_samples] functions without observation noise, each coherent within a task."""
        if n_samples < 1:
            raise InputError(f"n_samples must be at least 1, not {n_samples}.")
        x, names = self._queries(X, task)
        return self.conditioned_.functions(x, names, int(n_samples), as_seed(random_state))[:, self._columns]

    def log_density(self, X: Any, y: Any, task: Any = None) -> np.ndarray:
        """[rows]: of each row's targets, all columns together, in y's own units."""
        x, names = self._queries(X, task)
        return self.conditioned_.log_density(x, names, self._targets(y, len(x))[:, self._target_order])

    def score(self, X: Any, y: Any, sample_weight: Any = None, task: Any = None) -> float:
        predicted = self.predict(X, task=task)
        return r2_score(self._targets(y, len(predicted)), predicted, sample_weight=_weights(sample_weight))

    def _targets(self, y: Any, rows: int) -> np.ndarray:
        """With the columns in the order that `fit` was given."""
        targets = as_targets(y, rows)
        if targets.shape[1] != len(self._target_order):
            raise InputError(f"y has {targets.shape[1]} columns, but fit was given {len(self._target_order)}.")
        return targets[:, places_by_name(y, self._target_names) or slice(None)]


def _weights(sample_weight: Any) -> np.ndarray | None:
    return None if sample_weight is None else as_matrix(sample_weight, "sample_weight")[:, 0]

"""scikit-learn estimators. `fit` conditions a model on a few examples and takes no gradient step."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Kind, Model
from hnp_pyro.data.arrays import as_matrix, as_names, as_vector, to_numpy
from hnp_pyro.data.pool import ONLY_TASK, Pool, as_targets
from hnp_pyro.errors import InputError
from hnp_pyro.variants import untrained_prior


class _Estimator(BaseEstimator):
    _kind: Kind

    def __init__(self, model: Model | None = None) -> None:
        self.model = model

    def _condition(self, x: np.ndarray, y: np.ndarray, task: Any) -> None:
        if len(x) == 0:
            raise InputError("fit needs at least one labelled row.")
        model = self.model
        if model is not None and not isinstance(model, Model):
            raise InputError(f"model must come from hnp_pyro.load or hnp_pyro.train, not be a {type(model).__name__}.")
        if model is not None and model.spec.kind != self._kind:
            raise InputError(f"This model was trained for {model.spec.kind}, not {self._kind}.")
        if task is None:
            task = model.spec.tasks[0] if model is not None and len(model.spec.tasks) == 1 else ONLY_TASK
        names = as_names(task, len(x), "task")
        if model is None:
            is_labels = self._kind == "classification"
            model = untrained_prior(Pool(x, label=y, task=names) if is_labels else Pool(x, y=y, task=names))
        self.conditioned_ = Conditioned(model, x, y, names)
        self.n_features_in_ = x.shape[1]

    def _queries(self, X: Any, task: Any) -> tuple[np.ndarray, np.ndarray]:
        if not hasattr(self, "conditioned_"):
            raise NotFittedError(f"Call fit on this {type(self).__name__} with a few labelled rows first.")
        x, names = as_matrix(X, "X"), self.conditioned_.names
        if task is None and len(names) > 1:
            raise InputError(f"The context has {len(names)} tasks: pass task= to say which one each row belongs to.")
        return x, as_names(names[0] if task is None else task, len(x), "task")


class HNPClassifier(ClassifierMixin, _Estimator):
    """Few-shot classification for related tasks. With no model it uses the untrained prior."""

    _kind = "classification"

    def fit(self, X: Any, y: Any, task: Any = None) -> Self:
        x = as_matrix(X, "X")
        try:
            classes, codes = np.unique(as_vector(y, len(x), "y"), return_inverse=True)
        except TypeError as error:
            raise InputError("The labels mix text and numbers: make them all one or the other.") from error
        if len(classes) == 1:
            raise InputError(f"Every row has the label {str(classes[0])!r}: classification needs two classes or more.")
        self._condition(x, codes, task)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
        x, names = self._queries(X, task)
        return self.conditioned_.probabilities(x, names)

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        best = self.predict_proba(X, task).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None, task: Any = None) -> float:
        return accuracy_score(to_numpy(y), self.predict(X, task), sample_weight=sample_weight)


class HNPRegressor(RegressorMixin, _Estimator):
    """Few-shot regression for related tasks. With no model it uses the untrained prior.

    Results have a column axis if the y given to `fit` had one.
    """

    _kind = "regression"

    def fit(self, X: Any, y: Any, task: Any = None) -> Self:
        x = as_matrix(X, "X")
        self._condition(x, as_targets(y, len(x)), task)
        self._columns = slice(None) if to_numpy(y).ndim == 2 else 0
        return self

    def predict(self, X: Any, task: Any = None, return_std: bool = False) -> Any:
        """The mean and, if asked, the standard deviation of a new observation."""
        x, names = self._queries(X, task)
        mean, std = (moment[:, self._columns] for moment in self.conditioned_.moments(x, names))
        return (mean, std) if return_std else mean

    def predict_quantiles(self, X: Any, task: Any = None, quantiles: Sequence[float] = (0.025, 0.975)) -> np.ndarray:
        """[rows, (columns,) quantiles]"""
        if not all(0 < level < 1 for level in quantiles):
            raise InputError(f"Quantiles must lie strictly between 0 and 1, not {list(quantiles)}.")
        x, names = self._queries(X, task)
        return self.conditioned_.quantiles(x, names, list(quantiles))[:, self._columns]

    def sample_y(self, X: Any, task: Any = None, n_samples: int = 1, random_state: int = 0) -> np.ndarray:
        """[rows, (columns,) n_samples] functions without observation noise, each coherent within a task."""
        x, names = self._queries(X, task)
        return self.conditioned_.functions(x, names, n_samples, random_state)[:, self._columns]

    def score(self, X: Any, y: Any, sample_weight: Any = None, task: Any = None) -> float:
        return r2_score(to_numpy(y), self.predict(X, task), sample_weight=sample_weight)

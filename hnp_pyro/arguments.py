"""The estimators' arguments that are easily mistaken: a task given by position, and a random state."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.utils import check_random_state

from hnp_pyro.data.arrays import as_names, is_fraction, to_numpy
from hnp_pyro.errors import InputError

Method = TypeVar("Method", bound=Callable[..., Any])


def checks_positional_task(method: Method) -> Method:
    """In `predict(X, True)` or `sample_y(X, 5)`, a value meant for another parameter must not name a new task."""
    place = list(signature(method).parameters).index("task") - 1

    @wraps(method)
    def checked(estimator: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > place and _looks_like_a_setting(task := to_numpy(arguments[place])):
            known = estimator.conditioned_.names if hasattr(estimator, "conditioned_") else []
            names = as_names(task.ravel(), task.size, "task")
            if unknown := np.setdiff1d(names, [] if method.__name__ == "fit" else known).tolist():
                raise InputError(
                    f"{method.__name__} got {unknown[0]} in the place of the task, and knows no such task: pass the "
                    "argument by name, as task= if it is one."
                )
        return method(estimator, *arguments, **keywords)

    return cast(Method, checked)


def _looks_like_a_setting(task: np.ndarray) -> bool:
    """One number or truth value, or fractions, such as quantiles or weights."""
    return task.dtype.kind in "fiub" and (task.ndim == 0 or any(map(is_fraction, np.unique(task))))


def as_seed(random_state: Any) -> int:
    """From whatever scikit-learn takes, or a NumPy generator."""
    if isinstance(random_state, Integral):
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31 - 1))
    return int(check_random_state(random_state).randint(2**31 - 1))

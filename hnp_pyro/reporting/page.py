"""The report as one HTML page. Users' names go through the template's escaping, and never into a picture."""

import base64
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Model
from hnp_pyro.evaluation import Rows, Trial
from hnp_pyro.plots import draw_band, draw_learning_curve, draw_reliability

MOST_TASKS, MOST_LENDERS = 40, 12  # shown on the page; the JSON has them all
SAMPLE_TASKS, SAMPLE_ROWS = 6, 12
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "date.converter": "concise",
    "svg.hashsalt": "hnp",
}


def render(numbers: dict[str, Any], model: Model, trial: Trial) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["estimate"] = _estimate
    is_regression, curve = model.spec.kind == "regression", numbers["learning_curve"]
    curves = {name: method["reliability"] for name, method in numbers["methods"].items()}
    context, target = next(iter(trial))
    fitted = Conditioned(model, *context)
    columns = trial.pool.source.get("columns", {})
    is_dated, is_windowed = bool(columns.get("times")), trial.pool.window is not None
    losses = {"val_nll": "Validation NLL", "loss": "Training loss"}
    return environment.get_template("page.html").render(
        **numbers,
        backbone=model.record.source.get("backbone"),
        columns=columns,
        most_tasks=MOST_TASKS,
        lenders=sorted(sorted(numbers["borrowing"], key=lambda task: -len(numbers["borrowing"][task]))[:MOST_LENDERS]),
        reliability=_picture(
            partial(draw_reliability, curves=curves, what="coverage" if is_regression else "confidence"), 4.6, 3.9
        ),
        learning={
            title: _picture(partial(draw_learning_curve, curve=curve, key=key, kept_step=numbers["best_step"]))
            for key, title in losses.items()
            if sum(point[key] is not None for point in curve) > 1
        },
        panels=_panels(fitted, context, target, is_dated, is_windowed) if is_regression else {},
        is_curve=context.x.shape[1] == 1,
        guesses=[] if is_regression else _guesses(fitted, target, trial.first_classes()),
    )


def _estimate(estimate: dict[str, float | None] | None) -> str:
    """To three places, or one for large numbers, or as many as a small number in the user's units needs."""
    value, half_width = (estimate or {}).get("value"), (estimate or {}).get("half_width")
    if value is None:
        return "–"
    size = max(abs(value), half_width or 0)
    style = ".1f" if size >= 30 else ".3f" if size >= 0.002 or size == 0 else ".1e"
    return f"{value:{style}}" + ("" if half_width is None else f" ± {half_width:{style}}")


def _picture(draw: Callable[[Axes], None], width: float = 4.4, height: float = 2.6) -> str:
    with matplotlib.rc_context(STYLE):
        figure, file = Figure((width, height), layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _panels(fitted: Conditioned, context: Rows, target: Rows, is_dated: bool, is_windowed: bool) -> dict[str, str]:
    draw: Callable[..., None] = (
        partial(_draw_function, is_dated, is_windowed) if context.x.shape[1] == 1 else _draw_against_truth
    )
    return {
        name: _picture(partial(draw, fitted, context.where(context.task == name), target.where(target.task == name)))
        for name in np.unique(target.task)[:SAMPLE_TASKS].tolist()
    }


def _band(fitted: Conditioned, x: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first column's mean and 95% interval."""
    low, high = fitted.quantiles(x, task, [0.025, 0.975])[:, 0].T
    return fitted.moments(x, task)[0][:, 0], low, high


def _draw_function(
    is_dated: bool, is_windowed: bool, fitted: Conditioned, context: Rows, target: Rows, axes: Axes
) -> None:
    def shown(x: np.ndarray) -> np.ndarray:
        """A pool holds dates as seconds."""
        return x if not is_dated else x / 3600 if is_windowed else (1000 * x).astype("datetime64[ms]")

    seen = np.concatenate([context.x, target.x]).astype(np.float64)
    grid = np.linspace(seen.min(), seen.max(), 150)
    draw_band(axes, shown(grid), *_band(fitted, grid[:, None], np.full(len(grid), target.task[0])), "C0")
    axes.plot(shown(target.x[:, 0]), target.y[:, 0], "x", color="C1", markersize=5)
    axes.plot(shown(context.x[:, 0]), context.y[:, 0], "o", color="black", markersize=5)
    if is_windowed:
        axes.set_xlabel(f"{'hours' if is_dated else 'time'} into the window")


def _draw_against_truth(fitted: Conditioned, context: Rows, target: Rows, axes: Axes) -> None:
    (mean, low, high), truth = _band(fitted, target.x, target.task), target.y[:, 0]
    axes.plot(*2 * [[truth.min(), truth.max()]], color="0.7", linestyle=":")
    axes.vlines(truth, low, high, alpha=0.35)
    axes.plot(truth, mean, "o", markersize=4)
    axes.set(xlabel="true", ylabel="predicted")


def _guesses(fitted: Conditioned, target: Rows, classes: np.ndarray) -> list[dict[str, Any]]:
    """Evenly spaced queries, so that they are no better or worse than the rest."""
    some = target.where(np.unique(np.linspace(0, len(target.y) - 1, SAMPLE_ROWS).round().astype(int)))
    return [
        {"task": task, "truth": classes[y], "top": [(classes[each], probs[each]) for each in np.argsort(-probs)[:2]]}
        for task, y, probs in zip(some.task, some.y, fitted.probabilities(some.x, some.task))
    ]

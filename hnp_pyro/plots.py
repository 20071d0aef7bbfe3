"""Pictures of predictions, of their calibration and of training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes


def draw_band(axes: Axes, x: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str) -> None:
    order = np.argsort(x)
    axes.fill_between(x[order], low[order], high[order], color=colour, alpha=0.2, linewidth=0)
    axes.plot(x[order], mean[order], color=colour, linewidth=1.8)


def draw_reliability(axes: Axes, curves: Mapping[str, Sequence[Mapping[str, float]]], what: str) -> None:
    """A line for each method from `evaluation.reliability`, the first on top. Almost empty bins are left out."""
    axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    for place, (name, curve) in enumerate(curves.items()):
        points = [(point["stated"], point["observed"]) for point in curve if point["share"] >= 0.005]
        width = 1 if place else 2.2
        axes.plot(*zip(*points), "o-", linewidth=width, markersize=2.2 * width, label=name, zorder=9 - place)
    axes.set(xlabel=f"stated {what}", ylabel="share that came true", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.legend(frameon=False, loc="lower right")


def draw_learning_curve(axes: Axes, curve: Sequence[Mapping[str, Any]], key: str, kept_step: int) -> None:
    """One value of `Record.training["curve"]`, without the points at which it had overflowed."""
    points = [(point["step"], point[key]) for point in curve if point[key] is not None and abs(point[key]) < 1e29]
    axes.plot(*np.reshape(points, (-1, 2)).T, "o-", markersize=4)
    axes.axvline(kept_step, color="0.6", linestyle=":")
    axes.set_xlabel("step")

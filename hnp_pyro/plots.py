"""Pictures of predictions."""

import numpy as np
from matplotlib.axes import Axes


def draw_band(axes: Axes, x: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str) -> None:
    order = np.argsort(x)
    axes.fill_between(x[order], low[order], high[order], color=colour, alpha=0.2, linewidth=0)
    axes.plot(x[order], mean[order], color=colour, linewidth=1.8)

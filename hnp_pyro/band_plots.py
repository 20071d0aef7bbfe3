"""The picture of `hnp predict --plot`: a band for each task, with the context on it."""

from itertools import product
from pathlib import Path

import numpy as np
from matplotlib import dates, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hnp_pyro.data.columns import Columns
from hnp_pyro.estimators import HNPRegressor
from hnp_pyro.evaluation import Rows
from hnp_pyro.files import atomic_write
from hnp_pyro.plots import draw_band

MAX_PANELS, GRID, WINDOWS_SHOWN, MAX_MARKS = 12, 400, 5, 300


@rc_context({"text.parse_math": False, "svg.fonttype": "none"})  # names stay text, in any script
def save_bands(
    path: str | Path,
    regressor: HNPRegressor,
    columns: Columns,
    context: Rows,
    x: np.ndarray,
    task: np.ndarray,
    level: float,
) -> None:
    """Along the input if there is only one. With several, the queries are ranked by their predicted mean."""
    panels = list(product(np.unique(task), range(len(columns.y))))
    figure = Figure((11, 0.7 + 2.2 * min(len(panels), MAX_PANELS)), layout="constrained")
    for place, (name, output) in enumerate(panels[:MAX_PANELS]):
        axes, colour = figure.add_subplot(min(len(panels), MAX_PANELS), 1, place + 1), f"C{place % 10}"
        own, asked = Rows(*(part[context.task == name] for part in context)), x[task == name]
        if x.shape[1] == 1:
            low, high, remark = _stretch(context.x[:, 0], asked[:, 0], regressor.conditioned_.model.scaler.window)
            grid = np.linspace(low, high, GRID)
            band = regressor.predict_band(grid, name, level)
            along = (lambda seconds: (1e3 * seconds).astype("datetime64[ms]")) if columns.times else np.asarray
            draw_band(axes, along(grid), band.mean[:, output], band.low[:, output], band.high[:, output], colour)
            is_shown = (low <= own.x[:, 0]) & (own.x[:, 0] <= high)
            axes.plot(along(own.x[is_shown, 0]), own.y[is_shown, output], "k.", markersize=4)
            _mark_queries(axes, along(asked[(low <= asked) & (asked <= high)]), colour)
            if columns.times:
                axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
        else:
            band, remark = regressor.predict_band(asked[:: 1 + len(asked) // MAX_MARKS], name, level), ""
            order = np.argsort(band.mean[:, output])
            axes.vlines(range(len(order)), band.low[order, output], band.high[order, output], colour, alpha=0.4)
            axes.plot(band.mean[order, output], ".", color=colour)
        axes.set_title(f"{name}{remark}".lstrip(": "), loc="left", fontsize=10)
        axes.set_ylabel(columns.y[output])
    axes.set_xlabel(columns.x[0] if x.shape[1] == 1 else "queries, ranked by predicted mean")
    key = "; dots are the context, ticks the queries" * (x.shape[1] == 1)
    left_out = f" (the first {MAX_PANELS} of {len(panels)} panels)" * (len(panels) > MAX_PANELS)
    figure.suptitle(f"Mean and {100 * level:g}% interval{key}{left_out}", fontsize=11)
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)


def _stretch(known: np.ndarray, asked: np.ndarray, window: float | None) -> tuple[float, float, str]:
    """Everything, or of a series too long to read, a few windows at the longest run of queries."""
    low, high = min(known.min(), asked.min()), max(known.max(), asked.max())
    if window is None or high - low <= WINDOWS_SHOWN * window:
        return low, high, ""
    times = np.sort(asked)
    run = max(np.split(times, np.flatnonzero(np.diff(times) > window / 4) + 1), key=len)
    margin = max(WINDOWS_SHOWN * window - np.ptp(run), 2 * window) / 2
    low = max(low, run[0] - margin)
    high = min(high, low + WINDOWS_SHOWN * window)
    return low, high, f": {((low <= times) & (times <= high)).sum():,} of {len(times):,} queries, at their longest run"


def _mark_queries(axes: Axes, x: np.ndarray, colour: str) -> None:
    axes.plot(x, np.full(len(x), 0.02), "|", color=colour, markersize=5, transform=axes.get_xaxis_transform())

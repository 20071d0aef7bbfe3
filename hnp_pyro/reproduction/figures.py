"""Figures 4 and 5."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from hnp_pyro.data.synthetic import INTERVALS, GaussianProcess
from hnp_pyro.evaluation import Estimate, Method
from hnp_pyro.plots import draw_band
from hnp_pyro.reproduction.experiments import REGRESSION_SHOTS, SAMPLE_COUNTS, samples_row

POINTS = 100  # drawn for each task


def figure4(methods: Mapping[str, Method], seed: int) -> Figure:
    """A panel for each method, all given the same context from a function that none was trained on."""
    rng, task = np.random.default_rng([seed, 4]), np.repeat(list(INTERVALS), POINTS)
    x = np.linspace(-4, 4, len(task), endpoint=False)
    y = GaussianProcess().sample(x, rng)
    known = np.concatenate([start + rng.choice(POINTS, REGRESSION_SHOTS, False) for start in range(0, len(x), POINTS)])
    lines = math.ceil(len(methods) / 2)
    figure = Figure(figsize=(11, 0.6 + 2 * lines), layout="constrained")
    for place, (label, method) in enumerate(methods.items(), 1):
        axes = figure.add_subplot(lines, 2, place, xlim=(-4, 4), ylim=(y.min() - 2, y.max() + 2))
        mean, std = (
            each[:, 0] for each in method(x[known, None], y[known, None], task[known]).moments(x[:, None], task)
        )
        for index, name in enumerate(INTERVALS):
            own = task == name
            draw_band(axes, x[own], mean[own], (mean - 3 * std)[own], (mean + 3 * std)[own], f"C{index}")
        axes.plot(x, y, "k--", linewidth=1)
        axes.scatter(x[known], y[known], s=14, color="black", zorder=4)
        axes.set_title(label, parse_math=False)
    figure.supxlabel("Dashed: the truth. Dots: the context. Each task's colour: its mean and 3σ band.", fontsize=10)
    return figure


def figure5(cells: Mapping[str, Mapping[str, Estimate]]) -> Figure:
    """Each column against Nz and against Nw. A row outside both sweeps is a level line."""
    sweeps = {
        "Nz, with Nw = 10": {count: samples_row(count, 10).label for count in SAMPLE_COUNTS},
        "Nw, with Nz = 5": {count: samples_row(5, count).label for count in SAMPLE_COUNTS},
    }
    swept = {label for labels in sweeps.values() for label in labels.values()}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2), next(iter(cells.values()))):
        for name, labels in sweeps.items():
            if points := [(count, *cells[label][column]) for count, label in labels.items() if label in cells]:
                axes.errorbar(*np.transpose(points), marker="o", capsize=3, label=name)
        for place, label in enumerate((label for label in cells if label not in swept), 2):
            axes.axhline(cells[label][column].value, color=f"C{place}", linestyle="--", label=label)
        axes.set(xlabel="samples", ylabel=column, xticks=SAMPLE_COUNTS)
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    return figure

"""Train on the paper's four-interval GP benchmark and draw its Figure 4."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

import hnp_pyro
from hnp_pyro.data.synthetic import INTERVALS, GaussianProcess, gp_pool
from hnp_pyro.plots import draw_band

GP, SHOTS = GaussianProcess(), 5


def held_out_nll(model: hnp_pyro.Model, episodes: int = 50) -> tuple[float, float]:
    """Per target point, for the model and for the exact GP, on functions that training never saw."""
    pool, ours, exact = gp_pool(episodes, seed=1), [], []
    is_context = np.arange(80) % 20 < SHOTS
    for rows in np.arange(len(pool)).reshape(episodes, -1):
        context, target = pool.take(rows[is_context]), pool.take(rows[~is_context])
        regressor = hnp_pyro.HNPRegressor(model).fit(context.x, context.y, task=context.task)
        ours.append(norm.logpdf(target.y, *regressor.predict(target.x, task=target.task, return_std=True)))
        exact.append(norm.logpdf(target.y[:, 0], *GP.predict(context.x[:, 0], context.y[:, 0], target.x[:, 0])))
    return -float(np.mean(ours)), -float(np.mean(exact))


def draw_figure(model: hnp_pyro.Model, rng: np.random.Generator) -> Figure:
    x, task = np.linspace(-4, 4, 400, endpoint=False), np.repeat(list(INTERVALS), 100)
    y = GP.sample(x, rng)
    context = np.concatenate([start + rng.choice(100, SHOTS, replace=False) for start in range(0, 400, 100)])
    regressor = hnp_pyro.HNPRegressor(model).fit(x[context], y[context], task=task[context])
    functions = regressor.sample_y(x, task=task, n_samples=3)
    panels = {
        f"HNP ({model.record.variant}): mean, 3σ band and three sampled functions": regressor.predict(x, task, True),
        "The exact Gaussian process": GP.predict(x[context], y[context], x),
    }

    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (title, (mean, std)) in zip(figure.subplots(2, sharex=True, sharey=True), panels.items()):
        axes.plot(x, y, "k--", linewidth=1.2, zorder=3, label="truth")
        for index, name in enumerate(INTERVALS):
            own, known, colour = task == name, context[task[context] == name], f"C{index}"
            draw_band(axes, x[own], mean[own], (mean - 3 * std)[own], (mean + 3 * std)[own], colour)
            axes.scatter(x[known], y[known], color=colour, edgecolor="black", zorder=4, label=f"task {name}")
            if title.startswith("HNP"):
                axes.plot(x[own], functions[own], color=colour, linewidth=0.6)
        axes.set(title=title, ylabel="y", xlim=(-4, 4))
    axes.set_xlabel("x")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="gp_regression.png", metavar="FILE.png")
    parser.add_argument("--variant", choices=["default", "paper"], default="default")
    parser.add_argument("--steps", type=int, help="default: what fits in under a minute on two cores")
    args = parser.parse_args()

    steps = args.steps or {"default": 200, "paper": 1500}[args.variant]
    model = hnp_pyro.train(gp_pool(4000), args.variant, steps=steps, shots=SHOTS)
    print("NLL per point: HNP {:.2f}, exact GP {:.2f}".format(*held_out_nll(model)))
    draw_figure(model, np.random.default_rng(2)).savefig(args.out, dpi=110)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()

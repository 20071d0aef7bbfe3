"""Spend twelve measurements on three related sensors, where the model asks for them and at random."""

import numpy as np

import hnp_pyro

x, sensor = np.tile(np.linspace(0, 10, 40), 3), np.repeat(["roof", "wall", "cellar"], 40)
truth = np.sin(x) * np.repeat([1.0, 0.8, 0.6], 40)


def fitted(rows):
    return hnp_pyro.HNPRegressor().fit(x[rows], truth[rows], task=sensor[rows])  # the untrained prior


def error(rows):
    return np.mean((fitted(rows).predict(x, sensor) - truth) ** 2) ** 0.5


start = chosen = [5, 60, 115]
for _ in range(3):
    left = np.delete(np.arange(len(x)), chosen)
    batch = left[fitted(chosen).suggest(x[left], sensor[left], n=3)]
    chosen = [*chosen, *batch]
    print("Measure", ", ".join(f"{sensor[row]} at {x[row]:.1f}" for row in batch), f"-> RMSE {error(chosen):.3f}")

rng, others = np.random.default_rng(0), np.delete(np.arange(len(x)), start)
at_random = [error([*start, *rng.choice(others, 9, replace=False)]) for _ in range(20)]
print(f"As many at random: RMSE {np.mean(at_random):.3f} on average")

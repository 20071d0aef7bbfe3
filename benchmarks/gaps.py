"""How well gaps of several kinds are filled, in the last fifth of a series that training never sees.

python benchmarks/gaps.py tides.csv --x time --y depth --task station [--steps N]
"""

import argparse
import time

import numpy as np

import hnp_pyro

HOUR = 3600

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
for flag in "--x", "--y", "--task":
    parser.add_argument(flag, required=True)
parser.add_argument("--steps", type=int)
args = parser.parse_args()

pool = hnp_pyro.read_table(args.table, args.x, args.y, args.task, window="24h")
is_late = pool.x[:, 0] > np.quantile(pool.x[:, 0], 0.8)
model, test = hnp_pyro.train(pool.take(~is_late), steps=args.steps), pool.take(is_late)

hours = (test.x[:, 0] - test.x[:, 0].min()) / HOUR
turn = np.unique(test.task, return_inverse=True)[1] == hours // 96 % len(set(test.task))
gaps = {
    "single rows": np.random.default_rng(0).random(len(test)) < 0.02,
    "one task for 24 h": turn & ((hours - 48) % 96 < 24),
    "all tasks for 6 h": (hours - 48) % 96 < 6,
    "all tasks for 24 h": (hours - 48) % 96 < 24,
    "all tasks for 4 days": (hours - 48) % 192 < 96,
}
print(f"The targets' standard deviation is {test.y.std():.3f}.")
print("| gap | rows | RMSE | mean predicted deviation | in the 95% interval |\n| --- | --- | --- | --- | --- |")
for name, is_hidden in gaps.items():
    known, hidden = test.take(~is_hidden), test.take(is_hidden)
    band = hnp_pyro.HNPRegressor(model).fit(known.x, known.y, known.task).predict_band(hidden.x, hidden.task)
    rmse, covered = np.sqrt(np.mean((band.mean - hidden.y) ** 2)), (band.low < hidden.y) & (hidden.y < band.high)
    print(f"| {name} | {len(hidden):,} | {rmse:.3f} | {band.std.mean():.3f} | {covered.mean():.1%} |")

start = time.process_time()
filled = hnp_pyro.predict_table(model, args.table, every="30min")
print(f"Filling all {filled.iloc[:, -1].count():,} real gaps took {time.process_time() - start:.0f} CPU-seconds.")

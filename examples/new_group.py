"""Eight plants were measured for three weeks, and a ninth for four days. How tall will it grow?"""

import sys

import numpy as np
from matplotlib.figure import Figure

import hnp_pyro
from hnp_pyro.data.synthetic import growth_pool
from hnp_pyro.plots import draw_band

pool = growth_pool(plants=9)
day, height, plant = pool.x[:, 0], pool.y[:, 0], pool.task
is_new = plant == plant[-1]
is_known = ~is_new | (day <= 4)

regressor = hnp_pyro.HNPRegressor().fit(day[is_known], height[is_known], task=plant[is_known])
days = np.linspace(0, day.max(), 100)
band = regressor.predict_band(days, task=plant[-1])
mean, _, low, high = (part[-1] for part in band)
print(f"On day {days[-1]:.0f}: {mean:.0f} [{low:.0f}, {high:.0f}]. It reached {height[-1]:.0f}.")

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes = figure.subplots()
for name in np.unique(plant[~is_new]):
    axes.plot(day[plant == name], height[plant == name], color="0.7", linewidth=0.8)
draw_band(axes, days, band.mean, band.low, band.high, "C0")
axes.plot(day[is_new & is_known], height[is_new & is_known], "o", color="C0", label="the new plant so far")
axes.plot(day[~is_known], height[~is_known], "kx", label="what it went on to do")
axes.set(xlabel="day", ylabel="height", title="The mean and 95% band of a group that has only just begun")
axes.legend(frameon=False)
figure.savefig(out := sys.argv[1] if sys.argv[1:] else "new_group.png", dpi=110)
print(f"Wrote {out}")

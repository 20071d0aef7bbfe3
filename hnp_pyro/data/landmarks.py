"""Knowing a model's training rows in other data by their hashes, since a model that is shared must not hold the rows.

Rows are hashed as they are, and by their cell in ever finer grids, where rounding leaves most of them. The smallest
hashes are kept: they are a random sample that other data can draw too.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from hnp_pyro.data.pool import Pool

KEPT_HASHES, HASHED_INPUTS = 128, 16
CELLS = [4.0**-power for power in range(1, 7)]  # in a column's standard deviations
GRID_OFFSET = 0.5**0.5  # keeps round numbers off the cells' edges
CELL_OVER_ROUNDING = 16  # a coarser grid than this is not needed, and would take new rows for old
MOST_REPEATS = 0.3  # among the training rows, beyond which a grid cannot tell rows apart
TOLERATED_SHARE, FALSE_ALARMS = 0.05, 1e-3


def find_landmarks(pool: "Pool") -> dict[str, Any]:
    values = _values(pool)
    spreads, grids = np.where(values.std(0) > 0, values.std(0), 1), []
    for cell in 0, *CELLS:
        hashes, counts = np.unique(_hashes(pool, values, cell * spreads), return_counts=True)
        if (repeats := float(counts[counts > 1].sum() / len(pool))) <= MOST_REPEATS:
            grids.append({"cell": cell, "repeats": repeats, "hashes": [str(each) for each in hashes[:KEPT_HASHES]]})
    return {"spreads": spreads.tolist(), "rounding": _rounding(values).tolist(), "grids": grids}


def share_of_training_rows(pool: "Pool", landmarks: dict[str, Any] | list[str]) -> float:
    """Among the pool's rows, or 0 if chance would explain it. The models of 0.2.0 have a list of exact hashes."""
    from scipy.stats import binom

    values, shares = _values(pool), [0.0]
    if isinstance(landmarks, list):
        grids: list[dict[str, Any]] = [{"cell": 0, "repeats": 0, "hashes": landmarks}] if landmarks else []
        spreads, coarsest = np.ones(values.shape[1]), 0.0
    else:
        grids, spreads, rounding = landmarks["grids"], np.array(landmarks["spreads"]), _rounding(values)
        lost = np.where(rounding > landmarks["rounding"], rounding / spreads, 0).max()
        coarsest = max(CELLS[-1], CELL_OVER_ROUNDING * lost)
    for grid in (grid for grid in grids if grid["cell"] <= coarsest):
        kept, hashes = np.array(grid["hashes"], np.uint64), np.unique(_hashes(pool, values, grid["cell"] * spreads))
        is_known = np.isin(hashes[hashes <= kept.max()], kept)
        # A new row falls in a training row's cell about as often as the training rows fall in each other's.
        if binom.sf(is_known.sum() - 1, len(is_known), TOLERATED_SHARE + 1.5 * grid["repeats"]) < FALSE_ALARMS:
            shares.append(float(is_known.mean()))
    return max(shares)


def _values(pool: "Pool") -> np.ndarray:
    inputs = pool.x[:, :: math.ceil(pool.x.shape[1] / HASHED_INPUTS)].astype(np.float64)
    return np.c_[inputs, pool.y[:, 0]] if pool.kind == "regression" else inputs


def _hashes(pool: "Pool", values: np.ndarray, cell_sizes: np.ndarray) -> np.ndarray:
    from pandas import DataFrame, util

    rows = DataFrame(np.floor(values / cell_sizes + GRID_OFFSET) if cell_sizes.any() else values)
    rows = rows.assign(label=pool.y) if pool.kind == "classification" else rows
    return util.hash_pandas_object(rows.assign(task=pool.task), index=False).to_numpy()


def _rounding(values: np.ndarray) -> np.ndarray:
    """For each column, the power of ten that most of its cells are multiples of, or else 0."""
    sample, units = values[:: 1 + len(values) // 1000], np.zeros(values.shape[1])
    is_counted = sample != 0
    for decimals in range(12, -7, -1):
        is_round = np.isclose(sample.round(decimals), sample, rtol=1e-14, atol=0) & is_counted
        units[is_round.sum(0) > 0.7 * is_counted.sum(0)] = 10.0**-decimals
    return units

"""Categories and empty cells to the finite numbers that a model takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Inputs(NamedTuple):
    numbers: np.ndarray  # [rows, columns], with NaN where a cell is empty, and 0 in the columns of names
    names: Mapping[int, np.ndarray]  # by the place of their column, with "" where a cell is empty

    def take(self, rows: np.ndarray) -> "Inputs":
        return Inputs(self.numbers[rows], {place: names[rows] for place, names in self.names.items()})


@dataclass(frozen=True)
class InputEncoding:
    """An entry for each input column, taken from the training rows.

    A category is one-hot, and an unseen one is none of them. An empty number becomes the mean. After all of those
    comes an indicator for each column of numbers that had empty cells.
    """

    means: list[float]
    categories: list[list[str] | None]  # None for numbers; no names for a column that told no rows apart
    has_indicator: list[bool]

    @classmethod
    def fit(cls, training: Inputs, may_add_columns: bool = True) -> "InputEncoding":
        """If it may not add columns, one with no values gets a mean of NaN, and so stays unfilled."""
        is_filled = ~np.isnan(training.numbers)
        counts = is_filled.sum(0)
        means = training.numbers.sum(0, np.float64, where=is_filled) / np.where(counts, counts, np.nan)
        if not may_add_columns:
            return cls(means.tolist(), [None] * len(means), [False] * len(means))
        categories: list[list[str] | None] = [None if count else [] for count in counts]
        for place, names in training.names.items():
            found = np.unique(names).tolist()
            categories[place] = found if len(found) > 1 else []
        return cls(np.nan_to_num(means).tolist(), categories, ((counts > 0) & (counts < len(is_filled))).tolist())

    @property
    def places_of_names(self) -> list[int]:
        return [place for place, categories in enumerate(self.categories) if categories is not None]

    @property
    def width(self) -> int:
        return sum(len(categories) if categories else 1 for categories in self.categories) + sum(self.has_indicator)

    @property
    def changes(self) -> dict[int, object]:
        """What it does to the training rows' columns, by place. Rows encoded with other changes mean other things."""
        filled = {place: self.means[place] for place, has_one in enumerate(self.has_indicator) if has_one}
        return {**filled, **{place: self.categories[place] for place in self.places_of_names}}

    def __call__(self, inputs: Inputs) -> np.ndarray:
        is_empty = np.isnan(inputs.numbers)
        numbers = np.where(is_empty, self.means, inputs.numbers) if is_empty.any() else inputs.numbers
        if not self.changes:
            return numbers
        blocks = []
        for place, categories in enumerate(self.categories):
            if categories is None:
                blocks.append(numbers[:, place])
            else:
                blocks.append(inputs.names[place][:, None] == categories if categories else np.zeros(len(numbers)))
        return np.column_stack([*blocks, is_empty[:, self.has_indicator]]).astype(np.float64, copy=False)

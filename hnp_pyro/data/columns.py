"""What each column of a table is for, and the targets and names that it holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hnp_pyro.contract import Kind, Model
from hnp_pyro.data import cells
from hnp_pyro.data.encoding import InputEncoding
from hnp_pyro.data.pool import ONLY_TASK
from hnp_pyro.data.table import Table

SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")


@dataclass(frozen=True)
class Columns:
    """A model remembers this, as `record.source["columns"]`."""

    x: Sequence[str]
    y: Sequence[str] = ()
    task: str | None = None
    episode: str | None = None
    split: str | None = None
    times: Sequence[str] = ()  # those of x that are dates, which the model sees as seconds since 1970
    categories: Sequence[str] = ()  # those of x that the user said are categories, whatever they look like
    missing: Sequence[str] | None = None  # the user's codes for an empty cell
    input_encoding: InputEncoding | None = None  # None before the rows are read, and in the models of 0.2.0

    @classmethod
    def of(cls, model: Model | None) -> "Columns | None":
        return None if model is None else cls.from_source(model.record.source)

    @classmethod
    def from_source(cls, source: dict) -> "Columns | None":
        if not (remembered := source.get("columns")):
            return None
        encoding = remembered.get("input_encoding")
        return cls(**remembered | {"input_encoding": encoding and InputEncoding(**encoding)})

    def reads_like(self, other: "Columns") -> bool:
        """Whether each column of the two matrices means the same. Columns of other names stand in by position."""
        for ours, theirs in (self.x, other.x), (self.y, other.y):
            ours, theirs = list(map(cells.plain_form, ours)), list(map(cells.plain_form, theirs))
            if ours != theirs and sorted(ours) == sorted(theirs):
                return False
        changes = [each.input_encoding.changes if each.input_encoding else {} for each in (self, other)]
        return changes[0] == changes[1]

    def of_numbers(self, kind: Kind) -> list[str]:
        """The inputs and targets that are no categories or labels."""
        named = set(self.input_encoding.places_of_names if self.input_encoding else ())
        inputs = [name for place, name in enumerate(self.x) if place not in named]
        return [*inputs, *self.y] if kind == "regression" else inputs

    def targets(self, table: Table, kind: Kind) -> tuple[np.ndarray, np.ndarray]:
        """Labels [rows] or numbers [rows, O], and which rows have them."""
        if kind == "regression":
            y = table.numbers(self.y)
            return y, ~np.isnan(y).any(1)
        with table.named_in_errors():
            column = table.measured(self.y[0])
            blanks = cells.label_blanks(column, may_write_na=table.is_text and "" not in (table.missing or ()))
            labels = cells.to_names(column, blanks=blanks)
        return labels, labels != ""

    def episodes(self, table: Table) -> np.ndarray | None:
        return None if self.episode is None else table.names(self.episode)

    def tasks(self, table: Table, known: Iterable[str] = ()) -> np.ndarray:
        return np.full(len(table.cells), ONLY_TASK) if self.task is None else table.names(self.task, known)

    def splits(self, table: Table) -> np.ndarray | None:
        if self.split is None:
            return None
        codes, found = pd.factorize(table[self.split], use_na_sentinel=False)
        splits = np.array([SPLIT_NAMES.get(cells.plain_form(cell), "") for cell in found])[codes]
        if (splits == "").any():
            with table.named_in_errors():
                cells.refuse(table[self.split], splits == "", "but a split is train, val or test: correct it")
        return splits

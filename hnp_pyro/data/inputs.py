"""A table's input columns to a finite matrix, the same way for a context and for its queries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hnp_pyro.data import cells, dates
from hnp_pyro.data.arrays import MAX_WIDTH
from hnp_pyro.data.columns import Columns
from hnp_pyro.data.encoding import InputEncoding, Inputs
from hnp_pyro.data.table import JOIN, Table
from hnp_pyro.errors import InputError

MAX_CATEGORIES = 256
AS_CATEGORIES = "name it in --categories (in Python, categories= or a categorical dtype)"


@dataclass(frozen=True)
class InputReader:
    columns: Columns
    date_styles: Mapping[str, dates.DateStyle | None]  # None where the context gave them as seconds
    is_series: bool  # whether the first input orders the rows, as under a window

    @classmethod
    def of(cls, context: Table, columns: Columns, is_series: bool) -> "InputReader":
        """Every row has its say in how dates are written, whether or not it has a target."""
        return cls(columns, {name: dates.date_style(context.measured(name)) for name in columns.times}, is_series)

    @property
    def encoding(self) -> InputEncoding:
        assert self.columns.input_encoding is not None
        return self.columns.input_encoding

    def fit(self, table: Table, is_training: np.ndarray, for_model: bool) -> tuple["InputReader", np.ndarray]:
        """A reader with an encoding, which is the model's or else the training rows', and the table's matrix."""
        if self.columns.input_encoding:
            return self, self.matrix(table)
        places = [] if for_model else self._places_of_names(table.take(is_training))
        try:
            inputs = self._read(table, dict.fromkeys(places, ()))
        except cells.NotANumberError as error:
            hint = "" if for_model else f" If the column holds categories, {AS_CATEGORIES}."
            raise InputError(f"{error}{hint}") from None
        training = inputs.take(is_training)
        for place, names in training.names.items():
            self._check_categories(table, self.columns.x[place], names)
        fitted = self.with_encoding(InputEncoding.fit(training, may_add_columns=not for_model), table.name)
        return fitted, fitted._encode(table, inputs)

    def with_encoding(self, encoding: InputEncoding, what: str) -> "InputReader":
        if encoding.width > MAX_WIDTH:
            raise InputError(f"{what} has {encoding.width:,} inputs, one a category; the limit is {MAX_WIDTH:,}.")
        if all(categories == [] for categories in encoding.categories):
            raise InputError(f"In {what}, every input is empty or one category throughout: name inputs that vary.")
        return replace(self, columns=replace(self.columns, input_encoding=encoding))

    def matrix(self, table: Table) -> np.ndarray:
        known = {place: self.encoding.categories[place] or () for place in self.encoding.places_of_names}
        return self._encode(table, self._read(table, known))

    def _places_of_names(self, training: Table) -> list[int]:
        x, given, times = self.columns.x, set(self.columns.categories), set(self.columns.times)
        if not given and training.has_only_numeric(x):
            return []
        return [
            place
            for place, name in enumerate(x)
            if name in given or (name not in times and not cells.holds_numbers(training.measured(name)))
        ]

    def _read(self, table: Table, categories: Mapping[int, Sequence[str]]) -> Inputs:
        x = self.columns.x
        if self.is_series and 0 in categories:
            raise InputError(f"A series runs along its first input, and {x[0]!r} holds no numbers: put the time first.")
        numbers = np.zeros((len(table.cells), len(x)))
        if places := [place for place in range(len(x)) if place not in categories]:
            numbers[:, places] = table.numbers([x[place] for place in places], self.date_styles)
        if self.is_series:
            table.refuse_any(
                x, np.isnan(numbers[:, :1]), "but a series needs every time: fill it in, or remove the row"
            )
        with table.named_in_errors():
            names = {place: cells.to_names(table.measured(x[place]), known) for place, known in categories.items()}
        return Inputs(numbers, names)

    def _encode(self, table: Table, inputs: Inputs) -> np.ndarray:
        is_unfilled = np.isnan(inputs.numbers) & np.isnan(self.encoding.means)
        table.refuse_any(self.columns.x, is_unfilled, "and the model has no mean for it: fill it in, or train again")
        return self.encoding(inputs)

    def _check_categories(self, table: Table, name: str, names: np.ndarray) -> None:
        count = len(np.unique(names))
        if count > MAX_CATEGORIES or cells.FEW_VALUES < count == len(names):
            why = f"over the limit of {MAX_CATEGORIES}" if count > MAX_CATEGORIES else "one for each row"
            raise InputError(
                f"In {table.name}, column {name!r} holds {count:,} different texts, {why}, like names or free text: "
                "leave it out of the inputs, make it the task, or group its values."
            )


def find_times(table: Table, names: Sequence[str], categories: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The inputs, with a lone date and a lone time of day joined into one, and those of them that are dates."""
    maybe = [] if table.has_only_numeric(names) else [name for name in names if name not in categories]
    clocks = [name for name in maybe if dates.holds_times_of_day(table[name])]
    times = [name for name in maybe if name not in clocks and dates.holds_times(table[name])]
    if len(times) != 1 or len(clocks) != 1:
        return list(names), times
    joined = JOIN.join([*times, *clocks])
    return [joined if name in times else name for name in names if name not in clocks], [joined]

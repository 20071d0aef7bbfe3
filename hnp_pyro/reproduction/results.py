"""An experiment's results, as Markdown and CSV."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from hnp_pyro.data.table_files import write_csv
from hnp_pyro.evaluation import Estimate
from hnp_pyro.files import atomic_write
from hnp_pyro.reproduction.published import Figures


@dataclass
class Results:
    """Prints as Markdown. `cells[row][column]` is a value and the half-width of its 95% interval."""

    title: str
    cells: dict[str, dict[str, Estimate]]
    published: Figures
    notes: list[str]
    left_out: dict[str, str]  # the columns that the data does not allow, and why
    decimals: int = 1
    files: list[Path] = field(default_factory=list)

    def frame(self) -> pd.DataFrame:
        """A line for each cell, with the paper's figure where it has one."""
        lines = [
            (row, column, *estimate, self.published.get(row, {}).get(column))
            for row, cells in self.cells.items()
            for column, estimate in cells.items()
        ]
        return pd.DataFrame(lines, columns=["method", "column", "value", "half_width_95", "paper"])

    def __str__(self) -> str:
        columns = list(next(iter(self.cells.values())))
        lines = [["Method", *map(_as_text, columns)], ["---", *["---:"] * len(columns)]]
        lines += [[_as_text(row), *(self._cell(row, column) for column in columns)] for row in self.cells]
        left_out = [f"Left out {column}. {why}" for column, why in self.left_out.items()]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        notes = "\n".join(f"- {_as_text(note)}" for note in self.notes + left_out)
        return f"# {_as_text(self.title)}\n\n{table}\n\n{notes}\n"

    def write(self, folder: Path, stem: str) -> None:
        markdown, csv = folder / f"{stem}.md", folder / f"{stem}.csv"
        with atomic_write(markdown) as file:
            file.write(str(self).encode())
        write_csv(self.frame(), csv)
        self.files += [markdown, csv]

    def _cell(self, row: str, column: str) -> str:
        (value, half), theirs = self.cells[row][column], self.published.get(row, {}).get(column)
        ours = f"{value:z.{self.decimals}f} ± {half:.{self.decimals}f}"
        return ours if theirs is None else f"{ours} (paper {theirs:g})"


def _as_text(text: str) -> str:
    """Users' names must not become Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))

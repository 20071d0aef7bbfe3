"""Running one experiment, from its data to its files."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hnp_pyro.conditioning import Conditioned
from hnp_pyro.data.pool import Pool
from hnp_pyro.errors import InputError
from hnp_pyro.evaluation import Estimate, Method
from hnp_pyro.files import atomic_write
from hnp_pyro.reproduction.experiments import EXPERIMENTS, INFERENCE_TIME, STEP_TIME, Column, Experiment, Row
from hnp_pyro.reproduction.figures import figure4, figure5
from hnp_pyro.reproduction.gp_benchmark import EXACT, ExactGP, benchmark_pool
from hnp_pyro.reproduction.lab import Lab, Protocol
from hnp_pyro.reproduction.presets import PRESETS, load_pool
from hnp_pyro.reproduction.published import GP_BENCHMARK, PUBLISHED
from hnp_pyro.reproduction.results import Results
from hnp_pyro.variants import Builder, find_variant

FULL, QUICK = (1.0, 600), (0.02, 20)  # the budget and the episodes


def reproduce(
    name: str,
    data: Pool | str | Path | None = None,
    *,
    out: str | Path = "results",
    own: Mapping[str, str | Builder] | None = None,
    only: Iterable[str] | None = None,
    preset: str | None = None,
    quick: bool = False,
    budget: float | None = None,
    episodes: int | None = None,
    each_column: bool = False,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Results:
    """Run `table1` to `table8`, `figure4` or `figure5`, and write it into `out`. The same call resumes it.

    `data` is a pool, its file or a folder of images; regression defaults to the paper's GP benchmark. `own` adds a row
    for each label and variant, and `only` keeps just the named variants among the built-in rows. `budget` is the share
    of its default steps that each model trains for.
    """
    for chosen, known, what in (name, EXPERIMENTS, "experiment"), (preset, PRESETS, "preset"):
        if chosen is not None and chosen not in known:
            raise InputError(f"There is no {what} {chosen!r}; choose from {', '.join(known)}.")
    experiment, folder = EXPERIMENTS[name], Path(out)
    rows = _rows(experiment, own or {}, only)
    usual_budget, usual_episodes = QUICK if quick else FULL
    protocol = Protocol(
        usual_budget if budget is None else budget, usual_episodes if episodes is None else episodes, each_column, seed
    )
    pool, data_name = _data(name, data, preset, folder / "cache", device, progress)
    lab = Lab(pool, protocol, folder / "cache", device, progress)
    columns, left_out = _columns(experiment, lab)

    cells: dict[str, dict[str, Estimate]] = {}
    panels: dict[str, Method] = {}
    for place, row in enumerate(rows, 1):
        if progress:
            print(f"{name}, row {place} of {len(rows)}: {row.label}", file=sys.stderr)
        cells[row.label] = {column.label: lab.measure(row, column) for column in columns}
        if name == "figure4":
            panels[row.label] = partial(Conditioned, lab.model(row, columns[0]))
    if data is None:
        exact, panels[EXACT] = lab.score(ExactGP, columns[0])["overall"], ExactGP
        cells[EXACT] = {column.label: exact[column.metric] for column in columns}

    published = PUBLISHED.get((GP_BENCHMARK if data is None else preset or "", name), {})
    title, decimals = f"{experiment.title} ({data_name})", 1 if experiment.kind == "classification" else 2
    results = Results(title, cells, published, _notes(lab, columns), left_out, decimals)
    stem = "-".join([name, data_name, *["quick"] * quick, *["part"] * (only is not None)])
    results.write(folder, stem)
    if name.startswith("figure"):
        figure = figure4(panels, seed) if name == "figure4" else figure5(cells)
        results.files.append(folder / f"{stem}.png")
        with atomic_write(results.files[-1]) as file:
            figure.savefig(file, format="png", dpi=100)
    return results


def _rows(experiment: Experiment, own: Mapping[str, str | Builder], only: Iterable[str] | None) -> list[Row]:
    rows = experiment.rows
    if only is not None:
        kept, present = {only} if isinstance(only, str) else set(only), dict.fromkeys(str(row.variant) for row in rows)
        if unknown := kept - present.keys():
            raise InputError(f"This experiment has no variant {min(unknown)!r}; it has {', '.join(present)}.")
        rows = [row for row in rows if row.variant in kept]
    if not isinstance(own, Mapping):
        raise InputError('own takes a label for each variant, as in own={"Mine": my_variant}.')
    for label, variant in own.items():
        if label in (EXACT, *(row.label for row in experiment.rows)):
            raise InputError(f"This experiment already has a row {label!r}: give yours another label.")
        if isinstance(variant, str):
            find_variant(variant)
        elif not hasattr(variant, "__name__"):
            raise InputError(f"{label!r} must be a function or class that builds an untrained model from a Spec.")
    if not rows and not own:
        raise InputError("No rows are left to run: name a variant in only, or add your own.")
    return rows + [Row(label, variant) for label, variant in own.items()]


def _data(
    name: str, data: Pool | str | Path | None, preset: str | None, cache: Path, device: str | None, progress: bool
) -> tuple[Pool, str]:
    """The pool, and its name in titles and files."""
    kind = EXPERIMENTS[name].kind
    if kind == "regression" and preset:
        raise InputError(f"{name} is about regression, and the presets are images: leave the preset out.")
    if name == "figure4" and data is not None:
        raise InputError("figure4 draws the GP benchmark, which it makes itself: leave the data out.")
    if data is None:
        if kind == "classification":
            raise InputError(f"{name} needs data: name a pool (.npz) or a folder of images.")
        return benchmark_pool(), GP_BENCHMARK
    source = data if isinstance(data, Pool) else Path(data)
    pool = load_pool(source, PRESETS.get(preset or ""), cache, device, progress)
    if pool.kind != kind:
        raise InputError(f"{name} is about {kind}, but the data is for {pool.kind}: choose another experiment.")
    return pool, preset or (source.resolve().stem if isinstance(source, Path) else f"pool-{pool.fingerprint()[:6]}")


def _columns(experiment: Experiment, lab: Lab) -> tuple[list[Column], dict[str, str]]:
    """Those that the data allows, and the reason for each of the others."""
    left_out = {column.label: why for column in experiment.columns if (why := lab.obstacle(column))}
    columns = [column for column in experiment.columns if column.label not in left_out]
    if not columns:
        raise InputError(f"The data allows no column of this experiment. {next(iter(left_out.values()))} Add data.")
    if experiment.by_task and len(tasks := np.unique(lab.test.task).tolist()) > 1:
        taken = {column.label for column in columns}
        each = [replace(columns[0], label=f"task {task}" if task in taken else task, task=task) for task in tasks]
        columns = each + columns
    return columns, left_out


def _notes(lab: Lab, columns: list[Column]) -> list[str]:
    protocol = lab.protocol
    notes = [
        f"Every row gets the same {protocol.episodes} episodes from {lab.tested_on}, seed {protocol.seed}.",
        "± is a 95% interval over episodes, for one trained model.",
        f"Each model trains for {100 * protocol.budget:g}% of its default steps, and keeps its best on validation.",
    ]
    if columns[0].ways and not protocol.each_column:
        notes.append("A row's model serves all of its columns; one with a token for each class, those of equal ways.")
    if any(column.metric in (INFERENCE_TIME, STEP_TIME) for column in columns):
        notes.append(lab.clock[1])
    return notes

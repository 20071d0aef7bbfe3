"""Drawing episodes as row numbers. Tasks are drawn evenly whatever their size; no row is both context and target."""

from dataclasses import dataclass, field

import numpy as np

from hnp_pyro.contract import Settings
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.splits import group_rows
from hnp_pyro.errors import InputError

PADDING = -1
TASKS_PER_EPISODE = 8
MOST_WAYS, MOST_SHOTS, MOST_REGRESSION_SHOTS = 20, 12, 24  # where the settings leave them to vary
# With `perturb`, the chances that an episode's tasks go unnamed, that it has gaps, and that it has shuffled labels.
UNNAMED, GAPS, SHUFFLED_LABELS = 0.1, 0.15, 0.12
# A series is predicted from nearly all of a window, so with `perturb` this share of its batches has full windows.
FULL_WINDOWS, MOST_WINDOW_ROWS = 0.3, 192
FULL_BATCH_ROWS = 48  # with more context rows than this, such a batch has fewer episodes
MOST_GROUPS, NEW_GROUP_ROWS = 40, 4  # of the new and of the known groups in an episode, and of a new one's context
LONGEST_COMMON_GAP = 0.7  # of a window


@dataclass
class Draw:
    """A batch of episodes. Rows index the pool, with PADDING where there is none."""

    context: np.ndarray  # [B, M, N]
    target: np.ndarray  # [B, M, N']
    task: np.ndarray  # [B, M]: an index into the sampler's `tasks`
    is_named: np.ndarray  # [B]: false where the model is not told which tasks these are
    ways: int = 0
    context_class: np.ndarray = field(default_factory=lambda: np.empty(0))  # like `context`, from 0 to ways - 1
    target_class: np.ndarray = field(default_factory=lambda: np.empty(0))
    origin: np.ndarray | None = None  # [B, M]: where each window starts


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> int:
    """A whole number from low to high that favours the small, cheap end."""
    return int(low * ((high + 1) / low) ** (rng.random() ** 1.7))


def _deal(rows: np.ndarray, context: np.ndarray, target: np.ndarray, shots: int, rng: np.random.Generator) -> None:
    """Fill the two slots with distinct rows."""
    chosen = rows[rng.choice(len(rows), min(len(rows), shots + len(target)), replace=False)]
    context[:shots], target[: len(chosen) - shots] = chosen[:shots], chosen[shots:]


class ClassSampler:
    """M-task O-way K-shot episodes. A class may be absent from some tasks, and a small one gives fewer queries."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self.settings = settings
        self.tasks, task = np.unique(pool.task, return_inverse=True)
        classes, label = np.unique(pool.y, return_inverse=True)
        self.cells = group_rows(label * len(self.tasks) + task, len(classes) * len(self.tasks))
        self.sizes = np.array([len(cell) for cell in self.cells]).reshape(len(classes), -1)
        if settings.shots and (short := np.argwhere((self.sizes > 0) & (self.sizes <= settings.shots))).size:
            label_index, task_index = short[0]
            raise InputError(
                f"Class {str(classes[label_index])!r} has {self.sizes[label_index, task_index]} rows in task "
                f"{str(self.tasks[task_index])!r}, too few for {settings.shots} shots and a query: "
                "ask for fewer shots, or add rows."
            )
        self.usable = np.flatnonzero(self.sizes.max(1) > 1)
        if len(self.usable) < (ways := settings.ways or 2):
            raise InputError(
                f"{ways}-way episodes need {ways} classes with two rows or more in a task, and there are only "
                f"{len(self.usable)}: ask for fewer ways, or add classes."
            )

    def draw(self, batch: int, rng: np.random.Generator) -> Draw:
        settings, task_count = self.settings, min(len(self.tasks), TASKS_PER_EPISODE)
        most_ways = min(MOST_WAYS, len(self.usable))
        ways = settings.ways or _log_uniform(rng, min(3, most_ways), most_ways)
        shots = settings.shots or _log_uniform(rng, 1, min(MOST_SHOTS, 100 // ways))
        context, target = (np.full((batch, task_count, ways, size), PADDING) for size in (shots, settings.queries))
        tasks = np.empty((batch, task_count), int)
        for episode in range(batch):
            classes = rng.choice(self.usable, ways, replace=False)
            has_rows = (self.sizes[classes] > 1).any(0)
            tasks[episode] = np.sort(np.argsort(rng.random(len(self.tasks)) - has_rows)[:task_count])
            for slot, way in np.ndindex(task_count, ways):
                rows = self.cells[classes[way] * len(self.tasks) + tasks[episode, slot]]
                kept = min(shots, max(len(rows) - 1, min(len(rows), 1)))
                _deal(rows, context[episode, slot, way], target[episode, slot, way], kept, rng)

        context_class, target_class = (np.indices(rows.shape)[2] for rows in (context, target))
        if settings.perturb and task_count > 1:
            for episode in range(batch):
                self._perturb(context[episode], context_class[episode], rng)
        flat = [array.reshape(batch, task_count, -1) for array in (context, target, context_class, target_class)]
        is_named = rng.random(batch) >= UNNAMED * settings.perturb
        return Draw(flat[0], flat[1], tasks, is_named, ways, flat[2], flat[3])

    @staticmethod
    def _perturb(context: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> None:
        task_count, ways, _ = context.shape
        if rng.random() < SHUFFLED_LABELS and task_count > 2:
            task = rng.integers(task_count)
            classes[task] = rng.permutation(classes[task].ravel()).reshape(ways, -1)
        elif rng.random() < GAPS:
            dropped = (rng.random((task_count, ways)) < 0.2) | (rng.random((task_count, 1)) < 0.4)
            dropped[:, ((context[..., 0] == PADDING) | dropped).all(0)] = False  # every class keeps some context
            context[dropped] = PADDING


class FunctionSampler:
    """Regression episodes: rows of one episode, of one time window, or of the whole pool."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self.settings, self.window, self.time = settings, pool.window, pool.x[:, 0].astype(np.float64)
        self.tasks, self.task = np.unique(pool.task, return_inverse=True)
        self.first_input = self.time
        episode = np.zeros(len(pool), int) if pool.episode is None else np.unique(pool.episode, return_inverse=True)[1]
        if self.window is not None:
            self.by_time = np.argsort(self.time, kind="stable")
            self.time = self.time[self.by_time]
            self.anchors = group_rows(self.task[self.by_time])
        else:
            cell_ids, cell = np.unique(episode * len(self.tasks) + self.task, return_inverse=True)
            cells = group_rows(cell)
            self.episodes = [[cells[index] for index in some] for some in group_rows(cell_ids // len(self.tasks))]
            self.episodes = [cells for cells in self.episodes if sum(map(len, cells)) > 1]
            pairs = [(self.task[rows[0]], index) for index, cells in enumerate(self.episodes) for rows in cells]
            task, index = np.array(pairs, int).reshape(-1, 2).T
            self.anchors = [index[some] for some in group_rows(task) if len(some)]
        trial = np.random.default_rng(0)
        found = [self._cells(trial)[0] for _ in range(32 if self.window or self.episodes else 0)]
        if not any(sum(map(len, cells)) > 1 for cells in found):
            raise InputError("An episode needs two rows or more: check the episode column, or lengthen the window.")
        self.task_count = max(map(len, found))
        self.usual_rows = int(np.median([len(rows) for cells in found for rows in cells]))

    def _cells(self, rng: np.random.Generator) -> tuple[list[np.ndarray], float]:
        """One episode's rows, a list for each of its tasks, and its origin in time."""
        # A task first, then one of its episodes or times, so that a task with many does not crowd out the others.
        anchors = self.anchors[rng.integers(len(self.anchors))]
        anchor, origin = anchors[rng.integers(len(anchors))], 0.0
        if self.window is None:
            cells = self.episodes[anchor]
        else:
            origin = self.time[anchor] - self.window * rng.random()
            rows = self.by_time[slice(*np.searchsorted(self.time, [origin, origin + self.window]))]
            cells = [rows[some] for some in group_rows(np.unique(self.task[rows], return_inverse=True)[1])]
        return [cells[index] for index in np.sort(rng.permutation(len(cells))[:TASKS_PER_EPISODE])], origin

    def draw(self, batch: int, rng: np.random.Generator) -> Draw:
        settings = self.settings
        is_series = self.window is not None and settings.perturb and not settings.shots
        is_full = is_series and rng.random() < FULL_WINDOWS
        batch, shots, queries = self._full_sizes(batch) if is_full else self._sparse_sizes(batch, is_series, rng)
        episodes = [self._cells(rng) for _ in range(batch)]
        task_count = max(len(cells) for cells, _ in episodes)
        context, target = (np.full((batch, task_count, size), PADDING) for size in (shots, queries))
        tasks, origins = np.zeros((batch, task_count), int), np.zeros((batch, task_count))
        for episode, (cells, origin) in enumerate(episodes):
            is_even = settings.shots or rng.random() < 0.2
            origins[episode], tasks[episode, : len(cells)] = origin, [self.task[rows[0]] for rows in cells]
            if is_full:
                self._deal_around_a_gap(cells, origin, context[episode], target[episode], rng)
                continue
            for slot, rows in enumerate(cells):
                kept = min(shots if is_even else int(rng.integers(shots + 1)), len(rows) - 1)
                _deal(rows, context[episode, slot], target[episode, slot], kept, rng)
        is_named = rng.random(batch) >= UNNAMED * settings.perturb
        return Draw(context, target, tasks, is_named, origin=None if self.window is None else origins)

    def _sparse_sizes(self, batch: int, is_series: bool, rng: np.random.Generator) -> tuple[int, int, int]:
        """Episodes, shots and queries. A series meets its larger contexts in the full windows."""
        most = int(np.clip(0.8 * self.usual_rows, 1, MOST_REGRESSION_SHOTS // (2 if is_series else 1)))
        return batch, self.settings.shots or _log_uniform(rng, min(3, most), most), self.settings.queries

    def _full_sizes(self, batch: int) -> tuple[int, int, int]:
        shots = min(self.usual_rows, MOST_WINDOW_ROWS // self.task_count)
        affordable = batch * FULL_BATCH_ROWS // (shots * self.task_count)
        return max(1, min(batch, affordable)), shots, 2 * self.settings.queries

    def _deal_around_a_gap(
        self, cells: list[np.ndarray], origin: float, context: np.ndarray, target: np.ndarray, rng: np.random.Generator
    ) -> None:
        """The targets are a stretch that one task or every task misses, and a few single rows."""
        assert self.window is not None
        is_common, one = rng.random() < 0.5, rng.integers(len(cells))
        middle = origin + self.window * rng.random()
        reach = self.window * rng.random() * (LONGEST_COMMON_GAP / 2 if is_common else 1)
        for slot, rows in enumerate(cells):
            rows = rng.permutation(rows)
            is_hidden = (np.abs(self.first_input[rows] - middle) < reach) & (is_common or slot == one)
            is_hidden[: 1 + len(rows) // 16] = True
            for place, chosen in (context[slot], rows[~is_hidden]), (target[slot], rows[is_hidden]):
                place[: len(chosen)] = chosen[: len(place)]


class NewGroupSampler:
    """Episodes as a grouped table is used: the `new` groups show a few rows, beside other groups that are known."""

    def __init__(self, pool: Pool, new: np.ndarray) -> None:
        self.tasks, task = np.unique(pool.task, return_inverse=True)
        self.cells, self.is_new = group_rows(task), np.isin(self.tasks, new)

    def draw(self, batch: int, rng: np.random.Generator) -> Draw:
        sides = np.flatnonzero(self.is_new), np.flatnonzero(~self.is_new)
        tasks = np.array(
            [np.concatenate([rng.permutation(some)[:MOST_GROUPS] for some in sides]) for _ in range(batch)]
        )
        size = min(MOST_REGRESSION_SHOTS, max(map(len, self.cells)))
        context, target = np.full((2, *tasks.shape, size), PADDING)
        for place, task in np.ndenumerate(tasks):
            rows = self.cells[task]
            if self.is_new[task]:
                shots = int(rng.integers(1, NEW_GROUP_ROWS + 1))
                _deal(rows, context[place], target[place], min(shots, len(rows) - 1), rng)
            else:
                _deal(rows, context[place], target[place][:0], min(size, len(rows)), rng)
        return Draw(context, target, tasks, np.ones(batch, bool))


def make_sampler(pool: Pool, settings: Settings) -> ClassSampler | FunctionSampler:
    return ClassSampler(pool, settings) if pool.kind == "classification" else FunctionSampler(pool, settings)

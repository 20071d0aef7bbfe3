"""Properties of splits, draws and batches, on tiny and ragged pools."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import hnp_pyro
from hnp_pyro import InputError, Pool
from hnp_pyro.contract import Settings
from hnp_pyro.data.batches import Batches
from hnp_pyro.data.sampler import PADDING, make_sampler
from hnp_pyro.data.splits import split_pool

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
KINDS = "classes", "rows", "episodes", "windows"


def make_pool(kind, task, group, split=None):
    """The last input is the row's number. `group` is a row's class or episode."""
    rng = np.random.default_rng(0)
    x, y = np.c_[rng.random(len(task)), np.arange(len(task))], rng.normal(size=len(task))
    extra = {"classes": {"label": group}, "episodes": {"y": y, "episode": group}, "windows": {"y": y, "window": 0.3}}
    return Pool(x, task=task, split=split, **extra.get(kind, {"y": y}))


@st.composite
def pools(draw):
    rng, rows = np.random.default_rng(draw(st.integers(0, 999))), draw(st.sampled_from([1, 2, 3, 6, 15, 40, 150, 400]))
    counts = draw(st.integers(1, 11)), draw(st.integers(1, 12))
    task, group = (rng.choice(count, rows, p=rng.dirichlet(np.ones(count))) for count in counts)
    names = draw(st.sampled_from([None, ("train", "test"), ("train", "val", "test")]))
    return make_pool(draw(st.sampled_from(KINDS)), task, group, names and rng.choice(names, rows))


some_settings = st.builds(
    Settings,
    batch=st.integers(1, 3),
    shots=st.sampled_from([None, None, 1, 3]),
    ways=st.sampled_from([None, 2]),
    queries=st.integers(1, 5),
    perturb=st.booleans(),
)


@contextmanager
def unless_refused():
    """A pool may be too small to use. Hypothesis fails the test if nearly all are."""
    try:
        yield
    except InputError:
        reject()


def numbers(pool):
    return set(pool.x[:, -1].astype(int).tolist())


@seeded
@given(pools())
def test_a_split_parts_all_rows_but_the_test_rows(pool):
    with unless_refused():
        train, val, _ = split_pool(pool)
        allowed = pool if pool.split is None else pool.take(pool.split != "test")
        assert numbers(train) | numbers(val) == numbers(allowed) and not numbers(train) & numbers(val)
        assert len(train) and len(val)
        if pool.split is None or "val" not in pool.split:
            assert pool.window is None or train.x[:, 0].max() < val.x[:, 0].min()
            assert pool.episode is None or len(set(allowed.episode)) == 1 or not set(train.episode) & set(val.episode)


@seeded
@given(pools(), some_settings)
def test_a_draw_uses_each_row_once_and_in_its_own_place(pool, chosen):
    with unless_refused():
        sampler = make_sampler(pool, chosen)
        draw = sampler.draw(chosen.batch, np.random.default_rng(0))
        for episode, sides in enumerate(zip(draw.context, draw.target)):
            rows = np.concatenate(sides, 1)
            used = rows[rows != PADDING]
            assert len(set(used)) == len(used)
            assert (pool.task[rows] == sampler.tasks[draw.task[episode]][:, None])[rows != PADDING].all()
            if pool.window:
                offset = (pool.x[rows, 0] - draw.origin[episode][:, None])[rows != PADDING]
                assert ((offset >= 0) & (offset < pool.window)).all()
            if pool.episode is not None and not chosen.perturb:
                assert len(set(pool.episode[used])) == 1
            if draw.ways and not chosen.perturb:
                classes = np.concatenate([draw.context_class[episode], draw.target_class[episode]], 1)[rows != PADDING]
                assert len(set(zip(classes, pool.y[used]))) == len(set(classes)) == len(set(pool.y[used]))
            if draw.ways:
                shown, asked = (
                    labels[episode][side != PADDING]
                    for labels, side in zip((draw.context_class, draw.target_class), sides)
                )
                assert set(asked) <= set(shown)


@pytest.mark.parametrize("tasks", [3, 12])
@pytest.mark.parametrize("kind", KINDS)
def test_tasks_are_drawn_evenly_whatever_their_size(kind, tasks):
    task = np.repeat(np.arange(tasks), [3000] + [100] * (tasks - 1))
    pool = make_pool(kind, task, np.arange(len(task)) % 4)
    draw = make_sampler(pool, Settings(shots=2, queries=3)).draw(200, np.random.default_rng(0))
    targets = np.bincount(task[draw.target[draw.target != PADDING]])
    assert targets.max() < 1.35 * targets.min()


@pytest.mark.parametrize("kind", ["episodes", "windows"])
def test_tasks_that_never_meet_are_drawn_evenly_too(kind):
    task = np.repeat([0, 1], [2000, 100])
    pool = make_pool(kind, task, np.arange(len(task)) // 20)
    pool.x[:, 0] += 5 * task
    draw = make_sampler(pool, Settings()).draw(400, np.random.default_rng(0))
    assert 0.4 < draw.task.mean() < 0.6


def test_a_series_is_also_trained_on_full_windows_with_gaps():
    time = np.tile(np.arange(2000.0), 3)
    pool = Pool(time, y=np.sin(time), task=np.repeat(["a", "b", "c"], 2000), window=48)
    sampler, rng = make_sampler(pool, Settings(perturb=True)), np.random.default_rng(0)
    contexts = [context for _ in range(200) for context in sampler.draw(3, rng).context if context.shape[1] == 48]
    sizes = np.array([(context != PADDING).sum(1) for context in contexts])
    assert 40 < len(contexts) < 80 and sizes.max() > 40
    assert ((sizes.min(1) == 0) & (np.median(sizes, 1) > 40)).any()  # one task misses the whole window
    widest_gaps = [np.diff(np.unique(time[context[context != PADDING]])).max() for context in contexts]
    assert any(10 < gap < 48 for gap in widest_gaps)  # all miss a stretch


def test_a_small_class_gives_fewer_queries_or_is_named():
    pool = make_pool("classes", np.zeros(23), ["common"] * 20 + ["rare"] * 3)
    draw = make_sampler(pool, Settings(shots=2)).draw(1, np.random.default_rng(0))
    assert sorted(pool.y[draw.target[draw.target != PADDING]]) == ["common"] * 15 + ["rare"]
    with pytest.raises(InputError, match="'rare' has 3 rows"):
        make_sampler(pool, Settings(shots=3))


@settings(seeded, max_examples=40)
@given(pools(), some_settings)
def test_batches_are_finite_padded_with_zeros_and_blind_to_test_rows(pool, chosen):
    def episode(pool):
        split = split_pool(pool)
        return Batches.for_training(hnp_pyro.build(split), split, chosen).draw(np.random.default_rng(0))

    spoiled = pool.take(np.arange(len(pool)))
    if pool.split is not None:
        spoiled.x[pool.split == "test"], spoiled.y[pool.split == "test"] = 1e6, 7
    with unless_refused():
        first, second = episode(pool), episode(spoiled)
        for points, again in (first.context, second.context), (first.target, second.target):
            for values, same in (points.x, again.x), (points.y, again.y):
                assert values.isfinite().all() and not values[~points.mask].any() and torch.equal(values, same)

"""What predictions must not depend on."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pyro import poutine
from torch.nn.functional import pad
from torch.testing import assert_close

import hnp_pyro
from hnp_pyro import Episode, HNPClassifier, HNPRegressor, Points


@pytest.fixture
def rows(pools, kind):
    pool = pools[kind]
    pool = pool.take(np.isin(pool.y, np.unique(pool.y)[:4]) if kind == "classification" else pool.episode == "0")
    is_context = np.arange(len(pool)) % 3 == 0
    return pool.take(is_context), pool.take(~is_context)


def predict(model, context, x, task, y=None):
    y = context.y if y is None else y
    if model.spec.kind == "classification":
        return HNPClassifier(model).fit(context.x, y, task=context.task).predict_proba(x, task=task)
    return np.hstack(HNPRegressor(model).fit(context.x, y, task=context.task).predict(x, task=task, return_std=True))


def test_row_order(jittered, kind, variant, rows):
    model, (context, query), rng = jittered(kind, variant), rows, np.random.default_rng(0)
    order = rng.permutation(len(query))
    shuffled = predict(model, context.take(rng.permutation(len(context))), query.x[order], query.task[order])
    assert_close(shuffled, predict(model, context, query.x, query.task)[order], atol=1e-4, rtol=0)


def test_other_queries_even_of_tasks_without_context(jittered, kind, variant, rows):
    model, (context, query) = jittered(kind, variant), rows
    context = context.take(context.task != context.task[0])
    task = np.where(np.arange(len(query)) % 5 == 1, "never seen", query.task)
    together = predict(model, context, query.x, task)
    for row in (0, 1, len(query) - 1):
        assert_close(predict(model, context, query.x[[row]], task[[row]])[0], together[row], atol=1e-4, rtol=0)


def test_padding_and_other_episodes(jittered, pools, kind, variant):
    model = jittered(kind, variant)
    episode = next(hnp_pyro.episodes(model, pools[kind], batch=3))
    context, x = episode.context, episode.target.x
    more = (0, 0, 0, 5, 0, 2)  # rows and tasks
    padded = Points(pad(context.x, more), pad(context.y, more), pad(context.mask, more[2:]), pad(context.task, (0, 2)))
    first = Points(padded.x[:1], padded.y[:1], padded.mask[:1], padded.task[:1])
    plain, alone = model.condition(context)(x), model.condition(first)(pad(x, more)[:1])
    for moment in ("mean", "stddev"):
        assert_close(
            getattr(alone, moment)[:, :-2, :-5],
            getattr(plain, moment)[:1],
            atol=2e-4,
            rtol=4e-3 if model.h_prior else 0,
        )


@pytest.mark.parametrize("kind", ["classification"])
def test_label_names(jittered, kind, rows):
    model, (context, query) = jittered(kind), rows
    renamed = np.array([7, 1, 9, 4])
    probs = predict(model, context, query.x, query.task, renamed[np.unique(context.y, return_inverse=True)[1]])
    assert_close(probs[:, renamed.argsort().argsort()], predict(model, context, query.x, query.task), atol=1e-5, rtol=0)


def test_target_labels_reach_the_guide_but_never_the_model(jittered, pools, kind, variant):
    model = jittered(kind, variant)
    episode = next(hnp_pyro.episodes(model, pools[kind], perturb=False))
    altered = Episode(episode.context, replace(episode.target, y=episode.target.y.flip(2)))

    def draw_w(program, episode):
        torch.manual_seed(0)
        return poutine.trace(program).get_trace(episode).nodes["w"]["value"]

    before = model.condition(episode.context)(episode.target.x).mean
    assert not torch.equal(draw_w(model.guide, episode), draw_w(model.guide, altered))
    assert torch.equal(draw_w(model.model, episode), draw_w(model.model, altered))
    assert torch.equal(model.condition(altered.context)(altered.target.x).mean, before)


def test_predicting_leaves_the_random_state_alone(jittered, kind, rows):
    model, (context, query), state = jittered(kind), rows, torch.get_rng_state()
    predict(model, context, query.x, query.task)
    assert torch.equal(torch.get_rng_state(), state)


def test_units_of_x_and_of_each_tasks_y(pools):
    pool = pools["regression"]
    gain = np.where(pool.task == pool.task[0], 1e4, 1e-3)[:, None]
    other = hnp_pyro.Pool(1e9 + 3600 * pool.x, y=gain * (pool.y + 50), task=pool.task, episode=pool.episode)
    context, query = np.arange(0, 40, 2), np.arange(1, 40, 2)
    plain, rescaled = (
        predict(hnp_pyro.build(each, "paper"), each.take(context), each.x[query], each.task[query])
        for each in (pool, other)
    )
    assert_close(rescaled / gain[query] - [50, 0], plain, atol=1e-3, rtol=0)


def test_units_of_x_and_y_with_no_training(pools):
    rows = pools["regression"].take(np.arange(0, 40, 2))
    plain, rescaled = (
        np.hstack(
            HNPRegressor().fit(origin + step * rows.x, gain * rows.y, rows.task).predict([origin], "[0, 2)", True)
        )
        for origin, step, gain in ((0, 1, 1), (1e9, 3600, 1e-7))
    )
    assert_close(rescaled / 1e-7, plain, atol=1e-3, rtol=0)

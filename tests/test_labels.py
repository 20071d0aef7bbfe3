import pickle

import numpy as np
import pytest
import torch

import hnp_pyro
from hnp_pyro import HNPClassifier, HNPRegressor, InputError, Pool
from hnp_pyro.data.synthetic import camera_pool, gp_pool
from hnp_pyro.labels import suggestions, unlabelled

KNOWN = [f"class {number}" for number in range(32, 36)]


@pytest.fixture(scope="module")
def cameras():
    return camera_pool()


@pytest.fixture(scope="module")
def model(cameras):
    return hnp_pyro.train(cameras, steps=0, progress=False)


@pytest.fixture(scope="module")
def sides(cameras):
    """One labelled row a class and camera, the other rows of those classes, and rows of four other new classes."""
    is_known, is_first = np.isin(cameras.y, KNOWN), np.arange(len(cameras)) % 20 == 0
    return tuple(map(cameras.take, (is_known & is_first, is_known & ~is_first, ~is_known & (cameras.split == "test"))))


def fitted(model, known, *pools):
    extra = [np.concatenate([getattr(pool, name) for pool in pools]) for name in ("x", "task")] if pools else []
    return HNPClassifier(model).fit(known.x, known.y, known.task, *extra)


def nll(classifier, rows):
    probs = classifier.predict_proba(rows.x, rows.task)
    return -np.log(probs[np.arange(len(rows)), np.searchsorted(classifier.classes_, rows.y)]).mean()


def test_unlabelled_rows_help_in_even_uneven_and_mixed_pools(model, sides):
    known, rest, outside = sides
    uneven = rest.take((rest.y == KNOWN[0]) | (np.arange(len(rest)) % 4 == 0))
    for queries, others in (rest, []), (uneven, []), (rest, [outside.take(np.arange(0, len(outside), 2))]):
        plain, helped = fitted(model, known), fitted(model, known, queries, *others)
        assert nll(helped, queries) < 0.9 * nll(plain, queries)
        assert helped.score(queries.x, queries.y, task=queries.task) >= plain.score(
            queries.x, queries.y, task=queries.task
        )


def test_unlabelled_rows_reach_both_z_and_w(jittered, pools):
    pool = pools["classification"].take(np.isin(pools["classification"].y, ["class 0", "class 1"]))
    model, known = jittered("classification"), pool.take(np.arange(0, len(pool), 8))
    plain, helped = (each.conditioned_._views[None][0] for each in (fitted(model, known), fitted(model, known, pool)))
    assert not torch.allclose(plain.z, helped.z)
    assert not torch.allclose(plain.over_w.mean, helped.over_w.mean)


def test_with_unlabelled_rows_order_names_other_queries_and_pickling_do_not_matter(model, sides):
    known, rest, _ = sides
    classifier = fitted(model, known, rest)
    probs = classifier.predict_proba(rest.x, rest.task)
    renamed = Pool(known.x, label=9 - np.unique(known.y, return_inverse=True)[1], task=known.task)
    shuffled = fitted(model, renamed, rest.take(np.random.default_rng(0).permutation(len(rest))))
    np.testing.assert_allclose(shuffled.predict_proba(rest.x, rest.task)[:, ::-1], probs, atol=1e-4)
    copy = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_allclose(copy.predict_proba(rest.x[:1], rest.task[:1]), probs[:1], atol=1e-5)


def test_a_task_may_have_only_unlabelled_rows_or_none_at_all(model, sides):
    known, rest, _ = sides
    known, dim = known.take(known.task == "sharp"), rest.take(rest.task == "dim")
    helped = fitted(model, known, rest.take(rest.task != "foggy"))
    assert nll(helped, dim) < nll(fitted(model, known), dim)
    assert helped.score(rest.x, rest.y, task=rest.task) > 0.5


def test_empty_tiny_and_oversized_pools(model, sides, monkeypatch):
    known, rest, _ = sides
    plain = fitted(model, known).predict_proba(rest.x, rest.task)
    assert (fitted(model, known, rest.take(np.arange(0))).predict_proba(rest.x, rest.task) == plain).all()
    np.testing.assert_allclose(fitted(model, known, rest.take([0])).predict_proba(rest.x, rest.task), plain, atol=0.1)
    assert HNPClassifier().fit([0, 5], ["a", "b"], unlabeled=[1]).predict([0.5, 4.5]).tolist() == ["a", "b"]
    whole = fitted(model, known, rest).predict_proba(rest.x, rest.task)
    monkeypatch.setattr(unlabelled, "CHUNK", 50)
    np.testing.assert_allclose(fitted(model, known, rest).predict_proba(rest.x, rest.task), whole, atol=1e-4)
    monkeypatch.setattr(unlabelled, "MOST_ROWS", 100)
    assert fitted(model, known, rest).conditioned_.guessed.mask.sum() == 100


def test_novelty_ranks_other_classes_first_whatever_else_is_given(model, sides):
    known, rest, outside = sides
    classifier = fitted(model, known)
    inner, outer = (classifier.novelty(rows.x, rows.task) for rows in (rest, outside))
    inner_doubt, outer_doubt = (-classifier.predict_proba(rows.x, rows.task).max(1) for rows in (rest, outside))
    assert (outer[:, None] > inner).mean() > max(0.7, (outer_doubt[:, None] > inner_doubt).mean())
    np.testing.assert_allclose(
        fitted(model, known, outside).novelty(outside.x[:3], outside.task[:3]), outer[:3], atol=1e-5
    )


@pytest.mark.parametrize(("shots", "cameras_known"), [(1, 3), (5, 3), (8, 2)])
def test_a_saved_model_abstains_at_about_the_rate_asked_for(model, cameras, tmp_path, shots, cameras_known):
    hnp_pyro.save(model, tmp_path)
    new = cameras.take(cameras.split == "test")
    is_known = (np.arange(len(new)) % 20 < shots) & np.isin(new.task, ["sharp", "foggy", "dim"][:cameras_known])
    classifier, rest = fitted(hnp_pyro.load(tmp_path), new.take(is_known)), new.take(~is_known)
    for rate in 0.15, 0.4:
        labels = classifier.predict(rest.x, rest.task, abstain=rate)
        is_answered = labels.astype(bool)
        assert rate / 3 < 1 - is_answered.mean() < 1.5 * rate
        assert (labels[is_answered] == classifier.predict(rest.x, rest.task)[is_answered]).all()


def test_one_row_a_class_needs_calibration_to_abstain(cameras, sides):
    known, rest, outside = sides
    model, known = hnp_pyro.build(cameras), known.take(known.task == "sharp")
    with pytest.raises(InputError, match="second row.*hnp_pyro.calibrate"):
        fitted(model, known).predict(rest.x, rest.task, abstain=0.05)
    with pytest.raises(InputError, match="two classes with two rows"):
        hnp_pyro.calibrate(model, outside.take([0, 20]))
    hnp_pyro.calibrate(model, outside)
    classifier = fitted(model, known)
    assert classifier.is_novel(outside.x, outside.task).mean() > 2 * classifier.is_novel(rest.x, rest.task).mean()


def lost_and_caught(model, sizes, noise, width, rate, draws):
    """The shares of known and of other rows that are called novel, for Gaussian classes of the given sizes."""
    rng, y, asked, shares = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes), np.arange(400) % 8, []
    for _ in range(draws):
        centres = rng.normal(size=(8, width))
        x, queries = (centres[each] + noise * rng.normal(size=(len(each), width)) for each in (y, asked))
        is_novel = HNPClassifier(model).fit(x, y).is_novel(queries, rate=rate)
        shares.append([is_novel[asked < len(sizes)].mean(), is_novel[asked >= len(sizes)].mean()])
    return np.mean(shares, 0)


@pytest.mark.parametrize(("sizes", "width", "draws"), [([4] * 4, 128, 8), ([4] * 4, 12, 8), ([200, 60, 20], 12, 2)])
def test_the_untrained_prior_abstains_at_about_the_rate_asked_for(sizes, width, draws):
    lost, caught = lost_and_caught(None, sizes, 0.7, width, 0.1, draws)
    assert 0.04 < lost < 0.15 and caught > 0.6


def test_labelled_rows_correct_a_calibration_on_tighter_classes():
    rng, y = np.random.default_rng(1), np.arange(30).repeat(25)
    x = rng.normal(size=(30, 128))[y] + 1.4 * rng.normal(size=(750, 128))
    model = hnp_pyro.train(Pool(x, label=y), steps=0, progress=False)
    one_row, many_rows = (lost_and_caught(model, [size] * 4, 1.8, 128, 0.1, draws=3)[0] for size in (1, 100))
    assert one_row > 0.25 and 0.05 < many_rows < 0.15


def test_abstaining_ignores_row_order_class_names_and_other_queries(sides):
    _, rest, outside = sides
    known = rest.take(np.arange(0, len(rest), 7))
    other = known.take(np.random.default_rng(0).permutation(len(known)))
    other = Pool(other.x, label=9 - np.unique(other.y, return_inverse=True)[1], task=other.task)
    is_novel = fitted(None, known).is_novel(outside.x, outside.task, 0.2)
    assert 0 < is_novel.mean() < 1
    assert (fitted(None, other).is_novel(outside.x[::2], outside.task[::2], 0.2) == is_novel[::2]).all()


def test_bad_requests_are_refused(model, cameras, sides):
    known, rest, _ = sides
    classifier, paper = fitted(model, known), hnp_pyro.build(cameras, "paper", ways=4)
    for message, call in {
        "unlabeled_task=": lambda: HNPClassifier(model).fit(known.x, known.y, known.task, rest.x),
        "pass those too": lambda: HNPClassifier(model).fit(known.x, known.y, known.task, None, rest.task),
        "features": lambda: HNPClassifier(model).fit(known.x, known.y, known.task, rest.x[:, 1:], rest.task),
        "cannot use unlabelled rows": lambda: fitted(paper, known, rest),
        "cannot score novelty": lambda: fitted(paper, known).novelty(rest.x, rest.task),
        "from 0.01 to 0.5, not 5": lambda: classifier.predict(rest.x, rest.task, abstain=5),
        "not 0": lambda: classifier.suggest(rest.x, rest.task, n=0),
        "the 2 candidates": lambda: classifier.suggest(rest.x[:2], rest.task[:2], n=3),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.fixture(scope="module")
def smooth():
    return hnp_pyro.build(gp_pool(40), options={"transformers": False})


def test_the_gain_is_the_change_that_refitting_makes_in_all_tasks(smooth, monkeypatch):
    monkeypatch.setattr(smooth, "prediction_samples", (1, 1))
    known_x, known_task = np.tile([-3.0, -2.0, -1.0, 0.0], 2), np.repeat(["a", "b"], 4)
    x, task = np.array([1.0, 1.1, 1.3, 0.5, 2.0]), np.array(["a", "b", "b", "a", "c"])
    regressor = HNPRegressor(smooth).fit(known_x, np.sin(known_x), known_task)
    mean, std = regressor.predict(x, task, return_std=True)

    def change(row, y):
        rows = np.append(known_x, x[row]), np.append(np.sin(known_x), y), np.append(known_task, task[row])
        return (HNPRegressor(smooth).fit(*rows).predict(x, task) - mean) ** 2

    gains = [
        np.mean([change(row, mean[row] + side * std[row]) for side in (-1, 1)], 0).clip(max=std**2).sum()
        for row in range(len(x))
    ]
    (row,), (gain,) = regressor.suggest(x, task, return_gain=True)
    assert row == np.argmax(gains)
    assert gain == pytest.approx(max(gains) / np.sum(std**2), rel=0.05)


def test_suggestions_beat_random_labels():
    rng, x = np.random.default_rng(0), np.linspace(-3, 3, 60)
    model, errors = hnp_pyro.build(gp_pool(40), options={"transformers": False}), []
    y = np.sin(2 * x)
    picks = 1 + HNPRegressor(model).fit(x[:1], y[:1]).suggest(x[1:], n=9)
    for rows in picks, *(1 + rng.permutation(59)[:9] for _ in range(9)):
        rows = np.append(rows, 0)
        errors.append(np.mean((HNPRegressor(model).fit(x[rows], y[rows]).predict(x) - y) ** 2))
    assert errors[0] < np.quantile(errors[1:], 0.25)


def test_every_variant_suggests_batches_with_duplicates_last(jittered, pools, kind, variant):
    pool, model = pools[kind], jittered(kind, variant)
    if kind == "classification":
        pool = pool.take(np.isin(pool.y, np.unique(pool.y)[:5]))
        estimator, known, distinct = HNPClassifier(model), pool.take(np.arange(0, 40, 8)), pool.take([1, 49, 97])
    else:
        estimator, known, distinct = HNPRegressor(model), pool.take([0, 1, 10]), pool.take([12, 22, 32])
    x, task = distinct.x.repeat(2, 0) + 1e-3 * np.arange(6)[:, None], distinct.task.repeat(2)
    estimator.fit(known.x, known.y, known.task)
    before, samples = estimator.predict(x, task), model.prediction_samples
    rows = estimator.suggest(x, task, n=6)
    assert sorted(rows[:3] // 2) == [0, 1, 2] and sorted(rows) == list(range(6))
    assert model.prediction_samples == samples and (estimator.predict(x, task) == before).all()


def test_suggestions_along_a_long_series_go_to_its_gaps():
    hours = np.arange(200.0)
    gap = ((hours > 40) & (hours < 52)) | ((hours > 100) & (hours < 170))
    is_known = ~gap & (hours % 2 == 0)
    regressor = HNPRegressor(window=24).fit(hours[is_known], np.sin(hours[is_known] / 3))
    candidates = hours[~is_known]
    picks = candidates[regressor.suggest(candidates, n=8)]
    assert gap[picks.astype(int)].all() and len(set(picks)) == 8
    assert ((picks > 120) & (picks < 150)).any()


def test_suggestions_from_a_sample_name_the_callers_rows(smooth, monkeypatch):
    monkeypatch.setattr(suggestions, "MOST_CANDIDATES", 30)
    monkeypatch.setattr(suggestions, "MOST_WITNESSES", 10)
    monkeypatch.setattr(suggestions, "VALUES_AT_ONCE", 1)
    x = np.append(np.zeros(100), np.full(100, 3.0))
    assert x[HNPRegressor(smooth).fit([0, 0.1], [1, 1]).suggest(x)] == 3

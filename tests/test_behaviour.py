"""What the default variant promises even untrained: sensible sharing, honest bands, and any shape of episode."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.datasets import load_wine
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hnp_pyro
from hnp_pyro import HNPClassifier, HNPRegressor
from hnp_pyro.data.synthetic import GaussianProcess, camera_pool

GRID = np.linspace(-2, 2, 41)


def wave(x):
    return np.sin(3 * x) + 0.5 * np.cos(5 * x)


def nll(y, mean, std):
    return -norm.logpdf(y, mean, std).mean()


def sparse_task_nll(other_function):
    rng = np.random.default_rng(0)
    own, other = np.linspace(-1.8, 1.8, 6), rng.uniform(-2, 2, 30)
    x, y, task = own, wave(own), ["own"] * 6
    if other_function:
        x, y, task = np.r_[x, other], np.r_[y, other_function(other)], task + ["other"] * 30
    regressor = HNPRegressor().fit(x, y + 0.02 * rng.normal(size=len(y)), task=task)
    return nll(wave(GRID), *regressor.predict(GRID, task="own", return_std=True))


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (-1, 0), (2, 0.5), (-0.5, -0.5)])
def test_a_related_task_helps_whatever_its_sign_gain_and_offset(gain, offset):
    assert sparse_task_nll(lambda x: gain * wave(x) + offset) < sparse_task_nll(None) - 0.4


def test_an_unrelated_task_does_no_harm():
    rng, task, harm = np.random.default_rng(0), np.repeat(["own", "other"], [6, 30]), []
    for _ in range(30):
        x = rng.uniform(-2, 2, 76)
        own, other = (GaussianProcess(rng.choice([0.3, 1.0]), noise=0.05).sample(x, rng) for _ in range(2))
        y = np.r_[own[:6], other[6:36]]
        alone, together = (HNPRegressor().fit(x[:n], y[:n], task[:n]).predict(x[36:], "own", True) for n in (6, 36))
        harm.append(nll(own[36:], *together) - nll(own[36:], *alone))
    assert np.mean(harm) < 0.1


@pytest.mark.parametrize("rows", [20, 2000])
def test_bands_widen_outside_the_data(rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, rows)
    regressor = HNPRegressor().fit(x, wave(x) + 0.05 * rng.normal(size=rows))
    inside, outside = (regressor.predict(at, return_std=True)[1] for at in (GRID / 2, np.linspace(4, 100, 500)))
    assert outside.min() > 3 * np.median(inside) and outside.min() > 0.5


def test_untrained_regressor_is_near_a_fitted_gp():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (240, 1))
    y = wave(x[:, 0]) + 0.1 * rng.normal(size=240)
    ours, theirs = (
        nll(y[40:], *regressor.fit(x[:40], y[:40]).predict(x[40:], return_std=True))
        for regressor in (HNPRegressor(), GaussianProcessRegressor(1.0 * RBF(0.5) + WhiteKernel(0.1)))
    )
    assert ours < theirs + 0.15  # the GP is told that the curve is smooth and the noise even


def test_untrained_classifier_is_near_logistic_regression():
    x, y = load_wine(return_X_y=True)
    ours, theirs = (
        classifier.fit(x[::6], y[::6]).score(x[1::2], y[1::2])
        for classifier in (HNPClassifier(), make_pipeline(StandardScaler(), LogisticRegression()))
    )
    assert ours > theirs - 0.03


def test_each_column_has_its_own_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 150)
    y = wave(x)[:, None] + [0.02, 0.4] * rng.normal(size=(150, 2))
    _, std = HNPRegressor().fit(x, y).predict(GRID / 2, return_std=True)
    assert np.median(std, 0) == pytest.approx([0.02, 0.4], rel=0.35)


def test_targets_that_are_close_by_chance_are_not_taken_for_other_units(pools):
    regressor = HNPRegressor(hnp_pyro.build(pools["regression"], "paper")).fit(
        [-3, 0, 3], [0.5, 0.503, 0.498], task="new"
    )
    assert regressor.predict([1.5], return_std=True)[1] > 0.1


@pytest.fixture(scope="module")
def cameras():
    pool = camera_pool(classes=50, rows_per_cell=12)
    new = pool.take(pool.split == "test")
    is_context = np.arange(len(new)) % 12 < 2
    return hnp_pyro.build(pool), new.take(is_context), new.take(~is_context)


def test_shuffled_labels_in_one_task_do_not_hurt_the_others(cameras):
    model, context, query = cameras
    is_bad, query, labels = context.task == "dim", query.take(query.task != "dim"), context.y.copy()
    labels[is_bad] = np.random.default_rng(0).permutation(labels[is_bad])
    shuffled, absent = (
        HNPClassifier(model)
        .fit(context.x[rows], labels[rows], context.task[rows])
        .score(query.x, query.y, task=query.task)
        for rows in (slice(None), ~is_bad)
    )
    assert absent > 0.5 and shuffled > absent - 0.02


def test_a_class_missing_from_a_task_is_borrowed_from_the_others(cameras):
    model, context, query = cameras
    context = context.take((context.task != "sharp") | (context.y != "class 45"))
    query = query.take((query.task == "sharp") & (query.y == "class 45"))
    assert HNPClassifier(model).fit(context.x, context.y, context.task).score(query.x, query.y, task="sharp") >= 0.6


def test_tasks_never_seen_in_training(cameras):
    model, context, query = cameras
    classifier = HNPClassifier(model).fit(context.x, context.y, np.char.add("new ", context.task))
    assert classifier.score(query.x, query.y, task=np.char.add("new ", query.task)) > 0.6


def test_a_known_task_in_new_units_is_rescaled(pools):
    model = hnp_pyro.build(pools["regression"])
    regressor = HNPRegressor(model).fit(GRID, 273 + np.sin(2 * GRID), task=model.spec.tasks[0])
    np.testing.assert_allclose(regressor.predict(GRID * 0.9), 273 + np.sin(1.8 * GRID), atol=0.02)


def test_inputs_from_another_origin_are_refused(pools):
    with pytest.raises(hnp_pyro.InputError, match="same origin"):
        HNPRegressor(hnp_pyro.build(pools["regression"])).fit(1.7e9 + GRID, wave(GRID))


@pytest.mark.parametrize(("scale", "offset"), [(np.r_[[40] * 5, [1] * 115], 0), (1, 100)])
def test_wide_tables_in_any_units(scale, offset):
    rng, y = np.random.default_rng(0), np.arange(600) % 3
    x = (0.4 * rng.normal(size=(3, 120))[y] + rng.normal(size=(600, 120))) * scale + offset
    for model in (None, hnp_pyro.build(hnp_pyro.Pool(x[:300], label=y[:300]))):
        assert HNPClassifier(model).fit(x[:30], y[:30]).score(x[300:], y[300:]) > 0.85


def test_tasks_that_draw_different_borders_keep_them():
    x, task = np.random.default_rng(0).normal(size=(800, 2)), np.arange(800) % 2
    y = x[np.arange(800), task] > 0
    assert HNPClassifier().fit(x[:400], y[:400], task[:400]).score(x[400:], y[400:], task=task[400:]) > 0.92


def test_training_a_model_further_leaves_the_original_alone(pools):
    model = hnp_pyro.build(pools["classification"], "paper")
    assert hnp_pyro.train(pools["classification"], model, steps=1, progress=False).record.training
    assert not model.record.training
    with pytest.raises(hnp_pyro.InputError, match="trained for classification"):
        hnp_pyro.train(pools["regression"], model)

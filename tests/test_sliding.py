import pickle

import numpy as np
import pytest

import hnp_pyro
from hnp_pyro import HNPRegressor, InputError, Pool

TIME = np.tile(np.arange(0, 30, 0.25), 2)
TASK = np.repeat(["a", "b"], len(TIME) // 2)
Y = 5 + np.sin(TIME)


@pytest.fixture(scope="module")
def model():
    return hnp_pyro.build(Pool(TIME, y=Y, task=TASK, window=8), options={"waves": 16})


@pytest.fixture(scope="module")
def fitted(model):
    return HNPRegressor(model).fit(TIME, Y, task=TASK)


def test_it_follows_a_series_many_windows_long(fitted):
    wanted = np.random.default_rng(0).uniform(0, 29, 40)
    assert np.abs(fitted.predict(wanted, task="a") - 5 - np.sin(wanted)).max() < 0.1


def test_neither_the_origin_nor_the_row_order_nor_other_queries_matter(model, fitted):
    wanted, order = np.array([20.1, 3.3, 11.7]), np.random.default_rng(0).permutation(len(TIME))
    expected = fitted.predict(wanted, task="b")
    moved = HNPRegressor(model).fit(TIME[order] + 1.7e9, Y[order], task=TASK[order])
    np.testing.assert_allclose(moved.predict(wanted + 1.7e9, task="b"), expected, atol=1e-3)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(fitted)).predict(wanted[:1], task="b"), expected[:1], atol=1e-5
    )


def test_far_from_every_row_the_answer_is_the_usual_level_and_spread(fitted):
    band = fitted.predict_band([500.0, 10.0, -80.0], task=["a", "a", "b"])
    np.testing.assert_allclose(band.mean[[0, 2]], Y.mean(), atol=0.05)
    np.testing.assert_allclose(band.high[[0, 2]] - band.low[[0, 2]], 2 * 1.96 * Y.std(), rtol=0.05)
    assert band.std[1] < band.std[0] / 2


def test_a_new_task_gets_its_units_from_the_whole_series(model):
    is_kept = (TASK == "a") | (TIME < 12)
    y, task = np.where(TASK == "b", 1000 * Y, Y), np.where(TASK == "b", "millimetres", TASK)
    regressor = HNPRegressor(model).fit(TIME[is_kept], y[is_kept], task=task[is_kept])
    mean, std = regressor.predict([5.1, 25.0], task="millimetres", return_std=True)
    assert abs(mean[0] - 1000 * (5 + np.sin(5.1))) < 100
    assert abs(mean[1] - 1000 * (5 + np.sin(25.0))) < 3 * std[1] < 4000


def test_densities_stay_with_their_rows(fitted):
    wanted = np.array([[25.0], [2.0], [99.0], [14.0]])
    y = 5 + np.sin(wanted) + [[0], [3], [0], [0]]
    assert fitted.conditioned_.log_density(wanted, np.full(4, "a"), y).argmin() == 1


def test_functions_are_drawn_within_one_window_only(fitted):
    wanted = np.linspace(10, 16, 20)
    assert np.abs(fitted.sample_y(wanted, task="a", n_samples=3) - 5 - np.sin(wanted)[:, None]).max() < 0.3
    with pytest.raises(InputError, match="one window"):
        fitted.sample_y([1.0, 20.0], task="a")


def test_the_untrained_prior_slides_along_dates():
    when = np.datetime64("2024-01-01") + (60 * TIME[:60]).astype("timedelta64[m]")
    mean = HNPRegressor(window="8h").fit(when[::2], Y[:60:2]).predict(when[21:26:2])
    np.testing.assert_allclose(mean, Y[21:26:2], atol=0.1)


def test_a_task_far_from_the_others_keeps_its_level_in_a_gap():
    is_kept = (TASK == "a") | (TIME < 12)
    y = np.where(TASK == "a", 101_325 + 40 * Y, Y)
    band = HNPRegressor(window=8).fit(TIME[is_kept], y[is_kept], task=TASK[is_kept]).predict_band([25.0, 99.0], "b")
    assert (band.low < 5).all() and (band.high > 5).all() and (band.std < 2).all()


def test_a_known_task_in_new_units_keeps_them_in_a_gap(model):
    is_kept = (TASK == "a") | (TIME < 12)
    regressor = HNPRegressor(model).fit(TIME[is_kept], 1000 + 50 * Y[is_kept], task=TASK[is_kept])
    np.testing.assert_allclose(regressor.predict([25.0, 99.0], task="b"), 1250, atol=60)

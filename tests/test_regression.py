"""The pretrained regression on the things that real tables do, and what training adds to it."""

import logging

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import hnp_pyro
from hnp_pyro import HNPRegressor, Hyperprior, InputError, Pool
from hnp_pyro.assemblies.regression import SHIPPED_WEIGHTS
from hnp_pyro.data.simulator import simulate_batch
from hnp_pyro.data.splits import split_pool
from hnp_pyro.data.synthetic import GaussianProcess, gp_pool, growth_pool
from hnp_pyro.training import checkpoint, loop, validation
from hnp_pyro.training.pretraining import pretrain

GRID = np.linspace(-1.8, 1.8, 19)


@pytest.fixture
def rows():
    """Two tasks of one noisy curve."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 40)
    return x, np.sin(2 * x) + 0.1 * rng.normal(size=40), np.repeat(["a", "b"], 20)


def band(x, y, task, model=None):
    return HNPRegressor(model).fit(x, y, task=task).predict_band(GRID, task="a")


def assert_alike(ours, clean, within):
    assert np.abs((ours.mean - clean.mean) / clean.std).max() < 3 * within
    assert np.abs(np.log(ours.std / clean.std)).mean() < within


def test_a_new_group_follows_the_known_ones_in_their_units():
    pool = growth_pool(30)
    is_later = (np.char.lstrip(pool.task, "plant ").astype(int) >= 20) & (pool.x[:, 0] > 4)
    known, later = pool.take(~is_later), pool.take(is_later)
    ours = HNPRegressor().fit(known.x, known.y, task=known.task).predict_band(later.x, task=later.task)
    assert np.abs(np.log(ours.mean / later.y)).mean() < 0.2
    assert ((ours.low < later.y) & (later.y < ours.high)).mean() > 0.88 and (ours.high / ours.low).max() < 3.5


def test_rows_entered_twice_count_once(rows):
    assert_alike(band(*(np.tile(column, 2) for column in rows)), band(*rows), within=0.1)


def test_rounded_targets_that_coincide_all_count():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, 300)
    y = np.round(x + 0.45 * rng.normal(size=300))
    assert HNPRegressor().fit(x, y).predict([0, 1, 2], return_std=True)[1] == pytest.approx((y - x).std(), rel=0.3)


@pytest.mark.parametrize("wild", [-9999, 25, 1e12])
def test_one_wild_value_changes_little(rows, wild):
    x, y, task = rows
    assert_alike(band(x, np.r_[wild, y[1:]], task), band(x[1:], y[1:], task[1:]), within=0.3)


@pytest.mark.parametrize("values", [[12.0], [12.0, 12.0, 12.0]])
def test_a_task_with_one_row_or_equal_targets_is_taken_as_it_is(rows, values):
    x, y, task = np.r_[rows[0], GRID[: len(values)]], np.r_[rows[1], values], np.r_[rows[2], ["c"] * len(values)]
    assert_alike(band(x, y, task), band(*rows), within=0.3)
    own = HNPRegressor().fit(x, y, task=task).predict_band(GRID[:1], task="c")
    assert own.low < 12 < own.high and abs(own.mean - 12) < 2
    alone = HNPRegressor().fit(GRID[: len(values)], values)
    assert alone.predict_quantiles(GRID[:1], quantiles=[0.5]) == pytest.approx(12, rel=0.1)


def test_tasks_in_different_units_still_help_each_other(rows):
    x, y, task = (column[12:] for column in rows)
    together = band(x, np.where(task == "b", 5000 * y + 1e5, y / 100), task)
    alone = band(x[:8], y[:8] / 100, "a")
    errors = [np.abs(100 * each.mean - np.sin(2 * GRID)).mean() for each in (together, alone)]
    assert errors[0] < min(0.15, errors[1])


def test_skewed_amounts_get_skewed_bands_that_stay_positive():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 150)
    regressor = HNPRegressor().fit(x, np.exp(x + 0.6 * rng.normal(size=150)))
    low, median, high = regressor.predict_quantiles(GRID, quantiles=[0.025, 0.5, 0.975]).T
    assert (low > 0).all() and np.median((high - median) / (median - low)) > 2


def test_the_density_is_in_ys_units_and_agrees_with_the_quantiles(rows):
    regressor = HNPRegressor().fit(rows[0], 300 * np.exp(rows[1]), task=rows[2])
    y = np.linspace(*regressor.predict_quantiles([0.3], task="a", quantiles=[0.05, 0.75])[0], 400)
    density = np.exp(regressor.log_density(np.full(400, 0.3), y, task="a"))
    assert np.trapezoid(density, y) == pytest.approx(0.7, abs=2e-3)


def test_each_column_is_predicted_as_it_would_be_alone(rows):
    x, y, task = rows
    columns = np.c_[y, 1e4 * np.exp(x + y)]
    both, *alone = (HNPRegressor().fit(x, each, task=task) for each in (columns, *columns.T))
    np.testing.assert_allclose(
        both.predict(x, task), np.transpose([each.predict(x, task) for each in alone]), atol=1e-3, rtol=1e-3
    )
    separately = sum(each.log_density(x, column, task=task) for each, column in zip(alone, columns.T))
    np.testing.assert_allclose(both.log_density(x, columns, task=task), separately, atol=1e-2)


def test_hundreds_of_tasks_and_as_many_that_are_new():
    rng = np.random.default_rng(0)
    x, task = rng.uniform(-2, 2, 900), np.arange(900) % 300
    regressor = HNPRegressor().fit(x, np.sin(x) + rng.normal(0, 0.5, 300)[task] + rng.normal(0, 0.1, 900), task=task)
    known, new = (regressor.predict(x, task=task + shift, return_std=True)[1] for shift in (0, 300))
    assert np.median(known) == pytest.approx(0.115, rel=0.3) and np.median(new) == pytest.approx(0.51, rel=0.3)


def test_a_hyperprior_is_passed_in_and_saved(rows, tmp_path):
    options = {"hyperprior": Hyperprior(noise=(3, 0.05), confidence=(8, 0.05)), "learned": 0}
    hnp_pyro.save(hnp_pyro.build(Pool(rows[0], y=rows[1], task=rows[2]), options=options), tmp_path)
    assert (band(*rows, hnp_pyro.load(tmp_path)).std > 8 * band(*rows).std).mean() > 0.8


@pytest.mark.parametrize(
    ("hyperprior", "message"),
    [
        ({"nose": (0, 1)}, "no 'nose'"),
        ({"noise": (0, 0)}, "positive"),
        ({"noise": ("a", 1)}, "positive"),
        ({"hypotheses": [{"lenth": 1}]}, "no 'lenth'"),
    ],
)
def test_a_faulty_hyperprior_is_refused(pools, hyperprior, message):
    with pytest.raises(InputError, match=message):
        hnp_pyro.build(pools["regression"], options={"hyperprior": hyperprior})


@pytest.fixture(scope="module")
def trained():
    return hnp_pyro.train(gp_pool(300), steps=60, batch=8, progress=False)


def mean_nll(model, noise=1e-4, units=1.0):
    rng, task, scores = np.random.default_rng(1), np.tile(gp_pool(1, 1).task, 10), []
    for _ in range(8):
        x = np.tile([-4, -2, 0, 2], 10) + 2 * rng.random(40)
        y = units * GaussianProcess(noise=noise).sample(x, rng) + 10 * (units - 1)
        scores.append(HNPRegressor(model).fit(x[:20], y[:20], task[:20]).log_density(x[20:], y[20:], task=task[20:]))
    return -np.mean(scores)


def test_training_gains_on_new_draws_of_its_data(trained):
    assert mean_nll(trained) < mean_nll(None) - 0.2


@pytest.mark.parametrize("change", [{"noise": 0.3}, {"units": 50.0}])
def test_data_unlike_the_training_data_falls_back_on_the_pretrained_model(trained, change):
    assert mean_nll(trained, **change) < mean_nll(None, **change) + 0.15


def test_features_of_your_own_are_trained_and_those_of_another_width_refused(pools):
    class Layer(nn.Linear):
        def forward(self, x, task):
            return super().forward(x).tanh()

    model = hnp_pyro.build(pools["regression"], lambda spec: hnp_pyro.default(spec, features=Layer(1, 5)))
    episode = next(hnp_pyro.episodes(model, pools["regression"], shots=1))
    loop.Trace_ELBO().loss_and_grads(model.model, model.guide, episode)
    assert model.features.weight.grad.any()
    model.features = Layer(1, 6)
    with pytest.raises(InputError, match="6 wide, not 5"):
        model.condition(episode.context)


def test_training_on_groups_validates_on_other_groups_and_says_when_it_gained_nothing(caplog, monkeypatch):
    monkeypatch.setattr(validation, "NEW_GROUP_EPISODES", 2)
    split = split_pool(pool := growth_pool(10))
    assert len(set(split.val.task)) == 2 and not set(split.val.task) & set(split.train.task)
    with caplog.at_level(logging.WARNING):
        model = hnp_pyro.train(
            pool, steps=1, batch=1, learning_rate=1e-9, task_weights=dict.fromkeys(pool.task, 2.0), progress=False
        )
    assert "gained nothing" in caplog.text and model.spec.tasks == ()
    episode = validation.validation_episodes(model, split, model.settings)[0]
    assert episode.target.mask.any(-1).sum() == 2 and episode.context.mask.any(-1).sum() == 10


def test_the_simulator_gives_finite_tables():
    for seed in range(150):
        episode = simulate_batch(np.random.default_rng(seed))
        assert all(part.isfinite().all() for side in (episode.context, episode.target) for part in (side.x, side.y))


def test_pretraining_resumes_to_the_same_weights_and_they_fit_the_shipped_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint.Progress, "is_due", True)
    unbroken, step = pretrain(tmp_path / "unbroken", steps=2), loop.Run._step

    def interrupted(run, rng):
        if run.state.step:
            raise KeyboardInterrupt
        return step(run, rng)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Run, "_step", interrupted)
        pretrain(tmp_path / "broken", steps=2)
    assert pretrain(tmp_path / "broken", steps=2, resume=True).read_bytes() == unbroken.read_bytes()
    ours, shipped = map(safetensors.torch.load_file, (unbroken, SHIPPED_WEIGHTS))
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in shipped.items()}
    assert (
        SHIPPED_WEIGHTS.stat().st_size < 2**21
        and torch.cat([each.flatten() for each in ours.values()]).isfinite().all()
    )

"""Metrics, controls and the report, checked against cases whose answers are known."""

import json
import re
from html import escape
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import hnp_pyro
from hnp_pyro import InputError, Pool, controls
from hnp_pyro.cli import main
from hnp_pyro.contract import Settings
from hnp_pyro.data.synthetic import GaussianProcess, gp_pool
from hnp_pyro.evaluation import Rows, difference, draw_episodes, held_out_rows, plan_trial, reliability, score
from hnp_pyro.reporting import findings
from hnp_pyro.reporting.borrowing import borrowing
from hnp_pyro.training import validation


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(controls, "TUNING_EPISODES", 4)


def normal(moments):
    return SimpleNamespace(
        moments=moments,
        log_density=lambda x, task, y: stats.norm.logpdf(y, *moments(x, task)).sum(1),
        quantiles=lambda x, task, levels: stats.norm.ppf(levels, *(each[..., None] for each in moments(x, task))),
    )


def test_regression_metrics_of_the_true_distribution():
    pool = Pool(np.zeros(20_000), y=np.random.default_rng(0).normal(0, 2, 20_000))
    episodes = list(draw_episodes(pool, Settings(shots=1, queries=100), 100))
    true, narrow = (score(lambda *_, s=s: normal(lambda x, task: (0 * x, 0 * x + s)), episodes) for s in (2, 1))
    for metric, expected in {"NLL": stats.norm(0, 2).entropy(), "RMSE": 2, "95% coverage %": 95}.items():
        assert abs(true.overall[metric].value - expected) < 2 * true.overall[metric].half_width < 0.05 * expected
    assert all(abs(point["observed"] - point["stated"]) < 0.02 for point in reliability(true))
    assert all(point["observed"] < point["stated"] - 0.05 for point in reliability(narrow))
    assert difference(true, narrow)["RMSE"] == (0, 0)  # paired: the episodes' own scatter cancels


def test_classification_metrics_count_each_class_alike():
    target = Rows(np.zeros((4, 1)), np.array([0, 0, 0, 1]), np.full(4, "a"))
    always_first = SimpleNamespace(probabilities=lambda x, task: np.tile([0.9, 0.1], (len(x), 1)))
    result = score(lambda *_: always_first, [(target, target)] * 2)
    expected = {"accuracy %": 50, "NLL": -np.log(0.09) / 2, "calibration error": 0.4}
    assert {name: value for name, (value, _) in result.overall.items()} == pytest.approx(expected)
    assert reliability(result) == [pytest.approx({"stated": 0.9, "observed": 0.5, "share": 1})]


def test_the_pooled_gp_comes_near_the_exact_posterior():
    def exact(x, y, task):
        return normal(lambda at, task: [each[:, None] for each in GaussianProcess().predict(*x.T, *y.T, *at.T)])

    episodes = list(draw_episodes(gp_pool(30, seed=1), Settings(shots=4), 30))
    methods = controls.controls(gp_pool(30), Settings(shots=4)) | {"exact": exact}
    nll = {name: score(method, episodes).overall["NLL"].value for name, method in methods.items()}
    assert abs(nll["pooled GP"] - nll["exact"]) < 0.1
    assert nll["pooled GP"] < nll["per-task GP"] < nll["context mean"]


def test_the_classifiers_are_calibrated_whatever_the_columns_units(monkeypatch):
    monkeypatch.setattr(controls, "TUNING_EPISODES", 12)
    rng, label = np.random.default_rng(0), np.arange(600) % 3
    x = (2 * np.eye(4)[label] + rng.normal(size=(600, 4))) * [1, 1e-3, 10, 1e4] + 1e5
    pool, settings = Pool(x, label=label, task=np.arange(600) % 2), Settings(ways=3, shots=4)
    for method in controls.controls(pool.take(np.arange(300)), settings).values():
        result = score(method, draw_episodes(pool.take(np.arange(300, 600)), settings, 15)).overall
        assert result["accuracy %"].value > 70 and result["calibration error"].value < 0.08


def test_borrowing_finds_the_one_context_that_a_method_uses():
    def copies_the_lender(x, y, task):
        return normal(lambda at, _: (0 * at + y[task == "lender"].sum(), 0 * at + 1))

    rows = Rows(np.zeros((3, 1)), np.full((3, 1), 2.0), np.array(["a", "b", "lender"]))
    found = borrowing(copies_the_lender, [(rows, rows)] * 2)
    assert {name: rise.value for name, rise in found["a"].items()} == pytest.approx({"a": 0, "b": 0, "lender": 2})


@pytest.mark.parametrize("has_split", [True, False])
def test_controls_are_tuned_away_from_the_scored_rows(pools, has_split, monkeypatch):
    pool = pools["classification"]
    pool = Pool(pool.x, label=pool.y, task=pool.task, split=pool.split if has_split else None)
    model = hnp_pyro.build(pool)
    model.record.training["data"] = pool.fingerprint()
    monkeypatch.setattr(findings, "controls", lambda tuning, settings: tuning)
    trial = plan_trial(model, pool, None, None, 2, None, 0)
    assert not set(findings._tuned_controls(pool, trial)[0].y) & set(trial.pool.y)


def test_the_first_episodes_classes_get_their_own_names():
    label = np.arange(60) % 10
    pool = Pool(label.astype(float), label=label)
    trial = plan_trial(hnp_pyro.build(pool), pool, 4, 1, 2, None, 0)
    target = next(iter(trial))[1]
    assert (trial.first_classes()[target.y].astype(float) == target.x[:, 0]).all()


def test_the_page_is_self_contained_and_names_stay_text(pools, kind, tmp_path, capsys):
    pool, odd = pools[kind], "<script>$\\x$ {{ 1 }} 潮 "
    targets = {"y": pool.y, "episode": pool.episode} if kind == "regression" else {"label": np.char.add(odd, pool.y)}
    pool = Pool(pool.x, task=np.char.add(odd, pool.task), **targets)
    model = hnp_pyro.build(pool)
    curve = [{"step": step, "loss": loss, "val_nll": 1.0} for step, loss in enumerate([None, 3.0, 2.0])]
    model.record.training = {"data": pool.fingerprint(), "curve": curve, "best_step": 0}
    hnp_pyro.save(model, tmp_path / "model")
    pool.save(tmp_path / "pool.npz")
    command = ["evaluate", str(tmp_path / "model"), str(tmp_path / "pool.npz"), "--episodes", "3"]
    assert main([*command, "--report", str(tmp_path / "report.html"), "--json"]) == 0

    numbers, page = json.loads(capsys.readouterr().out), (tmp_path / "report.html").read_text("utf-8")
    expected = hnp_pyro.evaluate(model, pool, episodes=3).overall["NLL"]
    assert numbers["methods"]["model"]["overall"]["NLL"] == pytest.approx(expected._asdict())
    assert len(numbers["methods"]) == 4 and set(numbers["borrowing"]) == set(pool.task)
    assert f"{expected.value:.3f} ± " in page and page.count("<h2>") == 6
    assert "<script" not in page and escape(pool.task[0]) in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_a_report_is_not_written_over_the_data(pools, jittered, tmp_path):
    with pytest.raises(InputError, match="should end in .html"):
        hnp_pyro.report(jittered("regression"), pools["regression"], tmp_path / "tides.csv")
    with pytest.raises(InputError, match="saved model's own file"):
        hnp_pyro.report(jittered("regression"), pools["regression"], json=tmp_path / "config.json")


def test_training_rows_are_scored_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_EPISODES", 1)
    pool = gp_pool(20)
    model = hnp_pyro.train(pool, steps=0, batch=1, progress=False)
    assert len(held_out_rows(model, pool)[0]) == len(pool) // 10
    assert len(held_out_rows(model, gp_pool(20, seed=1))[0]) == len(pool)
    for rows in np.arange(len(pool))[::-1], np.arange(len(pool) // 2):
        with pytest.raises(InputError, match="rows that trained the model"):
            held_out_rows(model, pool.take(rows))
        assert len(held_out_rows(model, pool.take(rows), "all")[0]) == len(rows)

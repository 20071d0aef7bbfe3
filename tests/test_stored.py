"""Models and pools in each released format still open, and predict what they did when they were saved.

Never regenerate a folder under tests/stored: a new format gets a new one, and the old ones a migration.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hnp_pyro
from hnp_pyro.storage import MODEL_FORMAT

STORED = Path(__file__).parent / "stored"
FORMAT_1 = STORED / "format-1"
MODELS, TRAINED = (sorted(path.parent for path in STORED.glob(f"*/*/{name}.txt")) for name in ("predictions", "bands"))
DATA = {"trained-regression": "curves.npz", "trained-window": "series.npz", "options-columns": "columns.npz"}


def named(folder):
    return f"{folder.parent.name}/{folder.name}"


def predictions(model, pool):
    context, query = pool.take(np.arange(0, 24, 2)), pool.take(np.arange(1, 24, 2))
    if pool.kind == "classification":
        return hnp_pyro.HNPClassifier(model).fit(context.x, context.y, context.task).predict_proba(query.x, query.task)
    regressor = hnp_pyro.HNPRegressor(model).fit(context.x, context.y, context.task)
    return np.hstack(regressor.predict(query.x, query.task, return_std=True))


def test_every_stored_model_is_tested_and_the_current_format_is_among_them():
    assert sorted(MODELS + TRAINED) == sorted(path.parent for path in STORED.glob("*/*/config.json"))
    versions = {json.loads((folder / "config.json").read_text())["format_version"] for folder in MODELS + TRAINED}
    assert versions == set(range(1, MODEL_FORMAT + 1))


@pytest.mark.parametrize("folder", TRAINED, ids=named)
def test_a_trained_regression_model_gives_the_bands_that_it_did(folder):
    pool = hnp_pyro.read_pool(STORED / "format-2" / DATA[folder.name])
    context, query = (pool.take(np.arange(start, len(pool), 5)) for start in (0, 2))
    regressor = hnp_pyro.HNPRegressor(hnp_pyro.load(folder)).fit(context.x, context.y, context.task)
    bands = np.hstack(regressor.predict_band(query.x, query.task))
    np.testing.assert_allclose(bands, np.loadtxt(folder / "bands.txt"), atol=5e-3, rtol=2e-3)


@pytest.mark.parametrize("folder", MODELS, ids=named)
def test_a_stored_model_predicts_as_it_did(folder):
    model = hnp_pyro.load(folder)
    pool = hnp_pyro.read_pool(FORMAT_1 / f"{model.spec.kind}.npz")
    np.testing.assert_allclose(predictions(model, pool), np.loadtxt(folder / "predictions.txt"), atol=2e-3)


def test_a_format_1_model_can_be_saved_again(kind, tmp_path):
    model, pool = hnp_pyro.load(FORMAT_1 / f"default-{kind}"), hnp_pyro.read_pool(FORMAT_1 / f"{kind}.npz")
    hnp_pyro.save(model, tmp_path)
    np.testing.assert_array_equal(predictions(hnp_pyro.load(tmp_path), pool), predictions(model, pool))


def test_an_earlier_regression_model_only_predicts():
    model, pool = hnp_pyro.load(FORMAT_1 / "default-regression"), hnp_pyro.read_pool(FORMAT_1 / "regression.npz")
    regressor = hnp_pyro.HNPRegressor(model).fit(pool.x[:12], pool.y[:12, 0], pool.task[:12])
    assert regressor.sample_y(pool.x[12:20], pool.task[12:20], n_samples=3).std(1).min() > 0
    assert len(set(regressor.suggest(pool.x[12:40], pool.task[12:40], n=2))) == 2
    with pytest.raises(hnp_pyro.InputError, match="only predicts"):
        hnp_pyro.train(pool, model, steps=1, batch=64, progress=False)


def test_a_format_1_classifier_can_be_trained_further():
    model = hnp_pyro.load(FORMAT_1 / "default-classification")
    pool = hnp_pyro.read_pool(FORMAT_1 / "classification.npz")
    curve = hnp_pyro.train(pool, model, steps=3, learning_rate=1e-3, progress=False).record.training["curve"]
    assert 0 < abs(curve[-1]["val_nll"] - curve[0]["val_nll"]) < 0.5


def test_a_format_1_model_of_your_own_builder_is_migrated(tmp_path):
    def mine(spec):
        return hnp_pyro.default(spec)

    stored, pool = FORMAT_1 / "default-regression", hnp_pyro.read_pool(FORMAT_1 / "regression.npz")
    config = shutil.copytree(stored, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"variant": "custom:mine"}))
    ours = predictions(hnp_pyro.load(config.parent, custom=[mine]), pool)
    np.testing.assert_allclose(ours, np.loadtxt(stored / "predictions.txt"), atol=2e-3)

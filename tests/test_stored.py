"""Models and pools in each released format still open, and predict what they did when they were saved.

Never regenerate a folder under tests/stored: a new format gets a new one, and the old ones a migration.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import hnp_pyro
from hnp_pyro.storage import MODEL_FORMAT

MODELS = sorted(path.parent for path in (Path(__file__).parent / "stored").glob("*/*/config.json"))
FORMAT_1 = Path(__file__).parent / "stored" / "format-1"


def predictions(model, pool):
    context, query = pool.take(np.arange(0, 24, 2)), pool.take(np.arange(1, 24, 2))
    if pool.kind == "classification":
        return hnp_pyro.HNPClassifier(model).fit(context.x, context.y, context.task).predict_proba(query.x, query.task)
    regressor = hnp_pyro.HNPRegressor(model).fit(context.x, context.y, context.task)
    return np.hstack(regressor.predict(query.x, query.task, return_std=True))


def test_every_assembly_is_stored_in_each_format_that_changed_it():
    assert Counter(folder.parent.name for folder in MODELS) == {"format-1": 4, f"format-{MODEL_FORMAT}": 2}


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_stored_model_predicts_as_it_did(folder):
    model = hnp_pyro.load(folder)
    pool = hnp_pyro.read_pool(FORMAT_1 / f"{model.spec.kind}.npz")
    np.testing.assert_allclose(predictions(model, pool), np.loadtxt(folder / "predictions.txt"), atol=2e-3)


def test_a_format_1_model_can_be_saved_again_and_trained_further(kind, tmp_path):
    model, pool = hnp_pyro.load(FORMAT_1 / f"default-{kind}"), hnp_pyro.read_pool(FORMAT_1 / f"{kind}.npz")
    hnp_pyro.save(model, tmp_path)
    np.testing.assert_array_equal(predictions(hnp_pyro.load(tmp_path), pool), predictions(model, pool))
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

"""Models and pools in each released format still open, and predict what they did when they were saved.

Never regenerate a folder under tests/stored: a new format gets a new one, and the old ones a migration.
"""

from pathlib import Path

import numpy as np
import pytest

import hnp_pyro

MODELS = sorted(path.parent for path in (Path(__file__).parent / "stored").glob("*/*/config.json"))


def predictions(model, pool):
    context, query = pool.take(np.arange(0, 24, 2)), pool.take(np.arange(1, 24, 2))
    if pool.kind == "classification":
        return hnp_pyro.HNPClassifier(model).fit(context.x, context.y, context.task).predict_proba(query.x, query.task)
    regressor = hnp_pyro.HNPRegressor(model).fit(context.x, context.y, context.task)
    return np.hstack(regressor.predict(query.x, query.task, return_std=True))


def test_every_assembly_is_stored():
    assert len([folder for folder in MODELS if folder.parent.name == "format-1"]) == 4


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_stored_model_predicts_as_it_did(folder):
    model = hnp_pyro.load(folder)
    pool = hnp_pyro.read_pool(folder.parent / f"{model.spec.kind}.npz")
    np.testing.assert_allclose(predictions(model, pool), np.loadtxt(folder / "predictions.txt"), atol=2e-3)

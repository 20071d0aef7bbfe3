import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import hnp_pyro
from hnp_pyro import HNPClassifier, HNPRegressor, InputError


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=60, freq="h"), "wind": rng.normal(size=60)})
    rows["site"] = np.tile(["north", "south"], 30)
    rows["heat"], rows["noise"] = 2 * rows["wind"] + 1, 1000 - 50 * rows["wind"]
    return rows.assign(sky=np.where(rows["wind"] > 0, "clear", "grey"))


def model_pool(frame):
    return hnp_pyro.read_table(frame, ["when", "wind"], ["heat", "noise"], "site")


@pytest.fixture(scope="module")
def model(frame):
    return hnp_pyro.build(model_pool(frame), options={"waves": 12})


@pytest.fixture(scope="module")
def fitted(model, frame):
    return HNPRegressor(model).fit(frame, frame[["heat", "noise"]])


def test_a_frame_is_matched_to_the_trained_names_and_dates(model, frame, fitted):
    x = np.c_[1704067200 + 3600 * np.arange(60), frame["wind"]]
    by_position = HNPRegressor(model).fit(x, frame[["heat", "noise"]].to_numpy(), task=frame["site"].to_numpy())
    expected = by_position.predict(x, task=frame["site"])
    respelled = frame.iloc[:, ::-1].assign(when=frame["when"].dt.strftime("%d %b %Y %H:%M")).rename(columns=str.upper)
    zoned = frame.assign(when=frame["when"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").dt.as_unit("s"))
    for query in frame, respelled:
        np.testing.assert_allclose(fitted.predict(query), expected)
    np.testing.assert_allclose(by_position.predict(zoned), expected)
    assert list(fitted.feature_names_in_) == ["when", "wind"]


def test_targets_are_matched_by_name_and_come_back_in_the_users_order(model, frame, fitted):
    swapped = HNPRegressor(model).fit(frame, frame[["noise", "heat"]])
    np.testing.assert_allclose(swapped.predict(frame)[:, ::-1], fitted.predict(frame))


def test_a_table_with_reordered_columns_is_read_in_the_models_order(model, frame):
    other = frame.iloc[:, ::-1].rename(columns=str.upper)
    assert hnp_pyro.read_table(other, "w*", model=model).fingerprint() == model_pool(frame).fingerprint()


def test_the_density_and_the_score_match_targets_by_name(model, frame, fitted):
    y, swapped = frame[["heat", "noise"]], frame[["noise", "heat"]]
    expected, other = fitted.log_density(frame, y), HNPRegressor(model).fit(frame, swapped)
    assert expected.shape == (60,) and (expected > fitted.log_density(frame, y + [5, 0])).all()
    for estimator, targets in (fitted, swapped), (other, y), (other, swapped.to_numpy()):
        np.testing.assert_allclose(estimator.log_density(frame, targets), expected, rtol=1e-5)
        assert estimator.score(frame, targets) == pytest.approx(fitted.score(frame, y))


def test_the_density_integrates_to_one_in_the_users_units():
    fitted = HNPRegressor().fit([0, 1, 2, 3], [-500, 900, 400, 1200])
    y = np.linspace(-2e4, 2e4, 2001)
    assert np.trapezoid(np.exp(fitted.log_density(np.full(len(y), 1.5), y)), y) == pytest.approx(1, abs=0.02)


def test_the_band_agrees_with_the_separate_calls(frame, fitted):
    band = fitted.predict_band(frame, level=0.8)
    np.testing.assert_allclose(band[:2], fitted.predict(frame, return_std=True), rtol=1e-6)
    np.testing.assert_allclose(np.stack(band[2:], -1), fitted.predict_quantiles(frame, quantiles=[0.1, 0.9]), rtol=1e-6)


def test_pandas_numpy_and_torch_give_one_answer(frame):
    x, y = frame[["wind", "heat"]], frame["sky"]
    by_name = HNPClassifier().fit(x, y, task=frame["site"].astype("category"))
    expected = by_name.predict_proba(x[["heat", "wind"]], task=frame["site"])
    codes = torch.tensor((frame["site"] == "south").to_numpy()).long()
    for same in (
        x.to_numpy(),
        torch.tensor(x.to_numpy(), requires_grad=True),
        x.astype("Float64"),
        x.to_numpy().tolist(),
    ):
        classifier = HNPClassifier().fit(same, y.tolist(), task=codes)
        np.testing.assert_allclose(classifier.predict_proba(same, task=codes.double()), expected, atol=1e-5)


def test_clone_and_pickle(frame, fitted):
    fresh = clone(fitted)
    with pytest.raises(NotFittedError):
        fresh.predict(frame)
    for copy in fresh.fit(frame, frame[["heat", "noise"]]), pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_allclose(copy.predict(frame), fitted.predict(frame))


def test_a_pipeline_routes_the_task(frame):
    x, y, task = frame[["wind"]], frame["sky"], frame["site"]
    scaled = StandardScaler().fit_transform(x)
    expected = HNPClassifier().fit(scaled, y, task=task).predict_proba(scaled, task=task)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), HNPClassifier())
        np.testing.assert_allclose(pipeline.fit(x, y, task=task).predict_proba(x, task=task), expected)
        assert (pipeline.predict(x, task=task) == y).mean() > 0.8
        assert cross_val_score(pipeline, x, y, params={"task": task}, cv=KFold(2), error_score="raise").min() > 0.7


def test_sparse_features_are_taken(frame):
    assert (
        make_pipeline(OneHotEncoder(), HNPClassifier())
        .fit(frame[["sky"]], frame["sky"])
        .score(frame[["sky"]], frame["sky"])
        == 1
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.drop(columns="wind"), "X has no column 'wind'"),
        (lambda rows: rows.assign(when=rows["when"].dt.tz_localize("Europe/Paris")), "time zone"),
        (lambda rows: rows.assign(wind=np.inf), "finite"),
        (lambda rows: rows.assign(when=45000.5), "a number where a date is expected"),
        (lambda rows: rows.assign(wind=rows["when"]), "not a finite number"),
        (lambda rows: rows.drop(columns="site"), "pass task="),
    ],
)
def test_bad_queries_are_named(frame, fitted, spoil, message):
    with pytest.raises(InputError, match=message):
        fitted.predict(spoil(frame))


def test_wrong_width_and_one_class_are_refused(fitted):
    with pytest.raises(InputError, match="3 features, but the model takes 2"):
        fitted.predict(np.zeros((4, 3)), task="north")
    with pytest.raises(InputError, match="two classes"):
        HNPClassifier().fit(np.eye(3), ["a"] * 3)

"""The estimators as scikit-learn and its users call them."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow
import pytest
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from hnp_pyro import HNPClassifier, HNPRegressor, InputError

OWN_WORDS = "it is refused with a ValueError, but in our words and not scikit-learn's"
EXPECTED_FAILURES = {
    "check_fit1d": "a vector is one column",
    "check_fit2d_predict1d": f"a vector is one column, so for a wider context {OWN_WORDS}",
    "check_n_features_in_after_fitting": OWN_WORDS,
    "check_complex_data": OWN_WORDS,
    "check_estimators_empty_data_messages": OWN_WORDS,
    "check_requires_y_none": OWN_WORDS,
}
CLASSIFIER_FAILURES = {"check_fit2d_1sample": OWN_WORDS, "check_supervised_y_2d": "a column of labels needs no warning"}
X = np.random.default_rng(0).normal(size=(12, 3))
Y, LABELS, SITES = X[:, 0] + 0.1 * X[:, 1], X[:, 0] > 0, np.arange(12) % 2


@parametrize_with_checks(
    [HNPClassifier(), HNPRegressor()],
    expected_failed_checks=lambda each: (
        EXPECTED_FAILURES | (CLASSIFIER_FAILURES if isinstance(each, HNPClassifier) else {})
    ),
    xfail_strict=True,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("rows", "column"), [(pd.DataFrame(X).add_prefix("x").assign(site=SITES), "site"), (np.c_[SITES, X], 0)]
)
def test_a_task_column_needs_no_routing(rows, column):
    known, wanted, y = slice(6, 12), slice(0, 6), Y + 3 * SITES
    expected = HNPRegressor().fit(X[known], y[known], task=SITES[known]).predict(X[wanted], task=SITES[wanted])
    predicted = cross_val_predict(HNPRegressor(task_column=column), rows, y, cv=KFold(2))
    np.testing.assert_allclose(predicted[wanted], expected, rtol=1e-5)
    by_argument = HNPClassifier().fit(X[known], LABELS[known], task=SITES[known])
    scores = cross_val_score(HNPClassifier(task_column=column), rows, LABELS, scoring="accuracy", cv=KFold(2))
    assert scores[0] == by_argument.score(X[wanted], LABELS[wanted], task=SITES[wanted])
    fitted = HNPClassifier(task_column=column).fit(rows, LABELS)
    assert fitted.n_features_in_ == 4
    with pytest.raises(InputError, match="give no others"):
        fitted.predict(rows, task="north")


@pytest.mark.parametrize("names", [[400, 500, 600], [0, 1, 2], [0.5, 1.5, 2.5], ["a", "b", "c"]])
def test_whatever_has_names_is_matched_by_them(names):
    frame = pd.DataFrame(X, columns=names)
    fitted, turned = HNPClassifier().fit(frame, LABELS), frame.iloc[:, ::-1].rename(columns=str)
    for query in (
        frame.iloc[:, ::-1],
        pyarrow.table(turned),
        turned.to_records(index=False),
        turned.to_dict("list"),
    ):
        np.testing.assert_allclose(fitted.predict_proba(query), fitted.predict_proba(X), atol=1e-6)


def test_dates_in_any_container_are_seconds():
    days = pd.date_range("2024-01-01", periods=12)
    seconds = 1704067200 + 86400 * np.arange(12)
    expected = HNPRegressor().fit(seconds, Y).predict(seconds)
    for form in (
        [datetime(2024, 1, day) for day in range(1, 13)],
        [date(2024, 1, day) for day in range(1, 13)],
        list(days),
        days,
        days.to_numpy("datetime64[D]"),
        days.to_period("D"),
    ):
        np.testing.assert_allclose(HNPRegressor().fit(form, Y).predict(form), expected, rtol=1e-5)


def test_a_date_is_one_task_in_any_unit():
    days = np.datetime64("2024-01-01") + SITES
    fitted = HNPRegressor().fit(X, Y + 3 * SITES, task=days)
    expected = fitted.predict(X, task=np.full(12, days[1]))
    for task in days[1].astype("datetime64[ns]"), pd.Timestamp("2024-01-02"), datetime(2024, 1, 2):
        np.testing.assert_array_equal(fitted.predict(X, task=task), expected)


def test_a_masked_label_task_or_weight_is_not_read():
    def masked(values):
        return np.ma.array(values, mask=np.arange(12) == 4)

    fitted = HNPClassifier().fit(X, LABELS)
    for call in (
        lambda: HNPClassifier().fit(X, masked(np.where(LABELS, "a", "b"))),
        lambda: HNPClassifier().fit(X, LABELS, task=masked(SITES)),
        lambda: fitted.score(X, masked(LABELS)),
        lambda: fitted.score(X, LABELS, sample_weight=masked(np.ones(12))),
    ):
        with pytest.raises(InputError, match="row 4"):
            call()


def test_an_argument_in_the_wrong_place_is_no_task():
    regressor, classifier = HNPRegressor().fit(X, Y), HNPClassifier().fit(X, LABELS)
    for method, argument in (
        (regressor.predict, True),
        (regressor.predict_band, 0.9),
        (regressor.predict_quantiles, [0.1, 0.9]),
        (regressor.sample_y, np.int64(5)),
        (classifier.suggest, 2),
        (classifier.is_novel, 0.05),
    ):
        with pytest.raises(InputError, match="in the place of the task"):
            method(X[:2], argument)
    with pytest.raises(InputError, match="in the place of the task"):
        HNPRegressor().fit(X, Y, np.linspace(0.5, 1, 12))
    numbered = HNPClassifier().fit(X, LABELS, SITES)
    np.testing.assert_array_equal(numbered.predict_proba(X, 1), numbered.predict_proba(X, task="1"))
    np.testing.assert_array_equal(numbered.predict_proba(X, task=7), numbered.predict_proba(X, "7"))


def test_amounts_are_no_classes():
    with pytest.raises(InputError, match="HNPRegressor"):
        HNPClassifier().fit(X, Y)


def test_every_kind_of_random_state_draws():
    fitted = HNPRegressor().fit(X, Y)
    for seeded in np.int64, np.random.RandomState, np.random.default_rng:
        first, again, other = (fitted.sample_y(X, random_state=seeded(seed)) for seed in (3, 3, 4))
        assert (first == again).all() and (first != other).any()
    assert (fitted.sample_y(X, random_state=None) != fitted.sample_y(X, random_state=None)).any()

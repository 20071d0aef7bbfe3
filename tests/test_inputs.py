"""Text, categorical and empty input cells."""

import json

import numpy as np
import pandas as pd
import pytest

import hnp_pyro
from hnp_pyro import HNPClassifier, HNPRegressor, InputError, predict_table, read_table
from hnp_pyro.cli import main
from hnp_pyro.evaluation import check_compatible

CONTEXT = pd.DataFrame({"dose": [1.0, np.nan, 3, 8], "diet": ["oats", "hay", None, "oats"], "age": [2, 4, 6, 8.0]})
QUERY = pd.DataFrame({"dose": [np.nan, 100], "diet": ["corn", "oats "], "age": [5, np.nan]})
# dose; diet empty, hay and oats; age; dose empty
ENCODED = np.array([[1, 0, 0, 1, 2, 0], [4, 0, 1, 0, 4, 1], [3, 1, 0, 0, 6, 0], [8, 0, 0, 1, 8, 0]], float)
ENCODED_QUERY = np.array([[4, 0, 0, 0, 5, 1], [100, 0, 0, 1, 5, 0]], float)
AMOUNTS, LABELS = np.array([0.5, 1.5, 1.2, 3.3]), ["a", "b", "b", "a"]


@pytest.fixture(scope="module")
def herd():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"dose": rng.normal(size=40).round(3), "diet": ["hay", "oats"] * 20})
    rows["gain"] = (rows["dose"] + 5 * (rows["diet"] == "oats") + rng.normal(0, 0.1, 40)).round(3)
    return rows.assign(dose=rows["dose"].mask(rows.index == 7), size=np.where(rows["diet"] == "oats", "big", "small"))


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: rows.astype({"diet": "category", "dose": "Float64"}),
        lambda rows: rows.astype(object),
        lambda rows: rows.to_numpy(),
        lambda rows: rows.to_numpy().tolist(),
    ],
)
def test_the_estimators_see_one_hot_categories_and_the_contexts_means(form):
    regressor, classifier = HNPRegressor().fit(form(CONTEXT), AMOUNTS), HNPClassifier().fit(form(CONTEXT), LABELS)
    expected = HNPRegressor().fit(ENCODED, AMOUNTS).predict(ENCODED_QUERY)
    np.testing.assert_allclose(regressor.predict(form(QUERY)), expected, rtol=1e-5)
    expected = HNPClassifier().fit(ENCODED, LABELS).predict_proba(ENCODED_QUERY)
    np.testing.assert_allclose(classifier.predict_proba(form(QUERY)), expected, atol=1e-5)
    assert regressor.n_features_in_ == classifier.n_features_in_ == 3


@pytest.mark.parametrize("form", [np.asarray, lambda x: np.ma.masked_equal(np.nan_to_num(x, nan=-1), -1)])
def test_nan_and_masked_cells_of_an_array_are_empty(form):
    fitted = HNPRegressor().fit(form(CONTEXT[["dose", "age"]].to_numpy()), AMOUNTS)
    expected = HNPRegressor().fit(ENCODED[:, [0, 4, 5]], AMOUNTS).predict(ENCODED_QUERY[:, [0, 4, 5]])
    np.testing.assert_allclose(fitted.predict(form(QUERY[["dose", "age"]].to_numpy())), expected, rtol=1e-5)


def test_only_training_rows_make_the_encoding(tmp_path):
    rows = pd.concat([CONTEXT.assign(split="train"), QUERY.assign(split=["val", "test"])]).assign(y=np.arange(6) / 2)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for source in rows, tmp_path / "rows.csv":
        assert read_table(source, "*", "y").x.tolist() == [*ENCODED.tolist(), *ENCODED_QUERY.tolist()]


def test_rows_to_be_filled_do_not_make_the_encoding():
    rows = pd.concat([CONTEXT.assign(y=AMOUNTS), QUERY], ignore_index=True)
    expected = HNPRegressor().fit(ENCODED, AMOUNTS).predict(ENCODED_QUERY)
    np.testing.assert_allclose(predict_table(None, rows, x="*", y="y")["y_mean"][4:], expected, atol=0.01)


def test_a_saved_model_keeps_its_encoding(herd, tmp_path):
    pool = read_table(herd, ["dose", "diet"], "size")
    hnp_pyro.save(hnp_pyro.build(pool), tmp_path)
    model, few = hnp_pyro.load(tmp_path), herd.iloc[[7, 8]]
    assert read_table(few, model=model).x.tolist() == pool.x[[7, 8]].tolist()
    np.testing.assert_allclose(pool.x[7], [herd["dose"].mean(), 0, 1, 1])
    expected = HNPClassifier(model).fit(pool.x[[7, 8]], few["size"]).predict_proba(pool.x)
    np.testing.assert_allclose(HNPClassifier(model).fit(few, few["size"]).predict_proba(herd), expected, atol=1e-6)
    for rows, x in (herd.replace("hay", "corn"), ["dose", "diet"]), (herd, ["diet", "dose"]):
        with pytest.raises(InputError, match="model=model"):
            check_compatible(model, read_table(rows, x, "size"))


def test_a_model_without_an_encoding_fills_from_the_context(herd, tmp_path):
    whole = herd.dropna()
    hnp_pyro.save(hnp_pyro.build(read_table(whole, ["dose", "gain"], "size")), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for key in "input_encoding", "categories", "missing":
        del config["source"]["columns"][key]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, context = hnp_pyro.load(tmp_path), whole[:6]
    fitted = HNPClassifier(model).fit(context, context["size"])
    filled = herd.fillna(context["dose"].mean())
    np.testing.assert_allclose(fitted.predict_proba(herd), fitted.predict_proba(filled), atol=1e-6)
    check_compatible(model, read_table(whole, model=model))
    with pytest.raises(InputError, match="row 7 of column 'dose' is empty"):
        read_table(herd, model=model)


def test_the_commands_take_text_and_empty_cells(herd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    herd.to_csv("herd.csv", index=False)
    pd.DataFrame({"dose": [0, None, 0], "diet": ["hay", "oats", "corn"]}).to_csv("new.csv", index=False)
    sides = "--context herd.csv --query new.csv"
    assert main(["train", "herd.csv", "--x", "dose,diet", "--y", "size", "--steps", "1", "--out", "model"]) == 0
    assert main(f"predict model {sides} --out size.csv".split()) == 0
    assert main(f"predict {sides} --x dose,diet --y gain --out gain.csv".split()) == 0
    assert main(f"suggest {sides} --x dose,diet --y gain -n 1 --out next.csv".split()) == 0
    assert pd.read_csv("size.csv")["size_predicted"].tolist()[:2] == ["small", "big"]
    np.testing.assert_allclose(pd.read_csv("gain.csv")["gain_mean"][:2], [0, 5], atol=2)
    assert pd.read_csv("next.csv")["suggestion_rank"].tolist() == [1]


@pytest.mark.parametrize(
    "cells",
    [
        ["1.5", "12 kg", "3", "4"],
        ["10 kg", "12 kg", "10 kg", "12 kg"],
        ["#DIV/0!", "#DIV/0!", "#DIV/0!", "4"],
        ["<0.5", "<0.5", "<0.5", "4"],
        ["unknown", "unknown", "unknown", "4.5"],
        ["1.5", "1-5", "3", "4"],
        ["$5", "$6", "$5", "$6"],
    ],
)
def test_faulty_numbers_are_categories_only_when_the_user_says(cells):
    rows = pd.DataFrame({"x": cells, "y": AMOUNTS})
    with pytest.raises(InputError, match="not a finite number.*--categories"):
        read_table(rows, "x", "y")
    assert read_table(rows, "x", "y", categories="X").x.shape == (4, len(set(cells)))


@pytest.mark.parametrize(
    "cells",
    [
        ["0", "1", "2", "3+"],
        ["<18", "18-25", "26-65", "65+"],
        ["1st", "2nd", "3rd", "crew"],
        ["none", "NA", "mild", "?"],
        ["batch 2021", "batch 2022", "lot 2021", "lot 2022"],
        pd.Categorical([1, 2, 3, 4]),
    ],
)
def test_bands_and_words_are_categories(cells):
    x = read_table(pd.DataFrame({"x": cells, "y": AMOUNTS}), "x", "y").x
    assert x.shape == (4, 4) and (x @ x.T == np.eye(4)).all()


def test_a_column_that_tells_no_rows_apart_has_no_say():
    fitted = HNPRegressor().fit(CONTEXT.assign(dose=np.nan, diet="hay"), AMOUNTS)
    np.testing.assert_allclose(fitted.predict(QUERY), fitted.predict(QUERY.assign(dose=np.nan, diet="hay")))
    with pytest.raises(InputError, match="every input is empty"):
        HNPRegressor().fit(np.full(4, np.nan), AMOUNTS)


@pytest.mark.parametrize(("names", "message"), [(np.arange(30), "one for each row"), (np.arange(600) // 2, "limit")])
def test_identifiers_are_refused(names, message):
    with pytest.raises(InputError, match=f"column 'id' .*{message}"):
        HNPRegressor().fit(pd.DataFrame({"id": np.char.add("cow ", names.astype(str))}), names)


def test_a_series_needs_every_time():
    with pytest.raises(InputError, match="row 1 of column 'dose' is empty"):
        read_table(CONTEXT.assign(y=AMOUNTS), "*", "y", window=2)
    with pytest.raises(InputError, match="row 1 .* is empty"):
        HNPRegressor(window=2).fit([1, 2, 3, 4], AMOUNTS).predict([1, np.nan])
    with pytest.raises(InputError, match="put the time first"):
        HNPRegressor(window=2).fit(CONTEXT[["diet", "age"]], AMOUNTS)

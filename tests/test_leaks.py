"""`evaluate` knows the rows that trained a model, and does not mistake new ones for them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from hnp_pyro import InputError, Pool
from hnp_pyro.evaluation import held_out_rows


def trained_on(pool, landmarks=None):
    training = {"data": pool.fingerprint(), "landmarks": landmarks or pool.landmarks()}
    return SimpleNamespace(record=SimpleNamespace(training=training))


def rows(seed, count=400, width=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, width)) * np.resize([1, 30, 0.5], width)
    return x, np.sin(x[:, 0]) + rng.normal(0, 0.1, count)


def in_digits(values, digits):
    return np.char.mod(f"%.{digits}g", values).astype(float)


@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize(
    "saved",
    [
        lambda values: values.round(2),
        lambda values: values.round(5),
        lambda values: in_digits(values, 3),
        lambda values: in_digits(values, 15),
        lambda values: values.astype(np.float32),
    ],
)
def test_rounded_training_rows_are_refused_and_rounded_new_ones_scored(saved, width):
    (x, y), (new_x, new_y) = rows(0, width=width), rows(1, width=width)
    model = trained_on(Pool(x, y=y))
    with pytest.raises(InputError, match="rows that trained the model"):
        held_out_rows(model, Pool(saved(x), y=saved(y)))
    assert len(held_out_rows(model, Pool(saved(new_x), y=saved(new_y)))[0]) == 400


def test_a_split_given_afterwards_makes_no_row_new():
    x, y = rows(0)
    model, split = trained_on(Pool(x, label=y > 0)), np.where(np.arange(400) % 10, "train", "test")
    for asked in None, "test":
        with pytest.raises(InputError, match="rows that trained the model"):
            held_out_rows(model, Pool(x, label=y > 0, split=split), asked)
    assert len(held_out_rows(model, Pool(x, label=y > 0, split=split), "train")[0]) == 360
    x[split == "test"] = rows(1, 40)[0]
    assert len(held_out_rows(model, Pool(x, label=y > 0, split=split))[0]) == 40


def test_a_repeated_experiment_is_new():
    x, rng = np.arange(300) / 10, np.random.default_rng(0)
    first, second = (Pool(x, y=(np.sin(x) + rng.normal(0, 0.01, 300)).round(3)) for _ in range(2))
    assert len(held_out_rows(trained_on(first), second)[0]) == 300


def test_the_exact_hashes_of_an_earlier_model_still_count():
    x, y = rows(0)
    hashes = pd.util.hash_pandas_object(pd.DataFrame(x).assign(y=y, task=np.full(400, "")), index=False)
    model = trained_on(Pool(x, y=y), [str(each) for each in np.unique(hashes)[:64]])
    with pytest.raises(InputError, match="rows that trained the model"):
        held_out_rows(model, Pool(x[:200], y=y[:200]))

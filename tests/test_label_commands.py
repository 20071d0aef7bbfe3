import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hnp_pyro
from hnp_pyro.cli import main
from hnp_pyro.data.synthetic import camera_pool

ROOT = Path(__file__).parents[1]
POOLS = "model --context known.npz --query new.npz --out out.csv --overwrite"
SERIES = "--context series.csv --x hour --y depth --task station --out out.csv"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, pool = tmp_path_factory.mktemp("labels"), camera_pool(rows_per_cell=8)
    model = hnp_pyro.train(pool, steps=0, out=folder / "model", progress=False)
    is_known = np.isin(pool.y, ["class 32", "class 33", "class 34"]) & (np.arange(len(pool)) % 8 == 0)
    pool.save(folder / "pool.npz")
    pool.take(is_known).save(folder / "known.npz")
    pool.take((pool.split == "test") & ~is_known).save(folder / "new.npz")

    table = pd.DataFrame(pool.x).add_prefix("f").assign(camera=pool.task, name=np.where(is_known, pool.y, None))
    table[pool.split == "test"].to_csv(folder / "table.csv", index=False)
    hours = np.tile(np.arange(12.0), 2)
    series = pd.DataFrame(
        {"hour": hours, "station": np.repeat(["pier", "=dock"], 12), "id": [f"{n:03}" for n in range(24)]}
    )
    series.assign(depth=np.where(hours < 4, np.sin(hours / 2), None)).to_csv(folder / "series.csv", index=False)
    assert model.record.training["abstention"]
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("out.csv").unlink(missing_ok=True)


def hnp(command):
    assert main(command.split()) == 0
    return pd.read_csv("out.csv", dtype={"id": str})


def fitted(*unlabelled):
    known = hnp_pyro.read_pool("known.npz")
    return hnp_pyro.HNPClassifier(hnp_pyro.load("model")).fit(known.x, known.y, known.task, *unlabelled)


def test_predict_uses_the_queries_only_on_request():
    new = hnp_pyro.read_pool("new.npz")
    plain, helped = (hnp(f"predict {POOLS} {flag}").filter(like="p_") for flag in ("", "--use-queries"))
    np.testing.assert_allclose(plain, fitted().predict_proba(new.x, new.task), atol=1e-5)
    np.testing.assert_allclose(helped, fitted(new.x, new.task).predict_proba(new.x, new.task), atol=1e-5)
    assert not np.allclose(plain, helped, atol=0.01)


def test_predict_scores_novelty_and_abstains_for_pools_and_tables():
    new = hnp_pyro.read_pool("new.npz")
    scored, is_novel = hnp(f"predict {POOLS} --novelty"), fitted().is_novel(new.x, new.task, 0.1)
    np.testing.assert_allclose(scored["label_novelty"], fitted().novelty(new.x, new.task), atol=1e-5)
    assert scored["label_predicted"].notna().all() and 0 < is_novel.mean() < 1
    assert (hnp(f"predict {POOLS} --abstain 0.1")["label_predicted"].isna() == is_novel).all()
    filled = hnp(
        "predict model --context table.csv --x f* --y name --task camera --out out.csv --overwrite --abstain 0.1"
    )
    assert (filled["name"][filled["name_novelty"].notna()].isna() == is_novel).all()


def test_suggest_names_rows_of_a_pool():
    new, picks = hnp_pyro.read_pool("new.npz"), hnp(f"suggest {POOLS} -n 3")
    assert picks["row"].tolist() == fitted().suggest(new.x, new.task, n=3).tolist()
    assert picks["suggestion_rank"].tolist() == [1, 2, 3] and picks["suggestion_gain"].between(1e-6, 1).all()


def test_suggest_keeps_a_tables_cells_and_takes_only_empty_rows():
    picks, series = hnp(f"suggest {SERIES} -n 99"), pd.read_csv("series.csv", dtype={"id": str}).set_index("id")
    assert sorted(picks["id"]) == series.index[series["depth"].isna()].tolist()
    assert picks["hour"].tolist() == series["hour"][picks["id"]].tolist()
    assert set(picks["station"]) == {"pier", "'=dock"} and picks["suggestion_rank"].tolist() == list(range(1, 17))


def test_each_episode_gets_its_own_suggestions():
    picks = hnp_pyro.suggest_table(None, "series.csv", n=2, x="hour", y="depth", episode="station")
    assert picks.groupby("station")["suggestion_rank"].apply(list).tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"predict {SERIES} --use-queries", "are for classification"),
        (f"predict {SERIES} --abstain 0", "are for classification"),
        (f"predict {POOLS} --abstain 5", "from 0.01 to 0.5"),
        (f"suggest {SERIES} -n 0", "at least 1"),
        (f"suggest {SERIES.replace('out.csv', 'series.csv')} --overwrite", "also an input"),
        ("suggest --context known.npz --out out.csv", "--query"),
    ],
)
def test_bad_requests_get_one_line(command, message, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("script", "expected"),
    [("unlabelled", "NLL change"), ("novelty", "outside rows caught"), ("suggestions", "accuracy % by the number")],
)
def test_the_benchmarks_run(script, expected, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", [script, "model", "pool.npz", "--episodes", "1"])
    runpy.run_path(str(ROOT / "benchmarks" / f"{script}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "expected"),
    [("unlabelled_rows", "unlabelled ones too"), ("none_of_these", "Other classes"), ("what_to_label", "at random")],
)
def test_the_examples_run(script, expected, monkeypatch, capsys):
    monkeypatch.setattr(hnp_pyro, "train", lambda pool, steps, train=hnp_pyro.train: train(pool, steps=0))
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    output = capsys.readouterr().out
    assert expected in output and "nan" not in output

import csv
import shutil

import numpy as np
import pandas as pd
import pytest

import hnp_pyro
from hnp_pyro import InputError
from hnp_pyro.cli import main
from hnp_pyro.data.synthetic import camera_pool

SERIES = "--x time --y depth --task station"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, rng, hours = tmp_path_factory.mktemp("cli"), np.random.default_rng(0), np.repeat(np.arange(96), 2)
    times = pd.Timestamp("2024-03-13") + pd.to_timedelta(hours, "h")
    series = pd.DataFrame({"time": times, "station": ["pier", "=2+3"] * 96, "depth": np.sin(hours / 2).round(4)})
    series.to_csv(folder / "series.csv", index=False)
    series.drop(index=[20, 22, 51]).assign(depth=series["depth"].mask(series.index == 60)).to_csv(
        folder / "gaps.csv", index=False
    )
    series.loc[[41, 6, 40], ["station", "time"]].assign(id=["007", "-1.50", "@x"]).to_csv(
        folder / "query.csv", index=False
    )
    grade = np.arange(60) % 3
    plants = pd.DataFrame(rng.normal(grade, 0.1, (2, 60)).T, columns=["f1", "f2"]).assign(grade=grade)
    plants.assign(name=np.array(["ash", "+elm", "oak"])[grade], site=["a", "b"] * 30).to_parquet(
        folder / "plants.parquet"
    )
    pool = camera_pool(classes=4, rows_per_cell=6)
    for backbone in "one", "other":
        pool.source["backbone"] = backbone
        pool.save(folder / f"{backbone}.npz")
    hnp_pyro.save(hnp_pyro.build(pool), folder / "classifier")
    (folder / "empty").mkdir()
    for name in "mine.html", "mine.json", "mine.png":
        (folder / name).write_text("mine")
    flags = f"{SERIES} --window 12h --steps 2 --option waves=12 --option z=False --task-weights pier=2".split()
    assert main(["train", str(folder / "series.csv"), "--out", str(folder / "model"), *flags]) == 0
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))
    return tmp_path / "work"


def hnp(command):
    assert main(command.split()) == 0


def test_the_model_remembers_its_flags():
    model = hnp_pyro.load("model")
    assert model.scaler.window == 12 * 3600
    assert model.record.options == {"waves": 12, "z": False}
    assert model.record.training["task_weights"] == {"pier": 2}


def test_evaluate_reads_the_table_as_training_did(capsys):
    hnp("evaluate model series.csv --episodes 3")
    printed = capsys.readouterr().out
    assert "validation data" in printed and "pier" in printed


def test_predict_keeps_the_query_and_adds_a_band(folder):
    hnp("predict model --context series.csv --query query.csv --out out.csv --plot")
    header, *rows = csv.reader((folder / "out.csv").read_text().splitlines())
    assert header == ["station", "time", "id", "depth_mean", "depth_std", "depth_low", "depth_high"]
    assert [(row[0], row[2]) for row in rows] == [("'=2+3", "007"), ("pier", "-1.50"), ("pier", "'@x")]
    mean, _, low, high = np.array([row[3:] for row in rows], float).T
    np.testing.assert_allclose(mean, np.sin([10, 1.5, 10]), atol=0.15)
    assert (low < mean).all() and (mean < high).all()
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "filled"), [("model", [60]), ("model --every 1h", [20, 22, 51, 60]), (f"{SERIES} --window 12h", [60])]
)
def test_with_no_query_the_gaps_are_filled(flags, filled):
    hnp(f"predict {flags} --context gaps.csv --out out.csv")
    truth, out = (pd.read_csv(name).replace("'=2+3", "=2+3") for name in ("series.csv", "out.csv"))
    both = truth.merge(out, "left", ["time", "station"])
    assert len(out) == 188 + len(filled) and both["depth_mean"].dropna().index.tolist() == filled
    error = (both["depth_x"] - both["depth_y"]).abs()
    assert error.drop(filled).max() == 0 and error[filled].max() < 0.2


def test_a_continental_file_gives_the_clean_files_output(folder):
    text = (folder / "gaps.csv").read_text().replace(",", ";").replace(".", ",")
    (folder / "saved.csv").write_text(f"Depths;;\n\n{text};;\n", "utf-8-sig")
    for name in "gaps", "saved":
        hnp(f"predict model --context {name}.csv --out {name}-out.csv")
    assert (folder / "saved-out.csv").read_bytes() == (folder / "gaps-out.csv").read_bytes()


def test_classes_from_a_table_come_with_names_and_probabilities(capsys):
    hnp("train plants.parquet --x f* --y name --task site --steps 1 --out plants")
    assert "held-out rows" in capsys.readouterr().err
    plants = pd.read_parquet("plants.parquet")
    plants.assign(name=plants["name"].mask(plants.index >= 54)).to_parquet("some.parquet")
    hnp("predict plants --context some.parquet --out out.csv")
    out = pd.read_csv("out.csv")[54:]
    assert out["name"].tolist() == out["name_predicted"].tolist() == ["ash", "'+elm", "oak"] * 2
    np.testing.assert_allclose(out[["p_+elm", "p_ash", "p_oak"]].sum(axis=1), 1, atol=1e-5)


def test_each_episode_is_predicted_from_its_own_rows():
    x = np.tile(np.linspace(0, 1, 9), 2)
    runs = pd.DataFrame({"run": np.repeat([1, 2], 9), "x": x, "y": np.repeat([1.5, -1.5], 9) * x})
    runs.loc[[7, 16], "y"] = np.nan
    out = hnp_pyro.predict_table(None, runs, x="x", y="y", episode="run")
    np.testing.assert_allclose(out["y"][[7, 16]], [1.31, -1.31], atol=0.1)


def test_python_replaces_a_file_only_when_asked(folder):
    model, pool = hnp_pyro.load("classifier"), hnp_pyro.read_pool("other.npz")
    for name, write in {
        "one.npz": pool.save,
        "mine.json": lambda path, **asked: hnp_pyro.report(model, pool, json=path, ways=2, episodes=2, **asked),
        "mine.png": lambda path, **asked: hnp_pyro.predict_table(
            hnp_pyro.load("model"), "gaps.csv", plot=path, **asked
        ),
    }.items():
        before = (folder / name).read_bytes()
        with pytest.raises(InputError, match="already exists"):
            write(name)
        assert (folder / name).read_bytes() == before
        write(name, overwrite=True)
        assert (folder / name).read_bytes() != before


def test_pools_serve_as_context_and_query():
    hnp("predict classifier --context other.npz --query other.npz --out out.csv")
    assert (pd.read_csv("out.csv")["label_predicted"] == hnp_pyro.read_pool("other.npz").y).mean() > 0.7


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train series.csv --out new", "--x and --y"),
        ("train nothing.csv --out new", "does not exist"),
        ("train empty --out new", "no images"),
        ("train series.csv --x time --y height --out new", "no column 'height'"),
        ("train series.csv --x time,depth --y depth --out new", "two roles"),
        (f"train series.csv {SERIES} --window 24 --out new", "needs a unit"),
        (f"train series.csv {SERIES} --window 1m --out new", "minutes or months"),
        (f"train series.csv {SERIES} --out model", "already holds a model"),
        (f"train series.csv {SERIES} --out series.csv --overwrite", "is a file"),
        (f"train series.csv {SERIES} --option wavs=3 --out new", "no option 'wavs'"),
        (f"train series.csv {SERIES} --option z=no --out new", "takes true or false"),
        (f"train series.csv {SERIES} --variant best --out new", "no variant 'best'"),
        (f"train series.csv {SERIES} --task-weights pier=much --out new", "must be a number"),
        (f"train series.csv {SERIES} --task-weights peer=2 --out new", "task 'peer'"),
        ("train plants.parquet --x f1 --y grade --out new", "classes or amounts"),
        ("train plants.parquet --x f1 --y name --kind regression --out new", "not a finite number"),
        ("train plants.parquet --x f1 --y name --shots 30 --out new", "too few for 30 shots"),
        ("train one.npz --seed -1 --out new", "--seed"),
        ("train one.npz --option waves=-1 --out new", "from 0 up"),
        ("predict model --context gaps.csv --x depth --y time --out new", "must have dates"),
        (f"train series.csv {SERIES} --shots {10**16} --out new", "Out of memory"),
        ("train one.npz --x f1 --out new", "takes no --x"),
        ("evaluate classifier one.npz", "embed the images"),
        ("evaluate model empty", "not trained on images"),
        ("evaluate model series.csv --report mine.html", "already exists"),
        ("evaluate model series.csv --json mine.json", "already exists"),
        ("evaluate empty series.csv", "holds no model"),
        ("predict classifier --context one.npz --query one.npz --out new", "share a backbone"),
        ("predict classifier --context plants.parquet --query plants.parquet --x f1 --y name --out new", "1 features"),
        ("predict model --context series.csv --out new", "no empty target"),
        ("predict model --context gaps.csv --out gaps.csv --overwrite", "also an input"),
        ("predict model --context gaps.csv --out series.csv", "already exists"),
        ("predict model --context gaps.csv --out model/config.json --overwrite", "wrong ending"),
        ("predict model --context gaps.csv --query plants.parquet --out new", "no column 'time'"),
        ("predict model --context gaps.csv --level 95 --out new", "between 0 and 1"),
        ("predict model --context gaps.csv --every 1ms --out new", "limit"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(command, message, folder, capsys):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    assert main(command.split()) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("hnp: error: ") and message in last_line
    assert contents() == before

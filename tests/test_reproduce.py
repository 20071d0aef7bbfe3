import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hnp_pyro
from hnp_pyro import InputError, Pool
from hnp_pyro.baselines.protonet import ProtoNet
from hnp_pyro.cli import main
from hnp_pyro.data.synthetic import camera_pool
from hnp_pyro.images import embedding
from hnp_pyro.reproduction import gp_benchmark, lab
from hnp_pyro.reproduction.experiments import EXPERIMENTS
from hnp_pyro.reproduction.presets import PRESETS, load_pool
from hnp_pyro.reproduction.published import PUBLISHED
from hnp_pyro.training import validation

BRIEF = {"budget": 0.001, "episodes": 2, "progress": False}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_EPISODES", 2)
    monkeypatch.setattr(gp_benchmark, "TRAINING_FUNCTIONS", 20)
    monkeypatch.setattr(gp_benchmark, "TEST_FUNCTIONS", 5)
    monkeypatch.setattr(lab, "WARM_UP", 0)


@pytest.fixture(scope="module")
def pool():
    return camera_pool(classes=25, rows_per_cell=6)


@pytest.fixture
def trained(monkeypatch):
    """The variant, ways and shots of each training run."""
    runs = []

    def train(pool, model, **keywords):
        runs.append((model.record.variant, keywords.get("ways"), keywords.get("shots")))
        return hnp_pyro.train(pool, model, **keywords)

    monkeypatch.setattr(lab, "train", train)
    return runs


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_writes_its_files(pool, tmp_path_factory, name):
    is_regression, out = EXPERIMENTS[name].kind == "regression", tmp_path_factory.getbasetemp() / "results"
    results = hnp_pyro.reproduce(name, None if is_regression else pool, out=out, **BRIEF)
    markdown, csv, *picture = results.files
    frame = pd.read_csv(csv)
    assert (
        list(frame["method"].unique()) == [row.label for row in EXPERIMENTS[name].rows] + ["Exact GP"] * is_regression
    )
    assert np.isfinite(frame[["value", "half_width_95"]]).all(axis=None)
    assert markdown.read_text("utf-8") == str(results)
    assert [Image.open(each).format for each in picture] == ["PNG"] * name.startswith("figure")


def test_an_own_row_gets_the_same_episodes_and_is_never_stale(pool, tmp_path):
    def run(pooled):
        def mine(spec):
            return ProtoNet(spec, pooled=pooled)

        keywords = BRIEF | {"budget": 0, "episodes": 4}
        return hnp_pyro.reproduce("table2", pool, out=tmp_path, own={"Mine": mine}, only=["protonet"], **keywords).cells

    alone, pooled = run(False), run(True)
    assert alone["Mine"] == alone["ProtoNet"] != pooled["ProtoNet, pooled"] == pooled["Mine"]


def test_a_cell_is_what_evaluate_gives(pool, tmp_path):
    results = hnp_pyro.reproduce("table6", pool, out=tmp_path, only=["paper"], **BRIEF)
    model = hnp_pyro.train(pool, "paper", steps=1, progress=False)
    expected = hnp_pyro.evaluate(model, pool, ways=5, shots=5, episodes=2).overall["accuracy %"]
    assert results.cells["HNP (paper)"]["5-way 5-shot"] == expected
    assert list(results.left_out) == ["5-way 10-shot", "5-way 20-shot"]
    assert "Left out 5-way 10-shot" in str(results)


def test_an_interrupted_run_picks_up_and_tables_share_models(pool, tmp_path, trained, monkeypatch):
    whole = hnp_pyro.reproduce("table3", pool, out=tmp_path / "whole", **BRIEF)
    trained.clear()
    score = lab.score

    def interrupted(*args):
        if len(trained) == 3:
            raise KeyboardInterrupt
        return score(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lab, "score", interrupted)
        hnp_pyro.reproduce("table3", pool, out=tmp_path, **BRIEF)
    assert hnp_pyro.reproduce("table3", pool, out=tmp_path, **BRIEF).cells == whole.cells
    hnp_pyro.reproduce("table6", pool, out=tmp_path, only=["paper"], **BRIEF)
    assert len(trained) == 4


def test_kept_results_are_not_used_for_other_settings_data_or_code(pool, tmp_path, trained, monkeypatch):
    def run(data=pool, **keywords):
        hnp_pyro.reproduce("table6", data, out=tmp_path, only=["paper"], **BRIEF | keywords)

    run()
    run(seed=1)
    run(budget=0)
    run(camera_pool(classes=25, rows_per_cell=6, seed=1))
    monkeypatch.setattr(lab, "_source_digest", lambda: "edited")
    run()
    run(each_column=True)
    assert trained == [("paper", 5, None)] * 5 + [("paper", 5, 1), ("paper", 5, 5)]


def test_without_a_test_split_the_scored_classes_neither_train_nor_stop_a_model(pool, tmp_path):
    held = lab.Lab(Pool(pool.x, label=pool.y, task=pool.task), lab.Protocol(0, 2, False, 0), tmp_path, "cpu", False)
    assert len(held.test) and not np.isin(held.test.y, held.training.y).any()


def test_names_stay_text(pool, tmp_path):
    odd = Pool(pool.x, label=pool.y, task=np.char.add("=<b>|", pool.task), split=pool.split)
    results = hnp_pyro.reproduce("table3", odd, out=tmp_path, only=[], own={"@mine": "protonet"}, **BRIEF)
    assert r"| =\<b\>\|dim |" in str(results)
    assert "'@mine,'=<b>|dim," in results.files[1].read_text("utf-8")


class MeanColour:
    """Stands in for a pretrained network."""

    def __init__(self, name, device):
        self.device = device

    def read(self, path):
        return np.asarray(Image.open(path), np.float32)

    def __call__(self, pictures):
        return np.stack(pictures).mean((1, 2)).astype(np.float16)


def write_download(root, preset, folders, images):
    classes = preset.test_classes + [f"Other_{index}" for index in range(preset.classes - len(preset.test_classes))]
    for name, colour in zip(classes, np.random.default_rng(0).integers(256, size=(len(classes), 3))):
        Image.new("RGB", (2, 2), tuple(colour)).save(picture := io.BytesIO(), "JPEG")
        for folder in folders:
            (root / folder / name).mkdir(parents=True)
            for index in range(images):
                (root / folder / name / f"{index:05}.jpg").write_bytes(picture.getvalue())
    return root


def test_the_office_home_preset(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(embedding, "load_backbone", MeanColour)
    domains = [f"OfficeHomeDataset_10072016/{name}" for name in ("Art", "Clipart", "Product", "Real World")]
    download = write_download(tmp_path / "download", PRESETS["office-home"], domains, images=2)
    (download / "OfficeHomeDataset_10072016" / "ImageInfo.csv").touch()
    flags = f"--preset office-home --quick --budget 0 --episodes 2 --out {tmp_path}".split()
    assert main(["reproduce", "table3", str(download), *flags]) == 0
    assert "(paper 76.29)" in capsys.readouterr().out
    frame = pd.read_csv(tmp_path / "table3-office-home-quick.csv").set_index(["method", "column"])
    assert frame.loc[("Without w", "Real World"), "paper"] == 78.47

    monkeypatch.delattr(embedding, "load_backbone")  # the features are kept
    pool = load_pool(download, PRESETS["office-home"], tmp_path / "cache", "cpu", False)
    assert pool.source["backbone"] == "vgg16.tv_in1k"
    assert [len(set(pool.y[pool.split == split])) for split in ("train", "test")] == [40, 25]
    with pytest.raises(InputError, match="DomainNet has the domains"):
        load_pool(download, PRESETS["domainnet"], tmp_path / "cache", "cpu", False)
    with pytest.raises(InputError, match="has 64 and lacks Bed"):
        load_pool(pool.take(pool.y != "Bed"), PRESETS["office-home"], tmp_path, "cpu", False)
    with pytest.raises(InputError, match="these features are from vgg16"):
        load_pool(pool, replace(PRESETS["office-home"], backbone="resnet18.tv_in1k"), tmp_path, "cpu", False)


def test_the_domainnet_preset(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "load_backbone", MeanColour)
    domains = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]
    download = write_download(tmp_path / "download", PRESETS["domainnet"], domains, images=2)
    (download / "clipart_train.txt").touch()
    keywords = BRIEF | {"budget": 0, "only": ["paper"], "preset": "domainnet"}
    results = hnp_pyro.reproduce("table7", download, out=tmp_path, **keywords)
    assert not results.left_out and "(paper 29.31)" in str(results)
    pool = load_pool(download, PRESETS["domainnet"], tmp_path / "cache", "cpu", False)
    assert pool.source["backbone"] == "resnet18.tv_in1k"
    assert [len(set(pool.y[pool.split == split])) for split in ("train", "test")] == [276, 69]


def test_every_published_figure_has_its_cell():
    for (_, name), figures in PUBLISHED.items():
        experiment = EXPERIMENTS[name]
        columns = [each.label for each in experiment.columns] + PRESETS["office-home"].domains * experiment.by_task
        assert figures.keys() <= {row.label for row in experiment.rows}
        assert all(row.keys() <= set(columns) for row in figures.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table9", "choose from table1"),
        ("table2", "needs data"),
        ("table1 pool.npz", "is about regression"),
        ("figure4 pool.npz", "leave the data out"),
        ("table2 missing.npz", "does not exist"),
        ("table2 pool.npz --preset office", "choose from office-home"),
        ("table2 pool.npz --only cpn", "no variant 'cpn'"),
        ("table2 pool.npz --budget -1", "must not be negative"),
        ("table2 few.npz", "allows no column"),
    ],
)
def test_bad_input_gets_one_line(pool, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    pool.save("pool.npz")
    camera_pool(classes=10, rows_per_cell=4).save("few.npz")
    assert main(["reproduce", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

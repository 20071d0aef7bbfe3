import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import tiny_backbone, write_tree
from PIL import Image, ImageOps

import hnp_pyro
from hnp_pyro import InputError
from hnp_pyro.cli import main
from hnp_pyro.images import embed_queries, embedding
from hnp_pyro.images.backbones import Backbone, full_name
from hnp_pyro.images.decoding import read_image
from hnp_pyro.images.tree import list_labelled, list_queries


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def tree(tmp_path):
    return write_tree(tmp_path / "tree")


def touch(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


@pytest.mark.parametrize(
    ("layout", "litter"),
    [
        ("{}/{}/1.jpg", ["Art_train.txt", "Art/.DS_Store", "Art/Mug/._1.jpg", "__MACOSX/Art/Mug/1.jpg"]),
        ("{}/images/{}/1.JPG", ["Art/images/Mug/.ipynb_checkpoints/1.jpg"]),
        ("OfficeHomeDataset_10072016/{}/{}/1.jpeg", ["OfficeHomeDataset_10072016/ImageInfo.csv"]),
        ("Original_images/{}/images/{}/1.png", []),
        ("train/{}/{}/1.png", []),
    ],
)
def test_layouts_give_the_same_tasks_and_classes(tmp_path, layout, litter):
    cells = [(task, label) for task in ("Art", "Real World") for label in ("Alarm_Clock", "Mug")]
    listing = list_labelled(touch(tmp_path, [layout.format(*cell) for cell in cells] + litter), "")
    assert list(zip(listing.task, listing.label)) == cells
    assert listing.split is None


NAMES = st.text("abé 1<$", min_size=1, max_size=3).filter(lambda name: name == name.strip())


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sets(st.tuples(NAMES, NAMES), min_size=1, max_size=6), st.sampled_from(["{}/{}", "all/{}/images/{}"]))
def test_every_file_gets_the_task_and_class_of_its_folders(tmp_path_factory, cells, layout):
    expected = {f"{layout.format(*cell)}/x.png": cell for cell in cells}
    listing = list_labelled(touch(tmp_path_factory.mktemp("tree"), expected), "")
    assert dict(zip(listing.path, zip(listing.task, listing.label))) == expected


@pytest.mark.parametrize("layout", ["{split}/a/mug/1.jpg", "a/{split}/mug/1.jpg", "{split}/mug/1.jpg"])
def test_train_and_test_folders_are_splits_not_tasks(tmp_path, layout):
    listing = list_labelled(touch(tmp_path, [layout.format(split=name) for name in ("test", "train", "valid")]), "a")
    assert list(listing.split) == ["test", "train", "val"]
    assert set(listing.task) == {"a"}


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, ["elsewhere/mug/1.jpg", "tree/a/mug/1.jpg"])
    (tmp_path / "tree/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "tree/a/up").symlink_to(tmp_path / "tree")
    assert list_labelled(tmp_path / "tree", "").path == ["a/mug/1.jpg", "b/mug/1.jpg"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["notes.txt"], "holds no images"),
        (["1.jpg"], "no clear class"),
        (["a/mug/1.jpg", "a/cup/1.jpg", "a/stray.jpg"], "stray.jpg has no clear class"),
        (["x/a/mug/1.jpg", "y/a/mug/1.jpg"], "too deep"),
        (["a/mug/1.jpg", "b/Mug/1.jpg"], "'Mug' and 'mug'"),
    ],
)
def test_unclear_trees_are_refused(tmp_path, paths, message):
    with pytest.raises(InputError, match=message):
        list_labelled(touch(tmp_path, paths), "")


@pytest.mark.parametrize(
    ("paths", "tasks", "expected"),
    [
        (["a/1.jpg", "b/monday/1.jpg", "new/1.jpg"], "ab", ["a", "b", "new"]),
        (["wrapper/A/1.jpg"], "ab", ["a"]),
        (["1.jpg", "monday/1.jpg"], "a", ["a", "a"]),
    ],
)
def test_queries_take_their_task_from_a_folder(tmp_path, paths, tasks, expected):
    assert list(list_queries(touch(tmp_path, paths), list(tasks)).task) == expected


def test_a_query_without_a_task_is_refused(tmp_path):
    with pytest.raises(InputError, match="2.jpg has no task"):
        list_queries(touch(tmp_path, ["a/1.jpg", "2.jpg"]), ["a", "b"])


def odd_images():
    """Each shows a picture that is white on the left and grey on the right."""
    grey = np.repeat([[255] * 16 + [100] * 16], 16, 0).astype(np.uint8)
    plain, turn = Image.fromarray(grey), Image.Exif()
    turn[0x0112] = 6
    tags = struct.pack("<IHHHIHHHHI4s", 8, 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72")  # a resolution given as text
    clear = Image.merge("LA", [Image.new("L", plain.size, 100), Image.fromarray(255 * (grey == 100).astype(np.uint8))])
    palette = Image.fromarray((grey == 100).astype(np.uint8))
    palette.putpalette([0, 0, 0, 100, 100, 100])
    return {
        "grey.jpg": (plain, {}),
        "cmyk.jpg": (plain.convert("CMYK"), {}),
        "turned.jpg": (plain.transpose(Image.Transpose.ROTATE_90), {"exif": turn}),
        "turned.tif": (plain.transpose(Image.Transpose.ROTATE_90), {"exif": turn}),
        "odd-tag.jpg": (plain.transpose(Image.Transpose.ROTATE_90), {"exif": b"Exif\0\0II*\0" + tags + bytes(4)}),
        "clear.png": (clear.convert("RGBA"), {}),
        "clear-grey.png": (clear, {}),
        "clear.gif": (palette, {"transparency": 0}),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "float.tif": (Image.fromarray(grey.astype(np.float32) / 255), {}),
    }


@pytest.mark.parametrize("name", odd_images())
def test_odd_images_read_as_a_viewer_shows_them(tmp_path, name):
    image, keywords = odd_images()[name]
    image.save(tmp_path / name, **keywords)
    pixels = np.asarray(read_image(tmp_path / name, 64), float)
    assert pixels.shape == (16, 32, 3)
    assert np.abs(pixels[:, :16] - 255).max() <= 2 and np.abs(pixels[:, 16:] - 100).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_turns_as_pillow_turns_it(tmp_path, orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3)).save(tmp_path / "turned.png", exif=tags)
    with Image.open(tmp_path / "turned.png") as file:
        np.testing.assert_array_equal(read_image(tmp_path / "turned.png", 2), ImageOps.exif_transpose(file))


def test_spellings_of_a_backbone_are_one_name():
    assert {full_name(name) for name in ("resnet18", "timm/resnet18.tv_in1k")} == {"resnet18.tv_in1k"}
    assert full_name("resnet50") == full_name("resnet50.a1_in1k")
    for name in "resnet19", "resnet18.nothing":
        with pytest.raises(InputError, match="no pretrained"):
            full_name(name)


def test_unreadable_files_are_named_and_the_other_rows_stay_aligned(tree, backbone, caplog, monkeypatch):
    monkeypatch.setattr(embedding, "CHUNK", 3)
    clean = hnp_pyro.embed(tree, backbone=backbone)
    whole = (tree / "north/blue/0.png").read_bytes()
    damaged = {"north/blue/+a.png": whole[:60], "north/blue/+b.jpg": b"", "north/blue/+c.jpg": b"text"}
    for path, content in damaged.items():
        (tree / path).write_bytes(content)
    (tree / "south/red/1a.jpg").symlink_to("nowhere")
    pool = hnp_pyro.embed(tree, backbone=backbone)
    assert all(path in caplog.text for path in [*damaged, "south/red/1a.jpg"])
    assert np.allclose(pool.x, clean.x, atol=1e-2) and (pool.y == clean.y).all() and (pool.task == clean.task).all()
    queries = embed_queries(tree, backbone=backbone, tasks=["north", "south"])
    assert (queries.x == pool.x).all() and [path.split("/")[1] for path in queries.path] == list(pool.y)


def test_embedding_resumes_and_notices_changed_files(tree, backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(embedding, "CHUNK", 4)
    batches, forward, out = [], Backbone.__call__, tmp_path / "out/pool.npz"

    def interrupted_once(self, pictures):
        batches.append(len(pictures))
        if len(batches) == 4:
            raise KeyboardInterrupt
        return forward(self, pictures)

    monkeypatch.setattr(Backbone, "__call__", interrupted_once)
    command = ["embed", str(tree), "--backbone", backbone, "--out", str(out)]
    assert main(command) == 130 and "again to continue" in capsys.readouterr().err
    shutil.copy(tree / "south/red/0.png", tree / "north/blue/0.png")
    assert main(command) == 0
    assert len(batches) == 4 + 3 + 1  # the unfinished chunks, and the changed one
    assert hnp_pyro.read_pool(out).fingerprint() == hnp_pyro.embed(tree, backbone=backbone).fingerprint()
    assert list(out.parent.iterdir()) == [out]
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err


def test_a_model_remembers_its_backbone_and_refuses_another(tree, backbone, tmp_path):
    model = hnp_pyro.build(hnp_pyro.embed(tree, backbone=backbone))
    assert model.record.source["backbone"] == full_name(backbone)
    other = hnp_pyro.embed(tree, backbone=tiny_backbone(tmp_path / "other", seed=1))
    with pytest.raises(InputError, match="features are from"):
        hnp_pyro.evaluate(model, other)

"""Pools and saved models: whole ones come back as they were, and damaged ones get one clear error."""

import hashlib
import json
import os
import pickle

import numpy as np
import pytest
import torch

import hnp_pyro
from hnp_pyro import InputError, Pool
from hnp_pyro.storage import get_weights


class Payload:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def saved(jittered, tmp_path):
    hnp_pyro.save(jittered("regression"), tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_model_comes_back_exactly(jittered, kind, variant, tmp_path):
    model = jittered(kind, variant)
    hnp_pyro.save(model, tmp_path)
    loaded = hnp_pyro.load(tmp_path)
    torch.testing.assert_close(get_weights(loaded), get_weights(model), rtol=0, atol=0)
    assert (loaded.spec, loaded.record) == (model.spec, model.record)


@pytest.mark.parametrize("name", ["config.json", "weights-*"])
def test_a_truncated_model_is_refused(saved, name):
    (path,) = saved.glob(name)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match="damaged"):
        hnp_pyro.load(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "upgrade"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"scaler": None}, "damaged"),
        ({"variant": "os.system"}, "no variant"),
        ({"variant": "custom:os.system"}, "your own"),
        ({"variant": "paper"}, "do not fit"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(saved, changes, message):
    edit_config(saved, **changes)
    with pytest.raises(InputError, match=message):
        hnp_pyro.load(saved)


def test_loading_never_unpickles(saved, tmp_path):
    payload = Payload(tmp_path / "ran")
    digest = hashlib.sha256(pickle.dumps(payload)).hexdigest()
    (saved / f"weights-{digest[:12]}.safetensors").write_bytes(pickle.dumps(payload))
    edit_config(saved, weights_sha256=digest)
    np.savez(tmp_path / "pool.npz", features=np.ones((1, 2)), label=np.array([payload]))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(payload))
    with pytest.raises(InputError, match="damaged"):
        hnp_pyro.load(saved)
    for name in "pool.npz", "pickle.npz":
        with pytest.raises(InputError, match="not a readable pool"):
            hnp_pyro.read_pool(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_pool_comes_back_exactly(pools, kind, tmp_path):
    windowed = Pool([0.0, 1.0], y=[[1, 2], [3, 4]], task=["é", "<b>"], window=2.5, source={"a": [1]})
    for pool in pools[kind], windowed:
        pool.save(tmp_path / "pool.npz", overwrite=True)
        loaded = hnp_pyro.read_pool(tmp_path / "pool.npz")
        assert (loaded.fingerprint(), loaded.source) == (pool.fingerprint(), pool.source)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_cut_or_altered_pool_is_refused_or_reads_the_same(save, tmp_path):
    path, rng = tmp_path / "pool.npz", np.random.default_rng(0)
    save(path, features=rng.normal(size=(4, 2)), label=list("abab"), task=list("ccdd"), split=["train"] * 4)
    whole, expected = path.read_bytes(), hnp_pyro.read_pool(path).fingerprint()
    for place in rng.permutation(len(whole))[:300]:
        path.write_bytes(whole[:place])
        with pytest.raises(InputError):
            hnp_pyro.read_pool(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
        try:
            pool = hnp_pyro.read_pool(path)
        except InputError:
            continue
        # A zip file's closing directory has no checksum, so damage there can hide its last arrays.
        assert pool.fingerprint() == expected or place > whole.index(b"PK\x01\x02")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "upgrade"),
        ({"features": [[0.0], [np.nan]]}, "nan at row 1"),
        ({"features": [[0.0], [np.inf]]}, "inf at row 1"),
        ({"label": ["a"]}, "one entry for each"),
        ({"split": ["train", "dev"]}, "'dev'"),
    ],
)
def test_a_bad_pool_names_its_fault(changes, message, tmp_path):
    np.savez(tmp_path / "pool.npz", **{"features": [[0.0], [1.0]], "label": ["a", "b"]} | changes)
    with pytest.raises(InputError, match=message):
        hnp_pyro.read_pool(tmp_path / "pool.npz")

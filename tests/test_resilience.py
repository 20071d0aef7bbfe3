"""Training that is interrupted, diverges or is spread over processes."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from pictures import tiny_backbone, write_tree

import hnp_pyro
from hnp_pyro import InputError
from hnp_pyro.cli import main
from hnp_pyro.data.batches import Batches
from hnp_pyro.errors import DivergedError
from hnp_pyro.images import embedding
from hnp_pyro.storage import get_weights
from hnp_pyro.training import checkpoint, loop, validation

SHORT = ["--steps", "6", "--batch", "1", "--z-samples", "1", "--w-samples", "1"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_EPISODES", 2)
    monkeypatch.setattr(loop, "MIN_STEPS_BETWEEN", 2)
    monkeypatch.setattr(loop, "WATCHED_STEPS", 4)
    monkeypatch.setattr(checkpoint.Progress, "is_due", True)


def train_command(pool, folder, out, *more):
    pool.save(folder / "pool.npz", overwrite=True)
    return ["train", str(folder / "pool.npz"), "--out", str(folder / out), *SHORT, *more]


def contents(folder):
    """The config holds the learning curve, so this compares the last weights as well as the best."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def press_ctrl_c(monkeypatch, at):
    """Once, after that step has changed the weights and before it is counted."""
    step, pressed = loop.Run._step, []

    def interrupted(run, rng):
        loss = step(run, rng)
        if run.state.step == at and not pressed:
            pressed.append(at)
            signal.default_int_handler(signal.SIGINT, None)
        return loss

    monkeypatch.setattr(loop.Run, "_step", interrupted)


@pytest.mark.parametrize(("kind", "variant"), [("regression", "default"), ("classification", "paper")])
def test_ctrl_c_then_resume_equals_an_unbroken_run(pools, kind, variant, tmp_path, monkeypatch, capsys):
    assert main(train_command(pools[kind], tmp_path, "unbroken", "--variant", variant)) == 0
    command = train_command(pools[kind], tmp_path, "broken", "--variant", variant)
    press_ctrl_c(monkeypatch, at=3)
    assert main(command) == 130
    assert "--resume to continue from step 3" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")


KILLED_WHILE_WRITING = """
import os, signal, sys
from hnp_pyro import cli
from hnp_pyro.training import checkpoint, loop, validation
validation.VALIDATION_EPISODES = loop.MIN_STEPS_BETWEEN = 2
checkpoint.Progress.is_due, writes = True, iter(range(9))
os.fsync = lambda file: next(writes) == 4 and os.kill(os.getpid(), signal.SIGKILL)
cli.main(sys.argv[1:])
"""


def test_kill_then_resume_equals_an_unbroken_run(pools, tmp_path):
    assert main(train_command(pools["classification"], tmp_path, "unbroken")) == 0
    command = train_command(pools["classification"], tmp_path, "broken")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, *command]).returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="unfinished"):
        hnp_pyro.load(tmp_path / "broken")
    assert len(contents(tmp_path / "broken")) == 2  # the last whole checkpoint, and the partial one
    assert main([*command, "--resume"]) == 0
    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")


def test_neither_a_run_nor_a_model_is_lost_unasked(pools, tmp_path, monkeypatch, capsys):
    def refusal(*more):
        before = contents(tmp_path / "model")
        assert main([*command, *more]) == 1 and contents(tmp_path / "model") == before
        return capsys.readouterr().err.splitlines()[-1]

    command = train_command(pools["classification"], tmp_path, "model")
    press_ctrl_c(monkeypatch, at=1)
    assert main(command) == 130
    assert "unfinished run" in refusal()
    assert "had other seed" in refusal("--resume", "--seed", "1")
    os.truncate(tmp_path / "model/checkpoint.safetensors", 1000)
    assert "damaged" in refusal("--resume")
    assert main([*command, "--overwrite"]) == 0
    assert "already holds a model" in refusal() and "already holds a model" in refusal("--resume")


@pytest.mark.parametrize("learning_rate", [100, 1e30])
def test_a_diverging_run_stops_and_keeps_its_best_weights(pools, kind, learning_rate, tmp_path):
    with pytest.raises(DivergedError, match="from step 0, are saved"):
        hnp_pyro.train(pools[kind], out=tmp_path, steps=40, batch=1, learning_rate=learning_rate, progress=False)
    kept = hnp_pyro.load(tmp_path)
    assert kept.record.training["steps_run"] < 40
    torch.testing.assert_close(get_weights(kept), get_weights(hnp_pyro.build(pools[kind])))


def test_one_overflowing_step_is_skipped(pools, monkeypatch):
    draw, calls = Batches.draw, iter(range(99))

    def spoilt(self, rng):
        episode = draw(self, rng)
        if next(calls) == 3:  # after the two validation episodes and one step
            episode.target.x.fill_(torch.nan)
        return episode

    monkeypatch.setattr(Batches, "draw", spoilt)
    curve = hnp_pyro.train(pools["classification"], steps=4, batch=1, progress=False).record.training["curve"]
    assert curve[-1]["val_nll"] < 2 * curve[0]["val_nll"] and curve[-1]["val_nll"] != curve[-2]["val_nll"]


ON_EACH_RANK = """
import os, sys
import safetensors.torch
import hnp_pyro
from hnp_pyro import cli
from hnp_pyro.training import loop, validation
from hnp_pyro.images import embedding
from hnp_pyro.storage import get_weights

embedding.CHUNK, validation.VALIDATION_EPISODES, rank = 5, 2, int(os.environ["RANK"])
assert cli.main(["embed", "tree", "--backbone", sys.argv[1], "--out", "pool.npz"]) == 0
pool, keep_best = hnp_pyro.read_pool("pool.npz"), loop.set_weights

def keep_last_too(model, best):
    safetensors.torch.save_file(get_weights(model), f"last-{rank}")
    keep_best(model, best)

loop.set_weights = keep_last_too
hnp_pyro.train(pool, hnp_pyro.build(pool, seed=rank), steps=3, batch=1, out=f"model-{rank}")
"""


def test_two_processes_give_one_pool_and_equal_weights(tmp_path, monkeypatch):
    tree, backbone = write_tree(tmp_path / "tree"), tiny_backbone(tmp_path / "backbone")
    (tmp_path / "script.py").write_text(ON_EACH_RANK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} script.py"
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *torchrun.split(), backbone]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | loopback, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Saved pool.npz") == run.stderr.count("Validating on") == 1

    monkeypatch.setattr(embedding, "CHUNK", 5)
    alone, together = hnp_pyro.embed(tree, backbone=backbone), hnp_pyro.read_pool(tmp_path / "pool.npz")
    assert np.allclose(alone.x, together.x, atol=4e-3) and (alone.y == together.y).all()
    first, second = (safetensors.torch.load_file(tmp_path / f"last-{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert any((first[name] != start).any() for name, start in hnp_pyro.build(together).named_parameters())
    assert (tmp_path / "model-0/config.json").exists() and not (tmp_path / "model-1").exists()

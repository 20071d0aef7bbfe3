"""Make the shipped regression weights again, from the simulator alone.

python -m hnp_pyro.training.pretraining FOLDER [--resume]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hnp_pyro.assemblies.default import default
from hnp_pyro.assemblies.regression import SHIPPED_WEIGHTS, pretrained_parts
from hnp_pyro.contract import Settings, Spec
from hnp_pyro.data.simulator import simulate_batch
from hnp_pyro.errors import DivergedError
from hnp_pyro.files import atomic_write, check_output
from hnp_pyro.parts.regression.inference import Inferred
from hnp_pyro.prediction import seeded
from hnp_pyro.storage import get_weights
from hnp_pyro.training.checkpoint import can_resume, remove_checkpoint
from hnp_pyro.training.loop import Run

SETTINGS = Settings(steps=5000, learning_rate=8e-4, weight_decay=0.05, muon=True)
VALIDATION_BATCHES = 60
LARGEST_GRADIENT = 10.0  # of one episode's loss, in one level's hyperparameters


def pretrain(folder: Path, steps: int = SETTINGS.steps, seed: int = 0, resume: bool = False) -> Path:
    """Returns the file of weights, which it writes in the folder."""
    check_output(path := folder / SHIPPED_WEIGHTS.name, overwrite=False)
    resume = can_resume(folder, resume, overwrite=False)
    with seeded(seed, torch.device("cpu")):
        model = default(Spec("regression", width=1, outputs=1), learned=0, pretrained=False)
    parts = pretrained_parts(model)
    parts["transformer"].register_forward_hook(_clip_each_episode)
    rng = np.random.default_rng(seed)
    validation = [simulate_batch(rng) for _ in range(min(VALIDATION_BATCHES, steps))]
    run = Run(model, replace(SETTINGS, steps=steps), simulate_batch, validation, seed)
    if resume:
        run.restore(folder)
    if not run.finish(folder):
        raise DivergedError(f"Pretraining diverged by step {run.state.step}.", model)
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(get_weights(parts)))
    remove_checkpoint(folder)
    return path


def _clip_each_episode(transformer: nn.Module, given: object, inferred: Inferred) -> None:
    """A nearly noiseless table can have a gradient a thousand times another's, and would drown its whole batch."""

    def clipped(gradient: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(gradient, dim=tuple(range(2, gradient.dim())), keepdim=True)
        return gradient / (norm / LARGEST_GRADIENT).clamp_min(1)

    hypotheses = inferred.hypotheses
    if hypotheses.outlier.requires_grad:
        for values in (*hypotheses.values, hypotheses.weight):
            values.register_hook(clipped)
        share = hypotheses.outlier.detach().clamp_min(1e-30)
        hypotheses.outlier.register_hook(lambda gradient: clipped(gradient * share) / share)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=SETTINGS.steps)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resume", action="store_true")
    torch.set_num_threads(1)  # a second thread gains little, and the weights would depend on their number
    print(f"Wrote {pretrain(**vars(parser.parse_args()))}")

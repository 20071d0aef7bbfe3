"""Training a variant on a user's rows."""

import logging
import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pyro.infer import ELBO

from hnp_pyro.contract import Model
from hnp_pyro.data.batches import Batches
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.splits import split_pool
from hnp_pyro.devices import choose_device, copy_from_first_process, from_every_process, join_processes
from hnp_pyro.errors import DivergedError, InputError
from hnp_pyro.evaluation import check_compatible
from hnp_pyro.labels.novelty import RECORD_KEY, find_thresholds
from hnp_pyro.labels.support import has_prototypes
from hnp_pyro.storage import check_can_be_rebuilt, save
from hnp_pyro.training.checkpoint import can_resume, remove_checkpoint
from hnp_pyro.training.loop import Run
from hnp_pyro.training.validation import validation_episodes
from hnp_pyro.variants import Builder, build

LEAST_GAIN = 0.005  # nats of validation NLL that are worth calling a gain
logger = logging.getLogger(__name__)


def train(
    pool: Pool,
    variant: str | Builder | Model = "default",
    *,
    out: str | Path | None = None,
    options: dict[str, Any] | None = None,
    seed: int = 0,
    elbo: ELBO | None = None,
    task_weights: Mapping[str, float] | None = None,
    device: str | torch.device | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **overrides: Any,
) -> Model:
    """Train a variant, or a copy of a model, and return it with the weights that validated best.

    Other keywords override the variant's `Settings`; `steps=N` runs exactly N. With `out`, training keeps a checkpoint
    in that folder and saves the model there. An `elbo` of your own brings its own number of samples of z.
    """
    chosen_device, folder = choose_device(device), None if out is None else Path(out)
    rank, processes = join_processes(chosen_device)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if seed < 0:
        raise InputError(f"The seed must not be negative, and it is {seed}.")
    resume, fingerprint = can_resume(folder, resume, overwrite), pool.fingerprint()
    if len(set(from_every_process((resume, fingerprint)))) > 1:
        raise InputError("The processes see different data or checkpoints: give them one pool and one shared folder.")
    split = split_pool(pool)
    if isinstance(variant, Model):
        model = deepcopy(variant)  # estimators may have been fitted with it
        check_compatible(model, pool)
    else:
        model = build(split, variant, options=options, ways=overrides.get("ways"), seed=seed)
    if folder:
        check_can_be_rebuilt(model)
    copy_from_first_process(model.to(chosen_device))
    settings = replace(model.settings, **overrides)
    batches = Batches.for_training(model, split, settings, task_weights)
    about = {"data": fingerprint, "processes": processes, "task_weights": task_weights}
    validation = validation_episodes(model, split, settings)
    run = Run(model, settings, batches.draw, validation, seed, about, elbo, stops_early="steps" not in overrides)
    if folder and resume:
        run.restore(folder)
    if progress and rank == 0:
        print(f"Validating on {split.held_out}.", file=sys.stderr)
    landmarks, held_out = split.train.landmarks(), split.val
    del split

    has_diverged = not run.finish(folder if rank == 0 else None, rank, progress and rank == 0)
    model.record.training = run.summary() | {"landmarks": landmarks}
    if has_prototypes(model):
        model.record.training[RECORD_KEY] = find_thresholds(model.eval(), held_out)
    if folder and rank == 0:
        save(model, folder, overwrite=True)
        remove_checkpoint(folder)
    from_every_process(None)  # no process goes on before the model is saved
    if has_diverged:
        kept = f"are saved in {folder}" if folder else "are this error's .model"
        raise DivergedError(
            f"Training diverged by step {run.state.step}. The best weights, from step {run.state.best['step']}, "
            f"{kept}. Try a lower learning rate.",
            model.eval(),
        )
    if rank == 0 and settings.steps and run.state.curve[0]["val_nll"] - run.state.best["val_nll"] < LEAST_GAIN:
        logger.warning("Training gained nothing: on the validation data the model predicts as well as it did before.")
    return model.eval()

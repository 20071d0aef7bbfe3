"""Episodic training by stochastic variational inference, stopped on validation data."""

import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import ELBO, SVI, Trace_ELBO
from tqdm import tqdm

from hnp_pyro import short_cuts
from hnp_pyro.checkpoint import Progress
from hnp_pyro.contract import Model, Settings
from hnp_pyro.data.batches import Batches
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.splits import split_pool
from hnp_pyro.devices import (
    choose_device,
    copy_from_first_process,
    from_every_process,
    join_processes,
    reuse_freed_memory,
)
from hnp_pyro.episode import Episode
from hnp_pyro.errors import DivergedError, InputError
from hnp_pyro.evaluation import check_compatible
from hnp_pyro.labels.novelty import RECORD_KEY, find_thresholds
from hnp_pyro.labels.support import has_prototypes
from hnp_pyro.model import PLATES
from hnp_pyro.muon import hidden_matrices
from hnp_pyro.optim import FusedAdamW
from hnp_pyro.prediction import seeded
from hnp_pyro.storage import CHECKPOINT, check_can_be_rebuilt, check_destination, get_weights, save, set_weights
from hnp_pyro.variants import Builder, build

VALIDATIONS, MIN_STEPS_BETWEEN = 8, 250
VALIDATION_EPISODES, VALIDATION_ROWS = 256, 60_000  # whichever is reached first
PATIENCE = 4  # validations without a new best, after which a run with the default budget stops
# A run has diverged when, of this many steps, none has a finite gradient or most have a loss this far above the first.
WATCHED_STEPS, EXPLOSION = 25, 1e4
OVERFLOWED = 1e30  # stands for a validation NLL that is not finite, since JSON has no infinity
MIN_KL_WEIGHT = 1e-12  # Pyro refuses a scale of 0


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
    reuse_freed_memory()
    rank, processes = join_processes(chosen_device)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if seed < 0:
        raise InputError(f"The seed must not be negative, and it is {seed}.")
    resume, fingerprint = _check_folder(folder, resume, overwrite), pool.fingerprint()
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
    validation = _validation_episodes(model, split.val, settings)

    matrices = hidden_matrices(model) if settings.muon else []
    optimiser = FusedAdamW(model.parameters(), settings.learning_rate, settings.weight_decay, matrices)
    elbo = elbo or Trace_ELBO(settings.z_samples, PLATES, vectorize_particles=True)
    svi = SVI(model.model, model.guide, optimiser, elbo)
    run = vars(settings) | {"seed": seed, "data": fingerprint, "processes": processes, "elbo": type(elbo)}
    run |= {"variant": model.record.variant, "options": model.record.options, "task_weights": task_weights}
    run |= {"stops_early": "steps" not in overrides}
    state = Progress(json.loads(json.dumps(run, default=lambda value: getattr(value, "__name__", str(value)))))
    if folder and resume:
        state.restore(folder / CHECKPOINT, model, optimiser)
    is_shown, destination = progress and rank == 0, folder if rank == 0 else None
    if is_shown:
        print(f"Validating on {split.held_out}.", file=sys.stderr)
    landmarks = split.train.landmarks()
    held_out = split.val
    del split

    def validate() -> None:
        nll = from_every_process(_nll(model, validation))[0]  # so that all stop at the same step
        since = state.losses[state.curve[-1]["step"] :] if state.curve else []
        state.curve.append({"step": state.step, "loss": _finite_mean(since), "val_nll": nll})
        if state.best is state.curve[-1]:
            state.best_weights = get_weights(model)

    def is_finished() -> bool:
        has_stalled = state.run["stops_early"] and len(state.curve) - state.curve.index(state.best) > PATIENCE
        return state.step >= settings.steps or has_stalled

    if not state.curve:
        validate()
    interval = math.ceil(settings.steps / max(1, min(VALIDATIONS, settings.steps // MIN_STEPS_BETWEEN)))
    bar = tqdm(total=settings.steps, initial=state.step, unit="step", disable=not is_shown, mininterval=0.5)
    has_diverged = False
    with _saying_how_to_resume(state), bar:
        while not is_finished() and not has_diverged:
            if destination and (state.is_due or state.step % interval == 0):
                state.write(destination / CHECKPOINT, model, optimiser)
            optimiser.set_learning_rate(settings.learning_rate * _warm_up_and_decay(state.step, settings.steps))
            rng = np.random.default_rng([seed, state.step, rank])
            state.losses.append(_step(svi, batches, settings, state.step, rng))
            bar.update()
            if state.step % WATCHED_STEPS == 0 or state.step == settings.steps:
                has_diverged = any(from_every_process(_has_diverged(state.losses, optimiser)))
            if state.step % interval == 0 or state.step == settings.steps:
                validate()
                bar.set_postfix_str(f"val NLL {state.curve[-1]['val_nll']:.3f}, best {state.best['val_nll']:.3f}")

    set_weights(model, state.best_weights)
    model.record.training = state.run | {"steps_run": state.step, "best_step": state.best["step"], "curve": state.curve}
    model.record.training["landmarks"] = landmarks
    if has_prototypes(model):
        model.record.training[RECORD_KEY] = find_thresholds(model.eval(), held_out)
    if destination:
        save(model, destination, overwrite=True)
        # A process that is killed while it writes leaves a partial file.
        for leftover in (destination / CHECKPOINT, *destination.glob(f".{CHECKPOINT}.*.partial")):
            leftover.unlink(missing_ok=True)
    from_every_process(None)  # no process goes on before the model is saved
    if has_diverged:
        kept = f"are saved in {folder}" if folder else "are this error's .model"
        raise DivergedError(
            f"Training diverged by step {state.step}. The best weights, from step {state.best['step']}, {kept}. "
            "Try a lower learning rate.",
            model.eval(),
        )
    return model.eval()


def _check_folder(folder: Path | None, resume: bool, overwrite: bool) -> bool:
    """Refuse to lose a model or an unfinished run, and say whether there is one to resume."""
    if folder is None:
        if resume:
            raise InputError("There is no run to resume without an output folder.")
        return False
    is_unfinished = (folder / CHECKPOINT).exists()
    if is_unfinished and not (resume or overwrite):
        raise InputError(f"{folder} holds an unfinished run: continue it with --resume, or restart with --overwrite.")
    check_destination(folder, overwrite or is_unfinished)
    return resume and is_unfinished


def _step(svi: SVI, batches: Batches, settings: Settings, step: int, rng: np.random.Generator) -> float:
    """Everything random in a step comes from `rng`, so a resumed run needs no saved random state."""
    kl_weight = settings.kl_weight(step) if callable(settings.kl_weight) else settings.kl_weight
    # Pyro's checks of each site wait for the device, and the first step has shown that the sites fit together.
    checks = pyro.settings.context(**({"validate_infer": False, "validate_poutine": False} if step else {}))
    with seeded(int(rng.integers(2**62)), batches.device), warnings.catch_warnings(), checks, short_cuts.allowed():
        warnings.filterwarnings("ignore", "Encountered (NaN|.inf)")  # the optimiser skips and counts those steps
        try:
            return svi.step(batches.draw(rng), settings.w_samples, max(kl_weight, MIN_KL_WEIGHT)) / settings.batch
        except (ValueError, torch.linalg.LinAlgError) as error:
            if step == 0 or not _is_overflow(error):
                raise
            svi.optim.skip()
            return math.nan


def _is_overflow(error: Exception) -> bool:
    """Whether a factorisation failed, or torch refused a distribution's parameter or value, such as a NaN."""
    return isinstance(error, torch.linalg.LinAlgError) or str(error).startswith(("Expected param", "Expected value"))


def _has_diverged(losses: list[float], optimiser: FusedAdamW) -> bool:
    recent, limit = losses[-WATCHED_STEPS:], EXPLOSION * max(100.0, abs(losses[0]))
    return sum(not loss < limit for loss in recent) > len(recent) / 2 or bool(optimiser.skipped_in_a_row >= len(recent))


@contextmanager
def _saying_how_to_resume(state: Progress) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if state.saved_step is not None:
            interrupt.add_note(f"Run the same command with --resume to continue from step {state.saved_step}.")
        raise


def _warm_up_and_decay(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / (0.03 * steps), 0.01 + (steps - step) / (0.7 * steps))


def _finite_mean(values: list[float]) -> float | None:
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else None


def _validation_episodes(model: Model, pool: Pool, settings: Settings) -> list[Episode]:
    if pool.kind == "classification":
        cell_sizes = np.unique(np.char.add(np.char.add(pool.y, "\n"), pool.task), return_counts=True)[1]
        # Carving may leave fewer classes, or smaller ones, than the training episodes use.
        ways = settings.ways and max(2, min(settings.ways, len(np.unique(pool.y))))
        shots = settings.shots and min(settings.shots, cell_sizes.min() - 1) or None
        settings = replace(settings, ways=ways, shots=shots)
    else:
        settings = replace(settings, queries=max(settings.queries, 15))
    batches, rng = Batches(model, pool, settings), np.random.default_rng(0)
    episodes: list[Episode] = []
    rows = 0
    while len(episodes) * settings.batch < VALIDATION_EPISODES and rows < VALIDATION_ROWS * min(
        1, 512 / model.spec.width
    ):
        episodes.append(batches.draw(rng))
        rows += episodes[-1].context.mask.numel() + episodes[-1].target.mask.numel()
    return episodes


def _nll(model: Model, episodes: list[Episode]) -> float:
    """Per target row, in scaled units, predicting as users do: from the context alone."""
    model.eval()
    means = []
    for episode in episodes:
        target = episode.target
        try:
            log_prob = model.condition(replace(episode.context))(target.x).log_prob(target.y)
        except (ValueError, torch.linalg.LinAlgError) as error:
            if not _is_overflow(error):
                raise
            log_prob = torch.full_like(target.mask, torch.nan, dtype=torch.float32)
        means.append(-log_prob.where(target.mask, 0).sum() / target.mask.sum().clamp_min(1))
    model.train()
    nll = float(torch.stack(means).mean())
    return min(nll, OVERFLOWED) if math.isfinite(nll) else OVERFLOWED

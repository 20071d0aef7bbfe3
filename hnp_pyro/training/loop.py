"""The loop of SVI steps, with its validations and checkpoints."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import ELBO, SVI, Trace_ELBO
from tqdm import tqdm

from hnp_pyro import short_cuts
from hnp_pyro.contract import Model, Settings
from hnp_pyro.devices import from_every_process, reuse_freed_memory
from hnp_pyro.episode import Episode
from hnp_pyro.model import PLATES
from hnp_pyro.prediction import seeded
from hnp_pyro.storage import CHECKPOINT, get_weights, set_weights
from hnp_pyro.training.checkpoint import Progress
from hnp_pyro.training.muon import hidden_matrices
from hnp_pyro.training.optim import FusedAdamW
from hnp_pyro.training.validation import is_overflow, validation_nll

VALIDATIONS, MIN_STEPS_BETWEEN = 8, 250
STEPS_A_VALIDATION_BATCH = 14  # a small validation set is cheap enough to score more often
PATIENCE = 4  # validations without a new best, after which a run that stops early does so
# A run has diverged when, of this many steps, none has a finite gradient or most have a loss this far above the first.
WATCHED_STEPS, EXPLOSION = 25, 1e4
MIN_KL_WEIGHT = 1e-12  # Pyro refuses a scale of 0


class Run:
    """`draw` gives a step's episodes. `about` is whatever else decides the result, which a resumed run must match."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        draw: Callable[[np.random.Generator], Episode],
        validation: list[Episode],
        seed: int,
        about: Mapping[str, Any] | None = None,
        elbo: ELBO | None = None,
        stops_early: bool = False,
    ) -> None:
        self.model, self.settings, self.draw, self.validation, self.seed = model, settings, draw, validation, seed
        matrices = hidden_matrices(model) if settings.muon else []
        self.optimiser = FusedAdamW(model.parameters(), settings.learning_rate, settings.weight_decay, matrices)
        elbo = elbo or Trace_ELBO(settings.z_samples, PLATES, vectorize_particles=True)
        self.svi = SVI(model.model, model.guide, self.optimiser, elbo)
        run = vars(settings) | {"seed": seed, "elbo": _described(elbo), "stops_early": stops_early, **(about or {})}
        run |= {"variant": model.record.variant, "options": model.record.options}
        self.state = Progress(json.loads(json.dumps(run, default=lambda value: getattr(value, "__name__", str(value)))))

    def restore(self, folder: Path) -> None:
        self.state.restore(folder / CHECKPOINT, self.model, self.optimiser)

    def finish(self, folder: Path | None, rank: int = 0, progress: bool = True) -> bool:
        """Leaves the model with the weights that validated best. False if the run diverged."""
        state, steps, has_diverged = self.state, self.settings.steps, False
        reuse_freed_memory()
        if not state.curve:
            self._validate()
        between = min(MIN_STEPS_BETWEEN, STEPS_A_VALIDATION_BATCH * len(self.validation))
        interval = math.ceil(steps / max(1, min(VALIDATIONS, steps // between)))
        bar = tqdm(total=steps, initial=state.step, unit="step", disable=not progress, mininterval=0.5)
        with _saying_how_to_resume(state), bar:
            while not self._is_finished() and not has_diverged:
                if folder and (state.is_due or state.step % interval == 0):
                    state.write(folder / CHECKPOINT, self.model, self.optimiser)
                state.losses.append(self._step(np.random.default_rng([self.seed, state.step, rank])))
                bar.update()
                if state.step % WATCHED_STEPS == 0 or state.step == steps:
                    has_diverged = any(from_every_process(_has_diverged(state.losses, self.optimiser)))
                if state.step % interval == 0 or state.step == steps:
                    self._validate()
                    bar.set_postfix_str(f"val NLL {state.curve[-1]['val_nll']:.3f}, best {state.best['val_nll']:.3f}")
        set_weights(self.model, state.best_weights)
        return not has_diverged

    def summary(self) -> dict[str, Any]:
        state = self.state
        return state.run | {"steps_run": state.step, "best_step": state.best["step"], "curve": state.curve}

    def _step(self, rng: np.random.Generator) -> float:
        """Everything random in a step comes from `rng`, so a resumed run needs no saved random state."""
        settings, step = self.settings, self.state.step
        self.optimiser.set_learning_rate(settings.learning_rate * _warm_up_and_decay(step, settings.steps))
        kl_weight = settings.kl_weight(step) if callable(settings.kl_weight) else settings.kl_weight
        # Pyro's checks of each site wait for the device, and the first step has shown that the sites fit together.
        checks = pyro.settings.context(**({"validate_infer": False, "validate_poutine": False} if step else {}))
        with (
            seeded(int(rng.integers(2**62)), self.model.device),
            warnings.catch_warnings(),
            checks,
            short_cuts.allowed(),
        ):
            warnings.filterwarnings("ignore", "Encountered (NaN|.inf)")  # the optimiser skips and counts those steps
            try:
                return self.svi.step(self.draw(rng), settings.w_samples, max(kl_weight, MIN_KL_WEIGHT)) / settings.batch
            except (ValueError, torch.linalg.LinAlgError) as error:
                if step == 0 or not is_overflow(error):
                    raise
                self.optimiser.skip()
                return math.nan

    def _validate(self) -> None:
        state = self.state
        nll = from_every_process(validation_nll(self.model, self.validation))[0]  # so that all stop at the same step
        since = state.losses[state.curve[-1]["step"] :] if state.curve else []
        state.curve.append({"step": state.step, "loss": _finite_mean(since), "val_nll": nll})
        if state.best is state.curve[-1]:
            state.best_weights = get_weights(self.model)

    def _is_finished(self) -> bool:
        state = self.state
        has_stalled = state.run["stops_early"] and len(state.curve) - state.curve.index(state.best) > PATIENCE
        return state.step >= self.settings.steps or has_stalled


def _described(elbo: ELBO) -> str:
    """Its class and the options that change its loss."""
    options = {name: getattr(elbo, name) for name in ("num_particles", "alpha") if hasattr(elbo, name)}
    return f"{type(elbo).__name__}({', '.join(f'{name}={value}' for name, value in options.items())})"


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

"""The state of a training run, kept so that an interrupted one can go on to the same result."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from hnp_pyro.errors import InputError
from hnp_pyro.files import atomic_write
from hnp_pyro.storage import CHECKPOINT, check_destination, get_weights, set_weights
from hnp_pyro.training.optim import FusedAdamW

SECONDS_BETWEEN, MOST_OVERHEAD = 10.0, 0.02  # a large model's checkpoints are spaced out to cost this share of the time


@dataclass
class Progress:
    run: dict[str, Any]  # everything that decides the result, as JSON
    losses: list[float] = field(default_factory=list)  # of every step so far
    curve: list[dict[str, Any]] = field(default_factory=list)  # step, loss and val_nll at each validation
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    saved_step: int | None = None
    _next_write: float = 0.0

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_write

    @property
    def best(self) -> dict[str, Any]:
        return min(self.curve, key=lambda point: point["val_nll"])

    def write(self, path: Path, model: nn.Module, optimiser: FusedAdamW) -> None:
        start = time.monotonic()
        groups = {"model": get_weights(model), "best": self.best_weights, "optimiser": optimiser.get_state()}
        tensors = {f"{group}/{name}": value.clone() for group, part in groups.items() for name, value in part.items()}
        notes = json.dumps({"run": self.run, "losses": self.losses, "curve": self.curve})
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(tensors, {"progress": notes}))
        self.saved_step = self.step
        self._next_write = start + max(SECONDS_BETWEEN, (time.monotonic() - start) / MOST_OVERHEAD)

    def restore(self, path: Path, model: nn.Module, optimiser: FusedAdamW) -> None:
        groups: dict[str, dict[str, Tensor]] = {"model": {}, "best": {}, "optimiser": {}}
        try:
            with safetensors.safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["progress"])
                run, self.losses, self.curve = notes["run"], notes["losses"], notes["curve"]
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    group, name = key.split("/", 1)
                    groups[group][name] = file.get_tensor(key).clone()
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}): start again with --overwrite.") from error
        if changed := [name for name, value in self.run.items() if run.get(name) != value]:
            raise InputError(
                f"The run in {path.parent} had other {', '.join(changed)}: resume it with the same data and options, "
                "or start again with --overwrite."
            )
        self.saved_step, self.best_weights = self.step, groups["best"]
        set_weights(model, groups["model"])
        optimiser.set_state(groups["optimiser"])


def can_resume(folder: Path | None, resume: bool, overwrite: bool) -> bool:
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


def remove_checkpoint(folder: Path) -> None:
    # A process that is killed while it writes leaves a partial file.
    for leftover in (folder / CHECKPOINT, *folder.glob(f".{CHECKPOINT}.*.partial")):
        leftover.unlink(missing_ok=True)

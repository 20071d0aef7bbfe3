"""The state of a training run, kept so that an interrupted one can go on to the same result."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from hnp_pyro.errors import InputError
from hnp_pyro.files import atomic_write
from hnp_pyro.optim import FusedAdamW
from hnp_pyro.storage import get_weights, set_weights


@dataclass
class Progress:
    run: dict[str, Any]  # everything that decides the result, as JSON
    step: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)  # step, loss and val_nll at each validation
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best(self) -> dict[str, Any]:
        return min(self.curve, key=lambda point: point["val_nll"])

    def write(self, path: Path, model: nn.Module, optimiser: FusedAdamW) -> None:
        groups = {"model": get_weights(model), "best": self.best_weights, "optimiser": optimiser.get_state()}
        tensors = {f"{group}/{name}": value.clone() for group, part in groups.items() for name, value in part.items()}
        notes = json.dumps({"run": self.run, "step": self.step, "curve": self.curve})
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(tensors, {"progress": notes}))

    def restore(self, path: Path, model: nn.Module, optimiser: FusedAdamW) -> None:
        groups: dict[str, dict[str, Tensor]] = {"model": {}, "best": {}, "optimiser": {}}
        try:
            with safetensors.safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["progress"])
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    group, name = key.split("/", 1)
                    groups[group][name] = file.get_tensor(key).clone()
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}): start again with --overwrite.") from error
        if changed := [name for name, value in self.run.items() if notes["run"].get(name) != value]:
            raise InputError(
                f"The run in {path.parent} had other {', '.join(changed)}: resume it with the same data and options, "
                "or start again with --overwrite."
            )
        self.step, self.curve, self.best_weights = notes["step"], notes["curve"], groups["best"]
        set_weights(model, groups["model"])
        optimiser.set_state(groups["optimiser"])

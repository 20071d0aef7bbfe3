"""Weights saved in an earlier format, as today's parts hold them. The model predicts what it did when it was saved."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hnp_pyro.data.sphere import SphereScaler
from hnp_pyro.parts.classification import PrototypePrior

Names = Mapping[type[nn.Module], tuple[str, ...]]  # a name stands for all the tensors under it

# The tensors that each format lacks, as do those before it. Each has no effect while it is zero.
MISSING: dict[int, Names] = {
    1: {PrototypePrior: ("shuffle_odds",)},
    2: {PrototypePrior: ("platt_scaling", "uses_platt_scaling"), SphereScaler: ("unshifted_odds", "unshifted_chance")},
}


def upgraded(weights: Mapping[str, Tensor], version: int, fresh: nn.Module) -> Mapping[str, Tensor]:
    """`fresh` is the same variant, newly built."""
    for last_version, names in MISSING.items():
        if version <= last_version:
            weights = {**zeroed(fresh, names), **weights}
    return weights


def zeroed(model: nn.Module, wanted: Names) -> dict[str, Tensor]:
    return {name: torch.zeros_like(tensor) for name, tensor in tensors_named(model, wanted).items()}


def tensors_named(model: nn.Module, wanted: Names) -> dict[str, Tensor]:
    return {
        f"{path}.{name}": tensor
        for path, part in model.named_modules()
        for kind, names in wanted.items()
        if isinstance(part, kind)
        for name, tensor in part.state_dict().items()
        if name.partition(".")[0] in names
    }

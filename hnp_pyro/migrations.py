"""Weights saved in an earlier format, as today's parts hold them. The model predicts what it did when it was saved."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hnp_pyro.parts.classification import PrototypePrior
from hnp_pyro.parts.regression.consensus import Consensus
from hnp_pyro.parts.regression.functions import SharedFunctionPrior
from hnp_pyro.parts.regression.revision import Revision

# Each of these has no effect while it is zero. A name stands for all the tensors under it.
ZEROED_FOR_FORMAT_1: dict[type[nn.Module], tuple[str, ...]] = {
    Consensus: ("log_prior", "embed", "gate"),
    SharedFunctionPrior: ("stranger_odds",),
    PrototypePrior: ("shuffle_odds",),
}
# These start out with no effect, and all-zero layers could never be trained further.
FRESH_FOR_FORMAT_1: dict[type[nn.Module], tuple[str, ...]] = {Revision: ("read_surprise", "widen")}


def upgraded(weights: Mapping[str, Tensor], version: int, fresh: nn.Module) -> Mapping[str, Tensor]:
    """`fresh` is the same variant, newly built."""
    if version > 1:
        return weights
    zeroed = {name: torch.zeros_like(tensor) for name, tensor in _find(fresh, ZEROED_FOR_FORMAT_1).items()}
    return {**zeroed, **_find(fresh, FRESH_FOR_FORMAT_1), **weights}


def _find(model: nn.Module, wanted: Mapping[type[nn.Module], tuple[str, ...]]) -> dict[str, Tensor]:
    return {
        f"{path}.{name}": tensor
        for path, part in model.named_modules()
        for kind, names in wanted.items()
        if isinstance(part, kind)
        for name, tensor in part.state_dict().items()
        if name.partition(".")[0] in names
    }

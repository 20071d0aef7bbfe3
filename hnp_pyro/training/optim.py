"""The optimiser that `SVI` steps."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor, distributed, nn

from hnp_pyro.errors import InputError
from hnp_pyro.training.muon import Muon

CLIP = 2.0  # times the usual gradient norm


class FusedAdamW(PyroOptim):
    """One fused AdamW for all weights, where `pyro.optim.Adam` keeps one optimiser for each tensor.

    Gradients are averaged over processes and clipped against their own running norm. A step with a gradient that is
    not finite is skipped. None of this waits for the device. Those of the weights that are in `matrices` follow Muon.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float,
        weight_decay: float = 0.0,
        matrices: Iterable[nn.Parameter] = (),
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if not self.parameters:
            raise InputError("This model has no weights to train: use it as it is built, or choose other options.")
        self.adam = torch.optim.AdamW(
            self.parameters, learning_rate, (0.9, 0.99), weight_decay=weight_decay, fused=True
        )
        self.muon = Muon((matrix for matrix in matrices if matrix.requires_grad), weight_decay)
        self.usual_norm, self.skipped_in_a_row = torch.zeros(2, device=self.parameters[0].device).unbind()

    def set_learning_rate(self, learning_rate: float) -> None:
        self.adam.param_groups[0]["lr"] = learning_rate

    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if distributed.is_initialized():
            self._average_over_processes()
        gradients = [parameter.grad.flatten() for parameter in self.parameters if parameter.grad is not None]
        norm = torch.stack([gradient @ gradient for gradient in gradients]).sum().sqrt().float()
        is_finite = norm.isfinite()
        usual = self.usual_norm.where(self.usual_norm > 0, norm)
        divisor = (norm / (CLIP * usual + 1e-12)).clamp_min(1)
        self.muon.step(self.adam.param_groups[0]["lr"], divisor, is_finite)
        # The fused kernel divides by `grad_scale` and skips on `found_inf`, as it does for torch's GradScaler.
        self.adam.grad_scale = divisor  # type: ignore[attr-defined]
        self.adam.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        self.adam.step()
        self.adam.zero_grad()
        self.usual_norm = usual.lerp(norm.minimum(CLIP * usual), 0.05).where(is_finite, self.usual_norm)
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * ~is_finite

    def skip(self) -> None:
        """For a step that gave no gradient. The other processes are waiting for one, and must skip theirs too."""
        self.parameters[0].grad = torch.full_like(self.parameters[0], torch.nan)
        self(None)

    def _average_over_processes(self) -> None:
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / distributed.get_world_size()
        distributed.all_reduce(flat)
        for parameter, gradient in zip(self.parameters, flat.split([each.numel() for each in self.parameters])):
            parameter.grad = gradient.view_as(parameter).to(parameter)

    def get_state(self) -> dict[str, Tensor]:
        state = self.adam.state_dict()["state"]
        moments = {f"{index}.{name}": value for index, entry in state.items() for name, value in entry.items()}
        moments |= {f"muon.{index}": momentum for index, momentum in enumerate(self.muon.momenta)}
        return moments | {"usual_norm": self.usual_norm, "skipped_in_a_row": self.skipped_in_a_row}

    def set_state(self, state_dict: dict[str, Tensor]) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in state_dict.items():
            index, _, name = key.partition(".")
            if index == "muon":
                self.muon.momenta[int(name)].copy_(value)
            elif name:
                moments.setdefault(int(index), {})[name] = value
            else:
                setattr(self, key, value.to(self.usual_norm.device))
        self.adam.load_state_dict(self.adam.state_dict() | {"state": moments})

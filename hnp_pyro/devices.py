"""Where the work runs: the device, and this process's place under `torchrun`."""

import atexit
import os
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from hnp_pyro.errors import InputError

T = TypeVar("T")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else this process's GPU if it has one. Regression needs float64, which rules out MPS."""
    if name is None or name == "auto":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"Device {name!r} cannot be used ({str(error).splitlines()[0]}): try cpu.") from error


def reuse_freed_memory() -> None:
    """glibc gives freed memory back to the system above twice the largest block freed so far, up to 32 MiB.

    Faulting it in again can take a quarter of a training step. This block is never touched, so it costs nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def join_processes(device: torch.device) -> tuple[int, int]:
    """This process's rank and the number of processes, joining `torchrun`'s group if there is one."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave_processes)
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def _leave_processes() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def from_every_process(value: T) -> list[T]:
    """Each process's value, in the order of their ranks. It waits for all of them."""
    if not distributed.is_initialized():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


@torch.no_grad()
def copy_from_first_process(model: nn.Module) -> None:
    if distributed.is_initialized():
        for tensor in (*model.parameters(), *model.buffers()):
            shared = tensor.contiguous()
            distributed.broadcast(shared, 0)
            tensor.copy_(shared)

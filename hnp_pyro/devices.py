"""Where the work runs: the device, and this process's place under `torchrun`."""

import os

import torch
from torch import distributed

from hnp_pyro.errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else this process's GPU if it has one. Regression needs float64, which rules out MPS."""
    if name is None or name == "auto":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"Device {name!r} cannot be used ({str(error).splitlines()[0]}): try cpu.") from error


def join_processes(device: torch.device) -> tuple[int, int]:
    """This process's rank and the number of processes, joining `torchrun`'s group if there is one."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)

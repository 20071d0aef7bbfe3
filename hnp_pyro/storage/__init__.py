"""Saving and loading models."""

from hnp_pyro.storage.folders import (
    CHECKPOINT,
    CONFIG,
    MODEL_FORMAT,
    check_can_be_rebuilt,
    check_destination,
    get_weights,
    load,
    save,
    set_weights,
)

__all__ = [
    "CHECKPOINT",
    "CONFIG",
    "MODEL_FORMAT",
    "check_can_be_rebuilt",
    "check_destination",
    "get_weights",
    "load",
    "save",
    "set_weights",
]

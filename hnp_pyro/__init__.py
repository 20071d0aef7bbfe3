"""Heterogeneous Neural Processes as a Pyro program."""

from importlib import import_module
from typing import Any

# Names resolve on first use, so that `hnp --help` does not wait for torch.
_HOMES = {
    "Episode": "episode",
    "HNP": "model",
    "HNPClassifier": "estimators",
    "HNPRegressor": "estimators",
    "Hyperprior": "parts.regression.hyperprior",
    "InputError": "errors",
    "Model": "contract",
    "Points": "episode",
    "Pool": "data.pool",
    "Spec": "contract",
    "build": "variants",
    "calibrate": "labels.novelty",
    "default": "assemblies.default",
    "embed": "images",
    "episodes": "data.batches",
    "evaluate": "evaluation",
    "load": "storage",
    "paper": "assemblies.paper",
    "predict_images": "predicting",
    "predict_table": "predicting",
    "read_pool": "data.pool",
    "read_table": "data.tables",
    "report": "reporting",
    "reproduce": "reproduction.run",
    "save": "storage",
    "suggest_images": "suggesting",
    "suggest_table": "suggesting",
    "train": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

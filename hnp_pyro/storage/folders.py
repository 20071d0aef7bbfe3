"""A saved model: a folder with `config.json` and the safetensors file that it names. Loading runs no code from it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from hnp_pyro.assemblies.default import REGRESSION
from hnp_pyro.contract import Model, Record, Spec
from hnp_pyro.devices import choose_device
from hnp_pyro.errors import InputError
from hnp_pyro.files import atomic_write
from hnp_pyro.storage.migrations import upgraded
from hnp_pyro.variants import SCALERS, Builder, assemble, find_variant, structure

MODEL_FORMAT = Model.format_version
CONFIG, CHECKPOINT = "config.json", "checkpoint.safetensors"


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each tensor once, under its first name, though priors and guides share many."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


def get_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in _tensors(model).items()}


@torch.no_grad()
def set_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    tensors = _tensors(model)
    for name in sorted(tensors.keys() | weights.keys()):
        if name not in tensors or name not in weights or tensors[name].shape != weights[name].shape:
            raise InputError(f"The saved weights do not fit the model at {name}: was its variant changed since?")
        tensors[name].copy_(weights[name])


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a model is saved as a folder.")
    if (folder / CONFIG).exists() and not overwrite:
        raise InputError(f"{folder} already holds a model: choose another folder, or pass --overwrite.")


def check_can_be_rebuilt(model: Model) -> None:
    if getattr(model, "built_as", None) != structure(model):
        raise InputError(
            "This model's parts are not those its variant builds, so it could not be loaded again. Swap them inside "
            "a function of the Spec, and pass that function as the variant."
        )
    try:
        json.dumps([model.record.options, model.record.source])
    except TypeError as error:
        raise InputError(f"A model's options are saved as JSON, and these cannot be: {error}.") from error


def save(model: Model, path: str | Path, *, overwrite: bool = False) -> None:
    """The config goes last and names its weights, so an interrupted save leaves the previous model whole."""
    folder = Path(path)
    check_destination(folder, overwrite)
    check_can_be_rebuilt(model)
    weights = safetensors.torch.save(get_weights(model))
    digest = hashlib.sha256(weights).hexdigest()
    config = {"format_version": model.format_version, "weights_sha256": digest, "spec": asdict(model.spec)}
    config |= {"scaler": model.scaler.config, **asdict(model.record)}
    for target, content in (_weights_file(folder, digest), weights), (folder / CONFIG, json.dumps(config).encode()):
        with atomic_write(target) as file:
            file.write(content)
    for stale in set(folder.glob(_weights_file(folder, "?" * 12).name)) - {_weights_file(folder, digest)}:
        stale.unlink()


def load(path: str | Path, *, custom: Iterable[Builder] = (), device: str | torch.device | None = None) -> Model:
    """Open a saved model. If your own function or class built it, list that in `custom`."""
    folder = Path(path)
    if not (folder / CONFIG).is_file():
        unfinished = (
            " Its training is unfinished: run it again with --resume." if (folder / CHECKPOINT).exists() else ""
        )
        raise InputError(f"{folder} holds no model: it has no {CONFIG}.{unfinished}")
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if (version := config["format_version"]) > MODEL_FORMAT:
            raise InputError(f"{folder} has model format {version}, newer than this release reads: upgrade hnp_pyro.")
        weights = _weights_file(folder, config["weights_sha256"]).read_bytes()
        if hashlib.sha256(weights).hexdigest() != config["weights_sha256"]:
            raise ValueError("its weights are truncated or altered")
        spec = Spec(**config["spec"] | {"tasks": tuple(config["spec"]["tasks"])})
        record = Record(*(config[key] for key in ("variant", "options", "source", "training")))
        scaler = SCALERS[spec.kind](**config["scaler"])
        build = partial(assemble, find_variant(record.variant, custom), spec, scaler, record)
        model, missing = (build(), {}) if version == MODEL_FORMAT else _built_as_before(build, version)
        set_weights(model, upgraded({**missing, **safetensors.torch.load(weights)}, version, model))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError, FileNotFoundError, safetensors.SafetensorError) as error:
        raise InputError(f"The model in {folder} is damaged ({error}): copy or train it again.") from error
    return model.to(choose_device(device)).eval()


def _built_as_before(build: Callable[[], Model], version: int) -> tuple[Model, Mapping[str, Tensor]]:
    """With the regression network of formats 1 and 2, and those of its tensors that the format lacks."""
    from hnp_pyro.storage.legacy import assembly

    context = copy_context()
    context.run(REGRESSION.set, assembly.regression)
    model = context.run(build)
    return model, assembly.missing_from_format_1(model) if version == 1 else {}


def _weights_file(folder: Path, digest: str) -> Path:
    return folder / f"weights-{Path(digest[:12]).name}.safetensors"

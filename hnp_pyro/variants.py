"""Building a model for a pool, by a variant's name or from a user's own function."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from inspect import signature
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np
import torch
from torch import nn

from hnp_pyro.assemblies.default import default
from hnp_pyro.assemblies.paper import paper
from hnp_pyro.baselines.anp import ANP
from hnp_pyro.baselines.cnp import CNP
from hnp_pyro.baselines.dgp import DGP
from hnp_pyro.baselines.erm import ERM
from hnp_pyro.baselines.maml import MAML
from hnp_pyro.baselines.multi_head import MultiHead
from hnp_pyro.baselines.np import NP
from hnp_pyro.baselines.protonet import ProtoNet
from hnp_pyro.baselines.soft_sharing import SoftSharing
from hnp_pyro.baselines.tnp_d import TNPD
from hnp_pyro.baselines.vmtl import VMTL
from hnp_pyro.contract import Model, Record, Spec
from hnp_pyro.data.pool import Pool
from hnp_pyro.data.scaling import RegressionScaler, known_tasks
from hnp_pyro.data.sphere import SphereScaler
from hnp_pyro.data.splits import Split, split_pool
from hnp_pyro.errors import InputError
from hnp_pyro.parts.regression.hyperprior import Hyperprior
from hnp_pyro.prediction import seeded

Builder = Callable[..., Model]  # a function or class, called with a `Spec` and keyword options

VARIANTS: dict[str, Builder] = {
    "default": default,
    "paper": paper,
    "cnp": CNP,
    "np": NP,
    "anp": ANP,
    "tnp-d": TNPD,
    "erm": ERM,
    "vmtl": VMTL,
    "maml": MAML,
    "protonet": ProtoNet,
    "dgp": DGP,
    "multi-head": MultiHead,
    "soft-sharing": SoftSharing,
}
SCALERS: dict[str, Any] = {"classification": SphereScaler, "regression": RegressionScaler}
JSON_TYPES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}
DEFAULT_WAYS = 5
MAX_KNOWN_TASKS = 1000


def find_variant(name: str, custom: Iterable[Builder] = ()) -> Builder:
    """Only the built-in variants and those handed in are looked at: a name never triggers an import."""
    builders = VARIANTS | {custom_name(builder): builder for builder in custom}
    if name in builders:
        return builders[name]
    if name.startswith("custom:"):
        own = name.removeprefix("custom:")
        raise InputError(f"This model was built by your own {own}: open it with hnp_pyro.load(path, custom=[{own}]).")
    raise InputError(f"There is no variant {name!r}; choose from {', '.join(VARIANTS)}.")


def custom_name(builder: Builder) -> str:
    if not hasattr(builder, "__name__"):
        raise InputError("A variant must be a name, a function or a class; pass its keywords as options=.")
    return f"custom:{builder.__name__}"


def check_options(builder: Builder, options: Mapping[str, Any]) -> None:
    """Refuse a name that the builder does not take, or a value that its annotation plainly rules out."""
    parameters = dict(list(signature(builder).parameters.items())[1:])
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in options.items():
        if isinstance(value, int | float) and builder in VARIANTS.values() and not 0 <= value < np.inf:
            raise InputError(f"Option {name} must be a finite number from 0 up, not {value}.")
        if name not in parameters and not takes_any:
            raise InputError(f"This variant has no option {name!r}; it has {', '.join(parameters) or 'none'}.")
        declared = parameters[name].annotation if name in parameters else None
        allowed = get_args(declared) or (declared,)
        if get_origin(declared) is Literal and value not in allowed:
            raise InputError(f"Option {name} takes one of {', '.join(map(str, allowed))}, not {value!r}.")
        is_plain = get_origin(declared) in (None, Union, UnionType) and all(each in JSON_TYPES for each in allowed)
        is_number = float in allowed and isinstance(value, Real) and not isinstance(value, bool)
        if is_plain and type(value) not in allowed and not is_number:
            raise InputError(f"Option {name} takes {' or '.join(JSON_TYPES[each] for each in allowed)}, not {value!r}.")


def structure(model: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in model.named_modules()}


def assemble(builder: Builder, spec: Spec, scaler: nn.Module, record: Record, seed: int = 0) -> Model:
    check_options(builder, record.options)
    with seeded(seed, torch.device("cpu")):
        model = builder(spec, **record.options)
    model.scaler = model.scaler.become(scaler) if hasattr(model, "scaler") else scaler
    model.record = record
    model.built_as = structure(model)
    return model


def build(
    data: Pool | Split,
    variant: str | Builder = "default",
    *,
    options: dict[str, Any] | None = None,
    ways: int | None = None,
    seed: int = 0,
) -> Model:
    """An untrained model sized for the data, with its scaler fitted on the training rows alone."""
    builder = find_variant(variant) if isinstance(variant, str) else variant
    name = next((name for name, known in VARIANTS.items() if known is builder), None) or custom_name(builder)
    split = split_pool(data) if isinstance(data, Pool) else data
    pool, tasks = split.train, () if split.has_new_groups else known_tasks(split.train)
    if len(tasks) > MAX_KNOWN_TASKS:
        raise InputError(f"The data has {len(tasks):,} tasks; the limit is {MAX_KNOWN_TASKS:,}. Check the task column.")
    if pool.kind == "classification":
        classes = len(np.unique(pool.y))
        outputs = ways or (classes if split.has_fixed_classes else min(DEFAULT_WAYS, classes))
    else:
        outputs = pool.y.shape[1]
    scaler = SCALERS[pool.kind].fit(pool, tasks)
    record = Record(name, {key: _as_json(value) for key, value in (options or {}).items()}, pool.source)
    return assemble(builder, Spec(pool.kind, scaler.width, outputs, tasks), scaler, record, seed)


def _as_json(option: Any) -> Any:
    return asdict(option) if isinstance(option, Hyperprior) else option


def untrained_prior(context: Pool) -> Model:
    """The default variant with no training on these rows: pretrained regression, or classification's closed forms."""
    scaler = SCALERS[context.kind].fit(context, ())
    options: dict[str, Any] = {"learned": 0} if context.kind == "regression" else {"transformers": False}
    outputs = context.y.shape[1] if context.kind == "regression" else len(np.unique(context.y))
    return assemble(default, Spec(context.kind, scaler.width, outputs), scaler, Record("default", options))

"""What training, evaluation, storage and the estimators know of any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from pyro.poutine.runtime import am_i_wrapped, effectful
from torch import Tensor, nn
from torch.distributions import constraints

from hnp_pyro import short_cuts
from hnp_pyro.episode import Episode, Points
from hnp_pyro.errors import InputError
from hnp_pyro.prediction import Prediction

Kind = Literal["classification", "regression"]
Predictor = Callable[[Tensor], Prediction]  # from query inputs [B, M, N, D]
Schedule = float | Callable[[int], float]  # a constant, or a function of the step


@dataclass(frozen=True)
class Spec:
    """The sizes that a model is built for."""

    kind: Kind
    width: int  # D, after scaling
    outputs: int  # O: target columns, or the ways of a model that has a slot for each class
    tasks: tuple[str, ...] = ()  # the names that get a token of their own


@dataclass(frozen=True)
class Settings:
    """How a model is trained. Each model brings its own; keywords of `train` override them."""

    steps: int = 3000
    batch: int = 1  # episodes a step
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    z_samples: int = 1  # Nz
    w_samples: int = 1  # Nw
    kl_weight: Schedule = 1.0
    ways: int | None = None  # None varies it from step to step
    shots: int | None = None  # context rows a class and task (regression: a task); None varies it
    queries: int = 15  # target rows, counted like the shots
    perturb: bool = False  # sometimes hide names, drop contexts, corrupt one task, and cut gaps into a series
    muon: bool = False  # train the linear layers' weights with Muon instead of AdamW

    def __post_init__(self) -> None:
        least = {"steps": 0, "batch": 1, "z_samples": 1, "w_samples": 1, "ways": 2, "shots": 1, "queries": 1}
        for name, minimum in least.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise InputError(f"{name} must be at least {minimum}, not {value}.")
        if not self.learning_rate > 0 or not (callable(self.kl_weight) or self.kl_weight >= 0):
            raise InputError("The learning rate must be positive, and the KL weight must not be negative.")


@dataclass
class Record:
    """Where a model came from. It is saved as JSON."""

    variant: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)  # `Pool.source` of the training data
    training: dict[str, Any] = field(default_factory=dict)  # settings and learning curve


@effectful(type="param")
def _param_site(parameter: nn.Parameter, constraint: constraints.Constraint) -> Tensor:
    handle = parameter.view_as(parameter)
    handle.unconstrained = lambda: parameter  # type: ignore[attr-defined]
    return handle


class Model(nn.Module, ABC):
    """A Pyro model and guide over episodes of scaled rows, and a way to predict from a context alone."""

    scaler: Any  # from users' units to the model's; `build` fits and attaches it
    max_tasks = 256  # in a context
    format_version = 3  # that it is saved in
    built_as: dict[str, str]  # the class of each submodule, as its variant made it

    def __init__(self, spec: Spec, settings: Settings) -> None:
        super().__init__()
        self.spec, self.settings, self.record = spec, settings, Record()

    @abstractmethod
    def model(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        """Call `declare_parameters`, then score the targets' y."""

    def guide(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        """Sample the latent variables, if there are any."""

    @abstractmethod
    def condition(self, context: Points) -> Predictor:
        """Do the context's work once. The result can be pickled, and treats each query row on its own."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def check_inputs(self, columns: int) -> None:
        if columns != self.scaler.inputs:
            raise InputError(f"The rows have {columns} features, but the model takes {self.scaler.inputs}.")

    def check_targets(self, columns: int) -> None:
        """For regression."""
        if columns != self.spec.outputs:
            raise InputError(f"y has {columns} columns, but the model was trained on {self.spec.outputs}.")

    def declare_parameters(self) -> None:
        """Show the weights to `SVI`.

        `pyro.module` would put them in the global store, where a second model of the same name silently never trains.
        """
        if am_i_wrapped():
            trained = ((name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad)
            # An ELBO needs one site to know that there is a gradient. Only `pyro.optim` needs them all.
            for name, parameter in islice(trained, 1 if short_cuts.ALLOWED.get() else None):
                _param_site(parameter, constraint=constraints.real, name=name)

"""The `default` variant."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn

from hnp_pyro.assemblies.regression import regression
from hnp_pyro.contract import Settings, Spec
from hnp_pyro.model import HNP
from hnp_pyro.parts import classification
from hnp_pyro.parts.attention import NoBlock, TokenBlock
from hnp_pyro.parts.features import WithIntercept
from hnp_pyro.parts.guides import NewtonGuide, OnAllRows
from hnp_pyro.parts.likelihoods import SoftmaxLikelihood
from hnp_pyro.parts.regression.hyperprior import Hyperprior

# `load` sets this for a model of an earlier format, whose builder may be a user's own that calls `default`.
REGRESSION: ContextVar[Callable[..., HNP]] = ContextVar("default_regression", default=regression)


def default(
    spec: Spec,
    *,
    z: bool = True,
    transformers: bool = True,
    hyperprior: Hyperprior | Mapping[str, Any] | None = None,
    features: nn.Module | None = None,
    waves: int | None = None,
    learned: int = 12,
    pretrained: bool = True,
) -> HNP:
    """The same hierarchy, started from closed-form answers that the transformers correct.

    `z=False` and `transformers=False` are the ablations. The other options are for regression: training adds `learned`
    hypotheses to the pretrained ones, and those use `features`, or else that many learned `waves`.
    """

    def block(width: int) -> nn.Module:
        return TokenBlock(width, heads=4) if transformers else NoBlock(width)

    tasks = len(spec.tasks)
    if spec.kind == "classification":
        over_z: nn.Module = classification.StylePrior(block(classification.WIDTH), tasks)
        over_w: nn.Module = classification.PrototypePrior(block(classification.WIDTH), tasks, uses_z=z)
        return HNP(
            spec,
            Settings(1600, batch=4 if spec.width <= 2048 else 2, learning_rate=3e-3, weight_decay=0.05, perturb=True),
            features=WithIntercept(),
            z_prior=over_z,
            w_prior=over_w,
            likelihood=SoftmaxLikelihood(),
            z_guide=OnAllRows(over_z),
            w_guide=NewtonGuide(over_w),
            prediction_samples=(4, 8),
        )

    prior = hyperprior if isinstance(hyperprior, Hyperprior) else Hyperprior.of(hyperprior or {})
    options = {"features": features, "waves": waves, "learned": learned, "pretrained": pretrained}
    return REGRESSION.get()(spec, block, z=z, transformers=transformers, hyperprior=prior, **options)

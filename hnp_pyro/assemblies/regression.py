"""The `default` variant's regression."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hnp_pyro.contract import Settings, Spec
from hnp_pyro.data.sampler import TASKS_PER_EPISODE
from hnp_pyro.data.scaling import InputScaler
from hnp_pyro.model import HNP
from hnp_pyro.parts.ablations import Deterministic, OnContext
from hnp_pyro.parts.features import Unchanged
from hnp_pyro.parts.likelihoods import GaussianLikelihood
from hnp_pyro.parts.regression import guides, inference, priors
from hnp_pyro.parts.regression.hyperprior import Hyperprior
from hnp_pyro.parts.regression.learned import LearnedHypotheses, LearnedWaves

SHIPPED_WEIGHTS = Path(__file__).with_name("regression.safetensors")
SETTINGS = Settings(520, learning_rate=1e-2, weight_decay=0.01, queries=6, perturb=True, muon=True)
TASKS_A_STEP = 64  # a step's time grows with them, whether they come as episodes or as target columns
WAVES, MAX_TASKS = 24, 20_000


def regression(
    spec: Spec,
    block: Callable[[int], nn.Module],
    *,
    z: bool,
    transformers: bool,
    hyperprior: Hyperprior,
    features: nn.Module | None,
    waves: int | None,
    learned: int,
    pretrained: bool,
) -> HNP:
    """`default` describes the options."""
    scaler, hypotheses = InputScaler(spec.width, spec.outputs, len(spec.tasks), window=None), None
    if learned:
        features = features or LearnedWaves(spec.width, len(spec.tasks), waves or WAVES)
        size = features(torch.zeros(1, 1, 1, spec.width), torch.zeros(1, 1, dtype=torch.long)).shape[-1]
        hypotheses = LearnedHypotheses(hyperprior, scaler, size, learned)
    over_h = priors.HypothesisPrior(inference.HyperparameterTransformer(hyperprior, block(inference.WIDTH)), hypotheses)
    over_w, noise = priors.HierarchyPrior(), priors.TaskNoise()
    tasks_an_episode = int(np.clip(len(spec.tasks) or TASKS_PER_EPISODE, 4, TASKS_PER_EPISODE))
    model = HNP(
        spec,
        replace(SETTINGS, batch=max(1, TASKS_A_STEP // (tasks_an_episode * spec.outputs))),
        features=features or Unchanged(),
        h_prior=over_h,
        z_prior=priors.ScalePrior(),
        w_prior=over_w,
        likelihood=GaussianLikelihood(noise),
        h_guide=guides.HypothesisGuide(over_h),
        z_guide=guides.ScaleGuide(block(guides.WIDTH)),
        w_guide=guides.ConjugateGuide(over_w, noise),
        prediction_samples=(21, 32),
    )
    model.scaler, model.max_tasks = scaler, MAX_TASKS
    if pretrained and transformers:
        pretrained_parts(model).load_state_dict(_shipped_weights())
    # Training adds hypotheses beside the pretrained ones, which stay as they are for data unlike the training data.
    over_h.transformer.requires_grad_(transformers and not (pretrained and learned))
    if not z:
        model.z_prior = Deterministic(model.z_prior)
        model.z_guide, model.prediction_samples = OnContext(model.z_prior), (1, 32)
    return model


def pretrained_parts(model: HNP) -> nn.ModuleDict:
    return nn.ModuleDict({"transformer": model.get_submodule("h_prior.transformer"), "z_guide": model.z_guide})


@cache
def _shipped_weights() -> dict[str, Tensor]:
    return safetensors.torch.load(SHIPPED_WEIGHTS.read_bytes())

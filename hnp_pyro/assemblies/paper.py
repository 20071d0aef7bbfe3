"""The `paper` variant, and its ablations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from torch import nn

from hnp_pyro.contract import Settings, Spec
from hnp_pyro.model import HNP
from hnp_pyro.parts import ablations
from hnp_pyro.parts.features import Unchanged
from hnp_pyro.parts.guides import OnTargets
from hnp_pyro.parts.likelihoods import GaussianLikelihood, SoftmaxLikelihood
from hnp_pyro.parts.paper import (
    Block,
    ClassRows,
    LocalFeatures,
    NoiseFromZ,
    OutputTransformer,
    RegressionRows,
    TaskTransformer,
    averaging_block,
)

PAPER_REGRESSION_WIDTH = 64
# The KL terms sum over every feature of every class. At weight 1 they swamp the likelihood, and training only makes
# validation worse (docs/baselines.md).
CLASSIFICATION_KL_WEIGHT = 0.003

BLOCKS: dict[str, Block] = {"tokens": averaging_block, "no-tokens": ablations.TokenlessBlock, "mlp": ablations.MLPBlock}
MERGES: dict[str, Callable[[int], nn.Module]] = {
    "concat": ablations.Concatenate,
    "add": ablations.Add,
    "multiply": ablations.Multiply,
}


def paper(
    spec: Spec,
    *,
    z: bool = True,
    w: bool = True,
    inference: Literal["tokens", "no-tokens", "mlp"] = "tokens",
    deterministic: bool = False,
    merge: Literal["token", "concat", "add", "multiply"] = "token",
) -> HNP:
    """Eq. 5 to 10 as written. The options are the ablations of Tables 3 to 5.

    With `w=False`, w is no longer inferred: it is the mean of each output's context rows, shifted by an MLP of that
    mean and z.
    """
    features: nn.Module
    rows: nn.Module
    likelihood: nn.Module
    if spec.kind == "classification":
        width, features, rows, likelihood = spec.width, Unchanged(), ClassRows(), SoftmaxLikelihood()
        settings = Settings(750, learning_rate=5e-5, kl_weight=CLASSIFICATION_KL_WEIGHT, ways=spec.outputs, shots=1)
    else:
        width = PAPER_REGRESSION_WIDTH
        features, rows = LocalFeatures(spec.width, width), RegressionRows(width, spec.outputs)
        likelihood = GaussianLikelihood(NoiseFromZ(width, spec.outputs))
        settings = Settings(4000, batch=8, learning_rate=4e-3)

    over_z = TaskTransformer(rows, width, len(spec.tasks), BLOCKS[inference]) if z else ablations.NoZ(width)
    w_block = BLOCKS[inference] if w else ablations.MeanBlock
    if merge == "token":
        over_w = OutputTransformer(rows, width, spec.outputs, w_block)
    else:
        over_w = ablations.MergedIntoRows(rows, width, spec.outputs, w_block, MERGES[merge](width))
    z_is_latent, w_is_latent = z and not deterministic, w and not deterministic
    (z_prior, z_guide), (w_prior, w_guide) = (
        _prior_and_guide(over_z, z_is_latent),
        _prior_and_guide(over_w, w_is_latent),
    )
    z_samples, w_samples = 5 if z_is_latent else 1, 10 if w_is_latent else 1
    return HNP(
        spec,
        replace(settings, z_samples=z_samples, w_samples=w_samples),
        features=features,
        z_prior=z_prior,
        w_prior=w_prior,
        likelihood=likelihood,
        z_guide=z_guide,
        w_guide=w_guide,
        prediction_samples=(z_samples, 50 // z_samples if w_is_latent else 1),  # as many draws of w without z
    )


def _prior_and_guide(network: nn.Module, is_latent: bool) -> tuple[nn.Module, nn.Module]:
    if is_latent:
        return network, OnTargets(network)
    fixed = ablations.Deterministic(network)
    return fixed, ablations.OnContext(fixed)

"""The `default` variant."""

from torch import nn

from hnp_pyro.contract import Settings, Spec
from hnp_pyro.model import HNP
from hnp_pyro.parts import classification
from hnp_pyro.parts.attention import NoBlock, TokenBlock
from hnp_pyro.parts.features import SpectralFeatures, WithIntercept
from hnp_pyro.parts.guides import ConjugateGuide, NewtonGuide, OnAllRows
from hnp_pyro.parts.likelihoods import GaussianLikelihood, SoftmaxLikelihood
from hnp_pyro.parts.regression import functions, settings, sharing


def default(spec: Spec, *, z: bool = True, transformers: bool = True, waves: int | None = None) -> HNP:
    """The same hierarchy, started from closed-form answers that the transformers correct.

    `z=False` and `transformers=False` are the ablations. `waves` is the number of Fourier frequencies in regression.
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

    features = SpectralFeatures(spec.width, tasks, waves or (40 if spec.width == 1 else 80))
    reader = settings.ContextReader(features, tasks, spec.outputs)
    trust = sharing.SharingTransformer(reader, block(settings.WIDTH), tasks, spec.outputs, uses_z=z)
    over_z = settings.SettingsPrior(reader, block(settings.WIDTH), tasks, spec.outputs)
    over_w, noise = functions.SharedFunctionPrior(trust), functions.TaskNoise(trust)
    # A step costs about the same whatever the sizes. Few queries keep the ELBO close to each row's own score.
    batch = max(1, 1000 // (features.width * spec.outputs))
    return HNP(
        spec,
        Settings(1200, batch=batch, learning_rate=5e-3, weight_decay=0.01, queries=6, perturb=True, muon=True),
        features=features,
        z_prior=over_z,
        w_prior=over_w,
        likelihood=GaussianLikelihood(noise),
        z_guide=OnAllRows(over_z),
        w_guide=ConjugateGuide(over_w, noise),
        prediction_samples=(16, 32),
    )

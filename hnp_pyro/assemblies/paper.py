"""The `paper` variant."""

from torch import nn

from hnp_pyro.contract import Settings, Spec
from hnp_pyro.model import HNP
from hnp_pyro.parts.features import NeuralFeatures, Unchanged
from hnp_pyro.parts.guides import OnTargets
from hnp_pyro.parts.likelihoods import GaussianLikelihood, SoftmaxLikelihood
from hnp_pyro.parts.paper import ClassRows, NoiseFromZ, OutputTransformer, RegressionRows, TaskTransformer

PAPER_REGRESSION_WIDTH = 64


def paper(spec: Spec) -> HNP:
    """Eq. 5 to 10 as written."""
    features: nn.Module
    rows: nn.Module
    likelihood: nn.Module
    if spec.kind == "classification":
        width, features, rows, likelihood = spec.width, Unchanged(), ClassRows(), SoftmaxLikelihood()
        settings = Settings(2000, learning_rate=1e-4, z_samples=5, w_samples=10, ways=spec.outputs, shots=1)
    else:
        width = PAPER_REGRESSION_WIDTH
        features, rows = NeuralFeatures(spec.width, width), RegressionRows(width, spec.outputs)
        likelihood = GaussianLikelihood(NoiseFromZ(width, spec.outputs))
        settings = Settings(4000, batch=8, learning_rate=3e-3, z_samples=5, w_samples=10)
    over_z, over_w = TaskTransformer(rows, width, len(spec.tasks)), OutputTransformer(rows, width, spec.outputs)
    return HNP(
        spec,
        settings,
        features=features,
        z_prior=over_z,
        w_prior=over_w,
        likelihood=likelihood,
        z_guide=OnTargets(over_z),
        w_guide=OnTargets(over_w),
    )

"""The network put together, with its weights under the names that they were saved with."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from hnp_pyro.contract import Settings, Spec
from hnp_pyro.errors import InputError
from hnp_pyro.model import HNP
from hnp_pyro.parts.guides import OnAllRows
from hnp_pyro.parts.likelihoods import GaussianLikelihood
from hnp_pyro.storage.legacy import consensus, functions, revision, settings, sharing
from hnp_pyro.storage.legacy.features import SpectralFeatures
from hnp_pyro.storage.migrations import tensors_named, zeroed

LAST_FORMAT = 2
# Format 1 lacks these. The first have no effect while they are zero, and the others as they are built.
ZEROED_FOR_FORMAT_1: dict[type[nn.Module], tuple[str, ...]] = {
    consensus.Consensus: ("log_prior", "embed", "gate"),
    functions.SharedFunctionPrior: ("stranger_odds",),
}
FRESH_FOR_FORMAT_1: dict[type[nn.Module], tuple[str, ...]] = {revision.Revision: ("read_surprise", "widen")}


class PredictOnly(HNP):
    format_version = LAST_FORMAT

    def guide(self, *args: Any, **keywords: Any) -> None:
        raise InputError("This regression model is from hnp_pyro 0.2 or earlier, and only predicts: train a new one.")


def regression(spec: Spec, block: Callable[[int], nn.Module], *, z: bool, waves: int | None, **later: Any) -> HNP:
    tasks = len(spec.tasks)
    features = SpectralFeatures(spec.width, tasks, waves or (40 if spec.width == 1 else 80))
    reader = settings.ContextReader(features, tasks, spec.outputs)
    trust = sharing.SharingTransformer(reader, block(settings.WIDTH), tasks, spec.outputs, uses_z=z)
    over_z = settings.SettingsPrior(reader, block(settings.WIDTH), tasks, spec.outputs)
    over_w, noise = functions.SharedFunctionPrior(trust), functions.TaskNoise(trust)
    return PredictOnly(
        spec,
        Settings(queries=6),
        features=features,
        z_prior=over_z,
        w_prior=over_w,
        likelihood=GaussianLikelihood(noise),
        z_guide=OnAllRows(over_z),
        w_guide=nn.ModuleDict({"prior": over_w, "noise": noise}),
        prediction_samples=(16, 32),
    )


def missing_from_format_1(fresh: nn.Module) -> Mapping[str, Tensor]:
    return zeroed(fresh, ZEROED_FOR_FORMAT_1) | tensors_named(fresh, FRESH_FOR_FORMAT_1)

"""Whether a task's own rows rule out the learned settings in favour of the probes'. Tensors are [B, O, M]."""

from torch import Tensor

from hnp_pyro.storage.legacy.evidence import NOISE
from hnp_pyro.storage.legacy.gaussians import Fit
from hnp_pyro.storage.legacy.settings import Reading, scale_of

# Nats by which the probes must win. Settings that are too sure are a danger, but vague ones only a cost, and a few
# rows can look smooth by luck.
TOO_SURE, TOO_VAGUE, TOO_VAGUE_PER_ROW = 8.0, 24.0, 0.5


def fit_of(reading: Reading, spectrum: Tensor, settings: Tensor) -> Fit:
    noise = scale_of(settings, NOISE)
    log_evidence, misfit = reading.rows.times(1 / noise[..., None]).fit(spectrum)
    return Fit(log_evidence - reading.size * noise.log(), misfit)


def chance_of_standing(learned: Fit, probed: Fit, count: Tensor) -> Tensor:
    largest_plausible = count + 4 * (1 + (2 * count).sqrt())  # four deviations above its mean, and more for few rows
    is_plausible = (largest_plausible - learned.misfit).sigmoid()
    margin = TOO_SURE + is_plausible * (TOO_VAGUE - TOO_SURE + TOO_VAGUE_PER_ROW * count)
    return (margin + learned.log_evidence - probed.log_evidence).sigmoid().nan_to_num(0).float()

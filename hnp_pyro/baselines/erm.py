"""Empirical risk minimisation on the contexts of all tasks."""

from hnp_pyro.baselines.fitting import FittedToEpisode, Weights, zero_weights
from hnp_pyro.contract import Spec
from hnp_pyro.episode import Points


class ERM(FittedToEpisode):
    """One classifier for all tasks. Chosen here: it is linear in the features and starts from zero."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, pooled=True)

    def start(self, context: Points) -> Weights:
        return [zero_weights(context, 1)]

"""What each mechanism of the pretrained regression is worth: switch it off, and score new draws of the simulator."""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import hnp_pyro
from hnp_pyro.data.simulator import simulate_batch
from hnp_pyro.parts.regression import inference
from hnp_pyro.parts.regression.hyperprior import Hyperparameters, Hyperprior
from hnp_pyro.parts.regression.repeats import Repeats


@contextmanager
def fixed(**values: float) -> Iterator[None]:
    by_name = Hyperparameters.by_name

    def overridden(self: Hyperparameters) -> dict[str, torch.Tensor]:
        return {name: 0 * each + values[name] if name in values else each for name, each in by_name(self).items()}

    with patch.object(Hyperparameters, "by_name", overridden):
        yield


HYPOTHESES = Hyperprior().hypotheses
ABLATIONS: dict[str, tuple[dict[str, Any], AbstractContextManager]] = {
    "nothing": ({}, nullcontext()),
    "the transformers": ({"transformers": False}, nullcontext()),
    "z": ({"z": False}, nullcontext()),
    "all hypotheses but the third": ({"hyperprior": {"hypotheses": HYPOTHESES[2:3]}}, nullcontext()),
    "the tasks' own units": ({"hyperprior": {"hypotheses": HYPOTHESES[:-1]}}, nullcontext()),
    "y's warp": ({}, fixed(bend=-8)),
    "the inputs' warps": ({}, fixed(input_bend=-6)),
    "the variances' trends": ({}, fixed(noise_trend=0, own_trend=0)),
    "the tasks' own variances": ({}, fixed(task_noise=0, task_own=0, task_level=0)),
    "the gains": ({}, fixed(gain=-20)),
    "outliers": ({}, patch.object(inference, "_outlier_chance", lambda surprise, correction: 0 * surprise)),
    "repeats": ({}, patch.object(Repeats, "forward", lambda self, context: context.mask[..., None].float())),
}


def each_table_nll(model: hnp_pyro.Model, batches: int) -> np.ndarray:
    scores = []
    for batch in range(batches):
        episode = simulate_batch(np.random.default_rng([1, batch]))  # pretraining has seed 0
        target = episode.target
        log_prob = model.condition(episode.context)(target.x).log_prob(target.y).where(target.mask, 0)
        scores.append((-log_prob.sum((1, 2)) / target.mask.sum((1, 2)))[target.mask.any(2).any(1)])
    return torch.cat(scores).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=80)
    batches, scores = parser.parse_args().batches, {}
    for name, (options, change) in ABLATIONS.items():
        with change:
            model = hnp_pyro.default(hnp_pyro.Spec("regression", 1, 1), learned=0, **options)
            scores[name] = each_table_nll(model, batches)
    rise = pd.DataFrame(scores).sub(scores["nothing"], axis=0)
    print(f"The rise in NLL on {len(rise):,} tables, each table's counted up to 5 either way. Without:")
    print(pd.DataFrame({"mean": rise.clip(-5, 5).mean(), "tables over 0.5 worse": (rise > 0.5).mean()}).round(3))


if __name__ == "__main__":
    main()

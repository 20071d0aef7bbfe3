import pytest
import torch

import hnp_pyro
from hnp_pyro.data.synthetic import camera_pool, gp_pool

KINDS, VARIANTS = ("classification", "regression"), ("default", "paper")


@pytest.fixture(scope="session")
def pools():
    return {"classification": camera_pool(classes=20, rows_per_cell=8), "regression": gp_pool(60, rows_per_task=10)}


@pytest.fixture(scope="session")
def jittered(pools):
    """Builds a model with every weight moved, since corrections that start at zero would hide their faults."""

    def build(kind, variant="default", **keywords):
        model, generator = hnp_pyro.build(pools[kind], variant, **keywords), torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.03 * torch.randn(parameter.shape, generator=generator)
        return model

    return build


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param

"""Tasks help one another when they are related, and do little harm when one is not."""

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_t
from torch.nn import functional
from torch.testing import assert_close

import hnp_pyro
from hnp_pyro import HNPRegressor
from hnp_pyro.episode import Points
from hnp_pyro.parts.classification import SHUFFLE_ODDS
from hnp_pyro.parts.features import SpectralFeatures
from hnp_pyro.parts.gaussians import Readings
from hnp_pyro.parts.prototypes import read_anchor
from hnp_pyro.parts.regression import evidence, group


@torch.no_grad()
def test_group_evidence_is_a_student_t_density_with_and_without_each_task():
    torch.manual_seed(0)
    features, gain = SpectralFeatures(1, 0, waves=10), torch.tensor([[[1.0, -2.0, 0.5], [1.5, 1.0, -1.0]]])
    mask, task = torch.tensor([[[1, 1, 1, 0], [0, 1, 0, 1], [1, 1, 1, 1]]]).bool(), torch.zeros(1, 3).long()
    design = (features(torch.randn(1, 3, 4, 1), task) * mask[..., None])[:, None].double()
    rows = Readings(design, torch.randn(1, 2, 3, 4).double() * mask)
    own = evidence.probe_tasks(rows, mask.sum(-1)[:, None].double(), features)
    absolute = own.log_evidence + own.best
    found = group.probe_group(rows, mask, gain, absolute, features)

    def by_hand(tasks, probe, gains):
        shape, ratio = evidence.SHAPES[probe // 4], evidence.NOISE_RATIOS[probe % 4].double()
        which, row = (mask[0] & torch.isin(torch.arange(3), torch.tensor(tasks))[:, None]).nonzero().T
        x, spectrum, same = design[0, 0, which, row], features.spectrum(*shape), which[:, None] == which
        shared = x[:, :-1] * spectrum[:-1] @ x[:, :-1].T
        covariance = torch.where(same, shared + spectrum[-1], group.CORRELATION * shared) + ratio**2 * torch.eye(len(x))
        density = multivariate_t(shape=gains[which].outer(gains[which]) * covariance, df=evidence.AMPLITUDE_PRIOR_ROWS)
        return density.logpdf(rows.values[0, 1, which, row]) + len(x) / 2 * np.log(np.pi)

    as_stranger = float(absolute[0, 1, 1].logsumexp(0)) - np.log(evidence.PROBES)
    for probe in (2, 13, 39):
        assert float(absolute[0, 1, 2, probe]) == pytest.approx(by_hand([2], probe, torch.ones(3)), abs=1e-3)
        for case, gains in (group.COPIES, torch.ones(3)), (group.RESCALED, gain[0, 1]):
            assert float(found.everyone[0, 1, case, probe]) == pytest.approx(by_hand([0, 1, 2], probe, gains), abs=1e-3)
            expected = by_hand([0, 2], probe, gains) + as_stranger
            assert float(found.all_but[0, 1, case, 1, probe]) == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def trusting_model(pools):
    """Stands for a model that has learned that every task is a noiseless copy of the others."""
    model = hnp_pyro.build(pools["regression"])
    model.w_prior.sharing.pair_head[-1].bias.data[-1] = 12
    return model


def test_a_task_that_the_others_contradict_is_left_out(trusting_model):
    x, grid = np.random.default_rng(0).uniform(-2, 2, 45), np.linspace(-1.6, 1.6, 41)
    task = np.repeat(["own", "friend", "ally", "stranger"], [3, 14, 14, 14])
    y = np.where(task == "stranger", np.cos(2 * x + 1), np.sin(2 * x))
    mean = HNPRegressor(trusting_model).fit(x, y, task).predict(grid, task="own")
    assert np.abs(mean - np.sin(2 * grid)).max() < 0.2


def test_rows_that_nothing_confirms_are_not_taken_as_certain(trusting_model):
    sharing = trusting_model.w_prior.sharing
    sharing.pair_head[-1].bias.data[[0, 2]] = torch.tensor([-30.0, 30.0])  # a close copy, whatever the probes say
    x, task = np.r_[np.linspace(-4, -2, 8), np.linspace(2, 4, 8)], np.repeat(["own", "other"], 8)

    def deviation():
        return HNPRegressor(trusting_model).fit(x, np.sin(2 * x), task).predict([3.0], "own", return_std=True)[1][0]

    with_doubt = deviation()
    trusting_model.w_prior.stranger_odds.zero_()
    assert with_doubt > deviation() + 0.03


def test_swapped_labels_lose_their_weight_and_right_ones_keep_it():
    torch.manual_seed(0)
    x = functional.normalize(torch.randn(5, 200) + 0.7 * torch.randn(1, 3, 5, 200), dim=-1)
    y = torch.eye(5)[torch.tensor([[[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [1, 0, 2, 3, 4]]])]
    odds = torch.tensor(SHUFFLE_ODDS)
    trust = read_anchor(odds, Points(x, y, torch.ones(1, 3, 5).bool(), torch.zeros(1, 3).long())).trust[0]
    assert_close(trust[:2], torch.ones(2, 5), atol=0.1, rtol=0)
    assert trust[2, :2].max() < 0.7 and trust[2, 2:].min() > 0.85


def test_a_second_shuffled_task_is_distrusted_too():
    torch.manual_seed(0)
    x = functional.normalize(torch.randn(8, 200) + 0.7 * torch.randn(1, 6, 8, 200), dim=-1)
    y = torch.stack([torch.eye(8).roll(shift, 0) for shift in (0, 0, 0, 0, 1, 3)])[None]
    points = Points(x, y, torch.ones(1, 6, 8).bool(), torch.zeros(1, 6).long())
    trust = read_anchor(torch.tensor(SHUFFLE_ODDS), points).trust[0]
    assert trust[:4].min() > 0.9 and trust[4:].max() < 0.1

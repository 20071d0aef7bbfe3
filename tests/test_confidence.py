"""Class probabilities follow the evidence, on tables as on embeddings."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from torch.testing import assert_close

import hnp_pyro
from hnp_pyro import HNPClassifier, Points, Pool
from hnp_pyro.parts.calibration import PlattScaling
from hnp_pyro.parts.prototypes import read_anchor


@pytest.mark.parametrize(
    ("classes", "shots", "tasks", "columns"),
    [(2, 1, 1, 5), (2, 2, 1, 5), (2, 2, 1, 1), (3, 2, 1, 30), (2, 3, 1, 300), (2, 2, 3, 5), (2, 2, 20, 5)],
)
def test_pure_noise_gives_little_confidence(classes, shots, tasks, columns):
    rng = np.random.default_rng(0)
    y, task = np.tile(np.arange(classes), shots * tasks), np.arange(tasks).repeat(classes * shots)
    probs = [
        HNPClassifier()
        .fit(rng.normal(size=(len(y), columns)), y, task=task)
        .predict_proba(rng.normal(size=(20, columns)), task=0)
        for _ in range(20)
    ]
    assert np.max(probs, 2).mean() < 1 / classes + 0.18


def test_confidence_grows_with_the_rows_that_bear_it_out():
    x, y = load_wine(return_X_y=True)
    few, many = (HNPClassifier().fit(x[::step], y[::step]).predict_proba(x[1::2]) for step in (30, 2))
    assert 0.5 < few.max(1).mean() < 0.9 < many.max(1).mean()
    assert many.max(1).mean() == pytest.approx(np.mean(many.argmax(1) == y[1::2]), abs=0.04)


def test_inputs_that_say_nothing_leave_the_base_rate():
    rng = np.random.default_rng(0)
    probs = HNPClassifier().fit(rng.normal(size=(400, 4)), np.arange(400) < 40).predict_proba(rng.normal(size=(200, 4)))
    assert probs[:, 1].mean() == pytest.approx(0.1, abs=0.02) and probs[:, 1].std() < 0.04


def test_each_task_has_a_base_rate_and_a_few_rows_move_it_a_little():
    rng, task = np.random.default_rng(0), np.append(np.arange(12).repeat(30), [12, 12])
    y = np.append(rng.random(360) < np.tile([0.15, 0.85], 6).repeat(30), [True, True])
    classifier, x = HNPClassifier().fit(rng.normal(size=(362, 3)), y, task=task), rng.normal(size=(50, 3))
    rare, common, small, unseen = (classifier.predict_proba(x, task=name)[:, 1].mean() for name in (0, 1, 12, 13))
    assert (rare, common, unseen) == pytest.approx((y[:30].mean(), y[30:60].mean(), 0.5), abs=0.08)
    assert 0.65 < small < 0.9


@pytest.mark.parametrize("is_built", [False, True])
def test_an_input_that_is_constant_within_each_task_still_predicts(is_built):
    rng, task = np.random.default_rng(0), np.arange(40).repeat(12)
    x = np.c_[task % 2, rng.normal(size=480)]
    truth = expit(3 * x[:, 0] - 1.5)
    y, is_asked = rng.random(480) < truth, (task < 16) & (np.arange(480) % 12 >= 3)
    known = Pool(x[~is_asked], label=y[~is_asked], task=task[~is_asked])
    classifier = HNPClassifier(hnp_pyro.build(known) if is_built else None).fit(known.x, known.y, task=known.task)
    probs = classifier.predict_proba(x[is_asked], task=task[is_asked])
    assert log_loss(y[is_asked], probs) < log_loss(y[is_asked], truth[is_asked]) + 0.03


def test_tables_from_instruments_with_different_offsets_are_aligned():
    (x, y), task = load_wine(return_X_y=True), np.arange(178) % 3
    shifted, is_known = x + 3 * x.std(0) * np.random.default_rng(0).normal(size=(3, 13))[task], np.arange(178) % 10 == 0
    classifier = HNPClassifier().fit(shifted[is_known], y[is_known], task=task[is_known])
    assert classifier.score(shifted[~is_known], y[~is_known], task=task[~is_known]) > 0.85


def test_held_out_scores_do_not_give_away_the_labels_of_centred_rows():
    x = torch.randn(200, 1, 6, 40, generator=torch.Generator().manual_seed(0))
    x = torch.nn.functional.normalize(x - x.mean(2, keepdim=True), dim=-1)
    y = torch.eye(2).repeat(200, 1, 3, 1)
    anchor = read_anchor(torch.tensor(0.0), Points(x, y, torch.ones(200, 1, 6).bool(), torch.zeros(200, 1).long()))
    margins = (anchor.held_out_scores * (2 * anchor.labels[:, None] - 1)).sum(-2).mean((0, 2, 3))
    assert margins.abs().max() < 0.05


def test_platt_scaling_finds_the_posterior_mode():
    torch.manual_seed(0)
    scores = torch.randn(1, 2, 4, 3, 25).double()
    logits = scores[0, 0] + 0.5 * scores[0, 1] + torch.randn(4, 3, 1)
    labels = torch.distributions.OneHotCategorical(logits=logits.mT).sample().mT[None]

    def loss(values):
        log_sharpness, shared, own = torch.tensor(values).split([2, 3, 12])
        logits = torch.einsum("k,kmon->mon", log_sharpness.exp(), scores[0]) + (shared + own.view(4, 3))[..., None]
        prior = (log_sharpness / 1.2).square().sum() + (shared / 1.5).square().sum() + (own / 0.7).square().sum()
        return float(prior / 2 - (labels * logits.log_softmax(1)).sum())

    log_sharpness, shared, own = torch.tensor(minimize(loss, np.zeros(17)).x).split([2, 3, 12])
    found = PlattScaling((1.0, 1.0), 1.2, [(1.5, 0.7)]).double()(scores, labels, torch.tensor([2 / 3]).double())
    assert_close(found.log_sharpness[0], log_sharpness, atol=0.02, rtol=0)
    assert_close(found.intercept[0].softmax(-1), (shared + own.view(4, 3)).softmax(-1), atol=0.01, rtol=0)


def test_rare_classes_keep_their_base_rates():
    rng, sizes = np.random.default_rng(0), np.array([1500, 300, 100, 50, 20, 10, 10, 5, 5])
    classifier = HNPClassifier().fit(rng.normal(size=(2000, 4)), np.arange(9).repeat(sizes))
    assert 2000 * classifier.predict_proba(rng.normal(size=(200, 4))).mean(0) == pytest.approx(sizes, rel=0.4)

"""One contract for every part: it trains, it is saved, and predictions are Monte Carlo from `model`."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.distributions import Normal
from torch import nn

import hnp_pyro
from hnp_pyro import Episode, Points
from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.model import PLATES
from hnp_pyro.parts.families import FlowFamily, LowRankFamily, StudentTFamily
from hnp_pyro.parts.likelihoods import GaussianLikelihood, StudentTLikelihood
from hnp_pyro.prediction import Prediction


class Shifted(GaussianLikelihood):
    """Inherits a closed form that is wrong for it."""

    def forward(self, f, z, context):
        return super().forward(f + 3, z, context)


class Doubled(DiagonalNormal):
    """So does this."""

    def rsample(self, sample_shape=()):
        return 2 * super().rsample(sample_shape)

    def log_prob(self, value):
        return super().log_prob(value / 2) - self.event_shape.numel() * np.log(2)


class DoubledPrior(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, *given):
        base = self.part(*given)
        return Doubled(base.mean, base.stddev, len(base.event_shape))


class Squashed(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features

    def forward(self, x, task):
        return self.features(x, task).tanh()


WRAPPERS = {
    "student": lambda part, size: StudentTFamily(part, df=8),
    "low-rank": LowRankFamily,
    "flow": FlowFamily,
    "doubled": lambda part, size: DoubledPrior(part),
    "squashed": lambda part, size: Squashed(part),
    "student-noise": lambda part, size: StudentTLikelihood(part.noise, df=8),
    "shifted": lambda part, size: Shifted(part.noise),
}
ASSEMBLIES = [(kind, base) for kind in ("classification", "regression") for base in ("default", "paper")]
LEVELS = [0.1, 0.5, 0.9]
SLOTS = ("z_prior", "w_prior", "z_guide", "w_guide")
SWAPS = [(slot, family) for slot in SLOTS for family in ("student", "low-rank", "flow")]
CASES = [
    *[(*assembly, None, None) for assembly in ASSEMBLIES],
    *[(*ASSEMBLIES[index % 4], *swap) for start in (0, 2) for index, swap in enumerate(SWAPS, start)],
    ("regression", "paper", "w_prior", "doubled"),
    ("regression", "default", "features", "squashed"),
    *[("regression", base, "likelihood", name) for base in ("default", "paper") for name in list(WRAPPERS)[-2:]],
]


def swapped(spec, base, slot, wrapper):
    model = getattr(hnp_pyro, base)(spec)
    if slot:
        size = model.z_size if slot.startswith("z") else model.feature_size
        setattr(model, slot, WRAPPERS[wrapper](getattr(model, slot), size))
    return model


def first_rows(points, tasks, rows):
    return Points(*(part[:, :tasks, :rows] for part in (points.x, points.y, points.mask)), points.task[:, :tasks])


def monte_carlo(model, episode, count):
    with torch.no_grad(), pyro.plate("draws", count, dim=-PLATES - 1):
        return poutine.trace(poutine.uncondition(model.model)).get_trace(episode, 4).nodes["y"]["value"].flatten(0, 1)


def assert_matches(predicted, draws, kind):
    """`predicted` is class probabilities, or the quantiles at LEVELS."""
    if kind == "classification":
        assert (predicted - draws.mean(0)).abs().max() < 0.06
    else:
        for level, quantile in zip(LEVELS, predicted):
            assert ((draws < quantile).float().mean(0) - level).abs().max() < 0.06


@pytest.mark.parametrize(("kind", "base", "slot", "wrapper"), CASES)
def test_contract(jittered, pools, tmp_path, kind, base, slot, wrapper):
    model = jittered(kind, swapped, options={"base": base, "slot": slot, "wrapper": wrapper})
    episode = next(hnp_pyro.episodes(model, pools[kind], batch=1, shots=2, ways=3, perturb=False))
    episode = Episode(first_rows(episode.context, 2, None), first_rows(episode.target, 2, 3))

    pyro.set_rng_seed(0)
    elbo = pyro.infer.Trace_ELBO(2, PLATES, vectorize_particles=True)
    assert np.isfinite(elbo.loss_and_grads(model.model, model.guide, episode, 2))
    # A part with no weights of its own must pass gradients on to those before it.
    parameters = list(getattr(model, slot or "w_prior").parameters()) or model.h_prior.parameters()
    gradients = [parameter.grad for parameter in parameters]
    assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None)
    assert any(gradient is not None and gradient.any() for gradient in gradients)

    hnp_pyro.save(model, tmp_path)
    reloaded = hnp_pyro.load(tmp_path, custom=[swapped], device="cpu")
    ours, theirs = (each.condition(replace(episode.context))(episode.target.x).mean for each in (model, reloaded))
    assert torch.equal(ours, theirs)

    model.prediction_samples = 64, 32
    prediction = model.condition(episode.context)(episode.target.x)
    predicted = prediction.mean if kind == "classification" else prediction.quantiles(LEVELS)
    assert_matches(predicted, monte_carlo(model, episode, 600), kind)


def test_estimators_agree_with_monte_carlo_from_the_model(jittered, pools, kind, variant):
    model, pool = jittered(kind, variant), pools[kind]
    model.prediction_samples = 128, 16
    if kind == "classification":
        rows = pool.take(np.isin(pool.y, np.unique(pool.y)[:3]))
        y = torch.eye(3)[np.unique(rows.y, return_inverse=True)[1]]
        x = model.scaler.scale_pool(rows, model.spec.tasks, None)
    else:
        rows = pool.take(pool.episode == "0")
        tokens = [1 + model.spec.tasks.index(name) for name in rows.task]
        x, y, each = torch.tensor(rows.x), torch.tensor(rows.y), torch.arange(len(rows))
        offset, scale = model.scaler.units(rows.task, torch.tensor(tokens), x, y, each)
        x, y = model.scaler(x), ((y - offset) / scale).to(model.scaler.y_dtype)
    by_task = np.stack([np.flatnonzero(rows.task == name) for name in model.spec.tasks])
    context, query = by_task[None, :, ::2], by_task[None, :, 1::8]
    tasks = torch.arange(1, len(by_task) + 1)[None]
    episode = Episode(
        *(Points(x[side], y[side], torch.ones(side.shape) > 0, tasks) for side in map(torch.tensor, (context, query)))
    )
    pyro.set_rng_seed(0)
    draws, context, query = monte_carlo(model, episode, 600).flatten(1, 3), rows.take(context.ravel()), query.ravel()

    if kind == "classification":
        classifier = hnp_pyro.HNPClassifier(model).fit(context.x, context.y, task=context.task)
        assert_matches(torch.tensor(classifier.predict_proba(rows.x[query], task=rows.task[query])), draws, kind)
    else:
        regressor = hnp_pyro.HNPRegressor(model).fit(context.x, context.y, task=context.task)
        mean, std = map(torch.tensor, regressor.predict(rows.x[query], task=rows.task[query], return_std=True))
        quantiles = torch.tensor(regressor.predict_quantiles(rows.x[query], rows.task[query], LEVELS))
        draws = offset[query] + scale[query] * draws
        assert_matches(quantiles.movedim(-1, 0), draws, kind)
        assert ((mean - draws.mean(0)) / std).abs().max() < 0.15
        assert (std / draws.std(0)).log().abs().max() < 0.25


def test_quantiles_of_a_mixture():
    prediction = Prediction(Normal(torch.tensor([-10.0, 10.0]).reshape(2, 1, 1, 1, 1), 1.0).to_event(1))
    assert prediction.quantiles([0.25, 0.9875]).flatten().tolist() == pytest.approx([-10, 11.96], abs=1e-3)


def test_quantiles_of_student_noise():
    likelihood = StudentTLikelihood(lambda z, context: torch.ones(1, 1, 1), df=4)
    with torch.no_grad():
        upper = Prediction(likelihood(torch.zeros(1, 1, 1, 1, 1), None, None)).quantiles([0.975])
    assert upper.item() == pytest.approx(2.776, abs=1e-3)


def test_a_saved_config_never_imports_the_users_code(jittered, tmp_path):
    options = {"base": "paper", "slot": "z_prior", "wrapper": "student"}
    hnp_pyro.save(jittered("regression", swapped, options=options), tmp_path)
    with pytest.raises(hnp_pyro.InputError, match=r"custom=\[swapped\]"):
        hnp_pyro.load(tmp_path)


def test_a_swap_that_loading_would_lose_is_refused(jittered, tmp_path):
    model = jittered("regression")
    model.z_prior = StudentTFamily(model.z_prior)
    with pytest.raises(hnp_pyro.InputError, match="function of the Spec"):
        hnp_pyro.save(model, tmp_path)

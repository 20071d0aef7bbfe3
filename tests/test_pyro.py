"""The model as an ordinary Pyro program."""

import copy
import pickle

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.inspect import get_model_relations

import hnp_pyro
from hnp_pyro.model import PLATES
from hnp_pyro.storage import get_weights
from hnp_pyro.training import validation


@pytest.fixture
def setting(jittered, pools, kind, variant):
    model = jittered(kind, variant)
    return model, next(hnp_pyro.episodes(model, pools[kind], batch=1, shots=2, queries=3, perturb=False))


def mean_loss(model, episode, objective=Trace_ELBO):
    pyro.set_rng_seed(0)
    return objective(num_particles=16, max_plate_nesting=PLATES, vectorize_particles=True).loss(
        model.model, model.guide, episode
    )


def test_plain_svi_loops_train_two_models_side_by_side(setting):
    model, episode = setting
    models, before = [model, copy.deepcopy(model)], mean_loss(model, episode)
    loops = [SVI(each.model, each.guide, pyro.optim.Adam({"lr": 2e-3}), Trace_ELBO()) for each in models]
    for _ in range(12):
        for svi in loops:
            svi.step(episode)
    assert all(mean_loss(each, episode) < before for each in models)
    assert not pyro.get_param_store().keys()
    assert mean_loss(pickle.loads(pickle.dumps(model)), episode) == pytest.approx(mean_loss(model, episode))


@pytest.mark.parametrize("objective", [TraceMeanField_ELBO, RenyiELBO])
def test_other_objectives_lower_their_own_loss(setting, objective):
    model, episode = setting
    before = mean_loss(model, episode, objective)
    elbo = objective(num_particles=4, max_plate_nesting=PLATES, vectorize_particles=True)
    svi = SVI(model.model, model.guide, pyro.optim.Adam({"lr": 2e-3}), elbo)
    for _ in range(8):
        svi.step(episode)
    assert mean_loss(model, episode, objective) < before


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_y(setting, parallel):
    model, episode = setting
    y = Predictive(poutine.uncondition(model.model), num_samples=20, parallel=parallel)(episode)["y"]
    assert y.reshape(20, *episode.target.y.shape).std(0).max() > 0


def test_handlers_fix_z(setting):
    model, episode = setting
    z = torch.ones(*episode.context.task.shape, model.z_size)
    context, h = model.embed(episode.context), torch.ones(1, 1).long()
    expected = model.w_prior(z, model.h_prior.given(h, context) if model.h_prior else context).mean
    for handler in (poutine.condition, poutine.do):
        trace = poutine.trace(handler(model.model, data={"h": h, "z": z})).get_trace(episode)
        torch.testing.assert_close(trace.nodes["w"]["fn"].mean[0], expected)


def test_the_graph_is_figure_2(setting):
    model, episode = setting
    parents = get_model_relations(model.model, (episode,))["sample_sample"]
    shared = ["h"] if model.h_prior else []
    assert parents["z"] == shared and sorted(parents["w"]) == [*shared, "z"] and "w" in parents["y"]
    assert "w -> y" in pyro.render_model(model.model, (episode,)).source


def test_nuts_moves_z_and_w(setting):
    model, episode = setting
    model.requires_grad_(False)
    pyro.set_rng_seed(0)
    start = poutine.trace(model.guide).get_trace(episode)
    initial = pyro.infer.autoguide.init_to_value(values={name: start.nodes[name]["value"] for name in "zw"})
    kernel = NUTS(model.model, step_size=1e-6, adapt_step_size=False, max_tree_depth=2, init_strategy=initial)
    mcmc = MCMC(kernel, num_samples=4, warmup_steps=0, disable_progbar=True)
    mcmc.run(episode)
    assert all(mcmc.get_samples()[name].std(0).max() > 0 for name in "zw")


def test_a_seed_repeats_a_run(pools, kind, monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_EPISODES", 32)
    first, again, other = (
        hnp_pyro.train(pools[kind], steps=4, batch=8, shots=2, seed=seed, progress=False) for seed in (1, 1, 2)
    )
    torch.testing.assert_close(get_weights(first), get_weights(again), atol=0, rtol=0)
    assert first.record.training["curve"] == again.record.training["curve"] != other.record.training["curve"]


def test_train_takes_an_elbo_and_a_kl_schedule(pools):
    weights = []

    class Recording(TraceMeanField_ELBO):
        def loss_and_grads(self, model, guide, episode, w_samples, kl_weight):
            weights.append(kl_weight)
            return super().loss_and_grads(model, guide, episode, w_samples, kl_weight)

    hnp_pyro.train(
        pools["regression"], "paper", steps=3, elbo=Recording(), kl_weight=lambda step: step / 2, progress=False
    )
    assert np.allclose(weights, [0, 0.5, 1])

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO

import hnp_pyro
from hnp_pyro import InputError
from hnp_pyro.baselines.fitting import descend
from hnp_pyro.cli import main
from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Settings
from hnp_pyro.evaluation import draw_episodes
from hnp_pyro.model import PLATES
from hnp_pyro.training import validation

NEURAL_PROCESSES = ["cnp", "np", "anp", "tnp-d"]
META_LEARNERS = [*NEURAL_PROCESSES, "maml", "protonet", "dgp"]
MULTI_TASK = ["erm", "vmtl", "multi-head", "soft-sharing"]
SWITCHED = [("classification", name) for name in META_LEARNERS] + [("regression", name) for name in NEURAL_PROCESSES]
EVERY = [(kind, name, {"pooled": pooled}) for kind, name in SWITCHED for pooled in (False, True)]
EVERY += [("classification", name, {}) for name in MULTI_TASK]
ABLATIONS = [
    {"z": False},
    {"w": False},
    {"z": False, "w": False},
    {"inference": "mlp"},
    {"inference": "no-tokens", "deterministic": True},
    *({"merge": merge} for merge in ("concat", "add", "multiply")),
]


@pytest.fixture(autouse=True)
def brief_validation(monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_EPISODES", 4)


def episode_of(pool):
    return next(draw_episodes(pool, Settings(ways=3 if pool.kind == "classification" else None, shots=2), 2))


def answers(fitted, x, task):
    return fitted.probabilities(x, task) if fitted.classes else np.hstack(fitted.moments(x, task))


@pytest.mark.parametrize(("kind", "name", "options"), EVERY + [("classification", "paper", each) for each in ABLATIONS])
def test_predictions_keep_the_contract(jittered, pools, kind, name, options):
    model, (context, target) = jittered(kind, name, options=options), episode_of(pools[kind])
    context = context.where(np.arange(1, len(context.x)))  # uneven tasks, so that there is padding
    fitted = Conditioned(model, *context)
    together = answers(fitted, target.x, target.task)
    assert np.allclose(answers(pickle.loads(pickle.dumps(fitted)), target.x[-1:], target.task[-1:]), together[-1], 1e-3)
    backwards = Conditioned(model, *context.where(np.arange(len(context.x))[::-1]))
    assert np.allclose(answers(backwards, target.x, target.task), together, atol=1e-4)
    assert np.isfinite(answers(fitted, target.x[:2], np.array(["a task without context"] * 2))).all()


@pytest.mark.parametrize(("kind", "name", "options"), EVERY)
def test_other_tasks_count_only_where_they_should(jittered, pools, kind, name, options):
    model, (context, target) = jittered(kind, name, options=options), episode_of(pools[kind])
    queries = target.where(target.task == target.task[0])
    altered = context._replace(y=np.where((context.task == target.task[0]), context.y.T, context.y[::-1].T).T)
    before, after = (answers(Conditioned(model, *each), queries.x, queries.task) for each in (context, altered))
    assert np.allclose(before, after, atol=1e-7, rtol=0) == (options == {"pooled": False})


@pytest.mark.parametrize("name", META_LEARNERS + MULTI_TASK)
def test_a_trained_classifier_is_far_above_chance_and_reloads(pools, tmp_path, name):
    pool = pools["classification"]
    trained = hnp_pyro.train(pool, name, out=tmp_path, steps=2, progress=False)
    ours, reloaded = (
        hnp_pyro.evaluate(each, pool, ways=4, shots=3, episodes=4) for each in (trained, hnp_pyro.load(tmp_path))
    )
    assert ours.overall["accuracy %"].value > 60
    assert ours.overall == reloaded.overall


@pytest.mark.parametrize("name", NEURAL_PROCESSES)
def test_training_improves_a_regressor(pools, name):
    curve = hnp_pyro.train(pools["regression"], name, steps=30, shots=4, batch=8, progress=False).record.training[
        "curve"
    ]
    assert curve[-1]["val_nll"] < curve[0]["val_nll"] - 0.05


def gradients(model, episode):
    model.zero_grad()
    torch.manual_seed(0)
    loss = Trace_ELBO(1, PLATES).loss_and_grads(model.model, model.guide, episode)
    return loss, {name: each.grad for name, each in model.named_parameters()}


def test_maml_learns_its_start_through_the_inner_steps(jittered, pools):
    model = jittered("classification", "maml")
    _, found = gradients(model, next(hnp_pyro.episodes(model, pools["classification"])))
    assert all(each.abs().sum() > 0 for each in found.values())
    start = torch.tensor(2.0, requires_grad=True)
    (end,) = descend(lambda weights: weights[0] ** 2 / 2, [start], steps=3, rate=0.5)
    assert torch.autograd.grad(end, start)[0] == 0.5**3  # a first-order shortcut would give 1


def test_soft_sharing_spans_separate_and_shared_models(pools):
    def spread(tie):
        model = hnp_pyro.build(pools["classification"], "soft-sharing", options={"tie": tie})
        (weights,) = model.encode(next(hnp_pyro.episodes(model, pools["classification"], ways=3, shots=1)).context)
        return weights.std(1).mean() / weights.std()

    assert spread(0) > 2 * spread(1) > 2 * spread(5)


@pytest.mark.parametrize("options", ABLATIONS)
def test_an_ablation_keeps_just_its_latent_variables(jittered, pools, kind, options):
    model = jittered(kind, "paper", options=options)
    episode = next(hnp_pyro.episodes(model, pools[kind], batch=1))
    assert type(model) is hnp_pyro.HNP
    first, second = (poutine.trace(model.guide).get_trace(episode).nodes for _ in range(2))
    assert torch.equal(first["z"]["value"], second["z"]["value"]) == (
        not options.get("z", True) or "deterministic" in options
    )
    given_z = poutine.condition(model.guide, {"z": first["z"]["value"]})
    w_again = poutine.trace(given_z).get_trace(episode).nodes["w"]["value"]
    assert torch.equal(first["w"]["value"], w_again) == (not options.get("w", True) or "deterministic" in options)
    loss, found = gradients(model, episode)
    assert np.isfinite(loss) and all(each.isfinite().all() for each in found.values() if each is not None)


def test_a_deterministic_ablation_is_trained_on_its_own_predictions(jittered, pools):
    model = jittered("classification", "paper", options={"deterministic": True})
    episode = next(hnp_pyro.episodes(model, pools["classification"]))
    log_prob = model.condition(episode.context)(episode.target.x).log_prob(episode.target.y)
    assert gradients(model, episode)[0] == pytest.approx(-log_prob[episode.target.mask].sum().item(), rel=1e-4)


@pytest.mark.parametrize("merge", ["token", "concat", "add", "multiply"])
def test_every_merge_lets_z_reach_w(jittered, pools, merge):
    model = jittered("classification", "paper", options={"merge": merge})
    context = next(hnp_pyro.episodes(model, pools["classification"])).context
    one, other = model.w_prior(torch.randn(2, *context.task.shape, model.z_size), context).mean
    assert (one - other).abs().max() > 1e-3


@pytest.mark.parametrize("name", ["paper", "np", "protonet", "erm"])
def test_task_weights_scale_each_tasks_loss(jittered, pools, name):
    model = jittered("classification", name)
    episode = next(hnp_pyro.episodes(model, pools["classification"], batch=1))
    plain, *doubled = (
        gradients(model, replace(episode, weight=1 + extra[None]))[0] for extra in [torch.zeros(3), *torch.eye(3)]
    )
    assert sum(each - plain for each in doubled) == pytest.approx(plain, rel=1e-3)
    assert len({round(each, 3) for each in doubled}) == 3


def test_train_applies_task_weights(pools):
    def first_loss(weights):
        model = hnp_pyro.train(pools["classification"], "protonet", steps=1, task_weights=weights, progress=False)
        return model.record.training["curve"][-1]["loss"]

    plain = first_loss(None)
    assert first_loss({"sharp": 2, "dim": 2, "foggy": 2}) == pytest.approx(2 * plain)
    assert plain < first_loss({"sharp": 2}) < first_loss({"foggy": 2})


@pytest.mark.parametrize(
    ("kind", "name", "options", "message"),
    [
        ("classification", "cnp", {"pool": True}, "no option 'pool'; it has pooled"),
        ("classification", "erm", {"pooled": True}, "it has none"),
        ("classification", "cnp", {"pooled": "no"}, "true or false"),
        ("classification", "paper", {"merge": "sum"}, "one of token, concat, add, multiply"),
        ("classification", "vmtl", {"tie": -1}, "from 0 up"),
        ("regression", "protonet", {}, "only classifies"),
    ],
)
def test_a_wrong_choice_is_named(pools, kind, name, options, message):
    with pytest.raises(InputError, match=message):
        hnp_pyro.build(pools[kind], name, options=options)


def test_the_command_line_and_the_estimators_serve_a_baseline(pools, tmp_path, capsys):
    pool, data, out = pools["classification"], str(tmp_path / "pool.npz"), str(tmp_path / "model")
    pool.save(data)
    assert main(["train", data, "--variant", "anp", "--option", "pooled=true", "--steps", "1", "--out", out]) == 0
    assert main(["evaluate", out, data, "--episodes", "2"]) == 0
    assert "accuracy" in capsys.readouterr().out
    model, (context, target) = hnp_pyro.load(out), episode_of(pool)
    assert model.pooled
    assert hnp_pyro.HNPClassifier(model).fit(*context).score(target.x, target.y, task=target.task) > 0.6

"""The model and its building blocks against the same quantities written out by hand."""

from dataclasses import replace

import pyro
import pytest
import torch
from conftest import KINDS
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

import hnp_pyro
from hnp_pyro import short_cuts
from hnp_pyro.distributions.gaussians import DiagonalNormal
from hnp_pyro.model import PLATES
from hnp_pyro.parts.attention import TokenBlock
from hnp_pyro.parts.paper import RegressionRows

NZ, NW = 3, 4


def latent_draws(model, episode, kl_weight):
    """The z and w that an ELBO draws after `pyro.set_rng_seed(0)`."""
    pyro.set_rng_seed(0)
    with pyro.plate("particles", NZ, dim=-PLATES - 1):
        trace = poutine.trace(model.guide).get_trace(episode, NW, kl_weight)
    h = trace.nodes["h"]["value"][:, 0] if "h" in trace else None
    return h, trace.nodes["z"]["value"][:, 0], trace.nodes["w"]["value"]


def equation_4(model, episode, h, z, w, kl_weight, divergence):
    embedded, total = (model.embed(episode.context), model.embed(episode.target)), 0.0
    for i in range(NZ):
        context, target = embedded
        if h is not None:
            total = total - kl_weight * divergence(model.h_guide(*embedded), model.h_prior(context), h[i]).sum() / NZ
            total = total + model.h_prior.log_evidence(context).sum() / NZ
            context = model.h_prior.given(h[i], context)
            target = context.hypothesis.view(target)
        kl = divergence(model.z_guide(context, target), model.z_prior(context), z[i])
        fit = 0.0
        for j in range(NW):
            kl = kl + divergence(model.w_guide(z[i], context, target), model.w_prior(z[i], context), w[i, j]) / NW
            f = target.x.to(w.dtype) @ w[i, j].mT
            if model.spec.kind == "classification":
                rows = Categorical(logits=f).log_prob(target.y.argmax(-1))
            else:
                rows = Normal(f, model.likelihood.noise(z[i], context)[:, :, None]).log_prob(target.y).sum(-1)
                rows = rows + (0 if h is None else target.warp.forward(episode.target.y)[1].log().sum(-1))
            fit = fit + (rows * target.mask).sum(-1) / NW
        total = total + ((fit - kl_weight * kl) * episode.weight * target.mask.any(-1)).sum() / NZ
    return total


@pytest.mark.parametrize("kl_weight", [1.0, 0.3])
def test_trace_elbo_and_its_gradient_are_equation_4(jittered, pools, kind, variant, kl_weight):
    model = jittered(kind, variant)
    episode = next(hnp_pyro.episodes(model, pools[kind], batch=2))
    episode = replace(episode, weight=torch.linspace(0.5, 2, episode.target.task.shape[1]))
    latent = latent_draws(model, episode, kl_weight)
    expected = equation_4(model, episode, *latent, kl_weight, lambda q, p, value: q.log_prob(value) - p.log_prob(value))

    pyro.set_rng_seed(0)
    elbo = Trace_ELBO(NZ, PLATES, vectorize_particles=True)
    loss = elbo.differentiable_loss(model.model, model.guide, episode, NW, kl_weight)
    assert loss.item() == pytest.approx(-expected.item(), rel=1e-3)

    def gradient(value):
        parts = torch.autograd.grad(
            value, [each for each in model.parameters() if each.requires_grad], materialize_grads=True
        )
        return torch.cat([part.flatten() for part in parts])

    ours, by_hand = gradient(-loss), gradient(expected)
    assert (ours - by_hand).norm() < 1e-2 * by_hand.norm()


def test_mean_field_elbo_is_equation_4_with_exact_divergences(jittered, pools):
    model = jittered("classification", "paper")
    episode = next(hnp_pyro.episodes(model, pools["classification"]))

    def exact(q, p, value):
        return kl_divergence(Normal(q.loc, q.scale), Normal(p.loc, p.scale)).flatten(2).sum(-1)

    expected = equation_4(model, episode, *latent_draws(model, episode, 0.3), 0.3, exact)
    pyro.set_rng_seed(0)
    loss = TraceMeanField_ELBO(NZ, PLATES, vectorize_particles=True).loss(model.model, model.guide, episode, NW, 0.3)
    assert loss == pytest.approx(-expected.item(), rel=1e-4)


def test_token_attention_equals_a_full_transformer_block():
    torch.manual_seed(0)
    block, full = TokenBlock(16, heads=4), nn.TransformerEncoderLayer(16, 4, 16, 0, "gelu", 1e-5, True, True)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.4)
    full.norm1, full.norm2, full.linear1, full.linear2 = block.attention_norm, block.mlp_norm, *block.mlp[::2]
    full.self_attn.out_proj = block.output
    full.self_attn.in_proj_weight.data = torch.cat([block.query.weight, block.key.weight, block.value.weight])
    full.self_attn.in_proj_bias.data = torch.cat([block.query.bias, torch.randn(16), block.value.bias])
    tokens, rows, visible = torch.randn(3, 16), torch.randn(2, 7, 16), torch.rand(2, 3, 7) < 0.6
    visible[0, 0] = False

    refined = block(tokens, rows, visible)
    for episode, token in torch.cartesian_prod(torch.arange(2), torch.arange(3)):
        sequence = torch.cat([rows[episode, visible[episode, token]], tokens[token, None]])
        assert_close(refined[episode, token], full(sequence[None])[0, -1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale_width", [1, 5])
def test_diagonal_normal_is_a_normal(scale_width):
    loc, scale, value = torch.randn(2, 3, 4, 5), torch.rand(2, 3, 4, scale_width) + 0.1, torch.randn(6, 2, 3, 4, 5)
    ours, features = DiagonalNormal(loc, scale, event_dims=2), torch.randn(2, 3, 7, 5)
    assert_close(ours.log_prob(value), Normal(loc, scale).log_prob(value).sum((-2, -1)))
    inputs = [part.double().requires_grad_() for part in (value[:2], loc, scale)]
    assert torch.autograd.gradcheck(lambda x, *normal: DiagonalNormal(*normal, 2).log_prob(x), inputs, fast_mode=True)
    assert_close(ours.project(features), (features @ loc.mT, features.square() @ ours.variance.mT))


@pytest.mark.parametrize("prior_shape", [(3, 1, 2, 4, 5, 256), (2, 4, 5, 1), (256,)])
def test_a_large_sample_is_scored_from_its_noise_as_any_other_value(prior_shape):
    shapes = (3, 1, 2, 4, 5, 256), (3, 1, 2, 4, 5, 256), (2, 4, 5, 256), prior_shape
    inputs = [(torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_() for shape in shapes]
    guide, prior = (DiagonalNormal(*pair, 2).expand((3, 6, 2, 4)) for pair in (inputs[:2], inputs[2:]))
    assert guide.rsample().is_contiguous()
    with short_cuts.allowed():
        w, weights = guide.rsample(), torch.rand(3, 6, 2, 4)
    assert w.draw.can_score(w, prior)
    for each in (guide, prior):
        ours, plain = each.log_prob(w), Normal(each.loc, each.scale).log_prob(w).sum((-2, -1))
        assert_close(ours, plain)
        slopes = (
            torch.autograd.grad((value * weights).sum(), inputs, retain_graph=True, materialize_grads=True)
            for value in (ours, plain)
        )
        assert_close(*slopes)
    w += 1
    assert_close(prior.log_prob(w), Normal(prior.loc, prior.scale).log_prob(w).sum((-2, -1)))


@pytest.mark.parametrize("samples", [(), (1,), (2,), (3, 1), (3, 2)])
@pytest.mark.parametrize("options", [{}, {"inference": "no-tokens"}, {"merge": "concat"}], ids=str)
def test_the_paper_guides_shared_pass_keeps_context_and_targets_apart(pools, kind, options, samples):
    model = hnp_pyro.build(pools[kind], "paper", options=options)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    episode = next(hnp_pyro.episodes(model, pools[kind], batch=2))
    context, target = model.embed(episode.context), model.embed(episode.target)
    z = torch.randn(*samples, *context.task.shape, model.z_size)
    for guide, prior, given in (model.z_guide, model.z_prior, ()), (model.w_guide, model.w_prior, (z,)):
        together = guide(*given, context, target), prior(*given, context)
        for ours, points in zip(together, (target, context)):
            alone = prior(*given, replace(points))
            assert_close((ours.loc, ours.scale), (alone.loc, alone.scale), atol=1e-4, rtol=1e-4)


def test_a_part_that_mixes_rows_never_shows_the_prior_the_targets(jittered, pools):
    class Centred(RegressionRows):
        def forward(self, points):
            rows, visible = super().forward(points)
            return rows - rows.mean(-2, keepdim=True), visible

    model = jittered("regression", "paper")
    model.z_prior.rows = Centred(model.feature_size, 1)
    episode = next(hnp_pyro.episodes(model, pools["regression"]))
    context, target = model.embed(episode.context), model.embed(episode.target)
    model.z_guide(context, target)
    assert_close(model.z_prior(context).loc, model.z_prior(replace(context)).loc)


def test_the_conjugate_guide_is_exact_so_w_adds_no_variance(jittered, pools):
    model = jittered("regression")
    episode = next(hnp_pyro.episodes(model, pools["regression"], batch=2))
    guide = poutine.trace(model.guide).get_trace(episode, 6)
    joint = poutine.trace(poutine.replay(model.model, guide)).get_trace(episode, 6)
    for trace in (guide, joint):
        trace.compute_log_prob()
    log_ratio = joint.nodes["y"]["log_prob"] + joint.nodes["w"]["log_prob"] - guide.nodes["w"]["log_prob"]
    assert joint.nodes["y"]["log_prob"].std(0).max() > 0.05
    assert log_ratio.std(0).max() < 1e-4


@pytest.mark.parametrize(("kind", "variant"), [("classification", "default"), *[(kind, "paper") for kind in KINDS]])
def test_z_sees_only_its_own_task_and_w_sees_them_all(jittered, pools, kind, variant):
    model = jittered(kind, variant)
    context = model.embed(next(hnp_pyro.episodes(model, pools[kind], batch=1, shots=3, perturb=False)).context)
    x, y = context.x.clone(), context.y.clone()
    x[:, 1:], y[:, 1:] = x[:, 1:].abs(), y[:, 1:].flip(2)
    changed, z = replace(context, x=x, y=y), model.z_prior(context).mean

    assert_close(model.z_prior(changed).mean[:, 0], z[:, 0])
    assert not torch.allclose(model.z_prior(changed).mean[:, 1], z[:, 1])
    w = model.w_prior(z, context).mean[:, 0]
    assert not torch.allclose(model.w_prior(z, changed).mean[:, 0], w)
    assert not torch.allclose(model.w_prior(z + 1, context).mean[:, 0], w)

"""The default regression's closed forms against dense references."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import hnp_pyro
from hnp_pyro import Points, Spec
from hnp_pyro.distributions.gaussians import PlanarNormal
from hnp_pyro.distributions.hierarchy import Hierarchy, TaskWeights
from hnp_pyro.distributions.warps import Warp, Warped
from hnp_pyro.parts.regression import hypothesis as hypotheses
from hnp_pyro.parts.regression.diagnosis import diagnose
from hnp_pyro.parts.regression.hyperprior import NAMES, Hyperparameters

TASKS, SHARED, OWN = 3, 8, 4


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.fixture(params=[2, 3, 9], ids=["fewest rows", "few rows", "many rows"])
def problem(request):
    """Features, y and the joint design over [u; v[1]; v[2]; v[3]]. The sizes take each side of each factorisation."""
    torch.manual_seed(0)
    features, y = randn(TASKS, request.param, SHARED + OWN), randn(TASKS, request.param)
    return features, y, torch.cat([features[..., :SHARED].flatten(0, 1), torch.block_diag(*features[..., SHARED:])], 1)


def dense_posterior(design, y, task):
    covariance = torch.linalg.inv(torch.eye(design.shape[1]) + design.T @ design)
    kept = [*range(SHARED), *range(SHARED + OWN * task, SHARED + OWN * (task + 1))]
    return (covariance @ design.T @ y.flatten())[kept], covariance[kept][:, kept]


def test_the_solve_is_that_of_the_dense_covariance(problem):
    features, y, design = problem
    hierarchy, covariance = Hierarchy(features.requires_grad_(), SHARED), torch.eye(len(design)) + design @ design.T
    fit, precision = hierarchy.fit(y), torch.linalg.inv(covariance)
    assert_close(hierarchy.half_log_det, covariance.logdet() / 2)
    assert_close(fit.residual.flatten(), precision @ y.flatten())
    assert_close(fit.misfit, y.flatten() @ precision @ y.flatten())
    gradient, diagonal = hierarchy.leverage()
    assert_close(gradient, torch.autograd.grad(hierarchy.half_log_det, features)[0])
    assert_close(diagonal.flatten(), precision.diagonal())


@pytest.mark.parametrize("is_observed", [False, True])
def test_a_tasks_weights_are_the_textbook_posterior(problem, is_observed):
    (features, y, design), more, more_y = problem, randn(TASKS, 2, SHARED + OWN), randn(TASKS, 2)
    hierarchy = Hierarchy(features, SHARED)
    ours = TaskWeights(hierarchy, hierarchy.fit(y).weights, torch.full((TASKS,), 0.7, dtype=torch.float64))
    mean, covariance = dense_posterior(design, y, task=1)
    covariance = covariance * 0.7**2
    projected = [part[1, :, 0] for part in ours.project(more)]
    assert_close(projected, [more[1] @ mean, (more[1] @ covariance @ more[1].T).diagonal()])
    if is_observed:
        ours, precision = ours.observe(more, more_y), covariance.inverse()
        covariance = (precision + more[1].T @ more[1]).inverse()
        mean = covariance @ (precision @ mean + more[1].T @ more_y[1])
    draws = ours.sample((30_000,))
    assert_close((ours.mean[1, 0], ours.variance[1, 0]), (mean, covariance.diagonal()))
    assert_close((draws[:, 1, 0].mean(0), draws[:, 1, 0].T.cov()), (mean, covariance), atol=0.015, rtol=0)
    assert_close(ours.log_prob(draws[:9])[:, 1], MultivariateNormal(mean, covariance).log_prob(draws[:9, 1, 0]))


def test_a_warped_normal_has_the_density_and_moments_of_its_draws():
    warp = Warp(*torch.tensor([2.0, 0.5, 0.8, -0.1, -3.0, 9.0], dtype=torch.float64))
    skewed = Warped(torch.distributions.Independent(torch.distributions.Normal(randn(1) * 0 + 1, 0.6), 1), warp)
    y = torch.linspace(-8, 60, 200_001, dtype=torch.float64)
    mass = skewed.log_prob(y[:, None]).exp() * (y[1] - y[0])
    assert_close(warp.inverse(warp.forward(y)[0]), y)
    assert mass.sum().item() == pytest.approx(1, abs=1e-6)
    assert skewed.mean.item() == pytest.approx((mass @ y).item(), rel=0.01)
    assert skewed.variance.item() == pytest.approx((mass @ (y - mass @ y).square()).item(), rel=0.03)


def test_the_quadrature_over_z_has_a_normals_moments():
    nodes, weights = PlanarNormal(torch.tensor([1.0, -1.0]), torch.tensor([0.5, 2.0]), 1).quadrature(21)
    assert_close(weights @ nodes, torch.tensor([1.0, -1.0]))
    assert_close(weights @ ((nodes - weights @ nodes) / torch.tensor([0.5, 2.0])) ** 4, torch.tensor([3.0, 3.0]))


@pytest.fixture
def inferred():
    """A skewed table with two inputs and an empty slot, and the hypotheses that the transformer infers from it."""
    torch.manual_seed(0)
    x, mask = torch.randn(1, 3, 6, 2), torch.arange(18).view(1, 3, 6) != 4
    y = (x[..., :1].double().sin() + 0.3 * randn(1, 3, 6, 1)).exp()
    context = Points(x * mask[..., None], y * mask[..., None], mask, torch.zeros(1, 3).long())
    with torch.no_grad():
        found = hnp_pyro.default(Spec("regression", 2, 1), learned=0).h_prior.transformer(context).hypotheses
    return context, found


def test_the_marginal_likelihood_is_a_student_t_density_of_the_warped_rows(inferred):
    context, found = inferred
    one = hypotheses.combined(lambda tensor: tensor[2], found)
    seen, mask, shared = one.view(context, are_context=True), context.mask[0], 2 * hypotheses.SHARED_WAVES + 3
    x, task = seen.x[0][mask].double(), mask.nonzero()[:, 0]
    covariance = (
        torch.eye(17) + x[:, :shared] @ x[:, :shared].T + (task[:, None] == task) * (x[:, shared:] @ x[:, shared:].T)
    )
    density = stats.multivariate_t(shape=covariance, df=one.values.by_name()["confidence"].exp().item())
    expected = density.logpdf(seen.y[0][mask][:, 0]) + seen.warp.forward(context.y)[1][0][mask].log().sum().item()
    assert hypotheses.log_marginal_likelihood(seen, context.y).item() == pytest.approx(expected, abs=1e-4)


def test_the_diagnosis_is_the_marginal_likelihoods_gradient(inferred):
    context, found = inferred
    values = [each.clone().requires_grad_() for each in found.values]
    moved = found._replace(values=Hyperparameters(*values))
    evidence = hypotheses.log_marginal_likelihood(moved.view(context, are_context=True), context.y)
    diagnosis = diagnose(found, context)
    for names, fit, complexity, exact in zip(
        NAMES.values(), diagnosis.fit, diagnosis.complexity, torch.autograd.grad(evidence.sum(), values)
    ):
        # The scale's prior is not searched by gradient, and the gains' prior adds terms of its own.
        kept = [place for place, name in enumerate(names) if name not in ("confidence", "gain", "task_own")]
        assert_close((fit - complexity)[..., kept], exact[..., kept], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("roughness", "kernel"), [(-9, lambda r: np.exp(-r * r / 2)), (-np.log(1.5), None)])
def test_the_waves_give_a_matern_kernel(roughness, kernel):
    distance, zero = torch.linspace(0, 6, 30)[:, None], torch.zeros(1, 1)
    waves = torch.cat(hypotheses._waves(distance, zero, zero + roughness, zero, 1.0, hypotheses.SHARED_WAVES), -1)
    r = distance[:, 0].numpy()
    expected = kernel(r) if kernel else (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)
    np.testing.assert_allclose(waves @ waves[0], expected, atol=2e-3)

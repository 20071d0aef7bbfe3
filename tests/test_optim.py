import torch
from torch import nn
from torch.testing import assert_close

from hnp_pyro.training.muon import ADAM_STEP, hidden_matrices
from hnp_pyro.training.optim import FusedAdamW


def network_and_optimiser():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, 1))
    for parameter in network.parameters():
        parameter.grad = torch.randn_like(parameter) * torch.logspace(-1, 0, parameter.shape[-1])
    return network, FusedAdamW(network.parameters(), 0.01, matrices=hidden_matrices(network))


def test_muon_steps_along_the_gradient_with_even_singular_values():
    network, optimiser = network_and_optimiser()
    before = [(layer.weight.detach().clone(), layer.weight.grad) for layer in network]
    optimiser(None)
    for layer, (weight, gradient) in zip(network[:2], before):
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        step = left.T @ (weight - layer.weight.detach()) @ right.T / (0.01 * ADAM_STEP * 64**0.5)
        assert_close(step, torch.eye(16), atol=0.35, rtol=0)
    weight, gradient = before[2]
    assert_close(weight - network[2].weight.detach(), 0.01 * gradient.sign())  # Adam's first step


def test_a_gradient_that_is_not_finite_changes_nothing():
    network, optimiser = network_and_optimiser()
    before = [parameter.detach().clone() for parameter in network.parameters()]
    network[0].weight.grad[0, 0] = torch.nan
    optimiser(None)
    assert_close(list(network.parameters()), before, atol=0, rtol=0)
    assert not any(momentum.any() for momentum in optimiser.muon.momenta)

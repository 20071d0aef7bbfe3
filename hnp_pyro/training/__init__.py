"""Episodic training by stochastic variational inference."""

from hnp_pyro.training.on_pools import train

__all__ = ["train"]

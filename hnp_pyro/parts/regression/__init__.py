"""The default regression parts: a Gaussian hierarchy whose hyperparameters a transformer infers.

docs/model.md has every equation. Each target column is an episode of its own here, so O is 1.
"""

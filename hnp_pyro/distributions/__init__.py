"""Distributions and the linear algebra behind them. They know nothing of episodes or networks."""

"""Pools of rows, and the way from files to pools to episodes."""

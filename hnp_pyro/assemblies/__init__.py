"""The ready-made ways to put an `HNP` together. Each is a function of a `Spec`, as a user's own would be."""

"""The `default` regression network of model formats 1 and 2. It only predicts.

z[m] holds task m's length scale, roughness, noise and amplitude. The transformer for w decides how far the other
tasks share those settings, and how closely each one's function follows task m's. Given all that, w is Gaussian.
Inside this package tensors are [..., B, O, M, ...].
"""

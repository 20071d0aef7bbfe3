"""The objects that `HNP` is assembled from."""

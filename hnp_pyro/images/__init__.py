"""From folders of images to rows of features."""

from hnp_pyro.images.embedding import Queries, embed, embed_queries

__all__ = ["Queries", "embed", "embed_queries"]

"""The attentive neural process (Kim et al., 2019), as a Pyro model and guide."""

from hnp_pyro.baselines.np import NP


class ANP(NP):
    """The neural process, with a deterministic path on which each query attends to the context rows.

    Chosen here: no self-attention among the context rows, one map for queries and keys, and one row encoder for both
    paths. For classes, a query attends within each class by cosine, and the two paths' logits are added.
    """

    attends = True

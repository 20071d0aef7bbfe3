"""Bayesian linear regression with unit prior and unit noise: y = A w + e, where w ~ N(0, I) and e ~ N(0, I)."""

from typing import NamedTuple

import torch
from torch import Tensor

from hnp_pyro.distributions.cholesky import half_log_det, unit_cholesky, whiten


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without the copy of a matrix for each sample that `@` makes when it broadcasts."""
    if right.shape[-1] == 1 < left.shape[-2]:  # on a CPU, a batch of vectors is several times faster on the left
        return product(right.mT, left.mT).mT
    return left @ right if left.shape[:-2] == right.shape[:-2] else torch.einsum("...ij,...jk->...ik", left, right)


class Root(NamedTuple):
    """A matrix R that is `core`, or else the identity less `outer @ core @ outer'`."""

    core: Tensor
    outer: Tensor | None = None

    def __matmul__(self, columns: Tensor) -> Tensor:
        if self.outer is None:
            return product(self.core, columns)
        return columns - product(self.outer, product(self.core, product(self.outer.mT, columns)))

    @property
    def T(self) -> "Root":
        return Root(self.core.mT, self.outer)


class Ridge:
    """`design` is A, [..., N, F]. Only the smaller of I + A A' and I + A' A is factorised."""

    def __init__(self, design: Tensor) -> None:
        self.design, self.is_tall = design, design.shape[-2] > design.shape[-1]
        self._tall = design if self.is_tall else design.mT
        self._factor = unit_cholesky(self._tall.mT @ self._tall)
        self._identity = torch.eye(self._factor.shape[-1], dtype=design.dtype, device=design.device)
        self._inverse = whiten(self._factor, self._identity)
        self.half_log_det = half_log_det(self._factor)

    def rows_root(self) -> Root:
        """R' R = (I + A A')^-1, so R whitens y."""
        return self._larger_root() if self.is_tall else Root(self._inverse)

    def weights_root(self) -> Root:
        """R' R = (I + A' A)^-1, the covariance of w given y."""
        return Root(self._inverse) if self.is_tall else self._larger_root()

    def fit(self, y: Tensor) -> Tensor:
        """The mean of w given each column of y: [..., N, C] to [..., F, C]."""
        if self.is_tall:
            return self._solve(product(self.design.mT, y))
        return product(self.design.mT, self._solve(y))

    def gain(self) -> Tensor:
        """(I + A A')^-1 A"""
        return self._solve(self.design.mT).mT if self.is_tall else self._solve(self.design)

    def _solve(self, columns: Tensor) -> Tensor:
        return product(self._inverse.mT, product(self._inverse, columns))

    def _larger_root(self) -> Root:
        # Andrews' square-root update (1968), which needs the smaller side's factor alone.
        core = torch.linalg.solve_triangular((self._factor + self._identity).mT, self._inverse, upper=True)
        return Root(core, self._tall)

"""Cholesky factors of the identity plus a Gram matrix."""

import torch
from torch import Tensor


def unit_cholesky(gram: Tensor, scale: Tensor | None = None) -> Tensor:
    """chol(I + scale * gram), without the error check that would wait for the device."""
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    # LAPACK reads columns, and a symmetric matrix is its own transpose.
    return torch.linalg.cholesky_ex((gram + identity if scale is None else identity.addcmul(gram, scale)).mT).L


def whiten(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)


def half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

"""The transformer block of Eq. 5, 6, 8 and 9, and the small networks around it."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Linear(nn.Linear):
    """A few tokens against a wide matrix: on a CPU, predicting is twice as fast with the matrix on the left."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self.in_features < 256 or input.numel() > 8 * self.in_features:
            return functional.linear(input, self.weight, self.bias)
        product = self.weight @ input.reshape(-1, self.in_features).T
        return (self.bias + product.T.contiguous()).view(*input.shape[:-1], -1)


def mlp(inputs: int, hidden: int, outputs: int, *, starts_at_zero: bool = False) -> nn.Sequential:
    last = Linear(hidden, outputs)
    if starts_at_zero:
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
    return nn.Sequential(Linear(inputs, hidden), nn.GELU(), last)


def task_table(tasks: int, width: int) -> nn.Parameter:
    """A row for each known task, after the row for UNKNOWN_TASK."""
    return nn.Parameter(torch.zeros(tasks + 1, width))


class TokenBlock(nn.Module):
    """What one pre-norm transformer block over [rows; token] outputs at the token.

    The rows' own outputs are never used, so they need no query, projection or MLP. The key projection folds into
    the token's query, and the value projection follows the weighted sum: a row costs 2 x heads dot products.
    """

    reads_rows = True

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.value, self.output = (Linear(width, width) for _ in range(3))
        self.key = nn.Linear(width, width, bias=False)  # a bias would shift every score alike
        self.mlp = mlp(width, width, width)

    def forward(self, tokens: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        """tokens [..., T, H] each attend to the rows [..., N, H] marked in `visible` [..., T, N], and to themselves."""
        norm, width = self.attention_norm, tokens.shape[-1]
        # The norm's gain and bias are applied to the few tokens instead of the many rows.
        own, rows = (functional.layer_norm(part, (width,), eps=norm.eps) for part in (tokens, rows))
        query = self.query(torch.addcmul(norm.bias, own, norm.weight))
        query = query.reshape(-1, self.heads, width // self.heads).transpose(0, 1)
        probe = (query @ self._by_head(self.key)).transpose(0, 1) * (norm.weight * query.shape[-1] ** -0.5)
        probe = probe.reshape(*tokens.shape[:-1], self.heads, width)

        scores = (probe.flatten(-3, -2) @ rows.mT).unflatten(-2, (-1, self.heads))
        scores = scores.masked_fill(~visible[..., None, :], -torch.inf)
        own_score = (probe * own[..., None, :]).sum(-1, keepdim=True).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, own_score], -1).softmax(-1)
        pooled = (weights[..., :-1].flatten(-3, -2) @ rows).unflatten(-2, (-1, self.heads))
        pooled = torch.addcmul(norm.bias, torch.addcmul(pooled, weights[..., -1:], own[..., None, :]), norm.weight)

        values = pooled.reshape(-1, self.heads, width).transpose(0, 1) @ self._by_head(self.value).mT
        tokens = tokens + self.output(values.transpose(0, 1).reshape(*pooled.shape[:-2], width) + self.value.bias)
        return tokens + self.mlp(self.mlp_norm(tokens))

    def _by_head(self, projection: nn.Linear) -> Tensor:
        return projection.weight.view(self.heads, -1, projection.in_features)


class NoBlock(nn.Module):
    """The ablation without transformers: a learned constant in place of each refined token."""

    reads_rows = False

    def __init__(self, width: int) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        return self.constant.expand(*torch.broadcast_shapes(tokens.shape[:-1], visible.shape[:-1]), -1)

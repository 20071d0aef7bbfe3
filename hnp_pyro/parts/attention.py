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
        norm, value, heads, width = self.attention_norm, self.value, self.heads, tokens.shape[-1]
        # The norm's gain and bias are applied to the few tokens instead of the many rows.
        gain, bias = norm.weight, norm.bias
        own, rows = torch.layer_norm(tokens, (width,)), torch.layer_norm(rows, (width,))
        query = self.query(torch.addcmul(bias, own, gain)).view(-1, heads, width // heads).transpose(0, 1)
        probe = torch.bmm(query, self.key.weight.view(heads, -1, width)).transpose(0, 1)
        probe = (probe * (gain * (heads / width) ** 0.5)).reshape(*tokens.shape[:-1], heads, width)

        scores = probe.flatten(-3, -2) @ rows.mT
        scores = scores.view(*scores.shape[:-2], -1, heads, rows.shape[-2]).where(visible.unsqueeze(-2), -torch.inf)
        own = own.unsqueeze(-2)
        weights = torch.cat([scores, (probe @ own.mT).expand(*scores.shape[:-1], 1)], -1).softmax(-1)
        of_rows, of_own = weights.split_with_sizes([rows.shape[-2], 1], -1)
        pooled = (of_rows.flatten(-3, -2) @ rows).view(*weights.shape[:-1], width)
        pooled = torch.addcmul(bias, pooled.addcmul(of_own, own), gain).view(-1, heads, width)

        values = torch.bmm(pooled.transpose(0, 1), value.weight.view(heads, -1, width).mT).transpose(0, 1)
        tokens = tokens + self.output(values.reshape(*weights.shape[:-2], width) + value.bias)
        return tokens + self.mlp(self.mlp_norm(tokens))


class NoBlock(nn.Module):
    """The ablation without transformers: a learned constant in place of each refined token."""

    reads_rows = False

    def __init__(self, width: int) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        return self.constant.expand(*torch.broadcast_shapes(tokens.shape[:-1], visible.shape[:-1]), -1)

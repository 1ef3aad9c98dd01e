"""Our Transformer in plain PyTorch, with fused attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.torch_training import EPSILON, Sizes, mlp


class _Block(nn.Module):
    """Attention with rotary positions, and an MLP."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.width
        half = width // sizes.heads // 2  # Of a head's channels.
        angles = torch.arange(sizes.time)[:, None] * sizes.rope_base ** -(torch.arange(half) / half)
        # In float32, these would make a rotation of bfloat16 inputs twice as wide.
        dtype = torch.bfloat16 if sizes.precision == "bfloat16" else torch.float32
        self.cos, self.sin = nn.Buffer(angles.cos().to(dtype)), nn.Buffer(angles.sin().to(dtype))
        self.heads = sizes.heads
        self.inputs = nn.Sequential(nn.RMSNorm(width, EPSILON), nn.Linear(width, 3 * width, False))
        self.output = nn.Linear(width, width, False)
        self.mlp = mlp(sizes)

    def forward(self, x: Any) -> Any:
        """The residual stream `[batch, time, width]` after this block."""
        projected = self.inputs(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # Each is [batch, heads, time, size].
        y = functional.scaled_dot_product_attention(
            self._rotate(query), self._rotate(key), value, is_causal=True
        )
        x = x + self.output(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def _rotate(self, x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return torch.cat(
            [first * self.cos - second * self.sin, first * self.sin + second * self.cos], -1
        )


def blocks(sizes: Sizes, compiled: bool = False) -> nn.Module:
    """Eager, or under `torch.compile`."""
    layers = nn.Sequential(*(_Block(sizes) for _ in range(sizes.layers)))
    if compiled:
        layers.compile()
    return layers

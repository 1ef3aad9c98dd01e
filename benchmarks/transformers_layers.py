"""Mamba-2 and Gated DeltaNet, as the `transformers` library has them."""

from __future__ import annotations

from typing import Any

import transformers
from torch import nn
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from benchmarks.torch_training import EPSILON, Sizes


class _Block(nn.Module):
    """One of the `transformers` library's recurrent layers, in a pre-norm residual block."""

    def __init__(self, sizes: Sizes, chunk_size: int) -> None:
        super().__init__()
        head_size = sizes.width // sizes.heads
        self.norm = nn.RMSNorm(sizes.width, EPSILON)
        self.mixer: nn.Module
        self.options: dict[str, int] = {}
        config: Any
        if sizes.name == "mamba2":
            config = transformers.Mamba2Config(
                hidden_size=sizes.width,
                expand=sizes.expand,
                num_heads=sizes.heads,
                head_dim=head_size * sizes.expand,
                state_size=sizes.state_size,
                n_groups=1,
                chunk_size=chunk_size,
            )
            self.mixer = Mamba2Mixer(config, 0)
        else:
            config = transformers.Qwen3NextConfig(
                hidden_size=sizes.width,
                linear_num_key_heads=sizes.heads,
                linear_num_value_heads=sizes.heads,
                linear_key_head_dim=head_size,
                linear_value_head_dim=head_size * sizes.expand,
            )
            self.mixer = Qwen3NextGatedDeltaNet(config, 0)
            self.options = {"chunk_size": chunk_size}

    def forward(self, x: Any) -> Any:
        """The residual stream `[batch, time, width]` after this block."""
        return x + self.mixer(self.norm(x), **self.options)


def blocks(sizes: Sizes, chunk_size: int, compiled: bool = False) -> nn.Module:
    """Mamba-2 or Gated DeltaNet, eager or under `torch.compile`."""
    layers = [_Block(sizes, chunk_size) for _ in range(sizes.layers)]
    if compiled:
        for block in layers:
            block.compile()
    return nn.Sequential(*layers)

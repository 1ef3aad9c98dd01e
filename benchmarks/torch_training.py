"""Training steps in PyTorch. It imports no JAX, so that its memory can be measured alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

EPSILON = 1e-6


class Sizes(NamedTuple):
    """Those of our model and its batch."""

    name: str
    layers: int
    width: int
    heads: int
    expand: int
    state_size: int
    tokens: int
    answers: int
    batch: int
    time: int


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


def recurrent_blocks(sizes: Sizes, chunk_size: int, compiled: bool = False) -> nn.Module:
    """Mamba-2 or Gated DeltaNet, eager or under `torch.compile`."""
    blocks = [_Block(sizes, chunk_size) for _ in range(sizes.layers)]
    if compiled:
        for block in blocks:
            block.compile()
    return nn.Sequential(*blocks)


def trainer(body: nn.Module, sizes: Sizes, steps: int) -> Callable[[], object]:
    """A function that trains these blocks for `steps` steps of fused AdamW.

    It reuses one batch, with an answer at the end of each row, and so pays for no sampling.
    """
    tokens = torch.randint(sizes.tokens, (sizes.batch, sizes.time))
    targets = torch.randint(sizes.answers, (sizes.batch,))
    trunk = nn.Sequential(nn.Embedding(sizes.tokens, sizes.width), body)
    head = nn.Sequential(
        nn.RMSNorm(sizes.width, EPSILON), nn.Linear(sizes.width, sizes.answers, False)
    )
    parameters = [*trunk.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-3, fused=True)

    def run() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            functional.cross_entropy(head(trunk(tokens)[:, -1]), targets).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()

    return run

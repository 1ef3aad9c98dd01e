"""The layers of flash-linear-attention, and its kernel for the gated delta rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from fla.layers import GatedDeltaNet, GatedLinearAttention, KimiDeltaAttention
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import nn

from benchmarks.torch_training import EPSILON, Graphed, Sizes, mlp, prepare


class _Block(nn.Module):
    """One of its layers and an MLP, in a pre-norm residual block."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        shape = {"hidden_size": sizes.width, "num_heads": sizes.heads}
        head_size = sizes.width // sizes.heads
        self.norm = nn.RMSNorm(sizes.width, EPSILON)
        if sizes.name == "gated_deltanet":
            self.mixer = GatedDeltaNet(**shape, head_dim=head_size, expand_v=sizes.expand)
        elif sizes.name == "kda":
            self.mixer = KimiDeltaAttention(**shape, head_dim=head_size)
        else:
            self.mixer = GatedLinearAttention(**shape)
        self.mlp = mlp(sizes)

    def forward(self, x: Any) -> Any:
        """The residual stream `[batch, time, width]` after this block."""
        x = x + self.mixer(self.norm(x))[0]
        return x + self.mlp(x)


def blocks(sizes: Sizes) -> nn.Module:
    """Those of `gated_deltanet`, `gla` or `kda`."""
    return nn.Sequential(*(_Block(sizes) for _ in range(sizes.layers)))


class Rule:
    """Its kernel with gradients, as `experiments.benchmarks.rule.JaxRule` runs one in JAX."""

    def __init__(self, inputs: Sequence[np.ndarray], device: str, graphed: bool = False) -> None:
        prepare(device, "bfloat16")
        *self.inputs, self.output_gradient = (
            torch.tensor(x.astype(np.float32), dtype=getattr(torch, x.dtype.name), device=device)
            for x in inputs
        )
        for x in self.inputs:
            x.requires_grad_()
        self.call: Callable[[], Any] = Graphed(self._once) if graphed else self._once

    def run(self, calls: int) -> None:
        """Reading a number of the last call waits for the device to finish."""
        for _ in range(calls):
            self.arrays = self.call()
        self.arrays[-1].flatten()[0].item()

    def results(self) -> list[np.ndarray]:
        """The last call's output, and its gradients."""
        return [x.float().cpu().numpy() for x in self.arrays]

    def _once(self) -> tuple[Any, ...]:
        query, key, value, log_decay, strength = self.inputs
        output, _ = chunk_gated_delta_rule(query, key, value, g=log_decay, beta=strength, scale=1.0)
        return output.detach(), *torch.autograd.grad(output, self.inputs, self.output_gradient)

"""Mamba, as mambapy has it."""

from __future__ import annotations

from mambapy.mamba import Mamba, MambaConfig
from torch import nn

from benchmarks.torch_training import Sizes


def blocks(sizes: Sizes) -> nn.Module:
    """With its parallel scan."""
    state = {"d_state": sizes.state_size, "expand_factor": sizes.expand}
    return Mamba(MambaConfig(sizes.width, sizes.layers, pscan=True, **state))

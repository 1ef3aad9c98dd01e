"""The settings of the backbone and its mixers."""

from __future__ import annotations

import dataclasses

from atrpp_jax.schema import setting


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    name: str = setting("transformer", "The mixer.")
    layers: int = setting(4, "Blocks.", minimum=1, maximum=128)
    width: int = setting(64, "The size of the residual stream.", minimum=2, maximum=16384)
    heads: int = setting(4, "Heads in each mixer that has them.", minimum=1)
    mlp_ratio: float = setting(
        2.0, "The MLP's size over the width. 0: no MLP.", minimum=0, maximum=64
    )
    shared_embeddings: bool = setting(
        True, "Embed ID:7 and PAR:7 as one key vector plus a role vector."
    )
    rope_base: float = setting(100.0, "The base of the rotary frequencies.", minimum=1)
    state_size: int = setting(16, "Recurrent state for each channel.", minimum=1, maximum=4096)
    conv_width: int = setting(4, "Tokens that a short convolution sees.", minimum=1, maximum=256)
    expand: int = setting(1, "An SSM's inner width over the width.", minimum=1, maximum=16)
    chunk_size: int = setting(
        64, "Tokens in each step of a linear recurrence's scan.", minimum=1, maximum=4096
    )

"""Linear attention, with a state that fades in each key channel."""

from __future__ import annotations

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.models.canon import canon_layer
from atrpp_jax.models.layers import (
    PUBLISHED_EPSILON,
    Linear,
    Site,
    head_site,
    low_rank,
    merge_heads,
    normalise,
    output_projection,
    short_convolution,
    split_heads,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.recurrence import Remembered, Steps, linear_recurrence
from atrpp_jax.settings import SHARED, option

_TEMPERATURE = 16  # Keeps the decays near 1.
_SLOW_START = 3.0  # As if added to the bias at the start, since no weight decay acts on a bias.


class GatedLinearAttention(Mixer):
    """GLA (Yang et al., 2024). In each head,

        S[t] = diag(alpha[t]) @ S[t - 1] + outer(k[t], v[t])
        y[t] = norm(q[t] @ S[t] / sqrt(size)) * silu(z[t])

    where alpha[t] = sigmoid(x[t] W + b) ** (1 / 16), and W has a low rank. The queries and keys
    are half as wide as the values.

    With `tuned` it is not that layer: a short convolution and a SiLU first mix q, k and v over the
    last few tokens. The authors' code offers that, and their paper does not use it. Queries then
    also start equal to keys, and decays slower, which helps it to learn lookups.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    rank: int = option(16, "The rank of the decays' projection.", minimum=1, maximum=4096)
    conv_width: int = option(SHARED, "Tokens in the tuned convolution.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Tokens in each step of the scan.", minimum=1, maximum=4096)
    tuned: bool = option(False, "Our aids to learning: a convolution, tied keys, slow decays.")
    canon_b: bool = option(True, "Take the layer B, if `model.canon` has it. Not if `tuned`.")

    has_heads: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width, heads = x.shape[-1], self.heads
        size = max(1, width // heads // 2)
        key_width = heads * size
        tail, state = carry or (None, None)

        tied = key_width if self.tuned else 0
        projected = Linear(2 * key_width + width, tied=tied, name="input")(x)
        if self.tuned:
            mixed, tail = short_convolution(projected, tail, self.conv_width, tuned=True)
            projected = nn.silu(mixed)
        elif self.canon_b and "B" in self.config.canon:  # After a SiLU, as in Allen-Zhu's GLA.
            projected, tail = canon_layer("canon", nn.silu(projected), tail)
        queries, keys, values = jnp.split(projected, [key_width, 2 * key_width], -1)
        logits = low_rank("decay", x, self.rank, key_width, use_bias=True)
        logits += _SLOW_START if self.tuned else 0
        log_decays = nn.log_sigmoid(logits) / _TEMPERATURE

        steps = Steps(
            query=head_site("queries", split_heads(queries, heads)),
            key=head_site("keys", split_heads(keys, heads)),
            value=head_site("values", split_heads(values, heads)),
            log_decay=head_site("log_decays", split_heads(log_decays, heads)),
        )
        y, state = linear_recurrence(steps, state, self.chunk_size)

        y = normalise(self.config, "norm", y / size**0.5, PUBLISHED_EPSILON)
        gates = Site(name="gates")(nn.silu(Linear(width, name="gate")(x)))
        return output_projection(width)(merge_heads(y) * gates), Remembered(tail, state)

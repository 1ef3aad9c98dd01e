"""The delta rule, with a state that never fades."""

from __future__ import annotations

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    PUBLISHED_EPSILON,
    Linear,
    head_site,
    merge_heads,
    normalise,
    output_projection,
    short_convolution,
    split_heads,
    unit_length,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.delta_rule import Writes, delta_rule
from atrpp_jax.models.mixers.recurrence import Remembered
from atrpp_jax.settings import SHARED, option


class DeltaNet(Mixer):
    """DeltaNet (Schlag et al., 2021; Yang et al., 2024). In each head, with unit q and k,

        S[t] = S[t - 1] + beta[t] * outer(k[t], v[t] - k[t] @ S[t - 1])
        y[t] = q[t] @ S[t]

    The strength beta lies between 0 and 1. Up to 2, it gives transitions with negative eigenvalues
    (Grazzi et al., 2025). A short convolution first mixes q, k and v over the last few tokens.

    With `tuned` it is not that layer: q and k skip the SiLU, beta has a bias, y is normalised
    across the heads and not within each, and the convolution starts mostly positive.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    negative_eigenvalues: bool = option(SHARED, "Let the transitions reflect.")
    conv_width: int = option(SHARED, "Tokens that the convolution sees.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Tokens in each step of the scan.", minimum=1, maximum=4096)
    tuned: bool = option(False, "Our aids to learning: signed keys, and one norm for all heads.")

    has_heads: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width, heads = x.shape[-1], self.heads
        tail, state = carry or (None, None)

        projected = Linear(3 * width, name="input")(x)
        mixed, tail = short_convolution(projected, tail, self.conv_width, tuned=self.tuned)
        queries, keys, values = (split_heads(part, heads) for part in jnp.split(mixed, 3, -1))
        if not self.tuned:
            queries, keys = nn.silu(queries), nn.silu(keys)
        strengths = nn.sigmoid(Linear(heads, use_bias=self.tuned, name="strength")(x))
        greatest_strength = 2 if self.negative_eigenvalues else 1
        strengths = split_heads(strengths * greatest_strength, heads)

        writes = Writes(
            query=head_site("queries", unit_length(queries)),
            key=head_site("keys", unit_length(keys)),
            value=head_site("values", nn.silu(values)),
            strength=head_site("strengths", strengths),
        )
        y, state = delta_rule(writes, state, self.chunk_size)
        if self.tuned:
            y = normalise(self.config, "norm", merge_heads(y))
        else:
            y /= keys.shape[-1] ** 0.5
            y = merge_heads(normalise(self.config, "norm", y, PUBLISHED_EPSILON))
        return output_projection(width)(y), Remembered(tail, state)

"""The delta rule, with a state that fades in each key channel."""

from __future__ import annotations

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    PUBLISHED_EPSILON,
    Linear,
    Site,
    head_site,
    low_rank,
    merge_heads,
    normalise,
    output_projection,
    random_log_rate,
    random_step_bias,
    short_convolution,
    slow_log_rate,
    split_heads,
    unit_length,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.delta_rule import Writes, delta_rule
from atrpp_jax.models.mixers.recurrence import Remembered
from atrpp_jax.settings import SHARED, option


class KimiDeltaAttention(Mixer):
    """Kimi Delta Attention (Kimi Team, 2025). In each head, with unit q and k,

        F = diag(alpha[t]) @ S[t - 1]
        S[t] = F + beta[t] * outer(k[t], v[t] - k[t] @ F)
        y[t] = norm(q[t] @ S[t] / sqrt(size)) * sigmoid(z[t])

    It is Gated DeltaNet with a decay for each key channel, alpha[t] = exp(-rate * softplus(x[t] W
    + b)). That W, and the one that gives z, have the rank of a head. A short convolution and a
    SiLU first mix q, k and v over the last few tokens.

    With `tuned`, its decays start slow and its convolution mostly positive, which helps it to learn
    lookups. The function is the same.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    negative_eigenvalues: bool = option(SHARED, "Let the transitions reflect.")
    conv_width: int = option(SHARED, "Tokens that the convolution sees.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Tokens in each step of the scan.", minimum=1, maximum=4096)
    tuned: bool = option(False, "Our aids to learning: slow decays and positive taps at first.")

    has_heads: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width, heads = x.shape[-1], self.heads
        size = width // heads
        tail, state = carry or (None, None)

        # The queries, keys and values, mixed over the last few tokens.
        projected = Linear(3 * width, name="input")(x)
        mixed, tail = short_convolution(projected, tail, self.conv_width, tuned=self.tuned)
        parts = jnp.split(nn.silu(mixed), 3, -1)
        queries, keys, values = (split_heads(part, heads) for part in parts)

        # How hard each token writes, and how much of each channel it lets go.
        greatest_strength = 2 if self.negative_eigenvalues else 1
        strengths = greatest_strength * nn.sigmoid(Linear(heads, name="strength")(x))
        log_decays = channel_log_decays(self, x, heads, rank=size, slow=self.tuned)

        writes = Writes(
            query=head_site("queries", unit_length(queries)),
            key=head_site("keys", unit_length(keys)),
            value=head_site("values", values),
            strength=head_site("strengths", split_heads(strengths, heads)),
            log_decay=head_site("log_decays", split_heads(log_decays, heads)),
        )
        y, state = delta_rule(writes, state, self.chunk_size)

        y = normalise(self.config, "norm", y / size**0.5, PUBLISHED_EPSILON)
        gates = Site(name="gates")(nn.sigmoid(low_rank("gate", x, size, width)))
        return output_projection(width)(merge_heads(y) * gates), Remembered(tail, state)


def channel_log_decays(
    mixer: Mixer, x: Float[Array, "batch time width"], heads: int, rank: int, slow: bool
) -> Float[Array, "batch time width"]:
    """-rate * softplus(x W + b), with a rate for each head. The mixer gets these parameters."""
    width = x.shape[-1]
    step_bias = mixer.param("step_bias", random_step_bias, (width,))
    start = slow_log_rate if slow else random_log_rate
    rate = jnp.repeat(jnp.exp(mixer.param("log_rate", start, (heads,))), width // heads)
    return -rate * nn.softplus(low_rank("step", x, rank, width) + step_bias)

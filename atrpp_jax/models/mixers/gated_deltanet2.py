"""The delta rule, with one gate on what it erases and another on what it writes."""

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
    short_convolution,
    split_heads,
    unit_length,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.delta_rule import Writes, delta_rule
from atrpp_jax.models.mixers.kda import channel_log_decays
from atrpp_jax.models.mixers.recurrence import Remembered
from atrpp_jax.settings import SHARED, option


class GatedDeltaNet2(Mixer):
    """Gated DeltaNet-2 (Hatamizadeh, Choi and Kautz, 2026). In each head, with unit q and k,

        F = diag(alpha[t]) @ S[t - 1]
        S[t] = F + outer(k[t], w[t] * v[t] - (b[t] * k[t]) @ F)
        y[t] = norm(q[t] @ S[t] / sqrt(size)) * silu(z[t])

    KDA has one number, beta, where this has an erase gate b for each key channel and a write gate w
    for each value channel. The code calls b the strengths. The decay alpha is KDA's, and a short
    convolution and a SiLU first mix q, k and v over the last few tokens.

    The SiLU on z is that of its authors' code. flash-linear-attention 0.6.2 has a sigmoid there,
    which `sigmoid_gate` gives.

    With `tuned`, its decays start slow and its convolution mostly positive, as in `kda`. The
    function is the same.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    expand: int = option(SHARED, "The values' width over the keys'.", minimum=1, maximum=16)
    negative_eigenvalues: bool = option(SHARED, "Let the erase gate reach 2, and not only 1.")
    conv_width: int = option(SHARED, "Tokens that the convolution sees.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Tokens in each step of the scan.", minimum=1, maximum=4096)
    sigmoid_gate: bool = option(False, "Gate the output by a sigmoid, and not by a SiLU.")
    tuned: bool = option(False, "Our aids to learning: slow decays and positive taps at first.")

    has_heads: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width, heads = x.shape[-1], self.heads
        inner = width * self.expand
        rank = inner // heads  # Of the decays' and the output gates' projections.
        tail, state = carry or (None, None)

        # The queries, keys and values, mixed over the last few tokens.
        projected = Linear(2 * width + inner, name="input")(x)
        mixed, tail = short_convolution(projected, tail, self.conv_width, tuned=self.tuned)
        parts = jnp.split(nn.silu(mixed), [width, 2 * width], -1)
        queries, keys, values = (split_heads(part, heads) for part in parts)
        queries = head_site("queries", unit_length(queries))
        keys = head_site("keys", unit_length(keys))
        values = head_site("values", values)

        # How much each token erases and writes in each channel, and how much it lets go.
        greatest_strength = 2 if self.negative_eigenvalues else 1
        strengths = greatest_strength * nn.sigmoid(Linear(width, name="strength")(x))
        strengths = head_site("strengths", split_heads(strengths, heads))
        write_gates = nn.sigmoid(Linear(inner, name="write_gate")(x))
        write_gates = head_site("write_gates", split_heads(write_gates, heads))
        log_decays = channel_log_decays(self, x, heads, rank, slow=self.tuned)

        writes = Writes(
            query=queries,
            key=keys,
            value=write_gates * values,
            strength=jnp.ones_like(keys[..., :1]),  # The two gates have taken its place.
            log_decay=head_site("log_decays", split_heads(log_decays, heads)),
            removal_key=strengths * keys,
        )
        y, state = delta_rule(writes, state, self.chunk_size)

        y = normalise(self.config, "norm", y / keys.shape[-1] ** 0.5, PUBLISHED_EPSILON)
        activation = nn.sigmoid if self.sigmoid_gate else nn.silu
        gates = Site(name="gates")(activation(low_rank("gate", x, rank, inner, use_bias=True)))
        return output_projection(width)(merge_heads(y) * gates), Remembered(tail, state)

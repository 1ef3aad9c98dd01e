"""A selective state-space mixer with one decay for each head."""

from __future__ import annotations

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    PUBLISHED_EPSILON,
    Linear,
    Positions,
    Site,
    at_positions,
    head_site,
    initial_step_bias,
    merge_heads,
    normalise,
    output_projection,
    random_log_rate,
    random_step_bias,
    short_convolution,
    split_heads,
)
from atrpp_jax.models.mixer import Carry, Mixer, check_heads
from atrpp_jax.models.mixers.recurrence import Remembered, Steps, linear_recurrence
from atrpp_jax.settings import SHARED, option

_OWN_QUERY = 0.3


class Mamba2(Mixer):
    """Mamba-2 (Dao and Gu, 2024). In each head, with a single number A < 0,

        S[t] = exp(Delta[t] * A) * S[t - 1] + outer(B[t], Delta[t] * X[t])
        y[t] = (C[t] @ S[t] + D * X[t]) * silu(z[t])

    The code has attention's names for these: B is the keys and C the queries, which all heads
    share, and X is the values. Delta is the steps, -A the rate, D the skip and silu(z) the gates. A
    short convolution first mixes B, C and X over the last few tokens.

    With `tuned` it is not that layer: four departures help it to learn lookups. Keys and queries
    skip the SiLU, because signed keys can be orthogonal. A query is the key's projection plus a
    small one of its own, so equal tokens match from the start. Decays start slow, which keeps the
    whole document in the state. The convolution has no bias, and starts mostly positive.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    state_size: int = option(SHARED, "N, the state of each channel.", minimum=1, maximum=4096)
    expand: int = option(SHARED, "The inner width over the width.", minimum=1, maximum=16)
    conv_width: int = option(SHARED, "Tokens that the convolution sees.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Tokens in each step of the scan.", minimum=1, maximum=4096)
    tuned: bool = option(False, "Our aids to learning: signed, tied keys and slow decays.")

    selects_outputs: ClassVar[bool] = True
    has_heads: ClassVar[bool] = True

    @nn.nowrap
    def check_options(self) -> None:
        """The heads share out the inner width."""
        check_heads(self.heads, self.config.width * self.expand)

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time width"],
        carry: Carry,
        positions: Positions = None,
    ) -> tuple[Float[Array, "batch outputs width"], Carry]:
        width, heads, size = x.shape[-1], self.heads, self.state_size
        inner = width * self.expand
        tail, state = carry or (None, None)

        # The values, keys and queries, mixed over the last few tokens.
        projected = Linear(inner + 2 * size, name="input")(x)
        if self.tuned:
            values_and_keys, own_queries = jnp.split(projected, [inner + size], -1)
            queries = values_and_keys[..., inner:] + _OWN_QUERY * own_queries
            projected = jnp.concatenate([values_and_keys, queries], -1)
        mixed, tail = short_convolution(
            projected, tail, self.conv_width, tuned=self.tuned, use_bias=not self.tuned
        )
        values, keys, queries = jnp.split(mixed, [inner, inner + size], -1)
        if not self.tuned:
            keys, queries = nn.silu(keys), nn.silu(queries)
        queries = Site(name="queries")(queries)
        keys = Site(name="keys")(keys)
        values = head_site("values", split_heads(nn.silu(values), heads))

        # How far each token moves each head's state.
        if self.tuned:
            step_bias = self.param("step_bias", lambda _: initial_step_bias(heads, 0.01, 0.1))
            log_rate = self.param("log_rate", lambda _: jnp.log(jnp.geomspace(0.05, 1.0, heads)))
        else:
            step_bias = self.param("step_bias", random_step_bias, (heads,))
            log_rate = self.param("log_rate", random_log_rate, (heads,))
        steps = nn.softplus(Linear(heads, name="step")(x) + step_bias)
        steps = head_site("steps", rearrange(steps, "batch time heads -> batch heads time"))

        # The recurrence, and the skip connection around it.
        inputs = Steps(
            query=jnp.expand_dims(queries, 1),  # One for all the heads.
            key=jnp.expand_dims(keys, 1),
            value=values * jnp.expand_dims(steps, -1),
            log_decay=-steps * jnp.expand_dims(jnp.exp(log_rate), -1),
        )
        y, state = linear_recurrence(inputs, state, self.chunk_size)
        skip = self.param("skip", nn.initializers.ones, (heads,))
        y += jnp.expand_dims(skip, (-2, -1)) * values

        # From here on, only the positions whose output is wanted.
        y = at_positions(merge_heads(y), positions)
        gates = nn.silu(Linear(inner, name="gate")(at_positions(x, positions)))
        y *= Site(name="gates")(gates)
        y = normalise(self.config, "norm", y, 1e-6 if self.tuned else PUBLISHED_EPSILON)
        return output_projection(width)(y), Remembered(tail, state)

"""A selective state-space mixer with a decay for each state entry, after Gu and Dao (2023)."""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.models.layers import CausalConvolution, Linear, initial_step_bias, output_projection
from atrpp_jax.models.mixer import Carry, Mixer

State = Float[Array, "batch state channels"]


class Mamba(Mixer):
    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        config, (batch, _, width) = self.config, x.shape
        inner, size, rank = width * config.expand, config.state_size, -(-width // 16)
        tail, state = carry or (None, jnp.zeros((batch, size, inner)))

        convolution = CausalConvolution(config.conv_width, name="convolution")
        value, tail = convolution(Linear(inner, name="input")(x), tail)
        value = nn.silu(value)
        selection = Linear(rank + 2 * size, name="selection")(value)
        low_rank, key, query = jnp.split(selection, [rank, rank + size], -1)

        step_bias = self.param("step_bias", lambda _: initial_step_bias(inner, 0.001, 0.1))
        log_rate = self.param(
            "log_rate", lambda _: jnp.log(jnp.arange(1.0, size + 1))[:, None] * jnp.ones(inner)
        )
        skip = self.param("skip", nn.initializers.ones, (inner,))
        step = nn.softplus(Linear(inner, scale=0.5, name="step")(low_rank) + step_bias)

        y, state = selective_scan(query, key, value, step, jnp.exp(log_rate), state)
        y = (y.astype(x.dtype) + skip * value) * nn.silu(Linear(inner, name="gate")(x))
        return output_projection(width)(y), (tail, state)


def selective_scan(
    query: Float[Array, "batch time state"],
    key: Float[Array, "batch time state"],
    value: Float[Array, "batch time channels"],
    step: Float[Array, "batch time channels"],
    rate: Float[Array, "state channels"],
    state: State,
) -> tuple[Float[Array, "batch time channels"], State]:
    """`state = exp(-step * rate) * state + outer(key, step * value)`, read by `query @ state`."""

    @jax.checkpoint  # Recomputing the decay is cheaper than storing it.
    def advance(state: State, inputs: tuple[Array, ...]) -> tuple[State, Array]:
        query, key, value, step = inputs
        state = jnp.exp(-step[:, None] * rate) * state + key[..., None] * (step * value)[:, None]
        return state, (query[..., None] * state).sum(1)

    inputs = tuple(x.swapaxes(0, 1).astype(jnp.float32) for x in (query, key, value, step))
    state, outputs = jax.lax.scan(advance, state, inputs)
    return outputs.swapaxes(0, 1), state

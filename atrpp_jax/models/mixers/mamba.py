"""A selective state-space mixer with a decay for each entry of its state."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    Linear,
    Site,
    batch_first,
    initial_step_bias,
    output_projection,
    random_step_bias,
    short_convolution,
    time_first,
    uniform_weights,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.recurrence import Remembered, outer, read
from atrpp_jax.settings import SHARED, option

State = Float[Array, "batch state channels"]


class Mamba(Mixer):
    """Mamba (Gu and Dao, 2023). In each channel of u = silu(convolution(x W)),

        h[t] = exp(Delta[t] * A) * h[t - 1] + Delta[t] * B[t] * u[t]
        y[t] = (C[t] . h[t] + D * u[t]) * silu(z[t])

    The code has attention's names for these: B is the keys, C the queries and u the values. Delta
    is the steps, -A the rate, D the skip and silu(z) the gates.

    With `tuned` it is not that layer: the convolution has no bias and starts mostly positive, and
    the steps start evenly spaced.
    """

    state_size: int = option(SHARED, "N, the state of each channel.", minimum=1, maximum=4096)
    expand: int = option(SHARED, "The inner width over the width.", minimum=1, maximum=16)
    conv_width: int = option(SHARED, "Tokens that the convolution sees.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Tokens in a parallel scan.", minimum=1, maximum=4096)
    tuned: bool = option(False, "Our aids to learning: another convolution and first steps.")
    spaced_steps: bool = option(False, "Start the steps evenly spaced, as `tuned` does too.")

    use_muon: ClassVar[Mapping[str, bool]] = {"log_rate": False}  # A table of rates, and no map.
    scans_single_tokens: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        batch, _, width = x.shape
        inner, size = width * self.expand, self.state_size
        step_rank = -(-width // 16)
        tail, state = carry or (None, jnp.zeros((batch, size, inner)))

        projected = Linear(inner, name="input")(x)
        mixed, tail = short_convolution(
            projected, tail, self.conv_width, tuned=self.tuned, use_bias=not self.tuned
        )
        activated = nn.silu(mixed)
        selection = Linear(step_rank + 2 * size, name="selection")(activated)
        low_rank, keys, queries = jnp.split(selection, [step_rank, step_rank + size], -1)
        queries = Site(name="queries")(queries)
        keys = Site(name="keys")(keys)
        values = Site(name="values")(activated)

        if self.tuned or self.spaced_steps:
            step_bias = self.param("step_bias", lambda _: initial_step_bias(inner, 0.001, 0.1))
            to_step = Linear(inner, scale=0.5, name="step")
        else:
            step_bias = self.param("step_bias", random_step_bias, (inner,))
            to_step = Linear(inner, start=uniform_weights, name="step")
        log_rate = self.param(
            "log_rate", lambda _: jnp.log(jnp.arange(1.0, size + 1))[:, None] * jnp.ones(inner)
        )
        skip = self.param("skip", nn.initializers.ones, (inner,))
        steps = Site(name="steps")(nn.softplus(to_step(low_rank) + step_bias))

        # An accelerator is slow at many small steps, and a CPU at a parallel scan's extra work.
        on_cpu = jax.default_backend() == "cpu"
        scan = selective_scan if on_cpu else partial(parallel_scan, chunk_size=self.chunk_size)
        y, state = scan(queries, keys, values, steps, jnp.exp(log_rate), state)
        y = y.astype(x.dtype) + skip * values
        gates = Site(name="gates")(nn.silu(Linear(inner, name="gate")(x)))
        return output_projection(width)(y * gates), Remembered(tail, state)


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
        # As einsums, their gradients are matrix products, which a CPU does faster than sums.
        state = _decay(step, rate) * state + jnp.einsum("bs,bc->bsc", key, step * value)
        return state, jnp.einsum("bs,bsc->bc", query, state)

    inputs = tuple(time_first(x).astype(jnp.float32) for x in (query, key, value, step))
    state, outputs = jax.lax.scan(advance, state, inputs)
    return batch_first(outputs), state


def parallel_scan(
    query: Array, key: Array, value: Array, step: Array, rate: Array, state: State, chunk_size: int
) -> tuple[Float[Array, "batch time channels"], State]:
    """The outputs and last state of `selective_scan`, in log depth within each chunk.

    No matrix product gives these decays, so each chunk is an associative scan.
    """
    time = value.shape[1]
    size = min(chunk_size, time)

    def in_chunks(x: Array) -> Array:  # A step of zero leaves the state as it is.
        x = jnp.pad(x.astype(jnp.float32), [(0, 0), (0, -time % size), (0, 0)])
        return rearrange(x, "batch (chunks size) channels -> chunks batch size channels", size=size)

    def compose(earlier: Any, later: Any) -> tuple[Array, Array]:
        earlier_decay, earlier_write = earlier
        later_decay, later_write = later
        return earlier_decay * later_decay, earlier_write * later_decay + later_write

    @jax.checkpoint
    def advance(state: State, inputs: tuple[Array, ...]) -> tuple[State, Array]:
        query, key, value, step = inputs
        single_steps = _decay(step, rate), outer(key, step * value)
        decay, written = jax.lax.associative_scan(compose, single_steps, axis=1)
        states = decay * state[:, None] + written
        return states[:, -1], read(query, states)

    state, outputs = jax.lax.scan(advance, state, tuple(map(in_chunks, (query, key, value, step))))
    outputs = rearrange(outputs, "chunks batch size channels -> batch (chunks size) channels")
    return outputs[:, :time], state


def _decay(
    step: Float[Array, "*batch channels"], rate: Float[Array, "state channels"]
) -> Float[Array, "*batch state channels"]:
    return jnp.exp(-step[..., None, :] * rate)

"""A state-space mixer whose state turns as it fades, and which has no convolution."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.errors import bad_value
from atrpp_jax.models.layers import (
    PUBLISHED_EPSILON,
    Linear,
    Site,
    head_site,
    merge_heads,
    normalise,
    output_projection,
    random_step_bias,
    split_heads,
)
from atrpp_jax.models.mixer import Carry, Mixer, check_heads
from atrpp_jax.models.mixers.recurrence import Remembered, Steps, linear_recurrence
from atrpp_jax.models.positions import turned
from atrpp_jax.settings import SHARED, option

_LEAST_RATE = 1e-4


class LastWrite(NamedTuple):
    """What a token leaves to the next one, besides the state."""

    key: Float[Array, "batch heads 1 *rank state"]
    value: Float[Array, "batch heads 1 size"]
    weight: Float[Array, "batch heads 1 1"]
    angle: Float[Array, "batch heads 1 pairs"]


class Timing(NamedTuple):
    """How far each token fades and turns the state, and how it shares out its step."""

    step: Float[Array, "batch heads time 1"]  # Delta[t].
    rate: Float[Array, "batch heads time 1"]  # -A[t].
    own_share: Float[Array, "batch heads time 1"]  # lambda[t]. The write before gets the rest.
    angle: Float[Array, "batch heads time pairs"]  # The running sum of Delta[t] * theta[t].

    def writes(self, keys: Array, values: Array) -> LastWrite:
        """What each token would leave to the next one."""
        return LastWrite(keys, values, self.own_share * self.step, self.angle % (2 * jnp.pi))


class Mamba3(Mixer):
    """Mamba-3 (Lahoti et al., 2026), with a single input and output. In each head,

        alpha[t] = exp(Delta[t] * A[t])
        S[t] = alpha[t] * S[t - 1] + lambda[t] * Delta[t] * outer(B[t], X[t])
               + alpha[t] * (1 - lambda[t]) * Delta[t] * outer(B[t - 1], X[t - 1])
        y[t] = (C[t] @ S[t] + D * X[t]) * silu(z[t])

    That is the trapezoid rule, where Mamba-2 has Euler's. B and C are normalised, given a bias in
    each head, and then turned by the running sum of Delta[t] * theta[t], which is the same as a
    complex state. As in `mamba2`, B is the keys, C the queries, X the values and Delta the steps.

    -A[t] is the softplus of a projection, as in the code that came with the paper and in mamba-ssm
    2.3.2. `heavy_tail` gives the function that its authors have put in that place since.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    state_size: int = option(SHARED, "N, the state of each channel.", minimum=1, maximum=4096)
    expand: int = option(SHARED, "The inner width over the width.", minimum=1, maximum=16)
    turning_share: float = option(0.5, "The share of the state that turns.", minimum=0, maximum=1)
    heavy_tail: bool = option(False, "-A is 1 + a from 0 up and 1 / (1 - a) below, no softplus.")
    chunk_size: int = option(SHARED, "Tokens in each step of the scan.", minimum=1, maximum=4096)

    has_heads: ClassVar[bool] = True

    @nn.nowrap
    def check_options(self) -> None:
        """The heads share out the inner width, and channels turn in pairs."""
        check_heads(self.heads, self.config.width * self.expand)
        if self.state_size * self.turning_share < 2:
            remedy = f"turning_share={self.turning_share} of it must be 2 or more; raise either"
            raise bad_value("state_size", self.state_size, remedy)

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width, heads, size = x.shape[-1], self.heads, self.state_size
        inner = width * self.expand
        last, state = carry or (None, None)

        def with_head_bias(name: str) -> Float[Array, "batch heads time state"]:
            shared = Linear(size, name=name)(x)
            shared = normalise(self.config, f"{name}_norm", shared, PUBLISHED_EPSILON)
            bias = self.param(f"{name}_bias", nn.initializers.ones, (heads, 1, size))
            return jnp.expand_dims(shared, 1) + bias

        queries = head_site("queries", with_head_bias("query"))
        keys = head_site("keys", with_head_bias("key"))
        values = head_site("values", split_heads(Linear(inner, name="value")(x), heads))
        timing = self.timing(x, last)
        queries, keys = turned(queries, timing.angle), turned(keys, timing.angle)
        writes = timing.writes(keys, values)

        # A token's write reaches the state one step late, when both of its weights are known.
        steps, last = delayed(queries, writes, timing, last)
        y, state = linear_recurrence(steps, state, self.chunk_size)

        # So the token reads its own write apart, with the skip connection.
        skip = self.param("skip", nn.initializers.ones, (heads, 1, 1))
        y += (writes.weight * (queries * keys).sum(-1, keepdims=True) + skip) * values

        gates = Site(name="gates")(nn.silu(Linear(inner, name="gate")(x)))
        return output_projection(width)(merge_heads(y) * gates), Remembered(last, state)

    @nn.nowrap
    def timing(self, x: Float[Array, "batch time width"], last: LastWrite | None) -> Timing:
        """Each part is a projection of the token."""
        heads, pairs = self.heads, int(self.state_size * self.turning_share) // 2

        def for_each_head(name: str) -> Float[Array, "batch heads time 1"]:
            return split_heads(Linear(heads, name=name)(x), heads).astype(jnp.float32)

        step_bias = self.param("step_bias", random_step_bias, (heads, 1, 1))
        steps = head_site("steps", nn.softplus(for_each_head("step") + step_bias))
        positive = _heavy_tail if self.heavy_tail else nn.softplus
        rates = head_site("rates", jnp.maximum(positive(for_each_head("rate")), _LEAST_RATE))
        own_shares = head_site("own_shares", nn.sigmoid(for_each_head("own_share")))
        speeds = Site(name="speeds")(jnp.pi * jnp.tanh(Linear(pairs, name="speed")(x)))
        angles = jnp.cumsum(steps * jnp.expand_dims(speeds, 1), 2) + (last.angle if last else 0)
        return Timing(steps, rates, own_shares, angles)


def delayed(
    queries: Array, writes: LastWrite, timing: Timing, last: LastWrite | None
) -> tuple[Steps, LastWrite]:
    """Steps in which each token makes the write of the one before it. And the write left over."""
    last = last or LastWrite(*(jnp.zeros_like(part[:, :, :1]) for part in writes))
    parts = zip(last, writes, strict=True)
    previous = LastWrite(*(jnp.concatenate([before, now[:, :, :-1]], 2) for before, now in parts))
    log_decays = -timing.step * timing.rate
    weights = jnp.exp(log_decays) * (previous.weight + (1 - timing.own_share) * timing.step)
    steps = Steps(queries, previous.key, weights * previous.value, log_decays)
    return steps, LastWrite(*(part[:, :, -1:] for part in writes))


def _heavy_tail(x: Array) -> Array:
    """It nears 0 as 1 / |x|, where a softplus does so exponentially."""
    return jnp.where(x >= 0, 1 + x, 1 / (1 + abs(x)))

"""A recurrent mixer with an explicit key-value table, and learned addressing."""

from __future__ import annotations

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    CausalConvolution,
    Linear,
    Site,
    batch_first,
    output_projection,
    time_first,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.recurrence import Remembered, read
from atrpp_jax.settings import SHARED, option

Slots = Float[Array, "batch slots width"]


class Table(Mixer):
    """A table of a fixed size, which each token overwrites in part and then reads by attention:

        K[t] = K[t - 1] + a[t] * (k[t] - K[t - 1]), in each slot, and likewise V[t]
        y[t] = softmax(K[t] @ q[t] / sqrt(width)) @ V[t]

    The address a[t] is a softmax over the slots, and one more choice that writes nowhere. A short
    convolution first mixes q, k, v and a over the last few tokens.
    """

    state_size: int = option(SHARED, "Slots in the table.", minimum=1, maximum=4096)
    conv_width: int = option(SHARED, "Tokens that the convolution sees.", minimum=1, maximum=256)

    scans_single_tokens: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        batch, _, width = x.shape
        slots = self.state_size
        empty = jnp.zeros((batch, slots, width))
        tail, table = carry or (None, (empty, empty))

        projected = Linear(3 * width + slots + 1, name="input")(x)
        mixed, tail = CausalConvolution(self.conv_width, name="convolution")(projected, tail)
        mixed = Site(name="convolution_output")(mixed)
        queries, keys, values, scores = jnp.split(mixed, [width, 2 * width, 3 * width], -1)
        inputs = (
            Site(name="queries")(queries),
            Site(name="keys")(keys),
            Site(name="values")(values),
            Site(name="addresses")(jax.nn.softmax(scores)[..., :slots]),
        )
        table, y = jax.lax.scan(_step, table, tuple(map(time_first, inputs)))
        return output_projection(width)(batch_first(y).astype(x.dtype)), Remembered(tail, table)


@jax.checkpoint
def _step(table: tuple[Slots, Slots], inputs: tuple[Array, ...]) -> tuple[Carry, Array]:
    keys, values = table
    query, key, value, address = inputs

    def overwritten(old: Slots, new: Float[Array, "batch width"]) -> Slots:
        return old + address[..., None] * (new[:, None] - old)

    keys, values = overwritten(keys, key), overwritten(values, value)
    scores = (keys * query[:, None]).sum(-1) / query.shape[-1] ** 0.5
    return (keys, values), read(jax.nn.softmax(scores), values)

"""Linear attention with a Taylor kernel."""

from __future__ import annotations

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    Linear,
    head_site,
    merge_heads,
    output_projection,
    short_convolution,
    split_heads,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.recurrence import Remembered, Steps, linear_recurrence
from atrpp_jax.settings import SHARED, option


class Based(Mixer):
    """The linear attention of Based (Arora et al., 2024). In each head,

        S[t] = S[t - 1] + outer(phi(k[t]), v[t])
        z[t] = z[t - 1] + phi(k[t])
        y[t] = (phi(q[t]) @ S[t]) / (phi(q[t]) . z[t])

    phi(q) . phi(k) is the second-order Taylor series of softmax's exponential.

    The published model has convolutions in blocks of their own. With `tuned` this is not its layer:
    a short convolution first mixes q, k and v over the last few tokens.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    feature_size: int = option(SHARED, "The size of queries and keys.", minimum=1, maximum=64)
    conv_width: int = option(SHARED, "Tokens in the tuned convolution.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Tokens in each step of the scan.", minimum=1, maximum=4096)
    tuned: bool = option(False, "Our aids to learning: a short convolution.")

    has_heads: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width = x.shape[-1]
        key_width = self.heads * self.feature_size
        tail, state = carry or (None, None)

        projected = Linear(2 * key_width + width, name="input")(x)
        if self.tuned:
            projected, tail = short_convolution(projected, tail, self.conv_width, tuned=True)
        queries, keys, values = jnp.split(projected, [key_width, 2 * key_width], -1)
        queries = head_site("queries", split_heads(queries, self.heads))
        keys = head_site("keys", split_heads(keys, self.heads))
        values = head_site("values", split_heads(values, self.heads))

        # A channel of ones makes z the last column of S. Each weight in it is at least 1/2.
        values = jnp.concatenate([values, jnp.ones_like(values[..., :1])], -1)
        no_decay = 0 * values[..., 0]
        steps = Steps(taylor_features(queries), taylor_features(keys), values, no_decay)
        sums, state = linear_recurrence(steps, state, self.chunk_size)
        y = sums[..., :-1] / sums[..., -1:]
        return output_projection(width)(merge_heads(y)), Remembered(tail, state)


def taylor_features(x: Float[Array, "*batch size"]) -> Float[Array, "*batch features"]:
    """Features whose dot product is 1 + s + s^2 / 2, for s = q . k / sqrt(size)."""
    x = x / x.shape[-1] ** 0.25
    size = x.shape[-1]
    # Products of channels `shift` apart cover each unordered pair once, with no gather.
    products = [x[..., shift:] * x[..., : size - shift] for shift in range(1, size)]
    return jnp.concatenate([jnp.ones_like(x[..., :1]), x, x * x * 0.5**0.5, *products], -1)

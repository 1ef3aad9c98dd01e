"""A delta rule that erases with one key and writes with another."""

from __future__ import annotations

import math
from functools import partial
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float

from atrpp_jax.models.layers import (
    Linear,
    Site,
    head_site,
    low_rank,
    merge_heads,
    output_projection,
    split_heads,
    unit_length,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.decay import product
from atrpp_jax.models.mixers.recurrence import Effect, Remembered, State, outer, read, scan_chunks
from atrpp_jax.models.mixers.triangular import solve_unit_lower
from atrpp_jax.settings import SHARED, option

_FASTEST_DECAY = math.exp(-0.5)  # In nats for each token.
_LONGEST_CHUNK = 64  # `_chunk` divides by the decay across it, which is at least exp(-39).
_NORM_EPSILON = 64e-5
_SMALL = 0.1  # The decays and the strengths start near their biases.


class Updates(NamedTuple):
    """What each token brings to the recurrence."""

    query: Float[Array, "batch heads time size"]
    key: Float[Array, "batch heads time size"]
    value: Float[Array, "batch heads time size"]
    removal_key: Float[Array, "batch heads time size"]
    strength: Float[Array, "batch heads time size"]
    log_decay: Float[Array, "batch heads time size"]


class Rwkv7(Mixer):
    """The time mixing of RWKV-7 (Peng et al., 2025). In each head, with a unit removal key c,

        S[t] = diag(w[t]) @ S[t - 1] - outer(a[t] * c[t], c[t] @ S[t - 1]) + outer(k[t], v[t])
        y[t] = (layer_norm(r[t] @ S[t]) + sum(r[t] * rho * k[t]) * v[t]) * g[t]

    The code calls r the queries, a the strengths and rho the bonus. Each channel has its own decay
    w and strength a. There is no convolution: each input is a learned blend of x[t] and x[t - 1].

    The published model also blends the first layer's values into those of later layers. A mixer
    sees only the residual stream, so here every layer is like its first.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    rank: int = option(32, "Of the decays', strengths' and gates' layers.", minimum=1, maximum=4096)
    chunk_size: int = option(SHARED, "Tokens in a step, up to 64.", minimum=1, maximum=4096)

    has_heads: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        batch, _, width = x.shape
        heads, rank = self.heads, self.rank
        last_input, state = carry or (jnp.zeros((batch, 1, width), x.dtype), None)
        previous = jnp.concatenate([last_input, x[:, :-1]], 1)
        # The published starting values rise across all channels, or across those of each head.
        rising = np.linspace(0, 1, width)
        within_head = np.tile(np.linspace(-1, 1, width // heads), heads)
        zigzag = within_head * abs(within_head)

        def vector(name: str, start: np.ndarray | float) -> Float[Array, " width"]:
            return self.param(name, lambda _: jnp.ones(width) * start)

        def blended(name: str, power: float) -> Float[Array, "batch time width"]:
            return x + (previous - x) * vector(f"{name}_shift", 1 - rising**power)

        queries = Linear(width, name="query")(blended("query", 0.2))
        keys = Linear(width, name="key")(blended("key", 0.7))
        values = Linear(width, name="value")(blended("value", 0.7))
        gates = low_rank("gate", blended("gate", 0.2), rank, width, between=nn.sigmoid)

        logits = low_rank("decay", blended("decay", 0.9), rank, width, False, jnp.tanh, _SMALL)
        logits += vector("decay_bias", 6 * rising - 5.5 + 2.5 * zigzag)
        log_decays = -_FASTEST_DECAY * nn.sigmoid(logits)
        logits = low_rank("strength", blended("strength", 0.9), rank, width, scale=_SMALL)
        strengths = nn.sigmoid(logits + vector("strength_bias", 0.4 * rising - 0.39 + 0.3 * zigzag))

        # One projection gives both keys.
        removal_keys = keys * vector("removal_scale", 0.76 - 0.1 * rising)
        keys *= 1 + (strengths - 1) * vector("strength_share", 1.02)

        updates = Updates(
            query=head_site("queries", split_heads(queries, heads)),
            key=head_site("keys", split_heads(keys, heads)),
            value=head_site("values", split_heads(values, heads)),
            removal_key=head_site("removal_keys", unit_length(split_heads(removal_keys, heads))),
            strength=head_site("strengths", split_heads(strengths, heads)),
            log_decay=head_site("log_decays", split_heads(log_decays, heads)),
        )
        y, state = scan_chunks(_step, _chunk, updates, state, min(self.chunk_size, _LONGEST_CHUNK))

        # Each token also reads its own value, past the state.
        bonus = vector("bonus", -0.04).reshape(heads, 1, -1)
        own_values = (updates.query * bonus * updates.key).sum(-1, keepdims=True) * updates.value
        if self.config.norm:
            scale, bias = vector("norm_scale", 1.0), vector("norm_bias", 0.0)
            y = (y - y.mean(-1, keepdims=True)) / jnp.sqrt(y.var(-1, keepdims=True) + _NORM_EPSILON)
            y = y * scale.reshape(bonus.shape) + bias.reshape(bonus.shape)
        y = merge_heads(y + own_values) * Site(name="gates")(gates)
        return output_projection(width)(y), Remembered(x[:, -1:], state)


def _step(state: State, update: Updates) -> tuple[State, Array]:
    query, key, value, removal_key, strength, log_decay = update
    removed = outer(strength * removal_key, read(removal_key, state))
    state = jnp.exp(log_decay)[..., None] * state - removed + outer(key, value)
    return state, read(query, state)


def _chunk(updates: Updates, dtype: DTypeLike) -> Effect:
    """The state over its decay since the chunk's start does not fade, so work with that.

    What each token finds under its removal key depends linearly on what the earlier ones found.
    It is `own_found + reach @ state`, where `state` is that before the chunk.
    """
    query, key, value, removal_key, strength, log_decay = updates
    sums = jnp.cumsum(log_decay, -2)
    query, probe = query * jnp.exp(sums), removal_key * jnp.exp(sums - log_decay)
    key, eraser = key * jnp.exp(-sums), strength * removal_key * jnp.exp(-sums)

    held = jnp.tril(probe @ key.mT, -1) @ value
    own_found, reach = solve_unit_lower(jnp.tril(probe @ eraser.mT, -1), (held, probe))

    times = partial(product, dtype=dtype)
    sees_writes, sees_erasures = jnp.tril(times(query, key.mT)), jnp.tril(times(query, eraser.mT))
    kept = jnp.exp(sums[..., -1:, :].mT)
    return Effect(
        own_outputs=times(sees_writes, value) - times(sees_erasures, own_found),
        readers=query - times(sees_erasures, reach),
        written=kept * (times(key.mT, value) - times(eraser.mT, own_found)),
        kept=kept,
        erased=kept * times(eraser.mT, reach),
    )

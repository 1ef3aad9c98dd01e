"""Softmax attention in which each token decides how much of the past to forget."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from atrpp_jax.models.layers import (
    MAPS,
    PUBLISHED_EPSILON,
    TRAINING,
    Linear,
    Site,
    dropout,
    head_site,
    merge_heads,
    output_projection,
    split_heads,
)
from atrpp_jax.models.lookup import look_up_tokens
from atrpp_jax.models.mixer import Mixer
from atrpp_jax.settings import SHARED, option


class Cache(NamedTuple):
    """A slot for each token so far."""

    keys: Float[Array, "batch heads slots size"]
    values: Float[Array, "batch heads slots size"]
    log_forgets: Float[Array, "batch heads slots 1"]


class ForgettingAttention(Mixer):
    """The attention of the Forgetting Transformer (Lin et al., 2025). In each head of size d,

        f[t] = sigmoid(x[t] . w + b)
        score[t, s] = q[t] . k[s] / sqrt(d) + log f[s + 1] + ... + log f[t]
        y[t] = sum over s <= t of softmax_s(score[t, s]) v[s]

    The forget gates f take the place of a position encoding, so q and k are never rotated. As in
    any softmax attention, the cache grows with the length, and the time with its square.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    normalises_keys: bool = option(False, "RMS-normalise q and k in each head, as FoX Pro does.")
    gates_output: bool = option(False, "Put a sigmoid gate on y, as FoX Pro does.")
    chunk_size: int = option(SHARED, "Queries in each step of the scan.", minimum=1, maximum=4096)

    has_heads: ClassVar[bool] = True
    scores_all_tokens: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], cache: Cache | None
    ) -> tuple[Float[Array, "batch time width"], Cache]:
        _, time, width = x.shape

        def project(name: str, normalised: bool = False) -> Float[Array, "batch heads time size"]:
            y = split_heads(Linear(width, name=name)(x), self.heads)
            if normalised:  # With a scale for each channel of each head.
                y = nn.RMSNorm(PUBLISHED_EPSILON, feature_axes=(1, 3), name=f"{name}_norm")(y)
            return y

        queries = head_site("queries", project("query", self.normalises_keys))
        keys = head_site("keys", project("key", self.normalises_keys))
        values = head_site("values", project("value"))
        logits = Linear(self.heads, use_bias=True, name="forget")(x).astype(jnp.float32)
        log_forgets = head_site("log_forgets", split_heads(nn.log_sigmoid(logits), self.heads))

        new = Cache(keys, values, log_forgets)
        cache = jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), cache, new) if cache else new
        slots = cache.keys.shape[2]
        query_at = jnp.arange(slots - time, slots)

        keeps_maps = self.is_mutable_collection(MAPS) and not self.is_initializing()
        drops = self.config.dropout.attention and self.has_rng(TRAINING)
        if keeps_maps or drops or time <= self.chunk_size:
            weights = _weights(queries, query_at, cache)
            if keeps_maps:
                self.sow(MAPS, "weights", weights)
            weights = dropout(self, weights, self.config.dropout.attention)
            y = weights.astype(values.dtype) @ cache.values
        else:
            y = _attend_in_chunks(queries, query_at, cache, self.chunk_size)

        y = merge_heads(y)
        if self.gates_output:
            y *= Site(name="gates")(nn.sigmoid(Linear(width, name="gate")(x)))
        return output_projection(width)(y), cache


def _weights(
    queries: Float[Array, "batch heads queries size"],
    query_at: Int[Array, " queries"],
    cache: Cache,
) -> Float[Array, "batch heads queries slots"]:
    sums = jnp.cumsum(cache.log_forgets, 2)
    scores = (queries @ cache.keys.mT).astype(jnp.float32) / queries.shape[-1] ** 0.5
    scores += look_up_tokens(sums, query_at) - sums.mT
    visible = jnp.arange(sums.shape[2]) <= query_at[:, None]
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))


def _attend_in_chunks(queries: Array, query_at: Array, cache: Cache, size: int) -> Array:
    """A `lax.scan` over `size` queries at a time, so that a forward pass holds few scores."""

    def attend(query_and_place: tuple[Array, Array]) -> Float[Array, "batch heads size"]:
        query, at = query_and_place
        weights = _weights(query[:, :, None], at[None], cache)
        return (weights.astype(cache.values.dtype) @ cache.values)[:, :, 0]

    by_time = rearrange(queries, "batch heads time size -> time batch heads size")
    y = jax.lax.map(attend, (by_time, query_at), batch_size=size)
    return rearrange(y, "time batch heads size -> batch heads time size")

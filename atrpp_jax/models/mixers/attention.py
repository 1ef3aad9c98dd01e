"""Causal softmax attention, full or windowed, with a key-value cache as its carry."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from atrpp_jax.models.canon import Tail, canon_layer
from atrpp_jax.models.config import MAX_RADIUS
from atrpp_jax.models.layers import (
    MAPS,
    TRAINING,
    Linear,
    Positions,
    at_positions,
    dropout,
    head_site,
    merge_heads,
    output_projection,
    split_heads,
)
from atrpp_jax.models.mixer import Mixer
from atrpp_jax.models.positions import alibi_slopes, rotate
from atrpp_jax.settings import SHARED, option

_SMALLEST_BLOCK = 32

Heads = Float[Array, "batch heads time size"]


def fused_kernel(dtype: Any, head_size: int) -> str | None:
    """cuDNN's attention needs bfloat16 and certain head sizes.

    It is used from Ampere to Hopper. On later GPUs, some versions have no repeatable gradient.
    """
    if jax.default_backend() != "gpu" or dtype != jnp.bfloat16 or head_size % 8 or head_size > 128:
        return None
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return "cudnn" if capability.startswith(("8.", "9.")) else None


class Cache(NamedTuple):
    """The last slot holds the latest token. Slots before the first token are ignored."""

    keys: Float[Array, "batch heads slots size"]
    values: Float[Array, "batch heads slots size"]
    seen: Int[Array, " batch"]  # Equal in every row.
    tail: Tail = None  # The last inputs of a Canon layer.

    def resized(self, slots: int) -> Cache:
        """Adds empty slots, or drops the oldest."""
        extra = slots - self.keys.shape[2]

        def padded(x: Array) -> Array:
            widths = [(0, 0, 0), (0, 0, 0), (extra, 0, 0), (0, 0, 0)]
            return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)

        return self._replace(keys=padded(self.keys), values=padded(self.values))


class Attention(Mixer):
    """Multi-head attention (Vaswani et al., 2017). In each head of size d,

        y[t] = sum over s <= t of softmax_s(q[t] . k[s] / sqrt(d)) v[s]

    `model.positions` decides whether q and k are rotated (RoPE; Su et al., 2021), or the scores
    fall with t - s (ALiBi; Press et al., 2022).
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    rope_base: float = option(SHARED, "The base of the rotary frequencies.", minimum=1)
    recency_bias: bool = option(SHARED, "Add ALiBi's bias to any position encoding.")
    alibi_slope: float | None = option(
        SHARED, "The first head's slope. None: 2^(-8/heads).", minimum=0
    )
    log_length_scaling: bool = option(SHARED, "Scale the scores by log(visible tokens).")
    hard_attention: str = option(
        SHARED, "When to take the argmax.", choices=("never", "evaluation", "always")
    )

    selects_outputs: ClassVar[bool] = True
    has_heads: ClassVar[bool] = True
    scores_all_tokens: ClassVar[bool] = True

    @property
    def window(self) -> int | None:
        """How many earlier tokens each one sees. None: all."""
        return None

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], cache: Cache | None, positions: Positions = None
    ) -> tuple[Float[Array, "batch outputs width"], Cache]:
        batch, time, width = x.shape
        start: Any = 0 if cache is None else cache.seen[0]
        token_at = start + jnp.arange(time)[None]
        query_at = token_at if positions is None else start + positions

        projected, tail = self._project(x, cache.tail if cache else None, positions)
        queries, keys, values = (split_heads(part, self.heads) for part in projected)
        queries = head_site("queries", self._rotated(queries, query_at))
        keys = head_site("keys", self._rotated(keys, token_at))
        values = head_site("values", values)
        if cache is not None:
            keys = jnp.concatenate([cache.keys, keys], 2)
            values = jnp.concatenate([cache.values, values], 2)
        cache = Cache(keys, values, jnp.full(batch, start + time, jnp.int32), tail)

        block = max(self.window or 0, _SMALLEST_BLOCK)
        is_long_window = self.window is not None and positions is None and time > 2 * block
        is_whole_sequence = queries.shape == keys.shape and positions is None
        if is_long_window and not self._keeps_maps:
            y = self._attend_in_blocks(queries, cache, block)
        elif is_whole_sequence and (kernel := self._kernel(queries)):
            y = _attend_fused(queries, keys, values, kernel)
        else:
            key_at = start + time + jnp.arange(-keys.shape[2], 0)
            y = self._attend(queries, keys, values, query_at[:, None], key_at)
        if self.window is not None:
            cache = cache.resized(min(self.window, keys.shape[2]))
        return output_projection(width)(merge_heads(y)), cache

    def _project(self, x: Array, tail: Tail, positions: Positions) -> tuple[list[Array], Tail]:
        """The queries at `positions`, and all the keys and values."""
        to_query, to_key, to_value = (
            Linear(x.shape[-1], name=name) for name in ("query", "key", "value")
        )
        if "B" not in self.config.canon:
            return [to_query(at_positions(x, positions)), to_key(x), to_value(x)], None
        joined = jnp.concatenate([to_query(x), to_key(x), to_value(x)], -1)
        mixed, tail = canon_layer("canon", joined, tail)
        queries, keys, values = jnp.split(mixed, 3, -1)
        return [at_positions(queries, positions), keys, values], tail

    @property
    def _keeps_maps(self) -> bool:
        return self.is_mutable_collection(MAPS) and not self.is_initializing()

    @property
    def _has_alibi(self) -> bool:
        return self.config.positions == "alibi" or self.recency_bias

    def _rotated(self, x: Heads, at: Int[Array, "#batch time"]) -> Heads:
        return rotate(x, at, self.rope_base) if self.config.positions == "rope" else x

    def _kernel(self, queries: Array) -> Any:
        """The fused kernel to use, if there is one and the attention is of the plain kind."""
        changes_scores = self._has_alibi or self.log_length_scaling or self.window is not None
        changes_weights = self.config.dropout.attention or self.hard_attention != "never"
        if changes_scores or changes_weights or self._keeps_maps:
            return None
        return fused_kernel(queries.dtype, queries.shape[-1])

    def _attend(
        self,
        queries: Float[Array, "batch heads *blocks outputs size"],
        keys: Float[Array, "batch heads *blocks slots size"],
        values: Float[Array, "batch heads *blocks slots size"],
        query_at: Int[Array, "#batch 1 *blocks outputs"],
        key_at: Int[Array, "*blocks slots"],
    ) -> Float[Array, "batch heads *blocks outputs size"]:
        distance = query_at[..., None] - key_at[..., None, :]
        visible = (distance >= 0) & (key_at[..., None, :] >= 0)
        if self.window is not None:
            visible &= distance <= self.window

        scores = (queries @ keys.mT).astype(jnp.float32) / keys.shape[-1] ** 0.5
        if self.log_length_scaling:
            scores *= jnp.log(visible.sum(-1, keepdims=True))
        if self._has_alibi:
            slopes = alibi_slopes(self.heads, self.alibi_slope)
            scores -= slopes.reshape(-1, *[1] * (scores.ndim - 2)) * distance
        scores = jnp.where(visible, scores, -jnp.inf)

        weights = jax.nn.softmax(scores)
        mode = "training" if self.has_rng(TRAINING) else "evaluation"
        if self.hard_attention in ("always", mode):
            is_best = scores == scores.max(-1, keepdims=True)
            hard = is_best / is_best.sum(-1, keepdims=True)
            # The gradient is the softmax's: an argmax has none.
            weights = hard + (weights - jax.lax.stop_gradient(weights))
        if self._keeps_maps:
            self.sow(MAPS, "weights", weights)
        weights = dropout(self, weights, self.config.dropout.attention)
        return weights.astype(values.dtype) @ values

    def _attend_in_blocks(self, queries: Heads, cache: Cache, block: int) -> Heads:
        """Each block of queries meets its own keys and the block before, so time is linear."""
        batch, heads, time, size = queries.shape
        count = -(-time // block)

        def in_blocks(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0), (0, 0), (0, count * block - time), (0, 0)])
            return x.reshape(batch, heads, -1, block, size)

        def with_block_before(x: Array) -> Array:
            blocks = in_blocks(x)
            return jnp.concatenate([blocks[:, :, :-1], blocks[:, :, 1:]], 3)

        recent = cache.resized(block + time)
        keys, values = with_block_before(recent.keys), with_block_before(recent.values)
        block_start = cache.seen[0] - time + block * np.arange(count)[:, None]
        query_at, key_at = block_start + np.arange(block), block_start + np.arange(-block, block)
        y = self._attend(in_blocks(queries), keys, values, query_at[None, None], key_at)
        return y.reshape(batch, heads, -1, size)[:, :, :time]


class WindowAttention(Attention):
    """Attention in which each token sees itself and the `radius` tokens before it."""

    radius: int = option(SHARED, "Earlier tokens that it sees.", minimum=0, maximum=MAX_RADIUS)

    scores_all_tokens: ClassVar[bool] = False

    @property
    def window(self) -> int:
        """How many earlier tokens each one sees."""
        return self.radius


class QueryAttention(Attention):
    """A global read that only the query may use. Put it after recurrent layers."""

    query_only: ClassVar[bool] = True


def _attend_fused(queries: Heads, keys: Heads, values: Heads, kernel: Any) -> Heads:
    """cuDNN refuses to train on an odd length. One more token at the end is seen by no other."""
    time = queries.shape[2]
    padding = [(0, 0), (0, time % 2), (0, 0), (0, 0)]
    inputs = [
        jnp.pad(rearrange(x, "batch heads time size -> batch time heads size"), padding)
        for x in (queries, keys, values)
    ]
    y = jax.nn.dot_product_attention(*inputs, is_causal=True, implementation=kernel)
    return rearrange(y[:, :time], "batch time heads size -> batch heads time size")

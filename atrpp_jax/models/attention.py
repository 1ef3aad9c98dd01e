"""Causal softmax attention, with a key-value cache as its carry."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.layers import (
    Linear,
    at_positions,
    merge_heads,
    output_projection,
    split_heads,
)
from atrpp_jax.models.mixer import Mixer, check_heads


class Cache(NamedTuple):
    keys: Float[Array, "batch heads time size"]
    values: Float[Array, "batch heads time size"]


class Attention(Mixer):
    selects_outputs: ClassVar[bool] = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        check_heads(config, config.width)

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time width"],
        cache: Cache | None,
        positions: Int[Array, "batch outputs"] | None = None,
    ) -> tuple[Float[Array, "batch outputs width"], Cache]:
        config, width = self.config, x.shape[-1]

        def project(name: str, inputs: Array) -> Array:
            return split_heads(Linear(width, name=name)(inputs), config.heads)

        past = 0 if cache is None else cache.keys.shape[2]
        key_at = jnp.arange(past + x.shape[1])
        query_at = key_at[None, past:] if positions is None else past + positions
        cos, sin = _rotations(len(key_at), width // config.heads, config.rope_base)
        queries = _rotate(
            project("query", at_positions(x, positions)), cos[query_at], sin[query_at]
        )
        keys, values = (
            _rotate(project("key", x), cos[None, past:], sin[None, past:]),
            project("value", x),
        )
        if cache is not None:
            keys, values = (
                jnp.concatenate([cache.keys, keys], 2),
                jnp.concatenate([cache.values, values], 2),
            )

        scores = queries @ keys.swapaxes(-1, -2) / keys.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(key_at <= query_at[:, None, :, None], scores, -jnp.inf))
        return output_projection(width)(merge_heads(weights @ values)), Cache(keys, values)


def _rotations(length: int, size: int, base: float) -> tuple[Array, Array]:
    angles = np.arange(length)[:, None] * base ** -(np.arange(size // 2) / max(size // 2, 1))
    return jnp.asarray(np.cos(angles), jnp.float32), jnp.asarray(np.sin(angles), jnp.float32)


def _rotate(
    x: Float[Array, "batch heads time size"],
    cos: Float[Array, "batch time size/2"],
    sin: Float[Array, "batch time size/2"],
) -> Float[Array, "batch heads time size"]:
    """Turns channel i with channel i + size/2. An odd last channel stays as it is."""
    half, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    first, second, rest = jnp.split(x, [half, 2 * half], -1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, rest], -1)

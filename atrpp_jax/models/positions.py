"""Position encodings. Each depends on a token's own position, and never on the padded length."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from atrpp_jax.models.fusion import computed_once

_SINUSOID_BASE = 10_000.0


def sinusoids(at: Int[Array, "*batch"], width: int) -> Float[Array, "*batch width"]:
    """Scaled to unit variance, as the token embeddings are."""
    angles = _angles(at, -(-width // 2), _SINUSOID_BASE)
    return 2**0.5 * jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[..., :width]


def rotate(
    x: Float[Array, "batch heads time size"], at: Int[Array, "#batch time"], base: float
) -> Float[Array, "batch heads time size"]:
    """RoPE: turns channel i with channel i + size/2. An odd last channel stays as it is."""
    cos, sin = _waves(_angles(at, x.shape[-1] // 2, base)[:, None], x.dtype)
    return _turn(x, computed_once(cos), computed_once(sin))  # All rows and heads share them.


def turned(
    x: Float[Array, "*batch size"], angles: Float[Array, "*batch pairs"]
) -> Float[Array, "*batch size"]:
    """Turns channel i with channel i + pairs. Those past twice `pairs` stay as they are."""
    return _turn(x, *_waves(angles, x.dtype))


def _waves(angles: Array, dtype: Any) -> tuple[Array, Array]:
    return jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)


def _turn(x: Array, cos: Array, sin: Array) -> Array:
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], -1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, rest], -1)


def alibi_slopes(heads: int, first: float | None) -> Float[np.ndarray, " heads"]:
    """ALiBi's penalty on distance for each head: a geometric series with the ratio 2^(-8/heads)."""
    ratio = 2 ** (-8 / heads)
    first = ratio if first is None else first
    return (first * ratio ** np.arange(heads)).astype(np.float32)


def _angles(at: Int[Array, "*batch"], count: int, base: float) -> Float[Array, "*batch count"]:
    return at[..., None] * (base ** -(np.arange(count) / max(count, 1))).astype(np.float32)

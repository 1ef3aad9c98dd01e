"""Solves a triangular system by matrix products alone."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.custom_jvp
def solve_unit_lower(
    lower: Float[Array, "*batch size size"], right: Float[Array, "*batch size values"]
) -> Float[Array, "*batch size values"]:
    """Finds x in `x + lower @ x = right`, where `lower` is strictly lower triangular.

    On a CPU, jaxlib's triangular solve deadlocks once every thread of its pool has called it.
    """
    return _inverse(lower) @ right


@solve_unit_lower.defjvp
def _solution_and_change(
    inputs: tuple[Array, Array], changes: tuple[Array, Array]
) -> tuple[Array, Array]:
    (lower, right), (lower_change, right_change) = inputs, changes
    inverse = _inverse(lower)
    solution = inverse @ right
    return solution, inverse @ (right_change - lower_change @ solution)


def _inverse(lower: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    """Of the identity plus `lower`, from those of its two diagonal blocks.

    The blocks share one batch axis, since jaxlib 0.10.2 can crash on a CPU on arrays of 7 axes.
    """
    size = lower.shape[-1]
    if size <= 2:
        return jnp.eye(size, dtype=lower.dtype) - lower
    half = (size + 1) // 2
    even = jnp.pad(lower, [(0, 0)] * (lower.ndim - 2) + [(0, size % 2)] * 2)
    blocks = jnp.stack([even[..., :half, :half], even[..., half:, half:]])
    first, second = _inverse(blocks.reshape(-1, half, half)).reshape(blocks.shape)
    corner = -second @ even[..., half:, :half] @ first
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])[..., :size, :size]

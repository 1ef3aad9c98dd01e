"""Solves a triangular system by matrix products alone."""

from __future__ import annotations

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Square = Float[Array, "*batch size size"]
Sides = TypeVar("Sides")  # An array of shape [*batch, size, columns], or a tuple of them.

_LARGEST_SUMMED = 8


@jax.custom_jvp
def solve_unit_lower(lower: Square, right: Sides) -> Sides:
    """Finds x in `x + lower @ x = right`, where `lower` is strictly lower triangular.

    On a CPU, jaxlib's triangular solve deadlocks once every thread of its pool has called it.
    """
    inverse = _inverse(lower)
    return jax.tree.map(lambda side: inverse @ side, right)


@solve_unit_lower.defjvp
def _solution_and_change(
    inputs: tuple[Square, Sides], changes: tuple[Square, Sides]
) -> tuple[Sides, Sides]:
    (lower, right), (lower_change, right_change) = inputs, changes
    inverse = _inverse(lower)
    solution = jax.tree.map(lambda side: inverse @ side, right)
    change = jax.tree.map(
        lambda side, x: inverse @ (side - lower_change @ x), right_change, solution
    )
    return solution, change


def _inverse(lower: Square) -> Square:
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
    corner = -_times(_times(second, even[..., half:, :half]), first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])[..., :size, :size]


def _times(left: Square, right: Square) -> Square:
    """`left @ right`. Blocks too small for a matrix unit are faster as a sum that XLA can fuse."""
    if left.shape[-1] > _LARGEST_SUMMED:
        return left @ right
    return (left[..., None] * right[..., None, :, :]).sum(-2)

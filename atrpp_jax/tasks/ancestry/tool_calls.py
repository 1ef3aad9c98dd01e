"""When each record's call and its return come, in a document that is written as tool calls."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atrpp_jax.tasks.pointers import inverse, ranks, reaches


def shuffled_turns(draws: Float[Array, "nodes 2"], size: Int[Array, ""]) -> Int[Array, "nodes 2"]:
    """Calls in the records' order, and each return at any later time, whatever the nesting."""
    is_padding = jnp.arange(len(draws)) >= size
    times = jnp.sort(draws, -1) + 2 * is_padding[:, None]
    times = times[inverse(ranks(times[:, 0]))]
    return ranks(times.ravel()).reshape(-1, 2)


def nested_turns(parent: Int[Array, " nodes"], size: Int[Array, ""]) -> Int[Array, "nodes 2"]:
    """As on a call stack: a call, then each call that it makes with its return, then its own."""
    records = jnp.arange(len(parent))
    is_real = records < size
    is_inside = reaches(parent) & is_real[:, None]  # [i, j]: i is j, or is called within it.
    is_elder_sibling = (parent[:, None] == parent) & (records[:, None] < records) & (parent >= 0)
    ends_before = is_inside @ is_elder_sibling @ is_inside.T  # [i, j]: i returns before j starts.
    enclosing = is_inside.sum(1) - 1
    call = jnp.where(is_real, 2 * ends_before.sum(0) + enclosing, 2 * records)
    calls_inside = jnp.maximum(is_inside.sum(0), 1)
    return jnp.stack([call, call + 2 * calls_inside - 1], -1)

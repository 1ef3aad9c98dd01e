"""Parallel simulations, which take fewer sequential steps than there are inputs.

Constant depth counts as one step whatever attention does in one: a prefix sum, or a maximum.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from atrpp_jax.tasks.automata.automaton import Automaton

Sequence = Int[Array, " time"]


def by_composition(automaton: Automaton, inputs: Sequence) -> Sequence:
    """Any automaton in log depth: an input is a map on states, and composing is associative."""
    maps = jnp.asarray(automaton.table.T)[inputs]
    composed = jax.lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, -1), maps)
    return composed[:, automaton.start]


def mod_counter(n: int, inputs: Sequence) -> Sequence:
    """`Cn`."""
    return jnp.cumsum(inputs) % n


def memory_unit(inputs: Sequence) -> Sequence:
    """`flipflop`: look up the latest write. Before the first, position 0 holds a 0."""
    return inputs[jax.lax.cummax(jnp.where(inputs > 0, jnp.arange(len(inputs)), 0))]


def dihedral_cascade(order: int, inputs: Sequence) -> Sequence:
    """`D<order>`: one counter for the direction, which gives another its signs."""
    toggle = mod_counter(2, 1 - inputs)
    return order // 2 * toggle + mod_counter(order // 2, inputs * (1 - 2 * toggle))


def gridworld_boundary(n: int, inputs: Sequence) -> Sequence:
    """`Gridn`: find the shortest suffix in which the unclamped walk spans the whole grid.

    It has touched a wall, and no wall has stopped it since. So its lowest point is state 0.
    """
    # A walk down from the far wall leads to the start, and gives every prefix such a suffix.
    walk = jnp.concatenate([jnp.arange(n - 1, -1, -1), jnp.cumsum(2 * inputs - 1)])
    place = jnp.arange(len(walk))
    seen = jnp.where(place <= place[n:, None], walk, walk[n:, None])
    low, high = (scan(seen, axis=1, reverse=True) for scan in (jax.lax.cummin, jax.lax.cummax))
    start = jnp.where(high - low >= n - 1, place, 0).max(1, keepdims=True)
    return walk[n:] - jnp.take_along_axis(low, start, 1)[:, 0]

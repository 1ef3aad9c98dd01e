"""Documents and questions before they are tokens, and the draws that are particular to them."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from atrpp_jax.tasks.pointers import follow, inverse, ranks, reaches, weighted_index


class Document(NamedTuple):
    """Records from `size` on are padding."""

    size: Int[Array, "*batch"]
    links: Int[Array, "*batch nodes edges"]  # The record that each edge leads to, or -1.
    key: Int[Array, "*batch nodes"]
    type: Int[Array, "*batch nodes"]
    # Of each record's call and of its return, among all of both. Empty without tool calls.
    turns: Int[Array, "*batch nodes events"]


class Questions(NamedTuple):
    """A question has one part, or two. Each asks where a route leads from a referent."""

    referent: Int[Array, "*batch questions parts"]
    route: Int[Array, "*batch questions parts"]  # Its number.


class Instance(NamedTuple):
    """A document and what is asked of it."""

    document: Document
    queries: Questions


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


def draw_parts(
    draws: Float[Array, "questions parts 2"],
    chances: Float[Array, "routes nodes"],
    route_chances: Float[ArrayLike, " routes"],
) -> Questions:
    """Draws each part on its own: a route, and then a referent by the chances on that route."""
    route = weighted_index(jnp.asarray(route_chances), draws[..., 0])
    return Questions(weighted_index(chances[route], draws[..., 1]), route)


def with_second_parts(
    questions: Questions,
    is_same: Bool[Array, " questions"],
    draws: Float[Array, " questions"],
    chances: Float[Array, "routes nodes"],
    reached: Int[Array, "routes nodes"],
    types: Int[Array, " nodes"],
) -> Questions:
    """Draws each second referent again, so that the two types are equal where `is_same` is set.

    The two parts never lead to one record, or comparing their keys would say much of their types.
    """
    first = reached[questions.route[:, 0], questions.referent[:, 0]][:, None]
    second = reached[questions.route[:, 1]]  # [questions, each possible referent]
    has_same_type = follow(types, second.ravel()).reshape(second.shape) == types[first]
    fits = (has_same_type == is_same[:, None]) & (second != first)
    referent = weighted_index(chances[questions.route[:, 1]] * fits, draws)
    return questions._replace(referent=questions.referent.at[:, 1].set(referent))

"""From pointers to a question: ambiguous types, fresh keys, and queries that keep the floor.

Arrays are indexed by a record's place in the document. `draws` are uniform in [0, 1).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from atrpp_jax.tasks.pointers import follow, gather, inverse, namespace, ranks, weighted_index


class Graph(NamedTuple):
    """Who points at whom, and which queries may be asked."""

    size: Int[Array, "*batch"]
    parent: Int[Array, "*batch nodes"]
    held_out_rule: Bool[Array, "*batch nodes"]
    lineage: Int[Array, "*batch routes nodes"]  # Where each route leads from each record.
    askable: Bool[Array, "*batch routes nodes"]  # Referents whose answer is a type.


class Document(NamedTuple):
    """The records in the order in which they are written. Those from `size` on are padding.

    A field is None in the forms of the task that have no use for it.
    """

    size: Int[Array, "*batch"]
    parent: Int[Array, "*batch nodes"]  # Where the first edge leads, or -1.
    key: Int[Array, "*batch nodes"]
    type: Int[Array, "*batch nodes"]
    distractors: Int[Array, "*batch nodes distractors"]
    held_out_rule: Bool[Array, "*batch nodes"] | None = None
    more_parents: Int[Array, "*batch nodes edges-1"] | None = None
    # Of each record's call and of its return, among all of both.
    turns: Int[Array, "*batch nodes 2"] | None = None

    @property
    def links(self) -> Int[Any, "*batch nodes edges"]:
        """The record that each edge leads to, or -1."""
        if self.more_parents is None:
            return self.parent[..., None]
        return namespace(self.parent).concatenate([self.parent[..., None], self.more_parents], -1)

    def with_links(self, links: Int[Array, "nodes edges"]) -> Document:
        """The same records, with other edges."""
        more_parents = links[:, 1:] if links.shape[1] > 1 else None
        return self._replace(parent=links[:, 0], more_parents=more_parents)


class Queries(NamedTuple):
    """What is asked of a document: the type of the record that is `hops` away from `referent`.

    The two parts of a compound question are neighbours here, as two queries.
    """

    referent: Int[Array, "*batch queries"]
    hops: Int[Array, "*batch queries"]
    chances: Float[Array, "*batch queries nodes"] | None = None  # What the referent was drawn from.
    route: Int[Array, "*batch queries"] | None = None  # Its number, if there are several edges.

    @property
    def route_number(self) -> Int[Any, "*batch queries"]:
        """With one edge, that is the hop count."""
        return self.hops if self.route is None else self.route


class Instance(NamedTuple):
    """A document and its queries, before they are tokens. Data sets use these fields' names."""

    tree: Document
    query: Queries


def answering_records(graph: Graph, routes: Any) -> Bool[Any, "*batch nodes"]:
    """The records that can be the answer on every one of these routes."""
    xp = namespace(graph.parent)
    answers = xp.where(graph.askable, graph.lineage, -1)[..., xp.asarray(routes), :]
    records = xp.arange(graph.parent.shape[-1])
    is_answer = answers[..., None] == records  # [*batch, route, referent, record]
    answers_some_referent = is_answer.any(-2)
    return answers_some_referent.all(-2)


def deal_slots(
    draws: Float[Array, " nodes"], graph: Graph, routes: Any, active_types: int
) -> Int[Array, " nodes"]:
    """Each record's slot, which says which of the document's active types it has.

    Slots are dealt round the records like cards, the possible answers first. So types are as
    equally frequent as the size allows, and each can be the answer.
    """
    is_padding = jnp.arange(len(draws)) >= graph.size
    # Draws are below 1, so a shift of 2 moves a record before, or after, all the others.
    turn = ranks(draws - 2 * answering_records(graph, routes) + 2 * is_padding)
    return turn % active_types


def draw_active_types(
    draws: Float[Array, " types+active_types"], active_types: int, one_row: ArrayLike
) -> Int[Array, " active_types"]:
    """The types of one document, in random order.

    With enough types they form a grid, where type t lies in row `t % active_types`. Ordinary
    documents take one type from each row, and `one_row` documents take all from the same row. Pairs
    of distinct types within a row are therefore held out, though every type is trained.
    """
    num_types = len(draws) - active_types
    scores = draws[:num_types]
    rows = ranks(draws[num_types:])
    if not has_type_grid(num_types, active_types):
        return inverse(ranks(scores))[:active_types]
    in_row = jnp.arange(num_types) % active_types == rows[:, None]
    one_from_each = jnp.where(in_row, scores, -1).argmax(-1)
    _, all_from_first = jax.lax.top_k(jnp.where(in_row[0], scores, -1), active_types)
    return jnp.where(one_row, all_from_first, one_from_each)


def has_type_grid(num_types: int, active_types: int) -> bool:
    """Whether there are types enough for `active_types` rows of at least that many."""
    return num_types >= active_types**2


def draw_keys(
    draws: Float[Array, "2 keys"],
    types: Int[Array, " nodes"],
    size: Int[Array, ""],
    active_types: int,
    hint_rate: ArrayLike,
) -> Int[Array, " nodes"]:
    """A distinct key for each record. A hinted record's key equals its type modulo `active_types`.

    Hints change keys only, so the trees, the types and whatever is held out stay as they are.
    """
    num_keys = draws.shape[1]
    keys = jnp.arange(num_keys)
    nodes = jnp.arange(len(types))
    record_row = types % active_types
    key_row = keys % active_types
    wants_hint = (draws[1, : len(types)] < hint_rate) & (nodes < size)

    # The n-th hinted record of a row takes that row's n-th key, while the row has keys left.
    key_rank = ranks(draws[0])
    key_turn = ((key_row == key_row[:, None]) & (key_rank < key_rank[:, None])).sum(-1)
    earlier_in_row = wants_hint & (record_row == record_row[:, None]) & (nodes < nodes[:, None])
    record_turn = earlier_in_row.sum(-1)
    may_take = wants_hint[:, None] & (key_row == record_row[:, None])  # [nodes, keys]
    takes = may_take & (key_turn == record_turn[:, None])
    is_hinted = takes.any(-1)

    # The other records take the keys that are left, in their shuffled order.
    free_keys_first = inverse(ranks(key_rank + num_keys * takes.any(0)))
    free_key = gather(free_keys_first, jnp.cumsum(~is_hinted) - 1)
    return jnp.where(is_hinted, takes.argmax(-1), free_key)


def referent_chances(
    graph: Graph, slots: Int[Array, " nodes"], active_types: int, null_rate: float
) -> Float[Array, "routes nodes"]:
    """The chance of each referent, on each route.

    It amounts to drawing the answer's type uniformly, then an ancestor of that type, then a
    referent below it. Drawing the referent first would favour the types of large subtrees.
    """
    nodes = jnp.arange(len(slots))

    def on_route(answer: Array, askable: Array) -> Array:
        referents_below = (askable & (answer == nodes[:, None])).sum(-1)
        ancestors_of_type = ((referents_below > 0) & (slots == slots[:, None])).sum(-1)
        ways = gather(referents_below * ancestors_of_type, answer) * active_types
        typed_chances = askable / jnp.maximum(ways, 1)
        answers_null = (answer < 0) & (nodes < graph.size)
        null_chances = answers_null / jnp.maximum(answers_null.sum(), 1)
        mixed_chances = (1 - null_rate) * typed_chances + null_rate * null_chances
        return jnp.where(answers_null.any(), mixed_chances, typed_chances)

    return jax.vmap(on_route)(graph.lineage, graph.askable)


def favour_referent_first(
    chances: Float[Array, "routes nodes"], graph: Graph, strength: ArrayLike
) -> Float[Array, "routes nodes"]:
    """Makes referents that follow their ancestor rarer, by a factor of `1 - strength`.

    A Transformer can answer those by a lookup within the document, and often learns nothing else.
    """
    follows = (graph.lineage >= 0) & (graph.lineage < jnp.arange(chances.shape[-1]))
    return chances * (1 - strength * follows)


def draw_queries(
    draws: Float[Array, "2 queries"],
    chances: Float[Array, "routes nodes"],
    route_chances: Float[ArrayLike, " routes"],
) -> tuple[Int[Array, " queries"], Int[Array, " queries"]]:
    """Draws each query's route, and then its referent by the chances on that route."""
    route = weighted_index(jnp.asarray(route_chances), draws[0])
    return route, weighted_index(chances[route], draws[1])


def second_referents(
    draws: Float[Array, " questions"],
    is_same: Bool[Array, " questions"],
    first_answer: Int[Array, " questions"],
    second_route: Int[Array, " questions"],
    graph: Graph,
    chances: Float[Array, "routes nodes"],
    types: Int[Array, " nodes"],
) -> Int[Array, " questions"]:
    """For compound questions, in which the two types must be equal just where `is_same` is set.

    The two parts never lead to one record, or comparing their keys would say much of their types.
    """
    first = first_answer[:, None]
    second = graph.lineage[second_route]  # [questions, each possible referent]
    has_same_type = follow(types, second.ravel()).reshape(second.shape) == types[first]
    fits = (has_same_type == is_same[:, None]) & (second != first)
    return weighted_index(chances[second_route] * fits, draws)

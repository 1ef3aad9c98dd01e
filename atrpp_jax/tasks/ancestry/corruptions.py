"""Minimal edits that leave an instance well-formed and change its answer, though not to NULL.

Each edit has a **rival**: another record, which takes a part in the query. An edit works out where
the query would end with every record as the rival, and draws one of those that change the answer.
An instance may have none. Of a compound question, only the first part may change.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from atrpp_jax.devices import COMPILE_QUICKLY, host_jit
from atrpp_jax.tasks.ancestry.documents import Instance, Queries
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.ancestry.routes import reachable
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import weighted_index

DESCRIPTIONS = {
    "referent_document": "The referent and the rival swap their ID markers",
    "referent_query": "The query names the rival",
    "pointer": "A PAR marker on the path points at the rival",
    "head_type": "The answer's type changes",
}

Records = Int[Array, "parts rivals"]  # Where each part of the question stands, with each rival.


class Shape(NamedTuple):
    """What a task's documents look like, which an edit must preserve."""

    encoding: Encoding
    is_acyclic: bool
    parents_first: bool
    is_nested: bool  # Whether each call stands inside the one that it names.


class Corrupted(NamedTuple):
    """An instance after an edit. It means nothing unless the edit was `possible`."""

    instance: Instance
    possible: Bool[Array, ""]
    # Which lookup first meets the edit: 0 the referent's, j the j-th pointer, hops + 1 the type.
    stage: Int[Array, ""]


def referent_query(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The query names the rival."""
    document, queries = instance
    starts = _referents(instance).at[0].set(jnp.arange(len(document.key)))
    ends = _walk(shape, queries, starts, lambda at, edge: document.links[at, edge])
    candidates = _changes_answer(shape, instance, ends, document.type[ends])
    referent = queries.referent.at[0].set(weighted_index(candidates, draws[0]))
    return Corrupted(
        Instance(document, queries._replace(referent=referent)), candidates.any(), jnp.int32(0)
    )


def referent_document(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The referent and the rival swap their keys, and so the edges that lead to them."""
    document, queries = instance
    rivals, referent, links = jnp.arange(len(document.key)), queries.referent[0], document.links

    def swapped(records: Array, rival: Array) -> Array:
        return jnp.where(records == referent, rival, jnp.where(records == rival, referent, records))

    starts = swapped(_referents(instance), rivals)
    ends = _walk(shape, queries, starts, lambda at, edge: swapped(links[at, edge], rivals))
    candidates = _changes_answer(shape, instance, ends, document.type[ends])
    if shape.is_acyclic:
        reach = reachable(links)
        candidates &= ~reach[referent] & ~reach[:, referent]
    is_child = document.parent == rivals[:, None]  # [parent, child]
    if shape.parents_first:
        first_child = jnp.where(is_child, rivals, len(rivals)).min(-1)
        candidates &= (first_child[referent] > rivals) & (first_child > referent)
    if shape.is_nested:  # No call may be left inside another than the one that it names.
        candidates &= ~is_child.any(-1) & ~is_child[referent].any()

    rival = weighted_index(candidates, draws[0])
    document = document.with_links(swapped(links, rival))
    document = document._replace(key=document.key[swapped(rivals, rival)])
    queries = queries._replace(referent=swapped(queries.referent, rival))
    return Corrupted(Instance(document, queries), candidates.any(), jnp.int32(0))


def pointer(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The edge that a random hop takes leads to the rival."""
    document, queries = instance
    rivals, links, routes = jnp.arange(len(document.key)), document.links, shape.encoding.routes
    route, earlier_hops = queries.route_number[0], (draws[1] * queries.hops[0]).astype(jnp.int32)
    route_so_far = jnp.asarray(routes.after_hops)[route, earlier_hops]
    source = routes.destinations(links)[route_so_far, queries.referent[0]]
    edited_edge = jnp.asarray(routes.edge_of_hop)[route, earlier_hops]

    def step(at: Records, edge: Array) -> Records:
        return jnp.where((at == source) & (edge == edited_edge), rivals, links[at, edge])

    ends = _walk(shape, queries, _referents(instance), step)
    candidates = _changes_answer(shape, instance, ends, document.type[ends]) & (rivals != source)
    candidates &= (links[source] != rivals[:, None]).all(-1)  # A record's edges all differ.
    if shape.is_acyclic:
        candidates &= ~reachable(links)[:, source]
    if shape.parents_first:
        candidates &= rivals < source
    links = links.at[source, edited_edge].set(weighted_index(candidates, draws[0]))
    edited = Instance(document.with_links(links), queries)
    return Corrupted(edited, candidates.any(), earlier_hops + 1)


def head_type(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The answer's record takes the rival's type."""
    document, queries = instance
    ends = shape.encoding.answering_records(instance)[:, None]
    types = jnp.where(ends == ends[0], document.type, document.type[ends])
    candidates = _changes_answer(shape, instance, ends, types)
    new_type = document.type[weighted_index(candidates, draws[0])]
    document = document._replace(type=document.type.at[ends[0, 0]].set(new_type))
    return Corrupted(Instance(document, queries), candidates.any(), queries.hops[0] + 1)


_EDITS = {edit.__name__: edit for edit in (referent_query, referent_document, pointer, head_type)}


@partial(host_jit, static_argnums=(0, 1), options=COMPILE_QUICKLY)
def corrupt(
    shape: Shape, corruption: str, keys: PRNGKeyArray, instances: Instance
) -> tuple[Example, Int[Array, " batch"]]:
    """The corrupted examples, and the stage of each edit. Each instance has one question."""

    def one(key: PRNGKeyArray, instance: Instance) -> tuple[Example, Array]:
        draws = jax.random.uniform(jax.random.split(key, 3)[2], (2,))
        edited, possible, stage = _EDITS[corruption](shape, instance, draws)
        return shape.encoding.encode(edited, jnp.asarray(possible)), stage

    return jax.vmap(one)(keys, instances)


def _referents(instance: Instance) -> Records:
    """Where each part starts, the same with every rival."""
    return jnp.repeat(instance.query.referent[:, None], len(instance.tree.key), 1)


def _walk(
    shape: Shape, queries: Queries, at: Records, step: Callable[[Records, Array], Records]
) -> Records:
    """Follows each part's route. `step` says where an edge leads from each record."""
    edges = jnp.asarray(shape.encoding.routes.edge_of_hop)[queries.route_number]
    for hop in range(shape.encoding.max_hops):
        goes_on = (hop < queries.hops[:, None]) & (at >= 0)
        at = jnp.where(goes_on, step(at, edges[:, hop, None]), at)
    return at


def _changes_answer(
    shape: Shape, instance: Instance, ends: Records, types: Int[Array, "parts rivals"]
) -> Bool[Array, " rivals"]:
    """With which rivals the answer changes, if the parts end at these records, of these types."""
    document, encoding = instance.tree, shape.encoding
    clean_ends = encoding.answering_records(instance)[:, None]
    clean_types = document.type[clean_ends]
    differs = encoding.answer_to(types) != encoding.answer_to(clean_types)
    same_second_part = ((ends == clean_ends) & (types == clean_types))[1:].all(0)
    is_real = jnp.arange(len(document.key)) < document.size
    return is_real & differs & (ends >= 0).all(0) & same_second_part

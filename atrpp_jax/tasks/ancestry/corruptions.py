"""Minimal edits that leave an instance well-formed and change its answer to another type.

Each lists its candidates under a mask of fixed shape and draws one. An instance may have none.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from atrpp_jax.devices import COMPILE_QUICKLY
from atrpp_jax.tasks.ancestry.documents import Instance
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import ancestors, follow, reaches, weighted_index

DESCRIPTIONS = {
    "referent_document": "The referent and the rival swap their ID markers",
    "referent_query": "The query names the rival",
    "pointer": "A PAR marker on the path points at the rival",
    "head_type": "The answer's type changes",
}


class Shape(NamedTuple):
    """What a task's documents look like, which an edit must preserve."""

    encoding: Encoding
    is_tree: bool
    parents_first: bool


class Corrupted(NamedTuple):
    """An instance after an edit. It means nothing unless the edit was `possible`."""

    instance: Instance
    possible: Bool[Array, ""]
    # Which lookup first meets the edit: 0 the referent's, j the j-th pointer, hops + 1 the type.
    stage: Int[Array, ""]


def referent_query(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The query names another node."""
    document, queries = instance
    answers = ancestors(document.parent, shape.encoding.max_hops)[queries.hops[0]]
    candidates = _changes_answer(shape, instance, answers)
    queries = queries._replace(referent=weighted_index(candidates, draws[0])[None])
    return Corrupted(Instance(document, queries), candidates.any(), jnp.int32(0))


def referent_document(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The referent's record and another swap their ID markers, and so their children."""
    document, queries = instance
    records, referent = jnp.arange(len(document.parent)), queries.referent[0]

    def swapped(nodes: Array, other: Array) -> Array:
        return jnp.where(nodes == referent, other, jnp.where(nodes == other, referent, nodes))

    answers = _walk(
        shape, queries.hops[0], records, lambda at: swapped(follow(document.parent, at), records)
    )
    candidates = _changes_answer(shape, instance, answers) & (records != referent)
    if shape.is_tree:
        reach = reaches(document.parent)
        candidates &= ~reach[referent] & ~reach[:, referent]
    if shape.parents_first:
        first_child = jnp.where(document.parent == records[:, None], records, len(records)).min(-1)
        candidates &= (first_child[referent] > records) & (first_child > referent)
    other = weighted_index(candidates, draws[0])
    document = document._replace(
        key=document.key[swapped(records, other)], parent=swapped(document.parent, other)
    )
    queries = queries._replace(referent=other[None])
    return Corrupted(Instance(document, queries), candidates.any(), jnp.int32(0))


def pointer(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The PAR marker at a random hop of the path points elsewhere."""
    document, queries = instance
    records, referent = jnp.arange(len(document.parent)), queries.referent[0]
    earlier_hops = (draws[1] * queries.hops[0]).astype(jnp.int32)
    edited = ancestors(document.parent, shape.encoding.max_hops)[earlier_hops, referent]

    def step(at: Array) -> Array:
        return jnp.where(at == edited, records, follow(document.parent, at))

    answers = _walk(shape, queries.hops[0], jnp.full_like(records, referent), step)
    candidates = _changes_answer(shape, instance, answers) & (records != edited)
    if shape.is_tree:
        candidates &= ~reaches(document.parent)[:, edited]
    if shape.parents_first:
        candidates &= records < edited
    parent = document.parent.at[edited].set(weighted_index(candidates, draws[0]))
    return Corrupted(
        Instance(document._replace(parent=parent), queries), candidates.any(), earlier_hops + 1
    )


def head_type(shape: Shape, instance: Instance, draws: Float[Array, " 2"]) -> Corrupted:
    """The answer's record takes another of the document's types."""
    document, queries = instance
    candidates = _changes_answer(shape, instance, jnp.arange(len(document.parent)))
    donor = weighted_index(candidates, draws[0])
    types = document.type.at[_answer(shape, instance)].set(document.type[donor])
    return Corrupted(
        Instance(document._replace(type=types), queries), candidates.any(), queries.hops[0] + 1
    )


_EDITS = {edit.__name__: edit for edit in (referent_query, referent_document, pointer, head_type)}


@partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILE_QUICKLY)
def corrupt(
    shape: Shape, corruption: str, keys: PRNGKeyArray, instances: Instance
) -> tuple[Example, Int[Array, " batch"]]:
    """The corrupted examples, and the stage of each edit."""

    def one(key: PRNGKeyArray, instance: Instance) -> tuple[Example, Array]:
        draws = jax.random.uniform(jax.random.split(key, 3)[2], (2,))
        edited, possible, stage = _EDITS[corruption](shape, instance, draws)
        return shape.encoding.encode(edited, jnp.asarray(possible)), stage

    return jax.vmap(one)(keys, instances)


def _answer(shape: Shape, instance: Instance) -> Int[Array, ""]:
    document, queries = instance
    return ancestors(document.parent, shape.encoding.max_hops)[queries.hops[0], queries.referent[0]]


def _changes_answer(
    shape: Shape, instance: Instance, answers: Int[Array, " nodes"]
) -> Bool[Array, " nodes"]:
    """Which candidates, one for each record, lead to an answer of another type."""
    document = instance.document
    differs = document.type[answers] != document.type[_answer(shape, instance)]
    return (jnp.arange(len(answers)) < document.size) & (answers >= 0) & differs


def _walk(shape: Shape, hops: Int[Array, ""], at: Array, step: Callable[[Array], Array]) -> Array:
    for taken in range(shape.encoding.max_hops):
        at = jnp.where(taken < hops, step(at), at)
    return at

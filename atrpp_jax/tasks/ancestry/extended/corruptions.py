"""The four edits of ATR++, for its extended forms. Each acts on a question's first part.

An edit is tried with every record as the rival. One is drawn from those that leave the instance
well-formed, and change its answer.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from atrpp_jax.tasks.ancestry.extended import routes
from atrpp_jax.tasks.ancestry.extended.encoding import Encoding
from atrpp_jax.tasks.ancestry.extended.instances import Instance
from atrpp_jax.tasks.examples import Example, select
from atrpp_jax.tasks.pointers import weighted_index


class Site(NamedTuple):
    """What the edits of one instance share."""

    instance: Instance
    reach: Bool[Array, "nodes nodes"]
    is_nested: bool  # Whether the order of the calls must go on agreeing with their edges.
    answer: Int[Array, ""]  # The record at which the first part ends.
    hops: Int[Array, ""]
    # A random hop of that part: how many come before it, the record that it leaves, and its edge.
    earlier_hops: Int[Array, ""]
    source: Int[Array, ""]
    edge: Int[Array, ""]


class Edited(NamedTuple):
    """An instance after an edit."""

    instance: Instance
    is_well_formed: Bool[Array, ""]
    stage: Int[Array, ""]  # How many lookups come before the one that meets the edit.


def referent_query(site: Site, rival: Int[Array, ""]) -> Edited:
    """The query names the rival."""
    document, questions = site.instance
    questions = questions._replace(referent=questions.referent.at[0, 0].set(rival))
    return Edited(Instance(document, questions), jnp.bool_(True), jnp.int32(0))


def referent_document(site: Site, rival: Int[Array, ""]) -> Edited:
    """The referent and the rival swap their keys, and so the edges that lead to them."""
    document, questions = site.instance
    referent = questions.referent[0, 0]

    def swapped(records: Array) -> Array:
        return jnp.where(records == referent, rival, jnp.where(records == rival, referent, records))

    is_well_formed = ~site.reach[referent, rival] & ~site.reach[rival, referent]
    if site.is_nested:  # No call may be left inside another than the one that it names.
        is_well_formed &= (swapped(document.links) == document.links).all()
    key = document.key[swapped(jnp.arange(len(document.key)))]
    document = document._replace(key=key, links=swapped(document.links))
    questions = questions._replace(referent=swapped(questions.referent))
    return Edited(Instance(document, questions), is_well_formed, jnp.int32(0))


def pointer(site: Site, rival: Int[Array, ""]) -> Edited:
    """The edge of a random hop leads to the rival."""
    document, questions = site.instance
    is_new = (document.links[site.source] != rival).all()
    makes_cycle = site.reach[rival, site.source]
    document = document._replace(links=document.links.at[site.source, site.edge].set(rival))
    return Edited(Instance(document, questions), is_new & ~makes_cycle, site.earlier_hops + 1)


def head_type(site: Site, rival: Int[Array, ""]) -> Edited:
    """The answer's record takes the rival's type."""
    document, questions = site.instance
    document = document._replace(type=document.type.at[site.answer].set(document.type[rival]))
    return Edited(Instance(document, questions), jnp.bool_(True), site.hops + 1)


_EDITS = {edit.__name__: edit for edit in (referent_query, referent_document, pointer, head_type)}


@partial(jax.jit, static_argnums=(0, 1, 2))
def corrupt(
    encoding: Encoding, is_nested: bool, corruption: str, keys: PRNGKeyArray, instances: Instance
) -> tuple[Example, Int[Array, " batch"]]:
    """The corrupted examples, and the stage of each edit."""

    def one(key: PRNGKeyArray, instance: Instance) -> tuple[Example, Array]:
        for_rival, for_hop = jax.random.uniform(jax.random.split(key, 3)[2], (2,))
        site = _site(encoding, is_nested, instance, for_hop)
        records = jnp.arange(len(instance.document.key))
        edits = jax.vmap(partial(_EDITS[corruption], site))(records)
        changes = jax.vmap(partial(_changes_first_part, encoding, instance))(edits.instance)
        candidates = edits.is_well_formed & changes & (records < instance.document.size)
        chosen = select(edits, weighted_index(candidates, for_rival))
        return encoding.encode(chosen.instance, candidates.any()), chosen.stage

    return jax.vmap(one)(keys, instances)


def _site(encoding: Encoding, is_nested: bool, instance: Instance, draw: Array) -> Site:
    document, questions = instance
    route, referent = questions.route[0, 0], questions.referent[0, 0]
    hops = jnp.asarray(encoding.hops_of_route)[route]
    earlier_hops = (draw * hops).astype(jnp.int32)

    # For each route and hop: the number of the route so far, and the edge that is taken next.
    so_far, next_edge = np.zeros((2, len(encoding.routes), encoding.max_hops), np.int32)
    for number, edges in enumerate(encoding.routes):
        so_far[number, : len(edges)] = [encoding.routes.index(edges[:n]) for n in range(len(edges))]
        next_edge[number, : len(edges)] = edges
    reached = routes.destinations(document.links, encoding.routes)[:, referent]
    source = reached[jnp.asarray(so_far)[route, earlier_hops]]
    edge = jnp.asarray(next_edge)[route, earlier_hops]
    reach = routes.reachable(document.links)
    return Site(instance, reach, is_nested, reached[route], hops, earlier_hops, source, edge)


def _changes_first_part(encoding: Encoding, clean: Instance, edited: Instance) -> Bool[Array, ""]:
    """Whether the answer changes and is not NULL, while any second part ends as it did."""
    (parts_before,), (before,) = encoding.answers(clean)
    (parts_after,), (after,) = encoding.answers(edited)
    (ends_before,), (ends_after,) = map(encoding.answering_records, (clean, edited))
    same_second = (ends_before == ends_after)[1:].all() & (parts_before == parts_after)[1:].all()
    return (before != after) & (ends_after >= 0).all() & same_second

"""Splits ancestor queries by hop count, NULL, route, direction and distance, each with a floor."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool

from atrpp_jax.tasks.ancestry.documents import Instance
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.ancestry.routes import Routes
from atrpp_jax.tasks.examples import IS_NULL, NON_NULL, Example, Subset, doubling_ranges
from atrpp_jax.tasks.pointers import gather


def ancestry_subsets(
    encoding: Encoding, examples: Example, floor: float, active_types: int, held_out_pairs: bool
) -> Iterator[Subset]:
    """Yields the subsets of a NumPy batch's questions whose accuracies are reported apart.

    It yields none for documents with several questions.
    """
    scored = np.asarray(examples.scored)
    if scored.shape[1] > 1:
        return
    document, queries = examples.hidden
    hops = queries.hops.max(-1, keepdims=True)  # Of a compound question, the higher count.
    is_counted = scored | (encoding.question_parts == 1)
    for count in np.unique(hops[is_counted]):
        members = is_counted & (hops == count)
        yield Subset("hops", str(count), members, floor if count else 1 / active_types)
    for size in np.unique(document.size):
        yield Subset("nodes", str(size), scored & (document.size == size)[:, None], floor)
    if encoding.question != "type":
        return

    is_null = np.asarray(examples.targets) == encoding.token("NULL")
    yield Subset("answer", NON_NULL, scored & ~is_null, 1 / active_types)
    yield Subset("answer", IS_NULL, scored & is_null, 1.0)
    if queries.route is not None:
        for route in np.unique(queries.route[scored]):
            name = encoding[encoding.token("HOP", route)]
            yield Subset("route", name, queries.route == route, floor)
    if queries.chances is not None:
        yield from _by_path(examples.hidden, held_out_pairs)


def _by_path(instances: Instance, held_out_pairs: bool) -> Iterator[Subset]:
    """By where the answer's record lies, and by what is held out on the way."""
    document, queries = instances
    hops = np.asarray(queries.hops)
    rows = np.arange(len(hops))
    records = np.arange(document.parent.shape[-1])
    routes = Routes(edges=1, most_hops=int(hops.max()))
    lineage = routes.destinations(document.links)

    # These are [batch, nodes], with an entry for every referent that might have been drawn.
    answer = lineage[rows, hops[:, 0]]
    has_typed_answer = (answer >= 0) & (hops > 0)
    offset = answer - records

    def subset(group: str, value: str, referents: Bool[np.ndarray, "batch nodes"]) -> Subset:
        """The floor is measured: the best guess from the document, for a query in the subset."""
        chances = np.asarray(queries.chances)[:, 0] * referents
        by_type = np.zeros((len(rows), document.type.max() + 1))
        np.add.at(by_type, (rows[:, None], gather(document.type, answer)), chances)
        best_guess = by_type.max(-1).sum() / max(chances.sum(), 1e-30)
        return Subset(group, value, gather(referents, queries.referent), float(best_guess))

    yield subset("direction", "ancestor first", has_typed_answer & (offset < 0))
    yield subset("direction", "referent first", has_typed_answer & (offset > 0))
    for distances, in_range in doubling_ranges(abs(offset), len(records)):
        yield subset("distance", distances, has_typed_answer & in_range)
    if held_out_pairs:  # There, every edge between distinct types is held out.
        parent_type = gather(document.type, document.parent)
        is_held_out = (document.parent >= 0) & (document.type != parent_type)
        takes_held_out_edge = routes.leave_marked_record(is_held_out, lineage)[rows, hops[:, 0]]
        yield subset("path", "held-out pair", has_typed_answer & takes_held_out_edge)

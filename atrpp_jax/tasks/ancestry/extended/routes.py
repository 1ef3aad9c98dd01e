"""Graphs in which a record has several edges, and the routes through them.

Edge 0 leads to the record's parent in the grammar's tree. A **route** is the edge that each hop
takes. With one edge, a route's number is its hop count.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from jaxtyping import Bool, Float, Int

from atrpp_jax.tasks.pointers import follow, gather, namespace, ranks, weighted_index

Route = tuple[int, ...]


def all_routes(edges: int, most_hops: int) -> tuple[Route, ...]:
    """The shortest first.

    >>> all_routes(2, 2)
    ((), (0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1))
    """
    by_hops = (itertools.product(range(edges), repeat=hops) for hops in range(most_hops + 1))
    return tuple(itertools.chain.from_iterable(by_hops))


def rival_route(route: Route) -> Route:
    """A wrong route of the same length: edge 0 alone, or if that is right, edge 1 alone."""
    return (0 if any(route) else 1,) * len(route)


def destinations(
    links: Int[Any, "*batch nodes edges"], routes: Sequence[Route]
) -> Int[Any, "*batch routes nodes"]:
    """Where each route leads from each record, or -1 if it takes an edge that leads nowhere."""
    xp = namespace(links)
    records = xp.arange(links.shape[-2], dtype=xp.int32)
    reached: dict[Route, Any] = {(): xp.broadcast_to(records, links.shape[:-1])}
    for route in routes[1:]:
        reached[route] = follow(links[..., route[-1]], reached[route[:-1]])
    return xp.stack([reached[route] for route in routes], -2)


def leaves_marked_record(
    marked: Bool[Any, "*batch nodes"],
    reached: Int[Any, "*batch routes nodes"],
    routes: Sequence[Route],
) -> Bool[Any, "*batch routes nodes"]:
    """Whether each route, from each record, takes an edge out of a marked one."""
    xp = namespace(marked)
    does: dict[Route, Any] = {(): xp.zeros_like(marked)}
    for route in routes[1:]:
        last_left = reached[..., routes.index(route[:-1]), :]
        does[route] = does[route[:-1]] | ((last_left >= 0) & gather(marked, last_left))
    return xp.stack([does[route] for route in routes], -2)


def with_more_edges(
    parent: Int[Any, "*batch nodes"],
    size: Int[Any, "*batch"],
    draws: Float[Any, "*batch nodes edges"],
) -> Int[Any, "*batch nodes edges"]:
    """Adds edges to a tree, each to an earlier record that is some record's parent already.

    "Earlier" is an order that puts parents by depth, and the leaves last, so there is no cycle. A
    record's edges all differ, and one with no record left to lead to is -1.
    """
    xp = namespace(parent)
    records = xp.arange(parent.shape[-1])
    is_parent = (parent[..., None, :] == records[:, None]).any(-1)
    # The draws break ties, so that the order says nothing of a record's place in the document.
    turn = ranks(_depths(parent) + len(records) * ~is_parent + draws[..., 0] / 2)
    is_earlier = turn[..., None, :] < turn[..., :, None]  # [*batch, from, to]
    is_real = records < size[..., None]
    allowed = is_earlier & is_parent[..., None, :] & is_real[..., :, None]

    links = [parent]
    for edge in range(1, draws.shape[-1]):
        allowed = allowed & (records != links[-1][..., None])
        links.append(xp.where(allowed.any(-1), weighted_index(allowed, draws[..., edge]), -1))
    return xp.stack(links, -1)


def reachable(links: Int[Any, "nodes edges"]) -> Bool[Any, "nodes nodes"]:
    """A matrix whose entry `[i, j]` says whether j is i, or some route leads from i to j."""
    xp = namespace(links)
    records = xp.arange(len(links))
    reach = (links[:, :, None] == records).any(1) | xp.eye(len(links), dtype=bool)
    for _ in range(len(links).bit_length()):  # Each round doubles the longest route.
        reach = reach @ reach
    return reach


def _depths(parent: Int[Any, "*batch nodes"]) -> Int[Any, "*batch nodes"]:
    xp = namespace(parent)
    depth = (parent >= 0).astype(xp.int32)
    for _ in range(parent.shape[-1].bit_length()):  # Each round doubles the length of a jump.
        depth = depth + xp.where(parent >= 0, gather(depth, parent), 0)
        parent = follow(parent, parent)
    return depth

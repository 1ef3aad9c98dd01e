"""Graphs in which a record has one edge or several, and the routes through them.

Edge 0 leads to the record's parent, so a tree is a graph with one edge. A **route** is the edge
that each hop takes. Routes are numbered from the shortest up, so with one edge a route's number is
its hop count.
"""

from __future__ import annotations

import dataclasses
import itertools
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from atrpp_jax.tasks.pointers import follow, gather, namespace, ranks, reaches, weighted_index

Route = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Routes:
    """All of up to `most_hops` hops.

    >>> Routes(edges=2, most_hops=2).all
    ((), (0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1))
    """

    edges: int
    most_hops: int

    @cached_property
    def all(self) -> tuple[Route, ...]:
        """In the order of their numbers."""
        lengths = range(self.most_hops + 1)
        by_hops = (itertools.product(range(self.edges), repeat=hops) for hops in lengths)
        return tuple(itertools.chain.from_iterable(by_hops))

    @cached_property
    def hops(self) -> Int[np.ndarray, " routes"]:
        """How long each is."""
        return np.array(list(map(len, self.all)), np.int32)

    @cached_property
    def edge_of_hop(self) -> Int[np.ndarray, "routes most_hops"]:
        """The edge that each hop of each route takes, and 0 after its end."""
        return np.array([route + (0,) * (self.most_hops - len(route)) for route in self.all])

    @cached_property
    def after_hops(self) -> Int[np.ndarray, "routes most_hops+1"]:
        """The number of the part of each route that has been taken after 0, 1, 2, ... hops."""
        lengths = range(self.most_hops + 1)
        return np.array([[self.all.index(route[:hops]) for hops in lengths] for route in self.all])

    @cached_property
    def along_edge(self) -> Int[np.ndarray, "edges routes"]:
        """The number of the route that is as long as each, and takes that edge at every hop."""
        edges = range(self.edges)
        return np.array([[self.all.index((edge,) * hops) for hops in self.hops] for edge in edges])

    @cached_property
    def rivals(self) -> Int[np.ndarray, " routes"]:
        """A wrong route of the same length: edge 0 alone, or if that is right, edge 1 alone."""
        return np.where(list(map(any, self.all)), self.along_edge[0], self.along_edge[1])

    def destinations(
        self, links: Int[Any, "*batch nodes edges"]
    ) -> Int[Any, "*batch routes nodes"]:
        """Where each route leads from each record, or -1 if it takes an edge that leads nowhere."""
        xp = namespace(links)
        records = xp.arange(links.shape[-2], dtype=xp.int32)
        by_edge = [links[..., edge] for edge in range(self.edges)]
        reached: dict[Route, Any] = {(): xp.broadcast_to(records, links.shape[:-1])}
        for route in self.all[1:]:
            reached[route] = follow(by_edge[route[-1]], reached[route[:-1]])
        return xp.stack(list(reached.values()), -2)

    def leave_marked_record(
        self, marked: Bool[Any, "*batch nodes"], reached: Int[Any, "*batch routes nodes"]
    ) -> Bool[Any, "*batch routes nodes"]:
        """Whether each route, from each record, takes an edge out of a marked one."""
        xp = namespace(marked)
        marked_on_every_route = xp.broadcast_to(marked[..., None, :], reached.shape)
        ends_at_marked = (reached >= 0) & gather(marked_on_every_route, reached)
        does: dict[Route, Any] = {(): xp.zeros_like(marked)}
        for route in self.all[1:]:
            does[route] = does[route[:-1]] | ends_at_marked[..., self.all.index(route[:-1]), :]
        return xp.stack(list(does.values()), -2)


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
    if links.shape[1] == 1:  # This needs no products of matrices.
        return reaches(links[:, 0])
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

"""Treecall's own grammar, in which each yield has one parse.

Each terminal belongs to one level of the tree and has a fixed number of children, so the tokens
determine the answer.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.tasks.pointers import follow, gather, inverse, ranks, weighted_index
from atrpp_jax.tasks.recall.parses import Parse, askable, rightmost

_MAX_NODES = 512


class LevelTrees:
    """Draws trees, and lists their edits. It has `terminals` in all, and trees of up to `size`."""

    def __init__(self, depth: int, children: int, per_level: int, head: str, seed: int) -> None:
        self.size = (children ** (depth + 1) - 1) // (children - 1)
        if self.size > _MAX_NODES:
            problem = f"a tree could have {self.size} nodes, past the limit of {_MAX_NODES}"
            raise bad_value("task.depth", depth, f"{problem}; use less")
        self._depth, self._children, self._per_level, self._head = depth, children, per_level, head
        self.terminals = (depth + 1) * per_level
        self.level, kind = np.divmod(np.arange(self.terminals), per_level)
        self.arity = np.where(self.level < depth, 1 + kind % children, 0)
        self.arity[:per_level] = np.maximum(self.arity[:per_level], 2)
        chances = np.random.RandomState(seed).dirichlet([2.0] * per_level, (len(kind), children))
        self._chances = chances.astype(np.float32)

    def draw(self, key: PRNGKeyArray, queries: int) -> tuple[Parse, Float[Array, " queries"]]:
        """A tree, and a uniform draw for each query.

        It fills a complete tree level by level, and then drops the children that no rule made.
        """
        children = self._children
        draws, slots = jax.random.uniform(key, (self.size + queries,)), np.arange(children)
        levels, start = [(draws[:1] * self._per_level).astype(jnp.int32)], 1
        for level in range(1, self._depth + 1):
            above, mine = levels[-1], draws[start : start + children**level].reshape(-1, children)
            kind = weighted_index(jnp.asarray(self._chances)[above], mine)
            exists = (above >= 0)[:, None] & (slots < jnp.asarray(self.arity)[above][:, None])
            levels.append(jnp.where(exists, level * self._per_level + kind, -1).ravel())
            start += children**level
        terminal = jnp.concatenate(levels)
        place = ranks(np.argsort(self._reading_order(0)) + self.size * (terminal < 0))
        node = inverse(place)
        parent = jnp.where(terminal[node] < 0, -1, follow(place, (node - 1) // children))
        return Parse(terminal[node], parent, jnp.zeros(0)), draws[self.size :]

    def query_weights(self, parse: Parse) -> Any:
        """In proportion to the chance that each place of the document is the one asked about."""
        return askable(parse)

    def candidate_edits(
        self, parse: Parse, corruption: str, random: np.random.RandomState
    ) -> list[tuple[Parse, Any]]:
        """Edited parses, each with the rows in which that edit is allowed."""
        referent = rightmost(parse.terminal, parse.asked)
        answer = gather(parse.parent, referent)
        choices = range(self._per_level if corruption == "value" else self.size)
        return [self._edited(parse, corruption, referent, answer, choice) for choice in choices]

    def _edited(
        self, parse: Parse, corruption: str, referent: Any, answer: Any, choice: int
    ) -> tuple[Parse, Any]:
        """The edit, and whether it keeps the tree's shape and a parent for the query."""
        terminal, place = parse.terminal, np.arange(self.size)
        if corruption == "referent_query":
            asked = np.maximum(terminal[:, [choice]], 0)
            return parse._replace(asked=asked), askable(parse)[:, choice]
        if corruption == "value":
            old = gather(terminal, answer)
            new = old - old % self._per_level + choice
            edited = np.where(place == answer, new, terminal)
        else:
            old, new = parse.asked, terminal[:, [choice]]
            edited = np.select([place == referent, place == choice], [new, old], terminal)
        alike = (
            (new >= 0) & (self.level[new] == self.level[old]) & (self.arity[new] == self.arity[old])
        )
        if corruption == "referent_document":
            alike &= rightmost(edited, old) == choice
        return parse._replace(terminal=edited), alike[:, 0]

    def _reading_order(self, node: int) -> list[int]:
        first = node * self._children + 1
        children = range(first, min(first + self._children, self.size))
        below = [lower for child in children for lower in self._reading_order(child)]
        return [*below, node] if self._head == "right" else [node, *below]

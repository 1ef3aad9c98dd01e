"""A Transformer that retrieves directly: it never writes to the document.

The query finds the position of its key, and reads the parent one place on or the type at the end of
the record. That takes two layers for each hop, two for the type, and one to learn the hop count.
Whatever has nothing to do attends to position 0, whose value is zero in every layer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from atrpp_jax.circuits.blueprint import Channels, Circuit, Language, Link
from atrpp_jax.circuits.records import Records, check_task, kept_layers
from atrpp_jax.models.config import CircuitConfig

_MARGIN = 64.0


def position_lookup(language: Language, config: CircuitConfig) -> Circuit:
    """A Transformer that takes each hop by finding a key's position, and reading next to it."""
    check_task(language, "position_lookup", unfused=True)
    most_hops = kept_layers(max(language.hop_counts), config)
    plan = _Places(language, lambda hops: [hops > step for step in range(most_hops)])
    later_keys = [plan.take(len(plan.current)) for _ in range(most_hops)]

    blocks = []
    if not plan.fused_queries:  # The query's ID takes the hop count from the token before it.
        flags = [(plan.announced, plan.steps, 1.0), (plan.is_hop, plan.is_query, 1.0)]
        blocks.append(plan.attention(plan.pointing(plan.place, -1), flags))
    blocks.append(plan.finding(plan.current))
    for step, next_key in zip(plan.steps, later_keys, strict=True):
        copies: list[Link] = [
            (plan.parent, next_key, 1.0),
            # NULL outweighs whatever type the layers above go on to read.
            (plan.parent[-1], plan.answer_null, 2.0),
            (plan.before, plan.found, -1),  # Clears the position, for the next search.
        ]
        blocks.append(plan.reading(1, step, copies))
        blocks.append(plan.finding(next_key))
    copy_type = [(plan.type, plan.answer_type, 1.0)]
    blocks.append(plan.reading(plan.record_width - 1, plan.is_query, copy_type))
    embedding = {"table": plan.embed(plan.current), "positions": plan.positions()}
    return plan.finish(embedding, blocks, positions="learned")


class _Places(Records):
    """Adds channels for positions.

    A position is coded by its angles at frequencies pi / 2^i, less the code of position 0.
    """

    def __init__(self, language: Language, step_flags: Callable[[int], list[bool]]) -> None:
        super().__init__(language, step_flags)
        self.frequencies = np.pi / 2.0 ** np.arange(language.length.bit_length() + 1)
        code_size = 2 * len(self.frequencies)
        self.place = self.take(code_size)  # The token's own position.
        self.before = self.take(code_size)  # The position before that.
        self.found = self.take(code_size)  # At the query, where its key was found.
        self.is_first = self.take(1)

    def positions(self) -> np.ndarray:
        """The table of position embeddings."""
        positions = np.arange(self.language.length)
        table = np.zeros((len(positions), self.width), np.float32)
        table[:, self.place] = self._code(positions)
        table[1:, self.before] = self._code(positions[:-1])
        table[0, self.is_first] = 1
        return table

    def finding(self, key: Channels) -> dict[str, Any]:
        """A block that writes to `found` the position of the ID token that has the query's key."""
        scores: list[Link] = [
            (key, self.current, 2 * _MARGIN),
            (self.one, self.is_query, -4 * _MARGIN),
            (self.one, self.is_first, 5 * _MARGIN),
            (self.is_query, self.is_first, -4 * _MARGIN),
        ]
        return self.attention(scores, [(self.place, self.found, 1.0)])

    def reading(self, offset: int, flag: Any, copies: list[Link]) -> dict[str, Any]:
        """A block that copies from `offset` places after `found`, where the `flag` is set."""
        idle = 2 * len(self.place) * _MARGIN
        scores = [(self.one, self.is_first, idle), (flag, self.is_first, -idle)]
        return self.attention([*self.pointing(self.found, offset), *scores], copies)

    def pointing(self, code: Channels, offset: int) -> list[Link]:
        """Scores that peak `offset` places after the coded position, by a rotation of the code."""
        cos = _MARGIN * np.cos(offset * self.frequencies)
        sin = _MARGIN * np.sin(offset * self.frequencies)
        from_cos, from_sin = np.split(code, 2)
        to_cos, to_sin = np.split(self.place, 2)
        links: list[Any] = [(from_sin, to_cos, -sin), (from_sin, to_sin, cos)]
        for source in (from_cos, self.one):  # The code holds cos - 1, so add the 1 back.
            links += [(source, to_cos, cos), (source, to_sin, sin)]
        return links

    def _code(self, positions: np.ndarray) -> np.ndarray:
        angles = np.outer(positions, self.frequencies)
        return np.concatenate([np.cos(angles) - 1, np.sin(angles)], -1)

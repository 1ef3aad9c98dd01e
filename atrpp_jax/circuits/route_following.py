"""Pointer jumping for the extended forms of ATR++: several edges, tool calls, compound questions.

The first layer writes each record's key onto its other tokens, which makes each a row of a table.
Each part of a question then looks up one row for each hop, and one more for the type. ALiBi
supplies the only position signal, and a token that matches nothing attends to itself.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from atrpp_jax.circuits.blueprint import Blueprint, Circuit, Language, Link
from atrpp_jax.circuits.records import SLOPE, kept_layers
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.tasks.ancestry.encoding import Encoding


def route_following(language: Language, config: CircuitConfig, encoding: Encoding) -> Circuit:
    """A one-head Transformer: a layer for each hop plus two, or plus four for two parts."""
    plan = _Table(language, encoding)
    hops = range(kept_layers(encoding.max_hops, config))
    blocks = [plan.binding(), *map(plan.hop, hops), plan.reading()]
    if encoding.question != "type":
        blocks += [
            plan.passing_on(),
            plan.pairing() if encoding.question == "pair" else plan.comparing(),
        ]
    return plan.finish({"table": plan.embed()}, blocks, positions="alibi", alibi_slope=SLOPE)


class _Table(Blueprint):
    """Keys and types are one-hot. The last key is ROOT."""

    def __init__(self, language: Language, encoding: Encoding) -> None:
        super().__init__(language)
        self.encoding = encoding
        self.match = SLOPE * (language.length + 1)  # Outweighs any distance.
        keys, types = encoding.num_keys + 1, encoding.num_types
        steps = encoding.max_hops, encoding.edges

        self.name = self.take(keys)  # The key that an ID, CALL or RET gives. A query moves it on.
        self.owner = self.take(keys)  # The key of the record that a token belongs to.
        self.target = self.take(keys)  # The key that an edge leads to.
        self.type = self.take(types)
        self.edge = self.take(encoding.edges)  # Which of its record's edges a token gives.
        self.announced = self.take(math.prod(steps)).reshape(
            steps
        )  # Each hop's edge, at HOP or VIA.
        self.steps = self.take(math.prod(steps)).reshape(steps)  # The same, at the query's ID.
        self.is_name, self.is_type, self.is_route, self.is_query, self.is_last = self.take(5)
        # What a part has found, and what the part before a token found.
        is_compound = encoding.question != "type"
        self.found = self.take(types) if is_compound else self.answer[:types]
        self.earlier = self.take(types * is_compound)

    def embed(self) -> Float[np.ndarray, "tokens width"]:
        """The embedding table, which writes each token's fields into their channels."""
        table, encoding = self.embeddings(), self.encoding

        def write(family: str, flag: Any, values: Any = None) -> None:
            tokens = encoding.members(family)
            table[tokens, flag] = 1
            if values is not None:
                table[tokens, values[: len(tokens)]] = 1

        for family in {"ID", "CALL", "RET"} & encoding.families.keys():
            write(family, self.is_name, self.name)
        for family, edge in zip(encoding.link_fields, self.edge, strict=True):
            write(family, edge, self.target)
        write("T", self.is_type, self.type)
        write("HOP", self.is_route)
        for number, route in enumerate(encoding.routes.all):
            for hop, edge in enumerate(route):
                table[encoding.token("HOP", number), self.announced[hop, edge]] = 1
        if encoding.question != "type":
            write("QUESTION", self.is_last)
        return table

    def binding(self) -> dict[str, Any]:
        """An edge or a type attends to the latest key, and a query's ID to its route."""
        scores: list[Link] = [
            (self.edge, self.is_name, self.match),
            (self.is_type, self.is_name, self.match),
            (self.is_name, self.is_route, self.match),
        ]
        copies: list[Link] = [
            (self.name, self.owner, 1.0),
            (self.announced, self.steps, 1.0),
            (self.is_route, self.is_query, 1.0),
        ]
        return self.attention(scores, copies)

    def hop(self, number: int) -> dict[str, Any]:
        """The query takes the key at the end of this hop's edge, and erases the one that it had."""
        scores = self._row_of_its_key((self.steps[number], self.edge))
        return self.attention(
            scores, [(self.target, self.name, 1.0), (self.owner, self.name, -1.0)]
        )

    def reading(self) -> dict[str, Any]:
        """ROOT owns no row, so there the query attends to itself and answers NULL."""
        copies: list[Link] = [(self.type, self.found, 1.0)]
        if self.encoding.question == "type":
            copies.append((self.is_query, self.answer[-1], 1.0))
        return self.attention(self._row_of_its_key((self.one, self.is_type)), copies)

    def passing_on(self) -> dict[str, Any]:
        """The token after each part takes what that part found."""
        scores = [(flag, self.is_name, self.match) for flag in (self.is_route, self.is_last)]
        copies: list[Link] = [(self.found, self.earlier, 1.0)]
        if self.encoding.question == "pair":
            copies.append((self.found, self._pair_answers, 1.0))  # Every pair that ends with it.
        return self.attention(scores, copies)

    def pairing(self) -> dict[str, Any]:
        """Adds to each pair that starts with the type at the second part's route token."""
        scores = [(self.is_last, self.is_route, self.match)]
        return self.attention(scores, [(self.earlier[:, None], self._pair_answers, 1.0)])

    def comparing(self) -> dict[str, Any]:
        """The last token attends two tokens back if both hold one type, and otherwise to itself.

        In units of ALiBi's slope it scores 2 for itself, and 2 + 3 - 2 or else 3 - 2 for the other.
        """
        scores = [(self.earlier, self.earlier, 2 * SLOPE), (self.is_last, self.is_route, 3 * SLOPE)]
        different, same = self.answer[-2:]
        return self.attention(scores, [(self.is_route, same, 1.0), (self.is_last, different, 1.0)])

    @property
    def _pair_answers(self) -> np.ndarray:
        """Their channels, by the first type and the second."""
        types = self.encoding.num_types
        return self.answer[-(types**2) :].reshape(types, types)

    def _row_of_its_key(self, kind: tuple[Any, Any]) -> list[Link]:
        """Scores that are positive only for a row that has both the key and this kind."""
        return [
            (self.name, self.owner, 2 * self.match),
            (*kind, 2 * self.match),
            (self.one, self.owner, -3 * self.match),
        ]

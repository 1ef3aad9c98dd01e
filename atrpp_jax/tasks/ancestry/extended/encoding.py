"""The vocabulary of the extended forms, and the token sequence of an instance.

a record with two edges    ID:7 PAR:3 PAR2:9 T:5
a call and its return      CALL:7 IN:3 ... RET:7 T:5
a query along a route      VIA:2-1 ID:7
two ancestors at once      HOP:1 ID:7 HOP:2 ID:4 BOTH     answer: T:5&T:1
are their types equal?     HOP:1 ID:7 HOP:2 ID:4 EQUAL    answer: SAME or DIFFERENT
"""

from __future__ import annotations

import dataclasses
import itertools
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from atrpp_jax.tasks.ancestry.extended.instances import Document, Instance
from atrpp_jax.tasks.ancestry.extended.routes import Route, all_routes, destinations
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import follow, namespace

_LAST_TOKEN = {"pair": "BOTH", "equal": "EQUAL"}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Turns instances into tokens. Each family has a range of ids, and answers come first."""

    num_types: int
    num_keys: int
    max_hops: int
    edges: int
    question: str
    tool_calls: bool

    @cached_property
    def routes(self) -> tuple[Route, ...]:
        """Every route that a query can name."""
        return all_routes(self.edges, self.max_hops)

    @cached_property
    def hops_of_route(self) -> Int[np.ndarray, " routes"]:
        """How long each is."""
        return np.array(list(map(len, self.routes)))

    @property
    def question_parts(self) -> int:
        """How many ancestors a question is about."""
        return 1 if self.question == "type" else 2

    @property
    def link_fields(self) -> tuple[str, ...]:
        """The family of each edge's token."""
        first = "IN" if self.tool_calls else "PAR"
        return (first, *(f"{first}{edge}" for edge in range(2, self.edges + 1)))

    @property
    def record_fields(self) -> tuple[str, ...]:
        """The family of each token of a record. The last two of a call's come with its return."""
        if self.tool_calls:
            return ("CALL", *self.link_fields, "RET", "T")
        return ("ID", *self.link_fields, "T")

    @property
    def query_fields(self) -> tuple[str, ...]:
        """A name for each token of a question."""
        route = "VIA" if self.edges > 1 else "HOP"
        if self.question == "type":
            return (route, "ID")
        return (route, "ID", f"second {route}", "second ID", _LAST_TOKEN[self.question])

    def length(self, nodes: Any, questions: int) -> Any:
        """The number of tokens in a row: that many records, EOS, and that many questions."""
        return nodes * len(self.record_fields) + 1 + questions * len(self.query_fields)

    @cached_property
    def families(self) -> dict[str, dict[str, tuple[str, ...]]]:
        """By family, each token's name, with the parts whose embeddings add up to its own."""
        types, keys = range(self.num_types), range(self.num_keys)
        families: dict[str, dict[str, tuple[str, ...]]] = {
            "T": {f"T:{kind}": (f"type {kind}", "T") for kind in types},
            "NULL": {"NULL": ("NULL",)},
        }
        if self.question != "type":
            pairs = [f"T:{first}&T:{second}" for first in types for second in types]
            answers = pairs if self.question == "pair" else ["DIFFERENT", "SAME"]
            families["compound answer"] = dict.fromkeys(answers, ("never read",))
            families["question"] = {self.query_fields[-1]: ("question",)}
        families |= {name: {name: (name,)} for name in ("PAD", "EOS")}
        families["route"] = dict(map(self._route_token, self.routes))
        for family in dict.fromkeys(("ID", *self.record_fields[:-1])):
            families[family] = {f"{family}:{key}": (f"key {key}", family) for key in keys}
            if family in self.link_fields:
                families[family][f"{family}:ROOT"] = ("root", family)
        return families

    @cached_property
    def names(self) -> list[str]:
        """Of all the tokens."""
        return [name for family in self.families.values() for name in family]

    @property
    def num_answers(self) -> int:
        """The types and NULL, and then any answers to compound questions."""
        return self.token("PAD" if self.question == "type" else "question")

    def name(self, token: int) -> str:
        """The token as text."""
        return self.names[token]

    def token(self, family: str, number: Any = 0) -> Any:
        """The id of a family's token. The number may be an array."""
        earlier = itertools.takewhile(lambda name: name != family, self.families)
        return sum(len(self.families[name]) for name in earlier) + number

    @cached_property
    def parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """For each token, the numbers of its parts, padded with -1."""
        by_token = [parts for family in self.families.values() for parts in family.values()]
        numbers = {part: n for n, part in enumerate(dict.fromkeys(itertools.chain(*by_token)))}
        table = np.full((len(by_token), max(map(len, by_token))), -1, np.int32)
        for row, parts in zip(table, by_token, strict=True):
            row[: len(parts)] = [numbers[part] for part in parts]
        return table

    def answering_records(self, instance: Instance) -> Int[Array, "questions parts"]:
        """Where each part's route ends, or -1."""
        document, questions = instance
        return destinations(document.links, self.routes)[questions.route, questions.referent]

    def answers(self, instance: Instance) -> tuple[Int[Array, "questions parts"], Array]:
        """The token that answers each part, and the one that answers each question."""
        records = self.answering_records(instance)
        of_parts = jnp.where(records < 0, self.token("NULL"), instance.document.type[records])
        if self.question == "type":
            return of_parts, of_parts[:, 0]
        first, second = of_parts.T
        number = first * self.num_types + second if self.question == "pair" else first == second
        return of_parts, self.token("compound answer", number.astype(jnp.int32))

    def places(self, document: Document) -> Int[Any, "*batch nodes fields"]:
        """The position of each token of each record. Those of padding lie past the document."""
        xp, fields = namespace(document.key), len(self.record_fields)
        if not self.tool_calls:
            in_order = xp.arange(document.key.shape[-1] * fields).reshape(-1, fields)
            return xp.broadcast_to(in_order, (*document.key.shape, fields))
        widths = np.array([fields - 2, 2])  # Of a call, and of a return.
        is_earlier = document.turns[..., None, None, :, :] < document.turns[..., None, None]
        starts = (is_earlier * widths).sum((-2, -1))
        call, answer = (starts[..., [event]] + np.arange(widths[event]) for event in (0, 1))
        return xp.concatenate([call, answer], -1)

    def encode(
        self, instance: Instance, valid: Bool[Array, ""], teach_parts: ArrayLike | None = None
    ) -> Example:
        """One instance as a row of tokens, with an answer at the end of each question.

        Given `teach_parts`, a compound question's two parts have answers too, and that flag says
        whether they count towards the loss. They never count towards accuracy.
        """
        document, questions = instance
        count, width = len(questions.route), len(self.query_fields)
        tail = jnp.append(self.token("EOS"), self._question_tokens(instance))
        position = jnp.arange(self.length(len(document.key), count))
        records = jnp.zeros_like(position).at[self.places(document)].set(self._records(document))
        document_end = document.size * len(self.record_fields)
        tokens = jnp.where(position < document_end, records, follow(tail, position - document_end))
        length = self.length(document.size, count)

        of_parts, targets = self.answers(instance)
        targets = targets[:, None]
        positions = (document_end + width * jnp.arange(1, count + 1))[:, None]
        scored = (questions.route > 0).all(-1, keepdims=True)
        supervised = jnp.ones_like(scored)
        if teach_parts is not None and self.question != "type":
            targets = jnp.hstack([of_parts, targets])
            positions = positions + np.array([-3, -1, 0])  # Each part's ID, and the last token.
            scored = scored & np.array([False, False, True])
            supervised = supervised & jnp.array([teach_parts, teach_parts, True])
        return Example(
            tokens=jnp.where(position < length, tokens, self.token("PAD")),
            length=length,
            positions=positions.ravel(),
            targets=targets.ravel(),
            supervised=supervised.ravel(),
            scored=scored.ravel(),
            valid=valid,
            hidden=instance,
        )

    def _route_token(self, route: Route) -> tuple[str, tuple[str, ...]]:
        if self.edges == 1 or not route:
            return f"HOP:{len(route)}", (f"{len(route)} hops", "HOP")
        steps = tuple(f"edge {edge} at hop {hop}" for hop, edge in enumerate(route))
        return "VIA:" + "-".join(str(edge + 1) for edge in route), (*steps, "HOP")

    def _records(self, document: Document) -> Int[Array, "nodes fields"]:
        linked = jnp.where(document.links < 0, self.num_keys, document.key[document.links])
        numbers = {"T": document.type, **dict(zip(self.link_fields, linked.T, strict=True))}
        fields = [self.token(name, numbers.get(name, document.key)) for name in self.record_fields]
        return jnp.stack(fields, -1)

    def _question_tokens(self, instance: Instance) -> Int[Array, "questions fields"]:
        document, questions = instance
        route, key = questions.route, document.key[questions.referent]
        by_part = jnp.stack([self.token("route", route), self.token("ID", key)], -1)
        tokens = by_part.reshape(len(route), -1)
        if self.question == "type":
            return tokens
        return jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=self.token("question"))

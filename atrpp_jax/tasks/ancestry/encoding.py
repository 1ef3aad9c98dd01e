"""The vocabulary of records and queries, and the token sequence of an instance.

a record, and a query      ID:7 PAR:3 T:5 ... EOS HOP:1 ID:7
a record with two edges    ID:7 PAR:3 PAR2:9 T:5
a query along a route      VIA:2-1 ID:7
a call and its return      CALL:7 IN:3 ... RET:7 T:5
two ancestors at once      HOP:1 ID:7 HOP:2 ID:4 BOTH     answer: T:5&T:1
are their types equal?     HOP:1 ID:7 HOP:2 ID:4 EQUAL    answer: SAME or DIFFERENT
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from atrpp_jax.tasks.ancestry.documents import Document, Instance
from atrpp_jax.tasks.ancestry.routes import Routes
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import follow, namespace

# The families whose tokens stand for several plain ones, and those plain families.
_FUSED_FIELDS = {"QUERY": ("HOP", "ID"), "RECORD": ("ID", "PAR", "T")}
_LAST_TOKEN = {"pair": "BOTH", "equal": "EQUAL"}


@dataclasses.dataclass(frozen=True)
class Encoding(Sequence[str]):
    """Turns instances into tokens. As a sequence, it has the name of each token.

    A family is a kind of token, such as `ID`, which has one token for each key. Token ids run
    through the families in order. Answers come first, as `Tokens` requires.
    """

    num_types: int
    num_keys: int
    max_hops: int
    fused_records: bool = False
    fused_queries: bool = False
    distractors: int = 0
    edges: int = 1
    question: str = "type"
    tool_calls: bool = False

    # The form of a row.

    @cached_property
    def routes(self) -> Routes:
        """Those that a query can name. With one edge, these are the hop counts."""
        return Routes(self.edges, self.max_hops)

    @property
    def is_extended(self) -> bool:
        """Whether it has compound questions, several edges or tool calls."""
        return self.question != "type" or self.edges > 1 or self.tool_calls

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
        noise = ("X",) * self.distractors
        return (*noise, "RECORD") if self.fused_records else ("ID", *self.link_fields, *noise, "T")

    @property
    def query_fields(self) -> tuple[str, ...]:
        """A name for each token of a question."""
        if self.fused_queries:
            return ("QUERY",)
        route = "VIA" if self.edges > 1 else "HOP"
        if self.question == "type":
            return (route, "ID")
        return (route, "ID", f"second {route}", "second ID", _LAST_TOKEN[self.question])

    def length(self, nodes: Any, questions: int) -> Any:
        """The number of tokens in a row: that many records, EOS, and that many questions."""
        return nodes * len(self.record_fields) + 1 + questions * len(self.query_fields)

    # The vocabulary.

    @cached_property
    def families(self) -> dict[str, tuple[int, ...]]:
        """How many values each argument of a family takes. An edge's last value is ROOT."""
        keys, types, routes = self.num_keys, self.num_types, len(self.routes.all)
        families: dict[str, tuple[int, ...]] = {"T": (types,), "NULL": ()}
        if self.question != "type":
            families["ANSWER"] = (types, types) if self.question == "pair" else (2,)
            families["QUESTION"] = ()
        families |= {"PAD": (), "EOS": (), "HOP": (routes,)}
        for family in self._key_families:
            families[family] = (keys + 1,) if family in self.link_fields else (keys,)
        if self.distractors:
            families["X"] = (keys,)
        if self.fused_queries:
            families["QUERY"] = (routes, keys)
        if self.fused_records:
            families["RECORD"] = (keys, keys + 1, types)
        return families

    @property
    def num_answers(self) -> int:
        """The types and NULL, and then any answers to compound questions."""
        return self.token("PAD" if self.question == "type" else "QUESTION")

    def token(self, family: str, *arguments: Any) -> Any:
        """The id of a family's token, as in `token("ID", 7)`. The arguments may be arrays."""
        offset = 0
        for argument, size in zip(arguments, self.families[family], strict=True):
            offset = offset * size + argument
        return self._starts[family] + offset

    def members(self, family: str) -> Int[np.ndarray, " tokens"]:
        """The ids of all the family's tokens."""
        return self._starts[family] + np.arange(math.prod(self.families[family]))

    def __len__(self) -> int:
        return sum(math.prod(shape) for shape in self.families.values())

    def __getitem__(self, token: Any) -> Any:
        """The token as text, such as `EOS`, `PAR:ROOT` or `HOP:2+ID:7`."""
        family = [family for family, start in self._starts.items() if start <= token][-1]
        if token - self._starts[family] >= math.prod(self.families[family]):
            raise IndexError(token)
        arguments = np.unravel_index(token - self._starts[family], self.families[family])
        if family == "QUESTION":
            return _LAST_TOKEN[self.question]
        if family == "ANSWER" and self.question == "equal":
            return ("DIFFERENT", "SAME")[arguments[0]]
        if family == "ANSWER":
            return "T:{}&T:{}".format(*arguments)
        if not arguments:
            return family
        return "+".join(map(self._field_name, _FUSED_FIELDS.get(family, (family,)), arguments))

    @cached_property
    def parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """For each token, the parts whose embeddings add up to its own. -1 stands for none.

        `ID:7` and `PAR:7` share the part for key 7, and each adds a part for its role. In a graph,
        a route has a part for the edge of each hop.

        A fused token is the sum of its fields. Its parent cannot share the key's part, or the sum
        would not say which key is which.
        """
        width = self.max_hops + 1 if self.edges > 1 else 2 + self.fused_records
        parts = np.full((len(self), width), -1, np.int32)

        # At first each token has a part of its own, and most have one for their role.
        parts[:, 0] = np.arange(len(self))
        roles = ("T", "HOP", *self._key_families)
        for role, family in enumerate(roles):
            parts[self.members(family), 1] = len(self) + role

        # Then some share their first part with others.
        for family in self._key_families:
            parts[self.members(family)[: self.num_keys], 0] = self.members("ID")
        roots = [self.token(family, self.num_keys) for family in self.link_fields]
        parts[roots, 0] = roots[0]
        if self.question != "type":  # No model reads these.
            parts[self.members("ANSWER"), 0] = self._starts["ANSWER"]
        for token, route in zip(self.members("HOP"), self.routes.all, strict=True):
            if route and self.edges > 1:
                steps = len(self) + len(roles) + self.edges * np.arange(len(route)) + route
                parts[token, : len(route) + 1] = [*steps, parts[token, 1]]
        for family in self.families.keys() & _FUSED_FIELDS.keys():
            fields = _FUSED_FIELDS[family]
            arguments = np.indices(self.families[family]).reshape(len(fields), -1)
            for column, field in enumerate(fields):
                parts[self.members(family), column] = self.token(field, arguments[column])
        return self._numbered(parts)

    def _numbered(self, parts: np.ndarray) -> np.ndarray:
        """From 0, without gaps. Stored weights have a row for each part, so the order is fixed."""
        used = parts >= 0
        _, first_use, numbers = np.unique(parts[used], return_index=True, return_inverse=True)
        parts[used] = np.argsort(np.argsort(first_use))[numbers] if self.is_extended else numbers
        return parts

    @property
    def _key_families(self) -> tuple[str, ...]:
        """Those whose tokens name a record."""
        if self.tool_calls:
            return ("ID", "CALL", *self.link_fields, "RET")
        return ("ID", *self.link_fields)

    @cached_property
    def _starts(self) -> dict[str, int]:
        """The id of each family's first token."""
        sizes = [math.prod(shape) for shape in self.families.values()]
        return {family: sum(sizes[:index]) for index, family in enumerate(self.families)}

    def _field_name(self, family: str, value: Any) -> str:
        if family in self.link_fields and value == self.num_keys:
            return f"{family}:ROOT"
        if family == "HOP" and self.edges > 1 and value:
            return "VIA:" + "-".join(str(edge + 1) for edge in self.routes.all[value])
        return f"{family}:{value}"

    # From an instance to a row.

    def answering_records(self, instance: Instance) -> Int[Array, " queries"]:
        """Where each query's route ends, or -1."""
        document, queries = instance
        return self.routes.destinations(document.links)[queries.route_number, queries.referent]

    def answer_to(self, types: Int[Array, "parts *questions"]) -> Int[Array, "*questions"]:
        """The token that answers a question whose parts end at records of these types."""
        if self.question == "pair":
            return self.token("ANSWER", types[0], types[1])
        if self.question == "equal":
            return self.token("ANSWER", (types[0] == types[1]).astype(jnp.int32))
        return types[0]

    def answers(self, instance: Instance) -> tuple[Int[Array, "questions parts"], Array]:
        """The token that answers each part, and the one that answers each question."""
        records = self.answering_records(instance).reshape(-1, self.question_parts)
        of_parts = jnp.where(records < 0, self.token("NULL"), instance.tree.type[records])
        return of_parts, self.answer_to(of_parts.T)

    def query(self, route: Any, key: Any) -> list[Any]:
        """The one or two tokens that ask to follow that route from the record with that key."""
        if self.fused_queries:
            return [self.token("QUERY", route, key)]
        return [self.token("HOP", route), self.token("ID", key)]

    def places(self, document: Document) -> Int[Any, "*batch nodes fields"]:
        """The position of each token of each record. Those of padding lie past the document."""
        xp, fields = namespace(document.key), len(self.record_fields)
        if document.turns is None:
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
        """One instance as a row of tokens (records, EOS, questions, padding) with its answers.

        Given `teach_parts`, a compound question's two parts have answers too, and that flag says
        whether they count towards the loss. They never count towards accuracy.
        """
        document, queries = instance
        count = len(queries.hops) // self.question_parts
        records = self._records(document).ravel()
        if self.tool_calls:
            records = records.at[self.places(document).ravel()].set(records)
        tail = jnp.append(self.token("EOS"), self._questions(instance))
        position = jnp.arange(len(records) + len(tail))
        document_end = document.size * len(self.record_fields)
        tokens = jnp.where(
            position < document_end,
            jnp.pad(records, (0, len(tail))),
            follow(tail, position - document_end),
        )
        length = self.length(document.size, count)

        of_parts, targets = self.answers(instance)
        targets = targets[:, None]
        positions = (document_end + len(self.query_fields) * jnp.arange(1, count + 1))[:, None]
        scored = (queries.hops.reshape(count, -1) > 0).all(-1, keepdims=True)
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

    def _records(self, document: Document) -> Int[Array, "nodes fields"]:
        linked = jnp.where(document.links < 0, self.num_keys, document.key[document.links]).T
        noise = [self.token("X", marker) for marker in document.distractors.T]
        if self.fused_records:
            record = self.token("RECORD", document.key, linked[0], document.type)
            return jnp.stack([*noise, record], -1)
        links = [self.token(family, linked[edge]) for edge, family in enumerate(self.link_fields)]
        if self.tool_calls:
            markers = [self.token("CALL", document.key), *links, self.token("RET", document.key)]
        else:
            markers = [self.token("ID", document.key), *links, *noise]
        return jnp.stack([*markers, self.token("T", document.type)], -1)

    def _questions(self, instance: Instance) -> Int[Array, "questions fields"]:
        document, queries = instance
        route, key = queries.route_number, document.key[queries.referent]
        parts = self.query(route, key)
        if self.fused_queries:
            return parts[0][:, None]
        tokens = jnp.stack(parts, -1)
        if self.question == "type":
            return tokens
        last = self.token("QUESTION")
        return jnp.pad(tokens.reshape(-1, 4), ((0, 0), (0, 1)), constant_values=last)

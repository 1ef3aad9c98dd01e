"""The channels and embeddings that the circuits for ancestor queries share."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from atrpp_jax.circuits.blueprint import Blueprint, Language
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.tasks.ancestry.task import is_extended
from atrpp_jax.tasks.registry import make_task

SLOPE = 32.0  # Of ALiBi. A token one place further away gets e^-32 of the weight.


class Records(Blueprint):
    """A blueprint with channels for the fields of records and queries.

    Keys and types are one-hot. The last key is ROOT, and the last answer NULL.
    `step_flags(hops)` gives the flags by which a query says which layers it needs.
    """

    def __init__(self, language: Language, step_flags: Callable[[int], list[bool]]) -> None:
        super().__init__(language)
        task = language.settings
        self.step_flags = step_flags
        self.fused_records = task.record_form == "fused"
        self.fused_queries = task.query_form == "token"
        self.record_width = task.distractors + (1 if self.fused_records else 3)

        keys = language.keys + 1
        steps = len(step_flags(0))
        self.current = self.take(keys)  # The key that an ID names; at the query, the workspace.
        self.parent = self.take(keys)
        self.type = self.take(task.num_types)
        self.announced = self.take(steps)  # The step flags, at the HOP token.
        self.steps = self.take(steps)  # The same flags, at the query's last token.
        self.is_id = self.take(1)
        self.is_parent = self.take(1)
        self.is_record = self.take(1)  # Set at a record's last token, which holds its type.
        self.is_hop = self.take(1)
        self.is_end = self.take(1)
        self.is_query = self.take(1)
        self.answer_type = self.answer[:-1]
        self.answer_null = self.answer[-1:]

    def embed(
        self, record_key: np.ndarray, only_hops: int | None = None
    ) -> Float[np.ndarray, "tokens width"]:
        """The embedding table, which writes each token's fields into their channels.

        A fused record's key goes to the channels `record_key`. With `only_hops`, every ID token is
        taken for a whole query of that many hops.
        """
        table = self.embeddings()
        for row, name in zip(table, self.language.tokens, strict=True):
            fields = _fields(name)
            if fields.keys() == {"ID"} and only_hops is not None:
                fields["HOP"] = only_hops
            if "ID" in fields:
                key_channels = record_key if "T" in fields else self.current
                row[key_channels[fields["ID"]]] = 1
            if "PAR" in fields:
                row[self.parent[fields["PAR"]]] = 1
            if "T" in fields:
                row[self.type[fields["T"]]] = 1
                row[self.is_record] = 1
            if "HOP" in fields:
                flag_channels = self.steps if "ID" in fields else self.announced
                row[flag_channels] = self.step_flags(fields["HOP"])
            row[self.is_query] = fields.keys() == {"HOP", "ID"}
            row[self.is_id] = fields.keys() == {"ID"}
            row[self.is_parent] = fields.keys() == {"PAR"}
            row[self.is_hop] = fields.keys() == {"HOP"}
            row[self.is_end] = fields.keys() == {"EOS"}
        return table


def _fields(token_name: str) -> dict[str, int]:
    """Reads `HOP:2+ID:7` as {"HOP": 2, "ID": 7}. ROOT, or no value at all, gives -1."""
    fields = {}
    for field in token_name.split("+"):
        kind, _, value = field.partition(":")
        fields[kind] = int(value) if value.isdigit() else -1
    return fields


def check_task(language: Language, name: str, *, unfused: bool = False) -> None:
    """Refuses a task without ancestor queries, and with `unfused`, one with fused records."""
    task = language.settings
    if task.source or task.name not in ("atrpp", "pointer_chasing"):
        raise bad_value("model.name", name, "this circuit needs task.name=atrpp or pointer_chasing")
    if is_extended(make_task(task).definition):
        remedy = "this circuit solves the plain form of atrpp alone; use pointer_jumping"
        raise bad_value("model.name", name, remedy)
    if unfused and task.record_form == "fused":
        raise bad_value("model.name", name, "this circuit needs task.record_form=tokens")


def kept_layers(needed: int, config: CircuitConfig) -> int:
    """How many hop layers to build: those that are needed, less `config.missing_layers`."""
    if config.missing_layers > needed:
        remedy = f"the circuit has {needed} such layers; use at most that"
        raise bad_value("model.circuit.missing_layers", config.missing_layers, remedy)
    return needed - config.missing_layers

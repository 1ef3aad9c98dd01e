"""One-layer circuits that get the top score on `capacity`, `overwrite` and `length`."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float

from atrpp_jax.circuits.blueprint import Blueprint, Circuit, Language, Link
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.tasks.registry import make_task

_MARGIN = 32.0  # A softmax or a sigmoid is exact in float32 at such a difference.
_RECENCY = 8.0  # An older write weighs at most exp(-8) times as much as the latest.


def latest_write(language: Language, config: CircuitConfig) -> Circuit:
    """One head of attention, which finds the latest write whose key has all the read's bits."""
    # ALiBi prefers later tokens, but never by as much as one wrong bit costs.
    per_bit = _RECENCY * language.length + _MARGIN
    return read_by_key(language, config, "latest_write", _RECENCY, per_bit)


def read_by_key(
    language: Language, config: CircuitConfig, circuit: str, recency: float, per_bit: float
) -> Circuit:
    """A write's score falls by `recency` for each token since, and `per_bit` for each wrong bit."""
    plan = _Memory(language, _task(language, config, circuit, "capacity", "overwrite", "length"))
    for_a_write = recency * language.length + _MARGIN + per_bit * len(plan.key)
    reading = plan.attention(
        scores=[(plan.key, plan.key, per_bit / 2), (plan.one, plan.is_write, for_a_write)],
        copies=[(plan.value, plan.answer, 1.0)],
    )
    return plan.finish({"table": plan.embed()}, [reading], positions="alibi", alibi_slope=recency)


def table_of_slots(language: Language, config: CircuitConfig) -> Circuit:
    """`streaming_table` on `capacity`: a `table` mixer that holds the latest `table_size` records.

    Each record's position names its slot, and the slots are taken in turn.
    """
    task = _task(language, config, "streaming_table", "capacity")
    slots = config.table_size or task.pairs
    plan = _Memory(language, task)
    slot, nowhere = plan.take(slots), plan.take(1)
    width = plan.width

    positions = np.zeros((language.length, width), np.float32)
    record = np.arange(task.pairs)
    positions[2 * record, slot[record % slots]] = 1
    positions[2 * record + 1, nowhere] = 1

    # The mixer's columns are the query, the key, the value, and the scores of the addresses.
    columns = 3 * width + slots + 1
    inputs: list[Link] = [
        (plan.key, plan.key, _MARGIN * width**0.5),  # The mixer divides by this root.
        (plan.key, width + plan.key, 1.0),
        (plan.value, 2 * width + plan.value, 1.0),
        (np.append(slot, nowhere), np.arange(3 * width, columns), _MARGIN),
    ]
    mixer = {
        "input": plan.linear(inputs, (width, columns)),
        "convolution": {"taps": np.ones((1, columns), np.float32)},
        "output": plan.linear([(plan.value, plan.answer, 1.0)]),
    }
    return plan.finish(
        {"table": plan.embed(), "positions": positions},
        [{"mixer": mixer}],
        name="table",
        positions="learned",
        state_size=slots,
        conv_width=1,
    )


def _task(language: Language, config: CircuitConfig, circuit: str, *names: str) -> Any:
    """The shipped task itself, if it is one of those."""
    if config.missing_layers:
        remedy = f"{circuit} has one layer here, and none to leave out; use 0"
        raise bad_value("model.circuit.missing_layers", config.missing_layers, remedy)
    if language.settings.source or language.settings.name not in names:
        raise bad_value("model.name", circuit, f"this circuit needs task.name={' or '.join(names)}")
    return make_task(language.settings).definition


class _Memory(Blueprint):
    """Channels for a token of a `MemoryTask`: its key's bits as -1 and 1, and what it writes."""

    def __init__(self, language: Language, task: Any) -> None:
        super().__init__(language)
        self.task = task
        self.key = self.take((task.keys - 1).bit_length())
        self.value = self.take(task.values)
        self.is_write = self.take(1)

    def embed(self) -> Float[np.ndarray, "tokens width"]:
        """A token to ignore has neither a key nor a value."""
        task, table = self.task, self.embeddings()
        keys = np.arange(task.keys)[:, None]
        bits = 2 * (keys >> np.arange(len(self.key)) & 1) - 1
        table[task.read(keys), self.key] = bits
        for value in range(task.values):
            writes = task.write(keys, value)
            table[writes, self.key] = bits
            table[writes, [self.value[value], self.is_write[0]]] = 1
        return table

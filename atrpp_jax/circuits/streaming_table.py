"""Direct retrieval: a recurrent model that writes each record straight into its state.

Each layer's convolution gathers a record at its last token and adds outer(key, contents) to a state
that never decays. Gates open at the query alone, so the document's residual stream stays as it was
embedded. A table with fewer rows than keys adds up the records that share a row.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from atrpp_jax.circuits.abilities import table_of_slots
from atrpp_jax.circuits.blueprint import Circuit, Language, Link
from atrpp_jax.circuits.records import Records, check_task, kept_layers
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.models.mixer import NamedMixer
from atrpp_jax.models.mixers.mamba2 import Mamba2
from atrpp_jax.settings import Values

_OPEN = 32.0  # SiLU and softplus are linear here, to rounding.
_SHUT = -100.0


class _SealedMamba2(Mamba2):
    """Mamba-2 as the body of a loop that runs once."""

    def __call__(self, *arguments: Any) -> Any:
        def step(mixer: Mamba2, _carry: None, _input: None) -> tuple[None, Any]:
            return None, Mamba2.__call__(mixer, *arguments)

        loop = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, length=1)
        return jax.tree.map(lambda steps: steps[0], loop(self, None, None)[1])


_SEALED = NamedMixer("sealed_mamba2", _SealedMamba2)
# The weights are set for the tuned layer, whose keys and queries skip the SiLU.
TUNED = Values({name: {"tuned": True} for name in ("mamba2", _SEALED.name)})


def streaming_table(language: Language, config: CircuitConfig) -> Circuit:
    """A tuned Mamba-2 whose state is a table of records: a layer a hop, and one for the type.

    The task `capacity` has too many keys to give each a row, and there it is a table of slots.
    """
    if language.settings.name == "capacity":
        return table_of_slots(language, config)
    check_task(language, "streaming_table")
    most_hops = kept_layers(max(language.hop_counts), config)
    plan = TableRecords(language, most_hops, rows=config.table_size or language.keys)
    return plan.finish(
        {"table": plan.embed(plan.current)},
        plan.blocks(lookups=most_hops + 1),
        name="mamba2",
        mixers=TUNED,
        positions="none",
        state_size=plan.rows,
        conv_width=plan.taps,
    )


def sealed_table(language: Language, config: CircuitConfig) -> Circuit:
    """The same function as `streaming_table`, in mixers whose insides cannot be read.

    Nothing inside a `scan` can be patched, so it stands for any mixer that shows nothing.
    """
    check_task(language, "sealed_table")
    circuit = streaming_table(language, config)
    return Circuit(
        dataclasses.replace(circuit.config, name=_SEALED.name), circuit.params, (_SEALED,)
    )


class TableRecords(Records):
    """Builds Mamba-2 blocks whose state has `rows` rows. Key k is stored in row k modulo that."""

    def __init__(self, language: Language, most_hops: int, rows: int) -> None:
        def step_flags(hops: int) -> list[bool]:
            """Flag i says that the query takes i hops or more, and the last is never set."""
            return [hops >= step for step in range(most_hops + 1)] + [False]

        super().__init__(language, step_flags)
        self.rows = rows
        self.taps = max(self.record_width, 2)

    def blocks(self, lookups: int) -> list[dict[str, Any]]:
        """One to pass on the hop count, if the query has two tokens, and then that many lookups."""
        first = [] if self.fused_queries else [self.announcing()]
        return [*first, *map(self.lookup, range(lookups))]

    def announcing(self) -> dict[str, Any]:
        """Passes the HOP token's flags to the next token, through the skip connection."""
        return self._mixer(
            values=[(self.announced, 1)],
            gates=[(self.one, self.announced, 1.0)],
            outputs=[(self.announced, self.steps, 1.0)],
            stores=False,
        )

    def lookup(self, hop: int) -> dict[str, Any]:
        """Moves to the current record's parent, or after the last hop answers with its type."""
        comes_here = self.steps[hop]
        goes_further = self.steps[hop + 1]
        # How many tokens before a record's end its key and its parent lie.
        key_back = 0 if self.fused_records else self.record_width - 1
        parent_back = max(key_back - 1, 0)
        return self._mixer(
            values=[(self.current, key_back), (self.parent, parent_back), (self.type, 0)],
            gates=[
                (goes_further, self.current, 1.0),
                (goes_further, self.parent, 1.0),
                (comes_here, self.type, 1.0),
                (goes_further, self.type, -1.0),
            ],
            outputs=[
                (self.current, self.current, -1.0),
                (self.parent, self.current, 1.0),
                (self.parent[-1], self.answer_null, 1.0),
                (self.type, self.answer_type, 1.0),
            ],
            stores=True,
            key_back=key_back,
        )

    def _mixer(
        self,
        values: list[tuple[np.ndarray, int]],  # Channels, each with how many tokens back it lies.
        gates: list[Link],
        outputs: list[Link],
        stores: bool,
        key_back: int = 0,
    ) -> dict[str, Any]:
        """A block that `stores` the values under each record's key, or else passes them on."""
        keys = self.current[:-1]
        # The convolution's columns are the values, the row to write, and the row to read.
        columns = self.width + 2 * self.rows
        write_row = self.width + np.arange(len(keys)) % self.rows
        read_row = write_row + self.rows
        inputs: list[Link] = [(keys, write_row, 1.0)]  # The query shares this projection.
        inputs += [(channels, channels, _OPEN) for channels, _ in values]
        taps = np.zeros((self.taps, columns), np.float32)
        for channels, back in [*values, (write_row, key_back), (read_row, 0)]:
            taps[-1 - back, channels] = 1
        # softplus(log(e - 1)) = 1, so the step size is 1 at a record's end, and 0 elsewhere.
        step: list[Link] = [(self.is_record, 0, np.log(np.e - 1) - _SHUT)] if stores else []
        mixer = {
            "input": self.linear(inputs, (self.width, columns)),
            "convolution": {"taps": taps},
            "step": self.linear(step, (self.width, 1)),
            "step_bias": np.full(1, _SHUT, np.float32),
            "log_rate": np.full(1, _SHUT, np.float32),
            "skip": np.full(1, 0 if stores else 1, np.float32),
            "gate": {"kernel": self.matrix(gates) * _OPEN},
            "output": {"kernel": self.matrix(outputs) / _OPEN**2},
        }
        return {"mixer": mixer}

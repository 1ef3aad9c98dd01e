"""Flip-flop language modelling (Liu et al., 2023): a read repeats the value last written."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.algorithm import Machine, Needed
from atrpp_jax.tasks.base import Details, Split, Task, Tokens
from atrpp_jax.tasks.examples import (
    Example,
    PairBatch,
    Subset,
    best_constant_guess,
    doubling_ranges,
    host_random,
    last_answer,
)
from atrpp_jax.tasks.flipflop.files import IGNORE, INSTRUCTIONS, READ, WRITE, read_rows
from atrpp_jax.tasks.pointers import gather, namespace

_RECORDS = ("earlier write", "last write", "read since", "other")


def _chance(default: Any, meaning: str) -> Any:
    return option(default, meaning, minimum=0, maximum=1)


class Tape(NamedTuple):
    """A row before it becomes tokens. `last_write` is the place of the latest write so far."""

    instructions: Int[Any, "*batch pairs"]
    values: Int[Any, "*batch pairs"]
    last_write: Int[Any, "*batch pairs"]


class FlipFlop(Task):
    """Pairs of an instruction (write, read or ignore) and a value."""

    length: int = option(512, "Tokens in a row: an even number.", minimum=4, maximum=16384)
    values: int = option(2, "Values that can be written.", minimum=2, maximum=1024)
    mode: str = option(
        "clean", "The loss is on reads, or on every token.", choices=("clean", "generative")
    )
    p_ignore: float = _chance(0.8, "The chance of an ignore in train, validation and test.")
    p_sparse: float = _chance(0.98, "That in the sparse split.")
    p_dense: float = _chance(0.1, "That in the dense split.")
    mixture: tuple[float, ...] = _chance((), "If given, each training row takes one of these.")

    training_only = ("mixture",)
    corruptions = MappingProxyType(
        {
            "written_value": "The last write's value changes, and the reads that repeat it",
            "instruction": "The last write becomes an ignore, so an earlier one counts",
        }
    )

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        if self.length % 2:
            raise bad_value("task.length", self.length, "tokens come in pairs; use an even number")
        self._generative = self.mode == "generative"
        names = [*map(str, range(self.values)), *INSTRUCTIONS]
        self.vocabulary = Tokens(names, answers=len(names) if self._generative else self.values)
        chances_of_an_ignore = {
            "train": self.mixture or (self.p_ignore,),
            "validation": (self.p_ignore,),
            "test": (self.p_ignore,),
            "sparse": (self.p_sparse,),
            "dense": (self.p_dense,),
        }
        self.splits = {
            name: Split(np.array(chances, np.float32))
            for name, chances in chances_of_an_ignore.items()
        }

    def details(self) -> Details:
        """As in the paper, an interval treats the reads as independent."""
        return Details(independent_errors=True)

    def sample(self, key: PRNGKeyArray, split: Split) -> Example:
        """A row with one of the split's chances of an ignore."""
        chances, draws = split.numbers, jax.random.uniform(key, (2, self.length // 2))
        # The first instruction is fixed, which frees its draw to choose from the mixture.
        ignore = jnp.asarray(chances)[(draws[0, 0] * len(chances)).astype(jnp.int32)]
        instructions = jnp.where(draws[0] < (1 + ignore) / 2, WRITE, READ)
        instructions = (
            jnp.where(draws[0] < ignore, IGNORE, instructions).at[0].set(WRITE).at[-1].set(READ)
        )
        return self._encode(instructions, (draws[1] * self.values).astype(jnp.int32))

    def sequence_length(self, split: str) -> int:
        """Every split has rows of one length."""
        return self.length

    def exact_floor(self, split: str) -> float:
        """Written values are uniform, so any guess is right this often."""
        return 1 / self.values

    def read_file(self, path: str) -> Example:
        """Rows in the public data set's format, padded to the longest."""
        instructions, values, pairs = read_rows(path, self.values)
        return self._encode(instructions, values)._replace(length=2 * pairs)

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By the instructions from the last write to the read."""
        tape = examples.hidden
        distance = np.arange(tape.values.shape[1]) - tape.last_write
        distance = np.repeat(distance, 2, 1)[:, :-1] if self._generative else distance
        for value, near in doubling_ranges(distance, tape.values.shape[1]):
            is_uniform = split != "file"  # A file's values need not be.
            floor = self.exact_floor(split) if is_uniform else best_constant_guess(examples, near)
            yield Subset("distance", value, examples.scored & near, floor)

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """The last write is edited, and the answer is that of the last read."""
        clean = sampled.draw(self, keys, split)
        instructions, values, last_write = clean.hidden
        pair, last = np.arange(values.shape[1]), last_write[:, -1:]
        earlier = np.where(last > 0, gather(last_write, last - 1), -1)
        if corruption == "written_value":
            step = host_random(keys).randint(1, self.values, last.shape)
            edited = (
                instructions,
                np.where(pair == last, (values + step) % self.values, values),
            )
        else:
            edited = np.where((pair == last) & (pair > 0), IGNORE, instructions), values
        clean, corrupted = map(last_answer, (clean, self._encode(*edited)))
        corrupted = corrupted._replace(valid=(corrupted.targets != clean.targets)[:, 0])

        kinds = [pair == earlier, pair == last, (pair > last) & (instructions == READ)]
        roles = np.repeat(2 * np.select(kinds, range(3), 3), 2, 1) + np.arange(2 * len(pair)) % 2
        records = np.tile(np.repeat(pair, 2), (len(roles), 1))
        roles[:, -2:], records[:, -2:] = (2 * len(_RECORDS), -1), -1
        return PairBatch(clean, corrupted, records, roles, 0 * last[:, 0])

    def role_names(self, hops: int) -> tuple[str, ...]:
        """The instruction and the value of each kind of pair, and then the last read."""
        return (
            *(f"{record}/{field}" for record in _RECORDS for field in ("op", "value")),
            "query/r",
        )

    def causal_variables(self) -> dict[str, Machine]:
        """The value last written. One more state stands between a write and its value."""
        writing, values = self.values, np.arange(self.values)
        table = np.tile(np.arange(writing + 1)[:, None], len(values) + 1)
        table[writing, values], table[:, -1] = values, writing
        inputs = [*values.tolist(), self.values + WRITE]
        return {"state": Machine(table, inputs, np.append(values, 0), step=2, longer="sparse")}

    def needed_records(
        self, tokens: Int[np.ndarray, " time"], position: int, features: Tape
    ) -> Needed:
        """The last write. Every pair is a record, and any ignored one may be a decoy."""
        ignored = np.flatnonzero(features.instructions == IGNORE).tolist()
        path = [int(features.last_write[position // 2])]
        decoys = {pair: features.values[pair] for pair in ignored}
        return Needed(np.arange(len(tokens)) // 2, path, decoys, stale=range(path[0]))

    def _encode(self, instructions: Any, values: Any) -> Example:
        """Gives each read its right value. It takes NumPy or JAX arrays, with any batch axes."""
        xp = namespace(values)
        *batch, pairs = values.shape
        writes = xp.where(instructions == WRITE, xp.arange(pairs, dtype=xp.int32), 0)
        last_write = (
            np.maximum.accumulate(writes, -1) if xp is np else jax.lax.cummax(writes, len(batch))
        )
        values = xp.where(instructions == READ, gather(values, last_write), values)
        tokens = xp.stack([instructions + self.values, values], -1).astype(xp.int32)
        tokens = tokens.reshape(*batch, -1)
        stride = 1 if self._generative else 2
        targets = tokens[..., 1::stride]
        scored = tokens[..., :-1:stride] == READ + self.values
        return Example(
            tokens=tokens,
            length=xp.full(batch, 2 * pairs, xp.int32),
            positions=xp.broadcast_to(xp.arange(0, 2 * pairs - 1, stride, xp.int32), targets.shape),
            targets=targets,
            supervised=scored | self._generative,
            scored=scored,
            valid=xp.ones(batch, bool),
            hidden=Tape(instructions.astype(xp.int32), values, last_write),
        )

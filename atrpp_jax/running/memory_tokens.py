"""Memory tokens: extra inputs that mean nothing, whose embeddings a model learns."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.tasks.algorithm import Needed
from atrpp_jax.tasks.built import BuiltLadder, BuiltTask
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import Example, PairBatch
from atrpp_jax.tasks.pointers import gather, namespace


class WithMemory(BuiltTask):
    """A task as a model with `model.memory` meets it.

    Its examples are the task's, with tokens put before the document or between it and the query.
    Under a causal mask, only those between can see the document.
    """

    def __init__(self, task: BuiltTask, count: int, where: str) -> None:
        if where == "between" and task.query_marker is None:
            remedy = f"{task.config.name} has no separate query; use 'before'"
            raise bad_value("model.memory.where", where, remedy)
        super().__init__(task.definition, task.config)
        self.task, self.count, self.where = task, count, where
        self.is_generated = task.is_generated
        self.measured_floors = task.measured_floors  # The extra tokens change no floor.
        self._between = where == "between"
        self._first_token = len(task.token_parts)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The task's."""
        return self.task.warnings

    @cached_property
    def token_parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """The task's tokens, and then the memory tokens, each with an embedding of its own."""
        parts = self.task.token_parts
        own = np.full((self.count, parts.shape[1]), -1, parts.dtype)
        own[:, 0] = parts.max() + 1 + np.arange(self.count)
        return np.concatenate([parts, own])

    @cached_property
    def ladder(self) -> BuiltLadder | None:
        """The task's ladder, with the memory tokens on every rung."""
        if not (ladder := self.task.ladder):
            return None
        rungs = [
            rung._replace(task=WithMemory(rung.task, self.count, self.where))
            for rung in ladder.rungs
        ]
        return ladder._replace(rungs=tuple(rungs))

    def token_name(self, token: int) -> str:
        """`MEM:0` and so on, after the task's own."""
        index = token - self._first_token
        return f"MEM:{index}" if index >= 0 else self.task.token_name(token)

    def sequence_length(self, split: str) -> int:
        """The task's length, and the memory tokens."""
        return self.task.sequence_length(split) + self.count

    def training_example(self, key: PRNGKeyArray, hint_rate: ArrayLike, aids: Aids) -> Example:
        """The task's example, with the memory tokens in it."""
        return self.extended(self.task.training_example(key, hint_rate, aids))

    def generated_batch(self, size: int, seed: int, step: int) -> Example:
        """The task's batch, with the memory tokens in it."""
        return self.extended(self.task.generated_batch(size, seed, step))

    def plain_example(self, key: PRNGKeyArray) -> Example:
        """The task's example, with the memory tokens in it."""
        return self.extended(self.task.plain_example(key))

    def evaluation_batch(self, keys: PRNGKeyArray, split: str) -> Example:
        """The task's examples, with the memory tokens in them."""
        return self.extended(self.task.evaluation_batch(keys, split))

    def batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """The task's, which it has checked against its own vocabulary, with the memory tokens."""
        return map(self.extended, self.task.batches(split, seed, count))

    def plain_batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """The task's, with the memory tokens in them."""
        return map(self.extended, self.task.plain_batches(split, seed, count))

    def read_file(self, path: str) -> Example:
        """The file's rows, with the memory tokens in them."""
        return self.extended(self.task.read_file(path))

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """Memory before the document is one more record, and between is part of the query."""
        clean, corrupted, records, roles, stage = self.task.pair_batch(
            keys, split, corruption, hops
        )
        at, role = self._place(clean.tokens), len(self.task.role_names(hops))
        record = -1 if self._between else records.max() + 1
        records, roles = (
            self._insert(labels, at, np.full(self.count, label))
            for labels, label in ((records, record), (roles, role))
        )
        return PairBatch(self.extended(clean), self.extended(corrupted), records, roles, stage)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """The task's roles, and one for the memory tokens."""
        return (*self.task.role_names(hops), "memory/MEM")

    def needed_records(self, example: Example, position: int) -> Needed | None:
        """The task's, among which the memory tokens stay where they are."""
        is_memory = example.tokens >= self._first_token
        plain = example._replace(tokens=example.tokens[~is_memory])
        found = self.task.needed_records(plain, position - int(is_memory[:position].sum()))
        if found is None:
            return None
        at, ask = self._place(plain.tokens), found.ask
        return found._replace(
            records=self._insert(found.records, at, np.full(self.count, -1)),
            ask=ask and (lambda *query: self._insert(ask(*query), at, example.tokens[is_memory])),
        )

    def extended(self, example: Example) -> Example:
        """The example, or the batch, with the memory tokens in it."""
        at, tokens = self._place(example.tokens), self._first_token + np.arange(self.count)
        return example._replace(
            tokens=self._insert(example.tokens, at, tokens),
            length=example.length + self.count,
            positions=example.positions + self.count * (example.positions >= at),
        )

    def _place(self, tokens: Any) -> Int[Any, "*batch 1"]:
        at = (tokens == self.query_marker).argmax(-1) if self._between else 0 * tokens[..., 0]
        return at[..., None]

    def _insert(self, values: Any, at: Any, new: Any) -> Any:
        xp = namespace(values)
        position = xp.arange(values.shape[-1] + self.count)
        old = gather(values, xp.where(position < at, position, position - self.count))
        inside = (position >= at) & (position < at + self.count)
        new = xp.asarray(new, values.dtype)[xp.clip(position - at, 0, self.count - 1)]
        return xp.where(inside, new, old)

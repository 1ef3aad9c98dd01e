"""A task whose examples come from `generate`, in NumPy or plain Python."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from atrpp_jax.tasks import generated_pairs, generating
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import Example, PairBatch
from atrpp_jax.tasks.generated_rows import Row, Shape, as_batch
from atrpp_jax.tasks.ladder import mixture

_TRAINING_STREAM = zlib.crc32(b"training")
_BYTES_KEPT = 2**28
_STEPS_BETWEEN_CHECKS = 500


class GeneratedTask(BuiltTask):
    """Its batches are drawn on the host. Each has one seed, so it is the same wherever it is."""

    is_generated = True

    @property
    def warnings(self) -> tuple[str, ...]:
        """The task's own, and one if the length of its longest row is a guess."""
        for split in self.splits:
            shape, longest, _ = generating.survey(self.definition, split)
            if shape.length > longest and self.definition.sequence_length(split) is None:
                return *super().warnings, (
                    f"The longest of {generating.SURVEY_ROWS:,} {split} rows has {longest} tokens. "
                    f"Rows are padded to {shape.length} to leave room, and FLOPs and attention's "
                    "state are counted at that length; to set it, define sequence_length."
                )
        return super().warnings

    def sequence_length(self, split: str) -> int:
        """What the split's rows are padded to."""
        forms = self._training_forms if split == "train" else [self.definition]
        return _shape(forms, split).length

    def shapes(self, split: str) -> Example:
        """An example of the split, with a shape and a type in place of each array."""
        batch = self._batch([0], split, 1)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)

    def evaluation_batch(self, keys: PRNGKeyArray, split: str) -> Example:
        """As many examples as there are keys."""
        return self._batch(_entropy(keys), split, len(keys))

    def plain_batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """Training and evaluation take one form."""
        return self.batches(split, seed, count)

    def training_examples(self, keys: PRNGKeyArray, hint_rate: float, aids: Aids) -> Example:
        """As many as there are keys. A generator has no hints."""
        return self._training_batch(_entropy(keys), len(keys))

    def generated_batch(self, size: int, seed: int, step: int) -> Example:
        """What training reads at that step. It depends on the arguments alone."""
        key = self, size, seed, step
        if key not in _recent.batches:
            if (step + 1) % _STEPS_BETWEEN_CHECKS == 0:  # It may change only after many calls.
                task = self.definition
                generating.check_repeats(task, "train", generating.survey(task, "train"))
            _recent.add(key, self._training_batch([_TRAINING_STREAM, seed, step], size))
        return _recent.get(key)

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """One attempt at a pair for each key."""
        task = self.definition
        return generated_pairs.pair_batch(task, _entropy(keys), len(keys), split, corruption, hops)

    def _batch(self, entropy: list[int], split: str, count: int) -> Example:
        task, shape = self.definition, _shape([self.definition], split)
        rows = generating.draw(task, entropy, split, count)
        generating.check_fit(task, rows, split, shape.length)
        return as_batch(task, rows, shape)

    def _training_batch(self, entropy: list[int], size: int) -> Example:
        """On a ladder, each row is of one of the rungs so far."""
        forms, counts = self._training_forms, [size]
        shape = _shape(forms, "train")
        mixing = np.random.default_rng(entropy) if len(forms) > 1 else None
        if mixing:
            counts = mixing.multinomial(size, mixture(len(forms))).tolist()
        rows: list[Row] = []
        for number, (form, count) in enumerate(zip(forms, counts, strict=True), 1):
            if drawn := generating.draw(form, [*entropy, number], "train", count):
                generating.check_fit(form, drawn, "train", shape.length)
                rows += [Row(row.tokens, row.targets, row.scored, None, {}) for row in drawn]
        if mixing:
            rows = [rows[index] for index in mixing.permutation(size)]
        return as_batch(self.definition, rows, shape)._replace(hidden=None)


def _entropy(keys: PRNGKeyArray) -> list[int]:
    return np.asarray(jax.random.key_data(keys))[0].tolist()


def _shape(forms: Sequence[Task], split: str) -> Shape:
    """One that holds the rows of all those tasks."""
    shapes = [generating.survey(form, split).shape for form in forms]
    length = max(shape.length for shape in shapes)
    is_dense = any(shape.answers == shape.length for shape in shapes)
    return Shape(length, length if is_dense else max(shape.answers for shape in shapes))


class _Recent:
    """The latest training batches, in narrow integers.

    The other models of a sweep read them again, and so does the search for examples that training
    has met. That search has no training to hide behind.
    """

    def __init__(self) -> None:
        self.batches: dict[Any, Any] = {}
        self._bytes = 0

    def add(self, key: Any, batch: Any) -> None:
        """Drops the oldest batches, while there are too many bytes."""
        while self._bytes > _BYTES_KEPT:
            self._bytes -= _size(self.batches.pop(next(iter(self.batches))))
        narrow = np.min_scalar_type(-1 - max(batch.tokens.max(), batch.targets.max()))
        tokens, targets = batch.tokens.astype(narrow), batch.targets.astype(narrow)
        self.batches[key] = batch._replace(tokens=tokens, targets=targets)
        self._bytes += _size(self.batches[key])

    def get(self, key: Any) -> Example:
        """The batch as it was added."""
        batch = self.batches[key]
        tokens, targets = batch.tokens.astype(np.int32), batch.targets.astype(np.int32)
        return batch._replace(tokens=tokens, targets=targets)


def _size(batch: Any) -> int:
    """In bytes, with those of the Python objects. A broadcast array holds nothing of its own."""
    return 1024 + sum(array.nbytes for array in batch[:-1] if 0 not in array.strides)


_recent = _Recent()

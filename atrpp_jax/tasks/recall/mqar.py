"""Multi-query associative recall, as zoology defines it (Arora, Eyuboglu et al., 2023)."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.algorithm import Needed
from atrpp_jax.tasks.base import MAIN_SPLITS, Details, Task
from atrpp_jax.tasks.rows import distinct, numbered, swapped

_PAD = 0
_SIMULATED_SLOTS = 2**21


class Mqar(Task):
    """`K:2 V:8 K:4 V:7 PAD PAD K:4 PAD K:2 PAD`: each key comes once more, and asks for its value.

    A row starts with the pairs, whose keys are distinct and whose values are too. Every second
    position after them is a slot, counted from s = 1. The keys draw their slots one after another,
    without replacement, with the weights

        p(s) = s ^ (power - 1).

    So the first pairs tend to be asked first, and a guess by position beats 1 / pairs. The tokens
    have zoology's numbers: 0 is PAD, the lower half are keys, and the upper half are values.

    The split `length` is this task at `test_length`, and is there only if that is set.
    """

    length: int = option(64, "Tokens in a row: an even number.", minimum=8, maximum=16384)
    pairs: int = option(4, "Keys in a row, each with its value.", minimum=2, maximum=2048)
    vocabulary_size: int = option(8192, "Tokens of all kinds.", minimum=10, maximum=2**17)
    power: float = option(
        0.01, "Below 1, queries tend to come early. 1: anywhere.", minimum=0, maximum=1
    )
    filler: str = option(
        "pad",
        "Between the queries: PAD, any token, or any but the row's keys.",
        choices=("pad", "random", "random_without_keys"),
    )
    test_length: int | None = option(
        None, "Tokens in a row of the length split. None: no such split.", maximum=16384
    )
    test_pairs: int | None = option(
        None, "Keys in the length split. None: as many as pairs.", minimum=2, maximum=2048
    )

    splits = (*MAIN_SPLITS, "length")
    has_anchors = True
    corruptions = MappingProxyType(
        {
            "referent_document": "The last query's key and a rival swap places in the document",
            "value": "The last query's answer changes",
        }
    )

    def setup(self) -> None:
        """Refuses the sizes that zoology refuses."""
        self._check_size("length", "pairs")
        self._first_value = self.vocabulary_size // 2
        self._num_values = self.vocabulary_size - self._first_value
        self._document_length = 2 * self.pairs
        if self.test_length is not None:
            self._add_length_split(self.test_length)
        elif self.test_pairs:
            remedy = "it shapes the length split; set task.test_length too"
            raise bad_value("task.test_pairs", self.test_pairs, remedy)

    def _check_size(self, length_field: str, pairs_field: str) -> None:
        length, pairs = getattr(self, length_field), getattr(self, pairs_field)
        if length % 2 or length < 4 * pairs:
            remedy = f"task.{pairs_field}={pairs} needs an even number, of at least {4 * pairs}"
            raise bad_value(f"task.{length_field}", length, remedy)
        if self.vocabulary_size <= length:
            remedy = f"use more than task.{length_field}={length}"
            raise bad_value("task.vocabulary_size", self.vocabulary_size, remedy)

    def _add_length_split(self, length: int) -> None:
        if length <= self.length:
            raise bad_value("task.test_length", length, f"use more than task.length={self.length}")
        self._check_size("test_length", "test_pairs" if self.test_pairs else "pairs")
        pairs = self.test_pairs or self.pairs
        self._longer = dataclasses.replace(
            self, length=length, pairs=pairs, test_length=None, test_pairs=None
        )
        self.breakdown = ("length",)

    def details(self) -> Details:
        """A length split by default would lengthen every table of learned positions."""
        is_missing = self.test_length is None
        return Details(missing_splits={"length": "set task.test_length"} if is_missing else {})

    @property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        """PAD, the keys, and the values."""
        keys = numbered("K", 1, self._first_value)
        return ["PAD", *keys, *numbered("V", self._first_value, self.vocabulary_size)]

    def sample(self, key: PRNGKeyArray, split: str) -> tuple[Any, ...]:
        """One row, with an answer at each query."""
        if self.test_length is None:
            return self._row(key)
        sized = self._longer if split == "length" else self
        return *sized._row(key), {"length": jnp.int32(sized.length)}

    def _row(self, key: PRNGKeyArray) -> tuple[Any, ...]:
        for_keys, for_values, for_slots, for_filler = jax.random.split(key, 4)
        keys = 1 + distinct(for_keys, self.pairs, self._first_value - 1)
        values = self._first_value + distinct(for_values, self.pairs, self._num_values)
        chances = self._slot_chances
        slots = jax.random.choice(for_slots, len(chances), (self.pairs,), replace=False, p=chances)

        document = jnp.stack([keys, values], 1).ravel()
        queries = self._filler(for_filler, keys).at[2 * slots].set(keys)
        targets = {
            "answers": values,
            "positions": self._document_length + 2 * slots,
            "guesses": values[jnp.asarray(self._likeliest_pair)[slots]],
        }
        return jnp.concatenate([document, queries]), targets

    def corrupt(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, " time"],
        targets: Int[Array, " time"],
        corruption: str,
    ) -> tuple[Int[Array, " time"], Int[Array, " time"]]:
        """The rival is another pair of the document, and a new value is one that it lacks."""
        if len(tokens) != self.length:
            return self._longer.corrupt(key, tokens, targets, corruption)
        end = self._document_length
        document, keys, values = tokens[:end], tokens[:end:2], tokens[1:end:2]
        last_query = jnp.where(targets >= 0, jnp.arange(self.length), 0).max()
        asked = (keys == tokens[last_query]).argmax()
        if corruption == "value":
            other_value = _any_but(key, (), values, self._first_value, self.vocabulary_size)
            document = swapped(document, values[asked], other_value)
        else:
            rival = (asked + jax.random.randint(key, (), 1, self.pairs)) % self.pairs
            other_value = values[rival]
            document = swapped(document, keys[asked], keys[rival])
        return tokens.at[:end].set(document), swapped(targets, values[asked], other_value)

    def records(self, tokens: Int[Array, " time"]) -> Int[Array, " time"]:
        """Each pair is a record, and all that follows is the query."""
        if len(tokens) != self.length:
            return self._longer.records(tokens)
        position = jnp.arange(self.length)
        return jnp.where(position < self._document_length, position // 2, -1)

    def needed_records(
        self, tokens: Int[np.ndarray, " time"], position: int, features: Any
    ) -> Needed:
        """The pair that has the queried key. Every two tokens count as a record, to the end."""
        if len(tokens) != self.length:
            return self._longer.needed_records(tokens, position, features)
        keys, values = tokens[: self._document_length].reshape(-1, 2).T
        path = np.flatnonzero(keys == tokens[position]).tolist()
        return Needed(np.arange(self.length) // 2, path, dict(enumerate(values)))

    def _filler(self, key: PRNGKeyArray, keys: Int[Array, " pairs"]) -> Int[Array, " rest"]:
        shape = (self.length - self._document_length,)
        if self.filler == "pad":
            return jnp.full(shape, _PAD)
        if self.filler == "random":
            return jax.random.randint(key, shape, 0, self.vocabulary_size)
        return _any_but(key, shape, keys, 0, self.vocabulary_size)

    @cached_property
    def _slot_chances(self) -> Float[np.ndarray, " slots"]:
        slots = (self.length - self._document_length) // 2
        weights = np.arange(1, slots + 1) ** (self.power - 1.0)
        return weights / weights.sum()

    @cached_property
    def _likeliest_pair(self) -> Int[np.ndarray, " slots"]:
        """For the floor: the pair that each slot asks for most often, in a simulation.

        If each slot waits an exponential time at the rate p(s), the order in which they finish is a
        draw without replacement.
        """
        slots = len(self._slot_chances)
        waits = np.random.RandomState(0).exponential(size=(_SIMULATED_SLOTS // slots, slots))
        drawn = np.argsort(waits / self._slot_chances)[:, : self.pairs]
        counts = np.zeros((slots, self.pairs), int)
        np.add.at(counts, (drawn, np.arange(self.pairs)), 1)
        return counts.argmax(1)


def _any_but(
    key: PRNGKeyArray, shape: tuple[int, ...], taken: Int[Array, " taken"], start: int, stop: int
) -> Int[Array, "*shape"]:
    """Uniform tokens from `start` to below `stop`, other than the distinct ones in `taken`."""
    drawn = jax.random.randint(key, shape, start, stop - len(taken))
    steps_over = jnp.sort(taken) - jnp.arange(len(taken))
    return drawn + jnp.searchsorted(steps_over, drawn, side="right")

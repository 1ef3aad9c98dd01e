"""The parity of a whole word, as Grazzi et al. (2025) train and test it."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.base import MAIN_SPLITS, Task

_PAD = 2


class Parity(Task):
    """`1 0 1 1 PAD PAD`: the last bit asks for the sum of all the bits, modulo 2.

    A word's length is uniform, and counts its answer, so a length of 3 has 2 bits. In the split
    `length` it goes from `max_length` to `test_length`. The automaton `C2` differs: its words have
    one length, and each position asks for the parity so far.
    """

    min_length: int = option(3, "The shortest word.", minimum=2)
    max_length: int = option(40, "The longest word in training.", minimum=3, maximum=16384)
    test_length: int = option(256, "The longest in the length split.", minimum=4, maximum=16384)

    vocabulary = ("0", "1", "PAD")
    splits = (*MAIN_SPLITS, "length")
    corruptions = MappingProxyType({"bit": "One bit flips"})

    def setup(self) -> None:
        """Checks that the lengths are in order."""
        if self.max_length < self.min_length:
            remedy = f"use at least task.min_length={self.min_length}"
            raise bad_value("task.max_length", self.max_length, remedy)
        if self.test_length <= self.max_length:
            remedy = f"use more than task.max_length={self.max_length}"
            raise bad_value("task.test_length", self.test_length, remedy)

    def sample(self, key: PRNGKeyArray, split: str) -> tuple[Any, ...]:
        """One word, padded on the right."""
        shortest, longest = self.min_length, self.max_length
        if split == "length":
            shortest, longest = self.max_length, self.test_length
        for_length, for_bits = jax.random.split(key)
        count = jax.random.randint(for_length, (), shortest, longest + 1) - 1
        is_bit = jnp.arange(longest - 1) < count
        bits = jax.random.randint(for_bits, is_bit.shape, 0, 2)
        parity = (bits * is_bit).sum() % 2
        targets = {"answers": parity[None], "positions": count[None] - 1}
        return jnp.where(is_bit, bits, _PAD), targets

    def exact_floor(self, split: str) -> float:
        """A guess that misses any one bit is right half of the time."""
        return 0.5

    def corrupt(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, " time"],
        targets: Int[Array, " time"],
        corruption: str,
    ) -> tuple[Int[Array, " time"], Int[Array, " time"]]:
        """A random bit flips, and so does the answer."""
        place = jax.random.randint(key, (), 0, (tokens != _PAD).sum())
        return tokens.at[place].set(1 - tokens[place]), jnp.where(targets < 0, -1, 1 - targets)

"""MAD's fuzzy in-context recall, in which keys and values are words of several tokens."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.rows import distinct, joined, likeliest_continuations, numbered

Words = Int[Array, "pairs width"]  # Padded with -1.


class FuzzyRecall(Task):
    """`PAD K:1 K:4 V:9 V:7 K:2 V:8 K:1 K:4 V:9`: a key that has come before asks for its value.

    A word has no token twice. The size of a value is uniform, and so is that of a key in `train`.
    In the other splits every key has the largest size. One pair, the probe, is put at a random
    place and again at the end, and the row is padded on the left. As in MAD, the loss is on every
    next token, and accuracy is on each token of the values of repeated keys.
    """

    length: int = option(128, "Tokens in a row.", minimum=8, maximum=4096)
    vocabulary_size: int = option(16, "Keys' tokens, values' and PAD.", minimum=5, maximum=4096)
    key_size: int = option(3, "The most tokens in a key.", minimum=1, maximum=16)
    value_size: int = option(3, "The most tokens in a value.", minimum=1, maximum=16)

    def setup(self) -> None:
        """Checks that the words can be spelt, and that a row has room for them."""
        self._pad = self.vocabulary_size - 1
        self._first_value = self._pad // 2
        self._longest_pair = self.key_size + self.value_size
        if self.vocabulary_size < (least := max(2 * self.key_size + 1, 2 * self.value_size)):
            remedy = f"words of task.key_size and task.value_size need at least {least}"
            raise bad_value("task.vocabulary_size", self.vocabulary_size, remedy)
        if self.length < (least := 4 * self._longest_pair):
            remedy = f"words of task.key_size and task.value_size need at least {least}"
            raise bad_value("task.length", self.length, remedy)

    @property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        """The tokens of keys, those of values, and PAD, with MAD's numbers."""
        values = numbered("V", self._first_value, self._pad)
        return [*numbered("K", 0, self._first_value), *values, "PAD"]

    def sample(self, key: PRNGKeyArray, split: str) -> tuple[Any, ...]:
        """One row, in which each token asks for the next."""
        for_keys, for_values, for_probe = jax.random.split(key, 3)
        shortest_key = 1 if split == "train" else self.key_size
        count = self.length // (shortest_key + 1)  # More pairs than can fit. The last is the probe.
        keys = _words(for_keys, count, (shortest_key, self.key_size), (0, self._first_value))
        values = _words(for_values, count, (1, self.value_size), (self._first_value, self._pad))
        # A key keeps the value that it first had, and the probe's key has the probe's value.
        same_key = _same_words(keys)
        values = values[jnp.where(same_key[-1], count - 1, same_key.argmax(1))]

        order = self._with_probe(for_probe, _sizes(keys) + _sizes(values), same_key[-1])
        keys, values = keys[order], values[order]
        fits = self._fitting(_sizes(keys) + _sizes(values))
        keys, values = jnp.where(fits[:, None], keys, -1), jnp.where(fits[:, None], values, -1)
        is_repeat = _same_words(keys).argmax(1) < jnp.arange(count)

        # MAD pads the row to one token more than `length`, since the last is only a target.
        row, positions = joined(jnp.concatenate([keys, values], 1), self.length + 1)
        padding = (row < 0).sum()
        row = jnp.roll(jnp.where(row < 0, self._pad, row), padding)
        asked_at = positions[:, self.key_size :] + padding - 1
        asked_at = jnp.where(is_repeat[:, None] & (values >= 0), asked_at, self.length)
        guesses = self._guesses(values, fits & ~is_repeat)
        targets = {
            "answers": row[1:],
            "scored": jnp.zeros(self.length, bool).at[asked_at].set(True, mode="drop"),
            "guesses": jnp.full(self.length, -1).at[asked_at].set(guesses, mode="drop"),
        }
        return row[:-1], targets

    def _with_probe(
        self, key: PRNGKeyArray, sizes: Int[Array, " pairs"], is_probe: Bool[Array, " pairs"]
    ) -> Int[Array, " pairs"]:
        """The order of the pairs, with the probe at the first boundary after a random position.

        It is not put in if its key has come by chance before then. The last pair is the probe too.
        """
        index, probe = jnp.arange(len(sizes)), len(sizes) - 1
        wanted = jax.random.randint(key, (), 0, self.length - 2 * sizes[probe])
        place = (jnp.cumsum(sizes) - sizes < wanted).sum()
        has_come = (is_probe & (index < place)).any()
        inserted = jnp.select([index < place, index == place], [index, probe], index - 1)
        return jnp.where(has_come, index, inserted).at[-1].set(probe)

    def _fitting(self, sizes: Int[Array, " pairs"]) -> Bool[Array, " pairs"]:
        """The pairs that start while there is room for the longest pair and the probe, and that."""
        starts = jnp.cumsum(sizes) - sizes
        return (starts < self.length - sizes[-1] - self._longest_pair).at[-1].set(True)

    def _guesses(self, values: Words, is_new: Bool[Array, " pairs"]) -> Words:
        """For the floor: each value's likeliest tokens, from the values of the earlier keys.

        The last value ends with the row, so its position tells its size.
        """
        index, sizes = jnp.arange(len(values)), _sizes(values)
        allowed = is_new & (index < index[:, None])
        allowed = allowed.at[-1].set(allowed[-1] & (sizes == sizes[-1]))
        guess = jax.vmap(likeliest_continuations, (0, None, 0, None))
        return guess(values, values, allowed, self.vocabulary_size)


def _words(key: PRNGKeyArray, count: int, sizes: tuple[int, int], tokens: tuple[int, int]) -> Words:
    """Words of `sizes[0]` to `sizes[1]` distinct tokens, from `tokens[0]` to below `tokens[1]`."""
    (fewest, most), (start, stop) = sizes, tokens
    for_sizes, for_tokens = jax.random.split(key)
    size = jax.random.randint(for_sizes, (count, 1), fewest, most + 1)
    word_keys = jax.random.split(for_tokens, count)
    spelt = start + jax.vmap(lambda word_key: distinct(word_key, most, stop - start))(word_keys)
    return jnp.where(jnp.arange(most) < size, spelt, -1)


def _sizes(words: Words) -> Int[Array, " pairs"]:
    return (words >= 0).sum(1)


def _same_words(words: Words) -> Bool[Array, "pairs pairs"]:
    return (words[:, None] == words).all(-1)

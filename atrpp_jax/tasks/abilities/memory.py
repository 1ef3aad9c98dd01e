"""What the three tasks of memory share: writes and reads of one token each, and their floor."""

from __future__ import annotations

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.algorithm import Needed
from atrpp_jax.tasks.base import Task, Tokens
from atrpp_jax.tasks.checks import MAX_VOCABULARY

MOST_RECORDS = 512


class MemoryTask(Task):
    """`K:5=V:3` writes a value under a key, `K:5?` asks for it, and `V:3` alone is to be ignored.

    A token's embedding is the sum of one vector for its key and one for its value. So a mixer need
    not join neighbouring tokens, and one layer is enough.
    """

    keys: int = option(
        1024, "Keys in the vocabulary.", minimum=2, maximum=8192, defines_tokens=True
    )
    values: int = option(16, "Values.", minimum=2, maximum=256, defines_tokens=True)

    def setup(self) -> None:
        """Makes the vocabulary: the values alone, and then each key's writes and its read."""
        if self.values + self.keys * (self.values + 1) > MAX_VOCABULARY:
            most = (MAX_VOCABULARY - self.values) // (self.values + 1)
            remedy = f"with task.values={self.values} that is too many tokens; use at most {most}"
            raise bad_value("task.keys", self.keys, remedy)
        self.vocabulary = _vocabulary(self.keys, self.values)

    def check_enough_keys(self, field: str) -> None:
        """Refuses a field that asks for more distinct keys than there are."""
        if (count := getattr(self, field)) > self.keys:
            raise bad_value("task.keys", self.keys, f"use at least task.{field}={count}")

    def write(self, key: Any, value: Any) -> Any:
        """The token `K:key=V:value`."""
        return self.values + key * (self.values + 1) + value

    def read(self, key: Any) -> Any:
        """The token `K:key?`."""
        return self.write(key, self.values)

    def needed_records(
        self, tokens: Int[np.ndarray, " time"], position: int, features: Any
    ) -> Needed:
        """The latest write to the key that is read. Every token but a read is a record."""
        key, value = np.divmod(tokens - self.values, self.values + 1)
        place, is_write = np.arange(len(tokens)), (key >= 0) & (value < self.values)
        to_its_key = is_write & (key == key[position])
        *stale, latest = place[to_its_key & (place < position)].tolist()
        decoys = {other: value[other] for other in place[is_write & ~to_its_key].tolist()}
        return Needed(np.where(is_write | (key < 0), place, -1), [latest], decoys, stale=stale)

    def distinct_keys(self, key: PRNGKeyArray, count: int) -> Int[Array, " count"]:
        """A uniform draw without replacement. It is far quicker than shuffling all the keys.

        Draw i is a rank among the keys that the earlier draws have left. From the last draw back,
        each one's key is put back among those of the later ones, which move up to make room.
        """
        place = jnp.arange(count)
        ranks = jax.random.randint(key, (count,), 0, self.keys - place)

        def put_back(step: int, ranks: Array) -> Array:
            draw = count - 1 - step
            return ranks + ((place > draw) & (ranks >= ranks[draw]))

        return jax.lax.fori_loop(0, count, put_back, ranks)

    def records_and_reads(
        self, key: PRNGKeyArray, keys: Int[Array, " records"], values: Int[Array, " records"]
    ) -> tuple[Int[Array, " 2*records"], Int[Array, " records"]]:
        """The tokens and the answers of a row in which each record is followed by a read.

        A read asks for any of the records so far. The first few are easy, and from them a model
        learns to look up. With all its reads at the end, a small model often never starts to.
        """
        asked = jax.random.randint(key, keys.shape, 0, jnp.arange(len(keys)) + 1)
        tokens = jnp.stack([self.write(keys, values), self.read(keys[asked])], 1).ravel()
        return tokens, values[asked]


@cache
def _vocabulary(keys: int, values: int) -> Tokens:
    alone = [f"V:{value}" for value in range(values)]
    endings = [*(f"={name}" for name in alone), "?"]
    names = [*alone, *(f"K:{key}{ending}" for key in range(keys) for ending in endings)]

    # The first part is a value, or the mark of a read. The second is a key, or the lack of one.
    no_key, first_key = values + 1, values + 2
    key, ending = np.divmod(np.arange(keys * len(endings)), len(endings))
    parts = np.r_[np.c_[np.arange(values), np.full(values, no_key)], np.c_[ending, first_key + key]]
    return Tokens(names, answers=values, parts=parts)


@cache
def commonest_share(records: int, values: int) -> Float[np.ndarray, " records"]:
    """For 1 to `records` uniform values, the expected share of the commonest one.

    That is what the best guess scores if it sees the records and not the key that is read. The
    values' counts are independent Poisson numbers given their sum n, so with p the Poisson law,

        P(no count is above m) = (p cut off at m, convolved `values` times)[n] / (the same uncut)[n]

    and the expected largest count is the sum over m of 1 less that.

    >>> commonest_share(3, values=2).round(6).tolist()
    [1.0, 0.75, 0.75]
    """
    counts = np.arange(1, records + 1)
    mean = (
        max(records / 2, 1) / values
    )  # Any mean will do. This one keeps all the numbers in range.
    poisson = np.exp(-mean) * np.cumprod([1, *(mean / counts)])

    def chance_of_each_sum(most: int) -> np.ndarray:
        chances = np.ones(1)
        for _ in range(values):
            chances = np.convolve(chances, poisson[: most + 1])[: records + 1]
        return np.pad(chances, (0, records + 1 - len(chances)))[1:]

    uncut, largest = chance_of_each_sum(records), np.zeros(records)
    for most in range(records):
        exceeds = 1 - chance_of_each_sum(most) / uncut
        largest += exceeds
        if exceeds.max() < 1e-13:
            break
    return largest / counts

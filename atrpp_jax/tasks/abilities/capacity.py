"""How many records can a model hold at once?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from atrpp_jax.settings import option
from atrpp_jax.tasks.abilities.memory import MOST_RECORDS, MemoryTask, commonest_share
from atrpp_jax.tasks.base import MAIN_SPLITS, Split
from atrpp_jax.tasks.examples import Example, Subset


class Capacity(MemoryTask):
    """`K:5=V:3 K:5? K:9=V:1 K:5? K:2=V:1 K:9?`: after each record, any of those so far is read.

    The **load** of a read is the number of records before it. One row has every load.
    """

    pairs: int = option(32, "Records in a row: the top load.", minimum=2, maximum=MOST_RECORDS)

    splits = dict.fromkeys(MAIN_SPLITS, Split())

    def setup(self) -> None:
        """Checks that each record can have a key of its own."""
        super().setup()
        self.check_enough_keys("pairs")

    def sample(self, key: PRNGKeyArray, split: Split) -> tuple[Any, ...]:
        """Keys are distinct, and values are independent."""
        for_keys, for_values, for_reads = jax.random.split(key, 3)
        keys = self.distinct_keys(for_keys, self.pairs)
        values = jax.random.randint(for_values, keys.shape, 0, self.values)
        tokens, answers = self.records_and_reads(for_reads, keys, values)
        return tokens, {"answers": answers, "positions": jnp.arange(1, len(tokens), 2)}

    def exact_floor(self, split: str) -> float:
        """A guess at the commonest value so far."""
        return float(commonest_share(self.pairs, self.values).mean())

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By load."""
        loads = np.arange(1, self.pairs + 1)
        for load, floor in zip(loads, commonest_share(self.pairs, self.values), strict=True):
            yield Subset("load", str(load), examples.scored & (loads == load), floor)

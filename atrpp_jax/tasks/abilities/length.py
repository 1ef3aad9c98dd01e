"""Does a model keep its records for longer than it ever had to in training?"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from atrpp_jax.settings import option
from atrpp_jax.tasks.abilities.memory import MemoryTask
from atrpp_jax.tasks.base import MAIN_SPLITS, Split

STRETCHES = {"gap_x4": 4, "gap_x16": 16}  # Each split's gap over the longest in training.


class Length(MemoryTask):
    """`K:5=V:1 K:5? K:9=V:0 K:5? V:1 V:1 V:0 K:9? K:5?`: records, a gap to ignore, and reads.

    The row starts as in `capacity`, and those first reads are trained on but not scored. After the
    gap come as many reads again, each of any record. There is one record for each value, so a guess
    that ignores the key scores the same whether or not it remembers the records.
    """

    values: int = option(8, "Values, and records.", minimum=2, maximum=256, defines_tokens=True)
    gap: int = option(16, "The longest gap in training.", minimum=1, maximum=960)

    def setup(self) -> None:
        """Gives each split its shortest and longest gap."""
        super().setup()
        self.check_enough_keys("values")
        self.splits = dict.fromkeys(MAIN_SPLITS, Split(size=(0, self.gap))) | {
            name: Split(size=(times * self.gap,) * 2) for name, times in STRETCHES.items()
        }

    def sample(self, key: PRNGKeyArray, split: Split) -> tuple[Any, ...]:
        """What a shorter gap leaves over comes after the reads, where it changes no answer."""
        for_keys, for_values, for_start, for_reads, for_gap, for_filler = jax.random.split(key, 6)
        records, (shortest, longest) = self.values, split.size
        keys = self.distinct_keys(for_keys, records)
        values = jax.random.permutation(for_values, records)
        start, first_answers = self.records_and_reads(for_start, keys, values)

        asked = jax.random.randint(for_reads, (records,), 0, records)
        gap = jax.random.randint(for_gap, (), shortest, longest + 1)
        read_at = len(start) + gap + jnp.arange(records)
        filler = jax.random.randint(for_filler, (longest + records,), 0, self.values)
        tokens = jnp.concatenate([start, filler]).at[read_at].set(self.read(keys[asked]))
        return tokens, {
            "answers": jnp.concatenate([first_answers, values[asked]]),
            "positions": jnp.concatenate([jnp.arange(1, len(start), 2), read_at]),
            "scored": jnp.arange(2 * records) >= records,
        }

    def exact_floor(self, split: str) -> float:
        """Each value is as likely as any other."""
        return 1 / self.values

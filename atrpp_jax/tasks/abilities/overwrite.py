"""Does a write replace what its key held? This is flip-flop with many registers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.abilities.memory import MOST_RECORDS, MemoryTask, commonest_share
from atrpp_jax.tasks.base import MAIN_SPLITS, Split


class Overwrite(MemoryTask):
    """`K:5=V:3 K:5? K:9=V:1 K:5? V:7 K:5=V:2 K:5?`: a read asks for the latest write to its key.

    Each row draws its registers afresh from all the keys, so a model cannot set aside a part of its
    state for each. The row opens as in `capacity`, with a write and a read for each register. Those
    reads are trained on but not scored. Without them, a model long answers with the latest value of
    any register. The last token is a read. Every other is ignored by chance, and otherwise is as
    often a write as a read.
    """

    registers: int = option(8, "Keys in a row.", minimum=1, maximum=MOST_RECORDS)
    length: int = option(64, "Tokens in a row.", minimum=3, maximum=16384)
    ignore: float = option(0.4, "The chance of a token to ignore.", minimum=0, maximum=0.999)
    dense_ignore: float = option(0.0, "That in the dense split.", minimum=0, maximum=0.999)
    sparse_ignore: float = option(0.9, "That in the sparse split.", minimum=0, maximum=0.999)

    def setup(self) -> None:
        """Checks that the registers fit, and gives each split its chance."""
        super().setup()
        self.check_enough_keys("registers")
        if self.length <= 2 * self.registers:
            remedy = f"use more than twice task.registers={self.registers}"
            raise bad_value("task.length", self.length, remedy)
        tails = {"dense": self.dense_ignore, "sparse": self.sparse_ignore}
        chances = dict.fromkeys(MAIN_SPLITS, self.ignore) | tails
        self.splits = {name: Split(float(chance)) for name, chance in chances.items()}

    def sample(self, key: PRNGKeyArray, split: Split) -> tuple[Any, ...]:
        """Values are independent, so a write may repeat what its register holds."""
        for_keys, for_registers, for_values, for_kinds = jax.random.split(key, 4)
        time = jnp.arange(self.length)
        is_opening, is_last = time < 2 * self.registers, time == self.length - 1
        opens = is_opening & (time % 2 == 0)
        opened = jnp.minimum(time // 2 + 1, self.registers)
        register = jax.random.randint(for_registers, time.shape, 0, opened)
        register = jnp.where(opens, time // 2, register)
        keys = self.distinct_keys(for_keys, self.registers)[register]
        values = jax.random.randint(for_values, time.shape, 0, self.values)

        kind, write_chance = jax.random.uniform(for_kinds, time.shape), (1 - split.numbers) / 2
        is_write = opens | ((kind < write_chance) & ~is_opening & ~is_last)
        is_read = ~is_write & ((kind < 2 * write_chance) | is_opening | is_last)
        tokens = jnp.select(
            [is_write, is_read], [self.write(keys, values), self.read(keys)], values
        )

        writes_to = is_write[:, None] & (register[:, None] == jnp.arange(self.registers))
        latest_write = jax.lax.cummax(jnp.where(writes_to, time[:, None], 0))[time, register]
        answers = jnp.where(is_read, values[latest_write], -1)
        return tokens, {"answers": answers, "scored": is_read & ~is_opening}

    def exact_floor(self, split: str) -> float:
        """A guess at the value that most registers hold."""
        return float(commonest_share(self.registers, self.values)[-1])

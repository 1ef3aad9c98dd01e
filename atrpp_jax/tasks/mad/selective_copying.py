"""MAD's selective copying."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.rows import commonest, numbered


class SelectiveCopying(Task):
    """`_ T:3 _ _ T:5 COPY _ _`: the blanks after COPY ask for the letters, in their order.

    The letters are uniform. Each blank of the document stands before a letter that it draws
    uniformly, so the last letter is always just before COPY.
    """

    length: int = option(256, "Tokens in a row.", minimum=4, maximum=16384)
    vocabulary_size: int = option(16, "The letters, the blank and COPY.", minimum=4, maximum=4096)
    copied: int = option(16, "Letters to copy.", minimum=1, maximum=4096)

    query_start = "COPY"
    corruptions = MappingProxyType({"letter": "One of the letters changes"})

    def setup(self) -> None:
        """Checks that the document has a blank."""
        self._blank, self._copy = self.vocabulary_size - 2, self.vocabulary_size - 1
        self._num_blanks = self.length - 2 * self.copied - 1
        if self._num_blanks < 1:
            remedy = f"task.copied={self.copied} needs at least {2 * self.copied + 2}"
            raise bad_value("task.length", self.length, remedy)

    @property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        """The letters, the blank and COPY, with MAD's numbers."""
        return [*numbered("T", 0, self._blank), "_", "COPY"]

    def sample(self, key: PRNGKeyArray, split: str) -> tuple[Any, ...]:
        """One row. The floor guesses its commonest letter throughout."""
        for_letters, for_blanks = jax.random.split(key)
        letters = jax.random.randint(for_letters, (self.copied,), 0, self._blank)
        next_letter = jax.random.randint(for_blanks, (self._num_blanks,), 0, self.copied)
        blanks_before = jnp.cumsum(jnp.bincount(next_letter, length=self.copied))
        index, first_answer = jnp.arange(self.copied), self.length - self.copied

        tokens = jnp.full(self.length, self._blank).at[first_answer - 1].set(self._copy)
        tokens = tokens.at[index + blanks_before].set(letters)
        guess = commonest(letters, jnp.ones(self.copied, bool), self.vocabulary_size)
        guesses = jnp.full(self.copied, guess)
        return tokens, {"answers": letters, "positions": first_answer + index, "guesses": guesses}

    def corrupt(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, " time"],
        targets: Int[Array, " time"],
        corruption: str,
    ) -> tuple[Int[Array, " time"], Int[Array, " time"]]:
        """A random letter becomes another."""
        for_index, for_step = jax.random.split(key)
        index = jax.random.randint(for_index, (), 0, self.copied)
        place = jnp.flatnonzero(tokens < self._blank, size=self.copied)[index]
        new = (tokens[place] + jax.random.randint(for_step, (), 1, self._blank)) % self._blank
        return tokens.at[place].set(new), targets.at[self.length - self.copied + index].set(new)

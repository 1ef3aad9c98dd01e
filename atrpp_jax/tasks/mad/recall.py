"""MAD's in-context recall, without and with noise."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.rows import numbered, swapped


class InContextRecall(Task):
    """`K:1 V:9 K:4 V:12 K:1 V:9 K:4`: a key that has come before asks for its value.

    Each row draws a value for every key, with replacement, and then lists pairs whose keys are
    uniform. The last key is uniform over those that have come. As in MAD, the loss is on every next
    token, and accuracy is on the values of repeated keys.
    """

    length: int = option(
        128, "An even number. A row has one token less: its last answer.", minimum=4, maximum=16384
    )
    vocabulary_size: int = option(16, "Half are keys, and half values.", minimum=4, maximum=4096)

    has_anchors = True
    corruptions = MappingProxyType(
        {
            "referent_document": "The last key and a rival swap places in all the earlier pairs",
            "value": "The last key's value changes, in each of its pairs",
        }
    )

    def setup(self) -> None:
        """Checks the length, and shares out the tokens."""
        if self.length % 2:
            raise bad_value("task.length", self.length, "tokens come in pairs; use an even number")
        self._first_noise = self.vocabulary_size - self._noise_tokens()
        self._num_keys = self._first_noise // 2

    @property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        """The keys, the values, and any noise, with MAD's numbers."""
        return [
            *numbered("K", 0, self._num_keys),
            *numbered("V", self._num_keys, self._first_noise),
            *numbered("N", self._first_noise, self.vocabulary_size),
        ]

    def sample(self, key: PRNGKeyArray, split: str) -> tuple[Any, ...]:
        """One row, in which each token asks for the next."""
        for_values, for_keys, for_noise, for_last = jax.random.split(key, 4)
        value_of = jax.random.randint(
            for_values, (self._num_keys,), self._num_keys, self._first_noise
        )
        keys = jax.random.randint(for_keys, (self.length // 2 - 1,), 0, self._num_keys)
        pairs = self._with_noise(for_noise, jnp.stack([keys, value_of[keys]], 1))
        has_come = jnp.zeros(self.vocabulary_size, bool).at[pairs].set(True)[: self._num_keys]
        last_key = jax.random.categorical(for_last, jnp.log(has_come))

        row = jnp.append(pairs.ravel(), jnp.stack([last_key, value_of[last_key]]))
        tokens, is_repeat = row[:-1], self._is_repeated_key(row[:-1])
        guesses = self._commonest_value_so_far(row, is_repeat)
        return tokens, {"answers": row[1:], "scored": is_repeat, "guesses": guesses}

    def corrupt(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, " time"],
        targets: Int[Array, " time"],
        corruption: str,
    ) -> tuple[Int[Array, " time"], Int[Array, " time"]]:
        """The rival is a key of the row that has another value. Without one, nothing changes."""
        asked, answer = tokens[-1], targets[-1]
        keys, values = tokens[:-1:2], tokens[1::2]
        if corruption == "value":
            num_values = self._first_noise - self._num_keys
            step = jax.random.randint(key, (), 1, num_values)
            new_answer = self._num_keys + (answer - self._num_keys + step) % num_values
            edited = tokens.at[1::2].set(jnp.where(keys == asked, new_answer, values))
        else:
            can_be_rival = (keys < self._num_keys) & (values != answer)
            pair = jax.random.categorical(key, jnp.log(can_be_rival))
            rival = jnp.where(can_be_rival.any(), keys[pair], asked)
            new_answer = jnp.where(can_be_rival.any(), values[pair], answer)
            edited = swapped(tokens, asked, rival).at[-1].set(asked)
        return edited, jnp.where(targets >= 0, jnp.append(edited[1:], new_answer), -1)

    def records(self, tokens: Int[Array, " time"]) -> Int[Array, " time"]:
        """Each pair is a record, and the last key is the query."""
        return (jnp.arange(len(tokens)) // 2).at[-1].set(-1)

    def _noise_tokens(self) -> int:
        return 0

    def _with_noise(self, key: PRNGKeyArray, pairs: Int[Array, "pairs 2"]) -> Int[Array, "pairs 2"]:
        return pairs

    def _is_repeated_key(self, tokens: Int[Array, " time"]) -> Bool[Array, " time"]:
        position = jnp.arange(len(tokens))
        first_mention = jnp.full(self.vocabulary_size, len(tokens)).at[tokens].min(position)
        return (tokens < self._num_keys) & (position > first_mention[tokens])

    def _commonest_value_so_far(
        self, row: Int[Array, " time+1"], is_repeat: Bool[Array, " time"]
    ) -> Int[Array, " time"]:
        """For the floor. A repeated key is uniform over the earlier ones, so each votes once."""
        is_new_key = (row[:-1] < self._num_keys) & ~is_repeat
        votes = jax.nn.one_hot(row[1:], self._first_noise, dtype=jnp.int32) * is_new_key[:, None]
        return (jnp.cumsum(votes, 0) - votes).argmax(1)


class NoisyRecall(InContextRecall):
    """In-context recall in which some pairs give way to two tokens of noise."""

    vocabulary_size: int = option(32, "Keys, values and noise.", minimum=5, maximum=4096)
    noise_tokens: int = option(16, "The tokens that are noise.", minimum=1)
    noise_share: float = option(0.2, "The chance that a pair is noise.", minimum=0, maximum=0.99)

    def setup(self) -> None:
        """Checks that the noise leaves two keys and two values."""
        if self.vocabulary_size < self.noise_tokens + 4:
            remedy = f"task.noise_tokens={self.noise_tokens} needs at least {self.noise_tokens + 4}"
            raise bad_value("task.vocabulary_size", self.vocabulary_size, remedy)
        super().setup()

    def _noise_tokens(self) -> int:
        return self.noise_tokens

    def _with_noise(self, key: PRNGKeyArray, pairs: Int[Array, "pairs 2"]) -> Int[Array, "pairs 2"]:
        """One pair is always spared, so that there is a key to ask for."""
        for_choice, for_spared, for_tokens = jax.random.split(key, 3)
        is_noise = jax.random.bernoulli(for_choice, self.noise_share, (len(pairs),))
        is_noise = is_noise.at[jax.random.randint(for_spared, (), 0, len(pairs))].set(False)
        noise = jax.random.randint(for_tokens, pairs.shape, self._first_noise, self.vocabulary_size)
        return jnp.where(is_noise[:, None], noise, pairs)

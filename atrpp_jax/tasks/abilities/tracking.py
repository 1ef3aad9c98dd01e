"""Can a model follow a group's state through a longer word than any that it trained on?"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from atrpp_jax.settings import option
from atrpp_jax.tasks.algorithm import Machine
from atrpp_jax.tasks.automata import catalogue
from atrpp_jax.tasks.automata.automaton import simulate
from atrpp_jax.tasks.base import MAIN_SPLITS, Details, Split, Task, Tokens

GROUPS = ("C2", "S3", "A5", "S5")
STRETCH = 4  # The words of the split `length`, over those of training.

# Every group has the vocabulary of the largest, so that a model compiles once for them all.
_STATES, _INPUTS = 120, 4


class Tracking(Task):
    """`IN:1 IN:0 IN:2`: each input is a generator of a group, and asks for the product so far.

    Inputs and states are numbered as in the task `automata`, and `IN:0` is the identity. Only a
    word's last `length` inputs are scored. In the split `length` they are the last quarter.
    """

    group: str = option("C2", "The group.", choices=GROUPS, defines_tokens=True)
    length: int = option(32, "Inputs in a training word.", minimum=4, maximum=4096)

    vocabulary = Tokens(
        [*map(str, range(_STATES)), *(f"IN:{number}" for number in range(_INPUTS))], _STATES
    )

    def setup(self) -> None:
        """Finds the group's table, and gives each split its length."""
        self.machine = catalogue.named(self.group)
        lengths = dict.fromkeys(MAIN_SPLITS, self.length) | {"length": STRETCH * self.length}
        self.splits = {name: Split(size=length) for name, length in lengths.items()}

    def details(self) -> Details:
        """A wrong state spoils the rest of its row."""
        return Details(named_by=("group",), hint_name="thinned words", independent_errors=False)

    def sample(self, key: PRNGKeyArray, split: Split) -> tuple[Any, ...]:
        """A word of uniform inputs."""
        return self._example(self._word(key, split.size))

    def sample_with_hints(self, key: PRNGKeyArray, hint_rate: Float[Array, ""]) -> tuple[Any, ...]:
        """A thinned word. Each input becomes the identity, unless it is kept by the chance

            (2 / length) ** hint_rate

        On full words alone, models that could track S3 often learn only whether its state is even.
        """
        for_word, for_thinning = jax.random.split(key)
        is_kept = jax.random.bernoulli(for_thinning, (2 / self.length) ** hint_rate, (self.length,))
        return self._example(jnp.where(is_kept, self._word(for_word, self.length), 0))

    def exact_floor(self, split: str) -> float:
        """A guess at the likeliest state at each scored position."""
        states, inputs = self.machine.table.shape
        chances, best = np.eye(states)[self.machine.start], []
        for _ in range(STRETCH * self.length if split == "length" else self.length):
            flows = np.repeat(chances / inputs, inputs)
            chances = np.bincount(self.machine.table.ravel(), flows, states)
            best.append(chances.max())
        return round(float(np.mean(best[-self.length :])), 12)

    def causal_variables(self) -> dict[str, Machine]:
        """The product so far."""
        table = self.machine.table
        inputs = range(_STATES, _STATES + table.shape[1])
        return {"state": Machine(table, inputs, np.arange(len(table)), self.machine.start)}

    def _word(self, key: PRNGKeyArray, length: int) -> Int[Array, " length"]:
        return jax.random.randint(key, (length,), 0, self.machine.table.shape[1])

    def _example(self, word: Int[Array, " time"]) -> tuple[Any, ...]:
        is_scored = jnp.arange(len(word)) >= len(word) - self.length
        return _STATES + word, {"answers": simulate(self.machine, word), "scored": is_scored}

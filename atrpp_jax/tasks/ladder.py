"""A ladder: ever harder forms of one task, which one model learns in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from atrpp_jax.tasks.examples import Example, at_every_token
from atrpp_jax.tasks.pointers import weighted_index

MOST_RUNGS = 32
_NEWEST_SHARE = 0.5


class Ladder(NamedTuple):
    """Ever harder forms of a task. Training moves up whenever it passes the one that it is on.

    Half of the training examples then come from the newest rung, and the others share the rest.

    Attributes:
      unit: What the levels count, such as "hops".
      rungs: Each level, in rising order from 1 or more, with its `Task`. All have the vocabulary of
        the ladder's own task. `dataclasses.replace(self, hops=2)` makes one.
      mixes_itself: Whether each rung's own training examples cover the rungs below it already.
    """

    unit: str
    rungs: Mapping[int, Any]
    mixes_itself: bool = False


def level_text(level: float, unit: str) -> str:
    """A height on a ladder, with its unit.

    >>> level_text(1, "hops"), level_text(8, "records")
    ('1 hop', '8 records')
    """
    return f"{level} {unit.removesuffix('s') if level == 1 else unit}"


def mixture(count: int) -> Float[np.ndarray, " count"]:
    """The chance of each of several forms in training. The newest, which is last, gets half.

    >>> mixture(3).tolist()
    [0.25, 0.25, 0.5]
    """
    if count == 1:
        return np.ones(1)
    earlier = np.full(count - 1, (1 - _NEWEST_SHARE) / (count - 1))
    return np.append(earlier, _NEWEST_SHARE)


def one_of_the_rungs(key: PRNGKeyArray, examples: Sequence[Example]) -> Example:
    """Draws among an example of each rung so far, and pads it to the shape of the largest."""
    if any(example.positions.shape == example.tokens.shape for example in examples):
        examples = [at_every_token(example) for example in examples]
    time = max(len(example.tokens) for example in examples)
    answers = max(len(example.targets) for example in examples)

    def padded(example: Example) -> Example:
        """A causal model cannot see the padding, and no answer there is supervised or scored."""
        more = answers - len(example.targets)
        return Example(
            tokens=jnp.pad(example.tokens, (0, time - len(example.tokens))),
            length=example.length,
            positions=jnp.arange(time)
            if answers == time
            else jnp.pad(example.positions, (0, more)),
            targets=jnp.pad(example.targets, (0, more), constant_values=-1),
            supervised=jnp.pad(example.supervised, (0, more)),
            scored=jnp.pad(example.scored, (0, more)),
            valid=example.valid,
            hidden=None,
        )

    chosen = weighted_index(jnp.asarray(mixture(len(examples))), jax.random.uniform(key))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves)[chosen], *map(padded, examples))

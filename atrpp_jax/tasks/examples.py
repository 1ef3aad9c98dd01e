"""Examples as arrays, the random keys that they are drawn from, and small operations on them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from atrpp_jax.devices import on_the_host

# Every compiled draw has this many examples, so one compilation serves any count.
DRAW_SIZE = 128

MAX_SEQUENCE_LENGTH = 16384

SOLVED_ACCURACY = 0.9  # The least that can count as solved.
FEWEST_ANSWERS = 128  # Behind a part of a split that may decide whether it is solved.

# Where an answer can be NULL, the breakdown's group `answer` has these values. The second is not
# "NULL" alone, which pandas reads from a CSV file as a missing value.
NON_NULL, IS_NULL = ANSWER_KINDS = ("non-NULL", "is NULL")


class Example(NamedTuple):
    """One padded sequence, or a batch of them along a leading axis.

    Attributes:
      tokens: Integers of shape `[time]`, with any padding at the end.
      length: How many of them are not padding.
      positions: Where each answer is asked. As many as there are tokens must be in order.
      targets: The right token for each answer.
      supervised: Whether each counts towards the loss.
      scored: Whether each counts towards accuracy.
      valid: False if the sampler has failed. That stops the run.
      hidden: What the tokens encode, as arrays in any nesting. Models never see it. Data sets store
        each array under its path.
    """

    tokens: Int[Array, "*batch time"]
    length: Int[Array, "*batch"]
    positions: Int[Array, "*batch answers"]
    targets: Int[Array, "*batch answers"]
    supervised: Bool[Array, "*batch answers"]
    scored: Bool[Array, "*batch answers"]
    valid: Bool[Array, "*batch"]
    hidden: Any


class Subset(NamedTuple):
    """Some of the answers in a batch, and what a query-blind guess can score on them.

    Attributes:
      group: What the answers are split by, such as `distance`.
      value: This subset's, as text.
      members: Booleans of shape `[batch, answers]`.
      floor: The accuracy of the guess.
    """

    group: str
    value: str
    members: Bool[Any, "batch answers"]
    floor: float


class PairBatch(NamedTuple):
    """Examples and their corruptions, as NumPy arrays.

    Attributes:
      clean: A batch of examples, each with the one answer that patching follows.
      corrupted: The same after the edit. It is not `valid` where no edit changes the answer.
      records: Which record each token is in, and -1 after the document.
      roles: Each token's index into `role_names`, and -1 for padding.
      stage: For each pair, how many lookups come before the one that meets the edit.
    """

    clean: Example
    corrupted: Example
    records: Int[np.ndarray, "batch time"]
    roles: Int[np.ndarray, "batch time"]
    stage: Int[np.ndarray, " batch"]


class Lookups(NamedTuple):
    """An example with one query, as records that a key finds and that may point at another.

    The first three have an integer for each record, in the document's order, and -1 for padding.

    Attributes:
      key: What names the record. Equal numbers must mean the same name in every document.
      parent: The place of the record that it points at, or -1.
      value: The token that is the answer, if the query ends at this record.
      start: The place of the record that the query names.
      has_places: Whether a place is at the same tokens in every document of one length.
    """

    key: Int[Any, "*batch records"]
    parent: Int[Any, "*batch records"]
    value: Int[Any, "*batch records"]
    start: Int[Any, "*batch"]
    has_places: bool = True


class Diagram(NamedTuple):
    """An example as nodes that each point at one other, for a plot. Nodes go by their keys."""

    labels: dict[str, str]
    parent: dict[str, str | None]  # None for a root.
    path: list[str]  # The nodes that the query leads through.
    title: str


def stream_key(seed: ArrayLike, purpose: str) -> PRNGKeyArray:
    """Independent streams for each purpose, so that equal seeds never share examples."""
    return jax.random.fold_in(jax.random.key(seed), np.uint32(zlib.crc32(purpose.encode())))


@jax.jit
def example_keys(key: PRNGKeyArray, indices: Int[ArrayLike, " batch"]) -> PRNGKeyArray:
    """A key for each example, which depends on its index and not on the batch around it."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.asarray(indices))


def key_batches(seed: int, purpose: str, count: int) -> Iterator[tuple[PRNGKeyArray, int]]:
    """Keys for `count` examples in batches of one size, each with how many of them are wanted."""
    for start in range(0, count, DRAW_SIZE):
        yield keys_from(seed, purpose, start), min(DRAW_SIZE, count - start)


def keys_from(seed: int, purpose: str, start: int) -> PRNGKeyArray:
    """One batch of keys, from the example with the index `start` on."""
    with on_the_host():
        return example_keys(stream_key(seed, purpose), np.arange(start, start + DRAW_SIZE))


def host_random(keys: PRNGKeyArray) -> np.random.RandomState:
    """For draws made in NumPy, which promises never to change this generator's stream."""
    return np.random.RandomState(np.asarray(jax.random.key_data(keys))[0])


def best_constant_guess(examples: Example, members: Any = True) -> float:
    """The floor of given rows: the share of the commonest answer, among those in `members`."""
    answers = np.asarray(examples.targets)[np.asarray(examples.scored) & members]
    return float(np.bincount(answers).max() / len(answers)) if len(answers) else 0.0


def last_answer(batch: Example) -> Example:
    """The batch with each row's last answer alone."""
    names = ("positions", "targets", "supervised", "scored")
    return batch._replace(**{name: getattr(batch, name)[:, -1:] for name in names})


def at_every_token(example: Example) -> Example:
    """One example with an answer for each token, which is -1 where nothing counts."""
    time = len(example.tokens)

    def spread(values: Array, elsewhere: int | bool) -> Array:
        return jnp.full(time, elsewhere, values.dtype).at[example.positions].max(values)

    return example._replace(
        positions=jnp.arange(time, dtype=jnp.int32),
        targets=spread(jnp.where(example.supervised | example.scored, example.targets, -1), -1),
        supervised=spread(example.supervised, False),
        scored=spread(example.scored, False),
    )


def doubling_ranges(values: np.ndarray, end: int) -> Iterator[tuple[str, np.ndarray]]:
    """Names and masks for the values that are 1, 2 to 3, 4 to 7 and so on, below `end`."""
    for power in range((end - 1).bit_length()):
        low, high = 2**power, 2 ** (power + 1) - 1
        yield f"{low} to {high}" if power else "1", (values >= low) & (values <= high)


def select(batch: Any, rows: Any) -> Any:
    """Those rows of every array in the batch."""
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def concatenate(batches: list[Any]) -> Any:
    """Several batches as one."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)

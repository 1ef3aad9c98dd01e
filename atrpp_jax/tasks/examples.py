"""Examples as arrays, the random keys that they are drawn from, and small operations on them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

# Every compiled draw has this many examples, so one compilation serves any count.
DRAW_SIZE = 128

MAX_SEQUENCE_LENGTH = 16384

FEWEST_ANSWERS = 128  # Behind a part of a split that may decide whether it is solved.

# Where an answer can be NULL, the breakdown's group `answer` has these values. The second is not
# "NULL" alone, which pandas reads from a CSV file as a missing value.
NON_NULL, IS_NULL = ANSWER_KINDS = ("non-NULL", "is NULL")


class Example(NamedTuple):
    """One padded sequence, or a batch of them along a leading axis."""

    tokens: Int[Array, "*batch time"]
    length: Int[Array, "*batch"]
    positions: Int[Array, "*batch answers"]  # Where a target is predicted.
    targets: Int[Array, "*batch answers"]
    supervised: Bool[Array, "*batch answers"]  # Counts towards the loss.
    scored: Bool[Array, "*batch answers"]  # Counts towards accuracy. Training aids do not.
    valid: Bool[Array, "*batch"]  # False if the sampler ran out of retries.
    hidden: Any  # What the tokens encode. For analysis only: models never see it.


class Subset(NamedTuple):
    """Some of the answers in a batch, and what a query-blind guess can score on them."""

    group: str
    value: str
    members: Bool[Any, "batch answers"]
    floor: float


class PairBatch(NamedTuple):
    """Examples and their corruptions, each with one answer. `corrupted.valid` is False for none."""

    clean: Example
    corrupted: Example
    records: Int[np.ndarray, "batch time"]  # Which record a token is in; -1 after the document.
    roles: Int[np.ndarray, "batch time"]  # An index into `Task.role_names`; -1 for padding.
    stage: Int[np.ndarray, " batch"]  # How many lookups come before the one that meets the edit.


class Lookups(NamedTuple):
    """Examples with one query each, as records that a key finds and that may point at another."""

    key: Int[np.ndarray, "batch records"]  # By place in the document. Padding is -1 in all three.
    parent: Int[np.ndarray, "batch records"]  # Its place, or -1.
    value: Int[np.ndarray, "batch records"]  # The answer's token, if the query ends here.
    start: Int[np.ndarray, " batch"]  # The place of the record that the query names.
    has_places: bool = True  # Whether a place is at the same tokens in every document.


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

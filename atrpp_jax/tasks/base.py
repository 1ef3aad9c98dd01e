"""What every task offers to the trainer, the evaluator and the patcher."""

from __future__ import annotations

import abc
import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from atrpp_jax.errors import InputError, bad_value, choose_from

# Every compiled draw has this many examples, so one compilation serves any count.
DRAW_SIZE = 128


class Example(NamedTuple):
    """One padded sequence, or a batch of them along a leading axis."""

    tokens: Int[Array, "*batch time"]
    length: Int[Array, "*batch"]
    positions: Int[Array, "*batch answers"]  # Where a target is predicted.
    targets: Int[Array, "*batch answers"]
    scored: Bool[Array, "*batch answers"]  # False for training aids, which accuracy leaves out.
    valid: Bool[Array, "*batch"]  # False if the sampler ran out of retries.
    hidden: Any  # What the tokens encode. For analysis only: models never see it.


class Aids(NamedTuple):
    """How much easier than the task a training example is."""

    hint_rate: ArrayLike = 0.0
    zero_hop_share: float = 0.0


class Subset(NamedTuple):
    """Some of the answers in a batch, and what a query-blind guess can score on them."""

    group: str
    value: str
    members: Bool[np.ndarray, "batch answers"]
    floor: float


@dataclasses.dataclass(frozen=True)
class TaskConfig:
    name: str


class Task(abc.ABC):
    """A pure sampler with a vocabulary. Constructing one checks its config, without compiling."""

    config: TaskConfig
    splits: tuple[str, ...]
    missing_splits: Mapping[str, str]  # Splits that these settings rule out, and why.
    warnings: tuple[str, ...] = ()  # Stored and shown with every result.

    @property
    @abc.abstractmethod
    def token_parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """What each token is made of (a key, a role), padded with -1."""

    @property
    @abc.abstractmethod
    def num_answers(self) -> int:
        """Targets are the first this many tokens of the vocabulary."""

    @property
    @abc.abstractmethod
    def floor(self) -> float:
        """The best accuracy of a model that ignores the query."""

    @abc.abstractmethod
    def token_name(self, token: int) -> str: ...

    @abc.abstractmethod
    def sequence_length(self, split: str) -> int:
        """The padded length of the split's longest form of example."""

    @abc.abstractmethod
    def training_example(self, key: PRNGKeyArray, aids: Aids) -> Example:
        """Pure and jittable. With the default `Aids()`, this is the task itself."""

    @abc.abstractmethod
    def evaluation_batch(self, keys: PRNGKeyArray, split: str) -> Example:
        """One example for each key, compiled."""

    @abc.abstractmethod
    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """The rows of the accuracy breakdown."""

    def check_split(self, split: str) -> None:
        if split in self.missing_splits:
            raise bad_value("split", split, self.missing_splits[split])
        if split not in self.splits:
            raise bad_value("split", split, f"unknown; {choose_from(split, self.splits)}")

    def batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """The first `count` evaluation examples of a split, as NumPy batches."""
        self.check_split(split)
        for keys, used in key_batches(seed, split, count):
            yield fetch(self.evaluation_batch(keys, split), used)

    def examples(self, split: str, seed: int, count: int) -> Example:
        return concatenate(list(self.batches(split, seed, count)))


def stream_key(seed: ArrayLike, purpose: str) -> PRNGKeyArray:
    """Independent streams for each purpose, so that equal seeds never share examples."""
    return jax.random.fold_in(jax.random.key(seed), np.uint32(zlib.crc32(purpose.encode())))


@jax.jit
def example_keys(key: PRNGKeyArray, indices: Int[ArrayLike, " batch"]) -> PRNGKeyArray:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.asarray(indices))


def key_batches(seed: int, purpose: str, count: int) -> Iterator[tuple[PRNGKeyArray, int]]:
    """Keys for `count` examples in batches of one size, each with how many of them are wanted."""
    key = stream_key(seed, purpose)
    for start in range(0, count, DRAW_SIZE):
        yield example_keys(key, np.arange(start, start + DRAW_SIZE)), min(DRAW_SIZE, count - start)


def fetch(batch: Example, count: int) -> Example:
    """Copies the first `count` examples to the host, and refuses any that are not valid."""
    batch = select(jax.device_get(batch), slice(count))
    check_valid(bool(batch.valid.all()))
    return batch


def check_valid(valid: bool) -> None:
    if not valid:
        raise InputError(
            "the sampler ran out of retries: ask for fewer task.hops or task.active_types, "
            "or for more nodes"
        )


def select(batch: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def concatenate(batches: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)

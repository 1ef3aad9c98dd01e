"""A task: what its author writes, and what the trainer, evaluator and patcher get from that."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, dataclass_transform

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.settings import option
from atrpp_jax.tasks import sampled, sampled_pairs
from atrpp_jax.tasks.config import EvalConfig, TaskConfig
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import (
    Diagram,
    Example,
    Lookups,
    PairBatch,
    Subset,
    concatenate,
    key_batches,
    select,
)
from atrpp_jax.tasks.floors import MeasuredFloors
from atrpp_jax.tasks.ladder import Ladder

MAIN_SPLITS = ("train", "validation", "test")

# The members that a user's task may define. `register_task` keeps the others for the framework.
HOOKS = (
    "vocabulary", "sample", "setup", "splits", "exact_floor", "breakdown", "training_only",
    "sample_with_hints", "corruptions", "corrupt", "query_start", "records", "has_anchors",
)  # fmt: skip


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(option,))
class Task:
    """A vocabulary and a sampler. Each annotated field is an option, set as `task.OPTION`.

    A subclass needs `vocabulary` and `sample`. All else is optional.

    Attributes:
      vocabulary: The name of each token. It may be a property.
      splits: `train`, `validation` and `test`, then any that are out of distribution.
      breakdown: Names of integer features from `sample`. Accuracy is reported for each value.
      training_only: Fields that shape the `train` split alone. Trials that differ only in these
        are ranked together.
      corruptions: What each edit of `corrupt` does, by its name. Sig rests on the first. Without
        any, there is no signature.
      query_start: The token between the document and the query, if there is one.
      has_anchors: Whether `records` bind keys to values, so that a verdict makes sense.

    >>> import jax.numpy as jnp
    >>> class Previous(Task):
    ...     length: int = 8
    ...     vocabulary = ("a", "b", "c")
    ...
    ...     def sample(self, key, split):
    ...         tokens = jax.random.randint(key, (self.length,), 0, 3)
    ...         return tokens, jnp.roll(tokens, 1).at[0].set(-1)
    >>> Previous(length=5).sample(jax.random.key(0), "test")[1].shape
    (5,)
    """

    vocabulary: Sequence[str] = ()
    splits: tuple[str, ...] = MAIN_SPLITS
    breakdown: tuple[str, ...] = ()
    training_only: tuple[str, ...] = ()
    corruptions: Mapping[str, str] = MappingProxyType({})
    query_start: str | None = None
    has_anchors: bool = False

    def __init_subclass__(cls) -> None:
        annotations = cls.__annotations__
        for name in HOOKS:  # They are no options, even with a type.
            annotations.pop(name, None)
        # A dataclass would ignore a new default that does not repeat its annotation.
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if name in vars(cls) and name not in annotations:
                annotations[name] = field.type
                default = vars(cls)[name]
                if not isinstance(default, dataclasses.Field):
                    setattr(cls, name, dataclasses.field(default=default, metadata=field.metadata))
        dataclasses.dataclass(cls, eq=False, kw_only=True)

    def __post_init__(self) -> None:
        self.setup()

    def setup(self) -> None:
        """Runs once the fields are set. Raise an InputError here for values that do not fit."""

    def sample(self, key: PRNGKeyArray, split: str) -> tuple[Any, ...]:
        """One example, drawn with `jax.random` from `key`. It runs under `jit` and `vmap`.

        Returns:
          `tokens` and `targets`: integers of shape `[time]` that index the vocabulary. The model
          must give `targets[t]` when it has read `tokens[: t + 1]`, and -1 asks for nothing. Each
          split has one length. A dictionary of arrays may follow: features, which models never see,
          for `breakdown` and for data sets.

          `targets` may also be a dictionary of arrays of one length. `answers` is the targets, and
          the rest are optional: `positions` says where each is asked, `scored` which of them count
          towards accuracy, and `guesses` what a rule that does not solve the task would answer.
        """
        raise NotImplementedError

    def exact_floor(self, split: str) -> float | None:
        """The best accuracy of a guess that does not solve the task. None: measure one."""
        return None

    def sample_with_hints(self, key: PRNGKeyArray, hint_rate: Float[Array, ""]) -> tuple[Any, ...]:
        """An easier training example. Defining this turns the curriculum on.

        `hint_rate` starts at `train.curriculum.hint_rate`, and falls as the model learns. Once it
        is 0, training draws from `sample`.
        """
        raise NotImplementedError

    def corrupt(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, " time"],
        targets: Int[Array, " time"],
        corruption: str,
    ) -> tuple[Int[Array, " time"], Int[Array, " time"]]:
        """The example after a small edit: its new tokens, and their right targets.

        `targets` has the scored answer at each token, or -1, whatever form `sample` gave it.
        Patching follows the last answer that the edit changes. If none does, the pair is left out.
        """
        raise NotImplementedError

    def records(self, tokens: Int[Array, " time"]) -> Int[Array, " time"]:
        """Numbers the tokens by their record, with -1 in the query. By default each stands alone.

        The tokens that share a record with an edited one are its anchors.
        """
        return sampled_pairs.single_records(tokens, self.query_marker)

    # What follows is the framework's side, and is derived from the members above. The shipped tasks
    # override some of it, to share compilations between splits and to keep their released rows.

    config: TaskConfig  # Set by `make_task`.
    missing_splits: Mapping[str, str] = MappingProxyType({})  # Those ruled out here, and why.
    warnings: tuple[str, ...] = ()  # Stored and shown with every result.
    query_corruptions: tuple[str, ...] = ()  # These leave nothing to find in the document.
    scored_hops: tuple[int, ...] = (0,)  # 0 if the task has no hops.
    feeds_back: bool = False  # Whether each answer is the next input, as on a scratchpad.
    shares_documents: bool = False  # Whether training asks several queries of one document.
    named_by: tuple[str, ...] = ()
    hint_name: str = "hints"
    feature_names: Mapping[str, str] = MappingProxyType({})  # In data sets, for parts of `hidden`.
    data_set_family: str = ""  # The TFDS builder's name, if it is not the task's.

    @cached_property
    def shifted_splits(self) -> tuple[str, ...]:
        """Those that are out of distribution. Some may be missing."""
        return tuple(split for split in self.splits if split not in MAIN_SPLITS)

    @property
    def document_corruptions(self) -> list[str]:
        """The corruptions that edit the document. Sig rests on the first."""
        return [name for name in self.corruptions if name not in self.query_corruptions]

    @cached_property
    def query_marker(self) -> int | None:
        """The number of the token between the document and the query."""
        return None if self.query_start is None else self.token_names().index(self.query_start)

    @cached_property
    def token_parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """What each token is made of (a key, a role), padded with -1."""
        return np.arange(len(self._names))[:, None]

    @cached_property
    def num_answers(self) -> int:
        """Targets are the first this many tokens of the vocabulary."""
        return len(self._names)

    @cached_property
    def has_aids(self) -> bool:
        """Whether the curriculum applies."""
        return type(self).sample_with_hints is not Task.sample_with_hints

    @cached_property
    def independent_errors(self) -> bool:
        """One mistake may spoil the rest of its row, unless a row has one answer."""
        return all(self.measured_floors.of(split).most_answers <= 1 for split in self.splits)

    @property
    def floor_kind(self) -> str:
        """`exact`, or `measured` if the floor of any split is."""
        is_exact = all(self.exact_floor(split) is not None for split in self.splits)
        return "exact" if is_exact else "measured"

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What a reader of the results should know of the task."""
        return {}

    def details(self) -> dict[str, Any]:
        """More facts, which `data describe` prints and no trial stores."""
        return {}

    @cached_property
    def shortcut(self) -> dict[str, Any] | None:
        """The `name` and test `accuracy` of a guess that reads the query, and beats the floor."""
        return None

    @cached_property
    def ladder(self) -> Ladder | None:
        """The rungs that training climbs, if there are any."""
        return None

    def rungs_up_to_itself(self) -> dict[str, Any]:
        """The fields that give it a ladder whose top is the task itself. Empty if none can."""
        return {}

    @property
    def rung_tasks(self) -> tuple[Task, ...]:
        """The task of each rung, or nothing without a ladder."""
        return tuple(rung.task for rung in self.ladder.rungs) if self.ladder else ()

    def token_name(self, token: int) -> str:
        """The token as `atrpp data sample` prints it."""
        return self._names[token]

    def token_names(self, most: int | None = None) -> list[str]:
        """The vocabulary, or its first `most` tokens."""
        return [self.token_name(token) for token in range(len(self.token_parts))[:most]]

    def sequence_length(self, split: str) -> int:
        """The padded length of the split's longest form of example."""
        return sampled.length_of(self, split)

    def floor(self, split: str) -> float:
        """The exact floor, or else the measured accuracy of a guess."""
        exact = self.exact_floor(split)
        if exact is None:
            return self.measured_floors.of(split).whole
        if self.config.source:  # Tests hold the shipped tasks' floors to this.
            self.measured_floors.check_declared(split, float(exact))
        return float(exact)

    def idle_fields(self) -> dict[str, str]:
        """Each of the task's fields that another one turns off, with the cause."""
        return {}

    def training_example(self, key: PRNGKeyArray, hint_rate: Any, aids: Aids) -> Example:
        """Pure and jittable. With no hints and no aids, this is the task itself."""
        return sampled.training_example(self, key, hint_rate)

    def hardest(self, examples: Example) -> Bool[Array, "*batch answers"]:
        """The answers whose accuracy paces the curriculum."""
        return examples.scored

    def evaluation_batch(self, keys: PRNGKeyArray, split: str) -> Example:
        """One example for each key, compiled."""
        return sampled.batch(self, keys, split)

    def evaluation_count(self, split: str, config: EvalConfig) -> int:
        """How many examples of the split a model is scored on."""
        return config.examples

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """The rows of the accuracy breakdown."""
        for name, value, members in sampled.groups(self.breakdown, examples):
            floor = self.measured_floors.of(split).by_group.get((name, value), self.floor(split))
            yield Subset(name, str(value), members, floor)

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """One attempt at a pair for each key, as NumPy arrays."""
        clean = self.fetch(self.evaluation_batch(keys, split), len(keys))
        return sampled_pairs.pair_batch(self, keys, clean, corruption)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """Each is `record/field`. The record `other` has no bearing on either answer."""
        return sampled_pairs.ROLES

    def lookups(self, examples: Example) -> Lookups | None:
        """The records behind the examples, for the certificate's `program`, if keys find them."""
        return None

    def diagram(self, tokens: Sequence[str]) -> Diagram | None:
        """The structure behind an example's token names, if there is one to draw."""
        return None

    def read_file(self, path: str) -> Example:
        """The rows of `eval.file`."""
        raise bad_value("eval.file", path, "only task.name=flipflop reads a file; leave this empty")

    def check_split(self, split: str) -> None:
        """Refuses a split that the task does not have."""
        if split in self.missing_splits:
            raise bad_value("split", split, self.missing_splits[split])
        if split not in self.splits:
            raise bad_value("split", split, f"unknown; {choose_from(split, self.splits)}")

    def check_valid(self, valid: bool) -> None:
        """Says what is wrong, if the sampler has given an example that is not `valid`."""
        if not valid:
            raise sampled.out_of_range(self, "sample")

    def fetch(self, batch: Example, count: int) -> Example:
        """Copies the first `count` examples to the host, and refuses any that are not valid."""
        batch = select(jax.device_get(batch), slice(count))
        self.check_valid(bool(batch.valid.all()))
        return batch

    def batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """The first `count` evaluation examples of a split, as NumPy batches."""
        self.check_split(split)
        for keys, used in key_batches(seed, split, count):
            yield self.fetch(self.evaluation_batch(keys, split), used)

    def examples(self, split: str, seed: int, count: int) -> Example:
        """The first `count` evaluation examples of a split, as one NumPy batch."""
        return concatenate(list(self.batches(split, seed, count)))

    def plain_batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """Batches in which `train` has the form that training takes, but none of its aids."""
        if split != "train":
            return self.batches(split, seed, count)
        draws = key_batches(seed, split, count)
        return (self.fetch(_training_batch(self, keys), used) for keys, used in draws)

    @cached_property
    def _names(self) -> list[str]:
        return [str(name) for name in self.vocabulary]

    @cached_property
    def measured_floors(self) -> MeasuredFloors:
        """What a guess by position scores on each split."""
        return MeasuredFloors(self)


@partial(jax.jit, static_argnums=0)
def _training_batch(task: Task, keys: PRNGKeyArray) -> Example:
    return jax.vmap(lambda key: task.training_example(key, 0.0, {}))(keys)

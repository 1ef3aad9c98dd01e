"""A task as its author writes it. `built.py` has all that the framework derives from that."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks import parameters
from atrpp_jax.tasks.algorithm import Machine, Needed, Variable
from atrpp_jax.tasks.curriculum import aid, aids_in
from atrpp_jax.tasks.examples import Example, Lookups, PairBatch, Subset
from atrpp_jax.tasks.host_seeds import seeded
from atrpp_jax.tasks.ladder import Ladder

MAIN_SPLITS = ("train", "validation", "test")


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(option, aid))
class Task:
    """A vocabulary and a sampler. Each annotated field is an option, set as `task.OPTION`.

    A subclass needs `vocabulary`, and either `generate` in plain Python or `sample` in JAX. All
    else is optional. The members here are its hooks, and the framework reads no other. An attribute
    may also be a property, or be set in `setup`.

    Attributes:
      vocabulary: The name of each token, or a `Tokens`.
      splits: `train`, `validation` and `test`, then any that are out of distribution. It may be a
        dictionary from each name to a `Split`.
      breakdown: Names of integer features from `sample`. Accuracy is reported for each value.
      training_only: Fields that shape the `train` split alone. Trials that differ only in these
        are ranked together.
      corruptions: What each edit of `corrupt` does, by its name. Sig rests on the first. Without
        any, there is no signature.
      query_start: The token between the document and the query, if there is one.
      has_anchors: Whether `records` bind keys to values, so that a verdict makes sense.
      scored_hops: How many pointers a query follows before it reads a value, in rising order. If
        there are several counts, `sample` gives each example's as the feature `hops`.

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

    vocabulary: Sequence[str] | Tokens = ()
    splits: Sequence[str] | Mapping[str, Split] = MAIN_SPLITS
    breakdown: tuple[str, ...] = ()
    training_only: tuple[str, ...] = ()
    corruptions: Mapping[str, str] = MappingProxyType({})
    query_start: str | None = None
    has_anchors: bool = False
    scored_hops: tuple[int, ...] = (0,)

    _own_init = None  # Any `__init__` that a subclass's author wrote.

    def __init_subclass__(cls) -> None:
        cls._own_init = vars(cls).get("__init__")
        if generates(cls):
            parameters.declare_as_fields(cls, reserved=HOOKS)
            if cls._own_init:  # `__post_init__` calls it, once the fields are set.
                delattr(cls, "__init__")
        annotations = cls.__annotations__
        for name in Task.__annotations__:  # They are no options, even with a type.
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
        for declared in aids_in(type(self)):  # `sample_with_hints` alone is given their values.
            setattr(self, declared.field, 0.0)
        if not generates(type(self)):
            self.setup()
            return
        if vars(self).get("_is_started"):  # Its fields have just been set a second time.
            remedy = "its __init__ calls that of another Task; rename both to setup"
            raise bad_value("task", type(self).__name__, remedy)
        self._is_started = True
        with seeded([0]):  # So a table that is drawn here is the same in every process.
            if init := parameters.own_init(type(self)):
                init(self, **parameters.field_values(self, parameters.of_own_init(type(self))))
            self.setup()

    # Examples.

    def setup(self) -> None:
        """Runs once the fields are set. Raise an InputError here for values that do not fit."""

    def generate(self, rng: np.random.Generator, split: Any) -> tuple[Any, ...]:
        """One example, or a batch of them, in NumPy or plain Python. It stands in for `sample`.

        Draw from `rng`, or from the global `np.random`, `random` or `torch`, which are seeded too.
        Further parameters with defaults are options, as are those of an `__init__`. One that is
        named `seed` gets a new integer in each call.

        Returns:
          `tokens` and `targets`, as `sample` does, but examples may differ in length. Each may be a
          list, an array or a string, of names in the vocabulary or indices into it. A target of
          None, -1 or -100 asks for nothing, and a single target is asked at the last token. A
          dictionary of integer features may follow.
        """
        raise NotImplementedError

    def sample(self, key: PRNGKeyArray, split: Any) -> tuple[Any, ...]:
        """One example, drawn with `jax.random` from `key`. It runs under `jit` and `vmap`.

        Returns:
          `tokens` and `targets`: integers of shape `[time]` that index the vocabulary. The model
          must give `targets[t]` when it has read `tokens[: t + 1]`, and -1 asks for nothing. Each
          split has one length. A dictionary of arrays may follow: features, which models never see,
          for `breakdown`, `lookups` and data sets.

          `targets` may also be a dictionary of arrays of one length. `answers` is the targets, and
          the rest are optional: `positions` says where each is asked, `scored` which of them count
          towards accuracy, and `guesses` what a rule that does not solve the task would answer.

          In place of all these it may give an `Example`, which the framework takes as it is.
        """
        raise NotImplementedError

    def training_example(self, key: PRNGKeyArray) -> tuple[Any, ...]:
        """What training draws and a data set stores, if that is not what `train` is scored on.

        For example, training may ask many queries of a document, and evaluation one.
        """
        return self.sample(key, split_named(self, "train"))

    def sequence_length(self, split: str) -> int | None:
        """The tokens in a row, and for `train` in the longer of its forms. None: trace `sample`.

        With `generate`, it is the most that a row can have, which is otherwise estimated. With
        `sample`, it only saves time where a sweep has many sizes that are slow to trace.
        """
        return None

    def read_file(self, path: str) -> Example:
        """The rows of `eval.file`, as a batch of NumPy arrays. They are scored as `file`."""
        raise NotImplementedError

    # Help in training.

    def sample_with_hints(self, key: PRNGKeyArray, hint_rate: Float[Array, ""]) -> tuple[Any, ...]:
        """An easier training example. Defining this turns the curriculum on.

        `hint_rate` starts at `train.curriculum.hint_rate`, and falls as the model learns, by its
        accuracy on the answers that are scored here. Once it is 0, training draws from the task
        itself. But a task that declares an `aid` draws from here to the end.
        """
        raise NotImplementedError

    def ladder(self) -> Ladder | None:
        """Ever harder forms of the task, which training climbs. None: train on the task itself."""
        return None

    def rungs_up_to_itself(self) -> dict[str, Any]:
        """What `train.climb` sets: the fields that give it a `ladder` with the task at its top."""
        return {}

    # Accuracy.

    def exact_floor(self, split: str) -> float | None:
        """The best accuracy of a guess that does not solve the task. None: measure one."""
        return None

    def shortcut(self) -> dict[str, Any] | None:
        """The `name` and test `accuracy` of a guess that reads the query, and beats the floor."""
        return None

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """Further rows of the breakdown, each with its own floor, for a batch of NumPy arrays."""
        return iter(())

    # Interventions.

    def corrupt(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, " time"],
        targets: Int[Array, " time"],
        corruption: str,
    ) -> tuple[Any, ...]:
        """The example after a small edit: its new tokens, and their right targets.

        `targets` has the scored answer at each token, or -1, whatever form `sample` gave it.
        Patching follows the last answer that the edit changes. If none does, the pair is left out.
        With `role_names`, a third value `{"roles": ...}` gives each token's index into those.

        With `generate`, this is plain Python too. It gets an `rng` in place of `key`, and copies of
        the tokens and targets as `generate` gave them. It keeps their length, or returns None.
        """
        raise NotImplementedError

    def records(self, tokens: Int[Array, " time"]) -> Int[Array, " time"]:
        """Numbers the tokens by their record, with -1 in the query. By default each stands alone.

        The tokens that share a record with an edited one are its anchors.
        """
        marker = tokens_of(self).number_of(self.query_start)
        in_query = jnp.cumsum(tokens == (-1 if marker is None else marker)) > 0
        return jnp.where(in_query, -1, jnp.arange(len(tokens)))

    def role_names(self, hops: int) -> tuple[str, ...]:
        """The parts that a token can play in a pair, each as `record/field`, for the heatmaps.

        The record `other` must have no bearing on either answer: it is the signature's control.
        Without any, tokens are grouped by where they stand in relation to the edit.
        """
        return ()

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """In place of `corrupt` and `records`: one attempt at a pair for each key, in NumPy.

        An edit can then use what the tokens do not show. For the clean examples, call
        `atrpp_jax.tasks.sampled.draw(self, keys, split)`.
        """
        raise NotImplementedError

    def lookups(self, features: Any) -> Lookups | None:
        """One example as records that keys find, which gives the certificate its `program`.

        `features` is the third value from `sample`, or the `hidden` of an `Example`. This runs
        under `jit` and `vmap`.
        """
        return None

    def causal_variables(self) -> Mapping[str, Variable | Machine]:
        """Variables of the task's algorithm by name, for interchange interventions to look for.

        Each `Variable` joins the certificate's `program`, beside those that `lookups` implies. One
        `Machine` gives the certificate its `tracks`.
        """
        return {}

    def needed_records(
        self, tokens: Int[np.ndarray, " time"], position: int, features: Any
    ) -> Needed | None:
        """The records behind the answer at `position`, which the diagnosis moves and blanks.

        This is plain Python, and gets one example in NumPy, with `features` as in `lookups`.
        """
        return None

    # For the reader of the results.

    def details(self) -> Details:
        """What the framework cannot work out about the task, with the fields as they are."""
        return Details()

    def facts(self) -> dict[str, Any]:
        """Stored with each trial, and printed by `atrpp data describe`. JSON must hold them."""
        return {}


HOOKS = tuple(name for name in vars(Task) if not name.startswith("_"))


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens:
    """A vocabulary that is more than its names.

    Attributes:
      names: That of each token. An answer may have the name of a token that is no answer.
      answers: Targets are the first this many tokens, and so the model has that many logits.
      parts: Integers of shape `[tokens, parts]`, padded with -1. A token's embedding is the sum of
        those of its parts, so `ID:7` and `PAR:7` can share one. None: each has its own.
    """

    names: Sequence[str]
    answers: int
    parts: Int[np.ndarray, "tokens parts"] | None = None

    def number_of(self, name: str | None) -> int | None:
        """That of the first token with this name. None gives None."""
        return None if name is None else self.names.index(name)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """What `sample` gets in place of a split's name, so that splits can share a compilation.

    Attributes:
      numbers: Arrays or numbers, in any nesting. They are traced.
      size: A plain value that may set shapes, such as a number or a tuple.
        Splits of one size compile once.
    """

    numbers: Any = None
    size: Any = dataclasses.field(default=None, metadata={"static": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Details:
    """What a task may say of itself. Most need say nothing.

    Attributes:
      warnings: Shown with every result.
      missing_splits: Those of `splits` that the fields rule out, each with any remedy.
      idle_fields: Each field that another one turns off, with the cause.
      named_by: Fields that tables always show in the task's name.
      hint_name: What tables call its hints.
      floor_is_measured: Whether `exact_floor` gives the task's own estimate.
      independent_errors: Whether a binomial interval over its answers is valid. None: only if each
        example has one answer.
      shares_documents: Whether training asks several queries of a document. An example then counts
        as seen if its document was.
      feeds_back: Whether each answer is the next token, as on a scratchpad. Evaluation then
        decodes from the model's own answers.
      query_corruptions: Those that edit the query, and leave nothing to find in the document.
      if_not_valid: What to do about an `Example` that is not `valid`.
      certified_by: Groups of the breakdown in whose subsets a model may run different algorithms.
        The certificate scores each subset too.
    """

    warnings: tuple[str, ...] = ()
    missing_splits: Mapping[str, str] = dataclasses.field(default_factory=dict)
    idle_fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    named_by: tuple[str, ...] = ()
    hint_name: str = "hints"
    floor_is_measured: bool = False
    independent_errors: bool | None = None
    shares_documents: bool = False
    feeds_back: bool = False
    query_corruptions: tuple[str, ...] = ()
    if_not_valid: str = ""
    certified_by: tuple[str, ...] = dataclasses.field(default=(), repr=False)


def defines(task: Task, hook: str) -> bool:
    """Whether the task's class has a method of its own for that hook."""
    return getattr(type(task), hook) is not getattr(Task, hook)


def generates(kind: Any) -> bool:
    """Whether a class's examples come from `generate`. Beside `sample`, that name is no hook."""
    is_defined = kind.generate is not Task.generate and callable(kind.generate)
    return is_defined and kind.sample is Task.sample


def split_named(task: Task, name: str) -> str | Split:
    """What `sample` gets for the split."""
    split = task.splits[name] if isinstance(task.splits, Mapping) else None
    return split if isinstance(split, Split) else name


@lru_cache(maxsize=1024)
def tokens_of(task: Task) -> Tokens:
    """The task's vocabulary, in whichever form it gives it."""
    if isinstance(vocabulary := task.vocabulary, Tokens):
        return vocabulary
    names = [str(name) for name in vocabulary]
    return Tokens(names, answers=len(names))

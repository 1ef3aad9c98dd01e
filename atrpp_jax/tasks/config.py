"""The settings of a task, and of the examples that it is evaluated on."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from atrpp_jax.settings import LARGEST_SEED, Values, setting

# Filled in for a user's task: hashes of the code that training uses, and of all its code.
SOURCE_FIELDS = ("source", "analysis_source")
# They give a shipped task a ladder, and change none of its own examples.
_LADDER_FIELDS = ("rung_records", "rung_hops")


@dataclasses.dataclass(frozen=True)
class TaskConfig:
    """A task's name and the values of all its fields, which read as attributes. It has no code."""

    name: str
    options: Values
    source: str = ""
    analysis_source: str = ""

    def __getattr__(self, name: str) -> Any:
        options = self.__dict__.get("options", {})
        if name not in options:
            raise AttributeError(f"the task has no field {name!r}")
        return options[name]

    @property
    def training_fields(self) -> dict[str, Any]:
        """All that can shape the trained weights."""
        code = {"source": self.source} if self.source else {}
        return {"name": self.name, **self.options, **code}

    def as_dict(self) -> dict[str, Any]:
        """As a config gives it, and as a record stores it."""
        code = {"analysis_source": self.analysis_source} if self.source else {}
        return {**self.training_fields, **code}

    def updated(self, fields: Mapping[str, Any]) -> TaskConfig:
        """With new values for those fields. It checks nothing."""
        return dataclasses.replace(self, options=Values({**self.options, **fields}))

    def without_ladder(self) -> TaskConfig:
        """The task on which Sig is measured, however training climbed to it."""
        if self.source:
            return self
        return self.updated({name: () for name in _LADDER_FIELDS if name in self.options})

    def evaluated_fields(self, training_only: Collection[str]) -> dict[str, Any]:
        """All that can shape the test examples, their floors and their corruptions."""
        left_out = (*training_only, "source")
        return {name: value for name, value in self.as_dict().items() if name not in left_out}


class Aid(NamedTuple):
    """A field of a task that makes training examples easier, as `aid` declares it."""

    field: str
    words: str  # For tables. `str.format` fills in the value.
    needs_hints: bool


class Traits(NamedTuple):
    """What tables need to know of a task. It is stored, so that they need none of its code."""

    training_only: tuple[str, ...]  # Fields that shape training examples alone.
    named_by: tuple[str, ...]  # Fields that always show in the task's name.
    independent_errors: bool  # Whether a binomial interval over its answers is valid.
    hint_name: str
    aids: tuple[Aid, ...]


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """Which examples a trained model is scored on."""

    examples: int = setting(2048, "Examples from each split.", minimum=2, maximum=10**7)
    seed: int = setting(0, "Every trial meets the same examples.", minimum=0, maximum=LARGEST_SEED)
    sparse_examples: int | None = setting(
        None,
        "Rows of flip-flop's sparse split, which have few reads. None: as many.",
        minimum=2,
        maximum=10**7,
    )
    file: str = setting("", "Flip-flop rows to evaluate too, as the split `file`.")
    diagnose: bool = setting(
        True, "Find why a model fails, and how it tracks a state.", affects_results=False
    )

    def examples_of(self, split: str) -> int:
        """How many examples of the split a model is scored on."""
        return (self.sparse_examples or self.examples) if split == "sparse" else self.examples

"""Tasks by name. Registering any name replaces what had it.

A config is that of a user's task exactly if it has a `source`. So a stored trial finds the right
code, whatever is registered under its name today.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.settings import Option, Values, check_is_group, checked_options, declared_options
from atrpp_jax.tasks.abilities.capacity import Capacity
from atrpp_jax.tasks.abilities.length import Length
from atrpp_jax.tasks.abilities.overwrite import Overwrite
from atrpp_jax.tasks.abilities.tracking import Tracking
from atrpp_jax.tasks.ancestry.atrpp import Atrpp
from atrpp_jax.tasks.ancestry.pointer_chasing import PointerChasing
from atrpp_jax.tasks.automata.task import Automata
from atrpp_jax.tasks.base import HOOKS, Task, generates
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.checks import check_class, check_is_not_shadowed
from atrpp_jax.tasks.config import SOURCE_FIELDS, TaskConfig, Traits
from atrpp_jax.tasks.curriculum import aids_in
from atrpp_jax.tasks.depo import Depo
from atrpp_jax.tasks.flipflop.task import FlipFlop
from atrpp_jax.tasks.generated import GeneratedTask
from atrpp_jax.tasks.mad.fuzzy_recall import FuzzyRecall
from atrpp_jax.tasks.mad.recall import InContextRecall, NoisyRecall
from atrpp_jax.tasks.mad.selective_copying import SelectiveCopying
from atrpp_jax.tasks.parity import Parity
from atrpp_jax.tasks.recall.mqar import Mqar
from atrpp_jax.tasks.recall.task import Recall
from atrpp_jax.tasks.recall.treecall import Treecall

DEFAULT_TASK = "atrpp"
SHIPPED_TASKS: dict[str, type[Task]] = {
    "atrpp": Atrpp,
    "pointer_chasing": PointerChasing,
    "flipflop": FlipFlop,
    "automata": Automata,
    "recall": Recall,
    "treecall": Treecall,
    "mqar": Mqar,
    "in_context_recall": InContextRecall,
    "noisy_recall": NoisyRecall,
    "fuzzy_recall": FuzzyRecall,
    "selective_copying": SelectiveCopying,
    "depo": Depo,
    "parity": Parity,
    "capacity": Capacity,
    "overwrite": Overwrite,
    "tracking": Tracking,
    "length": Length,
}
TASKS = dict(SHIPPED_TASKS)

_NOT_YET_HASHED = "own"  # The `source` of a user's task, until its code has been hashed.
_RESERVED = tuple(name for name in HOOKS if name != "generate")  # A sampler may have such a field.


def register_task(name: str, task: type[Task]) -> None:
    """Makes a subclass of `Task` available to `default_config`, and as `task.name`.

    Args:
      name: Letters, digits and underscores, with a letter first.
      task: The class. It replaces any task that has this name, even a shipped one. Stored trials
        of the two are never pooled.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise bad_value("name", name, "use letters, digits and underscores, with a letter first")
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise bad_value("task", task, "give a subclass of atrpp_jax.Task")
    check_class(task)
    TASKS[name] = task


def task_class(name: Any) -> type[Task]:
    """The class that is registered under this name now."""
    if not isinstance(name, str) or name not in TASKS:
        remedy = f"unknown; register a task of your own first, or {choose_from(name, TASKS)}"
        raise bad_value("task.name", name, remedy)
    return TASKS[name]


def is_shipped_task(config: TaskConfig) -> bool:
    """False for a user's task, even one with a shipped name, registered or in a stored trial."""
    return not config.source


def class_of(config: TaskConfig) -> type[Task]:
    """The class that a config stands for."""
    return _own_class(config.name) if config.source else SHIPPED_TASKS[config.name]


def task_options(kind: Any) -> dict[str, Option]:
    """The fields of a task's class that a config can set."""
    return declared_options(kind, reserved=_RESERVED)


def task_defaults(name: Any) -> dict[str, Any]:
    """The task's name, and the default of each of its fields."""
    options = task_options(task_class(name))
    return {"name": name, **{field: declared.default for field, declared in options.items()}}


def parse_task(values: Any) -> TaskConfig:
    """The `task` group of a config, with types and ranges checked and defaults filled in."""
    check_is_group("task", values)
    name = values.get("name", DEFAULT_TASK)
    if task_class(name) is SHIPPED_TASKS.get(name) and not values.get("source"):
        return _parsed(name, task_class(name), values)
    given = {field: value for field, value in values.items() if field not in SOURCE_FIELDS}
    return dataclasses.replace(_parsed(name, _own_class(name), given), source=_NOT_YET_HASHED)


def stored_task(values: Mapping[str, Any]) -> TaskConfig:
    """The task of a stored trial. A user's is taken as it stands, with or without its code."""
    if "source" not in values:
        name = values.get("name", DEFAULT_TASK)
        if name not in SHIPPED_TASKS:
            raise bad_value("task.name", name, f"unknown; {choose_from(name, SHIPPED_TASKS)}")
        return _parsed(name, SHIPPED_TASKS[name], values)
    options = dict(values)
    name, source, analysis_source = (options.pop(field) for field in ("name", *SOURCE_FIELDS))
    return TaskConfig(name, Values(options), source, analysis_source)


def aids_of(config: TaskConfig) -> dict[str, float]:
    """The value of each of the task's aids."""
    names = [aid.field for aid in aids_in(class_of(config))]
    return {name: config.options[name] for name in names if name in config.options}


def without_aids(config: TaskConfig) -> TaskConfig:
    """With every aid at 0."""
    return config.updated(dict.fromkeys(aids_of(config), 0.0))


def make_task(config: TaskConfig) -> BuiltTask:
    """Configs that differ at most in their aids give one object, and so share compilations.

    Its aids are 0. Training passes their values to the compiled step, as it does the learning rate.
    """
    kind: Any = class_of(config)
    return _shared_task(without_aids(config), kind)


def fresh_task(config: TaskConfig, kind: type[Task]) -> BuiltTask:
    """A new object, which has traced and compiled nothing."""
    definition = kind(**checked_options(task_options(kind), config.options, "task"))
    check_is_not_shadowed(definition)
    return (GeneratedTask if generates(kind) else BuiltTask)(definition, config)


_shared_task = lru_cache(maxsize=256)(fresh_task)


def traits_of(task: BuiltTask) -> Traits:
    """What a trial stores of its task, for tables."""
    aids, details = aids_in(type(task.definition)), task.details
    training_only = (*task.definition.training_only, *(aid.field for aid in aids))
    return Traits(training_only, details.named_by, task.independent_errors, details.hint_name, aids)


def _parsed(name: str, kind: type[Task], values: Mapping[str, Any]) -> TaskConfig:
    options = task_options(kind)
    given = {field: value for field, value in values.items() if field != "name"}
    defaults = {field: declared.default for field, declared in options.items()}
    return TaskConfig(name, Values(defaults | checked_options(options, given, "task")))


def _own_class(name: str) -> type[Task]:
    """The user's class of that name. The shipped task must never stand in for it."""
    if task_class(name) is SHIPPED_TASKS.get(name):
        remedy = "this is not the shipped task of that name; register a task of your own first"
        raise bad_value("task.name", name, remedy)
    return task_class(name)

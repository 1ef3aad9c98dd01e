"""Tasks by name."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.settings import Option, Values, check_is_group, checked_options, declared_options
from atrpp_jax.tasks.ancestry.atrpp import Atrpp
from atrpp_jax.tasks.ancestry.extended.task import ExtendedAtrpp, is_extended
from atrpp_jax.tasks.ancestry.pointer_chasing import PointerChasing
from atrpp_jax.tasks.automata.task import Automata
from atrpp_jax.tasks.base import HOOKS, Task
from atrpp_jax.tasks.config import SOURCE_FIELDS, TaskConfig, Traits
from atrpp_jax.tasks.depo import Depo
from atrpp_jax.tasks.flipflop.task import FlipFlop
from atrpp_jax.tasks.mad.fuzzy_recall import FuzzyRecall
from atrpp_jax.tasks.mad.recall import InContextRecall, NoisyRecall
from atrpp_jax.tasks.mad.selective_copying import SelectiveCopying
from atrpp_jax.tasks.parity import Parity
from atrpp_jax.tasks.recall.arora_treecall import AroraTreecall
from atrpp_jax.tasks.recall.mqar import Mqar
from atrpp_jax.tasks.recall.task import Recall
from atrpp_jax.tasks.recall.treecall import Treecall

DEFAULT_TASK = "atrpp"
_RESERVED_TASKS: dict[str, type[Task]] = {
    "atrpp": Atrpp,
    "pointer_chasing": PointerChasing,
    "flipflop": FlipFlop,
    "automata": Automata,
    "recall": Recall,
    "treecall": Treecall,
}
# A user may have had these names first, so a task that is registered under one takes its place.
_REPLACEABLE_TASKS: dict[str, type[Task]] = {
    "mqar": Mqar,
    "in_context_recall": InContextRecall,
    "noisy_recall": NoisyRecall,
    "fuzzy_recall": FuzzyRecall,
    "selective_copying": SelectiveCopying,
    "depo": Depo,
    "parity": Parity,
}
SHIPPED_TASKS = _RESERVED_TASKS | _REPLACEABLE_TASKS
TASKS = dict(SHIPPED_TASKS)

# The `source` of a user's task that has a shipped one's name, until its code has been hashed.
_NOT_YET_HASHED = "own"

_MEMBERS = {name for name in vars(Task) if not name.startswith("__")}
_RESERVED = (_MEMBERS - set(HOOKS)) | {"config", "name", *SOURCE_FIELDS}


def register_task(name: str, task: type[Task]) -> None:
    """Makes a subclass of `Task` available to `default_config`, and as `task.name`.

    Args:
      name: Letters, digits and underscores, with a letter first.
      task: The class. Registering a name again replaces it from then on. That goes for a shipped
        task too, but for `atrpp`, `pointer_chasing`, `flipflop`, `automata`, `recall`, `treecall`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise bad_value("name", name, "use letters, digits and underscores, with a letter first")
    if name in _RESERVED_TASKS:
        raise bad_value("name", name, "a shipped task has this name; choose another")
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise bad_value("task", task, "give a subclass of atrpp_jax.Task")
    _check_members(task)
    TASKS[name] = task


def task_class(name: Any) -> type[Task]:
    """The class that is registered under this name now."""
    if not isinstance(name, str) or name not in TASKS:
        remedy = f"unknown; register a task of your own first, or {choose_from(name, TASKS)}"
        raise bad_value("task.name", name, remedy)
    return TASKS[name]


def is_shipped_task(config: TaskConfig) -> bool:
    """False for a user's task, even one with a shipped name, registered or in a stored trial."""
    return config.name in SHIPPED_TASKS and not config.source


def task_options(kind: Any) -> dict[str, Option]:
    """The fields of a task's class that a config can set."""
    return declared_options(kind, reserved=HOOKS)


def task_defaults(name: Any) -> dict[str, Any]:
    """The task's name, and the default of each of its fields."""
    options = task_options(task_class(name))
    return {"name": name, **{field: declared.default for field, declared in options.items()}}


def parse_task(values: Any) -> TaskConfig:
    """The `task` group of a config, with types and ranges checked and defaults filled in."""
    check_is_group("task", values)
    name = values.get("name", DEFAULT_TASK)
    kind = task_class(name)
    if values.get("source") and name in _REPLACEABLE_TASKS:
        kind = _own_class(name)
    if kind is SHIPPED_TASKS.get(name):
        return _parsed(name, kind, values)
    given = {field: value for field, value in values.items() if field not in SOURCE_FIELDS}
    source = _NOT_YET_HASHED if name in SHIPPED_TASKS else ""
    return dataclasses.replace(_parsed(name, kind, given), source=source)


def stored_task(values: Mapping[str, Any]) -> TaskConfig:
    """The task of a stored trial. A user's is taken as it stands, with or without its code."""
    if "source" not in values:
        name = values.get("name", DEFAULT_TASK)
        return _parsed(name, SHIPPED_TASKS.get(name) or task_class(name), values)
    options = dict(values)
    name, source, analysis_source = (options.pop(field) for field in ("name", *SOURCE_FIELDS))
    return TaskConfig(name, Values(options), source, analysis_source)


def make_task(config: TaskConfig) -> Task:
    """Equal configs give the same object, and so share their compilations."""
    kind: Any = SHIPPED_TASKS[config.name] if is_shipped_task(config) else _own_class(config.name)
    if kind is Treecall and "rules" in config.options:
        kind = AroraTreecall
    if kind is Atrpp and is_extended(config):
        kind = ExtendedAtrpp
    return _shared_task(config, kind)


def left_out_fields(config: TaskConfig) -> dict[str, Any]:
    """The fields that the config leaves out because they are at their defaults, with those.

    A shipped task gained them after its release, and so its trials and data sets keep their names.
    """
    options = task_options(SHIPPED_TASKS[config.name]) if is_shipped_task(config) else {}
    return {field: options[field].default for field in options if field not in config.options}


def fresh_task(config: TaskConfig, kind: type[Task]) -> Task:
    """A new object, which has traced and compiled nothing."""
    task = kind(**checked_options(task_options(kind), config.options, "task"))
    task.config = config
    return task


_shared_task = lru_cache(maxsize=256)(fresh_task)


def traits_of(task: Any) -> Traits:
    """Those of a task, or of a shipped task's class."""
    return Traits(*(getattr(task, name) for name in Traits._fields))


def _parsed(name: str, kind: type[Task], values: Mapping[str, Any]) -> TaskConfig:
    options = task_options(kind)
    given = {field: value for field, value in values.items() if field != "name"}
    defaults = {field: declared.default for field, declared in options.items()}
    fields = defaults | checked_options(options, given, "task")
    for field, declared in options.items():
        if not declared.rules.get("counts_at_default", True) and fields[field] == declared.default:
            del fields[field]
    return TaskConfig(name, Values(fields))


def _own_class(name: str) -> type[Task]:
    """The user's class of that name. The shipped task must never stand in for it."""
    if task_class(name) is SHIPPED_TASKS.get(name):
        remedy = "this is not the shipped task of that name; register a task of your own first"
        raise bad_value("task.name", name, remedy)
    return task_class(name)


def _check_members(task: Any) -> None:
    def refuse(remedy: str) -> Exception:
        return bad_value("task", task.__name__, remedy)

    own_classes = [base for base in task.__mro__ if base not in Task.__mro__]
    fields = {field.name for field in dataclasses.fields(task)} if own_classes else set()
    defined = fields.union(*(vars(base) for base in own_classes))
    for needed in ("vocabulary", "sample"):
        if needed not in defined:
            raise refuse(f"it has no {needed}; define it in the class")
    if "floor" in defined:
        raise refuse("Task uses the name floor; define exact_floor(self, split) in its place")
    methods = {name for name in HOOKS if callable(getattr(Task, name))}
    if taken := (defined & _RESERVED) | (fields & methods):
        raise refuse(f"Task uses the name {min(taken)}; rename yours")
    if task.__hash__ is not object.__hash__:
        raise refuse("a Task is a dataclass already; remove @dataclass, and any __eq__")

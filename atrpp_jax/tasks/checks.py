"""Refuses a task that would mislead. `running/task_code.py` has the checks that trace its code."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from atrpp_jax.devices import host_jit
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.tasks import algorithm_checks, parameters
from atrpp_jax.tasks.base import HOOKS, MAIN_SPLITS, Task, Tokens, defines, generates
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import SOURCE_FIELDS
from atrpp_jax.tasks.curriculum import aids_in
from atrpp_jax.tasks.examples import DRAW_SIZE, keys_from
from atrpp_jax.tasks.ladder import MOST_RUNGS
from atrpp_jax.tasks.pairs import pair_pages
from atrpp_jax.tasks.sampled import fault, fetch

MAX_VOCABULARY = 2**17

# `generate` is checked apart, since a task with `sample` may use that name as it likes.
_METHODS = tuple(name for name in HOOKS if callable(getattr(Task, name)) and name != "generate")
_SAMPLERS_ONLY = ("sample_with_hints", "training_example", "pair_batch")


def check_class(kind: Any) -> None:
    """A member that has a hook's name must be that hook, or it would be misread."""

    def refuse(remedy: str) -> Exception:
        return bad_value("task", kind.__name__, remedy)

    own_classes = [base for base in kind.__mro__ if base not in Task.__mro__]
    fields = {field.name for field in dataclasses.fields(kind)} if own_classes else set()
    defined = fields.union(*(vars(base) for base in own_classes))
    if not (defined & {"vocabulary", "setup"} or (generates(kind) and parameters.own_init(kind))):
        raise refuse("it has no vocabulary; define it in the class, as names or as range(SIZE)")
    if "sample" not in defined and not generates(kind):
        raise refuse("it has no sample or generate; define one of them in the class")
    if fault_of_generate := _fault_of_generate(kind, defined, fields):
        raise refuse(fault_of_generate)
    if "floor" in defined:
        raise refuse("nothing reads its floor; define exact_floor(self, split) in its place")
    if taken := fields & {*_METHODS, "name", *SOURCE_FIELDS}:
        raise refuse(f"Task uses the name {min(taken)}; rename yours")
    for name in defined.intersection(_METHODS):
        wanted = list(inspect.signature(getattr(Task, name)).parameters)
        is_bound = isinstance(inspect.getattr_static(kind, name), staticmethod | classmethod)
        if not _takes(getattr(kind, name), len(wanted) - is_bound):
            remedy = f"define it as {name}({', '.join(wanted)}), or rename yours"
            raise refuse(f"Task uses the name {name}; {remedy}")
    if kind.__hash__ is not object.__hash__:
        raise refuse("a Task is a dataclass already; remove @dataclass, and any __eq__")


def _fault_of_generate(kind: Any, defined: set[str], fields: set[str]) -> str:
    """Empty if it can be called, or is the helper of a `sample`."""
    if not generates(kind):
        sampler = next(base for base in kind.__mro__ if "sample" in vars(base))
        is_helper = getattr(sampler, "generate", Task.generate) is not Task.generate
        has_form = "generate" in defined - fields and _takes(kind.generate, 3)
        if has_form and not is_helper and issubclass(sampler, Task):
            return "it inherits sample, so its generate would not run; derive it from Task"
        return ""
    if traced := defined.intersection(_SAMPLERS_ONLY):
        return f"its {min(traced)} goes with sample, and it has generate; remove that hook"
    later = parameters.of_generate(kind)
    is_bound = isinstance(inspect.getattr_static(kind, "generate"), staticmethod | classmethod)
    if not _takes(kind.generate, 3 - is_bound, **later):
        return "Task uses the name generate; define it as generate(self, rng, split)"
    generating = {name: p for name, p in later.items() if name != parameters.SEED}
    for method, wanted in (("generate", generating), ("__init__", parameters.of_own_init(kind))):
        for name, parameter in wanted.items():
            if parameter.default is parameter.empty and name not in fields:
                return f"the parameter {name} of its {method} has no default; give it one"
    return ""


def check_is_not_shadowed(task: Task) -> None:
    """`setup` must not put a table of its own where a hook is."""
    for name in vars(task).keys() & set(_METHODS):
        if not callable(vars(task)[name]):
            raise fault(task, f"Task uses the name {name}; rename your self.{name}")


def check_attributes(task: Task, options: Mapping[str, Any]) -> None:
    """Those hooks that are no methods. `options` are the task's fields."""
    _check_vocabulary(task)
    _check_corruptions(task)
    algorithm_checks.check_names(task)
    for member in ("splits", "breakdown", "training_only", "corruptions"):
        names = getattr(task, member)
        is_plain = all(isinstance(name, str) and name.isidentifier() for name in names)
        if isinstance(names, str | set) or not is_plain or len(set(names)) < len(names):
            remedy = "list names of letters, digits and underscores, each once"
            raise fault(task, f"its {member} are {names!r}; {remedy}")
    splits = set(task.splits) - set(task.details().missing_splits)
    if not set(MAIN_SPLITS) <= splits or {"file", "all"} & splits:
        remedy = "list train, validation and test, and name no other `file` or `all`"
        raise fault(task, f"its splits are {tuple(task.splits)!r}; {remedy}")
    for name in task.training_only:
        if name not in options:
            raise fault(task, f"its training_only names {name!r}; {choose_from(name, options)}")
    if not isinstance(task.scored_hops, tuple) or not _is_rising(task.scored_hops, least=0):
        remedy = "give a tuple of hop counts in rising order, or rename yours"
        raise fault(task, f"its scored_hops are {task.scored_hops!r}; {remedy}")
    if aids_in(type(task)) and not defines(task, "sample_with_hints"):
        raise fault(task, "it has an aid, which only sample_with_hints can read; define that")
    for hops in task.scored_hops:
        names = task.role_names(hops)
        if isinstance(names, str) or not all(str(name).count("/") == 1 for name in names):
            raise fault(task, f"its role_names are {names!r}; give each as 'record/field'")


def check_ladder(task: BuiltTask) -> None:
    """One model must fit every rung."""
    if not task.ladder:
        return
    levels = [rung.level for rung in task.ladder.rungs]
    if not _is_rising(levels, least=1) or len(levels) > MOST_RUNGS:
        remedy = f"give 1 to {MOST_RUNGS} whole numbers from 1 up, in rising order"
        raise fault(task.definition, f"its ladder has the levels {levels}; {remedy}")
    for level, rung in task.ladder.rungs:
        check_attributes(rung.definition, task.config.options)
        if generates(type(rung.definition)) != task.is_generated:
            remedy = "give the task and every rung sample, or give them all generate"
            raise fault(
                task.definition, f"the rung {level} of its ladder draws otherwise; {remedy}"
            )
        if _language(rung) != _language(task) or rung.has_aids != task.has_aids:
            problem = f"the rung {level} of its ladder has another vocabulary, query_start or hints"
            raise fault(task.definition, f"{problem}; give every rung those of the highest")


def check_examples(task: BuiltTask, seed: int, with_pairs: bool) -> None:
    """The faults that show only in values. This compiles the samplers."""
    for split in task.splits:
        task.floor(split)  # It refuses wrong numbers, and a task that a guess would solve.
    for rung in task.rung_tasks:
        rung.floor("test")
    for form in task.rung_tasks or [task]:
        _check_training_examples(form)
    # `program` is also measured on rungs with more hops than the task has.
    higher = {rung.scored_hops[-1]: rung for rung in task.rung_tasks}
    higher = {hops: rung for hops, rung in higher.items() if hops > task.scored_hops[-1]}
    for form in (task, *higher.values()) if with_pairs else ():
        _check_pairs(form, seed)
    for form in (task, *task.rung_tasks):
        algorithm_checks.check_machine(form, seed)
        algorithm_checks.check_needed_records(form, seed)


def _check_pairs(task: BuiltTask, seed: int) -> None:
    for name in task.corruptions:
        for hops in task.scored_hops:
            page = next(pair_pages(task, "test", name, hops, seed, DRAW_SIZE), None)
            if page is None:
                problem = f"its corruption {name} never changes an answer after the edit"
                raise fault(task.definition, f"{problem}; mend corrupt")
            algorithm_checks.check_lookups(task, page[0], hops)
            algorithm_checks.check_variables(task, page[0])


def _check_training_examples(task: BuiltTask) -> None:
    """Those that no split holds. They are drawn with every hint, and with the aids' defaults."""
    definition = task.definition
    hook = "sample_with_hints" if task.has_aids else "training_example"
    if defines(definition, hook):
        aids = {
            aid.field: getattr(type(definition), aid.field) for aid in aids_in(type(definition))
        }
        draw = host_jit(jax.vmap(lambda key: task.training_example(key, 1.0, aids)))
        fetch(definition, draw(keys_from(0, "check", 0)), DRAW_SIZE, hook)


def _check_vocabulary(task: Task) -> None:
    vocabulary: Any = task.vocabulary
    names = vocabulary.names if isinstance(vocabulary, Tokens) else vocabulary
    if isinstance(names, set | frozenset) or not hasattr(names, "__len__"):
        problem = f"its vocabulary is a {type(names).__name__}"
        raise fault(task, f"{problem}; give a tuple of names, or a property that does")
    if not 2 <= len(names) <= MAX_VOCABULARY:
        problem = f"its vocabulary has {len(names):,} tokens"
        raise fault(task, f"{problem}; give from 2 to {MAX_VOCABULARY:,}")
    names, answers = [str(name) for name in names], len(names)
    if isinstance(vocabulary, Tokens):
        answers, parts = vocabulary.answers, vocabulary.parts
        has_a_row_each = parts is None or (np.ndim(parts) == 2 and len(parts) == len(names))
        if not 1 <= answers <= len(names) or not has_a_row_each:
            remedy = "give at most that many answers, and a row of parts for each"
            raise fault(task, f"its Tokens have {len(names)} names; {remedy}")
    if len(set(names[:answers])) + len(set(names[answers:])) < len(names):
        raise fault(task, "its vocabulary repeats a name; give each token its own")
    if task.query_start is not None and task.query_start not in names:
        remedy = choose_from(task.query_start, names[:200])
        raise fault(task, f"its query_start={task.query_start!r} is no token; {remedy}")


def _check_corruptions(task: Task) -> None:
    if not isinstance(task.corruptions, Mapping):
        remedy = "give a dictionary from each name to what it does"
        raise fault(task, f"its corruptions are {task.corruptions!r}; {remedy}")
    if defines(task, "corrupt") and defines(task, "pair_batch"):
        raise fault(task, "it has both corrupt and pair_batch, and only one can act; remove one")
    if bool(task.corruptions) != (defines(task, "corrupt") or defines(task, "pair_batch")):
        raise fault(task, "it has only one of corruptions and corrupt; define both")
    if defines(task, "lookups") and not task.corruptions:
        raise fault(task, "its lookups are measured on pairs; define corruptions and corrupt too")


def _takes(method: Any, count: int, /, **named: Any) -> bool:
    """Whether it can be called with that many arguments, and those named."""
    try:
        inspect.signature(method).bind(*[None] * count, **named)
    except TypeError:
        return False
    return True


def _is_rising(numbers: Any, least: int) -> bool:
    are_whole = all(isinstance(number, int) and number >= least for number in numbers)
    return bool(numbers) and are_whole and all(a < b for a, b in itertools.pairwise(numbers))


def _language(task: BuiltTask) -> tuple[Any, ...]:
    return task.token_names(), task.num_answers, task.token_parts.tolist(), task.query_marker

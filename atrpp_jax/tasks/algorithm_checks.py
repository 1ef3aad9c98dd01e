"""Holds what a task says of its algorithm against its own examples.

A wrong description would give a certificate or a diagnosis of another task than the model learns.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from atrpp_jax.tasks.algorithm import Machine, Needed, Variable, run_machine
from atrpp_jax.tasks.base import Task, defines
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import DRAW_SIZE, Example, PairBatch, select
from atrpp_jax.tasks.pointers import ancestors, follow
from atrpp_jax.tasks.sampled import fault, returned_by

_TAKEN_NAMES = r"answer|(key|place)\d+"


def check_names(task: Task) -> None:
    """Those of its variables. This draws no example."""
    variables = returned_by(task, "causal_variables", dict, task.causal_variables())
    for name, variable in variables.items():
        if not str(name).isidentifier() or re.fullmatch(_TAKEN_NAMES, name):
            remedy = "use letters, digits and underscores, and not answer, key0 or place0"
            raise fault(task, f"its causal_variables name {name!r}; {remedy}")
        if not isinstance(variable, Variable | Machine):
            problem = f"its variable {name} is a {type(variable).__name__}"
            raise fault(task, f"{problem}; give a Variable or a Machine")
        if isinstance(variable, Variable) and not task.corruptions:
            remedy = "define corruptions and corrupt too"
            raise fault(task, f"its variable {name} is measured on pairs; {remedy}")
    if sum(isinstance(variable, Machine) for variable in variables.values()) > 1:
        raise fault(task, "it names several Machines; give one, whose state has all of theirs")


def check_lookups(task: BuiltTask, pairs: PairBatch, hops: int) -> None:
    """They must lead to each example's answer."""
    lookups = task.lookups(pairs.clean)
    if lookups is None:
        return
    ends = follow(ancestors(lookups.parent, hops)[:, -1], lookups.start[:, None])
    if (follow(lookups.value, ends) != pairs.clean.targets).any():
        problem = f"following its lookups for {hops} hops does not give the answer's token"
        raise fault(task.definition, f"{problem}; mend lookups or scored_hops")


def check_variables(task: BuiltTask, pairs: PairBatch) -> None:
    """With an example's own value, each must give that example's answer."""
    for name, answers in task.interchanges(pairs.clean).items():
        if (np.diagonal(answers) != pairs.clean.targets[:, 0]).any():
            problem = f"with its own value, the variable {name} does not give the answer's token"
            raise fault(task.definition, f"{problem}; mend its value or its answer")


def check_machine(task: BuiltTask, seed: int) -> None:
    """It must give every scored answer."""
    if not (machine := task.machine):
        return
    table, states = np.asarray(machine.table), len(machine.answers)
    in_range = (
        table.dtype.kind in "iu" and np.isin([machine.start, *table.flat], range(states)).all()
    )
    if table.shape != (states, len(machine.inputs)) or not in_range or machine.step < 1:
        remedy = f"give a state from 0 to {states - 1} for each of its answers and inputs"
        raise fault(task.definition, f"its Machine has a table of shape {table.shape}; {remedy}")
    if machine.longer != Machine._field_defaults["longer"] and machine.longer not in task.splits:
        remedy = f"name one of {', '.join(task.splits)}"
        raise fault(task.definition, f"its Machine has longer={machine.longer!r}; {remedy}")
    examples: Any = task.examples("test", seed, DRAW_SIZE)
    reached = np.take_along_axis(run_machine(machine, examples.tokens), examples.positions, 1)
    if (examples.scored & (np.asarray(machine.answers)[reached] != examples.targets)).any():
        remedy = "mend its table, inputs, answers or start"
        raise fault(task.definition, f"its Machine does not give the answers' tokens; {remedy}")


def check_needed_records(task: BuiltTask, seed: int) -> None:
    """The path must lie before the query, and a question from its start must be the row's own."""
    if not defines(task.definition, "needed_records"):
        return
    for example, position, needed in first_needed(task, "test", seed):
        records, time = needed.records, len(example.tokens)
        if records.shape != (time,) or records.dtype.kind not in "iu":
            problem = f"records of {records.dtype} and shape {records.shape}; give {time} integers"
        elif set(needed.path) - (set(records[:position]) - {-1, *records[position:]}):
            problem = f"the path {list(needed.path)}; list records that end before the query"
        elif needed.ask and not np.array_equal(
            needed.ask(needed.path[0], len(needed.path) - 1), example.tokens
        ):
            problem = (
                "an ask that does not give the row itself, from the start of its path; mend it"
            )
        else:
            continue
        raise fault(task.definition, f"its needed_records gives {problem}")


def first_needed(task: BuiltTask, split: str, seed: int) -> Iterator[tuple[Example, int, Needed]]:
    """For the last scored answer of each example in one batch: its place, and its records."""
    examples = task.examples(split, seed, DRAW_SIZE)
    for row in np.flatnonzero(examples.scored.any(-1)):
        example = select(examples, row)
        position = int(example.positions[example.scored].max())
        if needed := task.needed_records(example, position):
            yield example, position, needed

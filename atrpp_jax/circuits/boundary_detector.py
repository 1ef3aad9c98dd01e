"""A Transformer of three blocks that follows a walk between two walls, at any length."""

from __future__ import annotations

import re

import numpy as np

from atrpp_jax.circuits.blueprint import Circuit, Language
from atrpp_jax.circuits.rules import RuleCircuit, automata_task
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig


def boundary_detector(language: Language, config: CircuitConfig) -> Circuit:
    """Gridworld in constant depth, after Liu et al. (2023).

    Let z[t] be the sum of the steps so far, as if there were no walls. On a grid of n cells the
    walker is at j or above exactly if, looking back, z was at z[t] - j more recently than at
    z[t] + n - j: no wall has stopped it since. Those two are the nearest levels that equal
    z[t] - j modulo n. So head j finds the latest step that left such a level, and asks if it rose.
    """
    task = automata_task(language, "boundary_detector")
    if task.table or not re.fullmatch(r"Grid\d+", task.automaton):
        raise bad_value("model.name", "boundary_detector", "it needs a grid, as in automata:Grid9")
    cells, length = len(task.machine.table), language.length
    plan = RuleCircuit(language, "boundary_detector", rounds=True)
    rises = plan.by_input(np.arange(2), 2)

    # A running sum needs 0 at position 0, so the first step travels apart.
    first_rises = plan.variable(2)
    later_step, later_total = plan.take(2).tolist()
    plan.attend(plan.from_first({rises: first_rises}))
    plan.rule({plan.is_first: 0, rises: 0}, {later_step: -1})
    plan.rule({plan.is_first: 0, rises: 1}, {later_step: 1})

    # The level modulo n, after this step and before it, with a channel for each remainder.
    level, level_left = plan.take(cells), plan.take(cells)
    plan.attend(plan.running_sums({later_step: later_total}))
    one = int(plan.one[0])
    total = {later_total: 1.0, first_rises[0]: 2.0, one: -1.0}
    total_before = {later_total: 1.0, first_rises[0]: 2.0, rises[0]: -2.0}
    for number, channels in ((total, level), (total_before, level_left)):
        plan.by_value(number, range(-length, length + 1), [{c: 1.0} for c in channels.tolist()])

    # A head that finds no such step copies another level into `found`, and its answer is no.
    heads, answers = [], []
    for cell in range(1, cells):
        found, rose = plan.take(cells), plan.variable(2)
        wanted = np.roll(np.arange(cells), cell)  # For each remainder, that less `cell`.
        copies = {tuple(level_left.tolist()): tuple(found.tolist()), rises: rose}
        heads.append(plan.from_latest([(level, level_left[wanted], 1.0)], copies))
        answers.append((cell, found[wanted], rose))
    plan.attend(*heads)
    plan.rule({}, plan.label(task.label[0]))
    for cell, found, rose in answers:
        lower, upper = (int(plan.answer[task.label[state]]) for state in (cell - 1, cell))
        for mine, theirs in zip(level.tolist(), found.tolist(), strict=True):
            if lower != upper:
                plan.rule({(mine,): 1, (theirs,): 1, rose: 1}, {upper: 1, lower: -1})
    return plan.compile()

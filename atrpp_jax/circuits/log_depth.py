"""A Transformer that simulates any automaton, in a depth that is logarithmic in the length."""

from __future__ import annotations

import itertools

import numpy as np

from atrpp_jax.circuits.blueprint import Circuit, Language
from atrpp_jax.circuits.records import kept_layers
from atrpp_jax.circuits.rules import RuleCircuit, automata_task
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.tasks.automata import algebra
from atrpp_jax.tasks.automata.automaton import Automaton


def log_depth(language: Language, config: CircuitConfig) -> Circuit:
    """The shortcut of Liu et al. (2023), in ceil(log2(length)) + 1 blocks.

    An input is a map on states. Before block l, position t holds the map f of its last 2^l inputs.
    The block fetches g, the map at t - 2^l, and replaces f by "first g, then f". A last block reads
    the label off the map of the whole prefix.
    """
    from atrpp_jax.tasks.automata.quotients import faithful_quotient  # SciPy is slow to import.

    task = automata_task(language, "log_depth")
    plan = RuleCircuit(language, "log_depth", rounds=False)
    table = faithful_quotient(task.machine.table, task.machine.start)
    count = len(table)
    own = [plan.by_input(row, count) for row in table]  # own[q] is f(q).
    earlier = [plan.variable(count) for _ in own]

    doublings = kept_layers((language.length - 1).bit_length(), config)
    for distance in (2**power for power in range(doublings)):
        is_late = (plan.by_position(np.arange(language.length) >= distance),)
        plan.attend(plan.from_earlier(distance, dict(zip(own, earlier, strict=True))))
        for state, middle in itertools.product(range(count), repeat=2):
            for source, target in zip(own[middle], own[state], strict=True):
                plan.rule({is_late: 1, earlier[state]: middle, (source,): 1}, {target: 1})
        for channel in itertools.chain(*own):
            plan.rule({is_late: 1, (channel,): 1}, {channel: -1})
        for channel in itertools.chain(*earlier):
            plan.rule({(channel,): 1}, {channel: -1})

    plan.attend()
    if count == len(task.machine.table):
        for state, label in enumerate(task.label):
            plan.rule({own[task.machine.start]: state}, plan.label(label))
    else:
        for small_map, state in _states_by_map(task.machine, table):
            plan.rule(dict(zip(own, small_map, strict=True)), plan.label(task.label[state]))
    return plan.compile()


def _states_by_map(automaton: Automaton, quotient: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Each map on the quotient's states, and where its words lead the automaton from its start."""
    count = len(quotient)
    side_by_side = np.concatenate([quotient, count + automaton.table])
    maps = (algebra.semigroup(side_by_side.T) or {}).values()
    return [(both[:count], both[count + automaton.start] - count) for both in maps]

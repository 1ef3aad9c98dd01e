"""An LSTM that runs whatever machine a task names, and one in which that machine fades."""

from __future__ import annotations

import numpy as np

from atrpp_jax.circuits.blueprint import Blueprint, Circuit, Language
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.tasks.algorithm import Machine
from atrpp_jax.tasks.registry import make_task

_MARGIN = 32.0  # A sigmoid is exact in float32 at such a difference.
_MOST_UNITS = 2048


def finite_machine(language: Language, config: CircuitConfig) -> Circuit:
    """A unit for each entry of the machine's table, of which one is on at a time.

    The unit (s, a) turns on if the input is a, and the unit that was on leads to the state s.
    """
    return _lstm(language, _machine(language, config, "finite_machine"), lasts=None)


def fading_machine(language: Language, config: CircuitConfig) -> Circuit:
    """`finite_machine`, whose units grow dim and go out, after longer than training ever needs.

    One more unit counts the tokens since the state was last set afresh, and closes the others.
    """
    machine = _machine(language, config, "fading_machine")
    trained = make_task(language.settings).sequence_length("test")
    # On flip-flop all rows have one length, and a test row's writes are seldom far apart.
    return _lstm(language, machine, 5 * trained // 4 if language.length > trained else trained // 2)


def _machine(language: Language, config: CircuitConfig, circuit: str) -> Machine:
    """With one more input, for all the tokens that leave the state as it is."""
    if config.missing_layers:
        remedy = f"{circuit} has one layer, and none to leave out; use 0"
        raise bad_value("model.circuit.missing_layers", config.missing_layers, remedy)
    machine = make_task(language.settings).machine
    if machine is None:
        remedy = "this circuit needs task.name=tracking, flipflop, or automata with no scratchpad"
        raise bad_value("model.name", circuit, remedy)
    if np.size(machine.table) > _MOST_UNITS:
        remedy = (
            f"the machine has {np.size(machine.table):,} transitions; use at most {_MOST_UNITS:,}"
        )
        raise bad_value("model.name", circuit, remedy)
    return machine._replace(table=np.column_stack([machine.table, range(len(machine.table))]))


def _lstm(language: Language, machine: Machine, lasts: int | None) -> Circuit:
    inputs = machine.table.shape[1]
    plan = Blueprint(language)
    given = plan.take(inputs)
    plan.take(max(0, machine.table.size + 1 - plan.width))  # An LSTM has a unit for each channel.
    width, units, clock = plan.width, np.arange(machine.table.size), machine.table.size
    state_of, input_of = np.divmod(units, inputs)
    leads_to = machine.table.ravel()

    column = np.full(len(language.tokens), inputs - 1)
    column[list(machine.inputs)] = range(inputs - 1)
    table = plan.embeddings()
    table[np.arange(len(table)), given[column]] = 1

    # Each of a unit's two conditions adds 2 margins to its write gate, whose bias takes 3 away.
    write, keep, content, read = np.arange(4 * width).reshape(4, width)
    bias = np.zeros(4 * width, np.float32)
    bias[write], bias[keep], bias[content], bias[read] = -3 * _MARGIN, -_MARGIN, _MARGIN, _MARGIN
    from_input = plan.matrix([(given[input_of], units, 2 * _MARGIN)], (width, 4 * width))
    # The start state holds while no unit is on, and any unit that is on takes that away.
    is_start, on = state_of == machine.start, np.tanh(1)
    bias[units] += 2 * _MARGIN * is_start
    recurrent = np.zeros((width, 4 * width), np.float32)
    follows = 1.0 * (leads_to[:, None] == state_of) - is_start
    recurrent[np.ix_(units, units)] = 2 * _MARGIN * follows / on

    if lasts:  # The clock's cell reaches 1 after that many tokens.
        sets_afresh = (machine.table == machine.table[0]).all(0)
        bias[write[clock]], bias[keep[clock]] = -np.log(lasts - 1), _MARGIN
        from_input[given[sets_afresh], keep[clock]] = -2 * _MARGIN
        recurrent[clock, read[units]] = -4 * _MARGIN / on
        bias[read[units]] = 4 * _MARGIN
        # An input that sets the state afresh opens its units at once.
        from_input[np.ix_(given[sets_afresh], read[units])] = 4 * _MARGIN

    answers = plan.answer[np.asarray(machine.answers)[leads_to]]
    mixer = {
        "input": {"kernel": from_input, "bias": bias},
        "kernel": recurrent,
        "output": plan.linear([(units, answers, 1 / on)]),
    }
    return plan.finish({"table": table}, [{"mixer": mixer}], name="lstm", positions="none")

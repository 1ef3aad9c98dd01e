"""One-head Transformers that simulate the two atoms of solvable automata: memory and counting."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from atrpp_jax.circuits.blueprint import Blueprint, Circuit, Language, Link
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig

_MARGIN = 32.0


def flipflop_solver(language: Language, config: CircuitConfig) -> Circuit:
    """A two-layer Transformer that answers every read of the flip-flop task.

    The first layer marks the values that follow a write. The second copies the latest one.
    """
    task = language.settings
    if task.source or task.name != "flipflop":
        raise bad_value("model.name", "flipflop_solver", "this circuit needs task.name=flipflop")
    plan = Blueprint(language)
    value = plan.take(task.values)
    is_instruction = plan.take(1)
    is_write = plan.take(1)
    written = plan.take(1)

    table = plan.embeddings()
    for row, name in zip(table, language.tokens, strict=True):
        if name.isdigit():
            row[value[int(name)]] = 1
        else:
            row[is_instruction] = 1
        row[is_write] = name == "w"

    marking = plan.attention(
        scores=[(plan.one, is_instruction, 2 * _MARGIN)], copies=[(is_write, written, 1.0)]
    )
    # A write marks itself too, but its value is nearer to any read.
    reading = plan.attention(
        scores=[(plan.one, written, _MARGIN * 2**14)],
        copies=[(value, plan.answer[: task.values], 1.0)],
    )
    return plan.finish({"table": table}, [marking, reading], positions="alibi", alibi_slope=_MARGIN)


def mod_counter(language: Language, config: CircuitConfig) -> Circuit:
    """A Transformer for Cn: attention adds up the inputs, and an MLP looks up the remainder.

    Attention gives a mean, not a sum. So position 0 takes whatever weight brings the divisor up to
    a constant, and a first block moves its own input out of the way.
    """
    task = language.settings
    is_shipped = task.name == "automata" and not task.source
    cyclic = is_shipped and re.fullmatch(r"C\d+|parity", task.automaton)
    if not cyclic or task.table or task.scratchpad or task.labels != "state":
        remedy = "this circuit needs the states of a group such as automata:C5, and no scratchpad"
        raise bad_value("model.name", "mod_counter", remedy)
    length = language.length
    modulus = language.answers
    num_inputs = len(language.tokens) - modulus  # Their tokens follow those of the states.
    largest_step = num_inputs - 1
    hidden = largest_step * length + 3

    plan = Blueprint(language)
    step = plan.take(1)  # What this input adds.
    is_first = plan.take(1)
    log_spare_weight = plan.take(1)  # The score that this position gives position 0.
    first_step = plan.take(1)  # The step of position 0, at every position.
    later_step = plan.take(1)  # The step, but 0 at position 0.
    total = plan.take(1)  # The sum of the later steps so far.

    table = plan.embeddings()
    table[modulus:, step] = np.arange(num_inputs)[:, None]
    positions = np.zeros((length, plan.width), np.float32)
    positions[0, is_first] = 1
    positions[:, log_spare_weight] = np.log(length - np.arange(length))[:, None]

    def mlp(inputs: list[Link], bias: Any, outputs: list[Link]) -> dict[str, Any]:
        """The parameters of an MLP, from links into its hidden units and links out of them."""
        input_layer = plan.linear(inputs, (plan.width, hidden))
        input_layer["bias"] = np.float32(bias * np.ones(hidden))
        return {"mlp": {"input": input_layer, "output": plan.linear(outputs, (hidden, plan.width))}}

    moving = plan.attention(
        scores=[(plan.one, is_first, 2 * _MARGIN)], copies=[(step, first_step, 1.0)]
    )
    moving |= mlp(
        inputs=[(step, 0, 1.0), (is_first, 0, -largest_step)],
        bias=0,
        outputs=[(0, later_step, 1.0)],
    )

    adding = plan.attention(
        scores=[(log_spare_weight, is_first, 1.0)], copies=[(later_step, total, length)]
    )
    # relu(s - c + 1) - 2 relu(s - c) + relu(s - c - 1) is 1 at s = c, and 0 at other whole numbers.
    units = np.arange(hidden)
    sums = np.arange(hidden - 2)
    remainders = plan.answer[sums % modulus]
    adding |= mlp(
        inputs=[(total, units, 1.0), (first_step, units, 1.0)],
        bias=1 - units,
        outputs=[
            (sums, remainders, 1.0),
            (sums + 1, remainders, -2.0),
            (sums + 2, remainders, 1.0),
        ],
    )
    return plan.finish(
        {"table": table, "positions": positions},
        [moving, adding],
        positions="learned",
        activation="relu",
        mlp_ratio=hidden / plan.width,
    )

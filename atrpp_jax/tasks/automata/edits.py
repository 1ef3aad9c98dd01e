"""The corruption of an automaton's run: one input changes, and with it the last label."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.tasks.automata.automaton import Automaton
from atrpp_jax.tasks.pointers import gather, weighted_index

DESCRIPTIONS = {"input": "One input changes, and with it the last label"}

_STRETCHES = ("before", "edit", "next", "between")
_FIELDS = ("input", "state")


def edit_one_input(
    automaton: Automaton, label: Int[np.ndarray, " states"], run: Any, random: np.random.RandomState
) -> tuple[Int[np.ndarray, "batch steps"], Int[np.ndarray, " batch"], Bool[np.ndarray, " batch"]]:
    """The new inputs, the step that changed, and whether any legal edit changes the answer."""
    table, (count, steps) = automaton.table, run.inputs.shape
    before = np.concatenate([np.full((count, 1), automaton.start), run.states[:, :-1]], 1)
    is_reset = np.arange(table.shape[1]) < automaton.resets
    ending = np.tile(np.arange(len(table)), (count, 1))  # Where each state after this step ends up.
    candidates = np.zeros((count, steps, table.shape[1]), bool)
    for step in reversed(range(steps)):
        ends = gather(ending, table[before[:, step]])
        same_kind = is_reset == is_reset[run.inputs[:, step, None]]
        changes = label[ends] != label[run.states[:, -1:]]
        candidates[:, step] = changes & same_kind & (ends != automaton.dead) & (step < steps - 1)
        ending = gather(ending, table.T[run.inputs[:, step]])
    choice = weighted_index(candidates.reshape(count, -1), random.rand(count))
    at, symbol = np.divmod(choice, table.shape[1])
    inputs = np.where(np.arange(steps) == at[:, None], symbol[:, None], run.inputs)
    return inputs.astype(np.int32), at, np.asarray(candidates.any((1, 2)))


def role_names(width: int) -> tuple[str, ...]:
    return (*(f"{part}/{field}" for part in _STRETCHES for field in _FIELDS[:width]), "query/input")


def label_tokens(at: Int[np.ndarray, " batch"], time: int, width: int) -> tuple[Any, Any]:
    """Each token's record, which is its step, and its role. The last input is the query."""
    step, field = np.divmod(np.arange(time), width)
    roles = (np.clip(step - at[:, None], -1, 2) + 1) * width + field
    records = np.tile(step, (len(at), 1))
    records[:, -1], roles[:, -1] = -1, len(_STRETCHES) * width
    return records, roles

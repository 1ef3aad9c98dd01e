"""What a task can say of the algorithm that solves it. Interventions test a model against that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int


class Needed(NamedTuple):
    """The records that one answer rests on. The diagnosis moves them, and blanks the others.

    Attributes:
      records: For each token the number of its record, or -1 if it must stay as it is. Filler that
        a record may move past counts as records too.
      path: The records that are looked up, in turn. The last token of the last one has the answer.
      decoys: For other records, the answer that a model would give if it read one by mistake. Leave
        out any that would change the right answer by moving next to the query.
      ask: From a record and a hop count to the row's tokens with that query in place of its own.
      stale: The records that the needed one has overwritten.
    """

    records: Int[np.ndarray, " time"]
    path: Sequence[int]
    decoys: Mapping[int, int]
    ask: Callable[[int, int], Int[np.ndarray, " time"]] | None = None
    stale: Sequence[int] = ()


class Variable(NamedTuple):
    """A quantity that the query's last token may hold. Both functions run under `jit` and `vmap`.

    Attributes:
      value: From an example's features to the variable's value in it.
      answer: From a value and an example's features to the answer's token, had the variable that
        value. It is -1 if there would be none.
    """

    value: Callable[[Any], Any]
    answer: Callable[[Any, Any], Any]


class Machine(NamedTuple):
    """A state that each token updates, and that a recurrent model may hold in its carry.

    Attributes:
      table: The next state, by state and input.
      inputs: The token of each input. Any other token leaves the state as it is.
      answers: By state, the answer's token wherever one is asked for.
      start: The state before the first token.
      step: Rows are cut only after a multiple of this many tokens.
      longer: The split on which the state must be kept for longer than in training.
    """

    table: Int[np.ndarray, "states inputs"]
    inputs: Sequence[int]
    answers: Int[np.ndarray, " states"]
    start: int = 0
    step: int = 1
    longer: str = "length"


def run_machine(
    machine: Machine, tokens: Int[Any, "rows time"], start: Any = None
) -> Int[np.ndarray, "rows time"]:
    """The state after each token, from the machine's own start or from one for each row.

    >>> parity = Machine(np.array([[0, 1], [1, 0]]), inputs=(5, 6), answers=np.arange(2))
    >>> run_machine(parity, np.array([[6, 5, 9, 6]])).tolist()
    [[1, 1, 1, 0]]
    """
    table = np.column_stack([machine.table, np.arange(len(machine.table))])
    column = np.full(max(tokens.max(), *machine.inputs) + 1, -1)
    column[list(machine.inputs)] = np.arange(len(machine.inputs))
    state, states = machine.start if start is None else start, []
    for inputs in column[tokens].T:
        state = table[state, inputs]
        states.append(state)
    return np.stack(states, 1)

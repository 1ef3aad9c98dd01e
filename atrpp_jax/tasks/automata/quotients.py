"""A smaller automaton with the same algebra, found by merging states.

The 120 states of S5 are orders of five items. The place of one item is an automaton of five states,
and what a word does to those five tells all that it does to the 120.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Int
from scipy.cluster.hierarchy import DisjointSet

from atrpp_jax.tasks.automata import algebra

_MOST_CELLS = 1_000_000  # Maps times states.
_MOST_REFUSALS = 64

Table = Int[np.ndarray, "states inputs"]


def faithful_quotient(table: Table, start: int) -> Table:
    """The table after merging states with `start`, for as long as no two maps become equal.

    It is greedy, so it may not be the smallest. A large automaton is left as it is.

    >>> from atrpp_jax.tasks.automata.catalogue import named
    >>> len(faithful_quotient(named("S4").table, 0))
    4
    """
    elements = algebra.semigroup(table.T)
    if elements is None or len(elements) * len(table) > _MOST_CELLS:
        return table
    place = np.arange(len(table))  # Of each original state, in the table so far.
    refused = {start}
    for state in range(len(place)):
        if len(refused) > _MOST_REFUSALS:
            break
        if place[state] in place[list(refused)]:
            continue
        merged, classes = _merged(table, place[start], place[state])
        if len(algebra.semigroup(merged.T) or ()) == len(elements):
            table, place = merged, classes[place]
        else:
            refused.add(state)
    return table


def _merged(table: Table, first: int, second: int) -> tuple[Table, Int[np.ndarray, " states"]]:
    """The table with two states as one, and all that this forces. Also each state's new number."""
    classes = DisjointSet(range(len(table)))
    pairs = [(first, second)]
    for one, other in pairs:  # The loop goes on to whatever it appends.
        if classes.merge(one, other):
            pairs += zip(table[one].tolist(), table[other].tolist(), strict=True)
    roots = [classes[state] for state in range(len(table))]
    _, members, numbers = np.unique(roots, return_index=True, return_inverse=True)
    return numbers[table[members]], numbers

"""What a query's residual stream may hold, and the answer that each guess predicts.

The stream is copied from a donor's query into that of a receiver, which has another document. For
a query of k hops, and j from 0 to k:

    key j    the key of the donor's j-th ancestor. The receiver's record with that key is found,
             and k - j hops are taken from it.
    place j  the position of that ancestor. The hops start from the receiver's record there.
    answer   the donor's answer, which is repeated.

A task's own variables are further guesses.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import Example, Lookups
from atrpp_jax.tasks.pointers import ancestors, follow

Predicted = dict[str, Int[np.ndarray, "receivers donors"]]  # The answers, by hypothesis.

# Cases in which a rival predicts the same answer are used only to make up this many.
_FEWEST_CASES = 32


class Cases(NamedTuple):
    """One hypothesis's donor for each receiver. No example gives or receives twice."""

    donor: Int[np.ndarray, " receivers"]
    predicted: Int[np.ndarray, " receivers"]
    is_used: Bool[np.ndarray, " receivers"]


def telling_cases(predicted: Predicted) -> dict[str, Cases]:
    """For each hypothesis, cases in which it alone predicts that answer, as far as there are any.

    The receiver's own answer is a rival too, since a patch may have no effect.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    own_answer = np.diagonal(predicted["answer"])[:, None]
    impossible = len(predicted) + 1
    cases = {}
    for name, answers in predicted.items():
        alike = [other == answers for rival, other in predicted.items() if rival != name]
        rivals = np.sum([*alike, answers == own_answer], 0)
        rivals[(answers < 0) | np.eye(len(answers), dtype=bool)] = impossible
        # The root favours cases with no rival at all over many cases with few.
        receiver, donor = linear_sum_assignment(np.sqrt(rivals))
        found = rivals[receiver, donor]
        tolerated = min(np.sort(found)[:_FEWEST_CASES][-1], impossible - 1)
        cases[name] = Cases(donor, answers[receiver, donor], found <= tolerated)
    return cases


def of_task(task: BuiltTask, examples: Example, hops: int) -> tuple[Predicted, float]:
    """What each guess predicts for examples with one answer each, and what chance would score."""
    lookups, named = task.lookups(examples), task.interchanges(examples)
    if lookups is None and not named:
        return {}, 0.0
    implied = {} if lookups is None else predictions(lookups, hops)
    repeated = np.tile(np.ravel(examples.targets), (len(examples.targets), 1))
    guessing = task.floor("test") if lookups is None else chance(lookups)
    return {**implied, **named, "answer": repeated}, guessing


def predictions(lookups: Lookups, hops: int) -> Predicted:
    """Under each key and place. It is -1 where the record is missing, or its path passes a root."""
    count = len(lookups.start)
    example = np.arange(count)
    lineage = ancestors(lookups.parent, hops)
    path = lineage[example, :, lookups.start]

    place_of_key = np.full((count, lookups.key.max() + 1), -1)
    holder, place = np.nonzero(lookups.key >= 0)
    place_of_key[holder, lookups.key[holder, place]] = place

    predicted = {}
    for hop in range(hops + 1):
        answer_from = follow(lookups.value, lineage[:, hops - hop])
        donors_key = lookups.key[example, path[:, hop]]
        predicted[f"key{hop}"] = follow(answer_from, place_of_key[:, donors_key])
        if lookups.has_places:
            predicted[f"place{hop}"] = answer_from[:, path[:, hop]]
    return predicted


def chance(lookups: Lookups) -> float:
    """How often a guess among the values in the receiver's document would agree."""
    return float(np.mean([1 / len(set(values[values >= 0])) for values in lookups.value]))

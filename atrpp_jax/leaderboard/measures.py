"""What one trained model scores on an axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.leaderboard.protocol import RECALLED_AT
from atrpp_jax.tasks.abilities.length import STRETCHES
from atrpp_jax.training.solved import SOLVED_ACCURACY, rungs_passed

WHOLE = ""  # The `part` of an axis's own score.

# The splits whose scores are an axis's parts. Those of `tracking` are its groups.
PARTS = {
    "overwrite": ("dense", "sparse"),
    "length": tuple(STRETCHES),
    "atrpp": ("train", "validation", "heldout_bindings", "heldout_structures", "length"),
}


def scores_of(axis: str, stored: StoredTrial) -> dict[str, float]:
    """By part. A trial that has diverged scores what guessing does."""
    has_failed = stored.status == "failed"

    def above_chance(split: str) -> float:
        floor = stored.floors[split]
        return max(0.0, (accuracy_of(stored, split) - floor) / (1 - floor))

    if axis == "capacity":
        by_load = [row["accuracy"] for row in stored.breakdown("test", "load")]
        return {WHOLE: 0.0 if has_failed else records_recalled(by_load)}
    if axis == "hops":
        accuracies = [rung["accuracy"] for rung in stored.rungs]
        passed, floor = rungs_passed(stored.evaluation), stored.floors["test"]
        return {WHOLE: 0.0 if has_failed else hops_mastered(passed, accuracies, floor)}
    if axis == "tracking":
        return {stored.trial.task.options["group"]: above_chance("length")}
    if axis == "length":
        return {split: above_chance(split) for split in PARTS[axis]}
    return {part: accuracy_of(stored, part or "test") for part in (WHOLE, *PARTS[axis])}


def accuracy_of(stored: StoredTrial, split: str) -> float:
    """Or the floor, if the trial has failed."""
    return stored.floors[split] if stored.status == "failed" else stored.score(split)


def with_whole(scores: dict[str, float]) -> dict[str, float]:
    """With the axis's own score first. If it has none, that is the mean of its parts."""
    return {WHOLE: float(np.mean(list(scores.values()))), **scores}


def records_recalled(by_load: Sequence[float]) -> float:
    """From the accuracy at each load from 1: the load at which it falls to 90%, times 90%.

    So a table of n rows gets n. If accuracy never falls that far, it is the top load times the
    accuracy there. The accuracies are sorted first, so that a dip by chance does not end the count.

    >>> round(records_recalled([1, 1, 0.95, 0.85, 0.5]), 2), records_recalled([1, 1, 1])
    (3.15, 3.0)
    """
    accuracies = np.sort([1.0, *by_load])[::-1]  # With no records there is nothing to get wrong.
    if accuracies[-1] >= RECALLED_AT:
        return float(accuracies[-1] * len(by_load))
    last = np.count_nonzero(accuracies >= RECALLED_AT) - 1
    above, below = accuracies[last : last + 2]
    return float(RECALLED_AT * (last + (above - RECALLED_AT) / (above - below)))


def hops_mastered(passed: int, accuracies: Sequence[float], floor: float) -> float:
    """The rungs that it passes, plus how far it is from the floor to the pass mark on the next.

    Without that part, two seeds at 89% and 91% would differ by a whole hop.

    >>> hops_mastered(2, [1.0, 0.95, 0.575, 0.3], floor=0.25)
    2.5
    """
    if passed == len(accuracies):
        return float(passed)
    share = (accuracies[passed] - floor) / (SOLVED_ACCURACY - floor)
    return passed + min(max(share, 0.0), 1.0)

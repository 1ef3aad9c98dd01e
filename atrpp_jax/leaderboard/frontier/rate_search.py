"""How an entry's learning rate is chosen on a ladder. It reads no test example.

The lowest seed trains at every rate. The rate at which it climbs highest is that of all the seeds.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from atrpp_jax.analysis import ranking
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError


def height(stored: StoredTrial) -> float:
    """As `ranking.height`, but an entry must not rest on a trial that has lost its curve."""
    if stored.rungs and not stored.metrics:
        remedy = "restore it, or remove the trial's folder and run again"
        raise InputError(f"{stored.name} has no learning curve to choose a rate by; {remedy}")
    return ranking.height(stored)


def highest(height_by_rate: Mapping[float, float]) -> float:
    """The rate with the greatest height. A tie goes to the lower rate.

    >>> highest({0.04: 2.5, 0.02: 2.5, 0.01: 1.9})
    0.02
    """
    return max(sorted(height_by_rate), key=height_by_rate.__getitem__)


def search_trials(trials: Sequence[StoredTrial]) -> list[StoredTrial]:
    """Those of the lowest seed."""
    lowest = min(stored.trial.seed for stored in trials)
    return [stored for stored in trials if stored.trial.seed == lowest]


def best_rate(trials: Sequence[StoredTrial]) -> float:
    """The rate that the search chooses, among one architecture's trials on one ladder."""
    searched = search_trials(trials)
    return highest({stored.trial.train.learning_rate: height(stored) for stored in searched})

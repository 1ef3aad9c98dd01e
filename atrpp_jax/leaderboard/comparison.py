"""Which entries differ in an ability, and which are most alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atrpp_jax.analysis.inference import welch_test
from atrpp_jax.leaderboard.axes import ABILITIES
from atrpp_jax.leaderboard.entry import Entry
from atrpp_jax.leaderboard.protocol import SIGNIFICANCE, SMALLEST_DIFFERENCE


class Difference(NamedTuple):
    """Two entries, by their places in the list, and where the first is better."""

    higher: int
    lower: int
    axis: str
    part: str


def differences(entries: Sequence[Entry]) -> list[Difference]:
    """Those that hold after Holm's correction for every pair, ability and part that is tested.

    The lower score must be settled, since otherwise more training might close the gap.
    """
    p_values, counts = {}, {}
    for pair in itertools.combinations(range(len(entries)), 2):
        for axis, part in _shared_abilities(*(entries[place] for place in pair)):
            scores = {place: entries[place].scores[axis, part] for place in pair}
            lower, higher = sorted(pair, key=lambda place: scores[place].mean)
            if min(len(score.by_seed) for score in scores.values()) < 2:
                continue
            found = Difference(higher, lower, axis, part)
            p_values[found] = welch_test(scores[higher].by_seed, scores[lower].by_seed).p_value
            scale = entries[lower].runs[axis].protocol.top
            gap = (scores[higher].mean - scores[lower].mean) / scale
            counts[found] = scores[lower].settled and gap >= SMALLEST_DIFFERENCE

    significant = []
    for rank, found in enumerate(sorted(p_values, key=p_values.__getitem__)):
        if p_values[found] > SIGNIFICANCE / (len(p_values) - rank):
            break
        significant.append(found)
    return [found for found in significant if counts[found]]


def nearest(yours: Entry, entries: Sequence[Entry], count: int) -> list[Entry]:
    """By the mean squared gap on the tasks that both have, each as a share of its scale.

    Each group of `tracking` is a task, so a layer that tracks what yours does is near it.
    """

    def distance(other: Entry) -> float:
        gaps = [
            (yours.scores[axis, part].mean - other.scores[axis, part].mean)
            / yours.runs[axis].protocol.top
            for axis, part in _shared_abilities(yours, other)
            if part in yours.runs[axis].protocol.groups
        ]
        return float(np.mean(np.square(gaps))) if gaps else math.inf

    return sorted(entries, key=distance)[:count]


def _shared_abilities(first: Entry, second: Entry) -> list[tuple[str, str]]:
    return [key for key in first.scores if key in second.scores and key[0] in ABILITIES]

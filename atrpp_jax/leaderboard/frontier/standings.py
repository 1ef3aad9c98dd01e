"""How entries are scored, ordered and put in tiers.

A seed's score is the number of rungs that it climbs, on both ladders together.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from atrpp_jax.analysis import inference
from atrpp_jax.leaderboard.frontier import parts
from atrpp_jax.leaderboard.frontier.parts import Entry
from atrpp_jax.leaderboard.frontier.tiers import Tier, tiers
from atrpp_jax.training.solved import SOLVED_ACCURACY

Run = dict[str, Any]  # An item of a part's `runs`.


@dataclasses.dataclass(frozen=True)
class Standing:
    """One entry's place."""

    entry: Entry
    score: inference.Estimate
    tier: Tier | None = None  # None if it `is_yours`.
    is_yours: bool = False  # Whether it is shown beside the others, and not as one of them.

    @property
    def name(self) -> str:
        """The entry's."""
        return self.entry["name"]

    def passed(self, ladder: str) -> list[int]:
        """How many rungs each seed passed."""
        return [run["passed"] for run in chosen_runs(self.entry, ladder)]

    def frontiers(self, ladder: str) -> list[int]:
        """Each seed's highest rung, in records or hops."""
        heights = (0, *parts.levels(ladder))
        return [heights[count] for count in self.passed(ladder)]

    def answers(self, part: str, question: str) -> list[tuple[str, int]]:
        """Each answer to one of the certificate's questions, with how many seeds give it."""
        given = [run[question] for run in chosen_runs(self.entry, part)]
        return collections.Counter(filter(None, given)).most_common()


def chosen_rate(entry: Entry, part: str) -> float:
    """The learning rate that validation chose."""
    return entry[part]["config"]["train"]["learning_rate"]


def chosen_runs(entry: Entry, part: str) -> list[Run]:
    """A run for each seed: on a ladder, the one at the chosen rate."""
    runs = entry[part]["runs"]
    if part == parts.EASY:
        return runs
    return [run for run in runs if run["learning_rate"] == chosen_rate(entry, part)]


def rungs_climbed(run: Run) -> float:
    """The rungs that it passes, plus how far it is from the floor to the pass mark on the next.

    Without that part, two seeds at 89% and 91% would differ by a whole rung.

    >>> rungs_climbed({"passed": 2, "accuracies": [1.0, 0.95, 0.575, 0.3]})
    2.5
    """
    passed, accuracies = run["passed"], run["accuracies"]
    if passed == len(accuracies):  # It is at the top, or it failed.
        return passed
    share = (accuracies[passed] - parts.FLOOR) / (SOLVED_ACCURACY - parts.FLOOR)
    return passed + min(max(share, 0), 1)


def score(entry: Entry) -> inference.Estimate:
    """The mean over seeds, with its 95% interval. A failed run passes no rung."""
    totals: dict[int, float] = collections.defaultdict(float)
    for ladder in parts.LADDERS:
        for run in chosen_runs(entry, ladder):
            totals[run["seed"]] += rungs_climbed(run)
    return inference.estimate(list(totals.values()))


def standings(entries: Iterable[Entry], yours: Entry | None = None) -> list[Standing]:
    """The best first. `yours` is placed by its mean, and moves no other entry's tier."""
    others = _best_first(Standing(entry, score(entry)) for entry in entries)
    found = tiers([standing.score for standing in others])
    placed = [
        dataclasses.replace(standing, tier=tier)
        for standing, tier in zip(others, found, strict=True)
    ]
    if yours is not None:
        placed.append(Standing(yours, score(yours), is_yours=True))
    return _best_first(placed)


def _best_first(unordered: Iterable[Standing]) -> list[Standing]:
    return sorted(unordered, key=lambda standing: (-standing.score.mean, standing.name))

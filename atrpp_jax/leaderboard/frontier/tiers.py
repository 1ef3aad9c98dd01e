"""Puts scores in tiers, so that no interval of one tier overlaps any of another.

Lines on the scale of scores divide it into tiers. An interval that crosses a line is in no single
tier, and gets the range that it covers. So one noisy entry cannot merge the tiers of all others.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from atrpp_jax.analysis.inference import Estimate


class Tier(NamedTuple):
    """The best and the worst tier that an interval reaches, counted from 1."""

    best: int
    worst: int

    @property
    def is_single(self) -> bool:
        """Whether the interval lies wholly in one tier."""
        return self.best == self.worst

    def __str__(self) -> str:
        return str(self.best) if self.is_single else f"{self.best} to {self.worst}"


def tiers(scores: Sequence[Estimate]) -> list[Tier]:
    """Each score's tier.

    >>> intervals = [(9, 10), (2, 9.5), (6, 7), (5, 6.5), (3, 4)]
    >>> list(map(str, tiers([Estimate(0, 0, low, high) for low, high in intervals])))
    ['1', '1 to 3', '2', '2', '3']
    """
    lines = _dividing_lines(scores)
    return [_tier(score, lines) for score in scores]


def _dividing_lines(scores: Sequence[Estimate]) -> list[float]:
    """Adds the line that separates the most pairs of scores, until no line separates more."""
    lines: list[float] = []
    places = sorted((score.low for score in scores), reverse=True)
    while True:
        choices = [lines, *([*lines, place] for place in places)]
        best = max(choices, key=lambda choice: _separated_pairs(scores, choice))
        if best is lines:  # It wins a tie, as the first.
            return lines
        lines = best


def _separated_pairs(scores: Sequence[Estimate], lines: Sequence[float]) -> int:
    found = [_tier(score, lines) for score in scores]
    single = [tier for tier in found if tier.is_single]
    return sum(first != second for first, second in itertools.combinations(single, 2))


def _tier(score: Estimate, lines: Sequence[float]) -> Tier:
    """A value on a line counts as above it."""
    return Tier(
        best=1 + sum(score.high < line for line in lines),
        worst=1 + sum(score.low < line for line in lines),
    )

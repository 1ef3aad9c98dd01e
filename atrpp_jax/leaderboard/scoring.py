"""From the scores of single runs to the rows of `profile.csv`, and which runs are still needed."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from atrpp_jax.analysis.inference import estimate
from atrpp_jax.leaderboard import rate_search
from atrpp_jax.leaderboard.axes import USUAL_RATE
from atrpp_jax.leaderboard.measures import WHOLE, with_whole
from atrpp_jax.leaderboard.protocol import Protocol, Run


class Score(NamedTuple):
    """A mean over seeds at the longer budget, and its 95% interval."""

    mean: float
    low: float  # With one seed, this and `high` are NaN.
    high: float
    settled: bool
    by_seed: list[float]
    earlier: float  # The mean at a quarter of the budget.
    diverged: int  # Of the runs behind it. They score as guesses, so it is then a lower bound.


@dataclasses.dataclass(frozen=True)
class AxisScores:
    """What each run of one model has scored on one axis, by part."""

    protocol: Protocol
    ended: Mapping[Run, dict[str, float]]
    diverged: Collection[Run] = ()

    def curve(self, group: str, steps: int) -> dict[float, float]:
        """The search seed's score at each rate that it has tried, as a share of the top score."""
        return {
            run.rate: with_whole(scores)[WHOLE] / self.protocol.top
            for run, scores in sorted(self.ended.items())
            if (run.group, run.steps, run.seed) == (group, steps, self.protocol.seeds.search)
        }

    def rate(self, group: str, steps: int) -> float | None:
        """That of the scored seeds. None until the search is over.

        Each budget has its own, since a short run does best at a higher rate than a long one.
        """
        if self.protocol.seeds.search is None:
            return USUAL_RATE
        curve = self.curve(group, steps)
        rates = rate_search.searched_rates(curve)
        if not curve.keys() >= set(rates):
            return None
        return rate_search.best_rate({rate: curve[rate] for rate in rates})

    def needed(self) -> list[Run]:
        """Every run of the protocol that is known by now. More may follow from their scores."""
        seeds, runs = self.protocol.seeds, []
        for group in self.protocol.groups:
            for steps in self.protocol.budgets:
                if seeds.search is not None:
                    rates = rate_search.searched_rates(self.curve(group, steps))
                    runs += [Run(group, steps, rate, seeds.search) for rate in rates]
                if rate := self.rate(group, steps):
                    runs += self._scored(group, steps, rate)
        return runs

    def missing(self) -> list[Run]:
        """Those of them that have not ended."""
        return [run for run in self.needed() if run not in self.ended]

    def scored(self, steps: int | None = None) -> list[Run]:
        """The runs behind the scores at that budget, or at the longest."""
        steps = steps or self.protocol.budgets[-1]
        return [
            run
            for group in self.protocol.groups
            for run in self._scored(group, steps, self.rate(group, steps) or 0)
        ]

    def scores(self) -> dict[str, Score]:
        """By part, with the axis's own first."""
        shorter, longer = map(self._by_seed, self.protocol.budgets[-2:])
        scores = {}
        for part, by_seed in longer.items():
            mean, _, *ends = estimate(by_seed)
            low, high = np.clip(ends, 0, self.protocol.top).tolist()
            earlier = float(np.mean(shorter[part]))
            # Next to the top of the scale, there is no room left for a score to rise.
            room = min(abs(mean - earlier), self.protocol.top - mean)
            behind = [run for run in self.scored() if part == WHOLE or part in self.ended[run]]
            diverged = sum(run in self.diverged for run in behind)
            settled = room <= self.protocol.margin(mean) and not diverged
            scores[part] = Score(mean, low, high, settled, by_seed, earlier, diverged)
        if self.protocol.axis in ("tracking", "length"):  # In a mean of parts, moves could cancel.
            is_settled = all(score.settled for score in scores.values())
            scores[WHOLE] = scores[WHOLE]._replace(settled=is_settled)
        return scores

    def _scored(self, group: str, steps: int, rate: float) -> list[Run]:
        return [Run(group, steps, rate, seed) for seed in self.protocol.seeds.scored]

    def _by_seed(self, steps: int) -> dict[str, list[float]]:
        """For each part, the score of each scored seed at that budget."""
        of_seeds: dict[int, dict[str, float]] = {}
        for run in self.scored(steps):
            of_seeds.setdefault(run.seed, {}).update(self.ended[run])
        seeds = [with_whole(scores) for scores in of_seeds.values()]
        return {part: [scores[part] for scores in seeds] for part in seeds[0]}

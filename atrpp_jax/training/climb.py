"""Where a trial stands on its task's ladder, and how much of its budget it has spent.

All of it follows from the lines of the learning curve. Those are restored with each checkpoint, so
a trial that resumes climbs exactly as one that never stopped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.metrics import Row
from atrpp_jax.training.program import Program


@dataclasses.dataclass(frozen=True)
class Climb:
    """A task without a ladder counts as a single rung."""

    program: Program
    config: TrainConfig
    rows: Sequence[Row]  # On a ladder each has the `level` of its rung, and the `rung_accuracy`.

    @property
    def passed(self) -> int:
        """How many rungs validation has passed."""
        if not self.program.task.ladder or not self.rows:
            return 0
        row = self.rows[-1]
        passes = row["hint_rate"] == 0 and (row["rung_accuracy"] or 0) >= self.config.climb_accuracy
        return self._levels.index(row["level"]) + passes

    @property
    def rung(self) -> int:
        """The one that training is on, from 0."""
        return min(self.passed, len(self._levels) - 1)

    @property
    def level(self) -> int:
        """The height of that rung."""
        return self._levels[self.rung]

    @property
    def is_over(self) -> bool:
        """Whether there is a ladder, and its top has been passed."""
        return self.passed == len(self._levels)

    @property
    def last_step(self) -> int:
        """The last that `steps` and `token_budget` allow, if it stays on this rung."""
        if self.config.token_budget is None:
            return self.config.steps
        step = self._latest_step
        tokens_left = self.config.token_budget - self.tokens_at(step)
        return min(self.config.steps, step + tokens_left // self._tokens_per_step(self.rung))

    def tokens_at(self, step: int) -> int:
        """How many training has read by a step that is not before the latest line."""
        if not self.program.task.ladder:
            return step * self._tokens_per_step(0)
        before = self.rows[-1]["tokens"] if self.rows else 0
        return before + (step - self._latest_step) * self._tokens_per_step(self.rung)

    def by_rung(self) -> list[Row]:
        """For each rung of a ladder, the steps and tokens spent on it, and whether it passed."""
        if not self.program.task.ladder:
            return []
        steps, earlier_step = dict.fromkeys(self._levels, 0), 0
        for row in self.rows:
            steps[row["level"]] += row["step"] - earlier_step
            earlier_step = row["step"]
        return [
            {
                "steps": count,
                "tokens": count * self._tokens_per_step(rung),
                "climbed": rung < self.passed,
            }
            for rung, count in enumerate(steps.values())
        ]

    @property
    def _levels(self) -> list[int]:
        ladder = self.program.task.ladder
        return [rung.level for rung in ladder.rungs] if ladder else [0]

    @property
    def _latest_step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    def _tokens_per_step(self, rung: int) -> int:
        return self.program.on_rung(rung).tokens_per_step

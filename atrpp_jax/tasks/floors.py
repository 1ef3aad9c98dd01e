"""Floors that are measured, for a task that gives no exact one.

The guess is the commonest answer at each position. It is chosen on one half of a sample and scored
on the other, so that a large vocabulary cannot raise it by luck. A guess that reads the tokens,
such as one that repeats any of them, may do better. So a task can give such `guesses` with its
targets, and the floor is then the higher of the two accuracies. Repeating the token that was just
read is always tried, and is the floor if it would otherwise pass for a solution.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.examples import SOLVED_ACCURACY, Example
from atrpp_jax.tasks.pointers import gather

_SEED = -2  # No config can name it, so no reported example is among these.
_TOKENS = 2**21
_FEWEST_ROWS, _MOST_ROWS = 256, 16384
_LUCK = 1e-5  # The chance that a right floor is refused.


class Floors(NamedTuple):
    """Those of one split."""

    whole: float
    by_group: dict[tuple[str, int], float]  # By a feature's name and value.
    most_answers: int  # In one row.


class MeasuredFloors:
    """Measures each split of a task when it is first asked for. The `task` is a `BuiltTask`."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._measured: dict[str, Floors] = {}

    def of(self, split: str) -> Floors:
        """The split's floors. It refuses a split that asks for nothing."""
        if split not in self._measured:
            self._measured[split] = self._measure(split)
        return self._measured[split]

    def check_declared(self, split: str, declared: float) -> None:
        """Refuses an exact floor that a guess beats by more than luck could."""
        from scipy.special import bdtrc  # Slow to import.

        # The answers of a row may all go together, so each row counts as one draw.
        measured, draws = self.of(split).whole, self._rows(split) // 2
        if measured > declared and bdtrc(round(measured * draws) - 1, draws, declared) < _LUCK:
            problem = f"its exact_floor is {declared:.3g} on {split}, where a guess that does not "
            remedy = "correct it, or remove exact_floor to have the floor measured"
            raise sampled.fault(
                self._task.definition, f"{problem}solve it scores {measured:.3g}; {remedy}"
            )

    def _rows(self, split: str) -> int:
        return int(np.clip(_TOKENS // self._task.sequence_length(split), _FEWEST_ROWS, _MOST_ROWS))

    def _measure(self, split: str) -> Floors:
        examples = self._task.examples(split, _SEED, self._rows(split))
        whole = best_guess(examples, examples.scored)
        if whole is None:
            problem = f"every target of its {split} split is -1; give it some answers"
            raise sampled.fault(self._task.definition, problem)
        just_read = gather(examples.tokens, examples.positions)
        echo = round(float((examples.targets == just_read)[examples.scored].mean()), 4)
        if echo == 1 and split == "test":
            problem = "each of its targets is the token that the model has just read"
            remedy = "to predict the next token, shift the targets one place to the left"
            raise sampled.fault(self._task.definition, f"{problem}; {remedy}")
        if echo >= SOLVED_ACCURACY:
            whole = max(whole, echo)
        by_group = {}
        for name, value, members in sampled.groups(self._task.definition.breakdown, examples):
            if (floor := best_guess(examples, members)) is not None:
                by_group[name, value] = floor
        return Floors(whole, by_group, int(examples.scored.sum(-1).max()))


def best_guess(examples: Example, members: Bool[np.ndarray, "rows answers"]) -> float | None:
    """The accuracy on `members` of the guess by position, or of the task's own if that is more."""
    rows, answers = np.nonzero(members)
    targets = np.full(examples.tokens.shape, -1)
    targets[rows, examples.positions[rows, answers]] = examples.targets[rows, answers]
    by_position = guess_by_position(targets, targets >= 0)
    guesses = sampled.guesses_of(examples)
    if by_position is None or guesses is None:
        return by_position
    return max(by_position, round(float((guesses == examples.targets)[members].mean()), 4))


def guess_by_position(
    targets: Int[np.ndarray, "rows time"], members: Bool[np.ndarray, "rows time"]
) -> float | None:
    """The guess's accuracy on the answers in `members`. None if there are none to score."""
    half = len(targets) // 2
    if not members[half:].any():
        return None
    right = 0
    for position in np.flatnonzero(members[:half].any(0)):
        guess = np.bincount(targets[:half, position][members[:half, position]]).argmax()
        right += (members[half:, position] & (targets[half:, position] == guess)).sum()
    return round(float(right / members[half:].sum()), 4)

"""When a task counts as solved.

This is worked out from stored figures whenever results are read, so one rule covers every table.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from atrpp_jax.tasks.examples import ANSWER_KINDS, FEWEST_ANSWERS, NON_NULL, SOLVED_ACCURACY

Row = Mapping[str, Any]

SOLVED_ERROR_SHARE = 0.2  # Of the errors that guessing makes. This binds above a floor of a half.
SOLVED_LUCK = 0.01  # The largest chance that guessing would score as well.

# The names of two scores that have no accuracy, each with what keeps it from solving.
_ALL_SEEN, _NOT_COMPARED = "accuracy on unseen examples", "accuracy on examples known to be unseen"
_NO_ACCURACY = {
    _ALL_SEEN: "it trained on every example; make the task larger, or hold some out by split",
    _NOT_COMPARED: "it may have trained on these examples, in the run that it started from",
}


class Score(NamedTuple):
    """How a model did on some answers."""

    name: str
    accuracy: float | None
    floor: float
    answers: int
    # Above 0, these are a part of the answers, and were the worst of that many such parts.
    worst_of: int = 0


def scores_of(evaluation: Row, split: str) -> list[Score]:
    """What `solved` rests on: the split's answers, less those of examples that training has met.

    First comes the score on them all, then that on the non-NULL ones if some can be NULL, and then
    those on the parts that a mean could hide.
    """
    whole = next((row for row in evaluation.get("splits", ()) if row["split"] == split), None)
    if whole is None:
        return []
    if evaluation.get("training_is_unknown"):
        return [Score(_NOT_COMPARED, None, whole["floor"], 0)]
    parts, name = [row for row in evaluation.get("breakdown", ()) if row["split"] == split], ""
    if "unseen" in whole:
        name = (
            f" on the {100 - 100 * whole['seen_share']:.3g}% of examples that it never trained on"
        )
        whole, parts = whole["unseen"], whole["unseen"]["parts"]
        if not whole["count"]:
            return [Score(_ALL_SEEN, None, whole["floor"], 0)]
    found = [Score(f"accuracy{name}", whole["accuracy"], whole["floor"], whole["count"])]

    kinds = {row["value"]: row for row in parts if row["group"] == "answer"}
    if kinds.keys() & set(ANSWER_KINDS):
        row = kinds.get(NON_NULL, {"accuracy": None, "floor": 0.0, "count": 0})
        found.append(Score(f"non-NULL accuracy{name}", row["accuracy"], row["floor"], row["count"]))
    return found + _weak_parts(whole, parts)


def _weak_parts(whole: Row, parts: Sequence[Row]) -> list[Score]:
    """The most hops, the last positions, and the worst position."""
    found = []
    by_hops = [row for row in parts if row["group"] == "hops" and row["value"].isdecimal()]
    if len(by_hops := [row for row in by_hops if int(row["value"])]) > 1:
        row = max(by_hops, key=lambda row: int(row["value"]))
        found.append(Score(f"accuracy at {row['value']} hops", row["accuracy"], 0, row["count"], 1))
    for row in whole.get("weak_positions", ()):
        place = "position {last}" if row["first"] == row["last"] else "positions {first} to {last}"
        accuracy = 1 - row["errors"] / row["count"]
        name = f"accuracy at {place.format(**row)}"
        found.append(Score(name, accuracy, 0, row["count"], row["among"]))
    return found


def needed_accuracy(floor: float) -> float:
    """90%, or more where the floor is above a half."""
    return max(SOLVED_ACCURACY, round(1 - SOLVED_ERROR_SHARE * (1 - floor), 12))


def why_unsolved(found: Sequence[Score]) -> str:
    """Empty if the scores solve the task. This is the only definition of `solved`."""
    from scipy.special import bdtr  # Slow to import.

    if not found:
        return "it has not been evaluated"
    for name, accuracy, floor, answers, worst_of in found:
        if accuracy is None:
            return _NO_ACCURACY.get(name, f"it has no {name}; raise eval.examples")
        if worst_of:
            # The worst of many parts is low by luck too, so it must be too low for that.
            luck = worst_of * bdtr(round(answers * accuracy), answers, SOLVED_ACCURACY)
            if accuracy < SOLVED_ACCURACY and (worst_of == 1 or luck < SOLVED_LUCK):
                return f"its {name} is {accuracy:.3f}, and that needs {SOLVED_ACCURACY:.3f} too"
        elif accuracy < (needed := needed_accuracy(floor)):
            return f"its {name} is {accuracy:.3f}, and a floor of {floor:.3f} needs {needed:.3f}"
        elif bdtr(round(answers * (1 - accuracy)), answers, 1 - floor) > SOLVED_LUCK:
            odds = f"{answers} answers and a floor of {floor:.3f}"
            return f"guessing could give that {name}, with {odds}"
    return ""


def is_solved(evaluation: Row, split: str = "test") -> bool:
    """Whether `why_unsolved` finds nothing against the split's scores."""
    return not why_unsolved(scores_of(evaluation, split))


def rungs_passed(evaluation: Row) -> int:
    """The number of a ladder's highest solved rung, up to the first one that the model fails."""
    return _climb(evaluation)[0]


def first_failed_rung(evaluation: Row) -> int | None:
    """Its index, if the model fails any."""
    return _climb(evaluation)[1]


def _climb(evaluation: Row) -> tuple[int, int | None]:
    """Both of those.

    A low rung may be so small that training meets nearly all its examples. A high accuracy there
    solves nothing, but nor is it a failure, so the rungs above it still count.
    """

    def solves(row: Row) -> bool:
        alone = {**evaluation, "splits": [row], "breakdown": row["answers"]}
        return is_solved(alone)

    passed = 0
    for number, row in enumerate(evaluation.get("rungs", ()), 1):
        is_used_up = "unseen" in row and row["unseen"]["count"] < FEWEST_ANSWERS
        if solves(row):
            passed = number
        elif not (is_used_up and solves({name: row[name] for name in row.keys() - {"unseen"}})):
            return passed, number - 1
    return passed, None

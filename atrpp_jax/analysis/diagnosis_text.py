"""A diagnosis in words."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from atrpp_jax.analysis.labels import capitalised, split_label
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.interventions.diagnosis.reading import ONLY_STALE, Failure, Repair, hop_of, kind_of
from atrpp_jax.tasks import meanings
from atrpp_jax.tasks.ladder import level_text


class _Words(NamedTuple):
    cause: str
    repair: str
    cure: str


_WORDS = {
    "still_learning": _Words("it is still learning", "training on", "more steps"),
    "forgets": _Words(
        "it forgets",
        "moving the needed record next to the query",
        "a slower decay or a wider window",
    ),
    "interference": _Words("its records interfere", "blanking the other records", "a larger state"),
    ONLY_STALE: _Words(
        "values that should have been overwritten interfere",
        "blanking the earlier writes",
        "a write that erases, as a delta rule does",
    ),
    "hop": _Words("hop {hop} goes wrong", "starting the query {start}", "a layer more"),
    "dilution": _Words("its attention is diluted", "sharpening attention", "sharper attention"),
    "misdirected": _Words(
        "it attends to the wrong token",
        "pointing attention at the right token",
        "another position encoding, or more steps",
    ),
}
_TRACKS = {
    "state": "its recurrent state acts as a finite machine that maps onto the task's",
    "drifts": "its recurrent state acts as the task's finite machine, but drifts on {longer}",
}


def sentence_of(stored: StoredTrial, failure: Failure) -> str:
    """`sentence`, with the accuracy that the tables have. The diagnosis has a sample of its own."""
    rungs = {level_text(row["level"], stored.ladder_unit): row["accuracy"] for row in stored.rungs}
    accuracy = rungs.get(failure.on, math.nan) if failure.is_rung else stored.score(failure.on)
    score = "" if math.isnan(accuracy) else f", with an accuracy of {accuracy:.2f}"
    cure = None if stored.trial.task.source else meanings.CURES_OF_SPLITS.get(failure.on)
    return sentence(failure, split_label(stored, failure.on) + score, cure)


def gist(failure: Failure) -> Hashable:
    """Equal for two failures whose sentences give one cause and one piece of advice."""
    return failure.on, failure.named and _words(failure.named), _untrained(failure)


def sentence(failure: Failure, place: str | None = None, cure: str | None = None) -> str:
    """The cause, the repair that shows it beside the next best, and what to try.

    It starts in lower case. `place` is what to call the rung or the split, and `cure` is what to
    advise in place of the repair's own.
    """
    where = f"it fails {'at' if failure.is_rung else 'on'} {place or failure.on}"
    by_share, named = failure.by_share, failure.named
    if named is None:
        why = "No repair applies to this model and task, so the cause is unknown"
        if by_share:
            nearest = "; ".join(map(_mends, by_share[:2]))
            why = f"The cause is unknown, since no repair clearly mends half its errors: {nearest}"
        elif failure.repairs:
            why = "The cause is unknown, and its learning curve is not clearly rising"
        return f"{where}. {why}.{_untrained(failure)}"
    warning = _untrained(failure) if kind_of(named) != "still_learning" else ""
    cure = cure or _words(named).cure
    advice = f"{warning} Then try {cure}." if warning else f" Try {cure}."
    return f"{where}, because {cause(failure)}{advice}"


def cause(failure: Failure) -> str:
    """For a failure that a repair has named: the cause, and that repair beside the next best."""
    named = failure.named or {}
    evidence = _mends(named, " of its errors")
    if rivals := [repair for repair in failure.by_share if kind_of(repair) != kind_of(named)]:
        evidence += f"; {_mends(rivals[0])}"
    return f"{_words(named).cause}. {capitalised(evidence)}."


def tracks_sentence(stored: StoredTrial) -> str:
    """For a trial that has `tracks`."""
    if stored.tracks == "shortcut":
        return "it takes a shortcut: no finite machine was found in what it keeps of a sequence."
    found = stored.diagnosis.tracking
    return (
        f"{_TRACKS[stored.tracks].format(**found)}. With that state rounded to the nearest of "
        f"{found['carries']} clusters, {found['score']:.0%} of its answers stay right."
    )


def _words(repair: Repair) -> _Words:
    hop = hop_of(repair)
    start = f"{level_text(hop - 1, 'hops')} from the answer" if hop > 1 else "at the answer itself"
    words = _WORDS.get(repair["setting"], _WORDS[kind_of(repair)])
    return _Words(*(text.format(hop=hop, start=start) for text in words))


def _mends(repair: Repair, of_what: str = "") -> str:
    share = f"{max(repair['share'], 0):.0%}{of_what}"
    if kind_of(repair) == "still_learning":
        return f"if its present pace held, {repair['setting']} would mend {share}"
    return f"{_words(repair).repair} mends {share}"


def _untrained(failure: Failure) -> str:
    """A warning against ranking a model that has hardly begun to learn."""
    if failure.was_trained is False:
        return " Training never reached this rung, so first train it for longer."
    if failure.was_trained and failure.is_near_the_floor:
        return (
            " It does little better than guessing, and a model can stay there long before it "
            "learns, so train it for longer and at other learning rates before you rank it."
        )
    return ""

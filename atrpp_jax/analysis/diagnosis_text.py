"""A diagnosis in words."""

from __future__ import annotations

from typing import NamedTuple

from atrpp_jax.analysis.labels import capitalised
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.interventions.diagnosis.reading import ONLY_STALE, Failure, Repair, hop_of, kind_of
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
    "hop": _Words("it does not take hop {hop}", "asking from {start}", "a layer more"),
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
    "shortcut": "it takes a shortcut: no finite machine was found in its recurrent state",
}


def sentence(failure: Failure, name: str | None = None) -> str:
    """The cause, the repair that shows it beside the next best, and what to try.

    It starts in lower case. `name` is what to call the split.
    """
    place = f"at {failure.on}" if failure.is_rung else f"on {name or failure.on}"
    where = f"it fails {place}, with an accuracy of {failure.accuracy:.2f}"
    by_share, named = failure.by_share, failure.named
    if named is None:
        why = "No repair applies to this task, so the cause is unknown"
        if by_share:
            nearest = "; ".join(map(_mends, by_share[:2]))
            why = f"The cause is unknown, since no repair clearly mends half its errors: {nearest}"
        elif failure.repairs:
            why = "The cause is unknown, and its learning curve is not clearly rising"
        return f"{where}. {why}.{_untrained(failure)}"
    words, evidence = _words(named), _mends(named, " of its errors")
    if rivals := [repair for repair in by_share if kind_of(repair) != kind_of(named)]:
        evidence += f"; {_mends(rivals[0])}"
    warning = _untrained(failure) if kind_of(named) != "still_learning" else ""
    advice = f"{warning} Then try {words.cure}." if warning else f" Try {words.cure}."
    return f"{where}, because {words.cause}. {capitalised(evidence)}.{advice}"


def tracks_sentence(stored: StoredTrial) -> str:
    """Empty if it has no `tracks`."""
    if not stored.tracks:
        return ""
    found = stored.diagnosis.tracking
    return (
        f"{_TRACKS[stored.tracks].format(**found)}. With that state rounded to the nearest of "
        f"{found['carries']} clusters, {found['score']:.0%} of its answers stay right."
    )


def _words(repair: Repair) -> _Words:
    hop = hop_of(repair)
    start = f"{level_text(hop - 1, 'hops')} below the answer" if hop > 1 else "the answer's record"
    words = _WORDS.get(repair["setting"], _WORDS[kind_of(repair)])
    return _Words(*(text.format(hop=hop, start=start) for text in words))


def _mends(repair: Repair, of_what: str = "") -> str:
    share = f"{max(repair['share'], 0):.0%}{of_what}"
    if kind_of(repair) == "still_learning":
        return f"at its present pace, {repair['setting']} would mend {share}"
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

"""A diagnosis in words."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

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
    "hop": _Words(
        "it does not take hop {hop}", "handing it a key with {left} to go", "a layer more"
    ),
    "dilution": _Words("its attention is diluted", "sharpening attention", "sharper attention"),
    "misdirected": _Words(
        "it attends to the wrong token",
        "pointing attention at the right token",
        "another position encoding, or more steps",
    ),
}
_TRACKS = {
    "state": "Its carry is a finite machine that maps onto the task's",
    "drifts": "Its carry is a finite machine that maps onto the task's, but it drifts on {longer}",
    "shortcut": "It takes a shortcut, and no finite machine was found in its carry",
}


def sentence(failure: Failure) -> str:
    """The cause, the repair that shows it beside the next best, and what to try."""
    where, named = f"It fails {'at' if failure.is_rung else 'on'} {failure.on}", failure.named
    by_share = failure.by_share
    if named is None:
        nearest = "; ".join(map(_mends, by_share[:2]))
        why = (
            f"no repair clearly mends half of its errors: {nearest}"
            if nearest
            else "no repair applies"
        )
        why = "its learning curve is not clearly rising" if failure.repairs and not nearest else why
        return f"{where}, and {why}.{_untrained(failure)}"
    words, evidence = _words(named), _mends(named, " of its errors")
    if rivals := [repair for repair in by_share if kind_of(repair) != kind_of(named)]:
        evidence += f"; {_mends(rivals[0])}"
    warning = _untrained(failure) if kind_of(named) != "still_learning" else ""
    advice = f"{warning} Then try {words.cure}." if warning else f" Try {words.cure}."
    return f"{where} because {words.cause}. {evidence[0].upper()}{evidence[1:]}.{advice}"


def tracks_sentence(stored: StoredTrial) -> str:
    """Empty if it has no `tracks`."""
    if not stored.tracks:
        return ""
    found = stored.diagnosis.tracking
    return (
        f"{_TRACKS[stored.tracks].format(**found)}. With the carry replaced by the nearest of "
        f"{found['carries']}, {found['score']:.0%} of its answers stay right."
    )


def by_seeds(seeds: Sequence[StoredTrial]) -> list[str]:
    """Each diagnosis of a variant once, with the figures of the first seed that has it."""
    found: dict[Any, list[tuple[int, str]]] = collections.defaultdict(list)
    for stored in seeds:
        for failure in stored.diagnosis.failures:
            if failure.repairs or not stored.tracks:  # Otherwise `tracks` says all that is known.
                found[failure.on, failure.value].append((stored.trial.seed, sentence(failure)))
        if stored.tracks:
            found[stored.tracks].append((stored.trial.seed, tracks_sentence(stored)))
    lines = []
    for (first, text), *others in found.values():
        too = f" (and likewise {', '.join(str(seed) for seed, _ in others)})" if others else ""
        lines.append(f"Seed {first}{too}: " * (len(seeds) > 1) + text)
    return lines


def _words(repair: Repair) -> _Words:
    hop = hop_of(repair)
    left = level_text(hop - 1, "hops") if hop > 1 else "no hop"
    words = _WORDS.get(repair["setting"], _WORDS[kind_of(repair)])
    return _Words(*(text.format(hop=hop, left=left) for text in words))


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
            " It is near the floor, where a model can wait long before it learns, so train it for "
            "longer and at other rates before you rank it."
        )
    return ""

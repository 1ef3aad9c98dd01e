"""A profile in plain sentences."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

import numpy as np

from atrpp_jax.analysis import certificate_text
from atrpp_jax.analysis.labels import listed
from atrpp_jax.leaderboard.entry import Entry
from atrpp_jax.leaderboard.measures import PARTS, WHOLE
from atrpp_jax.leaderboard.scoring import Score
from atrpp_jax.models.matching import STATE_TOLERANCE
from atrpp_jax.tasks.abilities.length import STRETCHES
from atrpp_jax.tasks.abilities.tracking import GROUPS, STRETCH

_ABLE, _UNABLE = 0.9, 0.1  # Of the way from chance to no errors.
_SIGN_ALONE, _UNTRACKED = 0.15, 0.25  # To know only whether a shuffle is even scores 0.2 on S3.


def findings(yours: Entry, others: Sequence[Entry]) -> list[str]:
    """One or two sentences for each axis that has run."""
    wordings = {
        "capacity": lambda: _capacity(yours, others),
        "overwrite": lambda: _overwrite(yours, others),
        "tracking": lambda: _tracking(yours),
        "length": lambda: _length(yours) + _among("length", others),
        "hops": lambda: _hops(yours),
        "atrpp": lambda: _atrpp(yours),
    }
    return [f"{axis}: {wordings[axis]()}" for axis in yours.axes]


def figure_of(score: Score, digits: int = 2) -> str:
    """The mean, in words that say if it is a lower bound."""
    return f"{'' if score.settled else 'at least '}{score.mean:.{digits}f}"


def _capacity(yours: Entry, others: Sequence[Entry]) -> str:
    score, protocol = yours.scores["capacity", WHOLE], yours.runs["capacity"].protocol
    state = yours.axes["capacity"]["state"]
    held = "a state of unknown size" if state is None else f"a state of {state:,} numbers"
    text = f"Recalls {figure_of(score, 1)} of {protocol.top} records, with {held}."

    by_relation = collections.defaultdict(list)
    for other in others:
        if theirs := other.score("capacity"):
            relation = _relation(score, theirs, protocol.margin(max(score.mean, theirs.mean)))
            kept = other.axes["capacity"]["state"]
            is_matched = state and kept and abs(kept / state - 1) <= STATE_TOLERANCE
            aside = "" if is_matched or not kept else f", with a state of {kept:,}"
            named = f"{other.title} ({figure_of(theirs, 1)}{aside})"
            by_relation[relation].append((abs(score.mean - theirs.mean), named))
    relations = ("about as many as", "more than", "fewer than")
    compared = [
        f"{words} {min(by_relation[words])[1]}" for words in relations if by_relation[words]
    ]
    if compared:
        so_far = "In this first look it recalls" if yours.seeds.search is None else "It recalls"
        return f"{text} {so_far} {listed(compared)}."
    if by_relation[""]:
        nearest = min(by_relation[""])[1]
        return f"{text} The nearest score is that of {nearest}, and the two cannot yet be ranked."
    return text


def _relation(ours: Score, theirs: Score, margin: float) -> str:
    """Empty if none can be told. A lower bound can be above another score, but never below it."""
    if len(ours.by_seed) == 1:
        theirs = _for_one_more_seed(theirs)
    lower, higher = sorted((ours, theirs))
    overlap = np.fmax(lower.mean, lower.high) >= np.fmin(higher.mean, higher.low)
    is_near = higher.mean - lower.mean <= margin
    # One seed has no interval, so the margin alone decides.
    if is_near and (overlap or len(ours.by_seed) == 1):
        return "about as many as" if ours.settled and theirs.settled else ""
    if overlap or not lower.settled:
        return ""
    return "more than" if higher is ours else "fewer than"


def _for_one_more_seed(score: Score) -> Score:
    """With the interval in which a further seed would fall, and not that of the mean of n.

    The variance of the gap is then s^2 (1 + 1 / n), which is n + 1 times that of the mean.
    """
    wider = (len(score.by_seed) + 1) ** 0.5
    low, high = (score.mean + wider * (end - score.mean) for end in (score.low, score.high))
    return score._replace(low=low, high=high)


def _overwrite(yours: Entry, others: Sequence[Entry]) -> str:
    usual, dense, sparse = (
        yours.scores["overwrite", part] for part in (WHOLE, *PARTS["overwrite"])
    )
    text = (
        f"Reads a register's latest value with an accuracy of {figure_of(usual)}: "
        f"{figure_of(dense)} where values are often overwritten, and {figure_of(sparse)} where "
        "they seldom are."
    )
    return text + _among("overwrite", others)


def _among(axis: str, others: Sequence[Entry]) -> str:
    theirs = [score.mean for other in others if (score := other.score(axis))]
    return f" The other layers have {min(theirs):.2f} to {max(theirs):.2f}." if theirs else ""


def _tracking(yours: Entry) -> str:
    able, partly, unable = [], [], []
    for group in GROUPS:
        score, name = yours.scores["tracking", group], "parity" if group == "C2" else group
        if score.mean >= _ABLE:
            able.append(name)
        elif seeds := sum(one >= _ABLE for one in score.by_seed):
            partly.append(f"{name} in {seeds} of {len(score.by_seed)} seeds")
        elif score.mean > _UNTRACKED:
            partly.append(f"{name} in part ({figure_of(score)})")
        else:
            unable.append(name)
    where = f"On sequences of {STRETCH} times the training length"
    but = f", but not {listed(unable, 'or')}" if unable else ""
    tracked = ", and ".join(listed(names) for names in (able, partly) if names)
    text = tracked + but if tracked else f"none of {listed(unable)}"
    on_s3 = yours.scores["tracking", "S3"].mean
    sentence = f"{where}, tracks {text}."
    if "parity" in able and _SIGN_ALONE < on_s3 <= _UNTRACKED:
        sentence += f" Its {on_s3:.2f} on S3 is what parity alone gives."
    return sentence


def _length(yours: Entry) -> str:
    trained = statistics.mean(row["test_accuracy"] for row in yours.scored_rows("length"))
    near, far = (yours.scores["length", part] for part in STRETCHES)
    few, many = STRETCHES.values()

    def kept(score: Score) -> str:
        return (
            "its records"
            if score.mean >= _ABLE
            else "some records"
            if score.mean > _UNABLE
            else "no record"
        )

    there = "" if kept(far) == kept(near) else f"{kept(far)} "
    text = (
        f"Keeps {kept(near)} across {few} times the training gap ({figure_of(near)}), "
        f"and {there}across {many} times ({figure_of(far)})."
    )
    even_there = f" Even on the gaps of training it gets only {trained:.0%} right." * (
        trained < _ABLE
    )
    return (
        f"{text}{even_there} Its score is their mean, {figure_of(yours.scores['length', WHOLE])}."
    )


def _hops(yours: Entry) -> str:
    score, steps = yours.scores["hops", WHOLE], yours.runs["hops"].protocol.budgets[-1]
    return (
        f"Learns to follow {figure_of(score, 1)} of {yours.runs['hops'].protocol.top} pointers in "
        f"{steps:,} steps. A fraction is progress on the next."
    )


def _atrpp(yours: Entry) -> str:
    seeds, steps = yours.axes["atrpp"]["seeds"], yours.runs["atrpp"].protocol.budgets[-1]
    algorithms = collections.Counter(
        tuple(certificate_text.answer_clauses(seed["certificate"]))
        for seed in seeds
        if seed["solved"]
    )
    task = "the parent task of ATR++, which takes two lookups in a row"
    if not algorithms:
        accuracy = yours.scores["atrpp", WHOLE].mean
        scores = f"it scores {accuracy:.2f}, and guessing {yours.runs['atrpp'].protocol.floor:.3f}"
        return f"Has not learned {task}, in {steps:,} steps: {scores}."
    clauses, count = algorithms.most_common(1)[0]
    how = f"{certificate_text.joined(clauses)}." if clauses else "gets no certificate."
    if len(seeds) == 1:
        return f"Solves {task}. It {how}"
    return f"Solves {task}, in {algorithms.total()} of {len(seeds)} seeds. In {count}, it {how}"

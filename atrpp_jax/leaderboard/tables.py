"""The profile's tables, for `profile.csv`, a paper and the page."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from atrpp_jax.analysis import inference
from atrpp_jax.analysis.tables import figure
from atrpp_jax.analysis.typesetting import Column, TextTable
from atrpp_jax.interventions.certificate.reading import ANSWERS
from atrpp_jax.leaderboard import comparison, plots
from atrpp_jax.leaderboard.entry import Entry
from atrpp_jax.leaderboard.measures import PARTS, WHOLE
from atrpp_jax.leaderboard.protocol import NAME

_SPLITS = ("test", *PARTS["atrpp"])


def profile_frame(entries: Sequence[Entry]) -> pd.DataFrame:
    """The rows of `profile.csv`. With one seed, `low` and `high` are empty."""
    rows = [
        (entry.name + _longer(entry, axis), axis, part, *score[:4], *entry.failure(axis, part))
        for entry in entries
        for (axis, part), score in entry.scores.items()
    ]
    names = ["model", "axis", "part", "score", "low", "high", "settled", "failure", "failure_share"]
    return pd.DataFrame(rows, columns=names).round(4)


def scores(entries: Sequence[Entry]) -> TextTable:
    """A row for each entry, and a column for each task."""
    rows = [
        {"model": entry.title, **_sizes_on_capacity(entry)}
        | {
            plots.heading(protocol, group): _cell(
                entry, protocol.axis, group, digits=1 if protocol.top > 1 else 2
            )
            for protocol, group in plots.columns(entries)
        }
        for entry in entries
    ]
    caption = (
        f"Profiles under {NAME}, at the {entries[0].size} size. A figure with a 95% interval is a "
        "mean over five seeds, and one without is of one seed at one learning rate. A + marks a "
        "score that has not settled, and is a lower bound. Capacity is in records, and state and "
        "parameters are those of that axis. On tracking and length, 0 is chance. Hops is a speed "
        "of learning."
    )
    return _table(rows, caption)


def pairs(entries: Sequence[Entry]) -> TextTable:
    """For each pair of entries, where each is better."""
    better = collections.defaultdict(list)
    for found in comparison.differences(entries):
        better[found.higher, found.lower].append(f"{found.axis} {found.part or 'overall'}")
    rows = [
        {
            "first": entries[first].title,
            "second": entries[second].title,
            "the first is better at": ", ".join(better[first, second]) or "none shown",
            "the second is better at": ", ".join(better[second, first]) or "none shown",
        }
        for first, second in itertools.combinations(range(len(entries)), 2)
    ]
    count = len({frozenset(pair) for pair, abilities in better.items() if abilities})
    caption = (
        f"{count} of {len(rows)} pairs differ in an ability, by Welch's test with Holm's "
        "correction at 5%. A difference counts only if the lower score is settled, so even a large "
        "gap to a lower bound is not listed. A first look has one seed, and is not tested."
    )
    return _table(rows, caption)


def sizes(entries: Sequence[Entry]) -> TextTable:
    """What was trained on each axis, and with what help."""
    rows = []
    for entry in entries:
        settings = [f"{name}={value}" for name, value in entry.contents["model"].items()]
        for axis, part in entry.axes.items():
            runs = entry.runs[axis]
            steps = runs.protocol.budgets[-1]
            chosen = [f"{runs.rate(group, steps):g}" for group in runs.protocol.groups]
            rows.append(
                {"model": entry.title, "axis": axis}
                | {name: _count(part[name]) for name in ("layers", "width", "state")}
                | {"model.heads": _count(part["heads"])}
                | {"parameters": _count(part["parameters"]), "steps": _count(steps)}
                | {"rate": ", ".join(chosen), "aids in training": part["aids"]}
                | {"devices": part["versions"]["devices"], "settings": ", ".join(settings)}
            )
    caption = (
        "Each recurrent layer gets the width that brings its state, with any convolution's buffer, "
        "nearest to the axis's target. "
        "The state here also counts attention's cache, at the end of a training row. A mixer with "
        "a number of heads of its own ignores model.heads. The aids make early training examples "
        "easier, are the same for all layers, and are absent from the scored examples."
    )
    return _table(rows, caption)


def certificates(entries: Sequence[Entry]) -> TextTable:
    """How many seeds solve ATR++, and how many give each answer."""
    rows = []
    for entry in entries:
        seeds = entry.axes["atrpp"]["seeds"]
        solved = f"{sum(seed['solved'] for seed in seeds)} of {len(seeds)}"
        rows.append({"model": entry.title, "solved": solved})
        for question in ANSWERS:
            given = collections.Counter(seed["certificate"][question] for seed in seeds)
            counted = [
                f"{answer} ({count} of {len(seeds)})"
                for answer, count in given.most_common()
                if answer
            ]
            rows[-1][question] = "; ".join(counted) or "-"
    caption = (
        "Each answer, with the seeds that give it. binding: where a key joins its record. store: "
        "where it keeps what it has read. program: what the query holds, block by block, where "
        "key0 is the queried key and key1 its parent's. hop_in: whether the query follows the "
        "pointer, or the document has done so already."
    )
    return _table(rows, caption)


def accuracies(entries: Sequence[Entry]) -> TextTable:
    """On each split of ATR++."""

    def cell(entry: Entry, split: str) -> str:
        return _cell(entry, "atrpp", WHOLE if split == "test" else split, digits=3)

    caption = (
        f"Accuracy, where guessing scores {entries[0].runs['atrpp'].protocol.floor:.3f}. "
        "heldout_bindings has pairs of types that never met in training, heldout_structures has "
        "new shapes of tree, and length has larger trees."
    )
    return _by_split(entries, cell, caption + " A seed that diverged counts as guessing.")


def log_losses(entries: Sequence[Entry]) -> TextTable:
    """On each split of ATR++."""

    def cell(entry: Entry, split: str) -> str:
        losses = [seed["calibrated_log_loss"][split] for seed in entry.axes["atrpp"]["seeds"]]
        return "-" if None in losses else _with_interval(losses, lowest=0)

    caption = "Cross-entropy in nats, with one temperature fitted on validation."
    return _by_split(entries, cell, caption + " There is none if a seed diverged.")


def signature(entry: Entry) -> TextTable:
    """Each component of Sig, over the seeds that solve ATR++."""
    seeds = [seed["signature"] for seed in entry.axes["atrpp"]["seeds"] if seed["is_evidence"]]
    rows = [
        {"component": name, "mean": _with_interval([seed.get(name) for seed in seeds])}
        for name in dict.fromkeys(name for seed in seeds for name in seed)
    ]
    return _table(rows, f"Sig, over the {len(seeds)} seed(s) that solve the task.")


def _sizes_on_capacity(entry: Entry) -> dict[str, str]:
    part = entry.axes.get("capacity")
    return {name: _count(part[name]) if part else "-" for name in ("state", "parameters")}


def _by_split(
    entries: Sequence[Entry], cell: Callable[[Entry, str], str], caption: str
) -> TextTable:
    rows = [
        {"model": entry.title, **{split: cell(entry, split) for split in _SPLITS}}
        for entry in entries
    ]
    return _table(rows, caption)


def _table(rows: Sequence[Mapping[str, str]], caption: str) -> TextTable:
    headings = rows[0] if rows else ()
    return TextTable([Column(name, [row[name] for row in rows]) for name in headings], caption)


def _cell(entry: Entry, axis: str, part: str, digits: int) -> str:
    if not (score := entry.score(axis, part)):
        return "-"
    text = figure(score.mean, digits) + ("" if score.settled else "+")
    diverged = f" ({score.diverged} diverged)" if score.diverged else ""
    return text + _interval(score.low, score.high, digits) + diverged + _longer(entry, axis)


def _longer(entry: Entry, axis: str) -> str:
    times = entry.axes[axis]["longer"]
    return f" ({times} times the steps)" if times > 1 else ""


def _with_interval(values: Sequence[float | None], lowest: float = -math.inf) -> str:
    found = inference.estimate(values)
    return figure(found.mean) + _interval(max(found.low, lowest), found.high, 3)


def _interval(low: float, high: float, digits: int) -> str:
    return "" if math.isnan(high) else f" [{figure(low, digits)}, {figure(high, digits)}]"


def _count(value: int | None) -> str:
    return "unknown" if value is None else f"{value:,}"

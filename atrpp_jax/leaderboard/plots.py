"""The figures of the profile. A score that has not settled is a triangle, pointing up its scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from atrpp_jax.analysis.plots.style import FLOOR_LINE, Figure, colour, styled, wrapped
from atrpp_jax.analysis.stored_trial import Look
from atrpp_jax.leaderboard.axes import AXES
from atrpp_jax.leaderboard.entry import Entry
from atrpp_jax.leaderboard.measures import WHOLE
from atrpp_jax.leaderboard.protocol import Protocol
from atrpp_jax.leaderboard.scoring import Score

_UNITS = {"capacity": "records", "overwrite": "accuracy", "hops": "hops", "atrpp": "accuracy"}
_ABOVE_CHANCE = "0 is chance"
_LOWER_BOUND = "not settled: a lower bound"


def columns(entries: Sequence[Entry]) -> list[tuple[Protocol, str]]:
    """The tasks that any entry has run: each axis, and in place of `tracking` its groups."""
    present = [axis for axis in AXES if any(axis in entry.axes for entry in entries)]
    protocols = [Protocol(axis, entries[0].size) for axis in present]
    return [(protocol, group) for protocol in protocols for group in protocol.groups]


def heading(protocol: Protocol, group: str) -> str:
    """What a column is called."""
    return f"tracks {group}" if group else protocol.axis


@styled
def profiles(entries: Sequence[Entry]) -> Figure:
    """A row for each entry and a panel for each task, with the mean and its interval over seeds."""
    figure, panels = _rows_of_entries(entries)
    for axes, (protocol, group) in zip(panels, columns(entries), strict=True):
        for row, entry in enumerate(entries):
            if not (score := entry.score(protocol.axis, group)):
                axes.text(protocol.top / 2, row, "not run", **_aside())
                continue
            shade = _shade(entry)
            axes.barh(row, score.mean, height=0.6, color=shade, alpha=0.25)
            axes.plot([score.low, score.high], [row, row], color=shade, clip_on=False)
            axes.plot(score.mean, row, **_mark(score, shade, ">"))
        axes.set_xlim(0, protocol.top)
        ticks = [0, protocol.top / 2, protocol.top]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xlabel(_UNITS.get(protocol.axis, _ABOVE_CHANCE))
    _explain_marks(figure, ">")
    return figure


@styled
def rates(entries: Sequence[Entry]) -> Figure:
    """The search seed's score against the learning rate. A row's height is the whole scale."""
    figure, panels = _rows_of_entries(entries, row_height=0.4)
    for axes, (protocol, group) in zip(panels, columns(entries), strict=True):
        for row, entry in enumerate(entries):
            if not (runs := entry.runs.get(protocol.axis)):
                continue
            steps, base = runs.protocol.budgets[-1], row + 0.4
            heights = {rate: base - 0.8 * x for rate, x in runs.curve(group, steps).items()}
            xs, ys, chosen = list(heights), list(heights.values()), runs.rate(group, steps) or 0
            axes.fill_between(xs, base, ys, color=_shade(entry), alpha=0.25, linewidth=0)
            axes.plot(xs, ys, color=_shade(entry), linewidth=1)
            axes.plot(chosen, heights[chosen], "o", color=_shade(entry), markersize=4)
        axes.set_xscale("log")
        axes.set_xlim(0.0002, 0.5)
        axes.set_xticks([0.001, 0.1], ["0.001", "0.1"])
    figure.supxlabel("learning rate, with a dot on the chosen one", fontsize=9)
    return figure


@styled
def capacity_against_state(entries: Sequence[Entry]) -> Figure:
    """Each entry's score, and a line through its first seed's at half and twice the state."""
    figure, axes = _one_panel(entries)
    for place, entry in enumerate(entries):
        score, part = entry.score("capacity"), entry.axes.get("capacity", {})
        if not score or not part["state"]:
            continue
        style = _labelled_mark(entry, score, place, entries[0].is_yours)
        axes.plot([part["state"]] * 2, [score.low, score.high], color=style["color"])
        axes.plot(part["state"], score.mean, **style)
        others = [(other["state"], other["score"]) for other in part["other_states"]]
        line = sorted([(part["state"], score.by_seed[0]), *others])
        axes.plot(*np.transpose(line), color=style["color"], linewidth=0.9, alpha=0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("numbers in the state, or in attention's cache")
    figure.legend(loc="outside right upper")
    return figure


@styled
def capacity_against_tracking(entries: Sequence[Entry]) -> Figure:
    """What each entry recalls, against the mean of its scores on the four groups."""
    figure, axes = _one_panel(entries)
    for place, entry in enumerate(entries):
        capacity, tracking = entry.score("capacity"), entry.score("tracking", WHOLE)
        if not capacity or not tracking:
            continue
        style = _labelled_mark(entry, capacity, place, entries[0].is_yours)
        if not tracking.settled:
            style["marker"] = ">" if capacity.settled else "D"
        axes.plot([tracking.mean] * 2, [capacity.low, capacity.high], color=style["color"])
        axes.plot([tracking.low, tracking.high], [capacity.mean] * 2, color=style["color"])
        axes.plot(tracking.mean, capacity.mean, **style)
    axes.set_xlim(-0.05, 1.05)
    axes.set_xlabel("tracking: the mean over C2, S3, A5 and S5, where 0 is chance")
    figure.legend(loc="outside right upper")
    return figure


def _rows_of_entries(entries: Sequence[Entry], row_height: float = 0.27) -> tuple[Figure, Any]:
    shown = columns(entries)
    titles = [wrapped(entry.title, 28) for entry in entries]
    lines = sum(1 + title.count("\n") / 2 for title in titles)
    figure = Figure(figsize=(2.4 + 0.95 * max(len(shown), 4), 1.2 + row_height * lines))
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, column in zip(panels, shown, strict=True):
        axes.set_title(heading(*column))
        axes.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(entries)), titles)
    panels[0].set_ylim(len(entries) - 0.4, -0.6)
    return figure, panels


def _one_panel(entries: Sequence[Entry]) -> tuple[Figure, Axes]:
    figure, top = Figure(figsize=(7.5, 3.8)), Protocol("capacity", entries[0].size).top
    axes = figure.subplots()
    axes.axhline(top, **FLOOR_LINE)
    axes.set_ylim(0, 1.06 * top)
    axes.set_ylabel(f"records recalled, of {top}")
    return figure, axes


def _shade(entry: Entry) -> str:
    return colour(Look(hue=int(entry.is_yours)))


def _mark(score: Score, shade: str, triangle: str) -> dict[str, Any]:
    marker = "o" if score.settled else triangle
    return {"marker": marker, "color": shade, "markersize": 5, "linestyle": "", "clip_on": False}


def _labelled_mark(entry: Entry, score: Score, place: int, has_yours: bool) -> dict[str, Any]:
    """A user's entry is first, and keeps its colour. From the thirteenth on, marks are hollow."""
    hue = {0: 1, 1: 0}.get(place, place) if has_yours else place
    style = _mark(score, colour(Look(hue=hue)), "^") | {"label": wrapped(entry.title, 28)}
    size = 10 if entry.is_yours else 6
    return style | {"markersize": size, "fillstyle": "full" if place < 12 else "none"}


def _aside() -> dict[str, Any]:
    return {"ha": "center", "va": "center", "fontsize": 7, "color": "#888888"}


def _explain_marks(figure: Figure, triangle: str) -> None:
    for marker, label in (("o", "settled"), (triangle, _LOWER_BOUND)):
        figure.axes[0].plot([], [], marker, color="#555555", markersize=5, label=label)
    figure.legend(loc="outside lower center", ncols=2)

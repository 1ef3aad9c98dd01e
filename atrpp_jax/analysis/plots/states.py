"""Accuracy against the size of the state: how much a model recalls for what it keeps."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from atrpp_jax.analysis.base_task import accuracy_label
from atrpp_jax.analysis.contests import contests
from atrpp_jax.analysis.labels import task_label, variant_label
from atrpp_jax.analysis.naming import grouped, variant_name
from atrpp_jax.analysis.over_seeds import counted_accuracy
from atrpp_jax.analysis.plots.style import (
    FLOOR_LINE,
    Figure,
    SeedPoint,
    floor_label,
    panels,
    seed_lines,
    unfinished_note,
    wrapped,
)
from atrpp_jax.analysis.ranking import ranked_variants
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import check_split
from atrpp_jax.analysis.stored_trial import STATE_SIZE, Look, StoredTrial
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.models.matching import HOW_TO_STATE_A_SIZE

_MOST_PANELS = 12
_MARGIN = 1.5  # The axis reaches this factor beyond the smallest state and the largest.

Trials = Sequence[StoredTrial]


def against_state(results: Results, split: str) -> Figure:
    """`accuracy_against` for the state. Tasks are not comparable, so each has a panel."""
    check_split(results, split)
    trials = [stored for stored in results if split in stored.floors]
    tasks = grouped(filter(lambda one: one.state_size, trials), lambda stored: stored.task_name)
    _check_any_has_a_state(trials)
    if all(math.isnan(counted_accuracy(stored, split)) for stored in trials):
        raise InputError("no trial has ended yet; finish the run")

    shown = list(tasks)[:_MOST_PANELS]
    figure, grid = panels(len(shown), 2, height=3.2)
    figure.set_figwidth(8.6 if len(shown) == 1 else 11)
    looks: dict[str, Look] = {}
    for axes, task in zip(grid, shown, strict=True):
        for name, chosen in _chosen_by_line(tasks[task]).items():
            points = [
                SeedPoint(stored.state_on(split).size or 0, accuracy, stored.status == "failed")
                for stored in chosen
                if not math.isnan(accuracy := counted_accuracy(stored, split))
            ]
            look = looks.setdefault(name, _look(name, chosen[0]))
            seed_lines(axes, points, look, variant_label(chosen[0], name))
        axes.axhline(tasks[task][0].floors[split], label=floor_label(trials), **FLOOR_LINE)
        state_axis(axes, _row_text(tasks[task], split))
        label = accuracy_label(f"{split} accuracy", trials)
        axes.set(title=wrapped(task_label(tasks[task][0]), 50), ylabel=label, ylim=(0, 1.03))

    legend: dict[str, Artist] = {}
    for axes in grid:
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside right center")
    if len(shown) < len(tasks):
        figure.suptitle(f"The first {len(shown)} of {len(tasks)} tasks")
    note_left_out(figure, trials, unfinished_note(trials))
    return figure


def state_axis(axes: Axes, row: str = "") -> None:
    """Makes x a log axis of state, once the points are drawn."""
    axes.set(xscale="log", xlabel=f"numbers in the state{row}")
    least, most = axes.dataLim.intervalx
    if 0 < least <= most:
        axes.set_xlim(least / _MARGIN, most * _MARGIN)
        if most / least < 30:  # Powers of ten alone would be too few.
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")  # The default needs the maths that labels lack.
    axes.xaxis.set_minor_formatter(NullFormatter())


def note_left_out(figure: Figure, trials: Trials, other_note: str = "") -> None:
    """Names under the figure each model that has no place on an axis of state."""
    _check_any_has_a_state(trials)
    if notes := list(filter(None, [why_left_out(trials), other_note])):
        figure.supxlabel("\n".join(textwrap.fill(note, 130) for note in notes), fontsize=8)


def why_left_out(trials: Trials) -> str:
    """Which models have no known state, and what to do. Empty if all have one."""

    def reason(stored: StoredTrial) -> str:
        if stored.is_outside:
            return "The state of a model from outside is unknown"
        if stored.state_size == 0:
            return "A state of 0 has no place on a logarithmic axis"
        return f"The state is unknown; {HOW_TO_STATE_A_SIZE}, and run its command again"

    left_out = grouped((stored for stored in trials if not stored.state_size), reason)
    return " ".join(
        f"Not shown: {', '.join(dict.fromkeys(stored.trial.name for stored in members))}. {why}."
        for why, members in left_out.items()
    )


def _row_text(trials: Trials, split: str) -> str:
    """Attention's state means nothing without the length at which it was counted."""
    lengths = {stored.state_on(split).length for stored in trials}
    if None in lengths:
        return ", after a row of training" + ("" if len(lengths) == 1 else " in the older trials")
    counted = sorted(filter(None, lengths))
    span = f"{counted[0]:,}" if len(counted) == 1 else f"{counted[0]:,} to {counted[-1]:,}"
    return f", after {span} tokens"


def _check_any_has_a_state(trials: Trials) -> None:
    if not any(stored.state_size for stored in trials):
        raise bad_value("field", STATE_SIZE, f"there is nothing to draw. {why_left_out(trials)}")


def _chosen_by_line(trials: Trials) -> dict[str, list[StoredTrial]]:
    """For each architecture, the seeds of its best variant at each state."""
    lines: dict[str, list[StoredTrial]] = {}
    for separating, rivals in contests(trials, [STATE_SIZE]):
        winner = ranked_variants(rivals)[0]
        lines.setdefault(variant_name(winner[0], separating), []).extend(winner)
    return lines


def _look(line: str, first: StoredTrial) -> Look:
    """One line stands for all a model's variants, unless the model has several lines."""
    return Look(first.look.hue, first.look.hue) if line == first.trial.name else first.look

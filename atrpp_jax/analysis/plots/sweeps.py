"""Accuracy against the fields that a sweep varies."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from atrpp_jax import dotted
from atrpp_jax.analysis.base_task import accuracy_label
from atrpp_jax.analysis.labels import field_label, variant_label
from atrpp_jax.analysis.naming import by_architecture, grouped, variant_name, varied_versions
from atrpp_jax.analysis.over_seeds import counted_accuracy
from atrpp_jax.analysis.plots.states import against_state, note_left_out
from atrpp_jax.analysis.plots.style import (
    Figure,
    SeedPoint,
    colour,
    floor_label,
    floor_lines,
    panels,
    seed_lines,
    styled,
    unfinished_note,
    wrapped,
)
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import check_split
from atrpp_jax.analysis.stored_trial import STATE_SIZE, StoredTrial
from atrpp_jax.errors import bad_value, choose_from

_MOST_TICKS = 10
_MOST_LINES = 12
_WIDEST_LINEAR_RATIO = 20

Trials = Sequence[StoredTrial]


@styled
def accuracy_against(results: Results, field: str, split: str = "test") -> Figure:
    """A point for each seed, and a line of means for each setting of the other fields.

    A baseline that the sweep left at one value, which it may well ignore, is a level line. So is
    a model that lacks the field. Where there would be too many lines, points are told apart by
    their label or model's name alone. A failed seed scores the floor.

    Args:
        results: The trials of a sweep.
        field: A config field, such as "train.learning_rate". Or "state_size", for a log axis of the
            numbers that a model keeps of a row. Each architecture then has one line, and at each
            state the variant that `stats.best` chooses. Each task has a panel.
        split: The split to show. Give "validation" if you will choose a value by the plot.
    """
    if field == STATE_SIZE:
        return against_state(results, split)
    trials = _scored_with_fields(results, split, [field])
    values = sorted_values(trials, field)
    is_numeric = all(isinstance(value, int | float) for value in values)
    on_scale = is_numeric and len(values) > _MOST_TICKS
    x_of = {value: value if on_scale else index for index, value in enumerate(values)}

    lines = series(trials, [field])
    joined = len(lines) <= _MOST_LINES
    if not joined:
        by_name = by_architecture(trials)
        lines = by_name if len(by_name) <= _MOST_LINES else {"all trials": trials}
    swept = [name for name, members in lines.items() if len(sorted_values(members, field)) > 1]

    figure = Figure(figsize=(8.6, 3.6))
    axes = figure.add_subplot()
    floors = []
    for name, members in lines.items():
        points, floor_at = [], {}
        for stored in members:
            x = x_of[stored.fields[field]]
            points.append(SeedPoint(x, counted_accuracy(stored, split), stored.status == "failed"))
            floor_at[x] = stored.floors[split]
        # A level would claim a score on test examples that the model never met.
        shapes_the_test = field in (f"task.{own}" for own in members[0].task_fields)
        if swept and name not in swept and not shapes_the_test:
            _draw_level(axes, name, members, split)
        else:
            seed_lines(axes, points, members[0].look, variant_label(members[0], name), joined)
        floors.append((members[0].look, floor_at))
    baselines = _baselines(results, trials, field, split)
    if len(lines) + len(baselines) <= _MOST_LINES:
        for name, members in baselines.items():
            _draw_level(axes, name, members, split)
    floor_lines(axes, floors, floor_label(trials))

    if not on_scale:
        axes.set_xticks(range(len(values)), map(tick_text, values))
    elif values[0] > 0 and values[-1] / values[0] > _WIDEST_LINEAR_RATIO:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # The default needs the maths that labels lack.
    axes.set_xlabel(field_label(field))
    axes.set(ylabel=accuracy_label(f"{split} accuracy", trials), ylim=(0, 1.03))
    if note := unfinished_note(list(results)):
        axes.set_title(note, loc="left", fontsize=8)
    figure.legend(loc="outside right center")
    return figure


@styled
def accuracy_grid(results: Results, rows: str, columns: str, split: str = "test") -> Figure:
    """The mean over seeds for each two values, in a panel for each setting of the other fields.

    Args:
        results: The trials of a sweep.
        rows: The config field whose values go up the grid. Or "state_size", after a training row.
        columns: That whose values go across it.
        split: The split to show. Give "validation" if you will choose values by the plot.
    """
    trials = _scored_with_fields(results, split, [rows, columns])
    row_values, column_values = sorted_values(trials, rows), sorted_values(trials, columns)
    settings = series(trials, [rows, columns])
    shown = list(settings)[:_MOST_LINES]
    figure, grid = panels(len(shown), 2, height=1.2 + 0.35 * min(len(row_values), 12))
    if len(shown) < len(settings):
        figure.suptitle(f"The first {len(shown)} of {len(settings)} settings")
    if STATE_SIZE in (rows, columns):
        note_left_out(figure, list(results), unfinished_note(list(results)))
    elif note := unfinished_note(list(results)):
        figure.supxlabel(note, fontsize=8)

    for axes, name in zip(grid, shown, strict=True):
        means = np.full((len(row_values), len(column_values)), np.nan)
        cells = grouped(
            settings[name], lambda stored: (stored.coordinates[rows], stored.coordinates[columns])
        )
        for (row_value, column_value), seeds in cells.items():
            cell = row_values.index(row_value), column_values.index(column_value)
            means[cell] = np.mean([counted_accuracy(stored, split) for stored in seeds])
        image = axes.imshow(means, cmap="viridis", vmin=0, vmax=1, origin="lower", aspect="auto")
        _print_means(axes, means)
        for axis, values in ((axes.xaxis, column_values), (axes.yaxis, row_values)):
            stride = math.ceil(len(values) / _MOST_TICKS)
            axis.set_ticks(range(0, len(values), stride), map(tick_text, values[::stride]))
        label = variant_label(settings[name][0], name)
        title = f"{wrapped(label)}\n{_floor_range(settings[name], split)}"
        axes.set(title=title, xlabel=field_label(columns), ylabel=field_label(rows))
    figure.colorbar(image, ax=grid, label=accuracy_label(f"mean {split} accuracy", trials))
    return figure


def series(trials: Trials, axis_fields: Sequence[str]) -> dict[str, list[StoredTrial]]:
    """Trials by name, and by any field that varies even where those on the axes are fixed.

    Two versions of a user's code never share a series, unless the version is on an axis.
    """

    def point(stored: StoredTrial) -> tuple[Any, ...]:
        return stored.trial.name, *map(stored.coordinates.get, axis_fields)

    free_fields: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for (name, *_), members in grouped(trials, point).items():
        free_fields[name] |= dict.fromkeys(dotted.varied([stored.fields for stored in members]))
    for name, fields in varied_versions(trials).items():
        if not set(axis_fields) & set(fields):
            free_fields[name] |= dict.fromkeys(fields)
    return grouped(trials, lambda stored: variant_name(stored, free_fields[stored.trial.name]))


def _scored_with_fields(results: Results, split: str, fields: Sequence[str]) -> list[StoredTrial]:
    """The trials that have ended, have the split, and have all these fields."""
    check_split(results, split)
    trials = [stored for stored in results if not math.isnan(counted_accuracy(stored, split))]
    for field in fields:
        trials = [stored for stored in trials if field in stored.coordinates]
        if not trials:
            varied = dotted.varied([stored.coordinates for stored in results])
            remedy = f"no finished trial has it; {choose_from(field, varied)}"
            raise bad_value("field", field, remedy)
    return trials


def _baselines(
    results: Results, drawn: Trials, field: str, split: str
) -> dict[str, list[StoredTrial]]:
    """By variant, the trials on the drawn tasks that lack the field, such as a mixer's option."""
    tasks = {stored.task_name for stored in drawn}
    lacking = [
        stored
        for stored in results
        if stored.task_name in tasks
        and field not in stored.fields
        and not math.isnan(counted_accuracy(stored, split))
    ]
    return grouped(lacking, lambda stored: stored.variant)


def _draw_level(axes: Axes, name: str, trials: Trials, split: str) -> None:
    mean = float(np.mean([counted_accuracy(stored, split) for stored in trials]))
    label = wrapped(f"{variant_label(trials[0], name)} (not swept)")
    axes.axhline(mean, color=colour(trials[0].look), linestyle="--", linewidth=1.2, label=label)


def _print_means(axes: Axes, means: Float[np.ndarray, "rows columns"]) -> None:
    """Writes each mean in its cell, if the cells are large enough."""
    if max(means.shape) > _MOST_TICKS:
        return
    for row, column in np.argwhere(~np.isnan(means)):
        mean = means[row, column]
        shade = "black" if mean > 0.55 else "white"
        axes.text(column, row, f"{mean:.2f}", ha="center", va="center", fontsize=8, color=shade)


def _floor_range(trials: Trials, split: str) -> str:
    floors = [stored.floors[split] for stored in trials]
    lowest, highest = f"{min(floors):.2f}", f"{max(floors):.2f}"
    span = lowest if lowest == highest else f"{lowest} to {highest}"
    return f"{floor_label(trials)} {span}"


def sorted_values(trials: Trials, field: str) -> list[Any]:
    """The field's distinct values in order: numbers, then text, then tuples, then None."""

    def order(value: Any) -> tuple[Any, ...]:
        return value is None, isinstance(value, tuple), isinstance(value, str), value

    return sorted({stored.coordinates[field] for stored in trials}, key=order)


def tick_text(value: Any) -> str:
    """A field's value, short enough for an axis."""
    if isinstance(value, tuple):
        return ",".join(map(tick_text, value))
    return f"{value:.3g}" if isinstance(value, float) else wrapped(str(value), 14)

"""Puts the variants that `stats.best` chose into words: the cells of its table, and a caption."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from atrpp_jax.analysis.inference import FEWEST_SEEDS
from atrpp_jax.analysis.over_seeds import HAND_SET, ON_BASE_TASK
from atrpp_jax.analysis.ranking import CHOOSING_SPLIT
from atrpp_jax.analysis.tables import figure
from atrpp_jax.analysis.typesetting import Column, TextTable

_RUNG_DIGITS = 1
_MEASURED_FLOOR = "the floor is measured on sampled examples, and not derived"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chosen:
    """The variant that won among one architecture's variants on one task."""

    task: str
    task_label: str  # For a caption or a printed table.
    architecture: str
    separating: dict[str, Any]  # The fields that set this row apart from others of its name.
    settings: dict[str, Any]  # Its values of the fields that differ among the variants tried.
    variant: str
    tried: int
    validation: float
    summary: dict[str, Any]  # Its row of `stats.summary`, on the reported split.
    has_split: bool
    has_measured_floor: bool
    parameters: int | None  # Unknown for some models from outside.
    state_size: int | None  # Also unknown for a mixer that has no carry, and does not say.
    doubts: list[str]
    frontiers: str  # Each seed's, with their unit. Empty if the task has no ladder.
    rungs: dict[str, float]  # The mean number of rungs passed, and the ends of its interval.
    is_circuit: bool
    has_easy_base: bool

    def shows_accuracy(self, split: str) -> bool:
        """On `test`, a ladder's result is its frontier, and not the accuracy on its base task."""
        return not (self.has_easy_base and split == "test")

    @property
    def settings_text(self) -> str:
        """The chosen settings as in "learning_rate=0.01, layers=4"."""
        return ", ".join(
            f"{field.partition('.')[2]}={_value_text(value)}"
            for field, value in self.settings.items()
        )

    def notes(self, shows_accuracy: bool) -> list[str]:
        """What a reader of this row must know, in phrases."""
        notes = list(self.doubts)
        if self.is_circuit:
            notes.append("the weights are hand-set")
        if not shows_accuracy:
            return notes
        if self.has_easy_base:
            notes.append(ON_BASE_TASK)
        if not self.has_split:
            notes.append("it was not evaluated on this split")
        elif self.has_measured_floor:
            notes.append(_MEASURED_FLOOR)
        return notes

    def columns(self, split: str) -> dict[str, Any]:
        """This row of `Choice.table`, from `settings` on."""
        notes = self.notes(shows_accuracy=True)
        of_mean = self.summary["note"].split("; ")
        notes += [note for note in of_mean if note not in ("", HAND_SET, *notes)]
        counts = ("seeds", "failed", "running")
        scores = ("mean", "standard_error", "low", "high", "floor")
        return {
            "settings": self.settings_text,
            "tried": self.tried,
            **{name: self.summary[name] for name in counts},
            **({"frontiers": self.frontiers, **self.rungs} if self.frontiers else {}),
            "validation": self.validation,
            "split": split,
            **{name: self.summary[name] for name in scores},
            "solved": self.summary["solved"] if self.has_split else None,
            "parameters": self.parameters,
            "state_size": self.state_size,
            "variant": self.variant,
            "note": "; ".join(notes),
        }


def text_table(rows: Sequence[Chosen], split: str, digits: int) -> TextTable:
    """The rows as text with `digits` decimals. A column that would say nothing is left out."""
    columns = _name_columns(rows) + _figure_columns(rows, split, digits)
    notes_by_row = [row.notes(row.shows_accuracy(split)) for row in rows]
    notes = list(dict.fromkeys(note for of_row in notes_by_row for note in of_row))
    if notes:
        numbers = [sorted(notes.index(note) + 1 for note in of_row) for of_row in notes_by_row]
        columns.append(Column("notes", [", ".join(map(str, listed)) for listed in numbers]))
    sentences = _caption(rows, split)
    sentences += [f"Note {number}: {note}." for number, note in enumerate(notes, 1)]
    return TextTable(columns, " ".join(sentences))


def _name_columns(rows: Sequence[Chosen]) -> list[Column]:
    columns = []
    if len({row.task for row in rows}) > 1:
        columns.append(Column("task", [row.task_label for row in rows]))
    columns.append(Column("architecture", [row.architecture for row in rows]))
    for field in dict.fromkeys(field for row in rows for field in row.separating):
        cells = [_value_text(row.separating.get(field, "-")) for row in rows]
        columns.append(Column(field, cells))
    if any(row.settings for row in rows):
        cells = [row.settings_text or "-" for row in rows]
        columns.append(Column("chosen settings", cells, is_list=True))
    return columns


def _figure_columns(rows: Sequence[Chosen], split: str, digits: int) -> list[Column]:
    cells = [
        [
            ("tried", str(row.tried)),
            ("seeds", _seeds_text(row)),
            *_ladder_cells(row),
            *_accuracy_cells(row, split, digits),
            ("parameters", "-" if row.parameters is None else f"{row.parameters:,}"),
            ("state", "" if row.state_size is None else f"{row.state_size:,}"),
        ]
        for row in rows
    ]
    columns = []
    for column in zip(*cells, strict=True):
        heading, texts = column[0][0], [text for _, text in column]
        if any(texts):
            columns.append(Column(heading, [text or "-" for text in texts], is_numeric=True))
    return columns


def _ladder_cells(row: Chosen) -> list[tuple[str, str]]:
    """Each heading with its text, which is empty if the task has no ladder."""
    passed, low, high = row.rungs["rungs_passed"], row.rungs["rungs_low"], row.rungs["rungs_high"]
    cells = {
        "frontier, by seed": row.frontiers,
        "rungs passed": figure(passed, _RUNG_DIGITS),
        "95% for rungs": _interval_text(low, high, _RUNG_DIGITS),
    }
    return [(heading, text if row.frontiers else "") for heading, text in cells.items()]


def _accuracy_cells(row: Chosen, split: str, digits: int) -> list[tuple[str, str]]:
    """Each heading with its text, which is empty if the row shows no accuracy."""
    cells = {
        CHOOSING_SPLIT: figure(row.validation, digits),
        split: figure(row.summary["mean"], digits),  # One cell, if this is the choosing split.
        "95% interval": _interval_text(row.summary["low"], row.summary["high"], digits),
        "floor": _floor_text(row, digits),
        "solved": _solved_text(row),
    }
    return [(heading, text if row.shows_accuracy(split) else "") for heading, text in cells.items()]


def _caption(rows: Sequence[Chosen], split: str) -> list[str]:
    tasks = {row.task for row in rows}
    of_task = f" of {rows[0].task_label}" if len(tasks) == 1 else ""
    rules = {
        f"how high it climbs its ladder on {CHOOSING_SPLIT}"
        if row.frontiers
        else f"mean {CHOOSING_SPLIT} accuracy"
        for row in rows
    }
    sentences = []
    if any(row.frontiers for row in rows):
        sentences.append(
            f"A seed's frontier is the highest rung{of_task} that it solves on test examples, "
            "having solved all below. Rungs passed are a mean over seeds."
        )
    if any(row.shows_accuracy(split) for row in rows):
        sentences.append(f"Mean accuracy over seeds on the {split} split{of_task}.")
    sentences.append(
        f"Each row has the best of its tried variants, by {', or else by '.join(sorted(rules))}."
    )
    if any(row.doubts or row.summary["failed"] for row in rows):
        sentences.append("A failed or unfinished seed scores 0 in that choice.")
    if any(row.summary["failed"] for row in rows):
        no_rung = " and passes no rung" if any(row.frontiers for row in rows) else ""
        sentences.append(f"In the means, a failed seed scores the floor{no_rung}.")
    if split == CHOOSING_SPLIT:
        sentences.append("These figures made the choice, so they are optimistic.")
    sentences.append(f"Intervals are over seeds, and need {FEWEST_SEEDS} or more.")
    return sentences


def _seeds_text(row: Chosen) -> str:
    failed, running = row.summary["failed"], row.summary["running"]
    troubles = []
    if failed:
        troubles.append(f"{failed} failed")
    if running:
        troubles.append(f"{running} unfinished")
    started = row.summary["seeds"] + running
    return f"{started} ({', '.join(troubles)})" if troubles else str(started)


def _interval_text(low: float, high: float, digits: int) -> str:
    return "-" if math.isnan(low) else f"{figure(low, digits)} to {figure(high, digits)}"


def _floor_text(row: Chosen, digits: int) -> str:
    text = figure(row.summary["floor"], digits)
    return f"{text} (measured)" if row.has_split and row.has_measured_floor else text


def _solved_text(row: Chosen) -> str:
    if not row.has_split or not row.summary["seeds"]:
        return "-"
    return f"{row.summary['solved']} of {row.summary['seeds']}"


def _value_text(value: Any) -> str:
    """A setting, with 0.1 + 0.2 shown as 0.3."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)

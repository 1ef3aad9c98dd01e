"""Accuracy against one group of the stored breakdown: hops, length, or the degree of a shift."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from matplotlib.axes import Axes

from atrpp_jax.analysis.base_task import accuracy_label
from atrpp_jax.analysis.labels import variant_label
from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.plots.style import (
    Figure,
    SeedPoint,
    failed_points,
    floor_label,
    floor_lines,
    seed_lines,
    styled,
)
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import Axis, length_axis, rows_by_number, shift_axis
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError
from atrpp_jax.storage.workdir import Row

# Any other breakdown group labels its axis with its own name.
_GROUP_LABELS = {
    "nodes": "nodes in the document",
    "pairs": "pairs in the document",
    "shift": "shift (for an automaton, the chance of its last input)",
}

RowsOfTrial = Callable[[StoredTrial], Mapping[float, Row]]


@styled
def length_extrapolation(results: Results) -> Figure:
    """Accuracy against length: on `test` within the range of training, and then beyond it.

    Args:
        results: Trials of a task that has a shifted split of longer examples.
    """
    axis = _shared_axis(results, length_axis, "length")
    if axis is None:
        raise InputError("no trial has a split of longer examples; use a task that has one")

    def rows(stored: StoredTrial) -> dict[float, Row]:
        # Where both splits have a length, `test` gives the point.
        return rows_by_number(stored, *axis) | rows_by_number(stored, "test", axis.group)

    figure, axes = _breakdown_lines(results, rows)
    trained_lengths = [rows_by_number(stored, "test", axis.group) for stored in results]
    longest = sorted({max(lengths) for lengths in trained_lengths if lengths})
    where = "on test" if any(stored.trained_on for stored in results) else "in training"
    axes.vlines(longest, 0, 1.03, "#999999", linewidth=0.8, label=f"longest {where}")
    axes.locator_params("x", integer=True)
    axes.set_xlabel(_GROUP_LABELS.get(axis.group, axis.group))
    axes.set_ylabel(accuracy_label(f"accuracy on test, then on {axis.split}", results))
    figure.legend(loc="outside right center")
    return figure


@styled
def accuracy_by_hops(results: Results) -> Figure:
    """Test accuracy at each hop count: a point for each seed, and a line through their means.

    Args:
        results: Trials that were evaluated on two or more hop counts.
    """

    def rows(stored: StoredTrial) -> dict[float, Row]:
        return rows_by_number(stored, "test", "hops")

    hop_counts = sorted({hops for stored in results for hops in rows(stored)})
    if len(hop_counts) < 2:
        raise InputError("no two hop counts were asked; give task.hops several")
    figure, axes = _breakdown_lines(results, rows)
    axes.set(xlabel="hops", xticks=hop_counts, ylabel=accuracy_label("test accuracy", results))
    figure.legend(loc="outside right center")
    return figure


@styled
def accuracy_under_shift(results: Results) -> Figure:
    """Accuracy on a shifted split against the degree of its shift.

    Args:
        results: Trials of a task whose shifted split has a numeric breakdown that `test` lacks.
    """
    axis = _shared_axis(results, shift_axis, "shift")
    if axis is None:
        raise InputError("no trial has a split that is shifted by degrees; use a task that has one")
    figure, axes = _breakdown_lines(results, lambda stored: rows_by_number(stored, *axis))
    axes.set_xlabel(_GROUP_LABELS.get(axis.group, axis.group))
    axes.set_ylabel(accuracy_label(f"{axis.split} accuracy", results))
    figure.legend(loc="outside right center")
    return figure


def _shared_axis(
    results: Results, find_axis: Callable[[StoredTrial], Axis | None], quantity: str
) -> Axis | None:
    """The axis on which all the trials that have one agree."""
    axes = {axis for stored in results if (axis := find_axis(stored))}
    if len(axes) > 1:
        raise InputError(f"these tasks measure {quantity} in different ways; select(task=...) one")
    return axes.pop() if axes else None


def _breakdown_lines(results: Results, rows: RowsOfTrial) -> tuple[Figure, Axes]:
    """A figure of each variant's accuracy and floor, at the x of each of its rows."""
    figure = Figure(figsize=(8, 3.4))
    axes = figure.add_subplot()
    floors = []
    for seeds in by_variant(results).values():
        found = [(x, row) for stored in seeds for x, row in rows(stored).items()]
        points = [SeedPoint(x, row["accuracy"]) for x, row in found]
        floor_at = {x: row["floor"] for x, row in found}
        points += failed_points(seeds, floor_at)
        seed_lines(axes, points, seeds[0].look, variant_label(seeds[0]))
        floors.append((seeds[0].look, floor_at))
    floor_lines(axes, floors, floor_label(results))
    axes.set_ylim(0, 1.03)
    return figure, axes

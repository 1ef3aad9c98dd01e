"""Accuracy over training, and across splits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from atrpp_jax.analysis.base_task import accuracy_label
from atrpp_jax.analysis.labels import variant_label
from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.over_seeds import counted_accuracy
from atrpp_jax.analysis.plots.style import (
    FLOOR_LINE,
    Figure,
    SeedPoint,
    colour,
    floor_label,
    panels,
    seed_lines,
    styled,
    wrapped,
)
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import split_names
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError
from atrpp_jax.tasks.ladder import level_text

_DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (5, 1, 1, 1)), (0, (1.5, 1.5)), (0, (9, 2)))
_HINT_LINE: dict[str, Any] = {"color": "#aaaaaa", "linewidth": 0.8}
_FEWEST_UNMARKED_STEPS = 10


@styled
def learning_curves(results: Results) -> Figure:
    """Validation accuracy by step, and the curriculum's hint rate, in a panel for each variant.

    On a ladder it is the accuracy on the rung in training. Each rung has a line of its own, and
    the panel names the one that each seed ends on.

    Args:
        results: Trials of which at least one was trained.
    """
    variants = by_variant(stored for stored in results if stored.metrics)
    if not variants:
        raise InputError("no trial has a learning curve; train one")
    # Colours stand for models here as everywhere, so dashes tell a few seeds apart.
    seed_numbers = sorted({stored.trial.seed for stored in results})
    dashes = {}
    if len(seed_numbers) <= len(_DASHES):
        dashes = dict(zip(seed_numbers, _DASHES, strict=False))

    figure, grid = panels(len(variants), 3)
    for axes, seeds in zip(grid, variants.values(), strict=True):
        for stored in seeds:
            dash = dashes.get(stored.trial.seed, "-")
            _draw_curve(axes, stored, dash, alpha=1 if dashes else 0.6)
        if seeds[0].ladder_unit:
            _label_last_rungs(axes, seeds)
        rung_floors = {rung["floor"] for stored in seeds for rung in stored.rungs}
        for floor in rung_floors or {seeds[0].floors["validation"]}:
            axes.axhline(floor, **FLOOR_LINE)
        axes.set_title(wrapped(variant_label(seeds[0]), 32))
        axes.set(xlabel="step", ylim=(-0.02, 1.02), xlim=(0, None))
    has_ladder = any(seeds[0].ladder_unit for seeds in variants.values())
    on_rung = "\n(of a ladder: on the rung in training)" if has_ladder else ""
    figure.supylabel(f"validation accuracy{on_rung}", fontsize=9, ha="left", ma="center")

    legend = {
        f"seed {seed}": Line2D([], [], color="black", ls=dash) for seed, dash in dashes.items()
    }
    if any(row["hint_rate"] for stored in results for row in stored.metrics):
        legend["hint rate"] = Line2D([], [], **_HINT_LINE)
    legend[floor_label(results)] = Line2D([], [], **FLOOR_LINE)
    figure.legend(legend.values(), legend.keys(), loc="outside right center", handlelength=3.5)
    return figure


@styled
def accuracy_by_split(results: Results) -> Figure:
    """Accuracy on every split: a point for each seed, above a line at the floor.

    Args:
        results: What `load` or `run` returns.
    """
    variants, splits = by_variant(results), split_names(results)
    figure = Figure(figsize=(9.2, max(3.0, 0.3 * len(variants))))
    axes = figure.add_subplot()
    # Within a split each variant has a lane, across which its seeds are spread.
    lane_width = 0.8 / len(variants)
    for lane, seeds in enumerate(variants.values()):
        centres = np.arange(len(splits)) - 0.4 + lane_width * (lane + 0.5)
        offsets = lane_width * np.linspace(-0.3, 0.3, len(seeds) + 2)[1:-1]
        points = [
            SeedPoint(centre + offset, counted_accuracy(stored, split), stored.status == "failed")
            for stored, offset in zip(seeds, offsets, strict=True)
            for split, centre in zip(splits, centres, strict=True)
        ]
        seed_lines(axes, points, seeds[0].look, variant_label(seeds[0]), joined=False)
        floors = [seeds[0].floors.get(split, np.nan) for split in splits]
        axes.hlines(floors, centres - lane_width / 2, centres + lane_width / 2, **FLOOR_LINE)
    for edge in np.arange(1, len(splits)) - 0.5:
        axes.axvline(edge, color="#e3e3e3", linewidth=0.8)
    axes.plot([], [], label=floor_label(results), **FLOOR_LINE)
    axes.set_xticks(range(len(splits)), [split.replace("_", "\n") for split in splits])
    axes.set(ylabel=accuracy_label("accuracy", results), ylim=(0, 1.03))
    figure.legend(loc="outside right center")
    return figure


def _draw_curve(axes: Axes, stored: StoredTrial, dash: Any, alpha: float) -> None:
    steps = [row["step"] for row in stored.metrics]
    hint_rates = [row["hint_rate"] for row in stored.metrics]
    marker = "." if len(steps) < _FEWEST_UNMARKED_STEPS else ""
    style = {"linestyle": dash, "marker": marker, "color": colour(stored.look), "alpha": alpha}
    if stored.ladder_unit:
        for _, lines in itertools.groupby(stored.metrics, key=lambda row: row["level"]):
            rows = list(lines)
            accuracies = [row["rung_accuracy"] for row in rows]
            at_end = {"marker": ".", "markevery": [-1]}  # Or a rung of one line would not show.
            axes.plot([row["step"] for row in rows], accuracies, **{**style, **at_end})
    else:
        axes.plot(steps, [row["validation_accuracy"] for row in stored.metrics], **style)
    if any(hint_rates):
        axes.plot(steps, hint_rates, linestyle=dash, **_HINT_LINE)


def _label_last_rungs(axes: Axes, seeds: Sequence[StoredTrial]) -> None:
    """In the panel's corner, the rung that each seed's curve ends on."""
    levels = [stored.metrics[-1]["level"] for stored in seeds]
    last = level_text(levels[-1], seeds[0].ladder_unit)
    text = f"ends on {', '.join([*map(str, levels[:-1]), last])}"
    axes.text(0.98, 0.04, wrapped(text), transform=axes.transAxes, ha="right", fontsize=8)

"""How high each model climbs a ladder, and what each rung cost it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from atrpp_jax.analysis.labels import variant_label
from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.plots.style import (
    Figure,
    SeedPoint,
    colour,
    failed_points,
    floor_lines,
    seed_lines,
    styled,
)
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError
from atrpp_jax.training.solved import needed_accuracy

_SPREAD = 0.3  # Of the gap between two rungs. It keeps the lines of seeds on one rung apart.


@styled
def ladder(results: Results) -> Figure:
    """Test accuracy on each rung and, for trained models, the rung that they were on in training.

    Args:
        results: Trials that climbed ladders of one unit, such as those of `load_ladder`.
    """
    trials, unit = climbers_and_unit(results)
    levels = sorted({rung["level"] for stored in trials for rung in stored.rungs})
    places = {level: place for place, level in enumerate(levels)}
    trained = [stored for stored in trials if stored.metrics]

    figure = Figure(figsize=(10.5 if trained else 7, 3.6))
    left = figure.add_subplot(1, 2 if trained else 1, 1)
    _draw_accuracy(left, [stored for stored in results if stored.ladder_unit], places)
    left.set_xticks(range(len(levels)), map(str, levels))
    left.set(xlabel=unit, ylabel="test accuracy", ylim=(0, 1.03))
    if trained:
        right = figure.add_subplot(1, 2, 2)
        _draw_climbs(right, trained, places)
        right.set_yticks(range(len(levels)), map(str, levels))
        right.set(xlabel="millions of training tokens", xlim=(0, None))
        right.set(ylabel=f"training on this many {unit}", ylim=(-0.5, len(levels) - 0.5))
    figure.legend(loc="outside right center")
    return figure


def climbers_and_unit(results: Results) -> tuple[list[StoredTrial], str]:
    """The trials that have climbed a ladder, and the one unit that they all count in."""
    trials = [stored for stored in results if stored.rungs]
    if not trials:
        raise InputError("no trial has climbed a ladder; run load_ladder or hop_ladder")
    units = {stored.ladder_unit for stored in results if stored.ladder_unit}
    if len(units) > 1:
        raise InputError(f"these ladders count {' and '.join(sorted(units))}; select(task=...) one")
    return trials, units.pop()


def _draw_accuracy(axes: Axes, trials: Sequence[StoredTrial], places: Mapping[int, int]) -> None:
    floors = []
    for seeds in by_variant(trials).values():
        rungs = [rung for stored in seeds for rung in stored.rungs]
        points = [SeedPoint(places[rung["level"]], rung["accuracy"]) for rung in rungs]
        floor_at: dict[float, float] = {places[rung["level"]]: rung["floor"] for rung in rungs}
        points += failed_points(seeds, floor_at)
        seed_lines(axes, points, seeds[0].look, variant_label(seeds[0]))
        floors.append((seeds[0].look, floor_at))
    floor_lines(axes, floors, "floor")
    marks = sorted({needed_accuracy(rung["floor"]) for stored in trials for rung in stored.rungs})
    axes.hlines(marks, 0, len(places) - 1, "#999999", linewidth=0.8, label="pass mark")


def _draw_climbs(axes: Axes, trials: Sequence[StoredTrial], places: Mapping[int, int]) -> None:
    for number, stored in enumerate(trials):
        offset = _SPREAD * ((number + 0.5) / len(trials) - 0.5)
        millions = [0, *(row["tokens"] / 1e6 for row in stored.metrics)]
        heights = [places[row["level"]] + offset for row in stored.metrics]
        # A line of metrics names the rung of the steps before it.
        axes.step(millions, [heights[0], *heights], color=colour(stored.look), linewidth=1.1)

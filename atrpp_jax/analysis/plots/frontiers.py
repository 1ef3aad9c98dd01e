"""The frontier against a field that a sweep varies, or against the size of the state."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from matplotlib.axes import Axes

from atrpp_jax import dotted, storage
from atrpp_jax.analysis import inference
from atrpp_jax.analysis.labels import field_label, variant_label
from atrpp_jax.analysis.naming import by_architecture, by_variant, grouped
from atrpp_jax.analysis.plots.ladders import climbers_and_unit
from atrpp_jax.analysis.plots.states import note_left_out, state_axis
from atrpp_jax.analysis.plots.style import FLOOR_LINE, Figure, colour, marks, styled, wrapped
from atrpp_jax.analysis.plots.sweeps import series, sorted_values, tick_text
from atrpp_jax.analysis.ranking import ranked_variants
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import STATE_SIZE, Look, StoredTrial
from atrpp_jax.errors import bad_value, choose_from

RATE = "train.learning_rate"

_AREA_OF_ALL_SEEDS = 90  # In square points.
_SPREAD = 0.25  # Of the gap between two values. It keeps the lines at one value apart.

Trials = Sequence[StoredTrial]


@styled
def frontier_against(results: Results, field: str = STATE_SIZE) -> Figure:
    """The seeds' frontiers as dots, and their mean rung with its 95% interval.

    Of trials that differ in the learning rate alone, it draws those that validation prefers. A
    seed that failed counts as passing no rung.

    Args:
        results: Trials that climbed ladders of one unit.
        field: A config field, such as "model.layers". Or "state_size": the numbers that a model
            holds of a document on its frontier.
    """
    climbers, unit = climbers_and_unit(results)
    levels = [0, *sorted({rung["level"] for stored in climbers for rung in stored.rungs})]
    ended = [stored for stored in results if stored.ladder_unit and stored.status != "running"]
    trials = _at_best_rates(ended)

    figure = Figure(figsize=(8.6, 3.8))
    axes = figure.add_subplot()
    if field == STATE_SIZE:
        note_left_out(figure, trials)
        _draw_by_state(axes, trials, levels)
        if unit == "records":
            label = "the paper's bound, at one\nnumber for each record"
            axes.plot(levels[1:], range(1, len(levels)), label=label, **FLOOR_LINE)
    else:
        _draw_by_field(axes, trials, levels, field)
    axes.set_yticks(range(len(levels)), map(str, levels))
    axes.set(ylabel=f"most {unit} solved", ylim=(-0.4, len(levels) - 0.6))
    figure.legend(loc="outside right center")
    return figure


def _at_best_rates(trials: Trials) -> list[StoredTrial]:
    def all_but_the_rate(stored: StoredTrial) -> str:
        fields = {name: value for name, value in stored.fields.items() if name != RATE}
        return storage.fingerprint([stored.trial.name, fields])

    contests = grouped(trials, all_but_the_rate).values()
    return [stored for rivals in contests for stored in ranked_variants(rivals)[0]]


def _draw_by_state(axes: Axes, trials: Trials, levels: Sequence[int]) -> None:
    sized = [stored for stored in trials if _state_size(stored)]
    for name, members in by_architecture(sized).items():
        points = [
            (statistics.geometric_mean(map(_state_size, seeds)), seeds)
            for seeds in by_variant(members).values()
        ]
        look = members[0].look
        if name == members[0].trial.name:
            look = look._replace(paleness=0.0)  # One line stands for all its variants.
        _draw_line(axes, sorted(points, key=lambda point: point[0]), levels, look, name)
    state_axis(axes)


def _draw_by_field(axes: Axes, trials: Trials, levels: Sequence[int], field: str) -> None:
    having = [stored for stored in trials if field in stored.fields]
    if not having or field == RATE:
        varied = set(dotted.varied([stored.fields for stored in trials])) - {RATE}
        raise bad_value("field", field, choose_from(field, [STATE_SIZE, *sorted(varied)]))
    values = sorted_values(having, field)
    lines = series(having, [field, RATE])
    for number, (name, members) in enumerate(lines.items()):
        offset = _SPREAD * ((number + 0.5) / len(lines) - 0.5)
        by_place = grouped(members, lambda stored: values.index(stored.fields[field]))
        points = [(place + offset, by_place[place]) for place in sorted(by_place)]
        _draw_line(axes, points, levels, members[0].look, name)
    axes.set_xticks(range(len(values)), map(tick_text, values))
    axes.set_xlabel(field_label(field))


def _draw_line(
    axes: Axes, points: Sequence[tuple[float, Trials]], levels: Sequence[int], look: Look, name: str
) -> None:
    """Each point is an x and its seeds. A dot's area is its share of them."""
    means = []
    for x, seeds in points:
        places = [levels.index(stored.frontier or 0) for stored in seeds]
        for place, count in collections.Counter(places).items():
            area = _AREA_OF_ALL_SEEDS * count / len(places)
            axes.scatter(x, place, area, colour(look), alpha=0.35, linewidths=0)
        estimate = inference.estimate(places)
        axes.vlines(x, estimate.low, estimate.high, colour(look), linewidth=1)
        means.append(estimate.mean)
    style = {**marks(look), "linestyle": "-"}
    label = wrapped(variant_label(points[0][1][0], name))
    axes.plot([x for x, _ in points], means, label=label, **style)


def _state_size(stored: StoredTrial) -> int:
    """On its frontier, or on the first rung if it has none. A cache grows from rung to rung."""
    sizes = {rung["level"]: rung["state_size"] for rung in stored.record["ladder"]["rungs"]}
    return sizes.get(stored.frontier, sizes[min(sizes)]) or 0

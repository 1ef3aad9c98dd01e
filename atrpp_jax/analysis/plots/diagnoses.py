"""What each repair mends of a trial's errors."""

from __future__ import annotations

import math
import textwrap

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from atrpp_jax.analysis import diagnosis_text
from atrpp_jax.analysis.labels import capitalised, trial_label
from atrpp_jax.analysis.plots.style import FLOOR_LINE, Figure, styled, wrapped
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.interventions.diagnosis.reading import Failure
from atrpp_jax.interventions.protocol import REPAIR_FROM

_MOST_TRIALS = 24
_LOWEST = -0.25  # A repair or a control that does more harm is drawn here.
_NAMED, _OTHERS = "#0072B2", "#BBBBBB"
_LETTERS = 58
_INCHES_PER_BAR, _INCHES_PER_LINE = 0.26, 0.17


@styled
def diagnosis(results: Results) -> Figure:
    """For each failed rung or split, the share of the errors that each repair mends.

    Args:
        results: Up to 24 trials that have a diagnosis.
    """
    failed = [(stored, x) for stored in results for x in stored.diagnosis.failures if x.repairs]
    if not failed:
        raise InputError("no trial has a failure on which a repair was tried")
    if (count := len({id(stored) for stored, _ in failed})) > _MOST_TRIALS:
        raise bad_value("trials", count, f"select at most {_MOST_TRIALS}, as by select(seed=0)")

    columns = min(len(failed), 2)
    rows = [failed[start : start + columns] for start in range(0, len(failed), columns)]
    bars = [max(len(failure.repairs) for _, failure in row) for row in rows]
    lines = [max(_title(*one).count("\n") + 3 for one in row) for row in rows]
    height = _INCHES_PER_BAR * sum(bars) + _INCHES_PER_LINE * sum(lines) + 0.6
    figure = Figure(figsize=(5.5 * columns, height))
    grid = figure.add_gridspec(math.ceil(len(failed) / columns), columns, height_ratios=bars)
    for index, (stored, failure) in enumerate(failed):
        axes = figure.add_subplot(grid[index])
        _draw(axes, failure)
        axes.set_ylim(bars[index // columns] - 0.4, -0.6)
        axes.set_title(_title(stored, failure), loc="left", fontsize=9)
        if index >= len(failed) - columns:
            axes.set_xlabel("share of the errors that are mended")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _title(stored: StoredTrial, failure: Failure) -> str:
    heading = wrapped(trial_label(stored), _LETTERS)
    text = capitalised(diagnosis_text.sentence_of(stored, failure))
    return f"{heading}\n{textwrap.fill(text, _LETTERS)}"


def _draw(axes: Axes, failure: Failure) -> None:
    axes.plot([], [], color="black", linewidth=1, label="95% interval")
    axes.plot([], [], "x", color="#D55E00", label="control")
    axes.axvline(REPAIR_FROM, label="needed to name it", **FLOOR_LINE)
    for row, repair in enumerate(failure.repairs):
        share, low, high = (max(repair[name], _LOWEST) for name in ("share", "low", "high"))
        axes.barh(row, share, 0.7, color=_NAMED if repair is failure.named else _OTHERS)
        axes.plot([low, high], [row, row], color="black", linewidth=1)
        if repair["control"] is not None:
            axes.plot(max(repair["control"], _LOWEST), row, "x", color="#D55E00", clip_on=False)
    axes.axvline(0, color="black", linewidth=0.6)
    names = [repair["repair"].replace("_", " ") for repair in failure.repairs]
    axes.set_yticks(range(len(failure.repairs)), names)
    axes.set_xlim(_LOWEST - 0.03, 1.03)
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))

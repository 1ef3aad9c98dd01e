"""Rare errors on a task's two tails, one against the other."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from atrpp_jax.analysis.labels import variant_label
from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.plots.style import Figure, marks, styled, wrapped
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_task import tails
from atrpp_jax.errors import InputError

_INCHES_A_LINE = 0.16


@styled
def flipflop_errors(results: Results) -> Figure:
    """Each seed's errors per answer on one tail against the other, on logarithmic axes.

    The bars are Clopper and Pearson's 95% intervals over answers.

    Args:
        results: Trials of a task with two tails: just two shifted splits, of which neither varies
            length or comes in degrees.
    """
    trials = [stored for stored in results if tails(stored)]
    if not trials:
        raise InputError("no trial has two tails; use a task that has just two shifted splits")
    if len({tails(stored) for stored in trials}) > 1:
        raise InputError("these tasks have different tails; select(task=...) one")
    y_split, x_split = tails(trials[0])
    table = Results(trials).table.set_index("trial")
    x_rows, y_rows = table[table["split"] == x_split], table[table["split"] == y_split]
    # A log scale has no zero, so "none" stands below the smallest rate that can be seen.
    most_answers = max(x_rows["count"].max(), y_rows["count"].max())
    no_errors = 10.0 ** np.floor(np.log10(0.5 / most_answers))

    variants = by_variant(trials)
    legend_lines = sum(wrapped(variant).count("\n") + 2.5 for variant in variants)
    figure = Figure(figsize=(8, max(4.4, _INCHES_A_LINE * legend_lines)))
    axes = figure.add_subplot()
    for index, (variant, seeds) in enumerate(variants.items()):
        names = [stored.name for stored in seeds]
        x, x_bars = _rates_and_bars(x_rows.loc[names], no_errors)
        y, y_bars = _rates_and_bars(y_rows.loc[names], no_errors)
        errors = x_rows.loc[names, "errors"] + y_rows.loc[names, "errors"]
        failed = sum(stored.status == "failed" for stored in results if stored.variant == variant)
        flawless = f"no error in {(errors == 0).sum()} of {len(seeds) + failed} seeds"
        label = f"{wrapped(variant_label(seeds[0]))}\n{flawless}"
        label += f" ({failed} failed)" if failed else ""
        style = marks(seeds[0].look, filled=False)
        # Seeds without an error share one spot, so each variant's mark has its own size.
        style["markersize"] = 5 + 7 * index / len(variants)
        axes.errorbar(x, y, xerr=x_bars, yerr=y_bars, elinewidth=0.6, label=label, **style)
    _scale_axes(axes, no_errors)
    axes.set(xlabel=f"errors per answer, {x_split}", ylabel=f"errors per answer, {y_split}")
    figure.legend(loc="outside right center")
    return figure


def _rates_and_bars(rows: pd.DataFrame, no_errors: float) -> tuple[np.ndarray, np.ndarray]:
    """Each row's error rate, and how far its interval reaches below and above that."""
    rates = np.maximum((rows["errors"] / rows["count"]).to_numpy(float), no_errors)
    low = np.maximum(rows["error_low"].to_numpy(float), no_errors)
    high = np.maximum(rows["error_high"].to_numpy(float), no_errors)
    return rates, np.maximum([rates - low, high - rates], 0)


def _scale_axes(axes: Axes, no_errors: float) -> None:
    """Gives both axes a tick at each power of ten, from "none" to 1."""
    ticks = 10.0 ** np.arange(np.log10(no_errors), 0.5)
    labels = ["none", *(f"1e{np.log10(tick):.0f}" for tick in ticks[1:-1]), "1"]
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    axes.set(xlim=(no_errors / 2, 1), ylim=(no_errors / 2, 1))
    axes.minorticks_off()

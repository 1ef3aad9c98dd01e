"""Plots of what is measured by hand: heads, and checkpoints."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from atrpp_jax.analysis.base_task import accuracy_label
from atrpp_jax.analysis.labels import trial_label
from atrpp_jax.analysis.plots.heatmaps import draw_restoration, print_values
from atrpp_jax.analysis.plots.style import FLOOR_LINE, Figure, colour, floor_label, styled, wrapped
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import Look
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.attribution import defined

if TYPE_CHECKING:
    import xarray as xr

_PANELS = {
    "binding": ("binding_residual", "binding_in_mixer"),
    "store": ("store_cache", "store_state"),
    "program": ("program_fit", "program_key", "program_place"),
    "mechanism": ("anchor_score", "query_score", "edited_score", "read_depth"),
}
_MARKERS = "osD^"


@styled
def heads(restored: xr.DataArray) -> Figure:
    """The mean effect of each head, by layer.

    Args:
        restored: From `patch_heads`. If that patched into the clean run, the plot shows what is
            lost, which is 1 less the restoration. So 0 is always no effect.
    """
    dims = getattr(restored, "dims", ())
    if set(dims) - {"pair"} != {"layer", "head"}:
        raise bad_value("restored.dims", dims, "give what patch_heads returns, by layer and head")
    by_pair = restored if "pair" in dims else restored.expand_dims("pair")
    values = by_pair.transpose("pair", "layer", "head").to_numpy()
    is_loss = restored.attrs.get("into") == "clean"
    means = defined(np.nanmean, 1 - values if is_loss else values, 0)

    layers, count = means.shape
    figure = Figure(figsize=(min(2.8 + 0.5 * count, 11), min(1.3 + 0.35 * layers, 9)))
    axes = figure.add_subplot()
    image = draw_restoration(axes, means, "")
    print_values(axes, means)
    axes.set_xticks(range(count), by_pair["head"].to_numpy())
    axes.set_yticks(range(layers), by_pair["layer"].to_numpy())
    axes.set_ylabel("layer", fontsize=9)
    kept = f", from {(~np.isnan(values)).any((1, 2)).sum()} of {len(values)} pairs"
    axes.set(xlabel="head", title=f"{restored.name or 'heads'}{kept if 'pair' in dims else ''}")
    figure.colorbar(image, label="answer lost" if is_loss else "restoration", extend="both")
    return figure


@styled
def over_training(history: pd.DataFrame, results: Results) -> Figure:
    """The certificate's scores and some of Sig at each checkpoint, under the learning curve.

    A point is hollow while the task is unsolved. Each answer is written where it first holds.

    Args:
        history: From `atrpp_jax.over_training`.
        results: Any that hold the trial, for its learning curve.
    """
    if not isinstance(history, pd.DataFrame) or not {"trial", "step", "solved"} <= set(history):
        raise bad_value("history", type(history).__name__, "give what over_training returns")
    names = list(history["trial"].unique())
    stored = next((stored for stored in results if [stored.folder.name] == names), None)
    if stored is None:
        raise bad_value("history.trial", names, "give one trial's rows, and results that hold it")
    shown = {
        answer: found
        for answer, components in _PANELS.items()
        if (found := [name for name in components if name in history])
    }

    figure = Figure(figsize=(9.2, 1.9 + 1.45 * len(shown)))
    curve, *others = figure.subplots(1 + len(shown), sharex=True, squeeze=False)[:, 0]
    steps = [row["step"] for row in stored.metrics]
    accuracies = [row["validation_accuracy"] for row in stored.metrics]
    label = wrapped(accuracy_label("validation accuracy", [stored]), 22)
    curve.plot(steps, accuracies, color="black", label=label)
    if stored.ladder_unit:
        on_rung = [row["rung_accuracy"] for row in stored.metrics]
        curve.plot(steps, on_rung, color=colour(Look()), label="on the rung in training")
    if any(hint_rates := [row["hint_rate"] for row in stored.metrics]):
        curve.plot(steps, hint_rates, color="#999999", linestyle="--", label="hint rate")
    curve.axhline(stored.floors["validation"], label=floor_label([stored]), **FLOOR_LINE)
    curve.set_title(wrapped(trial_label(stored), 100), loc="left")
    curve.set_ylim(-0.05, 1.05)

    for axes, (answer, components) in zip(others, shown.items(), strict=True):
        for index, name in enumerate(components):
            _draw_component(axes, history, name, index)
        if (kept := f"{answer}_kept") in history:
            axes.plot(history["step"], history[kept], ":", color="#777777", label="pairs kept")
        _write_answers(axes, history, answer)
        axes.update_datalim([(0, 0), (0, 1.2)], updatex=False)
        axes.set(ylabel="Sig" if answer == "mechanism" else answer, yticks=[0, 0.5, 1])
    for axes in figure.axes:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.axes[-1].set_xlabel("training step; a point is hollow while the task is unsolved")
    return figure


def _draw_component(axes: Axes, history: pd.DataFrame, name: str, index: int) -> None:
    style: dict[str, Any] = {"color": colour(Look(index)), "marker": _MARKERS[index], "ms": 4}
    steps, solved = history["step"], history["solved"]
    axes.plot(steps, history[name], fillstyle="none", linewidth=1.2, **style)
    axes.plot(steps[solved], history[name][solved], linestyle="none", label=name, **style)
    if f"{name}_low" in history:
        band = history[f"{name}_low"], history[f"{name}_high"]
        axes.fill_between(steps, *band, color=style["color"], alpha=0.15, linewidth=0)


def _write_answers(axes: Axes, history: pd.DataFrame, answer: str) -> None:
    """Above the panel's lines, at each step where the answer changes."""
    rows = zip(history["step"], history[answer].fillna(""), strict=True)
    runs = [next(run) for _, run in itertools.groupby(rows, key=lambda row: row[1])]
    for number, (step, value) in enumerate((step, value) for step, value in runs if value):
        is_late = step > 0.8 * history["step"].max()
        axes.annotate(
            f"{value} |" if is_late else f"| {value}",
            (step, 0.94 + 0.11 * (number % 2)),
            xycoords=("data", "axes fraction"),
            ha="right" if is_late else "left",
            va="center",
            fontsize=7.5,
            annotation_clip=False,
        )

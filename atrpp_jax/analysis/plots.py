"""Plots that compare trials: learning curves, accuracy and signatures."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from atrpp_jax.analysis.loading import StoredTrial, by_variant
from atrpp_jax.analysis.style import FLOOR_LINE, colour, marks, styled, wrapped
from atrpp_jax.interventions.protocol import BIND_THEN_READ_FROM, DIRECT_RETRIEVAL_UP_TO

_COLUMNS = 3


@styled
def learning_curves(trials: Sequence[StoredTrial]) -> Figure:
    """Validation accuracy, with the curriculum's hint rate, in one panel for each variant."""
    groups = by_variant(trials)
    seeds = sorted({each.trial.seed for each in trials})
    columns = min(len(groups), _COLUMNS)
    rows = math.ceil(len(groups) / columns)
    figure = Figure(figsize=(1.6 + 3.8 * min(columns, 2.4), 0.3 + 2.6 * rows))
    legend = {}
    for index, (variant, group) in enumerate(groups.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for each in group:
            steps, shade = (
                [row["step"] for row in each.metrics],
                colour(seeds.index(each.trial.seed)),
            )
            accuracy = [row["validation_accuracy"] for row in each.metrics]
            legend[f"seed {each.trial.seed}"] = axes.plot(
                steps, accuracy, color=shade, marker="." * (len(steps) < 10)
            )[0]
            if any(hints := [row["hint_rate"] for row in each.metrics]):
                axes.plot(steps, hints, color=shade, linestyle="--", linewidth=0.8, alpha=0.7)
                legend["hint rate"] = axes.plot(
                    [], [], color="grey", linestyle="--", linewidth=0.8
                )[0]
        legend["floor"] = axes.axhline(
            group[0].record["task"]["floors"]["validation"], **FLOOR_LINE
        )
        axes.set(title=wrapped(variant), xlabel="step", ylim=(-0.02, 1.02), xlim=(0, None))
        axes.set_ylabel("validation accuracy" * (index % columns == 0))
    names = [f"seed {seed}" for seed in seeds if len(seeds) <= 7] + ["hint rate", "floor"]
    names = [name for name in names if name in legend]
    figure.legend([legend[name] for name in names], names, loc="outside right center")
    return figure


@styled
def accuracy_by_split(trials: Sequence[StoredTrial]) -> Figure:
    """One point for each seed, above a line at the floor."""
    groups = by_variant(trials)
    splits = list(
        dict.fromkeys(split for each in trials for split in each.record["task"]["floors"])
    )
    figure = Figure(figsize=(9.2, max(3.0, 0.35 * len(groups))))
    axes = figure.add_subplot()
    lane = 0.8 / len(groups)
    for index, (variant, group) in enumerate(groups.items()):
        centres = np.arange(len(splits)) - 0.4 + lane * (index + 0.5)
        accuracy = [[each.accuracy(split) for split in splits] for each in group]
        places = centres + lane * _spread(len(group))[:, None]
        axes.plot(places.ravel(), np.ravel(accuracy), label=wrapped(variant), **marks(index))
        axes.hlines(
            [group[0].record["task"]["floors"].get(split, np.nan) for split in splits],
            centres - lane / 2,
            centres + lane / 2,
            **FLOOR_LINE,
        )
    axes.plot([], [], label="floor", **FLOOR_LINE)
    axes.set_xticks(range(len(splits)), [split.replace("_", "\n") for split in splits])
    axes.set(ylabel="accuracy", ylim=(0, 1.03))
    figure.legend(loc="outside right center")
    return figure


@styled
def signatures_across_seeds(trials: Sequence[StoredTrial]) -> Figure:
    """Each component of Sig, with one point for each seed. Points are hollow if unsolved."""
    groups = by_variant(each for each in trials if each.components)
    names = list(next(iter(groups.values()))[0].components)
    figure = Figure(figsize=(9.2, 0.8 + len(names) * (0.16 + 0.05 * len(groups))))
    axes = figure.add_subplot()
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", linewidth=0)
    axes.axvline(0, color="#999999", linewidth=0.8)
    axes.vlines(
        [DIRECT_RETRIEVAL_UP_TO, BIND_THEN_READ_FROM],
        -0.5,
        0.5,
        label="verdict thresholds",
        **FLOOR_LINE,
    )
    for index, (variant, group) in enumerate(groups.items()):
        places = np.arange(len(names)) - 0.4 + 0.8 * (index + 0.5) / len(groups)
        axes.plot([], [], label=wrapped(variant), **marks(index))
        for each in group:
            fill = "none" if each.record["mechanism"] == "unsolved" else "full"
            axes.plot(
                [each.components.get(name) for name in names],
                places,
                fillstyle=fill,
                **marks(index),
            )
    axes.update_datalim([(0, 0), (1, 0)])
    undefined = [
        all(math.isnan(each.components.get(name, math.nan)) for each in trials) for name in names
    ]
    axes.set_yticks(
        range(len(names)),
        [name + " (undefined)" * gone for name, gone in zip(names, undefined, strict=True)],
    )
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="value")
    figure.legend(loc="outside right upper")
    return figure


def _spread(count: int) -> np.ndarray:
    return np.linspace(-0.3, 0.3, count + 2)[1:-1]

"""The depth that training needs on each task, beside the depth of hand-set circuits."""

from __future__ import annotations

import numpy as np

from atrpp_jax.analysis.labels import task_label, variant_label
from atrpp_jax.analysis.naming import by_architecture, grouped
from atrpp_jax.analysis.plots.style import Figure, marks, styled, wrapped
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import Look, StoredTrial
from atrpp_jax.errors import InputError

_SPREAD = 0.5  # Of the gap between two tasks.


@styled
def least_depth(results: Results, accuracy: float = 0.99) -> Figure:
    """For each task and model, the fewest layers with which any seed reaches an accuracy on `test`.

    If none does, an open mark stands at the most layers that were tried.

    Args:
        results: Such as those of `automata_depth`, which has circuits beside the trained models.
        accuracy: The pass mark.
    """
    finished = [stored for stored in results if stored.evaluation and not stored.is_outside]
    if not finished:
        raise InputError("no trial has been evaluated yet; finish a run first")
    labels = {stored.task_name: task_label(stored) for stored in finished}
    tasks = list(labels)
    models = by_architecture(finished)

    figure = Figure(figsize=(7.5, 1.4 + 0.5 * len(tasks)))
    axes = figure.add_subplot()
    any_failed = False
    for number, (name, trials) in enumerate(models.items()):
        look = Look(hue=number, marker=number)
        offset = _SPREAD * ((number + 0.5) / len(models) - 0.5)
        for task, members in grouped(trials, lambda stored: stored.task_name).items():
            passed = [stored for stored in members if stored.score("test") >= accuracy]
            depth = min(map(_layers, passed)) if passed else max(map(_layers, members))
            axes.plot(depth, tasks.index(task) + offset, **marks(look, filled=bool(passed)))
            any_failed |= not passed
        origin = "hand-set" if trials[0].trial.is_circuit else "trained"
        label = f"{variant_label(trials[0], name)}, {origin}"
        axes.plot([], [], label=wrapped(label), **marks(look))
    if any_failed:
        style = marks(Look(), filled=False)
        style["color"] = "#555555"
        axes.plot([], [], label="not reached by this depth", **style)

    axes.set_yticks(np.arange(len(tasks)), map(wrapped, labels.values()))
    axes.set_yticks(np.arange(len(tasks) - 1) + 0.5, minor=True)
    axes.tick_params("y", which="both", length=0)
    axes.grid(axis="y", which="minor", color="#dddddd")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(xlabel=f"layers for {accuracy:.0%} on test", xlim=(0, None))
    axes.set(ylim=(len(tasks) - 0.5, -0.5))
    figure.legend(loc="outside right center")
    return figure


def _layers(stored: StoredTrial) -> int:
    """A circuit sets its own, and its record has them."""
    return stored.record["model"].get("layers", stored.trial.model.layers)

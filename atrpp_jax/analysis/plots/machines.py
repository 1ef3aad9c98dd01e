"""The machine that was found in a recurrent model's carry, beside the task's."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch

from atrpp_jax.analysis import diagnosis_text
from atrpp_jax.analysis.labels import capitalised, trial_label
from atrpp_jax.analysis.plots.style import Figure, colour, styled, wrapped
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import Look, StoredTrial
from atrpp_jax.errors import InputError, bad_value

Edge = Sequence[int]  # From a node, by an input, to a node.

_MOST_TRIALS = 12
_LOOP_RADIUS = 0.09


@styled
def machine(results: Results) -> Figure:
    """The task's states, and the clusters of each model's carries with where each input takes them.

    A cluster has the number of the state that it stands for. A dashed arrow leads to a cluster of
    the wrong state.

    Args:
        results: Up to 12 trials whose `tracks` is `state` or `drifts`, with at most 32 clusters.
    """
    trials = [stored for stored in results if has_machine(stored)]
    if not trials:
        raise InputError("no trial has a finite machine that is small enough to draw")
    if len(trials) > _MOST_TRIALS:
        raise bad_value(
            "trials", len(trials), f"select at most {_MOST_TRIALS}, as by select(seed=0)"
        )
    heights = [2.4 if stored.diagnosis.tracking["carries"] <= 2 else 4.4 for stored in trials]
    figure = Figure(figsize=(9, sum(heights)))
    parts = figure.subfigures(len(trials), squeeze=False, height_ratios=heights)
    for part, stored in zip(parts.flat, trials, strict=True):
        _draw_trial(part, stored)
    return figure


def has_machine(stored: StoredTrial) -> bool:
    """Whether `machine` can draw it."""
    return stored.tracks in ("state", "drifts") and bool(stored.diagnosis.tracking.get("machine"))


def _draw_trial(part: Any, stored: StoredTrial) -> None:
    found = stored.diagnosis.tracking["machine"]
    of_task, of_model = part.subplots(1, 2)
    task_edges, state_of = set(map(tuple, found["task_edges"])), found["state_of"]
    states = sorted({state for source, _, target in task_edges for state in (source, target)})
    numbered = [(states.index(a), number, states.index(b)) for a, number, b in sorted(task_edges)]
    _draw_graph(of_task, states, numbered, wrong=[])
    wrong = [x for x in found["edges"] if (state_of[x[0]], x[1], state_of[x[2]]) not in task_edges]
    _draw_graph(of_model, state_of, found["edges"], wrong)

    of_task.set_title(f"The task's {len(states)} states")
    right = f"{len(found['edges']) - len(wrong)} of {len(found['edges'])} arrows are right"
    of_model.set_title(f"The model's {len(state_of)} clusters: {right}")
    for number, name in enumerate(found["inputs"]):
        of_model.plot([], [], color=colour(Look(hue=number)), label=name)
    of_model.legend(title="input", loc="center left", bbox_to_anchor=(1, 0.5))
    sentence = textwrap.fill(capitalised(diagnosis_text.tracks_sentence(stored)), 110)
    part.suptitle(f"{wrapped(trial_label(stored), 110)}\n{sentence}", fontsize=9)


def _draw_graph(
    axes: Axes, labels: Sequence[int], edges: Sequence[Edge], wrong: Sequence[Edge]
) -> None:
    """Nodes stand on a circle, in order, so the clusters of one state are neighbours."""
    angles = np.pi - 2 * np.pi * np.arange(len(labels)) / len(labels)
    places = np.column_stack([np.cos(angles), np.sin(angles)])
    size = min(20, 300 / len(labels))
    for edge in edges:
        source, number, target = edge
        style: dict[str, Any] = {
            "edgecolor": colour(Look(hue=number)),
            "linestyle": "--" if edge in wrong else "-",
        }
        if source == target:
            radius = _LOOP_RADIUS * (1 + 0.22 * number)
            axes.add_patch(Circle(places[source] * (1.03 + radius), radius, fill=False, **style))
            continue
        style |= {"facecolor": style["edgecolor"], "shrinkA": size / 2, "shrinkB": size / 2}
        bend = f"arc3,rad={0.08 + 0.06 * number}"
        ends = places[source], places[target]
        axes.add_patch(
            FancyArrowPatch(
                *ends, arrowstyle="-|>", connectionstyle=bend, mutation_scale=9, **style
            )
        )
    axes.plot(*places.T, "o", markersize=size, color="white", markeredgecolor="black", zorder=3)
    for (x, y), label in zip(places, labels, strict=True):
        axes.text(x, y, str(label), ha="center", va="center", fontsize=min(9, 0.6 * size), zorder=4)
    reach = abs(places[:, 1]).max() + 0.4
    axes.set(xlim=(-1.5, 1.5), ylim=(-reach, reach), aspect="equal")
    axes.axis("off")

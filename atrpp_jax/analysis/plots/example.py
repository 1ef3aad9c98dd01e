"""Single examples: the tree, the tokens and their attribution, and attention maps."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from atrpp_jax.analysis.labels import trial_label
from atrpp_jax.analysis.plots.heatmaps import draw_restoration
from atrpp_jax.analysis.plots.style import Figure, panels, styled
from atrpp_jax.analysis.results import Results, measurements
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.attribution import attribution
from atrpp_jax.interventions.pairs import Patched
from atrpp_jax.running.resolve.assembly import task_with_memory
from atrpp_jax.storage import workdir
from atrpp_jax.tasks.ancestry.reading import diagram_of
from atrpp_jax.tasks.examples import Diagram
from atrpp_jax.tasks.registry import make_task

_MOST_TOKENS = 100
_MOST_NAMED = 64
_PATH_COLOUR = "#D55E00"


@styled
def example(
    results: Results, index: int = 0, corruption: str | None = None, hops: int | None = None
) -> Figure:
    """A stored pair of the first trial: its tree, its path, and each token's restoration."""
    trial, found = measurements(results.comparable()[:1], corruption, hops, "block_input")[0]
    clean, corrupted, grid = _stored_pair(trial, found, index)
    is_shipped = not trial.trial.task.source
    diagram = diagram_of(make_task(trial.trial.task).definition, clean) if is_shipped else None
    heights = [0.6 + 0.17 * len(grid)]
    if diagram:
        heights.insert(0, 2.6)
    width = max(8.0, 0.12 * min(len(clean), _MOST_TOKENS) + 1)
    figure = Figure(figsize=(width, sum(heights) + 1.6))
    *top, axes = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if diagram:
        _draw_diagram(top[0], diagram)

    shown = slice(-_MOST_TOKENS, None)
    image = draw_restoration(axes, grid[:, shown], "block_input")
    both = zip(clean[shown], corrupted[shown], strict=True)
    labels = [old if old == new else f"{old} ({new})" for old, new in both]
    axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=7.5)
    for label in axes.get_xticklabels():
        label.set_fontweight("bold" if "(" in label.get_text() else "normal")
    title = f"{trial_label(trial)[:70]}: the edit is in brackets"
    if len(clean) > _MOST_TOKENS:
        title += f", in the last {_MOST_TOKENS} tokens"
    axes.set_title(title, loc="left")
    figure.colorbar(image, ax=axes, label="restoration", aspect=8, pad=0.015)
    return figure


@styled
def attention(maps: Any) -> Figure:
    """What `TrainedModel.attention_maps` gives, or a selection of its layers and heads."""
    maps = maps.expand_dims([name for name in ("head", "layer") if name not in maps.dims])
    maps = maps.transpose("layer", "head", ...)
    figure, grid = panels(
        maps.sizes["layer"] * maps.sizes["head"], min(max(maps.sizes["head"], 2), 4), height=3.4
    )
    for axes, (layer, head) in zip(grid, np.ndindex(maps.shape[:2]), strict=True):
        one = maps[layer, head]
        image = axes.imshow(
            one.values, cmap="magma_r", vmin=0, vmax=float(maps.max()), aspect="auto"
        )
        axes.set(
            title=f"layer {int(one.layer)}, head {int(one['head'])}", xlabel="key", ylabel="query"
        )
        for axis, tokens in (
            (axes.xaxis, one.key_token.values),
            (axes.yaxis, one.query_token.values),
        ):
            if len(tokens) <= _MOST_NAMED:
                upright = axis is axes.yaxis or max(map(len, tokens)) < 2
                axis.set_ticks(
                    range(len(tokens)),
                    tokens,
                    fontsize=min(8, 190 / len(tokens)),
                    rotation=0 if upright else 90,
                )
    figure.colorbar(image, ax=grid, label="attention weight", shrink=0.8)
    return figure


def _stored_pair(
    trial: StoredTrial, found: dict[str, Any], index: int
) -> tuple[list[str], list[str], np.ndarray]:
    prefix = "/".join(str(found[name]) for name in ("split", "corruption", "hops", "site"))
    stored = workdir.read_arrays(trial.folder, trial.signature, f"{prefix}/")
    if not 0 <= index < (count := len(stored[f"{prefix}/roles"])):
        raise bad_value("index", index, f"use 0 to {count - 1}")
    real = stored[f"{prefix}/roles"][index] >= 0
    names = ("clean", "corrupted", "patched_positions")
    scores = Patched(*(stored[f"{prefix}/{name}"][[index]] for name in names))
    if "vocabulary" in trial.record["task"]:  # A user's task, whose code need not be here.
        name_of = trial.record["task"]["vocabulary"].__getitem__
    else:
        name_of = task_with_memory(trial.trial.task, trial.trial.model.memory).token_name

    def token_names(version: str) -> list[str]:
        return [name_of(token) for token in stored[f"{prefix}/{version}"][index, real].tolist()]

    grid = attribution(scores)[0][:, real]
    return token_names("clean_tokens"), token_names("corrupted_tokens"), grid


def _draw_diagram(axes: Axes, diagram: Diagram) -> None:
    places = _layout(diagram.parent, diagram.path[0])
    is_roomy = len(places) <= 24
    for key, place in places.items():
        if parent := diagram.parent[key]:
            gap = 13 if is_roomy else 8
            arrow = {"arrowstyle": "-|>", "shrinkA": gap, "shrinkB": gap, "color": "#999999"}
            if key in diagram.path[:-1]:
                arrow |= {"color": _PATH_COLOUR, "linewidth": 2}
            axes.annotate("", places[parent], place, arrowprops=arrow)
        box = {
            "boxstyle": "round,pad=0.25",
            "facecolor": "#fde3d3" if key in diagram.path else "white",
            "edgecolor": "#777777",
        }
        size = 7 if is_roomy else 5
        axes.text(*place, diagram.labels[key], ha="center", va="center", fontsize=size, bbox=box)
    axes.update_datalim(list(places.values()))
    axes.margins(0.08, 0.15)
    axes.set_axis_off()
    axes.set_title(diagram.title, loc="left")


def _layout(parent: dict[str, Any], first: str) -> dict[str, tuple[float, float]]:
    """A tree with its root on the left. Pointers without a root go on a ring."""
    places: dict[str, tuple[float, float]] = {}
    if None not in parent.values():
        order = [first]
        while len(order) < len(parent):
            order.append(next(key for key in (parent[order[-1]], *parent) if key not in order))
        angles = np.linspace(0, 2 * np.pi, len(order), endpoint=False)
        return {
            key: (np.cos(angle), np.sin(angle)) for key, angle in zip(order, angles, strict=True)
        }
    leaves = iter(range(len(parent)))

    def place(key: str, depth: int) -> float:
        below = [place(child, depth + 1) for child in parent if parent[child] == key]
        places[key] = depth, float(np.mean(below) if below else next(leaves))
        return places[key][1]

    place(next(key for key in parent if parent[key] is None), 0)
    return places

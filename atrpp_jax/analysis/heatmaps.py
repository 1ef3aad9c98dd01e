"""Attribution by layer and token role."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from atrpp_jax.analysis.loading import StoredTrial
from atrpp_jax.analysis.style import styled, wrapped
from atrpp_jax.analysis.tables import figure as shown

_LAYER_LABELS = {
    "block_input": "input of block",
    "mixer_output": "mixer of block",
    "mlp_output": "MLP of block",
}
_SMALLEST_PRINTED = 0.05


def find_measurement(
    each: StoredTrial, corruption: str, hops: int, site: str
) -> dict[str, Any] | None:
    wanted = {"split": "test", "corruption": corruption, "hops": hops, "site": site}
    return next(
        (
            found
            for found in each.signature.get("measurements", ())
            if wanted.items() <= found.items()
        ),
        None,
    )


@styled
def attribution_heatmaps(
    trials: Sequence[StoredTrial], corruption: str, hops: int, site: str = "block_input"
) -> Figure:
    """One panel for each trial: seeds may find different mechanisms, which a mean would blur."""
    panels = [
        (each, found)
        for each in trials
        if (found := find_measurement(each, corruption, hops, site))
    ]
    heights = [0.45 + 0.2 * min(len(found["by_role"]), 12) for _, found in panels]
    figure = Figure(figsize=(9.2, 0.6 + sum(heights)))
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    palette = colormaps["RdBu"].with_extremes(bad="#dddddd")
    for axes, (each, found) in zip(grid, panels, strict=True):
        values = np.array(found["by_role"], float)
        image = axes.imshow(values, cmap=palette, vmin=-1, vmax=1, origin="lower", aspect="auto")
        title = f"{each.variant}, seed {each.trial.seed}: accuracy {shown(each.accuracy('test'))}"
        axes.set_title(
            wrapped(", ".join(filter(None, [title, each.record["mechanism"]])), 110), loc="left"
        )
        axes.set_yticks(range(0, len(values), -(-len(values) // 12)))
        axes.set_ylabel(_LAYER_LABELS.get(site, site), fontsize=8)
        _label_roles(
            axes,
            found["roles"],
            with_text=axes is grid[-1] or found["roles"] != panels[-1][1]["roles"],
        )
        if len(values) <= 12 and values.shape[1] <= 30:
            for layer, role in np.argwhere(abs(values) >= _SMALLEST_PRINTED):
                value = values[layer, role]
                axes.text(
                    role,
                    layer,
                    f"{value:.2f}",
                    ha="center",
                    va="center",
                    fontsize=7,
                    color="white" if abs(value) > 0.6 else "black",
                )
    figure.colorbar(
        image,
        ax=list(grid),
        label="restoration",
        extend="both",
        shrink=min(1, 2.5 / sum(heights)),
        aspect=15,
        pad=0.015,
    )
    return figure


def _label_roles(axes: Axes, roles: Sequence[str], with_text: bool) -> None:
    """Two rows of labels: each token's field, and under those its record's role."""
    records, fields = zip(*(role.split("/") for role in roles), strict=True)
    axes.set_xticks(
        range(len(roles)),
        fields if with_text else [""] * len(roles),
        fontsize=8 if len(roles) < 28 else 6,
    )
    centres, start = {}, 0
    for record, members in itertools.groupby(records):
        size = len(list(members))
        centres[record] = start + (size - 1) / 2
        if start:
            axes.axvline(start - 0.5, color="#666666", linewidth=0.8)
        start += size
    if with_text:
        below = axes.secondary_xaxis("bottom")
        below.set_xticks(list(centres.values()), [f"\n{record}" for record in centres])
        below.tick_params(length=0, pad=9)

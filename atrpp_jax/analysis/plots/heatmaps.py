"""Attribution by layer and token role."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from atrpp_jax.analysis import tables
from atrpp_jax.analysis.labels import trial_label
from atrpp_jax.analysis.plots.style import Figure, styled, wrapped
from atrpp_jax.analysis.results import Results, measurements
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import bad_value

_SITE_NAMES = {"block_input": "input", "mixer_output": "mixer", "mlp_output": "MLP"}
_SMALLEST_PRINTED = 0.05
_MOST_PANELS = 100
_MOST_LAYER_TICKS = 12
_MOST_ROLES_PRINTED = 30


class Heatmap(NamedTuple):
    """One panel of restoration by layer and token role."""

    title: str
    roles: Sequence[str]  # Each is `record/field`.
    restoration: Sequence[Sequence[float | None]]  # By layer and role.


def attribution(
    results: Results,
    corruption: str | None = None,
    hops: int | None = None,
    site: str = "block_input",
) -> Figure:
    """Mean restoration by layer and token role, on `test`.

    Restoration is (patched - corrupted) / (clean - corrupted), in the clean answer's
    log-likelihood. Each trial has a panel: seeds may find different mechanisms, which a mean
    would blur.

    Args:
        results: Up to 100 trials that have a signature.
        corruption: The edit that makes the corrupted run. By default, the task's first.
        hops: The queries' hop count. By default, the most that were measured.
        site: The activation that is patched, which `signature.sites` must have named.
    """
    heatmaps = [
        Heatmap(_title(stored, measurement), measurement["roles"], measurement["by_role"])
        for stored, measurement in measurements(list(results), corruption, hops, site)
    ]
    if len(heatmaps) > _MOST_PANELS:
        remedy = f"each has a panel; select at most {_MOST_PANELS}, as by select(seed=0)"
        raise bad_value("trials", len(heatmaps), remedy)
    return titled_heatmaps(heatmaps, site)


@styled
def titled_heatmaps(heatmaps: Sequence[Heatmap], site: str = "block_input") -> Figure:
    """A figure of heatmaps of one site, one above another, with one colour bar."""
    heights = [
        0.45 + 0.2 * min(len(heatmap.restoration), _MOST_LAYER_TICKS) for heatmap in heatmaps
    ]
    figure = Figure(figsize=(9.2, 0.7 + sum(heights)))
    grid = figure.subplots(len(heatmaps), squeeze=False, height_ratios=heights)[:, 0]
    for axes, heatmap, below in itertools.zip_longest(grid, heatmaps, heatmaps[1:]):
        values = np.array(heatmap.restoration, float)
        image = draw_restoration(axes, values, site)
        axes.set_title(wrapped(heatmap.title, 110), loc="left")
        _label_roles(axes, heatmap.roles, with_text=below is None or below.roles != heatmap.roles)
        print_values(axes, values)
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


def draw_restoration(
    axes: Axes, values: Float[np.ndarray, "layers columns"], site: str
) -> AxesImage:
    """Draws restoration from -1 (red) to 1 (blue), with layer 0 at the bottom and NaN in grey."""
    palette = colormaps["RdBu"].with_extremes(bad="#cccccc")
    image = axes.imshow(values, cmap=palette, vmin=-1, vmax=1, origin="lower", aspect="auto")
    layers_per_tick = math.ceil(len(values) / _MOST_LAYER_TICKS)
    axes.set_yticks(range(0, len(values), layers_per_tick))
    site_name = _SITE_NAMES.get(site, site.replace("_", " "))
    axes.set_ylabel(f"block's\n{site_name}", fontsize=8)
    return image


def _title(stored: StoredTrial, measurement: dict[str, Any]) -> str:
    kept = round(measurement["pairs"] * (1 - measurement["dropped_share"]))
    accuracy = f"test accuracy {tables.figure(stored.score('test'))}"
    return f"{trial_label(stored)}: {accuracy}, from {kept} of {measurement['pairs']} pairs"


def print_values(axes: Axes, values: Float[np.ndarray, "layers roles"]) -> None:
    """Writes each value that is not near 0 in its cell, if the cells are large enough."""
    layers, roles = values.shape
    if layers > _MOST_LAYER_TICKS or roles > _MOST_ROLES_PRINTED:
        return
    for layer, role in np.argwhere(abs(values) >= _SMALLEST_PRINTED):
        value = values[layer, role]
        shade = "white" if abs(value) > 0.6 else "black"
        axes.text(role, layer, f"{value:.2f}", ha="center", va="center", fontsize=7, color=shade)


def _label_roles(axes: Axes, roles: Sequence[str], with_text: bool) -> None:
    """Two rows of labels: each token's field, and under those its record's role."""
    records = [role.partition("/")[0] for role in roles]
    fields = [role.partition("/")[2] if with_text else "" for role in roles]
    axes.set_xticks(range(len(roles)), fields, fontsize=8 if len(roles) < 28 else 6)
    centres, start = {}, 0
    for record, members in itertools.groupby(records):
        size = len(list(members))
        centres[record] = start + (size - 1) / 2
        if start:
            axes.axvline(start - 0.5, color="#666666", linewidth=0.8)
        start += size
    if with_text:
        second_row = axes.secondary_xaxis("bottom")
        second_row.set_xticks(list(centres.values()), [f"\n{record}" for record in centres])
        second_row.tick_params(length=0, pad=9)

"""The leaderboard's picture: each entry's two frontiers, its score and its tier."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from matplotlib.axes import Axes

from atrpp_jax.analysis.plots.style import Figure, colour, styled, wrapped
from atrpp_jax.analysis.stored_trial import Look
from atrpp_jax.leaderboard.frontier import parts
from atrpp_jax.leaderboard.frontier.standings import Standing

_HUE_OF_STORE = {"cache": 0, "state": 1, "both": 2}
_GREY = "#777777"
_TIER_SHADE, _YOUR_SHADE = "#f0f0f0", "#ffe9a8"
_AREA_OF_ALL_SEEDS = 70  # In square points.


@styled
def standings_figure(standings: Sequence[Standing]) -> Figure:
    """A row for each entry, with the best on top."""
    figure = Figure(figsize=(10, 1.2 + 0.25 * len(standings)))
    load, hop, total = figure.subplots(1, 3, sharey=True)
    _draw_frontiers(load, standings, "load")
    load.set_xlabel("load frontier: records")
    _draw_frontiers(hop, standings, "hop")
    hop.set_xlabel("hop frontier: hops")
    _draw_scores(total, standings)

    names = [standing.name + " (yours)" * standing.is_yours for standing in standings]
    load.set_yticks(range(len(standings)), [wrapped(name) for name in names])
    load.set_ylim(len(standings) - 0.5, -0.5)
    for axes in (load, hop, total):
        axes.tick_params(axis="y", length=0)
        _shade_rows(axes, standings)

    stores = {_store(standing) for standing in standings}
    for store in filter(stores.__contains__, [*_HUE_OF_STORE, ""]):
        label = f"store: {store}" if store else "no certificate"
        total.plot([], [], "o", color=_colour(store), label=label)
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def _draw_frontiers(axes: Axes, standings: Sequence[Standing], ladder: str) -> None:
    """A bar up to the mean rung, and on each rung a dot whose area is its share of the seeds."""
    for row, standing in enumerate(standings):
        passed, ink = standing.passed(ladder), _colour(_store(standing))
        axes.barh(row, statistics.mean(passed), height=0.45, color=ink, alpha=0.3)
        for rungs, seeds in collections.Counter(passed).items():
            area = _AREA_OF_ALL_SEEDS * seeds / len(passed)
            axes.scatter(rungs, row, area, ink, linewidths=0, clip_on=False, zorder=3)
    heights = (0, *parts.levels(ladder))
    axes.set_xticks(range(len(heights)), map(str, heights))
    axes.set_xlim(0, len(heights) - 0.7)


def _draw_scores(axes: Axes, standings: Sequence[Standing]) -> None:
    most = sum(len(parts.levels(ladder)) for ladder in parts.LADDERS)
    for row, standing in enumerate(standings):
        score, ink = standing.score, _colour(_store(standing))
        axes.hlines(row, score.low, score.high, ink)
        axes.scatter(score.mean, row, 22, ink, clip_on=False, zorder=3)
        if tier := standing.tier:
            ink = "black" if tier.is_single else _GREY
            axes.text(most - 0.2, row, f"tier {tier}", ha="right", va="center", color=ink)
    axes.set(xlim=(0, most), xticks=range(0, most + 1, 3))
    axes.set_xlabel("rungs climbed, with 95% interval")


def _shade_rows(axes: Axes, standings: Sequence[Standing]) -> None:
    """Yours, and those of every other tier."""
    for row, standing in enumerate(standings):
        tier = standing.tier
        if tier is None or (tier.is_single and tier.best % 2):
            shade = _YOUR_SHADE if standing.is_yours else _TIER_SHADE
            axes.axhspan(row - 0.5, row + 0.5, color=shade, linewidth=0, zorder=0)


def _store(standing: Standing) -> str:
    """The answer that most seeds give, or nothing."""
    answers = standing.answers(parts.EASY, "store")
    return answers[0][0] if answers else ""


def _colour(store: str) -> str:
    return colour(Look(_HUE_OF_STORE[store])) if store in _HUE_OF_STORE else _GREY

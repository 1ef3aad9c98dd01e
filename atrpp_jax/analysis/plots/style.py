"""The look that every plot shares."""

from __future__ import annotations

import collections
import functools
import io
import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec

import matplotlib as mpl
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb

from atrpp_jax.analysis.stored_task import has_measured_floor
from atrpp_jax.analysis.stored_trial import Look, StoredTrial

Arguments = ParamSpec("Arguments")

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart, and then
# five of Paul Tol's muted colours.
_COLOURS = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000",
    "#882255", "#999933", "#332288", "#44AA99", "#AA4499",
)  # fmt: skip
_MARKERS = "osD^vPX"

FLOOR_LINE: dict[str, Any] = {"color": "#555555", "linestyle": ":", "linewidth": 1.2}

_FAILED_MARK: dict[str, Any] = {"marker": "x", "linestyle": "none", "markersize": 6}
_FAILED_LABEL = "failed seed, at the floor"

_SETTINGS: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A label with dollar signs is text.
}


class SeedPoint(NamedTuple):
    """One seed's accuracy at one x. That of a failed seed is the floor."""

    x: float
    accuracy: float
    has_failed: bool = False


class Figure(matplotlib.figure.Figure):
    """Shows in a notebook without pyplot, and saves with fonts that journals accept."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Saves as matplotlib does, with TrueType fonts in a PDF."""
        with mpl.rc_context({**_SETTINGS, "pdf.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def styled(plot: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Makes a plot draw with the shared settings, and leave the user's own as they were."""

    @functools.wraps(plot)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        with mpl.rc_context(_SETTINGS):
            figure = plot(*args, **kwargs)
        _make_room_for_legend(figure)
        return figure

    return wrapper


def _make_room_for_legend(figure: Figure) -> None:
    """Matplotlib cuts off a legend that is taller than its figure."""
    for legend in figure.legends:
        lines = sum(text.get_text().count("\n") + 1 for text in legend.texts)
        points = _SETTINGS["font.size"] * (1.25 * lines + legend.labelspacing * len(legend.texts))
        figure.set_figheight(max(figure.get_figheight(), points / 72 + 0.3))


def colour(look: Look) -> str:
    """A variant's colour in hexadecimal: its hue, mixed with white by its paleness."""
    pure = np.array(to_rgb(_COLOURS[look.hue % len(_COLOURS)]))
    return to_hex(tuple(pure + look.paleness * (1 - pure)))


def marks(look: Look, filled: bool = True) -> dict[str, Any]:
    """Arguments of `Axes.plot` for unjoined points, which differ in shape as well as colour."""
    return {
        "color": colour(look),
        "marker": _MARKERS[look.marker % len(_MARKERS)],
        "fillstyle": "full" if filled else "none",
        "linestyle": "none",
        "markersize": 4.5,
        "alpha": 0.8,
    }


def panels(count: int, columns: int, height: float = 2.6) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels in rows of up to `columns`, each row `height` inches tall."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(min(1.6 + 3.8 * columns, 11), 0.3 + height * rows))
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def seed_lines(
    axes: Axes, points: Sequence[SeedPoint], look: Look, name: str, joined: bool = True
) -> None:
    """Draws the points, and if `joined` a line through their mean at each x."""
    ordered = sorted(points, key=lambda point: point.x)
    finished = [point for point in ordered if not point.has_failed]
    style = {**marks(look), "alpha": 0.6}
    axes.plot(*_coordinates(finished), label=wrapped(name), **style)
    if joined:
        at_x = itertools.groupby(ordered, key=lambda point: point.x)
        means = {x: np.mean([point.accuracy for point in group]) for x, group in at_x}
        axes.plot(list(means), list(means.values()), color=colour(look), linewidth=1.4)
    if failed := [point for point in ordered if point.has_failed]:
        axes.plot(*_coordinates(failed), color=colour(look), **_FAILED_MARK)
        if _FAILED_LABEL not in axes.get_legend_handles_labels()[1]:
            axes.plot([], [], color="#555555", label=_FAILED_LABEL, **_FAILED_MARK)


def _coordinates(points: Sequence[SeedPoint]) -> tuple[list[float], list[float]]:
    return [point.x for point in points], [point.accuracy for point in points]


def failed_points(seeds: Iterable[StoredTrial], floor_at: Mapping[float, float]) -> list[SeedPoint]:
    """For each seed that failed, a point on the floor at every x."""
    failed = [stored for stored in seeds if stored.status == "failed"]
    return [SeedPoint(x, floor, has_failed=True) for _ in failed for x, floor in floor_at.items()]


def unfinished_note(trials: Sequence[StoredTrial]) -> str:
    """Says how many trials have no score of their own, and what the means make of them."""
    counts = collections.Counter(stored.status for stored in trials)
    words = {"failed": "Failed, and at the floor", "running": "Unfinished, and in no mean"}
    return ". ".join(
        f"{text}: {counts[status]} of {len(trials)} trials"
        for status, text in words.items()
        if counts[status]
    )


def floor_label(trials: Iterable[StoredTrial]) -> str:
    """What to call these trials' floor, so that a measured one does not pass for a derived one."""
    return "measured floor" if any(map(has_measured_floor, trials)) else "floor"


def floor_lines(
    axes: Axes, floors: Sequence[tuple[Look, Mapping[float, float]]], label: str
) -> None:
    """Draws each variant's floor by x: as one line if they all agree, or else in their colours."""

    def draw(floor_at: Mapping[float, float], **style: Any) -> None:
        xs = sorted(floor_at)
        axes.plot(xs, [floor_at[x] for x in xs], **{**FLOOR_LINE, **style})

    shared = {x: y for _, floor_at in floors for x, y in floor_at.items()}
    if all(floor_at.items() <= shared.items() for _, floor_at in floors):
        draw(shared, label=label)
        return
    for look, floor_at in floors:
        draw(floor_at, color=colour(look))
    draw({}, label=label)  # For the legend alone.


def wrapped(label: str, width: int = 40) -> str:
    """The label on up to three lines of `width` characters, cut short if it needs more."""
    return textwrap.fill(label, width, max_lines=3, placeholder=" ...")

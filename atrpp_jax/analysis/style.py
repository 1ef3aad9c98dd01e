"""The look that every plot shares."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vP"

FLOOR_LINE: dict[str, Any] = {"color": "#555555", "linestyle": ":", "linewidth": 1.2}

_SETTINGS: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A label with dollar signs is text.
}


def styled(plot: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    @functools.wraps(plot)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        with mpl.rc_context(_SETTINGS):
            return plot(*args, **kwargs)

    return wrapper


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def marks(index: int) -> dict[str, Any]:
    """Unjoined points that differ in shape as well as in colour."""
    return {
        "color": colour(index),
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": "none",
        "markersize": 4.5,
        "alpha": 0.8,
    }


def wrapped(label: str, width: int = 40) -> str:
    return textwrap.fill(label, width, max_lines=3, placeholder=" ...")

"""A ladder: ever harder forms of one task, which one model learns in turn."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

_NEWEST_SHARE = 0.5


class Rung(NamedTuple):
    """One form of the task."""

    level: int  # Its height, in the ladder's unit.
    # A `Task` with the ladder's vocabulary. Its splits hold this rung alone, and its training
    # examples also come from the rungs below.
    task: Any


class Ladder(NamedTuple):
    """The rungs, from the lowest up."""

    unit: str  # What the levels count, such as "records".
    rungs: tuple[Rung, ...]


def level_text(level: float, unit: str) -> str:
    """A height on a ladder, with its unit.

    >>> level_text(1, "hops"), level_text(8, "records")
    ('1 hop', '8 records')
    """
    return f"{level} {unit.removesuffix('s') if level == 1 else unit}"


def mixture(count: int) -> Float[np.ndarray, " count"]:
    """The chance of each of several forms in training. The newest, which is last, gets half.

    >>> mixture(3).tolist()
    [0.25, 0.25, 0.5]
    """
    if count == 1:
        return np.ones(1)
    earlier = np.full(count - 1, (1 - _NEWEST_SHARE) / (count - 1))
    return np.append(earlier, _NEWEST_SHARE)

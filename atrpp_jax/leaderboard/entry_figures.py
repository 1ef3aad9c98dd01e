"""Checks that a figure in an entry of either leaderboard is one that a run could have given."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from atrpp_jax.errors import bad_value

REMAKE = "make the entry again"


def check_number(field: str, value: Any, lowest: float = 0, highest: float = math.inf) -> None:
    """Refuses all but a finite number in that range."""
    if type(value) not in (int, float) or not (math.isfinite(value) and lowest <= value <= highest):
        in_range = f" from {lowest} to {highest}" if highest < math.inf else f" of {lowest} or more"
        wanted = "a finite number" + (in_range if lowest > -math.inf else "")
        raise bad_value(field, value, f"it must be {wanted}; {REMAKE}")


def check_count(field: str, value: Any, lowest: int = 0, highest: float = math.inf) -> None:
    """Refuses all but a whole number in that range."""
    check_number(field, value, lowest, highest)
    if type(value) is not int:
        raise bad_value(field, value, f"it must be a whole number; {REMAKE}")


def check_scores(field: str, scores: Iterable[Any]) -> None:
    """Restoration has no bounds, and is None where it is undefined."""
    for score in scores:
        if score is not None:
            check_number(field, score, lowest=-math.inf)


def check_absent(field: str, value: Any, reason: str) -> None:
    """Refuses any value but None, "" or an empty list or object."""
    if value not in (None, "", [], {}):
        raise bad_value(field, value, f"{reason}; {REMAKE}")

"""Helpers that build `config.sweep`, a list of overrides.

>>> product(values("model.layers", (2, 4)), values("model.name", ("transformer",)))
[{'model.layers': 2, 'model.name': 'transformer'}, {'model.layers': 4, 'model.name': 'transformer'}]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from atrpp_jax.errors import bad_value

Sweep = list[dict[str, Any]]


def values(field: str, choices: Iterable[Any]) -> Sweep:
    """One entry for each value of a field."""
    if isinstance(choices, str) or not (entries := [{field: choice} for choice in choices]):
        raise bad_value(field, choices, "give a list of at least one value to sweep over")
    return entries


def product(*sweeps: Sweep) -> Sweep:
    """Every combination of one entry from each sweep."""
    return [_merged(entries) for entries in itertools.product(*sweeps)]


def _merged(entries: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for entry in entries:
        for field in merged.keys() & entry.keys():
            raise bad_value(field, entry[field], "two parts of the sweep set this field; keep one")
        merged |= entry
    return merged

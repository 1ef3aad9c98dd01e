"""What follows from naming a model: its heads, and the entries of a sweep that belong to it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from atrpp_jax.sweep import Sweep

NAME = "model.name"


class UsualHeads(int):
    """A value of `model.heads` that follows `model.name`, wherever and whenever that is set."""


def usual_heads(model: str) -> UsualHeads:
    """A recurrent model's state grows with its heads' size, so it gets fewer of them.

    >>> usual_heads("mamba2"), usual_heads("mamba2+transformer")
    (2, 4)
    """
    return UsualHeads(4 if "transformer" in model else 2)


def models_of(entries: Sequence[dict[str, Any]], own: Any) -> list[str]:
    """The model of each entry. One that names none has the config's `own`."""
    return [str(entry.get(NAME, own)) for entry in entries]


def entries_for(name: Any, entries: Sweep, own: Any) -> Sweep:
    """The entries of the model with that name, or if there are none those of the first model.

    The others hold settings that were chosen for other models, such as their heads.
    """
    models = models_of(entries, own)
    kept = name if name in models else models[0]
    if others := [model for model in dict.fromkeys(models) if model != kept]:
        action = "keeps its own entries" if kept == name else f"takes the place of {kept}"
        warnings.warn(
            f"{NAME}={name!r} {action} in the sweep, and those of {', '.join(others)} are left out",
            stacklevel=2,
        )
    return [entry for entry, model in zip(entries, models, strict=True) if model == kept]

"""Causal signatures of sequence architectures on reasoning tasks.

The names here are the public API. All other modules may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from atrpp_jax import sweep
from atrpp_jax.errors import InputError

if TYPE_CHECKING:
    from atrpp_jax.analysis import plots, stats
    from atrpp_jax.analysis.results import load
    from atrpp_jax.config.defaults import default_config
    from atrpp_jax.config.options import SHARED, option
    from atrpp_jax.interventions.any_model import patch_module
    from atrpp_jax.interventions.attribution import attribution
    from atrpp_jax.interventions.by_hand.at import At
    from atrpp_jax.interventions.by_hand.inspector import Inspector
    from atrpp_jax.interventions.pairs import Pairs
    from atrpp_jax.models.layers import Site
    from atrpp_jax.models.mixer import Mixer
    from atrpp_jax.models.pytorch.adapter import from_torch
    from atrpp_jax.models.registry import register_mixer
    from atrpp_jax.running.experiment import run
    from atrpp_jax.running.history import over_training
    from atrpp_jax.running.loading import load_model
    from atrpp_jax.tasks.automata.table_files import read_table
    from atrpp_jax.tasks.base import Task
    from atrpp_jax.tasks.registry import register_task

__version__ = "0.1.1"

# Imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "At": "interventions.by_hand.at",
    "Inspector": "interventions.by_hand.inspector",
    "Mixer": "models.mixer",
    "Pairs": "interventions.pairs",
    "SHARED": "config.options",
    "Site": "models.layers",
    "Task": "tasks.base",
    "attribution": "interventions.attribution",
    "default_config": "config.defaults",
    "from_torch": "models.pytorch.adapter",
    "load": "analysis.results",
    "load_model": "running.loading",
    "option": "config.options",
    "over_training": "running.history",
    "patch_module": "interventions.any_model",
    "read_table": "tasks.automata.table_files",
    "register_mixer": "models.registry",
    "register_task": "tasks.registry",
    "run": "running.experiment",
}

__all__ = [
    "SHARED",
    "At",
    "InputError",
    "Inspector",
    "Mixer",
    "Pairs",
    "Site",
    "Task",
    "attribution",
    "default_config",
    "from_torch",
    "load",
    "load_model",
    "option",
    "over_training",
    "patch_module",
    "plots",
    "read_table",
    "register_mixer",
    "register_task",
    "run",
    "stats",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name in ("plots", "stats"):
        return importlib.import_module(f"{__name__}.analysis.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Turns the text of `--config.FIELD=TEXT` flags into values."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import dotted
from atrpp_jax.models.mixer import mixer_options
from atrpp_jax.models.registry import MIXERS
from atrpp_jax.running.resolve.overrides import Overridden, with_overrides
from atrpp_jax.running.resolve.trials import SeededSettings
from atrpp_jax.tasks.registry import DEFAULT_TASK, TASKS, task_options

_WORDS = {"true": True, "false": False}


def with_flags(config: Mapping[str, Any] | ConfigDict, texts: Mapping[str, str]) -> Overridden:
    """The config with the flags laid over it. A text field stays text, whatever it looks like."""
    values = {path: _value(text) for path, text in texts.items()}
    first_reading = with_overrides(config, values)
    for path, text in texts.items():
        hints = _hints(first_reading, path)
        if str in hints or (str | None in hints and text != "None"):
            values[path] = text
    return with_overrides(config, values)


def _hints(config: Mapping[str, Any], path: str) -> list[Any]:
    """The types that a field has: several if the sweep has several tasks, and none if unknown."""
    group, _, field = path.rpartition(".")
    mixer = group.removeprefix("model.mixers.")
    if group == "task":
        names = [config["task"].get("name", DEFAULT_TASK)]
        names += [entry.get("task.name") for entry in config["sweep"]]
        declared = [task_options(task) for name, task in TASKS.items() if name in names]
    elif mixer != group and mixer in MIXERS:
        declared = [mixer_options(MIXERS[mixer])]
    else:
        return [type(default) for name, default, _ in dotted.walk(SeededSettings()) if name == path]
    return [options[field].hint for options in declared if field in options]


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if "," in text or text.startswith(("(", "[")):  # The shell has removed the quotes.
            return tuple(item.strip() for item in text.strip("()[]").split(",") if item.strip())
        # `none` is a choice of some fields, so only Python's own spelling means None.
        return _WORDS.get(text.lower(), text)

"""Lays flags and the entries of a sweep over a config."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from atrpp_jax.dotted import flattened
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.resolve.assignments import Config
from atrpp_jax.running.resolve.defaults import TaskFields
from atrpp_jax.running.resolve.named_model import (
    NAME,
    UsualHeads,
    entries_for,
    models_of,
    usual_heads,
)
from atrpp_jax.sweep import Sweep
from atrpp_jax.tasks.registry import DEFAULT_TASK, task_defaults


class Overridden(dict[str, Any]):
    """A config as plain dictionaries. `overrides` has what was laid over it, by dotted name."""

    def __init__(self, values: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.overrides = dict(overrides)


def with_overrides(
    config: Mapping[str, Any] | ConfigDict, overrides: Mapping[str, Any]
) -> Overridden:
    """The config with the overrides, which also win over every entry of the sweep."""
    values, overrides = _plain(config), _dotted(_plain(overrides))
    earlier = config.overrides if isinstance(config, Overridden) else {}
    own_sweep = values.pop("sweep", [])
    has_own_sweep = "sweep" not in overrides
    entries = _entries(overrides.pop("sweep", own_sweep))

    changes = dict(overrides)
    if NAME in overrides and "label" not in overrides:
        values = _with_true_label(values, entries, overrides[NAME])
    if isinstance(config, Config) and has_own_sweep:
        late = config.assigned_after_sweep()
        if _names_a_model_late(late, values, entries, overrides):
            changes.setdefault(NAME, _own_model(values))
            values = with_values(values, {NAME: late[NAME]})

    if NAME in changes and any(NAME in entry for entry in entries):
        entries = entries_for(changes[NAME], entries, _own_model(values))
        entries = [{NAME: _own_model(values), **entry} for entry in entries]
    entries = _with_true_labels(entries, values, changes)
    entries = [_yielding(entry, changes) for entry in entries]
    if _is_matched(values | changes, entries) and any(NAME in entry for entry in entries):
        changes.pop(NAME, None)  # The config's own model stays, since it sets the size.
    return Overridden({**with_values(values, changes), "sweep": entries}, earlier | overrides)


def _entries(sweep: Any) -> Sweep:
    is_list = isinstance(sweep, list | tuple)
    if not is_list or not all(isinstance(entry, Mapping) for entry in sweep):
        remedy = "give a list such as [{'model.layers': 2}, {'model.layers': 4}]"
        raise bad_value("sweep", sweep, remedy)
    if nested := [entry for entry in sweep if "sweep" in entry]:
        raise bad_value("sweep", nested[0], "an entry has no sweep of its own; use sweep.product")
    return [_dotted(entry) for entry in sweep]


def _names_a_model_late(
    late: Mapping[str, Any], values: Mapping[str, Any], entries: Sweep, overrides: Mapping[str, Any]
) -> bool:
    """Whether `model.name` was assigned after a sweep of models, and so stands for a flag.

    Any other assignment that an entry would undo is refused: either of the two could be meant.
    """
    assigned, names_a_model = flattened(values), False
    for path in sorted(late.keys() & assigned.keys()):
        others = [entry[path] for entry in entries if path in entry]
        others = [value for value in others if value != assigned[path]]
        if not others:
            continue
        may_set_size = _is_matched(values, entries) and len(set(models_of(entries, None))) > 1
        if path == NAME and all(NAME in entry for entry in entries) and not may_set_size:
            names_a_model = True
        elif path not in overrides:
            remedy = (
                f"it is assigned after config.sweep, in which an entry sets it to {others[0]!r}; "
                "write it into the entries, or assign it first, while config.sweep is []"
            )
            raise bad_value(path, assigned[path], remedy)
    return names_a_model


def _own_model(values: Mapping[str, Any]) -> Any:
    return flattened(values).get(NAME, ModelConfig.name)


def _is_matched(values: Mapping[str, Any], entries: Sweep) -> bool:
    return any(entry.get("match", values.get("match", "none")) != "none" for entry in entries)


def _with_true_label(values: dict[str, Any], entries: Sweep, name: Any) -> dict[str, Any]:
    """The config's label must not pass another model off as the one that it was written for."""
    if not values.get("label") or name in models_of(entries or [{}], _own_model(values)):
        return values
    return {**values, "label": f"{values['label']} ({NAME}={name})"}


def _with_true_labels(
    entries: Sweep, values: Mapping[str, Any], changes: Mapping[str, Any]
) -> Sweep:
    """An entry's label says what sets it apart, so it gains any override that changes that."""
    own = {NAME: ModelConfig.name, **flattened(values)}
    telling = [path for path in changes if path == NAME or any(path in entry for entry in entries)]

    def relabelled(entry: dict[str, Any]) -> dict[str, Any]:
        changed = [path for path in telling if entry.get(path, own.get(path)) != changes[path]]
        if not (changed and entry.get("label")):
            return entry
        listed = ", ".join(f"{path}={changes[path]}" for path in changed)
        return {**entry, "label": f"{entry['label']} ({listed})"}

    return [relabelled(entry) for entry in entries]


def _plain(value: Any) -> Any:
    """With Python's own types in place of ConfigDicts, paths, and NumPy's arrays and numbers."""
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, TaskFields):
        return _plain(value.set_by_user())
    if isinstance(value, Mapping | ConfigDict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item) for item in value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _carried_over(task: Mapping[str, Any], new_name: str, given: set[str]) -> dict[str, Any]:
    """Another task has other fields and defaults. It keeps what was set and fits it too."""
    old, new = task_defaults(task.get("name", DEFAULT_TASK)), task_defaults(new_name)
    carried = {name: value for name, value in task.items() if name in new and name != "name"}
    if not old.keys() <= task.keys():
        return carried
    # A copy of all the fields, as `to_dict` makes, no longer shows which were set.
    at_old_default = [name for name, value in carried.items() if value == old.get(name)]
    for name in at_old_default:
        if carried.pop(name) != new[name] and f"task.{name}" not in given:
            warnings.warn(
                f"task.{name} goes from {old[name]!r} to {new[name]!r}, the default of {new_name}; "
                "to keep it, set it beside task.name",
                stacklevel=2,
            )
    return carried


def _dotted(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`{"model": {"width": 8}}` sets one field, as `{"model.width": 8}` does."""
    flat = flattened({name: value for name, value in overrides.items() if name != "sweep"})
    if "sweep" in overrides:
        flat["sweep"] = overrides["sweep"]
    return flat


def _yielding(entry: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An entry that switches the task takes the overrides along, since its fields start afresh."""
    kept = {path: value for path, value in entry.items() if path not in overrides}
    if NAME in entry:
        kept[NAME] = overrides.get(NAME, entry[NAME])
    if "task.name" in kept:
        paths = [f"task.{name}" for name in task_defaults(kept["task.name"])]
        kept |= {path: overrides[path] for path in paths if path in overrides}
    return kept


def with_values(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A config's fields, with new values by dotted name, such as those of an entry of its sweep."""
    result = dict(values)
    task = overrides.get("task", result.get("task", {}))
    if not isinstance(task, Mapping):
        raise bad_value("task", task, "this is a group of fields; set task.name")
    if overrides.get("task.name") not in (None, task.get("name", DEFAULT_TASK)):
        result["task"] = _carried_over(task, overrides["task.name"], set(overrides))
    for path, value in overrides.items():
        *group_names, name = path.split(".")
        group = result
        for group_name in group_names:
            inner = group.get(group_name, {})
            if not isinstance(inner, Mapping):
                remedy = f"unknown field; {group_name} has no fields, so set it whole"
                raise bad_value(path, value, remedy)
            group[group_name] = dict(inner)  # A copy, so that the caller's config stays as it is.
            group = group[group_name]
        group[name] = value
    model = result.get("model")
    if isinstance(model, Mapping) and isinstance(model.get("heads"), UsualHeads):
        result["model"] = {**model, "heads": usual_heads(str(model.get("name", ModelConfig.name)))}
    return result

"""What a trial's record says of its task, its model and its software, for tables to read."""

from __future__ import annotations

import importlib.metadata
import platform
from functools import cache
from typing import Any

import jax

import atrpp_jax
from atrpp_jax.models import behaviour, costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.checks import options_in_force
from atrpp_jax.running import task_code
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.built import BuiltTask, Rung
from atrpp_jax.tasks.registry import make_task, traits_of

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def describe_task(trial: Trial) -> dict[str, Any]:
    """With all that is needed to show the results of a user's task without its code."""
    plain, task = make_task(trial.task), trial.assembly.task
    description = {
        "floors": {split: task.floor(split) for split in task.splits},
        "floor_kind": task.floor_kind,
        "shifted_splits": task.shifted_splits,
        "missing_splits": task.missing_splits,
        "warnings": task.warnings,
        "corruptions": task.corruptions,
        "facts": task.facts,
        "has_anchors": task.has_anchors,
        "traits": traits_of(plain)._asdict(),
    }
    if plain.shortcut:
        description["shortcut"] = plain.shortcut
    if trial.task.source:
        description["vocabulary"] = task.token_names()
        description["at_defaults"] = task_code.version_at_defaults(trial.task)
    return description


def describe_model(trial: Trial) -> dict[str, Any]:
    """The record's fields on the model and its options, any `ladder`, and a user's `code`."""
    task, model, _ = trial.assembly
    length = task.sequence_length("train")
    description: dict[str, Any] = {
        "model": {
            "layers": model.config.layers,
            "width": model.config.width,
            "parameters": costs.parameter_count(model),
            "flops_per_token": costs.flops_per_token(model, length),
            "state_size": costs.state_size(model, length),
        },
        "states": describe_states(model, task),
        "options": options_in_force(trial.model),
        "own_mixers": list(model.own_mixers) if trial.model.source else [],
    }
    if task.ladder:
        rungs = [_describe_rung(rung, model) for rung in task.ladder.rungs]
        description["ladder"] = {"unit": task.ladder.unit, "rungs": rungs}
    if trial.model.source:
        description["code"] = describe_code(trial)
    return description


def describe_states(model: Backbone, task: BuiltTask) -> dict[str, Any]:
    """By split, the size of the state after a training row, or after the split's own if longer."""
    shortest = task.sequence_length("train") if "train" in task.splits else 0
    lengths = {split: max(shortest, task.sequence_length(split)) for split in task.splits}
    return {
        split: {"size": costs.state_size(model, length), "length": length}
        for split, length in lengths.items()
    }


def describe_code(trial: Trial) -> behaviour.Record:
    """What the user's mixers compute in this trial, as they are registered now."""
    (task, model, _), train = trial.assembly, trial.train
    training = behaviour.Training(train.precision == "bfloat16", train.sharpening.kind != "none")
    return behaviour.record(model, training, map(task.sequence_length, task.splits))


def _describe_rung(rung: Rung, model: Backbone) -> dict[str, Any]:
    return {
        "level": rung.level,
        "flops_per_token": costs.flops_per_token(model, rung.task.sequence_length("train")),
        "state_size": costs.state_size(model, rung.task.sequence_length("test")),
    }


@cache
def versions() -> dict[str, str]:
    """Of the software, and the kind and number of the devices."""
    return {
        "atrpp-jax": atrpp_jax.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        "devices": f"{jax.device_count()} x {jax.local_devices()[0].device_kind}",
    }

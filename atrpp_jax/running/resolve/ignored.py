"""Refuses settings that no trial of a run would follow.

A field that a flag sets, or that the sweep varies, was meant for this run, and so it is refused.
One that the config holds may have come from another config, or be meant for the model that a flag
has replaced, and so it gets a warning.
"""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from atrpp_jax import dotted
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.models import modes
from atrpp_jax.models.mixer import ignored_defaults, mixer_options
from atrpp_jax.models.registry import MIXERS
from atrpp_jax.running.resolve.idle_fields import (
    MOST_MODELS_TRACED,
    SIZE_FIELDS,
    is_the_same_without,
    switched_off,
)
from atrpp_jax.running.resolve.trials import FILLED_IN, Settings, Trial, trial_values
from atrpp_jax.tasks.automata import catalogue
from atrpp_jax.tasks.registry import task_defaults

_DEFAULTS = dotted.flattened(dotted.as_dict(Settings()))
# Whoever turns the signature off knows that it is off, and `train.climb` has a caution of its own.
_NO_WARNING = ("signature.", "train.climb")
# Every value of `chunk_size` gives the same numbers, and one `heads` may serve a list of models.
_NOT_TRACED = (*SIZE_FIELDS, "memory.where", "chunk_size", "heads")


@dataclasses.dataclass(frozen=True)
class Variant:
    """An entry of the sweep, with its trial as it was asked for and as it will run."""

    entry: Mapping[str, Any]
    asked: Trial
    settled: Trial

    @cached_property
    def asked_values(self) -> dict[str, Any]:
        """By dotted name."""
        return dotted.flattened(trial_values(self.asked))

    @cached_property
    def settled_values(self) -> dict[str, Any]:
        """By dotted name."""
        return dotted.flattened(trial_values(self.settled))

    def asks_for(self, path: str) -> bool:
        """False for a default, and for a value that turns something off."""
        value = self.asked_values.get(path)
        defaults = _DEFAULTS | dotted.flattened(task_defaults(self.asked.task.name), "task.")
        return bool(value) and value not in ("none", defaults.get(path))


def check_settings_count(
    variants: Sequence[Variant], values: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    """`values` are the config's own fields, which include the `overrides`."""
    _check_overrides_have_a_place(variants, overrides)
    swept = _swept_fields(variants)
    own = [path for path, value in dotted.flattened(values).items() if value != _DEFAULTS.get(path)]
    in_entries = (path for variant in variants for path in variant.entry)
    for path in dict.fromkeys([*overrides, *in_entries, *own]):
        if path == "train.climb_accuracy" and overrides.get("train.climb") is False:
            continue  # Commands that train nothing turn the ladder off.
        is_meant = path in overrides or path in swept
        # A circuit may join any config, and a note says that it follows none of its settings.
        judged = [v for v in variants if path in overrides or not v.settled.is_circuit]
        if found := _ignored_by_all(judged, path, trace=is_meant):
            value, cause = found
            if is_meant:
                raise bad_value(path, value, f"it changes nothing {cause}; leave it out")
            if not path.startswith(_NO_WARNING):
                warnings.warn(f"{path}={value!r} changes nothing {cause}", stacklevel=3)
    _check_canon(variants)


def check_own_mixers(trial: Trial) -> None:
    """Refuses what a user wrote into a mixer's class, and Linen would pass over."""
    for name, mixer in trial.assembly.model.own_mixers.items() if trial.model.source else ():
        for field in ignored_defaults(type(mixer)):
            remedy = (
                f"its class sets {field} with no type, so Linen would keep the parent's default; "
                f"write it as `{field}: TYPE = ...`"
            )
            raise bad_value("model.name", name, remedy)
        for path in modes.idle_dropout(mixer):
            remedy = f"its {path} would drop nothing in training; {modes.DROPOUT_REMEDY}"
            raise bad_value("model.name", name, remedy)


def _check_overrides_have_a_place(
    variants: Sequence[Variant], overrides: Mapping[str, Any]
) -> None:
    tasks = {variant.asked.task.name for variant in variants}
    task_fields = {f"task.{field}" for task in tasks for field in task_defaults(task)}
    for path, value in overrides.items():
        if path.startswith("task.") and path not in task_fields and "source" not in path:
            raise bad_value(path, value, "no task of the sweep has this field; leave it out")
        if path in FILLED_IN and value and value != variants[0].settled_values.get(path):
            raise bad_value(path, value, "a run fills this in itself; leave it out")
    match = overrides.get("match", "none")
    if match != "none" and not any(v.entry or v.asked.match_target for v in variants):
        problem = "it sizes the models of a sweep to the config's own, and there is no sweep"
        raise bad_value("match", match, f"{problem}; add one, or set match_target")


def _swept_fields(variants: Sequence[Variant]) -> set[str]:
    """Those in which two entries of one model differ."""
    by_model = collections.defaultdict(list)
    for variant in variants:
        by_model[variant.asked.model.name].append(variant.entry)
    return {path for entries in by_model.values() for path in dotted.varied(entries)}


def _ignored_by_all(variants: Sequence[Variant], path: str, trace: bool) -> tuple[Any, str] | None:
    """A value of the field and the cause, if some variants ask for it and none follows it."""
    found, traced = None, 0
    for variant in variants:
        if not variant.asks_for(path):
            continue
        cause = _why_ignored(variant, path)
        if not cause and trace and traced < MOST_MODELS_TRACED:
            traced += 1
            cause = f"in {variant.asked.model.name}" if _is_unread(variant, path) else ""
        if not cause:
            return None
        found = found or (variant.asked_values[path], cause)
    return found


def _why_ignored(variant: Variant, path: str) -> str:
    """Empty if the settings alone show no cause."""
    trial, group = variant.settled, path.partition(".")[0]
    was_reset = variant.asked_values[path] != variant.settled_values.get(path)
    if path in FILLED_IN:
        return ""
    if group in ("model", "train", "match", "match_target") and trial.is_circuit:
        cause = f"in the circuit {trial.model.name}, which sets its own sizes and is not trained"
        return cause if was_reset else ""
    if path == "match_target" and was_reset:
        return "with match='none'"
    if group == "model":
        return _why_model_ignores(trial, path, was_reset)
    if path.startswith("train.curriculum.") and was_reset:
        return f"on {trial.task.name}"
    if group == "task" and was_reset and (trial.is_circuit or trial.train.data_dir):  # An aid.
        return (
            "in a circuit, which is not trained" if trial.is_circuit else "with plain stored rows"
        )
    if path == "train.decay_share" and _ends_before_decay(trial):
        return "since train.token_budget ends training before that share of train.steps"
    if group == "signature" and not trial.signature.pairs:
        return "with signature.pairs=0"
    if path == "eval.sparse_examples" and not _has_sparse_split(trial):
        return f"on {trial.task.name}"
    if path == "task.automaton" and not _is_a_shipped_automaton(variant.asked_values[path]):
        return ""  # It is the name of the user's table.
    if path == "train.climb" and trial.train.climb:
        has_rungs = trial.train.data_dir and trial.assembly.task.rungs_up_to_itself()
        return "with plain stored rows" if has_rungs else "since this task has no rungs"
    return switched_off(trial).get(path, "")


def _why_model_ignores(trial: Trial, path: str, was_reset: bool) -> str:
    model, field = trial.model, path.removeprefix("model.")
    if field.startswith("mixers."):
        mixer = field.split(".")[1]
        return "" if mixer in model.pattern else f"since model.name does not use {mixer}"
    if was_reset and field not in (*SIZE_FIELDS, "canon"):
        return f"in {model.name}"
    readers = [name for name in model.pattern if field in mixer_options(MIXERS[name])]
    is_shared_out = field == "heads" and model.local.is_window
    if (
        readers
        and not is_shared_out
        and all(field in model.mixers.get(name, {}) for name in readers)
    ):
        return f"since model.mixers.{readers[0]}.{field} is set"
    return ""


def _is_unread(variant: Variant, path: str) -> bool:
    """By its trace. A user's mixer could read a field in ways that a trace does not show."""
    trial, field = variant.settled, path.removeprefix("model.")
    is_traced = path.startswith("model.") and path in variant.settled_values
    if not is_traced or trial.is_circuit or trial.model.source:
        return False
    if field in (*_NOT_TRACED, "canon") or field.endswith(".chunk_size"):
        return False
    return is_the_same_without(trial.assembly.model, field)


def _ends_before_decay(trial: Trial) -> bool:
    train, task = trial.train, trial.assembly.task
    if train.token_budget is None:
        return False
    shortest = min(form.sequence_length("train") for form in task.rung_tasks or [task])
    most_steps = train.token_budget // (train.batch_size * shortest)
    return most_steps <= train.steps * (1 - train.decay_share)


def _has_sparse_split(trial: Trial) -> bool:
    task, unset = trial.assembly.task, dataclasses.replace(trial.eval, sparse_examples=None)
    more = dataclasses.replace(trial.eval, sparse_examples=trial.eval.examples + 1)
    return any(
        task.evaluation_count(split, more) != task.evaluation_count(split, unset)
        for split in task.splits
    )


def _is_a_shipped_automaton(name: str) -> bool:
    try:
        catalogue.named(name)
    except InputError:
        return False
    return True


def _check_canon(variants: Sequence[Variant]) -> None:
    """A trial keeps the letters that its model has a place for. Some trial must have each."""
    trained = [variant for variant in variants if not variant.settled.is_circuit]
    placed = {letter for variant in trained for letter in variant.settled.model.canon}
    for variant in trained:
        asked, model = variant.asked.model.canon, variant.settled.model
        missing = "".join(sorted(set(asked.upper()) - set(model.canon)))
        problem = (
            f"{model.name} has no place for {missing} (B is in attention and gla; C, D need an MLP)"
        )
        if set(missing) - placed:
            raise bad_value("model.canon", asked, f"{problem}; use {model.canon!r}")
        if missing:
            warnings.warn(f"{problem}, so it has model.canon={model.canon!r}", stacklevel=4)

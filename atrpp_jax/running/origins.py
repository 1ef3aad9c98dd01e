"""Finds the stored trial that another starts from: for its weights alone, or to go on training."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.models import costs
from atrpp_jax.models.checks import present_source
from atrpp_jax.running.resolve.trials import Trial, stored_trial
from atrpp_jax.running.stored_work import StoredWork, check_is_not_evaluated, hash_in_name
from atrpp_jax.storage import workdir
from atrpp_jax.tasks.registry import aids_of

CONTINUES = "continues "  # `train.origin` is this, and the hash in the earlier trial's name.

# Within a workdir, the earlier trial is the one that differs in these alone. Whether a mixer's code
# is the same is for its behaviour to say, just before training.
_MAY_DIFFER = (
    "train.steps", "train.stop_accuracy", "train.decay_share", "train.origin", "model.source",
    "train.token_budget",
)  # fmt: skip
# The checkpoint has the form, or the meaning, that these give it.
_SHAPE_THE_STATE = ("task.", "model.", "train.optimizer", "train.curriculum.fade_steps")


def with_origins(trials: Sequence[Trial]) -> list[Trial]:
    """The trials with `train.origin`, which makes where one starts a part of its identity."""
    _stored_work.cache_clear()
    origins: dict[Any, str] = {}
    found: dict[Any, Trial] = {}
    for trial in trials:
        train = trial.train
        if train.init_from or train.continue_from:
            variant = trial.identity[0], train.init_from, train.continue_from
            if variant not in origins:
                origins[variant] = _origin_of(trial)
            trial = dotted.replaced(trial, {"train.origin": origins[variant]})
            _check_can_continue(trial)
        found.setdefault(trial.identity, trial)  # Two paths may lead to one trial.
    return list(found.values())


def _origin_of(trial: Trial) -> str:
    if trial.train.continue_from:
        return CONTINUES + _earlier_hash(trial)
    return _source_of_weights(trial)


def continued_folder(trial: Trial) -> epath.Path:
    """The folder of the trial that this one continues, which has the same seed."""
    work = _stored_work(_workdir(trial))
    recipe = work.recipes.get(trial.train.origin.removeprefix(CONTINUES), "")
    if (recipe, trial.seed) not in work.folders:
        raise _refusal(trial, f"it has no such trial with seed {trial.seed}; use its seeds")
    return work.folders[recipe, trial.seed]


def _check_can_continue(trial: Trial) -> None:
    """An earlier trial that failed is let through, so that its seed stays in the table."""
    if not trial.train.continue_from:
        return
    folder = continued_folder(trial)
    record = workdir.read_trial(folder)
    if "training" not in record:
        if record["status"] != "failed":
            raise _refusal(trial, f"{folder.name} has not finished training; run it first")
        return
    steps, earlier = record["training"]["steps"], stored_trial(folder, record).train
    if steps >= trial.train.steps:
        remedy = f"{folder.name} has taken {steps} steps, and they count; use more than that"
        raise bad_value("train.steps", trial.train.steps, remedy)
    _check_tokens_add_up(trial, folder.name, record)
    stopped_early = steps < earlier.steps and not earlier.token_budget
    same_stop = earlier.stop_accuracy == trial.train.stop_accuracy
    if stopped_early and same_stop and trial.train.stop_accuracy is not None:
        warnings.warn(
            f"{folder.name} has reached train.stop_accuracy={trial.train.stop_accuracy}, so it "
            "takes no more steps; to go on, raise that or set it to None",
            stacklevel=3,
        )


def _check_tokens_add_up(trial: Trial, name: str, record: workdir.Row) -> None:
    """The earlier steps count towards a budget, and towards a rung's cost, at today's size."""
    train, task, training = trial.train, trial.assembly.task, record["training"]
    if not (train.token_budget or task.ladder):
        return
    if (batch_size := record["config"]["train"]["batch_size"]) != train.batch_size:
        remedy = f"tokens are counted across both runs; keep it at {batch_size}"
        raise bad_value("train.batch_size", train.batch_size, remedy)
    spent = training["steps"] * batch_size * task.sequence_length("train")
    if task.ladder:
        spent = sum(rung["tokens"] for rung in training["rungs"])
    if train.token_budget and train.token_budget < spent:
        remedy = f"{name} has read {spent:,} tokens, and they count; use more than that"
        raise bad_value("train.token_budget", train.token_budget, remedy)


def _earlier_hash(trial: Trial) -> str:
    named = storage.absolute(trial.train.continue_from)
    if workdir.is_trial(named):
        record = workdir.read_trial(named)
        check_is_not_evaluated("train.continue_from", named, record)
        earlier = stored_trial(named, record)
        fixed = [name for name in _differences(trial, earlier) if name.startswith(_SHAPE_THE_STATE)]
        fixed = [name for name in fixed if name.removeprefix("task.") not in aids_of(trial.task)]
        if fixed:
            remedy = "keep it as it was, or take the weights alone with train.init_from"
            raise _refusal(trial, f"{_difference(trial, earlier, fixed[0])}; {remedy}")
        return hash_in_name(named, earlier)

    work = _stored_work(named)
    stored = [other for other in work.trials.values() if not other.is_circuit]
    if not stored:
        raise _refusal(trial, "it holds no trained trial; name a workdir, or WORKDIR/trials/NAME")
    alike = [other for other in stored if not _differences(trial, other)]
    if not alike:
        nearest = min(stored, key=lambda other: len(_differences(trial, other)))
        difference = _difference(trial, nearest, _differences(trial, nearest)[0])
        raise _refusal(trial, f"no trial there has these settings ({difference}); use theirs")
    shorter = [other for other in alike if _length(other) < _length(trial)]
    if not shorter:
        remedy = f"the steps of the earlier run count too; use more than {alike[0].train.steps}"
        raise bad_value("train.steps", trial.train.steps, remedy)
    longest = max(map(_length, shorter))
    recipes = {other.identity[0] for other in shorter if _length(other) == longest}
    if len(recipes) > 1:
        raise _refusal(
            trial, "several variants there fit; name a trial of one: WORKDIR/trials/NAME"
        )
    return work.hashes[recipes.pop()]


def _length(trial: Trial) -> tuple[int, float, float]:
    """Orders runs by how long they may train."""
    train = trial.train
    stop = math.inf if train.stop_accuracy is None else train.stop_accuracy
    return train.steps, train.token_budget or math.inf, stop


def _differences(trial: Trial, other: Trial) -> list[str]:
    ours, theirs = trial.recipe, other.recipe
    names = [name for name in {**ours, **theirs} if name not in _MAY_DIFFER]
    return [name for name in names if ours.get(name) != theirs.get(name)]


def _difference(trial: Trial, other: Trial, name: str) -> str:
    if name == "task.source":
        return f"the code of the task {trial.task.name} has changed"
    return f"{name} is {other.recipe.get(name)!r} there and {trial.recipe.get(name)!r} here"


def _workdir(trial: Trial) -> epath.Path:
    named = storage.absolute(trial.train.continue_from)
    return named.parent.parent if workdir.is_trial(named) else named


_stored_work = cache(StoredWork)


def _refusal(trial: Trial, remedy: str) -> InputError:
    return bad_value("train.continue_from", trial.train.continue_from, remedy)


def _source_of_weights(trial: Trial) -> str:
    source = trial.train.init_from
    folder = storage.absolute(source)
    if not workdir.is_trial(folder):
        raise bad_value("train.init_from", source, "name a trial's folder: WORKDIR/trials/NAME")
    record = workdir.read_trial(folder)
    check_is_not_evaluated("train.init_from", folder, record)
    other = stored_trial(folder, record)
    if "training" not in record or other.is_circuit:
        remedy = "that trial has not finished training; run it first"
        raise bad_value("train.init_from", source, remedy)
    present_source(other.model)  # Its mixers must be registered.
    their_tokens = record["task"].get("vocabulary") or other.assembly.task.token_names()
    if _shapes(other) != _shapes(trial) or their_tokens != trial.assembly.task.token_names():
        remedy = (
            "that trial has other parameters or tokens; use its model's sizes and its vocabulary"
        )
        raise bad_value("train.init_from", source, remedy)
    return f"{hash_in_name(folder, other)}-seed{other.seed}"


def _shapes(trial: Trial) -> Any:
    return jax.tree.map(lambda x: x.shape, costs.parameter_shapes(trial.assembly.model))

"""Gives each trial its folder, and refuses a workdir that belongs to another experiment."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Sequence
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.running.code_versions import CodeVersions
from atrpp_jax.running.origins import CONTINUES, with_origins
from atrpp_jax.running.resolve.trials import FILLED_IN, Trial
from atrpp_jax.running.stored_work import StoredWork
from atrpp_jax.storage import workdir as layout

_MOST_FLAGS = 4


def place(trials: Sequence[Trial], workdir: epath.Path) -> dict[Trial, epath.Path]:
    """Only reads. A workdir may gain seeds and settings, if it shares a recipe with the config.

    The trials come back with what stored work says of them: `train.origin` if they start from
    another trial, and the `source` under which a user's code is known here.
    """
    trials = with_origins(trials)
    check_is_workdir(workdir)
    work = StoredWork(workdir)
    if work.has_only_scores:
        remedy = "it holds the scores of `atrpp evaluate`; choose another --workdir"
        raise bad_value("workdir", str(workdir), remedy)
    stored, versions = list(work.trials.values()), CodeVersions(work.trials)
    if any(trial.task.source or trial.model.source for trial in stored):
        trials = list(map(versions.named, trials))
    if stored and not any(_builds_on(trial, work) for trial in trials):
        raise _another_experiment(trials[0], stored, workdir, versions)
    _warn_of_earlier_code(trials, stored, versions)
    # Two trials can be one stored trial, as those of `auto` and `float32` precision are on a CPU.
    by_folder = {work.folder_for(trial, _model_name(trial)): trial for trial in trials}
    return {trial: folder for folder, trial in by_folder.items()}


def check_is_workdir(workdir: epath.Path) -> None:
    """Refuses a file, and a folder that has no trials but a report, which would be overwritten."""
    if storage.exists(workdir) and not storage.is_folder(workdir):
        raise bad_value("workdir", str(workdir), "this is a file; name a folder")
    for name in (layout.REPORT_FILE, layout.RESULTS_FILE):
        if storage.exists(workdir / name) and not _has_trials(workdir):
            remedy = f"it holds another experiment's {name}; choose another --workdir"
            raise bad_value("workdir", str(workdir), remedy)


def _has_trials(workdir: epath.Path) -> bool:
    return any(map(layout.is_trial, storage.list_folder(workdir / layout.TRIALS_FOLDER)))


def _builds_on(trial: Trial, work: StoredWork) -> bool:
    """Whether a stored trial has its settings, or is the one that it continues."""
    continued = trial.train.origin.removeprefix(CONTINUES)
    return trial.identity[0] in work.hashes or continued in work.recipes


def _warn_of_earlier_code(
    trials: Sequence[Trial], stored: Sequence[Trial], versions: CodeVersions
) -> None:
    present = {version for trial in trials for version in _code_versions(trial)}
    earlier = {version for trial in stored for version in _code_versions(trial)} - present
    in_use = {(name, settings) for name, settings, _ in present}
    changed = {(name, source) for name, settings, source in earlier if (name, settings) in in_use}
    for name, source in sorted(changed):
        warnings.warn(
            f"the code of {name} has changed; the trials of its earlier code stay, as a "
            f"variant with source={source}. Leave them so{versions.how_to_vouch}",
            stacklevel=2,
        )


def _code_versions(trial: Trial) -> list[tuple[str, Any, str]]:
    """For its model and its task: a name, the settings that also move `source`, and `source`."""
    task = trial.task
    return [(trial.model.name, None, trial.model.source), (task.name, task.options, task.source)]


def _model_name(trial: Trial) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", trial.model.name)[:40]


def _flags_for(stored: Trial, fields: Sequence[str]) -> str:
    """Flags that give these fields the stored trial's values, if a few can."""
    can_be_set = all(field in stored.recipe and field not in FILLED_IN for field in fields)
    if not can_be_set or len(fields) > _MOST_FLAGS:
        return ""
    return shlex.join(f"--config.{field}={stored.recipe[field]}" for field in fields)


def _another_experiment(
    trial: Trial, stored: list[Trial], workdir: epath.Path, versions: CodeVersions
) -> InputError:
    def differences(other: Trial) -> list[str]:
        ours, theirs = trial.recipe, other.recipe
        fields = [field for field in {**ours, **theirs} if ours.get(field) != theirs.get(field)]
        # A task's fields move its source too, which then says nothing more.
        if any(field.startswith("task.") and field != "task.source" for field in fields):
            fields = [field for field in fields if field != "task.source"]
        return fields

    nearest = min(stored, key=lambda other: len(differences(other)))
    fields = differences(nearest)
    theirs, ours = (repr(one.recipe.get(fields[0], "unset")) for one in (nearest, trial))
    finding = f"{fields[0]} is {theirs} there and {ours} here"
    remedy = "choose another --workdir"
    if set(fields) <= {"model.source", "task.source"}:
        name = trial.model.name if fields[0] == "model.source" else f"the task {trial.task.name}"
        problem = f"the code of {name} has changed since it ran there ({finding})"
        remedy += versions.how_to_vouch
        if fields[0] == "task.source":
            problem += ", in its vocabulary, query_start, longest length or training examples"
    else:
        more = f", and {len(fields) - 1} more fields differ" if len(fields) > 1 else ""
        problem = f"it holds another experiment ({finding}{more})"
        if flags := _flags_for(nearest, fields):
            remedy += f", or go on with that one by adding {flags}"
    if fields == ["train.steps"] and nearest.train.steps < trial.train.steps:
        remedy += ", or set train.continue_from to this one to train its trials for longer"
    return bad_value("workdir", str(workdir), f"{problem}; {remedy}")
